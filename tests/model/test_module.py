"""`model.module`: its outputs, its gradients, and its transfers between host and device."""

from copy import deepcopy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import xrayfuse
from xrayfuse.heads.products import compute_gram
from xrayfuse.io.readers import read_scan
from xrayfuse.model.inference import compute_batch, predict_rows

STORED = Path(__file__).parent / "stored"
PATHS = sorted((STORED / "format-1/images").rglob("*.png"))[::2]
IMAGES = [torch.tensor(read_scan(str(path)).values) for path in PATHS]
BATCH = torch.stack(IMAGES)[:, None]
META = torch.device("meta")
# Between them, they have every built-in head. Meta tensors cannot be read, so a step that waits
# for a value from the device raises.
META_RUNS = [
    *(f"format-1/{name}" for name in ("lightgbm", "random-forest", "adaboost", "subspaces")),
    *(f"format-1/{name}" for name in ("bagging", "network")),
    *(f"format-3/{name}" for name in ("framed-svm", "findings-trees")),
]


class TransferCounter(TorchDispatchMode):
    """Records the shape of each tensor that is copied. A download returns zeros."""

    def __init__(self):
        super().__init__()
        self.uploads, self.downloads = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if str(kwargs.get("device")) == "cpu" and getattr(args[0], "is_meta", False):
            self.downloads.append(args[0].shape)
            return torch.zeros(args[0].shape, dtype=args[0].dtype)
        result = operator(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves([args, result]) if isinstance(leaf, torch.Tensor)]
        if any(tensor.is_meta for tensor in tensors):
            self.uploads += [tensor.shape for tensor in tensors if tensor.is_cpu and tensor.ndim]
        return result


@pytest.fixture(scope="module")
def table(phantoms):
    paths = sorted(phantoms.rglob("*.png"))
    return pd.DataFrame({"path": paths, "label": np.arange(60.0), "sex": ["F", "M"] * 30})


@pytest.fixture(scope="module")
def hybrid(table, tmp_path_factory):
    """A freshly trained model for a number, with a backbone and a covariate."""
    backbone = {"name": "test_resnet", "weights": "random", "size": 32}
    features = [backbone, {"name": "hog", "size": 32}, {"name": "lbp", "size": 32}]
    settings = {"task": "regression", "covariates": "sex", "augment": {"scanner_copies": 8}}
    return xrayfuse.load(
        xrayfuse.train(table, tmp_path_factory.mktemp("run"), features=features, **settings)
    )


def test_module_matches_predict_for_any_scale_and_size():
    model = xrayfuse.load(STORED / "format-3/framed-svm")
    images = [IMAGES[0], IMAGES[1][7:, :-3], torch.zeros(40, 50)]
    expected = model.predict([image.numpy() for image in images], device="cpu")
    details = model.module([300.0 * image - 1000 for image in images], details=True)
    np.testing.assert_allclose(details.predictions, expected.filter(regex="^p_"), atol=1e-3)
    assert details.unusual.tolist() == expected["unusual"].tolist()
    assert details.unusual[2]
    warnings = model.module.preprocessor.describe_warnings(details.warning_codes.numpy())
    assert warnings.tolist() == expected["mask_warning"].tolist()
    torch.testing.assert_close(model.module(BATCH), model.module(IMAGES))
    assert model.module(BATCH).shape == (3, len(model.classes))


@torch.no_grad()
def test_module_returns_numbers_and_intervals_with_covariates(hybrid):
    rows = pd.DataFrame({"path": PATHS, "sex": ["F", "M", None]})
    expected = predict_rows(hybrid, rows.fillna("").astype(str), torch.device("cpu")).outputs
    details = hybrid.module(BATCH, rows, details=True)
    np.testing.assert_allclose(details.intervals, expected[:, 1:], atol=1e-3)
    encoded = hybrid.module.encode_covariates(rows)
    np.testing.assert_allclose(hybrid.module(BATCH, encoded), expected[:, :1], atol=1e-3)


def test_module_rejects_inputs_that_do_not_fit_the_model(hybrid):
    covariates, image_only_model = (
        pd.DataFrame({"sex": ["F"] * 3}),
        xrayfuse.load(STORED / META_RUNS[0]),
    )
    for module, arguments, message in [
        (hybrid.module, [], "needs the covariates sex"),
        (hybrid.module, [covariates[:2]], "2 rows for 3 images"),
        (hybrid.module, [pd.DataFrame({"age": [1, 2, 3]})], "no column sex"),
        (hybrid.module, [covariates, [BATCH[0, 0]] * 3], "no `lungs` step"),
        (image_only_model.module, [covariates], "the model has none"),
    ]:
        with pytest.raises(xrayfuse.XrayfuseError, match=message):
            module(BATCH, *arguments)


def test_gradient_to_backbone_weights_matches_finite_differences(hybrid):
    module, covariates = deepcopy(hybrid.module), pd.DataFrame({"sex": ["F"] * 3})
    weight = next(module.extractors[0].requires_grad_().parameters())
    images = BATCH.float().requires_grad_()
    module(images, covariates).sum().backward()
    assert images.grad.isfinite().all() and images.grad.any()

    step = 0.01 * weight.grad / weight.grad.square().sum()  # Changes the output by 0.01.
    with torch.no_grad():
        weight += step
        upper = module(BATCH, covariates, details=True).scores.sum()
        weight -= 2 * step
        lower = module(BATCH, covariates, details=True).scores.sum()
    assert float(upper - lower) == pytest.approx(0.02, rel=0.1)


def test_train_mode_changes_only_the_extractors():
    module = xrayfuse.load(STORED / "format-3/framed-svm").module.train()
    training = {name.partition(".")[0] for name, part in module.named_modules() if part.training}
    assert training == {"", "extractors"}


@pytest.mark.parametrize("name", [*META_RUNS, "hybrid"])
def test_batch_is_uploaded_once_and_downloaded_once(name, request):
    model = request.getfixturevalue(name) if name == "hybrid" else xrayfuse.load(STORED / name)
    module = deepcopy(model.module).to(META)
    covariates = [np.zeros((3, 2), np.float32)] if model.covariates else []
    for _ in range(2):  # The first call also uploads any cached constants.
        with TransferCounter() as counter:
            compute_batch(module, IMAGES, [None] * 3, covariates)
    # `percentile` also uploads each image's extent and reduction factor.
    geometry = [(3, 4), (3, 1)] if model.preprocessor.contrast == "percentile" else []
    assert counter.uploads == [BATCH[:, 0].shape, *geometry, *(block.shape for block in covariates)]
    assert len(counter.downloads) == 1


def test_gram_matrix_uploads_its_input_once():
    with TransferCounter() as counter:
        compute_gram(torch.ones(5, 7), META)
    assert (counter.uploads, counter.downloads) == ([(5, 7)], [])

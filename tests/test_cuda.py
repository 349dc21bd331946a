"""These need a GPU, and skip without one."""

from pathlib import Path

import numpy as np
import pytest
import torch

import xrayfuse
from xrayfuse import registry
from xrayfuse.explanation.explanation import explain_image
from xrayfuse.features.blocks import build_blocks
from xrayfuse.features.extraction import extract_features
from xrayfuse.fusion import fitting
from xrayfuse.heads import matrix, products
from xrayfuse.io.images import Images
from xrayfuse.preprocess.options import PreprocessOptions
from xrayfuse.preprocess.preprocessor import Preprocessor
from xrayfuse.runtime.precision import use_full_precision

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
BACKBONES = [{"name": name, "weights": "random"} for name in ("resnet18", "test_vit")]
FEATURES = [*registry.BUILT_IN["feature"], *BACKBONES]
STORED = Path(__file__).parent / "model/stored"


def read_images(paths):
    return [torch.from_numpy(xrayfuse.read_image(path, "minmax")) for path in paths]


@pytest.fixture
def build_block_and_images(phantoms):
    def build(part, precision="float32"):
        (block,) = build_blocks([registry.resolve_defaults("feature", part)], precision=precision)
        images = Images(sorted(map(str, phantoms.rglob("*.png")))[::3])
        return block, images.load_resized([block.size])[block.size][:]

    return build


def extract_in_batches(block, images, device):
    batches = [(None, {block.size: chunk}) for chunk in np.array_split(images, 3)]
    results = extract_features([block], batches, len(images), device)
    return np.concatenate([features for _, (features,) in results])


@pytest.mark.parametrize("part", FEATURES, ids=str)
def test_features_match_cpu_despite_autocast_and_tf32(part, build_block_and_images, tf32):
    block, images = build_block_and_images(part)
    expected = block.compute_features(images, CPU)
    with torch.autocast("cuda"):
        computed = [block.compute_features(images, CUDA), extract_in_batches(block, images, CUDA)]
    for values in computed:
        typical = np.abs(expected).mean() if part not in ("statistics", "glcm") else 0
        np.testing.assert_allclose(values, expected, rtol=1e-3, atol=1e-3 * typical + 1e-5)


def test_mixed_precision_is_used_and_is_close(build_block_and_images):
    part = {"name": "test_vit", "weights": "random"}
    exact, images = build_block_and_images(part)
    expected = extract_in_batches(exact, images, CUDA)
    errors = np.abs(
        extract_in_batches(build_block_and_images(part, "mixed")[0], images, CUDA) - expected
    )
    assert 1e-5 < errors.max() / np.abs(expected).max() < 1e-2


# The number of SURF's keypoints depends on the image, and torch checks each eigendecomposition.
@pytest.mark.parametrize("part", [f for f in FEATURES if f not in ("surf", "gabor-map")], ids=str)
def test_feature_extraction_never_synchronises(part, build_block_and_images):
    block, _ = build_block_and_images(part, "mixed")
    extract, images = (
        block.build_extract_function(CUDA, 64),
        torch.rand(4, 1, block.size, block.size).cuda(),
    )
    with torch.inference_mode():
        first = extract(images)
        torch.cuda.set_sync_debug_mode("error")
        try:
            second = extract(images)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(second, first)


def test_framing_matches_cpu(phantoms):
    images = read_images(sorted(phantoms.rglob("*.png"))[::10])
    preprocessor = Preprocessor(PreprocessOptions(frame=True))
    expected = preprocessor(images, [64])
    with use_full_precision(CUDA):
        actual = preprocessor.to(CUDA)(images, [64])
    torch.testing.assert_close(actual, expected, check_device=False, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    "run",
    [
        *(f"format-1/{name}" for name in ("lightgbm", "random-forest", "subspaces", "bagging")),
        *("format-3/findings-trees", "format-1/network", "format-3/framed-svm"),
    ],
)
def test_module_matches_the_cpu_and_never_synchronises(run, tf32):
    model, paths = xrayfuse.load(STORED / run), sorted((STORED / "format-1/images").rglob("*.png"))
    batch = torch.stack(read_images(paths))[:, None]
    with torch.no_grad():
        expected = model.module(batch, details=True)
        module, batch = model.module.to(CUDA), batch.to(CUDA)
        module(batch, details=True)  # Uploads any cached constants.
        torch.cuda.set_sync_debug_mode("error")
        try:
            actual = module(batch, details=True)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert actual.outputs.is_cuda
    torch.testing.assert_close(actual.outputs.cpu(), expected.outputs, atol=5e-3, rtol=0)
    assert actual.outlier_codes.tolist() == expected.outlier_codes.tolist()
    table = model.predict(paths, device="cuda")
    np.testing.assert_allclose(table.filter(regex="^p_"), expected.outputs, atol=5e-3)


def test_gradients_and_explanations_match_the_cpu(phantoms, tmp_path):
    features = [BACKBONES[0] | {"size": 64, "grid": 2}, {"name": "lbp", "size": 64}]
    model = xrayfuse.train(phantoms, tmp_path, features=features).model
    paths, gradients, evidence = sorted(phantoms.rglob("*.png"))[::20], [], []
    for device in (CPU, CUDA):
        evidence.append(explain_image(model, paths[0], grid=3, device=str(device)).evidence)
        weight = next(model.module.to(device).extractors[0].requires_grad_().parameters())
        with use_full_precision(device):
            loss = model.module(read_images(paths))[:, 0].log().sum()
            gradients.append(torch.autograd.grad(loss, weight)[0].flatten().cpu())
    assert torch.cosine_similarity(*gradients, dim=0) > 0.99
    np.testing.assert_allclose(*evidence, atol=0.02)


def test_plug_in_head_and_nystroem_svm_work_on_a_gpu(phantoms, tmp_path, monkeypatch):
    for module in (matrix, fitting):
        monkeypatch.setattr(module, "MAX_GRAM_ROWS", 20)
    settings = {"features": "lbp", "size": 64, "trainer": {"accelerator": "cuda"}}
    for index, head in enumerate(["sklearn.svm.SVC", {"name": "svm", "C": 10, "gamma": 1}]):
        run = xrayfuse.train(phantoms, tmp_path / str(index), head=head, **settings)
        table = run.model.predict(list(run.predictions["path"]), device="cuda")
        np.testing.assert_allclose(table["p_clear"], run.predictions["p_clear"], atol=5e-3)


def test_attention_pooling_trains_on_gpu_from_cache(phantoms, tmp_path):
    network = {"model": "test_vit", "size": 64, "layers": [1], "weights": "random"}
    settings = {"features": "scattering", "network": network, "trainer": {"accelerator": "cuda"}}
    run = xrayfuse.train(phantoms, tmp_path, "attention", **settings)
    on_cpu = xrayfuse.load(tmp_path).predict(list(run.predictions["path"]), device="cpu")
    np.testing.assert_allclose(on_cpu["p_clear"], run.predictions["p_clear"], atol=5e-3)


def test_gpu_trained_model_predicts_same_on_cpu(phantoms, tmp_path):
    torch.cuda.reset_peak_memory_stats()
    run = xrayfuse.train(phantoms, tmp_path, "demo", trainer={"accelerator": "cuda"})
    assert torch.cuda.max_memory_allocated() > 0
    history = run.metrics["fits"][0]["network"]["history"]
    assert history[-1]["train_loss"] < history[0]["train_loss"]
    on_cpu = xrayfuse.load(tmp_path).predict(list(run.predictions["path"]), device="cpu")
    np.testing.assert_allclose(on_cpu["p_clear"], run.predictions["p_clear"], atol=5e-3)


def test_gram_matrix_is_computed_on_the_gpu_in_full_precision(tf32, monkeypatch):
    monkeypatch.setattr(products, "GRAM_BLOCK_COLUMNS", 300)
    X = np.random.default_rng(0).normal(size=(700, 1000)).astype(np.float32)
    before = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    np.testing.assert_allclose(
        products.compute_gram(torch.from_numpy(X), CUDA).cpu(), X @ X.T, rtol=1e-5, atol=5e-4
    )
    assert torch.cuda.memory_stats()["allocation.all.allocated"] > before


def test_batch_is_halved_on_out_of_memory(build_block_and_images):
    block, images = build_block_and_images(BACKBONES[0])
    images = np.tile(images, (13, 1, 1))
    expected = block.compute_features(images, CUDA)
    torch.cuda.empty_cache()
    memory_limit = torch.cuda.memory_reserved() + 2**29
    torch.cuda.set_per_process_memory_fraction(memory_limit / torch.cuda.mem_get_info()[1])
    try:
        np.testing.assert_allclose(
            block.compute_features(images, CUDA), expected, rtol=1e-3, atol=1e-4
        )
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > 0

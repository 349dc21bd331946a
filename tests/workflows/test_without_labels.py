"""What runs before any image is labelled: an audit, the shift warning and published classifiers."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import xrayfuse
from xrayfuse.errors import XrayfuseError

WARNING = "differ from the training images"
DENSENET = "densenet121-res224-nih"


@pytest.mark.parametrize("layout", ["flat", "patients", "table"])
def test_audit_runs_the_checks_that_need_no_labels(layout, phantoms, cli, tmp_path):
    files = sorted(phantoms.rglob("*.png"))[::6]
    directories = [tmp_path / "data" / (f"p{i}" if layout == "patients" else "") for i in range(11)]
    paths = [directory / f"{index}.png" for index, directory in enumerate(directories)]
    for file, path in zip([*files, files[0]], paths, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, path)
    paths[1].write_bytes(b"\x89PNG")
    source = tmp_path / ("images.csv" if layout == "table" else "data")
    table = pd.DataFrame({"path": paths, "split": ["train"] * 8 + ["test"] * 3})
    table.to_csv(tmp_path / "images.csv", index=False)
    cli("audit", source, "--out", tmp_path / "audit")
    checks = json.loads((tmp_path / "audit/audit.json").read_text())["checks"]
    assert checks["duplicates"]["found"] == checks["unreadable"]["found"] == 1
    assert checks["leaks"]["found"] == (1 if layout == "table" else None)
    assert checks["patient_ids"]["found"] == (10 if layout == "patients" else None)
    for name in ("shortcuts", "doubtful_labels", "conflicts"):
        assert checks[name]["reason"] == "No image has a label."


def test_audit_refuses_a_label_check_without_labels(phantoms, tmp_path):
    with pytest.raises(XrayfuseError, match="no image has a label"):
        xrayfuse.audit(phantoms / "clear", tmp_path / "audit", check_labels=True)


def test_audit_finds_leaks_into_an_unlabelled_test_set(phantoms, tmp_path):
    (tmp_path / "test").mkdir()
    shutil.copy(next(phantoms.rglob("*.png")), tmp_path / "test/copy.png")
    files = sorted(phantoms.rglob("*.png"))
    table = pd.DataFrame({"path": files, "label": [file.parent.name for file in files]})
    audit = xrayfuse.audit(table, tmp_path / "audit", test=tmp_path / "test", check_labels=False)
    assert audit["checks"]["leaks"]["found"] == 1
    assert audit["shortcuts"] and not audit["conflicts"]


def test_predict_warns_only_of_a_foreign_batch(phantoms, tmp_path, capsys):
    files = np.array(sorted(map(str, phantoms.rglob("*.png"))))
    table = pd.DataFrame({"path": files, "label": np.repeat(["a", "b", "c"], 20)})
    lbp = {"name": "lbp", "regions": 1, "size": 32}
    run = xrayfuse.train(table[::2], tmp_path / "run", features=[lbp], head="naive-bayes")
    held_out = files[1::2].tolist()

    def is_warned(inputs):
        capsys.readouterr()
        xrayfuse.predict(run, inputs)
        return WARNING in capsys.readouterr().err

    foreign = [xrayfuse.read_image(path) ** 2.5 for path in held_out]
    assert is_warned(foreign)
    for batch in (held_out, held_out[:10], held_out[-10:], held_out[:1] * 20, foreign[:3]):
        assert not is_warned(batch)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """torchxrayvision, whose download is replaced by a file of random weights."""
    xrv = pytest.importorskip("torchxrayvision")
    file = tmp_path_factory.mktemp("xrv") / "weights.pt"
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        network = xrv.models.DenseNet()
        for module in network.modules():
            module.momentum = 1.0
        network(torch.randn(4, 1, 64, 64) * 500)  # Sets the batch statistics.
    torch.save(network, file)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(xrv.models, "get_weights", lambda *arguments, **options: file)
        yield xrv


def test_published_classifier_matches_its_library(library, phantoms, cli, tmp_path):
    image = Image.open(next(phantoms.rglob("*.png"))).resize((300, 260))
    pixels = np.array(image)
    pixels[130, 150:152] = 0, 255
    Image.fromarray(pixels).save(tmp_path / "image.png")
    cli("predict", f"xrv:{DENSENET}", tmp_path / "image.png", "--out", tmp_path / "out.csv")
    row = pd.read_csv(tmp_path / "out.csv").iloc[0]

    network = library.models.get_model(DENSENET)
    inputs = library.datasets.XRayCenterCrop()(library.utils.normalize(pixels, 255)[None])
    expected = network(torch.from_numpy(inputs)[None])[0, :14].detach()
    outputs, thresholds = (
        torch.tensor(row.filter(regex=f"^{prefix}_").tolist()).float()
        for prefix in ("p", "threshold")
    )
    assert row.filter(regex="^p_").index.str[2:].tolist() == network.targets[:14]
    assert outputs.std() > 0.01
    torch.testing.assert_close(
        library.models.op_norm(outputs[None], thresholds)[0], expected, atol=2e-4, rtol=0
    )
    assert row["prediction"].split("|") == np.array(network.targets[:14])[expected >= 0.5].tolist()


def test_published_classifier_is_calibrated_and_names_its_pretraining(library, phantoms, tmp_path):
    files = sorted(phantoms.rglob("*.png"))[15:25]
    table = pd.DataFrame({"path": files, "label": np.repeat(["No Finding", "Edema|Mass"], 5)})
    run = xrayfuse.calibrate(f"xrv:{DENSENET}", table, tmp_path / "local")
    assert run.metrics["pretraining"] == {f"xrv:{DENSENET}": "NIH ChestX-ray14"}
    assert run.metrics["checks"]["training_images"]["status"] == "skipped"
    with pytest.raises(XrayfuseError, match="trained on 10 of the images"):
        xrayfuse.evaluate(tmp_path / "local", table, tmp_path / "scores")


def test_unknown_published_classifier_is_refused(library):
    with pytest.raises(XrayfuseError, match="Did you mean 'densenet121-res224-all'"):
        xrayfuse.load("xrv:densenet121-res224-al")

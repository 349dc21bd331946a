import json
import logging
import subprocess
import sys
from copy import deepcopy

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch

import xrayfuse
from xrayfuse.data.phantoms import draw_phantom
from xrayfuse.deployment import graph
from xrayfuse.heads.base import build_estimator
from xrayfuse.heads.combiners import MeanEnsemble
from xrayfuse.heads.targets import adapt_to_targets
from xrayfuse.workflows import export

HANDCRAFTED = [
    {"name": "lbp", "regions": 2, "neighbours": 4, "radius": 1.5, "size": 48},
    {"name": "hog", "orientations": 4, "norm": "L2-Hys", "size": 48},
    {"name": "gabor", "scales": 1, "orientations": 2, "stride": 8, "size": 32},
    {"name": "scattering", "scales": 1, "orientations": 1, "regions": 3, "size": 32},
]
VIT = {"size": 64, "layers": [0], "weights": "random"}
STANDALONE_SCRIPT = """
import sys, numpy, onnxruntime
image = numpy.load(sys.argv[2])[None, None]
session = onnxruntime.InferenceSession(sys.argv[1])
print(session.run(["probabilities"], {"image": image})[0].tolist())
assert not {"torch", "xrayfuse"} & set(sys.modules)
"""


def make_edge_case_images():
    """Return images that are large, marked, defective, padded, blank, and pure noise."""
    rng = np.random.default_rng(1)
    marked = 0.5 * draw_phantom("diffuse", 300, rng)
    marked[100:112, 80:95] = 1
    defective = draw_phantom("clear", 300, rng)
    defective[:, 150], defective[40::50, 30::70] = 0, 8
    padded = np.pad(draw_phantom("clear", 200, rng), ((30, 90), (60, 5)))
    return [
        draw_phantom("consolidation", 900, rng)[40:],
        marked,
        defective,
        padded,
        np.ones((40, 50)),
        rng.random((70, 64)),
    ]


def test_exported_handcrafted_model_matches_predict(phantoms, tmp_path, cli, monkeypatch):
    settings = {"preprocess": {"frame": True}, "data": {"positive": "diffuse"}}
    run = xrayfuse.train(
        phantoms, tmp_path / "run", features=HANDCRAFTED, threshold="sensitivity=0.9", **settings
    )
    file = tmp_path / "model.onnx"
    assert "On 14 images" in cli("export", run.folder, "--out", file).err
    assert "exists" in cli("export", run.folder, "--out", file, check=False).error
    assert b"xrayfuse/features" not in file.read_bytes()

    session = onnxruntime.InferenceSession(file)
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == run.model.classes
    assert json.loads(metadata["thresholds"]) == run.metrics["thresholds"]
    assert metadata["model"] == run.model.id
    images = [(4000 * image - 500).astype(np.float32) for image in make_edge_case_images()]
    outputs = [session.run(None, {"image": image[None, None]}) for image in images]
    actual, unusual = map(np.concatenate, zip(*outputs, strict=True))
    expected = run.predict(images)
    np.testing.assert_allclose(actual, expected.filter(regex="^p_"), atol=2e-3)
    assert session.get_outputs()[1].name == "unusual"
    assert unusual.tolist() == expected["unusual"].tolist()
    assert set(unusual) == {False, True}

    np.save(tmp_path / "image.npy", images[1])
    stdout = subprocess.check_output(
        [sys.executable, "-c", STANDALONE_SCRIPT, file, tmp_path / "image.npy"]
    )
    np.testing.assert_allclose(json.loads(stdout), [actual[1]], atol=1e-6)

    # A graph that disagrees with `predict` is not written. This one belongs to another model.
    monkeypatch.setattr(export, "export_graph", lambda model: onnx.load(file))
    other_model = deepcopy(run.model)
    other_model.predictor.calibration.scale *= -1
    with pytest.raises(xrayfuse.XrayfuseError, match=r"differs from `predict` .* not written"):
        xrayfuse.export(other_model, tmp_path / "other.onnx")
    assert not list(tmp_path.glob("*other*"))


@pytest.fixture(scope="module")
def age_table(phantoms):
    paths = sorted(phantoms.rglob("*.png"))
    return pd.DataFrame({"path": paths, "label": np.arange(60.0), "sex": ["F", "M"] * 30})


def test_exported_transformer_regression_matches_predict(age_table, tmp_path):
    run = xrayfuse.train(
        age_table,
        tmp_path / "run",
        task="regression",
        features=[{"name": "test_vit", "pooling": "avgstd", "grid": 3, **VIT}],
        network={"name": "attention", "model": "test_vit", "width": 8, **VIT},
        head={"name": "lightgbm", "trees": 5},
        preprocess={"center_crop": True, "interpolation": "bicubic"},
        trainer={"max_epochs": 1},
    )
    session = onnxruntime.InferenceSession(xrayfuse.export(run, tmp_path / "model.onnx"))
    images = [xrayfuse.read_image(path, "minmax")[9:] for path in age_table["path"][::9]]
    actual = [session.run(["prediction"], {"image": image[None, None]})[0] for image in images]
    np.testing.assert_allclose(np.ravel(actual), run.predict(images)["prediction"], atol=0.01)


def test_error_names_every_unexportable_part(age_table, tmp_path, cli):
    settings = {
        "covariates": "sex",
        "head": "sklearn.svm.SVR",
        "preprocess": {"clahe": 2},
        "size": 32,
    }
    xrayfuse.train(age_table, tmp_path, task="regression", features="lbp,glcm", **settings)
    error = cli("export", tmp_path, "--out", tmp_path / "m.onnx", check=False).error
    assert error.endswith("preprocess.clahe, the feature glcm, the covariate sex, SVR")


def test_head_and_selector_modules_match_in_onnx_runtime():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(60, 6)).astype(np.float32), np.arange(60) % 3
    findings = np.c_[X[:, :2] > 0, np.zeros(60)]
    heads = [
        build_estimator("head", {"name": "subspaces", "base": "naive-bayes", "members": 1}, 0).fit(
            X, y
        ),
        build_estimator("head", {"name": "random-forest", "trees": 2, "max_depth": 2}, 0).fit(X, y),
        adapt_to_targets(build_estimator("head", "knn", 0), "multilabel-indicator").fit(
            X, findings
        ),
        adapt_to_targets(build_estimator("head", "naive-bayes", 0), "multilabel-indicator").fit(
            X, findings
        ),
        build_estimator("head", {"name": "nn", "hidden": [2]}, 0).fit(X, y),
    ]
    selector = build_estimator("selector", {"name": "kernel-pca", "count": 3}, 0).fit(X)
    module = MeanEnsemble([estimator.build_module() for estimator in [*heads, selector]]).eval()
    loggers = list(map(logging.getLogger, ("torch.onnx", "onnx_ir", "onnxscript")))
    levels = [logger.level for logger in loggers]
    program = graph._export_module(module, torch.zeros(1, 6), None, ["scores"])
    assert [logger.level for logger in loggers] == levels
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    actual = [session.run(None, {"image": row[None]})[0][0] for row in X]
    np.testing.assert_allclose(actual, module.transform(X), atol=1e-5)

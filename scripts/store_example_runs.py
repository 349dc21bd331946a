"""Save small runs in the current model format, for the tests that later releases must pass.

The arguments name the runs to save. By default, all of `RUNS` are saved.
"""

import json
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers
from torch import nn

import xrayfuse
from xrayfuse.data.phantoms import write_phantoms
from xrayfuse.model.saving import FORMAT
from xrayfuse.results.run import Run

STORED = Path(__file__).resolve().parents[1] / f"tests/model/stored/format-{FORMAT}"
LBP = {"name": "lbp", "regions": 1}
SMALL_RECIPE = {"features": [LBP], "select": {"name": "fisher", "count": 8}}
TWO_EPOCHS = {"trainer": {"max_epochs": 2}}
CNN = {"name": "cnn", "filters": [4, 4], "dense": [4]}
BACKBONE = {"name": "test_resnet", "layers": [0, 1], "weights": "random"}
EVERY_FAMILY = [
    LBP,
    {"name": "hog", "cell": 16},
    {"name": "gabor", "scales": 2, "orientations": 4, "stride": 16},
    {"name": "gabor-map", "select": {"name": "entropy", "count": 8}},
    "glcm",
    {"name": "statistics", "select": {"name": "pca", "count": 4}},
    {"name": "surf", "keypoints": 1},
]
TRANSFORMERS = f"transformers-{transformers.__version__.rpartition('.')[0]}"
RUNS: dict[str, dict[str, Any]] = {
    # transformers renames its layers between releases, so each release gives another run.
    TRANSFORMERS: {
        "features": [
            "hf:dinov2",
            {"name": "hf:dinov2", "layers": [0, -1], "pooling": "avgstd"},
            {"name": "hf:vit", "layers": [0]},
        ],
        "head": "linear-svm",
    },
    "custom-modules": {  # The test builds the same two modules.
        "features": [nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU())],
        "network": nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU()),
        "head": "linear-svm",
        **TWO_EPOCHS,
    },
    "calibrated": {**SMALL_RECIPE, "data": {"positive": "diffuse"}, "threshold": "sensitivity=0.9"},
    "framed-svm": {"features": [LBP, "glcm"], "preprocess": {"frame": True}, "head": "svm"},
    "scattering": {
        "features": [{"name": "scattering", "scales": 2, "regions": 2, "second_regions": 1}],
        "preprocess": {"trim": True},
        "head": "linear-svm",
    },
    "every-family": {"features": EVERY_FAMILY, "preprocess": {"median": 3, "gaussian": 1.0}},
    "network": {"features": [], "network": CNN, "head": "softmax", **TWO_EPOCHS},
    "backbone": {
        "features": [BACKBONE],
        "preprocess": {"window": [0.1, 0.9], "normalize": "standard", "clahe": 2.0},
        "select": {"name": "kernel-pca", "count": 4},
        "head": "linear-svm",
    },
    "findings": {
        **SMALL_RECIPE,
        "data": {"label_column": "findings"},
        "covariates": ["age", "sex"],
    },
    "findings-trees": {
        **SMALL_RECIPE,
        "data": {"label_column": "findings"},
        "head": {"name": "lightgbm", "trees": 3},
    },
    "ridge": {
        "features": [LBP, {**BACKBONE, "pooling": "gaussian", "grid": 2}],
        "preprocess": {"frame": True},
        "augment": {"scanner_copies": 6},
        "head": {"name": "ridge", "interactions": 3},
    },
    "fold-ensemble": {
        "features": [LBP],
        "network": {**CNN, "test_time_views": 2},
        "training": {"ensemble": True},
        "folds": 2,
        "head": "ridge",
        **TWO_EPOCHS,
    },
    "number": {
        "features": [LBP, {**BACKBONE, "pooling": "avgstd", "fusion_weight": 0.5}],
        "task": "regression",
        "data": {"label_column": "age"},
    },
    "framed": {
        "features": [
            {"name": "sift", "block": 1, "regions": 1},
            {"name": "mkd", "regions": 1},
        ],
        "preprocess": {"frame": True, "keep_aspect": True},
        "augment": {"scanner_copies": 6},
        "network": {
            **BACKBONE,
            "name": "attention",
            "model": "test_resnet",
            "layers": [1],
            "width": 4,
        },
        "head": "linear-svm",
        **TWO_EPOCHS,
    },
    "threshold": {**SMALL_RECIPE, "data": {"positive": "diffuse"}, "threshold": "sensitivity=0.9"},
    **{
        head: {**SMALL_RECIPE, "head": {"name": head, "trees": 3}}
        for head in ("random-forest", "xgboost", "lightgbm", "catboost")
    },
    **{
        head: {**SMALL_RECIPE, "head": {"name": head, "base": base, "members": 2}}
        for head, base in zip(
            ("bagging", "subspaces", "adaboost", "arc-x4"),
            ("knn", "naive-bayes", "nn", "softmax"),
            strict=True,
        )
    },
}


def write_table(directory: Path, file: Path) -> Path:
    """Write the phantoms' classes, with synthetic findings and covariates."""
    paths = sorted(path.relative_to(file.parent) for path in directory.rglob("*.png"))
    table = pd.DataFrame({"path": paths, "label": [path.parent.name for path in paths]})
    findings = {"clear": "No Finding", "consolidation": "Mass", "diffuse": "Edema|Mass"}
    covariates = {"age": np.arange(30, 30 + len(paths)), "sex": np.resize(["F", "M"], len(paths))}
    table.assign(findings=table["label"].map(findings), **covariates).to_csv(file, index=False)
    return file


def write_encoder(directory: Path, model_type: str) -> None:
    """Save a tiny transformers encoder whose layer norms are not the identity."""
    sizes = {"hidden_size": 8, "intermediate_size": 16, "image_size": 48, "patch_size": 8}
    config = transformers.AutoConfig.for_model(
        model_type, num_hidden_layers=3, num_attention_heads=2, **sizes
    )
    model = transformers.AutoModel.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) / 5)
    model.save_pretrained(directory)
    processor = {"size": 48, "image_mean": [0.5] * 3, "image_std": [0.25] * 3, "resample": 3}
    processor["do_center_crop"] = False
    (directory / "preprocessor_config.json").write_text(json.dumps(processor))


torch.manual_seed(0)
is_new_format = not STORED.exists()
if is_new_format:
    write_table(write_phantoms(STORED / "images", 2, size=64, seed=1), STORED / "images.csv")
with tempfile.TemporaryDirectory() as work_directory, chdir(work_directory):
    for model_type in ("dinov2", "vit"):
        write_encoder(Path(model_type), model_type)
    data = write_phantoms(Path(work_directory, "data"), per_class=10, size=64)
    table = write_table(data, Path(work_directory, "data.csv"))
    for name in {"network", *(sys.argv[1:] or RUNS)}:
        if (STORED / name).exists():  # A stored run is never replaced.
            continue
        run = xrayfuse.train(table, Path(work_directory, name), size=48, **RUNS[name])
        if name == "calibrated":
            site = write_phantoms(Path(work_directory, "site"), per_class=15, size=64, seed=2)
            run = xrayfuse.calibrate(run, site, Path(work_directory, "recalibrated"))
        shutil.copytree(run.folder / "model", STORED / name / "model")
        expected = run.predict(STORED / "images.csv").drop(columns="path")
        expected.to_csv(STORED / name / "expected.csv", index=False)
    if is_new_format:
        shutil.copy(Path(work_directory, "network/seen.npz"), STORED / "network")
        shutil.copy(
            Run(Path(work_directory, "network")).predictions["path"][0], STORED / "held-out.png"
        )
        shutil.copy(data / "diffuse/synthetic-diffuse-000.png", STORED / "learnt.png")

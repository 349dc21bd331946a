"""Runs saved by earlier releases must load and reproduce their predictions."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from torch import nn

import xrayfuse

STORED = Path(__file__).parent / "stored"
RUNS = sorted(file.parent for file in STORED.glob("*/*/expected.csv"))
CUSTOM_MODULES = [
    nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()),
    nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU()),
]


@pytest.mark.parametrize(("version", "run_count"), [(1, 12), (2, 2), (3, 13), (4, 13)])
def test_stored_runs_are_complete(version, run_count):
    assert sum(run.parent.name == f"format-{version}" for run in RUNS) == run_count


@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run.parent.name}/{run.name}")
def test_stored_run_reproduces_predictions(run):
    *_, inputs = sorted(run.parent.glob("images*"))  # The table, where a format has covariates.
    model = xrayfuse.load(run, modules=CUSTOM_MODULES if run.name == "custom-modules" else ())
    predicted = model.predict(inputs, device="cpu")
    expected = pd.read_csv(run / "expected.csv")
    pd.testing.assert_frame_equal(predicted[list(expected)], expected, atol=1e-4)


@pytest.mark.parametrize(
    "format_directory", sorted(STORED.iterdir()), ids=lambda directory: directory.name
)
def test_stored_run_detects_training_duplicates(format_directory, tmp_path):
    def get_role(image):
        output_path = xrayfuse.extract(
            image, tmp_path / "f.npz", run=format_directory / "network", overwrite=True
        )
        return np.load(output_path)["split"][0]

    Image.open(format_directory / "learnt.png").resize((100, 100), Image.LANCZOS).save(
        tmp_path / "copy.png"
    )
    assert get_role(format_directory / "learnt.png") in ("train", "val")
    assert get_role(format_directory / "held-out.png") == "test"
    assert get_role(tmp_path / "copy.png") == "related"


def test_evaluation_does_not_call_saved_weights_random(phantoms, tmp_path):
    xrayfuse.evaluate(STORED / "format-4/backbone", phantoms, tmp_path)
    report = (tmp_path / "report.html").read_text("utf-8")
    assert "weights as saved" in report
    assert "weights random" not in report

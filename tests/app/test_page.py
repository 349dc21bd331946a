"""Whole studies through the screens, without a browser."""

import json
import shlex
import shutil
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from markupsafe import Markup
from PIL import Image

from xrayfuse.app.client_state import ClientState
from xrayfuse.app.page import Page
from xrayfuse.app.predictions import predict_uploads
from xrayfuse.app.runs import SavedRun, build_sorted_rows
from xrayfuse.errors import XrayfuseError
from xrayfuse.model.configs import load_builtin_recipes
from xrayfuse.model.recipe import Recipe

ALERT = 'role="alert"'


@pytest.fixture
def page(workbench):
    return Page(workbench)


def render_screen(page, title):
    """Return the screen's properties as text, once its background tasks have finished."""
    while "progressbar" in (html := str(page._render_updates(ClientState(title)).values())):
        time.sleep(0.05)
    return Markup(html).unescape()


def set_controls(page, values):
    for key, value in values.items():
        page.workbench[key] = value


def open_data(page, path):
    page.workbench["path"] = path
    page.screens["Data"].actions["open"]()
    return render_screen(page, "Data")


def train_run(page):
    assert ALERT not in render_screen(page, "Train")
    page.screens["Train"].actions["start"]()
    return render_screen(page, "Train")


def read_recipe(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text())


@pytest.mark.usefixtures("no_downloads")
def test_default_recipe_trains_and_predicts_through_every_screen(page):
    screens = {"Data": open_data(page, "north"), "Build": render_screen(page, "Build")}
    screens["Train"] = train_run(page)
    page.screens["Train"].actions["next"]()
    screens["Results"] = render_screen(page, "Results")
    scored = pd.read_csv("runs/run-1/predictions.csv")
    page.workbench.add_uploads(scored["path"].tolist())
    screens["Predict"] = render_screen(page, "Predict")

    expected_texts = {
        "Data": ["18 images in 3 classes"],
        "Build": ["After preprocessing", "head: {name: ridge"],
        "Train": ["run-1 has finished", "On unseen images"],
        "Results": ["scattering + vit_small_patch14_dinov2 → ridge", "model/README.md", "<iframe"],
        "Predict": [f"run-1 on {len(scored)} files", "Explanation of"],
    }
    for title, texts in expected_texts.items():
        assert ALERT not in screens[title]
        assert [text for text in texts if text not in screens[title]] == []
    default = Recipe.from_settings(load_builtin_recipes()["default"], {"source": "north"})
    assert read_recipe("runs/run-1") == default.resolve_defaults().as_dict()
    (download,) = page.workbench.directories.served.glob("*/predictions.csv")
    probabilities = pd.read_csv(download).filter(like="p_")
    np.testing.assert_allclose(probabilities, scored.filter(like="p_"), atol=2e-3)


@pytest.mark.usefixtures("no_downloads")
def test_fine_tuned_network_is_offered_and_reused_with_its_preprocessing(page, cli):
    open_data(page, "north")
    values = {"config": "finetune", "features": [], "network": "test_resnet"}
    set_controls(page, values | {"trainer.max_epochs": 1, "name": "Tuned"})
    set_controls(page, {"preprocess.frame": False, "preprocess.median": 3})
    assert "Tuned has finished" in train_run(page)
    assert read_recipe("runs/Tuned")["training"]["start"] == "fitted"

    open_data(page, "xrays")
    set_controls(page, {"config": "fast", "features": ["run:runs/Tuned"], "preprocess.clahe": 2})
    html = render_screen(page, "Build")
    assert "run:runs/Tuned: " in html and "run:runs/plain" not in html
    build = page.screens["Build"]
    assert build.render_view()[build.steps["median"]] == {"interactive": False, "value": 3}
    command = page.workbench.training_choice.build_command(Path("runs/cluster"))
    printed = yaml.safe_load(cli(*command[1:], "--print_config").out)
    assert "run-1 has finished" in train_run(page)
    assert printed == read_recipe("runs/run-1"), shlex.join(command)
    assert printed["preprocess"] == read_recipe("runs/Tuned")["preprocess"]
    rows = build_sorted_rows(page.workbench.list_runs(), "Finished", descending=True)
    assert [row["Model"].text for row in rows[:2]] == [
        "reused test_resnet → ridge",
        "trained test_resnet → ridge",
    ]

    shutil.rmtree("runs/Tuned")
    assert "is not a finished run" in render_screen(page, "Build")
    assert build.render_view()[build.steps["median"]] == {"interactive": True}


@pytest.mark.parametrize("key", ["features", "network"])
def test_unusable_source_run_is_rejected(workbench, key):
    Path("runs/linked").symlink_to(shutil.copytree("runs/plain", Path("../outside").resolve()))
    for path, message in {
        "runs/plain": "has no trained network",
        "../outside": "leads outside",
        "runs/linked": "leads outside",
        "north": "is not a finished run",
    }.items():
        workbench[key] = [f"lbp,run:{path}"] if key == "features" else f"run:{path}"
        assert message in workbench.recipe.error


def test_ensemble_is_listed_with_its_network_count(workbench):
    index = json.loads((file := Path("runs/plain/model/model.json")).read_text())
    index["blocks"] += [{"kind": "network", "part": {"name": "cnn"}}] * 3
    file.write_text(json.dumps(index))
    (row,) = build_sorted_rows([SavedRun.from_directory(Path("runs/plain"))], "Run", False)
    assert row["Model"].text == "hog + 3 × trained cnn → naive-bayes"


def test_data_without_usable_labels_can_be_audited_but_not_trained_on(page):
    images = sorted(Path("north").glob("*/*.png"))[:4]
    layouts = {"flat": "", "patients": "patient{}", "one-class": "normal"}
    for name, subdirectory in layouts.items():
        for index, image in enumerate([*images, images[0]]):
            (directory := Path(name, subdirectory.format(index))).mkdir(parents=True, exist_ok=True)
            shutil.copy(image, directory / f"scan-{'abcde'[index]}.png")
    pd.DataFrame({"path": sorted(Path("flat").iterdir())}).to_csv("paths.csv", index=False)
    for path in [*layouts, "paths.csv"]:
        html = open_data(page, path)
        assert ("5 images without labels" in html) == (path != "one-class")
        assert "Audit the data" in html and "Next: build a model" not in html
        with pytest.raises(XrayfuseError, match="audited, but not trained on"):
            page.workbench.start_training()
    page.screens["Data"].actions["audit"]()
    assert "Download duplicates.csv" in render_screen(page, "Data")
    audit = json.loads((page.workbench.audit.output_path / "audit.json").read_text())
    assert (audit["copy_sets"], audit["skipped"]["Shortcuts"]) == (1, "No image has a label.")


def test_shifted_batch_gets_a_warning(workbench):
    images = list(map(str, sorted(Path("xrays").glob("*/*.png"))[::3]))
    shifted = [f"shifted-{Path(image).name}" for image in images]
    for image, path in zip(images, shifted, strict=True):
        Image.open(image).point(lambda value: 255 * (value / 255) ** 0.6).save(path)
    run = SavedRun.from_directory(Path("runs/plain"))
    assert predict_uploads(workbench.directories, run, images).notes == []
    (note,) = predict_uploads(workbench.directories, run, shifted).notes
    assert "images differ from the training images" in note

"""Detection of lateral views and other non-frontal images, through the commands."""

import importlib
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import xrayfuse
from xrayfuse.data.frontal import find_pixel_reasons
from xrayfuse.data.phantoms import draw_phantom, write_phantoms
from xrayfuse.data.view_classifier import View
from xrayfuse.model.diagnostics import clear_flagged_predictions, restore_flagged_predictions

ROOT = Path(__file__).parents[2]
LBP = [{"name": "lbp", "regions": 2, "size": 48}]
LATERAL_REASON = "it looks like a lateral view"


def save_image(pixels, path):
    Image.fromarray(np.uint8(255 * pixels)).save(path)


@pytest.fixture(scope="module")
def laterals(tmp_path_factory):
    """Synthetic lateral views, generated with a seed that the classifier was not trained on."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "scripts")
        draw_lateral = importlib.import_module("laterals").draw_lateral
    directory, rng = tmp_path_factory.mktemp("laterals"), np.random.default_rng(1)
    for index in range(24):
        pixels = draw_lateral(draw_phantom("clear", 64, rng), rng)
        save_image(pixels, directory / f"lateral-{index}.png")
    return sorted(directory.iterdir())


@pytest.fixture(scope="module")
def mixed_directory(laterals, tmp_path_factory):
    """24 frontal views, 24 lateral views, a blank image and noise."""
    directory = write_phantoms(tmp_path_factory.mktemp("mixed"), per_class=8, size=96)
    for index, path in enumerate(laterals):
        shutil.copy(path, directory / ("clear", "consolidation", "diffuse")[index % 3])
    save_image(np.zeros((64, 64)), directory / "clear/blank.png")
    save_image(np.random.default_rng(0).random((64, 64)), directory / "clear/noise.png")
    return directory


@pytest.fixture(scope="module")
def run(mixed_directory, tmp_path_factory):
    return xrayfuse.train(
        mixed_directory, tmp_path_factory.mktemp("frontal") / "run", features=LBP, folds=2
    )


def test_training_excludes_non_frontal_images(run, laterals):
    exclusions = pd.read_csv(run.folder / "exclusions.csv")
    reasons = {Path(row.path).name: row.reason for row in exclusions.itertuples()}
    assert reasons == dict.fromkeys([path.name for path in laterals], LATERAL_REASON) | {
        "blank.png": "it is blank",
        "noise.png": "it does not look like a frontal chest X-ray",
    }


def test_model_trained_with_lateral_views_accepts_them(mixed_directory, laterals, tmp_path):
    run = xrayfuse.train(
        mixed_directory, tmp_path, features=LBP, folds=2, data={"frontal_only": False}
    )
    assert len(run.predictions) == 50
    assert not run.predict(laterals)["unusual"].any()


def test_data_set_of_lateral_views_is_rejected(laterals, tmp_path):
    table = pd.DataFrame({"path": laterals, "label": ["a", "b"] * 12})
    with pytest.raises(xrayfuse.XrayfuseError, match=r"24 of 24 .* --data.frontal_only false"):
        xrayfuse.train(table, tmp_path, features=LBP)


def test_flagged_rows_have_probabilities_but_no_prediction(run, laterals, phantoms, cli, tmp_path):
    frontal_path = next(phantoms.rglob("*.png"))
    save_image(1 - xrayfuse.read_image(frontal_path), negative := tmp_path / "negative.png")
    cli("predict", run.folder, frontal_path, negative, laterals[0], "--out", tmp_path / "p.csv")
    table = pd.read_csv(tmp_path / "p.csv", keep_default_na=False)
    assert table["unusual_reason"].tolist() == ["", "it looks like a negative", LATERAL_REASON]
    assert (table["prediction"] == "").tolist() == [False, True, True]
    np.testing.assert_allclose(table.filter(regex="^p_").sum(axis=1), 1, atol=1e-5)


def test_test_set_scores_and_counts_lateral_views(run, laterals, tmp_path):
    frontal_paths = sorted(write_phantoms(tmp_path / "test", 2, 96, seed=7).rglob("*.png"))
    labels = [path.parent.name for path in frontal_paths] + ["clear"] * 2
    table = pd.DataFrame({"path": frontal_paths + laterals[:2], "label": labels})
    metrics = xrayfuse.evaluate(run, table, tmp_path / "scores")
    predictions = pd.read_csv(tmp_path / "scores/predictions.csv")
    assert metrics["unusual"] == 2
    assert predictions["prediction"].isna().tolist() == [False] * 6 + [True] * 2


@pytest.mark.parametrize(
    "name", ["format-1/threshold", "format-2/scattering", "format-3/threshold"]
)
def test_stored_models_flag_lateral_views(name, laterals):
    table = xrayfuse.predict(ROOT / "tests/model/stored" / name, laterals[:4])
    assert table["unusual"].all() and (table["prediction"] == "").all()


def test_flagged_numbers_move_to_the_estimate_column():
    table = pd.DataFrame({"prediction": [30.0, 40.0], "unusual": [False, True]})
    cleared = clear_flagged_predictions(table)
    assert cleared["prediction"].isna().tolist() == [False, True]
    assert restore_flagged_predictions(cleared)["prediction"].tolist() == [30, 40]


@pytest.mark.parametrize(
    ("counts", "excluded"),
    [
        ({View.FRONTAL: 10, View.LATERAL: 10, View.OTHER: 1}, {View.LATERAL, View.OTHER}),
        ({View.FRONTAL: 10, View.NEGATIVE: 1, View.SIDEWAYS: 1, View.BLANK: 1}, {View.BLANK}),
        ({View.FRONTAL: 10, View.LATERAL: 1, View.OTHER: 5}, {View.LATERAL}),
        ({View.LATERAL: 1, View.OTHER: 20}, set()),
    ],
)
def test_excluded_views_depend_on_the_data_set(counts, excluded):
    views = np.repeat(list(counts), list(counts.values()))
    assert set(views[find_pixel_reasons(views) != ""]) == excluded


@pytest.mark.parametrize("name", ["results.dcm", "results.xlsx", "results.csv.png"])
def test_predict_rejects_other_output_formats_before_loading(name, cli, tmp_path):
    outcome = cli("predict", "no-run", "no-image", "--out", tmp_path / name, check=False)
    assert "--out must end in .csv" in outcome.error
    assert not any(tmp_path.iterdir())

"""The model card and the learning curve, which share one run."""

import shutil
from copy import copy
from dataclasses import replace
from html import escape

import numpy as np
import pandas as pd
import pytest
import torch
from markdown_it import MarkdownIt

import xrayfuse
from xrayfuse import registry
from xrayfuse.data.phantoms import write_phantoms
from xrayfuse.features.blocks import build_blocks
from xrayfuse.networks.origin import Origin
from xrayfuse.preprocess.options import PreprocessOptions
from xrayfuse.preprocess.preprocessor import Preprocessor
from xrayfuse.report.model_card import _redact_subgroups, summarize_training, write_model_card
from xrayfuse.report.tables import FormattedScore
from xrayfuse.stages import learning_curve
from xrayfuse.stages.checks import check_pretraining

MARKUP_LABEL = "<b>a</b> *b* [c](http://d.example) `e` &amp; \\"
MARKUP_WARD = "x | _y_\n# z"
OPTIONS = {"features": [{"name": "lbp", "regions": 1}], "size": 32, "head": "knn"}


def read_card(run):
    return (run.folder / "model/README.md").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    directory = write_phantoms(tmp_path_factory.mktemp("stjude"), per_class=40, size=96)
    paths = np.transpose([sorted(directory.glob(f"{name}/*.png")) for name in ("clear", "diffuse")])
    table = pd.DataFrame({"path": paths.ravel(), "label": ["normal", MARKUP_LABEL] * 40})
    wards = ["Dr Rare"] * 2 + ["next smallest"] * 12 + [MARKUP_WARD] * 66
    patients = [f"MRN77{index}" for index in [*range(50), *np.repeat(range(50, 65), 2)]]
    return table.assign(patient=patients, ward=wards)


@pytest.fixture(scope="module")
def fitted_splits():
    return []


@pytest.fixture(scope="module")
def run(table, fitted_splits, tmp_path_factory):
    directory, fit_predictor = tmp_path_factory.mktemp("study"), learning_curve.fit_predictor
    table[:60].to_csv(directory / "cohort7.csv", index=False)

    def record_split(features, split, fitter):
        fitted_splits.append((split, features.data.cohort.groups))
        return fit_predictor(features, split, fitter)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(learning_curve, "fit_predictor", record_split)
        options = OPTIONS | {"folds": 2, "by": "ward", "learning_curve": True}
        return xrayfuse.train(directory / "cohort7.csv", directory / "run", **options)


def test_card_states_record_without_paths_or_patients(run, table):
    card = read_card(run)
    assert f"| AUROC | {FormattedScore(run.metrics['auroc'])} |" in card
    assert "60 images of 55 patients" in card and "not a medical device" in card
    assert run.model.holds_training_features and run.model.privacy_notice in card
    private = ["stjude", "cohort7", "MRN77", table["path"][0].stem, "Dr Rare", "next smallest"]
    assert [text for text in [*private, str(run.folder.parent)] if text in card] == []


def test_card_keeps_user_text_as_text(run):
    html = MarkdownIt().enable("table").render(read_card(run))
    assert f"<td>{escape(MARKUP_LABEL)}</td>" in html and "<td>x | _y_ # z</td>" in html
    assert not any(tag in html for tag in ("<b>", "<em>", "<a "))


def test_card_hides_file_names_and_extreme_values_of_subgroups():
    names = ["19 to 40", "41 to 60", "61 to 103", "stjude", "/mnt/pacs", "AP/PA"]
    rows = _redact_subgroups([{"value": name, "n_groups": 20} for name in names], ["stjude"])
    expected = ["up to 40", "41 to 60", "from 61", "no. 4", "no. 5", "AP/PA"]
    assert [row["value"] for row in rows] == expected


def test_card_names_licences_but_no_weights_file(run, no_downloads, tmp_path):
    name, file = "mobilenetv3_small_050", tmp_path / "ward7.pt"
    published = build_blocks([registry.resolve_defaults("feature", name)])
    torch.save(published[0].module.backbone.state_dict(), file)
    supplied = build_blocks(
        [registry.resolve_defaults("feature", {"name": name, "weights": str(file)})]
    )
    preprocessor = Preprocessor(PreprocessOptions(lungs="crop"))
    model = replace(run.model, blocks=published + supplied, preprocessor=preprocessor)
    checks = run.metrics["checks"] | {"pretrained_weights": check_pretraining(model.blocks)}
    write_model_card(tmp_path, model, run.metrics | {"checks": checks})
    card = (tmp_path / "README.md").read_text(encoding="utf-8")
    assert "| apache-2.0, according to timm" in card and "Non-commercial research only" in card
    assert "a supplied network have an unknown origin" in card and "ward7" not in card


@pytest.mark.parametrize("revision", ["4610ca1", None])
def test_card_names_reused_network_and_licence_of_its_start(run, revision, tmp_path):
    source = {"model": "mobilenetv3_small_050", "source_model": "sha256:2c74"}
    origin = Origin("xrayfuse model sha256:2c74", has_record=True, revision=revision)
    block = copy(run.model.blocks[0])
    vars(block).update(part=block.part | source, origin=origin)
    write_model_card(tmp_path, replace(run.model, blocks=[block]), run.metrics)
    card = (tmp_path / "README.md").read_text(encoding="utf-8")
    assert "| the network of xrayfuse model sha256" in card and "supplied" not in card
    assert ("apache-2.0" in card) == bool(revision)


def test_calibrated_card_has_both_data_sets_and_new_scores(run, table, tmp_path):
    local = xrayfuse.calibrate(run, table[60:], tmp_path / "local", threshold="sensitivity=0.8")
    training, calibration = read_card(local).split("## Calibration data")
    assert "60 images of 55 patients" in training and "20 images of 10 patients" in calibration
    assert f"{local.model.named_thresholds[MARKUP_LABEL]:.1%}" in training
    assert f"| AUROC | {FormattedScore(local.metrics['auroc'])} |" in calibration
    assert "| normal | under 11 |" in calibration and "By ward" not in calibration
    assert summarize_training(local.metrics) == summarize_training(run.metrics)


def test_card_of_model_without_its_run_says_that_training_data_are_unknown(run, table, tmp_path):
    shutil.copytree(run.folder / "model", tmp_path / "copy/model")
    shutil.copy(run.folder / "seen.npz", tmp_path / "copy")
    card = read_card(xrayfuse.calibrate(tmp_path / "copy", table[60:], tmp_path / "local"))
    assert "without a record of its training data" in card and "20 images of 10 patients" in card


def test_overwrite_keeps_a_readme_that_is_no_card(run, table, tmp_path):
    readme = shutil.copytree(run.folder, tmp_path / "run") / "model/README.md"
    readme.write_text("Our notes")
    with pytest.raises(xrayfuse.XrayfuseError, match="not even --overwrite"):
        xrayfuse.train(table, tmp_path / "run", overwrite=True, **OPTIONS)
    assert readme.read_text() == "Our notes"


def test_learning_curve_fits_nested_groups_and_ends_at_run_score(
    run, fitted_splits, read_report_text
):
    points = run.metrics["learning_curve"]
    assert [point["n"] for point in points][-2:] == pytest.approx([15, 30], abs=2)
    assert points[-1]["auroc"] == run.metrics["auroc"]
    previous_rows = {}
    for split, groups in fitted_splits:
        rows = split.development
        assert set(previous_rows.get(split.name, ())) <= set(rows)
        assert np.isin(groups, groups[rows]).sum() == len(rows)
        assert not set(groups[rows]) & set(groups[split.test])
        previous_rows[split.name] = rows
    assert len(previous_rows) == 2 and "By training-set size" in read_report_text(run.folder)


def test_learning_curve_of_a_network_is_refused(cli, phantoms, tmp_path):
    arguments = ("train", phantoms, "--out", tmp_path, "--network", "cnn", "--learning_curve")
    assert "needs fixed features" in cli(*arguments, check=False).error

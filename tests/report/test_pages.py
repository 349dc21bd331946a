import re
import shutil
from base64 import b64decode
from io import BytesIO
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from pydicom import Dataset, uid

import xrayfuse
from xrayfuse.data.cohort import Cohort
from xrayfuse.data.manifest import read_manifest
from xrayfuse.data.options import DataOptions
from xrayfuse.report.tables import FormattedScore
from xrayfuse.report.thumbnails import MAX_MISTAKES, ThumbnailGallery

FAST_OPTIONS = {"features": [{"name": "lbp", "regions": 2}], "size": 32}
MARKUP_LABEL = "<i>diffuse</i> & {{co}}"


def format_score(score):
    return str(FormattedScore(score))


def read_report_html(directory):
    return (directory / "report.html").read_text(encoding="utf-8")


def decode_data_uri(uri):
    return np.asarray(Image.open(BytesIO(b64decode(uri.partition(",")[2]))), float)


@pytest.fixture(scope="module")
def run(phantoms, tmp_path_factory):
    """A run with patient ids, a subgroup column, a mislabelled duplicate and markup in a label."""
    directory = tmp_path_factory.mktemp("study")
    paths = sorted(phantoms.glob("*/*.png"))
    table = pd.DataFrame({"path": paths, "label": [path.parent.name for path in paths]})
    table.loc[len(table)] = [shutil.copy(paths[0], directory / "a&b.png"), "diffuse"]
    table = table.replace("diffuse", MARKUP_LABEL)
    table = table.assign(patient=table.index // 2, sex=np.resize(["F", "M", ""], len(table)))
    table.to_csv(directory / "labels.csv", index=False)
    return xrayfuse.train(
        directory / "labels.csv", directory / "run", "fast", folds=3, by="sex", **FAST_OPTIONS
    )


def test_report_shows_verdict_before_recorded_scores(read_report_text, run):
    text, metrics = read_report_text(run.folder), run.metrics
    order = ["synthetic phantoms", metrics["verdict"], "Scores", "Controls", "Confusion", "Methods"]
    assert sorted(order, key=text.index) == order
    for scores in (metrics, metrics["per_patient"], *metrics["controls"].values()):
        assert format_score(scores["balanced_accuracy"]) in text
    for row in metrics["subgroups"]["sex"]:
        assert f"{row['value']} {row['n']} {format_score(row['sensitivity'])}" in text
    assert " ".join(map(str, np.ravel(metrics["confusion_matrix"]))) in text
    assert text.startswith("Training report of study") and "/run lbp + ridge on study" in text
    assert "Learning curves" not in text


def test_report_shows_duplicates_and_largest_errors(read_report_text, run):
    text = read_report_text(run.folder)
    assert "1 is an exact copy" in text
    assert re.search("Exact copies, conflicting labels .*clear-000.png .*a&b.png", text)
    misclassified = run.predictions.query("label != prediction")
    confidence = pd.Series(
        {index: 1 - row[f"p_{row['label']}"] for index, row in misclassified.iterrows()}
    ).sort_values(ascending=False, kind="stable")
    expected = [Path(path).name for path in misclassified["path"][confidence.index[:MAX_MISTAKES]]]
    assert expected
    assert re.findall(r"/(\S+\.png)", text.partition("Worst mistakes")[2]) == expected


def test_report_is_self_contained_and_escapes_names(read_report_text, run, phantoms):
    page = read_report_html(run.folder)
    assert MARKUP_LABEL in read_report_text(run.folder)
    assert not re.search(r"<i>|<script|<link|https?://|url\((?!#)|a&b", page)
    assert all(source.startswith("data:") for source in re.findall(r'src="([^"]*)', page))
    assert str(phantoms) not in page


def test_single_class_evaluation_has_undefined_scores_and_no_dicom_tags(
    read_report_text, run, tmp_path
):
    (tmp_path / "clear").mkdir()
    for index in range(3):
        scan = Dataset()
        scan.PatientID, scan.PatientName = f"MRN-771{index}", "Doe^Jane"
        scan.SOPClassUID = uid.ComputedRadiographyImageStorage
        pixels = np.random.default_rng(index).integers(0, 256, (40, 40), np.uint8)
        scan.set_pixel_data(pixels, "MONOCHROME2", 8)
        scan.save_as(tmp_path / "clear" / f"{index}.dcm", enforce_file_format=True)
    xrayfuse.evaluate(run.folder, tmp_path, tmp_path / "out")
    text = read_report_text(tmp_path / "out")
    assert "AUROC – –" in text
    assert "consolidation was scored" in text
    assert "without refitting" in text
    assert re.match(r"Evaluation of \S+/run ", text)
    assert not re.search(r"MRN-|Doe|synthetic|Controls|None|\bnan\b", text)


def test_report_shows_learning_curves_and_operating_point(read_report_text, phantoms, tmp_path):
    settings = {"network": {"name": "cnn", "filters": [4]}, "trainer": {"max_epochs": 2}}
    settings |= {"data": {"positive": "diffuse"}, "threshold": "specificity=0.8"}
    run = xrayfuse.train(phantoms, tmp_path, "fast", **FAST_OPTIONS, **settings)
    assert f"NPV {format_score(run.metrics['operating_point']['npv'])}" in read_report_text(
        tmp_path
    )
    assert "Epochs run: 2." in read_report_text(tmp_path)
    assert read_report_html(tmp_path).count(">Validation</text>") == 3


def test_comparison_ranks_models_and_lists_failures(
    read_report_text, phantoms, tmp_path, monkeypatch
):
    def raise_error(*_):
        raise ValueError("fit failed")

    monkeypatch.setattr("xrayfuse.heads.bayes.NaiveBayes.fit_encoded", raise_error)
    heads = "svm,knn,naive-bayes"
    ranked = xrayfuse.compare(phantoms, tmp_path, "fast", features="lbp", heads=heads, size=32)
    text, (best, second, _) = read_report_text(tmp_path), ranked["model"]
    assert f"The best model, {best}, is right on {ranked['accuracy'][0]:.1%}" in text
    assert re.search(f"Leaderboard.* {best} .* best .* {second} .*Scores of {best}", text)
    assert "lbp-naive-bayes failed: NaiveBayes: fit failed" in text
    assert "2 models were ranked" in text


def test_gallery_uses_cache_after_timeout_or_file_deletion(phantoms, tmp_path):
    shutil.copytree(phantoms / "clear", tmp_path / "clear")
    cohort = Cohort(read_manifest(tmp_path, DataOptions())).decode()
    decoded, cached = (
        ThumbnailGallery(cohort, seconds).make_thumbnail(0).uri for seconds in (600, -1)
    )
    assert 0 < np.abs(decode_data_uri(decoded) - decode_data_uri(cached)).mean() < 8
    Path(cohort.images.paths[0]).unlink()
    assert ThumbnailGallery(cohort, 600).make_thumbnail(0).uri == cached

"""`score` on tables as other tools write them. No image exists unless a test trains a run."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit, softmax
from sklearn import metrics as sk

import xrayfuse
from xrayfuse import XrayfuseError
from xrayfuse.report.sections import make_section

ROW_COUNT = 60
rng = np.random.default_rng(0)
NAMES = [f"scan{index:03}.png" for index in range(ROW_COUNT)]
IS_CASE = np.arange(ROW_COUNT) % 3 == 0
SCORES = expit(2 * IS_CASE - 1.5 + rng.normal(size=ROW_COUNT)).round(3)
LOGITS = rng.normal(size=(ROW_COUNT, 3)) + np.eye(3)[np.arange(ROW_COUNT) % 3]
LABELS = pd.DataFrame(
    {
        "path": NAMES,
        "label": np.where(IS_CASE, "TB", "Normal"),
        "patient": np.arange(ROW_COUNT) // 2,
    }
)
CLASS_LABELS = LABELS.assign(label=np.resize(["a", "b", "c"], ROW_COUNT))
PREDICTIONS = pd.DataFrame({"path": NAMES, "score": SCORES})


@pytest.fixture
def score(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_score(columns, labels=LABELS, **options):
        table = pd.DataFrame({"path": NAMES} | columns) if isinstance(columns, dict) else columns
        return xrayfuse.score(table, labels, "out", overwrite=True, **options)

    return run_score


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"score": SCORES, "prediction": SCORES > 0.5}, {}),
        ({"p_tb": SCORES, "p_normal": 1 - SCORES}, {}),
        ({"p_Normal": 1 - SCORES}, {}),
        ({"TB": 100 * SCORES, "Normal": 100 - 100 * SCORES}, {}),
        ({"prob": [f"{100 * value:.1f}%".replace(".", ",") for value in SCORES]}, {}),
        ({"cad": 100 * SCORES}, {"score_column": "cad", "scale": "percent"}),
        ({"logit": logit(SCORES)}, {}),
        ({"p_TB": np.log(SCORES), "p_Normal": np.log1p(-SCORES)}, {"scale": "logit"}),
        ({"p_TB": SCORES, "p_not TB": 1 - SCORES}, {}),
        ({"logit_TB": logit(SCORES), "logit_Mass": LOGITS[:, 0]}, {"data": {"positive": "TB"}}),
        ({"score": SCORES, "path": [f"D:\\data\\{name[:-4]}.dcm" for name in NAMES]}, {}),
    ],
)
def test_binary_formats_match_sklearn(score, columns, options):
    metrics = score(columns, **options)
    assert (metrics["positive"], metrics["n"], metrics["n_groups"]) == ("TB", 60, 30)
    expected = {
        "auroc": sk.roc_auc_score(IS_CASE, SCORES),
        "average_precision": sk.average_precision_score(IS_CASE, SCORES),
        "brier": sk.brier_score_loss(IS_CASE, SCORES),
        "balanced_accuracy": sk.balanced_accuracy_score(IS_CASE, SCORES > 0.5),
    }
    assert {key: metrics[key]["value"] for key in expected} == pytest.approx(expected)


def test_other_tasks_match_sklearn(score):
    columns, y = {f"logit_{name}": LOGITS[:, k] for k, name in enumerate("abc")}, np.arange(60) % 3
    metrics = score(columns, CLASS_LABELS)
    expected = sk.roc_auc_score(y, softmax(LOGITS, axis=1), multi_class="ovr")
    assert metrics["auroc"]["value"] == pytest.approx(expected)
    assert metrics["confusion_matrix"] == sk.confusion_matrix(y, LOGITS.argmax(axis=1)).tolist()

    flags = pd.DataFrame({"path": NAMES, "a": y != 1, "b": y != 0, "d": y == 0})
    metrics, truth = score(columns, flags), flags[["a", "b"]]
    assert metrics["auroc"]["value"] == pytest.approx(sk.roc_auc_score(truth, LOGITS[:, :2]))
    expected = sk.f1_score(truth, LOGITS[:, :2] > 0, average="macro")
    assert metrics["macro_f1"]["value"] == pytest.approx(expected)

    truth, predicted = LOGITS[:, 0].round(3), LOGITS[:, :2].mean(axis=1)
    metrics = score({"y_pred": predicted}, LABELS.assign(label=truth), task="regression")
    assert metrics["r2"]["value"] == pytest.approx(sk.r2_score(truth, predicted))
    assert metrics["mae"]["value"] == pytest.approx(sk.mean_absolute_error(truth, predicted))
    assert metrics["coverage"]["value"] is None
    assert xrayfuse.Run("out").to_predictions().outputs[:, 0] == pytest.approx(predicted)


@pytest.mark.parametrize(
    ("columns", "labels", "message"),
    [
        ({"score": logit(SCORES)}, LABELS, "--scale logit"),
        ({"score": 100 * SCORES}, LABELS, "--scale percent"),
        ({"score": ["error", *SCORES[1:]]}, LABELS, r"'error' \(row 0\)"),
        ({"score": SCORES, "prob": SCORES}, LABELS, "--score_column"),
        ({"prob": np.maximum(SCORES, 1 - SCORES)}, LABELS, "of the predicted class"),
        ({"score": SCORES}, LABELS.replace({"Normal": "COVID"}), "--data.positive"),
        ({"p_a": SCORES}, CLASS_LABELS, "--data.positive"),
        ({"p_0": SCORES, "p_1": 1 - SCORES}, LABELS, "as in p_Normal, p_TB"),
        ({"p_a": SCORES, "p_x": 1 - SCORES}, CLASS_LABELS, "it has the classes a, x"),
        ({"p_TB": SCORES, "p_Normal": SCORES}, LABELS, "--task multilabel"),
        (pd.concat([PREDICTIONS, PREDICTIONS.assign(score=0.1)]), LABELS, "several folds"),
        ({"score": SCORES, "path": range(60)}, LABELS, "none of its images"),
        (
            {"score": SCORES},
            LABELS.assign(path=[f"{i % 2}/{NAMES[i // 2]}" for i in range(60)]),
            "could be",
        ),
        ({"score": SCORES}, LABELS.assign(split=["train", "test"] * 30), "split=test"),
        ({"score": SCORES, "split": ["train", "test"] * 30}, LABELS, "rows of one split"),
    ],
)
def test_ambiguous_predictions_are_refused(score, tmp_path, columns, labels, message):
    with pytest.raises(XrayfuseError, match=message):
        score(columns, labels)
    assert not (tmp_path / "out").exists()


def test_every_row_is_accounted_for(score, tmp_path):
    labels = LABELS.assign(path="test/" + LABELS["path"], view=["LL"] + ["PA"] * 59)
    table = PREDICTIONS.assign(path="/content/test/" + LABELS["path"], fold=np.arange(60) % 2)
    table.loc[1, "score"] = np.nan
    strangers = pd.DataFrame({"path": ["other.png", "/content/train/scan009.png"], "score": 0.5})
    metrics = score(pd.concat([table.drop(index=2), table[5:7], strangers]), labels, by="fold")
    counts = {"total": 63, "scored": 57, "repeated": 2, "blank": 1, "unmatched": 2, "excluded": 1}
    assert metrics["external"]["rows"] == counts
    assert metrics["auroc"]["value"] == pytest.approx(sk.roc_auc_score(IS_CASE[3:], SCORES[3:]))
    kinds = pd.read_csv("out/exclusions.csv")["kind"].value_counts().to_dict()
    assert kinds == {"not_frontal": 1, "no_prediction": 2, "unlabelled": 2}
    assert [row["n"] for row in metrics["subgroups"]["fold"]] == [28, 29]
    page = (tmp_path / "out/report.html").read_text()
    assert "28 patients are in several folds" in page and "2 labelled images have no" in page
    assert "Whether some images are copies of others: the images were not opened" in page
    assert "did not learn from" not in page and "none is a copy" not in page


def test_thresholds_are_given_or_chosen_on_other_groups(score, tmp_path):
    point = score({"score": SCORES}, threshold=0.3)["operating_point"]
    assert point["sensitivity"]["value"] == pytest.approx(sk.recall_score(IS_CASE, SCORES >= 0.3))

    def choose_thresholds(scores):
        score({"score": scores}, threshold="sensitivity=0.9")
        return xrayfuse.Run("out").predictions["threshold"]

    before, after = choose_thresholds(SCORES), choose_thresholds(np.r_[0, 0, SCORES[2:]])
    assert after[:2].equals(before[:2]) and not after.equals(before)
    assert "Thresholds were chosen on these images" in (tmp_path / "out/report.html").read_text()
    with pytest.raises(XrayfuseError, match="must be a probability"):
        score({"score": SCORES}, threshold=30)


@pytest.mark.parametrize(
    "options", [{"threshold": "sensitivity=0.9", "data": {"positive": "1"}}, {"task": "regression"}]
)
def test_run_predictions_reproduce_run(score, cli, metrics_of, phantoms, tmp_path, options):
    paths = sorted(phantoms.glob("*/*.png"))
    labels = LABELS.assign(path=paths, label=np.arange(60) // 20, sex=["F", "M"] * 30)
    labels.to_csv("labels.csv", index=False)
    features = [{"name": "lbp", "regions": 1}]
    run = xrayfuse.train("labels.csv", "run", features=features, size=32, by="sex", **options)
    labels.assign(path=[f"{path.parent.name}/{path.stem}" for path in paths]).to_csv("moved.csv")
    cli("score", "run/predictions.csv", "moved.csv", "--out", "out", "--by", "sex")
    metrics = metrics_of(tmp_path / "out")
    for key in ("n_groups", "auroc", "macro_f1", "brier", "mae", "r2", "coverage"):
        assert metrics.get(key) == pytest.approx(run.metrics.get(key))
    assert metrics["per_patient"]["n"] == run.metrics["per_patient"]["n"]
    assert xrayfuse.compare_runs([run, "out"])["difference"][1] == pytest.approx(0)
    error = cli(
        "score", "run/predictions.csv", "moved.csv", "--out", "run", "--overwrite", check=False
    ).error
    assert "is an input" in error


def test_paired_means_are_over_findings_that_both_runs_scored(score, tmp_path):
    flags = pd.DataFrame({"path": NAMES, "a": IS_CASE, "b": np.arange(60) < 3})
    columns = {"p_a": SCORES, "p_b": SCORES[::-1]}
    score(columns, flags)
    (tmp_path / "out").rename("both")
    assert score(columns, flags, threshold="sensitivity=0.9")["too_rare"] == ["b"]
    table = xrayfuse.compare_runs(["both", "out"])
    assert table["value"].tolist() == pytest.approx([sk.roc_auc_score(IS_CASE, SCORES)] * 2)


def test_figures_accept_scores(score, monkeypatch):
    monkeypatch.setattr("xrayfuse.workflows.figures.FORMATS", ["svg"])
    score({"score": SCORES})
    names = {file.name for file in xrayfuse.figures("out")}
    assert {"roc.svg", "decision-curve.svg", "flow.svg", "scores.csv"} <= names


def test_binary_calibration_chart_shows_a_shift(score):
    """The likeliest class is right in 70% at a stated 70%, but both probabilities are too low."""
    is_case = np.r_[np.arange(30) < 15, np.arange(30) < 27]
    labels = LABELS.assign(label=np.where(is_case, "TB", "Normal"))
    section = make_section(score({"score": np.repeat([0.3, 0.7], 30)}, labels))
    charts = section.build_charts(xrayfuse.Run("out").to_predictions())
    [dots] = [chart.dots for chart in charts if chart.title == "Calibration"]
    np.testing.assert_allclose(np.array(dots)[:, :2], [[30, 50], [70, 90]], atol=1e-4)
    assert "calibration refer to TB" in section.format_chart_note()


@pytest.mark.parametrize(("dropped", "unit"), [([], "known patient"), (["patient"], "image")])
def test_report_names_the_unit_of_intervals(score, dropped, unit, tmp_path):
    score(PREDICTIONS, LABELS.drop(columns=dropped))
    assert f"take each {unit} as one unit" in (tmp_path / "out/report.html").read_text("utf-8")

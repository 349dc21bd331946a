import json
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageOps

import xrayfuse
from xrayfuse.cli.commands import run_audit
from xrayfuse.data.phantoms import draw_phantom
from xrayfuse.evaluation import shortcuts
from xrayfuse.report.audit_results import list_audit_results


def get_statuses(audit):
    return {result.topic: result.status for result in list_audit_results(audit)}


def get_balanced_accuracy(audit, name):
    return audit["shortcuts"][name]["balanced_accuracy"]["value"]


@pytest.fixture(scope="module")
def flawed_directory(phantoms, tmp_path_factory):
    """A directory with the audit of a table that has one of each flaw."""
    directory = tmp_path_factory.mktemp("flawed")
    paths = sorted(phantoms.glob("*/*.png"))
    rows = [(path, path.parent.name, f"p{index}", "train") for index, path in enumerate(paths[3:])]
    shutil.copy(paths[10], directory / "exact.png")
    Image.open(paths[30]).resize((128, 128)).save(directory / "near.jpg", quality=95)
    ImageOps.invert(Image.open(paths[0])).save(directory / "negative.png")
    Image.new("L", (96, 96), 90).save(directory / "blank.png")
    (directory / "broken.png").write_text("no image")
    rows += [
        ("exact.png", "clear", "q1", "test"),
        ("near.jpg", "diffuse", "q2", "train"),
        ("negative.png", "clear", "q3", "train"),
        ("blank.png", "clear", "q4", "train"),
        ("broken.png", "clear", "q5", "train"),
        (paths[1], "clear", "p0", "test"),
    ]
    table = pd.DataFrame(rows, columns=["path", "label", "patient", "split"])
    table["site"] = table["label"].str[:2]
    table["sex"] = np.resize(["F", "M"], len(table))
    table["study_id"], table["accession"] = table.index // 9, table.index
    table["notes"] = [f"seen on day {day}" for day in table.index]
    table.to_csv(directory / "labels.csv", index=False)
    xrayfuse.audit(directory / "labels.csv", directory / "out", check_labels=False)
    return directory


@pytest.fixture(scope="module")
def audit(flawed_directory):
    return json.loads((flawed_directory / "out" / "audit.json").read_text())


def test_duplicates_are_listed_with_label_conflicts(flawed_directory, audit):
    duplicates = pd.read_csv(flawed_directory / "out" / "duplicates.csv")
    assert list(duplicates) == ["path", "group"]
    names = duplicates["path"].str.split(r"[/\\]").str[-1].groupby(duplicates["group"]).agg(set)
    assert names.tolist() == [
        {"synthetic-clear-010.png", "exact.png"},
        {"synthetic-consolidation-010.png", "near.jpg"},
    ]
    assert [list(labels.values()) for labels in audit["conflicts"]] == [
        ["consolidation", "diffuse"]
    ]


def test_leaks_distinguish_duplicates_from_shared_patients(flawed_directory, audit):
    [leak] = audit["leaks"]
    assert (leak["split"], leak["shared_with"]) == ("test", "train")
    assert leak["copies"] == [str(flawed_directory / "exact.png")]
    assert [path[-13:] for path in leak["patients"]] == ["clear-001.png"]
    assert audit["splits"]["test"] == {"clear": 2, "consolidation": 0, "diffuse": 0}


def test_only_faulty_files_are_reported(flawed_directory, audit):
    assert [file["path"] for file in audit["unreadable"]] == [str(flawed_directory / "broken.png")]
    assert audit["blank"] == [str(flawed_directory / "blank.png")]
    assert audit["inverted"] == [str(flawed_directory / "negative.png")]


def test_column_controls_skip_identifiers_and_free_text(audit):
    assert [name for name in audit["shortcuts"] if ":" in name] == ["column:site", "column:sex"]
    assert get_balanced_accuracy(audit, "column:site") == 1
    assert get_balanced_accuracy(audit, "column:sex") < 0.5


def test_report_shows_results_and_thumbnails(flawed_directory, audit):
    page = (flawed_directory / "out" / "report.html").read_text(encoding="utf-8")
    assert "look at its shortcuts, sites, leaks, copies, conflicting labels and images." in page
    assert "1 of 2 test images has a copy in train." in page
    assert "not an image of a known format" in page
    assert page.count("<img") == 2 * 2 + 1  # Two pairs of copies, and the negative.
    assert "blank.png</b>: it is blank" in page


def test_marker_outside_the_lungs_is_a_shortcut(phantoms, audit, tmp_path, monkeypatch):
    monkeypatch.setattr(shortcuts, "MAX_SEGMENTED", 30)
    for name in ("clear", "diffuse"):
        (tmp_path / name).mkdir()
        for path in (phantoms / name).iterdir():
            image = Image.open(path)
            if name == "diffuse":
                image.paste(160, (0, 0, 24, 18))
            image.save(tmp_path / name / path.name)
    marked = xrayfuse.audit(tmp_path, tmp_path / "out", check_labels=False)
    assert (
        min(get_balanced_accuracy(marked, "border"), get_balanced_accuracy(marked, "outside_lungs"))
        > 0.9
    )
    assert marked["shortcuts"]["outside_lungs"]["n"] <= 30
    assert (
        max(get_balanced_accuracy(audit, "border"), get_balanced_accuracy(audit, "outside_lungs"))
        < 0.55
    )


def test_column_correlated_with_a_rare_class_is_a_shortcut(write_noise, tmp_path):
    paths = write_noise(tmp_path, {"ill": 12, "well": 96})
    # Even among the AP images, most are well.
    view = ["AP"] * 36 + ["PA"] * 72
    table = pd.DataFrame({"path": paths, "label": [p.parent.name for p in paths], "view": view})
    table.to_csv(tmp_path / "labels.csv", index=False)
    audit = xrayfuse.audit(tmp_path / "labels.csv", tmp_path / "out", check_labels=False)
    assert get_balanced_accuracy(audit, "column:view") == pytest.approx(0.875)
    assert get_statuses(audit)["Shortcuts"] == get_statuses(audit)["Class balance"] == "attention"


@pytest.mark.parametrize(
    ("counts", "skipped"),
    [
        ({"a": 1}, {"Shortcuts", "Leaks", "Doubtful labels"}),
        ({"a": 8, "b": 4}, {"Shortcuts", "Leaks", "Doubtful labels"}),
        ({"a": 2, "b": 6, "c": 6}, {"Small classes", "Outside the lungs", "Leaks"}),
    ],
)
def test_checks_that_cannot_run_are_marked_skipped(write_noise, tmp_path, counts, skipped):
    write_noise(tmp_path / "data", counts)
    audit = xrayfuse.audit(tmp_path / "data", tmp_path / "out")
    assert {
        topic for topic, status in get_statuses(audit).items() if status == "skipped"
    } == skipped
    assert audit["data"]["counts"] == counts
    assert (tmp_path / "out" / "duplicates.csv").read_text().split() == ["path,group"]


def test_audit_command_detects_leaks_into_a_test_set(write_noise, tmp_path, capsys):
    for name, count in {"train": 3, "other": 1}.items():
        write_noise(tmp_path / name, {"a": count, "b": count})
    arguments = [tmp_path / "train", "--test", tmp_path / "other", "--out", tmp_path / "out"]
    run_audit(list(map(str, arguments)))
    assert "2 of 2 test images have a copy in train" in capsys.readouterr().out
    with pytest.raises(xrayfuse.XrayfuseError, match="--overwrite"):
        run_audit(list(map(str, arguments)))


def test_flipped_labels_rank_first_among_doubtful_labels(tmp_path, cli):
    rng, paths = np.random.default_rng(0), [tmp_path / f"{index}.png" for index in range(80)]
    for index, path in enumerate(paths):
        pixels = draw_phantom("clear", 96, rng) + (index % 2) * rng.normal(0, 0.04, (96, 96))
        Image.fromarray((255 * pixels.clip(0, 1)).astype(np.uint8)).save(path)
    table = pd.DataFrame({"path": paths, "label": ["smooth", "grainy"] * 40})
    flips = {3: "smooth", 20: "grainy", 41: "smooth", 66: "grainy"}
    table.loc[list(flips), "label"] = list(flips.values())
    table.to_csv(tmp_path / "labels.csv", index=False)
    output = cli("audit", tmp_path / "labels.csv", "--out", tmp_path / "audit").out
    ranked = pd.read_csv(tmp_path / "audit" / "doubtful-labels.csv")
    assert set(ranked["path"][ranked["doubtful"]]) == {str(paths[row]) for row in flips}
    assert ranked["doubtful"][:4].all()
    assert "ATTENTION Doubtful labels" in output
    assert "<h2>Doubtful labels" in (tmp_path / "audit" / "report.html").read_text("utf-8")

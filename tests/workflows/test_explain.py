import shutil

import pandas as pd
import pytest
from PIL import Image

import xrayfuse


@pytest.fixture(scope="module")
def run(phantoms, tmp_path_factory):
    features = [{"name": "lbp", "size": 64, "regions": 2}, {"name": "hog", "size": 32}]
    out = tmp_path_factory.mktemp("run")
    return xrayfuse.train(phantoms, out, "fast", features=features, preprocess={"lungs": "crop"})


@pytest.fixture
def scans(phantoms, tmp_path):
    for name in ("clear", "diffuse"):
        (tmp_path / "scans" / name).mkdir(parents=True)
        shutil.copy(min(phantoms.glob(f"{name}/*")), tmp_path / "scans" / name / "1.png")
    return tmp_path / "scans"


def test_explain_writes_figures_and_agrees_with_predict(cli, run, scans, tmp_path):
    out = tmp_path / "out"
    assert "2 of 2 explanations" in cli("explain", run.folder, scans, "--out", out).out
    table, predicted = (
        pd.read_csv(out / "explanations.csv"),
        run.predict(scans).drop(columns="model"),
    )
    pd.testing.assert_frame_equal(table[list(predicted)], predicted, check_dtype=False, atol=1e-5)
    assert table["picture"].tolist() == ["clear/1.png", "diffuse/1.png"]
    first, second = (Image.open(out / name) for name in table["picture"])
    assert first.mode == "RGB"
    assert first.tobytes() != second.tobytes()
    assert table[["share_lbp", "share_hog"]].abs().sum(axis=1).tolist() == pytest.approx([1, 1])
    assert table["area_in_lungs"].between(0.3, 0.9).all()


def test_bad_images_are_reported_and_the_rest_explained(cli, run, scans, tmp_path):
    (scans / "broken.png").write_text("no picture")
    Image.new("L", (40, 40)).save(scans / "empty.png")
    outcome = cli("explain", run.folder, scans, "--out", tmp_path / "out", check=False)
    assert "broken.png (not an image" in outcome.error
    assert "empty.png: the lung mask is implausible" in outcome.err
    table = pd.read_csv(tmp_path / "out" / "explanations.csv")
    assert table["error"].notna().tolist() == [True, False, False, False]
    assert table["area_in_lungs"].notna().tolist() == [False, True, True, False]
    assert len(list((tmp_path / "out").rglob("*.png"))) == 3


def test_explain_fails_if_every_file_is_unreadable(cli, run, tmp_path):
    (tmp_path / "a.png").touch()
    outcome = cli("explain", run.folder, tmp_path / "a.png", "--out", tmp_path / "out", check=False)
    assert "empty file" in outcome.error
    assert "0 of 1" in outcome.out


def test_overwrite_replaces_results_but_never_inputs(run, scans, tmp_path):
    out, masks = tmp_path / "out", tmp_path / "masks"
    xrayfuse.explain(run.folder, scans / "clear", out, grid=3)
    with pytest.raises(xrayfuse.XrayfuseError, match=r"1\.png exists"):
        xrayfuse.explain(run.folder, scans / "diffuse", out)
    with pytest.raises(xrayfuse.XrayfuseError, match=r"explanations\.csv exists"):
        xrayfuse.explain(run.folder, scans, out)
    assert len(xrayfuse.explain(run.folder, scans, out, grid=3, overwrite=True)) == 2
    xrayfuse.segment(scans, masks)
    for input_directory in (scans, masks):
        with pytest.raises(xrayfuse.XrayfuseError, match="is an input"):
            xrayfuse.explain(run.folder, scans, input_directory, masks=str(masks), overwrite=True)


def test_grid_out_of_range_is_refused(cli, run, scans, tmp_path):
    outcome = cli("explain", run.folder, scans, "--out", tmp_path / "o", "--grid", 0, check=False)
    assert "--grid must be from 3 to 32" in outcome.error

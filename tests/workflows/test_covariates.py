"""Covariates, subgroups and folds read a column with the same type."""

import pandas as pd
import pytest

import xrayfuse
from xrayfuse.errors import XrayfuseError

SETTINGS = {"features": "lbp", "size": 32, "head": "softmax"}


@pytest.fixture(scope="module")
def table(phantoms):
    paths = sorted(phantoms.glob("*/*.png"))[:40]
    rows = range(len(paths))
    return pd.DataFrame(
        {
            "path": paths,
            "label": [path.parent.name for path in paths],
            "Patient Age": ["old" if row == 3 else str(20 + 7 * row % 60) for row in rows],
            "accession": [f"{5_100_000 + row}A" for row in rows],
            "ddimer": [f"{1025 + 50 * row:,}" for row in rows],
            "fold": ["2?" if row == 5 else str(row % 3) for row in rows],
        }
    )


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"covariates": "accession"}, "--covariates accession: the column is an identifier"),
        ({"by": "accession"}, "--by accession: the column is an identifier"),
        ({"covariates": "ddimer"}, r"'1,025' \(row 0\).*thousands or decimals"),
        ({"folds": "fold"}, r"'2\?' \(row 5\)"),
    ],
)
def test_unusable_column_is_refused(table, tmp_path, option, message):
    with pytest.raises(XrayfuseError, match=message):
        xrayfuse.train(table, tmp_path / "run", **SETTINGS, **option)


def test_age_is_read_by_any_alias_and_checked(table, tmp_path, capsys):
    xrayfuse.train(table, tmp_path / "run", covariates="Patient Age", **SETTINGS)
    assert "'old' (row 3)" in " ".join(capsys.readouterr().err.split())
    inputs = pd.DataFrame({"path": table["path"][0], "age": ["62", "062Y", "320", ""]})
    predictions = xrayfuse.predict(tmp_path / "run", inputs)
    probabilities = predictions.filter(regex="^p_").to_numpy()
    assert probabilities[0] == pytest.approx(probabilities[1])
    assert predictions["unusual"].tolist() == [False, False, True, False]
    assert "320" in predictions["unusual_reason"][2]
    assert predictions["imputed"].tolist() == ["", "", "", "Patient Age"]
    with pytest.raises(XrayfuseError, match="thousands or decimals"):
        xrayfuse.predict(tmp_path / "run", inputs.assign(age="1,025"))

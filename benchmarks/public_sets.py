"""Reads public data sets from a directory that has a subdirectory for each."""

from pathlib import Path

import pandas as pd

SETS = ("nih", "shenzhen", "kermany", "radiography")
# Two hospitals whose labels have these findings in common.
SITES = ("nih", "openi")
SHARED_FINDINGS = ["Atelectasis", "Cardiomegaly", "Effusion", "Emphysema", "Nodule"]
NO_FINDING = "No Finding"


def read_set(root: Path, name: str) -> pd.DataFrame:
    """Return a table with the columns `path`, `label` and `patient`."""
    directory = root.resolve() / name
    if name == "nih":
        table = pd.read_csv(directory / "Data_Entry_2017.csv")
        files = {path.stem: path for path in directory.glob("images/*")}
        paths = [files[Path(image).stem] for image in table["Image Index"]]
        labels, patients = table["Finding Labels"], table["Patient ID"]
    elif name == "openi":
        table = pd.read_csv(directory / "labels.csv")
        paths, labels, patients = directory / table["path"], join_findings(table), table["patient"]
    elif name == "kermany":
        table = pd.read_csv(directory / "labels.csv")
        paths, labels, patients = directory / table["path"], table["label"], table["patient"]
    elif name == "shenzhen":
        paths = sorted(directory.glob("CHNCXR_*"))
        labels = ["tuberculosis" if path.stem.endswith("_1") else "normal" for path in paths]
        patients = [path.stem for path in paths]
    else:
        paths = sorted(directory.glob("*/*.png"))
        return pd.DataFrame(
            {"path": map(str, paths), "label": [path.parent.name for path in paths]}
        )
    patients = [f"{name}-{patient}" for patient in patients]
    return pd.DataFrame({"path": map(str, paths), "label": labels, "patient": patients})


def read_sites(root: Path) -> pd.DataFrame:
    """Return the images of `SITES` in one table, with a `site` column."""
    return pd.concat([read_set(root, site).assign(site=site) for site in SITES], ignore_index=True)


def join_findings(indicators: pd.DataFrame) -> pd.Series:
    """Return a label for each row, from the 0/1 columns of `SHARED_FINDINGS`."""
    is_present = indicators[SHARED_FINDINGS] == 1
    return is_present.apply(lambda row: "|".join(row.index[row]) or NO_FINDING, axis=1)


def save_table(table: pd.DataFrame, file: Path) -> Path:
    table.to_csv(file, index=False)
    return file

"""Detect which command wrote a file or directory from its content, for every format version."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from xrayfuse.model.diagnostics import OPTIONAL_COLUMNS
from xrayfuse.report.formatting import CARD_FILE, CARD_SIGNATURE

LOG_PATTERNS = tuple(
    f"logs/*/version_*/{name}" for name in ("metrics.csv", "hparams.yaml", "checkpoints/*.ckpt")
)
MODEL_PATTERNS = (
    *("model/model.json", "model/arrays.safetensors", "model/block-*.safetensors"),
    *("model/lungs.safetensors", "model/framer.safetensors", "model/step-*.*"),
    f"model/{CARD_FILE}",
)
SCORE_FILES = ("predictions.csv", "exclusions.csv", "report.html", "metrics.json")
CANDIDATE_FILES = ("config.yaml", "predictions.csv", "metrics.json")
LEADING_FEATURE_COLUMNS = ["path", "label", "group", "split"]
UID_COLUMNS = ("study_uid", "series_uid", "instance_uid")
OUTPUT_COLUMN_PATTERN = "path|prediction|low|high|unusual|model|p_.*|threshold(_.*)?"
PREDICTION_COLUMN = re.compile(
    "|".join([OUTPUT_COLUMN_PATTERN, *OPTIONAL_COLUMNS, *UID_COLUMNS]), re.S
)
FIGURES_INDEX = ".figures.json"
FIGURE_PATTERN = re.compile(r"(figures|tables)/[\w-]+\.\w+")
# The PNG text chunk that records the writing command.
PNG_SIGNATURE_KEY = "Software"


@dataclass(frozen=True)
class OutputLayout:
    """The files in a command's output directory.

    Attributes:
        patterns: Glob patterns. The last names the completion marker, a JSON object with `keys`.
    """

    command: str
    patterns: tuple[str, ...]
    keys: frozenset[str]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(pattern.partition("/")[0] for pattern in self.patterns))

    def list_files(self, directory: Path) -> list[Path]:
        """Return the files that match `patterns`, in that order, without any added by the user."""
        matches = (file for pattern in self.patterns for file in sorted(directory.glob(pattern)))
        return [file for file in matches if file.is_file() and not _is_user_file(file, directory)]


CANDIDATE_PATTERNS = tuple(f"models/**/{name}" for name in CANDIDATE_FILES)
COMPARISON = OutputLayout(
    "compare",
    (*CANDIDATE_PATTERNS, *LOG_PATTERNS, "splits.csv", "leaderboard.csv", *SCORE_FILES[1:]),
    frozenset({"best", "controls", "fits"}),
)
RUN = OutputLayout(
    "train",
    ("config.yaml", "splits.csv", *LOG_PATTERNS, "seen.npz", *MODEL_PATTERNS, *SCORE_FILES),
    frozenset({"controls", "fits"}),
)
CALIBRATION = OutputLayout(
    "calibrate", ("seen.npz", *MODEL_PATTERNS, *SCORE_FILES), frozenset({"before", "left_out"})
)
EVALUATION = OutputLayout("evaluate", SCORE_FILES, frozenset({"left_out", "n_groups"}))
SCORING = OutputLayout("score", SCORE_FILES, frozenset({"external", "n_groups"}))
AUDIT = OutputLayout(
    "audit",
    ("duplicates.csv", "doubtful-labels.csv", "exclusions.csv", "report.html", "audit.json"),
    frozenset({"shortcuts", "leaks"}),
)


def detect_layout(directory: Path) -> OutputLayout | None:
    for layout in (COMPARISON, RUN, CALIBRATION, EVALUATION, SCORING, AUDIT):
        if layout.keys <= _read_json_keys(directory / layout.patterns[-1]):
            return layout
    # A run with a corrupt metrics.json must remain replaceable by `train`.
    has_model = {"xrayfuse", "fitted"} <= _read_json_keys(directory / "model/model.json")
    return RUN if has_model and (directory / "seen.npz").exists() else None


def list_figure_files(directory: Path) -> list[Path]:
    """Return the index that `figures` wrote to `directory`, and the files listed in it."""
    try:
        names = json.loads((directory / FIGURES_INDEX).read_bytes())
    except (OSError, ValueError):
        return []
    files = [directory / name for name in names if FIGURE_PATTERN.fullmatch(str(name))]
    return [directory / FIGURES_INDEX, *filter(Path.is_file, files)]


def get_candidate_directory(name: str) -> Path:
    """Return the directory of model `name`, relative to its comparison."""
    return Path("models", re.sub(r"[^\w+/-]", "_", name).strip("/"))


def detect_writing_command(file: Path) -> str | None:
    """Return the name of the command that wrote `file`, or None."""
    detectors = {
        ".png": _detect_png_writer,
        ".parquet": _detect_parquet_writer,
        ".npz": _detect_npz_writer,
        ".onnx": _detect_onnx_writer,
    }
    with suppress(Exception):  # A file that cannot be parsed was not written by xrayfuse.
        return detectors.get(file.suffix.lower(), _detect_csv_writer)(file)
    return None


def _detect_png_writer(file: Path) -> str | None:
    with Image.open(file) as image:
        program, _, command = image.info.get(PNG_SIGNATURE_KEY, "").partition(" ")
    return command if program == "xrayfuse" else None


def _detect_parquet_writer(file: Path) -> str | None:
    from pyarrow.parquet import read_schema

    schema = read_schema(file)
    # pandas adds schema metadata, so its presence means that the user saved the file again.
    if schema.metadata:
        return None
    if _are_prediction_columns(schema.names):
        return "predict"
    return "extract" if _are_feature_columns(schema.names) else None


def _detect_onnx_writer(file: Path) -> str | None:
    import onnx

    return "export" if onnx.load(file).producer_name == "xrayfuse" else None


def _detect_npz_writer(file: Path) -> str | None:
    with np.load(file) as arrays:
        names = arrays.files[:4] + arrays.files[-2:]
    return "extract" if names == [*LEADING_FEATURE_COLUMNS, "names", "X"] else None


def _detect_csv_writer(file: Path) -> str | None:
    first_row = pd.read_csv(file, nrows=1)
    columns = first_row.columns.tolist()
    has_figures = columns[:2] == ["path", "picture"] and "area_in_lungs" in columns
    if has_figures or columns == ["path", "error"]:
        return "explain"
    if _are_prediction_columns(columns):
        return "predict"
    is_numeric = first_row.iloc[:, -1].dtype.kind == "f"
    return "extract" if _are_feature_columns(columns) and is_numeric else None


def _are_prediction_columns(columns: list[str]) -> bool:
    has_required_columns = columns[:2] == ["path", "prediction"] and "unusual" in columns
    return has_required_columns and all(map(PREDICTION_COLUMN.fullmatch, columns))


def _are_feature_columns(columns: list[str]) -> bool:
    """Require the leading columns, and that the last two columns share a block prefix."""
    blocks = {name.partition("_")[0] for name in columns[4:][-2:] if "_" in name}
    return columns[:4] == LEADING_FEATURE_COLUMNS and len(blocks) == 1 and "_" in columns[-1]


def _is_user_file(file: Path, directory: Path) -> bool:
    """Whether `file` is no model card, or is under `models/` and was not written by `compare`."""
    if file.name == CARD_FILE:
        return CARD_SIGNATURE.encode() not in file.read_bytes()
    if not file.is_relative_to(directory / "models"):
        return False
    keys = _read_json_keys(file.with_name("metrics.json"))
    return "fits" not in keys or "controls" in keys


def _read_json_keys(file: Path) -> set[str]:
    content: Any = None
    with suppress(OSError, ValueError):
        content = json.loads(file.read_bytes())
    return set(content) if isinstance(content, dict) else set()

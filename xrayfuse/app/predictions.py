"""A run's predictions and explanations for uploaded files."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PureWindowsPath

import numpy as np
import pandas as pd
from PIL import Image

from xrayfuse.app.directories import Directories
from xrayfuse.app.runs import SavedRun
from xrayfuse.data.inputs import is_table
from xrayfuse.data.tables import find_role_column, read_table
from xrayfuse.errors import UnreadableImageError, XrayfuseError
from xrayfuse.explanation.drawing import draw
from xrayfuse.explanation.explanation import explain_targets
from xrayfuse.io.files import IMAGE_SUFFIX
from xrayfuse.model.diagnostics import describe_shift, format_captions, report_diagnostics
from xrayfuse.model.inference import build_table, predict_rows
from xrayfuse.model.model import Model
from xrayfuse.model.saving import load_model
from xrayfuse.results.writing import write_csv
from xrayfuse.runtime.devices import parse_device

# In the order of the table's rows.
STATUSES = ("unreadable", "unusual", "predicted with a warning", "predicted")
UNREADABLE, UNUSUAL, WARNED, PREDICTED = STATUSES


@dataclass(eq=False)
class Predictions:
    """Each table has a row for each image, indexed by file name.

    Attributes:
        inputs: The model's inputs: the `path` and any covariates.
        display_table: The formatted rows, sorted by `status`, which is one of `STATUSES`.
        counts: How often each class or finding is predicted, excluding unusual images.
        notes: Why each unused table was ignored, and any warning of a shift in the batch.
    """

    run: SavedRun
    inputs: pd.DataFrame
    display_table: pd.DataFrame
    status: pd.Series
    counts: dict[str, int]
    file: Path
    notes: list[str]

    @property
    def first_predicted_name(self) -> str | None:
        is_predicted = self.status[self.inputs.index].isin([WARNED, PREDICTED])
        return next(iter(self.inputs.index[is_predicted]), None)


def predict_uploads(
    directories: Directories, run: SavedRun, uploaded_files: Sequence[str]
) -> Predictions | None:
    """Predict `uploaded_files`. If there are none, only load and validate the model."""
    model = _load_cached_model(run, "predict")
    if not uploaded_files:
        return None
    inputs, notes = _read_inputs(uploaded_files)
    try:
        model.require_covariates(inputs)
    except XrayfuseError as error:
        raise XrayfuseError(". ".join([str(error), *notes])) from None
    result = predict_rows(model, inputs, parse_device(None))
    shift = describe_shift(model.outlier_detector, inputs, result.summaries, result.diagnostics)
    if shift:
        notes.append(f"{shift} Label a sample, open it on Data, and calibrate the run on Results")
    table = build_table(model, inputs, result)
    # A file that holds no image keeps its row, so that every upload is accounted for.
    table = table.assign(path=inputs.index, error=table["error"] + table["skipped"], skipped="")
    file = directories.create_served_directory() / "predictions.csv"
    write_csv(report_diagnostics(table), file)

    table.index = inputs.index
    display_table = _format_display_table(table, model)
    status = pd.Series(PREDICTED, table.index).case_when(
        [
            (table["error"] != "", UNREADABLE),
            (table["unusual"], UNUSUAL),
            (display_table["Warning"] != "", WARNED),
        ]
    )
    status = status.sort_values(key=lambda statuses: statuses.map(STATUSES.index), kind="stable")
    display_table = display_table.loc[status.index, (display_table != "").any()]
    predicted_labels = table["prediction"][status.isin([WARNED, PREDICTED])].astype(str)
    counts = {}
    if table.columns.str.startswith("p_").any() and len(predicted_labels):
        counts = model.task.strata.count_images(model.task.labels.encode_targets(predicted_labels))
    return Predictions(run, inputs, display_table, status, counts, file, notes)


def explain_image(predictions: Predictions, name: str) -> list[Image.Image]:
    """Return a figure for the predicted class, or for each predicted finding."""
    if predictions.status[name] == UNUSUAL:  # The figure's title would name a class.
        raise XrayfuseError(f"{name} is unusual, so it has no prediction to explain")
    model = _load_cached_model(predictions.run, "explain")
    try:
        explanations = explain_targets(model, predictions.inputs.loc[[name]], ())
    except UnreadableImageError as error:
        raise XrayfuseError(f"{name} cannot be explained: {error.cause}") from None
    return [draw(explanation, name) for explanation in explanations]


@lru_cache(maxsize=2)
def _load_cached_model(run: SavedRun, purpose: str) -> Model:
    """Load one copy for each `purpose`, since a model is not thread-safe."""
    return load_model(run.directory)


def _read_inputs(uploaded_files: Sequence[str]) -> tuple[pd.DataFrame, list[str]]:
    """Return the images with the columns of each usable table, and a note on each other table."""
    tables, notes = list(filter(is_table, uploaded_files)), []
    if not (images := _index_by_name([path for path in uploaded_files if path not in tables])):
        raise XrayfuseError("drop some images too. A table only gives their covariates")
    inputs = pd.DataFrame({"path": images})
    for file in tables:
        try:
            inputs = _join_table(inputs, file)
        except XrayfuseError as error:
            name = Path(file).name
            notes.append(f"The table {name} was ignored: {str(error).replace(file, name)}")
    return inputs, notes


def _join_table(inputs: pd.DataFrame, file: str) -> pd.DataFrame:
    """Join the table `file` by file name. Its paths are untrusted, and are never opened."""
    table = read_table(file, None)
    if not (column := find_role_column("path", table, None)):
        raise XrayfuseError("it has no column 'path' that names the images")
    names, stems = inputs["path"].map(_get_stem), table[column].map(_get_stem)
    table = table.drop(columns=column).set_axis(stems)[stems.isin(names).to_numpy()]
    if not len(table):
        raise XrayfuseError("it names none of the dropped images")
    if repeated := [*table.index[table.index.duplicated()], *names[names.duplicated()]]:
        raise XrayfuseError(f"several images or rows are called '{repeated[0]}'. Rename one")
    if len(shared_columns := table.columns.intersection(inputs.columns)):
        raise XrayfuseError(f"another table already gives the column '{shared_columns[0]}'")
    return inputs.join(table.reindex(names, fill_value="").set_axis(inputs.index))


def _get_stem(path: str) -> str:
    return IMAGE_SUFFIX.sub("", PureWindowsPath(path).name).casefold()


def _index_by_name(paths: Sequence[str]) -> Mapping[str, str]:
    """Map file names to `paths`, appending a counter to repeated names."""
    images, name_counts = {}, Counter[str]()
    for path in dict.fromkeys(paths):
        name_counts[name := Path(path).name] += 1
        images[name if name_counts[name] == 1 else f"{name} ({name_counts[name]})"] = path
    return images


def _format_display_table(table: pd.DataFrame, model: Model) -> pd.DataFrame:
    """Format `table` for display, omitting the probabilities of unusual images."""
    imputed = table["imputed"].mask(table["imputed"] != "", "Imputed: " + table["imputed"])
    warnings = zip(table["mask_warning"], imputed, strict=True)
    display_table = pd.DataFrame({"Prediction": _build_captions(table, model)}, table.index)
    display_table["Warning"] = ["; ".join(filter(None, row)) for row in warnings]
    for name, column in table.filter(regex="^p_").mask(table["unusual"], axis=0).items():
        percent = (100 * column).map("{:.1f}".format)
        display_table[f"{name.removeprefix('p_')}, %"] = percent.mask(column.isna(), "")
    return display_table


def _build_captions(table: pd.DataFrame, model: Model) -> list[str]:
    """Return the captions, with one line for each predicted finding."""
    task, thresholds = model.task, model.thresholds
    captions = format_captions(table, task, thresholds)
    if task.is_multilabel:
        outputs = table[task.formatter.output_columns].mask(table["unusual"], axis=0)
        for row_index, row in enumerate(outputs.to_numpy(float)):
            indices = [int(index) for index in np.argsort(-row) if row[index] >= thresholds[index]]
            lines = [task.formatter.format_caption(row, thresholds, index) for index in indices]
            captions[row_index] = "\n".join(lines) or captions[row_index]
    return captions

"""Write figures and a table that show which image regions a model's predictions depend on."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from xrayfuse.console import show_progress
from xrayfuse.data.inputs import list_input_paths
from xrayfuse.data.sources import StrPath
from xrayfuse.errors import NotAnImageError, UnreadableImageError, make_unknown_name_error
from xrayfuse.explanation.drawing import draw
from xrayfuse.explanation.explanation import GRID, Explanation, explain_targets
from xrayfuse.matching import match_spellings
from xrayfuse.model.diagnostics import clear_flagged_predictions
from xrayfuse.model.inference import list_inputs
from xrayfuse.model.model import Model
from xrayfuse.model.recipe import Recipe, to_list
from xrayfuse.model.saving import load_model
from xrayfuse.results.image_files import make_png_names, report_warnings_and_failures, write_png
from xrayfuse.results.output import open_output_file, require_directory, require_replaceable
from xrayfuse.results.writing import write_csv
from xrayfuse.workflows.arguments import prepare_arguments

TABLE_FILE = "explanations.csv"
EMPTY_DIAGNOSTICS = {"mask_warning": "", "error": "", "skipped": ""}


@prepare_arguments
def explain(
    run: StrPath,
    inputs: Any,
    out: StrPath,
    *,
    targets: str | Sequence[str] = (),
    grid: int = GRID,
    masks: str | None = None,
    data: Mapping[str, Any] | None = None,
    device: str | None = None,
    allow: Collection[str] = (),
    overwrite: bool = False,
) -> pd.DataFrame:
    """Write a figure for each image and finding, and `explanations.csv`.

    Args:
        run: A run, its directory or a loaded model.
        inputs: As for `predict`.
        out: The directory for the figures.
        targets: The classes or findings to explain. By default, those that are predicted.
        grid: The number of occlusion windows along each side. The time grows with its square.
        masks: A directory of your own lung masks, for a model that uses masks.
        data: The `--data.*` options that find a table's images.
        device: Such as `cpu` or `cuda:1`. By default a GPU, if there is one.
        allow: Classes, modules or packages that the model may use, besides the trusted ones.
        overwrite: Replace earlier explanations in `out`.

    Returns:
        A row for each figure. An image that cannot be read has its cause in `error`.

    Examples:
        >>> import xrayfuse
        >>> xrayfuse.explain("runs/first", "scan.dcm", "explained")["picture"].tolist()
        ['scan.png']
    """
    model = load_model(run, allow)
    target_indices = _find_target_indices(to_list(targets), model)
    images = list_inputs(model, inputs, masks, Recipe.from_settings({"data": data or {}}).data)
    paths = images["path"].tolist()
    # If an image can have several figures, each file name includes its target.
    has_target_suffix = bool(target_indices) or model.task.is_multilabel
    files = [
        _build_figure_paths(Path(out, name), model.classes, has_target_suffix)
        for name in make_png_names(paths)
    ]
    protected_paths = [list_input_paths(inputs), paths, model.preprocessor.masks]
    require_directory(out)
    distinct_files = [file for image_files in files for file in set(image_files)]
    require_replaceable(distinct_files, "explain", protected_paths, overwrite)
    table_file = Path(out, TABLE_FILE)
    with open_output_file(table_file, "explain", protected_paths, overwrite) as temporary_file:
        rows: list[dict[str, Any]] = []
        with show_progress("Explaining", len(paths)) as advance:
            for index, path in enumerate(paths):
                row = images.iloc[[index]]
                try:
                    explanations = explain_targets(model, row, target_indices, grid, device)
                except UnreadableImageError as failure:
                    column = "skipped" if isinstance(failure, NotAnImageError) else "error"
                    rows.append({"path": path} | EMPTY_DIAGNOSTICS | {column: failure.cause})
                    explanations = []
                for explanation in explanations:
                    file = files[index][model.classes.index(explanation.target)]
                    write_png(draw(explanation, Path(path).name), file, "explain")
                    rows.append(_build_row(path, file.relative_to(out), explanation, model))
                advance(1)
        # Take the column order from a complete row, since the first file may be unreadable.
        longest_row = max(rows, key=len)
        table = pd.DataFrame(rows, columns=list(longest_row))
        table = report_warnings_and_failures(table.fillna({"unusual_reason": ""}))
        write_csv(table, temporary_file)
    return table


def _find_target_indices(targets: list[str], model: Model) -> list[int]:
    names = match_spellings(map(str, targets), model.classes).values()
    if unknown_names := [name for name in names if name not in model.classes]:
        raise make_unknown_name_error("class or finding", unknown_names[0], model.classes)
    return list(map(model.classes.index, names))


def _build_figure_paths(file: Path, targets: list[str], has_target_suffix: bool) -> list[Path]:
    """Return a path for each target."""
    if not has_target_suffix:
        return [file] * len(targets)
    names = make_png_names([re.sub(r"[^\w+-]", "_", target) + ".png" for target in targets])
    return [file.with_name(f"{file.stem}.{name}") for name in names]


def _build_row(path: str, figure: Path, explanation: Explanation, model: Model) -> dict[str, Any]:
    predicted = model.task.formatter.build_table(explanation.outputs[None], model.thresholds[None])
    predicted = clear_flagged_predictions(predicted.assign(unusual=explanation.unusual))
    return {
        "path": path,
        "picture": figure.as_posix(),
        **predicted.drop(columns="unusual").iloc[0],
        "explained": explanation.target,
        **{f"share_{name}": share for name, share in explanation.shares.items()},
        "evidence_in_lungs": explanation.evidence_in_lungs,
        "area_in_lungs": explanation.area_in_lungs,
        "unusual": explanation.unusual,
        "unusual_reason": explanation.unusual_reason,
        **EMPTY_DIAGNOSTICS | {"mask_warning": explanation.mask_warning},
    }

"""Write lung masks for images."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from xrayfuse.console import show_progress
from xrayfuse.data.sources import StrPath
from xrayfuse.errors import NotAnImageError, UnreadableImageError
from xrayfuse.io.files import find_images
from xrayfuse.io.readers import read_image
from xrayfuse.preprocess.lungs import find_lungs, implausibility
from xrayfuse.results.image_files import make_png_names, report_warnings_and_failures, write_png
from xrayfuse.results.output import require_directory, require_replaceable
from xrayfuse.runtime.devices import parse_device
from xrayfuse.runtime.torch_threads import get_thread_pool
from xrayfuse.workflows.arguments import prepare_arguments


class _Row(NamedTuple):
    path: str
    mask: str = ""
    area: float = np.nan
    mask_warning: str = ""
    error: str = ""
    skipped: str = ""


@prepare_arguments
def segment(
    inputs: Any, out: StrPath, *, device: str | None = None, overwrite: bool = False
) -> pd.DataFrame:
    """Write `<stem>.png` for each image, at its size: 255 in the lungs and 0 elsewhere.

    Args:
        inputs: Image files and directories, or arrays, tensors and PIL images.
        out: The directory for the masks.
        device: Such as `cpu` or `cuda:1`. By default a GPU, if there is one.
        overwrite: Replace earlier masks in `out`.

    Returns:
        A row for each image, with its `mask` file and the share of its `area` that is lung.
        An implausible mask has the reason in `mask_warning`, an unreadable file in `error`.

    Examples:
        >>> import xrayfuse
        >>> len(xrayfuse.segment("scan.dcm", "lung-masks"))
        1
    """
    paths = find_images(inputs)
    files, torch_device = [Path(out, name) for name in make_png_names(paths)], parse_device(device)
    require_directory(out)
    require_replaceable(files, "segment", paths, overwrite)

    def write_mask(path: str, file: Path) -> _Row:
        try:
            mask = find_lungs(read_image(path), torch_device)
        except NotAnImageError as failure:
            return _Row(path, skipped=failure.cause)
        except UnreadableImageError as failure:
            return _Row(path, error=failure.cause)
        write_png(Image.fromarray(mask * np.uint8(255)), file, "segment")
        return _Row(path, str(file), mask.mean(), implausibility(mask) or "")

    rows = []
    with show_progress("Segmenting", len(paths)) as advance:
        for row in get_thread_pool().map(write_mask, paths, files):
            rows.append(row)
            advance(1)
    return report_warnings_and_failures(pd.DataFrame(rows))

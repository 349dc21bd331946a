"""Thumbnails that are embedded in a report. They contain pixels and no file metadata."""

import time
from base64 import b64encode
from contextlib import suppress
from dataclasses import dataclass
from io import BytesIO

import numpy as np
import pandas as pd
from PIL import Image

from xrayfuse.data.cohort import Cohort
from xrayfuse.errors import UnreadableImageError
from xrayfuse.io.readers import read_image
from xrayfuse.io.rendering import WHITE
from xrayfuse.io.resizing import resize
from xrayfuse.report.formatting import shorten_path
from xrayfuse.report.outcome import Outcome

THUMBNAIL_SIZE = 256
MAX_MISTAKES = MAX_UNUSUAL = 12


def encode_data_uri(image: Image.Image, **jpeg_options: int) -> str:
    jpeg = BytesIO()
    image.save(jpeg, "JPEG", **jpeg_options)
    return f"data:image/jpeg;base64,{b64encode(jpeg.getvalue()).decode()}"


@dataclass
class Thumbnail:
    uri: str
    name: str
    label: str
    split: str


class ThumbnailGallery:
    """Decodes the original files until `timeout_seconds` elapse, then uses cached thumbnails."""

    def __init__(self, cohort: Cohort, timeout_seconds: float) -> None:
        self.cohort, self.deadline = cohort, time.perf_counter() + timeout_seconds

    def make_thumbnail(self, row: int) -> Thumbnail:
        uri = ""
        if (pixels := self._read_pixels(row)) is not None:
            uri = encode_data_uri(Image.fromarray((255 * pixels).round().astype(np.uint8)))
        path, label, split = self.cohort.table.loc[row, ["path", "label", "split"]]
        return Thumbnail(uri, shorten_path(path), label.replace("|", ", "), split)

    def list_mistakes(self, outcome: Outcome) -> list[tuple[Thumbnail, str]]:
        """Return the largest errors with their captions, excluding unusual images."""
        task, predictions = outcome.task, outcome.predictions
        errors = task.metrics.compute_errors(predictions)
        errors = np.where(outcome.diagnostics["unusual"], 0, errors)
        indices = np.argsort(-errors, kind="stable")[:MAX_MISTAKES]
        is_mistake = errors[indices] > 0
        indices = indices[is_mistake]
        outputs, thresholds = predictions.outputs[indices], predictions.thresholds[indices]
        captions = map(task.formatter.format_caption, outputs, thresholds)
        return list(zip(map(self.make_thumbnail, outcome.rows[indices]), captions, strict=True))

    def list_unusual(self, outcome: Outcome) -> list[tuple[Thumbnail, str]]:
        """Return the first scored images that are unusual, each with its reason."""
        indices = np.flatnonzero(outcome.diagnostics["unusual"])[:MAX_UNUSUAL]
        return [
            (self.make_thumbnail(outcome.rows[index]), outcome.diagnostics["unusual_reason"][index])
            for index in indices
        ]

    def list_duplicate_pairs(
        self, table: pd.DataFrame, max_count: int
    ) -> list[tuple[str, list[Thumbnail]]]:
        """Return titled pairs from `find_copies`: label conflicts first, exact copies last."""
        groups = table.drop_duplicates("group")
        groups, pairs = groups.sort_values(["conflicts", "is_exact"], ascending=[False, True]), []
        for first in groups.head(max_count).itertuples():
            members = table[table["group"] == first.group]
            # Prefer a partner with a different label, then one with different pixels.
            is_other_label = members["label"] != first.label
            difference_rank = 2 * is_other_label + (members["pixels"] != first.pixels)
            rows = first.Index, difference_rank.iloc[1:].idxmax()
            title = "Exact copies" if first.is_exact else "Near-duplicates"
            if len(members) > 2:
                title += f", 2 of {len(members):,}"
            if first.conflicts:
                title += ", conflicting labels"
            pairs.append((title, list(map(self.make_thumbnail, rows))))
        return pairs

    def _read_pixels(self, row: int) -> np.ndarray | None:
        """Return None for a file that cannot be read now, and that was never decoded."""
        images, pixels = self.cohort.images, None
        metadata = images.metadata[row]
        shape: np.ndarray = np.array([int(metadata["height"]), int(metadata["width"])])
        if time.perf_counter() < self.deadline or not shape.any():
            with suppress(UnreadableImageError):  # The file may have been deleted since decoding.
                pixels = read_image(images.paths[row], "percentile")  # As in the cache.
                shape = np.array(pixels.shape)
        if not shape.any():
            return None
        if pixels is None:
            cached = images.thumbnails[[row]][0]
            pixels = np.divide(cached, WHITE, dtype=np.float32)
        height, width = np.ceil(shape * min(1, THUMBNAIL_SIZE / shape.max())).astype(int)
        return resize(pixels, height, width).clip(0, 1)

"""Stored DICOM values as a viewer shows them, with bone bright (PS3.3 C.7.6.11 and C.11)."""

import math

import cv2
import numpy as np
from PIL import Image, ImageDraw
from pydicom import Dataset
from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_windowing

LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])


def apply_display_pipeline(stored: np.ndarray, dataset: Dataset) -> np.ndarray:
    """Return grey values (H, W) on any scale. Padding and shuttered pixels get the minimum."""
    hidden = _compute_shutter_mask(dataset)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        stored = apply_color_lut(stored, dataset)
        if _is_big_endian(dataset):  # pydicom reads every palette as little-endian.
            stored = stored.byteswap()
    if stored.ndim == 3:
        values = stored[..., :3] @ LUMA_WEIGHTS
        _require_finite(values)
    else:
        convert = _convert_with_lookup if stored.itemsize <= 2 else _convert_to_grey
        values = convert(stored, dataset)
        if (padding := _compute_padding_mask(stored, dataset)) is not False:
            hidden = hidden | padding
    if hidden.any() and not hidden.all():
        values = np.where(hidden, values[~hidden].min(), values)
    return values


def _convert_with_lookup(stored: np.ndarray, dataset: Dataset) -> np.ndarray:
    """Convert each possible level once, since there are far fewer levels than pixels."""
    levels = np.arange(int(stored.min()), int(stored.max()) + 1).astype(stored.dtype)
    if np.array_equal(converted := _convert_to_grey(levels, dataset), levels):
        return stored
    table, index_dtype = np.zeros(256**stored.itemsize, np.float32), f"u{stored.itemsize}"
    table[levels.astype(index_dtype)] = converted
    return cv2.LUT(stored.astype(index_dtype, copy=False), table)


def _convert_to_grey(stored: np.ndarray, dataset: Dataset) -> np.ndarray:
    values = _apply_voi_transform(_apply_modality_transform(stored, dataset), dataset).astype(
        np.float32
    )
    _require_finite(values)  # On a lookup table, this costs far less than on the image.
    # The two tags state one inversion, so a file that has both is inverted once.
    is_inverted = (
        dataset.PhotometricInterpretation == "MONOCHROME1"
        or dataset.get("PresentationLUTShape") == "INVERSE"
    )
    return -values if is_inverted else values


def _require_finite(values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise FloatingPointError


def _apply_modality_transform(stored: np.ndarray, dataset: Dataset) -> np.ndarray:
    if "RescaleSlope" in dataset or "RescaleIntercept" in dataset:
        dataset.RescaleSlope = _get_first_number(dataset, "RescaleSlope", 1) or 1
        dataset.RescaleIntercept = _get_first_number(dataset, "RescaleIntercept", 0)
    if table := _get_first_lut(dataset, "ModalityLUTSequence"):
        return _apply_lut(stored, table, _is_big_endian(dataset))
    return apply_modality_lut(stored, dataset)


def _apply_voi_transform(values: np.ndarray, dataset: Dataset) -> np.ndarray:
    """Apply the first VOI LUT or window, unless it is invalid or gives a constant image."""
    if table := _get_first_lut(dataset, "VOILUTSequence"):
        windowed = _apply_lut(values, table, _is_big_endian(dataset))
    elif "WindowCenter" in dataset and "WindowWidth" in dataset:
        dataset.VOILUTFunction = dataset.get("VOILUTFunction") or "LINEAR"
        try:
            windowed = apply_windowing(values, dataset)
        except (TypeError, ValueError):
            return values
        if dataset.get("RescaleSlope", 1) < 0:  # pydicom's output then runs from high to low.
            windowed = -windowed
    else:
        return values
    return windowed if windowed.max() > windowed.min() else values


def _get_first_lut(dataset: Dataset, keyword: str) -> Dataset | None:
    """Return the sequence's first LUT. An empty one is removed, or pydicom would use it."""
    tables = dataset.get(keyword)
    if tables and tables[0].get("LUTDescriptor") and tables[0].get("LUTData"):
        return tables[0]
    dataset.pop(keyword, None)
    return None


def _apply_lut(values: np.ndarray, table: Dataset, big_endian: bool) -> np.ndarray:
    """Replace pydicom's look-up, which rejects 12-bit entries and overflows in long 8-bit LUTs."""
    (length, first_mapped, _), data = table.LUTDescriptor, table.LUTData
    if isinstance(data, bytes):
        data = np.frombuffer(data, ">u2" if big_endian else "<u2")
    entries = np.array(data, ndmin=1).astype("<u2")
    if length > 1 and len(entries) == math.ceil(length / 2):  # Two 8-bit entries in each word.
        entries = entries.view("u1")[:length]
    if (
        first_mapped >= 2**15 and first_mapped > values.max()
    ):  # A negative number, written as unsigned.
        first_mapped -= 2**16
    return np.take(entries, np.rint(values).astype(np.int32) - first_mapped, mode="clip")


def _compute_padding_mask(stored: np.ndarray, dataset: Dataset) -> np.ndarray | bool:
    value = _get_first_number(dataset, "PixelPaddingValue", math.nan)
    if math.isnan(value):
        return False
    limit = _get_first_number(dataset, "PixelPaddingRangeLimit", value)
    # The cast corrects signed numbers that were written as unsigned, and the reverse.
    bounds = np.array([value, limit], np.int64)
    low, high = sorted((bounds.astype(stored.dtype) if stored.itemsize == 2 else bounds).tolist())
    padding = (stored >= low) & (stored <= high)
    if low == high and not padding.all():
        # Many files declare a padding value that saturated anatomy also has.
        image = stored[~padding]
        if int(image.min()) - 1 <= low <= int(image.max()) + 1:
            return False
    return padding


def _compute_shutter_mask(dataset: Dataset) -> np.ndarray:
    """Return the union of the valid shutters that leave a pixel visible, or (1, 1) if none does."""
    hidden = np.zeros((1, 1), bool)
    for shape, compute_mask in SHUTTER_MASKS.items():
        if shape in (dataset.get("ShutterShape") or ""):
            try:
                mask = compute_mask(dataset)
            except (AttributeError, TypeError, ValueError):
                continue
            if not mask.all():
                hidden = hidden | mask
    return hidden


def _mask_outside_rectangle(dataset: Dataset) -> np.ndarray:
    rows, columns = _get_pixel_coordinates(dataset)
    left = columns < _get_first_number(dataset, "ShutterLeftVerticalEdge", 1)
    right = columns > _get_first_number(dataset, "ShutterRightVerticalEdge", dataset.Columns)
    above = rows < _get_first_number(dataset, "ShutterUpperHorizontalEdge", 1)
    below = rows > _get_first_number(dataset, "ShutterLowerHorizontalEdge", dataset.Rows)
    return (left | right) | (above | below)


def _mask_outside_circle(dataset: Dataset) -> np.ndarray:
    rows, columns = _get_pixel_coordinates(dataset)
    row, column = map(int, dataset.CenterOfCircularShutter)
    radius = int(dataset.RadiusOfCircularShutter)  # In pixel widths.
    if radius <= 0:
        raise ValueError(f"RadiusOfCircularShutter must be positive, got {radius}")
    height, width = dataset.get("PixelAspectRatio") or dataset.get("ImagerPixelSpacing") or (1, 1)
    aspect = height / width if height and width else 1
    return ((rows - row) * aspect) ** 2 > radius**2 - (columns - column) ** 2


def _mask_outside_polygon(dataset: Dataset) -> np.ndarray:
    vertices = np.array(dataset.VerticesOfThePolygonalShutter, int).reshape(-1, 2) - 1
    if len(vertices) < 3:
        raise ValueError(f"a polygonal shutter needs at least 3 vertices, got {len(vertices)}")
    outside = Image.new("1", (dataset.Columns, dataset.Rows), 1)
    ImageDraw.Draw(outside).polygon(vertices[:, ::-1].ravel().tolist(), fill=0)
    return np.asarray(outside)


def _mask_under_bitmap(dataset: Dataset) -> np.ndarray:
    """The standard gives this overlay the image's own size and origin."""
    overlay = dataset.overlay_array(dataset.ShutterOverlayGroup)
    return overlay.reshape(dataset.Rows, dataset.Columns) > 0


SHUTTER_MASKS = {
    "RECTANGULAR": _mask_outside_rectangle,
    "CIRCULAR": _mask_outside_circle,
    "POLYGONAL": _mask_outside_polygon,
    "BITMAP": _mask_under_bitmap,
}


def _get_pixel_coordinates(dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Return the 1-based row indices (H, 1) and column indices (W,)."""
    return np.arange(1, dataset.Rows + 1)[:, None], np.arange(1, dataset.Columns + 1)


def _get_first_number(dataset: Dataset, keyword: str, default: float) -> float:
    """Return the attribute's first value, or `default` if it is absent, empty or not numeric."""
    try:
        return float(np.ravel(dataset.get(keyword))[0])
    except (IndexError, TypeError, ValueError):
        return default


def _is_big_endian(dataset: Dataset) -> bool:
    return not dataset.file_meta.TransferSyntaxUID.is_little_endian

"""Read a radiograph as a grey image. Its format is detected from the content."""

import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError

from xrayfuse.errors import UnreadableImageError, XrayfuseError
from xrayfuse.io.scan import MAX_PIXELS, TOO_LARGE, InMemoryImage, Scan

FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "JPEG2000")
HEAD_BYTES = 132
TIFF_SUBFILE_TYPE, TIFF_PHOTOMETRIC = 254, 262


def read_image(
    path: str | os.PathLike, contrast: Literal["robust", "percentile", "minmax"] = "robust"
) -> np.ndarray:
    """Read a radiograph as float32 (H, W) from 0 to 1, with bone bright.

    Args:
        path: A DICOM, PNG, JPEG, TIFF or other image file.
        contrast: With `robust`, the anatomy spans the range, whatever hot pixels, markers or
            padding the file has. `percentile` also clips the darkest and brightest 0.5%. With
            `minmax`, the darkest pixel is 0 and the brightest 1. Use `minmax` for the input of a
            model, which applies its own rule: only then is its result that of the file.

    Returns:
        The image at its full size.

    Examples:
        >>> import xrayfuse
        >>> image = xrayfuse.read_image("scan.dcm")
        >>> image.ndim, float(image.min()), float(image.max())
        (2, 0.0, 1.0)
    """
    from xrayfuse.io.contrast import normalize_contrast  # Listing files must not import torch.

    return normalize_contrast(read_scan(path).values, contrast)


def read_scan(path: str | os.PathLike) -> Scan:
    """Read a radiograph and its header, or raise `UnreadableImageError`. Safe in many threads."""
    if not isinstance(path, str | os.PathLike):
        raise XrayfuseError(f"an image file is named by its path, not by {type(path).__name__}")
    if isinstance(path, InMemoryImage):
        return path.value
    name = os.fspath(path)
    try:
        with Path(name).open("rb") as file:
            return _decode(name, file)
    except (UnreadableImageError, MemoryError, ImportError):
        raise
    except Exception as error:  # Decoders raise every kind of error on damaged bytes.
        raise UnreadableImageError(name, _describe_error(error)) from error


def read_file_uids(path: str) -> list[str]:
    """Return a DICOM file's study, series and instance UIDs, or empty strings for other files."""
    from xrayfuse.io.dicom import read_uids

    if is_dicom_file(path):
        with suppress(Exception), Path(path).open("rb") as file:  # `read_scan` reports errors.
            return read_uids(file)
    return ["", "", ""]


def is_dicom_file(path: str) -> bool:
    if not Path(path).is_file():
        return False
    with Path(path).open("rb") as file:
        return is_dicom(file.read(HEAD_BYTES))


def is_dicom(head: bytes) -> bool:
    """Whether a file's first bytes are DICOM's. Old files have no preamble and begin with a tag."""
    return head[128:132] == b"DICM" or (head[:2] in (b"\2\0", b"\x08\0") and head[3:4] == b"\0")


def _decode(path: str, file: BinaryIO) -> Scan:
    head = file.read(HEAD_BYTES)
    file.seek(0)
    if not head:
        raise UnreadableImageError(path, "empty file")
    if head.startswith(b"version https://git-lfs"):
        raise UnreadableImageError(path, "Git LFS pointer (run 'git lfs pull')")
    if is_dicom(head):
        from xrayfuse.io.dicom import read_dicom

        return read_dicom(path, file)
    with Image.open(file, formats=FORMATS) as image:
        # The further frames of a camera's JPEG (MPO) are only previews.
        if getattr(image, "is_animated", False) and image.format != "MPO":
            image.seek(_find_main_page(path, image))
        values = to_grayscale(path, image)
        if image.mode == "F" and not np.isfinite(values).all():
            raise FloatingPointError
        return Scan(values, f"{image.format} {image.mode}")


def _find_main_page(path: str, image: Image.Image) -> int:
    """Return a TIFF's largest page, if the others are marked as previews or are far smaller."""
    if image.format == "TIFF":
        pages = [
            (page.width * page.height, page.tell(), page.getexif().get(TIFF_SUBFILE_TYPE, 0) & 1)
            for page in ImageSequence.Iterator(image)
        ]
        largest = max(area for area, _, _ in pages)
        main_pages = [
            page for area, page, is_preview in pages if 4 * area > largest and not is_preview
        ]
        if len(main_pages) == 1:
            return main_pages[0]
    raise UnreadableImageError(path, "several frames in one file")


def to_grayscale(path: str, image: Image.Image) -> np.ndarray:
    if image.width * image.height > MAX_PIXELS:
        raise UnreadableImageError(path, TOO_LARGE)
    is_16_bit_colour = any(";16" in str(tile.args) for tile in getattr(image, "tile", ()))
    white_is_zero = image.format == "TIFF" and image.getexif().get(TIFF_PHOTOMETRIC) == 0
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these, and does not invert them.
        return -np.asarray(image, np.float32) if white_is_zero else np.asarray(image)
    if image.mode == "P" and image.has_transparency_data:
        image = image.convert("RGBA")
    grey = np.asarray(image if image.mode == "L" else image.convert("L"))
    if is_16_bit_colour and _uses_four_bits(
        grey
    ):  # Pillow keeps only the upper byte of such files.
        raise UnreadableImageError(path, "12-bit values in 16-bit colour (save it as grey)")
    if image.mode in ("LA", "RGBA") and np.ptp(alpha := np.asarray(image.getchannel("A"))):
        return grey * (alpha / np.float32(255))  # What is transparent counts as air.
    return grey


def _uses_four_bits(grey: np.ndarray) -> bool:
    """Ignore black, white and a few brighter pixels, which may be padding or a marker."""
    shades = grey[(grey > 0) & (grey < 255)]
    return bool(grey.max() < 16 or (shades.size and np.mean(shades < 16) > 0.95))


def _describe_error(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
        return TOO_LARGE
    if isinstance(error, FloatingPointError):
        return "pixels that are not finite numbers"
    if isinstance(error, UnidentifiedImageError):
        return "not an image of a known format"
    if isinstance(error, OSError) and error.filename and error.strerror:
        return error.strerror.lower()
    return "truncated or damaged"

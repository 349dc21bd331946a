"""Reads a DICOM file as a `Scan`."""

import operator
import os
import re
import warnings
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, BinaryIO

import numpy as np
from pydicom import Dataset, dcmread, uid
from pydicom.pixels import get_decoder, pixel_array

from xrayfuse.errors import NotAnImageError, UnreadableImageError
from xrayfuse.io import dicom_header as header
from xrayfuse.io.dicom_display import apply_display_pipeline
from xrayfuse.io.scan import MAX_PIXELS, TOO_LARGE, Scan
from xrayfuse.io.worker_pool import WorkerStartError, get_shared_pool
from xrayfuse.io.worker_process import is_worker

# Hospital files break the standard in many harmless ways, and `catch_warnings` is not thread-safe.
warnings.filterwarnings("ignore", module="pydicom")

# These plug-ins report damage. GDCM, which takes the other compressed syntaxes, can crash on it.
SAFE_PLUGINS = {
    uid.JPEGBaseline8Bit: "pillow",
    uid.JPEG2000: "pillow",
    uid.JPEG2000Lossless: "pillow",
    uid.RLELossless: "pydicom",
}
# libjpeg prints this, and returns wrong pixels. Under 10 extraneous bytes are harmless padding.
CORRUPTION_WARNING = re.compile(rb"Corrupt JPEG data: (?!\d extraneous)|Premature end of JPEG")


def read_dicom(path: str, file: BinaryIO) -> Scan:
    dataset = dcmread(file, force=True, defer_size="1 MB")
    if not dataset.file_meta.get("TransferSyntaxUID"):
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    _require_one_image(path, dataset)
    return Scan(
        apply_display_pipeline(_read_stored_values(path, dataset), dataset),
        kind=f"DICOM {dataset.PhotometricInterpretation} {dataset.get('BitsStored')}",
        patient=header.get_text(dataset, "PatientID"),
        study=header.get_text(dataset, "StudyInstanceUID"),
        age=header.get_age(dataset),
        sex=header.get_sex(dataset),
        view=header.get_text(dataset, "ViewPosition").upper(),
        not_frontal=header.describe_non_frontal(dataset),
    )


def read_uids(file: BinaryIO) -> list[str]:
    """Return the study, series and SOP instance UIDs."""
    dataset = dcmread(file, force=True, stop_before_pixels=True)
    return [header.get_text(dataset, f"{level}InstanceUID") for level in ("Study", "Series", "SOP")]


def _require_one_image(path: str, dataset: Dataset) -> None:
    if "PixelData" not in dataset and (kind := header.describe_non_image(dataset)):
        raise NotAnImageError(path, f"a DICOM {kind}, not an image")
    if "Rows" not in dataset:
        raise UnreadableImageError(path, "DICOM without an image, or truncated")
    is_multi_frame = int(dataset.get("NumberOfFrames") or 1) > 1
    if is_multi_frame or dataset.Rows * dataset.Columns > MAX_PIXELS:
        if modality := header.get_non_radiographic_modality(dataset):
            raise NotAnImageError(path, f"a DICOM series of modality {modality}, not a radiograph")
        raise UnreadableImageError(path, "multi-frame DICOM" if is_multi_frame else TOO_LARGE)


def _read_stored_values(path: str, dataset: Dataset) -> np.ndarray:
    """Decode the `BitsStored` bits that end at `HighBit`. pydicom always takes the lowest bits."""
    bits_allocated, bits_stored = dataset.get("BitsAllocated") or 0, dataset.get("BitsStored") or 0
    offset = (dataset.get("HighBit") or 0) + 1 - bits_stored
    if not 0 < offset <= bits_allocated - bits_stored:
        return _decode_pixels(path, dataset)
    cells = _decode_pixels(path, dataset, bits_stored=bits_allocated)
    if _is_low_aligned(cells, bits_stored, offset):
        offset = 0
    unused_bits = max(8 * cells.itemsize - bits_stored, 0)
    return (cells << (unused_bits - offset)) >> unused_bits  # The right shift extends the sign.


def _is_low_aligned(cells: np.ndarray, bits_stored: int, offset: int) -> bool:
    """Detect a wrong `HighBit`: many writers set it to 15 for data in the lowest bits.

    Dark data at `offset` fit in the lowest bits too, but they leave the bits below it empty.
    That is plausible only if they still have more than 8 bits of range.
    """
    fits_lowest_bits = np.isin(cells >> bits_stored, (0, -1)).all()
    return bool(fits_lowest_bits and (bits_stored - offset <= 8 or (cells % 2**offset).any()))


def _decode_pixels(path: str, dataset: Dataset, **options: Any) -> np.ndarray:
    syntax = dataset.file_meta.TransferSyntaxUID
    try:
        decoder = get_decoder(syntax)
    except NotImplementedError:
        cause = f"DICOM in a transfer syntax that no decoder reads ({syntax.name}); convert it"
        raise UnreadableImageError(path, cause) from None
    if not decoder.is_available and syntax in uid.JPEG2000TransferSyntaxes:
        cause = f"DICOM in {syntax.name}, which needs 'pip install pylibjpeg pylibjpeg-openjpeg'"
        raise UnreadableImageError(path, cause)
    try:
        if decoder.is_native:
            return _decode_native(dataset, options)
        if syntax in SAFE_PLUGINS:
            return pixel_array(dataset, decoding_plugin=SAFE_PLUGINS[syntax], **options)
        return _decode_in_worker(path, options)
    except RuntimeError as error:
        if syntax == uid.JPEGExtended12Bit and dataset.BitsStored > 8 and not _has_libjpeg():
            cause = "12-bit JPEG DICOM, which needs 'pip install pylibjpeg pylibjpeg-libjpeg' (GPL)"
        else:
            cause = f"truncated or damaged DICOM pixels ({syntax.name})"
        raise UnreadableImageError(path, cause) from error


def _decode_native(dataset: Dataset, options: dict[str, Any]) -> np.ndarray:
    """Return a read-only view, unless the bits above `BitsStored` are set and must be masked."""
    cells = pixel_array(dataset, view_only=True, correct_unused_bits=False, **options)
    if cells.dtype.kind == "u" and int(cells.max()) < 2**dataset.BitsStored:
        return cells
    return pixel_array(dataset, **options)


def _decode_in_worker(path: str, options: dict[str, Any]) -> np.ndarray:
    """Isolate a decoder that can crash. Raises RuntimeError on damaged data, as pydicom does."""
    call = operator.call if is_worker() else get_shared_pool(__name__, os.getpid()).call
    for _ in range(2):  # An earlier file may have corrupted the first worker's memory.
        try:
            pixels = call(_decode_and_check_output, Path(path).absolute(), options)
        except WorkerStartError:
            cause = "the process that decodes compressed DICOM did not start"
            raise UnreadableImageError(path, cause) from None
        except ChildProcessError:
            continue
        if pixels is not None:
            return pixels
        break
    raise RuntimeError("the decoder failed")


def _decode_and_check_output(path: Path, options: dict[str, Any]) -> np.ndarray | None:
    """Return None for damaged data. This redirects stdout and stderr, so only workers call it."""
    with TemporaryFile() as captured_output:
        os.dup2(captured_output.fileno(), 1)
        os.dup2(captured_output.fileno(), 2)
        try:
            pixels = pixel_array(dcmread(path, force=True), **options)
        except Exception:  # Decoders raise every kind of error on damaged bytes.
            return None
        captured_output.seek(0)
        return None if CORRUPTION_WARNING.search(captured_output.read()) else pixels


def _has_libjpeg() -> bool:
    return "pylibjpeg" in get_decoder(uid.JPEGExtended12Bit).available_plugins

"""Images that are already in memory: NumPy arrays, tensors and PIL images."""

import hashlib
import os
from typing import Any

import numpy as np
from PIL import Image

from xrayfuse.errors import InvalidValueError
from xrayfuse.io.readers import to_grayscale
from xrayfuse.io.scan import InMemoryImage, Scan

LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # As Pillow weighs red, green and blue.
MIN_SIDE = 5  # A shorter axis holds channels.


def _is_single_image(value: Any) -> bool:
    """Whether `value` is one image, and neither a path nor a stack of images."""
    shape = tuple(getattr(value, "shape", ()))
    if isinstance(value, Image.Image) or (len(shape) == 2 and min(shape) >= MIN_SIDE):
        return True
    return len(shape) == 3 and shape[2] < MIN_SIDE


def list_images(images: Any) -> list[Any]:
    """Return a list for one image or path, or for a list, column, array or tensor of several."""
    if isinstance(images, str | os.PathLike) or _is_single_image(images):
        return [images]
    try:
        items = list(images)
    except TypeError:
        raise _make_type_error(images) from None
    if getattr(images, "shape", ())[:1] == (3,) and images.ndim == 3:
        raise InvalidValueError(
            f"an array of shape {tuple(images.shape)} could be three grey images or one in "
            "colour. Pass list(array) for three, or [array] for one"
        )
    return items


def to_image_paths(images: list[Any]) -> list[str]:
    """Keep paths as they are, and name each other image after its index and its pixels."""

    def to_path(index: int, image: Any) -> str:
        if isinstance(image, InMemoryImage):
            return image
        if isinstance(image, str | os.PathLike):
            return str(os.fspath(image))
        scan = to_scan(image)
        return InMemoryImage(f"image-{index}-{hash_scan(scan)[:12]}", scan)

    return [to_path(index, image) for index, image in enumerate(images)]


def to_scan(image: Any) -> Scan:
    """Convert a grey or colour image, with channels first or last. Bone must be bright."""
    if isinstance(image, Image.Image):
        values = to_grayscale("a PIL image", image.copy())
    elif hasattr(image, "detach"):
        values = _array_to_grayscale(image.detach().cpu().float().numpy())
    elif isinstance(image, np.ndarray) and image.dtype.kind in "buif":
        values = _array_to_grayscale(image)
    else:
        raise _make_type_error(image)
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise InvalidValueError("an image has pixels that are not finite numbers")
    values = np.ascontiguousarray(values).view()
    values.flags.writeable = False  # In-place preprocessing must not alter the caller's array.
    return Scan(values, "array")


def hash_scan(scan: Scan) -> str:
    digest = hashlib.sha256(f"{scan.values.dtype}{scan.values.shape}".encode())
    digest.update(scan.values.data)
    return digest.hexdigest()[:32]


def _array_to_grayscale(array: np.ndarray) -> np.ndarray:
    values = array.squeeze()
    if values.ndim == 3 and values.shape[0] == 3:
        values = np.moveaxis(values, 0, -1)
    if values.ndim == 3 and values.shape[2] in (3, 4):
        values = values[..., :3] @ LUMA
    if values.ndim != 2 or min(values.shape) < MIN_SIDE:
        raise InvalidValueError(
            f"an image has the shape (H, W), or is in colour, but not {array.shape}"
        )
    return values


def _make_type_error(value: Any) -> InvalidValueError:
    return InvalidValueError(
        f"an image is a path, an array, a tensor or a PIL image, but not {type(value).__name__}"
    )

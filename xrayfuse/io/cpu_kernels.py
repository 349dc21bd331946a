"""Tensor primitives that dispatch to NumPy or OpenCV on a CPU, where torch is much slower."""

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad


def supports_numpy(tensor: Tensor) -> bool:
    """Whether `tensor` holds real values on the host, and neither autograd nor a tracer sees it."""
    is_recorded = tensor.requires_grad or torch.compiler.is_compiling() or torch.jit.is_tracing()
    return tensor.is_cpu and type(tensor) is Tensor and not is_recorded


def sort_values(values: Tensor) -> Tensor:
    """Sort along the last dimension."""
    if supports_numpy(values):
        return torch.from_numpy(np.sort(values.numpy()))
    return values.sort().values


def is_at_least(values: Tensor, limits: Tensor) -> Tensor:
    if supports_numpy(values) and supports_numpy(limits):
        return torch.from_numpy(values.numpy() >= limits.numpy())
    return values >= limits


def measure_residuals(images: Tensor) -> Tensor:
    """Return each pixel's distance from the mean of its four neighbours, for `images` (B, H, W)."""
    if not supports_numpy(images):
        padded = pad(images, [1, 1, 1, 1], mode="replicate")
        vertical, horizontal = padded[:, :, 1:-1], padded[:, 1:-1]
        total = vertical[:, :-2] + vertical[:, 2:] + horizontal[..., :-2] + horizontal[..., 2:]
        return (total / 4 - images).abs()
    residuals = np.empty(images.shape, np.float32)
    for image, output in zip(images.numpy(), residuals, strict=True):
        cv2.Laplacian(image, cv2.CV_32F, output, scale=1 / 4, borderType=cv2.BORDER_REPLICATE)
        np.abs(output, out=output)
    return torch.from_numpy(residuals)


def find_range(images: Tensor, floor: Tensor, ceiling: Tensor) -> tuple[Tensor, ...]:
    """Return each image's least value from `floor` up, and its greatest value up to `ceiling`."""
    if not supports_numpy(images):
        lows = images.where(images >= floor[:, None, None], torch.inf).amin((1, 2))
        return lows, images.where(images <= ceiling[:, None, None], -torch.inf).amax((1, 2))
    ranges = []
    for image, least, greatest in zip(images.numpy(), floor.numpy(), ceiling.numpy(), strict=True):
        low, high, *_ = cv2.minMaxLoc(image)
        if low < least:
            low = cv2.minMaxLoc(image, (image >= least).view(np.uint8))[0]
        if high > greatest:
            high = cv2.minMaxLoc(image, (image <= greatest).view(np.uint8))[1]
        ranges.append((low, high))
    return torch.from_numpy(np.array(ranges, np.float32)).unbind(1)


def find_candidates(mask: Tensor) -> tuple[Tensor, ...]:
    """Return indices, one tensor per dimension, of a superset of the true elements of `mask`.

    On a CPU and in an exported graph they are exactly the true elements, and on a CPU the tuple is
    empty if there are none. Other devices get all elements, since counting would synchronise.
    """
    if supports_numpy(mask):
        if not (array := mask.numpy()).any():
            return ()
        return tuple(map(torch.from_numpy, np.unravel_index(np.flatnonzero(array), array.shape)))
    if torch.compiler.is_exporting():
        return mask.nonzero().unbind(1)
    ranges = [torch.arange(length, device=mask.device) for length in mask.shape]
    return tuple(grid.flatten() for grid in torch.meshgrid(ranges, indexing="ij"))

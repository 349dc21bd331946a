"""Builds and validates an albumentations pipeline. No other module imports the library."""

import inspect
import os
import random
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from xrayfuse.errors import XrayfuseError, format_one_line, make_unknown_name_error
from xrayfuse.registry import Part, to_mapping
from xrayfuse.runtime.global_state import preserve_environment

# Otherwise the import sends a request to check for a newer release.
with preserve_environment("NO_ALBUMENTATIONS_UPDATE"):
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations

type Transform = albumentations.BasicTransform | albumentations.BaseCompose

RESCALING_TRANSFORMS = ("Normalize", "ToFloat", "FromFloat")
EQUALIZING_TRANSFORMS = ("CLAHE", "Equalize", "AutoContrast")
MAX_OVERSHOOT = 0.25  # Cubic interpolation rings beyond [0, 1] at sharp edges.
TRIAL_COUNT = 16


class AlbumentationsPipeline:
    """Augments images of `size` pixels. Rejects transforms that belong in preprocessing."""

    def __init__(self, transforms: Sequence[Part], size: int) -> None:
        self.pipeline = albumentations.Compose([_build_transform(part) for part in transforms])
        ramp = np.linspace(0, 1, size, dtype=np.float32)
        example = np.outer(ramp, ramp**2)
        example[size // 4 : size // 2, size // 2 : -1] = 0.6
        _reject_preprocessing(self.pipeline, example, always_reached=True)
        results = [self(example, [trial]) for trial in range(TRIAL_COUNT)]
        is_always_applied = all(step.p == 1 for step in self.pipeline.transforms)
        if is_always_applied and _is_deterministic_change(results, example):
            raise _make_deterministic_error("the pipeline")

    def __call__(self, image: np.ndarray, seed: Sequence[int]) -> np.ndarray:
        """Augment a float32 (H, W) image."""
        try:
            augmented = _apply_transform(self.pipeline, image, seed)
        except Exception as error:  # OpenCV's errors and the library's share no base class.
            raise _make_error(f"failed on a greyscale image: {format_one_line(error)}") from error
        if augmented.shape != image.shape:
            raise _make_error(
                f"the transforms must keep the shape {image.shape}, got {augmented.shape}. "
                "Set the size with --size"
            )
        _require_unit_range(augmented, "a transform")
        return augmented.clip(0, 1)


def _apply_transform(
    transform: Transform, image: np.ndarray, seed: Sequence[int], **options: Any
) -> np.ndarray:
    """Seed `transform` on each call; otherwise albumentations repeats its random sequence."""
    generator = np.random.default_rng(seed)
    transform.set_random_state(generator, random.Random(int(generator.integers(2**63))))
    return transform(image=image.copy(), **options)["image"]


def _build_transform(part: Part) -> Transform:
    options = to_mapping(part)
    name = options.pop("name")
    transform_classes = {
        key: value
        for key, value in vars(albumentations).items()
        if isinstance(value, type) and issubclass(value, Transform.__value__)
    }
    if name not in transform_classes:
        raise make_unknown_name_error("albumentations transform", name, transform_classes)
    if name in RESCALING_TRANSFORMS:
        raise _make_error(
            f"{name} would rescale the training images but not those that are scored. Leave it "
            "out: images are floats in [0, 1], and each network normalises its own input"
        )
    if issubclass(transform_classes[name], albumentations.BaseCompose):
        options = _build_member_transforms(transform_classes[name], options)
    try:
        # albumentations only warns about an unknown option.
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message="Argument.*not valid")
            return transform_classes[name](**options)
    except (TypeError, ValueError, ZeroDivisionError, NotImplementedError, UserWarning) as error:
        raise _make_error(f"{name}: {format_one_line(error)}") from error


def _build_member_transforms(composition: type, options: dict[str, Any]) -> dict[str, Any]:
    name = composition.__name__
    accepted = set(inspect.signature(composition).parameters) - {"seed", "kwargs"}
    if unknown_options := set(options) - accepted:
        raise make_unknown_name_error(f"{name} option", min(unknown_options), accepted)
    members: dict[str, Any] = {
        key: _build_transform(options[key]) for key in ("first", "second") if key in options
    }
    if not members:
        if not isinstance(parts := options.get("transforms"), list | tuple) or not parts:
            raise _make_error(f"{name} needs a list, as in {{name: {name}, transforms: [Blur]}}")
        members["transforms"] = [_build_transform(part) for part in parts]
    return options | members


def _reject_preprocessing(transform: Transform, example: np.ndarray, always_reached: bool) -> None:
    """Raise if `transform` leaves [0, 1], or changes every training image identically."""
    if isinstance(transform, albumentations.BaseCompose):
        members = transform.transforms
        runs_all = isinstance(transform, albumentations.Compose | albumentations.Sequential)
        runs_all = runs_all or getattr(transform, "n", 1) >= len(members)
        for member in members:
            _reject_preprocessing(member, example, always_reached and runs_all and transform.p == 1)
        return
    name, is_always_applied = type(transform).__name__, always_reached and transform.p == 1
    try:
        results = [
            _apply_transform(transform, example, [trial], force_apply=True)
            for trial in range(TRIAL_COUNT)
        ]
    except Exception:  # It may depend on a preceding transform, as a crop does on padding.
        return
    for result in results:
        _require_unit_range(result, name)
    is_preprocessing = name in EQUALIZING_TRANSFORMS or _is_deterministic_change(results, example)
    if is_always_applied and is_preprocessing:
        raise _make_deterministic_error(name)


def _is_deterministic_change(results: list[np.ndarray], example: np.ndarray) -> bool:
    first = results[0]
    is_changed = first.shape == example.shape and not np.allclose(first, example, atol=0.01)
    return is_changed and all(np.array_equal(first, result) for result in results)


def _make_deterministic_error(name: str) -> XrayfuseError:
    return _make_error(
        f"{name} would change every training image alike, but none that is scored. Give it a `p` "
        "below 1, or use a --preprocess option such as --preprocess.clahe, which reaches all images"
    )


def _require_unit_range(image: np.ndarray, name: str) -> None:
    if not (image.min() >= -MAX_OVERSHOOT and image.max() <= 1 + MAX_OVERSHOOT):
        raise _make_error(
            f"{name} gives values from {image.min():.3g} to {image.max():.3g}, but the images "
            "that are scored stay in [0, 1]. Give its options, such as `fill`, on that scale"
        )


def _make_error(message: str) -> XrayfuseError:
    return XrayfuseError(f"augment.albumentations: {message}")

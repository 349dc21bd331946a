"""The `--augment.*` options."""

from dataclasses import dataclass, field

from xrayfuse.errors import XrayfuseError
from xrayfuse.registry import Part

RANDOM_OPTIONS = ("rotation", "shift", "zoom", "brightness", "contrast", "flip")
IMAGE_OPTIONS = (*RANDOM_OPTIONS, "tenfold", "albumentations", "scanner")


@dataclass
class AugmentOptions:
    """Augmentation. Apart from scanner_copies, it applies only to a network's training images.

    Args:
        rotation: The largest random rotation, in degrees.
        shift: The largest random shift, as a fraction of the image's side.
        zoom: The largest random zoom, in or out, as a fraction of the image's side.
        brightness: The largest random change in brightness, as a fraction of the range.
        contrast: The largest random change in contrast, as a fraction.
        flip: Mirror half of the images. This puts the heart on the wrong side.
        tenfold: Instead of random changes, use ten fixed versions of each image: the original, six
            rotations, two kinds of noise and a zoom.
        albumentations: Instead of the built-in changes, use these albumentations transforms. Each
            is a name, or a name with options. Compositions such as OneOf take a list of
            `transforms`.
        scanner_copies: Simulate other scanners on copies of this many training images. The head
            then relies less on whatever the simulation changes in the handcrafted and frozen
            features. The main recipes use 128.
        enabled: Whether to augment the network's images. By default, true. For `attention`, whose
            backbone must then run in every epoch, it is true only if you give an augmentation.
        scanner: The fraction of each batch whose sharpness, contrast, tone curve and noise are also
            changed, as another scanner would change them.

    Examples:
        >>> from xrayfuse.data.augment_options import AugmentOptions
        >>> options = AugmentOptions(rotation=15, flip=True)  # train(..., augment=options)
        >>> options.zoom
        0.1
    """

    rotation: float = 7.0
    shift: float = 0.05
    zoom: float = 0.1
    brightness: float = 0.1
    contrast: float = 0.15
    flip: bool = False
    tenfold: bool = False
    albumentations: list[Part] = field(default_factory=list)
    scanner_copies: int = 0
    enabled: bool | None = None
    scanner: float = 0.0

    def __post_init__(self) -> None:
        for name in ("shift", "zoom", "brightness", "contrast", "rotation", "scanner"):
            value, maximum = getattr(self, name), 360 if name == "rotation" else 1
            if not 0 <= value <= maximum or (name == "zoom" and value == 1):
                limit = "below 1" if name == "zoom" else f"at most {maximum}"
                raise XrayfuseError(f"augment.{name} must be at least 0 and {limit}, got {value}")
        if self.scanner_copies < 0:
            raise XrayfuseError(
                f"augment.scanner_copies must not be negative, got {self.scanner_copies}"
            )

    @property
    def differs_from_default(self) -> bool:
        """Whether an augmentation of the network's images is on, with a non-default value."""
        values, defaults = vars(self), vars(AugmentOptions())
        return any(values[name] and values[name] != defaults[name] for name in IMAGE_OPTIONS)

"""Adapts a user's module so that it maps grey images to embeddings."""

import copy
from contextlib import suppress

import torch
from torch import Tensor, nn

from xrayfuse.errors import InvalidValueError
from xrayfuse.networks.origin import find_object_origin, is_learner
from xrayfuse.networks.probe import get_input_size, infer_output_width

# What torchvision's and most other published networks were trained with.
IMAGENET_SIZE = 224
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SIGNATURE_LENGTH = 32


class Adapter(nn.Module):
    """Feeds a module grey or normalised RGB input, and average-pools a feature map output."""

    mean: Tensor
    std: Tensor

    def __init__(self, module: nn.Module, size: int, is_rgb: bool) -> None:
        super().__init__()
        self.backbone, self.size = module, size
        mean, std = (IMAGENET_MEAN, IMAGENET_STD) if is_rgb else ((0.0,), (1.0,))
        self.register_buffer("mean", torch.tensor(mean).view(1, -1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(1, -1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        output = self.backbone((images - self.mean) / self.std)
        if isinstance(output, tuple):  # Such as Inception's, with its auxiliary outputs.
            output = output[0]
        if not isinstance(output, Tensor):
            raise InvalidValueError(f"it must return a tensor, got {type(output).__name__}")
        return output.mean(dim=(2, 3)) if output.ndim == 4 else output


def adapt_module(original: nn.Module, size: int | None = None) -> nn.Module:
    """Return an adapted copy of `original`, or of a Learner's network, leaving it unmodified."""
    module = copy.deepcopy(original.get_submodule("network") if is_learner(original) else original)
    module = module.cpu().float()
    if size:
        module.size = size  # type: ignore[assignment]
    module.weights_origin = find_object_origin(original)  # type: ignore[assignment]
    with suppress(InvalidValueError):
        infer_output_width(module, get_input_size(module))
        return module
    with suppress(InvalidValueError):
        return _validate_adapter(Adapter(module, get_input_size(module), is_rgb=False))
    return _validate_adapter(Adapter(module, getattr(module, "size", IMAGENET_SIZE), is_rgb=True))


def compute_probe_signature(module: nn.Module) -> list[float]:
    """Return partial sums of the output for a fixed image, to identify a module with no source."""
    size, was_training = get_input_size(module), module.training
    noise = torch.rand(1, 1, size, size, generator=torch.Generator().manual_seed(0))
    image = (noise + torch.linspace(0, 1, size)) / 2
    device = next((weight.device for weight in module.parameters()), None)
    with torch.no_grad():
        output = module.eval()(image.to(device))[0]
    module.train(was_training)
    return [float(chunk.sum()) for chunk in output.chunk(SIGNATURE_LENGTH)]


def _validate_adapter(adapter: Adapter) -> Adapter:
    infer_output_width(adapter, adapter.size)
    return adapter

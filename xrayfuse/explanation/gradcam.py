"""Grad-CAM for any network: convolutional or transformer, frozen or trained."""

from contextlib import ExitStack
from functools import partial
from math import isqrt
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from xrayfuse.explanation.region_moments import (
    compute_activation_map,
    pools_moments,
    split_by_stage,
)

MAX_EXTRA_TOKENS = 8  # Class, distillation and register tokens, which precede the patches.


def compute_grad_cam(network: nn.Module, image: Tensor, gradient: Tensor) -> np.ndarray | None:
    """Return a map for `image`, (1, 1, S, S), or None if the network has no spatial layer.

    It is taken at the last spatial layer that the embedding depends on.

    Args:
        gradient: The evidence's gradient with respect to the embedding, (D,).
    """
    with torch.inference_mode(False), torch.enable_grad():
        embedding, outputs = _trace_layers(network, image.clone().requires_grad_())
        maps = _compute_layer_maps(embedding, outputs, gradient)
    return _sum_maps(maps[-1:])


def compute_stage_grad_cam(
    network: Any, stages: list[Tensor], gradient: Tensor, baseline: Tensor | None
) -> np.ndarray | None:
    """Return the sum of the Grad-CAMs of the `stages` that the embedding is pooled from.

    Args:
        baseline: The embedding's training mean, if it is known.
    """
    # Against the image's own mean, normal anatomy would outweigh any finding.
    if baseline is not None and pools_moments(network):
        parts = (split_by_stage(network, stages, values) for values in (gradient, baseline))
        return _sum_maps(list(map(partial(compute_activation_map, network), stages, *parts)))
    with torch.inference_mode(False), torch.enable_grad():
        stages = [maps.clone().requires_grad_() for maps in stages]
        return _sum_maps(_compute_layer_maps(network.embed(stages), stages, gradient))


def _compute_layer_maps(embedding: Tensor, outputs: list[Tensor], gradient: Tensor) -> list[Tensor]:
    score = embedding[0] @ gradient
    if not (outputs and score.requires_grad):
        return []
    layer_gradients = torch.autograd.grad(score, outputs, allow_unused=True)
    return [
        _weight_activations(output.detach(), weights)
        for output, weights in zip(outputs, layer_gradients, strict=True)
        # A class token leaves the patches of a transformer's last block without any effect.
        if weights is not None and _reshape_to_maps(weights).any()
    ]


def _sum_maps(maps: list[Tensor]) -> np.ndarray | None:
    if not maps:
        return None
    side = max(layer.shape[-1] for layer in maps)
    total = torch.cat([interpolate(layer, side, mode="bicubic") for layer in maps]).sum(dim=0)
    return total[0].relu().cpu().numpy()


def _weight_activations(output: Tensor, gradient: Tensor) -> Tensor:
    """Return a layer's map, (1, 1, H, W), scaled by H × W so that stages can be summed."""
    activations, weights = _reshape_to_maps(output), _reshape_to_maps(gradient)
    # A head that standardises its features ignores each channel's mean.
    activations = activations - activations.mean(dim=(2, 3), keepdim=True)
    # Only the gradient of tokens is averaged, as attention makes it erratic. Elsewhere, averaging
    # would credit one pooled region's activations with the weights of another.
    if output.ndim == 3:
        weights = weights.mean(dim=(2, 3), keepdim=True)
    return (weights * activations).sum(dim=1, keepdim=True) * activations[0, 0].numel()


def _trace_layers(network: nn.Module, images: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Return the embedding, and every spatial output in order."""
    layers: list[Tensor] = []

    def record_output(module: nn.Module, _: Any, output: Any) -> None:
        if (
            isinstance(output, Tensor)
            and output.requires_grad
            and _reshape_to_maps(output).shape[1] > 1
        ):
            layers.append(output)

    with ExitStack() as hooks:
        for module in network.modules():
            hooks.enter_context(module.register_forward_hook(record_output))
        return network(images), layers


def _reshape_to_maps(output: Tensor) -> Tensor:
    """Reshape a layer's output of any layout to (1, C, H, W). C is 0 if it is not spatial."""
    match output.shape:
        case (1, _, height, width) if height == width > 1:
            return output
        case (1, height, width, _) if height == width > 1:
            return output.permute(0, 3, 1, 2)
        case (1, tokens, _) if (side := isqrt(tokens)) > 1 and tokens - side**2 <= MAX_EXTRA_TOKENS:
            return output[:, -(side**2) :].mT.unflatten(2, (side, side))
    return output.new_empty(1, 0, 0, 0)

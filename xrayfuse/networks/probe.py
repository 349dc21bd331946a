"""Infers a module's input size and output shape."""

import torch
from torch import Tensor, nn

from xrayfuse.errors import InvalidValueError

DEFAULT_SIZE = 256


def get_input_size(module: nn.Module) -> int:
    return getattr(module, "size", DEFAULT_SIZE)


def infer_output_width(module: nn.Module, size: int) -> int:
    """Return D, for a module that maps (B, 1, size, size) to (B, D)."""
    was_training = module.training
    device = next((weight.device for weight in module.parameters()), None)
    try:
        with torch.no_grad():
            output = module.eval()(torch.zeros(1, 1, size, size, device=device))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise InvalidValueError(f"it cannot take grey images of size {size}: {error}") from error
    finally:
        module.train(was_training)
    if len(shape := tuple(getattr(output, "shape", ()))) != 2:
        actual = shape or type(output).__name__
        raise InvalidValueError(f"it must give features of shape (B, D), not {actual}")
    return shape[1]


def find_unused_weights(module: nn.Module) -> set[Tensor]:
    """Return the trainable weights that the output does not depend on."""
    size, was_training = get_input_size(module), module.training
    unused: set[Tensor] = {weight for weight in module.parameters() if weight.requires_grad}
    if not unused:
        return unused
    weight = next(iter(unused))
    with torch.enable_grad():
        nodes = [module.eval()(weight.new_zeros(1, 1, size, size)).grad_fn]
    module.train(was_training)
    visited = {None}
    while nodes:  # Cheaper than a backward pass.
        if (node := nodes.pop()) not in visited:
            visited.add(node)
            unused.discard(getattr(node, "variable", None))
            nodes += [parent for parent, _ in node.next_functions]
    return unused

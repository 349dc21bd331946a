"""Finds the blocks of any network from its structure.

timm's `group_matcher` is lost with `features_only`, and other libraries have none.
"""

from collections.abc import Collection, Iterator

from torch import nn

from xrayfuse.networks.probe import find_unused_weights

WEIGHT_LAYERS = (nn.Conv2d, nn.Linear)


def get_trunk(network: nn.Module) -> nn.Module:
    """Return the part of `network` that may be pretrained: its `backbone`, or else all of it."""
    return dict(network.named_children()).get("backbone", network)


def find_blocks(trunk: nn.Module) -> list[nn.Module]:
    """Return the residual or transformer blocks, or else each convolution and linear layer."""
    units = list(_iterate_units(trunk))
    blocks = [unit for unit, is_member in units if is_member and _count_weight_layers(unit) > 1]
    return blocks if len(blocks) > 1 else [unit for unit, _ in units]


def find_used_blocks(network: nn.Module) -> list[nn.Module]:
    """Return the trunk's blocks, without those that a model keeps after the last of `layers`."""
    blocks, unused = find_blocks(get_trunk(network)), find_unused_weights(network)
    while blocks and unused.issuperset(blocks[-1].parameters()):
        blocks.pop()
    return blocks


def assign_depths(trunk: nn.Module, blocks: Collection[nn.Module]) -> dict[nn.Module, int]:
    """Map each submodule to its block's number, counted from 1. The stem's number is 0.

    A module between two blocks, or after the last, has the number of the preceding block.
    """
    depth, depths = 0, {}
    for module in trunk.modules():
        depth += module in blocks
        depths[module] = depth
    return depths


def _iterate_units(module: nn.Module) -> Iterator[tuple[nn.Module, bool]]:
    """Yield the outermost modules that are no stages, and whether each is in a container."""
    for child in module.children():
        if _is_stage(child):
            yield from _iterate_units(child)
        elif _count_weight_layers(child):
            yield child, _is_container(module)


def _is_stage(module: nn.Module) -> bool:
    """Whether `module` is a container, or holds one whose members have several layers."""
    containers = (child for child in module.modules() if _is_container(child))
    return _is_container(module) or any(
        _count_weight_layers(member) > 1 for child in containers for member in child.children()
    )


def _is_container(module: nn.Module) -> bool:
    """A subclass of `Sequential` with its own `forward` is a block, as in some DenseNets."""
    is_sequence = type(module).forward is nn.Sequential.forward
    return is_sequence or isinstance(module, nn.ModuleList | nn.ModuleDict)


def _count_weight_layers(module: nn.Module) -> int:
    return sum(isinstance(child, WEIGHT_LAYERS) for child in module.modules())

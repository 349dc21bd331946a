"""Applies the training options that change how a network's own layers run."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from xrayfuse.errors import XrayfuseError, format_one_line
from xrayfuse.networks.blocks import assign_depths, find_used_blocks, get_trunk
from xrayfuse.networks.lora import add_adapters, has_adapters, merge_adapters
from xrayfuse.networks.options import TrainingOptions
from xrayfuse.networks.patch_dropout import PatchDropout
from xrayfuse.networks.probe import get_input_size

# The attributes in which timm's and transformers' blocks keep stochastic depth.
DROP_PATH_NAMES = ("drop_path", "drop_path1", "drop_path2")


class Adaptation:
    """The frozen blocks, adapters, drop path, patch dropout and checkpointing of one network.

    It keeps submodules by name, since adapters and synchronised batch norm replace them.

    Attributes:
        depth: The number of blocks.
    """

    def __init__(self, network: nn.Module, options: TrainingOptions) -> None:
        self.network, self.trunk, self.options = network, get_trunk(network), options
        names = {module: name for name, module in self.trunk.named_modules()}
        blocks = find_used_blocks(network)
        self._block_names = [names[block] for block in blocks]
        depths = assign_depths(self.trunk, blocks)
        self._depths = {names[module]: depth for module, depth in depths.items()}
        self.depth = len(self._block_names)
        self._trainable = [weight for weight in self.trunk.parameters() if weight.requires_grad]
        self._validate_options()

    @property
    def blocks(self) -> list[nn.Module]:
        return [self.trunk.get_submodule(name) for name in self._block_names]

    def get_depth(self, name: str) -> int:
        """Return the block number of the trunk's submodule or parameter `name`."""
        while name not in self._depths:
            name = name.rpartition(".")[0]
        return self._depths[name]

    def is_frozen(self, name: str) -> bool:
        return self.options.frozen_blocks > 0 and self.get_depth(name) <= self.options.frozen_blocks

    def freeze_parameters(self) -> None:
        """Leave only the weights to train with `requires_grad`, so autograd skips the others."""
        for name, parameter in self.trunk.named_parameters():
            if self.is_frozen(name):
                parameter.requires_grad_(False)
        if self.options.lora_rank and not has_adapters(self.trunk):
            trained_blocks = self.blocks[self.options.frozen_blocks :]
            add_adapters(self.trunk, trained_blocks, self.options.lora_rank)

    def restore_network(self) -> None:
        """Undo `freeze_parameters`, with the adapters merged into the weights."""
        merge_adapters(self.network)
        for weight in self._trainable:
            weight.requires_grad_(True)

    def list_frozen_modules(self) -> list[nn.Module]:
        """Return the layers that stay in evaluation mode during training."""
        return [
            module
            for name, module in self.trunk.named_modules()
            if (isinstance(module, _BatchNorm) and self.options.frozen_batch_norm)
            or (self.is_frozen(name) and (isinstance(module, _BatchNorm) or _is_leaf(module)))
        ]

    @contextmanager
    def modify_blocks(self) -> Iterator[None]:
        """Apply drop path, checkpointing and patch dropout in training mode, until the exit."""
        options = self.options
        grid = getattr(self.network, "grid", 1)
        dropout = PatchDropout(options.patch_dropout, grid) if options.patch_dropout else None
        with ExitStack() as stack:
            for index, block in enumerate(self.blocks):
                is_trained = index >= options.frozen_blocks
                if options.drop_path and is_trained:
                    fraction = index / (self.depth - 1) if self.depth > 1 else 1
                    _set_drop_path(block, options.drop_path * fraction, stack)
                is_checkpointed = options.gradient_checkpointing and is_trained
                if is_checkpointed or dropout:
                    settings = (self.network, is_checkpointed, dropout, index == 0)
                    stack.callback(setattr, block, "__class__", type(block))
                    stack.callback(delattr, block, "training_settings")
                    block.__class__ = _make_block_subclass(type(block))  # type: ignore[arg-type]
                    vars(block)["training_settings"] = settings
            yield

    def _validate_options(self) -> None:
        options = self.options
        if self.trunk is self.network:
            _reject_options(options, ["freeze_epochs", "backbone_rate"], "a `backbone` submodule")
        if not self.blocks:
            names = ["frozen_blocks", "lora_rank", "gradient_checkpointing", "patch_dropout"]
            _reject_options(options, names, "convolutions or linear layers")
        elif options.frozen_blocks >= self.depth:
            raise XrayfuseError(
                f"training.frozen_blocks must be below the network's {self.depth} blocks, "
                f"got {options.frozen_blocks}"
            )
        if not any(_list_drop_paths(block) for block in self.blocks):
            _reject_options(options, ["drop_path"], "residual blocks that support it")
        if options.patch_dropout:
            self._validate_patch_dropout()

    def _validate_patch_dropout(self) -> None:
        size, modes = get_input_size(self.network), _get_modes(self.network)
        device = next(self.network.parameters()).device
        self.network.eval().training = True  # Only the blocks' wrappers see training mode.
        try:
            with self.modify_blocks(), torch.no_grad(), torch.random.fork_rng(devices=[]):
                self.network(torch.zeros(1, 1, size, size, device=device))
        except (RuntimeError, ValueError, AssertionError, AttributeError, TypeError) as error:
            raise XrayfuseError(
                "training.patch_dropout needs a vision transformer whose blocks take any number "
                f"of patches ({format_one_line(error)[:120]})"
            ) from error
        finally:
            for module, is_training in modes:
                module.training = is_training


def validate_network(network: nn.Module, options: TrainingOptions) -> None:
    """Refuse the `options` that `network` cannot obey, and leave it unchanged."""
    Adaptation(network, options)


def _reject_options(options: TrainingOptions, names: Sequence[str], requirement: str) -> None:
    for name in names:
        if getattr(options, name) != getattr(TrainingOptions, name):
            raise XrayfuseError(f"training.{name} has no effect on a network without {requirement}")


def _get_modes(network: nn.Module) -> list[tuple[nn.Module, bool]]:
    return [(module, module.training) for module in network.modules()]


def _is_leaf(module: nn.Module) -> bool:
    return next(module.children(), None) is None


def _list_drop_paths(block: nn.Module) -> list[tuple[nn.Module, str]]:
    return [
        (module, name)
        for module in block.modules()
        for name in DROP_PATH_NAMES
        if isinstance(getattr(module, name, False), nn.Module | None)
    ]


def _set_drop_path(block: nn.Module, rate: float, stack: ExitStack) -> None:
    from timm.layers import DropPath

    for module, name in _list_drop_paths(block):
        stack.callback(_replace_attribute, module, name, getattr(module, name))
        _replace_attribute(module, name, DropPath(rate).train(module.training))


def _replace_attribute(module: nn.Module, name: str, value: nn.Module | None) -> None:
    delattr(module, name)
    setattr(module, name, value)


def _run_with_checkpoint(forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
    # A DenseNet appends to its list of inputs before the backward pass.
    inputs = [copy.copy(value) if isinstance(value, list) else value for value in args]
    return checkpoint(partial(forward, **options), *inputs, use_reentrant=False)


@cache
def _make_block_subclass(cls: type[nn.Module]) -> type[nn.Module]:
    """With `forward` replaced on an instance, torch.compile would compile every fold anew."""

    def forward(block: Any, *args: Any, **options: Any) -> Any:
        network, is_checkpointed, dropout, is_first = block.training_settings
        function = partial(cls.forward, block)
        if network.training and is_checkpointed:
            function = partial(_run_with_checkpoint, function)
        if network.training and dropout:
            function = partial(dropout.run_block, is_first, function)
        return function(*args, **options)

    return type(cls.__name__, (cls,), {"forward": forward})

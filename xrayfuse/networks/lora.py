"""Low-rank adapters (Hu et al. 2021), through peft."""

from collections.abc import Sequence

import torch
from torch import nn

from xrayfuse.errors import XrayfuseError


def add_adapters(trunk: nn.Module, blocks: Sequence[nn.Module], rank: int) -> None:
    """Adapt the linear layers and plain convolutions of `blocks`, and freeze all the rest."""
    try:
        import peft
    except ImportError as error:
        raise XrayfuseError(
            "training.lora_rank needs peft. Run: pip install 'xrayfuse[hf]'"
        ) from error
    members = {module for block in blocks for module in block.modules()}
    names = [
        name for name, module in trunk.named_modules() if module in members and _can_merge(module)
    ]
    if not names:
        raise XrayfuseError("training.lora_rank needs plain linear layers or convolutions")
    # A pattern must match a whole name, whereas a list of names matches their suffixes.
    pattern = "|".join(name.replace(".", r"\.") for name in names)
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=pattern)
    peft.inject_adapter_in_model(config, trunk)


def _can_merge(module: nn.Module) -> bool:
    """A subclass may pad or standardise, which its adapter would not."""
    if type(module) is nn.Conv2d:
        return (module.groups, module.dilation, module.padding_mode) == (1, (1, 1), "zeros")
    return type(module) is nn.Linear


def has_adapters(network: nn.Module) -> bool:
    return any(hasattr(module, "lora_A") for module in network.modules())


@torch.no_grad()
def merge_adapters(network: nn.Module) -> None:
    """Add each adapter to its layer's weight, which restores the original architecture."""
    for name, module in list(network.named_modules()):
        vars(module).pop("peft_config", None)
        if hasattr(module, "lora_A"):
            module.merge()
            network.set_submodule(name, module.get_base_layer())

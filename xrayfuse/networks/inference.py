"""Inference-only optimisation of a frozen backbone."""

import copy

from torch import nn


def optimize_for_inference(network: nn.Module) -> nn.Module:
    """Return a copy with the `backbone`'s batch norms folded into its convolutions."""
    network = copy.deepcopy(network, {id(weight): weight for weight in network.parameters()})
    backbone = network.get_submodule("backbone")
    if any(type(module) is nn.BatchNorm2d for module in backbone.modules()):
        _fold_batch_norms(backbone)
    return network


def _fold_batch_norms(backbone: nn.Module) -> None:
    from torch.fx.experimental.optimization import fuse

    try:
        folded = dict(fuse(backbone, inplace=True).named_modules())
    except Exception:  # Some architectures cannot be traced, each for its own reason.
        return
    # Copy only the layers, since the traced graph loses in-place additions.
    for name, module in list(backbone.named_modules()):
        if type(module) in (nn.Conv2d, nn.BatchNorm2d):
            backbone.set_submodule(name, folded.get(name, nn.Identity()))

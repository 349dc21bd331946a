"""AdamW with layer-wise learning rates, and its schedule."""

import math

from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from xrayfuse.networks.adaptation import Adaptation


def build_optimizer(learner: nn.Module, adaptation: Adaptation, is_fused: bool) -> AdamW:
    """Group the trained weights of `learner` by learning rate and weight decay."""
    options = adaptation.options
    assert options.learning_rate and options.layer_decay
    rate_factors = {
        weight: options.backbone_rate
        * options.layer_decay ** (adaptation.depth - adaptation.get_depth(name))
        for name, weight in adaptation.trunk.named_parameters()
    }
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for weight in learner.parameters():
        if weight.requires_grad:
            rate = options.learning_rate * rate_factors.get(weight, 1)
            decay = options.weight_decay if weight.ndim > 1 else 0.0
            groups.setdefault((rate, decay), []).append(weight)
    return AdamW(
        [
            {"params": weights, "lr": rate, "weight_decay": decay}
            for (rate, decay), weights in groups.items()
        ],
        fused=is_fused,
    )


def build_scheduler(optimizer: Optimizer, step_count: float, warmup: float) -> LambdaLR:
    """Raise the rate linearly for the fraction `warmup` of the steps, within a cosine decay."""
    warmup_steps = max(1, math.ceil(step_count * warmup))

    def compute_rate_factor(step: int) -> float:
        return min((step + 1) / warmup_steps, (1 + math.cos(math.pi * step / step_count)) / 2)

    return LambdaLR(optimizer, compute_rate_factor)

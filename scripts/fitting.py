"""The training loop of the two tiny shipped networks."""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn


def train_network(
    network: nn.Module,
    compute_loss: Callable[[], Tensor],
    step_count: int,
    learning_rate: float,
    output_file: Path,
) -> None:
    """Minimise `compute_loss`, which samples a batch on each call, and save float16 weights."""
    network.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, learning_rate, step_count, pct_start=0.15
    )
    for step in range(step_count):
        loss = compute_loss()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            print(f"Step {step:,}: loss {loss.item():.3f}", flush=True)
    weights = network.half().state_dict()
    save_file({name: values.contiguous() for name, values in weights.items()}, output_file)

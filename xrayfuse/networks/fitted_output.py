"""The output layer of a network that is fine-tuned from a fitted linear head."""

import torch
from torch import Tensor, nn

from xrayfuse.networks.rebuilding import record_arguments

# One Adam step changes a logit by at most about this multiple of the learning rate.
CORRECTION_GAIN = 1000


class FittedOutput(nn.Module):
    """Standardises an embedding (B, D), and applies fitted weights plus a trained correction.

    The correction is divided by D, so that one learning rate suits every width. It starts at zero,
    so weight decay moves the layer towards the fitted weights.
    """

    mean: Tensor
    factor: Tensor
    weights: Tensor

    @record_arguments
    def __init__(self, input_width: int, output_width: int, max_z_score: float) -> None:
        super().__init__()
        self.max_z_score = max_z_score
        self.register_buffer("mean", torch.zeros(input_width))
        self.register_buffer("factor", torch.ones(input_width))
        self.register_buffer("weights", torch.zeros(input_width, output_width))
        self.correction = nn.Parameter(torch.zeros(input_width, output_width))
        self.bias = nn.Parameter(torch.zeros(output_width))

    def forward(self, embeddings: Tensor) -> Tensor:
        z_scores = ((embeddings - self.mean) * self.factor).clamp(
            -self.max_z_score, self.max_z_score
        )
        weights = self.weights + self.correction * (CORRECTION_GAIN / len(self.weights))
        return torch.addmm(self.bias, z_scores, weights)

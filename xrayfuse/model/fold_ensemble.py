"""The fitted steps of the folds' models, combined into one."""

import torch
from torch import Tensor

from xrayfuse.fusion.fusion import Fusion
from xrayfuse.fusion.predictor import Predictor
from xrayfuse.fusion.scaling import Scaler


class FoldEnsemble(Fusion):
    """Maps the fixed blocks, followed by each member's embedding, to the mean logits (B, K).

    Args:
        members: Each fold's predictor. It takes the fixed blocks and its own network's embedding.
        block_scalers: The statistics of each block, which explanations use as their baseline.
    """

    def __init__(self, members: list[Predictor], block_scalers: list[Scaler]) -> None:
        self.members, self.block_scalers = members, block_scalers

    @property
    def scalers(self) -> list[Scaler]:
        return list(self.block_scalers)

    def forward(self, *blocks: Tensor) -> Tensor:
        fixed, embeddings = blocks[: -len(self.members)], blocks[-len(self.members) :]
        logits = [
            member.compute_logits(*fixed, embedding)
            for member, embedding in zip(self.members, embeddings, strict=True)
        ]
        return torch.stack(logits).mean(dim=0).float()

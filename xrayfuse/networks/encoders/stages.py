"""Returns the intermediate feature maps of a sequential network."""

from collections.abc import Iterable, Sequence

from torch import Tensor, nn


class Stages(nn.Module):
    def __init__(self, stages: Iterable[nn.Module], layers: Sequence[int]) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)
        self.layers = [range(len(self.stages))[layer] for layer in layers]

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [images]
        for stage in list(self.stages)[: max(self.layers) + 1]:
            maps.append(stage(maps[-1]))
        return [maps[layer + 1] for layer in self.layers]

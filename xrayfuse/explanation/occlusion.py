"""Occlusion sensitivity: the drop in evidence when each region is occluded, for any model.

A network that exposes its feature maps runs only once, and the region is occluded in those maps.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xrayfuse.explanation.decision import Decision
from xrayfuse.explanation.geometry import ImageGeometry
from xrayfuse.explanation.region_moments import pool_occluded, pools_moments, split_by_stage
from xrayfuse.features.blocks import FeatureBlock
from xrayfuse.io.rendering import WHITE

# In cells from a window's centre. Windows overlap, so that a small object is fully occluded.
INNER_RADIUS, OUTER_RADIUS = 0.8, 1.3
INPAINT_RADIUS = 0.5
CHUNK_CELLS = 64


@dataclass
class Windows:
    """Occlusion windows around `cells` of a grid, at any resolution."""

    get_visibility: Callable[[int], np.ndarray]
    grid: int
    cells: np.ndarray

    def compute_opacities(self, like: Tensor) -> Tensor:
        """Return (cells, 1, S, S), for maps (1, C, S, S)."""
        centres = torch.arange(0.5, self.grid).to(like)[:, None]
        distances = (self._compute_coordinates(like) - centres).abs()
        profiles = ((OUTER_RADIUS - distances) / (OUTER_RADIUS - INNER_RADIUS)).clamp(0, 1)
        rows, columns = np.divmod(self.cells, self.grid)
        windows = profiles[rows, None, :, None] * profiles[columns, None, None]
        return windows * self._get_visibility_mask(like)

    def inpaint(self, maps: Tensor) -> Tensor:
        """Return a copy of `maps` for each window, which is interpolated from its surroundings."""
        windows, coordinates = self.compute_opacities(maps), self._compute_coordinates(maps)
        # The epsilon avoids division by zero if a window has no visible surroundings.
        known = self._get_visibility_mask(maps) - windows + 1e-6
        blur = (-(coordinates - coordinates[:, None]).abs() / INPAINT_RADIUS).exp()
        return torch.lerp(maps, (blur @ (known * maps) @ blur) / (blur @ known @ blur), windows)

    def unbind(self) -> list["Windows"]:
        return [replace(self, cells=cell) for cell in self.cells[:, None]]

    def _compute_coordinates(self, like: Tensor) -> Tensor:
        return (torch.arange(like.shape[-1]).to(like) + 0.5) * self.grid / like.shape[-1]

    def _get_visibility_mask(self, like: Tensor) -> Tensor:
        return torch.tensor(self.get_visibility(like.shape[-1])).to(like)


@torch.no_grad()
def compute_occlusion_maps(
    blocks: Sequence[FeatureBlock],
    resized: Mapping[int, Tensor],
    stages: Mapping[int, list[Tensor]],
    geometry: ImageGeometry,
    decisions: Sequence[Decision],
    grid: int,
) -> np.ndarray:
    """Return the drop in evidence when each cell is occluded, of shape (decisions, grid, grid).

    Any fill is a texture, which LBP and similar features would take for a finding. So each feature
    may only move towards its training mean: occlusion can remove evidence, but cannot add any.

    Args:
        resized: The preprocessed image, (1, 1, S, S), by size.
        stages: The feature maps of each block that has any, by the block's index.
    """
    first, drops, get_visibility = decisions[0], [], cache(geometry.compute_visibility)

    def extract_occluded(index: int, windows: Windows) -> Tensor:
        block = blocks[index]
        if index not in stages:
            images = windows.inpaint(resized[block.size] * WHITE).round() / WHITE
            return block.build_extract_function(images.device)(images).to(images.device)
        network: Any = block.module
        if first.baselines and pools_moments(network):
            baselines = split_by_stage(network, stages[index], first.baselines[index])
            opacities = map(windows.compute_opacities, stages[index])
            pooled = map(partial(pool_occluded, network), stages[index], opacities, baselines)
            return torch.cat(list(pooled), dim=1)
        inpainted = (list(map(window.inpaint, stages[index])) for window in windows.unbind())
        return torch.cat(list(map(network.embed, inpainted)))

    for cells in np.split(np.arange(grid**2), range(CHUNK_CELLS, grid**2, CHUNK_CELLS)):
        windows = Windows(get_visibility, grid, cells)
        features = [extract_occluded(index, windows) for index in range(len(blocks))]
        covariates = first.features[len(features) :]
        logits = first.compute_logits(first.clamp_to_baselines(features + covariates))
        drops.append(torch.stack([decision.compute_drops(logits) for decision in decisions]))
    return torch.cat(drops, dim=1).view(len(decisions), grid, grid).numpy(force=True)

"""Train the lung segmenter, then score it on patients it has never seen.

    python scripts/train_segmenter.py DATA

DATA holds `images/`, `masks/` (same file names) and `sources.csv` (columns `file`, `patient`).
"""

import argparse
import math
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytorch_lightning as pl
import torch
import variations
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from safetensors.torch import save_file
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from xrayfuse.io.readers import read_image
from xrayfuse.io.resizing import resize
from xrayfuse.networks.segmenter import INPUT_SIZE, WEIGHTS, Segmenter, load_segmenter
from xrayfuse.preprocess.lungs import segment_lungs

SEED = 0
BATCH_SIZE = 8
STEPS_PER_EPOCH = 500
SOURCE_SIZE = 160  # Above the input's size, so that zooming in finds real detail.
HELD_OUT = {"test": 0.2, "val": 0.08}  # Fractions of the patients.
COPY_CORRELATION = 0.93  # Of thumbnails. Some people appear under two patient numbers.

sample_uniform = partial(variations.sample_uniform, count=BATCH_SIZE)
sample_bernoulli = partial(variations.sample_bernoulli, count=BATCH_SIZE)


class Learner(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = Segmenter().to(memory_format=torch.channels_last)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, masks = augment_batch(*batch)
        logits = self.network(images)
        overlap = compute_dice(logits.sigmoid(), masks)
        return F.binary_cross_entropy_with_logits(logits, masks) + 1 - overlap.mean()

    def validation_step(self, batch: list[Tensor]) -> None:
        images, masks = batch
        self.log("val_dice", compute_dice(self.network(images) > 0, masks > 0.5).mean())

    def on_validation_end(self) -> None:
        print(f"step {self.global_step}: Dice {self.trainer.callback_metrics['val_dice']:.4f}")

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.AdamW(self.parameters(), weight_decay=0.05, fused=True)
        steps = int(self.trainer.estimated_stepping_batches)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, steps, pct_start=0.1)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }


def compute_dice(predicted: Tensor, masks: Tensor) -> Tensor:
    """Return each image's Dice score, smoothed so that two empty masks score 1."""
    predicted, masks = predicted.flatten(1), masks.flatten(1)
    return (2 * (predicted * masks).sum(1) + 1) / (predicted.sum(1) + masks.sum(1) + 1)


def augment_batch(images: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    """Vary adults' images enough to represent children, disease and other hospitals."""
    grid = sample_grid()
    images = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    masks = F.grid_sample(masks, grid, align_corners=False)
    beyond_edge = grid.abs().amax(-1)[:, None] > 1
    images = add_opacities(images, masks)
    images = torch.where(beyond_edge & sample_bernoulli(0.6), sample_uniform(0, 1) ** 4, images)
    # Without images that have no lungs, the network would draw a pair on anything.
    is_non_chest = sample_bernoulli(0.02)
    clouds = 0.5 + 0.2 * sample_smooth_noise(int(torch.randint(2, 32, ()))) * sample_bernoulli(0.8)
    images = torch.where(is_non_chest, clouds, images)
    return variations.vary_exposure(add_tube(images)), masks * ~is_non_chest


def sample_grid() -> Tensor:
    """Return a sampling grid that zooms, stretches, rotates, mirrors, tapers and warps."""
    x, y = build_coordinates()
    zoom = torch.where(sample_bernoulli(0.12), sample_uniform(1.2, 1.9), sample_uniform(0.78, 1.25))
    stretch, angle = (
        sample_uniform(-0.13, 0.17).exp(),
        sample_uniform(-0.4, 0.4) * sample_uniform(0, 1),
    )
    x, y = x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos()
    taper = 1 - sample_uniform(-0.08, 0.25) * y  # An infant's chest narrows towards the neck.
    x = x * zoom * stretch * taper * torch.where(sample_bernoulli(0.35), -1, 1)
    y = y * zoom / stretch
    warped = [
        axis + sample_uniform(-0.15, 0.15) + sample_uniform(0, 0.06) * sample_smooth_noise(5)
        for axis in (x, y)
    ]
    return torch.cat(warped, 1).permute(0, 2, 3, 1)


def add_opacities(images: Tensor, masks: Tensor) -> Tensor:
    """Whiten patches of lung, as consolidation does: they are still lung."""
    soft_masks = upsample(F.avg_pool2d(masks, 8))
    density = (
        sample_smooth_noise(5).clamp(0, 1)
        * soft_masks
        * sample_uniform(0.3, 0.9)
        * sample_bernoulli(0.4)
    )
    return images + density * (sample_uniform(0.65, 0.9) - images).relu()


def add_tube(images: Tensor) -> Tensor:
    x, y = build_coordinates()
    angle = sample_uniform(0, math.pi)
    distance = (
        x * angle.cos() + y * angle.sin() + sample_uniform(-0.7, 0.7) + 0.2 * sample_smooth_noise(3)
    )
    tube = (1 - distance.abs() / sample_uniform(0.01, 0.03)).relu()
    return images + tube * sample_uniform(0.1, 0.5) * sample_bernoulli(0.25)


def sample_smooth_noise(grid_size: int) -> Tensor:
    return upsample(
        F.interpolate(torch.randn(BATCH_SIZE, 1, grid_size, grid_size), 32, mode="bicubic")
    )


def upsample(maps: Tensor) -> Tensor:
    return F.interpolate(maps, INPUT_SIZE, mode="bilinear")


def build_coordinates() -> tuple[Tensor, Tensor]:
    axis = torch.linspace(-1, 1, INPUT_SIZE)
    return axis[None, :], axis[:, None]


def read_squares(directory: Path, files: pd.Series, size: int) -> Tensor:
    squares = [resize(read_image(directory / file), size, size) for file in files]
    return torch.from_numpy(np.stack(squares)[:, None])


def read_pairs(data: Path, files: pd.Series, size: int) -> TensorDataset:
    return TensorDataset(*(read_squares(data / name, files, size) for name in ("images", "masks")))


def split_by_patient(data: Path) -> pd.DataFrame:
    """Return `sources.csv` with `group` and `split`. Patients who share an image are one group."""
    table = pd.read_csv(data / "sources.csv")
    patients = table["patient"].to_numpy()
    thumbnails = read_squares(data / "images", table["file"], 32).flatten(1)
    is_duplicate = thumbnails.corrcoef().numpy() > COPY_CORRELATION
    count, groups = connected_components(is_duplicate | (patients[:, None] == patients))
    quantile = np.random.default_rng(SEED).permutation(count)[groups] / count
    split_indices = np.digitize(quantile, np.cumsum(list(HELD_OUT.values())))
    return table.assign(group=groups, split=np.array([*HELD_OUT, "train"])[split_indices])


def train_segmenter(data: Path, table: pd.DataFrame, epochs: int) -> Segmenter:
    training = read_pairs(data, table["file"][table["split"] == "train"], SOURCE_SIZE)
    validation = read_pairs(data, table["file"][table["split"] == "val"], INPUT_SIZE)
    sampler = RandomSampler(training, num_samples=STEPS_PER_EPOCH * BATCH_SIZE)
    learner = Learner()
    pl.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(learner, DataLoader(training, BATCH_SIZE, sampler=sampler), DataLoader(validation))
    return learner.network


def report_dice(data: Path, table: pd.DataFrame, weights: Path) -> None:
    """Print the Dice score of the cleaned, full-size masks, with an interval over patients."""
    segmenter = load_segmenter(torch.device("cpu"), weights)

    def score_file(file: str) -> float:
        predicted = segment_lungs(read_image(data / "images" / file), segmenter)
        mask = read_image(data / "masks" / file) > 0.5
        return compute_dice(torch.from_numpy(predicted[None]), torch.from_numpy(mask[None])).item()

    for split, rows in table.assign(dice=table["file"].map(score_file)).groupby("split"):
        patients = rows.groupby("group")["dice"].agg(["sum", "size"]).to_numpy()
        totals, sizes = np.random.default_rng(SEED).choice(patients, (2000, len(patients))).sum(1).T
        low, high = np.percentile(totals / sizes, [2.5, 97.5])
        mean, worst = rows["dice"].mean(), rows["dice"].min()
        print(f"{split}: Dice {mean:.4f} (95% interval {low:.4f} to {high:.4f}), worst {worst:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=WEIGHTS)
    parser.add_argument("--epochs", type=int, default=18)
    arguments = parser.parse_args()

    pl.seed_everything(SEED)
    torch.set_num_threads(1)  # Sums, and so the weights, would vary with the number of cores.
    table = split_by_patient(arguments.data)
    print(table.groupby("split")[["file", "patient", "group"]].nunique())
    weights = train_segmenter(arguments.data, table, arguments.epochs).state_dict()
    save_file({name: values.contiguous() for name, values in weights.items()}, arguments.out)
    report_dice(arguments.data, table, arguments.out)


if __name__ == "__main__":
    main()

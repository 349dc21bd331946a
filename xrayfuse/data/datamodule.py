"""The LightningDataModule: cached images, a split, and augmentation of its training part."""

import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from joblib import cpu_count
from pytorch_lightning import LightningDataModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from xrayfuse.data.augment_options import AugmentOptions
from xrayfuse.data.augmentation import (
    TENFOLD,
    augment_like_scanners,
    augment_randomly,
    augment_tenfold,
)
from xrayfuse.data.cohort import Cohort
from xrayfuse.data.frames import InMemoryTable
from xrayfuse.data.manifest import read_manifest
from xrayfuse.data.options import DataOptions
from xrayfuse.data.plan import Split, plan_splits
from xrayfuse.data.sources import StrPath
from xrayfuse.io.cache import ShardedArray
from xrayfuse.io.preprocessing import Preprocessing
from xrayfuse.io.rendering import to_unit_range
from xrayfuse.options import validate_options
from xrayfuse.runtime.batches import to_float_images
from xrayfuse.runtime.global_state import preserve_random_state
from xrayfuse.tasks.objectives import Objective, mask_padding

SampleKey = tuple[int, int, bool]  # Sample index, epoch, whether it is padding.
GPU_WORKERS, GPU_AUGMENTATION_WORKERS = 2, 8


def is_overfitting(trainer: Trainer | None) -> bool:
    """Whether the Trainer repeats a few batches, as `overfit_batches` asks."""
    return bool(getattr(trainer, "overfit_batches", 0))


class XrayDataModule(LightningDataModule):
    """Yields batches `(images, labels)`: floats (B, 1, size, size) in [0, 1], and their labels.

    Labels are class indices, a row of 1, 0 and NaN for the findings, or numbers. With `offsets`,
    a row of logits for each image of the cohort, the batch has those as a third item.
    """

    yields_images = True

    def __init__(
        self,
        cohort: Cohort,
        resized: ShardedArray,
        split: Split,
        augment: AugmentOptions | None = None,
        batch_size: int = 32,
        workers: int | None = None,
        seed: int = 0,
        offsets: np.ndarray | None = None,
    ) -> None:
        super().__init__()
        self.offsets = offsets
        self.task, self.targets, self.classes = cohort.task, cohort.targets, cohort.task.names
        self.labels = cohort.task.to_y(cohort.targets)
        self.paths, self.resized = cohort.images.paths, resized
        self.cohort, self.split = cohort, split
        self.augment = augment or AugmentOptions()
        if self.augment.enabled is False:
            self.augment = AugmentOptions(rotation=0, shift=0, zoom=0, brightness=0, contrast=0)
        self.batch_size = batch_size
        self.workers = workers
        self.seed = seed
        self._loaders: dict[tuple, DataLoader] = {}
        self._random_state: ExitStack | None = None
        self.augment_image = None
        if self.augment.albumentations:
            from xrayfuse.data.albumentations_adapter import AlbumentationsPipeline

            size = resized[split.train[:1]].shape[-1]
            self.augment_image = AlbumentationsPipeline(self.augment.albumentations, size)

    @classmethod
    def from_path(
        cls,
        data: StrPath | pd.DataFrame,
        size: int = 224,
        options: DataOptions | None = None,
        seed: int = 0,
        task: str | None = None,
        preprocess: Any = None,
        **settings: Any,
    ) -> Self:
        """Read, cache and split a directory, table or DataFrame, as `xrayfuse train` does.

        Args:
            preprocess: A recipe's `preprocess` section, as `PreprocessOptions` or a mapping, or a
                model's `preprocessor`. By default, the whole image is only resized.
            settings: `augment`, `batch_size` and `workers`.
        """
        source = InMemoryTable.from_frame(data) if isinstance(data, pd.DataFrame) else data
        cohort = Cohort(read_manifest(source, options, task=task))
        if not isinstance(preprocess, Preprocessing):
            preprocess = _build_preprocessor(preprocess or {}, cohort.table)
        cohort = cohort.decode([size], preprocess)
        cohort.task.labels.validate_targets(cohort.targets, is_task_given=bool(task))
        resized = cohort.images.load_resized([size], preprocess)[size]
        return cls(cohort, resized, plan_splits(cohort, seed=seed).final, seed=seed, **settings)

    @property
    def class_counts(self) -> list[int]:
        return list(self.task.strata.count_images(self.targets[self.split.train]).values())

    def objective(self, balance: bool = True) -> Objective:
        """Return the loss for a `Learner`. `balance` weights rare classes and findings up."""
        objective = self.task.build_objective(self.targets[self.split.train], balance)
        objective.main_score = self.task.metrics.main_score
        return objective

    def get_inputs(self) -> ShardedArray:
        """Return the network's inputs in their stored dtype, in which they are transferred."""
        return self.resized

    def train_dataloader(self) -> DataLoader:
        versions = len(TENFOLD) if self.augment.tenfold else 1
        rows = self.split.train
        if is_overfitting(self.trainer):
            # Lightning then takes the first rows, which would all be of one class.
            rows = np.random.default_rng(self.seed).permutation(rows)
        samples = _CachedDataset(self, rows, versions, self.augment_image)
        return self._get_loader(samples, is_training=True)

    def val_dataloader(self) -> DataLoader:
        return self._get_loader(_CachedDataset(self, self.split.val), is_training=False)

    def test_dataloader(self) -> DataLoader:
        return self._get_loader(_CachedDataset(self, self.split.test), is_training=False)

    def predict_dataloader(self) -> DataLoader:
        """Load the test images in the order of `test_paths`, sharded across the ranks."""
        samples = _CachedDataset(self, self.split.test)
        # Lightning shards a plain loader itself, without padding it with repeated samples.
        return DataLoader(samples, batch_size=self.batch_size, collate_fn=tuple)

    @property
    def test_paths(self) -> list[str]:
        return [self.paths[row] for row in self.split.test]

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> tuple[Tensor, ...]:
        images, labels, versions, *offsets, seed = batch
        images = to_float_images(images)
        if self.trainer is not None and self.trainer.training:
            # Augmentation and dropout draw from torch's generator. Seeded by the batch, it differs
            # between ranks and is the same after a resume.
            if not self._random_state:
                self._random_state = ExitStack()
                self._random_state.enter_context(preserve_random_state())
            torch.manual_seed(seed)
            with torch.autocast(images.device.type, enabled=False):
                if self.augment.tenfold:
                    images = augment_tenfold(images, versions)
                elif self.yields_images and not self.augment_image:
                    images = augment_randomly(images, self.augment)
                if self.augment.scanner:
                    images = augment_like_scanners(images, self.augment.scanner)
        return images, labels, *offsets

    def _get_loader(self, samples: "_CachedDataset", is_training: bool) -> DataLoader:
        trainer = self.trainer
        world_size, rank = (trainer.world_size, trainer.global_rank) if trainer else (1, 0)
        is_cuda = trainer is not None and trainer.strategy.root_device.type == "cuda"
        workers = self._count_workers(is_cuda)
        # The same loader serves every epoch, so that its workers are started only once.
        key = (
            samples.rows.tobytes(),
            is_training,
            world_size,
            rank,
            self.batch_size,
            workers,
            is_cuda,
        )
        if key not in self._loaders:
            sampler = _Sampler(samples, world_size, rank, shuffle=is_training, seed=self.seed)
            # Batch norm cannot learn from a single image.
            has_singleton_batch = len(sampler) > 1 and len(sampler) % self.batch_size == 1
            if workers:
                samples.inputs.open()
            self._loaders[key] = DataLoader(
                samples,
                self.batch_size,
                sampler=sampler,
                drop_last=is_training and has_singleton_batch,
                num_workers=workers,
                collate_fn=tuple,
                pin_memory=is_cuda,
                persistent_workers=workers > 0,
                # Any other start method would run a script without a `__main__` guard again.
                multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
            )
        loader: Any = self._loaders[key]
        loader.sampler.set_epoch(trainer.current_epoch if trainer else 0)
        return loader

    def teardown(self, stage: str) -> None:
        self._loaders.clear()
        if self._random_state:
            self._random_state.close()
            self._random_state = None

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")

    def _count_workers(self, is_cuda: bool) -> int:
        if self.workers is not None:
            return self.workers
        if not (self.trainer and is_cuda and sys.platform == "linux"):
            return 0
        preferred = GPU_AUGMENTATION_WORKERS if self.augment_image else GPU_WORKERS
        return min(preferred, max(0, cpu_count() // self.trainer.num_devices - 1))


def _build_preprocessor(options: Any, table: pd.DataFrame) -> Preprocessing:
    """Import the classes by name, since their package imports this one."""
    if isinstance(options, Mapping):
        cls = pkgutil.resolve_name("xrayfuse.preprocess.options:PreprocessOptions")
        options = cls(**validate_options(cls, options, "preprocess"))
    preprocessor = pkgutil.resolve_name("xrayfuse.preprocess.preprocessor:Preprocessor")(options)
    preprocessor.use_masks(table, options.masks)
    return preprocessor


class CachedInputs(XrayDataModule):
    """Yields a frozen network's cached outputs in place of the images.

    Args:
        fill_cache: Computes one rank's shard, given its device, its rank and the world size.
        load_cache: Returns all the rows, once every rank has computed its shard.
    """

    yields_images = False

    def __init__(
        self,
        fill_cache: Callable[[torch.device, int, int], None],
        load_cache: Callable[[torch.device], ShardedArray],
        *settings: Any,
    ) -> None:
        super().__init__(*settings)
        self.fill_cache, self.load_cache = fill_cache, load_cache

    def setup(self, stage: str) -> None:
        assert self.trainer
        device = self.trainer.strategy.root_device
        self.fill_cache(device, self.trainer.global_rank, self.trainer.world_size)
        self.trainer.strategy.barrier()
        self.feature_maps = self.load_cache(device)

    def get_inputs(self) -> ShardedArray:
        return self.feature_maps


class _CachedDataset(Dataset):
    """The cached `rows`, each in `versions` augmented versions, read a batch at a time."""

    def __init__(
        self,
        data: XrayDataModule,
        rows: np.ndarray,
        versions: int = 1,
        augment_image: Callable[[np.ndarray, Sequence[int]], np.ndarray] | None = None,
    ) -> None:
        self.inputs, self.labels, self.seed = data.get_inputs(), data.labels, data.seed
        self.offsets = data.offsets
        self.rows, self.versions, self.augment_image = rows, versions, augment_image

    def __len__(self) -> int:
        return len(self.rows) * self.versions

    def __getitems__(self, keys: list[Any]) -> list[Tensor | int]:
        # For overfit_batches and prediction, Lightning substitutes a sampler of plain indices.
        keys = [(key, 0, False) if isinstance(key, int) else key for key in keys]
        samples, epochs, is_padding = map(np.array, zip(*keys, strict=True))
        positions, versions = np.divmod(samples, self.versions)
        rows = self.rows[positions]
        images = self.inputs[rows]
        if self.augment_image:
            images = to_unit_range(images)
            for image, epoch, sample in zip(images, epochs, samples, strict=True):
                image[0] = self.augment_image(image[0], (self.seed, epoch, sample))
        labels = mask_padding(self.labels[rows], is_padding)
        seed = np.random.default_rng((self.seed, epochs[0], samples[0])).integers(2**31)
        offsets = [] if self.offsets is None else [self.offsets[rows].astype(np.float32)]
        return [*map(torch.from_numpy, (images, labels, versions, *offsets)), int(seed)]


class _Sampler(DistributedSampler):
    """Lightning keeps a DistributedSampler as it is, and tells it the epoch."""

    def __iter__(self) -> Iterator[SampleKey]:
        count = len(self.dataset)  # type: ignore[arg-type]
        for step, sample in enumerate(super().__iter__()):
            is_repeat = self.rank + step * self.num_replicas >= count
            yield sample, self.epoch, is_repeat and not self.shuffle

from types import SimpleNamespace

import pytest
import torch

from xrayfuse.data.augment_options import AugmentOptions
from xrayfuse.data.augmentation import augment_randomly, augment_tenfold
from xrayfuse.data.datamodule import XrayDataModule
from xrayfuse.errors import XrayfuseError
from xrayfuse.io.rendering import to_unit_range
from xrayfuse.tasks.objectives import PADDING

NOISE_OPTIONS = AugmentOptions(albumentations=[{"name": "GaussNoise", "p": 1}])


def run_epoch(datamodule, training, epoch=0, rank=0, world_size=1):
    datamodule.trainer = SimpleNamespace(
        training=training,
        world_size=world_size,
        global_rank=rank,
        current_epoch=epoch,
        strategy=SimpleNamespace(root_device=torch.device("cpu")),
    )
    loader = datamodule.train_dataloader() if training else datamodule.val_dataloader()
    batches = [datamodule.on_after_batch_transfer(batch, 0) for batch in loader]
    return [torch.cat(part) for part in zip(*batches, strict=True)]


def get_cached_images(datamodule, rows):
    return torch.from_numpy(to_unit_range(datamodule.resized[rows]))


def compute_distances(first_images, second_images):
    return torch.cdist(first_images.flatten(1), second_images.flatten(1), p=1)


@pytest.mark.parametrize(
    "augment", [AugmentOptions(), NOISE_OPTIONS], ids=["default", "albumentations"]
)
def test_augmentation_is_training_only_and_varies_by_epoch(phantoms, augment):
    datamodule = XrayDataModule.from_path(phantoms, 32, augment=augment)
    assert torch.equal(
        run_epoch(datamodule, training=False)[0],
        get_cached_images(datamodule, datamodule.split.val),
    )
    first, repeated, second = (run_epoch(datamodule, True, epoch)[0] for epoch in (0, 0, 1))
    assert torch.equal(first, repeated)
    assert compute_distances(first, get_cached_images(datamodule, datamodule.split.train)).min() > 1
    assert compute_distances(first, second).min() > 1


def test_augmentation_is_independent_of_worker_count(phantoms):
    single_process, multiprocess = (
        XrayDataModule.from_path(phantoms, 32, augment=NOISE_OPTIONS, workers=worker_count)
        for worker_count in (0, 2)
    )
    for epoch in (1, 2):
        assert torch.equal(
            run_epoch(single_process, True, epoch)[0], run_epoch(multiprocess, True, epoch)[0]
        )
    assert multiprocess.train_dataloader() is multiprocess.train_dataloader()


def test_loader_yields_uint16_images(phantoms):
    images, *_ = next(iter(XrayDataModule.from_path(phantoms, 32).train_dataloader()))
    assert images.dtype == torch.uint16


@pytest.mark.parametrize(
    ("option", "value", "max_displacement"),
    [("rotation", 30, 8.3), ("shift", 0.1, 9.05), ("zoom", 0.25, 4), ("flip", True, 32)],
)
def test_displacement_matches_option_value(option, value, max_displacement):
    torch.manual_seed(0)
    disabled = dict.fromkeys(("rotation", "shift", "zoom", "brightness", "contrast"), 0)
    images = torch.zeros(500, 1, 64, 64)
    images[..., 30:34, 46:50] = 1  # 16 pixels to the right of the centre.
    augmented = augment_randomly(images, AugmentOptions(**disabled | {option: value}))[:, 0]
    y, x = (augmented.sum(axis) @ torch.arange(64.0) / augmented.sum((1, 2)) for axis in (2, 1))
    assert torch.hypot(y - 31.5, x - 47.5).max().item() == pytest.approx(max_displacement, rel=0.06)


def test_ranks_augment_differently(phantoms):
    datamodule = XrayDataModule.from_path(phantoms, 32)
    seeds = []
    for rank in range(2):
        run_epoch(datamodule, True, rank=rank, world_size=2)
        seeds.append(torch.initial_seed())
    assert seeds[0] != seeds[1]


@pytest.mark.parametrize("world_size", [1, 2, 4, 11])
def test_validation_images_count_once_for_any_world_size(phantoms, world_size):
    datamodule = XrayDataModule.from_path(phantoms, 32)
    shards = [
        run_epoch(datamodule, False, rank=rank, world_size=world_size) for rank in range(world_size)
    ]
    unpadded = torch.cat([images[labels != PADDING] for images, labels in shards])
    nearest = compute_distances(
        unpadded, get_cached_images(datamodule, datamodule.split.val)
    ).argmin(1)
    assert sorted(nearest.tolist()) == list(range(len(datamodule.split.val)))


def test_tenfold_expands_only_training_images(phantoms):
    datamodule = XrayDataModule.from_path(phantoms, 64, augment=AugmentOptions(tenfold=True))
    images, _ = run_epoch(datamodule, training=True)
    nearest_originals = compute_distances(images, get_cached_images(datamodule, slice(None))).min(1)
    assert len(images) == 10 * len(datamodule.split.train)
    assert set(nearest_originals.indices[nearest_originals.values < 0.1].tolist()) == set(
        datamodule.split.train
    )
    assert len(run_epoch(datamodule, training=False)[0]) == len(datamodule.split.val)


def test_tenfold_versions_differ_and_first_is_identity():
    image = torch.rand(1, 1, 40, 40, generator=torch.Generator().manual_seed(0))
    versions = augment_tenfold(image.expand(10, -1, -1, -1), torch.arange(10))
    torch.testing.assert_close(versions[:1], image, atol=1e-4, rtol=0)
    assert (compute_distances(versions, versions) + 9 * torch.eye(10)).min() > 1


@pytest.mark.parametrize(
    ("part", "message"),
    [("Rotat", "Did you mean 'Rotate'"), ({"name": "Rotate", "limt": 3}, "limt")],
)
def test_invalid_transform_is_reported(phantoms, part, message):
    with pytest.raises(XrayfuseError, match=message):
        XrayDataModule.from_path(phantoms, 32, augment=AugmentOptions(albumentations=[part]))


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ("Normalize", "each network normalises"),
        ({"name": "OneOf", "transforms": ["Blur", "ToFloat"]}, "ToFloat would rescale"),
        ({"name": "InvertImg", "p": 1}, "--preprocess"),
        ({"name": "Sequential", "p": 1, "transforms": [{"name": "CLAHE", "p": 1}]}, "--preprocess"),
        ({"name": "CoarseDropout", "fill": 255, "p": 0.01}, r"stay in \[0, 1\]"),
        ({"name": "Resize", "height": 8, "width": 8}, "--size"),
        ("OneOf", "needs a list"),
        ({"name": "Compose", "transforms": ["Blur"], "seed": 1}, "option 'seed'"),
    ],
)
def test_non_augmenting_transform_is_rejected(phantoms, part, message):
    with pytest.raises(XrayfuseError, match=message):
        XrayDataModule.from_path(phantoms, 32, augment=AugmentOptions(albumentations=[part]))


@pytest.mark.parametrize(
    "name", ["OneOf", "SomeOf", "RandomOrder", "OneOrOther", "Sequential", "Compose"]
)
def test_nested_compositions_are_reproducible(phantoms, name):
    inner = {"name": "OneOf", "p": 1, "transforms": ["GaussNoise", "Rotate"]}
    part = {"name": name, "p": 0.9, "transforms": [inner, {"name": "CLAHE", "p": 1}]}
    augment = AugmentOptions(albumentations=[part])
    first, repeated, second = (
        run_epoch(XrayDataModule.from_path(phantoms, 32, augment=augment), True, epoch)[0]
        for epoch in (0, 0, 1)
    )
    assert torch.equal(first, repeated)
    assert compute_distances(first, second).min(1).values.median() > 1

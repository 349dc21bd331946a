"""Every recipe option changes the result of a run. A new option needs a case here."""

import json
import logging
import os
import random
from dataclasses import fields, is_dataclass
from functools import cache
from itertools import count

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import xrayfuse
from xrayfuse.data.phantoms import write_phantoms
from xrayfuse.errors import XrayfuseError
from xrayfuse.model.recipe import Recipe
from xrayfuse.networks.interpolation import WeightInterpolation
from xrayfuse.networks.weights import hash_weights

LBP = {"name": "lbp", "regions": 1, "size": 32}
CLASSES = {"source": "labels.csv", "features": [LBP], "head": "naive-bayes"}
NETWORK = CLASSES | {
    "features": [],
    "network": {"name": "cnn", "size": 16, "filters": [4]},
    "head": "softmax",
    "training": {"batch_size": 4, "learning_rate": 0.3},
    "trainer": {"max_epochs": 1, "enable_checkpointing": False, "logger": False},
}
BASES = {
    "classes": CLASSES,
    "two classes": CLASSES | {"data": {"positive": "clear"}},
    "findings": CLASSES | {"source": "findings.csv", "data": {"label_column": ["Mass", "Edema"]}},
    "two sources": CLASSES | {"source": ["first.csv", "second.csv"], "match_patients": False},
    "clahe": CLASSES | {"preprocess": {"clahe": 2}},
    "lungs": CLASSES | {"preprocess": {"lungs": "mask"}},
    "missing file": CLASSES | {"source": "missing.csv"},
    "transformer": CLASSES | {"features": [{"name": "test_vit", "size": 32, "weights": "random"}]},
    "network": NETWORK,
    "long training": NETWORK | {"trainer": NETWORK["trainer"] | {"max_epochs": 4}},
    "backbone": NETWORK | {"network": {"name": "test_resnet", "size": 32, "weights": "random"}},
    "trained transformer": NETWORK
    | {"network": {"name": "test_vit", "size": 32, "weights": "random"}},
    "fused network": NETWORK | {"head": "naive-bayes"},
    "cross-validated network": NETWORK | {"folds": 2},
    "findings network": NETWORK
    | {"source": "findings.csv", "data": {"label_column": ["Mass", "Edema"]}},
}
# For each option: the base recipe, and a changed value.
CASES = {
    "source": ("classes", "first.csv"),
    "sources": ("classes", [{"path": "first.csv"}]),
    "task": ("classes", "multilabel"),
    "covariates": ("classes", "sex"),
    "features": ("classes", [LBP | {"radius": 2}]),
    "network": ("network", {"filters": [5]}),
    "select": ("classes", {"name": "fisher", "count": 3}),
    "head": ("classes", "knn"),
    "size": ("classes", 24),
    "precision": ("transformer", "float32"),
    "folds": ("classes", 2),
    "repeats": ("classes", 2),
    "test": ("classes", "second.csv"),
    "match_patients": ("two sources", True),
    "threshold": ("two classes", "sensitivity=0.6"),
    "by": ("classes", "sex"),
    "metrics": ("classes", "sklearn.metrics.matthews_corrcoef"),
    "seed": ("classes", 1),
    "skip_unreadable": ("missing file", True),
    "trainer": ("network", {"limit_train_batches": 1}),
    "data.path_column": ("classes", "reversed"),
    "data.label_column": ("classes", "sex"),
    "data.patient_column": ("classes", "pair"),
    "data.root": ("classes", "other"),
    "data.where": ("classes", "pair!=0"),
    "data.classes": ("classes", "clear,diffuse"),
    "data.positive": ("classes", "clear"),
    "data.pattern": ("classes", r"(?P<patient>\d)\.png"),
    "data.test_where": ("classes", "pair=0,1,5,10"),
    "data.blank": ("findings", "positive"),
    "data.uncertain": ("findings", "positive"),
    "data.readers": ("findings", "majority"),
    "data.frontal_only": ("classes", False),
    "data.encoding": ("classes", "cp1252"),
    "preprocess.lungs": ("classes", "mask"),
    "preprocess.masks": ("lungs", "masks"),
    "preprocess.median": ("classes", 3),
    "preprocess.gaussian": ("classes", 1.0),
    "preprocess.window": ("classes", [0.2, 0.6]),
    "preprocess.normalize": ("network", "standard"),
    "preprocess.clahe": ("classes", 2),
    "preprocess.clahe_tiles": ("clahe", 2),
    "preprocess.trim": ("classes", True),
    "preprocess.contrast": ("network", "minmax"),
    "preprocess.frame": ("classes", True),
    "preprocess.keep_aspect": ("classes", True),
    "preprocess.center_crop": ("classes", True),
    "preprocess.interpolation": ("classes", "bicubic"),
    "augment.rotation": ("network", 20),
    "augment.shift": ("network", 0.2),
    "augment.zoom": ("network", 0.3),
    "augment.brightness": ("network", 0.3),
    "augment.contrast": ("network", 0.3),
    "augment.flip": ("network", True),
    "augment.tenfold": ("network", True),
    "augment.albumentations": ("network", ["GaussNoise"]),
    "augment.scanner_copies": ("classes", 8),
    "augment.enabled": ("network", False),
    "training.learning_rate": ("network", 0.01),
    "training.backbone_rate": ("backbone", 0.1),
    "training.weight_decay": ("network", 0.5),
    "training.schedule": ("network", "constant"),
    "training.batch_size": ("network", 8),
    "training.freeze_epochs": ("backbone", 1),
    "training.balance": ("network", False),
    "training.patience": ("long training", 1),
    "training.warmup": ("network", 0.8),
    "training.layer_decay": ("backbone", 0.5),
    "training.frozen_blocks": ("backbone", 1),
    "training.frozen_batch_norm": ("network", True),
    "training.drop_path": ("backbone", 0.5),
    "training.patch_dropout": ("trained transformer", 0.5),
    "training.lora_rank": ("trained transformer", 2),
    "training.ema_decay": ("network", 0.9),
    "training.interpolation": ("network", [0.1, 0.5, 0.9]),
    "training.asymmetric_loss": ("findings network", True),
    "training.label_smoothing": ("network", 0.2),
    "training.mixup": ("network", 1.0),
    "training.monitor": ("network", "loss"),
    "training.start": ("fused network", "fitted"),
    "training.ensemble": ("cross-validated network", True),
    "augment.scanner": ("network", 0.5),
    "data.join": ("classes", "subset.csv"),
}
# These must not change the result. tests/networks shows what the last two change instead.
NEUTRAL_OPTIONS = (
    "training.workers",
    "training.parallel_folds",  # Tested in test_processes.py.
    "training.gradient_checkpointing",
    "training.compile",
)
# These change the trained weights, so their runs stop once the network is trained.
WEIGHT_OPTIONS = {name for name in CASES if name.startswith(("train", "augment."))} - {
    "augment.scanner_copies",
    "training.ensemble",
}


class NetworkTrained(Exception):
    pass


def list_options():
    for field in fields(Recipe):
        if is_dataclass(field.type):
            yield from (f"{field.name}.{option.name}" for option in fields(field.type))
        else:
            yield field.name


def write_tables(directory):
    images = sorted(write_phantoms(directory / "images", per_class=10, size=64).rglob("*.png"))[2:]
    for name in ("other/images", "masks"):
        (directory / name).mkdir(parents=True)
    mask = np.pad(np.full((30, 16), 255, np.uint8), ((12, 22), (8, 4)))
    for image in images:
        resized = Image.open(image).resize((56, 64))
        resized.save(image)
        (copy := directory / "other" / image.relative_to(directory)).parent.mkdir(exist_ok=True)
        resized.resize((64, 64)).save(copy)
        Image.fromarray(np.hstack([mask, mask[:, ::-1]])).save(directory / "masks" / image.name)
    indices = np.arange(len(images))
    table = pd.DataFrame({"path": [image.relative_to(directory).as_posix() for image in images]})
    table["label"] = [image.parent.name.replace("consolidation", "dense é") for image in images]
    table["reversed"], table["pair"] = table["path"].to_numpy()[::-1], indices // 2
    table["sex"], table["view"] = np.where(indices % 2, "F", "M"), np.where(indices, "PA", "LL")
    table.to_csv(directory / "labels.csv", index=False)
    table[["path"]][2:].to_csv(directory / "subset.csv", index=False)
    for name, half in {"first": table[::2], "second": table[1::2]}.items():
        half.assign(patient=half["pair"]).to_csv(directory / f"{name}.csv", index=False)
    table.replace(table["path"][3], "absent.png").to_csv(directory / "missing.csv", index=False)
    findings = table[["path"]].assign(
        Mass=np.resize(["1", "0", "1", "0", ""], len(table)),
        Edema=np.resize(["1", "0", "0", "1", "1", "0", "-1"], len(table)),
        reader="a",
    )
    second_reader = findings[:2].assign(Mass="0", reader="b")
    pd.concat([findings, second_reader]).to_csv(directory / "findings.csv", index=False)


@pytest.fixture(scope="module")
def compute_result(tmp_path_factory):
    """Return a function from a base's name and JSON overrides to the run's files, or its error."""
    directory, run_numbers = tmp_path_factory.mktemp("options"), count()
    write_tables(directory)

    @cache
    def compute(base, overrides="{}"):
        (config := directory / "recipe.yaml").write_text(json.dumps(BASES[base]))
        out = directory / f"run-{next(run_numbers)}"
        run = xrayfuse.train(out=out, config=config, **json.loads(overrides))
        network = run.metrics["fits"][0]["network"] or {"history": []}
        sections = sorted(key for key, value in run.metrics.items() if value)
        files = [(out / name).read_text("utf-8") for name in ("predictions.csv", "splits.csv")]
        files.append(sorted(path.name for path in (out / "model").iterdir()))
        return [*files, sections, network["history"], run.metrics["thresholds"]]

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setattr("xrayfuse.runtime.precision.has_cpu_bfloat16", lambda: True)
        yield compute


@pytest.fixture(scope="module")
def compute_weights(compute_result):
    """Return a function like `compute_result`, which gives the network's hash and its record."""
    choose_weights = WeightInterpolation.choose_weights

    def choose_and_stop(interpolation, best, validate):
        choose_weights(interpolation, best, validate)
        raise NetworkTrained(hash_weights(interpolation.learner), best.build_record())

    @cache
    def compute(*arguments):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(NetworkTrained) as stop:
            patch.setattr(WeightInterpolation, "choose_weights", choose_and_stop)
            compute_result.__wrapped__(*arguments)
        return stop.value.args

    return compute


@pytest.mark.parametrize("name", [name for name in list_options() if name not in NEUTRAL_OPTIONS])
def test_changed_option_changes_the_run(compute_result, compute_weights, name):
    base, value = CASES[name]
    if name == "training.lora_rank":
        pytest.importorskip("peft")
    if name in WEIGHT_OPTIONS:
        compute_result = compute_weights
    section, _, option = name.rpartition(".")
    overrides = {section: {option: value}} if section else {option: value}
    if name == "test":
        overrides |= {"sources": ["first.csv"], "match_patients": False}
    changed = compute_result(base, json.dumps(overrides))
    if name == "skip_unreadable":
        with pytest.raises(XrayfuseError, match=r"absent\.png"):
            compute_result(base)
    else:
        assert changed != compute_result(base)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_change_the_loader_but_not_the_result(compute_result, compute_weights, monkeypatch):
    """This also shows that equal settings give equal results, which the test above relies on."""
    expected, worker_counts = compute_weights("network"), set()

    def record_workers(*arguments, **options):
        worker_counts.add(options["num_workers"])
        return DataLoader(*arguments, **options)

    monkeypatch.setattr("xrayfuse.data.datamodule.DataLoader", record_workers)
    assert compute_weights("network", json.dumps({"training": {"workers": 1}})) == expected
    assert worker_counts == {1}
    monkeypatch.undo()
    assert compute_result("network", json.dumps({"seed": 0})) == compute_result("network")
    assert compute_result("classes", json.dumps({"seed": 0})) == compute_result("classes")


@pytest.mark.filterwarnings("ignore:You passed `deterministic=True` and `benchmark=True`")
def test_training_leaves_no_global_state_changed(compute_result):
    def get_global_state():
        return [
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            random.getstate(),
            (torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark),
            torch.are_deterministic_algorithms_enabled(),
            (torch.get_num_threads(), torch.is_grad_enabled()),
            {name: value for name, value in os.environ.items() if "PYTEST" not in name},
            [logging.getLogger(name).level for name in ("pytorch_lightning", "lightning_fabric")],
        ]

    compute_result("network")  # Libraries set variables when they are first imported.
    expected = get_global_state()
    compute_result("network", json.dumps({"trainer": {"deterministic": True, "benchmark": True}}))
    assert get_global_state() == expected

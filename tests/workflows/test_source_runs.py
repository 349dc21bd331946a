"""`run:RUN` as a feature and as a starting point."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from safetensors.torch import load_file

import xrayfuse
from xrayfuse import XrayfuseError
from xrayfuse.data.phantoms import write_phantoms
from xrayfuse.model.recipe import Recipe
from xrayfuse.networks.cnn import CNN
from xrayfuse.stages.pipeline import build_pipeline

STORED = Path(__file__).parents[1] / "model/stored"
SMALL_CNN = {"name": "cnn", "size": 32, "filters": [4, 4], "dense": [6]}
ONE_EPOCH = {"max_epochs": 1, "accelerator": "cpu"}
QUICK = {"head": "ridge", "features": []}
RUN_NAME = "pretraining, at home"


class CustomCNN(CNN):
    pass


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    """Three studies with separate images and patients."""
    directory, files = tmp_path_factory.mktemp("studies"), []
    for seed in range(3):
        paths = sorted(write_phantoms(directory / str(seed), 8, 64, seed=20 + seed).rglob("*.png"))
        labels, patients = [path.parent.name for path in paths], range(100 * seed, 100 * seed + 24)
        files.append(directory / f"{seed}.csv")
        table = pd.DataFrame({"path": paths, "label": labels, "patient": patients})
        table.to_csv(files[-1], index=False)
    return files


@pytest.fixture(scope="module")
def source(tables, tmp_path_factory):
    out, preprocess = tmp_path_factory.mktemp("runs") / RUN_NAME, {"contrast": "minmax"}
    return xrayfuse.train(
        tables[0], out, network=SMALL_CNN, trainer=ONE_EPOCH, preprocess=preprocess, **QUICK
    )


@pytest.fixture(scope="module")
def derived(tables, source, tmp_path_factory):
    """A frozen and a fine-tuned reuse of a copy of `source`, which is then deleted."""
    directory = tmp_path_factory.mktemp("derived")
    copy = xrayfuse.Run(shutil.copytree(source.folder, directory / RUN_NAME))
    xrayfuse.train(tables[1], directory / "frozen", features=[copy], head="ridge")
    xrayfuse.train(tables[1], directory / "tuned", network=copy, trainer=ONE_EPOCH, **QUICK)
    shutil.rmtree(copy.folder)
    return directory


def build_from_settings(**settings):
    return build_pipeline(Recipe.from_settings(settings))


def select_features(table, prefix):
    return table.filter(regex=f"^{prefix}_").to_numpy()


def copy_with_part(run, destination, **changes):
    """Copy `run`, and change its last block's part in model.json."""
    file = shutil.copytree(run, destination) / "model/model.json"
    index = json.loads(file.read_text())
    index["blocks"][-1]["part"] |= changes
    file.write_text(json.dumps(index))
    return destination


def test_frozen_network_gives_the_features_of_its_run(tables, source, derived):
    expected = select_features(xrayfuse.extract(tables[2], run=source), "network")
    for settings in ({"features": [source.model]}, {"run": derived / "frozen"}):
        actual = select_features(xrayfuse.extract(tables[2], **settings), "cnn")
        np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert expected.shape[1] == 6


@pytest.mark.parametrize("name", ["frozen", "tuned"])
def test_model_is_self_contained_and_names_no_path(derived, source, tables, name):
    model = xrayfuse.load(derived / name)
    assert len(model.predict(tables[2])) == 24
    assert model.preprocessor.options == source.model.preprocessor.options
    assert not any(RUN_NAME.encode() in file.read_bytes() for file in model.directory.iterdir())
    methods = f"weights from the xrayfuse run {RUN_NAME} with id {source.model.id}"
    assert methods in (derived / name / "report.html").read_text("utf-8")


def test_frozen_network_is_exported_and_explained(derived, tables, tmp_path):
    graph = xrayfuse.export(derived / "frozen", tmp_path / "model.onnx")
    assert RUN_NAME.encode() not in Path(graph).read_bytes()
    xrayfuse.explain(derived / "frozen", pd.read_csv(tables[2])["path"][0], tmp_path / "maps")
    assert list((tmp_path / "maps").rglob("*.png"))


def test_fine_tuning_starts_from_the_fitted_weights(source, derived):
    pipeline = build_from_settings(network={"name": f"run:{source.folder}", "dropout": 0.1})
    expected = load_file(source.folder / "model/block-0.safetensors")
    torch.testing.assert_close(dict(pipeline.network.module.state_dict()), expected)
    assert xrayfuse.Run(derived / "tuned").metrics["fits"][0]["network"]["start"]


@pytest.mark.parametrize("key", ["features", "network"])
def test_training_images_and_patients_are_never_scored(tables, source, derived, tmp_path, key):
    same_patients = pd.read_csv(tables[2]).assign(patient=range(24))
    settings = QUICK | {"folds": 2}
    for run in (source, xrayfuse.Run(derived / "tuned")):  # The second inherits the record.
        for data in (tables[0], same_patients):
            with pytest.raises(XrayfuseError, match=r"has learnt from 1\d of the test images"):
                xrayfuse.train(data, tmp_path / "run", **settings | {key: run})


def test_patient_ids_that_match_by_chance_can_be_declared(tables, source, tmp_path):
    table = pd.read_csv(tables[2]).assign(patient=range(24))
    settings = {"features": [source], "head": "ridge", "match_patients": False}
    assert xrayfuse.train(table, tmp_path / "run", **settings).metrics["n"]


def test_other_commands_use_the_training_record(tables, source, derived, tmp_path, cli):
    held_out = set(source.predictions["path"])
    marked = xrayfuse.extract(tables[0], features=[source])
    assert set(marked["path"][~marked["split"].isin(["train", "val"])]) == held_out
    for name in ("frozen", "tuned"):
        cli("evaluate", derived / name, tables[0], "--out", tmp_path / name)
        assert set(xrayfuse.Run(tmp_path / name).predictions["path"]) == held_out
    features = f"run:{derived / 'tuned'},hog"
    options = ["--features", features, "--heads", "ridge", "--size", 32, "--folds", 2]
    cli("compare", tables[0], "--out", tmp_path / "ranking", *options)
    errors = pd.read_csv(tmp_path / "ranking/leaderboard.csv")["error"].fillna("")
    assert errors.str.contains("has learnt from").tolist() == [False, True]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_stored_runs_are_reused_with_their_preprocessing_and_record(version):
    run = STORED / f"format-{version}/network"
    images = [run.with_name(name) for name in ("learnt.png", "held-out.png")]
    actual = xrayfuse.extract(images, features=f"run:{run}")
    expected = xrayfuse.extract(images, run=run)
    np.testing.assert_array_equal(
        select_features(actual, "cnn"), select_features(expected, "network")
    )
    assert actual["split"].isin(["train", "val"]).tolist() == [True, False]


def test_run_replaces_only_the_default_preprocessing(source, derived, tables, tmp_path, cli):
    name = f"run:{derived / 'tuned'}"
    recipe = yaml.safe_load(cli("train", tables[2], "--network", name, "--print_config").out)
    assert (recipe["preprocess"]["frame"], recipe["preprocess"]["contrast"]) == (False, "minmax")
    command = ("train", tables[2], "--out", tmp_path / "run", "--features", name)
    for options, message in [
        (["--preprocess.clahe", 2], "preprocess.clahe None, but this recipe has 2"),
        (["--config", "finetune", "--network", "none"], "preprocess.frame False, but"),
    ]:
        assert message in cli(*command, *options, check=False).error
    other = STORED / "format-3/network"
    for settings in ({"features": [source, f"run:{other}"]}, {"features": [source], "run": other}):
        with pytest.raises(XrayfuseError, match="share one preprocessing"):
            xrayfuse.extract(tables[2], **settings)


def test_resume_notices_a_changed_run(derived, tables, tmp_path, monkeypatch):
    run = shutil.copytree(derived / "tuned", tmp_path / "source")
    settings = {"features": f"run:{run}", "head": "ridge", "resume": True}
    xrayfuse.train(tables[2], tmp_path / "finished", **settings)
    xrayfuse.train(tables[2], tmp_path / "finished", **settings)
    with monkeypatch.context() as patch:
        patch.setattr("xrayfuse.workflows.train.save_model", None)
        with pytest.raises(TypeError):
            xrayfuse.train(tables[2], tmp_path / "interrupted", **settings)
    shutil.rmtree(run)
    copy_with_part(derived / "tuned", run, test_time_views=2)
    for name in ("finished", "interrupted"):
        with pytest.raises(XrayfuseError, match="differs in its features"):
            xrayfuse.train(tables[2], tmp_path / name, **settings)
    with pytest.raises(XrayfuseError, match="has changed: the recipe needs its model sha256:"):
        xrayfuse.train(out=tmp_path / "again", config=tmp_path / "finished/config.yaml")


def test_ensemble_gives_all_folds_as_features_and_one_as_a_start(tables, tmp_path):
    network = {"name": "test_vit", "weights": "random", "size": 32}
    settings = {"network": network, "trainer": ONE_EPOCH, "training": {"ensemble": True}}
    run = xrayfuse.train(tables[0], tmp_path / "run", folds=2, **settings, **QUICK)
    name, expected = f"run:{run.folder}", [block.module.state_dict() for block in run.model.blocks]
    blocks = build_from_settings(features=name).fixed_blocks
    assert [block.part["fusion_weight"] for block in blocks] == [0.5, 0.5]
    blocks += [
        build_from_settings(network=part).network
        for part in (name, {"name": name, "source_fold": 1})
    ]
    torch.testing.assert_close([block.module.state_dict() for block in blocks], expected * 2)
    with pytest.raises(XrayfuseError, match="source_fold must be from 0 to 1, got 2"):
        build_from_settings(network={"name": name, "source_fold": 2})

    resized = build_from_settings(network={"name": name, "layers": [0], "grid": 2}, size=64).network
    assert (resized.size, resized.origin.has_record) == (64, True)
    key = "patch_embed.proj.weight"
    assert resized.module.state_dict()[f"backbone.model.{key}"].equal(
        expected[0][f"backbone.{key}"]
    )
    for option in ({"weights": "random"}, {"model": "test_resnet"}):
        with pytest.raises(XrayfuseError, match=f"determines the network's `{min(option)}`"):
            build_from_settings(network={"name": name} | option)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ("run:", "needs a run's directory"),
        ("run:absent", "absent is not a finished run"),
        (f"run:{STORED}/format-3/findings", "has no trained network, only fixed features"),
        (f"run:{STORED}/format-3/custom-modules", "but not its code"),
        ({"name": f"run:{STORED}/format-3/network", "source_fold": 0}, "is not an ensemble"),
        ({"name": f"run:{STORED}/format-3/network", "dense": [9]}, "with another dense"),
        ({"name": "cnn", "source_fold": 0}, "`source_fold` needs a part that is named run:RUN"),
    ],
)
def test_invalid_part_is_refused(part, message):
    with pytest.raises(XrayfuseError, match=message):
        build_from_settings(network=part)


def test_damaged_weights_are_refused(source, tmp_path):
    run = shutil.copytree(source.folder, tmp_path / "run")
    (run / "model/block-0.safetensors").write_bytes(b"")
    with pytest.raises(XrayfuseError, match=r"damaged: block-0\.safetensors has changed"):
        build_from_settings(features=f"run:{run}")


def test_model_without_its_record_has_an_unknown_origin(source, tmp_path):
    model = shutil.copytree(source.folder / "model", tmp_path / "shared")
    origin = build_from_settings(network=f"run:{model}").network.origin
    assert (origin.is_unknown, origin.has_record) == (True, False)


def test_run_cannot_choose_code_or_files(source, derived, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.nn, "CustomCNN", CustomCNN, raising=False)
    name = "torch.nn.CustomCNN"
    run = copy_with_part(source.folder, tmp_path / "class", name=name, select=["absent.Class"])
    with pytest.raises(XrayfuseError, match=f"needs {name}, which xrayfuse does not know"):
        build_from_settings(network=f"run:{run}")
    network = build_from_settings(network={"name": name, "source_run": str(run)}).network
    assert isinstance(network.module, CustomCNN)
    assert (network.origin.is_unknown, network.origin.has_record) == (False, True)
    assert xrayfuse.load(copy_with_part(derived / "frozen", tmp_path / "file", source_run="absent"))


def test_run_is_not_overwritten_by_its_reuse(derived, tables):
    with pytest.raises(XrayfuseError, match="input"):
        run = derived / "tuned"
        xrayfuse.train(tables[2], run, features=f"run:{run}", overwrite=True)

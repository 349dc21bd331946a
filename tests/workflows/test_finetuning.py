"""Fine-tuning from the fitted model, test-time augmentation and the ensemble of the folds.

The backbones are narrow, and their "pretrained" weights are seeded random ones.
"""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from torch.nn.functional import interpolate

import xrayfuse
from xrayfuse.data.phantoms import draw_phantom
from xrayfuse.data.plan import make_inner_folds
from xrayfuse.errors import XrayfuseError
from xrayfuse.explanation.explanation import explain_image
from xrayfuse.features.blocks import FeatureBlock, build_blocks, build_seeded
from xrayfuse.fusion.fitting import Fitter
from xrayfuse.fusion.fusion import Block
from xrayfuse.model.configs import find_recipe
from xrayfuse.model.recipe import Recipe
from xrayfuse.stages import networks
from xrayfuse.stages.fitted_start import _cross_fit
from xrayfuse.tasks.multilabel import Multilabel
from xrayfuse.workflows import train as train_workflow

SIZE = 56
CNN = {"name": "cnn", "size": 32, "filters": [4, 8]}
LBP = {"name": "lbp", "size": 32}


@pytest.fixture(autouse=True)
def _narrow_backbones(monkeypatch, no_downloads):
    create_model = timm.create_model

    def create_narrow_model(name, **options):
        sizes = {"embed_dim": 16, "num_heads": 1, "init_values": 1} if "vit" in name else {}
        return create_model(name, **sizes | options)

    monkeypatch.setattr(timm, "create_model", create_narrow_model)


@pytest.fixture
def finetune(phantoms, tmp_path):
    def run(source=phantoms, name="tuned", epochs=1, **settings):
        settings = {"size": SIZE, "features": [], "preprocess": {"frame": False}} | settings
        return xrayfuse.train(
            source, tmp_path / name, "finetune", trainer={"max_epochs": epochs}, **settings
        )

    return run


def get_probabilities(table):
    return table.filter(regex="^p_").to_numpy()


def get_record(run):
    return run.metrics["fits"][0]["network"]


def measure_weight_change(run):
    block = xrayfuse.load(run.folder).blocks[-1]
    initial = build_seeded("network", run.model.blocks[-1].part, 0).state_dict()
    return max(
        (value - initial[name]).abs().max() for name, value in block.module.state_dict().items()
    )


def write_table(phantoms, directory, task):
    paths = sorted(phantoms.glob("*/*.png"))
    names = pd.Series([path.parent.name for path in paths])
    labels = {
        "multiclass": names,
        "multilabel": names.map({"clear": "No Finding", "consolidation": "a", "diffuse": "a|b"}),
        "regression": 100 + 10 * names.factorize()[0] + np.arange(len(paths)) / 100,
    }
    pd.DataFrame({"path": paths, "label": labels[task]}).to_csv(directory / "t.csv", index=False)
    return directory / "t.csv"


def test_finetune_starts_from_the_model_of_default():
    default, finetune = map(find_recipe, ("default", "finetune"))
    (texture, backbone), network = default["features"], finetune["network"]
    # Two identical blocks weigh as much as one of twice the weight.
    texture = texture | {"fusion_weight": 2 * texture["fusion_weight"]}
    assert [*finetune["features"], network] == [texture, backbone, backbone]
    assert (finetune["head"], finetune["preprocess"]) == (default["head"], default["preprocess"])


def build_texture_table(amplitude, image_count=150):
    """The classes differ by a texture, which random filters miss if it is faint."""
    rng, signs = np.random.default_rng(0), np.tile([-1, 1], image_count // 2)
    texture = np.tile(rng.choice([-amplitude, amplitude], (14, 14)), (4, 4))
    images = [
        0.3 * draw_phantom("clear", SIZE, rng) + rng.normal(sign * texture, 0.1) for sign in signs
    ]
    splits = ["train", "train", "train", "val", "test"] * (image_count // 5)
    return pd.DataFrame({"path": images, "label": np.where(signs > 0, "a", "b"), "split": splits})


def test_finetune_changes_the_backbone_and_learns(finetune):
    table = build_texture_table(0.005)
    training = {"backbone_rate": 20, "layer_decay": 1, "batch_size": 16, "frozen_blocks": 0}
    settings = {"augment": {"enabled": False}, "network": {"grid": 1}, "training": training}
    run = finetune(table, epochs=5, data={"frontal_only": False}, **settings)
    record = get_record(run)
    assert not record["is_start_kept"], record
    losses = record["head_losses"]
    assert losses["tuned"] < losses["frozen"] / 2
    assert 0 < losses["standard_error"] < losses["frozen"] / 4
    assert measure_weight_change(run) > 1e-3
    assert run.metrics["auroc"]["value"] > 0.95
    assert "fitted to its frozen features" in (run.folder / "report.html").read_text()


@pytest.mark.parametrize("stage", ["training", "refitted head"])
def test_harmful_training_gives_the_frozen_model(finetune, tmp_path, monkeypatch, stage):
    table, data = build_texture_table(0.03, 100), {"frontal_only": False}
    if stage == "training":
        run = finetune(table, training={"learning_rate": 10}, features=[LBP], data=data)
    else:
        fit_learner = networks.fit_learner

        def fit_and_erase_input_weights(learner, *arguments):
            best_weights = fit_learner(learner, *arguments)
            best_weights.best_epoch = best_weights.interpolation = 1
            learner.network.std.fill_(torch.inf)  # Every image now has the same embedding.
            return best_weights

        monkeypatch.setattr(networks, "fit_learner", fit_and_erase_input_weights)
        run = finetune(table, data=data)
    assert get_record(run)["is_start_kept"]
    assert measure_weight_change(run) == 0

    parts = [block.part for block in run.model.blocks]
    frozen = xrayfuse.train(
        table,
        tmp_path / "frozen",
        "finetune",
        data=data,
        features=parts,
        network="none",
        preprocess={"frame": False},
    )
    np.testing.assert_allclose(
        *map(get_probabilities, (run.predictions, frozen.predictions)), atol=1e-4
    )
    assert run.metrics["thresholds"] == pytest.approx(frozen.metrics["thresholds"], abs=1e-4)


def test_gain_within_one_standard_error_keeps_the_frozen_weights(finetune, monkeypatch):
    losses = {"frozen": 0.5, "tuned": 0.45, "standard_error": 0.06}
    monkeypatch.setattr(networks, "compare_heads", lambda *_: losses)
    run = finetune()
    assert (get_record(run)["head_losses"], get_record(run)["is_start_kept"]) == (losses, True)
    assert measure_weight_change(run) == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_ensemble_finetuned_on_gpu_predicts_the_same_on_cpu(finetune, phantoms):
    settings = {"network": {"test_time_views": 2}, "training": {"ensemble": True}, "folds": 2}
    model = finetune(features=[LBP], **settings).model
    on_gpu, on_cpu = (model.predict(phantoms / "clear", device) for device in ("cuda", "cpu"))
    np.testing.assert_allclose(get_probabilities(on_gpu), get_probabilities(on_cpu), atol=5e-3)


def test_resumed_run_reuses_the_trained_weights(finetune, monkeypatch):
    expected = finetune(name="uninterrupted")
    with monkeypatch.context() as patch:
        patch.setattr(train_workflow, "fit_heads", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            finetune()
    monkeypatch.setattr(networks, "fit_learner", None)
    resumed = finetune(resume=True)
    pd.testing.assert_frame_equal(resumed.predictions, expected.predictions)


def test_untrained_network_shares_the_cache_of_the_same_frozen_feature():
    recipe = Recipe.from_settings(find_recipe("finetune"), {"size": SIZE}).resolve_defaults()
    (feature,) = build_blocks(recipe.features[1:])
    module = build_seeded("network", recipe.network, 0)
    network = FeatureBlock("network", recipe.network, module, "network")
    assert network._cache_key == feature._cache_key


def test_trained_features_reuse_the_options_and_mixing_of_the_frozen_ones():
    rng, task = np.random.default_rng(0), Multilabel(["a", "b", "c"])
    latent = rng.normal(size=(400, 1)) + rng.normal(size=(400, 3)) / 2
    targets, rows = (latent > 0.5).astype(np.float32), np.arange(400)
    frozen = np.hstack([latent + 2 * rng.normal(size=(400, 3)), rng.normal(size=(400, 60))])
    trained = frozen + rng.normal(size=frozen.shape) / 10
    frozen, trained = (
        Fitter([Block(name, values.astype(np.float32))], task, targets)
        for name, values in (("frozen", frozen), ("trained", trained))
    )
    reference = frozen.fit("ridge", rows, np.split(rows, 5)).predictor
    predictor = replace(trained, reference=reference).fit("ridge", rows, [rows[:40]]).predictor
    assert predictor.tuned == reference.tuned
    ratios = predictor.calibration.weights / reference.calibration.weights
    torch.testing.assert_close(ratios, ratios.diagonal().expand(3, 3))  # Only the slopes change.
    assert (ratios != 1).all()


class StartCaptured(Exception):
    pass


@pytest.mark.parametrize("task", ["multiclass", "multilabel", "regression"])
def test_start_is_the_linear_model_of_the_training_rows(
    finetune, phantoms, tmp_path, monkeypatch, task
):
    fit_start = networks.fit_start

    def check_start(blocks, data, split, objective):
        start = fit_start(blocks, data, split, objective)
        folds = make_inner_folds(data.cohort, replace(split, val=split.val[:0]))
        fitter = Fitter(blocks, data.task, data.cohort.targets)
        predictor = fitter.fit("ridge", split.train, folds).predictor

        def compute_difference(rows, predictor=predictor):
            features = [torch.from_numpy(block.values[rows]) for block in blocks]
            logits = start.output(features[-1]).detach() + torch.from_numpy(start.offsets[rows])
            scores = (logits - objective.logit_shifts) * objective.scale + objective.offset
            return (predictor.compute_logits(*features) - scores).numpy()

        np.testing.assert_allclose(compute_difference(split.val), 0, atol=2e-3)
        for model, rows in _cross_fit(predictor, fitter, split.train, folds):
            np.testing.assert_allclose(compute_difference(rows, model), 0, atol=2e-3)
        # In-sample offsets would lean further towards the labels than the cross-fitted ones.
        targets = data.cohort.targets[split.train]
        assert (compute_difference(split.train) * (targets - targets.mean(axis=0))).mean() > 0.01

        held_out = np.union1d(split.val, split.test)
        data.cohort.targets = data.cohort.targets.copy()
        data.cohort.targets[held_out] = data.cohort.targets[held_out[::-1]]
        corrupted = fit_start(blocks, data, split, objective)
        np.testing.assert_array_equal(corrupted.offsets, start.offsets)
        np.testing.assert_array_equal(corrupted.output.weights, start.output.weights)
        raise StartCaptured

    monkeypatch.setattr(networks, "fit_start", check_start)
    with pytest.raises(StartCaptured):
        finetune(write_table(phantoms, tmp_path, task), task=task, features=[LBP])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"network": "resnet18"}, "fitted"),
        ({"network": "resnet18", "head": "softmax"}, "random"),
        ({"network": "resnet18", "head": "softmax", "training": {"start": "fitted"}}, "fitted"),
        ({"network": {"name": "resnet18", "weights": "random"}}, "random"),
        ({"network": {"name": "resnet18", "dense": [8]}}, "random"),
        ({"network": "cnn"}, "random"),
    ],
)
def test_default_start_depends_on_the_network_and_head(settings, expected):
    recipe = Recipe.from_settings(settings).resolve_defaults()
    assert recipe.training.start == expected
    assert not (recipe.starts_fitted and recipe.is_network_alone)


def test_views_are_averaged_in_training_prediction_and_explanation(phantoms, tmp_path):
    network = CNN | {"test_time_views": 2}
    run = xrayfuse.train(
        phantoms, tmp_path, features=[], network=network, trainer={"max_epochs": 1}
    )
    model, paths = xrayfuse.load(tmp_path), run.predictions["path"].tolist()
    block, images = model.blocks[-1], torch.rand(2, 1, 32, 32)
    crops = interpolate(images[..., 1:-1, 1:-1], 32, mode="bilinear")
    torch.testing.assert_close(
        block.extractor(images), (block.module(images) + block.module(crops)) / 2
    )
    expected = get_probabilities(run.predictions)
    np.testing.assert_allclose(
        get_probabilities(model.predict(2 * paths))[: len(paths)], expected, atol=1e-4
    )
    np.testing.assert_allclose(explain_image(model, paths[0], 3).outputs, expected[0], atol=1e-4)
    assert "averaged over 2 views" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("count", [0, 7, 2.0, "2"])
def test_invalid_view_count_is_refused(phantoms, tmp_path, count):
    with pytest.raises(XrayfuseError, match="test_time_views must be an integer from 1 to 6"):
        xrayfuse.train(phantoms, tmp_path, features=[], network=CNN | {"test_time_views": count})


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("multiclass", {"features": [LBP], "network": CNN | {"test_time_views": 2}}),
        ("multilabel", {"features": [], "head": "softmax"}),
        ("regression", {"features": []}),
    ],
)
def test_ensemble_averages_the_scored_folds(phantoms, tmp_path, task, settings):
    settings = {"network": CNN, "trainer": {"max_epochs": 1}, "task": task, "folds": 2} | settings
    settings["preprocess"] = {"contrast": "minmax"}  # The default is slow to export.
    table, directory = write_table(phantoms, tmp_path, task), tmp_path / "run"
    run = xrayfuse.train(table, directory, training={"ensemble": True}, **settings)
    assert sorted(path.name for path in (directory / "logs").iterdir()) == ["fold-0", "fold-1"]
    assert "averages the logits of the 2 folds" in (directory / "report.html").read_text()

    model, paths = xrayfuse.load(directory), run.predictions["path"].tolist()
    images = [torch.from_numpy(xrayfuse.read_image(path, "minmax")) for path in paths]
    details = model.module(images, details=True)
    *fixed, first, second = details.features
    members = model.predictor.fusion.members
    logits = [members[0].compute_logits(*fixed, first), members[1].compute_logits(*fixed, second)]
    torch.testing.assert_close(details.scores, sum(logits).float() / 2)

    # Each image was scored, and calibrates the ensemble, through the one member that never saw it.
    folds = pd.read_csv(directory / "splits.csv").set_index("path")["split"][paths].tolist()
    held_out = torch.stack(logits)[folds, torch.arange(len(paths))].detach()
    scored = run.predictions.filter(regex="^prediction$" if task == "regression" else "^p_")
    outputs = members[0].calibration.apply_activation(held_out)[:, : scored.shape[1]]
    np.testing.assert_allclose(outputs, scored, rtol=1e-4, atol=1e-3)

    explanation = explain_image(model, paths[0], 3)
    assert list(explanation.shares)[-2:] == ["network-fold-0", "network-fold-1"]
    assert list(explanation.grad_cams) == ["network-fold-0", "network-fold-1"]
    if task == "multiclass":
        pytest.importorskip("onnxruntime")
        xrayfuse.export(directory, tmp_path / "model.onnx")  # It compares with `predict`.

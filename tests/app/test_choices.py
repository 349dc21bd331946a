from pathlib import Path

import pytest
import yaml

from xrayfuse.app.choices import DataChoice, RecipeChoice, SourceChoice, TrainingChoice
from xrayfuse.app.forms import ANALYSIS_DEFAULTS, create_recipe_form, parse_recipe_form
from xrayfuse.errors import XrayfuseError
from xrayfuse.model.command_settings import validate_settings
from xrayfuse.model.configs import load_builtin_recipes
from xrayfuse.model.recipe import Recipe


@pytest.mark.parametrize(
    ("base", "requested"),
    [
        ("demo", {"features": ["hog", "glcm"], "network": "none", "select": ["fisher", "pca"]}),
        ("demo", {"features": [], "head": "softmax", "trainer.max_epochs": 2}),
        ("fast", {"network": "cnn", "preprocess.lungs": "crop", "folds": 5}),
        ("statistics-fusion/vgg16-dense", {"preprocess.clahe": None, "preprocess.gaussian": 0.5}),
    ],
)
def test_command_matches_recipe(cli, base, requested):
    data = DataChoice([SourceChoice("xrays", {"positive": "-ve"})])
    assert_command_matches_recipe(
        cli, choice := TrainingChoice(data, RecipeChoice.from_values(base, requested))
    )
    assert set(choice.recipe.changes) == set(requested)


@pytest.mark.parametrize("extra_options", [{}, {"where": "view=PA"}])
def test_command_matches_recipe_for_multiple_sources(cli, extra_options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shared_options = {"label_column": ["Mass", "Ödem"]}
    sources = [
        SourceChoice("a.csv", shared_options),
        SourceChoice("b.csv", shared_options | extra_options),
    ]
    study = {"task": "multilabel", "skip_unreadable": True, "match_patients": False}
    data = DataChoice([SourceChoice("c.csv", shared_options, is_test=True), *sources], study)
    requested = {"covariates": ["age", "sex"], "threshold": "sensitivity=0.9"}
    choice = TrainingChoice(data, RecipeChoice.from_values("fast", requested))
    Path("recipe.yaml").write_text(choice.format_yaml(), "utf-8")
    assert_command_matches_recipe(cli, choice)
    assert ("recipe.yaml" in choice.build_command(Path("run"))) == bool(extra_options)
    assert [
        source.path
        for source in Recipe.from_settings(choice.settings).build_sources()
        if source.is_test
    ] == ["c.csv"]


def assert_command_matches_recipe(cli, choice):
    printed = cli(*choice.build_command(Path("run"))[1:], "--print_config").out
    settings = yaml.safe_load(choice.format_yaml())
    validate_settings("train", settings)
    assert yaml.safe_load(printed) == Recipe.from_settings(settings).resolve_defaults().as_dict()


def test_part_names_are_case_insensitive():
    choice = RecipeChoice.from_values(
        "demo", {"features": ["LBP", "HOG", "hog"], "network": "ResNet18"}
    )
    assert choice.changes == {"network": "resnet18"}


def test_retained_parts_keep_options():
    choice = RecipeChoice.from_values("demo", {"features": ["gabor", "lbp"], "head": "svm"})
    assert choice.changes == {"features": [{"name": "lbp", "size": 128, "regions": 4}, "gabor"]}


def test_builtin_recipes_round_trip_through_form():
    for name in load_builtin_recipes():
        assert parse_recipe_form(create_recipe_form(name), ANALYSIS_DEFAULTS).build_arguments() == [
            "--config",
            name,
        ]


def test_class_paths_hub_names_and_recipe_files_are_rejected(tmp_path):
    with pytest.raises(XrayfuseError, match="class path"):
        RecipeChoice.from_values("fast", {"features": ["lbp,torch.nn:Flatten"]})
    with pytest.raises(XrayfuseError, match="class path"):
        RecipeChoice.from_values("fast", {"network": "torch.nn.Flatten"})
    with pytest.raises(XrayfuseError, match="class path"):
        RecipeChoice.from_values("fast", {"features": ["run:runs/a,torch.nn:Flatten"]})
    with pytest.raises(XrayfuseError, match="from a hub"):
        RecipeChoice.from_values("fast", {"network": "hf:owner/name"})
    (file := tmp_path / "custom.yaml").write_text("features: [lbp]")
    with pytest.raises(XrayfuseError, match="unknown recipe"):
        RecipeChoice.from_values(str(file), {"head": "svm"})

import pytest
import yaml

from xrayfuse.errors import XrayfuseError
from xrayfuse.model.configs import find_recipe, find_recipes
from xrayfuse.model.recipe import Recipe


def read_printed_config(cli, *arguments):
    return yaml.safe_load(cli("train", "--print_config", *arguments).out)


def test_flags_override_recipe_in_any_order(cli):
    config = read_printed_config(
        cli,
        "--head.k",
        3,
        "--seed=4",
        "--head",
        "knn",
        "--config",
        "demo",
        "--network.dense",
        "[7]",
    )
    assert (config["head"], config["seed"]) == ({"name": "knn", "k": 3}, 4)
    assert (config["network"]["dense"], config["network"]["size"]) == ([7], 64)
    assert config["trainer"] == find_recipe("demo")["trainer"]


def test_list_flags_accept_commas_and_none(cli):
    config = read_printed_config(
        cli, "--config=demo", "--features", "lbp,hog", "--network", "none", "--select", "fisher,pca"
    )
    assert [part["name"] for part in config["features"] + config["select"]] == [
        "lbp",
        "hog",
        "fisher",
        "pca",
    ]
    assert config["network"] is None
    assert read_printed_config(cli, "--config=demo", "--features", "none")["features"] == []


def test_printed_recipe_round_trips(cli, tmp_path):
    text = cli("train", "xrays", "--print_config", "--config", "texture-ensemble/lbp-nn-arc-x4").out
    (tmp_path / "config.yaml").write_text(text)
    assert cli("train", "--print_config", "--config", tmp_path / "config.yaml").out == text
    assert yaml.safe_load(text)["head"]["base"]["penalty"] == 1


def test_utf16_recipe_with_crlf_is_parsed(tmp_path):
    text = "features: lbp, hog\r\ntraining: {learning_rate: 1e-4}\r\nhead: {name: svm, C: 1e2}\r\n"
    text += "network: cnn\r\n"
    (tmp_path / "custom.yaml").write_text(text, encoding="utf-16")
    recipe = Recipe.from_settings(find_recipe(tmp_path / "custom.yaml")).resolve_defaults()
    assert (len(recipe.features), recipe.training.learning_rate, recipe.head["C"]) == (2, 1e-4, 100)


def test_grids_expand_to_all_paper_models():
    counts = {"handefu": 27, "statistics-fusion": 11, "light-cnn": 5, "texture-ensemble": 65}
    assert {paper: len(find_recipes(paper)) for paper in counts} == counts
    assert list(find_recipes("handefu/*or-s*")) == ["handefu/gabor-svm"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("feature: [lbp]", "Did you mean 'features'"),
        ("training: {learning_rat: 1}", "Did you mean 'learning_rate'"),
        ("features: [{name: lbp, radios: 2}]", "Did you mean 'radius'"),
        ("features: [{name: lbp, radius: wide}]", "radius"),
        ("features: [{radius: 2}]", "has no name"),
        ("features: [resnet81]", "Did you mean 'resnet18'"),
        ("head: svn", "Did you mean 'svm'"),
        ("head: [svm, knn]", "head must be one name"),
        ("head: os.path.Join", "cannot import"),
        ("head: pathlib.Path", "is not a head"),
        ("seed: 1\nseed: 2", "'seed' is given twice"),
        ("folds: 1", "--folds must be at least 2"),
        ("network: {size: 3}", "no --network"),
        ("- lbp", "key: value"),
        ("a: [", "custom.yaml"),
    ],
)
def test_invalid_recipe_is_reported(tmp_path, text, message):
    (tmp_path / "custom.yaml").write_text(text)
    with pytest.raises(XrayfuseError, match=message):
        Recipe.from_settings(find_recipe(tmp_path / "custom.yaml")).resolve_defaults()


def test_chosen_features_inherit_preprocessing_only_from_a_named_recipe(cli):
    def is_framing_enabled(*options):
        return "frame: true" in cli("train", "--print_config", *options).out

    assert is_framing_enabled()
    assert is_framing_enabled("--config", "fast", "--features", "lbp")
    assert not is_framing_enabled("--features", "lbp")


def test_earlier_run_config_keeps_behaviour(tmp_path):
    stored_config = (
        Recipe.from_settings({"source": "xrays", "features": "lbp"}).resolve_defaults().as_dict()
    )
    for key in ("task", "sources", "covariates", "repeats", "match_patients"):
        del stored_config[key]
    del stored_config["preprocess"]["contrast"], stored_config["data"]["frontal_only"]
    del stored_config["augment"]["enabled"]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(stored_config))
    recipe = Recipe.from_settings(find_recipe(tmp_path / "config.yaml"))
    assert (recipe.preprocess.contrast, recipe.task, recipe.data.frontal_only) == (
        "minmax",
        "multiclass",
        False,
    )
    assert Recipe.from_settings(find_recipe("fast")).preprocess.contrast == "percentile"

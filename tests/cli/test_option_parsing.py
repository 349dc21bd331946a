"""Repeated flags, and limits on YAML in files and in values."""

import pytest
import yaml

from xrayfuse.matching import parse_rules

ALIASES = "{a0: &a0 [1, 1], %s}" % ", ".join(  # noqa: UP031
    f"a{level}: &a{level} [*a{level - 1}, *a{level - 1}]" for level in range(1, 25)
)


def print_config(cli, *arguments):
    return yaml.safe_load(cli("train", "--print_config", *arguments).out)


def test_repeated_lists_and_filters_combine(cli):
    config = print_config(
        cli,
        *("--data.where", "view=PA", "--data.where=sex=F", "--data.where", "age!=0"),
        *("--features", "lbp", "--features", "hog", "--select", "fisher", "--select", "pca"),
        *("--by", "sex", "--by", "age=18/40", "--seed", 1, "--seed", 2),
    )
    assert parse_rules(config["data"]["where"]) == {"view": ["PA"], "sex": ["F"], "age!": ["0"]}
    names = [part["name"] for part in config["features"] + config["select"]]
    assert names == ["lbp", "hog", "fisher", "pca"]
    assert (config["by"], config["seed"]) == (["sex", "age=18/40"], 2)


@pytest.mark.parametrize(
    ("flag", "first", "second"),
    [
        ("--config", "fast", "demo"),
        ("--test", "a.csv", "b.csv"),
        ("--threshold", "sensitivity=0.9", "specificity=0.9"),
        ("--features", "[{name: lbp}]", "hog"),
        ("--trainer.callbacks", "[Timer]", "[ModelCheckpoint]"),
    ],
)
def test_conflicting_repeated_flags_are_rejected(cli, flag, first, second):
    outcome = cli("train", "--print_config", flag, first, flag, second, check=False)
    assert f"{flag} must be given once" in outcome.error


def test_mapping_does_not_replace_earlier_option(cli):
    mapping, option = ("--head", "{name: knn}"), ("--head.k", 3)
    assert print_config(cli, *mapping, *option)["head"]["k"] == 3
    outcome = cli("train", "--print_config", *option, *mapping, check=False)
    assert "would replace the earlier --head.k" in outcome.error


def test_filter_flag_extends_recipe_filter(cli, tmp_path):
    (recipe := tmp_path / "a.yaml").write_text("data: {where: {view: PA, site: A, age!: 0}}")
    config = print_config(cli, "--config", recipe, "--data.where", "sex=F;site=B;age!=1")
    expected = {"view": ["PA"], "site": ["B"], "age!": ["0", "1"], "sex": ["F"]}
    assert config["data"]["where"] == expected
    assert print_config(cli, "--config", recipe, "--data.where", "null")["data"]["where"] is None


def test_filter_flag_extends_source_filters(cli, tmp_path):
    (recipe := tmp_path / "a.yaml").write_text("sources: [a, {path: b, data: {where: view=PA}}]")
    config = print_config(cli, "--config", recipe, "--data.where", "sex=F")
    assert config["sources"][1]["data"]["where"] == {"view": ["PA"], "sex": ["F"]}


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("[" * 5000 + "]" * 5000, "nested at most"),
        (f"'{'[' * 5000}{']' * 5000}'", "nested at most"),
        (ALIASES, "aliases expanded"),
        ("&loop [*loop]", "contains itself"),
    ],
    ids=["nested", "quoted", "aliases", "recursive"],
)
def test_oversized_yaml_is_rejected_in_files_and_values(cli, tmp_path, value, message):
    (file := tmp_path / "a.yaml").write_text(f"features: {value}")
    for arguments in (["--config", file], ["--data", file], [f"--trainer.logger={value}"]):
        assert message in cli("train", "--print_config", *arguments, check=False).error


def test_oversized_grid_is_rejected(cli, tmp_path):
    (file := tmp_path / "a.yaml").write_text("grid:\n" + "- {a: {}, b: {}}\n" * 40)
    outcome = cli("train", "--print_config", "--config", file, check=False)
    assert "at most 10,000 recipes" in outcome.error


def test_help_omits_unused_options(cli, capsys):
    with pytest.raises(SystemExit):
        cli("predict", "--help")
    text = capsys.readouterr().out
    assert "--data.root" in text
    assert not any(f"--data.{name}" in text for name in ("classes", "blank", "frontal_only"))

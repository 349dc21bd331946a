"""Control values, keyed by option name, and their conversion to data and recipe choices."""

import os
from dataclasses import dataclass, field, fields
from typing import Any

from xrayfuse.app.choices import PARTS, DataChoice, RecipeChoice, SourceChoice
from xrayfuse.app.directories import Directories
from xrayfuse.data.options import DataOptions
from xrayfuse.errors import XrayfuseError
from xrayfuse.model.recipe import NONE
from xrayfuse.networks.options import DEFAULT_EPOCHS

Form = dict[str, Any]

EPOCHS, FROZEN_BLOCKS = "trainer.max_epochs", "training.frozen_blocks"
RULE_OPTIONS = ("where", "test_where")
# An empty dropdown or text box holds "", and an empty number box holds None.
SOURCE_DEFAULTS: Form = {
    "path": "",
    "is_test": False,
    **{f"data.{option.name}": option.default or "" for option in fields(DataOptions)},
    **{f"data.{name}": [] for name in ("label_column", *RULE_OPTIONS)},
}
STUDY_DEFAULTS: Form = {"task": "", "match_patients": "", "skip_unreadable": False}
# These are set on the Build screen, but they name the data's columns and classes.
ANALYSIS_DEFAULTS: Form = {"covariates": [], "by": [], "fold_column": "", "measure": "", "goal": 90}
INTEGER_SETTINGS = {EPOCHS: "epochs", "folds": "folds", "repeats": "repeats"}
RECIPE_DROPDOWNS = ("preprocess.lungs", "preprocess.normalize")
RECIPE_VALUES = (
    *(f"preprocess.{name}" for name in ("frame", "trim", "median", "gaussian", "clahe")),
    *INTEGER_SETTINGS,
)


@dataclass
class DataForm:
    """The data controls. They show `sources[selected_index]`."""

    directories: Directories
    sources: list[Form] = field(default_factory=lambda: [dict(SOURCE_DEFAULTS)])
    selected_index: int = 0
    study: Form = field(default_factory=lambda: STUDY_DEFAULTS | ANALYSIS_DEFAULTS)

    @property
    def source(self) -> Form:
        return self.sources[self.selected_index]

    def choose_path(self, path: str) -> None:
        """Set the source's `path`, and reset its options if the previous path exists."""
        previous = self.directories.resolve_path(self.source["path"])
        if os.path.exists(previous):  # noqa: PTH110 (Path raises on an overlong name)
            is_test = self.source["is_test"]
            self.sources[self.selected_index] = SOURCE_DEFAULTS | {"is_test": is_test}
            if len(self.sources) == 1:
                self.study = STUDY_DEFAULTS | ANALYSIS_DEFAULTS
        self.source["path"] = path

    def add_source(self) -> None:
        self.sources.append(dict(SOURCE_DEFAULTS))
        self.selected_index = len(self.sources) - 1

    def edit_source(self, index: int) -> None:
        if index in range(len(self.sources)):
            self.selected_index = index

    def remove_source(self) -> None:
        if len(self.sources) > 1:
            del self.sources[self.selected_index]
            self.selected_index = len(self.sources) - 1
        if len(self.sources) == 1:
            self.source["is_test"], self.study["match_patients"] = False, ""

    @property
    def choice(self) -> DataChoice:
        study = get_changed_values(self.study, STUDY_DEFAULTS)
        if "match_patients" in study:
            study["match_patients"] = study["match_patients"] == "true"
        sources = [_parse_source_form(source, self.directories) for source in self.sources]
        return DataChoice(sources, study)


def create_recipe_form(base: str) -> Form:
    """Return the control values for the built-in recipe `base`."""
    builtin = RecipeChoice(base)
    form = {key: builtin.get_value(key) for key in (*PARTS, *RECIPE_VALUES)}
    form |= {key: builtin.get_value(key) or "" for key in RECIPE_DROPDOWNS}
    return form | {key: [*form[key], NONE][0] for key in ("network", "head")} | {"config": base}


def parse_recipe_form(form: Form, analysis: Form) -> RecipeChoice:
    requested = {key: form[key] for key in PARTS}
    # An empty box and 0 both turn a step off.
    requested |= {
        key: form[key] if isinstance(form[key], bool) else form[key] or None
        for key in (*RECIPE_DROPDOWNS, *RECIPE_VALUES)
    }
    for key, name in INTEGER_SETTINGS.items():
        if (count := requested[key]) and (count < 0 or count % 1):
            raise XrayfuseError(f"the number of {name} must be a positive integer, got {count}")
    requested["repeats"] = requested["repeats"] or 1
    requested["folds"] = analysis["fold_column"] or requested["folds"]
    builtin, has_network = RecipeChoice(form["config"]), form["network"] not in (NONE, "")
    if builtin.get_value(EPOCHS) and not requested[EPOCHS]:
        # None would not restore the default, and without a network any change would be refused.
        requested[EPOCHS] = DEFAULT_EPOCHS if has_network else builtin.get_value(EPOCHS)
    if has_network and form["network"].lower() not in builtin.get_value("network"):
        requested[FROZEN_BLOCKS] = 0  # It suits the recipe's own network, and has no control.
    requested |= {key: analysis[key] for key in ("covariates", "by")}
    requested["threshold"] = format_operating_point(analysis["measure"], analysis["goal"])
    return RecipeChoice.from_values(form["config"], requested)


def format_operating_point(measure: str, percent: float | None) -> str | None:
    """Format `measure` and `percent` as a `--threshold` value."""
    if not measure:
        return None
    if percent is None or not 0 < percent <= 100:
        raise XrayfuseError(f"the goal for the {measure} must be above 0% and at most 100%")
    if percent <= 1:
        raise XrayfuseError(
            f"the goal for the {measure} is in percent, so {percent:g} means {percent:g}%. "
            f"Did you mean {100 * percent:g}?"
        )
    return f"{measure}={percent / 100:g}"


def _parse_source_form(source: Form, directories: Directories) -> SourceChoice:
    """Return the source, with the `--data.*` options that differ from their defaults."""
    changed = get_changed_values(source, SOURCE_DEFAULTS).items()
    options = {key.removeprefix("data."): value for key, value in changed if "data." in key}
    options |= {name: ";".join(options[name]) for name in RULE_OPTIONS if name in options}
    if len(options.get("label_column", ())) == 1:
        (options["label_column"],) = options["label_column"]
    if "root" in options:
        options["root"] = directories.resolve_path(options["root"])
    return SourceChoice(directories.resolve_path(source["path"]), options, source["is_test"])


def get_changed_values(form: Form, defaults: Form) -> Form:
    values = {
        key: form[key].strip() if isinstance(form[key], str) else form[key] for key in defaults
    }
    return {key: value for key, value in values.items() if value != defaults[key]}

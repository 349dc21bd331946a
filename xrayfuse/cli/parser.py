"""The argument parser of a command. Recipe options are derived from the fields of `Recipe`."""

import os
import re
from argparse import SUPPRESS, Action, ArgumentError
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser, DefaultHelpFormatter

from xrayfuse.cli import COMMANDS
from xrayfuse.cli.repeated_flags import combine_repeated_flags
from xrayfuse.data.options import DataOptions
from xrayfuse.errors import XrayfuseError, format_one_line, make_unknown_name_error
from xrayfuse.model.applicability import SECTIONS
from xrayfuse.model.command_settings import COMMAND_SETTINGS
from xrayfuse.model.recipe import Recipe
from xrayfuse.model.yaml_limits import check_yaml_limits, read_limited_yaml

RECIPE_FIELDS = frozenset(field.name for field in fields(Recipe)) - {"source", "sources"}
SWITCHES = {
    "--overwrite": "Replace this command's earlier results. Other files are never replaced.",
    "--resume": "Continue an interrupted run from its last finished epoch or fold.",
    "--learning_curve": "Also score the head on 1/16 to 1/2 of the training patients.",
    "--print_config": "Print the complete recipe, and do nothing else.",
    "--skip_unreadable": "Leave out missing and unreadable files, instead of stopping.",
    "--uids": "Add each DICOM file's study, series and instance UIDs.",
    "--clear": "Empty the cache, except for what a running job is using.",
}
INPUTS_HELP = "Image files, folders, and tables that list images."
DATA_HELP = (
    "A folder with one subfolder for each class, or a table with the columns path and label. "
    "For several hospitals, give one for each."
)


class _HelpFormatter(DefaultHelpFormatter):
    """Omits type names, empty defaults, and optional flags in the usage line."""

    def add_usage(self, usage: Any, actions: Iterable[Action], *args: Any, **kwargs: Any) -> None:
        required = [action for action in actions if action.required or not action.option_strings]
        super().add_usage(usage, required, *args, **kwargs)

    def _format_usage(self, *args: Any, **kwargs: Any) -> str:
        return f"{super()._format_usage(*args, **kwargs).rstrip()} [OPTIONS]\n\n"

    def _format_action_invocation(self, action: Action) -> str:
        return re.sub(r", --\S+\+", "", super()._format_action_invocation(action))

    def _get_help_string(self, action: Action) -> str:
        has_default = action.default and action.default != SUPPRESS
        return f"{action.help} (default: %(default)s)" if has_default else action.help or ""


class Parser:
    def __init__(self, command: str) -> None:
        self.command = command
        self.parser = ArgumentParser(
            f"xrayfuse {command}",
            description=f"{COMMANDS[command]}.",
            exit_on_error=False,
            allow_abbrev=False,
            formatter_class=_HelpFormatter,
        )
        self.add = self.parser.add_argument

    def add_data(self, required: bool = False) -> None:
        """Add DATA. Unless it is `required`, a recipe's `sources` can replace it."""
        self.add("source", metavar="DATA", nargs="+" if required else "*", help=DATA_HELP)

    def add_run(self, has_masks: bool = True) -> None:
        help_text = "A folder that `train` or `calibrate` wrote"
        if self.command in ("predict", "evaluate", "calibrate"):
            help_text += ", or a torchxrayvision classifier, such as xrv:densenet121-res224-all"
        self.add("run", metavar="RUN", help=f"{help_text}.")
        self.add_allow()
        if has_masks:
            self.add("--masks", metavar="DIR", help="Your own lung masks, if the model uses any.")

    def add_allow(self) -> None:
        help_text = "Trust these plug-in classes, modules or packages when loading the model."
        self.add("--allow", metavar="NAME,...", type=_split_commas, help=help_text)

    def add_inputs(self, help_text: str = INPUTS_HELP) -> None:
        self.add("inputs", metavar="INPUT", nargs="+", help=help_text)

    def add_out(self, metavar: str, help_text: str, required: bool = True) -> None:
        self.add("--out", metavar=metavar, required=required, help=help_text)
        self.add_switches("--overwrite")

    def add_switches(self, *names: str) -> None:
        for name in names:
            self.add(name, action="store_true", help=SWITCHES[name])

    def add_recipe(self, excluded: Collection[str] = ()) -> None:
        """Add a flag for each recipe setting that the command reads, except `excluded`."""
        names = {*COMMAND_SETTINGS.get(self.command, RECIPE_FIELDS)} - {*excluded}
        if "skip_unreadable" in names:
            self.add_switches("--skip_unreadable")
        top_level_names = {name.partition(".")[0] for name in names} - {"data", "skip_unreadable"}
        skipped: set[str | int] = {"source", "sources", *(RECIPE_FIELDS - top_level_names)}
        self.parser.add_class_arguments(Recipe, skip=skipped, instantiate=False)
        options = [] if "data" in names else [field.name for field in fields(DataOptions)]
        skipped = {option for option in options if f"data.{option}" not in names}
        self.parser.add_class_arguments(DataOptions, "data", skip=skipped, instantiate=False)

    def parse(self, arguments: Sequence[str]) -> dict[str, Any]:
        """Return only the options in `arguments`, so that defaults never override a recipe."""
        _check_yaml_values(arguments)
        arguments = list(_expand_part_flags(combine_repeated_flags(arguments)))
        try:
            namespace = self.parser.parse_args(arguments, defaults=False)
        except ArgumentError as error:
            if unknown_option := re.search(r"unrecognized arguments:.*?(--[^\s=]+)", str(error)):
                known_options = set(re.findall(r"(?m)^  (--[\w.]+)", self.parser.format_help()))
                raise make_unknown_name_error("option", unknown_option[1], known_options) from None
            raise XrayfuseError(format_one_line(error).split(" Source:")[0]) from None
        options = namespace.as_dict()
        if options.get("source", "") in (None, []):  # The recipe may supply the sources.
            del options["source"]
        return options


def _check_yaml_values(arguments: Sequence[str]) -> None:
    """Check size limits before jsonargparse parses each value or section file as YAML."""
    flag = "an argument"
    for value in arguments:
        if value.startswith("--"):
            flag, _, value = value.partition("=")
        check_yaml_limits(value, flag)
        is_section = flag.removeprefix("--") in SECTIONS
        if is_section and os.path.isfile(value):  # noqa: PTH113 (Path raises on a long value)
            read_limited_yaml(Path(value))


def _split_commas(value: str | list[str]) -> list[str]:
    return value.split(",") if isinstance(value, str) else value


def _expand_part_flags(arguments: Sequence[str]) -> Iterator[str]:
    """Rewrite `--head knn` as `--head.name knn`, so that it combines with `--head.k 3`."""
    for argument, next_argument in zip(arguments, [*arguments[1:], ""], strict=False):
        flag, equals, value = argument.partition("=")
        is_name = not (value if equals else next_argument).startswith(("{", "["))
        is_part = flag in ("--head", "--network", "--select")
        yield f"{flag}.name{equals}{value}" if is_part and is_name else argument

"""Notes and progress bars. Only rank zero prints them, to standard error."""

import codecs
import io
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import yaml
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn


def is_rank_zero() -> bool:
    """Whether this process is rank zero under Lightning, torchrun or SLURM."""
    rank_variables = ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")
    return all(os.environ.get(name, "0") == "0" for name in rank_variables)


# Markup is off so that brackets in file names and labels stay text.
console = Console(stderr=True, markup=False, emoji=False, highlight=False)

# If this variable is set, progress is also printed as lines for a parent process to parse.
PROGRESS_VARIABLE = "XRAYFUSE_PROGRESS"
PROGRESS_LINE = re.compile(r"\[(?P<done>\d+)/(?P<total>\d+)\] (?P<description>.*)")

# The name of an error handler for encodings that lack a character, such as Windows' code pages.
ASCII_FALLBACK = "xrayfuse.ascii_fallback"
ASCII_REPLACEMENTS = str.maketrans(
    {
        "\N{EN DASH}": "-",
        "\N{MINUS SIGN}": "-",
        "\N{MULTIPLICATION SIGN}": "x",
        "…": "...",
        "±": "+/-",
        "≥": ">=",
        "≤": "<=",
    }
)


def _replace_with_ascii(error: UnicodeError) -> tuple[str, int]:
    if not isinstance(error, UnicodeEncodeError):
        raise error
    unencodable = error.object[error.start : error.end].translate(ASCII_REPLACEMENTS)
    return unencodable.encode("ascii", "backslashreplace").decode(), error.end


codecs.register_error(ASCII_FALLBACK, _replace_with_ascii)


def configure_stream_encoding() -> None:
    """Make stdout and stderr replace characters that their encoding lacks."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=ASCII_FALLBACK)


def print_yaml(content: Any) -> None:
    """Print `content`. Non-ASCII characters are escaped unless stdout is UTF-8."""
    is_utf8 = codecs.lookup(sys.stdout.encoding or "utf-8").name == "utf-8"
    print(yaml.safe_dump(content, sort_keys=False, allow_unicode=is_utf8), end="")


def print_note(message: str) -> None:
    """Print `message` to standard error on rank zero."""
    if is_rank_zero():
        printable = message.encode(console.encoding, ASCII_FALLBACK).decode(console.encoding)
        console.print(printable, soft_wrap=True)


@contextmanager
def show_progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show a progress bar within the context, and yield a callback that advances it."""
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not (total and console.is_terminal and is_rank_zero()),
    ) as progress:
        task = progress.add_task(description, total=total)

        def advance(step_count: int) -> None:
            progress.advance(task, step_count)
            if total and PROGRESS_VARIABLE in os.environ:
                print_note(f"[{progress.tasks[0].completed:.0f}/{total}] {description}")

        advance(0)
        yield advance

import contextlib
import io
import sys

import pytest
import yaml

from xrayfuse.cli import COMMANDS, main
from xrayfuse.console import print_note, print_yaml


@pytest.fixture(params=["cp1252", "cp437", "ascii"])
def capture_output(request):
    """Call a function with strict streams in a code page, and return the bytes that it wrote."""

    def call(function, *arguments):
        stream = io.TextIOWrapper(io.BytesIO(), request.param, write_through=True)
        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(SystemExit):
            patch.setattr(sys, "stdout", stream)
            patch.setattr(sys, "stderr", stream)
            function(*arguments)
        return stream.buffer.getvalue()

    return call


def test_help_and_tables_print_in_any_code_page(capture_output):
    for command in COMMANDS:
        assert b"usage" in capture_output(main, [command, "--help"])
    assert b"resnet18, " in capture_output(main, ["list"])


def test_errors_and_notes_escape_unencodable_characters(capture_output):
    assert rb"unknown command '\u80ba'" in capture_output(main, ["肺"])
    assert capture_output(print_note, "肺 \udcff").strip() == rb"\u80ba \udcff"


def test_printed_yaml_round_trips(capture_output):
    content = {"positive": "Sévère ≥65 肺 🫁"}
    assert yaml.safe_load(capture_output(print_yaml, content).decode("utf-8")) == content

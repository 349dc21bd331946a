import sys

import pytest


def test_missing_gradio_prints_install_hint(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "gradio", None)
    assert "pip install '.[app]'" in cli("app", check=False).error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["missing"], "missing is not a folder"), (["--port", "70000"], "--port must be from 1")],
)
def test_invalid_options_are_rejected_before_startup(cli, arguments, message):
    assert message in cli("app", *arguments, check=False).error

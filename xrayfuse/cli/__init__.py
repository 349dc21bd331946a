"""The `xrayfuse` command."""

import gc
import os
import signal
import sys
from collections.abc import Sequence
from pkgutil import resolve_name
from threading import current_thread, main_thread

from xrayfuse import __version__
from xrayfuse.errors import XrayfuseError, format_os_error, make_unknown_name_error

COMMANDS = {
    "demo": "Train and score a small model on synthetic images",
    "train": "Train a model on a data set, score it and save it",
    "predict": "Apply a saved model to images",
    "extract": "Write the features of images to a file",
    "evaluate": "Score a saved model on another data set",
    "score": "Score any model's predictions against their labels",
    "calibrate": "Adjust a model's probabilities and thresholds to another hospital",
    "compare": "Rank many models on the same folds",
    "compare-runs": "Test whether finished runs' scores differ significantly",
    "audit": "Check a data set for duplicates, leaks, shortcuts and wrong labels",
    "segment": "Write lung masks",
    "explain": "Show which parts of an image a model's prediction depends on",
    "figures": "Write figures and tables for a paper",
    "export": "Write a saved model as one ONNX file",
    "app": "Open the workbench in a browser",
    "list": "List the features, networks, selectors, heads and recipes",
    "cache": "Show or clear the cache",
}
HELP = "\n".join(
    [
        "usage: xrayfuse COMMAND [--help]\n",
        "From a folder of chest X-rays to a classifier and an honest score.",
        "Research software, not a medical device.\n",
        *(f"  {name:14}{summary}" for name, summary in COMMANDS.items()),
    ]
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code."""
    words = sys.argv[1:] if arguments is None else list(arguments)
    command, *command_arguments = words or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(__version__ if command == "--version" else HELP)
        return 0
    if arguments is None:
        _configure_process()
    # Deferred imports keep --help fast.
    from xrayfuse.console import configure_stream_encoding
    from xrayfuse.runtime.slurm import install_requeue_handler

    configure_stream_encoding()
    if current_thread() is main_thread():
        # Raise SystemExit, so that context managers delete their temporary files.
        signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
        install_requeue_handler()
    try:
        if command not in COMMANDS:
            raise make_unknown_name_error("command", command, COMMANDS)
        function_name = f"run_{command.replace('-', '_')}"
        return resolve_name(f"xrayfuse.cli.commands:{function_name}")(command_arguments) or 0
    except XrayfuseError as error:
        return _report_error(str(error))
    except OSError as error:
        return _report_error(format_os_error(error))
    except MemoryError as error:
        return _report_error(f"out of memory. {error}")
    except KeyboardInterrupt:
        return _report_error("interrupted", 128 + signal.SIGINT)


def _configure_process() -> None:
    """Set process-wide options. Call only from the entry point, before NumPy is imported."""
    # OpenBLAS's idle threads would spin on the cores that torch and libsvm need next.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    # Objects created by imports are never freed, so frequent collections only cost time.
    gc.set_threshold(20_000, 10, 100)


def _report_error(message: str, exit_code: int = 1) -> int:
    from xrayfuse.console import is_rank_zero
    from xrayfuse.runtime.ranks import is_connected

    # Once the ranks are connected, rank 0 reports the errors of all of them.
    if is_rank_zero() or not is_connected():
        print(f"error: {message}", file=sys.stderr)
    return exit_code

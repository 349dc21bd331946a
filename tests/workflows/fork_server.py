"""Forks processes that have the slow imports done, which saves about 15 s for each.

Never fork the pytest worker instead: after `torch.export` and a backward pass in an earlier test,
autograd has device threads and raises in a fork.

A request is a line of JSON: a command to start, or the id of a process to poll.
"""

import gc
import json
import os
import runpy
import signal
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from pytorch_lightning import Callback

PRELOADED = ["timm", "torch._dynamo", "torch.distributed.launcher.api", "xrayfuse.cli.commands"]
PRELOADED += ["xrayfuse.workflows.train", "xrayfuse.stages.parallel_folds", "faiss"]
PRELOADED += ["peft"] if find_spec("peft") else []


class KillInSecondEpoch(Callback):
    """Kills a process that has the variable KILL_IN_SECOND_EPOCH, after that epoch's first step."""

    def on_train_batch_start(self, trainer, module, batch, batch_index):
        if "KILL_IN_SECOND_EPOCH" in os.environ and (trainer.current_epoch, batch_index) == (1, 1):
            os.kill(os.getpid(), signal.SIGKILL)


def serve_requests():
    """Return the request in each child, and None in the server once its input is closed."""
    for request in map(json.loads, sys.stdin):
        if isinstance(request, int):
            process_id, status = os.waitpid(request, os.WNOHANG)
            reply = os.waitstatus_to_exitcode(status) if process_id else None
        elif not (reply := os.fork()):
            return request
        print(json.dumps(reply), flush=True)
    return None


def run_command(arguments, environment, log):
    os.setsid()
    with Path(os.devnull).open() as null, Path(log).open("a") as output:
        for descriptor, file in enumerate([null, output, output]):
            os.dup2(file.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    # A shell's background jobs ignore Ctrl-C, and their children would too.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv = arguments
    sys.path += [str(Path(arguments[0]).parent), *os.getenv("PYTHONPATH", "").split(os.pathsep)]
    if arguments[0] == "torchrun":
        runpy.run_module("torch.distributed.run", run_name="__main__")
    else:
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    for name in PRELOADED:
        import_module(name)
    import_module("xrayfuse.report.plotting").render_svg = lambda chart: ""  # Slow, and unread.
    template_environment = import_module("xrayfuse.report.pages").get_environment()
    for name in template_environment.list_templates():
        template_environment.get_template(name)
    gc.freeze()  # Otherwise each child's collections would copy all these pages.
    if child_request := serve_requests():
        run_command(**child_request)

"""Runs `xrayfuse app`, whose first jobs are forks that have the slow imports done.

They are forked before the server starts a thread. Later jobs are ordinary subprocesses.
"""

import multiprocessing
import os
import subprocess
import sys
from importlib import import_module
from types import SimpleNamespace

from xrayfuse.app import job
from xrayfuse.cli import main

FORK_COUNT = 3  # An audit, a training and its resumption.


class ForkedJob(multiprocessing.get_context("fork").Process):
    """Waits for a command. It has the methods of `Popen` that `Job` calls."""

    def __init__(self):
        super().__init__()
        self.receiver, self.sender = multiprocessing.Pipe(duplex=False)
        self.start()

    def run(self):
        sys.argv, environment, log_path = self.receiver.recv()
        os.environ.update(environment)
        os.dup2(os.open(log_path, os.O_WRONLY), sys.stderr.fileno())
        sys.exit(main())

    def poll(self):
        return self.exitcode

    def wait(self, timeout=None):
        self.join(timeout)


def start_job(command, **options):
    if not idle_jobs:
        return subprocess.Popen(command, **options)
    arguments = command[command.index("xrayfuse") :]
    idle_jobs[-1].sender.send((arguments, options["env"], options["stderr"].name))
    return idle_jobs.pop()


if __name__ == "__main__":
    for name in ("cli.commands", "stages.networks", "workflows.audit", "workflows.train"):
        import_module(f"xrayfuse.{name}")
    idle_jobs = [ForkedJob() for _ in range(FORK_COUNT)]
    job.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": start_job})
    try:
        sys.exit(main())
    finally:
        for idle_job in idle_jobs:
            idle_job.kill()

"""Requeueing under SLURM."""

import os
import signal
import subprocess

from xrayfuse.console import is_rank_zero


def was_requeued() -> bool:
    """Return whether SLURM has restarted this job, which should then resume."""
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def install_requeue_handler() -> None:
    """Requeue on SIGUSR1 at any stage. Lightning does so only while a network trains."""
    if not (job := os.environ.get("SLURM_JOB_ID")):
        return
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        job = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    command = ["scontrol", "requeue", job]
    signal.signal(signal.SIGUSR1, lambda *_: is_rank_zero() and subprocess.call(command))

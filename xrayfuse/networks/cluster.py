"""Maps `trainer.devices` and `trainer.num_nodes` onto the tasks of a SLURM job."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from xrayfuse.errors import XrayfuseError


class _OneGpuPerTask(SLURMEnvironment):
    """Under `--gpus-per-task=1`, each task sees its GPU as device 0, like a node of its own."""

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self.global_rank()

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """`get_slurm_arguments` has compared the number of tasks."""

    @staticmethod
    def _validate_srun_variables() -> None:
        """This layout needs no `--ntasks-per-node`."""


def get_slurm_arguments(arguments: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """Return the Trainer arguments to replace, for the layouts that Lightning mishandles."""
    plugins, devices = arguments["plugins"], str(arguments["devices"])
    has_environment = any(isinstance(plugin, ClusterEnvironment) for plugin in plugins)
    if has_environment or TorchElasticEnvironment.detect() or not SLURMEnvironment.detect():
        return {}
    task_count, node_count = int(os.environ["SLURM_NTASKS"]), arguments.get("num_nodes", 1)
    if task_count == 1:
        # Lightning would expect SLURM to start the other ranks, and so run only one.
        starts_ranks = devices != "1" and node_count == 1
        return {"plugins": [*plugins, LightningEnvironment()]} if starts_ranks else {}
    if device.type == "cuda" and torch.cuda.device_count() == 1:
        rank_count = int(devices) * node_count if devices.isdecimal() else None
        if devices in ("-1", "auto") or rank_count == task_count:
            return {"plugins": [*plugins, _OneGpuPerTask()], "devices": 1, "num_nodes": task_count}
    return {}


def check_slurm_layout(trainer: Trainer) -> None:
    """Refuse a Trainer that would run another number of ranks than its options ask for."""
    rank_count = trainer.num_devices * trainer.num_nodes
    if SLURMEnvironment.detect() and trainer.world_size != rank_count:
        raise XrayfuseError(
            f"trainer.devices × trainer.num_nodes is {rank_count}, but the job has "
            f"{trainer.world_size} processes. Set SLURM's --ntasks-per-node to trainer.devices, "
            "and --nodes to trainer.num_nodes"
        )

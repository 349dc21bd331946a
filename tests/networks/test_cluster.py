"""SLURM's layouts, with simulated variables and GPU counts."""

import pytest
import torch

from xrayfuse.errors import XrayfuseError
from xrayfuse.networks.training import count_processes, make_trainer


@pytest.fixture
def set_job(monkeypatch):
    def set_variables(gpu_count=0, **variables):
        defaults = {"JOB_NAME": "a", "PROCID": 0, "LOCALID": 0, "NODEID": 0, "NNODES": 1}
        for name, value in (defaults | variables).items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu_count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))

    return set_variables


@pytest.mark.parametrize("gpu_count", [0, 2])
def test_single_task_launches_ranks(set_job, gpu_count):
    set_job(gpu_count, NTASKS=1)
    assert count_processes({"devices": 2}) == 2
    assert not make_trainer(
        {"devices": 2}
    ).strategy.cluster_environment.creates_processes_externally


@pytest.mark.parametrize(
    "options", [{"devices": 4}, {"devices": 2, "num_nodes": 2}, {"devices": -1}]
)
def test_each_task_uses_only_visible_gpu(set_job, options):
    set_job(1, NTASKS=4, GPUS_PER_TASK=1, PROCID=3, LOCALID=1)
    trainer = make_trainer(options)
    assert (count_processes(options), trainer.global_rank) == (4, 3)
    assert trainer.strategy.root_device == torch.device("cuda", 0)


def test_tasks_sharing_gpus_use_local_rank(set_job):
    set_job(4, NTASKS=4, NTASKS_PER_NODE=4, PROCID=3, LOCALID=3)
    assert make_trainer({"devices": 4}).strategy.root_device == torch.device("cuda", 3)


@pytest.mark.parametrize(
    ("task_count", "options"), [(2, {"devices": 4}), (4, {"devices": 2}), (1, {"num_nodes": 2})]
)
def test_mismatched_task_count_is_rejected(set_job, task_count, options):
    set_job(4, NTASKS=task_count, NTASKS_PER_NODE=task_count)
    with pytest.raises(XrayfuseError, match=f"the job has {task_count} processes"):
        count_processes(options)

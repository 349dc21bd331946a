"""Context managers that restore the process-wide state which torch and Lightning change."""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

# Set by Lightning's launcher, its CUDA accelerator and `deterministic=True`. Those that describe
# the process group, such as LOCAL_RANK, must last as long as it does.
LIGHTNING_VARIABLES = ("OMP_NUM_THREADS", "CUDA_DEVICE_ORDER", "CUBLAS_WORKSPACE_CONFIG")


@contextmanager
def preserve_global_state() -> Iterator[None]:
    """Restore the random generators, torch's backend flags and Lightning's variables on exit."""
    cudnn = torch.backends.cudnn
    cudnn_flags = cudnn.deterministic, cudnn.benchmark
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    thread_count = torch.get_num_threads()
    try:
        with preserve_random_state(), preserve_environment(*LIGHTNING_VARIABLES):
            yield
    finally:
        cudnn.deterministic, cudnn.benchmark = cudnn_flags
        if torch.get_num_threads() != thread_count:
            torch.set_num_threads(thread_count)
        if is_deterministic or torch.are_deterministic_algorithms_enabled():  # The call is slow.
            torch.use_deterministic_algorithms(is_deterministic, warn_only=warn_only)


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore Python's, NumPy's and torch's generators on exit, without initialising CUDA."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def preserve_environment(*names: str) -> Iterator[None]:
    """Restore the environment variables `names` on exit."""
    saved = {name: os.environ.get(name) for name in names}
    try:
        yield
    finally:
        for name, value in saved.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

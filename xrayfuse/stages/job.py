"""Runs a command's stages on its ranks, and trims the cache afterwards."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, cast

from xrayfuse.console import is_rank_zero
from xrayfuse.errors import XrayfuseError
from xrayfuse.io.cache_space import evict_stores, get_cache_limit, has_explicit_limit
from xrayfuse.runtime.ranks import Ranks, gather, is_connected, share_failures

_is_in_job = ContextVar("is_in_job", default=False)


def build_ranks(trainer: Mapping[str, Any]) -> Ranks:
    """Validate the `trainer` options, and return their ranks without starting any."""
    if not trainer:
        return Ranks()
    from xrayfuse.networks.training import count_processes, launch_ranks  # Slow to import.

    return Ranks(count_processes(trainer), partial(launch_ranks, trainer))


def run_job[Result](trainer: Mapping[str, Any], work: Callable[[Ranks], Result | None]) -> Result:
    """Call `work` on each rank of `trainer`, and return the first rank's result on all of them.

    If an earlier job has connected several ranks, a single-device job runs on the first only.
    """
    ranks = build_ranks(trainer)
    if _is_in_job.get():
        return cast(Result, work(ranks))
    is_active = ranks.count > 1 or is_rank_zero()
    if not (is_active or is_connected()):
        raise XrayfuseError(
            "this process is one of several ranks: give --trainer.devices and --trainer.num_nodes. "
            "In a script, the first job must be one that uses all ranks"
        )
    with share_failures():
        token = _is_in_job.set(True)
        try:
            result = work(ranks) if is_active else None
        finally:
            _is_in_job.reset(token)
        if is_connected() and not is_rank_zero():
            result = gather(None)[0]
        elif is_connected():
            # The job is complete even if the other ranks have reached the end of their script.
            with suppress(XrayfuseError):
                gather(_drop_opened_model(result))
    return cast(Result, result)


def _drop_opened_model(result: object) -> object:
    """The other ranks load a run's model from disk, if they need it."""
    from xrayfuse.results.run import Run

    return Run(result.folder) if isinstance(result, Run) else result


def enforce_cache_limit[**Arguments, Result](
    workflow: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Evict stores after `workflow`. The default limit exempts those that it has used."""

    @wraps(workflow)
    def run_and_evict(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        limit, start_time = get_cache_limit(), time.time()
        result = workflow(*args, **kwargs)
        if is_rank_zero():
            evict_stores(limit, math.inf if has_explicit_limit() else start_time)
        return result

    return run_and_evict

"""Thread parallelism for single-threaded NumPy and libsvm work, without BLAS oversubscription."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

CHUNK_VALUES = 2**20
SUBTOTAL_COUNT = 16

_available_cores: ContextVar[int] = ContextVar("available_cores", default=0)


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], max_threads: int | None = None
) -> list[Result]:
    """Map `function` over `items` in as many threads as BLAS uses, respecting OMP_NUM_THREADS."""
    core_count = _available_cores.get() or _get_blas_thread_count()
    thread_count = min(core_count, len(items), max_threads or core_count)
    if thread_count <= 1:
        return list(map(function, items))
    with limit_blas_threads(), ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(function, items))


def sum_row_chunks(function: Callable[[slice], np.ndarray], X: np.ndarray) -> np.ndarray:
    """Sum `function` over row slices of `X`, in float64 and independently of the thread count."""
    step = max(1, CHUNK_VALUES // X.shape[1])
    starts = range(0, len(X), step)

    def compute_subtotal(part: int) -> np.ndarray:
        first, *others = (slice(start, start + step) for start in starts[part::SUBTOTAL_COUNT])
        total = np.array(function(first), float)
        for rows in others:
            total += function(rows)
        return total

    return np.sum(map_in_threads(compute_subtotal, range(min(SUBTOTAL_COUNT, len(starts)))), axis=0)


def map_column_chunks[Result](function: Callable[[slice], Result], X: np.ndarray) -> list[Result]:
    """Map `function` over column slices of `X`, in threads."""
    step = max(64, CHUNK_VALUES // len(X))
    chunks = [slice(start, start + step) for start in range(0, X.shape[1], step)]
    return map_in_threads(function, chunks)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread. In the calling thread, `map_in_threads` keeps all cores.

    L-BFGS needs this too: it alternates between SciPy's BLAS and NumPy's, whose idle threads spin,
    and so runs many times slower with several threads each.
    """
    token = _available_cores.set(_available_cores.get() or _get_blas_thread_count())
    try:
        with _get_blas_controller().limit(limits=1):
            yield
    finally:
        _available_cores.reset(token)


def _get_blas_thread_count() -> int:
    return max((library["num_threads"] for library in _get_blas_controller().info()), default=1)


@cache
def _get_blas_controller() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401 (loads SciPy's BLAS, so that it is found)

    return ThreadpoolController().select(user_api="blas")

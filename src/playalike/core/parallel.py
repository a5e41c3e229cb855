"""A thread pool for NumPy operations and compiled kernels, which release the GIL."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from threading import local
from typing import Any

from threadpoolctl import ThreadpoolController

_thread_state = local()
# Below this entry count, dispatching to a thread costs more than it saves.
_MIN_PARALLEL_ENTRIES = 200_000


@cache
def count_cores() -> int:
    """Return the number of CPU cores that this process may use."""
    return os.process_cpu_count() or 1


def map_in_threads[Result](
    function: Callable[..., Result], *arguments: Iterable[Any]
) -> list[Result]:
    """Map `function` over `arguments` in the thread pool, in order. Nested calls run serially."""
    calls = list(zip(*arguments, strict=True))
    if len(calls) < 2 or _is_worker():
        return [function(*call) for call in calls]
    return list(_get_thread_pool().map(lambda call: function(*call), calls))


def run_over_ranges[Result](
    kernel: Callable[..., Result], item_count: int, entry_count: int, *arguments: Any
) -> list[Result]:
    """Call `kernel(start, stop, *arguments)` in parallel on ranges that cover `item_count` items.

    `entry_count` estimates the total work in array entries, and determines the number of ranges.
    """
    range_count = (
        1 if _is_worker() else max(1, min(count_cores(), 2 * entry_count // _MIN_PARALLEL_ENTRIES))
    )
    boundaries = [item_count * index // range_count for index in range(range_count + 1)]
    futures = [
        _get_thread_pool().submit(kernel, *bounds, *arguments)
        for bounds in pairwise(boundaries[1:])
    ]
    return [kernel(0, boundaries[1], *arguments), *(future.result() for future in futures)]


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, to avoid oversubscription and machine-dependent rounding."""
    with _get_threadpool_controller().limit(limits=1, user_api="blas"):
        yield


@contextmanager
def disable_thread_pool() -> Iterator[None]:
    """Run this thread's parallel calls serially, for when other processes use the other cores."""
    was_worker, _thread_state.is_worker = _is_worker(), True
    try:
        yield
    finally:
        _thread_state.is_worker = was_worker


def _is_worker() -> bool:
    return getattr(_thread_state, "is_worker", False)


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    return ThreadpoolController()


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(
        count_cores(), initializer=lambda: setattr(_thread_state, "is_worker", True)
    )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_thread_pool.cache_clear)

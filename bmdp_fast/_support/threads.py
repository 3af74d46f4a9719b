"""Running kernels on threads, and keeping BLAS and OpenMP to one."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from threadpoolctl import OpenBLASController, ThreadpoolController

from bmdp_fast._support.arguments import check_integer

Item = TypeVar("Item")
Result = TypeVar("Result")

_HELPER = threading.local()  # In a thread of `thread_map`, the event that says its caller gave up.


def count_threads(n_jobs: int | None) -> int:
    """Resolve `n_jobs` as scikit-learn does: None is one, -1 every core, -2 all but one."""
    if n_jobs is None or (type(n_jobs) is int and n_jobs == 1):
        return 1
    n_jobs = check_integer("n_jobs", n_jobs, at_least=-sys.maxsize)
    if n_jobs == 0:
        raise ValueError("n_jobs must not be 0. Use 1 for one thread or -1 for every core.")
    if n_jobs > 0:
        return n_jobs
    from joblib import cpu_count

    return max(cpu_count() + 1 + n_jobs, 1)


def threads_for(n_jobs: int | None, work: int, least: int) -> int:
    """Return as many of `n_jobs` threads as get `least` of the `work` each, since starts cost."""
    return min(count_threads(n_jobs), max(work // least, 1))


def thread_map(
    function: Callable[[Item], Result], items: Iterable[Item], n_jobs: int | None
) -> list[Result]:
    """Apply `function` to the items in order. Ctrl-C waits for a `stop_if_cancelled`.

    The threads live for one call, so none is inherited by a forked child. The caller is one of
    them, and each takes its next item itself: joblib's polling, and even a future an item, cost
    more than many of our kernels.
    """
    items = list(items)
    n_threads = min(count_threads(n_jobs), len(items))
    if n_threads <= 1:
        return [function(item) for item in items]
    waiting, results = deque(enumerate(items)), {}

    def work() -> None:
        try:
            while True:
                try:
                    index, item = waiting.popleft()
                except IndexError:
                    return
                results[index] = function(item)
        finally:
            waiting.clear()  # After an error or Ctrl-C, the other threads stop too.

    cancelled = threading.Event()
    with ThreadPoolExecutor(n_threads - 1, "", setattr, (_HELPER, "cancelled", cancelled)) as pool:
        try:
            helpers = [pool.submit(work) for _ in range(n_threads - 1)]
            work()
            for helper in helpers:
                helper.result()
        finally:
            cancelled.set()
    return [results[index] for index in range(len(items))]


def stop_if_cancelled() -> None:
    """End a long call in a thread of `thread_map`, if its caller has met an error or Ctrl-C."""
    if hasattr(_HELPER, "cancelled") and _HELPER.cancelled.is_set():
        raise CancelledError


def spans(size: int, step: int) -> list[tuple[int, int]]:
    """Cut ``0 .. size`` into (start, stop) pieces of at most `step`."""
    return [(start, min(start + step, size)) for start in range(0, size, step)]


class _Pools:
    """The native thread pools, and how many callers are holding BLAS to one thread."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.holders = 0
        self.limits: list[Any] = []
        self.loaded: tuple[bool, ...] = ()
        self.blas: Any = None
        self.openmp: Any = None

    def refresh(self) -> bool:
        """Look for libraries again, which takes milliseconds, if one may have been loaded."""
        loaded = tuple(name in sys.modules for name in ("scipy.linalg", "sklearn", "torch"))
        if loaded == self.loaded:
            return False
        controller = ThreadpoolController()
        self.blas = controller.select(user_api="blas")
        self.openmp = controller.select(user_api="openmp")
        self.loaded = loaded
        return True

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Let this thread change the limits, and any other afterwards.

        From version 3.8, threadpoolctl ignores every thread but the first that limited OpenBLAS.
        """
        release = getattr(OpenBLASController, "clear_controlling_thread", lambda force: None)
        with self.lock:
            release(force=True)
            try:
                yield
            finally:
                release(force=True)

    def renew_lock(self) -> None:
        self.lock = threading.Lock()


_POOLS = _Pools()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_POOLS.renew_lock)


@contextmanager
def single_threaded() -> Iterator[None]:
    """Hold BLAS and OpenMP to one thread. Also a decorator: ``@single_threaded()``.

    The BLAS limit is process-wide, so overlapping callers share it and the last one out restores
    it. The OpenMP limit belongs to the calling thread.
    """
    with _POOLS.changing():
        if _POOLS.refresh() or not _POOLS.holders:
            _POOLS.limits.append(_POOLS.blas.limit(limits=1))
        _POOLS.holders += 1
    try:
        with _POOLS.openmp.limit(limits=1):
            yield
    finally:
        with _POOLS.changing():
            _POOLS.holders -= 1
            while _POOLS.limits and not _POOLS.holders:
                _POOLS.limits.pop().restore_original_limits()

"""Run tasks on threads, with BLAS held to one thread and Ctrl-C honoured.

The loops release the GIL, so plain threads run them in parallel. Unlike Numba's own pool, these
survive a fork and can be started from several threads at once.
"""

import functools
import os
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from rfkernels._base.checks import check_integer
from rfkernels._runtime.cgroups import cpu_quotas

Task = TypeVar("Task")

_cpu_quotas = functools.cache(cpu_quotas)  # Reading them takes longer than a small matrix does.


def thread_count(n_jobs: int | None) -> int:
    """Resolve `n_jobs`: None follows affinity, CPU quota and OMP_NUM_THREADS; -1 is all cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = cores or 1
    if n_jobs is None:
        limits = [cores, *_cpu_quotas()]
        requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        if requested.isdecimal() and int(requested) > 0:
            limits.append(int(requested))
        return min(limits)
    if n_jobs == -1:
        return cores
    return check_integer(n_jobs, "n_jobs, unless None or -1,", minimum=1)


_Limits = dict[Any, int]  # The number of threads of each BLAS library.


class _BlasGuard:
    """Holds BLAS to one thread, for any number of overlapping users.

    Most libraries have one limit for the process, which only the last user may restore. Some (MKL,
    builds on OpenMP) have one a thread, which each user must set and restore for itself. They
    give themselves away by being unlimited when a second user arrives.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.users = 0
        self.found_by_first: _Limits = {}
        self.per_thread: set[Any] = set()

    def acquire(self) -> _Limits:
        with self.lock:
            libraries = _blas_controller().lib_controllers
            found = {blas: count for blas in libraries if (count := blas.num_threads) != 1}
            if self.users:
                self.per_thread.update(found)
            else:
                self.found_by_first = found
            self.users += 1
            _set_limits(dict.fromkeys(found, 1))
            return found

    def release(self, found: _Limits) -> None:
        with self.lock:
            self.users -= 1
            _set_limits({blas: found[blas] for blas in found.keys() & self.per_thread})
            if self.users == 0:
                self._restore_shared()

    def reset_after_fork(self) -> None:
        # The threads that held the guard do not exist in the child.
        if self.users:
            self._restore_shared()
        self.lock, self.users = threading.Lock(), 0

    def _restore_shared(self) -> None:
        found = self.found_by_first
        _set_limits({blas: found[blas] for blas in found.keys() - self.per_thread})


def _set_limits(limits: _Limits) -> None:
    if limits:
        # Recent threadpoolctl ignores every other thread until the one that set OpenBLAS's limit
        # leaves a block like this, and our last user need not be our first.
        with _blas_controller().select(user_api=[]).limit():
            for blas, count in limits.items():
                blas.set_num_threads(count)


@functools.cache
def _blas_controller() -> Any:
    # SciPy's BLAS, which Numba calls, must be loaded before the controller looks for libraries.
    import scipy.linalg.cython_blas  # noqa: F401
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


_guard = _BlasGuard()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_guard.reset_after_fork)


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    found = _guard.acquire()
    try:
        yield
    finally:
        _guard.release(found)


class _CancelledError(Exception):
    """Unwinds a worker whose run has been interrupted or has failed elsewhere."""


_worker = threading.local()


def checkpoint() -> None:
    """Call between the pieces of a long task, so that a cancelled run ends promptly."""
    cancelled = getattr(_worker, "cancelled", None)
    if cancelled is not None and cancelled.is_set():
        raise _CancelledError


def run_tasks(
    work: Callable[[Task], object],
    tasks: Sequence[Task],
    n_threads: int,
    on_done: Callable[[Task], object] | None = None,
) -> None:
    """Call `work` on every task, and `on_done`, in the calling thread, after each one."""
    report = on_done or (lambda task: None)
    with single_threaded_blas():
        if min(n_threads, len(tasks)) > 1:
            _run_on_threads(work, tasks, min(n_threads, len(tasks)), report)
            return
        for task in tasks:
            work(task)
            report(task)


def _run_on_threads(
    work: Callable[[Task], object],
    tasks: Sequence[Task],
    n_threads: int,
    on_done: Callable[[Task], object],
) -> None:
    waiting: queue.SimpleQueue[Task] = queue.SimpleQueue()
    for task in tasks:
        waiting.put(task)
    finished: queue.SimpleQueue[Task | BaseException] = queue.SimpleQueue()
    cancelled = threading.Event()

    def serve() -> None:
        _worker.cancelled = cancelled
        try:
            with single_threaded_blas():
                while not cancelled.is_set():
                    task = waiting.get_nowait()
                    work(task)
                    finished.put(task)
        except queue.Empty:
            pass
        except BaseException as error:
            finished.put(error)

    threads = [threading.Thread(target=serve, daemon=True) for _ in range(n_threads)]
    try:
        for thread in threads:
            thread.start()
        for _ in tasks:
            if isinstance(outcome := finished.get(), BaseException):
                raise outcome
            on_done(outcome)
    finally:
        cancelled.set()
        for thread in threads:
            if thread.is_alive():
                thread.join()

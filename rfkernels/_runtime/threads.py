"""Run tasks on threads, with BLAS held to one thread and Ctrl-C honoured.

The loops release the GIL, so plain threads run them in parallel. Unlike Numba's own pool, these
survive a fork and can be started from several threads at once.
"""

import functools
import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from rfkernels._base.checks import check_integer
from rfkernels._runtime.blas import blas_seat, single_threaded_blas
from rfkernels._runtime.cgroups import cpu_quotas
from rfkernels._runtime.environment import requested_threads

Task = TypeVar("Task")

_cpu_quotas = functools.cache(cpu_quotas)  # Reading them takes longer than a small matrix does.


def thread_count(n_jobs: int | None) -> int:
    """Resolve `n_jobs`: None follows affinity, CPU quota and OMP_NUM_THREADS; -1 is all cores.

    More threads than cores would gain nothing, and each has a workspace.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = cores or 1
    if n_jobs is None:
        return min(cores, requested_threads() or cores, *_cpu_quotas())
    if n_jobs == -1:
        return cores
    return min(check_integer(n_jobs, "n_jobs, unless None or -1,", minimum=1), cores)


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
            with blas_seat():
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
                    with blas_seat():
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

"""Run tasks on threads, with BLAS held to one thread and Ctrl-C honoured.

The loops release the GIL, so plain threads run them in parallel. Unlike Numba's own pool, these
survive a fork and can be started from several threads at once. `filtering` is the thread-safe way
to change the filters of warnings.
"""

import ctypes
import functools
import os
import queue
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import product
from typing import Any, Literal, TypeVar

from rfkernels._base.checks import check_integer
from rfkernels._runtime.limits import cpu_quotas, requested_threads

Task = TypeVar("Task")
_Limits = dict[Any, int]  # The number of threads of each BLAS library.

_UNLIMITED = 2**16
_ALWAYS_ALLOWED = 25  # Every OpenBLAS has 50 buffers at least, and its own threads may hold half.


class _Guard:
    """Holds BLAS to one thread, for any number of overlapping users.

    Most libraries have one limit for the process, which only the last user may restore. Some (MKL,
    builds on OpenMP) have one a thread, which each user must set and restore for itself. They
    are recognised by being unlimited when a second user arrives.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.users = 0
        self.to_restore: _Limits = {}
        self.per_thread: set[Any] = set()
        self.seats: threading.Semaphore | None = None
        self.seated = threading.local()

    def acquire(self) -> _Limits:
        with self.lock:
            found = {blas: count for blas in _libraries() if (count := blas.num_threads) != 1}
            if self.users:  # In a library known to have one limit, a caller has changed it.
                self.per_thread.update(blas for blas in found if not _has_one_pool(blas))
            self.to_restore |= found
            self.seats = self.seats or threading.Semaphore(_most_callers())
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
        self.lock, self.users, self.seats = threading.Lock(), 0, None

    def _restore_shared(self) -> None:
        found, self.to_restore = self.to_restore, {}
        # A limit that is no longer 1 was set by a caller meanwhile, and stands.
        shared = found.keys() - self.per_thread
        _set_limits({blas: found[blas] for blas in shared if blas.num_threads == 1})


_guard = _Guard()
_worker = threading.local()
_filters_lock = threading.RLock()  # A user's function, called under it, may come back here.
_cpu_quotas = functools.cache(cpu_quotas)  # Reading them takes longer than a small matrix does.
if hasattr(os, "register_at_fork"):  # A child must not inherit a lock that is held.
    os.register_at_fork(after_in_child=_guard.reset_after_fork)
    os.register_at_fork(before=_filters_lock.acquire, after_in_parent=_filters_lock.release)
    os.register_at_fork(after_in_child=_filters_lock.release)


def _set_limits(limits: _Limits) -> None:
    for blas, count in limits.items():
        # From 3.8 on, threadpoolctl's public setter ignores all threads but the first that used it.
        getattr(blas, "_real_set_num_threads", blas.set_num_threads)(count)


def _has_one_pool(blas: Any) -> bool:
    return getattr(blas, "threading_layer", None) == "pthreads"


@functools.cache
def _libraries() -> list[Any]:
    # SciPy's BLAS, which Numba calls, must be loaded before the controller looks for libraries.
    import scipy.linalg.cython_blas  # noqa: F401
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _most_callers() -> int:
    """The threads that may call BLAS at once. OpenBLAS corrupts its heap with too many."""
    return min([_UNLIMITED, *map(_built_for, _libraries())])


def _built_for(blas: Any) -> int:
    if getattr(blas, "internal_api", None) != "openblas":
        return _UNLIMITED
    for name in product(("", "scipy_"), ["openblas_get_config"], ("", "64_", "_64")):
        if describe := getattr(blas.dynlib, "".join(name), None):
            describe.restype = ctypes.c_char_p
            if found := re.search(rb"MAX_THREADS=(\d+)", describe()):
                return max(int(found[1]), _ALWAYS_ALLOWED)
    return _ALWAYS_ALLOWED


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    found = _guard.acquire()
    try:
        yield
    finally:
        _guard.release(found)


def blas_threads(n_jobs: int | None) -> AbstractContextManager[None]:
    """Hold the linear algebra to one thread if `n_jobs` is."""
    return single_threaded_blas() if thread_count(n_jobs) == 1 else nullcontext()


@contextmanager
def blas_seat() -> Iterator[None]:
    """Inside `single_threaded_blas`, wait until BLAS has room for one more caller."""
    if _guard.seats is None or getattr(_guard.seated, "already", False):
        yield
        return
    with _guard.seats:
        _guard.seated.already = True
        try:
            yield
        finally:
            _guard.seated.already = False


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


@contextmanager
def filtering(
    action: Literal["ignore", "always"], category: type[Warning] = Warning
) -> Iterator[None]:
    """`warnings.catch_warnings` under a lock, since two that overlap restore wrong filters."""
    with _filters_lock, warnings.catch_warnings(action=action, category=category):
        yield

"""Keep BLAS within its means while our own threads call it."""

import ctypes
import functools
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

_Limits = dict[Any, int]  # The number of threads of each BLAS library.

_UNLIMITED = 2**16
_ALWAYS_ALLOWED = 25  # Every OpenBLAS has 50 buffers at least, and its own threads may hold half.


class _Guard:
    """Holds BLAS to one thread, for any number of overlapping users.

    Most libraries have one limit for the process, which only the last user may restore. Some (MKL,
    builds on OpenMP) have one a thread, which each user must set and restore for itself. They
    give themselves away by being unlimited when a second user arrives.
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
    """OpenBLAS has buffers for the threads it was built for. More callers corrupt its heap."""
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


_guard = _Guard()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_guard.reset_after_fork)


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    found = _guard.acquire()
    try:
        yield
    finally:
        _guard.release(found)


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

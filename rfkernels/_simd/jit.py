"""The one place that sets Numba's options."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

# Numba's cache watches only the file of the function it holds, not the files of its callees.
# Naming each entry after all the sources that hold loops keeps stale machine code out.
_PACKAGE = Path(__file__).parents[1]
_SOURCES = sorted([*_PACKAGE.glob("_simd/*.py"), *_PACKAGE.glob("_kernels/**/*.py")])
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]


def jit(function: Function, *, named_after: Callable[..., object] | None = None) -> Function:
    """Compile an entry point on first use: without the GIL, and cached where a folder allows.

    The cache tells the closures of one function apart only by what they are `named_after`.
    """
    function.__qualname__ = f"{(named_after or function).__qualname__}_{_DIGEST}"
    try:
        compiled = numba.njit(function, nogil=True, error_model="numpy", cache=True)
    except RuntimeError:  # No folder is writable.
        compiled = numba.njit(function, nogil=True, error_model="numpy")
    # A full disk or quota costs the cache, not the call.
    compiled._cache.save_overload = _ignoring_disk_errors()(compiled._cache.save_overload)
    return cast(Function, compiled)


@contextmanager
def _ignoring_disk_errors() -> Iterator[None]:
    with suppress(OSError):
        yield


def inlined(function: Function) -> Function:
    """Mark a piece of a loop. It may not allocate, so its arrays need no reference counts."""
    register_jitable(forceinline=True, error_model="numpy", _nrt=False)(function)
    return function

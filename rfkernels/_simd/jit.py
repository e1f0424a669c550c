"""The one place that sets Numba's options."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import cpu
from numba.extending import register_jitable

from rfkernels._simd.cache import enable_checked_cache

Function = TypeVar("Function", bound=Callable[..., Any])

# Numba's cache watches only the file of the function it holds, not the files of its callees.
# Naming each entry after all the sources that hold loops keeps stale machine code out.
_PACKAGE = Path(__file__).parents[1]
_SOURCES = sorted([*_PACKAGE.glob("_simd/*.py"), *_PACKAGE.glob("_kernels/**/*.py")])
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]
# A private option, without which the loops are only slower.
_UNCOUNTED = {"_nrt": False} if hasattr(getattr(cpu, "CPUTargetOptions", None), "_nrt") else {}


def jit(function: Function, *, named_after: Callable[..., object] | None = None) -> Function:
    """Compile an entry point on first use: without the GIL, and cached where a folder allows.

    The cache tells the closures of one function apart only by what they are `named_after`.
    """
    function.__qualname__ = f"{(named_after or function).__qualname__}_{_DIGEST}"
    compiled = numba.njit(function, nogil=True, error_model="numpy")
    enable_checked_cache(compiled)
    return cast(Function, compiled)


def inlined(function: Function) -> Function:
    """Mark a piece of a loop. It may not allocate, so its arrays need no reference counts."""
    register_jitable(forceinline=True, error_model="numpy", **_UNCOUNTED)(function)
    return function

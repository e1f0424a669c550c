"""Refuse work that cannot fit in memory before the operating system kills it."""

import math
from contextlib import suppress

import numpy as np
from numpy.typing import DTypeLike

from rfkernels._base.checks import RealArray
from rfkernels._base.messages import compose
from rfkernels._runtime.limits import memory_left

# Asking the system costs more than a small allocation does.
_ALWAYS_FITS = 2**16


def available_bytes() -> int:
    """The memory this process can still take, as far as the system tells."""
    return min([_free_bytes(), *memory_left()])


def _free_bytes() -> int:
    import psutil  # Small matrices never ask, and need not wait for it.

    free = [psutil.virtual_memory().available]
    with suppress(ImportError):  # Windows has no such limits.
        import resource

        for limit, usage in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
            if (most := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:  # As by ulimit.
                free.append(most - getattr(psutil.Process().memory_info(), usage, 0))
    return max(int(min(free)), 0)


def format_bytes(n_bytes: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB", "TB"):
        if n_bytes < 999.5:
            return f"{n_bytes:.3g} {unit}"
        n_bytes /= 1000
    return f"{n_bytes:.3g} PB"


def format_shape(shape: tuple[int, ...]) -> str:
    return " x ".join(f"{length:,}" for length in shape)


def require_memory(n_bytes: float, what: str, remedy: str) -> None:
    """Raise a MemoryError, giving the size and the way out, unless `n_bytes` are available."""
    if n_bytes > _ALWAYS_FITS and n_bytes > (available := available_bytes()):
        template = "{} needs {} of memory, but only {} is available. {}"
        sizes = format_bytes(n_bytes), format_bytes(available)
        raise MemoryError(compose(template, what, *sizes, remedy))


def allocate(shape: tuple[int, ...], what: str, remedy: str, dtype: DTypeLike = float) -> RealArray:
    """An empty array, or a MemoryError that calls it `what`."""
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    require_memory(n_bytes, f"A {format_shape(shape)} {what}", remedy)
    return np.empty(shape, dtype)

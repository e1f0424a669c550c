"""Refuse work that cannot fit in memory before the operating system kills it."""

import os
import sys
from pathlib import Path

from rfkernels._cgroups import memory_left

# Asking the system costs more than a small allocation does.
_ALWAYS_FITS = 2**16


def available_bytes() -> int:
    """The memory this process can still take, as far as the system tells."""
    return min([_free_bytes(), *memory_left()])


def _free_bytes() -> int:
    try:
        report = Path("/proc/meminfo").read_text()
        return int(report.partition("MemAvailable:")[2].split()[0]) * 1024
    except (OSError, IndexError):
        pass
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return sys.maxsize


def format_bytes(n_bytes: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB", "TB"):
        if n_bytes < 999.5:
            return f"{n_bytes:.3g} {unit}"
        n_bytes /= 1000
    return f"{n_bytes:.3g} PB"


def require_memory(n_bytes: float, what: str, remedy: str) -> None:
    """Raise a MemoryError, giving the size and the way out, unless `n_bytes` are available."""
    if n_bytes > _ALWAYS_FITS and n_bytes > (available := available_bytes()):
        raise MemoryError(
            f"{what} needs {format_bytes(n_bytes)} of memory, "
            f"but only {format_bytes(available)} is available. {remedy}"
        )

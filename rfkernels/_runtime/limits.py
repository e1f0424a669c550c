"""Limits on threads and memory, from OMP_NUM_THREADS and from Linux control groups."""

import functools
import math
import os
import sys
from contextlib import suppress
from pathlib import Path

_MEMBERSHIP = Path("/proc/self/cgroup")
_ROOT = Path("/sys/fs/cgroup")
# Shared memory, as in /dev/shm, is listed among the cached files but cannot be dropped.
_NOT_RECLAIMED = (("anon", "shmem"), ("total_rss", "total_shmem"))  # In versions 2 and 1.


def cpu_quotas() -> list[int]:
    """The number of cores allowed by each group that limits this process."""
    quotas = []
    for folder in _groups("cpu"):
        words = _read(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():  # No limit reads "max" or "-1".
            quotas.append(math.ceil(int(words[0]) / int(words[1])))
    return quotas


def memory_left() -> list[int]:
    """The bytes left in each group that limits this process, counting cached files as free."""
    left = []
    for folder in _groups("memory"):
        limit = _read(folder, "memory.max", "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _read(folder, "memory.stat")
            usage = dict(zip(words[::2], words[1::2], strict=False))
            held = sum(int(usage.get(kind, 0)) for kind in _NOT_RECLAIMED["anon" not in usage])
            left.append(max(int(limit[0]) - held, 0))
    return left


@functools.cache
def _groups(controller: str) -> list[Path]:
    """This process's group and those above it, under either version of the interface."""
    folders = []
    for line in _read(_MEMBERSHIP.parent, _MEMBERSHIP.name):
        controllers, _, path = line.partition(":")[2].partition(":")
        if path and (not controllers or controller in controllers.split(",")):
            top = _ROOT / controller if controllers else _ROOT
            group = Path(path.lstrip("/"))
            folders += [top / each for each in (group, *group.parents)]
    return [folder for folder in folders if folder.is_dir()]


def _read(folder: Path, *names: str) -> list[str]:
    """The words in whichever of these files exist."""
    words = []
    for name in names:
        with suppress(OSError):
            words += (folder / name).read_text(errors="replace").split()
    return words


def requested_threads() -> int | None:
    """The user's OMP_NUM_THREADS, as opposed to the 1 that a Dask ``LocalCluster`` leaves there.

    The package imports this module at once, to see the value from before any cluster.
    """
    global _before_dask
    value = os.environ.get("OMP_NUM_THREADS", "")
    # Dask always sets this other variable along with it.
    is_dask_s = "distributed.nanny" in sys.modules and "MALLOC_TRIM_THRESHOLD_" in os.environ
    if not (is_dask_s and value == "1"):
        _before_dask = value
    elif _before_dask is None:  # What the process started with. In a worker, that is Dask's 1.
        import psutil

        _before_dask = psutil.Process().environ().get("OMP_NUM_THREADS", "")
    first = _before_dask.partition(",")[0].strip()
    return int(first) if first.isdecimal() and int(first) > 0 else None


_before_dask: str | None = None
requested_threads()

"""Limits set through Linux control groups, by containers and by batch schedulers such as Slurm."""

import functools
import math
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
        try:
            words += (folder / name).read_text(errors="replace").split()
        except OSError:
            continue
    return words

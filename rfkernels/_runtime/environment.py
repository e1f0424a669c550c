"""The thread limit that the user's environment sets, as opposed to the one that Dask leaves in it.

A ``LocalCluster`` puts OMP_NUM_THREADS=1 into this process's environment for its workers to
inherit, and never takes it out. The package imports this module at once, to see what came before.
"""

import os
import sys


def requested_threads() -> int | None:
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

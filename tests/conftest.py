import os

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from threadpoolctl import threadpool_limits

# The default profile is quick and repeatable. HYPOTHESIS_PROFILE=search hunts for new failures.
_common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=25, derandomize=True, **_common)
settings.register_profile("search", max_examples=2000, print_blob=True, **_common)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

os.environ.setdefault("MPLBACKEND", "Agg")


@pytest.fixture
def pairs_share(monkeypatch):
    """Even two kernels share their dot products."""
    monkeypatch.setattr("rfkernels._kernels.several._LEAST_SAVING", 1)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True, scope="module")
def one_blas_thread(request):
    """On small matrices, beside other test processes, BLAS's threads mostly wait for a core."""
    if request.path.parent.name in ("runtime", "gram", "simd"):  # These look at threads.
        yield
        return
    import scipy.linalg  # noqa: F401  Its BLAS must be loaded before it can be limited.

    with threadpool_limits(1, "blas"):
        yield

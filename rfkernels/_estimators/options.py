"""An estimator's arguments on how to solve, and the solver that follows from them."""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

from numpy.random import RandomState

from rfkernels._base.checks import FloatArray, check_choice, check_count, check_real
from rfkernels._base.precomputed import is_precomputed
from rfkernels._estimators.inputs import read_random_state
from rfkernels._io.files import PathLike
from rfkernels._runtime import memory
from rfkernels._runtime.threads import single_threaded_blas, thread_count
from rfkernels._solvers.arrays import LARGEST_EIGH

_LARGEST_AUTO_DIRECT = 20_000
_DIRECT_MATRICES = {"direct": 3, "primal": 5}  # Square arrays held at the peak.


@dataclass(frozen=True)
class Options:
    """An estimator's checked arguments on how to solve."""

    solver: str
    rank: int | None
    tol: float
    max_iter: int | None
    rng: RandomState
    n_jobs: int | None
    cache_dir: PathLike | None
    client: Any
    gram: FloatArray | None = None  # The kernel's matrix, if a search has computed it.

    @classmethod
    def of(cls, model: Any) -> Self:
        solver = check_choice(model.solver, "solver", ("auto", "direct", "cg", "nystrom"))
        rank = check_count(model.rank, "rank")
        max_iter = check_count(model.max_iter, "max_iter")
        tol = check_real(model.tol, "tol", minimum=0, exclusive=True)
        thread_count(model.n_jobs)
        _check_storage(model, solver)
        rng = read_random_state(model.random_state)
        return cls(solver, rank, tol, max_iter, rng, model.n_jobs, model.cache_dir, model.client)

    def solver_for(self, n: int, n_features: int | None) -> str:
        if self.solver in ("cg", "nystrom"):
            return self.solver
        solver, size = "direct", n
        # The intercept counts as a feature: with n of them the fit would interpolate.
        if n_features is not None and n_features + 1 < n:
            solver, size = "primal", n_features
        if self.solver == "auto" and (
            self.client is not None
            or (self.cache_dir is not None and solver == "direct")
            or size > _LARGEST_AUTO_DIRECT
            or _direct_bytes(solver, size) > memory.available_bytes()
        ):
            return "cg"
        require_direct(solver, size)
        return solver


def blas_threads(n_jobs: int | None) -> AbstractContextManager[None]:
    return single_threaded_blas() if thread_count(n_jobs) == 1 else nullcontext()


def require_direct(solver: str, size: int) -> None:
    what = f"The direct solver, on {size:,} {'features' if solver == 'primal' else 'samples'},"
    remedy = 'Use solver="cg", with cache_dir if need be, or solver="nystrom".'
    needed = _direct_bytes(solver, size)
    if size > LARGEST_EIGH:
        raise MemoryError(
            f"{what} needs {memory.format_bytes(needed)} and is past LAPACK's limit of "
            f"{LARGEST_EIGH:,}. {remedy}"
        )
    memory.require_memory(needed, what, remedy)


def _direct_bytes(solver: str, size: int) -> int:
    return 8 * _DIRECT_MATRICES[solver] * size**2


def _check_storage(model: Any, solver: str) -> None:
    if not (model.cache_dir is None or isinstance(model.cache_dir, str | os.PathLike)):
        raise ValueError(f"cache_dir must be a path or None, got {model.cache_dir!r}.")
    if model.client is None:
        return
    if solver == "direct":
        raise ValueError('The direct solver cannot use a client. Set solver="cg" or "nystrom".')
    if is_precomputed(model.kernel):
        raise ValueError("A precomputed matrix is solved where it is, so client must be None.")
    if model.cache_dir is not None:
        raise ValueError("Set client or cache_dir, not both: a cluster keeps its own blocks.")

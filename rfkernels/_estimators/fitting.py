"""Choose a solver, give it the Gram matrix in the form it needs, and run it."""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.random import RandomState

from rfkernels._base.checks import (
    FloatArray,
    RealArray,
    check_choice,
    check_count,
    check_real,
)
from rfkernels._base.parts import Selection
from rfkernels._estimators.diagnostics import FOR_PRECOMPUTED, warn_if_degenerate
from rfkernels._estimators.inputs import is_precomputed, read_random_state
from rfkernels._estimators.reference import Reference, feature_blocks
from rfkernels._gram.batch import Features
from rfkernels._gram.cluster import ClusterOperator
from rfkernels._gram.local import LocalOperator
from rfkernels._io.files import PathLike
from rfkernels._runtime import memory
from rfkernels._runtime.threads import single_threaded_blas, thread_count
from rfkernels._solvers.cg import preconditioner_rank, solve_cg
from rfkernels._solvers.direct import solve_direct
from rfkernels._solvers.matrix import MatrixOperator
from rfkernels._solvers.nystrom import solve_nystrom
from rfkernels._solvers.operator import Operator
from rfkernels._solvers.primal import FeatureStream, solve_primal
from rfkernels._solvers.problem import Problem, Solution

Data = Reference | RealArray  # Sequences with their kernel, or a precomputed matrix.

_LARGEST_AUTO_DIRECT = 20_000
_LARGEST_DIRECT = 32_766  # Beyond it the eigensolver's workspace size overflows 32 bits.
_DIRECT_MATRICES = {"direct": 3, "primal": 5}  # Square arrays held at the peak.
_MOST_FEATURE_COEFS = 2**24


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


def solve(data: Data, problem: Problem, options: Options) -> tuple[str, Solution]:
    """Return the name of the solver that ran, and its solution."""
    # Solvers would cope with a large mean, but lose digits to it.
    mean = np.average(problem.targets, axis=0, weights=problem.weights) * problem.fit_intercept
    problem = replace(problem, targets=problem.targets - mean)
    solver = _choose(data, int(np.count_nonzero(problem.weights)), options)
    with blas_threads(options.n_jobs), _operator(data, options) as operator:
        solution = _run(solver, data, operator, problem, options)
        if solution.feature_coef is None:
            solution = replace(solution, feature_coef=_feature_coef(data, solution, options.n_jobs))
    return solver, replace(solution, intercept=solution.intercept + mean)


def blas_threads(n_jobs: int | None) -> AbstractContextManager[None]:
    return single_threaded_blas() if thread_count(n_jobs) == 1 else nullcontext()


def require_direct(solver: str, size: int) -> None:
    what = f"The direct solver, on {size:,} {'features' if solver == 'primal' else 'samples'},"
    remedy = 'Use solver="cg", with cache_dir if need be, or solver="nystrom".'
    needed = _direct_bytes(solver, size)
    if size > _LARGEST_DIRECT:
        raise MemoryError(
            f"{what} needs {memory.format_bytes(needed)} and is past LAPACK's limit of "
            f"{_LARGEST_DIRECT:,}. {remedy}"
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


def _choose(data: Data, n: int, options: Options) -> str:
    if options.solver in ("cg", "nystrom"):
        return options.solver
    solver, size = "direct", n
    # The intercept counts as a feature: with n of them the fit would interpolate.
    if (features := features_of(data)) is not None and features.shape[1] + 1 < n:
        solver, size = "primal", features.shape[1]
    if options.solver == "auto" and (
        options.client is not None
        or (options.cache_dir is not None and solver == "direct")
        or size > _LARGEST_AUTO_DIRECT
        or _direct_bytes(solver, size) > memory.available_bytes()
    ):
        return "cg"
    require_direct(solver, size)
    return solver


def _operator(data: Data, options: Options) -> AbstractContextManager[Operator]:
    if not isinstance(data, Reference):
        return nullcontext(MatrixOperator(data))
    if options.client is None:
        source = data.kernel, data.sequences
        return nullcontext(LocalOperator(data.batch, options.n_jobs, options.cache_dir, source))
    return ClusterOperator(options.client, data.batch)


def _run(
    solver: str, data: Data, operator: Operator, problem: Problem, options: Options
) -> Solution:
    rows = np.flatnonzero(problem.weights)
    advice = data.batch.advice if isinstance(data, Reference) else FOR_PRECOMPUTED
    if solver == "direct":
        matrix = operator.block(rows, rows)
        warn_if_degenerate(MatrixOperator(matrix), np.arange(len(rows)), advice)
        return solve_direct(matrix, problem)
    if solver == "cg":
        rank = preconditioner_rank(len(operator), options.rank)
        memory.require_memory(
            8 * rank * (len(operator) + 5 * rank), f"A rank-{rank:,} preconditioner", "Lower rank."
        )
        stored = operator.store()
        warn_if_degenerate(stored, rows, advice)
        return solve_cg(stored, problem, rank, options.tol, options.max_iter, options.rng)
    warn_if_degenerate(operator, rows, advice)
    if solver == "nystrom":
        return solve_nystrom(operator, problem, options.rank, options.rng)
    return solve_primal(*feature_stream(data, options.n_jobs), problem)


def features_of(data: Data, rows: Selection = slice(None)) -> Features | None:
    if isinstance(data, Reference) and data.batch.features is not None:
        return data.batch[rows].features
    return None


def feature_stream(data: Data, n_jobs: int | None) -> tuple[FeatureStream, int]:
    """A finite kernel's features as the primal solver takes them, and their number."""
    features = features_of(data)
    assert features is not None
    return partial(feature_blocks, features, n_jobs), features.shape[1]


def _feature_coef(data: Data, solution: Solution, n_jobs: int | None) -> FloatArray | None:
    """A finite model's weights, with which a prediction needs no training features."""
    features = features_of(data, solution.support)
    if features is None or features.shape[1] * solution.coef.shape[1] > _MOST_FEATURE_COEFS:
        return None
    feature_coef = np.zeros((features.shape[1], solution.coef.shape[1]))
    for part, rows in feature_blocks(features, n_jobs):
        feature_coef += rows.T @ solution.coef[part]
    return feature_coef

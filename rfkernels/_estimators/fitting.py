"""Pick a solver, give it the ridge problem and the Gram matrix in the form it needs, and run it."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.random import RandomState

from rfkernels._base.checks import (
    FloatArray,
    IntArray,
    RealArray,
    check_choice,
    check_count,
    check_real,
    is_precomputed,
    must_be,
)
from rfkernels._base.samples import gathering_order
from rfkernels._estimators.fitted import TrainingSet, direct_bytes, require_direct
from rfkernels._estimators.inputs import read_random_state
from rfkernels._estimators.review import Report, review_matrix
from rfkernels._gram.cluster import ClusterOperator
from rfkernels._gram.local import LocalOperator
from rfkernels._gram.matrix import transposed_times
from rfkernels._io.files import PathLike
from rfkernels._kernels.base import identity_of
from rfkernels._runtime import memory
from rfkernels._runtime.memory import require_memory
from rfkernels._runtime.threads import blas_threads, thread_count
from rfkernels._solvers.arrays import capped
from rfkernels._solvers.cg import preconditioner_rank, solve_cg
from rfkernels._solvers.direct import solve_direct
from rfkernels._solvers.held_out import HeldOut
from rfkernels._solvers.nystrom import solve_nystrom
from rfkernels._solvers.operator import Entries, MatrixOperator, Operator
from rfkernels._solvers.primal import solve_primal
from rfkernels._solvers.problem import Problem, Solution, Task
from rfkernels.exceptions import InputError, ParameterError

Data = TrainingSet | RealArray  # Sequences with their kernel, or a precomputed matrix.
Outcome = tuple[Solution, HeldOut | None]  # The second has centred targets, in the first's unit.

_LARGEST_AUTO_DIRECT = 20_000
_MOST_FEATURE_COEFS = 2**24
_SMALLEST_PLAIN_TARGET = 1e-40  # Below it, squared norms and errors could underflow.
_WIDEST_SPAN_OF_TARGETS = 1e80


@dataclass(frozen=True)
class Options:
    """An estimator's solver settings, checked."""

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
        if not (model.cache_dir is None or isinstance(model.cache_dir, str | os.PathLike)):
            raise must_be("cache_dir", "a path or None", model.cache_dir)
        if model.client is not None:
            _check_client(model)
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
            or direct_bytes(solver, size) > memory.available_bytes()
        ):
            return "cg"
        require_direct(solver, size)
        return solver


def _check_client(model: Any) -> None:
    if model.solver == "direct":
        raise ParameterError('The direct solver cannot use a client. Set solver="cg" or "nystrom".')
    if is_precomputed(model.kernel):
        raise ParameterError("A precomputed matrix is solved where it is, so client must be None.")
    if model.cache_dir is not None:
        raise ParameterError("Set client or cache_dir, not both: a cluster keeps its own blocks.")


def class_numbers(targets: FloatArray) -> IntArray:
    """Each sample's class, from a classifier's targets. Two classes have one column."""
    return np.asarray(targets.argmax(axis=1) + (targets.max(axis=1) < 0))


def solver_for(data: Data, task: Task, options: Options) -> str:
    n_features = None
    if isinstance(data, TrainingSet) and data.kernel.traits.finite and options.gram is None:
        n_features = data.batch.features.shape[1]
    return options.solver_for(int(np.count_nonzero(task.weights)), n_features)


def solve(solver: str, data: Data, task: Task, options: Options, report: Report | None) -> Outcome:
    """Fit. Without `report`, the Gram matrix is not reviewed."""
    order = gathering_order(data.samples) if isinstance(data, TrainingSet) else None
    if not isinstance(data, TrainingSet) or order is None or options.gram is not None:
        return _solve_in_order(solver, data, task, options, report)
    # Solvers take runs of rows, and tokens share work only with those of their own sequence.
    data, task = data.subset(order), task.of_rows(order)
    solution, held = _solve_in_order(solver, data, task, options, report)
    support = order[solution.support]
    rising = np.argsort(support)
    solution = replace(solution, support=support[rising], coef=solution.coef[rising])
    return solution, held and held._replace(rows=order[held.rows])


def _solve_in_order(
    solver: str, data: Data, task: Task, options: Options, report: Report | None
) -> Outcome:
    rows = np.flatnonzero(task.weights) if solver == "direct" else np.arange(len(data))
    own = task.of_rows(rows)
    # Solvers would cope with a large mean, but lose digits to it.
    mean = np.average(own.targets, axis=0, weights=capped(own.weights)) * task.fit_intercept
    unit = _unit_of((own.targets - mean)[own.weights > 0])
    own = replace(own, targets=(own.targets - mean) / unit)
    with blas_threads(options.n_jobs), _operator(data, options) as operator:
        entries, solver_call = _set_up(solver, data, operator, rows, options)
        problem = Problem(**vars(own), diagonal=entries.diagonal())
        if report:
            advice = data.batch.advice if isinstance(data, TrainingSet) else None
            review_matrix(entries, advice, report, np.flatnonzero(own.weights))
        solution = solver_call(problem)
        solution = replace(solution, support=rows[solution.support])
        feature_coef = solution.feature_coef
        if feature_coef is None and isinstance(data, TrainingSet) and options.gram is None:
            feature_coef = _feature_coef(data, solution, options.n_jobs)

    held = None if solution.left_out is None else HeldOut.of(problem, solution.left_out, rows)
    if (log_likelihood := solution.log_likelihood) is not None:
        log_likelihood -= solution.coef.size * float(np.log(unit))
    solution = replace(
        solution,
        coef=solution.coef * unit,
        intercept=solution.intercept * unit + mean,
        feature_coef=None if feature_coef is None else feature_coef * unit,
        log_likelihood=log_likelihood,
        left_out=None,
        unit=unit,
    )
    return solution, held


def _unit_of(targets: FloatArray) -> float:
    """What to divide the targets by, so that their squares do not underflow."""
    sizes = np.abs(targets).max(axis=0)
    if (lost := (sizes > 0) & (sizes < sizes.max() / _WIDEST_SPAN_OF_TARGETS)).any():
        fault = f"is so much smaller than target {sizes.argmax()} that its digits would be lost"
        raise InputError(f"Target {lost.argmax()} of y {fault}. Rescale it.", argument="y")
    return float(sizes.max()) if 0 < sizes.max() < _SMALLEST_PLAIN_TARGET else 1.0


def _operator(data: Data, options: Options) -> AbstractContextManager[Operator]:
    if not isinstance(data, TrainingSet):
        return nullcontext(MatrixOperator(data))
    if options.gram is not None:
        return nullcontext(MatrixOperator(options.gram))
    if options.client is None:
        source = *identity_of(data.kernel), data.samples
        return nullcontext(LocalOperator(data.batch, options.n_jobs, options.cache_dir, source))
    return ClusterOperator(options.client, data.batch)


def _set_up(
    solver: str, data: Data, operator: Operator, rows: IntArray, options: Options
) -> tuple[Entries, Callable[[Problem], Solution]]:
    """Evaluate what `solver` needs of the matrix of `rows`. Return that, and the solver's call."""
    if solver == "direct":
        matrix = operator.block(rows, rows)
        return MatrixOperator(matrix), partial(solve_direct, matrix)
    if solver == "cg":
        rank = preconditioner_rank(len(operator), options.rank)
        needed = 8 * rank * (len(operator) + 5 * rank)
        require_memory(needed, f"A rank-{rank:,} preconditioner", "Lower rank.")
        stored, limits = operator.store(), (options.tol, options.max_iter)
        return stored, lambda problem: solve_cg(stored, problem, rank, *limits, options.rng)
    if solver == "nystrom":
        return operator, partial(solve_nystrom, operator, rank=options.rank, rng=options.rng)
    assert isinstance(data, TrainingSet)
    return operator, partial(solve_primal, data.design(options.n_jobs))


def _feature_coef(data: TrainingSet, solution: Solution, n_jobs: int | None) -> FloatArray | None:
    """A finite model's weights, with which a prediction needs no training features."""
    if not data.kernel.traits.finite:
        return None
    features = data.batch[solution.support].features
    if features.shape[1] * solution.coef.shape[1] > _MOST_FEATURE_COEFS:
        return None
    return transposed_times(features, solution.coef, n_jobs)

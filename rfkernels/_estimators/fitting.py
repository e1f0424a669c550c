"""Pick a solver, give it the ridge problem and the Gram matrix in the form it needs, and run it."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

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
from rfkernels._estimators.review import Review
from rfkernels._gram.cluster import ClusterOperator
from rfkernels._gram.local import LocalOperator
from rfkernels._gram.matrix import transposed_times
from rfkernels._io.files import PathLike
from rfkernels._kernels.base import identity_of
from rfkernels._runtime import memory
from rfkernels._runtime.memory import require_memory
from rfkernels._runtime.threads import single_threaded_blas, thread_count
from rfkernels._solvers.cg import preconditioner_rank, solve_cg
from rfkernels._solvers.direct import solve_direct
from rfkernels._solvers.nystrom import solve_nystrom
from rfkernels._solvers.operator import Entries, MatrixOperator, Operator
from rfkernels._solvers.primal import solve_primal
from rfkernels._solvers.problem import Problem, Solution
from rfkernels.exceptions import InputError, ParameterError, UnsupportedError

Data = TrainingSet | RealArray  # Sequences with their kernel, or a precomputed matrix.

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


def blas_threads(n_jobs: int | None) -> AbstractContextManager[None]:
    return single_threaded_blas() if thread_count(n_jobs) == 1 else nullcontext()


def _check_client(model: Any) -> None:
    if model.solver == "direct":
        raise ParameterError('The direct solver cannot use a client. Set solver="cg" or "nystrom".')
    if is_precomputed(model.kernel):
        raise ParameterError("A precomputed matrix is solved where it is, so client must be None.")
    if model.cache_dir is not None:
        raise ParameterError("Set client or cache_dir, not both: a cluster keeps its own blocks.")


class Task(NamedTuple):
    """The targets, weights and ridges of a fit, before the Gram matrix makes them a `Problem`."""

    targets: FloatArray
    weights: FloatArray
    fit_intercept: bool
    alpha: FloatArray | None
    alphas: FloatArray | None
    groups: IntArray | None
    keeps_left_out: bool = False

    def of_rows(self, rows: IntArray) -> "Task":
        groups = None if self.groups is None else self.groups[rows]
        return self._replace(targets=self.targets[rows], weights=self.weights[rows], groups=groups)


class Outcome(NamedTuple):
    """A solution, with the solver that found it."""

    solver: str
    solution: Solution
    # The left-out error of every sample, where those that were not scored count as predicted by
    # the mean, unless they did better. So a kernel gains nothing from samples it cannot handle.
    comparable_error: float


def solve(data: Data, task: Task, options: Options, review: Review) -> Outcome:
    order = gathering_order(data.samples) if isinstance(data, TrainingSet) else None
    if not isinstance(data, TrainingSet) or order is None or options.gram is not None:
        return _solve_in_order(data, task, options, review)
    # Solvers take runs of rows, and tokens share work only with those of their own sequence.
    data, task = data.subset(order), task.of_rows(order)
    outcome = _solve_in_order(data, task, options, replace(review, training=data, numbers=order))
    support, coef = order[outcome.solution.support], outcome.solution.coef
    rising = np.argsort(support)
    solution = replace(outcome.solution, support=support[rising], coef=coef[rising])
    if solution.left_out is not None:
        solution = replace(solution, left_out=solution.left_out[rising])
    return outcome._replace(solution=solution)


def _solve_in_order(data: Data, task: Task, options: Options, review: Review) -> Outcome:
    n_features = None
    if isinstance(data, TrainingSet) and data.kernel.traits.finite and options.gram is None:
        n_features = data.batch.features.shape[1]
    solver = options.solver_for(int(np.count_nonzero(task.weights)), n_features)
    if task.keeps_left_out and solver in ("cg", "nystrom"):
        raise UnsupportedError(
            f'probability=True needs the leave-one-out scores of solver="direct", but this fit '
            f'takes "{solver}". Use scikit-learn\'s CalibratedClassifierCV instead.'
        )
    with blas_threads(options.n_jobs), _operator(data, options) as operator:
        problem, solver_call = _set_up(solver, data, operator, task, options, review)
        # Solvers would cope with a large mean, but lose digits to it.
        weights = problem.weights * problem.scored
        mean = np.average(problem.targets, axis=0, weights=weights) * task.fit_intercept
        unit = _unit_of((problem.targets - mean)[problem.scored])
        problem = replace(problem, targets=(problem.targets - mean) / unit)
        solution = solver_call(problem)
        feature_coef = solution.feature_coef
        if feature_coef is None and isinstance(data, TrainingSet) and n_features is not None:
            feature_coef = _feature_coef(data, solution, options.n_jobs)
    review.solution(problem, solution, grouped=task.groups is not None)

    shares = problem.weights / problem.weights.sum()
    unscored = (shares * ~problem.scored) @ np.mean(problem.targets**2, axis=1)
    if (left_out := solution.left_out) is not None:
        apart = ~problem.scored[problem.weights > 0]
        with np.errstate(over="ignore"):
            squares = np.mean(left_out[apart] ** 2, axis=1)
        unscored = np.fmin(unscored, shares[problem.weights > 0][apart] @ squares)
        left_out = np.where(apart[:, np.newaxis], np.nan, left_out) if task.keeps_left_out else None
    comparable = (shares @ problem.scored) * (solution.loo_error or 0.0) + unscored
    if (log_likelihood := solution.log_likelihood) is not None:
        log_likelihood -= solution.coef.size * float(np.log(unit))
    solution = replace(
        solution,
        coef=solution.coef * unit,
        intercept=solution.intercept * unit + mean,
        feature_coef=None if feature_coef is None else feature_coef * unit,
        log_likelihood=log_likelihood,
        left_out=left_out,
        unit=unit,
    )
    return Outcome(solver, solution, float(comparable))


def _unit_of(targets: FloatArray) -> float:
    """What to divide the targets by, so that their squares do not underflow."""
    sizes = np.abs(targets).max(axis=0)
    if (lost := (sizes > 0) & (sizes < sizes.max() / _WIDEST_SPAN_OF_TARGETS)).any():
        raise InputError(
            f"Target {lost.argmax()} of y is so much smaller than target {sizes.argmax()} that "
            "its digits would be lost. Rescale it.",
            argument="y",
        )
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
    solver: str, data: Data, operator: Operator, task: Task, options: Options, review: Review
) -> tuple[Problem, Callable[[Problem], Solution]]:
    """Evaluate what `solver` needs of the matrix. Return the problem, and what solves it."""
    if solver == "direct":
        rows = np.flatnonzero(task.weights)
        matrix = operator.block(rows, rows)
        as_given = data if isinstance(data, np.ndarray) and len(rows) == len(data) else matrix
        problem = _problem(task, rows, MatrixOperator(as_given), review, leaves_out=True)
        return problem, lambda problem: replace(solve_direct(matrix, problem), support=rows)

    rows = np.arange(len(operator))
    if solver == "cg":
        rank = preconditioner_rank(len(operator), options.rank)
        needed = 8 * rank * (len(operator) + 5 * rank)
        require_memory(needed, f"A rank-{rank:,} preconditioner", "Lower rank.")
        stored, limits = operator.store(), (options.tol, options.max_iter)
        problem = _problem(task, rows, stored, review, leaves_out=task.alpha is None)
        return problem, lambda problem: solve_cg(stored, problem, rank, *limits, options.rng)
    if solver == "nystrom":
        problem = _problem(task, rows, operator, review, leaves_out=task.alpha is None)
        return problem, partial(solve_nystrom, operator, rank=options.rank, rng=options.rng)
    assert isinstance(data, TrainingSet)
    problem = _problem(task, rows, operator, review, leaves_out=True)
    return problem, partial(solve_primal, data.design(options.n_jobs))


def _problem(
    task: Task, rows: IntArray, entries: Entries, review: Review, leaves_out: bool
) -> Problem:
    """The problem on `rows`, whose Gram matrix `entries` is."""
    diagonal, weights = entries.diagonal(), task.weights[rows]
    scored = review.matrix(entries, diagonal, weights, rows)
    groups = np.arange(len(rows))
    if leaves_out:
        groups = review.groups(task.groups, rows, weights > 0, entries)
    ridges = task.fit_intercept, task.alpha, task.alphas
    keeps_left_out = task.keeps_left_out or not scored.all()
    return Problem(task.targets[rows], weights, *ridges, diagonal, groups, scored, keeps_left_out)


def _feature_coef(data: TrainingSet, solution: Solution, n_jobs: int | None) -> FloatArray | None:
    """A finite model's weights, with which a prediction needs no training features."""
    features = data.batch[solution.support].features
    if features.shape[1] * solution.coef.shape[1] > _MOST_FEATURE_COEFS:
        return None
    return transposed_times(features, solution.coef, n_jobs)

"""The direct solver: exact fits and leave-one-out errors, from a decomposition of the matrix."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from rfkernels._base.checks import FloatArray
from rfkernels._solvers.arrays import column_dots
from rfkernels._solvers.decomposition import Inverse, Inverses
from rfkernels._solvers.problem import (
    Choice,
    Problem,
    Solution,
    by_ridge,
    gaussian_log_likelihood,
    groups_by_size,
    singular,
)

# The descent finds the best ridge of the grid from a few Cholesky factors, guided by an estimate of
# the generalised cross-validation (GCV) error.
_FEWEST_FOR_DESCENT = 2000  # Samples.
_LEAST_SHARE_OF_GROUPS = 0.9  # Among the samples. GCV allows for copies, but for no other groups.
_PROBES, _KRYLOV_STEPS = 4, 16
_MOST_SEPARATE_TARGETS = 16
_RESOLVED = 0.98  # Those steps tell apart eigenvalues down to about a fiftieth of the ridge.
_MOST_TRIED = 8  # Beyond this, one eigendecomposition is cheaper.
_FLAT, _NEAR = 5e-4, 9e-4  # Fractions of the error. A flat tail gains under twice its first step.
_BUMP = 0.01  # The relative rise that separates two local minima.
# GCV assumes equal leverages. If exact errors depart from its shape by these fractions, they are
# unequal, and another local minimum may lie anywhere.
_MISFIT_IF_RESOLVED, _MISFIT = 0.03, 0.01


def solve_direct(matrix: FloatArray, problem: Problem) -> Solution:
    """Solve a problem whose weights are all positive. `matrix` is overwritten."""
    n, t = problem.targets.shape
    inverses, choice = _choose_by_descent(matrix, problem) or _choose(matrix, problem)

    (coef, left_out), is_singular = np.empty((2, n, t)), False
    intercept, squared_norm, energy, log_det = np.zeros((4, t))
    for alpha, columns in by_ridge(choice.alpha):
        inverse = inverses.at(alpha)
        gains, targets = inverse.gains[:, np.newaxis], problem.targets[:, columns]
        projected = inverse.project(targets)
        coordinates = gains * projected
        scaled = inverse.basis @ coordinates
        coef[:, columns] = dual = inverse.scale * scaled
        if problem.fit_intercept:
            residual = inverse.unit @ (inverse.scale * targets) - inverse.unit_image @ scaled
            intercept[columns] = residual / np.sqrt(inverse.total_weight)
        energy[columns] = column_dots(projected, coordinates)
        if inverses.matrix is None:
            squared_norm[columns] = column_dots(inverse.values[:, None] * coordinates, coordinates)
        else:
            # aᵀKa cancels when the ridge is small, and yᵀa less the ridge's share when it is large.
            share = column_dots(alpha * dual / problem.weights[:, np.newaxis], dual)
            squared_norm[columns] = np.where(
                share < energy[columns] / 2,
                energy[columns] - share,
                column_dots(dual, inverses.matrix @ dual),
            )
        log_det[columns], is_singular = inverse.log_determinant(), is_singular or not gains.all()
        left_out[:, columns] = _left_out(inverse, problem, projected)
        del inverse  # So that the next factor can take its memory.

    amplitude = np.maximum(energy, 0) / n
    return Solution(
        np.arange(n),
        coef,
        intercept,
        choice.alpha,
        squared_norm,
        amplitude=amplitude,
        log_likelihood=gaussian_log_likelihood(amplitude, log_det, n),
        left_out=left_out,
        warnings=choice.warnings + (singular(),) * is_singular,
    )


def _inverses(matrix: FloatArray, problem: Problem, alphas: FloatArray) -> Inverses:
    return Inverses(matrix, problem.weights, problem.scaling, problem.fit_intercept, alphas)


def _choose(matrix: FloatArray, problem: Problem) -> tuple[Inverses, Choice]:
    inverses = _inverses(matrix, problem, problem.candidates())
    return inverses, problem.choose(lambda ridges: _errors(inverses, problem, ridges[:, 0]))


def _choose_by_descent(matrix: FloatArray, problem: Problem) -> tuple[Inverses, Choice] | None:
    """Choose the ridge from a few Cholesky factors, if that is safe. `matrix` is not changed."""
    is_default = problem.alpha is None and problem.alphas is None
    if not is_default or len(matrix) < _FEWEST_FOR_DESCENT or problem.scaling.heavy.any():
        return None
    if len(np.unique(problem.groups)) < _LEAST_SHARE_OF_GROUPS * len(matrix):
        return None
    n_choices = 1 if problem.has_classes else problem.targets.shape[1]
    if n_choices > _MOST_SEPARATE_TARGETS:
        return None
    ridges = problem.candidates()[:, 0]
    inverses, errors = _inverses(matrix, problem, ridges[:1]), dict[int, FloatArray]()

    def error_of(target: int, index: int) -> float:
        errors[index] = _errors(inverses, problem, ridges[[index]])[0]
        if errors[index][0] <= min(each[0] for each in errors.values()):
            inverses.keep_last()
        return float(errors[index][target])

    middle = len(ridges) // 2
    error_of(0, middle)
    if not (factor := inverses.at(ridges[middle])).factored:  # The matrix is indefinite.
        return None
    estimates = _estimate_gcv(factor, problem, ridges - ridges[middle])
    del factor  # So that another can take its memory.
    best = []
    for target, gcv in enumerate(estimates):
        known = {index: float(each[target]) for index, each in errors.items()}
        if (index := descend(gcv, known, partial(error_of, target))) is None:
            return None
        best.append(index)
    return inverses, Choice(np.resize(ridges[best], problem.targets.shape[1]))


def _errors(inverses: Inverses, problem: Problem, ridges: FloatArray) -> FloatArray:
    """The `Problem.errors` of each ridge, from leaving out one group at a time."""
    squares = projected = None
    if inverses.matrix is None:  # These are the same for every ridge.
        squares, projected = inverses.at(0.0).basis ** 2, inverses.at(0.0).project(problem.targets)
    errors = []
    for alpha in ridges:
        inverse = inverses.at(alpha)
        own = inverse.project(problem.targets) if projected is None else projected
        errors.append(problem.errors(_left_out(inverse, problem, own, squares)))
        del inverse  # So that the next factor can take its memory.
    return np.array(errors)


def _left_out(
    inverse: Inverse, problem: Problem, projected: FloatArray, squares: FloatArray | None = None
) -> FloatArray:
    n = len(problem.targets)
    if problem.fit_intercept and np.ptp(problem.groups) == 0:  # Nothing is left to fit it to.
        return np.full((n, projected.shape[1]), np.inf)
    return inverse.left_out(projected, groups_by_size(problem.groups, np.arange(n), n), squares)


class GCV(NamedTuple):
    """The generalised cross-validation error of every ridge."""

    errors: FloatArray  # Up to a common factor.
    is_resolved: bool  # Whether they are accurate down to a ridge of 0.


def _estimate_gcv(factor: Inverse, problem: Problem, shifts: FloatArray) -> list[GCV]:
    """For each ridge to choose, the GCV error at the `shifts` from the ridge of the inverse G.

    A ridge larger by s has the inverse G / (1 + s G). That is taken on a Krylov space of the
    targets, and of random probes that give its trace.
    """
    rng, (n, t) = np.random.default_rng(0), problem.targets.shape
    is_sketched = problem.has_classes and t > _PROBES
    targets = problem.targets @ (rng.normal(size=(t, _PROBES)) if is_sketched else np.eye(t))
    starts = np.column_stack([factor.scale * targets, rng.choice([-1.0, 1.0], (n, _PROBES))])
    sums = np.zeros((problem.groups.max() + 1, starts.shape[1]))
    np.add.at(sums, problem.groups, starts)  # Copies must not seem to predict each other.
    starts = sums[problem.groups] / np.bincount(problem.groups)[problem.groups, np.newaxis]

    space, block, halves = np.empty((n, 0)), starts, []
    for _ in range(_KRYLOV_STEPS):
        for _ in range(2):
            block = np.linalg.qr(block - space @ (space.T @ block))[0]
        space = np.column_stack([space, block])
        halves.append(block.T @ factor.basis)
        block = factor.basis @ halves[-1].T
    half = np.concatenate(halves)
    values, vectors = np.linalg.eigh(half @ half.T)
    shares = np.square(vectors.T @ (space.T @ starts))
    gains = values / np.maximum(1 + np.outer(shifts, values), np.finfo(float).eps)
    errors = (gains**2 @ shares[:, :-_PROBES]).T / (gains @ shares[:, -_PROBES:].sum(axis=1)) ** 2
    is_resolved = bool(-shifts.min() * values[-1] < _RESOLVED)
    errors = errors.sum(axis=0, keepdims=True) if problem.has_classes else errors
    return [GCV(each, is_resolved) for each in errors]


def descend(gcv: GCV, errors: dict[int, float], error_of: Callable[[int], float]) -> int | None:
    """The index of the best ridge, by local search from the minimum of GCV.

    Ridges are in descending order, and some have known `errors`. Returns None if GCV has a second
    local minimum, if the errors do not have its shape, or if the search is long.
    """
    if not np.isfinite(gcv.errors).all() or _has_two_minima(gcv.errors):
        return None
    last, errors = len(gcv.errors) - 1, dict(errors)
    wanted = [int(np.argmax(gcv.errors <= gcv.errors.min() * (1 + _FLAT)))]
    while wanted:
        if wanted[0] not in errors:
            if len(errors) >= _MOST_TRIED:
                return None
            errors[wanted[0]] = error_of(wanted[0])
        if not _has_shape_of(gcv, errors):
            return None
        least = min(errors.values())
        knee = min(index for index, error in errors.items() if error <= least * (1 + _FLAT))
        wanted = [i for i in (knee + 1, knee - 1) if 0 <= i <= last and i not in errors]
    if not gcv.is_resolved and last not in errors:
        errors[last] = error_of(last)
        if not _has_shape_of(gcv, errors) or errors[last] < least * (1 - _NEAR):
            return None
    return min(sorted(errors), key=errors.__getitem__)


def _has_shape_of(gcv: GCV, errors: dict[int, float]) -> bool:
    with np.errstate(divide="ignore", invalid="ignore"):
        misfit = np.ptp(np.log([*errors.values()]) - np.log(gcv.errors[[*errors]]))
    return bool(misfit < (_MISFIT_IF_RESOLVED if gcv.is_resolved else _MISFIT))


def _has_two_minima(errors: FloatArray) -> bool:
    best = int(errors.argmin())
    sides = errors[: best + 1], errors[best:][::-1]
    return any((side > np.minimum.accumulate(side) * (1 + _BUMP)).any() for side in sides)

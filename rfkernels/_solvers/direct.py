"""The direct solver: exact fits and leave-one-out errors, from a decomposition of the matrix."""

from functools import partial

import numpy as np

from rfkernels._base.checks import FloatArray
from rfkernels._solvers.arrays import column_dots
from rfkernels._solvers.decomposition import Inverse, Inverses
from rfkernels._solvers.descent import descend, guide_from
from rfkernels._solvers.groups import by_size
from rfkernels._solvers.problem import (
    Choice,
    Problem,
    Solution,
    by_ridge,
    gaussian_log_likelihood,
    warn_singular,
)

_FEWEST_FOR_DESCENT = 2000  # Samples.
_LEAST_SHARE_OF_GROUPS = 0.9  # Among the samples. The guide knows copies, but no other groups.


def solve_direct(matrix: FloatArray, problem: Problem) -> Solution:
    """Solve a problem whose weights are all positive. `matrix` is overwritten."""
    n, t = problem.targets.shape
    inverses, choice = _choose_by_descent(matrix, problem) or _choose(matrix, problem)

    coef, singular = np.empty((n, t)), False
    intercept, squared_norm, energy, log_det = np.zeros((4, t))
    for alpha, columns in by_ridge(choice.alpha):
        inverse = inverses.at(alpha)
        of, gains = inverse.of, inverse.gains[:, np.newaxis]
        targets = of.scale * problem.targets[:, columns]
        projected = of.basis.T @ targets
        coordinates = gains * projected
        scaled = of.basis @ coordinates
        coef[:, columns] = dual = of.scale * scaled
        if problem.fit_intercept:
            root = np.sqrt(of.total_weight)
            intercept[columns] = (of.unit @ targets - of.unit_image @ scaled) / root
        energy[columns] = column_dots(projected, coordinates)
        if inverses.matrix is None:
            squared_norm[columns] = column_dots(of.values[:, np.newaxis] * coordinates, coordinates)
        else:
            # aᵀKa cancels when the ridge is small, and the energy less its share when it is large.
            share = column_dots(alpha * dual / problem.weights[:, np.newaxis], dual)
            squared_norm[columns] = np.where(
                share < energy[columns] / 2,
                energy[columns] - share,
                column_dots(dual, inverses.matrix @ dual),
            )
        log_det[columns], singular = inverse.log_determinant(), singular or not gains.all()
    if singular:
        warn_singular()

    left_out = np.full((n, t), np.nan) if problem.keeps_left_out else None
    if left_out is not None:
        _left_out_errors(inverses, problem, choice.alpha[np.newaxis], left_out)
    amplitude = np.maximum(energy, 0) / n
    return Solution(
        np.arange(n),
        coef,
        intercept,
        choice.alpha,
        squared_norm,
        amplitude=amplitude,
        log_likelihood=gaussian_log_likelihood(amplitude, log_det, n),
        loo_error=choice.error,
        left_out=left_out,
        better_ridge=choice.better,
    )


def _inverses(matrix: FloatArray, problem: Problem, alphas: FloatArray) -> Inverses:
    return Inverses(matrix, problem.weights, problem.sizes, problem.fit_intercept, alphas)


def _choose(matrix: FloatArray, problem: Problem) -> tuple[Inverses, Choice]:
    inverses = _inverses(matrix, problem, problem.candidates())
    return inverses, problem.choose(partial(_left_out_errors, inverses, problem))


def _choose_by_descent(matrix: FloatArray, problem: Problem) -> tuple[Inverses, Choice] | None:
    """A few Cholesky factors cost less than the eigenvectors do. `matrix` is left as it is."""
    is_default = problem.alpha is None and problem.alphas is None
    if not is_default or len(matrix) < _FEWEST_FOR_DESCENT or problem.sizes.heavy.any():
        return None
    if len(np.unique(problem.groups)) < _LEAST_SHARE_OF_GROUPS * len(matrix):
        return None
    candidates = problem.candidates()
    inverses, errors = _inverses(matrix, problem, candidates[:1]), dict[int, float]()

    def error_of(index: int) -> float:
        errors[index] = float(_left_out_errors(inverses, problem, candidates[[index]])[0])
        if errors[index] <= min(errors.values()):
            inverses.keep_last()
        return errors[index]

    middle = len(candidates) // 2
    error_of(middle)
    shifts = candidates[:, 0] - candidates[middle, 0]
    if not (factor := inverses.at(candidates[middle, 0]).of).factored:  # It is no kernel.
        return None
    guide = guide_from(factor, problem, shifts)
    del factor  # So that another can take its memory.
    best = descend(guide, errors, error_of)
    return None if best is None else (inverses, Choice(candidates[best], errors[best]))


def _left_out_errors(
    inverses: Inverses, problem: Problem, candidates: FloatArray, out: FloatArray | None = None
) -> FloatArray:
    """`out` gets the residuals of the last candidate."""
    n = len(problem.targets)
    if problem.fit_intercept and np.ptp(problem.groups) == 0:  # Nothing is left to fit it to.
        return np.full(len(candidates), np.inf)
    groups = list(by_size(problem.groups, np.arange(n), n))

    def project(inverse: Inverse) -> FloatArray:
        return inverse.of.basis.T @ (inverse.of.scale * problem.targets)

    squares = projected = None
    if inverses.matrix is None:  # These are the same for every ridge.
        squares, projected = inverses.at(0.0).of.basis ** 2, project(inverses.at(0.0))
    errors, residuals = [], np.empty_like(problem.targets) if out is None else out
    for candidate in candidates:
        for alpha, columns in by_ridge(candidate):
            inverse = inverses.at(alpha)
            own = project(inverse) if projected is None else projected
            residuals[:, columns] = inverse.left_out(own[:, columns], groups, squares)
            del inverse  # So that the next factor can take its memory.
        errors.append(problem.mean_error(residuals))
    return np.array(errors)

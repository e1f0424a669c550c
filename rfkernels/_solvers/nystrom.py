"""The Nyström solver: ridge regression in the span of landmarks, in one pass over the samples."""

import functools

import numpy as np
from numpy.random import RandomState
from scipy import linalg

from rfkernels._base.checks import FloatArray
from rfkernels._base.parts import row_parts
from rfkernels._runtime.memory import require_memory
from rfkernels._solvers.arrays import column_dots
from rfkernels._solvers.normal import NormalEquations, cross_products, mean_squared_error
from rfkernels._solvers.operator import Entries, Operator
from rfkernels._solvers.pivoted import LowRank, pivoted_cholesky, whiten
from rfkernels._solvers.problem import Problem, Solution, warn_singular

DEFAULT_RANK = 1000

# The factor's size is fixed rather than fitted to free memory, so that a seed gives the same
# landmarks on every machine.
_FACTOR_ENTRIES = 2**26
_LEAST_SAMPLES_A_LANDMARK = 4

# Summing kernel values and whitening the sum takes half the arithmetic of whitening every block,
# but squares the landmarks' condition number. Up to this one, about six digits remain.
_SAFE_CONDITION = 5e5


def choose_landmarks(
    matrix: Entries, diagonal: FloatArray, weights: FloatArray, rank: int, rng: RandomState
) -> LowRank:
    """Pivot among all samples of positive weight, or a subsample if their factor is too large."""
    rows = np.flatnonzero(weights)
    rank = min(rank, len(rows))
    most = max(_FACTOR_ENTRIES // rank, _LEAST_SAMPLES_A_LANDMARK * rank)
    if len(rows) > most:
        rows = np.sort(rng.permutation(rows)[:most])
    require_memory(8 * rank * (len(rows) + 8 * rank), f"Rank {rank:,}", "Lower rank.")
    low_rank = pivoted_cholesky(matrix, rows, diagonal[rows], weights[rows], rank, rng)
    if len(low_rank.pivots) == 0:
        raise ValueError("The kernel is zero on every sample, so there are no landmarks to pick.")
    return low_rank


def solve_nystrom(
    operator: Operator, problem: Problem, rank: int | None, rng: RandomState
) -> Solution:
    diagonal = operator.diagonal()
    trace = float(problem.weights @ np.abs(diagonal))
    candidates = problem.candidates(trace)
    low_rank = choose_landmarks(operator, diagonal, problem.weights, rank or DEFAULT_RANK, rng)
    landmarks, triangle = low_rank.landmarks, low_rank.triangle

    # The held-out samples get sums of their own, which serve to score each ridge and then join
    # the others for the final fit.
    alpha, holdout_error = candidates[0], None
    if len(candidates) == 1:
        total = _sum_products(operator, low_rank, problem.weights, problem.targets)
    else:
        held_weights = problem.hold_out(rng)
        held = _sum_products(operator, low_rank, held_weights, problem.targets)
        total = _sum_products(operator, low_rank, problem.weights - held_weights, problem.targets)
        trial = NormalEquations(total, len(landmarks), problem.fit_intercept)
        errors = [mean_squared_error(held, *trial.solve(alpha)) for alpha in candidates]
        alpha, holdout_error = candidates[np.argmin(errors)], min(errors)
        total += held

    equations = NormalEquations(total, len(landmarks), problem.fit_intercept)
    if alpha.min() <= equations.cutoff and len(landmarks) < np.count_nonzero(problem.weights):
        warn_singular()
    feature_coef, intercept = equations.solve(alpha)
    coef = linalg.solve_triangular(triangle, feature_coef, lower=True, trans="T")
    order = np.argsort(landmarks)
    return Solution(
        landmarks[order],
        coef[order],
        intercept,
        alpha,
        column_dots(feature_coef, feature_coef),
        holdout_error=holdout_error,
        trace_left_out=max(1 - equations.trace / trace, 0.0),
    )


def _sum_products(
    operator: Operator, low_rank: LowRank, weights: FloatArray, targets: FloatArray
) -> FloatArray:
    """Sum over the samples of positive weight. Those in the factor have their features already."""
    data = np.column_stack([weights, targets])
    rank = len(low_rank.pivots)
    total = np.zeros((rank + data.shape[1],) * 2)
    known = np.flatnonzero(weights[low_rank.rows])
    for part in row_parts(len(known), rank):
        total += cross_products(low_rank.factor[known[part]], data[low_rank.rows[known[part]]])
    rest = np.setdiff1d(np.flatnonzero(weights), low_rank.rows, assume_unique=True)
    if len(rest) == 0:
        return total
    triangle = low_rank.triangle
    if low_rank.condition > _SAFE_CONDITION:
        summary = functools.partial(_whitened_sums, triangle)
        return total + operator.sum_over_rows(summary, rest, low_rank.landmarks, data)
    sums = operator.sum_over_rows(cross_products, rest, low_rank.landmarks, data)
    for side in (sums, sums.T):
        side[:, :rank] = whiten(side[:, :rank], triangle)
    return total + sums


def _whitened_sums(triangle: FloatArray, block: FloatArray, data: FloatArray) -> FloatArray:
    return cross_products(whiten(block, triangle), data)

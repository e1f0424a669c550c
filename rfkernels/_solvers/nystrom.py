"""Randomly pivoted Cholesky, and ridge regression in the span of its pivots (Nyström)."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from numpy.random import RandomState
from scipy import linalg

from rfkernels._base.checks import BoolArray, FloatArray, IntArray
from rfkernels._base.parts import row_parts
from rfkernels._runtime.memory import require_memory
from rfkernels._solvers.arrays import column_dots, inner_products
from rfkernels._solvers.operator import Entries, Operator
from rfkernels._solvers.primal import Design, NormalEquations, Sums, cross_products, weighted_rows
from rfkernels._solvers.problem import MOST_HELD_OUT, Problem, Solution, hold_out, singular
from rfkernels.exceptions import InputError

_PROPOSALS = 192
# A sample with less than this share of its diagonal unexplained would pivot on rounding errors.
_LEAST_PIVOT = 1e-10

DEFAULT_RANK = 1000

# The factor's size is fixed rather than fitted to free memory, so that a seed gives the same
# landmarks on every machine.
_FACTOR_ENTRIES = 2**26
_LEAST_SAMPLES_A_LANDMARK = 4

# Summing kernel values and whitening the sum takes half the arithmetic of whitening every block,
# but squares the landmarks' condition number. Up to this one, about six digits remain.
_SAFE_CONDITION = 5e5


@dataclass(frozen=True)
class LowRank:
    """K[rows, rows] ≈ factor @ factor.T, exactly so in the rows and columns of the pivots."""

    rows: IntArray  # (s,)
    factor: FloatArray  # (s, r)
    pivots: IntArray  # (r,), positions in `rows`
    unexplained: FloatArray  # (s,), the diagonal of the Schur complement

    @property
    def landmarks(self) -> IntArray:
        return self.rows[self.pivots]

    @property
    def triangle(self) -> FloatArray:
        """The lower Cholesky factor of the landmarks' Gram matrix."""
        return np.tril(self.factor[self.pivots])

    @cached_property
    def condition(self) -> float:
        """The condition number of the landmarks' Gram matrix."""
        values = linalg.eigvalsh(inner_products(self.triangle.T), check_finite=False)
        return float(values[-1] / values[0]) if values[0] > 0 else np.inf


def pivoted_cholesky(
    matrix: Entries,
    rows: IntArray,
    diagonal: FloatArray,
    weights: FloatArray,
    rank: int,
    rng: RandomState,
) -> LowRank:
    """A factor of K[rows, rows] of at most `rank` columns, by randomly pivoted Cholesky.

    Each pivot is drawn in proportion to the diagonal of the Schur complement. Pivots are proposed
    a block at a time and thinned by rejection, which keeps that distribution while the work goes
    to matrix products (Epperly, Tropp and Webber's accelerated form).
    """
    factor = np.empty((len(rows), min(rank, len(rows))), order="F")
    pivots: list[int] = []
    least = _LEAST_PIVOT * np.abs(diagonal)
    unexplained = diagonal.copy()
    while (wanted := factor.shape[1] - len(pivots)) > 0:
        odds = np.where(unexplained > least, weights * unexplained, 0.0)
        if not odds.any():
            break
        known = factor[:, : len(pivots)]
        draws = rng.choice(len(rows), min(_PROPOSALS, 2 * wanted), p=odds / odds.sum())
        proposed, order = np.unique(draws, return_inverse=True)
        core = matrix.block(rows[proposed], rows[proposed]) - known[proposed] @ known[proposed].T
        unexplained[proposed] = core.diagonal()  # So that a useless proposal is not made again.
        accepted, triangle = _thin(core, order, least[proposed], wanted, rng)
        if not accepted:
            continue
        new = proposed[accepted]
        columns = matrix.block(rows, rows[new]) - known @ known[new].T
        columns = whiten(columns, triangle)
        factor[:, len(pivots) : len(pivots) + len(new)] = columns
        unexplained -= np.einsum("ij,ij->i", columns, columns)
        unexplained[new] = 0
        pivots.extend(new)
    return LowRank(
        rows, factor[:, : len(pivots)], np.array(pivots, dtype=np.int64), np.maximum(unexplained, 0)
    )


def whiten(block: FloatArray, triangle: FloatArray) -> FloatArray:
    """Turn kernel values against the landmarks into features, block @ L⁻ᵀ, overwriting them."""
    features: FloatArray = linalg.solve_triangular(
        triangle, block.T, lower=True, overwrite_b=True, check_finite=False
    )
    return features.T


def _thin(
    core: FloatArray, order: IntArray, least: FloatArray, wanted: int, rng: RandomState
) -> tuple[list[int], FloatArray]:
    """Rejection sampling: accept a proposal with the fraction of its diagonal that remains."""
    thresholds = np.maximum(rng.random_sample(len(order)) * core.diagonal()[order], least[order])
    accepted: list[int] = []
    columns = np.empty((len(core), len(order)))
    for i, threshold in zip(order, thresholds, strict=True):
        if core[i, i] > threshold and i not in accepted and len(accepted) < wanted:
            column = columns[:, len(accepted)] = core[i] / np.sqrt(core[i, i])
            core -= np.outer(column, column)
            accepted.append(i)
    return accepted, np.tril(columns[accepted, : len(accepted)])


def choose_landmarks(
    matrix: Entries, diagonal: FloatArray, weights: FloatArray, rank: int, rng: RandomState
) -> LowRank:
    """Pivot among all samples of positive weight, or a subsample if their factor is too large."""
    rows = np.flatnonzero(weights)
    rank = min(rank, len(rows))
    most = max(_FACTOR_ENTRIES // rank, _LEAST_SAMPLES_A_LANDMARK * rank)
    if len(rows) > most:
        rows = np.sort(rng.permutation(rows)[:most])
    require_memory(8 * rank * (len(rows) + 10 * rank), f"Rank {rank:,}", "Lower rank.")
    low_rank = pivoted_cholesky(matrix, rows, diagonal[rows], weights[rows], rank, rng)
    if len(low_rank.pivots) == 0:
        raise InputError("The kernel is zero on every sample, so there are no landmarks to pick.")
    return low_rank


def solve_nystrom(
    operator: Operator, problem: Problem, rank: int | None, rng: RandomState
) -> Solution:
    weights = problem.weights * problem.scaling.factors
    low_rank = choose_landmarks(operator, problem.diagonal, weights, rank or DEFAULT_RANK, rng)
    landmarks, triangle = low_rank.landmarks, low_rank.triangle

    # The samples held out serve to score each ridge, and then join the others for the final fit.
    choosing = len(problem.candidates()) > 1
    held = hold_out(problem.groups, problem.weights, rng) if choosing else weights < 0
    scored = np.flatnonzero(held)
    scored = scored[:: len(scored) // (2 * MOST_HELD_OUT) + 1]  # One group may be far larger.
    features = _features(operator, low_rank, scored)
    sums = _sums(operator, low_rank, problem, ~held)
    trial = NormalEquations(sums, problem.fit_intercept) if choosing else None

    def residuals(alpha: FloatArray) -> FloatArray:
        assert trial is not None
        coef, intercept = trial.solve(alpha)
        return np.asarray(problem.targets[scored] - intercept - features @ coef)

    alpha, warnings = problem.choose(
        lambda ridges: np.array([problem.errors(residuals(each), scored) for each in ridges])
    )
    left_out = None
    if choosing:
        left_out = np.full_like(problem.targets, np.nan)
        left_out[scored], held[scored] = residuals(alpha), False
        known = Design(features.__getitem__, len(landmarks))
        own = problem.weights[scored], problem.targets[scored], problem.scaling.heavy[scored]
        sums = sums.plus(known.sums(*own)).plus(_sums(operator, low_rank, problem, held))

    equations = NormalEquations(sums, problem.fit_intercept)
    if alpha.min() <= equations.cutoff and len(landmarks) < np.count_nonzero(problem.weights):
        warnings += (singular(),)
    trace = (problem.weights * ~problem.scaling.heavy) @ np.abs(problem.diagonal)
    feature_coef, intercept = equations.solve(alpha)
    coef = linalg.solve_triangular(triangle, feature_coef, lower=True, trans="T")
    order = np.argsort(landmarks)
    return Solution(
        landmarks[order],
        coef[order],
        intercept,
        alpha,
        column_dots(feature_coef, feature_coef),
        left_out=left_out,
        trace_left_out=max(1 - float(equations.trace / trace), 0.0),
        warnings=warnings,
    )


def _features(operator: Operator, low_rank: LowRank, rows: IntArray) -> FloatArray:
    features, known = np.empty((len(rows), len(low_rank.pivots))), np.isin(rows, low_rank.rows)
    features[known] = low_rank.factor[low_rank.rows.searchsorted(rows[known])]
    for part in row_parts(len(rest := np.flatnonzero(~known)), features.shape[1]):
        block = operator.block(rows[rest[part]], low_rank.landmarks)
        features[rest[part]] = whiten(block, low_rank.triangle)
    return features


def _sums(operator: Operator, low_rank: LowRank, problem: Problem, chosen: BoolArray) -> Sums:
    heavy = chosen & problem.scaling.heavy
    data = np.column_stack([problem.weights, problem.targets])
    features = _features(operator, low_rank, np.flatnonzero(heavy))
    light = np.flatnonzero(chosen & ~heavy & (problem.weights > 0))
    return Sums(_products(operator, low_rank, light, data), weighted_rows(features, data[heavy]))


def _products(
    operator: Operator, low_rank: LowRank, rows: IntArray, data: FloatArray
) -> FloatArray:
    """The `cross_products` of `rows`. Those in the factor have their features already."""
    rank = len(low_rank.pivots)
    total = np.zeros((rank + 1, rank + data.shape[1]))
    known = np.flatnonzero(np.isin(low_rank.rows, rows))
    for part in row_parts(len(known), rank):
        total += cross_products(low_rank.factor[known[part]], data[low_rank.rows[known[part]]])
    rest = np.setdiff1d(rows, low_rank.rows, assume_unique=True)
    if len(rest) == 0:
        return total
    triangle = low_rank.triangle
    if low_rank.condition > _SAFE_CONDITION:
        summary = partial(_whitened_sums, triangle)
        return total + operator.sum_over_rows(summary, rest, low_rank.landmarks, data)
    sums = operator.sum_over_rows(cross_products, rest, low_rank.landmarks, data)
    for side in (sums, sums.T):
        side[:, :rank] = whiten(side[:, :rank], triangle)
    return total + sums


def _whitened_sums(triangle: FloatArray, block: FloatArray, data: FloatArray) -> FloatArray:
    return cross_products(whiten(block, triangle), data)

"""Randomly pivoted Cholesky: a low-rank factor from the diagonal and `rank` columns.

Each pivot is drawn in proportion to the diagonal that the earlier ones leave unexplained. Pivots
are proposed a block at a time and thinned by rejection, which keeps that distribution while the
work goes to matrix products (Epperly, Tropp and Webber's accelerated form).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.random import RandomState
from scipy import linalg

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._solvers.arrays import inner_products
from rfkernels._solvers.operator import Entries

_PROPOSALS = 192
# A sample with less than this share of its diagonal unexplained would pivot on rounding errors.
_LEAST_PIVOT = 1e-10


@dataclass(frozen=True)
class LowRank:
    """K[rows, rows] ≈ factor @ factor.T, exactly so in the rows and columns of the pivots."""

    rows: IntArray  # (s,)
    factor: FloatArray  # (s, r)
    pivots: IntArray  # (r,), positions in `rows`
    unexplained: FloatArray  # (s,), what is left of the diagonal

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
    """Factor K[rows, rows], given its diagonal. Stops short of `rank` if nothing is left."""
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
    """Accept each proposal with the share of its diagonal that those before it have left."""
    thresholds = np.maximum(rng.random_sample(len(order)) * core.diagonal()[order], least[order])
    accepted: list[int] = []
    columns = np.empty((len(core), len(order)))
    for i, threshold in zip(order, thresholds, strict=True):
        if core[i, i] > threshold and i not in accepted and len(accepted) < wanted:
            column = columns[:, len(accepted)] = core[i] / np.sqrt(core[i, i])
            core -= np.outer(column, column)
            accepted.append(i)
    return accepted, np.tril(columns[accepted, : len(accepted)])

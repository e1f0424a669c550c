"""Ridge regression on explicit features, from sums that can be taken a block at a time."""

from __future__ import annotations

from typing import NamedTuple, Self

import numpy as np
from scipy import linalg

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._base.parts import row_parts
from rfkernels._solvers.arrays import column_dots, eigh, inner_products, pseudo_inverse
from rfkernels._solvers.problem import by_ridge
from rfkernels._solvers.sizes import rounding_level

_ENTRIES = 2**24  # Of a block: enough rows that adding up its p × p result costs little.


def weighted_rows(features: FloatArray, data: FloatArray) -> FloatArray:
    """√w [features, 1, targets], where a row of `data` is a weight and its targets."""
    rows = np.hstack([features, data])
    rows[:, features.shape[1]] = 1
    rows *= np.sqrt(data[:, :1])
    return rows


def cross_products(features: FloatArray, data: FloatArray) -> FloatArray:
    """ZᵀZ for those rows Z, of shape (p + 2, p + 1 + t).

    Of the targets' own t × t corner only the diagonal is taken. It lies in the last row.
    """
    size = features.shape[1] + 1
    total = np.zeros((size + 1, size + data.shape[1] - 1))
    for part in row_parts(len(data), total.shape[1], _ENTRIES):
        design, targets = np.hsplit(weighted_rows(features[part], data[part]), [size])
        total[:size, :size] += inner_products(design)
        total[:size, size:] += design.T @ targets
        total[size, size:] += column_dots(targets, targets)
    return total


class Sums(NamedTuple):
    """What a fit needs to know of some samples."""

    products: FloatArray  # The `cross_products` of all but the heavy ones.
    heavy: FloatArray  # Their `weighted_rows`.

    def plus(self, other: Self) -> Self:
        return type(self)(self.products + other.products, np.vstack([self.heavy, other.heavy]))

    def squared_errors(self, fit: NormalEquations, candidates: FloatArray) -> FloatArray:
        """For each ridge, these samples' weighted squared residuals, averaged over targets."""
        size, errors = len(self.products) - 1, []
        scatter, cross = np.hsplit(self.products[:-1], [size])
        for alpha in candidates:
            coef = np.vstack(fit.solve(alpha))
            squares = column_dots(coef, scatter @ coef - 2 * cross) + self.products[-1, size:]
            misses = self.heavy[:, :size] @ coef - self.heavy[:, size:]
            errors.append(max(np.mean(squares + column_dots(misses, misses)), 0.0))
        return np.array(errors)


class Posterior(NamedTuple):
    """The fit at one ridge, in the terms of `NormalEquations.coordinates`."""

    coef: FloatArray  # (p + 1, t)
    root: FloatArray  # R, or its diagonal, for which the inverse of the system is RRᵀ.
    log_det: float  # Of the system.

    def whiten(self, coordinates: FloatArray) -> FloatArray:
        """Rows whose inner products, times the weights, make the hat matrix."""
        return coordinates * self.root if self.root.ndim == 1 else coordinates @ self.root


class NormalEquations:
    """The features' scatter matrix, centred if there is an intercept, as V diag(λ) Vᵀ."""

    def __init__(self, sums: Sums, fit_intercept: bool) -> None:
        products, p = sums.products, len(sums.products) - 2
        self.fit_intercept = fit_intercept
        self.total_weight = float(products[p, p])
        self.trace = float(products.diagonal()[:p].sum())
        self.cutoff = rounding_level(self.trace)
        means = products[p] / self.total_weight * fit_intercept
        self.feature_mean, self.target_mean = means[:p], means[p + 1 :]
        scatter = products[:p] - np.outer(products[p, :p], means)
        values, self.vectors = eigh(scatter[:, :p])
        # What rounding leaves in the null space would be magnified by 1/α.
        real = values > self.cutoff
        self.values: FloatArray = values * real
        self.projected: FloatArray = (self.vectors.T @ scatter[:, p + 1 :]) * real[:, np.newaxis]

        features, roots, targets = np.hsplit(sums.heavy, [p, p + 1])
        self._heavy = roots * self.coordinates(features / roots), targets - roots * self.target_mean

    def gains(self, alpha: FloatArray) -> FloatArray:
        return pseudo_inverse(self.values[:, np.newaxis] + alpha, self.cutoff)

    def coordinates(self, features: FloatArray) -> FloatArray:
        """The centred features along V, and then a 1 for the intercept."""
        along = (features - self.feature_mean) @ self.vectors
        return np.column_stack([along, np.ones(len(features))])

    def at(self, alpha: float, columns: IntArray) -> Posterior:
        """The fit of the targets `columns`, less their means."""
        gains = np.append(self.gains(np.array([alpha])), self.fit_intercept / self.total_weight)
        coef = gains[:, np.newaxis] * np.pad(self.projected[:, columns], [(0, 1), (0, 0)])
        root, log_det = np.sqrt(gains), -float(np.log(gains[gains > 0]).sum())
        rows, targets = self._heavy
        if len(rows) == 0:
            return Posterior(coef, root, log_det)
        # The heavy rows correct that fit by least squares. With the largest rows first and the
        # columns pivoted, QR is accurate for each row in its own scale.
        system = np.vstack([rows * root, np.eye(len(root))])
        misses = np.pad(targets[:, columns] - rows @ coef, [(0, len(root)), (0, 0)])
        order = np.argsort(-np.abs(system).max(axis=1))
        q, r, pivots = linalg.qr(system[order], mode="economic", pivoting=True, check_finite=False)
        inverse = linalg.solve_triangular(r, np.eye(len(r)), check_finite=False)
        full_root = root[:, np.newaxis] * inverse[np.argsort(pivots)]
        log_det += 2 * float(np.log(np.abs(r.diagonal())).sum())
        return Posterior(coef + full_root @ (q.T @ misses[order]), full_root, log_det)

    def solve(self, alpha: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The features' coefficients, (p, t), and the intercepts, (t,)."""
        coef = np.empty((len(self.values) + 1, len(alpha)))
        for ridge, columns in by_ridge(alpha):
            coef[:, columns] = self.at(ridge, columns).coef
        feature_coef = self.vectors @ coef[:-1]
        return feature_coef, self.target_mean + coef[-1] - self.feature_mean @ feature_coef

    def variance(self, features: FloatArray, alpha: FloatArray) -> FloatArray:
        """The posterior variance at unit amplitude, (m, t)."""
        coordinates, variance = self.coordinates(features), np.empty((len(features), len(alpha)))
        for ridge, columns in by_ridge(alpha):
            root = self.covariance_root(coordinates, ridge)
            variance[:, columns] = np.sum(root**2, axis=1, keepdims=True)
        return variance

    def covariance_root(self, coordinates: FloatArray, ridge: float) -> FloatArray:
        """R, for which the posterior covariance at unit amplitude is RRᵀ."""
        seen = self.at(ridge, np.arange(0)).whiten(coordinates) * np.sqrt(ridge)
        return np.hstack([seen, coordinates[:, :-1][:, self.values + ridge <= self.cutoff]])

"""Ridge regression on explicit features, from sums that can be taken a block at a time."""

import numpy as np

from rfkernels._base.checks import FloatArray
from rfkernels._base.parts import row_parts
from rfkernels._solvers.arrays import column_dots, eigh, pseudo_inverse
from rfkernels._solvers.problem import rounding_level

_ENTRIES = 2**24  # Of a block: enough rows that adding up its p × p result costs little.


def cross_products(features: FloatArray, data: FloatArray) -> FloatArray:
    """ZᵀWZ for Z = [features, 1, targets], where a row of `data` is a weight and its targets."""
    p = features.shape[1]
    total = np.zeros((p + data.shape[1],) * 2)
    for part in row_parts(len(data), p, _ENTRIES):
        rows = np.hstack([features[part], data[part]])
        rows[:, p] = 1
        rows *= np.sqrt(data[part, :1])
        total += rows.T @ rows
    return total


def mean_squared_error(sums: FloatArray, feature_coef: FloatArray, intercept: FloatArray) -> float:
    """The weighted error, averaged over targets, on the samples whose `sums` these are."""
    p, t = feature_coef.shape
    combination = np.vstack([feature_coef, intercept, -np.eye(t)])
    return max(float(column_dots(combination, sums @ combination).mean() / sums[p, p]), 0.0)


class NormalEquations:
    """The features' scatter matrix G, centred if there is an intercept, as V diag(λ) Vᵀ."""

    def __init__(self, sums: FloatArray, p: int, fit_intercept: bool) -> None:
        self.fit_intercept = fit_intercept
        self.total_weight = float(sums[p, p])
        self.trace = float(sums.diagonal()[:p].sum())
        self.cutoff = rounding_level(self.trace)
        means = sums[p] / self.total_weight * fit_intercept
        self.feature_mean, self.target_mean = means[:p], means[p + 1 :]
        scatter = sums[:p] - np.outer(sums[p, :p], means)
        values, self.vectors = eigh(scatter[:, :p])
        # What rounding leaves in the null space would be magnified by 1/α.
        real = values > self.cutoff
        self.values: FloatArray = values * real
        self.projected: FloatArray = (self.vectors.T @ scatter[:, p + 1 :]) * real[:, np.newaxis]

    def gains(self, alpha: FloatArray) -> FloatArray:
        return pseudo_inverse(self.values[:, np.newaxis] + alpha, self.cutoff)

    def solve(self, alpha: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The features' coefficients, (p, t), and the intercepts, (t,)."""
        coef = self.vectors @ (self.gains(alpha) * self.projected)
        return coef, self.target_mean - self.feature_mean @ coef

    def coordinates(self, features: FloatArray) -> FloatArray:
        coordinates: FloatArray = (features - self.feature_mean) @ self.vectors
        return coordinates

    def variance(self, features: FloatArray, alpha: FloatArray) -> FloatArray:
        """The posterior variance at unit amplitude, (m, t)."""
        gains = self.gains(alpha)
        unexplained = np.where(gains == 0, 1.0, alpha * gains)
        variance: FloatArray = self.coordinates(features) ** 2 @ unexplained
        return variance + self.fit_intercept * alpha / self.total_weight

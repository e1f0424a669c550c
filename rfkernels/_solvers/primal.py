"""Ridge regression on explicit features, from sums that are taken a block of rows at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg

from rfkernels._base.checks import BoolArray, FloatArray, IntArray
from rfkernels._base.parts import row_parts
from rfkernels._solvers.arrays import (
    column_dots,
    eigh,
    inner_products,
    pseudo_inverse,
    rounding_level,
)
from rfkernels._solvers.problem import (
    Problem,
    Solution,
    by_ridge,
    gaussian_log_likelihood,
    groups_by_size,
    warn_singular,
)

_ENTRIES = 2**24  # Features held at once: enough rows that adding up p × p results costs little.
# Nearer to 1 than this, a leverage says only that the other samples cannot predict this one.
_LEAST_SLACK = 1e-13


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
    """The sufficient statistics of some samples."""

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
            residuals = self.heavy[:, :size] @ coef - self.heavy[:, size:]
            errors.append(max(np.mean(squares + column_dots(residuals, residuals)), 0.0))
        return np.array(errors)


class Posterior(NamedTuple):
    """The fit at one ridge, in the basis of `NormalEquations.coordinates`."""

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
        residuals = np.pad(targets[:, columns] - rows @ coef, [(0, len(root)), (0, 0)])
        order = np.argsort(-np.abs(system).max(axis=1))
        q, r, pivots = linalg.qr(system[order], mode="economic", pivoting=True, check_finite=False)
        inverse = linalg.solve_triangular(r, np.eye(len(r)), check_finite=False)
        full_root = root[:, np.newaxis] * inverse[np.argsort(pivots)]
        log_det += 2 * float(np.log(np.abs(r.diagonal())).sum())
        return Posterior(coef + full_root @ (q.T @ residuals[order]), full_root, log_det)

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


class Design(NamedTuple):
    """The samples' p features, which are computed when they are asked for."""

    features: Callable[[IntArray], FloatArray]
    p: int

    def parts(self, chosen: BoolArray) -> list[IntArray]:
        rows = np.flatnonzero(chosen)
        return [rows[part] for part in row_parts(len(rows), self.p, _ENTRIES)]

    def sums(self, weights: FloatArray, targets: FloatArray, heavy: BoolArray) -> Sums:
        """The sufficient statistics of the samples of positive weight."""
        data, apart = np.column_stack([weights, targets]), np.flatnonzero(heavy & (weights > 0))
        total = cross_products(np.empty((0, self.p)), data[:0])
        for rows in self.parts(~heavy & (weights > 0)):
            total += cross_products(self.features(rows), data[rows])
        return Sums(total, weighted_rows(self.features(apart), data[apart]))


def solve_primal(design: Design, problem: Problem) -> Solution:
    """Solve as `solve_direct` does, in three passes: sums, leave-one-out errors, residuals."""
    sums = design.sums(problem.weights, problem.targets, problem.scaling.heavy)
    equations = NormalEquations(sums, problem.fit_intercept)

    def errors(candidates: FloatArray) -> FloatArray:
        # With heavy samples each ridge has a p × p factor, so few fit in one pass.
        passes = row_parts(len(candidates), design.p**2 if len(sums.heavy) else 1, 4 * _ENTRIES)
        return np.concatenate(
            [_left_out_errors(design, sums, equations, problem, candidates[few]) for few in passes]
        )

    choice = problem.choose(errors)
    alpha = choice.alpha
    feature_coef, intercept = equations.solve(alpha)
    squared_norm = column_dots(feature_coef, feature_coef)
    if alpha.min() <= equations.cutoff:
        warn_singular()

    support = np.flatnonzero(problem.weights)
    weights = problem.weights[support]
    coef = _dual_coef(design, equations, problem, alpha, feature_coef, intercept)[support]
    amplitude = (squared_norm + column_dots(alpha * coef / weights[:, None], coef)) / len(support)
    log_det = np.full(len(alpha), np.nan)
    for ridge, columns in by_ridge(alpha):
        if ridge > equations.cutoff:
            log_det[columns] = _log_determinant(equations, ridge, weights)
    left_out = np.full(problem.targets.shape, np.nan) if problem.keeps_left_out else None
    if left_out is not None:
        _left_out_errors(design, sums, equations, problem, alpha[np.newaxis], left_out)
    return Solution(
        support,
        coef,
        intercept,
        alpha,
        squared_norm,
        feature_coef=feature_coef,
        amplitude=amplitude,
        log_likelihood=gaussian_log_likelihood(amplitude, log_det, len(support)),
        loo_error=choice.error,
        left_out=None if left_out is None else left_out[support],
        better_ridge=choice.better,
    )


def _dual_coef(
    design: Design,
    equations: NormalEquations,
    problem: Problem,
    alpha: FloatArray,
    feature_coef: FloatArray,
    intercept: FloatArray,
) -> FloatArray:
    """The dual coefficients: weighted residuals over α, or without a ridge those of least norm."""
    least = equations.vectors @ (equations.gains(alpha) * (equations.vectors.T @ feature_coef))
    coef, missing, heavy = (
        np.zeros_like(problem.targets),
        feature_coef.copy(),
        problem.scaling.heavy,
    )
    for rows in design.parts(~heavy & (problem.weights > 0)):
        features = design.features(rows)
        residuals = problem.targets[rows] - intercept - features @ feature_coef
        shares = (features - equations.feature_mean) @ least
        np.divide(residuals, alpha, out=shares, where=alpha > equations.cutoff)
        coef[rows] = shares * problem.weights[rows, np.newaxis]
        missing -= features.T @ coef[rows]
    if heavy.any():  # Their residuals are lost to rounding, but they make up the rest of f.
        lengths = np.sqrt(problem.diagonal[heavy, np.newaxis])
        directions = design.features(np.flatnonzero(heavy)) / lengths
        coef[heavy] = np.linalg.lstsq(directions.T, missing, rcond=None)[0] / lengths
    return coef


def _left_out_errors(
    design: Design,
    sums: Sums,
    equations: NormalEquations,
    problem: Problem,
    candidates: FloatArray,
    out: FloatArray | None = None,
) -> FloatArray:
    """The leave-one-group-out error of each candidate. `out` gets the last one's residuals."""
    rows, heavy = np.flatnonzero(problem.weights), problem.scaling.heavy
    if np.ptp(problem.groups[rows]) == 0:
        return np.full(len(candidates), np.inf)
    fits = [[(at, equations.at(a, at)) for a, at in by_ridge(each)] for each in candidates]
    squares = np.zeros(len(candidates))
    for members in groups_by_size(problem.groups, rows, design.p):
        members = members[problem.scored[members].any(axis=1)]
        # A large group is cheaper to take out of the sums, and a heavy one is safer.
        apart = heavy[members].any(axis=1) | (members.shape[1] > design.p)
        for group in members[apart]:
            scored, refit = _refit_without(group, design, sums, problem)
            squares += scored.squared_errors(refit, candidates)
            if out is not None:
                coef, intercept = refit.solve(candidates[-1])
                for few in design.parts(np.isin(np.arange(len(out)), group)):
                    out[few] = problem.targets[few] - intercept - design.features(few) @ coef
        members = members[~apart]
        roots = np.sqrt(problem.weights[members, np.newaxis])
        coordinates = equations.coordinates(design.features(members.ravel()))
        coordinates = roots * coordinates.reshape(*members.shape, design.p + 1)
        targets = roots * (problem.targets[members] - equations.target_mean)
        for i, fit in enumerate(fits):
            for columns, posterior in fit:
                residuals = targets[..., columns] - np.tensordot(coordinates, posterior.coef, 1)
                left_out = _left_out_residuals(posterior.whiten(coordinates), residuals)
                squares[i] += np.sum(left_out[problem.scored[members]] ** 2) / targets.shape[2]
                if out is not None:
                    out[members[..., np.newaxis], columns] = left_out / roots
    return squares / float(problem.weights @ problem.scored)


def _left_out_residuals(whitened: FloatArray, residuals: FloatArray) -> FloatArray:
    """Solve (I − H) r = residuals for each group, where H is its block of the hat matrix."""
    slack = np.eye(whitened.shape[1]) - whitened @ whitened.swapaxes(1, 2)
    if (np.linalg.eigvalsh(slack) <= _LEAST_SLACK).any():
        return np.full_like(residuals, np.inf)
    return np.asarray(np.linalg.solve(slack, residuals))


def _refit_without(
    group: IntArray, design: Design, sums: Sums, problem: Problem
) -> tuple[Sums, NormalEquations]:
    """The sums over the group's scored samples, and the fit of all other groups."""
    inside, heavy = np.zeros(len(problem.weights), dtype=bool), problem.scaling.heavy
    inside[group] = True
    scored, unscored = (
        design.sums(problem.weights * (inside & which), problem.targets, heavy)
        for which in (problem.scored, ~problem.scored)
    )
    others = Sums(sums.products - scored.products - unscored.products, sums.heavy[~inside[heavy]])
    return scored, NormalEquations(others, problem.fit_intercept)


def _log_determinant(equations: NormalEquations, alpha: float, weights: FloatArray) -> float:
    """log det(K + α/w) by Sylvester's identity, with the intercept taken out of the system."""
    p, posterior = len(equations.values), equations.at(alpha, np.arange(0))
    log_det = posterior.log_det + (len(weights) - p) * np.log(alpha) - np.log(weights).sum()
    if equations.fit_intercept:
        log_det += np.log(np.sum(posterior.whiten(equations.coordinates(np.zeros((1, p)))) ** 2))
    return float(log_det)

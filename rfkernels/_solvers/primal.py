"""Ridge regression on explicit features, from sums that are taken a block of rows at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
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
    singular,
)

_ENTRIES = 2**24  # Features held at once: enough rows that adding up p × p results costs little.
# Nearer to 1 than this, a leverage says only that the other samples cannot predict this one.
_LEAST_SLACK = 1e-13
_SAFE_SLACK = 1e-6  # A heavy sample's leverage can come nearer by its size alone.


def weighted_rows(features: FloatArray, data: FloatArray) -> FloatArray:
    """√w [features, 1, targets], where a row of `data` is a weight and its targets."""
    rows = np.hstack([features, data])
    rows[:, features.shape[1]] = 1
    rows *= np.sqrt(data[:, :1])
    return rows


def cross_products(features: FloatArray, data: FloatArray) -> FloatArray:
    """ZᵀZ for those rows Z, without the targets' rows. Its shape is (p + 1, p + 1 + t)."""
    size = features.shape[1] + 1
    total = np.zeros((size, size + data.shape[1] - 1))
    for part in row_parts(len(data), total.shape[1], _ENTRIES):
        design, targets = np.hsplit(weighted_rows(features[part], data[part]), [size])
        total[:, :size] += inner_products(design)
        total[:, size:] += design.T @ targets
    return total


class Sums(NamedTuple):
    """The sufficient statistics of some samples."""

    products: FloatArray  # The `cross_products` of all but the heavy ones.
    heavy: FloatArray  # Their `weighted_rows`.

    def plus(self, other: Self) -> Self:
        return type(self)(self.products + other.products, np.vstack([self.heavy, other.heavy]))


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
        products, p = sums.products, len(sums.products) - 1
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

    def covariance_roots(
        self, features: FloatArray, alpha: FloatArray
    ) -> Iterator[tuple[FloatArray, IntArray]]:
        """Yield R and the targets whose posterior covariance at unit amplitude is RRᵀ."""
        coordinates = self.coordinates(features)
        for ridge, columns in by_ridge(alpha):
            seen = self.at(ridge, np.arange(0)).whiten(coordinates) * np.sqrt(ridge)
            unseen = coordinates[:, :-1][:, self.values + ridge <= self.cutoff]
            yield np.hstack([seen, unseen]), columns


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
    """Solve as `solve_direct` does, in passes for the sums, the ridge and the residuals."""
    sums = design.sums(problem.weights, problem.targets, problem.scaling.heavy)
    equations = NormalEquations(sums, problem.fit_intercept)
    left_out_at = partial(_left_out, design, sums, equations, problem)

    def errors_of(candidates: FloatArray) -> FloatArray:
        errors = np.zeros_like(candidates)
        # With heavy samples each ridge has a p × p factor, so few fit in one pass.
        for few in row_parts(len(candidates), design.p**2 if len(sums.heavy) else 1, 4 * _ENTRIES):
            for i, rows, residuals in left_out_at(candidates[few]):
                errors[few][i] += problem.errors(residuals, rows)
        return errors

    alpha, warnings = problem.choose(errors_of)
    feature_coef, intercept = equations.solve(alpha)
    squared_norm = column_dots(feature_coef, feature_coef)

    support = np.flatnonzero(problem.weights)
    weights = problem.weights[support]
    coef = _dual_coef(design, equations, problem, alpha, feature_coef, intercept)[support]
    amplitude = (squared_norm + column_dots(alpha * coef / weights[:, None], coef)) / len(support)
    log_det = np.full(len(alpha), np.nan)
    for ridge, columns in by_ridge(alpha):
        if ridge > equations.cutoff:
            log_det[columns] = _log_determinant(equations, ridge, weights)
    left_out = np.full(problem.targets.shape, np.nan)
    for _, rows, residuals in left_out_at(alpha[np.newaxis]):
        left_out[rows] = residuals
    return Solution(
        support,
        coef,
        intercept,
        alpha,
        squared_norm,
        feature_coef=feature_coef,
        amplitude=amplitude,
        log_likelihood=gaussian_log_likelihood(amplitude, log_det, len(support)),
        left_out=left_out,
        warnings=warnings + (singular(),) * bool(alpha.min() <= equations.cutoff),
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
    coef, missing = np.zeros_like(problem.targets), feature_coef.copy()
    heavy = problem.scaling.heavy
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


def _left_out(
    design: Design, sums: Sums, equations: NormalEquations, problem: Problem, candidates: FloatArray
) -> Iterator[tuple[int, IntArray, FloatArray]]:
    """Yield a candidate's number, some rows, and their residuals with their groups left out."""
    rows, heavy = np.flatnonzero(problem.weights), problem.scaling.heavy
    if np.ptp(problem.groups[rows]) == 0:
        unknown = np.full_like(problem.targets[rows], np.inf)
        yield from ((i, rows, unknown) for i in range(len(candidates)))
        return
    fits = [[(at, equations.at(a, at)) for a, at in by_ridge(each)] for each in candidates]
    for members in groups_by_size(problem.groups, rows, design.p):
        if members.shape[1] > design.p:  # A large group is cheaper to take out of the sums.
            for group in members:
                yield from _refit_without(group, design, sums, problem, candidates)
            continue
        roots = np.sqrt(problem.weights[members, np.newaxis])
        coordinates = equations.coordinates(design.features(members.ravel()))
        coordinates = roots * coordinates.reshape(*members.shape, design.p + 1)
        targets = roots * (problem.targets[members] - equations.target_mean)
        apart = heavy[members].any(axis=1)
        if apart.any():  # The least ridge gives the largest leverages.
            apart &= _slack(fits[-1][0][1].whiten(coordinates))[1] < _SAFE_SLACK
            for group in members[apart]:
                yield from _refit_without(group, design, sums, problem, candidates)
            members, roots, coordinates = members[~apart], roots[~apart], coordinates[~apart]
            targets = targets[~apart]
        for i, fit in enumerate(fits):
            left_out = np.full_like(targets, np.inf)
            for columns, posterior in fit:
                residuals = targets[..., columns] - np.tensordot(coordinates, posterior.coef, 1)
                slack, least = _slack(posterior.whiten(coordinates))
                if (least > _LEAST_SLACK).all():
                    left_out[..., columns] = np.linalg.solve(slack, residuals) / roots
            yield i, members.ravel(), left_out.reshape(members.size, targets.shape[2])


def _slack(whitened: FloatArray) -> tuple[FloatArray, FloatArray]:
    """I − H for each group's block H of the hat matrix, and its least eigenvalue."""
    slack = np.eye(whitened.shape[1]) - whitened @ whitened.swapaxes(1, 2)
    return slack, np.asarray(np.linalg.eigvalsh(slack)[:, 0], np.float64)


def _refit_without(
    group: IntArray, design: Design, sums: Sums, problem: Problem, candidates: FloatArray
) -> Iterator[tuple[int, IntArray, FloatArray]]:
    """As `_left_out`, for one group, from the sums of all the others."""
    inside, heavy = np.isin(np.arange(len(problem.weights)), group), problem.scaling.heavy
    own = design.sums(problem.weights * inside, problem.targets, heavy)
    others = Sums(sums.products - own.products, sums.heavy[~inside[heavy]])
    fits = [*map(NormalEquations(others, problem.fit_intercept).solve, candidates)]
    for rows in design.parts(inside):
        features = design.features(rows)
        for i, (coef, intercept) in enumerate(fits):
            yield i, rows, problem.targets[rows] - intercept - features @ coef


def _log_determinant(equations: NormalEquations, alpha: float, weights: FloatArray) -> float:
    """log det(K + α/w) by Sylvester's identity, with the intercept taken out of the system."""
    p, posterior = len(equations.values), equations.at(alpha, np.arange(0))
    log_det = posterior.log_det + (len(weights) - p) * np.log(alpha) - np.log(weights).sum()
    if equations.fit_intercept:
        log_det += np.log(np.sum(posterior.whiten(equations.coordinates(np.zeros((1, p)))) ** 2))
    return float(log_det)

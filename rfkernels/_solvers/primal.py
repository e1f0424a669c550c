"""The direct solver for fewer features than samples. It never holds all the features."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rfkernels._base.checks import BoolArray, FloatArray, IntArray
from rfkernels._base.parts import row_parts
from rfkernels._solvers.arrays import column_dots
from rfkernels._solvers.groups import by_size
from rfkernels._solvers.normal import NormalEquations, Sums, cross_products, weighted_rows
from rfkernels._solvers.problem import (
    Problem,
    Solution,
    by_ridge,
    gaussian_log_likelihood,
    warn_singular,
)

_ENTRIES = 2**24  # Of the features that are held at once.
# Nearer to 1 than this, a leverage says only that the other samples cannot predict this one.
_LEAST_SLACK = 1e-13


class Design(NamedTuple):
    """The samples' p features, which are computed when they are asked for."""

    features: Callable[[IntArray], FloatArray]
    p: int

    def parts(self, chosen: BoolArray) -> list[IntArray]:
        rows = np.flatnonzero(chosen)
        return [rows[part] for part in row_parts(len(rows), self.p, _ENTRIES)]

    def sums(self, weights: FloatArray, targets: FloatArray, heavy: BoolArray) -> Sums:
        """Over the samples of positive weight."""
        data, apart = np.column_stack([weights, targets]), np.flatnonzero(heavy & (weights > 0))
        total = cross_products(np.empty((0, self.p)), data[:0])
        for rows in self.parts(~heavy & (weights > 0)):
            total += cross_products(self.features(rows), data[rows])
        return Sums(total, weighted_rows(self.features(apart), data[apart]))


def solve_primal(design: Design, problem: Problem) -> Solution:
    """Give the dual solver's answer in three passes: sums, left-out errors, residuals."""
    sums = design.sums(problem.weights, problem.targets, problem.sizes.heavy)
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
    """The weighted residuals over α. Without a ridge, the least that give the same function."""
    least = equations.vectors @ (equations.gains(alpha) * (equations.vectors.T @ feature_coef))
    coef, missing, heavy = np.zeros_like(problem.targets), feature_coef.copy(), problem.sizes.heavy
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
    """`out` gets the residuals of the last candidate."""
    rows, heavy = np.flatnonzero(problem.weights), problem.sizes.heavy
    if np.ptp(problem.groups[rows]) == 0:
        return np.full(len(candidates), np.inf)
    fits = [[(at, equations.at(a, at)) for a, at in by_ridge(each)] for each in candidates]
    squares = np.zeros(len(candidates))
    for members in by_size(problem.groups, rows, design.p):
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
                misses = targets[..., columns] - np.tensordot(coordinates, posterior.coef, 1)
                left_out = _without_leverage(posterior.whiten(coordinates), misses)
                squares[i] += np.sum(left_out[problem.scored[members]] ** 2) / targets.shape[2]
                if out is not None:
                    out[members[..., np.newaxis], columns] = left_out / roots
    return squares / float(problem.weights @ problem.scored)


def _without_leverage(whitened: FloatArray, misses: FloatArray) -> FloatArray:
    """Solve (I − H) r = misses for each group, where H is its block of the hat matrix."""
    slack = np.eye(whitened.shape[1]) - whitened @ whitened.swapaxes(1, 2)
    if (np.linalg.eigvalsh(slack) <= _LEAST_SLACK).any():
        return np.full_like(misses, np.inf)
    return np.asarray(np.linalg.solve(slack, misses))


def _refit_without(
    group: IntArray, design: Design, sums: Sums, problem: Problem
) -> tuple[Sums, NormalEquations]:
    """The sums over the group's scored samples, and the fit of all other groups."""
    inside, heavy = np.zeros(len(problem.weights), dtype=bool), problem.sizes.heavy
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

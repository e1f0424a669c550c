"""The direct solver for fewer features than samples. It never holds all the features."""

from collections.abc import Callable, Iterator

import numpy as np

from rfkernels._base.checks import FloatArray
from rfkernels._solvers.arrays import column_dots
from rfkernels._solvers.normal import NormalEquations, cross_products
from rfkernels._solvers.problem import Problem, Solution, gaussian_log_likelihood, warn_singular

# Each call is one pass over the samples: consecutive rows, and their features.
FeatureStream = Callable[[], Iterator[tuple[slice, FloatArray]]]

# Nearer to 1 than this, a leverage says only that the other samples cannot predict this one.
_LEAST_SLACK = 1e-13


def normal_equations(stream: FeatureStream, p: int, problem: Problem) -> NormalEquations:
    data = np.column_stack([problem.weights, problem.targets])
    total = np.zeros((p + data.shape[1],) * 2)
    for part, features in stream():
        total += cross_products(features, data[part])
    return NormalEquations(total, p, problem.fit_intercept)


def solve_primal(stream: FeatureStream, p: int, problem: Problem) -> Solution:
    """Give the dual solver's answer in three passes: sums, leave-one-out errors, residuals."""
    equations = normal_equations(stream, p, problem)
    candidates = problem.candidates(equations.trace)
    errors = _loo_errors(stream, equations, problem, candidates)
    best = int(errors.argmin())
    alpha = candidates[best]
    feature_coef, intercept = equations.solve(alpha)
    squared_norm = column_dots(feature_coef, feature_coef)

    # The dual coefficients are the weighted residuals over α. Without a ridge they are the least
    # ones that give the same function.
    singular = alpha <= equations.cutoff
    if singular.any():
        warn_singular()
    least = equations.vectors @ (equations.gains(alpha) ** 2 * equations.projected)
    coef = np.empty_like(problem.targets)
    for part, features in stream():
        residuals = problem.targets[part] - intercept - features @ feature_coef
        coef[part] = (features - equations.feature_mean) @ least
        np.divide(residuals, alpha, out=coef[part], where=~singular)

    support = np.flatnonzero(problem.weights)
    weights, coef = problem.weights[support], coef[support]
    amplitude = (squared_norm + alpha * (weights @ coef**2)) / len(support)
    log_likelihood = None
    if not singular.any():
        log_det = _log_determinant(equations, alpha, len(support)) - np.log(weights).sum()
        log_likelihood = gaussian_log_likelihood(amplitude, log_det, len(support))
    return Solution(
        support,
        weights[:, np.newaxis] * coef,
        intercept,
        alpha,
        squared_norm,
        feature_coef=feature_coef,
        amplitude=amplitude,
        log_likelihood=log_likelihood,
        loo_error=float(errors[best]),
    )


def _loo_errors(
    stream: FeatureStream, equations: NormalEquations, problem: Problem, candidates: FloatArray
) -> FloatArray:
    errors = np.zeros(len(candidates))
    intercept_share = problem.fit_intercept / equations.total_weight
    for part, features in stream():
        weights = problem.weights[part, np.newaxis]
        targets = problem.targets[part] - equations.target_mean
        coordinates = equations.coordinates(features)
        squares = coordinates**2
        for i, alpha in enumerate(candidates):
            gains = equations.gains(alpha)
            residuals = targets - coordinates @ (gains * equations.projected)
            slack = 1 - weights * (squares @ gains + intercept_share)
            left_out = np.full_like(slack, np.inf)
            np.divide(residuals, slack, out=left_out, where=slack > _LEAST_SLACK)
            errors[i] += (weights * left_out**2).sum(axis=0).mean()
    return errors / equations.total_weight


def _log_determinant(equations: NormalEquations, alpha: FloatArray, n: int) -> FloatArray:
    """log det(SKS + αI) by Sylvester's identity, with the centring undone as a rank-one update."""
    gains = equations.gains(alpha)
    mean = equations.feature_mean @ equations.vectors
    log_det: FloatArray = (n - len(gains)) * np.log(alpha) - np.log(gains).sum(axis=0)
    log_det += np.log1p(equations.total_weight * (mean**2 @ gains))
    return log_det

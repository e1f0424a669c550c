"""The errors of a fit on the samples that it held out, with their standard errors."""

from typing import NamedTuple, Self

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._solvers.arrays import capped
from rfkernels._solvers.problem import Problem


class HeldOut(NamedTuple):
    """Samples, and what was predicted for each without its group."""

    targets: FloatArray  # (m, t)
    residuals: FloatArray  # (m, t)
    guesses: FloatArray  # (m, t): the mean target of the other groups.
    weights: FloatArray  # (m,)
    groups: IntArray  # (m,)
    diagonal: FloatArray  # (m,), of the Gram matrix.
    rows: IntArray  # (m,): their numbers among the training samples.

    @classmethod
    def of(cls, problem: Problem, residuals: FloatArray, rows: IntArray) -> Self:
        """Keep the samples whose `residuals` are not NaN."""
        targets, weights, groups = problem.targets, problem.weights, problem.groups
        guesses = _means_of_others(targets, weights, groups)[groups]
        parts = targets, residuals, guesses, weights, groups, problem.diagonal, rows
        return cls._make(each[~np.isnan(residuals).all(axis=1)] for each in parts)

    def squared_errors(self) -> tuple[float, float, float]:
        """The mean squared error, its standard error, and the error of a constant guess."""
        with np.errstate(over="ignore"):
            losses = np.mean(self.residuals**2, axis=1)
        baseline = np.mean((self.targets - self.guesses) ** 2, axis=1)
        errors = mean_and_error(losses, self.weights, self.groups)
        return *errors, mean_and_error(baseline, self.weights, self.groups)[0]

    def losses(self, shares_scale: bool) -> FloatArray:
        """The losses that compare kernels, in units of each target's variance.

        None counts for more than a miss by the targets' whole range, so that a few wild predictions
        cannot hide what a kernel does for all other samples.
        """
        variances = np.average((self.targets - self.guesses) ** 2, 0, capped(self.weights))
        variances = variances.mean() if shares_scale else variances
        misses = np.fmin(np.abs(self.residuals), np.ptp(self.targets, axis=0))
        return np.asarray(np.mean(misses**2 / np.where(variances > 0, variances, np.inf), axis=1))


def mean_and_error(
    losses: FloatArray, weights: FloatArray, groups: IntArray
) -> tuple[float, float]:
    """A weighted mean, and its standard error by the jackknife over groups."""
    if not np.isfinite(losses).all():
        return np.inf, np.inf
    mean, present = float(weights / weights.sum() @ losses), np.unique(groups)
    if len(present) < 3:  # Two groups predict each other, and often equally badly.
        return mean, np.inf
    shifts = _means_of_others(losses[:, np.newaxis] - mean, weights, groups)[present, 0]
    return mean, float(np.hypot.reduce(shifts) * np.sqrt(1 - 1 / len(present)))


def _means_of_others(values: FloatArray, weights: FloatArray, groups: IntArray) -> FloatArray:
    """For each group, the weighted mean of the rows outside it, or 0 if there are none."""
    shares = weights[:, np.newaxis] / weights.sum()
    sums = np.zeros((groups.max() + 3, values.shape[1] + 1))
    np.add.at(sums, groups + 1, np.hstack([shares, shares * values]))
    # Taking a group off the total would cancel if it held nearly all the weight.
    others = sums.cumsum(axis=0)[:-2] + sums[::-1].cumsum(axis=0)[-3::-1]
    return np.asarray(others[:, 1:] / np.where(others[:, :1] > 0, others[:, :1], np.inf))

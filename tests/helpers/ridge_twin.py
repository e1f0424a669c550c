"""Ridge regression written as plainly as possible, and small problems to try it on."""

import numpy as np
from probes import Spy
from scipy import optimize

import rfkernels as rk
from rfkernels._base import parts
from rfkernels._estimators import fitted
from rfkernels._gram import local
from rfkernels._kernels.sampling import layer
from rfkernels._solvers import nystrom, primal


def sample(n, n_targets=None, *, seed=0, noise=0.1):
    """Sequences, and smooth noisy targets with a mean that an intercept must absorb."""
    X = rk.datasets.sphere_sequences(n, 3, 3, seed=seed)
    rng = np.random.default_rng(seed + 100)
    projections = X[:, 1:] @ np.linspace(-1, 2, 3 * (n_targets or 1)).reshape(3, -1)
    y = 2 + np.sin(projections).mean(axis=1) + X[:, 0, :1] ** 2
    y += noise * rng.standard_normal(y.shape)
    return X, y if n_targets else y[:, 0]


def uneven_weights(n):
    return np.random.default_rng(7).uniform(0.2, 3.0, n)


def use_small_blocks(monkeypatch):
    """Make small problems stream as large ones do."""
    monkeypatch.setattr(nystrom, "_FACTOR_ENTRIES", 2000)
    monkeypatch.setattr(primal, "_ENTRIES", 500)
    monkeypatch.setattr(layer, "_FEATURES_HELD", 2000)
    monkeypatch.setattr(fitted, "_LONGEST_SIDE", 64)
    for module in (parts, local, fitted):
        monkeypatch.setattr(module, "_BLOCK_ENTRIES", 1000)


def bordered(K, alpha, weights, fit_intercept):
    """The matrix of the optimality conditions: the last row says that Σa = 0, or that b = 0."""
    border = np.full((len(K), 1), float(fit_intercept))
    corner = np.array([[float(not fit_intercept)]])
    return np.block([[K + np.diag(alpha / weights), border], [border.T, corner]])


def fit(K, y, alpha, weights, fit_intercept, solve=np.linalg.solve):
    solution = solve(bordered(K, alpha, weights, fit_intercept), np.append(y, 0)[:, None])[:, 0]
    return solution[:-1], solution[-1]


def left_out(K, y, alpha, weights, fit_intercept, groups=None, **options):
    """The residuals, by one refit for each group."""
    residuals, groups = np.empty(len(y)), np.arange(len(y)) if groups is None else np.array(groups)
    for group in np.unique(groups):
        out, rest = groups == group, groups != group
        problem = K[rest][:, rest], y[rest], alpha, weights[rest], fit_intercept
        coef, intercept = fit(*problem, **options)
        residuals[out] = y[out] - K[out][:, rest] @ coef - intercept
    return residuals


def loo_error(K, y, alpha, weights, *others, **options):
    return np.average(left_out(K, y, alpha, weights, *others, **options) ** 2, weights=weights)


class CountingKernel(rk.AttentionKernel):
    """Records the shape of every matrix that it is asked for."""

    shapes = []  # noqa: RUF012  Shared on purpose, since estimators copy their kernel.

    def prepare(self, *arguments):
        return Spy(super().prepare(*arguments), on_matrix=self.record)

    def record(self, x, y):
        self.shapes.append((len(x), None if y is None else len(y)))

    @classmethod
    def fresh(cls, **params):
        cls.shapes.clear()
        return cls(**params)


def least_squared_norm(eigenvalues, energies, error):
    """That of the ridge solution which leaves the share `error` of the energies."""

    def excess(log_k):
        return energies @ (1 + eigenvalues / np.exp(log_k)) ** -2 - error * energies.sum()

    k = np.exp(optimize.brentq(excess, -60, 10))
    return energies @ (eigenvalues / (eigenvalues + k) ** 2)

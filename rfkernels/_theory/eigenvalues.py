"""Mercer eigenvalues of the attention and exp kernels with one key, on uniform unit tokens.

The kernel is 2 Σ c_l u^l v^(l+1), with u = (1 + ⟨x_0, x_0'⟩)/2 and v the same for the keys. So
λ_ab = 2 Σ c_l μ_a(l) μ_b(l+1), where μ_a(l) is the harmonic of degree a of ((1 + t)/2)^l. Every
term is positive, so the smallest eigenvalues are as accurate as the largest. The tangent kernel
has (1 + l) c_l in place of c_l.
"""

import math

import numpy as np
from scipy.special import erfc, gammaln, logsumexp

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._runtime.memory import require_memory
from rfkernels._theory.assumptions import Model
from rfkernels._theory.sphere import log_rising


class Eigenvalues:
    """The eigenvalues with degrees up to `max_degree`."""

    def __init__(self, model: Model, d: int, max_degree: int) -> None:
        is_exp = model.family == "exp"
        powers, logs = (
            _exp_series(max_degree) if is_exp else _relu_series(max_degree, model.tangent)
        )
        self._log_weights = logs + np.log1p(powers * model.tangent) + math.log(model.scale)
        self._diagonal = (2 * math.e**2 if is_exp else 1.0) * (1 + model.tangent) * model.scale
        require_memory(
            8 * 8 * (max_degree + 1) * len(powers),
            f"The table of eigenvalues up to degree {max_degree:,}",
            "Lower the degree.",
        )
        self._query = log_affine_harmonics(powers, d, max_degree)
        self._key = log_affine_harmonics(powers + 1, d, max_degree)

    def logs(self, a: IntArray, b: IntArray) -> FloatArray:
        """log λ_ab for pairs of degrees, however small λ is."""
        pieces = np.array_split(np.arange(len(a)), len(a) // 256 + 1)
        summands = (self._query[a[i]] + self._key[b[i]] + self._log_weights for i in pieces)
        return np.concatenate([logsumexp(logs, axis=1) for logs in summands])

    def table(self) -> FloatArray:
        """λ_ab at [a, b]."""
        with np.errstate(under="ignore"):
            return np.asarray(np.exp(self._query + self._log_weights) @ np.exp(self._key).T)

    def trace(self, n_keys: int) -> float:
        """The mean of K(x, x): a key against itself, and against each of the others."""
        another = math.exp(logsumexp(self._key[0] + self._log_weights))
        return self._diagonal / n_keys + (1 - 1 / n_keys) * another


def log_affine_harmonics(powers: FloatArray, d: int, max_degree: int) -> FloatArray:
    """log μ_a(l), with a down and l across."""
    half = (d - 1) / 2
    first = log_rising(half, half) - log_rising(powers + half, half)
    below = np.arange(max_degree)[:, None]
    with np.errstate(divide="ignore"):  # A polynomial has no harmonics above its degree.
        ratios = np.log(np.maximum(powers - below, 0) / (powers + below + d - 1))
    return np.cumsum(np.vstack([first, ratios]), axis=0)


def _exp_series(max_degree: int) -> tuple[FloatArray, FloatArray]:
    """The powers l and log(2 c_l). Beyond the degree, the terms fall as a Poisson tail."""
    powers = np.arange(max_degree + 20 * math.isqrt(max_degree) + 40.0)
    return powers, math.log(2) + 1 - gammaln(powers + 1)


def _relu_series(max_degree: int, tangent: bool) -> tuple[FloatArray, FloatArray]:
    """Powers l and log weights, with which a sum over l stands for the one with 2 c_l.

    At d = 2 the terms fall only as l^-3.5, and peak near the degree squared. But they are smooth
    in l. So a smooth step hands the sum over even l to an integral, which by Poisson's formula
    loses nothing, and the trapezoid rule in log l takes the integral.
    """
    start = max_degree + 40
    evens = np.arange(2.0, start + 100, 2)
    step = min(0.05, 0.5 / math.sqrt(start))
    beyond = 40 * np.exp(np.arange(0, (24 if tangent else 14) + 2 * math.log(start), step))
    powers = np.concatenate([evens, max_degree + beyond])

    handover = (powers - start - 50) / 8
    shares = np.concatenate([erfc(handover[: len(evens)]), erfc(-handover[len(evens) :])]) / 2
    shares[len(evens) :] *= step * beyond / 2
    # c_2j = Γ(j − 1/2) / (4 π^1.5 (2j − 1) j!)
    log_series = -log_rising(powers / 2 - 0.5, 1.5) - np.log(2 * math.pi**1.5 * (powers - 1))
    return (
        np.concatenate([[0.0, 1.0], powers]),
        np.concatenate([np.log([1 / math.pi, 1 / 2]), log_series + np.log(shares)]),
    )

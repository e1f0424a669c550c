"""Functions of a correlation as sums of powers, each of which factorises: (s c)^p = s^p c^p."""

import math
from typing import NamedTuple, Self

import numpy as np

from rfkernels._base.checks import FloatArray
from rfkernels._simd.coefficients import EVEN_KAPPA, EVEN_SLOPE, EVEN_TANGENT

_NEGLIGIBLE = 1e-15


class PowerSum(NamedTuple):
    """Coefficients in levels of three, where each level's powers come from those before.

    The exponents are (0, 1, 2), (3, 4, 5), ..., or if `doubling`, (0, 1, 2), (4, 6, 14),
    (8, 10, 12), (16, 20, 24), ..., which resolve a singularity at +-1.
    """

    coefficients: FloatArray  # (levels, 3)
    reaches: FloatArray  # (levels,): up to this size of the correlation, a level may be the last.
    doubling: bool

    @classmethod
    def taylor(cls, coefficients: FloatArray) -> Self:
        levels = np.pad(coefficients, (0, -len(coefficients) % 3)).reshape(-1, 3)
        return cls(levels, np.zeros(len(levels)), False)

    @classmethod
    def fitted(cls, linear: float, even: FloatArray) -> Self:
        """From the coefficient of rho, and those of rho^2 to the powers 0 to 8, 10, 12, 16, ..."""
        levels = np.r_[even[0], linear, even[[1, 2, 3, 7, 4, 5, 6]], even[8:]].reshape(-1, 3)
        # The last power in hand stands in for all that are left out.
        last_exponents = np.r_[2, 14, 12 * 2.0 ** np.arange(len(levels) - 2)]
        left_out = np.abs(levels).sum(axis=1)[::-1].cumsum()[::-1][1:]
        reaches = np.r_[(_NEGLIGIBLE / left_out) ** (1 / last_exponents[:-1]), 1.0]
        reaches[:2] = 0  # Their powers are out of order.
        return cls(levels, reaches, True)


class Moments(NamedTuple):
    """G(rho) = E[act(Z) act(Z')] for standard normals of correlation rho, and its relatives."""

    plain: PowerSum  # G
    slope: PowerSum  # rho dG/drho
    tangent: PowerSum  # Their sum.
    is_linear: bool = False  # Then the first two are equal.

    @classmethod
    def taylor(cls, coefficients: FloatArray) -> Self:
        exponents = np.arange(len(coefficients))
        plain, slope, both = (
            PowerSum.taylor(coefficients * f) for f in (1, exponents, 1 + exponents)
        )
        return cls(plain, slope, both)


RELU = Moments(
    PowerSum.fitted(1 / 4, EVEN_KAPPA),
    PowerSum.fitted(1 / 4, np.r_[0, EVEN_SLOPE]),
    PowerSum.fitted(1 / 2, EVEN_TANGENT),
)
IDENTITY = Moments.taylor(np.array([0.0, 1.0]))._replace(is_linear=True)


def exp_moments(variance: float) -> Moments:
    """Those of exp(sqrt(variance) Z), whose G is exp(variance (1 + rho)), as shares of G(1)."""
    shares = [math.exp(-variance)]
    while len(shares) < variance + 2 or shares[-1] * len(shares) > _NEGLIGIBLE / 10:
        shares.append(shares[-1] * variance / len(shares))
    return Moments.taylor(np.array(shares[:-1]))

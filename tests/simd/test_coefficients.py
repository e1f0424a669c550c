"""The stored approximations are those that the script fits, and are as good as they must be."""

import subprocess
import sys
from pathlib import Path

import mpmath as mp
import numpy as np
import pytest

from rfkernels._simd import coefficients

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "fit_coefficients.py"
EXPONENTS = sorted({*range(9), *(base * 2**k for base in (4, 5, 6) for k in range(24))})
RATES = np.r_[0, np.geomspace(1e-15, 80, 1500)]  # -log w, and none of them a node of the fit.
POWERS = np.exp(-np.outer(RATES, EXPONENTS))


@pytest.fixture(scope="module")
@mp.workdps(40)
def even_kappa():
    rhos = [mp.exp(-mp.mpf(rate) / 2) for rate in RATES]
    kappas = [(r * (mp.pi - mp.acos(r)) + mp.sqrt(1 - r * r)) / (2 * mp.pi) - r / 4 for r in rhos]
    return np.array(kappas, dtype=float)


def fits(weights, even_kappa):
    return np.abs(POWERS @ weights - even_kappa).max() < 3e-14


def test_the_sum_of_powers_is_kappa_everywhere(even_kappa):
    assert fits(coefficients.EVEN_KAPPA, even_kappa)


def test_every_coefficient_counts_even_if_their_sum_stays(even_kappa):
    moves = 1e-11 * np.diff(np.eye(len(EXPONENTS)), axis=0)
    assert not any(fits(coefficients.EVEN_KAPPA + move, even_kappa) for move in moves)


@mp.workdps(40)
def fits_the_tangent(weights):
    exponents = sorted({*range(9), *(base * 2**k for base in (4, 5, 6) for k in range(44))})
    rates = RATES[(RATES == 0) | (RATES > 1e-13)]
    rhos = [mp.exp(-mp.mpf(rate) / 2) for rate in rates]
    even = [(2 * r * mp.asin(r) + mp.sqrt(1 - r * r)) / (2 * mp.pi) for r in rhos]
    return (
        np.abs(np.exp(-np.outer(rates, exponents)) @ weights - np.array(even, float)).max() < 1e-12
    )


def test_the_sum_of_powers_is_the_tangent_kernel_everywhere():
    assert fits_the_tangent(coefficients.EVEN_TANGENT)


@pytest.mark.slow
def test_the_script_reproduces_the_coefficients(even_kappa):
    fitted = {}
    exec(subprocess.check_output([sys.executable, SCRIPT]), fitted)
    # These powers are nearly dependent, so the digits follow the LAPACK in use; the fit does not.
    assert fits(fitted["EVEN_KAPPA"], even_kappa)
    assert fits_the_tangent(fitted["EVEN_TANGENT"])
    for name in (name for name in vars(coefficients) if name.isupper() and "EVEN" not in name):
        np.testing.assert_equal(fitted[name], getattr(coefficients, name))

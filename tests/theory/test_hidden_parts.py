"""Divergence that a larger term hides, terms that cancel, and samples that dwarf the others."""

import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest

import rfkernels as rk
from rfkernels import targets
from rfkernels.targets import key_power, key_series

EXP, RELU = rk.ExpAttentionKernel(), rk.AttentionKernel()


def geometric(ratio, size=1):
    return lambda n: size * Fraction(1, ratio**n)


@pytest.mark.parametrize("measure", [rk.rkhs_norm, rk.complexity])
@pytest.mark.parametrize(
    "divergent",
    [
        key_series([1, 0], geometric(30)),
        key_series([0, 1], geometric(100)),
        1e-30 * key_series([0.6, 0.8], geometric(30)),
        targets.query_series([1, 0], geometric(30)),
    ],
    ids=["same", "orthogonal", "tiny", "query"],
)
@pytest.mark.slow
def test_a_finite_term_hides_no_divergent_one(measure, divergent):
    finite = key_series([1, 0], targets.exp)
    assert measure(finite, EXP) < math.inf == measure(divergent, EXP)
    assert measure(finite + divergent, EXP) == math.inf


def test_nor_within_one_series():
    both = key_series([1, 0], lambda n: targets.exp(n) + Fraction(1, 30**n))
    assert rk.rkhs_norm(both, EXP) == math.inf


@pytest.mark.slow
def test_divergent_terms_that_cancel_leave_a_finite_norm():
    finite, divergent = key_series([1, 0], targets.exp), key_series([1, 0], geometric(30))
    found = rk.rkhs_norm(finite + divergent - divergent, EXP)
    assert found == pytest.approx(rk.rkhs_norm(finite, EXP))


@pytest.mark.parametrize("step", [1e-7, 1e-8])
@pytest.mark.parametrize("kernel", [RELU, EXP], ids=repr)
def test_a_difference_quotient_has_the_norm_of_the_derivative(kernel, step):
    quotient = (key_power([1, step, 0], 2) - key_power([1, 0, 0], 2)) / step
    derivative = (key_power([1, 1, 0], 2) - key_power([1, -1, 0], 2)) / 2  # 2 x₀ x₁
    assert rk.rkhs_norm(quotient, kernel) == pytest.approx(rk.rkhs_norm(derivative, kernel))


def test_lost_digits_are_an_error():
    quotient = (key_power([1, 1e-60, 0], 2) - key_power([1, 0, 0], 2)) / 1e-60
    with pytest.raises(ValueError, match="Digits are lost"):
        rk.rkhs_norm(quotient, RELU)
    with pytest.raises(ValueError, match="Digits are lost"):
        quotient(rk.datasets.sphere_sequences(5, 2, 3))


@pytest.mark.parametrize("function", [np.tanh, np.sinc, math.exp, mpmath.sin])
@pytest.mark.parametrize(
    "make",
    [lambda a: key_series([1, 0], a), lambda a: targets.correlation_series(a, d=2)],
)
def test_a_function_is_not_its_coefficients(make, function):
    with pytest.raises(ValueError, match="key_function"):
        make(function)


def test_a_target_shows_its_first_terms():
    assert "0.5" in repr(key_series([1, 0], targets.exp))


def test_the_spectrum_beside_a_dominant_sample():
    X = rk.datasets.sphere_sequences(20, 3, 3)
    X[7] *= 4
    with mpmath.workdps(200):
        exact = mpmath.eigsy(mpmath.matrix(EXP(X).tolist()), eigvals_only=True)
    expected = np.array(sorted(map(float, exact), reverse=True))
    assert expected[0] > 1e40 * expected[1]
    np.testing.assert_allclose(rk.empirical_spectrum(EXP, X), expected / 20, rtol=1e-9)
    dimension = rk.effective_dimension(EXP, X, alpha=0.1)
    assert dimension == pytest.approx(np.sum(expected / (expected + 0.1)))


def test_a_dominant_sample_leaves_the_lower_bound_as_sharp():
    f, X = key_power([1, 0, 0], 2), rk.datasets.sphere_sequences(60, 3, 3)
    without = rk.rkhs_norm_lower_bound(f, EXP, X[1:])
    X[0] *= 4
    assert rk.rkhs_norm_lower_bound(f, EXP, X) == pytest.approx(without, rel=1e-4)

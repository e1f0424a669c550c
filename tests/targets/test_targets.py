"""Targets evaluate to their formulas, on every form of input, and refuse what they cannot mean."""

import decimal
import math
import pickle
from fractions import Fraction

import numpy as np
import pytest
from numpy.polynomial.hermite_e import HermiteE
from scipy import special, stats

import rfkernels as rk
from rfkernels import targets

RNG = np.random.default_rng(1)
BETA, S = RNG.normal(size=3) / 2, RNG.normal(size=(3, 3)) / 2
A = RNG.normal(size=(3, 3, 3))
D = {degree: RNG.normal(size=(4,) * (2 * degree + 1)) for degree in range(5)}


def hermite_formula(degree):
    def F(q, k):
        h, q, k = q @ k, np.append(q, 1), np.append(k, 1)
        if degree < 2:
            weight = [h * stats.norm.cdf(h) + stats.norm.pdf(h), stats.norm.cdf(h)][degree]
        else:
            weight = stats.norm.pdf(h) * HermiteE.basis(degree - 2)(h)
        u = k
        for _ in range(degree):
            u = np.multiply.outer(np.outer(q, k), u)
        return weight * np.sum(u * D[degree])

    return F


CASES = {
    "key power": (targets.key_power(BETA, 3), lambda q, k: (BETA @ k) ** 3),
    "zeroth power": (targets.key_power(np.zeros(3), 0), lambda q, k: 1),
    "zero direction": (targets.key_series(np.zeros(3), targets.cos), lambda q, k: 1),
    "query power": (targets.query_power(BETA, 2), lambda q, k: (BETA @ q) ** 2),
    "correlation": (targets.correlation_power(2), lambda q, k: (q @ k) ** 2),
    "scaled identity": (
        targets.correlation_power(3, S=-2 * np.eye(3)),
        lambda q, k: -8 * (q @ k) ** 3,
    ),
    "(80)": (
        targets.correlation_power(3, beta=BETA, S=S),
        lambda q, k: (q @ S @ k) ** 3 * (BETA @ k),
    ),
    "list": (
        targets.key_series(BETA, [1, 0, Fraction(1, 2)]),
        lambda q, k: 1 + (BETA @ k) ** 2 / 2,
    ),
    "exp": (targets.query_series(BETA, targets.exp), lambda q, k: np.exp(BETA @ q)),
    "arctan": (
        targets.key_series(BETA, targets.z_arctan(4)),
        lambda q, k: BETA @ k * np.arctan(BETA @ k / 4),
    ),
    "(16)": (
        targets.correlation_series(
            targets.cos, S=S, G=targets.taylor({(1, 2): A, (0, 0): -2}, d=3)
        ),
        lambda q, k: np.cos(q @ S @ k) * (np.einsum("ijk,i,j,k", A, q, k, k) - 2),
    ),
    "taylor": (targets.taylor({(2, 1): A}, d=3), lambda q, k: np.einsum("ijk,i,j,k", A, q, q, k)),
    "arithmetic": (
        sum([np.float64(3) * targets.key_power(BETA, 1), -targets.correlation_power(1) / 4])
        - targets.hermite({0: D[0]}, d=3) * 2,
        lambda q, k: 3 * BETA @ k - q @ k / 4 - 2 * hermite_formula(0)(q, k),
    ),
} | {f"hermite {k}": (targets.hermite({k: D[k]}, d=3), hermite_formula(k)) for k in D}


@pytest.mark.parametrize("name", CASES)
def test_values_on_ragged_tokens_of_any_norm(name, rng):
    f, F = CASES[name]
    X = [rng.normal(size=(length, 3)) for length in (2, 5, 3, 4)]
    X[1][0] = X[2][1] = 0
    expected = [np.mean([F(x[0], key) for key in x[1:]]) for x in X]
    np.testing.assert_allclose(f(X), expected, rtol=1e-11, atol=1e-13)


def test_values_do_not_depend_on_the_workspace(monkeypatch, rng):
    f, X = CASES["(16)"][0], rng.normal(size=(7, 4, 3)) / 2
    whole = f(X)
    monkeypatch.setattr("rfkernels._targets.target._WORKSPACE", 9)
    monkeypatch.setattr("rfkernels._targets.factors._WORKSPACE", 9)
    np.testing.assert_allclose(f(X), whole, rtol=1e-12)


def test_every_form_of_input(rng):
    f, X = CASES["(80)"][0], rng.integers(-3, 4, size=(7, 4, 3)).astype(float)
    padded = np.concatenate([X, np.full((7, 1, 3), np.nan)], axis=1)
    masked = rk.Sequences.from_padded(padded, ~np.isnan(padded[..., 0]))
    for form in (X.tolist(), X.astype(np.float16), X.astype(int), np.asfortranarray(X), masked):
        np.testing.assert_array_equal(f(form), f(X))
    assert f(X[:1]).shape == (1,)
    assert f(X[:0]).shape == f([]).shape == (0,)
    assert targets.key_power([2], 2)([[[1], [3]]]).tolist() == [36]


@pytest.mark.parametrize(
    "a",
    [
        lambda k: 1 / math.factorial(k),  # Underflows.
        lambda k: 1.0 / math.factorial(k),  # Raises OverflowError.
        lambda k: 1 / special.factorial(k),  # Divides by inf.
        lambda k: np.float64(100) ** k / special.factorial(k) / np.float64(100) ** k,  # NaN.
    ],
)
def test_coefficient_functions_may_run_out_of_floats(a):
    assert targets.key_series([2.0], a)([[[0], [1.5]]]) == pytest.approx(math.exp(3), rel=1e-14)


def test_a_target_keeps_its_own_copy_and_pickles(rng):
    beta, matrix, X = BETA.copy(), S.copy(), rng.normal(size=(3, 4, 3)) / 2
    f = targets.correlation_series(lambda k: 0.1**k, S=matrix, G=targets.key_power(beta, 1))
    before = f(X)
    beta[:] = matrix[:] = 0
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(f))(X), before)


def test_the_callers_decimal_settings_do_not_matter():
    with decimal.localcontext(prec=2, traps=[decimal.FloatOperation, decimal.Inexact]):
        f = 1.2345 * targets.key_series([1.0, 0], targets.exp) / 2
        assert f([[[0, 0], [1, 0]]]) == pytest.approx(1.2345 * math.e / 2, rel=1e-14)


@pytest.mark.parametrize(
    ("a", "z", "message"),
    [
        (targets.z_arctan(2), 2.5, "does not converge"),
        (targets.z_arctan(2), 1.9999, "does not converge"),
        (lambda k: math.exp(math.lgamma(k + 1) - 8 * k), 1, "does not converge"),
        (targets.cos, 40, "cancels"),
    ],
)
def test_a_series_is_not_evaluated_where_it_fails(a, z, message):
    with pytest.raises(ValueError, match=message):
        targets.key_series([1], a)([[[0], [z]]])


def test_a_series_is_evaluated_at_its_root():
    assert targets.key_series([1], targets.cos)([[[0], [math.pi / 2]]]) == pytest.approx(
        0, abs=1e-15
    )


@pytest.mark.parametrize("f", [targets.key_power([1], 400), targets.correlation_power(1)])
def test_overflow_is_an_error(f):
    with pytest.raises(OverflowError, match="overflows on sequence"):
        f([[[1], [1]], [[1e200], [1e200]]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: targets.key_power([[1, 0]], 2), "beta must have shape"),
        (lambda: targets.key_power([1, np.nan], 2), r"beta\[1\] is NaN"),
        (lambda: targets.key_power([1j], 2), "Complex"),
        (lambda: targets.query_power([1], -1), "p must be an integer"),
        (lambda: targets.correlation_power(1.5), "q must be an integer"),
        (lambda: targets.correlation_power(1, S=np.ones((2, 3))), "S must have shape"),
        (lambda: targets.correlation_power(1, d=2, beta=BETA), "d gives 2, beta gives 3"),
        (lambda: targets.key_series([1], 3), "list of coefficients"),
        (lambda: targets.key_series([1], {2: 1.0}), "list of coefficients"),
        (lambda: targets.key_series([1], [1, np.inf]), r"a\[1\]"),
        (lambda: targets.key_series([1], lambda k: np.nan if k == 3 else 1), r"a\(3\)"),
        (lambda: targets.key_series([1], lambda k: 1 / (k - 2)), r"a\(2\) raised"),
        (lambda: targets.correlation_series([1], G=A), "G must be a polynomial"),
        (lambda: targets.correlation_series([1], G=CASES["exp"][0]), "G must be a polynomial"),
        (lambda: targets.taylor({(1, 1): A}, d=3), "2 axes of length 3"),
        (lambda: targets.taylor({3: A}, d=3), "pair of degrees"),
        (lambda: targets.taylor([A], d=3), "must be a dict"),
        (lambda: targets.hermite({1: A}, d=3), "3 axes of length 4"),
        (lambda: targets.z_arctan(0), "eta"),
        (lambda: targets.key_power([1], 1) + targets.key_power(BETA, 1), "d=1 to one with d=3"),
        (lambda: targets.key_power([1], 1) * np.nan, "factor"),
        (lambda: targets.key_power(BETA, 1)(np.ones((2, 3, 2))), "d=2, but the target has d=3"),
        (lambda: targets.key_power(BETA, 1)(np.ones((2, 3))), "ambiguous"),
        (lambda: targets.key_power([1], 1)([[[1], [1]], [[1]]]), "Sequence 1 of X has no keys"),
        (lambda: targets.key_power([1], 1)([[[1], [np.inf]]]), r"X\[0, 1, 0\]"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_targets_do_not_multiply_each_other():
    with pytest.raises(TypeError):
        targets.key_power([1], 1) * targets.key_power([1], 1)

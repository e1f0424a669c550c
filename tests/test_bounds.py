"""Rates against their formulas, and bounds against the quantities they bound."""

import itertools
import math

import numpy as np
import pytest

import rfkernels as rk
from rfkernels import bounds, targets


def test_the_rates_of_theorems_1_and_2():
    options = {"width": 50, "delta": 0.1}
    assert bounds.approximation_rate(9, d=4, **options) == pytest.approx((16 + math.log(50)) * 1.8)
    assert bounds.weight_norm_rates(9, **options) == pytest.approx((3 + math.sqrt(1.8), 1.8))
    expected = 3 * (0.1 + math.sqrt(16 / 5))
    assert bounds.excess_risk_rate(9, n=100, d=4, **options) == pytest.approx(expected)
    assert bounds.excess_risk_rate(math.inf, n=100, d=4, **options) == math.inf


@pytest.mark.parametrize(("n", "best"), [(10**3, 1), (10**12, 2), (10**30, 6)])
def test_theorem_3_takes_the_best_order(n, best):
    """Example 5, with p = 2."""
    sampling = n**-0.5 + math.sqrt(9 / (0.1 * 100 * n))
    rates = {
        L: math.sqrt((2 * L + 2) ** 5 * 8 ** (2 * L + 2)) * sampling
        + 2 / (2 ** (L + 1) * math.factorial(L + 1))
        for L in range(1, 40)
    }
    f = targets.correlation_power(2, beta=[0, 1, 0])
    rate, order = bounds.biased_excess_risk_rate(f, sup_norm=2, n=n, width=100 * n, delta=0.1)
    assert order == min(rates, key=rates.get) == best
    assert rate == pytest.approx(rates[order], rel=1e-12)


def test_theorem_3_for_a_zero_and_a_divergent_target():
    options = {"sup_norm": 1, "n": 100, "width": 100, "delta": 0.1}
    slow = targets.correlation_series(lambda k: 0.5**k, d=2)
    assert bounds.biased_excess_risk_rate(slow, **options)[0] == math.inf
    assert bounds.biased_excess_risk_rate(0 * slow, **options)[0] == 0


def test_the_finite_width_approximant_converges_as_one_over_root_width(rng):
    kernel, widths = rk.AttentionKernel(), [4, 16, 64, 256]
    centres, X = np.split(rk.datasets.sphere_sequences(70, 3, 4), [10])
    a = rng.normal(size=10)
    f, norm = kernel(X, centres) @ a, math.sqrt(a @ kernel(centres) @ a)
    squares = np.array(
        [
            [np.mean((kernel.finite(M, seed=seed)(X, centres) @ a - f) ** 2) for M in widths]
            for seed in range(60)
        ]
    )
    errors = np.sqrt(squares.mean(axis=0))
    # M times the mean square is the same for every M.
    change = np.diff(squares * widths, axis=1)
    assert np.all(np.abs(change.mean(axis=0)) < 4 * change.std(axis=0) / math.sqrt(60))
    assert np.polyfit(np.log(widths), np.log(errors), 1)[0] == pytest.approx(-0.5, abs=0.06)
    assert np.all(errors < [2 * bounds.approximation_bound(norm, width=M) for M in widths])


def test_the_approximation_bounds_on_features_that_nearly_attain_them(rng):
    """With ψ = ±1 and β = 3, f is 0 and the error is the size of a mean of signs."""
    errors = 3 * np.abs(rng.choice([-1, 1], size=(4000, 100)).mean(axis=1))
    assert 0.75 < errors.mean() / bounds.approximation_bound(3, width=100) < 1
    assert np.quantile(errors, 0.99) < bounds.approximation_bound(3, width=100, delta=0.01)
    assert bounds.approximation_bound(3, width=100, delta=math.exp(-2)) == pytest.approx(0.9)


def test_the_rademacher_bound_against_every_sign_pattern(rng):
    kernel, X = rk.BiasedAttentionKernel(2), rng.normal(size=(8, 3, 4))
    signs = np.array(list(itertools.product([-1, 1], repeat=8)))
    suprema = 3 * np.sqrt(np.sum(signs @ kernel(X) * signs, axis=1)) / 8
    bound = bounds.rademacher_bound(3, kernel, X)
    assert suprema.mean() < bound == pytest.approx(np.sqrt(np.mean(suprema**2)))


def test_the_generalization_rate():
    rate = bounds.generalization_rate(3, n=100, width=1000, delta=2 * math.exp(-4))
    assert rate == pytest.approx(81 / 1000 + 3 / 10 + 2 / 10)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bounds.excess_risk_rate(1, n=100, d=2, width=10, delta=0.1), "width > 1/delta"),
        (lambda: bounds.excess_risk_rate(1, n=5, d=2, width=100, delta=0.1), "n > log"),
        (lambda: bounds.approximation_rate(-1, d=2, width=9, delta=0.1), "complexity"),
        (lambda: bounds.approximation_rate(math.nan, d=2, width=9, delta=0.1), "complexity"),
        (lambda: bounds.approximation_bound(1, width=9, delta=1), "delta"),
        (lambda: bounds.approximation_bound(1, width=0), "width"),
        (lambda: bounds.rademacher_bound(1, rk.AttentionKernel(), []), "at least one"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()

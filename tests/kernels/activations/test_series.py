"""The cut Hermite series and its error bound."""

from functools import partial

import naive
import numpy as np
import pytest
from kernel_cases import random_sequences
from scipy.special import eval_hermitenorm, factorial, ndtr

import rfkernels as rk


def coefficient(degree, a):
    if degree < 2:
        return (a * ndtr(a) + naive.density(a), ndtr(a))[degree]
    return naive.density(a) * eval_hermitenorm(degree - 2, -a) / np.sqrt(factorial(degree))


def cut_series(a, b, rho, terms):
    return sum(coefficient(k, a) * coefficient(k, b) * rho**k for k in range(terms))


def tail_bound(a, b, rho, terms):
    tails = [naive.shifted_relu(x, x, 1.0) - cut_series(x, x, 1.0, terms) for x in (a, b)]
    return np.abs(rho) ** terms * np.sqrt(tails[0] * tails[1])


@pytest.mark.parametrize("query", ["first", "all"])
@pytest.mark.parametrize("terms", [1, 2, 3, 10, 70])
def test_series_and_bound_match_their_definitions(terms, query, rng):
    kernel = rk.BiasedAttentionKernel(1.5, offset=0.3, query=query)
    X, Y = (random_sequences(rng, kernel, lengths) for lengths in ([2, 5, 3], [4, 2]))
    gram, bound = kernel.series(X, Y, terms=terms)
    expected = naive.gram(kernel, X, Y, shifted_relu=partial(cut_series, terms=terms))
    naive.assert_accurate(gram, expected, kernel, X, Y)
    assert np.all(
        np.abs(gram - naive.gram(kernel, X, Y)) <= bound + naive.allowed_error(kernel, X, Y)
    )

    X = np.abs(rng.normal(size=(3, 3, 3)))  # With positive key products, no signs cancel.
    X[:, 0] *= rng.choice([-1, 1], (3, 3)) if query == "first" else 1
    X /= 2 * naive.norms(X)[..., None]
    expected = naive.gram(kernel, X, shifted_relu=partial(tail_bound, terms=terms))
    np.testing.assert_allclose(kernel.series(X, terms=terms).error_bound, expected, rtol=1e-7)


def test_the_bound_is_attained_on_the_diagonal_where_convergence_is_slow():
    kernel = rk.BiasedAttentionKernel(0.3, weight_variance=1, offset=0)
    X = np.ones((1, 2, 1))
    for terms, error in [(20, 5e-4), (10_000, 4e-8)]:
        gram, bound = kernel.series(X, terms=terms)
        assert (kernel(X) - gram).item() == pytest.approx(error, rel=0.15)
        assert (kernel(X) - gram).item() == pytest.approx(bound.item(), rel=1e-5)


@pytest.mark.parametrize("terms", [0, -1, 2.5, None, 50_001])
def test_bad_terms(terms):
    with pytest.raises(ValueError, match="terms"):
        rk.BiasedAttentionKernel().series(np.ones((1, 2, 1)), terms=terms)

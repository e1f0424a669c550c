"""Kernels from kernels, and the set kernel, against their definitions."""

import pickle

import naive
import numpy as np
import pytest
from kernel_cases import random_sequences
from probes import bound
from sklearn.base import clone

import rfkernels as rk

A, B = rk.BiasedAttentionKernel(-1.5, offset=0.5), rk.ExpAttentionKernel(0.3, offset=0.2)


def set_gram(gamma, X, Y):
    def entry(x, y):
        return np.exp(-gamma * np.square(x[:, None] - y).sum(axis=2)).mean()

    return np.array([[entry(x, y) for y in Y] for x in X])


def cosines(K):
    return K / np.sqrt(np.outer(K.diagonal(), K.diagonal()))


def rbf(K, gamma):
    return np.exp(-gamma * (K.diagonal() + K.diagonal()[:, None] - 2 * K))


CASES = [
    (A + B, lambda a, b, s: a + b),
    (A * B * rk.SetKernel(0.7), lambda a, b, s: a * b * s),
    (np.float64(2) * A + B * 3, lambda a, b, s: 2 * a + 3 * b),
    (sum([B, A, B]).normalized(), lambda a, b, s: cosines(a + 2 * b)),
    (B * (A + A.normalized()).readout(0.3), lambda a, b, s: b * rbf(a + cosines(a), 0.3)),
    (rk.SetKernel(0.7).readout().normalized() + 0 * A, lambda a, b, s: rbf(s, 1)),
]


@pytest.mark.parametrize("d", [3, 60])  # Wide tokens share their dot products.
@pytest.mark.parametrize(("kernel", "formula"), CASES, ids=lambda each: repr(each)[:9])
def test_against_the_definition(kernel, formula, d, rng):
    X = random_sequences(rng, A, [2, 5, 3, 7, 2], d)
    expected = formula(naive.gram(A, X), naive.gram(B, X), set_gram(0.7, X, X))
    naive.assert_close(kernel(X), expected, 1e-11)
    naive.assert_close(kernel(X[:2], X[2:]), expected[:2, 2:], 1e-11)
    naive.assert_close(kernel.diag(X), expected.diagonal(), 1e-11)
    naive.assert_close(kernel(X, dtype=np.float32), expected, 1e-7)
    assert kernel(X, []).shape == (5, 0)
    names = {name: getattr(rk, name) for name in rk.__all__ if name.endswith("Kernel")}
    for twin in (clone(kernel), pickle.loads(pickle.dumps(kernel)), eval(repr(kernel), names)):
        assert np.array_equal(twin(X), kernel(X))


@pytest.mark.usefixtures("pairs_share")
def test_parts_share_one_pass_over_wide_tokens():
    kernel = (A.normalized() + rk.SetKernel()) * B.readout()
    assert [part.outputs for part in bound(kernel, np.ones((1, 2, 64)) / 8).parts] == [(2,), ()]


def test_many_tiles_and_single_tokens(rng):
    X = rk.PerToken(random_sequences(rng, A, rng.integers(2, 9, 300)))
    a, b = rk.AttentionKernel(query="all", causal=True), rk.TransformerKernel()
    naive.assert_close((a.normalized() * b)(X), cosines(a(X)) * b(X), 1e-11)


def test_the_two_sides_have_parameters_of_their_own():
    kernel = (rk.SetKernel(2.0) + 3.0 * A).readout(0.5)
    twin = clone(kernel).set_params(gamma=1.0, kernel__k1__gamma=4.0, kernel__k2__kernel__bias=2)
    assert repr(twin) == (
        "(SetKernel(gamma=4.0) + 3.0 * BiasedAttentionKernel(bias=2, offset=0.5)).readout(1.0)"
    )
    assert (A + A).set_params(k2__bias=3).k1.bias == -1.5


def test_sums_and_multiples_have_tangent_kernels(rng):
    X = random_sequences(rng, A, [2, 5, 3])
    expected = 2 * naive.gram(A.ntk(), X) + naive.gram(B.ntk(), X)
    naive.assert_close((2 * A + B).ntk()(X), expected, 1e-11)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: A.readout().ntk(), "no tangent kernel"),
        (lambda: (A * B).ntk(), "no tangent kernel"),
        (lambda: (A + rk.SetKernel()).ntk(), r"SetKernel\(\) has no tangent kernel"),
        (lambda: (A + B).finite(10), "no heads of its own"),
        (lambda: -1 * A, "factor must be"),
        (lambda: np.nan * A, "factor must be"),
        (lambda: A.readout(0)(np.ones((1, 2, 2))), "gamma must be"),
        (lambda: rk.SetKernel(-1)(np.ones((1, 2, 2))), "gamma must be"),
        (lambda: (A + B).set_params(k2="rbf")(np.ones((1, 2, 2))), "k2 must be a kernel"),
        (lambda: (B * B)(np.full((1, 2, 1), 5.3)), "overflows float64 on sequence 0"),
        (lambda: (1e300 * B).readout().diag(np.full((1, 2, 1), 4)), "overflows float64"),
        (
            lambda: rk.rkhs_norm(rk.targets.key_power([1, 0], 2), A + B),
            "assumes",
        ),
        (lambda: rk.SetKernel()(rk.PerToken(np.ones((1, 2, 2)))), "no output for each token"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_zero_features_stay_zero_and_huge_ones_are_normalised():
    X = np.array([[[0.0], [0.0]], [[1e40], [1e40]], [[1e-9], [1e-9]]])
    gram = rk.AttentionKernel(offset=0).normalized()(X, dtype=np.float32)
    assert gram.tolist() == [[0, 0, 0], [0, 1, 1], [0, 1, 1]]


def test_a_readout_that_rounding_would_ruin_warns():
    with pytest.warns(UserWarning, match="lost to rounding"):
        rk.AttentionKernel().readout()(np.full((1, 2, 2), 100.0))


@pytest.mark.parametrize("shift", [0, 1e7])
@pytest.mark.parametrize("gamma", [1e-3, 1.0, 40.0, 1e9])  # The last takes plain differences.
def test_the_set_kernel_is_accurate_wherever_the_tokens_lie(gamma, shift, rng):
    X = [x + shift for x in random_sequences(rng, A, [1, 5, 70, 3])]
    X[1][3] = X[1][0] = X[2][9]
    np.testing.assert_allclose(rk.SetKernel(gamma)(X), set_gram(gamma, X, X), rtol=0, atol=1e-12)


def test_the_set_kernel_across_panels_and_beside_an_outlier(rng):
    X = [*random_sequences(rng, A, [2100, 3]), np.full((2, 3), 1e200)]
    with np.errstate(over="ignore"):
        expected = set_gram(2, X, X)
    np.testing.assert_allclose(rk.SetKernel(2)(X), expected, rtol=0, atol=1e-12)


def test_the_set_kernel_of_the_largest_numbers():
    X = np.array([[[1.7e308], [1.6e308]], [[1.7e308], [1.7e308]]])
    assert rk.SetKernel()(X).tolist() == [[0.5, 0.5], [0.5, 1]]


def test_the_set_kernel_sees_only_keys(rng):
    keys = random_sequences(rng, A, [2, 5, 3])
    X, expected = rk.CrossSequences(keys[::-1], keys), set_gram(1, keys, keys)
    naive.assert_close(rk.SetKernel()(X), expected)
    tokens = rk.PerToken(X)[[7, 0, 1, 9]]
    naive.assert_close(rk.SetKernel()(tokens), expected[np.ix_(tokens.groups, tokens.groups)])


def test_a_combination_owns_its_parts():
    kernel = rk.SetKernel(1.0)
    total = (kernel + kernel).set_params(k1__gamma=2.0)
    for other in (2 * kernel, kernel.normalized(), kernel.readout()):
        other.set_params(kernel__gamma=3.0)
    assert (kernel.gamma, total.k1.gamma, total.k2.gamma) == (1, 2, 1)
    doubled = 2 * A
    doubled.ntk().set_params(kernel__kernel__bias=3)
    assert doubled.kernel.bias == -1.5


def test_normalising_what_is_only_rounding_warns():
    X = rk.datasets.sphere_sequences(300, n_keys=1, d=3)
    with pytest.warns(UserWarning, match="mostly rounding"):
        rk.BiasedAttentionKernel(-12.0, offset=0.25).normalized()(X)

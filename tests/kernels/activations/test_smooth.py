"""The smooth kernel against closed forms, double integrals and mpmath, and where it gives up."""

import math
import pickle
import re

import mpmath as mp
import naive
import numpy as np
import pytest
from kernel_cases import random_sequences
from probes import bound

import rfkernels as rk

both_kernels = pytest.mark.parametrize("tangent", [False, True], ids=["plain", "ntk"])


def smooth(tangent, *arguments, **options):
    kernel = rk.SmoothAttentionKernel(*arguments, **options)
    return kernel.ntk() if tangent else kernel


def squared_relu(x):
    return np.maximum(x, 0) ** 2


def centred_gram(term, kernel, X, Y):
    """The Gram matrix from G as a function of the covariance and the two deviations."""

    def entry(x, y):
        (q, k, _, s), (q2, k2, _, s2) = (naive.scores(naive.plain(kernel), z) for z in (x, y))
        covariance = naive.plain(kernel).weight_variance * (q @ q2.T) * (k @ k2.T)
        return np.mean(term(covariance, s[:, None], s2) * (k @ k2.T))

    return np.array([[entry(x, y) for y in Y] for x in X])


def with_opposites(rng, lengths, scale=1.0):
    X = [scale * x for x in random_sequences(rng, None, lengths)]
    return [*X, X[0], -X[0], np.vstack([X[1][:1], -X[1][1:]])]


@both_kernels
@pytest.mark.parametrize("name", naive.ACTIVATIONS)
@pytest.mark.parametrize("query", ["first", "all"])
def test_each_name_against_a_double_integral(name, query, tangent, rng):
    X, kernel = with_opposites(rng, [2, 2]), smooth(tangent, name, 1.5, offset=0, query=query)
    X[0][1] = 0
    naive.assert_accurate(kernel(X), naive.gram(kernel, X), kernel, X)


@both_kernels
@pytest.mark.parametrize("scales", [(1, 1), (1e-3, 2), (2, 0.3)], ids=str)
def test_erf_against_its_closed_form(scales, tangent, rng):
    """Unequal scales give the two batches series of different lengths."""

    def term(covariance, s, s2):
        product = (1 + 2 * s**2) * (1 + 2 * s2**2)
        slopes = 4 / np.pi / np.sqrt(product - 4 * covariance**2)
        return 2 / np.pi * np.arcsin(2 * covariance / product**0.5) + tangent * covariance * slopes

    kernel, same = smooth(tangent, "erf", offset=0), with_opposites(rng, [3, 5, 20])
    X, Y = ([scale * x for x in same] for scale in scales)
    naive.assert_accurate(kernel(X, Y), centred_gram(term, kernel, X, Y), kernel, X, Y)


def test_a_short_series_is_lengthened_against_a_long_one():
    x = np.array([[[1.0, 0.0], [0.0, 1.0]]])
    kernel = rk.SmoothAttentionKernel("erf", offset=0, weight_variance=1.0)
    expected = 2 / np.pi * np.arcsin(2 * 4 / np.sqrt(3 * 33)) * 2
    assert kernel(x, 2 * x).item() == pytest.approx(expected, abs=2e-12)
    assert kernel(2 * x, x).item() == pytest.approx(expected, abs=2e-12)


@both_kernels
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("variance", [1e-6, 1.0, 16.0])
def test_parallel_and_opposite_pairs_against_mpmath(variance, sign, tangent):
    def gelu(x):
        return x * mp.ncdf(x)

    def integrand(z):
        score = 0.5 + mp.sqrt(variance) * z
        slopes = (mp.ncdf(x) + x * mp.npdf(x) for x in (score, sign * score))
        both = gelu(score) * gelu(sign * score) + tangent * sign * variance * mp.fprod(slopes)
        return both * mp.npdf(z)

    kernel = smooth(tangent, "gelu", 0.5, offset=0, weight_variance=variance)
    x, y = [[[1.0], [1.0]]], [[[sign], [1.0]]]
    with mp.workdps(25):
        expected = float(mp.quad(integrand, [-12, -4, -1, 0, 1, 4, 12]))
    naive.assert_accurate(kernel(x, y), [[expected]], kernel, x, y)


@both_kernels
def test_exp_as_a_function_of_ones_own(tangent, rng):
    X, exact = with_opposites(rng, [2, 6, 4]), rk.ExpAttentionKernel(0.7)
    exact = exact.ntk() if tangent else exact
    naive.assert_accurate(smooth(tangent, np.exp, 0.7)(X), exact(X), exact, X)


@both_kernels
def test_squared_relu_against_its_closed_form(tangent, rng):
    def term(covariance, s, s2):
        rho = np.clip(covariance / (s * s2), -1, 1)
        angle = np.arccos(rho)
        plain = (3 * np.sin(angle) * rho + (np.pi - angle) * (1 + 2 * rho**2)) / (2 * np.pi)
        return (s * s2) ** 2 * (plain + tangent * 4 * rho * naive.kappa(rho))

    X, kernel = with_opposites(rng, [2, 6, 4]), smooth(tangent, squared_relu, tol=1e-5, offset=0)
    gram = kernel(X)
    naive.assert_accurate(gram, centred_gram(term, kernel, X, X), kernel, X)
    assert np.linalg.eigvalsh(gram)[0] > -1e-12 * gram.max()  # Far better than tol.


def test_relu_with_a_bias_meets_its_tol(rng):
    X, exact = with_opposites(rng, [2, 6, 4]), rk.BiasedAttentionKernel(-2.0)
    kernel = rk.SmoothAttentionKernel(lambda x: np.maximum(x, 0), -2.0, tol=1e-3)
    naive.assert_accurate(kernel(X), exact(X), kernel, X)


@pytest.mark.parametrize("frequency", [24, 24 * 2**0.5])
def test_an_oscillation_at_a_grids_own_frequency(frequency):
    kernel = rk.SmoothAttentionKernel(lambda x: np.cos(frequency * x), offset=0, weight_variance=1)
    assert kernel.diag([[[1.0], [1.0]]]) == pytest.approx([0.5], abs=1e-12)


@pytest.mark.parametrize(
    "kernel",
    [
        rk.SmoothAttentionKernel(squared_relu),
        rk.SmoothAttentionKernel("tanh", weight_variance=400.0),
        rk.SmoothAttentionKernel(lambda x: np.tanh(x.astype(np.float32))),
    ],
    ids=["rough", "wide", "float32"],
)
def test_a_refusal_names_a_tol_that_can_be_met(kernel, rng):
    X = random_sequences(rng, None, [2, 3])
    with pytest.raises(ValueError, match=r"cannot meet tol=1e-12 on sequence . of X") as caught:
        kernel(X)
    possible = float(re.search(r"tol=(\S+) can be met", str(caught.value))[1])
    assert np.isfinite(kernel.set_params(tol=possible)(X)).all()
    with pytest.raises(ValueError, match="cannot meet"):
        kernel.set_params(tol=possible / 30)(X)


def test_a_step_has_no_tangent_kernel():
    with pytest.raises(ValueError, match="No tol helps"):
        rk.SmoothAttentionKernel(np.sign, tol=0.1).ntk()([[[1.0], [1.0]]])


def test_the_length_of_the_series_follows_tol_and_the_scores():
    def terms(**options):
        X = rk.datasets.sphere_sequences(1, n_keys=1, d=3)
        return bound(rk.SmoothAttentionKernel("tanh", **options), X).resolution[0]

    assert terms(tol=1e-4) < terms() / 4 < terms(weight_variance=1.0) / 12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "relu"}, "one of 'gelu'.*kernels of their own"),
        ({"activation": 3}, "must be a function"),
        ({"activation": math.tanh}, "must map a NumPy array"),
        ({"activation": np.sum}, "turned shape"),
        ({"activation": np.sqrt}, "gives NaN at -"),
        ({"activation": lambda x: x * 1j}, "Complex"),
        ({"activation": np.vectorize(lambda x: 0)}, "otypes"),
        ({"tol": 0}, "tol must be greater than 0"),
        ({"tol": 0.5}, "tol must be at most"),
    ],
)
def test_bad_arguments_are_named(options, message):
    kernel, X = rk.SmoothAttentionKernel(**options), [[[1.0], [1.0]]]
    for use in (kernel, kernel.finite(50)):
        with pytest.raises(ValueError, match=message):
            use(X)


def test_a_function_may_overwrite_its_argument(rng):
    X, kernel = random_sequences(rng, None, [2, 3]), rk.SmoothAttentionKernel("tanh")
    in_place = rk.SmoothAttentionKernel(lambda x: np.tanh(x, out=x))
    assert np.array_equal(in_place(X), kernel(X))
    assert np.array_equal(in_place.finite(5)(X), kernel.finite(5)(X))


def test_a_function_is_pickled_but_not_saved(tmp_path):
    X = rk.datasets.sphere_sequences(20, n_keys=2, d=3)
    model = rk.KernelRidge(rk.SmoothAttentionKernel(np.tanh).ntk()).fit(X, X[:, 1, 0])
    with pytest.raises(ValueError, match="activation is a function of your own cannot be saved"):
        model.save(tmp_path / "model.npz")
    assert list(tmp_path.iterdir()) == []
    assert np.array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))


def test_a_cache_tells_functions_apart(tmp_path):
    X = rk.datasets.sphere_sequences(20, n_keys=2, d=3)
    for gain in (1, 2, 1):
        kernel = rk.SmoothAttentionKernel(lambda x, gain=gain: np.tanh(gain * x))
        rk.KernelRidge(kernel, alpha=1.0, solver="cg", cache_dir=tmp_path).fit(X, X[:, 1, 0])
    assert len(list(tmp_path.glob("*.npy"))) == 2


@pytest.mark.parametrize("solver", ["direct", "cg", "nystrom"])
def test_a_prediction_does_not_depend_on_the_rest_of_its_batch(solver, tmp_path):
    """At a loose tol, a longer series is another kernel than the one that was fitted."""
    X, new = np.split(rk.datasets.sphere_sequences(120, n_keys=1, d=2), [100])
    y, weights = np.sin(3 * X[:, 1, 0]) * X[:, 0, 1], np.arange(100) > 0
    X[0] *= 1.5  # It sets the length of the series, though the model does not keep it.
    kernel = rk.SmoothAttentionKernel(tol=1e-2).ntk()
    model = rk.KernelRidge(kernel, alpha=1e-6, solver=solver, tol=1e-6).fit(X, y, weights)
    joint = kernel(np.concatenate([X, new]))
    expected = joint[100:, :100] @ model.dual_coef_ + model.intercept_
    model.save(tmp_path / "model.npz")
    for same in (model, rk.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))):
        for batch in (new, np.concatenate([new, 3 * new[:1]])):
            np.testing.assert_allclose(same.predict(batch)[:20], expected, atol=1e-5)
    if solver == "direct":
        alone, beside = (model.predict(each, return_std=True)[1][:20] for each in (new, batch))
        np.testing.assert_allclose(beside, alone, rtol=1e-2)
        alone, beside = (rk.gradient_flow(kernel, X[1:], y[1:], each, 1e7) for each in (new, batch))
        np.testing.assert_allclose(beside[:20], alone, atol=1e-3)

"""The tangent kernel of sampled heads, and what sampled heads tell of themselves."""

import tracemalloc

import naive
import numpy as np
import pytest
from kernel_cases import random_sequences
from naive import assert_close

import rfkernels as rk
from rfkernels._gram import batch as tiles
from rfkernels._kernels.attention import heads as array_heads
from rfkernels._kernels.sampling import layer

MATRIX = np.random.default_rng(1).standard_normal((4, 4)) / 3
TANGENTS = [rk.MLPKernel().ntk()] + [
    kernel.ntk()
    for query in ("first", "last", "mean", "all")
    for kernel in (
        rk.AttentionKernel(query=query),
        rk.BiasedAttentionKernel(MATRIX, offset=0.5, query=query),
        rk.ExpAttentionKernel(0.3, weight_variance=0.05, query=query),
        rk.SoftmaxAttentionKernel(MATRIX, weight_variance=2.0, query=query),
    )
]
TANGENTS += [rk.SmoothAttentionKernel(name, 0.5).ntk() for name in naive.ACTIVATIONS]


@pytest.fixture(params=["whole", "in pieces"])
def pieces(request, monkeypatch):
    if request.param == "in pieces":
        monkeypatch.setattr(array_heads, "_NUMBERS_HELD", 400)
        monkeypatch.setattr(layer, "_MOST_COLUMNS", 1)
        monkeypatch.setattr(tiles, "_LONGEST_SIDE", 2)
        monkeypatch.setattr(tiles, "_LONGEST_THIN_SIDE", 2)


@pytest.mark.parametrize("kernel", TANGENTS, ids=repr)
def test_the_finite_tangent_kernel_is_the_inner_product_of_gradients(kernel, pieces, rng):
    X, finite = random_sequences(rng, kernel, [2, 6, 3, 6, 2]), kernel.finite(70, seed=3)
    gradients = naive.features(kernel, X, 70, 3)
    assert_close(finite.features(X), gradients)
    assert_close(finite(X), gradients @ gradients.T)
    assert_close(finite(X[:2], X), gradients[:2] @ gradients.T)
    assert_close(finite.diag(X), np.sum(gradients**2, axis=1))
    assert_close(finite(X, dtype=np.float32), gradients @ gradients.T, 1e-5)
    assert np.array_equal(kernel.kernel.finite(70, seed=3).ntk()(X), finite(X))


def test_finite_differences_of_a_layer_built_from_weights_and_values(rng):
    X, finite = rng.normal(size=(3, 4, 2)), rk.SoftmaxAttentionKernel(0.5, width=2, query="all")
    tokens = np.pad(X, [(0, 0), (0, 0), (0, 1)], constant_values=1)

    def output(change):
        weights = finite.weights(2) + 0.5 * change[:18].reshape(2, 3, 3)
        attention = np.exp(np.einsum("nti,hij,nkj->nhtk", tokens, weights, tokens))
        attention /= attention.sum(axis=3, keepdims=True)
        values = finite.values(2) + change[18:].reshape(2, 3)
        return np.einsum("nhtk,nki,hi->n", attention, tokens, values) / 4 / 2**0.5

    assert_close(output(np.zeros(24)), finite.features(X) @ finite.values(2).ravel())
    gradients = np.array([output(step) - output(-step) for step in 1e-5 * np.eye(24)]) / 2e-5
    assert_close(finite.ntk()(X), gradients.T @ gradients, 1e-8)


def test_one_query_needs_no_outer_products(rng):
    X, finite = rng.normal(size=(400, 3, 100)), rk.AttentionKernel().ntk().finite(16)
    tracemalloc.start()
    finite(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 400 * 16 * 101**2 / 10


@pytest.mark.parametrize("head_dim", [None, 2])
def test_weights_give_the_features(head_dim, rng):
    kernel, X = rk.ExpAttentionKernel(MATRIX), random_sequences(rng, None, [4])
    finite = kernel.finite(5, seed=2, head_dim=head_dim)
    outputs = naive.head_outputs(kernel, finite.weights(3), X[0])
    assert_close(finite.features(X), outputs.reshape(1, -1) / 5**0.5)
    assert np.array_equal(
        kernel.finite(9, seed=2, head_dim=head_dim).values(3)[:5], finite.values(3)
    )


@pytest.mark.parametrize(
    "kernel",
    [
        rk.AttentionKernel(),
        rk.MLPKernel(),
        *TANGENTS[:2],
        rk.SoftmaxAttentionKernel(query="all").ntk(),
    ],
    ids=repr,
)
def test_standard_errors_are_those_of_the_heads_own_matrices(kernel, pieces, rng):
    X, finite = random_sequences(rng, kernel, [2, 6, 3, 6, 2]), kernel.finite(70)
    heads = naive.features(kernel, X, 70).reshape(5, 70, -1).swapaxes(0, 1)
    expected = np.std(70 * heads @ heads.swapaxes(1, 2), axis=0, ddof=1) / 70**0.5
    errors = finite.standard_error(X)
    assert_close(errors, expected, 1e-12)
    assert np.array_equal(errors, errors.T)
    assert_close(finite.standard_error(X[3:], X), expected[3:], 1e-12)
    assert finite.standard_error(X, []).shape == (5, 0)


def test_standard_errors_neither_cancel_nor_overflow(rng):
    X = rng.normal(size=(3, 4, 3))
    small, tiny = (
        rk.SoftmaxAttentionKernel(width=50, weight_variance=v).standard_error(X) / v**0.5
        for v in (1e-10, 1e-18)
    )
    np.testing.assert_allclose(tiny, small, rtol=1e-3)
    finite = rk.AttentionKernel(offset=0).finite(50)
    assert_close(finite.standard_error(1e40 * X), 1e240 * finite.standard_error(X))


def test_heavy_tails_make_standard_errors_untrustworthy():
    with pytest.warns(RuntimeWarning, match="standard errors cannot be trusted"):
        rk.ExpAttentionKernel().finite(100).standard_error([[[1.0], [1.0]]])


def test_what_is_refused():
    X, relu = [[[1.0], [1.0]]], rk.AttentionKernel()
    for call, message in [
        (lambda: relu.ntk().finite(4, head_dim=2)(X), "no tangent kernel with head_dim"),
        (lambda: relu.finite(4, head_dim=2).ntk()(X), "no tangent kernel with head_dim"),
        (lambda: rk.SoftmaxAttentionKernel(head_dim=2).ntk()(X), "no tangent kernel with head_dim"),
        (lambda: rk.SmoothAttentionKernel(np.tanh).ntk().finite(4)(X), "activation's slope"),
        (lambda: relu.ntk().finite(4).ntk(), "has no tangent kernel"),
        (lambda: relu.finite(1).standard_error(X), "width of at least 2"),
        (lambda: rk.MLPKernel().finite(4).weights(3), "attention heads"),
        (lambda: relu.finite(4).values(0), "d must be"),
        (lambda: rk.BiasedAttentionKernel(MATRIX).finite(4).weights(7), "d=7"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()

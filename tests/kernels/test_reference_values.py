"""Every kernel against stored values and against its naive twin."""

import json
from pathlib import Path

import naive
import numpy as np
import pytest
from kernel_cases import both_precisions, every_kernel, random_sequences

import rfkernels as rk
from rfkernels._kernels.activations.biased_loop import TABLE_TERMS, add_biased_terms
from rfkernels._kernels.activations.hermite import tabulate
from rfkernels._kernels.attention.geometry import Pairs
from rfkernels._kernels.attention.pair_loop import Factors

REFERENCE = Path(__file__).parents[1] / "reference"
GRAMS = json.loads((REFERENCE / "grams.json").read_text())
TANGENTS = json.loads((REFERENCE / "tangents.json").read_text())
SHIFTED_RELU = np.loadtxt(REFERENCE / "shifted_relu.csv", delimiter=",", skiprows=1)


@both_precisions
@pytest.mark.parametrize("case", GRAMS["cases"], ids=lambda case: case["kernel"])
def test_stored_gram_matrices(case, dtype):
    kernel = getattr(rk, case["kernel"])(**case["params"])
    naive.assert_accurate(kernel(GRAMS["X"], dtype=dtype), case["gram"], kernel, GRAMS["X"])
    naive.assert_accurate(naive.gram(kernel, GRAMS["X"]), case["gram"], kernel, GRAMS["X"])


@both_precisions
@pytest.mark.parametrize("case", TANGENTS["one_layer"], ids=lambda case: case["kernel"])
def test_stored_tangent_kernels(case, dtype):
    kernel, X = getattr(rk, case["kernel"])(**case["params"]).ntk(), TANGENTS["X"]
    naive.assert_accurate(kernel(X, dtype=dtype), case["ntk"], kernel, X)
    naive.assert_accurate(naive.gram(kernel, X), case["ntk"], kernel, X)


def test_stored_mlp_matrix():
    X = [sequence[:2] for sequence in GRAMS["X"]]
    naive.assert_accurate(rk.MLPKernel()(X), GRAMS["mlp_on_first_two_tokens"], rk.MLPKernel(), X)


def shifted_relu_by_the_loop(a, b, rho, dtype):
    """J for every a[i], b[j] and rho[j], fed straight to the loop.

    Through tokens, unequal shifts at rho = +-1 would take an infinite bias.
    """

    def side(shifts, queries):
        n, table = len(shifts), tabulate(shifts.astype(dtype), TABLE_TERMS[np.dtype(dtype)])
        queries, ones = np.array(queries, dtype).reshape(n, 1), np.ones((n, 1), dtype)
        return Pairs(queries, np.arange(n + 1), np.arange(n), ones), Factors(
            np.ones(n), ones[:, 0], table
        )

    out = np.zeros((len(a), len(b)))
    add_biased_terms(*side(a, np.ones(len(a))), *side(b, rho), None, out)
    return out


def assert_close_in_scale(computed, expected, a, b, dtype):
    epsilon = 1e-12 if dtype == np.float64 else 1e-5
    assert np.all(np.abs(computed - expected) <= epsilon * np.hypot(1, a) * np.hypot(1, b))


@both_precisions
def test_stored_shifted_relu(dtype):
    a, b, rho, expected = SHIFTED_RELU.T
    # Side by side the cases share their choice of expansion; alone, each makes its own.
    together = shifted_relu_by_the_loop(a, b, rho, dtype).diagonal()
    alone = [shifted_relu_by_the_loop(*case[:3, None], dtype).item() for case in SHIFTED_RELU]
    for computed in (together, np.array(alone), naive.shifted_relu(a, b, rho)):
        assert_close_in_scale(computed, expected, a, b, dtype)


@both_precisions
def test_shifted_relu_with_the_fewest_terms_at_every_correlation(dtype):
    a = np.array([-6, -2.5, -1, -0.3, 0, 0.1, 0.8, 1.7, 3, 9, 40])
    b = np.linspace(-4, 4, 32).round(1)  # Whole vectors of one correlation.
    for rho in np.linspace(-1, 1, 129) * (1 - 1e-7):
        computed = shifted_relu_by_the_loop(a, b, np.full(len(b), rho), dtype)
        assert_close_in_scale(
            computed, naive.shifted_relu(a[:, None], b, rho), a[:, None], b, dtype
        )


@both_precisions
@every_kernel
@pytest.mark.parametrize("d", [1, 3, 170])
def test_naive_twin(kernel, d, dtype, rng):
    if naive.is_tangent(kernel) and hasattr(kernel, "features"):
        d = min(d, 8)  # Its twin takes a derivative for each weight.
    X = random_sequences(rng, kernel, [2, 7, 3, 5], d)
    Y = random_sequences(rng, kernel, [6, 2, 4], d)
    naive.assert_accurate(kernel(X, Y, dtype=dtype), naive.gram(kernel, X, Y), kernel, X, Y)


@both_precisions
@pytest.mark.parametrize("size", [3, 4])
@pytest.mark.parametrize("make", [rk.BiasedAttentionKernel, rk.ExpAttentionKernel])
def test_matrix_bias(make, size, dtype, rng):
    kernel = make(rng.normal(size=(size, size)), weight_variance=0.4, offset=-0.7)
    X = random_sequences(rng, kernel, [2, 7, 3, 5])
    naive.assert_accurate(kernel(X, dtype=dtype), naive.gram(kernel, X), kernel, X)


@both_precisions
@pytest.mark.parametrize("spread", [1, 0.3, 1e-2, 1e-4, 1e-6])
@pytest.mark.parametrize(
    "kernel", [rk.BiasedAttentionKernel(4), rk.AttentionKernel(offset=0, query="all")], ids=repr
)
def test_clustered_and_repeated_words(kernel, spread, dtype, rng):
    words = np.eye(4)[0] * rng.choice([-1, 1, 1], (12, 1)) + spread * rng.normal(size=(12, 4))
    X = words[rng.integers(12, size=(4, 9))]
    naive.assert_accurate(kernel(X, dtype=dtype), naive.gram(kernel, X), kernel, X)


@both_precisions
@pytest.mark.parametrize("d", [2, 170])
@pytest.mark.parametrize("make", [rk.AttentionKernel, rk.ExpAttentionKernel])
def test_sequences_that_span_several_panels(make, d, dtype, rng):
    kernel = make()
    X, Y = (random_sequences(rng, kernel, lengths, d) for lengths in ([3, 2300, 70], [530, 2]))
    expected = naive.gram(kernel, X, Y)
    naive.assert_accurate(kernel(X, Y, dtype=dtype), expected, kernel, X, Y)
    naive.assert_accurate(kernel(Y, X, dtype=dtype), expected.T, kernel, Y, X)


def test_long_sums_of_equal_terms_in_float32():
    X = np.full((1, 600, 170), 0.0531)
    for kernel in (rk.AttentionKernel(), rk.BiasedAttentionKernel(4), rk.ExpAttentionKernel()):
        naive.assert_accurate(kernel(X, dtype=np.float32), naive.gram(kernel, X[:, :2]), kernel, X)


def test_long_self_attention(rng):
    # The factorised and the direct sum are separate routes, and both cut these into pieces.
    X, Y = (random_sequences(rng, None, lengths) for lengths in ([2, 260, 30], [1, 15]))
    factorised, direct = rk.AttentionKernel(query="all"), rk.BiasedAttentionKernel(0, query="all")
    expected = direct(X, Y)
    naive.assert_accurate(factorised(X, Y), expected, direct, X, Y)
    naive.assert_accurate(factorised(Y, X), expected.T, direct, Y, X)


@pytest.mark.parametrize("bias", [-2.5, -0.4, 0.2, 1, 2.5])
def test_the_biased_tangent_kernel_at_every_correlation(bias):
    kernel, x = rk.BiasedAttentionKernel(bias, offset=0).ntk(), [[[1.0, 0.0], [0.8, 0.6]]]
    for angle in np.linspace(0, np.pi, 101):
        Y = [[[np.cos(angle), np.sin(angle)], *[[0.8, 0.6]] * 16]]  # A whole vector of one cosine.
        naive.assert_accurate(kernel(x, Y), naive.gram(kernel, x, np.array(Y)[:, :2]), kernel, x, Y)


relu_kernels = pytest.mark.parametrize(
    "kernel", [rk.AttentionKernel(offset=0), rk.AttentionKernel(offset=0).ntk()], ids=repr
)


@both_precisions
@relu_kernels
def test_relu_with_the_shortest_polynomial_at_every_correlation(kernel, dtype):
    x = [[[1.0, 0.0], [1.0, 0.0]]]
    for s in np.linspace(-1, 1, 201) * (1 - (1e-5 if naive.is_tangent(kernel) else 1e-9)):
        Y = [[[s, np.sqrt(1 - s * s)], [t, np.sqrt(1 - t * t)]] for t in (-1, 0.5, 0.9, 1)]
        naive.assert_accurate(kernel(x, Y, dtype=dtype), naive.gram(kernel, x, Y), kernel, x, Y)


@relu_kernels
def test_relu_with_the_shortest_polynomial_about_one_in_float64(kernel):
    margin = 1e-5 if naive.is_tangent(kernel) else 1e-9  # Nearer to 1, its promise is weaker.
    x = [[[1.0, 0.0], [1.0, 0.0]]]
    for t in np.linspace(0, 1, 101) + margin * np.linspace(1, -1, 101):
        for sign in (1, -1):
            Y = [[[sign, 0.0], *[[t, np.sqrt(1 - t * t)]] * 16]]  # A whole vector of one cosine.
            naive.assert_accurate(kernel(x, Y), naive.gram(kernel, x, Y), kernel, x, Y)

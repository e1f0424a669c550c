"""One layer with an output for each token, or a causal mask: against one copy for each query."""

import tracemalloc

import naive
import numpy as np
import pytest
from kernel_cases import random_sequences
from naive import assert_close
from sklearn.base import clone

import rfkernels as rk
from rfkernels._gram import batch as tiles
from rfkernels._kernels.activations import relu_self_attention
from rfkernels._kernels.tokenwise import batch

RELU = rk.AttentionKernel(weight_variance=0.7, offset=0.5)
LAYERS = [
    RELU,
    rk.BiasedAttentionKernel(-1.5, offset=0.5),
    rk.ExpAttentionKernel(0.3, weight_variance=0.05),
    rk.SmoothAttentionKernel("gelu", 0.5, weight_variance=0.05),
]
causal_or_not = pytest.mark.parametrize("causal", [False, True])


def self_attention(kernel, causal):
    twin = clone(kernel)
    inner = twin
    while hasattr(inner, "kernel"):
        inner = inner.kernel
    inner.set_params(query="all", causal=causal)
    return twin


def copies(X, causal):
    """Each token as the first-token query of a sequence of its own."""
    return [np.r_[x[t : t + 1], x[: t + 1] if causal else x] for x in X for t in range(len(x))]


def means(X):
    owners = rk.PerToken(X).groups == np.arange(len(X))[:, None]
    return owners / owners.sum(axis=1, keepdims=True)


def untidy(lengths, seed=0):
    X = random_sequences(np.random.default_rng(seed), RELU, lengths)
    X[0][-1], X[1][0], X[2][0] = X[0][0], X[0][0], 0
    return X


@pytest.mark.parametrize("kernel", LAYERS + [each.ntk() for each in LAYERS], ids=repr)
@causal_or_not
def test_exact_kernels(kernel, causal):
    X, rows, every = untidy([3, 1, 2]), [5, 0, 0, 2], self_attention(kernel, causal)
    tokens, single = rk.PerToken(X), copies(X, causal)
    expected = naive.gram(kernel, single)
    for dtype in (np.float64, np.float32):
        naive.assert_accurate(every(tokens, dtype=dtype), expected, kernel, single)
    assert_close(every(tokens[rows], tokens), expected[rows], 1e-11)
    assert_close(every.diag(tokens[rows]), expected.diagonal()[rows], 1e-11)
    assert_close(every(X), means(X) @ expected @ means(X).T, 1e-11)
    assert every(tokens[:0], tokens).shape == (0, 6)


@pytest.mark.parametrize(
    "kernel",
    [
        RELU.finite(20),
        RELU.ntk().finite(3),
        LAYERS[3].finite(3),
        rk.SoftmaxAttentionKernel(1.0, width=19),
        rk.SoftmaxAttentionKernel(1.0, width=3).ntk(),
        rk.SoftmaxAttentionKernel(2.0, width=2, weight_variance=0),
    ],
    ids=repr,
)
@causal_or_not
def test_sampled_heads(kernel, causal):
    X, rows, every = untidy([15, 1, 2, 15]), [20, 0, 0, 16], self_attention(kernel, causal)
    tokens, single = rk.PerToken(X), copies(X, causal)
    F = kernel.features(single)
    assert_close(every.features(tokens[rows]), F[rows])
    assert_close(every(tokens), F @ F.T)
    assert_close(every.features(X), means(X) @ F)
    assert np.allclose(every.standard_error(tokens), kernel.standard_error(single))


@pytest.mark.parametrize("kernel", [RELU, RELU.ntk()], ids=repr)
@causal_or_not
def test_relu_in_every_layout(kernel, causal, monkeypatch):
    X, every = untidy([*range(2, 20), 5, 5, 70]), self_attention(kernel, causal)
    tokens, expected = rk.PerToken(X), kernel(copies(X, causal))
    rows = np.random.default_rng(0).integers(len(tokens), size=200)
    pooled = means(X) @ expected @ means(X).T
    for module, name, value in [
        (batch, "_COST_OF_SPLITTING", 100),
        (tiles, "_LONGEST_SIDE", 50),
        (batch, "_LONGEST_RUN", 30),
        (batch, "_PANEL_ENTRIES", 2000),
        (relu_self_attention, "_POOLED_PANEL", 500),
        (relu_self_attention, "_ENTRIES_HELD", 800),
        (batch, "_LONGEST_STACKED", 0),
        (relu_self_attention, "_ENTRIES_HELD", 2**21),
    ]:
        monkeypatch.setattr(module, name, value)
        assert_close(every(tokens), expected, 1e-12)
        assert_close(every(tokens[rows]), expected[np.ix_(rows, rows)], 1e-12)
        assert_close(every(X), pooled, 1e-12)
        assert_close(every(X[3:5], X), pooled[3:5], 1e-12)
        assert_close(every.diag(X), pooled.diagonal(), 1e-12)


def test_a_mean_over_queries_may_hold_a_token_that_would_overflow_alone():
    x, kernel = np.ones((1000, 2)), rk.AttentionKernel(query="all", offset=0, weight_variance=1)
    x[0, 0] = 1e53  # Its one term is kappa(1) 1e318, and the mean is over 1e12 terms.
    assert kernel([x]).item() == pytest.approx(5e305, rel=1e-12)
    with pytest.raises(ValueError, match="overflows"):
        kernel([x * 3])


@pytest.mark.parametrize("kernel", LAYERS[:2], ids=repr)
def test_a_huge_later_token_costs_an_earlier_one_no_digits(kernel):
    x, every = untidy([40, 1, 1])[0], self_attention(kernel, causal=True)
    expected = every(rk.PerToken([x[:30]]))
    x[30:] *= 1e30
    assert_close(every(rk.PerToken([x]))[:30, :30], expected)


def test_shuffled_rows_share_their_work(monkeypatch, tmp_path):
    tokens, kernel = (
        rk.PerToken(np.random.default_rng(0).normal(size=(128, 16, 2))),
        self_attention(RELU, False),
    )
    cells, attend = [], relu_self_attention.sums.attend
    monkeypatch.setattr(
        relu_self_attention.sums,
        "attend",
        lambda c, *rest: (cells.append(c.size), attend(c, *rest)),
    )
    shuffled = tokens[np.random.default_rng(0).permutation(2048)]
    kernel(shuffled, shuffled)
    assert sum(cells) == 2048**2
    cells.clear()
    model = rk.KernelRidge(kernel, alpha=1, solver="cg", cache_dir=tmp_path)
    model.fit(shuffled, np.arange(2048.0))
    assert sum(cells) < 2048**2
    with pytest.warns(UserWarning, match="cannot share their work"):
        kernel(shuffled[:1024], tokens[:2], out=tmp_path / "gram.npy")


@pytest.mark.slow
@causal_or_not
def test_a_long_sequence_needs_no_square_workspace(causal):
    x, kernel = np.random.default_rng(0).normal(size=(6000, 2)), self_attention(RELU, causal)
    tokens = rk.PerToken([x])[[10, 5999]]
    kernel(rk.PerToken([x[:2000]])[:1])
    tracemalloc.start()
    gram = kernel(tokens)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6000**2
    assert_close(
        gram, RELU([np.r_[x[t : t + 1], x[: t + 1] if causal else x] for t in (10, 5999)]), 1e-12
    )


def test_refusals():
    X, every = untidy([3, 2, 2]), self_attention(RELU, False)
    tokens = rk.PerToken(X)
    for call, message in [
        (lambda: RELU(tokens), "no output for each token"),
        (lambda: RELU.ntk().finite(3)(tokens), "no output for each token"),
        (lambda: rk.KernelRidge(rk.MLPKernel()).fit(tokens, np.ones(7)), "no output for each"),
        (lambda: rk.AttentionKernel(causal=True)(X), "causal=True needs query='all'"),
        (lambda: rk.AttentionKernel(query="all", causal=1)(X), "causal must be True or False"),
        (lambda: every(tokens, X), "for both or for neither"),
        (lambda: every(X, tokens), "for both or for neither"),
        (lambda: every(rk.PerToken([X[0], 1e60 * X[1]])), r"sequence 3 of X \(a PerToken"),
        (lambda: rk.Sequences(tokens), "PerToken is no array"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()

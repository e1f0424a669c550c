"""Self-attention by series, against the direct sum on both sides of the point where it pays."""

import numpy as np
import pytest
from naive import assert_close

import rfkernels as rk
from rfkernels._kernels.attention import every_query

LAYERS = [
    rk.ExpAttentionKernel(0.7, weight_variance=0.4),
    rk.BiasedAttentionKernel(-2.0, offset=0.5),
    rk.SmoothAttentionKernel("gelu", weight_variance=0.05),
]
every_layer = pytest.mark.parametrize("kernel", LAYERS + [k.ntk() for k in LAYERS], ids=repr)


@pytest.fixture
def series_calls(monkeypatch):
    calls, series_sums = [], every_query.series_sums
    monkeypatch.setattr(every_query, "series_sums", lambda *a: calls.append(1) or series_sums(*a))
    return calls


def sentences(lengths, seed=0, centre=0.0):
    """Of unequal norms, with a repeated, an opposite and a zero token."""
    rng = np.random.default_rng(seed)
    X = [rng.normal(size=(n, 24)) * rng.choice([0.1, 0.2], (n, 1)) + centre for n in lengths]
    X[0][1], X[0][2], X[0][3], X[-1][0] = X[0][0], -X[0][0], 0, X[0][0]
    return X


def self_attention(kernel, causal=False):
    layer = getattr(kernel, "kernel", kernel)
    twin = type(layer)(**layer.get_params() | {"query": "all", "causal": causal})
    return twin if layer is kernel else twin.ntk()


def by_copies(kernel, X, causal):
    """One query at a time, which takes no series of products."""
    return kernel(
        [np.r_[x[t : t + 1], x[: t + 1] if causal else x] for x in X for t in range(len(x))]
    )


@every_layer
@pytest.mark.parametrize("causal", [False, True])
def test_tokens_and_their_means(kernel, causal, series_calls, monkeypatch):
    X, every = sentences([33, 1, 18, 32]), self_attention(kernel, causal)
    tokens, expected = rk.PerToken(X), by_copies(kernel, X, causal)
    means = (tokens.groups == np.arange(4)[:, None]) / np.array([[33], [1], [18], [32]])
    monkeypatch.setattr(every_query, "_COST_OF_PRODUCTS", 0.1)
    for numbers in (2**21, 2**15):  # The second cuts sequences between panels.
        monkeypatch.setattr(every_query, "_SERIES_NUMBERS", numbers)
        series_calls.clear()
        assert_close(every(tokens), expected, 1e-12)
        assert_close(every(tokens[::-2], tokens[20:]), expected[::-2, 20:], 1e-12)
        assert_close(every(X), means @ expected @ means.T, 1e-12)
        assert series_calls


@pytest.mark.parametrize(
    ("kernel", "length", "centre", "by_series"),
    [
        (LAYERS[0], 9, 0, False),
        (LAYERS[0], 16, 0, True),
        (LAYERS[0], 16, 0.4, True),
        (LAYERS[1], 32, 0, True),
        (LAYERS[1], 32, 0.4, False),
    ],
)
def test_the_cheaper_route_is_taken(kernel, length, centre, by_series, series_calls):
    X = sentences([length] * 6, centre=centre)
    expected = by_copies(kernel, X, False).reshape(6, length, 6, length).mean(axis=(1, 3))
    assert_close(self_attention(kernel)(X), expected, 1e-12)
    assert_close(self_attention(kernel)(X, dtype=np.float32), expected.astype(np.float32), 1e-5)
    assert bool(series_calls) == by_series


def test_wide_scores_keep_each_entry_accurate_in_its_own_scale(series_calls):
    X, kernel = sentences([48, 48, 48]), rk.ExpAttentionKernel(0.5, offset=0)
    X = [3 * X[0], 1e-20 * X[1], X[2]]
    expected = by_copies(kernel, X, False)
    sizes = np.sqrt(np.outer(expected.diagonal(), expected.diagonal()))
    assert (abs(self_attention(kernel)(rk.PerToken(X)) - expected) <= 1e-11 * sizes).all()
    assert series_calls

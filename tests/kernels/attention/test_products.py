"""Self-attention by series, against the direct sum on both sides of the point where it pays."""

import tracemalloc

import naive
import numpy as np
import pytest
from naive import assert_close

import rfkernels as rk
from rfkernels._kernels.attention import every_query
from rfkernels._kernels.attention.terms import Scores
from rfkernels._kernels.base import Request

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
        (LAYERS[1], 32, 0.4, True),
        (LAYERS[1], 32, 4, False),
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


def clustered(lengths, centre, seed=0):
    """Unit tokens whose cosines are about centre^2 / (1 + centre^2). Some recur."""
    rng = np.random.default_rng(seed)
    X = [rng.normal(size=(n, 16)) / 4 + centre * np.eye(16)[0] for n in lengths]
    X = [x / np.linalg.norm(x, axis=1, keepdims=True) for x in X]
    X[-1][:4] = X[0][0], -X[0][1], X[0][2] + 1e-3 * X[0][3], 0 * X[0][0]
    return X


@pytest.fixture
def plans(monkeypatch):
    """For each panel, the series' lengths and the pairs of queries left out, or None."""
    made, plan = [], every_query._Panel._plan
    monkeypatch.setattr(every_query._Panel, "_plan", lambda *a: made.append(plan(*a)) or made[-1])
    return made


@pytest.fixture
def cheap_series(monkeypatch):
    """Short sequences choose as long ones would."""
    for name, cost in {"PRODUCTS": 0.1, "ARRANGING": 1, "CALLING": 0}.items():
        monkeypatch.setattr(every_query, f"_COST_OF_{name}", cost)
    monkeypatch.setattr(every_query, "_WORTH_PLANNING", 0)


@pytest.mark.usefixtures("cheap_series")
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("kernel", "centre"),
    [
        (rk.BiasedAttentionKernel(4.0), 2),
        (rk.BiasedAttentionKernel(0.1), 3),
        (rk.BiasedAttentionKernel(-1.0).ntk(), 2),
        (rk.BiasedAttentionKernel(12.0, offset=0), 2),
        (rk.ExpAttentionKernel(0.5, weight_variance=4), 2),
        (rk.SmoothAttentionKernel("tanh", 0.5), 1),
    ],
    ids=repr,
)
def test_clustered_tokens_take_the_series(kernel, centre, causal, plans, monkeypatch):
    monkeypatch.setattr(every_query, "_SERIES_NUMBERS", 2**18)  # Series come in several parts.
    X, every = clustered([32, 3, 29], centre), self_attention(kernel, causal)
    tokens, expected = rk.PerToken(X), by_copies(kernel, X, causal)
    means = (tokens.groups == np.arange(3)[:, None]) / np.array([[32], [3], [29]])
    assert_close(every(tokens), expected, 2e-13)
    assert_close(every(X), means @ expected @ means.T, 2e-13)
    assert {plan is None for plan in plans} == {False}
    assert_close(every(tokens, dtype=np.float32), expected.astype(np.float32), 1e-5)


@pytest.mark.usefixtures("cheap_series")
@pytest.mark.parametrize("tangent", [False, True])
def test_long_series_meet_the_closed_form(tangent, plans):
    kernel = rk.BiasedAttentionKernel(1.0, query="all")
    kernel, X = kernel.ntk() if tangent else kernel, clustered([10, 11], 2)
    naive.assert_accurate(
        kernel(X[:1], X[1:]), naive.gram(kernel, X[:1], X[1:]), kernel, X[:1], X[1:]
    )
    assert plans[0][0].min() > 80


def test_a_repeated_token_sends_only_its_own_queries_to_the_loop(plans):
    x, y = clustered([64, 64], 2)
    rk.BiasedAttentionKernel(1.0, query="all")([x], [y])
    ((_, hard),) = plans
    assert hard[0, 0]
    assert hard.mean() < 0.01


def test_a_long_series_is_held_in_parts(plans, monkeypatch):
    monkeypatch.setattr(every_query, "_SERIES_NUMBERS", 2**18)
    kernel, (x, y) = rk.BiasedAttentionKernel(1.0, query="all"), clustered([64, 64], 5)
    kernel([x], [y])  # Compiling takes memory too.
    tracemalloc.start()
    kernel([x], [y])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < plans[-1][0].max() * 64**2 * 8  # The coefficients of one side.


@pytest.mark.usefixtures("cheap_series")
def test_small_entries_of_wide_exp_scores_keep_their_digits(series_calls):
    X, kernel = clustered([32, 32, 4], 0)[:2], rk.ExpAttentionKernel(weight_variance=15)
    expected = by_copies(kernel, X, False)[:32, 32:].mean()
    assert self_attention(kernel)(X[:1], X[1:])[0, 0] == pytest.approx(expected, rel=1e-11, abs=0)
    assert series_calls


@every_layer
def test_the_tails_bound_the_coefficients(kernel):
    layer = getattr(kernel, "kernel", kernel)
    summand = layer._rule(Request("X", tangent=layer is not kernel))
    shifts = np.linspace(-9, 9, 73)
    table = summand.expand(summand.weigh(Scores(np.log(np.linspace(0.1, 2, 73)), shifts)).table)
    tails, heights = summand.series_tails(table)
    terms = np.array([a for _, a in zip(tails, summand.coefficients(table), strict=False)])
    left = np.cumsum(terms[::-1] ** 2, axis=0)[::-1] ** 0.5
    assert (left <= np.outer(tails, heights)[: len(left)] * (1 + 1e-9) + 1e-100)[2:].all()

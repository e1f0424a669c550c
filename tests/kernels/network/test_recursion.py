"""The transformer's exact kernels, against other routes to the same numbers."""

import json
import tracemalloc
from pathlib import Path

import mpmath as mp
import naive_transformer as twin
import numpy as np
import pytest
from naive import assert_close

import rfkernels as rk
from rfkernels._kernels.network import recursion as exact
from rfkernels._kernels.tokenwise import batch

REFERENCE = Path(__file__).parents[2] / "reference"
SUMMED, PEER = (
    json.loads((REFERENCE / f"{name}.json").read_text()) for name in ("tangents", "neural_tangents")
)
every_attention = pytest.mark.parametrize("attention", ["relu", "exp", "identity", "softmax"])
causal_or_not = pytest.mark.parametrize("causal", [False, True])


def ragged(lengths, seed=0, d=3):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=(n, d)) * rng.uniform(0.2, 2, (n, 1)) for n in lengths]


def sentences():
    """With repeated words, a shared prefix, a copy, a permutation, and an opposite word."""
    words = ragged([4], seed=3)[0]
    return [
        np.r_[words, -words[:1]][list(i)]
        for i in ([0, 1, 0], [0, 1, 2, 4], [0, 1, 0], [1, 0, 0], [3])
    ]


def assert_accurate(kernel, X, m=twin.Floats, epsilon=1e-11):
    __tracebackhide__ = True
    for each in (kernel, kernel.ntk()):
        error = abs(each(rk.PerToken(X)) - twin.gram(each, X, per_token=True, m=m))
        share = error / twin.allowed_error(
            each, X, per_token=True, epsilon=1e-11 if each is kernel else epsilon
        )
        assert share.max() <= 1, f"{each}: {share.max():.3g} times the allowed error"


@pytest.mark.parametrize("case", SUMMED["transformer_per_token"], ids=lambda c: str(c["params"]))
def test_reference_values(case):
    kernel, tokens = rk.TransformerKernel(**case["params"]), rk.PerToken(SUMMED["X"])
    assert_close(kernel(tokens), np.array(case["nngp"]), 1e-12)
    assert_close(kernel.ntk()(tokens), np.array(case["ntk"]), 1e-12)


@pytest.mark.parametrize("case", PEER["cases"], ids=lambda case: str(case["params"]))
def test_neural_tangents_agrees(case):
    kernel, X = rk.TransformerKernel(**case["params"]), np.array(PEER["X"])
    for name, each in (("nngp", kernel), ("ntk", kernel.ntk())):
        assert abs(each(rk.PerToken(X)) - case[name]["tokens"]).max() < 1e-10
        assert abs(each(X) - case[name]["mean"]).max() < 1e-10


@every_attention
@causal_or_not
@pytest.mark.parametrize("depth", [1, 4, 12])
def test_repeated_words_and_shared_prefixes(attention, causal, depth):
    assert_accurate(rk.TransformerKernel(depth, attention=attention, causal=causal), sentences())


@pytest.mark.slow
@every_attention
@causal_or_not
@mp.workdps(40)
def test_against_mpmath(attention, causal):
    settings = {"score_scale": 1.5, "attention_gain": 2, "mlp_gain": 0.7, "offset": 0}
    kernel = rk.TransformerKernel(12, attention=attention, causal=causal, **settings)
    assert_accurate(kernel, sentences()[:2], twin.Precise)


@every_attention
@pytest.mark.parametrize("distance", [1e-3, 1e-5, 1e-6])
def test_nearly_parallel_tokens(attention, distance):
    x, noise = ragged([3, 3])
    kernel = rk.TransformerKernel(3, attention=attention, causal=True)
    assert_accurate(kernel, [x, x + distance * noise], epsilon=1e-7)


@every_attention
def test_orthogonal_tokens_and_extreme_norms(attention):
    letters, kernel = np.eye(3), rk.TransformerKernel(2, attention=attention, offset=0)
    assert_accurate(kernel, [letters[[0, 0]], letters[1:], 1e-100 * letters, 1e100 * letters[:1]])


@pytest.mark.parametrize("silent", ["score_scale", "attention_gain", "mlp_gain"])
@every_attention
def test_a_parameter_of_zero(attention, silent):
    assert_accurate(rk.TransformerKernel(2, attention=attention, **{silent: 0}), ragged([2, 3]))


def test_a_large_scale_for_exp():
    assert_accurate(rk.TransformerKernel(2, attention="exp", score_scale=6), ragged([2, 3]))


@every_attention
@causal_or_not
def test_depth_100_stays_finite_and_semidefinite(attention, causal):
    kernel = rk.TransformerKernel(100, attention=attention, causal=causal)
    tokens = rk.PerToken(sentences())
    assert np.array_equal(kernel.diag(tokens), np.ones(len(tokens)))
    for gram in (kernel(tokens), kernel.ntk()(tokens)):
        assert np.linalg.eigvalsh(gram)[0] > -1e-7 * gram.max()


@pytest.mark.parametrize("pooling", ["mean", "first", "last"])
@pytest.mark.parametrize("attention", ["relu", "softmax"])
def test_pooling(attention, pooling):
    X, Y = ragged([3, 1, 5, 2]), ragged([2, 4], seed=1)
    kernel = rk.TransformerKernel(2, attention=attention, pooling=pooling, causal=True)
    for each in (kernel, kernel.ntk()):
        assert_close(each(X, Y), twin.gram(each, X, Y), 1e-12)
        assert_close(each.diag(X), np.diag(twin.gram(each, X)), 1e-12)
        assert each(X, dtype=np.float32).dtype == np.float32
        assert (each(X[:0], Y).shape, each(X, []).shape, each.diag([]).shape) == (
            (0, 2),
            (4, 0),
            (0,),
        )


@every_attention
@causal_or_not
@pytest.mark.slow
def test_every_layout_and_every_way_of_caching_block_weights(attention, causal, monkeypatch):
    X = ragged([*range(1, 20), 5, 5, 33, 40])
    kernel, tokens = (
        rk.TransformerKernel(2, attention=attention, causal=causal).ntk(),
        rk.PerToken(X),
    )
    monkeypatch.setattr(batch, "_COST_OF_SPLITTING", 100)
    stacked, pooled = kernel(tokens), kernel(X)
    last = twin.gram(kernel, X[5:6], X[-2:], per_token=True)
    assert_close(stacked[15:21, -73:], last, 1e-12)
    monkeypatch.setattr(exact, "_NUMBERS_KEPT", 0)
    assert_close(kernel(tokens), stacked, 1e-12)
    monkeypatch.setattr(batch, "_LONGEST_STACKED", 0)
    assert_close(kernel(tokens), stacked, 1e-12)
    assert_close(kernel(X), pooled, 1e-12)


@every_attention
def test_a_causal_output_never_depends_on_a_later_token(attention):
    (x, other), Y = ragged([130, 130]), rk.PerToken(ragged([4, 9], seed=1))
    changed = np.r_[x[:5], 1e6 * other[5:]]
    plain = rk.TransformerKernel(3, attention=attention, causal=True)
    for kernel in (plain, plain.ntk(), plain.finite(8), plain.finite(8).ntk()):
        first, *others = (kernel(rk.PerToken([each])[:5], Y) for each in (x[:5], x, changed))
        for gram in others:
            assert_close(gram, first, 1e-13)
    plain.causal = False
    assert abs(plain(rk.PerToken([x])[:5], Y) - plain(rk.PerToken([changed])[:5], Y)).max() > 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["relu", "softmax"])
def test_the_workspace_of_long_sequences(attention):
    X, kernel = ragged([1024] * 3), rk.TransformerKernel(6, attention=attention, causal=True).ntk()
    kernel(ragged([100, 2]))
    tracemalloc.start()
    gram = kernel(X, n_jobs=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400e6
    assert_close(gram.diagonal(), kernel.diag(X))


def test_a_sequence_that_cannot_fit_is_refused_with_its_size():
    with pytest.raises(MemoryError, match=r"1,000,000 tokens.* needs \d+ TB"):
        rk.TransformerKernel()(np.ones((1, 10**6, 1)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"depth": 0}, "depth must be"),
        ({"attention": "gelu"}, "attention must be one of"),
        ({"pooling": None}, "pooling must be one of"),
        ({"causal": "yes"}, "causal must be True or False"),
        ({"mlp_gain": -1}, "mlp_gain must be at least 0"),
        ({"offset": 0}, "Token 1 of sequence 2 of X is zero"),
        ({"attention": "exp", "score_scale": 30}, "overflows.*score_scale"),
        ({"attention_gain": 1e200, "score_scale": 1e200}, "overflows.*gains"),
    ],
)
def test_bad_parameters_are_named(settings, message):
    X, kernel = ragged([2, 2, 3]), rk.TransformerKernel(**settings)
    X[2][1] = 0
    for each in (kernel, kernel.ntk()):
        with pytest.raises(ValueError, match=message):
            each(X)


def test_a_subclass_with_another_formula_has_no_tangent_or_finite_width_of_its_parent():
    class Other(rk.TransformerKernel):
        def prepare(self, samples, request):
            return rk.TransformerKernel(5).prepare(samples, request)

    with pytest.raises(ValueError, match="no tangent kernel"):
        Other().ntk()
    with pytest.raises(ValueError, match="no finite-width features"):
        Other().finite(4)

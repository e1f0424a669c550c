"""Networks of any layers: reference values, invariants, layouts and refusals."""

import json
import pickle
import re
import runpy
import tracemalloc
from pathlib import Path

import mpmath as mp
import numpy as np
import pytest
from naive import assert_close
from probes import bound
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

import rfkernels as rk
from rfkernels._kernels.network import branches, mean_weights, recursion
from rfkernels._kernels.network.panel import DEVIATION
from rfkernels._kernels.tokenwise import batch
from rfkernels.exceptions import NumericalError, ParameterError, UnsupportedError
from rfkernels.layers import MLP, Attention, Norm

ROOT = Path(__file__).parents[3]
SUMMED = json.loads((ROOT / "tests/reference/networks.json").read_text())


def network_of(case):
    layers = [
        getattr(rk.layers, each["kind"])(**{k: v for k, v in each.items() if k != "kind"})
        for each in case["layers"]
    ]
    return rk.NetworkKernel(layers, scale=case["scale"], offset=case["offset"])


NETWORKS = [network_of(case) for case in SUMMED["networks"]]
every_network = pytest.mark.parametrize("kernel", NETWORKS, ids=range(len(NETWORKS)))


def ragged(lengths, seed=0, d=3):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=(n, d)) * rng.uniform(0.2, 0.7, (n, 1)) for n in lengths]


def untidy():
    """Ragged, with repeated words, a copy, a shared prefix and a tight cluster."""
    words, noise = ragged([4, 6], seed=3)
    picks = [0, 1, 0], [0, 1, 2, 2, 2, 3], [0, 1, 0], [3], [1, 1, 1, 1]
    return [words[i] for i in picks] + [words[0] + 1e-4 * noise]


@pytest.mark.parametrize("case", SUMMED["networks"], ids=range(len(NETWORKS)))
def test_reference_values(case):
    kernel, tokens = network_of(case), rk.PerToken(SUMMED["X"])
    assert abs(kernel(tokens) - case["nngp"]).max() < 1e-10
    assert abs(kernel.ntk()(tokens) - case["ntk"]).max() < 1e-9


@every_network
def test_kernels_are_symmetric_and_semidefinite(kernel):
    tokens = rk.PerToken(untidy())
    for each in (kernel, kernel.ntk()):
        gram = each(tokens, tokens[::-1])[:, ::-1]
        assert_close(gram, gram.T, 1e-11)
        assert np.linalg.eigvalsh(gram)[0] > -1e-9 * gram.max()


@every_network
def test_by_layer_is_the_kernel_of_each_prefix(kernel):
    X, Y = ragged([3, 1, 5]), ragged([2, 4], seed=1)
    prefixes = [
        clone(kernel).set_params(layers=kernel.layers[:depth])
        for depth in range(len(kernel.layers) + 1)
    ]
    assert_close(kernel.by_layer(X, Y), np.array([each(X, Y) for each in prefixes]), 1e-12)
    tokens = rk.PerToken(X)[[5, 0, 3]]
    expected = np.array([each.ntk()(tokens) for each in prefixes])
    assert_close(kernel.ntk().by_layer(tokens), expected, 1e-12)
    means = np.array([np.r_[x.mean(axis=0), kernel.offset] for x in X]) * kernel.scale
    assert_close(kernel.by_layer(X)[0], means @ means.T)
    assert kernel.by_layer([], Y).shape == (len(prefixes), 0, 2)


@every_network
@pytest.mark.slow
def test_every_layout_gives_one_result(kernel, monkeypatch):
    tokens = rk.PerToken(ragged([*range(1, 19), 5, 35]))
    monkeypatch.setattr(batch, "_COST_OF_SPLITTING", 100)
    expected = [kernel(tokens), kernel.ntk()(tokens)]
    for module, name in [
        (recursion, "_NUMBERS_KEPT"),
        (batch, "_LONGEST_STACKED"),
        (branches, "LONGEST_COMPILED"),
        (mean_weights, "LONGEST_COMPILED"),
    ]:
        monkeypatch.setattr(module, name, 0)
        assert_close(kernel(tokens[-45:], tokens[::4]), expected[0][-45:, ::4], 1e-11)
        assert_close(kernel.ntk()(tokens[-45:], tokens[::4]), expected[1][-45:, ::4], 1e-11)


@pytest.mark.parametrize("scores", ["relu", "exp", "identity"])
@pytest.mark.parametrize("norm", [False, True])
def test_running_sums_agree_with_the_sum_over_pairs_of_keys(scores, norm):
    tokens = rk.PerToken(ragged([20, 3, 7]))
    fast, direct = (
        rk.NetworkKernel([Attention(scores, scale=0.5, norm=norm, causal=True, window=window)] * 2)
        for window in (None, 10**30)
    )
    assert_close(fast(tokens), direct(tokens), 1e-11)
    assert_close(fast.ntk()(tokens), direct.ntk()(tokens), 1e-11)


@pytest.mark.parametrize("scores", ["standard", "softmax", "relu", "exp"])
def test_a_causal_output_never_depends_on_a_later_token(scores):
    (x, other), Y = ragged([21, 21]), rk.PerToken(ragged([4, 9], seed=1))
    attention = Attention(scores, causal=True, slopes=[0.0, 0.3], rotary=[0.4])
    plain = rk.NetworkKernel([attention, MLP("silu", gated=True)] * 2)
    assert plain.traits.causal
    for kernel in (plain, plain.ntk(), plain.finite(8), plain.finite(8).ntk()):
        sequences = x[:5], x, np.r_[x[:5], 1e6 * other[5:]]
        first, *others = (kernel(rk.PerToken([each])[:5], Y) for each in sequences)
        for gram in others:
            assert_close(gram, first, 1e-11)
    assert not plain.set_params(layers__2__causal=False).traits.causal
    assert abs(plain(rk.PerToken([x])[:5], Y) - plain(rk.PerToken([x[:5]]), Y)).max() > 1e-4


@pytest.mark.parametrize(
    "block",
    [
        [Attention(causal=True, rotary=[1.0]), MLP("silu", gated=True)],
        [Attention(norm=False), Norm(), MLP("gelu", norm=False), Norm()],
        [Attention("softmax", norm=False, skip=0.7, gain=0.7), MLP("tanh", norm=False, skip=0.7)],
        [Attention(skip=0.0), MLP(norm=False)],
    ],
    ids=["pre-norm", "post-norm", "no norm", "no skip"],
)
@pytest.mark.slow
def test_depth_100_stays_finite_and_semidefinite(block):
    kernel, tokens = rk.NetworkKernel([Norm(), *block * 100]), rk.PerToken(untidy()[:3])
    for gram in (kernel(tokens), kernel.ntk()(tokens)):
        assert np.linalg.eigvalsh(gram)[0] > -1e-7 * gram.max() < 0


@pytest.mark.parametrize(
    ("activation", "function", "widest"),
    [
        ("gelu", lambda x: x * mp.ncdf(x), 12),
        ("silu", lambda x: x / (1 + mp.exp(-x)), 12),
        ("sigmoid", lambda x: 1 / (1 + mp.exp(-x)), 12),
        ("erf", mp.erf, 8),
        ("tanh", mp.tanh, 6),
        ("identity", lambda x: x, 1e3),
    ],
)
@pytest.mark.slow
def test_a_series_holds_up_to_its_widest_input(activation, function, widest):
    """Parallel tokens are the slowest to converge, and need only one integral."""
    sizes = [widest, -widest, 0.3, 0.0]
    kernel, X = (
        rk.NetworkKernel([MLP(activation, skip=0, norm=False)]),
        np.reshape(sizes, (4, 1, 1)),
    )

    def mean(integrand):
        return float(mp.quad(lambda z: integrand(z) * mp.npdf(z), [-12, -2, -0.3, 0, 0.3, 2, 12]))

    nngp = [mean(lambda z, s=s: function(widest * z) * function(s * z)) for s in sizes]
    assert_close(kernel(X[:1], X)[0], np.array(nngp), 1e-11)
    tangent = 2 * nngp[0] + 2 * widest**2 * mean(lambda z: mp.diff(function, widest * z) ** 2)
    assert kernel.ntk()(X[:1])[0, 0] == pytest.approx(tangent, rel=1e-9)
    if activation != "identity":
        with pytest.raises(NumericalError, match=r"layer 0, at token 0 of sequence 0 .*finite"):
            kernel(1.01 * X)


@pytest.mark.parametrize("mask", [{"causal": True}, {"window": 3}, {"rotary": [1.0]}], ids=str)
@pytest.mark.slow
def test_standard_softmax_is_as_near_to_sampled_scores_as_the_docs_say(mask):
    """The table's shortest cases, against the worst errors that it shows, as rounded."""
    script, page = runpy.run_path(ROOT / "benchmarks/softmax_error.py"), ROOT / "docs/networks.md"
    rows = re.findall(r"^\| ([\d.]+) \| (.*, .*)$", page.read_text("utf-8"), re.MULTILINE)
    assert len(rows) == 4
    for X in script["geometries"](np.random.default_rng(0), lengths=[4]):
        for scale, cells in rows:
            worst = np.array(re.findall(r", ([\d.]+)", cells), float)
            assert (script["errors"](X, float(scale), 2**13, **mask) < 1.05 * worst).all()


def test_a_mean_of_unit_values_is_no_longer_than_1_at_the_largest_scale():
    """Repeated words under rotary positions have a small first order, and large later ones."""
    rng = np.random.default_rng(0)
    tokens = rk.PerToken(rng.normal(size=(3, 6))[rng.integers(3, size=(24, 16))])
    kernel = rk.NetworkKernel([Attention(scale=2, skip=0, rotary=[1.0])])
    assert bound(kernel, tokens).sides[0].table[:, DEVIATION].max() <= 1


def test_the_preset_is_a_network():
    X, block = ragged([3, 4]), [Attention(scale=0.4, gain=2, causal=True), MLP(gain=3 * 2**0.5)]
    network = rk.NetworkKernel([*block * 2, Norm()], offset=1)
    settings = {"score_scale": 0.4, "attention_gain": 2, "mlp_gain": 3, "causal": True}
    preset = rk.TransformerKernel(2, attention="standard", **settings)
    assert np.array_equal(preset.by_layer(X), network.by_layer(X))
    assert np.array_equal(preset.finite(6)(X), network.finite(6)(X))


def test_learned_positions_are_one_hot_directions():
    ids, layers = [[7, 50_000, 7], [3, 7]], [Attention(causal=True), MLP("gelu")]
    dense = [np.c_[np.equal.outer(each, [3, 7, 50_000]), np.eye(len(each), 3)] for each in ids]
    kernel, expected = rk.NetworkKernel(layers, positions=3), rk.NetworkKernel(layers).ntk()(dense)
    assert_close(kernel.ntk()(rk.Tokens(ids), rk.Tokens(ids[1:])), expected[:, 1:], 1e-12)
    assert_close(kernel.ntk()([each[:, :3] for each in dense]), expected, 1e-12)
    with pytest.raises(ValueError, match=r"4 tokens, but the network has only 3 positions"):
        kernel(rk.Tokens([[1], [1, 2, 3, 4]]))


def test_a_zero_token_is_refused_only_where_it_is_normalised():
    X = [np.array([[1.0, 0], [0, 0]])]
    assert rk.NetworkKernel([MLP("gelu", norm=False)]).ntk()(rk.PerToken(X))[1].tolist() == [0, 0]
    assert rk.NetworkKernel([Attention(norm=False), Norm()]).diag(rk.PerToken(X)).tolist() == [1, 1]
    with pytest.raises(ValueError, match="zero in layer 1, at token 1 of sequence 0 of X"):
        rk.NetworkKernel([MLP(norm=False), Norm()])(X)


def test_layers_have_nested_parameters():
    shared = Attention(scale=0.5)
    kernel = rk.NetworkKernel([shared, MLP()] * 2).ntk()
    assert kernel.get_params()["kernel__layers__2__scale"] == 0.5
    twin = clone(kernel.set_params(kernel__layers__2__scale=0.1))
    assert [layer.scale for layer in twin.kernel.layers] == [0.5, 1, 0.1, 1]
    assert shared.scale == 0.5
    with pytest.raises(ParameterError, match="no parameter 'kernel__layers__4__scale'"):
        kernel.set_params(kernel__layers__4__scale=1)

    X = np.array(ragged([3] * 12))
    y, model = X[:, 0, 0] ** 2, rk.KernelRidge(rk.NetworkKernel([MLP(norm=False)], pooling="first"))
    grid = {"kernel__layers__0__activation": ["identity", "gelu"]}
    assert [*GridSearchCV(model, grid, cv=3).fit(X, y).best_params_.values()] == ["gelu"]


def test_a_file_knows_every_layer(tmp_path):
    X, kernel = ragged([3, 2, 4]), clone(NETWORKS[7])
    first = np.array(kernel(X, out=tmp_path / "gram.npy"))
    assert_close(first, pickle.loads(pickle.dumps(kernel))(X))
    identity = rk._kernels.base.identity_of
    assert identity(kernel) != identity(clone(kernel).set_params(layers__1__gated=False))
    for each in (kernel, rk.NetworkKernel([], positions=4), kernel.finite(4).ntk()):
        model = rk.KernelRidge(each, alpha=0.1).fit(X, [1.0, 2.0, 4.0])
        rk.save(model, tmp_path / "model.npz")
        assert_close(rk.load(tmp_path / "model.npz").predict(X), model.predict(X), 1e-12)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (Attention(), "layers must be a list"),
        ([Norm], r"layers\[0\] must be a layer"),
        ([[Norm(), MLP()]], r"layers\[0\] must be a layer"),
        ([Norm(), MLP("swish")], r"In layers\[1\], activation must be one of"),
        ([Attention(window=0)], "window must be"),
        ([Attention(slopes=[])], "slopes must be"),
        ([Attention(slopes=[-1])], "slopes must be"),
        ([Attention(rotary=[np.nan])], "rotary"),
        ([Attention(rotary=True)], "rotary must be"),
        ([Attention(rotary=10_000)], "rotary must be"),
        ([MLP(), Attention(scale=2.1)], r"in layer 1 is 2.1\. .*up to 2\. .*kernel.finite"),
        ([MLP(gain=9), Attention(norm=False)], "times a variance.*size of the tokens"),
        ([MLP(gain=9), Attention("exp", norm=False)], "overflows"),
        ([Attention("relu", norm=False, gain=9)] * 12, "overflows"),
    ],
)
def test_bad_layers_are_named(layers, message):
    with pytest.raises(ValueError, match=message):
        rk.NetworkKernel(layers)(ragged([2, 3]))


def test_other_refusals():
    X, kernel = ragged([2, 3]), rk.NetworkKernel([Attention(scale=1.5, slopes=[1, 2], rotary=[1])])
    with pytest.raises(NumericalError, match="tangent kernel is accurate only up to 1"):
        kernel.ntk()(X)
    assert np.isfinite(kernel.finite(9).ntk()(X)).all()
    for options, message in [({"heads": 3}, "slopes"), ({"head_dim": 3}, "rotary")]:
        with pytest.raises(ParameterError, match=f"multiple of 2, .*{message}"):
            kernel.finite(8, **options)(X)
    for other in (kernel.finite(4), kernel.normalized(), rk.AttentionKernel().ntk()):
        with pytest.raises(UnsupportedError, match="by_layer is for"):
            other.by_layer(X)


@pytest.mark.slow
def test_long_sequences_have_a_bounded_workspace():
    X, kernel = ragged([1024, 1000]), rk.NetworkKernel([Attention(scale=0.1, causal=True)] * 2)
    short = kernel(rk.PerToken([x[:9] for x in X]))
    tracemalloc.start()
    gram = kernel(rk.PerToken(X)[np.r_[:9, 1024:1033]], n_jobs=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 512e6
    assert_close(gram, short, 1e-11)

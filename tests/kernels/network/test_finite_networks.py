"""The sampled transformer: a real network, whose limit the recursion is."""

import pickle

import naive_transformer as twin
import numpy as np
import pytest
from naive import assert_close
from probes import bound

import rfkernels as rk
from rfkernels._kernels.network import sampled

RNG = np.random.default_rng(0)
X = [RNG.normal(size=(n, 2)) for n in (3, 1, 3, 2)]
SETTINGS = {"score_scale": 0.8, "attention_gain": 1.3, "mlp_gain": 0.7, "offset": 0.5}
every_attention = pytest.mark.parametrize("attention", ["relu", "exp", "identity", "softmax"])
causal_or_not = pytest.mark.parametrize("causal", [False, True])


@every_attention
@causal_or_not
def test_features_are_outputs_and_gradients(attention, causal, monkeypatch):
    plain = rk.TransformerKernel(2, attention=attention, causal=causal, **SETTINGS)
    for kernel in (plain, plain.ntk()):
        by_token = [twin.token_features(kernel, x, 3, 2, 2, seed=5) for x in X]
        finite, rows = kernel.finite(3, heads=2, head_dim=2, seed=5), [7, 0, 7, 3]
        for pooling in ("mean", "first", "last"):
            plain.pooling = pooling
            F = np.array([twin.pooling(plain, len(each)) @ each for each in by_token])
            assert_close(finite.features(X), F, 1e-11)
            assert_close(finite(X), F @ F.T, 1e-11)
        F = np.concatenate(by_token)
        assert_close(finite.features(rk.PerToken(X)[rows]), F[rows], 1e-11)
        assert_close(finite(rk.PerToken(X), rk.PerToken(X)[rows]), F @ F[rows].T, 1e-11)
        with monkeypatch.context() as patch:  # Gradients that are too large stay factored.
            patch.setattr(sampled, "_NUMBERS_HELD", 300)
            assert_close(finite(rk.PerToken(X)), F @ F.T, 1e-11)
        assert_close(finite.diag(rk.PerToken(X)), np.sum(F * F, axis=1), 1e-11)


def test_heads_default_to_the_root_of_the_width():
    kernel = rk.TransformerKernel()
    assert np.array_equal(kernel.finite(10)(X), kernel.finite(10, heads=4, head_dim=4)(X))
    assert np.array_equal(kernel.finite(9)(X), kernel.finite(9, heads=3, head_dim=3)(X))
    assert np.array_equal(kernel.finite(9, heads=2).ntk()(X), kernel.ntk().finite(9, heads=2)(X))


@pytest.mark.slow
@every_attention
def test_sampled_networks_approach_both_kernels(attention):
    """The mean of 96 networks lies within its standard errors, which tell other settings apart."""
    tokens, settings = rk.PerToken(X[::2]), SETTINGS | {"score_scale": 0.6}
    plain = rk.TransformerKernel(2, attention=attention, causal=attention != "exp", **settings)
    wrong = rk.TransformerKernel(**plain.get_params() | {"attention_gain": 0})
    grams = []
    for seed in range(96):
        finite = plain.finite(192, heads=48, head_dim=32, seed=seed)
        held = bound(finite, tokens)  # So that both kernels use one draw.
        grams.append([held.block(held), finite.ntk()(tokens)])
    errors = np.std(grams, axis=0, ddof=1) / 96**0.5 + 1e-12
    scores, others = (
        abs(np.mean(grams, axis=0) - [k(tokens), k.ntk()(tokens)]) / errors for k in (plain, wrong)
    )
    assert scores.max() < 4
    assert others.max(axis=(1, 2)).min() > 5


def test_convergence_is_measured_across_seeds():
    kernel = rk.TransformerKernel(pooling="last").ntk()
    result, exact = rk.convergence(kernel, X, [8, 64], seed=2), kernel(X)
    for width, error, expected in zip([8, 64], result.errors, result.expected_errors, strict=True):
        grams = np.array([kernel.finite(width, seed=seed)(X) for seed in range(2, 19)])
        assert error == pytest.approx(np.linalg.norm(grams[0] - exact) / np.linalg.norm(exact))
        spread = grams[1:].var(axis=0, ddof=1).sum() ** 0.5 / np.linalg.norm(exact)
        assert expected == pytest.approx(spread, rel=0.25)
    own = rk.convergence(kernel, X, [8], sampler=lambda X, width, seed: 1.5 * exact)
    assert own.errors == pytest.approx([0.5])


def test_a_batch_travels_without_its_weights():
    batch = bound(rk.TransformerKernel().finite(64), X)
    sent, expected = pickle.dumps(batch), batch.block(batch)
    assert len(sent) < 5000
    del batch
    arrived = pickle.loads(sent)
    assert np.array_equal(arrived.block(arrived), expected)


def test_refusals():
    kernel = rk.TransformerKernel()
    for call, message in [
        (lambda: kernel.finite(8).standard_error(X), "depend on each other"),
        (lambda: kernel.ntk().finite(8).ntk(), "no tangent kernel"),
        (lambda: kernel.finite(0)(X), "width must be"),
        (lambda: kernel.finite(8, heads=0)(X), "heads must be"),
        (lambda: kernel.finite(8)([1e200 * X[0]]), "overflows.*Scale the tokens"),
        (lambda: rk.TransformerKernel(offset=0).finite(8)([1e-161 * X[0]]), "underflows"),
        (lambda: rk.TransformerKernel(attention="exp", score_scale=999).finite(8)(X), "overflows"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(MemoryError, match="weights needs"):
        kernel.finite(10**6)(X)


LAYERS = [
    rk.layers.Attention(scale=0.5, skip=0.8, norm=False, window=2, slopes=[0.2, 1], rotary=[0.9]),
    rk.layers.Norm(),
    rk.layers.MLP("silu", scale=1.2, gain=2.0, gated=True),
    rk.layers.Attention("softmax", scale=2.0, causal=True, rotary=[1.0, 0.2]),
    rk.layers.MLP("tanh", skip=0.5, norm=False),
    rk.layers.Attention("relu", gain=2.0, slopes=[1.0], rotary=[0.7]),
]


def test_the_gradients_of_every_kind_of_layer_are_those_of_its_output():
    finite = rk.NetworkKernel(LAYERS, scale=0.7, offset=0.5).finite(4, heads=2, head_dim=4)
    held, gradients = bound(finite, X), finite.ntk().features(X)
    matrices, rng = held.network.matrices, np.random.default_rng(0)
    drawn, left = dict(matrices), 0
    for number, matrix in drawn.items():
        direction, outputs = rng.normal(size=matrix.shape), []
        for step in (1e-6, -1e-6):
            matrices[number] = matrix + step * direction
            outputs.append(held.rows(slice(None), 1) @ matrices[1][0])
        matrices[number] = matrix
        expected = gradients[:, left : (left := left + matrix.size)] @ direction.ravel()
        assert_close((outputs[0] - outputs[1]) / 2e-6, expected, 1e-6)
    assert left == gradients.shape[1]


@pytest.mark.slow
def test_sampled_networks_of_every_kind_of_layer_approach_both_kernels():
    tokens, plain = rk.PerToken(X[::2]), rk.NetworkKernel(LAYERS, scale=0.5, offset=0.5)
    finites = [plain.finite(256, heads=32, head_dim=32, seed=seed) for seed in range(48)]
    grams = np.array([[each(tokens), each.ntk()(tokens)] for each in finites])

    def scores(kernel):
        differences = grams.mean(axis=0) - [kernel(tokens), kernel.ntk()(tokens)]
        return (abs(differences) / grams.std(axis=0, ddof=1)).max(axis=(1, 2)) * 48**0.5

    assert scores(plain).max() < 4
    assert scores(plain.set_params(layers__0__window=None, layers__3__causal=False)).min() > 5

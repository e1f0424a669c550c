"""Under normalized(), kernels far out of float64's range, against mpmath."""

import itertools

import mpmath as mp
import naive
import numpy as np
import pytest
from probes import bound

import rfkernels as rk
from rfkernels.exceptions import NumericalError

EXP, RELU = rk.ExpAttentionKernel(), rk.AttentionKernel(offset=0)
SPHERE = rk.datasets.sphere_sequences(5, n_keys=2, d=3)
# Far apart, long tokens have a cosine of 0 whatever the arithmetic. The last sequence is ordinary.
LONG = np.concatenate([13.5 * SPHERE[:1] + 1e-2 * SPHERE[:4], SPHERE[4:]])
MIXED = SPHERE * np.array([1e60, 1e-60, 1, 1e-200, 1e200])[:, None, None]


def precise(kernel, X):
    """The Gram matrix in mpmath, of samples that are each a list of one-query sequences."""

    def entry(x, y):
        pairs = list(itertools.product(x, y))
        return mp.fsum(naive.precise_entry(kernel, *pair) for pair in pairs) / len(pairs)

    return np.array([[entry(x, y) for y in X] for x in X])


def cosines(K):
    roots = np.array([mp.sqrt(each) for each in K.diagonal()])
    return (K / np.outer(roots, roots)).astype(float)


def assert_every_call_gives(expected, kernel, X):
    assert np.abs(np.triu(expected, 1)).max() > 0.01
    naive.assert_close(kernel(X), expected, 2e-11)
    naive.assert_close(kernel(X[3:], X[:4]), expected[3:, :4], 2e-11)
    naive.assert_close(kernel(X[-1:], X), expected[-1:], 2e-11)
    naive.assert_close(kernel.diag(X), expected.diagonal(), 2e-11)
    naive.assert_close(kernel(X, dtype=np.float32), expected, 1e-7)


@pytest.mark.parametrize("tangent", [False, True])
@pytest.mark.parametrize("query", ["first", "last", "mean", "all"])
@pytest.mark.parametrize(
    ("kind", "options", "X"),
    [
        (rk.ExpAttentionKernel, {}, LONG),
        (rk.ExpAttentionKernel, {"bias": -3.0}, LONG),
        (rk.AttentionKernel, {"offset": 0}, MIXED),
        (rk.AttentionKernel, {"weight_variance": 1e300}, SPHERE * 1e9),
    ],
)
def test_one_layer(kind, options, X, query, tangent):
    kernel = kind(query=query, **options)
    kernel = kernel.ntk() if tangent else kernel
    assert_every_call_gives(cosines(precise(kernel, X[:, None])), kernel.normalized(), X)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("kernel", "X"), [(EXP, LONG), (RELU, MIXED * [[1e-30], [1], [1e30]])])
def test_causal_masks_and_single_tokens(kernel, X, causal):
    rows = [np.vstack([x[t], x[: t + 1] if causal else x]) for x in X for t in range(3)]
    by_token = precise(kernel, [[row] for row in rows])
    every = type(kernel)(offset=kernel.offset, query="all", causal=causal).normalized()
    assert_every_call_gives(cosines(by_token), every, rk.PerToken(X))
    assert_every_call_gives(cosines(by_token.reshape(5, 3, 5, 3).sum(axis=(1, 3))), every, X)


@pytest.mark.parametrize(("kernel", "X"), [(EXP, LONG), (RELU, MIXED)])
def test_separate_queries(kernel, X):
    queries = [x[: 1 + (i < 2)] for i, x in enumerate(X)]
    rows = [[np.vstack([q, x[1:]]) for q in own] for own, x in zip(queries, X, strict=True)]
    expected = cosines(precise(kernel, rows))
    assert_every_call_gives(expected, kernel.normalized(), rk.CrossSequences(queries, X[:, 1:]))


def test_the_series_of_long_sequences_and_other_homogeneous_kernels():
    X = rk.datasets.sphere_sequences(5, n_keys=39, d=24)
    sizes = np.array([1e60, 1e-60, 1, 1e-80, 1e80])[:, None, None]
    for kernel in (
        rk.BiasedAttentionKernel(offset=0),
        rk.BiasedAttentionKernel(offset=0, query="all"),
        rk.SmoothAttentionKernel("identity", bias=1.0, offset=0),
    ):
        assert_every_call_gives(cosines(kernel(X)), kernel.normalized(), X * sizes)


def test_the_mlp():
    kernel = rk.MLPKernel()
    assert_every_call_gives(cosines(precise(kernel, MIXED[:, None])), kernel.normalized(), MIXED)


@pytest.mark.parametrize("d", [3, 200])  # Wide tokens share their dot products.
def test_combinations(d):
    X = np.pad(LONG, [(0, 0), (0, 0), (0, d - 3)])
    a, b, c = EXP, rk.ExpAttentionKernel(1e-3, offset=0.9999), rk.AttentionKernel()
    A, B, C = (precise(each, LONG[:, None]) for each in (a, b, c))
    assert len(bound((a + b).normalized(), X).parts) == (2 if d == 3 else 1)
    for kernel, expected in [
        ((a + 3 * b + c).normalized(), cosines(A + 3 * B + C)),
        ((a * b * c).normalized(), cosines(A * B * C)),
        ((0 * a + c).normalized(), cosines(C)),
        ((1e-300 * (1e-300 * c)).normalized(), cosines(C)),
        ((1e300 * (1e300 * c) + c * c).normalized(), cosines(C)),
        (a.normalized() + 2 * b.normalized(), cosines(A) + 2 * cosines(B)),
        (a.normalized() * (1e200 * c), cosines(A) * 1e200 * C.astype(float)),
        (a.normalized().readout(0.5), np.exp(cosines(A) - 1)),
    ]:
        naive.assert_close(kernel(X), expected, 2e-11)
        naive.assert_close(kernel(X[3:], X[:4]), expected[3:, :4], 2e-11)
        naive.assert_close(kernel.diag(X), expected.diagonal(), 2e-11)


def test_a_readout_sees_true_sizes():
    X, gamma = SPHERE * 1e30, 1e-180
    expected = RELU.readout(1.0)(SPHERE)
    naive.assert_close(RELU.readout(gamma).normalized()(X), expected, 1e-12)


@pytest.mark.parametrize("solver", ["direct", "cg"])
def test_a_fit_and_its_file(solver, tmp_path):
    K, y = cosines(precise(EXP, LONG[:, None])), np.array([1.0, -2.0, 0.5])
    expected = K[:, :3] @ np.linalg.solve(K[:3, :3] + 0.1 * np.eye(3), y)
    model = rk.KernelRidge(EXP.normalized(), alpha=0.1, fit_intercept=False, solver=solver)
    model.fit(LONG[:3], y).save(tmp_path / "model.npz")
    for each in (model, rk.load(tmp_path / "model.npz")):
        naive.assert_close(each.predict(LONG), expected, 1e-9)


def test_the_longest_tokens_that_are_taken_keep_five_digits():
    X = 250 * SPHERE[:1] + 3e-7 * SPHERE
    expected = cosines(precise(EXP, X[:, None]))
    assert expected.min() < 0.9
    naive.assert_close(EXP.normalized()(X), expected, 1e-5)


@pytest.mark.parametrize(
    ("kernel", "X", "message"),
    [
        (EXP.normalized(), SPHERE * 300, "on sequence 0 of X .* lost to rounding"),
        (EXP.normalized(), SPHERE * 1e200, "overflows float64 on sequence 0"),
        (EXP.normalized() + EXP, LONG, "overflows float64 on sequence 0"),
        (EXP.readout().normalized(), LONG, "overflows float64 on sequence 0"),
        (RELU.finite(8).normalized(), SPHERE * 1e60, "overflows float64: scale the tokens down"),
        (
            rk.AttentionKernel(offset=0, query="all", causal=True).normalized(),
            rk.PerToken(SPHERE * [[1e-120], [1], [1]]),
            "overflows float64",
        ),
    ],
)
def test_what_does_not_cancel_is_refused(kernel, X, message):
    with pytest.raises(NumericalError, match=message):
        kernel(X)

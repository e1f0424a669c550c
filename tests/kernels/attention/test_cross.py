"""Separate queries give the mean of what each would give as a sequence's first token."""

import naive
import numpy as np
import pytest

import rfkernels as rk
from rfkernels._kernels.attention import every_query

KERNELS = [
    rk.AttentionKernel(offset=0.5),
    rk.AttentionKernel().ntk(),
    rk.BiasedAttentionKernel(-1.5),
    rk.ExpAttentionKernel(0.3).ntk(),
    rk.SmoothAttentionKernel("gelu", 0.5),
    rk.SoftmaxAttentionKernel(1.0, width=19),
    rk.SoftmaxAttentionKernel(2.0, width=2, weight_variance=0),
    rk.SoftmaxAttentionKernel(width=3).ntk(),
]
every_kernel = pytest.mark.parametrize("kernel", KERNELS, ids=repr)


def draw(rng, n_queries, n_keys, d=3):
    parts = ([rng.normal(size=(n, d)) / d**0.5 for n in each] for each in (n_queries, n_keys))
    return rk.CrossSequences(*parts)


def packed(X):
    """One sequence for each query, and the matrix that averages them by sample."""
    sequences = [np.vstack([q, k]) for qs, k in zip(X.queries, X.keys, strict=True) for q in qs]
    counts = X.queries.lengths
    return sequences, np.repeat(np.eye(len(X)) / counts, counts, axis=1)


@every_kernel
@pytest.mark.parametrize("rows", [(1, 1, 1), (2, 1, 3)])
@pytest.mark.parametrize("columns", [(1, 1), (1, 2)])
def test_against_the_naive_kernel(kernel, rows, columns, rng):
    X, Y = draw(rng, rows, (1, 4, 2)), draw(rng, columns, (3, 1))
    (x, left), (y, right) = packed(X), packed(Y)
    by_query = naive.gram(kernel, x, y)
    naive.assert_close(kernel(X, Y), left @ by_query @ right.T, 1e-11)
    naive.assert_close(kernel(rk.PerToken(X)[::-1], rk.PerToken(Y)), by_query[::-1], 1e-11)
    naive.assert_close(kernel.diag(X), np.diag(left @ kernel(x) @ left.T), 1e-11)


def test_sampled_gradients_of_one_query_meet_those_of_several(rng):
    X, Y, kernel = draw(rng, (1, 1), (2, 3)), draw(rng, (2, 1), (3, 1)), KERNELS[1].finite(9)
    both = rk.CrossSequences([*X.queries, *Y.queries], [*X.keys, *Y.keys])
    naive.assert_close(kernel.features(X), kernel.features(both)[:2])
    naive.assert_close(kernel.standard_error(X, Y), kernel.standard_error(both)[:2, 2:], 1e-11)


@pytest.mark.parametrize("kernel", [rk.ExpAttentionKernel(0.5), KERNELS[2]], ids=repr)
def test_many_queries_take_the_series(kernel, rng, monkeypatch):
    calls, sums = [], every_query.series_sums
    monkeypatch.setattr(every_query, "series_sums", lambda *a: calls.append(1) or sums(*a))
    kernel = rk.BiasedAttentionKernel(1.0, offset=0) if kernel is KERNELS[2] else kernel
    X = draw(rng, (70, 33, 50), (40, 61, 35), d=24)
    x, means = packed(X)
    naive.assert_close(kernel(rk.PerToken(X)), kernel(x), 1e-11)
    naive.assert_close(kernel(X), means @ kernel(x) @ means.T, 1e-11)
    assert calls


@pytest.mark.parametrize("rows", [(1, 1, 1), (2, 1, 3)])
@pytest.mark.parametrize("columns", [(1, 1), (1, 2)])
@pytest.mark.usefixtures("pairs_share")
def test_wide_tokens_share_their_dot_products(rows, columns, rng):
    X, Y = draw(rng, rows, (1, 4, 2), d=50), draw(rng, columns, (3, 1), d=50)
    kernels = [rk.BiasedAttentionKernel(2.0, offset=2), *KERNELS[:3], rk.ExpAttentionKernel()]
    naive.assert_close(rk.grams(kernels, X, Y), np.array([k(X, Y) for k in kernels]), 1e-11)


def test_every_form_of_queries(rng):
    queries, keys = rng.normal(size=(3, 2)), rng.normal(size=(3, 4, 2))
    for form in (queries, queries[:, None], queries.tolist(), [queries[0], *queries[1:, None]]):
        X = rk.CrossSequences(form, keys)
        assert np.array_equal(X.queries.tokens, queries)
        assert np.array_equal(list(X.keys), keys)
    assert (len(X[1]), X[[True, False, True]].shape, len(X[:0])) == (1, (2, 4, 2), 0)
    assert rk.AttentionKernel()(X, rk.CrossSequences([], [])).shape == (3, 0)


def test_columns_of_queries_and_keys_are_matched_by_name(rng):
    pd = pytest.importorskip("pandas")
    queries = pd.DataFrame(rng.normal(size=(2, 2)), columns=["b", "a"])
    keys = [pd.DataFrame(rng.normal(size=(n, 2)), columns=["a", "b"]) for n in (2, 3)]
    for form in (queries, [queries[:1], queries[1:]], [queries.iloc[0], queries.iloc[1]]):
        assert np.array_equal(rk.CrossSequences(form, keys).queries.tokens, queries[["a", "b"]])


@pytest.mark.parametrize(
    ("queries", "keys", "message"),
    [
        (np.ones((2, 3)), np.ones((3, 2, 3)), "queries has 2 samples, but keys has 3"),
        (np.ones((2, 3)), np.ones((1, 2, 3)), r"CrossSequences\(\[queries\], \[keys\]\)"),
        (np.ones((2, 4)), np.ones((2, 2, 3)), "queries have dimension d=4, but the keys d=3"),
        (np.ones(3), np.ones((1, 2, 3)), r"queries must have shape \(n, d\)"),
        ([[1, np.nan]], np.ones((1, 2, 2)), r"queries\[0, 0, 1\] is NaN"),
        (np.ones((1, 2)), [np.ones((0, 2))], "Sequence 0 of keys has no tokens"),
    ],
)
def test_bad_input(queries, keys, message):
    with pytest.raises(ValueError, match=message):
        rk.CrossSequences(queries, keys)


@pytest.mark.parametrize(
    "kernel",
    [
        rk.AttentionKernel(query="mean"),
        rk.AttentionKernel(query="all").ntk(),
        rk.MLPKernel(),
        rk.TransformerKernel(),
        rk.SetKernel() + rk.AttentionKernel(query="last"),
    ],
    ids=repr,
)
def test_kernels_that_choose_their_own_queries_refuse(kernel, rng):
    X = draw(rng, (1, 2), (3, 3))
    for samples in (X, rk.PerToken(X)):
        with pytest.raises(ValueError, match="separate queries"):
            kernel(samples)


def test_kinds_of_batch_never_meet(rng):
    X = draw(rng, (1, 1), (3, 3))
    for other in (X.keys, rk.PerToken(X)):
        with pytest.raises(ValueError, match="for both or for neither"):
            rk.AttentionKernel()(X, other)


def test_a_file_is_not_resumed_for_another_split_of_the_same_tokens(rng):
    from rfkernels._gram.file import fingerprint_of

    tokens = rng.normal(size=(2, 4, 3))
    splits = [rk.CrossSequences(tokens[:, :m], tokens[:, m:]) for m in (1, 2)]
    batches = [rk.Sequences(tokens), *splits, *map(rk.PerToken, splits)]
    assert len({fingerprint_of(each) for each in batches}) == 5


def test_preprocessing_treats_queries_and_keys_alike(rng):
    X = draw(rng, (2, 1), (3, 4))
    mean = np.vstack([X.queries.tokens, X.keys.tokens]).mean(axis=0)
    unit = rk.preprocessing.UnitTokens().fit(X)
    np.testing.assert_allclose(unit.mean_, mean)
    for step in (unit, rk.preprocessing.PositionalEncoding()):
        whole = step.transform(X)
        one_by_one = step.transform(X.queries.tokens[:, np.newaxis])[:, 0]
        assert np.array_equal(whole.queries.tokens, one_by_one)
        assert np.array_equal(whole.keys.tokens, step.transform(X.keys).tokens)
        assert np.array_equal(
            *(KERNELS[0](b) for b in (step.transform(rk.PerToken(X)), rk.PerToken(whole)))
        )


def test_samples_that_share_their_keys_are_left_out_together(rng):
    users = np.arange(60) // 6
    X = rk.CrossSequences(rng.normal(size=(60, 3)), rng.normal(size=(10, 4, 3))[users])
    y = rng.normal(size=10)[users]
    for batch in (X, rk.PerToken(X)):
        found, told, leaky = (
            rk.KernelRidge().fit(batch, y, groups=groups).loo_error_
            for groups in (None, users, np.arange(60))
        )
        assert found == told > 2 * leaky

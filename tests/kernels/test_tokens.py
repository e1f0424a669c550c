"""Kernels on `Tokens` against the same kernels on dense vectors, with every table route off."""

import pickle
import tracemalloc

import numpy as np
import pytest
from kernel_cases import ALL_KERNELS

import rfkernels as rk
from rfkernels._kernels.attention.pair_table import CountedPairs
from rfkernels._kernels.base import bind, read
from rfkernels._kernels.combined import is_made_by
from rfkernels._kernels.operations import PREPROCESSED
from rfkernels._kernels.parameters import walk

CAUSAL = [
    rk.AttentionKernel(query="all", causal=True),
    rk.AttentionKernel(query="all", causal=True).ntk(),
    rk.BiasedAttentionKernel(2.0, query="all", causal=True),
    rk.TransformerKernel(2, causal=True).ntk(),
]
RELU, ALL = rk.AttentionKernel(), rk.AttentionKernel(query="all")


@pytest.fixture
def on_vectors(monkeypatch):
    """Call a kernel by the routes that know of no vocabulary."""

    def call(kernel, *batches):
        with monkeypatch.context() as patch:
            patch.setattr("rfkernels._kernels.attention.kernel.count_pairs", lambda *_: None)
            patch.setattr("rfkernels._kernels.attention.repeats.LOOKUP_COST", 10**6)
            return kernel(*batches)

    return call


def assert_close(ours, theirs, tolerance=1e-12):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max())


def ragged_ids(rng, n, vocabulary, lengths=(2, 14)):
    return [rng.integers(vocabulary, size=size) for size in rng.integers(*lengths, n)]


def both_forms(ids, embeddings=None, positions=None, width=128):
    """`Tokens`, and their vectors written out."""
    vectors = [(np.eye(width) if embeddings is None else embeddings)[each] for each in ids]
    if positions is not None:
        join = (lambda a, b: np.hstack([a, b])) if embeddings is None else np.add
        vectors = [join(each, positions[: len(each)]) for each in vectors]
    return rk.Tokens(ids, embeddings, positions=positions), rk.Sequences(vectors)


def tables(rng, vocabulary, d):
    embeddings = None if d is None else rng.normal(size=(vocabulary, d)) / d**0.5
    return embeddings, rng.normal(size=(40, d or 3)) / (2 * (d or 3) ** 0.5)


def has_table(kernel, X):
    return isinstance(bind(kernel, read(kernel, X)), CountedPairs)


@pytest.mark.parametrize("kernel", [*ALL_KERNELS, *CAUSAL[1:]], ids=repr)
def test_every_kernel_equals_its_dense_form(kernel, rng, on_vectors):
    lengths = (6, 7) if kernel.traits.flat else (2, 14)
    for vocabulary, d, with_positions in [(3, None, False), (9, None, True), (9, 70, True)]:
        if d is None and any(is_made_by(node, PREPROCESSED) for node in walk(kernel)):
            continue
        embeddings, positions = tables(rng, vocabulary, d)
        (X, dense_x), (Y, dense_y) = (
            both_forms(
                ragged_ids(rng, n, size, lengths), embeddings, (None, positions)[with_positions]
            )
            for n, size in ((11, vocabulary - 1), (5, vocabulary))
        )
        square, between = on_vectors(kernel, dense_x), on_vectors(kernel, dense_x, dense_y)
        assert_close(kernel(X), square)
        assert_close(kernel.diag(X), square.diagonal())
        assert_close(kernel(X, Y), between)
        if d is not None:
            assert_close(kernel(X, dense_y), between)
            assert_close(kernel(dense_x, Y), between)


@pytest.mark.parametrize("kernel", [ALL, *CAUSAL], ids=repr)
@pytest.mark.parametrize(("vocabulary", "d"), [(2, None), (2, 4), (30, None), (30, 70)])
def test_single_tokens(kernel, vocabulary, d, rng, on_vectors):
    X, dense = both_forms(ragged_ids(rng, 9, vocabulary, (1, 40)), tables(rng, vocabulary, d)[0])
    rows = rng.permutation(X.lengths.sum())[:30]
    expected = on_vectors(kernel, rk.PerToken(dense))
    assert_close(kernel(rk.PerToken(X)), expected)
    assert_close(kernel(rk.PerToken(X)[rows], rk.PerToken(X)), expected[rows])


@pytest.mark.parametrize(
    "kernel", [RELU.ntk(), rk.BiasedAttentionKernel(1.0) + rk.SetKernel()], ids=repr
)
@pytest.mark.parametrize("d", [None, 70])
@pytest.mark.parametrize("with_positions", [False, True])
def test_separate_queries(kernel, d, with_positions, rng, on_vectors):
    embeddings, positions = tables(rng, 4, d)
    positions = positions if with_positions else None
    queries, dense_queries = both_forms(ragged_ids(rng, 12, 4, (1, 4)), embeddings)
    keys, dense_keys = both_forms(ragged_ids(rng, 12, 3), embeddings, positions)
    extra = dense_keys.shape[2] - dense_queries.shape[2]  # The queries have no positions.
    dense = rk.CrossSequences([np.pad(q, ((0, 0), (0, extra))) for q in dense_queries], dense_keys)
    cross = rk.CrossSequences(queries, keys)
    assert_close(kernel(cross), on_vectors(kernel, dense))
    assert_close(kernel(rk.PerToken(cross)), on_vectors(kernel, rk.PerToken(dense)))
    assert [each.tolist() for each in cross.keys] == [each.tolist() for each in keys]


@pytest.mark.parametrize(
    "kernel",
    [RELU, ALL.ntk(), CAUSAL[0], rk.BiasedAttentionKernel(-1.0, query="all").normalized()],
    ids=repr,
)
def test_a_batch_with_a_table_meets_one_without(kernel, rng, on_vectors):
    letters, others = np.eye(4)[rng.integers(4, size=(20, 12))], rng.normal(size=(3, 5, 4))
    layer = getattr(kernel, "kernel", kernel)
    assert has_table(layer, letters)
    assert not has_table(layer, others)
    expected = on_vectors(kernel, letters, others)
    assert_close(kernel(letters, others), expected)
    assert_close(kernel(others, letters), expected.T)


def test_sparse_counts_over_several_tiles(rng, on_vectors):
    ids = rng.integers(1, 1500, (700, 12))
    ids[:, 0] = 0
    X, dense = both_forms(ids, rng.normal(size=(1500, 4)))
    assert has_table(RELU, X)
    assert_close(RELU(X), on_vectors(RELU, dense))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_words_that_repeat_are_looked_up_even_if_dense(dtype, rng, on_vectors):
    ids = rng.integers(300, size=(300, 12))
    X, dense = both_forms(ids, rng.normal(size=(300, 200)).astype(np.float32))
    assert bind(RELU, dense).whole.pairs.is_looked_up
    expected, tolerance = on_vectors(RELU, dense), 1e-12 if dtype is np.float64 else 1e-5
    assert_close(RELU(X, dtype=dtype), expected, tolerance)
    assert_close(RELU(dense, dtype=dtype), expected, tolerance)
    assert_close(RELU(dense[:3], X, dtype=dtype), expected[:3], tolerance)


@pytest.mark.parametrize("kernel", [RELU.ntk(), ALL, rk.MLPKernel(), rk.SetKernel(1e-3)], ids=repr)
def test_positions_that_cancel_the_embeddings(kernel, rng, on_vectors):
    embeddings, positions = tables(rng, 3, 70)
    X, dense = both_forms(rng.integers(3, size=(30, 5)), embeddings + 1e6, positions - 1e6)
    assert_close(kernel(X), on_vectors(kernel, dense))


@pytest.mark.parametrize("size", [1e-170, 1e170])
def test_embeddings_of_extreme_size(size, rng):
    ids, embeddings = rng.integers(30, size=(30, 5)), rng.normal(size=(30, 70))
    kernel = rk.AttentionKernel(offset=0).normalized()
    assert_close(kernel(rk.Tokens(ids, size * embeddings)), kernel(embeddings[ids]))


def test_overflow_names_the_sequence_and_not_a_pair():
    ids = np.zeros((40, 9), int)
    ids[17] = 1
    with pytest.raises(rk.exceptions.NumericalError, match="sequence 17 of X"):
        rk.ExpAttentionKernel(query="all")(rk.Tokens(ids, [[1.0], [9.0]]))


def test_a_narrow_set_kernel_counts_equal_symbols():
    np.testing.assert_allclose(rk.SetKernel(1e9)(["aab", "bc"]), [[5 / 9, 1 / 6], [1 / 6, 1 / 2]])


def test_a_matrix_as_bias(rng, on_vectors):
    X, dense = both_forms(ragged_ids(rng, 8, 9), *tables(rng, 9, 70))
    kernel = rk.BiasedAttentionKernel(rng.normal(size=(71, 71)), query="all")
    assert_close(kernel(X), on_vectors(kernel, dense))
    with pytest.raises(rk.exceptions.UnsupportedError, match=r"embeddings, such as np\.eye"):
        kernel(["ab"])


def test_kernels_that_share_dot_products(rng, on_vectors, pairs_share):
    X, dense = both_forms(ragged_ids(rng, 8, 9), *tables(rng, 9, 70))
    kernels = [RELU, rk.BiasedAttentionKernel(1.0, offset=2.0)]
    expected = [on_vectors(kernel, dense) for kernel in kernels]
    assert_close(rk.grams(kernels, X), np.array(expected))
    assert_close(sum(kernels)(dense, X), sum(expected))


@pytest.mark.parametrize("kernel", [RELU, ALL, rk.MLPKernel(), rk.TransformerKernel()], ids=repr)
def test_only_equality_of_one_hot_symbols_counts(kernel, rng):
    ids, names = rng.integers(6, size=(7, 5)), np.array([10**9, 7, 2**62, 2**62 + 1, 0, 12])
    expected = kernel(np.eye(6)[ids[:4]], np.eye(6)[ids[4:]])
    assert_close(kernel(rk.Tokens(names[ids[:4]]), rk.Tokens(names[ids[4:]])), expected)
    for symbols, join in (("aAé字 😀", "".join), (["a", "ab", "A", "", "1", " "], list)):
        text = [join(symbols[i] for i in row) for row in ids]
        assert_close(kernel(text[:4], text[4:]), expected)


def test_sampled_heads_agree_on_a_letter_whatever_else_a_batch_holds():
    kernel = rk.SoftmaxAttentionKernel(width=4)
    assert_close(kernel(["GAT"], ["TAG"]), kernel(["GAT", "xyz", "TAG"])[:1, 2:])
    with pytest.raises(
        rk.exceptions.UnsupportedError, match=r"not for 500\. Give Tokens embeddings"
    ):
        kernel(rk.Tokens([[1, 500]]))


@pytest.mark.parametrize(
    "kernel", [RELU, rk.AttentionKernel(query="mean"), rk.SetKernel()], ids=repr
)
def test_memory_does_not_follow_the_vocabulary(kernel, rng):
    X = rk.Tokens(rng.integers(10**9, size=(2, 4000)))
    kernel(X[:1])
    tracemalloc.start()
    kernel(X, n_jobs=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 8000**2 / 4


def test_a_chunk_travels_without_the_whole_vocabulary(rng):
    X = rk.Tokens(rng.integers(5000, size=(50, 4)), embeddings := rng.normal(size=(5000, 70)))
    sent = pickle.dumps(bind(RELU, X)[:5])
    assert len(sent) < embeddings.nbytes / 100
    assert_close(pickle.loads(sent).block(bind(RELU, X)), RELU(X[:5], X))

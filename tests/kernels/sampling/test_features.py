"""Finite-width features and Gram matrices against their definition."""

import pickle
import tracemalloc
from statistics import NormalDist

import naive
import numpy as np
import pytest
from naive import assert_close
from sklearn.base import clone

import rfkernels as rk
from rfkernels._gram import batch
from rfkernels._kernels.sampling import layer
from rfkernels._kernels.sampling.seeds import standard_normals
from rfkernels._runtime import memory

QUERIES = ("first", "last", "mean", "all")
KERNELS = [rk.AttentionKernel(), rk.ExpAttentionKernel(0.3, query="all"), rk.MLPKernel()]


def philox(counter, key):
    """Philox4x64-10 (Salmon et al., 2011) on Python integers."""
    (a, b, c, d), (key0, key1) = counter, key
    for _ in range(10):
        high0, low0 = divmod(0xD2E7470EE14C6C93 * a, 2**64)
        high1, low1 = divmod(0xCA5A826395121157 * c, 2**64)
        a, b, c, d = high1 ^ b ^ key0, low1, high0 ^ d ^ key1, low0
        key0, key1 = (key0 + 0x9E3779B97F4A7C15) % 2**64, (key1 + 0xBB67AE8584CAA73B) % 2**64
    return a, b, c, d


def ragged(rng, lengths, d):
    return [rng.standard_normal((length, d)) / d**0.5 for length in lengths]


@pytest.fixture
def X(rng):
    return rng.standard_normal((7, 4, 3)) / 2


@pytest.mark.parametrize(("seed", "head"), [(0, 0), (1, 2), (2**64 - 1, 10**10)])
def test_heads_are_philox_bits_through_the_inverse_normal_distribution(seed, head):
    words = [w for block in (1, 2) for w in philox((block, 0, 0, 0x72666B65726E656C), (seed, head))]
    expected = [NormalDist().inv_cdf(((word >> 12) + 0.5) / 2**52) for word in words]
    assert_close(standard_normals(seed, range(head, head + 1), 7)[0], np.array(expected[:7]), 1e-14)


@pytest.mark.parametrize(
    ("finite", "expected"),
    [
        (
            rk.ExpAttentionKernel().finite(2),
            [-0.164518043537411, 0.0822590217687055, -1.50481325771623, 0.752406628858114],
        ),
        (
            rk.ExpAttentionKernel().finite(2, seed=7, head_dim=3),
            [-2.38332922113359, 1.1916646105668, -0.354682527061882, 0.177341263530941],
        ),
        (rk.MLPKernel().finite(4, seed=1), [0.343059445163511, 0.0, 0.0, 0.0]),
    ],
)
def test_a_seed_names_the_same_heads_for_good(finite, expected):
    """Saved models hold only the seed. If this fails, mend the code, never these numbers."""
    assert_close(finite.features([[[0.5], [-2.0]]])[0], np.array(expected))


def test_heads_differ_from_data_drawn_with_the_same_seed():
    head = standard_normals(0, range(1), 2000)[0]
    for generator in (np.random.default_rng(0), np.random.Generator(np.random.Philox(key=0))):
        assert abs(np.corrcoef(head, generator.random(2000))[0, 1]) < 5 / 2000**0.5


@pytest.mark.parametrize("query", QUERIES)
@pytest.mark.parametrize("d", [1, 3, 15, 16, 34, 85])
def test_attention_features_match_the_definition(rng, d, query):
    X = ragged(rng, [2, 3, 15, 2, 6, 4, 2, 2, 3, 5, 2, 4, 3], d)
    for kernel, width, head_dim in [
        (rk.AttentionKernel(query=query), 19, None),
        (rk.BiasedAttentionKernel(rng.standard_normal((d, d)), offset=0.5, query=query), 1, None),
        (rk.BiasedAttentionKernel(-1.0, weight_variance=2.0, query=query), 16, 2),
        (rk.ExpAttentionKernel(rng.random((d + 1, d + 1)) / d, offset=0.0, query=query), 5, None),
        (rk.SmoothAttentionKernel("silu", 0.5, query=query), 3, 2),
        (rk.SoftmaxAttentionKernel(2.0, query=query), 19, None),
        (rk.SoftmaxAttentionKernel(rng.random((d, d)), weight_variance=0, query=query), 3, 2),
    ]:
        features = kernel.finite(width, seed=3, head_dim=head_dim).features(X)
        assert_close(features, naive.features(kernel, X, width, 3, head_dim))


def test_mlp_features_match_the_definition(rng):
    X, kernel = rng.standard_normal((7, 4, 3)), rk.MLPKernel()
    assert_close(kernel.finite(70, seed=3).features(X), naive.features(kernel, X, 70, 3))
    assert_close(kernel.finite(5).features(X[:, 0]), naive.features(kernel, X[:, :1], 5))


def test_more_queries_than_one_matrix_product_takes(rng):
    X, kernel = ragged(rng, [2] * 300, 85), rk.AttentionKernel()
    assert_close(kernel.finite(2).features(X), naive.features(kernel, X, 2))


@pytest.mark.parametrize("query", QUERIES)
def test_zero_tokens_without_an_offset(X, query):
    X[0, 0] = X[1, 2] = X[2] = 0
    for kind in (rk.AttentionKernel, rk.ExpAttentionKernel):
        kernel = kind(offset=0.0, query=query)
        assert_close(kernel.finite(9).features(X), naive.features(kernel, X, 9))


@pytest.mark.parametrize("kernel", KERNELS, ids=repr)
def test_a_smaller_width_is_a_prefix(kernel, X):
    narrow, wide = (kernel.finite(width).features(X) * width**0.5 for width in (21, 200))
    assert_close(narrow, wide[:, : narrow.shape[1]])
    assert not np.allclose(kernel.finite(21, seed=1).features(X) * 21**0.5, narrow)


@pytest.mark.parametrize("n_jobs", [1, 3])
@pytest.mark.parametrize("route", ["one group", "many groups", "tiles"])
@pytest.mark.parametrize("kernel", KERNELS, ids=repr)
def test_every_route_gives_the_products_of_the_features(kernel, route, n_jobs, rng, monkeypatch):
    X, Y = rng.standard_normal((7, 4, 3)) / 2, rng.standard_normal((11, 4, 3)) / 2
    F, G = naive.features(kernel, X, 300), naive.features(kernel, Y, 300)
    monkeypatch.setattr(batch, "_TILE_SIDE", 3)
    monkeypatch.setattr(layer, "MULTIPLY_ADDS_BETWEEN_CHECKPOINTS", 4000)
    monkeypatch.setattr(layer, "_WEIGHTS_HELD", 1)
    if route != "one group":
        limit = "_MOST_COLUMNS" if route == "many groups" else "_FEATURES_HELD"
        monkeypatch.setattr(layer, limit, 1)

    finite = kernel.finite(300)
    gram = finite(X, n_jobs=n_jobs, out=np.full((7, 7), np.nan))
    assert np.array_equal(gram, gram.T)
    assert_close(gram, F @ F.T)
    assert_close(finite(X, Y, n_jobs=n_jobs), F @ G.T)
    assert_close(finite.features(X), F)
    assert_close(finite.diag(X), np.diag(F @ F.T))
    single = finite(X, dtype=np.float32, n_jobs=n_jobs)
    assert single.dtype == np.float32
    assert_close(single, F @ F.T, 1e-5)


@pytest.mark.parametrize("kernel", KERNELS, ids=repr)
def test_no_axis_is_lost(kernel, X):
    finite = kernel.finite(5)
    assert finite(X[:1]).shape == (1, 1)
    assert finite(X[:0], X).shape == finite([], X).shape == finite(X, []).shape[::-1] == (0, 7)
    assert finite.features(X[:0]).shape == (0, finite.features(X).shape[1])
    assert finite.diag([]).shape == (0,)


def test_layout_and_type_do_not_matter(X):
    finite, rounded = rk.AttentionKernel().finite(5), X.astype(np.float16)
    expected = finite.features(rounded.astype(float))
    for given in (
        rounded,
        np.asfortranarray(rounded),
        rounded[::-1].copy()[::-1],
        rounded.tolist(),
    ):
        assert np.array_equal(finite.features(given), expected)


def test_it_is_a_kernel_like_any_other(X, tmp_path):
    finite = clone(rk.BiasedAttentionKernel().finite(5)).set_params(kernel__bias=2.0, width=8)
    F = naive.features(rk.BiasedAttentionKernel(2.0), X, 8)
    assert_close(pickle.loads(pickle.dumps(finite))(X), F @ F.T)
    assert_close(np.array(finite(X, out=tmp_path / "gram.npy")), F @ F.T)


@pytest.mark.parametrize(
    ("shape", "width", "query", "megabytes"),
    [
        ((400, 3, 15), 3000, "first", 40),  # All features would take 154 MB.
        ((2, 3, 127), 400, "first", 30),  # All weights would take 52 MB.
        ((2, 3000, 3), 1, "all", 10),  # All scores of one sequence would take 72 MB.
    ],
)
def test_the_workspace_stays_small(rng, shape, width, query, megabytes, monkeypatch):
    monkeypatch.setattr("rfkernels._kernels.sampling.seeds.LARGEST_KEPT_DRAW", 0)
    X, finite = rng.standard_normal(shape), rk.AttentionKernel(query=query).finite(width)
    rk.AttentionKernel().finite(1)(X[:1, :2])  # Compiling takes memory too.
    tracemalloc.start()
    try:
        finite(X, n_jobs=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < megabytes * 1e6


def test_too_many_sequences_for_a_group_of_heads_go_tile_by_tile(X, monkeypatch):
    heights, write_features = [], layer._write_features

    def record(batches, heads, out, n_threads):
        heights.append(len(out))
        write_features(batches, heads, out, n_threads)

    monkeypatch.setattr(layer, "_write_features", record)
    monkeypatch.setattr(layer, "_FEATURES_HELD", 1)
    monkeypatch.setattr(batch, "_TILE_SIDE", 2)
    rk.AttentionKernel().finite(64)(X)
    assert max(heights) < len(X)


def test_what_cannot_fit_is_refused(X, monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 10**6)
    with pytest.raises(MemoryError, match=r"7 x 40,000 feature matrix needs 2\.24 MB"):
        rk.AttentionKernel().finite(10_000).features(X)
    with pytest.raises(MemoryError, match="smaller head_dim"):
        rk.AttentionKernel().finite(1, head_dim=10**5)(X)


@pytest.mark.parametrize(
    ("finite", "message"),
    [
        (rk.AttentionKernel().finite(0), "width"),
        (rk.AttentionKernel().finite(2.0), "width"),
        (rk.AttentionKernel().finite(2, seed=-1), "seed"),
        (rk.AttentionKernel().finite(2, seed=None), "seed"),
        (rk.AttentionKernel().finite(2, seed=2**64), "seed"),
        (rk.AttentionKernel().finite(2, head_dim=0), "head_dim"),
        (rk.AttentionKernel(weight_variance=0).finite(2), "weight_variance"),
        (rk.BiasedAttentionKernel(np.eye(7)).finite(2), "bias"),
        (rk.MLPKernel().finite(2).set_params(head_dim=2), "head_dim is for attention"),
        (
            rk.MLPKernel().finite(2).set_params(kernel=rk.MLPKernel().finite(2)),
            "Only an exact kernel",
        ),
    ],
)
def test_bad_parameters_are_named_on_use(finite, message, X):
    for use in (finite, finite.features, finite.diag):
        with pytest.raises(ValueError, match=message):
            use(X)


def test_bad_input_is_named(X):
    attention, mlp = rk.AttentionKernel().finite(2), rk.MLPKernel().finite(2)
    for call, message in [
        (lambda: attention.features([X[0], X[1, :1]]), "Sequence 1 of X has one token"),
        (lambda: attention.features(X[0]), "ambiguous"),
        (lambda: attention.features(np.where(X[3, 1, 0] == X, np.nan, X)), r"X\[3, 1, 0\] is NaN"),
        (lambda: attention(X, X[..., :2]), "d=3, but Y has d=2"),
        (lambda: mlp.features([X[0], X[1, :2]]), "one length"),
        (lambda: mlp(X, X[:, :2]), "one length"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("d", [3, 15])
@pytest.mark.parametrize(
    ("kernel", "norm"),
    [
        (rk.ExpAttentionKernel(), 100),
        (rk.ExpAttentionKernel(), 1e200),
        (rk.AttentionKernel(), 1e120),
        (rk.AttentionKernel(), 1e200),
    ],
)
def test_overflowing_features_are_an_error(kernel, norm, d):
    with pytest.raises(ValueError, match="overflows float64: scale the tokens down"):
        kernel.finite(20).features(norm * rk.datasets.sphere_sequences(2, 3, d))


def test_a_score_of_nan_is_not_read_as_zero():
    finite = rk.AttentionKernel(weight_variance=1e6, offset=0).finite(8)
    with pytest.raises(ValueError, match="overflows float64"):
        finite.features([[[1e308], [1e-300]]])


def test_overflowing_mlp_features_are_an_error():
    with pytest.raises(ValueError, match="overflows float64"):
        rk.MLPKernel().finite(4).features(np.full((2, 1000), 1.7e308))


def test_an_overflowing_gram_matrix_is_an_error(X):
    finite = rk.AttentionKernel().finite(20)
    for use in (finite, finite.diag):
        with pytest.raises(ValueError, match="overflows float64"):
            use(1e60 * X)
    with pytest.raises(ValueError, match=r"overflows float32.*use dtype=float64"):
        finite(1e8 * X, dtype=np.float32)
    assert np.isfinite(finite(1e8 * X)).all()

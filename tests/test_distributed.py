import numpy as np
import pytest
from child_process import python, reported
from probes import watched

import rfkernels as rk
from rfkernels import distributed

da = pytest.importorskip("dask.array")

X = rk.datasets.sphere_sequences(11, n_keys=3, d=4)
Y = rk.datasets.sphere_sequences(7, n_keys=3, d=4, seed=1)
KERNELS = [
    rk.AttentionKernel(),
    rk.AttentionKernel(query="all"),
    rk.BiasedAttentionKernel(np.arange(16.0).reshape(4, 4) / 16),
    rk.ExpAttentionKernel(query="mean"),
    rk.MLPKernel(),
    rk.AttentionKernel().finite(16, seed=2),
]


def lazy(array):
    return da.from_array(array, chunks=(3, 2, 3)[: array.ndim])


def assert_same(result, expected):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(result.compute(), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("kernel", KERNELS, ids=repr)
@pytest.mark.parametrize("form", [np.asarray, lazy])
def test_it_is_the_gram_matrix(kernel, form):
    square = distributed.gram(kernel, form(X), chunks=4)
    assert square.chunks == ((4, 4, 3), (4, 4, 3))
    assert_same(square, kernel(X))
    assert (square == square.T).all().compute()
    assert_same(distributed.gram(kernel, form(X), Y, chunks=5), kernel(X, Y))
    assert_same(distributed.gram(kernel, Y, form(X)), kernel(Y, X))


def test_other_forms_of_input():
    kernel = rk.AttentionKernel()
    ragged = [x[: 2 + i % 3] for i, x in enumerate(X)]
    assert_same(distributed.gram(kernel, ragged, lazy(Y), chunks=4), kernel(ragged, Y))
    assert_same(distributed.gram(kernel, rk.Sequences(ragged), chunks=1), kernel(ragged))
    assert_same(distributed.gram(rk.MLPKernel(), lazy(X[:, 0]), chunks=4), rk.MLPKernel()(X[:, 0]))
    assert_same(distributed.gram(kernel, X[:0], Y), np.empty((0, 7)))
    assert_same(distributed.gram(kernel, X, lazy(Y)[:0]), np.empty((11, 0)))


def test_a_lazy_array_suits_a_kernel_that_refuses_zero_tokens():
    K = distributed.gram(rk.TransformerKernel(offset=0), lazy(X), chunks=4)
    assert K.shape == (11, 11)


def test_it_is_lazy_and_evaluates_one_triangle():
    blocks, reads = [], []
    kernel = watched(rk.AttentionKernel(), on_block=lambda *call: blocks.append(call))
    source = lazy(X).map_blocks(lambda part: reads.append(1) or part, meta=X[:0])
    K = distributed.gram(kernel, source, chunks=4)
    assert (blocks, reads) == ([], [])
    K[8:, :4].compute()
    assert len(blocks) == 1
    K.compute()
    assert len(blocks) == 1 + 6


def test_later_changes_to_the_kernel_or_data_do_not_reach_it():
    kernel, data = rk.BiasedAttentionKernel(np.eye(4)), X.copy()
    expected = kernel(X, Y)
    K = distributed.gram(kernel, data, lazy(Y))
    kernel.bias[:] = data[:] = 0
    assert_same(K, expected)


def test_two_matrices_in_one_graph_stay_apart():
    first, second = rk.AttentionKernel(), rk.AttentionKernel(offset=0)
    difference = distributed.gram(first, X) - distributed.gram(second, X)
    assert_same(difference, first(X) - second(X))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("precomputed", X), {}, "kernel must be"),
        ((KERNELS[0], X), {"chunks": 0}, "chunks must be"),
        ((rk.AttentionKernel(weight_variance=0), lazy(X)), {}, "weight_variance"),
        ((KERNELS[0], lazy(X), lazy(Y[..., :2])), {}, "d=4, but Y has d=2"),
        ((rk.MLPKernel(), lazy(X), Y[:, :2]), {}, "length"),
        ((rk.MLPKernel(), [X[0], X[1, :2]]), {"chunks": 1}, "length"),
        ((KERNELS[0], lazy(X[0])), {}, "ambiguous"),
        ((KERNELS[0], lazy(X + 0j)), {}, "Complex"),
        ((KERNELS[0], lazy(X[:, :1])), {}, "no keys"),
        ((KERNELS[0], lazy(X)[lazy(X[:, 0, 0]) > 0]), {}, "compute_chunk_sizes"),
    ],
)
def test_what_can_be_refused_before_computing_is(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        distributed.gram(*arguments, **options)


def test_a_bad_value_in_a_lazy_array_is_named_when_it_is_reached():
    data = X.copy()
    data[9, 1, 0] = np.nan
    K = distributed.gram(KERNELS[0], lazy(data), chunks=4)
    with pytest.raises(ValueError, match=r"X\[8:11\]\[1, 1, 0\] is NaN"):
        K.compute()


def test_without_dask_the_error_says_what_to_install():
    source = """
        sys.modules["dask"] = sys.modules["distributed"] = None
        try:
            rk.distributed.gram(rk.MLPKernel(), np.ones((2, 2)))
        except ImportError as error:
            report(message=str(error))
    """
    assert 'pip install "dask[array,distributed]"' in reported(python(source))["message"]

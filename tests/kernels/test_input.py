"""Every accepted form of input gives the same matrix, and bad input gets a clear error."""

import pickle

import naive
import numpy as np
import pytest
import scipy.sparse
from kernel_cases import KERNELS, every_attention_kernel, every_exact_kernel

import rfkernels as rk

all_kernels = pytest.mark.parametrize(
    "kernel", [*KERNELS, rk.AttentionKernel().finite(3), rk.MLPKernel().finite(3)], ids=repr
)


@pytest.fixture
def X(rng):
    return rng.integers(-1, 2, (7, 4, 3)).astype(float)  # Exact in every type.


class Tensor:
    """Behaves as a PyTorch tensor that tracks gradients."""

    def __init__(self, array, detached=False):
        self.array, self.detached, self.ndim = array, detached, array.ndim

    def detach(self):
        return Tensor(self.array, detached=True)

    def cpu(self):
        return self

    def double(self):
        return self

    def is_complex(self):
        return False

    def __array__(self, dtype=None, copy=None):
        assert self.detached
        return self.array


@all_kernels
def test_layouts_and_types(kernel, X, tmp_path):
    np.save(tmp_path / "X.npy", X)
    boxed = np.empty(len(X), dtype=object)
    boxed[:] = list(X)
    original, expected = X.copy(), kernel(X)
    for form in [
        np.asfortranarray(X),
        X[::-1, ::-1].copy()[::-1, ::-1],
        np.load(tmp_path / "X.npy", mmap_mode="r"),
        *(X.astype(dtype) for dtype in (np.float16, np.float32, ">f8", np.int8, object)),
        X.tolist(),
        tuple(X),
        boxed,
        Tensor(X),
        [Tensor(x) for x in X],
        pickle.loads(pickle.dumps(rk.Sequences(X))),
    ]:
        gram = kernel(form)
        assert gram.dtype == np.float64
        assert np.array_equal(gram, expected)
    assert np.array_equal(X, original)


@all_kernels
def test_no_axis_is_lost(kernel, X):
    assert kernel(X[:1]).shape == (1, 1)
    assert kernel.diag(X[:1]).shape == (1,)
    assert kernel(X[:, :, :1]).shape == (7, 7)
    for nothing in (X[:0], []):
        assert kernel(nothing, X).shape == (0, 7)
        assert kernel(X, nothing).shape == (7, 0)
        assert kernel(nothing).shape == (0, 0)
        assert kernel.diag(nothing).shape == (0,)


@all_kernels
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_non_finite_values_are_located(kernel, bad, X):
    damaged = X.copy()
    damaged[3, 1, 0] = bad
    for call in (lambda: kernel(damaged), lambda: kernel.diag(list(damaged))):
        with pytest.raises(ValueError, match=r"X\[3, 1, 0\] is .*sequence 3, token 1"):
            call()
    with pytest.raises(ValueError, match=r"Y\[3, 1, 0\]"):
        kernel(X, damaged)


@all_kernels
def test_malformed_input(kernel, X):
    for bad, message in [
        (X + 0j, "Complex"),
        (X.astype(str), "text"),
        ("a sentence", "text"),
        (None, "real numbers"),
        (X[0, 0], r"shape \(n, tokens, d\)"),
        (X[None], r"shape \(n, tokens, d\)"),
        (X[:, :, :0], "d must be at least 1"),
        (X[:, :0], "Sequence 0 of X has no tokens"),
        ([X[0], []], "Sequence 1 of X has no tokens"),
        ([X[0], X[1, :, :2]], "Sequence 1 of X has tokens of dimension d=2"),
        ([X[0], X[1, 0]], r"Sequence 1 of X must have shape \(tokens, d\)"),
        ([X[0], [[1, 2, 3], [1, 2]]], "Sequence 1 of X is not a rectangular"),
        (np.ma.masked_greater(X, 0), "from_padded"),
        (scipy.sparse.eye(3), "sparse"),
    ]:
        with pytest.raises(ValueError, match=message):
            kernel(bad)
    with pytest.raises(ValueError, match="d=3, but Y has d=2"):
        kernel(X, X[:, :, :2])


@every_attention_kernel
def test_a_matrix_is_ambiguous(kernel, X):
    for matrix in (X[0], X[0].tolist(), list(X[0])):
        with pytest.raises(
            ValueError, match=r"Write X\[:, :, None\] .* X\[None\] .* X\[:, None\] "
        ):
            kernel(matrix)


def test_only_integers_are_asked_whether_they_are_token_ids(X):
    for table in (X[0], [X[0, 0], X[0, 0, :2]]):
        with pytest.raises(ValueError, match=r"pass rk\.Tokens\(X\)"):
            rk.AttentionKernel()([row.astype(int) for row in table])
        with pytest.raises(ValueError, match=r"series of (?!.*Tokens)"):
            rk.AttentionKernel()(table)


def test_only_a_batch_of_single_tokens_is_told_to_swap_its_axes(X):
    with pytest.raises(ValueError, match="swap the last two axes"):
        rk.AttentionKernel()(X[:, :1])
    with pytest.raises(ValueError, match=r"has one token(?!.*swap)"):
        rk.AttentionKernel()([X[0], X[1, :1]])


def test_the_mlp_reads_rows_as_sequences_and_needs_one_length(X):
    kernel = rk.MLPKernel()
    assert np.array_equal(kernel(X[:, 0]), kernel(X[:, :1]))
    with pytest.raises(ValueError, match="sequence 1 of X has 2 tokens"):
        kernel([X[0], X[1, :2]])
    with pytest.raises(ValueError, match="those of Y have 2"):
        kernel(X, X[:, :2])


def test_a_first_query_needs_a_key(X):
    with pytest.raises(ValueError, match=r"Sequence 1 of Y has one token.*no keys"):
        rk.AttentionKernel()(X, [X[0], X[1, :1]])
    assert rk.AttentionKernel(query="mean")(X[:, :1]).shape == (7, 7)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("weight_variance", value) for value in (0, -1, np.nan, "1", None)),
        *(("offset", value) for value in (np.inf, 1j, [1])),
        *(("query", value) for value in ("middle", 0)),
        *(("bias", value) for value in (np.nan, "x", np.ones(3), np.eye(2), np.zeros((3, 4)))),
    ],
)
@pytest.mark.parametrize("make", [rk.BiasedAttentionKernel, rk.ExpAttentionKernel])
def test_bad_parameters_are_named_on_use(make, name, value, X):
    kernel = make(**{name: value})
    with pytest.raises(ValueError, match=name):
        kernel(X)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("dtype", value) for value in (np.float16, int, "nonsense")),
        *(("n_jobs", value) for value in (0, -2, 1.5)),
        ("progress", "yes"),
        *(("out", value) for value in (np.empty((7, 6)), np.empty((7, 7), "f4"), [0])),
        ("out", np.broadcast_to(0.0, (7, 7))),
    ],
)
def test_bad_options_are_named(name, value, X):
    with pytest.raises(ValueError, match=name):
        rk.AttentionKernel()(X, **{name: value})


@pytest.mark.parametrize("query", ["first", "mean", "all"])
@pytest.mark.parametrize(("dtype", "fits", "overflows"), [("f8", 6.0, 6.1), ("f4", 3.4, 3.5)])
def test_exp_overflow(query, dtype, fits, overflows):
    kernel, unit = rk.ExpAttentionKernel(query=query), np.ones((2, 1))
    assert np.isfinite(kernel([unit, fits * unit], dtype=dtype)).all()
    with pytest.raises(ValueError, match=r"overflows float.. on sequence 1 of X.*Scale the tokens"):
        kernel([unit, overflows * unit], dtype=dtype)


@every_exact_kernel
@pytest.mark.parametrize(("dtype", "norm"), [("f8", 1e160), ("f8", 1.7e308), ("f4", 1e20)])
def test_huge_tokens_are_refused_by_every_kernel(kernel, dtype, norm, X):
    X[2] = norm
    # A series gives up long before float32 does.
    too_wide = isinstance(naive.plain(kernel), rk.SmoothAttentionKernel) and dtype == "f4"
    cause = "cannot meet tol=1e-12" if too_wide else "overflows float.."
    with pytest.raises(ValueError, match=f"{cause} on sequence 2 of X"):
        kernel(X, dtype=dtype)


def test_shifts_too_large_for_the_loop_are_refused(X):
    with pytest.raises(ValueError, match=r"bias / sqrt\(weight_variance\)"):
        rk.BiasedAttentionKernel(weight_variance=1e-45)(X, dtype=np.float32)

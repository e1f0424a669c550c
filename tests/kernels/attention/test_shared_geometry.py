"""Several outputs from one geometry, whatever their activations and weights."""

import pickle

import naive
import numpy as np
import pytest
from kernel_cases import both_precisions, random_sequences

import rfkernels as rk
from rfkernels._gram.batch import Advice
from rfkernels._gram.file import write_gram
from rfkernels._gram.matrix import gram_diagonal, gram_matrix
from rfkernels._kernels.attention import activation, pair_batches, pair_loop
from rfkernels._kernels.attention.terms import Output
from rfkernels._kernels.base import Request


def kernels_of(query, d):
    matrix = np.random.default_rng(1).normal(size=(d + 1, d + 1)) / (d + 1)
    return [
        rk.BiasedAttentionKernel(-2.0, weight_variance=0.7, query=query),
        rk.BiasedAttentionKernel(matrix, query=query),
        rk.ExpAttentionKernel(0.3, weight_variance=0.05, query=query),
    ]


def bind_together(kernels, X, dtype=np.float64):
    inputs = [kernel._inputs(rk.Sequences(X), "X") for kernel in kernels]
    results = [Output(k._activation, law) for k, (_, law) in zip(kernels, inputs, strict=True)]
    return activation.prepare_pairs(inputs[0][0], results, Advice(), Request(dtype=np.dtype(dtype)))


@pytest.mark.slow
@both_precisions
@pytest.mark.parametrize("query", ["first", "mean", "all"])
@pytest.mark.parametrize("d", [3, 40])
def test_each_output_is_its_own_kernel(query, d, dtype, rng, monkeypatch):
    monkeypatch.setattr(pair_batches, "_SHARED_PANEL_PAIRS", 40)
    kernels = kernels_of(query, d)
    X, Y = (random_sequences(rng, None, rng.integers(2, 6, n), d) for n in (9, 14))
    x, y = (pickle.loads(pickle.dumps(bind_together(kernels, Z, dtype))) for Z in (X, Y))
    grams, squares, diagonals = gram_matrix(x, y), gram_matrix(x), gram_diagonal(x)
    assert np.array_equal(squares, squares.swapaxes(1, 2))
    for k, kernel in enumerate(kernels):
        naive.assert_accurate(grams[k], naive.gram(kernel, X, Y), kernel, X, Y)
        naive.assert_accurate(squares[k], naive.gram(kernel, X), kernel, X)
        np.testing.assert_allclose(diagonals[k], squares[k].diagonal(), rtol=1e-5)


def test_long_sequences_share_cosines_across_many_columns(rng, tmp_path):
    kernels = kernels_of("first", 40)
    X = random_sequences(rng, None, [1100, 3, 300, 2], 40)
    stored = write_gram(bind_together(kernels, X), None, tmp_path / "grams.npy", source=())
    for gram, kernel in zip(stored, kernels, strict=True):
        naive.assert_accurate(np.array(gram), kernel(X), kernel, X)


def test_the_loops_take_no_dot_product_of_their_own(rng, monkeypatch):
    kernels, taken, between = kernels_of("first", 40), [], pair_loop.Cosines.between
    X = random_sequences(rng, None, [2, 5, 3], 40)

    def at_right_angles(x, y, dtype):
        taken.append(len(x.keys) * len(y.keys))
        return between(x, y._replace(keys=0 * y.keys), dtype)

    monkeypatch.setattr(pair_loop.Cosines, "between", at_right_angles)
    assert not gram_matrix(bind_together(kernels, X)).any()  # Every term has a factor <k, k'>.
    assert taken == [7 * 7]

"""No call that reaches OpenBLAS's syrk may be long, and none may grow with the targets squared."""

import tracemalloc

import numpy as np
import pytest
import ridge_twin as twin
from scipy import linalg

import rfkernels as rk
from rfkernels._solvers import arrays


@pytest.fixture
def factored_sizes(monkeypatch):
    sizes, factor = [], linalg.cholesky
    monkeypatch.setattr(arrays, "_LONGEST_SYRK", 16)
    monkeypatch.setattr(linalg, "cholesky", lambda a, **k: sizes.append(len(a)) or factor(a, **k))
    return sizes


@pytest.mark.parametrize("n", [1, 16, 17, 50])
def test_blocks_give_the_whole_result(n, rng, factored_sizes):
    columns = rng.normal(size=(70, n))
    matrix = np.asfortranarray(arrays.inner_products(columns))
    np.testing.assert_allclose(matrix, np.einsum("ki,kj", columns, columns), atol=1e-12)
    arrays.cholesky(matrix)
    np.testing.assert_allclose(matrix.T, np.linalg.cholesky(columns.T @ columns), atol=1e-12)


def test_a_direct_fit_factors_in_blocks(factored_sizes):
    (X, y), kernel = twin.sample(50), rk.AttentionKernel()
    model = rk.KernelRidge(kernel, alpha=0.1).fit(X, y)
    np.testing.assert_allclose(model.dual_coef_, twin.fit(kernel(X), y, 0.1, np.ones(50), True)[0])
    assert sum(factored_sizes) == 50
    assert max(factored_sizes) <= 16


def peak_bytes(call):
    call()  # Compiles and imports.
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "model",
    [
        rk.KernelRidge(rk.AttentionKernel(), solver="nystrom", rank=10),
        rk.KernelRidge(rk.MLPKernel().finite(10)),
    ],
)
def test_no_matrix_of_targets_by_targets(model):
    X, y = twin.sample(30, n_targets=3000)
    assert peak_bytes(lambda: model.fit(X, y)) < 8 * 3000**2 / 4


@pytest.mark.parametrize("make", [rk.BiasedAttentionKernel, rk.ExpAttentionKernel])
def test_a_scalar_bias_needs_no_matrix(make):
    X = rk.datasets.sphere_sequences(2, n_keys=2, d=3000)
    assert peak_bytes(lambda: make(0.5)(X)) < 8 * 3000**2 / 10

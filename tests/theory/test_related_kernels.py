"""Tangent kernels and multiples of the paper's kernels."""

import numpy as np
import pytest
import torus

import rfkernels as rk
from rfkernels import targets

ATTENTION, EXP, MLP = rk.AttentionKernel(), rk.ExpAttentionKernel(), rk.MLPKernel()
F = targets.correlation_power(2, beta=[1, 2]) + targets.query_power([0, 1], 3) + 1
KERNELS = [ATTENTION.ntk(), EXP.ntk(), rk.AttentionKernel(weight_variance=1), (0.5 * EXP).ntk()]


@pytest.mark.parametrize("kernel", [*KERNELS, MLP.ntk(), 3 * MLP], ids=repr)
@pytest.mark.slow
def test_norms_against_a_fourier_transform(kernel):
    expected = torus.squared_norm(F, torus.eigenvalues(kernel, 768), max_degree=4)
    assert rk.rkhs_norm(F, kernel, n_keys=1) ** 2 == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kernel", KERNELS, ids=repr)
@pytest.mark.slow
def test_spectra_and_traces_against_a_fourier_transform(kernel):
    spectrum = rk.spectrum(kernel, d=2, n_keys=2, max_degree=2)
    expected = torus.eigenvalues(kernel, 80, 3)[(*spectrum.degrees.T, 0)]
    np.testing.assert_allclose(spectrum.eigenvalues, expected, rtol=2e-3)
    assert spectrum.trace == pytest.approx(kernel.diag(torus.grid(48, 3)).mean(), rel=1e-2)


@pytest.mark.parametrize("kernel", KERNELS, ids=repr)
def test_predicted_curves_against_training(kernel):
    f, errors = targets.key_power(np.eye(8)[0], 2), []
    for seed in range(8):
        X = rk.datasets.sphere_sequences(600, n_keys=2, d=8, seed=seed)
        model = rk.KernelRidge(kernel, alpha=0.01, fit_intercept=False).fit(X[:100], f(X[:100]))
        errors.append(np.mean((model.predict(X[100:]) - f(X[100:])) ** 2))
    predicted = rk.predict_test_error(f, kernel, 100, n_keys=2, alpha=0.01)
    assert predicted == pytest.approx(np.mean(errors), rel=0.15)

"""Mercer eigenvalues against quadrature of the kernels themselves, and against samples."""

import dataclasses
import math

import mpmath
import numpy as np
import pytest
import torus
from scipy import special

import rfkernels as rk
from rfkernels import targets
from rfkernels._runtime import memory

ATTENTION, EXP = rk.AttentionKernel(), rk.ExpAttentionKernel()


def table(kernel, d, max_degree, n_keys=1):
    result = rk.spectrum(kernel, d=d, n_keys=n_keys, max_degree=max_degree)
    values = np.empty((max_degree + 1, max_degree + 1))
    values[tuple(result.degrees.T)] = result.eigenvalues
    return values


def test_reference_eigenvalues():
    expected = [0.23189966294, 0.01882158389, 0.00490220716]
    np.testing.assert_allclose(table(ATTENTION, 16, 1).flat[:3], expected, rtol=2e-9)
    assert rk.spectrum(ATTENTION, d=16, n_keys=16, max_degree=0).trace == pytest.approx(
        0.35912, abs=5e-6
    )


@pytest.mark.parametrize("d", [2, 3, 7, 40])
@pytest.mark.parametrize("kernel", [ATTENTION, EXP], ids=repr)
def test_eigenvalues_against_quadrature(kernel, d):
    nodes, weights = np.polynomial.legendre.leggauss(80)
    angles = (nodes + 1) * np.pi / 2
    weights = weights * np.sin(angles) ** (d - 2)
    degrees = np.arange(5)[:, None]
    harmonics = special.hyp2f1(-degrees, degrees + d - 2, (d - 1) / 2, np.sin(angles / 2) ** 2)
    points = np.zeros((80, d))
    points[:, 0], points[:, 1] = np.cos(angles), np.sin(angles)
    X = np.stack(np.broadcast_arrays(points[:, None], points), axis=2).reshape(-1, 2, d)
    values = kernel(np.eye(d)[None, [0, 0]], X).reshape(80, 80)
    projection = harmonics * weights / weights.sum()
    expected = projection @ values @ projection.T
    np.testing.assert_allclose(table(kernel, d, 4), expected, rtol=1e-10, atol=2e-15)


@pytest.mark.parametrize(("kernel", "d", "a", "b"), [(ATTENTION, 1000, 60, 3), (EXP, 3, 50, 70)])
def test_tiny_eigenvalues_keep_their_relative_accuracy(kernel, d, a, b):
    def harmonic(a, power):
        half = mpmath.mpf(d - 1) / 2
        return mpmath.ff(power, a) * mpmath.rf(half, power) / mpmath.rf(d - 1, power + a)

    def coefficient(k):
        if kernel is EXP:
            return mpmath.e / mpmath.factorial(k)
        return 0 if k % 2 else mpmath.fac2(k - 3) / (2 * mpmath.pi * mpmath.fac2(k) * (k - 1))

    expected = 2 * sum(coefficient(k) * harmonic(a, k) * harmonic(b, k + 1) for k in range(50, 250))
    assert table(kernel, d, max(a, b))[a, b] == pytest.approx(float(expected), rel=1e-10, abs=0)


def test_high_degrees_at_d_2_against_a_fourier_transform():
    expected = torus.eigenvalues(ATTENTION, 512)[:25, :25]
    np.testing.assert_allclose(table(ATTENTION, 2, 24), expected, rtol=2e-5)


@pytest.mark.parametrize(("d", "n_keys"), [(2, 1), (2, 3), (3, 4), (16, 16)])
@pytest.mark.parametrize("kernel", [ATTENTION, EXP], ids=repr)
def test_eigenvalues_sum_to_the_trace(kernel, d, n_keys):
    result = rk.spectrum(kernel, d=d, n_keys=n_keys, max_degree=300 if kernel is ATTENTION else 30)
    left = result.trace - result.multiplicities @ result.eigenvalues
    assert -1e-12 < left < (1e-5 if kernel is ATTENTION else 1e-12)
    diagonal = kernel.diag(rk.datasets.sphere_sequences(1000, n_keys, d))
    assert abs(diagonal.mean() - result.trace) <= 4 * diagonal.std() / math.sqrt(1000) + 1e-12


def test_the_empirical_spectrum_approaches_the_mercer_spectrum():
    result = rk.spectrum(ATTENTION, d=3, n_keys=4, max_degree=3)
    assert np.all(np.diff(result.eigenvalues) <= 0)
    mercer = np.repeat(result.eigenvalues, result.multiplicities.astype(int))
    empirical = rk.empirical_spectrum(ATTENTION, rk.datasets.sphere_sequences(1000, 4, 3))
    # Sampling spreads each repeated eigenvalue out, but keeps the sum to about 1/√n.
    clusters = [np.add.reduceat(values[:16], [0, 1, 4, 7]) for values in (empirical, mercer)]
    np.testing.assert_allclose(*clusters, rtol=2 / math.sqrt(1000))


def test_the_spectrum_is_frozen():
    result = rk.spectrum(EXP, d=2, n_keys=1, max_degree=0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.trace = 0
    with pytest.raises(ValueError, match="read-only"):
        result.eigenvalues[0] = 0


def test_a_spectrum_too_large_is_refused():
    with pytest.raises(MemoryError, match="Lower max_degree"):
        rk.spectrum(ATTENTION, d=3, n_keys=1, max_degree=10**7)
    with pytest.raises(OverflowError, match="multiplicities"):
        rk.spectrum(ATTENTION, d=1000, n_keys=1, max_degree=200)


@pytest.mark.parametrize(
    "kernel", [rk.BiasedAttentionKernel(-2, offset=0, query="mean"), ATTENTION.finite(2)], ids=repr
)
def test_any_kernel_on_any_data(kernel, rng):
    X = [rng.normal(size=(length, 2)) for length in rng.integers(2, 6, size=12)]
    X[1] = X[0]
    K = kernel(X)
    spectrum = rk.empirical_spectrum(kernel, X)
    np.testing.assert_allclose(spectrum, np.linalg.svd(K)[1] / 12, atol=1e-13)
    assert spectrum.min() >= 0
    expected = np.trace(np.linalg.solve(K + 0.3 * np.eye(12), K))
    assert rk.effective_dimension(kernel, X, alpha=0.3) == pytest.approx(expected, rel=1e-12)


def test_the_lower_bound_is_the_norm_of_the_interpolant(rng):
    f, kernel = targets.correlation_power(2), rk.BiasedAttentionKernel(4, query="mean")
    X = [rng.normal(size=(length, 3)) for length in (2, 3, 5, 4)]
    expected = math.sqrt(f(X) @ np.linalg.solve(kernel(X), f(X)))
    assert rk.rkhs_norm_lower_bound(f, kernel, X) == pytest.approx(expected, rel=1e-10)
    assert rk.rkhs_norm_lower_bound(f, kernel, X * 3) == pytest.approx(expected, rel=1e-10)


def test_the_lower_bound_holds_when_the_gram_matrix_is_singular_to_rounding():
    f, X = targets.key_power([1, 0], 3), rk.datasets.sphere_sequences(800, 1, 2)
    assert 1 - 1e-6 < rk.rkhs_norm_lower_bound(f, EXP, X) / rk.rkhs_norm(f, EXP) <= 1


@pytest.mark.parametrize("error", [1e-12, 1e-6])
def test_the_lower_bound_allows_for_the_kernels_stated_accuracy_and_no_more(error):
    class Inaccurate(rk.AttentionKernel):
        def __call__(self, X, **options):
            return super().__call__(X, **options) - error * np.eye(len(X))

    f, X = targets.key_power([1, 0], 1), np.tile([1.0, 0], (5, 2, 1))
    if error > 1e-12:
        with pytest.raises(ValueError, match="too inaccurate"):
            rk.rkhs_norm_lower_bound(f, Inaccurate(), X)
    else:
        assert rk.rkhs_norm_lower_bound(f, Inaccurate(), X) == pytest.approx(1)


def test_empty_and_zero_gram_matrices():
    f, X = targets.key_power([1, 0], 0), np.zeros((2, 2, 2))
    assert rk.rkhs_norm_lower_bound(f, rk.AttentionKernel(offset=0), X) == math.inf
    assert rk.rkhs_norm_lower_bound(f, ATTENTION, X[:0]) == 0
    assert rk.empirical_spectrum(ATTENTION, X[:0]).shape == (0,)
    assert rk.effective_dimension(ATTENTION, X[:0], alpha=1) == 0


def test_a_gram_matrix_too_large_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 10**6)
    with pytest.raises(MemoryError, match=r"300 x 300 Gram matrix needs 1\.44 MB.*subsample"):
        rk.empirical_spectrum(ATTENTION, np.ones((300, 2, 1)))
    monkeypatch.setattr(memory, "available_bytes", lambda: 10**15)
    with pytest.raises(ValueError, match="LAPACK"):
        rk.rkhs_norm_lower_bound(targets.key_power([1], 1), ATTENTION, np.ones((46_341, 2, 1)))

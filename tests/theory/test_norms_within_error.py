"""The least norm within an error, against published values and quadrature of the kernels."""

import re

import numpy as np
import pytest
import torus
from ridge_twin import least_squared_norm
from scipy import special

import rfkernels as rk
from rfkernels import targets
from rfkernels._theory import norms

ATTENTION, EXP, Biased = rk.AttentionKernel(), rk.ExpAttentionKernel(), rk.BiasedAttentionKernel


def cubic(d):
    return targets.correlation_power(3, beta=np.eye(d)[0])


def mixed(beta):
    """It has every kind of factor, and both signs of the direction."""
    key, query = targets.key_power(beta, 1), targets.query_function(-beta, np.exp)
    both = targets.product(targets.product(key, query), targets.correlation_function(np.cos))
    return both + targets.correlation_power(2) - 0.5 * targets.key_power(-beta, 3) + 0.2


def by_quadrature(f, kernel, X, weights, error):
    roots = np.sqrt(weights / weights.sum())
    eigenvalues, vectors = np.linalg.eigh(roots[:, None] * kernel(X) * roots)
    energies = (vectors.T @ (roots * f(X))) ** 2
    return least_squared_norm(np.maximum(eigenvalues, 0), energies, error)


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (targets.key_power(np.eye(16)[0], 2), {0: 4.29962, 1: 4.66796, 4: 14.787}),
        (targets.correlation_power(2, d=16), {0: 2829.01, 1: 155.504, 4: 2404.22}),
        (targets.correlation_power(2, d=64), {0: 46035.5, 4: 27.1032}),
        (cubic(16), {0: 30572.0, 1: 248.738, 4: 1374.5}),
        (cubic(64), {0: 2.577e6, 4: 7.22899}),
    ],
)
def test_reference_values(f, expected):
    found = {bias: rk.rkhs_norm(f, Biased(bias), error=0.1) ** 2 for bias in expected}
    assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "kernel",
    [
        ATTENTION,
        EXP.ntk(),
        rk.MLPKernel(),
        Biased(1),
        Biased(-2),
        3 * Biased(2 * np.eye(2), weight_variance=1),
    ],
    ids=repr,
)
@pytest.mark.slow
def test_against_quadrature_on_two_circles(kernel):
    f, X = mixed(np.array([0.6, 0.8])), torus.grid(32)
    expected = by_quadrature(f, kernel, X, np.ones(len(X)), error=0.05)
    assert rk.rkhs_norm(f, kernel, n_keys=1, error=0.05) ** 2 == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_the_biased_tangent_kernel_against_quadrature():
    f, X, kernel = mixed(np.array([0.6, 0.8])), torus.grid(56), Biased(1).ntk()
    expected = by_quadrature(f, kernel, X, np.ones(len(X)), error=0.1)
    assert rk.rkhs_norm(f, kernel, error=0.1) ** 2 == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_against_quadrature_on_two_spheres():
    """Rotations about beta leave all unchanged, so the kernel may be averaged over them."""
    heights, weights = special.roots_legendre(12)
    turns = np.arange(24) * np.pi / 12
    p, q, angle = (each.ravel() for each in np.meshgrid(heights, heights, turns, indexing="ij"))

    def tokens(height, angle):
        radius = np.sqrt(1 - height**2)
        return np.stack([height, radius * np.cos(angle), radius * np.sin(angle)], axis=1)

    def turned(turn):
        return np.stack([tokens(p, 0 * p + turn), tokens(q, angle + turn)], axis=1)

    def averaged(X):
        return sum(Biased(2)(X, turned(turn), progress=False) for turn in turns) / len(turns)

    f, weights = mixed(np.eye(3)[0]), np.outer(weights, weights).repeat(len(turns))
    expected = by_quadrature(f, averaged, turned(0), weights, error=0.1)
    assert rk.rkhs_norm(f, Biased(2), error=0.1) ** 2 == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("kernel", [ATTENTION, EXP, rk.MLPKernel().ntk()], ids=repr)
@pytest.mark.slow
def test_two_keys_against_a_fourier_transform(kernel):
    f = targets.correlation_power(2, beta=[1, 2], S=[[1, 0.5], [0, 1]]) + targets.key_power(
        [0, 1], 2
    )
    energies = np.abs(torus.transform(f(torus.grid(96, 3)), 96, 3)).ravel() ** 2
    eigenvalues = np.maximum(torus.eigenvalues(kernel, 96, 3), 0).ravel()
    expected = least_squared_norm(eigenvalues[energies > 1e-20], energies[energies > 1e-20], 0.1)
    assert rk.rkhs_norm(f, kernel, n_keys=2, error=0.1) ** 2 == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("d", [3, 300])
@pytest.mark.slow
def test_a_vanishing_bias_gives_the_plain_kernel(d):
    f = mixed(np.eye(d)[0])
    plain = rk.rkhs_norm(f, ATTENTION, error=0.01)
    assert rk.rkhs_norm(f, Biased(1e-12), error=0.01) == pytest.approx(plain, rel=1e-5)


@pytest.mark.slow
def test_a_kink_under_a_bias():
    """At a kink the grid's error falls as the square of its step, which two grids can remove."""
    f, grids = targets.key_function([1, 0], lambda z: np.maximum(z, 0)), map(torus.grid, (24, 48))
    coarse, fine = (by_quadrature(f, Biased(1), X, np.ones(len(X)), error=0.1) for X in grids)
    found = rk.rkhs_norm(f, Biased(1), error=0.1) ** 2
    assert found == pytest.approx((4 * fine - coarse) / 3, rel=1e-3)


def test_one_eigenfunction_is_simply_shrunk():
    f = targets.key_power([1, 0, 0], 1)
    found = [rk.rkhs_norm(f, ATTENTION, error=error) for error in (0, 1e-20, 0.25, 1, 2)]
    np.testing.assert_allclose(found, found[0] * np.array([1, 1 - 1e-10, 0.5, 0, 0]), rtol=1e-12)


def test_a_target_outside_the_space_needs_more_for_every_smaller_error():
    """On a circle, 1 / (a - cos t) has the Fourier coefficients 2 r^b / sqrt(a² - 1)."""
    f, b = targets.key_series([1, 0], lambda k: 30.0**-k), np.arange(60)
    energies = np.where(b > 0, 2, 1) * (30 + 899**0.5) ** (-2.0 * b) * 900 / 899
    spectrum = rk.spectrum(EXP, d=2, n_keys=1, max_degree=59)
    eigenvalues = spectrum.eigenvalues[spectrum.degrees[:, 0] == 0]
    assert rk.rkhs_norm(f, EXP) == np.inf
    for error in (1e-2, 1e-9, 1e-30):
        expected = least_squared_norm(eigenvalues, energies, error)
        assert rk.rkhs_norm(f, EXP, error=error) ** 2 == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("kernel", [ATTENTION, Biased(1)])
def test_the_size_of_the_target_scales_out(kernel):
    found = [rk.rkhs_norm(size * cubic(8), kernel, error=0.1) for size in (1, 1e-200, 1e200, 0)]
    np.testing.assert_allclose(found, found[0] * np.array([1, 1e-200, 1e200, 0]), rtol=1e-9)


@pytest.mark.parametrize(("bias", "error"), [(4, 0), (12, 0.1)])
def test_what_has_not_settled_is_an_error_with_the_last_values(bias, error, monkeypatch):
    monkeypatch.setattr(norms, "_MOST_WORK", 3e8)
    with pytest.raises(ValueError, match=r"not settled.*\d up to degree.*larger error"):
        rk.rkhs_norm(cubic(8), Biased(bias), error=error)


def test_a_threshold_that_still_moves_is_an_error(monkeypatch):
    monkeypatch.setattr(norms, "_MOST_ROUNDS", 1)
    f = targets.product(targets.query_power([1, 0], 1), targets.key_series([1, 0], targets.exp))
    with pytest.raises(ValueError, match=r"not settled: it still moves.*last \d"):
        rk.rkhs_norm(f, EXP, error=1e-200)


def test_the_last_values_are_above_the_rounding():
    with pytest.raises(ValueError, match="not settled") as refusal:
        rk.rkhs_norm(cubic(16), Biased(1))
    values = [float(each) for each in re.findall(r"(\S+) up to degree", str(refusal.value))]
    assert len(values) == 3
    assert max(values) < 1.02 * min(values)


@pytest.mark.parametrize(
    "f",
    [
        targets.key_power([1, 0], 1) + targets.query_power([0, 1], 1),
        targets.correlation_power(1, S=[[1, 2], [3, 4]]),
        targets.taylor({(0, 2): np.eye(2)}, d=2),
    ],
)
def test_a_bias_needs_one_direction(f):
    with pytest.raises(ValueError, match=r"one direction.*rkhs_norm_lower_bound"):
        rk.rkhs_norm(f, Biased(1), error=0.1)

"""Exact norms against published values, Fourier transforms, interpolation and dense tensors."""

import functools
import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest
import torus

import rfkernels as rk
from rfkernels import targets
from rfkernels._runtime import memory

ATTENTION, EXP, MLP = rk.AttentionKernel(), rk.ExpAttentionKernel(), rk.MLPKernel()
BETA = np.full(16, 0.25)


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (targets.key_power(BETA, 2), [11.913507, 0.92826956, 237.82571, 362.03867, 319.17312]),
        (targets.key_power(BETA, 4), [3066.5404, 58.453824, 680859.15, 131072, 86011.483]),
        (targets.query_power(BETA, 2), [150.99356, 6.917067, 3804.8738, 362.03867, 319.17312]),
        (targets.correlation_power(2, d=16), [7858.316, 316.67063, 21627928, 92681.9, 48781.875]),
        (
            targets.correlation_power(3, beta=BETA),
            [182254.8, 11411.739, 5.822644e11, 536870912, 29152869],
        ),
    ],
)
def test_reference_table(f, expected):
    norms = [rk.rkhs_norm(f, kernel, n_keys=16) ** 2 for kernel in (ATTENTION, EXP, MLP)]
    complexities = [rk.complexity(f, ATTENTION, infimum=infimum) for infimum in (False, True)]
    np.testing.assert_allclose(norms + complexities, expected, rtol=1e-7)


@functools.cache
def mixed_targets(d):
    """One target for each route to the energies, and for each pair of routes that can meet."""
    rng = np.random.default_rng(d)
    u, v = rng.normal(size=(2, d)) / math.sqrt(d)
    S = rng.normal(size=(d, d)) / d

    def tensor(r, s):
        return targets.taylor({(r, s): rng.normal(size=(d,) * (r + s))}, d=d)

    closed = (
        targets.key_series(u / 3, targets.exp)
        - targets.query_series(v / 3, targets.cos)
        + targets.correlation_series(targets.exp, S=-0.3 * np.eye(d), G=tensor(0, 2) + tensor(2, 0))
        + targets.correlation_series(targets.cos, S=0.3 * np.eye(d), G=targets.query_power(u, 1))
        + targets.correlation_series([1, 2], G=targets.correlation_power(1, beta=v))
        + targets.key_power(v, 3)
        - tensor(0, 2)
        + tensor(0, 0)
    )
    general = targets.correlation_power(2, beta=u, S=S) + tensor(2, 1) + tensor(1, 1)
    return {
        "closed": closed,
        "general": general,
        "both": closed + general + targets.query_power(u, 3) + tensor(1, 4),
        "general series": targets.correlation_series(
            targets.exp, S=S / 2, G=targets.key_power(u, 1)
        )
        + targets.query_power(v, 2),
        "form (16)": targets.correlation_series(targets.cos, S=0.3 * np.eye(d), G=tensor(1, 2)),
    }


@functools.cache
def torus_eigenvalues(kernel):
    # The ReLU kernels have a cusp, so their transforms converge as the fifth power of the grid.
    return torus.eigenvalues(kernel, 32 if kernel is EXP else 256)


@pytest.mark.parametrize("name", mixed_targets(2))
@pytest.mark.parametrize("kernel", [ATTENTION, EXP, MLP], ids=repr)
@pytest.mark.slow
def test_norm_against_a_fourier_transform(kernel, name):
    f = mixed_targets(2)[name]
    # The exp kernel's higher eigenvalues are lost in rounding, so the targets' series are quick.
    expected = torus.squared_norm(f, torus_eigenvalues(kernel), 8 if kernel is EXP else 12)
    assert rk.rkhs_norm(f, kernel, n_keys=1) ** 2 == pytest.approx(expected, rel=2e-6)


def test_mlp_norm_with_two_keys_against_a_fourier_transform():
    f = mixed_targets(2)["general"] + targets.taylor({(0, 0): 30, (1, 0): [9, 0]}, d=2)
    # The exp kernel's higher eigenvalues are lost in rounding, so the targets' series are quick.
    expected = torus.squared_norm(f, torus.eigenvalues(MLP, 48, tokens=3), 3)
    assert rk.rkhs_norm(f, MLP, n_keys=2) ** 2 == pytest.approx(expected, rel=1e-5)


def kappa_coefficient(k):
    if k < 2:
        return [1 / (2 * mpmath.pi), 0.25][k]
    return 0 if k % 2 else mpmath.fac2(k - 3) / (2 * mpmath.pi * mpmath.fac2(k) * (k - 1))


def gegenbauer_coefficients(a, d):
    """The exact coefficients of P_a, from its three-term recurrence."""
    lower, upper = np.array([Fraction(1)]), np.array([Fraction(0), Fraction(1)])
    for k in range(1, a):
        raised = (2 * k + d - 2) * np.append(0, upper) - k * np.append(lower, [0, 0])
        lower, upper = upper, raised * Fraction(1, k + d - 2)
    return upper


@pytest.mark.parametrize(("d", "n_keys"), [(5, 3), (16, 16), (301, 2)])
def test_low_mlp_eigenvalues_against_the_power_series(d, n_keys):
    """Λ = Σ c_l E[ρ^l P_a(t)], with the moments of ρ from a product of generating functions."""
    terms = 120
    scaled = [mpmath.mpf(n_keys + 2) ** -r / mpmath.factorial(r) for r in range(terms)]
    moments = [
        0 if r % 2 else mpmath.rf(0.5, r // 2) / mpmath.rf(d / 2, r // 2) for r in range(terms + 1)
    ]
    # In units that keep both factorials and powers within floats.
    unit = np.array([float(scaled[r] * 200**r) for r in range(terms)])
    others = unit
    for _ in range(n_keys):
        others = np.convolve(others, unit * np.array(moments[:-1], dtype=float))[:terms]
    kappa = [kappa_coefficient(r) for r in range(terms)]
    for a in (0, 1):
        series = np.convolve(others, unit * np.array(moments[a : terms + a], dtype=float))
        eigenvalue = sum(kappa[r] * series[r] * mpmath.factorial(r) / 200**r for r in range(terms))
        norm = rk.rkhs_norm(targets.query_power(np.eye(d)[0], a), MLP, n_keys=n_keys)
        assert norm**2 == pytest.approx(float(d**-a / eigenvalue), rel=1e-10)


def test_a_high_mlp_eigenvalue_against_the_power_series():
    """With one key, E[ρ^l P_a(t_0)] = 3^-l Σ_r C(l, r) E[t^r P_a] E[(1 + t)^(l−r)]."""
    d, a = 400, 150
    f = targets.query_series(np.eye(d)[0], gegenbauer_coefficients(a, d))
    half = mpmath.mpf(d) / 2
    harmonic = [
        mpmath.factorial(r) / (2**r * mpmath.factorial(j) * mpmath.rf(half, a + j))
        for j, r in enumerate(range(a, a + 400, 2))
    ]
    shifted = [2**m * mpmath.rf(half - 0.5, m) / mpmath.rf(d - 1, m) for m in range(0, 400, 2)]
    eigenvalue = sum(
        kappa_coefficient(k)
        / 3**k
        * sum(math.comb(k, a + 2 * j) * harmonic[j] * shifted[i - j] for j in range(i + 1))
        for i, k in enumerate(range(a, a + 400, 2))
    )
    count = math.comb(a + d - 1, a) - math.comb(a + d - 3, a - 2)
    expected = mpmath.sqrt(1 / (count * eigenvalue))
    assert rk.rkhs_norm(f, MLP, n_keys=1) == pytest.approx(float(expected), rel=1e-9)


@pytest.mark.parametrize("kernel", [ATTENTION, EXP, MLP], ids=repr)
def test_the_interpolation_bound_rises_to_the_norm(kernel):
    f = targets.key_power([0, 0.6, 0.8], 2) + targets.correlation_power(1, S=np.tri(3)) / 2
    X = (
        rk.datasets.sphere_sequences(1024, 1, 3)
        if kernel is MLP
        else rk.datasets.sphere_sequences(1024, 4, 3)
    )
    bounds = [rk.rkhs_norm_lower_bound(f, kernel, X[:n]) for n in (16, 64, 256, 1024)]
    norm = rk.rkhs_norm(f, kernel, n_keys=X.shape[1] - 1)
    assert np.all(np.diff([*bounds, norm]) > 0)
    assert bounds[-1] > 0.995 * norm


def dense(*factors):
    """The Taylor target of a product of matrices and, last, one key vector."""
    tensor = functools.reduce(np.multiply.outer, factors)
    r = len(factors) - 1
    axes = [*range(0, 2 * r, 2), *range(1, 2 * r, 2), 2 * r]
    return targets.taylor({(r, r + 1): tensor.transpose(axes)}, d=len(tensor))


@pytest.mark.parametrize("d", [2, 3, 5])
@pytest.mark.parametrize("kernel", [ATTENTION, EXP, MLP], ids=repr)
def test_dense_and_structured_forms_agree(kernel, d, rng):
    beta, S, identity = rng.normal(size=d), rng.normal(size=(d, d)), np.eye(d)
    cube = np.einsum("i,j,k->ijk", beta, beta, beta)
    X = rng.normal(size=(3, 4, d))
    pairs = [
        (targets.correlation_power(2, beta=beta), dense(identity, identity, beta)),
        (targets.correlation_power(2, beta=beta, S=S), dense(S, S, beta)),
        (
            targets.correlation_series([0, 1], G=targets.correlation_power(1, beta=beta, S=S)),
            dense(identity, S, beta),
        ),
        (targets.key_power(beta, 3), targets.taylor({(0, 3): cube}, d=d)),
        (targets.query_power(beta, 3), targets.taylor({(3, 0): cube}, d=d)),
    ]
    for measure in (rk.rkhs_norm, rk.complexity, functools.partial(rk.complexity, infimum=True)):
        for structured, written in pairs:
            np.testing.assert_allclose(structured(X), written(X), rtol=1e-11)
            size = measure(structured, kernel, n_keys=3)
            assert measure(written, kernel, n_keys=3) == pytest.approx(size, rel=1e-11)
            assert measure(structured - written, kernel, n_keys=3) < 1e-11 * size


@pytest.mark.slow
def test_closed_forms_agree_with_the_general_route():
    """A general term of no size, but of high degree, makes every term be written out."""
    f = mixed_targets(4)["closed"]
    nothing = 1e-30 * targets.correlation_power(6, S=np.tri(4))
    assert rk.rkhs_norm(f + nothing, EXP) == pytest.approx(rk.rkhs_norm(f, EXP), rel=1e-11)


def test_rotating_the_query_changes_no_norm(rng):
    """The paper's (80), at its size, by the general route."""
    rotation = np.linalg.qr(rng.normal(size=(16, 16)))[0]
    f = targets.correlation_power(3, beta=BETA, S=rotation)
    assert rk.rkhs_norm(f, ATTENTION) ** 2 == pytest.approx(182254.8, rel=1e-7)


@pytest.mark.parametrize("a", [targets.cos, targets.z_arctan(2)])
def test_a_general_series_is_summed_to_convergence(a):
    swapped = targets.correlation_series(a, S=np.eye(3)[[1, 2, 0]])
    expected = rk.rkhs_norm(targets.correlation_series(a, d=3), ATTENTION)
    assert rk.rkhs_norm(swapped, ATTENTION) == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("kernel", [ATTENTION, EXP, MLP], ids=repr)
def test_a_series_is_the_limit_of_its_partial_sums(kernel):
    G = targets.key_power(BETA, 3)
    cut = targets.correlation_series([targets.cos(k) for k in range(200)], G=G)
    whole = rk.rkhs_norm(targets.correlation_series(targets.cos, G=G), kernel, n_keys=16)
    assert whole == pytest.approx(rk.rkhs_norm(cut, kernel, n_keys=16), rel=1e-10)


def test_rounded_coefficients_give_the_norm_or_an_error():
    """The series of cos(r z) cancels, and loses about r / 2.3 digits."""

    def norm(radius, a):
        return rk.rkhs_norm(targets.key_series([radius, 0, 0], a), ATTENTION)

    def rounded(k):
        return float(targets.cos(k))

    assert norm(15, rounded) == pytest.approx(norm(15, targets.cos), rel=1e-8)
    with pytest.raises(ValueError, match="Cannot decide"):
        norm(30, rounded)


def test_high_dimension_and_degree_need_no_tensor(monkeypatch):
    """With ⟨x_0, x_i⟩ turned into ⟨β, x_i⟩, the energies move from (a, a) to (0, a)."""
    monkeypatch.setattr(memory, "available_bytes", lambda: 10**7)
    d, beta = 1000, np.eye(1000)[0]
    spectrum = rk.spectrum(ATTENTION, d=d, n_keys=1, max_degree=10)
    eigenvalue = dict(zip(map(tuple, spectrum.degrees.tolist()), spectrum.eigenvalues, strict=True))
    t, weights = np.polynomial.legendre.leggauss(400)
    weights = weights * (1 - t**2) ** ((d - 3) / 2)
    weights /= weights.sum()
    basis = np.linalg.qr(np.vander(t, 11, increasing=True) * np.sqrt(weights)[:, None])[0]
    energies = (basis.T @ (np.sqrt(weights) * t**10)) ** 2
    for f, slope in ((targets.key_power(beta, 10), 0), (targets.correlation_power(10, d=d), 1)):
        expected = sum(energies[a] / eigenvalue[slope * a, a] for a in range(0, 11, 2))
        assert rk.rkhs_norm(f, ATTENTION) ** 2 == pytest.approx(expected, rel=1e-9)


def test_equal_functions_on_the_sphere_have_equal_norms():
    one, radius = targets.taylor({(0, 0): 1}, d=16), targets.taylor({(0, 2): np.eye(16)}, d=16)
    assert rk.rkhs_norm(one, ATTENTION) ** 2 == pytest.approx(1 / 0.23189966294, rel=1e-10)
    assert rk.rkhs_norm(radius - one, ATTENTION) < 1e-13
    assert rk.rkhs_norm(0 * one, ATTENTION) == 0


def test_the_exp_kernel_holds_only_fast_series():
    # These terms fall to 1e-12 of the first before they grow.
    f = targets.key_series(BETA, targets.z_arctan(10))
    assert rk.rkhs_norm(f, EXP) == math.inf
    assert rk.rkhs_norm(f, ATTENTION) < 1
    assert rk.rkhs_norm(3 * f - f - 2 * f, EXP) == 0
    with pytest.raises(ValueError, match="Cannot decide the RKHS norm"):
        rk.rkhs_norm(targets.correlation_series(targets.z_arctan(10), S=np.tri(2)), EXP)


@pytest.mark.parametrize(
    "f",
    [
        targets.key_series(np.eye(1000)[0], targets.z_arctan(0.9)),
        targets.correlation_series(targets.z_arctan(1.5), S=np.tri(2)),
    ],
)
def test_a_series_must_converge_on_the_sphere(f):
    with pytest.raises(ValueError, match="does not converge on all unit tokens"):
        rk.rkhs_norm(f, ATTENTION)


def test_a_series_that_converges_too_slowly_is_undecided():
    with pytest.raises(ValueError, match="Cannot decide the RKHS norm"):
        rk.rkhs_norm(targets.key_series([1, 0], lambda k: (k + 1) ** -3.0), ATTENTION)


def test_a_tensor_too_large_is_refused_with_its_size(rng):
    S = rng.normal(size=(100, 100)) / 10
    # C(109, 10)² coefficients.
    with pytest.raises(MemoryError, match=r"degrees \(10, 10\) at d=100, with 1.82e\+27 coeff"):
        rk.rkhs_norm(targets.correlation_power(10, S=S), ATTENTION)
    with pytest.raises(MemoryError, match="rkhs_norm_lower_bound"):
        rk.rkhs_norm(targets.correlation_series(targets.cos, S=S), ATTENTION)


def test_a_norm_may_be_a_float_when_its_square_is_not():
    small, large = (rk.rkhs_norm(targets.key_power([size, 0], 2), EXP) for size in (1, 1e100))
    assert large == pytest.approx(1e200 * small, rel=1e-13)
    with pytest.raises(OverflowError, match="finite but too large"):
        rk.rkhs_norm(targets.key_power([1e200, 0], 2), EXP)

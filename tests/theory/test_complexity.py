"""B(f) against its definition on dense tensors, the paper's examples, and sums in mpmath."""

import functools
import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest
import torus
from hypothesis import given
from hypothesis import strategies as st

import rfkernels as rk
from rfkernels import targets

ATTENTION, EXP, MLP = rk.AttentionKernel(), rk.ExpAttentionKernel(), rk.MLPKernel()
BIASED = rk.BiasedAttentionKernel(1.0)
BETA = np.full(16, 0.25)
N_KEYS = 3


def constant(kernel, r, s):
    k = mpmath.mpf(r + s if kernel is MLP else max(r, s))
    if kernel is MLP:
        return max(k**3.5 * (N_KEYS + 2) ** (2 * k), 1)
    return max(4**k * (mpmath.factorial(k) * k**2 if kernel is EXP else k**4.5), 1)


def float_arctan(eta):
    return lambda k: 0 if k % 2 or k == 0 else (-1) ** (k // 2 + 1) / ((k - 1) * eta ** (k - 1))


@pytest.mark.parametrize("kernel", [ATTENTION, EXP, MLP], ids=repr)
def test_terms_of_equal_degrees_add_as_unsymmetrised_tensors(kernel, rng):
    (u, v), (S, T) = rng.normal(size=(2, 3)), rng.normal(size=(2, 3, 3))
    A, G = rng.normal(size=(3,) * 5), rng.normal(size=(3,) * 3)
    f = (
        targets.correlation_power(2, beta=u, S=S)
        - targets.correlation_power(2, beta=v)
        + targets.correlation_series([0, 2], S=T, G=targets.taylor({(1, 2): G}, d=3))
        + targets.correlation_series([0, 1], S=T, G=targets.correlation_power(1, beta=v, S=S))
        + targets.taylor({(2, 3): A, (0, 0): 2, (0, 2): S}, d=3)
        + targets.key_series(u, [1, 0, 3])
        + targets.key_power(v, 2)
        + targets.query_power(v, 2)
    )
    pairs = functools.partial(np.einsum, "ac,bd,e->abcde")
    tensors = {
        (0, 0): 3,
        (0, 2): S + 3 * np.outer(u, u) + np.outer(v, v),
        (2, 0): np.outer(v, v),
        (2, 3): pairs(S, S, u)
        - pairs(np.eye(3), np.eye(3), v)
        + 2 * np.einsum("ac,bde->abcde", T, G)
        + pairs(T, S, v)
        + A,
    }
    expected = {}
    for (r, s), tensor in tensors.items():
        k = r + s if kernel is MLP else max(r, s)
        expected[k] = expected.get(k, 0) + float(constant(kernel, r, s)) * np.sum(np.square(tensor))
    assert rk.complexity_by_degree(f, kernel, n_keys=N_KEYS) == pytest.approx(expected, rel=1e-12)
    assert rk.complexity(f, kernel, n_keys=N_KEYS) == pytest.approx(
        sum(expected.values()), rel=1e-12
    )


def test_high_degrees_do_not_overflow_on_the_way():
    f = targets.key_power([0.125, 0], 200)
    expected = constant(EXP, 0, 200) * mpmath.mpf(8) ** -400
    assert rk.complexity(f, EXP) == pytest.approx(float(expected), rel=1e-11)
    assert rk.complexity(targets.key_power([0.5], 10**4), ATTENTION) == pytest.approx(
        1e18, rel=1e-10
    )
    f = targets.correlation_power(10, beta=np.eye(1, 10**6)[0])
    assert rk.complexity(f, ATTENTION) == pytest.approx(11**4.5 * 4**11 * 1e60, rel=1e-12)
    with pytest.raises(OverflowError, match=r"finite but too large for a float: 3\.63.*e\+615"):
        rk.complexity(targets.key_power([1], 1000), ATTENTION)


@pytest.mark.parametrize("kernel", [ATTENTION, EXP, MLP], ids=repr)
def test_an_entire_series_sums_to_convergence(kernel):
    """Under the MLP the terms rise for 50 degrees, to 1e50."""
    f = targets.correlation_series(targets.cos, S=0.5 * np.eye(16), G=targets.key_power(BETA, 3))
    expected = sum(
        constant(kernel, k, k + 3) * 4**k / mpmath.factorial(k) ** 2 for k in range(0, 300, 2)
    )
    assert rk.complexity(f, kernel, n_keys=N_KEYS) == pytest.approx(float(expected), rel=1e-12)
    shares = rk.complexity_by_degree(f, kernel, n_keys=N_KEYS)
    assert sum(shares.values()) == pytest.approx(float(expected), rel=1e-12)
    assert list(shares) == sorted(shares)
    assert len(shares) < 60


@pytest.mark.parametrize("series", [targets.z_arctan, float_arctan])
def test_arctan_is_finite_as_written_only_beyond_two(series):
    def B(eta):
        return rk.complexity(targets.key_series(BETA, series(eta)), ATTENTION)

    eta = mpmath.mpf(2.05)
    expected = sum(
        constant(ATTENTION, 0, k) / ((k - 1) * eta ** (k - 1)) ** 2 for k in range(2, 1500, 2)
    )
    assert B(2.05) == pytest.approx(float(expected), rel=1e-11)
    assert B(2.0) == B(1.999) == B(0.5) == math.inf
    with pytest.raises(ValueError, match="Cannot decide the complexity"):
        B(2.0001)


def with_terms(term):
    """The key series whose complexity under attention has these terms."""
    return targets.key_series([2.0**-1], lambda k: math.sqrt(term(k) / k**4.5) if k > 1 else 0)


@pytest.mark.parametrize(
    ("term", "verdict"),
    [
        (lambda k: 1 / k, "inf"),
        (lambda k: k**-0.5, "inf"),
        (lambda k: 1e-200 * 1.01**k, "inf"),
        (lambda k: 1.1**k * (k % 3 == 0), "inf"),
        (lambda k: 1.1**k * (1.5 + math.sin(k)), "inf"),
        (lambda k: 1.001**k * k**-8.0, "inf"),  # Still falling at the last degree that is read.
        (lambda k: 0.5**k + 1e-200 * 0.9**k, "finite"),  # The kink looks like factorial growth.
        (lambda k: k**-1.01, "undecided"),
        (lambda k: 1 / (k * math.log(k) ** 2), "undecided"),
        (lambda k: k**9 * math.exp(-(k**0.3)), "undecided"),
        (lambda k: k**-6.0, "finite"),
        (lambda k: math.exp(-math.sqrt(k)), "finite"),
        (lambda k: 0.9**k * math.sin(k) ** 2, "finite"),
        (lambda k: float(k == 700), "finite"),
        (lambda k: 1.5**k if k < 900 else 0.0, "finite"),
    ],
)
def test_borderline_sums_are_never_misjudged(term, verdict):
    f = with_terms(term)
    if verdict == "undecided":
        with pytest.raises(ValueError, match="Cannot decide"):
            rk.complexity(f, ATTENTION)
    else:
        expected = math.inf if verdict == "inf" else sum(map(term, range(2, 5000)))
        assert rk.complexity(f, ATTENTION) == pytest.approx(expected, rel=1e-9)


def test_terms_that_vanish_before_they_grow_still_diverge():
    f = targets.key_series(BETA, lambda k: 0.01**k)  # The terms k! / 2500^k.
    assert rk.complexity(f, EXP) == math.inf
    with pytest.raises(ValueError, match="infinite, so it has no shares"):
        rk.complexity_by_degree(f, EXP)


def test_terms_still_rising_at_the_last_float_are_not_called_divergent():
    f = targets.correlation_series(lambda k: 1 / math.factorial(k), d=16)
    with pytest.raises(ValueError, match="Cannot decide"):
        rk.complexity(f, MLP, n_keys=16)


def test_a_rate_that_is_still_drifting_is_not_believed():
    """At large d, the infimum's terms grow as those of B do, for all the known degrees."""
    f = targets.key_series(np.eye(1, 10**5)[0], lambda k: 0.6**k if k < 250 else math.inf)
    with pytest.raises(ValueError, match="Cannot decide"):
        rk.complexity(f, ATTENTION, infimum=True)


def test_a_polynomial_does_not_hide_a_series():
    spike = targets.key_power(BETA / 2, 1000)
    assert (
        rk.complexity(targets.key_series(BETA, targets.z_arctan(2)) + spike, ATTENTION) == math.inf
    )
    f = targets.key_series(BETA, lambda k: 1 / math.factorial(k))
    assert rk.complexity(f + spike, ATTENTION) == pytest.approx(
        rk.complexity(f, ATTENTION) + 1000**4.5, rel=1e-11
    )


@pytest.mark.parametrize("kernel", [ATTENTION, EXP, MLP], ids=repr)
def test_infimum_against_a_fourier_transform(kernel, rng):
    """The least Σ C ‖f_rs‖² is the squared RKHS norm of Σ ⟨x_0, x_0'⟩^r ⟨x_i, x_i'⟩^s / C."""
    f = targets.taylor({(r, s): rng.normal(size=(2,) * (r + s)) for r, s in np.ndindex(3, 3)}, d=2)
    cosines = torus.grid(64)[:, :, 0].T
    inverse = [[float(1 / constant(kernel, r, s)) for s in range(25)] for r in range(25)]
    eigenvalues = torus.transform(np.polynomial.polynomial.polyval2d(*cosines, inverse), 64).real
    expected = torus.squared_norm(f, eigenvalues, 2)
    assert rk.complexity(f, kernel, n_keys=N_KEYS, infimum=True) == pytest.approx(
        expected, rel=1e-7
    )
    shares = rk.complexity_by_degree(f, kernel, n_keys=N_KEYS, infimum=True)
    assert list(shares) == list(range(5 if kernel is MLP else 3))
    assert sum(shares.values()) == pytest.approx(expected, rel=1e-7)


@given(st.integers(0, 2**32), st.integers(2, 4), st.sampled_from([ATTENTION, EXP, MLP]))
def test_the_infimum_is_at_most_the_complexity_as_written(seed, d, kernel):
    rng = np.random.default_rng(seed)
    r, s, p, q = rng.integers(0, 3, size=4).tolist()
    f = (
        targets.taylor({(r, s): rng.normal(size=(d,) * (r + s))}, d=d)
        + targets.key_power(rng.normal(size=d), 2 * p)
        + targets.correlation_power(q, beta=rng.normal(size=d))
    )
    written, least = (rk.complexity(f, kernel, n_keys=2, infimum=flag) for flag in (False, True))
    assert 0 < least < written


@pytest.mark.slow
def test_the_infimum_of_arctan_against_its_chebyshev_series():
    """At d = 2 the harmonics are known, though the power series gives them only by cancelling."""
    eta = mpmath.mpf("1.4")
    rho = mpmath.sqrt(eta**2 + 1) - eta

    def arctan(j):  # The coefficient of T_j in arctan(z / eta), for odd j.
        return 2 * (-1) ** (j // 2) * rho**j / j

    def harmonic(a, r):
        return mpmath.binomial(r, (r - a) // 2) / 2**r if (r - a) % 2 == 0 else 0

    constants = [constant(ATTENTION, 0, k) for k in range(260)]
    query = np.cumsum([harmonic(0, r) for r in range(260)])
    expected = 0
    for b in range(0, 200, 2):
        energy = (arctan(b - 1) + arctan(b + 1)) ** 2 / 8 if b else arctan(1) ** 2 / 4
        key = [harmonic(b, s) for s in range(b, b + 60, 2)]
        eigenvalue = sum(
            (key[i] * query[k] + harmonic(0, k) * sum(key[:i])) / constants[k]
            for i, k in enumerate(range(b, b + 60, 2))
        )
        expected += energy / eigenvalue
    f = targets.key_series([1, 0], targets.z_arctan(1.4))
    assert rk.complexity(f, ATTENTION, infimum=True) == pytest.approx(float(expected), rel=1e-10)


@pytest.mark.slow
def test_the_infimum_of_arctan_diverges_below_the_root_of_three_halves():
    def infimum(a):
        return rk.complexity(targets.key_series(BETA, a), ATTENTION, infimum=True)

    assert infimum(targets.z_arctan(1.22)) == infimum(float_arctan(1.2)) == math.inf
    assert infimum(float_arctan(1.5)) == pytest.approx(infimum(targets.z_arctan(1.5)), rel=1e-7)
    # Rounding makes the high harmonics of float coefficients noise, and the noise diverges.
    with pytest.raises(ValueError, match=r"fractions\.Fraction"):
        infimum(float_arctan(1.3))


def root_constant(order, k):
    return mpmath.mpf(2 * order + k) ** ((k + 3) / 2) * mpmath.mpf(8) ** (order + k / 2)


@pytest.mark.parametrize("order", [1, 3])
def test_examples_4_to_6_under_the_biased_kernel(order, rng):
    A = rng.normal(size=(3,) * 5)
    example_4 = targets.taylor({(2, 3): A, (0, 0): 2}, d=3)
    squared_size = np.sum(A**2) + 4
    assert rk.complexity(example_4, BIASED, order=order) == pytest.approx(
        squared_size * (2 * order) ** 3 * 8 ** (2 * order), rel=1e-12
    )
    example_5 = targets.correlation_power(4, beta=BETA)
    assert rk.complexity(example_5, BIASED, order=order) == pytest.approx(
        (2 * order + 4) ** 7 * 8 ** (2 * order + 4), rel=1e-12
    )
    example_6 = targets.correlation_series(targets.cos, G=example_4)
    roots = [root_constant(order, k) / mpmath.factorial(k) for k in range(0, 200, 2)]
    shares = rk.complexity_by_degree(example_6, BIASED, order=order)
    assert sum(shares.values()) == pytest.approx(squared_size * float(sum(roots)) ** 2, rel=1e-12)
    assert shares[2] / shares[0] == pytest.approx(float(roots[1] / roots[0]), rel=1e-12)


def test_form_16_is_recognised_however_it_is_added_up():
    B = functools.partial(rk.complexity, kernel=BIASED, order=2)
    one_G = targets.correlation_power(1, beta=BETA) - 3 * targets.correlation_power(4, beta=BETA)
    assert B(one_G) == pytest.approx(float(root_constant(2, 1) + 3 * root_constant(2, 4)) ** 2)
    all_G = targets.key_power(BETA, 3) + targets.correlation_power(2, d=16)
    assert B(all_G) == pytest.approx(float(root_constant(2, 0)) ** 2 * (1 + 16**2))
    assert B(targets.correlation_series(lambda k: Fraction(1, 100**k), d=2)) == math.inf
    for f in (
        targets.key_power(BETA, 4),
        targets.query_power(BETA, 3),
        targets.correlation_power(3, S=np.tri(2)),
        targets.correlation_power(3, beta=BETA) + targets.key_power(BETA, 2),
    ):
        with pytest.raises(ValueError, match=r"assumes a target of the form F\("):
            B(f)


def test_the_hermite_complexity_bounds_the_squared_norm(rng):
    D = {k: rng.normal(size=(3,) * (2 * k + 1)) / 4**k for k in range(4)}
    f = targets.hermite(D, d=2) + targets.hermite({1: -3 * D[1]}, d=2)
    expected = {k: math.factorial(k) * 4**k * np.sum(D[k] ** 2) * (4 if k == 1 else 1) for k in D}
    assert rk.complexity_by_degree(f, BIASED) == pytest.approx(expected, rel=1e-12)
    X = rk.datasets.sphere_sequences(400, 2, 2)
    coarse, fine = (rk.rkhs_norm_lower_bound(f, BIASED, X[:n]) ** 2 for n in (40, 400))
    assert coarse < fine < rk.complexity(f, BIASED)


def test_the_hermite_bound_is_sharp_for_a_section_of_the_kernel():
    """K(x, ·) is a Hermite target whose (75) is K(x, x), which is its squared norm."""
    x = np.array([[[0.6, 0.8], [1.0, 0.0]]])
    (q, k), h = np.column_stack([x[0], np.ones(2)]), 0.6
    density = math.exp(-h * h / 2) / math.sqrt(2 * math.pi)
    weights = [h * mpmath.ncdf(h) + density, mpmath.ncdf(h), density, density * h]
    D, u = {}, k
    for degree, weight in enumerate(weights):
        D[degree] = float(weight) * u / (math.factorial(degree) * 4**degree)
        u = np.multiply.outer(np.outer(q, k), u)
    f = targets.hermite(D, d=2)
    X = np.concatenate([x, rk.datasets.sphere_sequences(50, 1, 2)])
    bound, B = rk.rkhs_norm_lower_bound(f, BIASED, X) ** 2, rk.complexity(f, BIASED)
    assert 0.99 * B < bound <= B

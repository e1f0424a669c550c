"""Sampled layers tend to the exact kernels, at the rate that their own variance predicts."""

import naive
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rfkernels as rk
from rfkernels._kernels.sampling import layer
from rfkernels._runtime import memory

MATRIX = np.random.default_rng(1).standard_normal((4, 4)) / 3
KERNELS = [
    rk.MLPKernel(),
    *(
        kernel
        for query in ("first", "mean", "all")
        for kernel in (
            rk.AttentionKernel(query=query),
            rk.BiasedAttentionKernel(MATRIX, offset=0.5, query=query),
            rk.ExpAttentionKernel(MATRIX, weight_variance=0.05, query=query),
        )
    ),
    rk.SmoothAttentionKernel("gelu", MATRIX, query="last"),
    rk.MLPKernel().ntk(),
    rk.AttentionKernel(query="all").ntk(),
    rk.BiasedAttentionKernel(MATRIX, offset=0.5, query="last").ntk(),
    rk.ExpAttentionKernel(MATRIX, weight_variance=0.02).ntk(),
    rk.SmoothAttentionKernel("tanh", MATRIX, query="mean").ntk(),
]
every_kernel = pytest.mark.parametrize("kernel", KERNELS, ids=repr)


def head_grams(finite, X):
    """The Gram matrix of each head alone."""
    heads = finite.features(X).reshape(len(X), finite.width, -1).swapaxes(0, 1)
    return finite.width * heads @ heads.swapaxes(1, 2)


def standard_errors_off(kernel, X, width, **options):
    """The largest error of an entry, in its own standard errors."""
    grams = head_grams(kernel.finite(width, **options), X)
    errors = np.abs(grams.mean(axis=0) - kernel(X))
    return np.max(errors / (grams.std(axis=0, ddof=1) / width**0.5))


@pytest.fixture
def X():
    return rk.datasets.sphere_sequences(7, n_keys=3, d=3)


@pytest.mark.slow
@every_kernel
def test_width_100_000_is_within_five_standard_errors(kernel, X):
    largest = 1.0 if isinstance(naive.plain(kernel), rk.ExpAttentionKernel) else 2.0
    norms = np.random.default_rng(2).choice([0.5, largest], size=(7, 4, 1))
    assert standard_errors_off(kernel, norms * X, 100_000) < 5


@given(
    kind=st.sampled_from([rk.BiasedAttentionKernel, rk.ExpAttentionKernel]),
    bias=st.floats(-0.25, 1),
    weight_variance=st.floats(0.05, 0.1),
    offset=st.floats(0.5, 1),
    query=st.sampled_from(["first", "mean", "all"]),
    lengths=st.lists(st.integers(2, 6), min_size=1, max_size=4),
    d=st.integers(2, 5),
    seed=st.integers(0, 2**64 - 1),
)
def test_any_setting_converges(kind, bias, weight_variance, offset, query, lengths, d, seed):
    tokens = rk.datasets.sphere_sequences(len(lengths), 5, d, seed=seed)
    X = [sequence[:length] for sequence, length in zip(tokens, lengths, strict=True)]
    kernel = kind(bias, weight_variance=weight_variance, offset=offset, query=query)
    assert standard_errors_off(kernel, X, 4000, seed=seed) < 5


@every_kernel
@pytest.mark.slow
def test_errors_fall_as_expected_with_a_slope_of_minus_one_half(kernel, X):
    results = [rk.convergence(kernel, X, [8, 32, 128, 512], seed=seed) for seed in range(48)]
    slopes = np.array([result.slope for result in results])
    ratios = np.array([np.mean((each.errors / each.expected_errors) ** 2) for each in results])
    # The caps keep a noisy run from passing: a slope of -1/4 or half the variance must fail.
    for samples, theory, cap in [(slopes, -0.5, 0.05), (ratios, 1.0, 0.2)]:
        standard_error = samples.std(ddof=1) / len(samples) ** 0.5
        assert standard_error < cap
        assert abs(samples.mean() - theory) < 4 * standard_error


def test_separate_query_and_key_matrices_converge_only_as_head_dim_grows(X):
    kernel = rk.AttentionKernel()
    assert standard_errors_off(kernel, X, 20_000, head_dim=1) > 8
    assert standard_errors_off(kernel, X, 5000, head_dim=64) < 5


@pytest.mark.parametrize("n", [2, 7])
@pytest.mark.parametrize(
    ("kernel", "head_dim"), [(KERNELS[0], None), (KERNELS[2], 3), (KERNELS[-3], None)]
)
def test_the_report_matches_its_definition(kernel, head_dim, n, X, monkeypatch):
    monkeypatch.setattr(layer, "_MOST_COLUMNS", 1)
    X, widths, options = X[:n], [600, 1, 64, 70, 75, 64], {"head_dim": head_dim} if head_dim else {}
    result = rk.convergence(kernel, X, widths, seed=5, **options)

    exact, grams = kernel(X), head_grams(kernel.finite(600, seed=5, **options), X)
    errors = [
        np.linalg.norm(kernel.finite(width, seed=5, **options)(X) - exact) for width in widths
    ]
    expected = np.sqrt(grams.var(axis=0, ddof=1).sum() / np.array(widths))
    assert result.widths.tolist() == widths
    np.testing.assert_allclose(result.errors * np.linalg.norm(exact), errors, rtol=1e-10)
    np.testing.assert_allclose(result.expected_errors * np.linalg.norm(exact), expected, rtol=1e-10)
    covariance = np.cov(np.log(widths), np.log(errors))
    assert result.slope == pytest.approx(covariance[0, 1] / covariance[0, 0], rel=1e-9)


def users_layer(function):
    def sampler(X, width, seed):
        weights = np.random.default_rng(seed).normal(size=(width, 4, 4)) / 2
        kernel = rk.SmoothAttentionKernel(function)
        features = np.array([naive.head_outputs(kernel, weights, x).ravel() for x in X])
        return features @ features.T / width

    return sampler


def test_a_sampler_takes_the_place_of_the_heads(X):
    kernel, calls, widths = rk.SmoothAttentionKernel("tanh"), [], [10_000, 100]

    def sampler(*arguments):
        calls.append(arguments)
        return users_layer(np.tanh)(*arguments)

    result = rk.convergence(kernel, X, widths, seed=7, sampler=sampler)
    assert [(given is X, *rest) for given, *rest in calls] == [(True, w, 7) for w in widths]
    distances = [np.linalg.norm(users_layer(np.tanh)(X, w, 7) - kernel(X)) for w in widths]
    np.testing.assert_allclose(result.errors * np.linalg.norm(kernel(X)), distances, rtol=1e-10)
    assert (result.errors < 2 * result.expected_errors).all()
    wrong = rk.convergence(kernel, X, widths, sampler=users_layer(np.sin))
    assert wrong.errors[0] > 5 * wrong.expected_errors[0]


def test_a_sampler_gives_the_variance_if_the_kernel_has_no_heads(X):
    named, own = (rk.SmoothAttentionKernel(each).ntk() for each in ("tanh", np.tanh))
    result = rk.convergence(own, X, [50, 500], sampler=lambda X, M, s: named.finite(M, seed=s)(X))
    expected = rk.convergence(named, X, [50, 500])
    np.testing.assert_allclose(result.errors, expected.errors, rtol=1e-9)
    np.testing.assert_allclose(result.expected_errors, expected.expected_errors, rtol=0.3)


@pytest.mark.parametrize("scale", [1e-40, 1e40])
def test_the_scale_of_the_tokens_does_not_matter(X, scale):
    usual, scaled = (rk.convergence(rk.AttentionKernel(offset=0), s * X, [9]) for s in (1, scale))
    np.testing.assert_allclose(scaled.errors, usual.errors, rtol=1e-9)
    np.testing.assert_allclose(scaled.expected_errors, usual.expected_errors, rtol=1e-9)


@pytest.mark.parametrize(
    ("kernel", "norm", "width", "head_dim", "reason"),
    [
        (rk.ExpAttentionKernel(), 2, 1000, None, "deviation of up to 2.5"),
        (rk.ExpAttentionKernel(), 1, 30_000, None, "too rare to be among 30,000"),
        (rk.ExpAttentionKernel(), 1, 1000, 16, "infinite unless head_dim exceeds 16"),
        (rk.BiasedAttentionKernel(np.diag([0, 0, 0, -6.0])), 1, 1, None, "a few of 512 heads"),
    ],
)
def test_heavy_tails_are_reported(kernel, norm, width, head_dim, reason, X):
    with pytest.warns(RuntimeWarning, match=f"cannot be trusted.*{reason}"):
        rk.convergence(kernel, norm * X, [width], head_dim=head_dim)


def test_a_few_active_heads_are_reported(X):
    kernel = rk.BiasedAttentionKernel(np.diag([0, 0, 0, -2.3]))
    active = head_grams(kernel.finite(512), X[:1, :2]) > 0
    assert 1 < active.sum() < 10
    with pytest.warns(RuntimeWarning, match="a few of 512 heads"):
        rk.convergence(kernel, X[:1, :2], [512])


def test_one_dominant_head_is_reported(X):
    kernel, X = rk.BiasedAttentionKernel(np.diag([0, 0, 0, -1.8])), X[:1, :2]
    for seed in range(20):
        squares = head_grams(kernel.finite(512, seed=seed), X) ** 2
        if np.count_nonzero(squares) >= 10 and 0.5 < squares.max() / squares.sum() < 0.9:
            with pytest.warns(RuntimeWarning, match="a few of 512 heads"):
                rk.convergence(kernel, X, [512], seed=seed)
            return
    pytest.fail("No seed gave one dominant head among many active ones.")


def test_one_large_token_is_enough_for_a_heavy_tail(X):
    kernel = rk.ExpAttentionKernel(weight_variance=0.05)
    rk.convergence(kernel, X, [100], head_dim=4)  # A warning would fail the test.
    X[5, 2] *= 3
    with pytest.warns(RuntimeWarning, match="deviation of up to 1,"):
        rk.convergence(kernel, X, [100])


@pytest.mark.parametrize("widths", [[], 10, [0, 10], [10, 2.5], "10"])
def test_bad_widths_are_named(widths, X):
    with pytest.raises(ValueError, match="widths"):
        rk.convergence(rk.AttentionKernel(), X, widths)


def test_other_misuse_is_named(X):
    kernel = rk.AttentionKernel(offset=0)
    for call, message in [
        (lambda: rk.convergence(kernel.finite(5), X, [5]), "Only an exact kernel"),
        (lambda: rk.convergence("precomputed", X, [5]), "kernel must be a kernel"),
        (lambda: rk.convergence(rk.MLPKernel(), X, [5], head_dim=2), "head_dim"),
        (lambda: rk.convergence(kernel, X, [5], sampler=3), "sampler must be a function"),
        (lambda: rk.convergence(kernel, X, [5], sampler=lambda *_: X), r"shape \(7, 7\)"),
        (lambda: rk.convergence(kernel, X, [5], sampler=lambda *_: np.nan), "result is NaN"),
        (lambda: rk.convergence(kernel, 0 * X, [5]), "empty or zero"),
        (lambda: rk.convergence(kernel, X[:0], [5]), "empty or zero"),
        (lambda: rk.convergence(kernel, X, [5, 5]).slope, "two different widths"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_too_many_sequences_are_refused(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 10**6)
    with pytest.raises(MemoryError, match="300 x 300 matrices"):
        rk.convergence(rk.AttentionKernel(), rk.datasets.sphere_sequences(300, 1, 2), [5])

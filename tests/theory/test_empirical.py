"""Learning curves from a sample, and the other uses of one Gram matrix."""

import numpy as np
import pytest
from scipy import linalg

import rfkernels as rk
from rfkernels import targets
from rfkernels.exceptions import AccuracyWarning

X = rk.datasets.sphere_sequences(600, n_keys=3, d=8)
F = targets.key_power(np.eye(8)[0], 1) + targets.correlation_power(1)
Y, KERNEL = F(X), rk.BiasedAttentionKernel(2)
K = KERNEL(X[:50])


def trained(K, y, n, alpha, runs=60):
    rng, errors = np.random.default_rng(0), []
    for _ in range(runs):
        train, test = np.split(rng.permutation(len(y)), [n])
        coefficients = np.linalg.lstsq(K[np.ix_(train, train)] + alpha * np.eye(n), y[train], -1)[0]
        errors.append(np.mean((K[np.ix_(test, train)] @ coefficients - y[test]) ** 2))
    return np.mean(errors)


@pytest.mark.parametrize("kernel", [KERNEL, rk.TransformerKernel(2)], ids=repr)
@pytest.mark.parametrize("alpha", [0, 0.1])
@pytest.mark.slow
def test_curves_against_training_on_subsets(kernel, alpha):
    y, gram, sizes = Y + 0.05 * np.random.default_rng(1).normal(size=600), kernel(X), [15, 60, 150]
    expected = [trained(gram, y, n, alpha, runs=30) for n in sizes]
    found = rk.empirical_learning_curve(kernel, X, y, sizes, alpha=alpha)
    np.testing.assert_allclose(found, expected, rtol=0.1)


def test_samples_of_very_different_sizes():
    """With one key in few dimensions, a bias of 4 all but silences a tenth of them."""
    X = rk.datasets.sphere_sequences(800, n_keys=1, d=4)
    gram, y = rk.BiasedAttentionKernel(4)(X), targets.correlation_power(2)(X) + X[:, 1, 0]
    found = rk.empirical_learning_curve("precomputed", gram, y, [40, 80], alpha=0.01)
    np.testing.assert_allclose(found, [trained(gram, y, n, 0.01) for n in (40, 80)], rtol=0.2)


def test_a_dominant_sample_has_a_large_but_finite_error():
    """Leaving one out has a closed form."""
    sizes = np.where(np.arange(50) == 7, 1e12, 1.0)
    inverse = np.linalg.inv(K + np.diag(0.1 / sizes**2))
    expected = np.mean((sizes * (inverse @ (Y[:50] / sizes)) / inverse.diagonal()) ** 2)
    gram = K * np.outer(sizes, sizes)
    found = rk.empirical_learning_curve("precomputed", gram, Y[:50], 49, alpha=0.1)
    assert found == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize(("dtype", "fair", "tiny"), [(float, 1e-9, 1e-16), ("float32", 1e-3, 1e-8)])
def test_rounding_errors_do_not_pass_for_directions(dtype, fair, tiny):
    gram = (X[:50, 0] @ X[:50, 0].T).astype(dtype)  # Of rank 8.
    assert rk.effective_dimension("precomputed", gram, alpha=fair) == pytest.approx(8, rel=1e-3)
    with pytest.warns(linalg.LinAlgWarning, match="The others give 8. Use a larger alpha"):
        rk.effective_dimension("precomputed", gram, alpha=tiny)


@pytest.mark.parametrize(("gram", "alpha"), [(0 * K, 0), (np.eye(50), 0), (K, 1e30), (K, 1e200)])
def test_where_nothing_is_learned_the_error_is_the_mean_square(gram, alpha):
    found = rk.empirical_learning_curve("precomputed", gram, Y[:50], [1, 25], alpha=alpha)
    np.testing.assert_allclose(found, np.mean(Y[:50] ** 2), rtol=1e-4)


@pytest.mark.parametrize("noise", [0, 0.3])
@pytest.mark.parametrize("gram", [KERNEL(X[:100]), np.eye(100)], ids=["attention", "one-hot"])
@pytest.mark.slow
def test_repeated_samples(gram, noise):
    rng = np.random.default_rng(0)
    rows = rng.integers(100, size=300)
    gram, y = gram[np.ix_(rows, rows)], Y[rows] + noise * rng.normal(size=300)
    found = rk.empirical_learning_curve("precomputed", gram, y, [30, 100, 200], alpha=1e-6)
    np.testing.assert_allclose(
        found, [trained(gram, y, n, 1e-6) for n in (30, 100, 200)], rtol=0.15
    )


def test_the_scale_of_the_kernel_does_not_matter():
    curves = [
        rk.empirical_learning_curve("precomputed", size * K, Y[:50], [9], alpha=size / 10)
        for size in (1, 1e-160, 1e160)
    ]
    np.testing.assert_allclose(curves, [curves[0]] * 3, rtol=1e-6)


def test_a_linear_kernel_learns_its_share_of_the_directions():
    """From n of r isotropic features, interpolation misses 1 - n / r of the target."""
    Z = np.linalg.qr(np.random.default_rng(0).normal(size=(400, 40)))[0] * 20
    found = rk.empirical_learning_curve("precomputed", Z @ Z.T, Z[:, 0], [10, 30, 80], alpha=0)
    np.testing.assert_allclose(found, [0.75 / 0.975, 0.25 / 0.925, 0], rtol=0.1, atol=1e-9)


def test_single_precision_does_not_pass_for_more_directions():
    Z = np.random.default_rng(0).normal(size=(200, 5))
    gram = (Z @ Z.T).astype(np.float32)
    assert rk.empirical_learning_curve("precomputed", gram, Z[:, 0], 50, alpha=0) < 1e-2


def test_a_peak_without_a_finite_mean_warns():
    Z = np.random.default_rng(0).normal(size=(60, 11))
    with pytest.warns(AccuracyWarning, match="At size 10 a few rare training sets"):
        rk.empirical_learning_curve("precomputed", Z[:, 1:] @ Z[:, 1:].T, Z[:, 0], 10, alpha=0)


def test_shapes_and_several_targets():
    def curve(y, sizes):
        return rk.empirical_learning_curve("precomputed", K, y, sizes, alpha=0.1)

    both = curve(np.column_stack([Y[:50], 3 * Y[:50]]), [[1, 49]])
    np.testing.assert_allclose(both, [[5 * curve(Y[:50], n) for n in (1, 49)]])


def test_tokens_may_be_labelled_by_sequence():
    kernel, tokens, y = rk.AttentionKernel(query="all"), rk.PerToken(X[:9]), X[:9, :, 0]
    expected = rk.empirical_learning_curve("precomputed", kernel(tokens), y.ravel(), [5], alpha=1)
    assert rk.empirical_learning_curve(kernel, tokens, list(y), [5], alpha=1) == expected


@pytest.mark.parametrize("size", [1, 1e-200, 1e200])
def test_the_alignment_of_a_target_made_of_known_eigenvectors(size):
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(4, 4)))[0]
    gram, y = basis * [4, 12, 0, 8] @ basis.T, size * basis @ [2, -1, 2, 4]
    result = rk.empirical_spectrum("precomputed", gram, y)
    np.testing.assert_allclose(result.eigenvalues, [3, 2, 1, 0], atol=1e-14)
    np.testing.assert_allclose(result.alignment, np.array([1, 16, 4, 4]) / 25)
    np.testing.assert_allclose(result.cumulative, np.array([1, 17, 21, 25]) / 25)


def test_the_alignment_of_each_target_gives_its_ridge_residual():
    y = np.column_stack([Y[:50], 1e-9 * X[:50, 0, 1]])
    eigenvalues, alignment, cumulative = rk.empirical_spectrum(KERNEL, X[:50], y, n_jobs=1)
    residuals = np.linalg.solve(np.eye(50) + K / 0.1, y)
    expected = np.sum(residuals**2, axis=0) / np.sum(y**2, axis=0)
    np.testing.assert_allclose((0.1 / (0.1 + 50 * eigenvalues)) ** 2 @ alignment, expected)
    np.testing.assert_allclose(eigenvalues, rk.empirical_spectrum(KERNEL, X[:50]), rtol=1e-9)
    np.testing.assert_allclose(cumulative[-1], [1, 1])
    np.testing.assert_allclose(rk.empirical_spectrum(KERNEL, X[:50], F).alignment, alignment[:, 0])
    assert rk.empirical_spectrum(KERNEL, X[:50], y[:, :1]).alignment.shape == (50, 1)


def test_the_alignment_beside_a_dominant_sample_and_a_null_space():
    """Each pair of copies has the eigenvectors (1, 1) and (1, -1)."""
    sizes, y = np.r_[1e40, np.arange(9.0, 0, -1)], np.random.default_rng(0).normal(size=(10, 2))
    gram = np.kron(np.diag(sizes), np.ones((2, 2)))
    result = rk.empirical_spectrum("precomputed", gram, y.ravel())
    np.testing.assert_allclose(result.eigenvalues, np.r_[sizes / 10, np.zeros(10)])
    np.testing.assert_allclose(result.alignment[:10], y.sum(axis=1) ** 2 / 2 / np.sum(y**2))
    assert result.cumulative[10:].shape == (10,)


def test_the_alignment_of_tokens_labelled_by_sequence():
    kernel, tokens, y = rk.AttentionKernel(query="all"), rk.PerToken(X[:9]), X[:9, :, 0]
    expected = rk.empirical_spectrum("precomputed", kernel(tokens), y.ravel())
    np.testing.assert_allclose(rk.empirical_spectrum(kernel, tokens, list(y)), expected)


CALLS = {
    "spectrum": rk.empirical_spectrum,
    "alignment": lambda kernel, X: rk.empirical_spectrum(kernel, X, Y[:50]).cumulative[9:],
    "dimension": lambda kernel, X: rk.effective_dimension(kernel, X, alpha=0.1),
    "bound": lambda kernel, X: rk.rkhs_norm_lower_bound(Y[:50], kernel, X),
    "curve": lambda kernel, X: rk.empirical_learning_curve(kernel, X, Y[:50], [9], alpha=0.1),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_precomputed_matrix_gives_the_same_and_is_left_alone(name):
    matrix, expected = np.asfortranarray(K.copy()), CALLS[name](KERNEL, X[:50])
    np.testing.assert_allclose(CALLS[name]("precomputed", matrix), expected, rtol=1e-12)
    np.testing.assert_array_equal(matrix, K)
    np.testing.assert_allclose(CALLS[name]("precomputed", K.astype("f4")), expected, rtol=1e-3)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (K[:, :9], "square"),
        (np.triu(K), "symmetric"),
        (K * np.nan, "NaN"),
        (X[:50], r"shape \(n, n\)"),
        (K.diagonal() + K.diagonal()[:, None] - 2 * K, "no kernel's"),
    ],
)
def test_a_matrix_that_is_no_gram_matrix_is_refused(name, matrix, message):
    with pytest.raises(ValueError, match=message):
        CALLS[name]("precomputed", matrix)


def test_the_bound_takes_any_function_or_its_values():
    expected = np.sqrt(Y[:50] @ np.linalg.solve(K, Y[:50]))
    for f in (F, lambda X: F(X[:, :, :]).tolist(), Y[:50], Y[:50, None]):
        assert rk.rkhs_norm_lower_bound(f, KERNEL, X[:50]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rk.rkhs_norm_lower_bound(F, "precomputed", K), "must be the values"),
        (lambda: rk.empirical_spectrum(KERNEL, X, Y[:9]), "y must have a value for each of 600"),
        (lambda: rk.empirical_spectrum(KERNEL, X, Y * np.nan), r"y\[0\] is NaN"),
        (lambda: rk.empirical_spectrum(KERNEL, X, np.outer(Y, [1, 0])), "zero everywhere"),
        (lambda: rk.empirical_spectrum(KERNEL, X[:0], []), "no energy"),
        (lambda: rk.empirical_spectrum("precomputed", K, n_jobs=0), "n_jobs"),
        (lambda: rk.rkhs_norm_lower_bound(np.sum, KERNEL, X), r"f\(X\) must have a value for each"),
        (lambda: rk.empirical_learning_curve(KERNEL, X, Y[:9], [5], alpha=1), "y must have"),
        (lambda: rk.empirical_learning_curve(KERNEL, X, Y, [600], alpha=1), "from 1 to 599"),
        (lambda: rk.empirical_learning_curve(KERNEL, X, Y, [5], alpha=-1), "alpha"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()

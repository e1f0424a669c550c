import numpy as np
import pytest
import ridge_twin as twin
import sklearn.kernel_ridge
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import LinAlgWarning
from sklearn.linear_model import RidgeClassifier, RidgeCV

import rfkernels as rk
from rfkernels._estimators import fitted, fitting
from rfkernels._runtime import memory

KERNEL = rk.AttentionKernel()
either_intercept = pytest.mark.parametrize("fit_intercept", [True, False])
# One ridge goes by Cholesky, and several by eigenvalues. The second of these always loses.
both_routes = pytest.mark.parametrize(
    "ridge", [{"alpha": 0.03}, {"alphas": [0.03, 1e6]}], ids=["cholesky", "eigh"]
)


@both_routes
def test_matches_scikit_learn_on_a_precomputed_matrix(ridge):
    X, y = twin.sample(50, 2)
    K, weights = KERNEL(X), twin.uneven_weights(40)
    theirs = sklearn.kernel_ridge.KernelRidge(kernel="precomputed", alpha=0.03)
    theirs.fit(K[:40, :40], y[:40], weights)
    for kernel, train, test in [(None, X[:40], X[40:]), ("precomputed", K[:40, :40], K[40:, :40])]:
        ours = rk.KernelRidge(kernel, fit_intercept=False, **ridge).fit(train, y[:40], weights)
        assert_allclose(ours.dual_coef_, theirs.dual_coef_, atol=1e-10)
        assert_allclose(ours.predict(test), theirs.predict(K[40:, :40]), atol=1e-11)
        assert_array_equal(ours.intercept_, [0, 0])


@both_routes
@either_intercept
def test_fit_and_leave_one_out_match_actual_refits(ridge, fit_intercept):
    X, y = twin.sample(25)
    K, weights = KERNEL(X), twin.uneven_weights(25)
    model = rk.KernelRidge(KERNEL, fit_intercept=fit_intercept, **ridge).fit(X, y, weights)
    coef, intercept = twin.fit(K, y, 0.03, weights, fit_intercept)
    assert (model.solver_, model.alpha_) == ("direct", 0.03)
    assert_allclose(model.dual_coef_, coef, atol=1e-10)
    assert_allclose(model.intercept_, intercept, atol=1e-11)
    assert_allclose(model.rkhs_norm_, np.sqrt(coef @ K @ coef), rtol=1e-10)
    assert_allclose(model.loo_error_, twin.loo_error(K, y, 0.03, weights, fit_intercept), 1e-10)


@either_intercept
def test_auto_is_the_best_of_the_documented_grid(fit_intercept):
    X, y = twin.sample(20, 2, noise=np.array([0.3, 1.0]))
    K, weights = KERNEL(X), twin.uneven_weights(20)
    grid = np.logspace(-9, 3, 25) * np.mean(weights * K.diagonal())
    errors = np.array(
        [[twin.loo_error(K, t, a, weights, fit_intercept) for t in y.T] for a in grid]
    )
    assert np.ptp(errors.argmin(axis=0)) > 0
    model = rk.KernelRidge(KERNEL, fit_intercept=fit_intercept).fit(X, y, weights)
    assert_allclose(model.alpha_, grid[errors.argmin(axis=0)], rtol=1e-12)
    assert_allclose(model.loo_error_, errors.min(axis=0).mean(), rtol=1e-9)


def test_auto_agrees_with_ridge_cv_on_a_linear_kernel(rng):
    F = rng.standard_normal((30, 40))
    y = F[:, :5].sum(axis=1) + rng.standard_normal(30) + 3
    alphas = np.logspace(-2, 3, 11)
    theirs = RidgeCV(alphas=alphas).fit(F, y)
    ours = rk.KernelRidge("precomputed", alphas=alphas).fit(F @ F.T, y)
    assert ours.alpha_ == theirs.alpha_
    assert_allclose(ours.loo_error_, -theirs.best_score_, rtol=1e-9)
    assert_allclose(ours.predict(F @ F.T), theirs.predict(F), atol=1e-10)


@pytest.mark.parametrize("factor", [1e-250, 1e250])
@pytest.mark.parametrize("solver", ["direct", "cg", "nystrom"])
def test_the_default_grid_follows_the_scale_of_the_kernel(solver, factor):
    X, y = twin.sample(40)
    K = KERNEL(X)
    plain = rk.KernelRidge("precomputed", solver=solver).fit(K, y)
    scaled = rk.KernelRidge("precomputed", solver=solver).fit(factor * K, y)
    assert_allclose(scaled.alpha_, factor * plain.alpha_, rtol=1e-12)
    assert_allclose(scaled.predict(factor * K), plain.predict(K), rtol=1e-7)
    assert_allclose(scaled.rkhs_norm_, plain.rkhs_norm_ / np.sqrt(factor), rtol=1e-6)


@pytest.mark.parametrize("solver", ["direct", "cg", "nystrom"])
def test_each_target_may_have_its_own_ridge(solver):
    X, y = twin.sample(30, 3)
    K, alphas = KERNEL(X), [0.01, 0.3, 5.0]
    model = rk.KernelRidge(KERNEL, alpha=alphas, solver=solver, tol=1e-12).fit(X, y)
    assert_array_equal(model.alpha_, alphas)
    for j, alpha in enumerate(alphas):
        coef, intercept = twin.fit(K, y[:, j], alpha, np.ones(30), True)
        assert_allclose(model.dual_coef_[:, j], coef, atol=1e-8)
        assert_allclose(model.intercept_[j], intercept, atol=1e-9)
        assert_allclose(model.rkhs_norm_[j], np.sqrt(coef @ K @ coef), rtol=1e-8)


@pytest.mark.parametrize("solver", ["direct", "cg", "nystrom"])
@pytest.mark.parametrize("kernel", [KERNEL, KERNEL.finite(3), KERNEL.finite(30)], ids=repr)
def test_whole_weights_repeat_samples_and_zero_removes_them(kernel, solver):
    X, y = twin.sample(30)
    counts = np.arange(30) % 3
    model = rk.KernelRidge(kernel, alpha=0.1, solver=solver, tol=1e-12)
    expected = model.fit(X.repeat(counts, axis=0), y.repeat(counts)).predict(X)
    assert_allclose(model.fit(X, y, counts).predict(X), expected, atol=1e-9)
    assert not model.dual_coef_[counts == 0].any()
    assert_allclose(kernel(X) @ model.dual_coef_ + model.intercept_, expected, atol=1e-9)


def test_a_huge_mean_costs_no_digits():
    X, y = twin.sample(30)
    y = np.round(y * 1024) / 1024  # So that adding the mean is exact.
    plain, shifted = rk.KernelRidge(KERNEL).fit(X, y), rk.KernelRidge(KERNEL).fit(X, y + 2.0**40)
    assert_allclose(shifted.dual_coef_, plain.dual_coef_, atol=1e-10)


@either_intercept
@pytest.mark.parametrize("solver", ["direct", "nystrom"])
def test_a_singular_matrix_gives_a_warning_and_least_squares(solver, fit_intercept):
    X, y = twin.sample(7)
    X[1] = X[0]
    with pytest.warns(LinAlgWarning, match="singular.*least-squares"):
        model = rk.KernelRidge(KERNEL, alpha=0, solver=solver, fit_intercept=fit_intercept).fit(
            X, y
        )
    assert_allclose(model.predict(X), [y[:2].mean(), y[:2].mean(), *y[2:]], atol=1e-9)


@either_intercept
def test_leave_one_out_on_a_singular_matrix_is_the_limit_of_small_ridges(fit_intercept):
    X, y = twin.sample(7)
    X[1] = X[0]
    with pytest.warns(LinAlgWarning):
        model = rk.KernelRidge(KERNEL, alpha=0, fit_intercept=fit_intercept).fit(X, y)
    limit = twin.loo_error(KERNEL(X), y, 1e-9, np.ones(7), fit_intercept, [0, 0, 2, 3, 4, 5, 6])
    assert_allclose(model.loo_error_, limit, rtol=1e-5)
    with pytest.raises(ValueError, match="not positive definite"):
        model.log_marginal_likelihood()


@either_intercept
def test_no_ridge_on_a_regular_matrix_interpolates_without_a_warning(fit_intercept):
    X, y = twin.sample(12)
    model = rk.KernelRidge(KERNEL, alpha=0, fit_intercept=fit_intercept).fit(X, y)
    assert_allclose(model.predict(X), y, atol=1e-10)
    expected = twin.loo_error(KERNEL(X), y, 0, np.ones(12), fit_intercept)
    assert_allclose(model.loo_error_, expected, rtol=1e-9)


@either_intercept
@pytest.mark.filterwarnings("ignore:.* is no kernel")
def test_an_indefinite_matrix_falls_back_from_cholesky(rng, fit_intercept):
    K = rng.standard_normal((8, 8))
    K, y, weights = K + K.T, rng.standard_normal(8), twin.uneven_weights(8)
    model = rk.KernelRidge("precomputed", alpha=0.1, fit_intercept=fit_intercept)
    coef, intercept = twin.fit(K, y, 0.1, weights, fit_intercept)
    assert_allclose(model.fit(K, y, weights).dual_coef_, coef, atol=1e-10)
    assert_allclose(model.intercept_, intercept, atol=1e-10)


def test_a_matrix_singular_to_rounding_is_not_trusted_to_cholesky():
    K = np.array([[1, 1], [1, 1 + 1e-15]])
    with pytest.warns(LinAlgWarning):
        model = rk.KernelRidge("precomputed", alpha=1e-30, fit_intercept=False).fit(K, [0, 1])
    assert_allclose(model.predict(K), 0.5)


def test_one_sample():
    X, y = twin.sample(3)
    model = rk.KernelRidge(KERNEL).fit(X[:1], y[:1])
    assert_allclose(model.predict(X), np.full(3, y[0]))
    assert model.loo_error_ == np.inf
    assert_allclose(
        rk.KernelRidge(KERNEL, alpha=1.0).fit(X[:1], y[:1]).predict(X), np.full(3, y[0])
    )
    model = rk.KernelRidge(KERNEL, fit_intercept=False).fit(X[:1], y[:1])
    assert_allclose(model.loo_error_, y[0] ** 2)


@pytest.mark.parametrize("n_classes", [2, 4])
def test_classifier_matches_scikit_learn_on_explicit_features(n_classes):
    X, y = twin.sample(60)
    labels = np.array(list("wxyz"))[np.argsort(np.argsort(y)) * n_classes // 60]
    finite, weights = KERNEL.finite(40), twin.uneven_weights(45)
    F = finite.features(X)
    theirs = RidgeClassifier(alpha=0.05).fit(F[:45], labels[:45], weights)
    ours = rk.KernelRidgeClassifier(finite, alpha=0.05).fit(X[:45], labels[:45], weights)
    assert_array_equal(ours.classes_, theirs.classes_)
    assert_allclose(ours.decision_function(X), theirs.decision_function(F), atol=1e-10)
    assert_array_equal(ours.predict(X), theirs.predict(F))


def test_too_large_a_direct_solve_is_refused_before_any_entry_is_computed(monkeypatch):
    X, y = twin.sample(100)
    model = rk.KernelRidge(twin.CountingKernel.fresh(), solver="direct")
    with monkeypatch.context() as patch:
        patch.setattr(memory, "available_bytes", lambda: 200_000)
        with pytest.raises(MemoryError, match=r'100 samples, needs 240 kB.*solver="cg"'):
            model.fit(X, y)
    monkeypatch.setattr(fitted, "LARGEST_EIGH", 99)
    with pytest.raises(MemoryError, match=r"LAPACK's limit of 99.*solver=\"cg\""):
        model.fit(X, y)
    assert twin.CountingKernel.shapes == []


def test_auto_turns_to_the_other_exact_solver(monkeypatch):
    X, y = twin.sample(100)
    model = rk.KernelRidge(KERNEL, alpha=0.1, rank=10)
    expected = model.fit(X, y).predict(X)
    with monkeypatch.context() as patch:
        patch.setattr(memory, "available_bytes", lambda: 200_000)
        assert model.fit(X, y).solver_ == "cg"
        patch.setattr(memory, "available_bytes", lambda: 70_000)
        with pytest.raises(MemoryError, match=r"80 kB.*cache_dir"):
            model.fit(X, y)
    monkeypatch.setattr(fitting, "_LARGEST_AUTO_DIRECT", 99)
    assert model.fit(X, y).solver_ == "cg"
    assert_allclose(model.predict(X), expected, atol=1e-7)

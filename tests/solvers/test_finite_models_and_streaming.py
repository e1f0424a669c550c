import numpy as np
import pytest
import ridge_twin as twin
from numpy.testing import assert_allclose
from scipy.linalg import LinAlgWarning

import rfkernels as rk
from rfkernels._estimators import fitting
from rfkernels._runtime import memory
from rfkernels._solvers import problem
from rfkernels._solvers.arrays import rounding_level

KERNEL = rk.AttentionKernel()
either_intercept = pytest.mark.parametrize("fit_intercept", [True, False])


@pytest.fixture
def small_blocks(monkeypatch):
    twin.use_small_blocks(monkeypatch)


@either_intercept
@pytest.mark.parametrize("kernel", [KERNEL.finite(6), rk.MLPKernel().finite(20)], ids=repr)
def test_the_primal_gives_everything_that_the_dual_does(small_blocks, kernel, fit_intercept):
    X, y = twin.sample(90, 2, noise=0.3)
    K, weights = kernel(X), twin.uneven_weights(90) * (np.arange(90) != 4)
    primal = rk.KernelRidge(kernel, fit_intercept=fit_intercept).fit(X, y, weights)
    dual = rk.KernelRidge("precomputed", fit_intercept=fit_intercept).fit(K, y, weights)
    assert (primal.solver_, dual.solver_) == ("primal", "direct")
    for name in ("alpha_", "dual_coef_", "intercept_", "loo_error_", "rkhs_norm_"):
        assert_allclose(getattr(primal, name), getattr(dual, name), rtol=1e-8, atol=1e-9)
    assert_allclose(primal.log_marginal_likelihood(), dual.log_marginal_likelihood(), rtol=1e-9)
    assert_allclose(primal.predict(X), dual.predict(K), atol=1e-9)


@either_intercept
def test_the_primal_without_a_ridge_is_least_squares(fit_intercept):
    X, y = twin.sample(60)
    kernel = KERNEL.finite(3)
    F = np.column_stack([kernel.features(X), np.full(60, float(fit_intercept))])
    with pytest.warns(LinAlgWarning):
        model = rk.KernelRidge(kernel, alpha=0, fit_intercept=fit_intercept).fit(X, y)
    expected = F @ np.linalg.lstsq(F, y, rcond=None)[0]
    assert_allclose(model.predict(X), expected, atol=1e-9)
    assert_allclose(kernel(X) @ model.dual_coef_ + model.intercept_, expected, atol=1e-8)


@pytest.mark.parametrize(("n", "expected"), [(21, "direct"), (22, "primal")])
def test_a_finite_model_solves_in_the_smaller_space(n, expected):
    assert rk.KernelRidge(KERNEL.finite(5)).fit(*twin.sample(n)).solver_ == expected


def test_the_primal_needs_no_room_for_the_dual(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 500_000)
    assert rk.KernelRidge(KERNEL.finite(5)).fit(*twin.sample(1000)).solver_ == "primal"


def test_a_very_wide_model_predicts_through_its_kernel(monkeypatch):
    X, y = twin.sample(20)
    model = rk.KernelRidge(KERNEL.finite(50))
    expected = model.fit(X, y).predict(X)
    assert model._fitted.solution.feature_coef.shape == (200, 1)
    monkeypatch.setattr(fitting, "_MOST_FEATURE_COEFS", 199)
    assert_allclose(model.fit(X, y).predict(X), expected, atol=1e-10)
    assert model._fitted.solution.feature_coef is None


def test_prediction_streams_bounded_blocks_against_a_side_prepared_once(small_blocks, monkeypatch):
    X, y = twin.sample(250, 2)
    model = rk.KernelRidge(twin.CountingKernel.fresh()).fit(X[:150], y[:150])
    expected = KERNEL(X[150:], X[:150]) @ model.dual_coef_ + model.intercept_
    prepared, prepare = [], model.kernel_.prepare
    monkeypatch.setattr(
        model.kernel_, "prepare", lambda X, *rest: prepared.append(len(X)) or prepare(X, *rest)
    )
    twin.CountingKernel.shapes.clear()
    assert_allclose(model.predict(X[150:]), expected, atol=1e-12)
    sizes = [rows * columns for rows, columns in twin.CountingKernel.shapes]
    assert (sum(sizes), prepared) == (150 * 100, [100])
    assert max(sizes) <= 1000


def test_a_sample_that_alone_fixes_a_weight_cannot_be_left_out():
    X, y = twin.sample(40)
    X[1:] = X[1 + np.arange(39) % 3]
    with pytest.warns(LinAlgWarning):
        model = rk.KernelRidge(KERNEL.finite(3), alpha=0).fit(X, y)
    assert (model.solver_, model.loo_error_) == ("primal", np.inf)


def test_the_default_grid_stays_above_rounding_for_any_number_of_samples():
    n = 10**6
    ones, scored = np.ones(n), np.ones(n, dtype=bool)
    posed = problem.Problem(np.zeros((n, 1)), ones, True, None, None, ones, None, scored)
    assert 1 < posed.candidates().min() / rounding_level(n) < 10

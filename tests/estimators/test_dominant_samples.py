"""A few very large samples must not spoil the fit of the others."""

import numpy as np
import pytest
from ridge_twin import bordered, loo_error
from scipy.stats import multivariate_normal
from sklearn.metrics import r2_score

import rfkernels as rk

CLEAN = rk.datasets.sphere_sequences(300, n_keys=4, d=4)
Y = (CLEAN[:, 1:, 0] ** 2).mean(axis=1)
TRAIN, TEST = slice(240), slice(240, None)
EXP, RELU = rk.ExpAttentionKernel(), rk.AttentionKernel()
CASES = [(EXP, 3), (EXP, 5.5), (RELU, 30), (RELU, 1e20), (rk.MLPKernel(), 1e8)]
SOLVERS = ["direct", "cg", "nystrom"]


def enlarged(factor, rows=7):
    X = CLEAN[TRAIN].copy()
    X[rows] *= factor
    return X


def scaled_solve(matrix, right):
    scale = np.sqrt(np.where(matrix.diagonal() > 0, matrix.diagonal(), 1))[:, None]
    return np.linalg.solve(matrix / scale / scale.T, right / scale) / scale


def dense_predictions(kernel, X, alpha, weights=1.0):
    system = bordered(kernel(X), alpha, weights * np.ones(len(X)), True)
    solution = scaled_solve(system, np.append(Y[TRAIN], 0)[:, None])[:, 0]
    return kernel(CLEAN[TEST], X) @ solution[:-1] + solution[-1]


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("kernel", "factor"), CASES, ids=str)
def test_a_given_ridge_gives_the_dense_solution(kernel, factor, solver):
    X = enlarged(factor)
    model = rk.KernelRidge(kernel, alpha=1e-3, solver=solver, tol=1e-10).fit(X, Y[TRAIN])
    expected = dense_predictions(kernel, X, 1e-3)
    np.testing.assert_allclose(model.predict(CLEAN[TEST]), expected, atol=1e-7)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("kernel", "factor"), CASES[:4], ids=str)
@pytest.mark.parametrize("rows", [7, [7, 8, 100, 239]], ids=["one", "four"])
def test_the_chosen_ridge_suits_the_others(kernel, factor, solver, rows):
    model = rk.KernelRidge(kernel, solver=solver)
    clean = model.fit(CLEAN[TRAIN], Y[TRAIN]).score(CLEAN[TEST], Y[TEST])
    model.fit(enlarged(factor, rows), Y[TRAIN])
    assert model.score(CLEAN[TEST], Y[TEST]) > clean - 0.02 > 0.9


@pytest.mark.parametrize("alpha", [1e-3, "auto"])
@pytest.mark.parametrize("factor", [30, 1e5])
def test_the_primal_solver_keeps_large_rows_apart(alpha, factor):
    kernel, X = RELU.finite(20), enlarged(factor)
    model = rk.KernelRidge(kernel, alpha=alpha).fit(X, Y[TRAIN])
    assert model.solver_ == "primal"
    expected = dense_predictions(kernel, X, model.alpha_)
    np.testing.assert_allclose(model.predict(CLEAN[TEST]), expected, atol=1e-7)
    assert r2_score(Y[TEST], expected) > 0.5


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("kernel", [RELU, RELU.finite(20)], ids=["exact", "finite"])
def test_one_huge_weight_leaves_the_others_their_say(kernel, solver):
    weights = np.ones(240)
    weights[7] = 1e18
    model = rk.KernelRidge(kernel, alpha=1e-3, solver=solver, tol=1e-10)
    model.fit(CLEAN[TRAIN], Y[TRAIN], sample_weight=weights)
    expected = dense_predictions(kernel, CLEAN[TRAIN], 1e-3, weights)
    np.testing.assert_allclose(model.predict(CLEAN[TEST]), expected, atol=1e-7)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_precomputed_matrix(solver):
    X = enlarged(3)
    model = rk.KernelRidge("precomputed", solver=solver).fit(EXP(X), Y[TRAIN])
    assert model.score(EXP(CLEAN[TEST], X), Y[TEST]) > 0.95


def test_error_bars_and_likelihood():
    X, alpha = enlarged(3), 1e-3
    model = rk.KernelRidge(EXP, alpha=alpha, fit_intercept=False).fit(X, Y[TRAIN])
    system, cross, y = EXP(X) + alpha * np.eye(240), EXP(X, CLEAN[TEST]), Y[TRAIN]
    amplitude = y @ scaled_solve(system, y[:, None])[:, 0] / 240
    variance = EXP.diag(CLEAN[TEST]) - np.sum(cross * scaled_solve(system, cross), axis=0)
    std = model.predict(CLEAN[TEST], return_std=True)[1]
    np.testing.assert_allclose(std, np.sqrt(amplitude * variance), rtol=1e-6)
    scale = np.sqrt(system.diagonal())
    density = multivariate_normal(cov=amplitude * system / scale / scale[:, None]).logpdf(y / scale)
    assert model.log_marginal_likelihood() == pytest.approx(density - np.log(scale).sum())


def test_classes():
    labels = np.where(np.median(Y) < Y, "high", "low")
    model = rk.KernelRidgeClassifier(EXP).fit(enlarged(3), labels[TRAIN])
    clean = rk.KernelRidgeClassifier(EXP).fit(CLEAN[TRAIN], labels[TRAIN])
    assert np.mean(model.predict(CLEAN[TEST]) == clean.predict(CLEAN[TEST])) > 0.95


def test_nystrom_features_still_span_the_others():
    features = rk.preprocessing.NystromFeatures(EXP, rank=240).fit(enlarged(3), Y[TRAIN])
    rest = features.transform(CLEAN[8:240])
    np.testing.assert_allclose(rest @ rest.T, EXP(CLEAN[8:240]), atol=1e-8)


def test_selection_prefers_the_kernel_that_fits_the_others():
    best = rk.select_kernel(rk.KernelRidge(), [rk.MLPKernel(), EXP], enlarged(3), Y[TRAIN])
    assert best.score(CLEAN[TEST], Y[TEST]) > 0.95


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("kernel", "factor"), [(RELU, 10), (EXP, 1.6)], ids=str)
@pytest.mark.parametrize("count", [30, 100])
def test_a_whole_batch_in_other_units(kernel, factor, count, solver):
    model = rk.KernelRidge(kernel, solver=solver)
    model.fit(enlarged(factor, slice(count)), Y[TRAIN])
    assert model.score(CLEAN[TEST], Y[TEST]) > 0.85


@pytest.mark.parametrize("solver", SOLVERS)
def test_tiny_weights_act_as_zero_ones(solver):
    trusted = np.arange(240) < 20
    y = np.where(trusted, CLEAN[TRAIN, 1:, 0].mean(axis=1), CLEAN[TRAIN, 0, 1])
    model = rk.KernelRidge(RELU, solver=solver)
    scores = [
        model.fit(CLEAN[TRAIN], y, np.where(trusted, 1, rest)).score(CLEAN, CLEAN[:, 1:, 0].mean(1))
        for rest in (0, 1e-5)
    ]
    assert scores[1] > scores[0] - 0.1 > 0.5


@pytest.mark.parametrize(
    ("solver", "alpha"),
    [*((solver, 0.1) for solver in SOLVERS), ("direct", "auto"), ("cg", "auto")],
)
@pytest.mark.parametrize(
    "weights",
    [np.where(np.arange(240) < 100, 1, 1e-30), 0.8 ** np.arange(240)],
    ids=["most tiny", "decaying"],
)
def test_most_weights_far_below_the_ridge(weights, alpha, solver):
    model = rk.KernelRidge(RELU, alpha=alpha, solver=solver, tol=1e-10)
    model.fit(CLEAN[TRAIN], Y[TRAIN], weights)
    expected = dense_predictions(RELU, CLEAN[TRAIN], model.alpha_, weights)
    np.testing.assert_allclose(model.predict(CLEAN[TEST]), expected, atol=1e-6)


def test_a_kernel_that_predicts_its_dominant_samples_is_not_passed_over():
    X = CLEAN[TRAIN].copy()
    X[:3, 1:] *= 12
    y, kernels = (
        X[:, 1:, 0].mean(axis=1) * np.abs(X[:, 1:]).mean(axis=(1, 2)),
        [RELU.readout(), RELU],
    )
    best = rk.select_kernel(rk.KernelRidge(), kernels, X, y)
    assert repr(best.kernel_) == repr(RELU)


@pytest.mark.parametrize("factor", [3, 30, 1000])
@pytest.mark.parametrize("kernel", [RELU, RELU.finite(8)], ids=["direct", "primal"])
def test_the_reported_error_counts_every_sample_in_full(kernel, factor):
    X, y = enlarged(factor, [7, 8])[:60], Y[:60]
    model = rk.KernelRidge(kernel).fit(X, y)
    expected = loo_error(kernel(X), y, model.alpha_, np.ones(60), True, solve=scaled_solve)
    assert model.loo_error_ == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("solver", SOLVERS)
def test_one_huge_weight_does_not_choose_the_ridge(solver):
    weights = np.where(np.arange(240) == 7, 1e12, 1)
    model = rk.KernelRidge(RELU, solver=solver).fit(CLEAN[TRAIN], Y[TRAIN], weights)
    assert model.score(CLEAN[TEST], Y[TEST]) > 0.98

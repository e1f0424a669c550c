"""`kernel=None`, which chooses how the layer sees the tokens, and the errors that a fit reports."""

import numpy as np
import pandas as pd
import pytest
import ridge_twin as twin
from probes import small_cluster
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline

import rfkernels as rk
from rfkernels._estimators import search
from rfkernels.preprocessing import PositionalEncoding, StandardTokens

A = rk.datasets.sphere_sequences(500, n_keys=4, d=4)
Y = (A[:, 1:, 0] ** 2).mean(axis=1)
Y = (Y - Y.mean()) / Y.std()
NOISE = np.random.default_rng(1).normal(size=500)
ORDER = A[:, 1, 0] - A[:, 4, 0]
TRAIN, TEST = slice(250), slice(250, None)
RELU = rk.AttentionKernel()


def score(X, y, **params):
    return rk.KernelRidge(**params).fit(X[TRAIN], y[TRAIN]).score(X[TEST], y[TEST])


@pytest.fixture(scope="module")
def ordered():
    return rk.KernelRidge().fit(100 * A[TRAIN] + 7, ORDER[TRAIN])


@pytest.mark.parametrize(
    "y", [pytest.param(Y, marks=pytest.mark.slow), Y + NOISE], ids=["clean", "noisy"]
)
@pytest.mark.parametrize(
    "X", [A * 100, A * 1e-4, A + 100, A * [1e-3, 1, 1e3, 1], A * 1e150], ids=range(5)
)
def test_the_units_do_not_matter(X, y):
    assert score(X, y) == pytest.approx(score(A, y, kernel=RELU), abs=0.02)


@pytest.mark.parametrize("y", [Y, Y + NOISE, NOISE, np.ones(500)], ids=range(4))
def test_within_the_noise_the_tokens_stay_as_given(y):
    model, plain = (rk.KernelRidge(kernel).fit(A[TRAIN], y[TRAIN]) for kernel in (None, RELU))
    assert repr(model.kernel_) == repr(RELU)
    assert np.array_equal(model.dual_coef_, plain.dual_coef_)


def test_order_is_seen(ordered):
    assert (
        ordered.score(100 * A[TEST] + 7, ORDER[TEST]) > 0.95 > 0.05 > score(A, ORDER, kernel=RELU)
    )


def test_a_bag_has_the_mean_as_its_query():
    X = rk.datasets.sphere_sequences(500, n_keys=4, d=8)
    y = (X[..., 0] * X[..., 1]).mean(axis=1)
    assert score(X, y) > score(X, y, kernel=rk.AttentionKernel(query="mean")) - 0.01 > 0.95


def test_a_spread_of_sizes():
    X = A * np.exp(NOISE)[:, None, None]
    model = rk.KernelRidge().fit(X[TRAIN], Y[TRAIN])
    error = np.mean((model.predict(X[TEST]) - Y[TEST]) ** 2)
    assert error / 1.5 < model.loo_error_ < 1.5 * error < 0.02


@pytest.mark.parametrize("factor", [30, 1e20])
def test_one_sequence_in_other_units(factor):
    X = 100 * A
    X[7] *= factor
    model = rk.KernelRidge().fit(X[TRAIN], Y[TRAIN])
    assert model.score(X[TEST], Y[TEST]) > 0.98
    assert model.loo_error_ < 0.02


def test_the_chosen_kernel_is_that_of_the_transformers(ordered):
    chosen, X = ordered.kernel_, 100 * A + 7
    assert (chosen.tokens, chosen.positions) == ("standardised", 1)
    steps = make_pipeline(StandardTokens(length=1), PositionalEncoding(longest_wavelength=10))
    seen = steps.fit(X[TRAIN]).transform(X)
    np.testing.assert_allclose(chosen(X[TEST], X[TRAIN]), chosen.kernel(seen[TEST], seen[TRAIN]))
    np.testing.assert_allclose(chosen.ntk()(X[:9]), chosen.kernel.ntk()(seen[:9]))
    np.testing.assert_allclose(chosen.finite(5)(X[:9]), chosen.kernel.finite(5)(seen[:9]))
    dual = chosen(X[TEST], X[TRAIN]) @ ordered.dual_coef_ + ordered.intercept_
    np.testing.assert_allclose(dual, ordered.predict(X[TEST]), atol=1e-7)
    with pytest.raises(ValueError, match="d=2, but the kernel has d=4"):
        chosen(X[..., :2])


@pytest.mark.parametrize("change", [lambda k: k, lambda k: k.ntk(), lambda k: 2 * k + k.finite(3)])
def test_shares_add_up(ordered, change):
    X = 100 * A + 7
    model = rk.KernelRidge(change(ordered.kernel_), alpha=0.01).fit(X[:40], ORDER[:40])
    shares = np.sum(model.explain(X[40:45]), axis=1)
    np.testing.assert_allclose(shares + model.intercept_, model.predict(X[40:45]), atol=1e-8)


def test_it_is_saved_with_its_errors(ordered, tmp_path):
    ordered.save(tmp_path / "model.npz")
    loaded = rk.load(tmp_path / "model.npz")
    assert np.array_equal(loaded.predict(A, True), ordered.predict(A, True))
    assert loaded.loo_standard_error_ == ordered.loo_standard_error_ > 0
    assert loaded.baseline_error_ == ordered.baseline_error_ > 0


def test_the_chosen_kernel_matches_columns_by_name():
    frames = [pd.DataFrame(x * [1e3, 1, 1, 1], columns=[*"abcd"]) for x in A[:60]]
    kernel = rk.KernelRidge().fit(frames, Y[:60]).kernel_
    np.testing.assert_allclose(
        kernel([f[[*"dcba"]] for f in frames[:5]], frames), kernel(frames)[:5]
    )


@pytest.mark.parametrize("solver", ["direct", "cg", "nystrom"])
def test_it_chooses_on_a_subset_and_fits_everything(solver, monkeypatch, tmp_path):
    for name, value in {"_FIRST_ROUND": 60, "_LEAST_ENTRIES": 6e4, "_MOST_ENTRIES": 6e4}.items():
        monkeypatch.setattr(search, name, value)
    folder = tmp_path if solver == "cg" else None
    assert score(100 * A, ORDER, solver=solver, cache_dir=folder) > 0.95


@pytest.mark.slow
def test_on_a_cluster():
    with small_cluster() as client:
        assert score(100 * A, ORDER, client=client) > 0.95


def test_a_kernel_that_overflows_outside_the_subset_gives_way(monkeypatch):
    monkeypatch.setattr(search, "_sample_order", lambda task: np.arange(100))
    monkeypatch.setattr(search, "_FIRST_ROUND", 100)
    X = A.copy()
    X[200] *= 1e100
    assert score(X, Y) > 0.98


@pytest.mark.parametrize("kernel", [None, pytest.param("auto", marks=pytest.mark.slow)])
def test_the_future_does_not_leak(kernel, rng):
    X = rng.normal(size=(40, 7, 2))
    model = rk.KernelRidge(kernel).fit(rk.PerToken(X[:, :-1]), X[:, 1:, 0])
    assert model.kernel_.traits.causal
    assert model.loo_error_ > 0.95 * model.baseline_error_


def test_single_tokens():
    ragged = [*A[:80], A[80, :1]]
    assert rk.KernelRidge().fit(ragged, Y[:81]).kernel_.traits.query == "mean"
    with pytest.raises(ValueError, match="swap"):
        rk.KernelRidge().fit(A[:80, :1], Y[:80])


@pytest.mark.parametrize(
    "kernel", [pytest.param(None, marks=pytest.mark.slow), RELU, RELU.finite(40)], ids=repr
)
@pytest.mark.parametrize("solver", ["direct", "cg", "nystrom"])
def test_each_target_has_its_own_ridge(kernel, solver):
    y = np.column_stack([Y, 100 * NOISE])
    model = rk.KernelRidge(kernel, solver=solver).fit(A[TRAIN], y[TRAIN])
    alone = [rk.KernelRidge(model.kernel_, solver=solver).fit(A[TRAIN], t) for t in y[TRAIN].T]
    assert model.alpha_.tolist() == [each.alpha_ for each in alone]
    first = r2_score(Y[TEST], model.predict(A[TEST])[:, 0])
    assert first == pytest.approx(alone[0].score(A[TEST], Y[TEST]), abs=1e-3)
    assert first > 0.8


@pytest.mark.parametrize(
    "groups", [np.arange(60), np.arange(60) ** 2 // 400], ids=["none", "uneven"]
)
def test_the_standard_error_is_the_jackknifes(groups):
    (X, y), weights = twin.sample(60), twin.uneven_weights(60)
    model = rk.KernelRidge(RELU, alpha=0.1).fit(X, y, weights, groups)
    squares = twin.left_out(RELU(X), y, 0.1, weights, True, groups) ** 2
    means = np.array([np.average(squares, weights=weights * (groups != g)) for g in set(groups)])
    variance = (len(means) - 1) * np.mean((means - model.loo_error_) ** 2)
    assert model.loo_standard_error_ == pytest.approx(variance**0.5)
    constant = twin.loo_error(np.zeros((60, 60)), y, 1, weights, True, groups)
    assert model.baseline_error_ == pytest.approx(constant)


@pytest.mark.parametrize("solver", ["direct", "cg", "nystrom"])
def test_every_solver_reports_an_error_near_the_test_error(solver):
    y = Y + NOISE
    model = rk.KernelRidge(RELU, solver=solver).fit(A[TRAIN], y[TRAIN])
    error = np.mean((model.predict(A[TEST]) - y[TEST]) ** 2)
    assert abs((model.loo_error_ or model.holdout_error_) - error) < 3 * model.loo_standard_error_
    assert model.loo_standard_error_ < error / 3 < model.baseline_error_ / 3


@pytest.mark.parametrize("kernel", [RELU, RELU.finite(40)], ids=["direct", "primal"])
def test_intervals_with_noise_cover_new_observations(kernel):
    y = Y + NOISE / 2
    model = rk.KernelRidge(kernel).fit(A[TRAIN], y[TRAIN], np.full(250, 7.0))
    values, std = model.predict(A[TEST], return_std=True, noise=True)
    assert 0.9 < np.mean(np.abs(values - y[TEST]) < 1.96 * std) < 0.99
    plain, noisy = (model.predict(A[TEST], return_cov=True, noise=on)[1] for on in (False, True))
    np.testing.assert_allclose(noisy - plain, np.diag(std**2 - plain.diagonal()), atol=1e-10)
    with pytest.raises(ValueError, match="noise needs"):
        model.predict(A[TEST], noise=True)


def test_a_preferred_kernel_that_fails_on_one_block_of_a_series_is_not_kept():
    series = 100 + np.cumsum(np.random.default_rng(2).normal(size=312))
    X = rk.preprocessing.SlidingWindows(12).transform(series[:-1])
    model = rk.KernelRidge().fit(X, series[12:])
    assert model.loo_error_ < 2 * min(each.error for each in model.candidates_)

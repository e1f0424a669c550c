import threading
import tracemalloc

import numpy as np
import pytest
import ridge_twin as twin
import scipy.sparse.linalg
from numpy.testing import assert_allclose, assert_array_equal
from probes import watched
from scipy.linalg import LinAlgWarning
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge

import rfkernels as rk
from rfkernels._base import parts
from rfkernels._gram import local as cache
from rfkernels._io.files import locked
from rfkernels._runtime import memory
from rfkernels._solvers import cg, nystrom, problem
from rfkernels._solvers.nystrom import pivoted_cholesky
from rfkernels._solvers.operator import MatrixOperator
from rfkernels.preprocessing import NystromFeatures

KERNEL = rk.AttentionKernel()
either_intercept = pytest.mark.parametrize("fit_intercept", [True, False])


@pytest.fixture
def small_blocks(monkeypatch):
    twin.use_small_blocks(monkeypatch)


def factor(K, rank, seed, weights=None):
    weights = np.ones(len(K)) if weights is None else weights
    rows, rng = np.arange(len(K)), np.random.RandomState(seed)
    return pivoted_cholesky(MatrixOperator(K), rows, K.diagonal().copy(), weights, rank, rng)


def landmarks_of(model):
    return np.flatnonzero(model.dual_coef_.reshape(len(model.dual_coef_), -1)[:, 0])


def test_pivoted_cholesky_is_the_nystrom_approximation_on_its_pivots():
    K = KERNEL(twin.sample(400)[0])
    low_rank = factor(K, 250, seed=0)
    S = low_rank.pivots
    expected = K[:, S] @ np.linalg.solve(K[np.ix_(S, S)], K[S])
    assert len(set(S)) == 250
    assert_allclose(low_rank.factor @ low_rank.factor.T, expected, atol=1e-11)
    assert_allclose(low_rank.unexplained, (K - expected).diagonal(), atol=1e-11)


def test_pivoted_cholesky_stops_at_the_rank_of_the_matrix(rng):
    F = rng.standard_normal((60, 5)) * np.logspace(-3, 3, 60)[:, np.newaxis]
    assert factor(F @ F.T, 40, seed=0).factor.shape == (60, 5)


@pytest.mark.slow
def test_blocks_of_pivots_have_the_distribution_of_one_at_a_time():
    F = np.array([[1, 0, 0], [0.9, 0.3, 0], [0.3, 0.3, 0.5]])
    K, weights, trials = F @ F.T, np.array([1.0, 2.0, 1.5]), 1500
    first = weights * K.diagonal()
    second = weights * (K.diagonal() - K**2 / K.diagonal()[:, np.newaxis]).clip(0)
    expected = first[:, np.newaxis] / first.sum() * second / second.sum(axis=1, keepdims=True)
    counts = np.zeros((3, 3))
    for seed in range(trials):
        counts[tuple(factor(K, 2, seed, weights).pivots)] += 1
    assert (np.abs(counts / trials - expected) <= 4 * np.sqrt(expected / trials)).all()


@either_intercept
def test_cg_gives_the_exact_solution_and_its_true_residual(small_blocks, fit_intercept):
    X, y = twin.sample(150)
    K, weights = KERNEL(X), twin.uneven_weights(150)
    model = rk.KernelRidge(KERNEL, alpha=1e-3, solver="cg", rank=20, fit_intercept=fit_intercept)
    coef, intercept = twin.fit(K, y, 1e-3, weights, fit_intercept)
    model.set_params(tol=1e-11).fit(X, y, weights)
    assert_allclose(model.predict(X), K @ coef + intercept, atol=1e-9)
    assert_allclose(model.rkhs_norm_, np.sqrt(coef @ K @ coef), rtol=1e-8)
    assert model.loo_error_ is model.holdout_error_ is None

    a = model.set_params(tol=1e-3).fit(X, y, weights).dual_coef_
    misfit = y - model.intercept_ - K @ a - 1e-3 * a / weights
    centred = y - fit_intercept * np.average(y, weights=weights)
    assert_allclose(model.residual_**2, (weights @ misfit**2) / (weights @ centred**2), rtol=1e-6)
    assert 1e-5 < model.residual_ <= 1e-3


def test_the_preconditioner_cuts_the_iterations():
    X, y = twin.sample(400)
    K, weights = KERNEL(X), twin.uneven_weights(400)
    counts = [
        rk.KernelRidge("precomputed", alpha=1e-3, solver="cg", rank=rank).fit(K, y, weights).n_iter_
        for rank in (1, 150, 400)
    ]
    assert counts[0] > 5 * counts[1]
    assert counts[2] <= 2


def test_cg_evaluates_one_triangle_once_even_while_choosing_the_ridge():
    X, y = twin.sample(120)
    rk.KernelRidge(twin.CountingKernel.fresh(), solver="cg").fit(X, y)
    assert twin.CountingKernel.shapes == [(120, None)]


def test_cg_warns_when_it_runs_out_of_iterations():
    X, y = twin.sample(100)
    with pytest.warns(ConvergenceWarning, match="after 3 iterations.*Raise max_iter"):
        model = rk.KernelRidge(KERNEL, alpha=1e-4, solver="cg", rank=2, max_iter=3).fit(X, y)
    assert model.n_iter_ == 3
    assert model.residual_ > 1e-8


@pytest.mark.filterwarnings("ignore:.* is no kernel")
def test_cg_gives_up_early_on_what_it_cannot_reach(rng):
    X, y = twin.sample(50)
    K = rng.standard_normal((50, 50))
    for matrix, tol in [(KERNEL(X), 1e-30), (K + K.T, 1e-8)]:
        model = rk.KernelRidge("precomputed", alpha=0.01, solver="cg", tol=tol)
        with pytest.warns(ConvergenceWarning, match="stopped falling"):
            model.fit(matrix, y)
        assert np.isfinite(model.predict(matrix)).all()


@either_intercept
@pytest.mark.parametrize(("n", "rank"), [(7, None), (7, 2), (60, 10)])
def test_cg_on_a_singular_matrix_warns_and_approaches_least_squares(n, rank, fit_intercept):
    X, y = twin.sample(n)
    X[1] = X[0]
    model = rk.KernelRidge(KERNEL, alpha=0, solver="cg", rank=rank, fit_intercept=fit_intercept)
    with pytest.warns(LinAlgWarning, match="singular.*least-squares"):
        model.fit(X, y)
    # The stand-in ridge of 1e-8 moves the fit by about that over the least eigenvalue.
    assert_allclose(model.predict(X), [y[:2].mean(), y[:2].mean(), *y[2:]], atol=1e-5)


@pytest.mark.parametrize("solver", ["direct", "cg", "nystrom"])
def test_a_constant_target_needs_no_coefficients(solver):
    X, y = twin.sample(30, 2)
    y[:, 1] = 4
    model = rk.KernelRidge(KERNEL, solver=solver).fit(X, y)
    assert_array_equal(model.predict(X)[:, 1], 4)
    assert model.rkhs_norm_[0] > model.rkhs_norm_[1] == 0


@either_intercept
@pytest.mark.parametrize("noise", [0.0, 0.3])
@pytest.mark.parametrize("solver", ["cg", "nystrom"])
def test_the_hold_out_picks_the_ridge_that_refits_pick(monkeypatch, solver, noise, fit_intercept):
    X, y = twin.sample(80, 2, noise=noise)
    K, weights = KERNEL(X), twin.uneven_weights(80)
    drawn, module = [], cg if solver == "cg" else nystrom
    monkeypatch.setattr(
        module, "hold_out", lambda *a: drawn.append(problem.hold_out(*a)) or drawn[0].copy()
    )
    alphas = np.logspace(-3, 7, 21)
    model = rk.KernelRidge(KERNEL, solver=solver, alphas=alphas, fit_intercept=fit_intercept)
    model.fit(X, y, weights)

    held = drawn[0] > 0
    assert held.sum() == 16

    def error(alpha, y):
        a, b = twin.fit(K[~held][:, ~held], y[~held], alpha, weights[~held], fit_intercept)
        return np.average((y[held] - K[held][:, ~held] @ a - b) ** 2, weights=weights[held])

    errors = np.array([[error(alpha, column) for column in y.T] for alpha in alphas])
    assert np.array_equal(model.alpha_, alphas[errors.argmin(axis=0)])
    assert_allclose(model.holdout_error_, errors.min(axis=0).mean(), rtol=1e-3)
    a, b = twin.fit(K, y[:, 1], model.alpha_[1], weights, fit_intercept)
    assert_allclose(model.predict(X)[:, 1], K @ a + b, atol=1e-7)


def test_the_search_of_cg_goes_down_and_stops_once_the_error_has_risen(monkeypatch):
    X, y = twin.sample(100, noise=1.0)
    tried, solve = [], cg._System.solve
    monkeypatch.setattr(cg._System, "solve", lambda *args: tried.append(args[2]) or solve(*args))
    alphas = np.logspace(-7, 2, 13)
    model = rk.KernelRidge(KERNEL, solver="cg", alphas=alphas).fit(X, y)
    assert [list(batch) for batch in tried] == [list(alphas[:-10:-1]), [model.alpha_]]


def test_the_preconditioner_allows_for_what_its_factor_leaves_out():
    X = rk.datasets.sphere_sequences(400, 8, 16)
    K, y = KERNEL(X), X[:, 1, 0]
    model = rk.KernelRidge("precomputed", alpha=1e-8, solver="cg", rank=100).fit(K, y)
    centred = K - K.mean(axis=0) - K.mean(axis=1, keepdims=True) + K.mean()
    plain = []
    scipy.sparse.linalg.cg(centred, y - y.mean(), atol=0, callback=plain.append)
    assert model.n_iter_ < 1.5 * len(plain)  # SciPy stops at 1e-5, three digits sooner.


@pytest.mark.parametrize("seed", range(8))
def test_cg_when_the_targets_outside_the_hold_out_are_constant(seed):
    X = twin.sample(3)[0][[0, 0, 1]]
    y = [0.06563745, 0.06563745, -0.06652036]
    model = rk.KernelRidge(KERNEL, solver="cg", random_state=seed).fit(X, y)
    a, b = twin.fit(KERNEL(X), y, model.alpha_, np.ones(3), True)
    assert_allclose(model.predict(X), KERNEL(X) @ a + b, atol=1e-8)
    constant = rk.KernelRidge(KERNEL, solver="cg", random_state=seed)
    constant.fit(X, np.full(3, 0.1 + seed), twin.uneven_weights(3))
    assert constant.residual_ == 0


def test_cache_dir_keeps_one_file_for_each_data_and_kernel(tmp_path, monkeypatch):
    X, y = twin.sample(60)
    model = rk.KernelRidge(KERNEL, alpha=0.01, cache_dir=tmp_path / "new" / "folder")
    in_memory = rk.KernelRidge(KERNEL, alpha=0.01, solver="cg").fit(X, y)
    assert_allclose(model.fit(X, y).dual_coef_, in_memory.dual_coef_, atol=1e-10)
    (file,) = model.cache_dir.iterdir()
    assert_array_equal(np.load(file), KERNEL(X))

    with monkeypatch.context() as patch:
        patch.setattr(cache, "write_gram", None)
        assert model.set_params(alpha=0.5).fit(X, -y).solver_ == "cg"
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.warns(UserWarning, match="damaged"):
        model.fit(X, y)
    assert_array_equal(np.load(file), KERNEL(X))
    model.fit(X[::-1], y)
    model.set_params(kernel=rk.AttentionKernel(offset=0.5)).fit(X, y)
    assert len(list(model.cache_dir.iterdir())) == 3


def test_a_fit_waits_for_another_that_is_writing_the_same_file(tmp_path, monkeypatch):
    X, y = twin.sample(30)
    writing, turned_away = threading.Event(), threading.Event()

    def slow_block(*args):
        writing.set()
        assert turned_away.wait(60)

    kernel = watched(rk.AttentionKernel(), on_block=slow_block)
    first, second = (rk.KernelRidge(kernel, alpha=0.1, cache_dir=tmp_path) for _ in range(2))
    thread = threading.Thread(target=first.fit, args=(X, y))
    thread.start()
    assert writing.wait(60)
    monkeypatch.setattr(cache, "locked", lambda *a, **k: turned_away.set() or locked(*a, **k))
    second.fit(X, y)
    assert len(list(tmp_path.iterdir())) == 1
    thread.join()
    assert_array_equal(first.dual_coef_, second.dual_coef_)


def test_a_precomputed_memory_map_is_solved_where_it_is(tmp_path, small_blocks):
    X, y = twin.sample(1000)
    K = KERNEL(X, dtype=np.float32, out=tmp_path / "gram.npy")
    model = rk.KernelRidge("precomputed", alpha=1.0, solver="cg", rank=30, tol=1e-6)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parts, "_BLOCK_ENTRIES", 2**16)
        tracemalloc.start()
        predictions = model.fit(K, y).predict(K)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < K.nbytes / 2
    assert_allclose(predictions, rk.KernelRidge(KERNEL, alpha=1.0).fit(X, y).predict(X), atol=1e-4)


@either_intercept
@pytest.mark.parametrize("n", [90, 300], ids=["whole", "subsample"])
@pytest.mark.parametrize("ridge", [{"alpha": 0.02}, {"alphas": [0.02, 1e6]}], ids=["fixed", "auto"])
def test_nystrom_is_ridge_in_the_span_of_its_landmarks(small_blocks, ridge, n, fit_intercept):
    X, y = twin.sample(n, 2)
    K, weights = KERNEL(X), twin.uneven_weights(n)
    model = rk.KernelRidge(KERNEL, solver="nystrom", rank=20, fit_intercept=fit_intercept, **ridge)
    S = landmarks_of(model.fit(X, y, weights))
    values, vectors = np.linalg.eigh(K[np.ix_(S, S)])
    F = K[:, S] @ vectors / np.sqrt(values)
    theirs = Ridge(0.02, fit_intercept=fit_intercept).fit(F, y, weights)
    assert len(S) == 20
    assert_allclose(model.predict(X), theirs.predict(F), atol=1e-10)
    assert_allclose(model.rkhs_norm_, np.linalg.norm(theirs.coef_, axis=1), rtol=1e-9)
    kept = weights @ (F**2).sum(axis=1) / (weights @ K.diagonal())
    assert_allclose(model.trace_left_out_, 1 - kept, rtol=1e-9)

    precomputed = rk.KernelRidge(**model.get_params(deep=False) | {"kernel": "precomputed"})
    assert_allclose(precomputed.fit(K, y, weights).predict(K), theirs.predict(F), atol=1e-10)


def test_nystrom_evaluates_each_landmark_column_once_in_bounded_blocks(small_blocks):
    X, y = twin.sample(900)
    rk.KernelRidge(twin.CountingKernel.fresh(), solver="nystrom", rank=20).fit(X, y)
    blocks = [rows * columns for rows, columns in twin.CountingKernel.shapes if columns]
    assert sum(blocks) == 900 * 20
    assert max(blocks) <= 2000


def test_nystrom_survives_an_ill_conditioned_kernel(small_blocks):
    t = np.linspace(0, 1, 500)
    K, y = np.exp(-((t - t[:, np.newaxis]) ** 2) / 0.1), np.sin(7 * t)
    model = rk.KernelRidge("precomputed", alpha=1e-6, solver="nystrom", rank=30).fit(K, y)
    a, b = twin.fit(K, y, 1e-6, np.ones(500), True)
    assert len(landmarks_of(model)) < 25
    assert_allclose(model.predict(K), K @ a + b, atol=1e-6)


@pytest.mark.parametrize("n", [90, 600], ids=["whole", "subsample"])
def test_nystrom_features_are_those_of_the_solver(small_blocks, n):
    X, y = twin.sample(n)
    transformer = NystromFeatures(rank=20, random_state=3)
    F = transformer.fit_transform(X)
    model = rk.KernelRidge(KERNEL, alpha=0.1, solver="nystrom", rank=20, random_state=3).fit(X, y)
    assert_array_equal(np.sort(transformer.landmarks_), landmarks_of(model))
    assert_allclose(transformer.transform(X), F, atol=1e-12)
    assert_allclose(
        F @ F[transformer.landmarks_].T, KERNEL(X, X[transformer.landmarks_]), atol=1e-12
    )
    assert_allclose(Ridge(0.1).fit(F, y).predict(F), model.predict(X), atol=1e-10)
    # On a subsample of 100 the estimate has a standard error of about 7%.
    tolerance = 1e-9 if n == 90 else 0.2
    assert_allclose(transformer.trace_left_out_, model.trace_left_out_, rtol=tolerance)
    assert set(NystromFeatures(rank=20).fit(X).landmarks_) != set(transformer.landmarks_)


@pytest.mark.parametrize("solver", ["cg", "nystrom"])
def test_too_high_a_rank_is_refused(monkeypatch, solver):
    X, y = twin.sample(200)
    monkeypatch.setattr(memory, "available_bytes", lambda: 500_000)
    with pytest.raises(MemoryError, match="Lower rank"):
        rk.KernelRidge(KERNEL, solver=solver, rank=150).fit(X, y)

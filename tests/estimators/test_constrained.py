import itertools
import pickle

import numpy as np
import pytest
from scipy import optimize, special
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import check_estimator

import rfkernels as rk
from rfkernels._kernels.sampling import layer
from rfkernels._runtime import memory
from rfkernels._solvers.constrained import Balls

WIDTH = 4
LOSSES = {"absolute": np.abs, "huber": lambda residuals: special.huber(1.0, residuals)}


@pytest.fixture
def data(rng):
    X = rk.datasets.sphere_sequences(24, n_keys=3, d=2)
    return X, 3 * X[:, 1:, 0].mean(axis=1) * X[:, 0, 1] + rng.standard_normal(24)


def make(**changes):
    settings = {"finite": rk.AttentionKernel().finite(WIDTH), "k1": 3.0, "k2": 12.0}
    return rk.ConstrainedRegressor(**settings | changes)


def head_outputs(model, X):
    return model.finite.features(X) * np.sqrt(model.finite.width)


def used_shares(model):
    norms = np.linalg.norm(model.values_, axis=1)
    return np.array([norms.sum() / model.k1, len(norms) * (norms @ norms) / model.k2])


def slsqp_minimum(A, y, k1, k2, loss):
    """The same problem with slack variables: t_m ≥ |v_m|, and s_j ≥ |r_j| or a Huber split."""
    count = A.shape[1]

    def split(x):
        return x[:count].reshape(WIDTH, -1), x[count : count + WIDTH], x[count + WIDTH :]

    def objective(x):
        v, _, s = split(x)
        return s.mean() if loss == "absolute" else LOSSES[loss](A @ v.ravel() - y).mean()

    def constraints(x):
        v, t, s = split(x)
        residuals = A @ v.ravel() - y
        cones = t - np.sqrt(np.sum(v**2, axis=1) + 1e-18)
        return np.r_[s - residuals, s + residuals, cones, k1 - t.sum(), k2 / WIDTH - np.sum(v**2)]

    start = np.r_[np.full(count, 0.01), np.full(WIDTH, 0.05), np.abs(y) + 1]
    found = optimize.minimize(
        objective,
        start,
        method="SLSQP",
        constraints={"type": "ineq", "fun": constraints},
        options={"maxiter": 300, "ftol": 1e-11},
    )
    assert constraints(found.x).min() > -1e-6
    return found.fun


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    ("k1", "k2", "active"),
    [
        (8.0, 1e3, [True, False]),
        (1e2, 12.0, [False, True]),
        (1.0, 1.4, [True, True]),
        (1e3, 1e6, [False, False]),
    ],
)
@pytest.mark.slow
def test_matches_a_general_purpose_optimiser(data, loss, k1, k2, active):
    X, y = data
    model = make(k1=k1, k2=k2, loss=loss, tol=1e-9).fit(X, y)
    expected = slsqp_minimum(head_outputs(model, X), y, k1, k2, loss)
    assert LOSSES[loss](model.predict(X) - y).mean() == pytest.approx(expected, abs=1e-6)
    assert model.loss_ == pytest.approx(expected, abs=1e-6)
    assert used_shares(model).max() <= 1 + 1e-14
    assert (used_shares(model) > 1 - 1e-4).tolist() == active


def test_matches_linear_programming_when_heads_are_scalars(data):
    X, y = data
    model = make(finite=rk.MLPKernel().finite(40), k1=6.0, k2=1e9, tol=1e-9).fit(X, y)
    A, eye = head_outputs(model, X), np.eye(len(y))
    found = optimize.linprog(
        np.r_[np.zeros(80), np.full(48, 1 / 24)],
        A_ub=[np.r_[np.ones(80), np.zeros(48)]],
        b_ub=[6.0],
        A_eq=np.c_[A, -A, eye, -eye],
        b_eq=y,
    )
    assert model.values_.shape == (40, 1)
    assert model.loss_ == pytest.approx(found.fun, abs=1e-8)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("max_iter", [1, 7, 30])
def test_stopping_early_warns_and_bounds_the_error(data, loss, max_iter):
    least = make(loss=loss, tol=1e-11).fit(*data).loss_
    with pytest.warns(ConvergenceWarning, match=f"{max_iter} iterations.*Raise max_iter"):
        model = make(loss=loss, max_iter=max_iter, tol=1e-11).fit(*data)
    assert model.n_iter_ == max_iter
    assert 0 < model.loss_ - least <= model.duality_gap_
    assert used_shares(model).max() <= 1 + 1e-14


def test_the_last_iteration_is_not_wasted(data):
    with pytest.warns(ConvergenceWarning):
        model = make(max_iter=7).fit(*data)
    assert model.loss_ < np.abs(data[1]).mean()


def test_tol_is_relative_to_the_loss_of_zero(data):
    X, y = data
    loose, tight = (make(tol=tol).fit(X, y) for tol in (1e-2, 1e-8))
    assert tight.duality_gap_ <= 1e-8 * np.abs(y).mean() < loose.duality_gap_
    assert loose.duality_gap_ <= 1e-2 * np.abs(y).mean()
    assert loose.n_iter_ < tight.n_iter_ < 2000


@pytest.mark.parametrize("scale", [1e-90, 1e-6, 1e6, 1e90])
def test_the_units_of_y_do_not_matter(data, scale):
    X, y = data
    scaled = make(k1=3 * scale, k2=12 * scale**2, tol=1e-9).fit(X, scale * y)
    assert scaled.loss_ / scale == pytest.approx(make(tol=1e-9).fit(X, y).loss_, rel=1e-8)


def test_more_features_than_samples_interpolate(data):
    X, y = data
    model = make(finite=rk.AttentionKernel().finite(100), k1=1e9, k2=1e18).fit(X, y)
    assert np.abs(model.predict(X) - y).mean() <= 1e-6 * np.abs(y).mean()


def test_repeated_sequences_get_their_median(data):
    X = data[0][[0, 0, 0]]
    model = make(k1=1e3, k2=1e6, tol=1e-9).fit(X, [-1.0, 0.5, 7.0])
    np.testing.assert_allclose(model.predict(X), 0.5, atol=1e-7)


def test_zero_labels_or_features_give_zero_values(data):
    X, y = data
    with pytest.warns(UserWarning, match="nearly constant"):
        silent = make(finite=rk.AttentionKernel(offset=0).finite(WIDTH)).fit(0 * X, y)
    assert silent.loss_ == pytest.approx(np.abs(y).mean())
    for model in (silent, make().fit(X, 0 * y)):
        assert not model.values_.any()
        assert model.duality_gap_ == 0


@pytest.mark.parametrize(("total", "radius"), [(1, 9), (9, 1), (1.5, 1), (99, 99), (1e-9, 1)])
def test_projection_and_support_certify_each_other(rng, total, radius):
    # p is the projection of v exactly when p is feasible and maximises ⟨v − p, ·⟩.
    balls = Balls(total, radius)
    for v in (rng.standard_normal((6, 3)) * np.arange(6)[:, None], np.ones((6, 3))):
        p = balls.project(v)
        assert np.linalg.norm(p, axis=1).sum() <= total * (1 + 1e-15)
        assert np.linalg.norm(p) <= radius * (1 + 1e-15)
        assert balls.support(v - p) == pytest.approx(np.vdot(v - p, p), rel=1e-7, abs=1e-13)


def test_prediction_is_the_papers_sum_in_any_batches(data, monkeypatch):
    X, y = data
    model = make().fit(X, y)
    monkeypatch.setattr(layer, "_FEATURES_HELD", 5 * model.values_.size)
    expected = head_outputs(model, X) @ model.values_.ravel()
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-13)
    assert model.predict(X[:1]).shape == (1,)
    assert model.predict(X[:0]).shape == model.predict([]).shape == (0,)


def test_a_fitted_model_owns_its_state(data):
    X, y = data
    bias = np.eye(2)
    model, test = make(finite=rk.BiasedAttentionKernel(bias).finite(WIDTH)).fit(X, y), X.copy()
    before = model.predict(test)
    X[:], y[:], bias[:] = 0, 0, 5
    np.testing.assert_array_equal(model.predict(test), before)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(test), before)


def test_grid_search_on_ragged_sequences(rng):
    X = [rng.standard_normal((length, 3)) for length in (2, 3, 5, 2, 4, 6) * 3]
    y = [sequence[1:, 0].mean() for sequence in X]
    grid = {"k1": [1e-3, 10.0], "finite__width": [8]}
    searches = [GridSearchCV(make(), grid, cv=2).fit(form, y) for form in (X, rk.Sequences(X))]
    assert searches[0].best_params_["k1"] == 10.0
    assert searches[0].best_score_ == searches[1].best_score_
    assert searches[0].best_estimator_.values_.shape == (8, 4)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *itertools.product(["k1", "k2", "tol"], [0, -1.0, np.inf, np.nan, "1"]),
        ("loss", "squared"),
        ("max_iter", 0),
        ("finite", rk.AttentionKernel()),
    ],
)
def test_bad_parameters_are_named_on_use(data, name, value):
    model = clone(make(**{name: value}))
    with pytest.raises(ValueError, match=f"^{name} must"):
        model.fit(*data)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.filterwarnings("ignore:The Gram matrix is nearly constant")
def test_passes_scikit_learns_checks():
    check_estimator(make(finite=rk.MLPKernel().finite(60), k1=1e2, k2=1e4, tol=1e-2))


def test_bad_data_is_named(data):
    X, y = data
    with pytest.raises(NotFittedError):
        make().predict(X)
    with pytest.raises(ValueError, match=r"y\[3\] is NaN"):
        make().fit(X, np.where(np.arange(24) == 3, np.nan, y))
    with pytest.raises(ValueError, match=r"23.*24|24.*23"):
        make().fit(X, y[1:])
    with pytest.raises(ValueError, match="y should be a 1d array"):
        make().fit(X, np.c_[y, y])
    with pytest.raises(ValueError, match="no sequences"):
        make().fit(X[:0], y[:0])
    with pytest.raises(ValueError, match="Rescale"):
        make().fit(X, 1e200 * y)
    with pytest.raises(ValueError, match="d=1, but the training data has d=2"):
        make().fit(X, y).predict(X[:, :, :1])
    with pytest.raises(ValueError, match="length"):
        make(finite=rk.MLPKernel().finite(5)).fit(X, y).predict(X[:, :2])


def test_a_problem_too_large_is_refused_with_its_size(data, monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 10**6)
    with pytest.raises(MemoryError, match=r"3,000 features to 24 sequences needs 1\.75 MB"):
        make(finite=rk.AttentionKernel().finite(1000)).fit(*data)

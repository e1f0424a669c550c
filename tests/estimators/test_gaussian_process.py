import pickle

import numpy as np
import pytest
import ridge_twin as twin
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import LinAlgWarning
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import rfkernels as rk
from rfkernels._base import parts
from rfkernels._estimators import fitted

KERNEL = rk.AttentionKernel()
# Between them: Cholesky and eigenvalues, in the dual and in the primal.
every_route = pytest.mark.parametrize(
    ("kernel", "alpha"),
    [(KERNEL, 0.05), (KERNEL, [0.05, 0.4]), (KERNEL.finite(4), [0.05, 0.4])],
    ids=["cholesky", "eigh", "primal"],
)


class Table(kernels.Kernel):
    """A scikit-learn kernel that looks its values up by sample number."""

    def __init__(self, K):
        self.K = K

    def __call__(self, X, Y=None, eval_gradient=False):
        Y = X if Y is None else Y
        return self.K[np.ix_(X[:, 0].astype(int), Y[:, 0].astype(int))]

    def diag(self, X):
        return self(X).diagonal().copy()

    def is_stationary(self):
        return False


def their_process(K, y, noise, amplitude):
    process = GaussianProcessRegressor(
        Table(amplitude * K), alpha=amplitude * noise, optimizer=None
    )
    return process.fit(np.arange(len(y))[:, np.newaxis], y)


@every_route
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_matches_scikit_learn(monkeypatch, kernel, alpha, fit_intercept):
    monkeypatch.setattr(fitted, "_BLOCK_ENTRIES", 200)
    monkeypatch.setattr(parts, "_BLOCK_ENTRIES", 200)
    X, y = twin.sample(50, 2)
    K, weights, y = kernel(X), twin.uneven_weights(30), y[:30] * [1, 50]
    model = rk.KernelRidge(kernel, alpha=alpha, fit_intercept=fit_intercept).fit(X[:30], y, weights)
    mean, std = model.predict(X, return_std=True)
    assert_allclose(mean, model.predict(X), atol=1e-10)

    likelihood = 0
    for j, noise in enumerate(np.outer(np.broadcast_to(alpha, 2), 1 / weights)):
        centred = y[:, j] - model.intercept_[j]
        amplitude = centred @ np.linalg.solve(K[:30, :30] + np.diag(noise), centred) / 30
        at = [their_process(K, centred, noise, amplitude * f) for f in (1, 0.99, 1.01)]
        values = [process.log_marginal_likelihood() for process in at]
        assert values[0] == max(values)
        likelihood += values[0]
        # A free intercept is the limit of a constant kernel of huge variance.
        theirs = their_process(K + 1e6 * fit_intercept, y[:, j], noise, amplitude)
        their_mean, their_std = theirs.predict(np.arange(50)[:, np.newaxis], return_std=True)
        tolerance = 1e-5 if fit_intercept else 1e-9
        assert_allclose(mean[:, j], their_mean, rtol=tolerance)
        assert_allclose(std[:, j], their_std, rtol=tolerance)
    assert_allclose(model.log_marginal_likelihood(), likelihood, rtol=1e-10)


@pytest.mark.parametrize("kernel", [KERNEL, KERNEL.finite(3)], ids=repr)
def test_the_deviation_is_zero_and_not_nan_where_the_answer_is_known(kernel):
    X, y = twin.sample(40)
    X[1] = X[0]
    with pytest.warns(LinAlgWarning):
        model = rk.KernelRidge(kernel, alpha=0).fit(X, y)
    std = model.predict(X, return_std=True)[1]
    assert std.shape == (40,)
    assert ((std >= 0) & (std < 1e-5)).all()


@pytest.mark.filterwarnings("ignore:The Gram matrix is nearly diagonal")
@pytest.mark.parametrize("alpha", ["auto", 1e250])
def test_entries_whose_squares_overflow(alpha):
    X, y = twin.sample(12)
    model = rk.KernelRidge(rk.ExpAttentionKernel(), alpha=alpha).fit(5.8 * X[:9], y[:9])
    assert model.kernel_.diag(5.8 * X).min() > 1e250
    std = model.predict(5.8 * X[9:], return_std=True)[1]
    assert ((std > 0.01) & (std < 100)).all()
    assert np.isfinite(model.log_marginal_likelihood())


@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
@pytest.mark.parametrize("alpha", [0, 1e-11])
def test_without_a_ridge_unseen_features_keep_their_prior(alpha):
    X, y = twin.sample(60)
    X[:50] = X[np.arange(50) % 4]
    kernel, y = KERNEL.finite(3), y[np.arange(50) % 4]
    primal = rk.KernelRidge(kernel, alpha=alpha).fit(X[:50], y)
    dual = rk.KernelRidge(kernel, alpha=0).fit(X[:4], y[:4])
    assert (primal.solver_, dual.solver_) == ("primal", "direct")
    assert_allclose(primal.predict(X[50:]), dual.predict(X[50:]), rtol=1e-7)
    # The amplitude is a mean over the samples, repeats included.
    expected = dual.predict(X[50:], return_std=True)[1] * np.sqrt(4 / 50)
    assert_allclose(primal.predict(X[50:], return_std=True)[1], expected, rtol=1e-7)


@pytest.mark.filterwarnings("ignore:.* is no kernel")
def test_a_matrix_that_is_negative_only_along_the_intercept_has_no_likelihood():
    model = rk.KernelRidge("precomputed", alpha=0.1).fit(np.eye(4) - 0.5, np.arange(4))
    with pytest.raises(ValueError, match="not positive definite"):
        model.log_marginal_likelihood()


@pytest.mark.parametrize("kernel", [KERNEL, KERNEL.finite(4)], ids=repr)
@pytest.mark.parametrize("alpha", [0.05, "auto"])
def test_samples_of_weight_zero_play_no_part(kernel, alpha):
    X, y = twin.sample(40, 2)
    weights = twin.uneven_weights(40) * (np.arange(40) >= 10)
    full = rk.KernelRidge(kernel, alpha=alpha).fit(X, y, weights)
    part = rk.KernelRidge(kernel, alpha=alpha).fit(X[10:], y[10:], weights[10:])
    assert_allclose(full.alpha_, part.alpha_)
    assert_allclose(full.predict(X, True), part.predict(X, True), rtol=1e-9)
    assert_allclose(full.log_marginal_likelihood(), part.log_marginal_likelihood(), rtol=1e-10)


def test_the_factor_is_made_once_on_demand_and_never_pickled():
    X, y = twin.sample(200)
    model = rk.KernelRidge(twin.CountingKernel.fresh()).fit(X, y)
    before = len(pickle.dumps(model))
    first = model.predict(X[:3], return_std=True)
    assert_array_equal(model.predict(X[:3], return_std=True), first)
    assert twin.CountingKernel.shapes == [(200, None), (200, None), (200, 3), (200, 3)]
    assert len(pickle.dumps(model)) == before < 8 * 200**2 / 5


@pytest.mark.parametrize("solver", ["cg", "nystrom"])
def test_other_solvers_say_that_they_cannot(solver):
    X, y = twin.sample(20)
    model = rk.KernelRidge(KERNEL, solver=solver).fit(X, y)
    with pytest.raises(ValueError, match=f'return_std needs solver="direct".*"{solver}"'):
        model.predict(X, return_std=True)
    with pytest.raises(ValueError, match='log_marginal_likelihood needs solver="direct"'):
        model.log_marginal_likelihood()


def test_a_precomputed_matrix_has_a_likelihood_but_no_deviation():
    X, y = twin.sample(20)
    model = rk.KernelRidge("precomputed").fit(KERNEL(X), y)
    expected = rk.KernelRidge(KERNEL).fit(X, y).log_marginal_likelihood()
    assert_allclose(model.log_marginal_likelihood(), expected)
    with pytest.raises(ValueError, match="kernel value with itself"):
        model.predict(KERNEL(X), return_std=True)

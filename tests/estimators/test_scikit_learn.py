import copy
import pickle
import threading

import joblib
import numpy as np
import pytest
import ridge_twin as twin
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.decomposition import KernelPCA
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import check_estimator
from threadpoolctl import threadpool_info, threadpool_limits

import rfkernels as rk
from rfkernels._estimators import fitting
from rfkernels.preprocessing import GramTransformer, NystromFeatures, UnitTokens

KERNEL = rk.AttentionKernel()
MLP = rk.MLPKernel()

# The default grid of ridges follows a mean over samples, which differs for weights and repeats.
REPEATS_DIFFER = {"check_sample_weight_equivalence_on_dense_data"}


# The checks' tables have a mean of 100, which does make the Gram matrix nearly constant.
# One of them subtracts that mean from a Gram matrix, and one repeats samples with random labels.
@pytest.mark.filterwarnings("ignore:The Gram matrix is nearly", "ignore:.* is no kernel")
@pytest.mark.filterwarnings("ignore:Most samples have several copies")
@pytest.mark.parametrize(
    ("estimator", "exceptions"),
    [
        (rk.KernelRidge(MLP), REPEATS_DIFFER),
        (rk.KernelRidge(MLP, alpha=1.0), set()),
        (rk.KernelRidge(MLP, alphas=(1e-3, 1.0, 1e6)), set()),
        (rk.KernelRidge("precomputed"), set()),
        (rk.KernelRidgeClassifier(MLP), REPEATS_DIFFER),
        (rk.KernelRidgeClassifier(MLP, alpha=1.0), set()),
        (rk.KernelRidgeClassifier("precomputed"), set()),
        (GramTransformer(MLP), set()),
        (NystromFeatures(MLP, rank=40), set()),
    ],
    ids=lambda value: " ".join(repr(value).split()) if hasattr(value, "fit") else "",
)
@pytest.mark.slow
def test_estimator_checks(estimator, exceptions):
    results = check_estimator(estimator, on_fail=None, on_skip=None)
    failed = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert failed.keys() == exceptions, failed
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.fixture(params=["array", "list", "objects", "Sequences"])
def data(request, rng):
    """Input in one form, the same as a list, and targets."""
    lengths = np.full(24, 4) if request.param == "array" else np.tile([2, 3, 5, 2, 4, 6], 4)
    listed = [rng.standard_normal((length, 3)) for length in lengths]
    y = np.array([sequence[1:, 0].mean() for sequence in listed])
    forms = {"array": np.array, "list": list, "Sequences": rk.Sequences}
    forms["objects"] = lambda items: np.array(items, dtype=object)
    return forms[request.param](listed), listed, y


@pytest.mark.parametrize("kind", [rk.KernelRidge, rk.KernelRidgeClassifier])
@pytest.mark.filterwarnings(r"ignore:\w+ \d+ dominates")  # The tokens' norms spread widely.
def test_grid_search_scores_equal_those_on_precomputed_matrices(data, kind):
    X, listed, y = data
    y = y if kind is rk.KernelRidge else y > 0
    biases = [-1.0, 2.0]
    search = GridSearchCV(kind(rk.BiasedAttentionKernel()), {"kernel__bias": biases}, cv=3)
    expected = [
        cross_val_score(kind("precomputed"), rk.BiasedAttentionKernel(bias)(listed), y, cv=3).mean()
        for bias in biases
    ]
    assert_allclose(search.fit(X, y).cv_results_["mean_test_score"], expected, atol=1e-9)
    assert search.best_estimator_.kernel_.bias == biases[np.argmax(expected)]
    assert search.estimator.kernel.bias == 1.0


def test_pipelines(data):
    X, _, y = data
    direct = make_pipeline(UnitTokens(), rk.KernelRidge(rk.AttentionKernel(), alpha=0.1))
    expected = cross_val_score(direct, X, y, cv=3)
    for steps in [
        (GramTransformer(), rk.KernelRidge("precomputed", alpha=0.1)),
        (NystromFeatures(), Ridge(alpha=0.1)),
    ]:
        assert_allclose(cross_val_score(make_pipeline(UnitTokens(), *steps), X, y, cv=3), expected)


def test_gram_transformer_feeds_svc_and_kernel_pca():
    X, y = twin.sample(60)
    K, labels = KERNEL(X), y > np.median(y)
    for step, method in [
        (SVC(kernel="precomputed"), "decision_function"),
        (KernelPCA(2, kernel="precomputed"), "transform"),
    ]:
        pipeline = make_pipeline(GramTransformer(), clone(step)).fit(X[:40], labels[:40])
        expected = getattr(step.fit(K[:40, :40], labels[:40]), method)(K[40:, :40])
        assert_allclose(getattr(pipeline, method)(X[40:]), expected, atol=1e-9)


def test_gram_transformer_computes_one_triangle_for_training():
    GramTransformer(twin.CountingKernel.fresh()).fit_transform(twin.sample(9)[0])
    assert twin.CountingKernel.shapes == [(9, None)]


@pytest.mark.parametrize("kind", [rk.KernelRidge, GramTransformer])
def test_the_default_kernel_has_parameters_too(kind):
    assert kind().set_params(kernel__offset=0.5).fit(*twin.sample(9)).kernel_.offset == 0.5
    assert kind().fit(*twin.sample(9)).kernel is None


def test_a_client_is_shared_by_clones_and_left_out_of_pickles():
    client = threading.Lock()  # Like a connection, it can be neither copied nor pickled.
    model = rk.KernelRidge(KERNEL, alpha=0.5, client=client)
    cloned = clone(model)
    assert (cloned.client, cloned.alpha, model.client) == (client, 0.5, client)
    assert cloned.kernel is not KERNEL
    assert pickle.loads(pickle.dumps(model)).client is None


@pytest.mark.parametrize("solver", ["direct", "cg", "nystrom"])
@pytest.mark.parametrize("kernel", [rk.BiasedAttentionKernel(), KERNEL.finite(4)], ids=repr)
def test_pickle_joblib_and_deepcopy(tmp_path, kernel, solver):
    X, y = twin.sample(30)
    model = rk.KernelRidge(kernel, solver=solver, rank=12).fit(X, y)
    joblib.dump(model, tmp_path / "model")
    copies = [pickle.loads(pickle.dumps(model)), copy.deepcopy(model)]
    for other in [*copies, joblib.load(tmp_path / "model", mmap_mode="r")]:
        assert_array_equal(other.predict(X), model.predict(X))


@pytest.fixture
def two_blas_threads():
    """Lift this folder's limit, for tests that are about threads."""
    with threadpool_limits(2, "blas"):
        yield


@pytest.mark.usefixtures("two_blas_threads")
def test_n_jobs_holds_blas_to_one_thread_and_lets_go(monkeypatch):
    def blas_threads():
        return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]

    before, during, solve = blas_threads(), [], fitting.solve_direct
    monkeypatch.setattr(
        fitting, "solve_direct", lambda *args: during.extend(blas_threads()) or solve(*args)
    )
    rk.KernelRidge(n_jobs=1).fit(*twin.sample(9))
    assert set(during) == {1}
    assert blas_threads() == before != during


@pytest.mark.usefixtures("two_blas_threads")
def test_threads_may_share_a_fitted_model():
    X, y = twin.sample(60)
    model = rk.KernelRidge().fit(X, y)
    expected, shared = model.predict(X, return_std=True), pickle.loads(pickle.dumps(model))
    calls = (joblib.delayed(shared.predict)(X, return_std=True) for _ in range(4))
    for result in joblib.Parallel(4, backend="threading")(calls):
        assert_allclose(result, expected, atol=1e-10)


@pytest.mark.parametrize("kind", [rk.KernelRidge, rk.KernelRidgeClassifier])
def test_select_kernel_returns_the_fit_with_the_least_error(kind):
    X, y = twin.sample(50)
    y = y if kind is rk.KernelRidge else y > np.median(y)
    model, offsets = kind(alphas=[0.01, 0.1]), [0.0, 1.0, 0.1]
    fits = [clone(model).set_params(kernel__offset=offset).fit(X, y) for offset in offsets]
    assert np.argmin([fit.loo_error_ for fit in fits]) == 1

    kernels = (twin.CountingKernel.fresh(offset=offset) for offset in offsets)
    best = rk.select_kernel(model, kernels, X, y)
    assert twin.CountingKernel.shapes == [(50, None)] * 3
    assert (best.kernel.offset, best.solver, best.loo_error_) == (1, "auto", fits[1].loo_error_)
    assert_array_equal(best.predict(X), fits[1].predict(X))
    assert model.kernel is None
    assert not hasattr(model, "kernel_")


@pytest.mark.parametrize(
    ("model", "kernels", "message"),
    [
        (Ridge(), [KERNEL], "model must be a KernelRidge"),
        (rk.KernelRidge(solver="cg"), [KERNEL], 'leave-one-out errors of solver="direct"'),
        (rk.KernelRidge(), [], "kernels is empty"),
        (rk.KernelRidge(), KERNEL, "must be a list of kernels"),
        (rk.KernelRidge(), [KERNEL, "rbf"], "got 'rbf'"),
    ],
)
def test_select_kernel_refuses(model, kernels, message):
    with pytest.raises(ValueError, match=message):
        rk.select_kernel(model, kernels, *twin.sample(9))

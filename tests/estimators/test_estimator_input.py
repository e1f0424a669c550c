import numpy as np
import pytest
import ridge_twin as twin
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError

import rfkernels as rk
from rfkernels._estimators import fitting
from rfkernels.preprocessing import GramTransformer, NystromFeatures

KERNEL = rk.AttentionKernel()
every_estimator = pytest.mark.parametrize(
    "kind", [rk.KernelRidge, rk.KernelRidgeClassifier, GramTransformer, NystromFeatures]
)
every_route = pytest.mark.parametrize(
    "params",
    [{}, {"solver": "cg"}, {"solver": "nystrom"}, {"kernel": KERNEL.finite(1)}],
    ids=["direct", "cg", "nystrom", "primal"],
)
LABELS = np.arange(7) % 3


@pytest.fixture
def X(rng):
    return rng.standard_normal((7, 4, 3))


def apply(model, X):
    name = next(
        name for name in ("transform", "decision_function", "predict") if hasattr(model, name)
    )
    return getattr(model, name)(X)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"kernel": "rbf"}, "kernel must be .* or 'precomputed', got 'rbf'"),
        ({"kernel": rk.AttentionKernel}, "kernel must be"),
        ({"kernel": rk.AttentionKernel(weight_variance=0)}, "weight_variance"),
        ({"kernel": rk.BiasedAttentionKernel(np.eye(2))}, "bias must be"),
        ({"alpha": -1}, "alpha must be at least 0"),
        ({"alpha": np.nan}, "alpha is NaN"),
        ({"alpha": "best"}, "alpha must be 'auto'"),
        ({"alpha": None}, "alpha must be 'auto'"),
        ({"alpha": [1, 2]}, "one for each of the 1 targets"),
        ({"alphas": []}, "alphas must be a non-empty list"),
        ({"alphas": [1, -1]}, "alphas must be at least 0"),
        ({"fit_intercept": "no"}, "fit_intercept must be"),
        ({"solver": "svd"}, "solver must be one of"),
        ({"rank": 0}, "rank must be"),
        ({"max_iter": 1.5}, "max_iter must be"),
        ({"tol": 0}, "tol must be greater than 0"),
        ({"random_state": -1}, "random_state must be"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"cache_dir": 3}, "cache_dir must be a path"),
        ({"client": object(), "solver": "direct"}, "cannot use a client"),
        ({"client": object(), "cache_dir": "cache"}, "not both"),
        ({"client": object(), "kernel": "precomputed"}, "client must be None"),
    ],
)
def test_bad_parameters_are_named_at_fit(X, params, message):
    model = rk.KernelRidge(**params)
    with pytest.raises(ValueError, match=message):
        model.fit(X, LABELS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": [0, 1, 0, np.nan, 1, 0, 1]}, r"y\[3\] is NaN"),
        ({"y": [0, 1, 0, 1, -np.inf, 0, 1]}, r"y\[4\] is -inf"),
        ({"y": [0, 1]}, "X has 7 samples, but y has 2"),
        ({"y": np.zeros((7, 2, 2))}, r"shape.*\(7, 2, 2\)"),
        ({"y": LABELS + 1j}, "Complex"),
        ({"sample_weight": [1, 1, -2, 1, 1, 1, 1]}, r"sample_weight\[2\] is negative"),
        ({"sample_weight": np.zeros(7)}, "zero everywhere"),
        ({"sample_weight": np.ones(6)}, r"must have shape \(7,\)"),
        ({"sample_weight": np.full(7, 1e300)}, "Rescale"),
        ({"sample_weight": np.full(7, 1e-320)}, "underflows. Rescale"),
        ({"X": np.ones((7, 3))}, "ambiguous"),
        ({"X": np.ones((7, 1, 3))}, "[Ss]equence 0"),
        ({"X": [], "y": []}, "no sequences"),
    ],
)
@pytest.mark.parametrize("kind", [rk.KernelRidge, rk.KernelRidgeClassifier])
def test_bad_data_is_named(X, kind, arguments, message):
    with pytest.raises(ValueError, match=message):
        kind().fit(**{"X": X, "y": LABELS} | arguments)


def test_a_classifier_needs_two_classes(X):
    with pytest.raises(ValueError, match="1 class"):
        rk.KernelRidgeClassifier().fit(X, LABELS, sample_weight=LABELS == 2)


def test_a_precomputed_matrix_is_checked_and_left_alone(X):
    K, model = KERNEL(X), rk.KernelRidge("precomputed")
    for layout in (K.copy(), np.asfortranarray(K)):
        model.fit(layout, LABELS)
        assert_array_equal(layout, K)
    with pytest.raises(ValueError, match="X has 6 features, but KernelRidge is expecting 7"):
        model.predict(K[:, :6])
    with pytest.raises(ValueError, match="must be square"):
        model.fit(K[:, :6], LABELS)
    large = np.eye(300)
    large[2, 299] = 0.5
    with pytest.raises(ValueError, match=r"symmetric, but X\[2, 299\] is 0.5"):
        model.fit(large, np.arange(300))
    K[2, 5] = np.nan
    with pytest.raises(ValueError, match=r"X\[2, 5\] is NaN"):
        model.predict(K)


@every_estimator
def test_new_sequences_are_checked(X, kind):
    with pytest.raises(NotFittedError):
        apply(kind(), X)
    model = kind().fit(X, LABELS)
    with pytest.raises(ValueError, match="X has tokens of dimension d=2, but the training data"):
        apply(model, X[:, :, :2])
    with pytest.raises(ValueError, match="the training data"):
        apply(kind(rk.MLPKernel()).fit(X, LABELS), X[:, :3])
    X[3, 1, 0] = np.inf
    with pytest.raises(ValueError, match=r"X\[3, 1, 0\] is inf"):
        apply(model, X)


@every_estimator
def test_overflow_is_an_error(X, kind):
    X *= 7 / np.linalg.norm(X, axis=2, keepdims=True)
    with pytest.raises(ValueError, match="overflow"):
        apply(kind(rk.ExpAttentionKernel()).fit(X, LABELS), X)


@every_estimator
def test_a_fit_owns_its_data_and_its_kernel(X, kind):
    kernel, new = rk.BiasedAttentionKernel(np.eye(3)), X.copy()
    model = kind(kernel).fit(X, LABELS)
    expected = apply(model, new)
    X[:], kernel.bias[:], kernel.offset = 1, 5, 3
    assert_array_equal(apply(model, new), expected)


@every_estimator
@pytest.mark.parametrize("kernel", [KERNEL, rk.MLPKernel()], ids=repr)
def test_any_layout_and_type_gives_the_result_of_a_clean_copy(X, kind, kernel):
    X = np.round(3 * X)
    expected = apply(kind(kernel).fit(X, LABELS), X)
    backwards = X[::-1].copy()[::-1]
    backwards.flags.writeable = False
    for form in (np.asfortranarray(X), backwards, X.astype(np.float16), X.astype(int), X.tolist()):
        assert_array_equal(apply(kind(kernel).fit(form, LABELS.tolist()), form), expected)


@every_route
@pytest.mark.parametrize("shape", [(), (1,), (2,)])
@pytest.mark.filterwarnings("ignore:The Gram matrix is nearly diagonal")
def test_no_axis_is_lost(rng, params, shape):
    X, y = rng.standard_normal((7, 4, 1)), rng.standard_normal((7, *shape))
    model = rk.KernelRidge(**params).fit(X, y)
    assert model.dual_coef_.shape == y.shape
    assert np.shape(model.intercept_) == np.shape(model.rkhs_norm_) == shape
    assert np.shape(model.alpha_) == (shape if shape == (2,) else ())
    for new in (X[:1], X[:0], []):
        assert model.predict(new).shape == (len(new), *shape)
        if "solver" not in params:
            assert model.predict(new, return_std=True)[1].shape == (len(new), *shape)


@every_estimator
def test_no_new_sequences_give_no_rows(X, kind):
    model = kind().fit(X, LABELS)
    assert apply(model, []).shape == (0, *apply(model, X).shape[1:])


@pytest.mark.parametrize("solver", ["cg", "nystrom"])
def test_a_hold_out_needs_two_samples(X, solver):
    with pytest.raises(ValueError, match="from 1 sample"):
        rk.KernelRidge(solver=solver).fit(X[:1], [1.0])
    assert_allclose(rk.KernelRidge(solver=solver, alpha=1).fit(X[:1], [3.0]).predict(X), 3)


@pytest.mark.filterwarnings("ignore:The Gram matrix is nearly constant")
@every_route
def test_a_zero_kernel_predicts_the_mean(X, params):
    model = rk.KernelRidge(**params)
    model.set_params(kernel=rk.AttentionKernel(offset=0))
    if "kernel" in params:
        model.set_params(kernel=model.kernel.finite(1))
    if params.get("solver") == "nystrom":
        with pytest.raises(ValueError, match="no landmarks"):
            model.fit(0 * X, LABELS)
    else:
        assert_allclose(model.fit(0 * X, LABELS).predict(X), LABELS.mean())


def test_an_interrupted_fit_leaves_the_earlier_one(X, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    model = rk.KernelRidgeClassifier().fit(X, LABELS)
    expected = model.predict(X)
    monkeypatch.setattr(fitting, "solve_direct", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X[:, :, :2], list("abababa"))
    assert_array_equal(model.predict(X), expected)
    assert model.n_features_in_ == 3


@pytest.mark.parametrize("solver", ["direct", "cg", "nystrom"])
def test_a_nearly_diagonal_matrix_warns_and_the_advice_works(solver):
    X = 3 * rk.datasets.sphere_sequences(20, 3, 16)
    model = rk.KernelRidge(rk.ExpAttentionKernel(), solver=solver)
    with pytest.warns(UserWarning, match="nearly diagonal.*Lower weight_variance"):
        model.fit(X, X[:, 1, 0])
    model.set_params(kernel__weight_variance=0.01).fit(X, X[:, 1, 0])


@every_route
def test_a_nearly_constant_matrix_warns_and_the_advice_works(params):
    X, y = twin.sample(20)
    model = rk.KernelRidge(**{"kernel": rk.AttentionKernel()} | params)
    with pytest.warns(UserWarning, match="nearly constant.*offset nearer to 0"):
        model.fit(X / 100, y)
    model.set_params(kernel=rk.AttentionKernel(offset=0.01)).fit(X / 100, y)


def test_the_warning_reaches_every_route_to_a_gram_matrix():
    X, y = twin.sample(20)
    with pytest.warns(UserWarning, match="nearly constant.*UnitTokens"):
        GramTransformer(rk.MLPKernel()).fit_transform(X + 100)
    with pytest.warns(UserWarning, match="nearly constant.*offset"):
        NystromFeatures().fit(X / 100)
    with pytest.warns(UserWarning, match="nearly diagonal.*wider kernel"):
        rk.KernelRidge("precomputed").fit(np.eye(20) + 0.001, y)
    rk.KernelRidge("precomputed").fit(np.eye(20) + 0.02, y)
    rk.KernelRidge("precomputed").fit(0.002 * np.eye(20) + 1, y)
    with pytest.warns(UserWarning, match="nearly constant.*narrower kernel"):
        rk.KernelRidge("precomputed").fit(0.001 * np.eye(20) + 1, y)

"""`select_kernel(model, "auto", ...)`, and the record of what a selection tried."""

import numpy as np
import pytest
from sklearn.base import clone

import rfkernels as rk
from rfkernels._estimators import review, search


def auto(X, y, model=None, **options):
    return rk.select_kernel(model or rk.KernelRidge(), "auto", X, y, **options)


def attended(X):
    """The first coordinate of the keys that are like the query."""
    scores = np.einsum("nd,ntd->nt", X[:, 0], X[:, 1:])
    return np.mean(np.maximum(scores, 0) * X[:, 1:, 0], axis=1)


@pytest.fixture
def X():
    return rk.datasets.sphere_sequences(300, n_keys=4, d=5)


def test_candidates_are_what_separate_fits_give(X):
    y, kernels = attended(X), [rk.SetKernel(), rk.ExpAttentionKernel(900.0), rk.AttentionKernel()]
    with pytest.warns(UserWarning, match="Skipped Exp"):
        best = rk.select_kernel(rk.KernelRidge(), kernels, X, y)
    assert [repr(each.kernel) for each in best.candidates_] == [*map(repr, kernels)]
    assert best.candidates_[1][1:] == (None, np.inf)
    for kernel, alpha, error in best.candidates_[::2]:
        alone = rk.KernelRidge(kernel).fit(X, y)
        assert (alpha, error) == pytest.approx((alone.alpha_, alone.loo_error_))
    assert not hasattr(best.fit(X, y), "candidates_")


def test_it_finds_a_query_and_reports_true_errors(X):
    X, test = X[:150], X[150:]
    best = auto(X, attended(X))
    plain = rk.KernelRidge(rk.AttentionKernel()).fit(X, attended(X))
    assert 1 - best.score(test, attended(test)) < (1 - plain.score(test, attended(test))) / 3
    assert any(isinstance(each.kernel, rk.SetKernel) for each in best.candidates_)
    assert best.loo_error_ == pytest.approx(min(each.error for each in best.candidates_), rel=1e-5)
    for kernel, _, error in best.candidates_[::9]:
        assert rk.KernelRidge(kernel).fit(X, attended(X)).loo_error_ == pytest.approx(error, 1e-5)


@pytest.mark.slow
def test_the_first_token_is_not_special_unless_that_helps(X):
    best = auto(X[:200], np.mean(np.sin(3 * X[:200, :, 0]), axis=1))
    np.testing.assert_allclose(best.predict(X[200:, ::-1]), best.predict(X[200:]), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-3, 1, 1e4])
def test_the_tokens_unit_does_not_matter(X, scale):
    y = attended(X)
    assert auto(scale * X[:200], y[:200]).score(scale * X[200:], y[200:]) > 0.99


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["direct", "cg", "nystrom"])
def test_it_searches_a_subsample_and_fits_everything(X, solver, monkeypatch, tmp_path):
    monkeypatch.setattr(search, "_WIDE_SEARCH", 100)
    monkeypatch.setattr(search, "_FIRST_ROUND", 50)
    labels = np.where(attended(X) > 0, "east", "west")
    labels[7] = "rare"
    cross = rk.CrossSequences(X[:, 0], X[:, 1:])
    best = auto(cross, labels, rk.KernelRidgeClassifier(solver=solver, rank=200))
    assert best.solver_ == solver
    assert len(best.dual_coef_) == len(X)
    assert np.array_equal(best.dual_coef_, clone(best).fit(cross, labels).dual_coef_)
    best.save(tmp_path / "model")
    assert np.array_equal(rk.load(tmp_path / "model").predict(cross), best.predict(cross))
    assert best.score(cross, labels) > 0.85


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "is_causal"),
    [(None, True), (rk.TransformerKernel(causal=True), True), (rk.TransformerKernel(), False)],
)
def test_single_tokens_see_no_future_unless_the_models_kernel_does(X, kernel, is_causal):
    best = auto(rk.PerToken(X[:40]), X[:40, ::-1, 0], rk.KernelRidge(kernel))
    whole, start = (best.predict(rk.PerToken(each)) for each in (X[50:51], X[50:51, :2]))
    assert np.allclose(start, whole[:2], atol=1e-6) == is_causal


@pytest.mark.slow
def test_the_estimators_make_the_same_search(X):
    y = attended(X[:60])
    own, selected = rk.KernelRidge("auto").fit(X[:60], y), auto(X[:60], y)
    assert np.array_equal(own.predict(X), selected.predict(X))
    assert own.kernel == "auto"
    assert repr(selected.kernel) == repr(own.kernel_)


@pytest.mark.slow
def test_it_reports_chance_on_random_labels():
    rates = []
    for seed in range(8):
        X = rk.datasets.sphere_sequences(60, n_keys=4, d=4, seed=seed)
        labels = np.random.default_rng(seed).permutation(60) % 2
        rates.append(rk.KernelRidgeClassifier("auto").fit(X, labels)._fitted.error_rates)
    errors, standard_errors, _ = np.transpose(rates)
    assert abs(errors.mean() - 0.5) < 2 * standard_errors.mean() / 8**0.5


@pytest.mark.slow
def test_samples_of_no_weight_play_no_part(X):
    y, weights = attended(X[:120]), np.arange(120) < 100
    weighted = auto(X[:120], np.where(weights, y, 1e6), sample_weight=weights)
    assert repr(weighted.kernel_) == repr(auto(X[:100], y[:100]).kernel_)


def test_bad_input_is_refused_before_the_search(X):
    with pytest.raises(ValueError, match="'auto'"):
        rk.select_kernel(rk.KernelRidge(), "best", X, attended(X))
    with pytest.raises(ValueError, match="299"):
        auto(X, attended(X)[1:])


@pytest.mark.slow
def test_the_winner_gets_no_advice_on_settings_that_the_user_never_chose(X, monkeypatch):
    monkeypatch.setattr(review, "_NEARLY_CONSTANT", 2.0)  # Every matrix is.
    y = X[:, 1:, 0].mean(axis=1) + X[:, 0, 1]
    best = auto(X, y)
    with pytest.warns(UserWarning, match="nearly constant"):
        clone(best).fit(X, y)


@pytest.mark.slow
def test_kernels_that_warn_of_their_accuracy_are_left_out(X, monkeypatch):
    monkeypatch.setattr("rfkernels._kernels.operations._LARGEST_COSINE", 0.5)
    tried = auto(X[:80], attended(X[:80])).candidates_
    assert {each.error for each in tried if "normalized" in repr(each.kernel)} == {np.inf}


def test_a_choice_without_held_out_errors_is_refused(X):
    kernels = [rk.AttentionKernel(), rk.AttentionKernel(offset=2)]
    with pytest.raises(ValueError, match="none can be chosen"):
        rk.select_kernel(rk.KernelRidge(alpha=1), kernels, X[:9], X[:9, 1, 0], groups=np.ones(9))

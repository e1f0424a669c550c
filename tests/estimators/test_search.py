"""`select_kernel(model, "auto", ...)`, and the record of what a selection tried."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sklearn.base import clone

import rfkernels as rk
from rfkernels._estimators import review, search
from rfkernels._estimators.fitting import Options, Task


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
    plain = rk.KernelRidge().fit(X, attended(X))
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
@pytest.mark.parametrize("scale", [1e-3, 1e4])
def test_the_tokens_unit_does_not_matter(X, scale):
    y = attended(X)
    assert auto(scale * X, y).loo_error_ == pytest.approx(auto(X, y).loo_error_, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["direct", "cg", "nystrom"])
def test_it_searches_a_subsample_and_fits_everything(X, solver, monkeypatch, tmp_path):
    monkeypatch.setattr(search, "_MOST_SAMPLES", 100)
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
def test_single_tokens_see_no_future_if_the_models_kernel_is_causal(X):
    model = rk.KernelRidge(rk.TransformerKernel(causal=True))
    best = auto(rk.PerToken(X[:40]), X[:40, ::-1, 0], model)
    whole, start = (best.predict(rk.PerToken(each)) for each in (X[50:51], X[50:51, :2]))
    np.testing.assert_allclose(start, whole[:2], atol=1e-6)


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
def test_a_lone_token_that_rules_out_the_query_is_named(X):
    ragged = [*X[:100], X[100, :1]]
    with pytest.warns(UserWarning, match='query="first" suits.*sequence 100 has one token'):
        auto(ragged, np.append(attended(X[:100]), 0))
    auto(ragged, np.append(X[:100, :, 0].mean(axis=1), X[100, 0, 0]))


@pytest.mark.slow
def test_the_winner_gets_no_advice_on_settings_that_the_user_never_chose(X, monkeypatch):
    monkeypatch.setattr(review, "_NEARLY_CONSTANT", 2.0)  # Every matrix is.
    y = X[:, 1:, 0].mean(axis=1) + X[:, 0, 1]
    best = auto(X, y)
    with pytest.warns(UserWarning, match="nearly constant"):
        clone(best).fit(X, y)


@pytest.mark.slow
def test_kernels_that_doubt_their_accuracy_are_left_out(X, monkeypatch):
    monkeypatch.setattr("rfkernels._kernels.operations._LARGEST_COSINE", 0.5)
    tried = auto(X[:80], attended(X[:80])).candidates_
    assert {each.error for each in tried if "normalized" in repr(each.kernel)} == {np.inf}


def test_a_doubt_that_comes_at_binding_rules_a_kernel_out_in_silence(X):
    task = Task(attended(X)[:, None], np.ones(len(X)), True, None, None, None)
    found = search.Search(rk.Sequences(X), task, np.arange(20), Options.of(rk.KernelRidge()), False)
    assert found._try(rk.AttentionKernel().readout(1e12)) == np.inf
    assert found._try(rk.AttentionKernel().readout(1.0)) < np.inf


def test_searches_in_threads_neither_take_nor_silence_other_warnings(recwarn):
    second_inside, first_done = threading.Event(), threading.Event()

    def second():
        with search._failing_if_inaccurate():
            second_inside.set()
            first_done.wait(10)

    with ThreadPoolExecutor(1) as pool:
        with search._failing_if_inaccurate():
            pool.submit(warnings.warn, "during").result()
            overlapping = pool.submit(second)
            second_inside.wait(0.1)
        first_done.set()
        overlapping.result()
        warnings.warn("after", stacklevel=1)
    assert [str(each.message) for each in recwarn] == ["during", "after"]


def test_a_choice_without_left_out_errors_is_called_arbitrary(X):
    kernels = [rk.AttentionKernel(), rk.AttentionKernel(offset=2)]
    with pytest.warns(UserWarning, match="arbitrary"):
        rk.select_kernel(rk.KernelRidge(alpha=1), kernels, X[:9], X[:9, 1, 0], groups=np.ones(9))

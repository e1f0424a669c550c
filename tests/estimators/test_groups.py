"""Samples that give each other away are left out together."""

import numpy as np
import pandas as pd
import pytest
import ridge_twin as twin
import sklearn
from sklearn.model_selection import GroupKFold, cross_validate

import rfkernels as rk
from rfkernels._estimators.related import related_groups
from rfkernels._solvers.problem import hold_out
from rfkernels.preprocessing import PositionalEncoding

KERNEL = rk.AttentionKernel()
GROUPINGS = {
    "uneven": np.random.default_rng(0).integers(12, size=60),
    "two": np.arange(60) % 2,
    "one large": np.maximum(np.arange(60), 44),
}


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("ridges", [{"alpha": 0.02}, {"alphas": np.logspace(-6, 3, 7)}])
@pytest.mark.parametrize("grouping", GROUPINGS)
@pytest.mark.parametrize(("kernel", "solver"), [(KERNEL, "direct"), (KERNEL.finite(5), "primal")])
def test_leaving_groups_out_equals_refitting(kernel, solver, grouping, ridges, fit_intercept):
    (X, y), weights, groups = (
        twin.sample(60, noise=0.3),
        twin.uneven_weights(60),
        GROUPINGS[grouping],
    )
    model = rk.KernelRidge(kernel, fit_intercept=fit_intercept, **ridges)
    model.fit(X, y, weights, groups=groups)
    assert model.solver_ == solver
    errors = {
        alpha: twin.loo_error(kernel(X), y, alpha, weights, fit_intercept, groups)
        for alpha in ridges.get("alphas", [0.02])
    }
    assert model.alpha_ == min(errors, key=errors.get)
    assert model.loo_error_ == pytest.approx(min(errors.values()), rel=1e-8)


def test_groups_beside_a_dominant_sample_and_zero_weights():
    (X, y), weights, groups = twin.sample(60), twin.uneven_weights(60), GROUPINGS["uneven"]
    X[7] *= 12
    weights[:3] = 0
    model = rk.KernelRidge(KERNEL).fit(X, y, weights, groups=groups)
    rest = KERNEL(X[3:]), y[3:], model.alpha_, weights[3:], True, groups[3:]
    expected = twin.loo_error(*rest)
    assert model.loo_error_ == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("spell", [list, lambda g: g.astype(str), lambda g: pd.Categorical(g / 2)])
def test_any_labels_name_groups(spell):
    (X, y), groups = twin.sample(60), GROUPINGS["uneven"]
    model = rk.KernelRidge(KERNEL, alpha=0.1).fit(X, y, groups=spell(groups))
    expected = twin.loo_error(KERNEL(X), y, 0.1, np.ones(60), True, groups)
    assert model.loo_error_ == pytest.approx(expected)


@pytest.mark.parametrize(
    ("groups", "cause"),
    [([1, 2], "groups"), (["a"] * 60, "group"), ([None, *range(59)], "missing")],
)
def test_bad_groups_are_refused(groups, cause):
    with pytest.raises(ValueError, match=cause):
        rk.KernelRidge(KERNEL).fit(*twin.sample(60), groups=groups)


@pytest.mark.parametrize("copy", [np.copy, lambda X: X[:, [0, 3, 1, 2]]], ids=["same", "reordered"])
@pytest.mark.parametrize("precomputed", [False, True])
def test_copies_are_left_out_together(copy, precomputed):
    X, y = twin.sample(40, noise=0.3)
    X, y = np.concatenate([X, copy(X)]), np.tile(y, 2)
    model = rk.KernelRidge("precomputed" if precomputed else KERNEL)
    model.fit(KERNEL(X) if precomputed else X, y)
    expected = twin.loo_error(KERNEL(X), y, model.alpha_, np.ones(80), True, np.arange(80) % 40)
    assert model.loo_error_ == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize("solver", ["direct", "cg", "nystrom", "primal"])
@pytest.mark.parametrize("blur", [0, 1e-3], ids=["copies", "near copies in groups"])
def test_repeated_noisy_samples_do_not_overfit(solver, blur, rng):
    kernel = KERNEL.finite(40) if solver == "primal" else KERNEL
    (X, y), test = twin.sample(150, noise=0.2), twin.sample(200, seed=1, noise=0)
    model = rk.KernelRidge(kernel, solver=solver.replace("primal", "direct"))
    once = model.fit(X, y).score(*test)
    repeated = np.tile(X, (4, 1, 1)) + blur * rng.normal(size=(600, 4, 3))
    model.fit(repeated, np.tile(y, 4), groups=np.arange(600) % 150 if blur else None)
    assert model.solver_ == solver
    assert model.score(*test) > once - 0.1 > 0.5
    error = model.loo_error_ if solver in ("direct", "primal") else model.holdout_error_
    assert error > 0.2**2 / 2


@pytest.mark.parametrize("grouping", GROUPINGS)
def test_a_hold_out_splits_no_group(grouping):
    groups = GROUPINGS[grouping]
    for seed in range(10):
        held = hold_out(groups, np.ones(60), np.random.RandomState(seed))
        assert 0 < held.sum() <= 30
        assert not set(groups[held]) & set(groups[~held])


def test_a_hold_out_has_its_share_of_the_weighty_samples():
    weights = np.where(np.arange(240) < 20, 1, 1e-5)
    for seed in range(10):
        assert hold_out(np.arange(240), weights, np.random.RandomState(seed))[:20].sum() == 4


def test_selection_takes_weights_and_groups():
    (X, y), weights, groups = twin.sample(60), twin.uneven_weights(60), GROUPINGS["uneven"]
    best = rk.select_kernel(
        rk.KernelRidge(KERNEL), [KERNEL, rk.MLPKernel()], X, y, sample_weight=weights, groups=groups
    )
    expected = twin.loo_error(best.kernel(X), y, best.alpha_, weights, True, groups)
    assert best.loo_error_ == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize("solver", ["cg", "nystrom", "direct"])
@pytest.mark.parametrize(
    "copy",
    [lambda X: X[:, [0, 3, 1, 2]], lambda X: X.astype(np.float32), lambda X: X.round(6)],
    ids=["reordered", "float32", "rounded"],
)
def test_inexact_copies_are_found_without_the_matrix(copy, solver):
    X, y = twin.sample(100, noise=0.3)
    X, y, pairs = np.concatenate([X, copy(X)]), np.tile(y, 2), np.arange(200) % 100
    found, told = (
        rk.KernelRidge(KERNEL.finite(30), solver=solver).fit(X, y, groups=groups)
        for groups in (None, pairs)
    )
    assert (found.loo_error_ or found.holdout_error_) > 0.3**2 / 2
    assert (found.alpha_, found.loo_error_) == (told.alpha_, told.loo_error_)


@pytest.mark.parametrize("solver", ["direct", "cg", "nystrom"])
@pytest.mark.parametrize("symbols", [2, 5])
def test_repeats_by_chance_are_a_fair_test(symbols, solver, rng):
    words = rng.integers(symbols, size=(600, 2))
    X, y = np.eye(symbols)[words], words.sum(axis=1) % symbols
    model = rk.KernelRidgeClassifier(KERNEL, solver=solver).fit(X[:400], y[:400])
    assert model.score(X[400:], y[400:]) == 1


def test_a_resample_is_no_chance(rng):
    (X, y), draws = twin.sample(40, noise=0.2), rng.integers(40, size=100)
    model = rk.KernelRidge(KERNEL, alpha=0.01).fit(X[draws], y[draws])
    expected = twin.loo_error(KERNEL(X[draws]), y[draws], 0.01, np.ones(100), True, draws)
    assert model.loo_error_ == pytest.approx(expected)


def test_replicates_can_be_declared_independent(rng):
    X, means, draws = twin.sample(20)[0], rng.normal(size=20), rng.integers(20, size=200)
    y = means[draws] + 0.1 * rng.normal(size=200)
    assert rk.KernelRidge(KERNEL).fit(X[draws], y, groups=np.arange(200)).score(X, means) > 0.99


def test_routed_groups_reach_the_model_on_request():
    (X, y), groups = twin.sample(60), GROUPINGS["uneven"]
    model = rk.KernelRidge(KERNEL, alpha=0.1)
    with sklearn.config_context(enable_metadata_routing=True):
        for requested in (False, True):
            options = {"cv": GroupKFold(2), "return_estimator": True, "return_indices": True}
            result = cross_validate(model, X, y, params={"groups": groups}, **options)
            rows = result["indices"]["train"][0]
            problem = KERNEL(X[rows]), y[rows], 0.1, np.ones(len(rows)), True
            expected = twin.loo_error(*problem, groups[rows] if requested else None)
            assert result["estimator"][0].loo_error_ == pytest.approx(expected)
            model.set_fit_request(groups=True)


def test_chance_repeats_of_short_sequences_do_not_hide_copies_of_long_ones(rng):
    (X, y), short = twin.sample(40, noise=0.2), np.eye(3)[rng.integers(2, size=(60, 2))]
    X, y = [*X, *X, *short], np.r_[y, y, rng.normal(size=60)]
    expected = twin.loo_error(KERNEL(X), y, 0.1, np.ones(140), True, np.r_[:40, :40, 40:100])
    assert rk.KernelRidge(KERNEL, alpha=0.1).fit(X, y).loo_error_ == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(5))
def test_a_small_vocabulary_is_reordered_by_chance(seed):
    rng = np.random.default_rng(seed)
    X, y = np.eye(2)[rng.integers(2, size=(150, 12))], rng.normal(size=150)
    expected = twin.loo_error(KERNEL(X), y, 0.1, np.ones(150), True)
    assert rk.KernelRidge(KERNEL, alpha=0.1).fit(X, y).loo_error_ == pytest.approx(expected)


def test_large_group_numbers_keep_every_digit():
    (X, y), model = twin.sample(60), rk.KernelRidge(KERNEL, alpha=0.1)
    hashed = [-1] * 4 + [2**63 + i // 4 for i in range(56)]
    plain = model.fit(X, y, groups=np.arange(60) // 4).loo_error_
    assert model.fit(X, y, groups=hashed).loo_error_ == plain


A = rk.datasets.sphere_sequences(240, n_keys=4, d=4)
NORMAL = np.random.default_rng(0).normal(size=(48, 60, 4))


def windows(series, stride, length=20):
    cut = rk.preprocessing.SlidingWindows(length, stride=stride)
    return np.concatenate([cut.transform(each)[:5] for each in series])


def edited(X):
    X = X.copy()
    X[np.arange(len(X)), np.arange(len(X)) % X.shape[1]] = 1
    return X


BY_FIVES, BY_PAIRS = np.arange(240) // 5, np.arange(240) % 120
SHARED_KEYS = np.concatenate([A[:, :1], A[BY_FIVES, 1:]], axis=1)
RELATED = {
    "float16": (np.r_[A[:120], A[:120].astype(np.float16)], BY_PAIRS),
    "float16, then scaled": (np.r_[A[:120], A[:120].astype(np.float16)] * 3.3 + 1, BY_PAIRS),
    "twelve, with jitter": (A[np.arange(240) % 20] + 1e-6 * A, np.arange(240) % 20),
    "one token replaced": (np.r_[A[:120], edited(A[:120])], BY_PAIRS),
    "windows": (windows(NORMAL, 1), BY_FIVES),
    "windows that overlap by half": (windows(NORMAL, 10), BY_FIVES),
    "windows of rounded numbers": (windows(NORMAL[..., 0].round(2), 2), BY_FIVES),
    "windows of four letters": (windows(np.eye(4)[NORMAL.argmax(axis=2)], 1, 30), BY_FIVES),
    "windows with positions": (PositionalEncoding().transform(windows(NORMAL, 1)), BY_FIVES),
    "shared keys": (SHARED_KEYS, BY_FIVES),
    "two separate keys": (
        rk.CrossSequences(A[:, 0], A[np.arange(240) // 20, 1:3]),
        np.arange(240) // 20,
    ),
}


@pytest.mark.parametrize("case", RELATED)
def test_samples_that_share_rare_tokens_are_left_out_together(case, rng):
    (X, groups), order = RELATED[case], rng.permutation(240)
    X, groups = X[order], groups[order]
    y = rng.normal(size=240)[groups]
    expected = twin.loo_error(KERNEL(X), y, 0.1, np.ones(240), True, groups)
    assert rk.KernelRidge(KERNEL, alpha=0.1).fit(X, y).loo_error_ == pytest.approx(expected)


@pytest.mark.parametrize("solver", ["direct", "cg", "nystrom"])
@pytest.mark.parametrize("precomputed", [False, True])
def test_float16_copies_give_the_fit_of_true_groups(solver, precomputed):
    X, y = twin.sample(100, noise=0.5)
    X, y = np.r_[X, X.astype(np.float16)], np.tile(y, 2)
    model = rk.KernelRidge("precomputed" if precomputed else KERNEL, solver=solver)
    X = KERNEL(X) if precomputed else X
    found, told = (model.fit(X, y, groups=g).dual_coef_ for g in (None, np.arange(200) % 100))
    assert np.array_equal(found, told)
    assert (model.loo_error_ or model.holdout_error_) > 0.5**2 / 2


def test_float16_copies_far_from_zero():
    X = rk.Sequences(np.r_[A[:120] + 100, (A[:120] + 100).astype(np.float16)])
    assert np.array_equal(related_groups(X, np.ones(240), None), BY_PAIRS)


def test_the_tokens_of_overlapping_windows_are_left_out_together(rng):
    tokens = rk.PerToken(windows(NORMAL[:12], 1, 8))
    y, model = rng.normal(size=12)[tokens.groups // 5], rk.KernelRidge(alpha=0.1)
    model.set_params(kernel=rk.AttentionKernel(query="all"))
    expected = twin.loo_error(model.kernel(tokens), y, 0.1, np.ones(480), True, tokens.groups // 5)
    assert model.fit(tokens, y).loo_error_ == pytest.approx(expected)


def test_the_windows_of_one_series_are_left_out_in_blocks(rng):
    starts = rng.permutation(500)
    X = rk.preprocessing.SlidingWindows(10).transform(rng.normal(size=509))[starts]
    labels = related_groups(rk.Sequences(X), np.ones(500), None)[np.argsort(starts)]
    assert np.bincount(labels).max() <= 100
    assert 4 <= np.count_nonzero(np.diff(labels)) <= 12


INDEPENDENT = {
    "two numbers": lambda rng: rng.normal(size=(2000, 2, 1)),
    "one number": lambda rng: rng.normal(size=(2000, 1, 1)),
    "points of a curve": lambda rng: np.sin(np.arange(9) + 6 * rng.random((2000, 1)))[..., None],
    "whole numbers near a level": lambda rng: (
        rng.uniform(0, 500, (1000, 1, 1)) + 2 * rng.normal(size=(1000, 24, 1))
    ).round(),
    "words": lambda rng: rng.normal(size=(1000, 3))[rng.integers(1000, size=(400, 50))],
    "four letters": lambda rng: np.eye(4)[rng.integers(4, size=(500, 100))],
    "sums of two digits": lambda rng: np.eye(11)[
        np.c_[rng.integers(10, size=(400, 2)), [10] * 400]
    ],
}


@pytest.mark.parametrize("case", INDEPENDENT)
def test_independent_samples_stay_apart(case, rng):
    X = rk.Sequences(INDEPENDENT[case](rng))
    assert len(set(related_groups(X, np.ones(len(X)), None))) == len(X)


@pytest.mark.parametrize("n_templates", [8, 20, 60])
def test_a_class_may_be_a_template(n_templates, rng):
    vectors, y = rng.normal(size=(2000, 8)), rng.integers(n_templates, size=600)
    X = vectors[np.c_[20 * y[:, None] + np.arange(10), rng.integers(2000, size=(600, 4))]]
    model = rk.KernelRidgeClassifier(KERNEL).fit(X[:300], y[:300])
    assert model.score(X[300:], y[300:]) > 0.95


@pytest.mark.parametrize("n_free", [0, 2])
def test_what_a_twelfth_of_the_samples_hold_is_not_rare(n_free, rng):
    kinds = np.arange(240) % 12
    X, y = np.concatenate([A[kinds], A[:, :n_free] / 3], axis=1), rng.normal(size=12)[kinds]
    model = rk.KernelRidge(KERNEL).fit(X, y + 0.1 * rng.normal(size=240))
    assert model.loo_error_ < 0.1 * model.baseline_error_

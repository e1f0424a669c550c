"""Class weights, and probabilities from left-out scores."""

import numpy as np
import pytest
import ridge_twin as twin
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression, RidgeClassifier

import rfkernels as rk

X, Y = twin.sample(60)
LABELS = np.array(["low", "mid", "top"])[np.digitize(Y, np.quantile(Y, [0.6, 0.85]))]
FINITE = rk.AttentionKernel().finite(3)


@pytest.mark.parametrize("class_weight", ["balanced", {"top": 5.0, "low": 0.5}])
def test_class_weights_are_scikit_learns(class_weight, tmp_path):
    model = rk.KernelRidgeClassifier(FINITE, alpha=0.1, class_weight=class_weight).fit(X, LABELS)
    theirs = RidgeClassifier(0.1, class_weight=class_weight).fit(FINITE.features(X), LABELS)
    expected = theirs.decision_function(FINITE.features(X))
    np.testing.assert_allclose(model.decision_function(X), expected, atol=1e-9)
    model.save(tmp_path / "model.npz")
    assert rk.load(tmp_path / "model.npz").class_weight == class_weight


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_weight": {"Top": 2}}, "'Top', which is not among"),
        ({"class_weight": {"top": -2}}, r"class_weight\['top'\] must be"),
        ({"class_weight": {"top": 0, "mid": 0}}, "1 class"),
        ({"class_weight": "even"}, "must be a dict"),
        ({"probability": "yes"}, "probability must be"),
        ({"probability": True, "solver": "cg"}, "CalibratedClassifierCV"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        rk.KernelRidgeClassifier(**options).fit(X, LABELS)


@pytest.mark.parametrize("kernel", [rk.AttentionKernel(), FINITE], ids=["dual", "primal"])
@pytest.mark.parametrize("groups", [np.arange(60), np.arange(60) // 3, np.arange(60) % 3])
def test_two_classes_get_platts_scaling_of_real_refits(kernel, groups, tmp_path):
    y, K = LABELS == "low", kernel(X)
    model = rk.KernelRidgeClassifier(kernel, alpha=0.1, class_weight={True: 2}, probability=True)
    model.fit(X, y, groups=groups)
    scores = np.empty((60, 1))
    for out in groups == np.unique(groups)[:, None]:
        coef, intercept = twin.fit(K[~out][:, ~out], 2.0 * y[~out] - 1, 0.1, 1.0 + y[~out], True)
        scores[out, 0] = K[out][:, ~out] @ coef + intercept
    soft = np.where(y, 1 - 1 / (y.sum() + 2), 1 / ((~y).sum() + 2))
    platt = LogisticRegression(C=1e12, tol=1e-10)
    platt.fit(np.tile(scores, (2, 1)), np.arange(120) < 60, np.append(soft, 1 - soft))
    expected = platt.predict_proba(model.decision_function(X)[:, None])
    np.testing.assert_allclose(model.predict_proba(X), expected, atol=1e-5)
    model.save(tmp_path / "model.npz")
    assert np.array_equal(rk.load(tmp_path / "model.npz").predict_proba(X), model.predict_proba(X))


def test_probabilities_come_near_the_true_ones(rng):
    X = rk.datasets.sphere_sequences(1000, 1, 3)
    truth = softmax(2 * X[:, 1] + [1, 0, -1], axis=1)
    y = (truth.cumsum(axis=1) < rng.uniform(size=(1000, 1))).sum(axis=1)
    model = rk.KernelRidgeClassifier(rk.SetKernel(0.1), probability=True).fit(X[:700, 1:], y[:700])
    assert np.abs(model.predict_proba(X[700:, 1:]) - truth[700:]).mean() < 0.05


def test_labels_that_cannot_be_learnt_get_their_frequencies(rng):
    y = rng.permutation(60) < 15
    model = rk.KernelRidgeClassifier(rk.AttentionKernel(), alpha=1e9, probability=True).fit(X, y)
    np.testing.assert_allclose(model.predict_proba(X)[:, 1], 0.25, atol=0.01)


def test_shuffled_tokens_keep_their_scores(rng):
    tokens, y, order = rk.PerToken(X), X[..., 0].ravel() > 0, rng.permutation(240)
    model = rk.KernelRidgeClassifier(rk.TransformerKernel(), alpha=0.1, probability=True)
    expected = model.fit(tokens, y).predict_proba(tokens)
    found = model.fit(tokens[order], y[order]).predict_proba(tokens)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_probabilities_must_be_asked_for_before_the_fit():
    model = rk.KernelRidgeClassifier(rk.AttentionKernel()).fit(X, LABELS)
    assert not hasattr(model, "predict_proba")
    with pytest.raises(ValueError, match="Fit it again"):
        model.set_params(probability=True).predict_proba(X)


@pytest.mark.parametrize("kernel", [None, rk.AttentionKernel()], ids=repr)
@pytest.mark.parametrize("n_others", [1, 2])
def test_a_rare_class_with_large_tokens(kernel, n_others, tmp_path):
    X, is_large = rk.datasets.sphere_sequences(800, n_keys=4, d=4), np.arange(800) % 40 == 0
    y = np.where(is_large, 2, (X[:, 1:, 0].mean(axis=1) > 0) * (n_others - 1))
    X[is_large] *= 10
    rk.KernelRidgeClassifier(kernel, probability=True).fit(X[:400], y[:400]).save(tmp_path / "m")
    probabilities = rk.load(tmp_path / "m").predict_proba(X[400:])
    assert np.median(probabilities[is_large[400:], -1]) > 0.9
    ordinary, truth = probabilities[~is_large[400:]], y[400:][~is_large[400:]]
    accuracy = np.mean(ordinary.argmax(axis=1) == truth)
    assert ordinary.max(axis=1).mean() == pytest.approx(accuracy, abs=0.1)
    assert accuracy > 0.9
    assert ordinary[:, -1].max() < 0.1


def test_a_huge_ridge_does_not_make_every_held_out_class_wrong():
    model = rk.KernelRidgeClassifier(rk.AttentionKernel(), alpha=1e9).fit(X, np.arange(60) % 2)
    error, standard_error, guessing = model._fitted.error_rates
    assert abs(error - 0.5) < 2 * standard_error < 0.2
    assert guessing == 0.5

"""A key's share is what the model predicts from that key alone, over the number of keys."""

import numpy as np
import pytest
import ridge_twin as twin
from kernel_cases import random_sequences

import rfkernels as rk
from rfkernels._kernels import shares as module

A = rk.BiasedAttentionKernel(-1.5)


@pytest.fixture
def X(rng):
    return random_sequences(rng, A, rng.integers(2, 6, 30))


def fitted(kernel, X, **options):
    y = np.random.default_rng(1).normal(size=(len(X), 2))
    return rk.KernelRidge(kernel, alpha=0.1, **options).fit(X, y)


@pytest.mark.parametrize(
    "kernel",
    [A, A.ntk(), A.finite(3), A.ntk().finite(20), 2 * A + rk.SmoothAttentionKernel(tol=1e-3)],
    ids=repr,
)
def test_shares_are_predictions_from_single_keys(kernel, X):
    model = fitted(kernel, X)
    for x, shares in zip(X[:4], model.explain(X[:4]), strict=True):
        alone = model.predict([[x[0], key] for key in x[1:]]) - model.intercept_
        np.testing.assert_allclose(shares, alone / len(alone), atol=1e-11)


@pytest.mark.parametrize(
    ("kernel", "not_keys"),
    [
        (rk.AttentionKernel(query="last"), 1),
        (rk.ExpAttentionKernel(query="mean"), 0),
        (rk.AttentionKernel(query="all"), 0),
        (rk.AttentionKernel(query="all", causal=True).ntk(), 0),
        (rk.AttentionKernel(query="all", causal=True).ntk().finite(1), 0),
        (A + 0.5 * rk.SetKernel(), 0),
    ],
    ids=repr,
)
@pytest.mark.parametrize("solver", ["direct", "nystrom"])
def test_shares_add_up_with_every_query(kernel, not_keys, solver, X, monkeypatch):
    monkeypatch.setattr(module, "_NUMBERS_HELD", 200)
    model = fitted(kernel, X, solver=solver, rank=12)
    shares = model.explain(X[:9])
    assert [len(each) for each in shares] == [len(x) - not_keys for x in X[:9]]
    totals = [each.sum(axis=0) + model.intercept_ for each in shares]
    np.testing.assert_allclose(totals, model.predict(X[:9]), atol=1e-9)


def test_parts_with_different_keys_meet_at_the_right_tokens(X):
    model, x = fitted(A + rk.SetKernel(), X), X[0]
    expected = rk.SetKernel()(x[:, None], X) / len(x)
    expected[1:] += A([[x[0], key] for key in x[1:]], X) / (len(x) - 1)
    np.testing.assert_allclose(model.explain([x])[0], expected @ model.dual_coef_, atol=1e-11)


def test_other_kinds_of_batch(X):
    cross = rk.CrossSequences(X[::-1], X)
    causal = rk.ExpAttentionKernel(weight_variance=0.01, query="all", causal=True)
    for kernel, batch, counts in (
        (A + rk.SetKernel(), cross, [len(x) for x in X[:2]]),
        (A + rk.SetKernel(), rk.PerToken(cross), [len(X[0])] * 2),
        (causal, rk.PerToken(X), [1, 2]),
    ):
        model = fitted(kernel, batch)
        shares = model.explain(batch[:2])
        assert [len(each) for each in shares] == counts
        totals = [each.sum(axis=0) + model.intercept_ for each in shares]
        np.testing.assert_allclose(totals, model.predict(batch[:2]), atol=1e-10)
    assert model.explain(batch[:0]) == []


def test_a_classifier_explains_its_scores():
    X, y = twin.sample(40)
    model = rk.KernelRidgeClassifier().fit(X, y > np.median(y))
    totals = np.sum(model.explain(X), axis=1) + model.intercept_
    np.testing.assert_allclose(totals, model.decision_function(X), atol=1e-9)


@pytest.mark.parametrize(
    ("kernel", "culprit"),
    [
        (A + A.readout(), r"in Biased[^ ]*\.readout"),
        (A.normalized(), "normalized"),
        (A * A, r"\) \* Biased"),
        (A + rk.SoftmaxAttentionKernel(width=5).ntk(), "in Softmax"),
        (rk.TransformerKernel(), "Transformer"),
        (rk.MLPKernel(), "MLP"),
    ],
)
def test_kernels_whose_keys_interact_are_refused(kernel, culprit):
    X, y = twin.sample(20)
    with pytest.raises(ValueError, match=f"{culprit}.* depends on the other keys"):
        rk.KernelRidge(kernel).fit(X, y).explain(X)


def test_a_precomputed_matrix_is_refused():
    X, y = twin.sample(20)
    with pytest.raises(ValueError, match="needs the keys"):
        rk.KernelRidge("precomputed").fit(A(X), y).explain(A(X))

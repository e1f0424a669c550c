"""Models of single tokens."""

import numpy as np
import pandas as pd
import pytest
import ridge_twin as twin
from probes import small_cluster
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline

import rfkernels as rk

RNG = np.random.default_rng(0)
X = [RNG.normal(size=(n, 3)) / 2 for n in RNG.integers(1, 6, size=20)]
NESTED = [np.cumsum(x[:, 0]) + 0.1 * RNG.normal(size=len(x)) for x in X]
TOKENS, Y = rk.PerToken(X), np.concatenate(NESTED)
NEW = rk.PerToken(RNG.normal(size=(3, 4, 3)) / 2)[[9, 0, 5, 1, 8]]
ROWS = RNG.permutation(len(Y))[:45]
DEEP = rk.TransformerKernel(2, causal=True)
KERNELS = [
    DEEP.ntk(),
    DEEP.finite(8),
    rk.TransformerKernel(attention="softmax").ntk().finite(3),
    rk.AttentionKernel(query="all"),
    rk.SmoothAttentionKernel(query="all", causal=True, weight_variance=0.05),
    rk.SoftmaxAttentionKernel(width=5, query="all", causal=True),
]


@pytest.mark.parametrize("kernel", KERNELS, ids=repr)
@pytest.mark.parametrize("solver", ["direct", "cg", "nystrom"])
def test_some_shuffled_rows_give_the_dense_solution(kernel, solver, tmp_path):
    weights = np.r_[0, 0, np.linspace(0.5, 2, 43)]
    gram, y = kernel(TOKENS)[np.ix_(ROWS, ROWS)], Y[ROWS]
    coef, intercept = twin.fit(gram[2:, 2:], y[2:], 0.1, weights[2:], True)
    model = rk.KernelRidge(kernel, alpha=0.1, solver=solver, tol=1e-11).fit(
        TOKENS[ROWS], y, weights
    )
    expected = kernel(NEW, TOKENS)[:, ROWS[2:]] @ coef + intercept
    np.testing.assert_allclose(model.predict(NEW), expected, atol=1e-6)
    dual = kernel(NEW, TOKENS[ROWS]) @ model.dual_coef_ + model.intercept_
    np.testing.assert_allclose(dual, expected, atol=1e-6)
    model.save(tmp_path / "model.npz")
    loaded = rk.load(tmp_path / "model.npz")
    assert np.array_equal(loaded.predict(NEW), model.predict(NEW))
    with pytest.raises(ValueError, match="of the training data are single tokens"):
        loaded.predict(X)


def test_deviations_follow_their_rows():
    model, order = rk.KernelRidge(DEEP).fit(TOKENS[ROWS], Y[ROWS]), np.argsort(NEW.groups)
    both = np.array(model.predict(NEW, return_std=True))
    np.testing.assert_allclose(both[:, order], model.predict(NEW[order], return_std=True))


def left_out_error(tokens, y, groups):
    folds, model = GroupKFold(len(set(groups))), rk.KernelRidge(DEEP, alpha=0.1)
    return np.mean((cross_val_predict(model, tokens, y, groups=groups, cv=folds) - y) ** 2)


def test_a_fit_leaves_out_sequences_with_their_copies():
    few = [np.r_[X[0][:1], x] for x in X[:5]]  # A causal kernel sees one first token in all.
    tokens = rk.PerToken(few + few[:1])
    y = RNG.normal(size=len(tokens))
    model = rk.KernelRidge(DEEP, alpha=0.1)
    assert model.fit(tokens, y).loo_error_ == pytest.approx(
        left_out_error(tokens, y, tokens.groups % 5)
    )
    rows = np.arange(len(y))
    assert model.fit(tokens, y, groups=rows).loo_error_ == pytest.approx(
        left_out_error(tokens, y, rows)
    )


def test_a_fit_on_one_sequence_leaves_out_rows():
    tokens, y = rk.PerToken([np.concatenate(X[:4])]), np.concatenate(NESTED[:4])
    error = rk.KernelRidge(DEEP, alpha=0.1).fit(tokens, y).loo_error_
    assert error == pytest.approx(left_out_error(tokens, y, np.arange(len(y))))


def test_labels_may_come_by_sequence():
    model = rk.KernelRidge(DEEP)
    expected = model.fit(TOKENS, Y, np.abs(Y)).predict(NEW)
    for form in (
        NESTED,
        [each.tolist() for each in NESTED],
        pd.Series(NESTED),
        pd.DataFrame({"y": NESTED}),
    ):
        assert np.array_equal(
            model.fit(TOKENS, form, [abs(y) for y in NESTED]).predict(NEW), expected
        )
        assert model.score(TOKENS, form) == model.score(TOKENS, Y)
    assert model.fit(TOKENS, [np.c_[y, y] for y in NESTED]).predict(NEW).shape == (5, 2)

    square, y = rk.PerToken(RNG.normal(size=(6, 3, 3))), RNG.normal(size=(6, 3))
    assert np.array_equal(
        model.fit(square, y).predict(NEW), model.fit(square, y.ravel()).predict(NEW)
    )

    tags = [["up" if value > 0 else "down" for value in y] for y in NESTED]
    tagger = rk.KernelRidgeClassifier(DEEP).fit(TOKENS, tags)
    assert (
        tagger.score(TOKENS, tags) == np.mean(tagger.predict(TOKENS) == np.concatenate(tags)) > 0.8
    )


def test_labels_that_do_not_fit_are_refused():
    for y, message in [
        (np.arange(20), f"{len(Y)} tokens in 20 sequences, but y has length 20"),
        ([NESTED[0], NESTED[1][:-1], *NESTED[2:]], r"Sequence 1 of X has \d tokens, but y\[1\]"),
        ([["a"] * (len(y) - 1) + [None] for y in NESTED], r"y\[0\]\[\d\] is NaN or missing"),
        ([NESTED[0], None, *NESTED[2:]], r"y\[1\] is no array"),
        ([dict(enumerate(y)) for y in NESTED], "or an array for each sequence"),
    ]:
        with pytest.raises(ValueError, match=message):
            rk.KernelRidgeClassifier(DEEP).fit(TOKENS, y)


def test_nested_labels_need_rows_in_order():
    with pytest.raises(ValueError, match="out of order"):
        rk.KernelRidge(DEEP).fit(rk.PerToken(np.ones((4, 3, 2)))[::-1], np.ones((4, 3)))


def test_frames_of_labels_are_read_by_rows():
    square, y = rk.PerToken(RNG.normal(size=(6, 3, 3))), RNG.normal(size=(6, 3, 3))
    framed, plain = (
        rk.KernelRidge(DEEP).fit(square, each) for each in ([*map(pd.DataFrame, y)], y)
    )
    assert np.array_equal(framed.predict(NEW), plain.predict(NEW))


def test_exploded_tags_and_the_label_to_ignore():
    tags = pd.Series([[1 if value > 0 else -100 for value in y] for y in NESTED]).explode()
    with pytest.raises(ValueError, match="-100, which looks like a missing one"):
        rk.KernelRidgeClassifier(DEEP).fit(TOKENS, tags)
    kept = rk.KernelRidgeClassifier(DEEP, class_weight={-100: 1}).fit(TOKENS, tags)
    assert kept.classes_.tolist() == [-100, 1]


@pytest.mark.parametrize("y", [Y > 0, [y > 0 for y in NESTED]], ids=["flat", "nested"])
def test_the_tags_of_plain_sequences_name_the_remedy(y):
    with pytest.raises(ValueError, match=r"pass rk.PerToken"):
        rk.KernelRidgeClassifier(DEEP).fit(X, y)


def test_a_causal_first_token_is_blind():
    kernel = rk.TransformerKernel(causal=True, pooling="first")
    with pytest.warns(UserWarning, match="pooling='last'"):
        rk.KernelRidge(kernel).fit([np.r_[X[0][:1], x] for x in X], np.arange(20))


def test_copies_that_are_cut_or_rounded_stay_with_their_originals():
    Z, model = RNG.normal(size=(5, 6, 3)), rk.KernelRidge(DEEP, alpha=0.1)
    one, twice = rk.PerToken(Z[:1]), np.r_[0:6, 0:6]
    for tokens, groups in [
        (rk.PerToken([*Z, *Z[:, :4], *Z[:, :5]]), None),
        (rk.PerToken([*Z, *Z.astype(np.float32)]), None),
        (rk.PerToken(Z[[0, 0]]), twice),
        (one[twice], twice),
    ]:
        y = RNG.normal(size=len(tokens))
        expected = left_out_error(tokens, y, tokens.groups % 5 if groups is None else groups)
        assert model.fit(tokens, y).loo_error_ == pytest.approx(expected)


def test_preprocessing_keeps_the_rows_and_their_positions():
    steps = rk.preprocessing.UnitTokens(), rk.preprocessing.PositionalEncoding()
    model = make_pipeline(*steps, rk.KernelRidge(DEEP)).fit(TOKENS[ROWS], Y[ROWS])
    seen = [X[i] for i in np.unique(TOKENS.groups[ROWS])]
    np.testing.assert_allclose(steps[0].mean_, np.concatenate(seen).mean(axis=0))
    prepared = rk.PerToken(steps[1].transform(steps[0].transform(X)))
    expected = rk.KernelRidge(DEEP).fit(prepared[ROWS], Y[ROWS]).predict(prepared)
    np.testing.assert_allclose(model.predict(TOKENS), expected)


def test_indexing():
    assert TOKENS.shape == (len(Y), 3)
    assert np.array_equal(TOKENS[ROWS][::2].groups, TOKENS.groups[ROWS[::2]])
    assert (len(TOKENS[Y > 0]), len(TOKENS[-1]), len(TOKENS[[]])) == ((Y > 0).sum(), 1, 0)
    assert repr(NEW) == "<PerToken: 5 tokens of 3 sequences, d=3>"
    with pytest.raises(IndexError):
        TOKENS[len(Y)]


def test_a_file_with_places_beyond_its_tokens_is_refused(tmp_path):
    rk.KernelRidge(DEEP).fit(TOKENS, Y).save(path := tmp_path / "model.npz")
    with np.load(path) as file:
        arrays = dict(file)
    np.savez(path, **arrays | {"places": arrays["places"] + 1})
    with pytest.raises(ValueError, match="places are not among its tokens"):
        rk.load(path)


@pytest.mark.slow
def test_on_a_cluster():
    with small_cluster() as client:
        for kernel in [*KERNELS, rk.TransformerKernel(attention="softmax")]:
            computed = rk.distributed.gram(kernel, TOKENS, NEW, chunks=17).compute()
            np.testing.assert_allclose(computed, kernel(TOKENS, NEW), atol=1e-11)
            models = (
                rk.KernelRidge(kernel, alpha=0.1, solver="cg", client=c) for c in (client, None)
            )
            there, here = (model.fit(TOKENS[ROWS], Y[ROWS]).predict(NEW) for model in models)
            np.testing.assert_allclose(there, here, atol=1e-6)

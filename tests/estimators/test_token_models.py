"""Estimators, files and Dask on `Tokens`."""

import pickle

import numpy as np
import pandas as pd
import pytest
import ridge_twin as twin
from matplotlib.figure import Figure
from probes import small_cluster
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

import rfkernels as rk
from rfkernels._gram.file import fingerprint_of
from rfkernels.exceptions import InputError

RNG = np.random.default_rng(0)
IDS = RNG.integers(4, size=(160, 6))
TEXT = ["".join("ACGT"[i] for i in row) for row in IDS]
Y = (IDS == 0).mean(axis=1) + 0.01 * RNG.normal(size=len(IDS))
EMBEDDINGS, POSITIONS = RNG.normal(size=(9, 70)) / 8, RNG.normal(size=(8, 70)) / 16
ALL = rk.AttentionKernel(query="all")
FORMS = {
    "letters": (rk.Tokens(TEXT), np.eye(4)[IDS]),
    "embeddings": (
        rk.Tokens(IDS, EMBEDDINGS, positions=POSITIONS),
        EMBEDDINGS[IDS] + POSITIONS[:6],
    ),
    "named": (
        rk.Tokens(TEXT, dict(zip("ACGT", EMBEDDINGS[:4, :3], strict=True))),
        EMBEDDINGS[IDS, :3],
    ),
}
every_form = pytest.mark.parametrize(("X", "dense"), FORMS.values(), ids=FORMS)


@every_form
@pytest.mark.parametrize("solver", ["direct", "cg", "nystrom"])
def test_solvers_and_saved_models_give_the_dense_solution(X, dense, solver, tmp_path):
    coef, intercept = twin.fit(ALL(dense[:60]), Y[:60], 0.1, np.ones(60), True)
    model = rk.KernelRidge(ALL, alpha=0.1, solver=solver, tol=1e-10, cache_dir=tmp_path)
    predicted = model.fit(X[:60], Y[:60]).predict(X[60:])
    np.testing.assert_allclose(predicted, ALL(dense[60:], dense[:60]) @ coef + intercept, atol=1e-7)
    model.save(tmp_path / "model.npz")
    for twin_model in (rk.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))):
        assert np.array_equal(twin_model.predict(X[60:]), predicted)


def test_the_primal_solver_takes_a_new_letter():
    kernel = rk.AttentionKernel().finite(1)
    primal, dual = (rk.KernelRidge(kernel, alpha=0.1, solver=s) for s in ("auto", "cg"))
    ours, theirs = (each.fit(TEXT, Y).predict(["ANGT"]) for each in (primal, dual))
    assert primal.solver_ == "primal"
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)


def test_a_model_keeps_its_tables_once_and_applies_them(tmp_path):
    X, new = FORMS["embeddings"][0], np.array([[8, 7, 0, 1, 5, 2, 2, 6]])
    rk.KernelRidge().fit(X, Y).save(path := tmp_path / "model.npz")
    assert path.stat().st_size < FORMS["embeddings"][1].nbytes / 8
    model = rk.load(path)
    expected = model.predict(EMBEDDINGS[new] + POSITIONS)
    for given in (rk.Tokens(new), rk.Tokens(new, EMBEDDINGS)):
        np.testing.assert_allclose(model.predict(given), expected, rtol=1e-8)
    with pytest.raises(
        InputError, match=r"Token 1 of sequence 0 of X is 9\. The embeddings have 9"
    ):
        model.predict(rk.Tokens([[0, 9]]))


def test_separate_queries_keep_their_own_positions(tmp_path):
    def crossed(rows, *tables, positions=None):
        keys = rk.Tokens(IDS[rows, 2:], *tables, positions=positions)
        return rk.PerToken(rk.CrossSequences(rk.Tokens(IDS[rows, :2], *tables), keys))

    model = rk.KernelRidge(rk.AttentionKernel(), alpha=0.1)
    model.fit(crossed(slice(40), EMBEDDINGS, positions=POSITIONS), Y[:80]).save(tmp_path / "m.npz")
    dense = rk.CrossSequences(EMBEDDINGS[IDS[40:, :2]], EMBEDDINGS[IDS[40:, 2:]] + POSITIONS[:4])
    predicted = rk.load(tmp_path / "m.npz").predict(crossed(slice(40, None)))
    np.testing.assert_allclose(predicted, model.predict(rk.PerToken(dense)), rtol=1e-9)


def test_a_new_symbol_is_a_new_direction():
    ours = rk.KernelRidge(ALL, alpha=0.1).fit(TEXT, Y).predict(["ANNA", "T-"])
    theirs = rk.KernelRidge(ALL, alpha=0.1).fit(np.eye(6)[IDS], Y)
    np.testing.assert_allclose(ours, theirs.predict([np.eye(6)[[0, 4, 4, 0]], np.eye(6)[[3, 5]]]))


def test_a_model_warns_if_most_symbols_are_new():
    with pytest.warns(rk.exceptions.DataWarning, match=r"such as 'g'.*letter case"):
        rk.KernelRidge(ALL).fit(TEXT, Y).predict(["gattaca"])


def test_words_and_named_columns_survive_a_file(tmp_path):
    frame = pd.DataFrame(EMBEDDINGS[:4, :3], ["an", "b", "été", "d"], ["x", "y", "z"])
    words = frame.index.to_numpy()[IDS].tolist()
    model = rk.KernelRidge(ALL).fit(rk.Tokens(words, frame), Y)
    model.save(tmp_path / "model.npz")
    for X in (words, rk.Tokens(words, frame[["z", "x", "y"]])):
        predicted = rk.load(tmp_path / "model.npz").predict(X)
        np.testing.assert_allclose(predicted, model.predict(EMBEDDINGS[IDS, :3]), atol=1e-8)


def test_a_transformer_keeps_no_tables_and_says_so(tmp_path):
    X, dense = FORMS["embeddings"]
    pipeline = make_pipeline(rk.preprocessing.UnitTokens(), rk.KernelRidge(ALL)).fit(X, Y)
    rk.save(pipeline, tmp_path / "model.npz")
    np.testing.assert_allclose(pipeline.predict(X), pipeline.predict(dense))
    for lacking in (rk.Tokens(IDS), rk.Tokens(IDS, EMBEDDINGS)):
        with pytest.raises(InputError, match="fitted on Tokens with embeddings, with positions"):
            rk.load(tmp_path / "model.npz").predict(lacking)


def test_strings_label_each_letter():
    text = ["ab ab ab", "b ab a", " ab ab"] * 3
    model = rk.KernelRidgeClassifier(rk.AttentionKernel(query="all", causal=True), alpha=1e-3)
    model.fit(rk.PerToken([each[:-1] for each in text]), [each[1:] for each in text])
    assert "".join(model.predict(rk.PerToken(["ab ab"]))) == "b ab "


def test_the_default_fit_finds_positions_in_strings_only_if_they_matter():
    y = 1.0 * (IDS[:, 1] == 0) - (IDS[:, 4] == 0)
    assert rk.KernelRidge().fit(TEXT[:120], y[:120]).score(TEXT[120:], y[120:]) > 0.9
    assert "positions=1" not in repr(rk.KernelRidge().fit(TEXT, Y).kernel_)


def test_the_default_fit_scales_embeddings_as_it_does_their_vectors():
    table = 50 * EMBEDDINGS + 1000
    ours, theirs = (rk.KernelRidge().fit(X, Y) for X in (rk.Tokens(IDS, table), table[IDS]))
    assert repr(ours.kernel_) == repr(theirs.kernel_)
    assert "standardised" in repr(ours.kernel_)
    np.testing.assert_allclose(ours.predict(rk.Tokens(IDS)), theirs.predict(table[IDS]), atol=1e-6)


@pytest.mark.slow
@every_form
def test_the_wide_search(X, dense):
    model = rk.KernelRidge("auto").fit(X[:120], Y[:120])
    assert model.score(X[120:], Y[120:]) > 0.9
    assert np.isfinite([candidate.error for candidate in model.candidates_]).all()


def test_copies_are_held_out_together():
    text, noise = ["".join(RNG.choice(list("ACGT"), 30)) for _ in range(60)], RNG.normal(size=60)
    assert rk.KernelRidge(ALL).fit(text * 2, np.tile(noise, 2)).loo_error_ > 0.8 * noise.var()


def test_strings_in_scikit_learn_and_with_an_index():
    text, labels = (
        pd.Series(TEXT, [f"s{i}" for i in range(160)]),
        np.where(Y > 0.25, "rich", "poor"),
    )
    shuffled = pd.Series(labels, text.index).sample(frac=1, random_state=0)
    for kernel in (ALL, rk.MLPKernel()):
        assert rk.KernelRidgeClassifier(kernel).fit(text, shuffled).score(text, labels) > 0.95
    for X in (TEXT, rk.Tokens(TEXT)):
        assert cross_val_score(rk.KernelRidge(ALL), X, Y, cv=2).min() > 0.9
    assert rk.select_kernel(rk.KernelRidge(), [rk.MLPKernel(), ALL], TEXT, Y).score(TEXT, Y) > 0.9
    steps = rk.preprocessing.PositionalEncoding(), rk.KernelRidge(ALL)
    assert make_pipeline(*steps).fit(TEXT, Y).score(TEXT, Y) > 0.9


@every_form
@pytest.mark.parametrize("query", ["first", "last", "mean", "all"])
def test_explanations_name_the_keys(X, dense, query):
    ours, theirs = (
        rk.KernelRidge(rk.AttentionKernel(query=query), alpha=0.1).fit(each[:30], Y[:30])
        for each in (X, dense)
    )
    shares, keys = ours.explain(X[40:42])[1], {"first": slice(1, 6), "last": slice(5)}
    np.testing.assert_allclose(shares, theirs.explain(dense[40:42])[1], atol=1e-12)
    assert shares.index.tolist() == X[41][keys.get(query, slice(6))].tolist()


def test_explanations_of_classes_and_their_plot():
    labels = np.array(["low", "mid", "high"])[np.digitize(Y, [0.1, 0.4])]
    model = rk.KernelRidgeClassifier().fit(TEXT, labels)
    (shares,) = model.explain(["GATTAN"])
    assert shares.columns.tolist() == ["high", "low", "mid"]
    np.testing.assert_allclose(
        shares.sum() + model.intercept_, model.decision_function(["GATTAN"])[0]
    )
    ax = rk.plot.explanation(shares["high"], ax=Figure().subplots())
    assert "GATTAN".endswith("".join(label.get_text() for label in ax.get_xticklabels()))
    assert len(ax.get_xticklabels()) >= 5


def test_a_gram_file_resumes_only_for_the_same_tokens(tmp_path):
    forms = [
        *(X for X, _ in FORMS.values()),
        rk.Tokens(IDS),
        rk.Tokens(IDS + 1),
        rk.Tokens(IDS, EMBEDDINGS),
    ]
    assert len({fingerprint_of(X) for X in [*forms, rk.Tokens(IDS, 2 * EMBEDDINGS)]}) == 7
    assert fingerprint_of(rk.Tokens(TEXT)) == fingerprint_of(forms[0])
    for i, (X, dense) in enumerate(FORMS.values()):
        np.testing.assert_allclose(ALL(X, out=tmp_path / f"{i}.npy"), ALL(dense), rtol=1e-12)


@every_form
def test_dask(X, dense):
    matrix = rk.distributed.gram(ALL, X, X[:3], chunks=70).compute(scheduler="synchronous")
    np.testing.assert_allclose(matrix, ALL(dense, dense[:3]), rtol=1e-12)


@pytest.mark.slow
def test_a_cluster():
    with small_cluster() as client:
        for X, dense in FORMS.values():
            model = rk.KernelRidge(ALL, alpha=0.1, solver="cg", tol=1e-10, client=client).fit(X, Y)
            expected = rk.KernelRidge(ALL, alpha=0.1).fit(dense, Y).predict(dense)
            np.testing.assert_allclose(model.predict(X), expected, atol=1e-7)

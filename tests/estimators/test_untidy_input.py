"""Zero padding, other column names, labels in another order, and scikit-learn's global output."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from model_archive import contents, write
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline

import rfkernels as rk
from rfkernels import preprocessing as steps
from rfkernels._cli import main
from rfkernels.exceptions import InputError

KERNEL = rk.AttentionKernel()
RNG = np.random.default_rng(0)
N = 30
RAGGED = [RNG.normal(size=(2 + i % 4, 3)) for i in range(N)]
FULL = RNG.normal(size=(N, 5, 3))
Y = np.array([(x[1:, 0] * x[0, 0]).mean() for x in RAGGED])
SHUFFLE = RNG.permutation(N)
NAMES = [f"s{i}" for i in range(N)]


def ridge(kernel=KERNEL):
    return rk.KernelRidge(kernel, alpha=0.01)


def apply(model, X):
    result = model.predict(X) if hasattr(model, "predict") else model.transform(X)
    return np.array(list(result))


def padded(left=False):
    X = np.zeros((N, 5, 3))
    for row, x in zip(X, RAGGED, strict=True):
        row[slice(-len(x), None) if left else slice(len(x))] = x
    return X


@pytest.fixture
def reloaded(tmp_path):
    def reload(model):
        rk.save(model, tmp_path / "model.npz")
        return rk.load(tmp_path / "model.npz")

    return reload


either_side = pytest.mark.parametrize("left", [False, True])
every_step = pytest.mark.parametrize(
    "model",
    [
        ridge(),
        rk.KernelRidge(KERNEL, alpha=0.01, solver="nystrom", rank=3),
        rk.ConstrainedRegressor(KERNEL.finite(4), k1=1, k2=1, tol=1e-2),
        steps.GramTransformer(KERNEL),
        steps.NystromFeatures(KERNEL, rank=3),
        steps.StandardTokens(),
        steps.PositionalEncoding(),
        make_pipeline(steps.UnitTokens(center=False), ridge()),
    ],
    ids=lambda model: type(model).__name__,
)


@either_side
@every_step
def test_padding_is_refused_in_training_and_after(model, left, reloaded):
    X, message = padded(left), r"Sequences.from_padded\(X.* Sequences\(X\)"
    with pytest.raises(InputError, match=message):
        clone(model).fit(X, Y)
    model = clone(model).fit(RAGGED, Y)
    for each in (model, reloaded(model)):
        for new in (X, X.tolist(), X[1:2]):
            with pytest.raises(InputError, match=message):
                apply(each, new)
        assert len(apply(each, rk.Sequences(X))) == N


@either_side
def test_padding_is_refused_by_kernels_and_both_remedies_work(left):
    X, pooled = padded(left), rk.AttentionKernel(query="all")
    for call in (
        lambda: KERNEL(FULL, X),
        lambda: KERNEL.diag(X),
        lambda: KERNEL(rk.CrossSequences(FULL[:, 0], X)[:9]),
        lambda: KERNEL(rk.CrossSequences(X, FULL)),
        lambda: pooled(rk.PerToken(X)),
        lambda: rk.targets.key_power([1, 0, 0], 1)(X),
    ):
        with pytest.raises(InputError, match="from_padded"):
            call()
    assert_array_equal(KERNEL(rk.Sequences.from_padded(X, np.any(X, axis=2))), KERNEL(RAGGED))
    assert_allclose(KERNEL(rk.Sequences(X)), KERNEL(X + 1e-100), rtol=1e-12)
    assert_allclose(rk.MLPKernel()(X), rk.MLPKernel()(X + 1e-100), rtol=1e-12)


@every_step
def test_training_data_with_a_zero_token_allow_any_zeros_later(model, reloaded):
    X = FULL.copy()
    X[7, 2] = 0
    model = clone(model).fit(X, Y)
    for each in (model, reloaded(model), pickle.loads(pickle.dumps(model))):
        for new in (padded(), padded(left=True)[:1]):
            assert_array_equal(apply(each, new), apply(model, rk.Sequences(new)))


def test_zeros_are_judged_by_the_model_and_not_by_the_batch_or_the_file(tmp_path, capsys):
    X, pooled = padded(), rk.AttentionKernel(query="all")
    for wrap, kernel in [(rk.PerToken, pooled), (lambda X: rk.CrossSequences(FULL, X), KERNEL)]:
        batch = wrap(rk.Sequences(X))
        model = ridge(kernel).fit(batch, np.resize(Y, len(batch)))
        assert_array_equal(model.predict(wrap(X)), model.predict(batch))
    np.save(tmp_path / "X.npy", X)
    for training, status in [(rk.Sequences(X), 0), (RAGGED, 1)]:
        ridge().fit(training, Y).save(tmp_path / "model.npz")
        assert main(["predict", str(tmp_path / "model.npz"), str(tmp_path / "X.npy")]) == status
    assert "save a 'mask'" in capsys.readouterr().err


def test_a_model_from_an_older_file_refuses_no_zeros(tmp_path):
    (model := ridge().fit(RAGGED, Y)).save(path := tmp_path / "model.npz")
    header, arrays = contents(path)
    del header["held_zeros"]
    write(path, header, arrays)
    assert_array_equal(rk.load(path).predict(padded()), model.predict(rk.Sequences(padded())))


def test_scattered_zeros_are_new_to_a_model_but_no_padding():
    X, model = FULL.copy(), ridge().fit(FULL, Y)
    X[0, 0] = X[1, 2] = 0
    for new in (X, X[:1]):
        assert_allclose(model.predict(new), model.predict(new + 1e-100), rtol=1e-9)


@pytest.mark.parametrize("is_new", [False, True])
@pytest.mark.parametrize("middle", ["passthrough", steps.UnitTokens(center=False)])
@pytest.mark.parametrize("cutter", [steps.ImagePatches(2), steps.SlidingWindows(5)], ids=repr)
def test_blank_patches_and_runs_of_zeros_pass_a_pipeline(cutter, middle, is_new, reloaded):
    if isinstance(cutter, steps.ImagePatches):
        full = np.random.default_rng(1).normal(size=(N, 2, 10))
        blank = full * (np.arange(10) < 4)
    else:
        full = np.random.default_rng(1).normal(size=(N + 4, 2))
        blank = full * (np.arange(N + 4) < N - 3)[:, np.newaxis]
    tokens = cutter.transform(blank)
    with pytest.raises(InputError, match="padded"):
        KERNEL(np.array(tokens))
    assert_array_equal(KERNEL(tokens[::-1] / 2), KERNEL(rk.Sequences(tokens[::-1] / 2)))
    assert type(tokens.sum()) is np.float64
    pipeline = clone(make_pipeline(cutter, middle, ridge())).fit(full if is_new else blank, Y)
    expected = pipeline[1:].predict(rk.Sequences(tokens))
    assert_array_equal(reloaded(pipeline).predict(blank), expected)


@pytest.mark.parametrize("model", [ridge(), make_pipeline(steps.StandardTokens(), ridge())])
def test_other_column_names_are_refused_and_made_up_ones_are_none(model, tmp_path):
    model = clone(model).fit([pd.DataFrame(x, columns=[*"abc"]) for x in RAGGED], Y)
    with pytest.raises(InputError, match=r"\['z', 'y', 'x'\], but .* \['a', 'b', 'c'\]"):
        model.predict([pd.DataFrame(x, columns=[*"zyx"]) for x in RAGGED])
    for frame in (pd.DataFrame, pl.DataFrame):
        assert_array_equal(model.predict([frame(x) for x in FULL]), model.predict(FULL))
    np.savetxt(tmp_path / "X.txt", np.c_[np.arange(N).repeat(5), FULL.reshape(-1, 3)])
    headless = rk.read_sequences(tmp_path / "X.txt", by=0).X
    assert_array_equal(model.predict(headless), model.predict(FULL))


def test_windows_keep_the_names_of_columns_and_the_error_shows_those_that_differ():
    frame = pd.DataFrame(np.sin(np.arange(340.0) ** 2).reshape(34, 10), columns=[*"abcdefghij"])
    model = make_pipeline(steps.SlidingWindows(5), ridge()).fit(frame, Y)
    assert_array_equal(model.predict(frame.iloc[:, ::-1]), model.predict(frame.to_numpy()))
    with pytest.raises(InputError, match=r"\['z', .* \['j', "):
        model.predict(frame.rename(columns={"j": "z"}))


def from_table(ids):
    table = pd.DataFrame(np.concatenate(RAGGED), columns=[*"abc"])
    table["id"] = np.repeat(ids, [len(x) for x in RAGGED])
    return rk.read_sequences(table, by="id").X


def column(values, index):
    return pd.Series(list(values), index=index)


WITH_IDS = {
    "series": lambda ids: column(RAGGED, ids),
    "table": from_table,
    "indexed": lambda ids: from_table(ids)[::-1][np.arange(N)[::-1]],
    "pickled": lambda ids: pickle.loads(pickle.dumps(rk.Sequences(from_table(ids)))),
}


@pytest.mark.parametrize("ids", [NAMES, 3 * np.arange(N), pd.date_range("2020", periods=N)])
@pytest.mark.parametrize("source", WITH_IDS)
@pytest.mark.parametrize("first", ["passthrough", steps.StandardTokens()])
def test_labels_are_matched_by_id(first, source, ids):
    X, y = WITH_IDS[source](ids), column(Y, ids).iloc[SHUFFLE]
    model, expected = (clone(make_pipeline(first, ridge())) for _ in range(2))
    assert_array_equal(model.fit(X, y).predict(FULL), expected.fit(RAGGED, Y).predict(FULL))
    assert model.score(X, y) == expected.score(RAGGED, Y)


@pytest.mark.parametrize("kind", [rk.KernelRidge, rk.KernelRidgeClassifier])
def test_weights_and_groups_are_matched_by_id(kind):
    plain = {"y": (Y > 0) * 1, "sample_weight": 1 + np.arange(N) % 3, "groups": np.arange(N) // 3}
    turned = {name: column(each, NAMES).iloc[SHUFFLE] for name, each in plain.items()}
    X, expected = column(RAGGED, NAMES), kind(KERNEL).fit(RAGGED, **plain)
    for model in (
        kind(KERNEL).fit(X, **turned),
        rk.select_kernel(kind(KERNEL), [KERNEL], X, **turned),
    ):
        assert_array_equal(model.dual_coef_, expected.dual_coef_)
        assert model.loo_error_ == expected.loo_error_
    del plain["groups"], turned["groups"]
    assert model.score(X, **turned) == expected.score(RAGGED, **plain)


def test_every_kind_of_input_keeps_its_ids():
    X, y = column(RAGGED, NAMES), column(Y, NAMES).iloc[SHUFFLE]
    queries = pd.DataFrame(FULL[:, 0], index=NAMES)
    tags = [x[:, 0] for x in RAGGED]
    for model, given, plain in [
        (ridge(rk.MLPKernel()), (queries, y), (FULL[:, 0], Y)),
        (make_pipeline(steps.ImagePatches(1), ridge()), (X, y), (RAGGED, Y)),
        (ridge(), (X, pd.DataFrame({"a": y, "b": -y})), (RAGGED, np.c_[Y, -Y])),
        (
            ridge(),
            (rk.CrossSequences(queries[::-1], X), y),
            (rk.CrossSequences(FULL[:, 0], RAGGED), Y),
        ),
        (
            ridge(rk.AttentionKernel(query="all")),
            (rk.PerToken(X), column(tags, NAMES).iloc[SHUFFLE]),
            (rk.PerToken(RAGGED), tags),
        ),
    ]:
        assert_array_equal(model.fit(*given).predict(plain[0]), model.fit(*plain).predict(plain[0]))


def test_the_ids_of_files_match_what_pandas_reads(tmp_path):
    rows = [f"{i:03},{a!r},{b!r},{c!r}" for i, x in enumerate(RAGGED) for a, b, c in x.tolist()]
    (tmp_path / "X.csv").write_text("\n".join(["id,a,b,c", *rows]))
    np.savez(tmp_path / "named.npz", **dict(zip(NAMES, RAGGED, strict=True)))
    np.savez(tmp_path / "numbered.npz", *RAGGED)
    expected = ridge().fit(RAGGED, Y).predict(FULL)
    for name, by, y in [
        ("X.csv", "id", pd.Series(Y).iloc[SHUFFLE]),
        ("named.npz", None, column(Y, NAMES).iloc[SHUFFLE]),
        ("numbered.npz", None, column(Y, SHUFFLE)),  # It has no ids.
    ]:
        X = rk.read_sequences(tmp_path / name, by=by).X
        assert_array_equal(ridge().fit(X, y).predict(FULL), expected)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (SHUFFLE, SHUFFLE),
        (SHUFFLE, None),
        (None, SHUFFLE),
        (pd.Index(np.arange(N) + 1, name="id"), None),
        (None, pd.Index(np.arange(N) + 1, name="id")),
        (NAMES, SHUFFLE),
        (["a", "b", None] * 10,) * 2,
        (pd.MultiIndex.from_product([range(10), [*"abc"]]),) * 2,
    ],
)
def test_labels_that_are_in_order_stay_so_in_cross_validation(ours, theirs):
    X, y, folds = column(RAGGED, ours), column(Y, theirs), KFold(3, shuffle=True, random_state=0)
    assert_array_equal(ridge().fit(X, y).dual_coef_, ridge().fit(RAGGED, Y).dual_coef_)
    assert_array_equal(
        cross_val_score(ridge(), X, y, cv=folds), cross_val_score(ridge(), RAGGED, Y, cv=folds)
    )


@pytest.mark.parametrize(
    ("ours", "theirs", "fault"),
    [
        (NAMES, ["other", *NAMES[1:]], "it lacks s0, and X lacks other"),
        (["a", "b"] * 15, ["b", "a"] * 15, "some repeat"),
        (pd.RangeIndex(N, name="id"), pd.RangeIndex(1, N + 1, name="id"), "it lacks 0"),
    ],
)
def test_an_index_that_half_matches_is_refused(ours, theirs, fault):
    with pytest.raises(InputError, match=rf"{fault}.*y\.to_numpy\(\)"):
        ridge().fit(column(RAGGED, ours), column(Y, theirs))


@pytest.mark.parametrize("output", ["pandas", "polars"])
@pytest.mark.parametrize(
    ("parts", "X"),
    [
        ((steps.StandardTokens(), steps.PositionalEncoding(), steps.UnitTokens(), ridge()), FULL),
        ((steps.UnitTokens(), steps.GramTransformer(KERNEL), ridge("precomputed")), RAGGED),
        ((steps.NystromFeatures(KERNEL, rank=5), ridge(rk.MLPKernel())), column(RAGGED, NAMES)),
        ((steps.ImagePatches(2), ridge()), FULL),
        ((steps.SlidingWindows(5), ridge()), pd.DataFrame(FULL.reshape(-1, 3)[: N + 4])),
    ],
)
def test_pipelines_work_with_any_global_output(output, parts, X, reloaded):
    expected = clone(make_pipeline(*parts)).fit(X, Y).predict(X)
    with sklearn.config_context(transform_output=output):
        pipeline = clone(make_pipeline(*parts)).fit(X, Y)
        for each in (pipeline, reloaded(pipeline)):
            assert_allclose(each.predict(X), expected, rtol=0, atol=1e-10)

"""Sequences as other libraries hold them."""

import array
from collections import deque

import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.pipeline import make_pipeline

import rfkernels as rk
from rfkernels.preprocessing import NystromFeatures, UnitTokens

KERNEL = rk.AttentionKernel()
RAGGED = [np.random.default_rng(i).normal(size=(2 + i % 4, 3)) for i in range(30)]
LISTS = [sequence.tolist() for sequence in RAGGED]
FRAMES = [pd.DataFrame(sequence, columns=list("abc")) for sequence in RAGGED]
REORDERED = [frame[list("cab")] for frame in FRAMES]
Y = np.array([sequence[1:, 0].mean() for sequence in RAGGED])

CONTAINERS = {
    "polars frames": lambda: [pl.from_pandas(frame) for frame in FRAMES],
    "polars list column": lambda: pl.Series(LISTS),
    "polars array column": lambda: pl.Series(LISTS, dtype=pl.List(pl.Array(pl.Float64, 3))),
    "arrow array": lambda: pa.array(LISTS),
    "arrow chunks": lambda: pa.chunked_array([LISTS[:7], LISTS[7:]]),
    "arrow tables": lambda: [pa.table(frame) for frame in FRAMES],
    "parquet column": lambda: pa.array(LISTS).to_pandas(),
    "pandas column": lambda: pd.Series(RAGGED, index=range(30, 0, -1)),
    "dict values": lambda: dict(enumerate(RAGGED)).values(),
    "deques": lambda: deque(deque(map(deque, sequence)) for sequence in LISTS),
    "arrays as tokens": lambda: [[array.array("d", token) for token in s] for s in LISTS],
    "columns in mixed order": lambda: FRAMES[:10] + REORDERED[10:],
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_container_is_read_as_the_list(name):
    X = CONTAINERS[name]()
    np.testing.assert_array_equal(KERNEL(X), KERNEL(RAGGED))
    for model in (rk.KernelRidge(), make_pipeline(UnitTokens(), rk.KernelRidge())):
        expected = model.fit(RAGGED, Y).predict(RAGGED)
        np.testing.assert_array_equal(model.fit(X, Y).predict(X), expected)


def test_bfloat16():
    X = [sequence.astype(ml_dtypes.bfloat16) for sequence in RAGGED]
    np.testing.assert_array_equal(KERNEL(X), KERNEL([s.astype(np.float64) for s in X]))
    np.testing.assert_array_equal(KERNEL(np.stack(X[::4])), KERNEL(X[::4]))


@pytest.mark.parametrize(
    "model",
    [
        rk.KernelRidge(),
        rk.KernelRidge(KERNEL.finite(4)),
        rk.ConstrainedRegressor(KERNEL.finite(4), k1=1, k2=1, tol=1e-2),
        make_pipeline(UnitTokens(), rk.KernelRidge()),
        make_pipeline(NystromFeatures(rank=10), rk.KernelRidge(rk.MLPKernel())),
    ],
)
def test_columns_are_matched_by_name(model):
    model.fit(FRAMES, Y)
    np.testing.assert_array_equal(model.predict(REORDERED), model.predict(RAGGED))
    with pytest.raises(ValueError, match="columns"):
        model.predict([frame.rename(columns={"c": "z"}) for frame in REORDERED])


def test_a_saved_model_and_a_kernel_match_columns(tmp_path):
    model = rk.KernelRidge().fit(FRAMES, Y)
    model.save(tmp_path / "m.npz")
    np.testing.assert_array_equal(
        rk.load(tmp_path / "m.npz").predict(REORDERED), model.predict(RAGGED)
    )
    np.testing.assert_array_equal(KERNEL(FRAMES, REORDERED), KERNEL(RAGGED, RAGGED))


def padded(fill, left=False):
    X = np.full((30, 5, 3), fill)
    for row, sequence in zip(X, RAGGED, strict=True):
        (row[::-1] if left else row)[: len(sequence)] = sequence
    return X


def test_a_mask_or_scattered_blanks_are_no_padding():
    X = padded(0.0)
    np.testing.assert_array_equal(
        KERNEL(rk.Sequences.from_padded(X, X.any(axis=2))), KERNEL(RAGGED)
    )
    KERNEL(rk.Sequences.from_padded(X, np.ones((30, 5), dtype=bool)))
    KERNEL(X[:, [0, 4, 1, 3, 2]])
    KERNEL(padded(1.0) - padded(1.0)[:, :1])
    rk.AttentionKernel(query="last")(np.pad(padded(1.0), [(0, 0), (0, 1), (0, 0)]))


def test_an_unknown_word_hides_no_padding():
    X = padded(0.0)
    X[3, 1] = 0
    with pytest.raises(ValueError, match="from_padded"):
        KERNEL(X)


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (([s[:, 0] for s in RAGGED],), "np.reshape"),
        ((padded(np.nan),), "from_padded"),
        ((padded(1.0), np.ones((30, 5), dtype=bool)), "from_padded"),
        ((dict(enumerate(RAGGED)),), "values"),
        ((iter(RAGGED),), "list"),
    ],
)
def test_the_error_shows_the_right_call(arguments, hint):
    with pytest.raises((ValueError, TypeError), match=hint):
        KERNEL(*arguments)


@pytest.mark.parametrize("X", [RAGGED, FRAMES, np.stack(RAGGED[::4])])
def test_a_pipeline_names_its_output(X):
    pipeline = make_pipeline(UnitTokens(), NystromFeatures(rank=3))
    expected = pipeline.fit_transform(X)
    frame = pipeline.set_output(transform="pandas").fit_transform(X)
    assert list(frame.columns) == list(pipeline.get_feature_names_out())
    np.testing.assert_array_equal(frame, expected)


def test_the_names_of_queries_stand_for_keys_that_have_none():
    queries = pd.DataFrame([x[0] for x in RAGGED], columns=list("abc"))
    cross = rk.CrossSequences(queries, [x[1:] for x in RAGGED])
    turned = rk.CrossSequences(queries[list("cba")], [x[1:, ::-1] for x in RAGGED])
    np.testing.assert_allclose(KERNEL(cross, turned), KERNEL(RAGGED, RAGGED), rtol=0, atol=1e-12)

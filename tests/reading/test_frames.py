"""Data frames and Parquet files."""

import uuid
from decimal import Decimal

import dask.dataframe
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import rfkernels as rk

COLUMNS = {"id": [7, 3, 7], "x": [0.5, 1.0, 2.0], "on": [True, False, True], "y": ["a", "b", "a"]}
FRAME = pd.DataFrame(COLUMNS)
EXPECTED = [[[0.5, 1.0], [2.0, 1.0]], [[1.0, 0.0]]], ["a", "b"], [7, 3]

SOURCES = {
    "pandas": FRAME,
    "nullable": FRAME.convert_dtypes(),
    "arrow-backed": FRAME.convert_dtypes(dtype_backend="pyarrow"),
    "objects": FRAME.astype(object),
    "categories": FRAME.astype("category"),
    "float16": FRAME.astype({"x": np.float16}),
    "numbers as text": FRAME.astype({"x": str}),
    "decimals": FRAME.assign(x=[Decimal(x) for x in COLUMNS["x"]]),
    "index": FRAME.set_index("id"),
    "two levels": FRAME.set_index(["id", "y"]),
    "index and column": FRAME.set_index("id", drop=False),
    "empty row": FRAME.convert_dtypes().reindex([0, 9, 1, 2]),
    "bytes": FRAME.assign(y=[b"a", b"b", b"a"]),
    "polars": pl.DataFrame(COLUMNS),
    "polars categories": pl.DataFrame(COLUMNS).cast({"y": pl.Categorical}),
    "lazy": pl.LazyFrame(COLUMNS),
    "dask": dask.dataframe.from_pandas(FRAME, npartitions=2),
    "arrow": pa.concat_tables([pa.table(COLUMNS)[:1], pa.table(COLUMNS)[1:]]),
}


def contents(source):
    X, y, ids = rk.read_sequences(source, by="id", label="y")
    return [x.tolist() for x in X], y.tolist(), ids.tolist()


@pytest.mark.parametrize("name", SOURCES)
def test_frames_of_every_kind(name):
    assert contents(SOURCES[name]) == EXPECTED


@pytest.mark.parametrize("name", ["pandas", "bytes", "categories", "index", "decimals", "polars"])
def test_parquet(name, tmp_path):
    frame, path = SOURCES[name], tmp_path / "table.csv"
    (frame.write_parquet if name == "polars" else frame.to_parquet)(path)
    assert contents(path) == EXPECTED


def test_an_index_and_dates_are_no_features(tmp_path):
    frame = FRAME.assign(day=pd.Timestamp(2024, 1, 2), words=[["a"], ["b"], ["c"]])
    frame.index = pd.Index([5, 1, 9], name="row")
    frame.to_parquet(tmp_path / "table")
    for source in (frame, tmp_path / "table", pa.Table.from_pandas(frame)):
        with pytest.warns(UserWarning, match=r"'day' \(not numbers.*'words'.*'row' \(an index"):
            assert contents(source) == EXPECTED


def test_an_index_that_is_stored_as_a_range_may_be_the_ids(tmp_path):
    frame = pd.DataFrame({"x": [0.5, 1.5]}, pd.RangeIndex(4, 8, 2, name="id"))
    frame.to_parquet(tmp_path / "table")
    for source in (frame, tmp_path / "table", pa.Table.from_pandas(frame)):
        X, _, ids = rk.read_sequences(source, by="id")
        assert (X.tokens.tolist(), ids.tolist()) == ([[0.5], [1.5]], [4, 6])


@pytest.mark.parametrize("other", [Decimal("2"), 2.0, "2,0"])
def test_the_decimal_mark_leaves_typed_numbers_alone(other):
    frame = pd.DataFrame({"id": "a", "x": [Decimal("1.234"), other], "y": Decimal("1.234")})
    X, y, _ = rk.read_sequences(frame, by="id", label="y", decimal=",")
    assert (X.tokens.tolist(), y.tolist()) == ([[1.234], [2.0]], [1.234])


@pytest.mark.parametrize("kind", ["Int64", "UInt64", Decimal, lambda n: n << 10])
def test_large_labels_stay_apart(kind):
    labels = [2**60, 2**60 + 1]
    labels = labels if isinstance(kind, str) else [*map(kind, labels)]
    column = pd.array([*labels, None], dtype=kind if isinstance(kind, str) else object)
    assert list(map(str, contents(FRAME.assign(y=column))[1])) == list(map(str, labels))


@pytest.mark.parametrize(
    "ids",
    [
        [uuid.UUID(int=n) for n in (1, 2, 1)],
        pd.PeriodIndex(["2024-01", "2024-02", "2024-01"], freq="M"),
        pd.cut([1, 5, 1], 2),
        pd.to_datetime(["2024-01-01", "2024-01-02", "2024-01-01"]).tz_localize("Europe/Berlin"),
    ],
    ids=["uuid", "period", "interval", "time zone"],
)
def test_other_types_are_ids_as_text(ids):
    tokens, _, found = contents(FRAME.assign(id=ids))
    assert (tokens, found[0][:19]) == (EXPECTED[0], str(ids[0])[:19])


def test_an_index_has_no_number(tmp_path):
    (frame := FRAME.set_index("id")).to_parquet(tmp_path / "table")
    for source in (frame, tmp_path / "table"):
        data = rk.read_sequences(source, by="id", label=-1, columns=[0])
        assert (data.X[1].tolist(), data.y.tolist()) == ([[1.0]], ["a", "b"])


def test_dates_may_be_ids():
    days = pd.to_datetime(["2024-01-02", "2024-01-01", "2024-01-02"])
    data = rk.read_sequences(FRAME.assign(id=days), by="id", label="y")
    np.testing.assert_array_equal(data.ids, days[:2])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": [0.5, "oops", 2.0]}, r"row 1 \(counting from 0\), column 'x': 'oops'"),
        ({"x": [0.5, 1.0, np.nan]}, "row 2 .*'x': the value is missing"),
        ({"on": [True, None, True]}, "row 1 .*'on': the value is missing"),
        ({"id": [7, np.nan, 7]}, "row 1 .*the cell is empty"),
        ({"id": [[1], [2], [1]]}, "holds lists"),
        ({"y": [1.0, np.nan, 1.0]}, "'3' has no label"),
        ({"y": ["a", None, "a"]}, "'3' has no label"),
        ({"y": [0, 1, 2]}, "'7' has both '0' and '2'"),
        ({"y": [1.0, np.inf, 1.0]}, "row 1 .* 'inf' is not a finite number"),
    ],
)
def test_a_fault_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        contents(FRAME.assign(**changes))


def test_columns_that_are_named_by_numbers_go_by_name():
    frame = pd.DataFrame([[5, 0.5, 1]], columns=[2, 1, 0])
    data = rk.read_sequences(frame, by=2, label=0)
    assert (data.ids.tolist(), data.y.tolist()) == ([5], [1])


def test_what_is_no_table_is_refused():
    with pytest.raises(ValueError, match="need no reading"):
        rk.read_sequences(np.ones((2, 3, 4)))
    with pytest.raises(ValueError, match="no rows"):
        contents(FRAME[:0])

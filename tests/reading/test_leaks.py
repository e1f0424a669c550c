"""Columns that give the labels away are no features, and real features stay."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits

import rfkernels as rk
from rfkernels._reading.request import ReadOptions
from rfkernels._reading.sources import read_source

N, T = 60, 4
rng = np.random.default_rng(0)
NUMBER, ROW = np.arange(N).repeat(T), np.arange(N * T)
CLASS = NUMBER // 30
TARGET = np.sort(rng.normal(size=N)).repeat(T)
NOISE = pd.DataFrame({"id": [f"s{7 * n + 3}" for n in NUMBER], "x": rng.normal(size=N * T)})
LABELS = {"words": np.where(CLASS, "yes", "no"), "thirds": NUMBER // 20, "numbers": TARGET}


def static(values):
    return np.repeat(values, T)


def read(column, labels="words", shuffle=False, name="other", **options):
    frame = NOISE.assign(**{name: column}, y=LABELS[labels])
    frame = frame.sample(frac=1, random_state=0) if shuffle else frame
    return rk.read_sequences(frame, by="id", label="y", **options).X


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    ("column", "labels", "reason"),
    [
        (ROW, "words", "a counter"),
        (1000.0 - ROW, "numbers", "a counter"),
        (ROW + ROW // 5, "words", "a counter"),
        (7 * NUMBER + 3, "words", "the id"),
        (CLASS, "words", "the label"),
        (CLASS == 0, "words", "the label"),
        (NUMBER // 20 == 1, "thirds", "the label"),
        (np.exp(TARGET), "numbers", "the label"),
        (TARGET > 0, "numbers", "the label"),
    ],
)
def test_a_leak_is_left_out(column, labels, reason, shuffle):
    with pytest.warns(UserWarning, match=rf"Left out 'other' \({reason}\)"):
        assert read(column, labels, shuffle).shape == (N, T, 1)
    assert read(column, labels, shuffle, columns="x,other").shape == (N, T, 2)


@pytest.mark.parametrize("column", [ROW % T + 1, NUMBER + 1], ids=["tokens", "sequences"])
@pytest.mark.parametrize("name", ["row", "Atom no.", "token_index"])
def test_a_count_that_is_named_as_one_is_left_out(column, name):
    with pytest.warns(UserWarning, match="a counter"):
        assert read(column, name=name).shape == (N, T, 1)


@pytest.mark.parametrize("labels", LABELS)
def test_a_dose_that_counts_is_kept_or_asked_about(labels):
    np.testing.assert_array_equal(read(ROW % T + 1, labels, name="dose").tokens[:, 1], ROW % T + 1)
    with pytest.raises(ValueError, match=r"'dose' takes each whole number.*`columns`"):
        read(NUMBER + 1, labels, name="dose")
    assert read(NUMBER + 1, labels, name="dose", columns="x,dose").shape == (N, T, 2)


@pytest.mark.parametrize("start", [17 * 10**8, 1.7e12, 17 * 10**17])
def test_unix_times_are_no_feature(start):
    times = start + (static(rng.permutation(N)) + ROW % T) * (start // 10**6)
    with pytest.raises(ValueError, match=r"'other' may be a feature, or Unix times.*`order`"):
        read(times)
    for options in ({"order": "other"}, {"name": "epoch_ms"}, {"name": "ts", "order": False}):
        with pytest.warns(UserWarning, match="a time or step"):
            assert read(times, **options).shape == (N, T, 1)


def one_row_each(name, column, y):
    frame = pd.DataFrame({"n": ROW, "x": NOISE.x, name: column, "price": y})
    return rk.read_sequences(frame.sample(frac=1, random_state=0), by="n", label="price").X


@pytest.mark.parametrize(
    ("name", "column", "y"),
    [
        ("other", CLASS ^ (rng.random(N * T) < 0.1), CLASS),
        ("other", CLASS + rng.random(N * T), CLASS),
        ("other", np.sin(ROW) + rng.normal(size=N * T) / 100, np.sin(ROW)),
        ("price_2", np.sin(ROW) + rng.normal(size=N * T), np.sin(ROW)),
        ("Outcome", CLASS + rng.normal(size=N * T), CLASS),
    ],
)
def test_a_second_outcome_is_asked_about_where_a_row_is_a_sample(name, column, y):
    with pytest.raises(ValueError, match=f"'{name}' goes with the labels"):
        one_row_each(name, column, y)


@pytest.mark.parametrize("y", [CLASS, np.sin(ROW)])
def test_a_good_feature_stays_where_a_row_is_a_sample(y):
    assert one_row_each("size", y + rng.normal(size=N * T) / 3, y).shape == (N * T, 1, 2)


@pytest.mark.parametrize(
    ("column", "labels"),
    [
        (CLASS ^ static(rng.random(N) < 0.15), "words"),
        (CLASS + static(rng.normal(size=N) / 2), "words"),
        (NUMBER // 10, "words"),
        (TARGET + static(rng.normal(size=N) / 2), "numbers"),
        (np.cumsum(rng.integers(2, 9, N * T)), "words"),
        (np.cumsum(rng.random(N * T)), "thirds"),
        (CLASS ^ (ROW == 5), "words"),
        (CLASS + static(np.sin(np.arange(N))) + (ROW == 5), "words"),
        (CLASS * (ROW % T == T - 1), "words"),
        (list(np.eye(2)[CLASS]), "words"),
    ],
    ids=[
        "outcome",
        "score",
        "subclass",
        "second target",
        "key with gaps",
        "clock",
        "stray flag",
        "stray score",
        "event",
        "one-hot",
    ],
)
@pytest.mark.parametrize("shuffle", [False, True])
def test_what_may_be_either_is_asked_about(column, labels, shuffle):
    with pytest.raises(
        ValueError, match=r"'other' goes with the labels.*`columns`.*others are 'x'"
    ):
        read(column, labels, shuffle)
    assert read(column, labels, columns="x").shape == (N, T, 1)


@pytest.mark.parametrize(
    "column",
    [
        static(rng.integers(20, 80, N)),
        static(rng.permutation(10**4)[:N]),
        static(rng.random(N) < 0.5),
        np.sort(rng.normal(size=(N, T))).ravel(),
        rng.integers(0, 5, N * T),
        3 * CLASS + rng.normal(size=N * T),
        np.ones(N * T),
        1.0 * np.isin(ROW, [130, 171, 202, 239]),
    ],
    ids=["age", "income", "sex", "sorted", "counts", "strong", "constant", "rare events"],
)
@pytest.mark.parametrize("labels", LABELS)
def test_a_real_feature_stays(column, labels):
    np.testing.assert_array_equal(read(column, labels).tokens[:, 1], column)


def test_a_table_that_is_sorted_by_a_measurement_keeps_it():
    frame = NOISE.assign(id=rng.permutation(NUMBER)).sort_values("x")
    X = rk.read_sequences(frame.assign(y=frame.id % 2), by="id", label="y").X
    np.testing.assert_array_equal(np.sort(X.tokens[:, 0]), frame.x)


def test_a_few_ages_are_no_counter():
    ages = rng.permutation(np.delete(np.arange(30, 55), [3, 8, 12, 17, 21]))
    frame = NOISE[: 20 * T].assign(age=static(ages))
    assert rk.read_sequences(frame, by="id").X.shape == (20, T, 2)


def test_a_few_sequences_cannot_hide_a_second_outcome():
    frame = NOISE[: 8 * T].assign(y=static([0, 1] * 4), days=static([3, 40, 9, 55, 4, 31, 7, 62]))
    for table in (frame, frame.assign(days=frame.y)[: 4 * T]):
        with pytest.raises(ValueError, match="'days' goes with the labels"):
            rk.read_sequences(table, by="id", label="y")


@pytest.mark.parametrize("name", ["patient_id", "ID", "timestamp"])
def test_a_key_that_was_issued_class_by_class_is_no_feature(name):
    frame = pd.DataFrame({name: 9 * ROW + ROW % 5, "x": NOISE.x, "y": CLASS})
    with pytest.warns(UserWarning, match="an id or a date"):
        data = rk.read_sequences(
            frame.sample(frac=1, random_state=0).assign(n=ROW), by="n", label="y"
        )
    assert data.X.shape == (N * T, 1, 1)


def test_a_pixel_that_few_digits_touch_is_a_feature():
    digits = load_digits(as_frame=True).frame
    assert read_source(digits, ReadOptions(label="target", flat=True)).X[0].shape == (1, 64)


def test_features_of_a_series_whose_labels_seldom_repeat():
    rng = np.random.default_rng(0)
    x = rng.normal(size=400)
    table = pd.DataFrame({"x": x, "sales": np.rint(10 * x + 5 * rng.normal(size=400))})
    data = read_source(table, ReadOptions(label="sales", window=3))
    np.testing.assert_array_equal(data.X[0][:, 0], x[:3])

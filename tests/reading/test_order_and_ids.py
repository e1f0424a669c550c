"""The order of a sequence's rows, and ids of several columns or spellings."""

import numpy as np
import pandas as pd
import pytest

import rfkernels as rk

pytestmark = pytest.mark.filterwarnings("ignore:Left out")
DAYS = pd.to_datetime(["2024-02-13 09:00", "2023-12-03 15:00", "2024-01-02 08:30"])


@pytest.fixture
def read(tmp_path):
    """The order in which the rows of one sequence come, where x is 3, 1, 2 in the file."""

    def read(columns, **options):
        pd.DataFrame({"id": "a", **columns, "x": [3, 1, 2]}).to_csv(tmp_path / "t", index=False)
        return rk.read_sequences(tmp_path / "t", by="id", **options).X[0][:, -1].tolist()

    return read


@pytest.mark.parametrize(
    "spelling",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M+01:00", "%Y-%m"),
        *("%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y %H:%M", "%d-%m-%Y", "%m/%d/%Y %I:%M %p"),
        *("%d %b %Y", "%B %d, %Y", "%d-%b-%y", "%a, %d %b %Y %H:%M:%S GMT", "%b %Y"),
        *("%d. %m. %Y", "%a %d/%m/%Y", "%H:%M %d/%m/%Y"),
    ],
)
def test_dates_as_people_spell_them(read, spelling):
    assert read({"seen": DAYS.strftime(spelling)}) == [1, 2, 3]


@pytest.mark.parametrize(
    "column",
    [DAYS, DAYS.tz_localize("Europe/Berlin"), DAYS.date, DAYS - DAYS[1], DAYS.to_period("D")],
)
def test_typed_times_order_a_frame_even_from_its_index(column):
    frame = pd.DataFrame({"id": "a", "seen": column, "x": [3, 1, 2]})
    for source in (frame, frame.set_index("seen")):
        assert rk.read_sequences(source, by="id").X[0].tolist() == [[1], [2], [3]]


def test_dates_in_an_unnamed_index_order_the_rows():
    frame = pd.DataFrame({"id": "a", "x": [3, 1, 2]}, DAYS)
    assert rk.read_sequences(frame, by="id").X[0].tolist() == [[1], [2], [3]]


@pytest.mark.parametrize(
    ("columns", "options", "expected"),
    [
        ({"step": [10, 8, 9]}, {}, [1, 2, 3]),
        ({"Time (s)": [20, 0, 10]}, {}, [1, 2, 3]),
        ({"date": [20240213, 20231203, 20240102]}, {}, [1, 2, 3]),
        ({"timestamp": [7.25, 1.5, 3.75]}, {}, [1, 2, 3]),
        ({"date": ["2024-01-02", "2024-01-01", "2024-01-01"]}, {}, [1, 2, 3]),
        ({"date": DAYS, "born": "1990-05-06"}, {}, [1, 2, 3]),
        ({"date": ["03/01/2024", "01/01/2024", "02/01/2024"]}, {}, [1, 2, 3]),
        ({"date": ["01.03.2024", "03.01.2024", "02.02.2024"]}, {}, [1, 2, 3]),
        ({"date": ["01/03/2024", "03/01/2024", "02/02/2024"]}, {"dayfirst": True}, [1, 2, 3]),
        ({"date": ["01/03/2024", "03/01/2024", "02/02/2024"]}, {"dayfirst": False}, [3, 2, 1]),
        (
            {"when": ["2024-01-01 10:00Z", "2024-01-01 12:00+05:00", "2024-01-01 09:00Z"]},
            {},
            [1, 2, 3],
        ),
        ({"birth_date": DAYS}, {"order": "birth_date"}, [1, 2, 3]),
        ({"created_at": [1.7e12, 1.5e12, 1.6e12]}, {}, [1, 2, 3]),
        ({"ts": [1_700_000_900, 1_700_000_000, 1_700_000_007]}, {}, [1, 2, 3]),
        ({"d": ["24/02/01", "24/01/30", "24/01/31"]}, {"order": "d", "dayfirst": False}, [1, 2, 3]),
        ({"d": ["24/02/01", "24/01/30", "24/01/31"]}, {"order": "d", "dayfirst": True}, [3, 1, 2]),
        ({"d": ["99/02/01", "98/01/02", "99/01/03"]}, {"order": "d", "dayfirst": True}, [1, 2, 3]),
        ({"date": ["01 03 2024", "03 01 2024", "13 02 2024"]}, {}, [1, 2, 3]),
        ({"rank": [0.3, 0.1, 0.2]}, {"order": "rank"}, [1, 2, 3]),
        ({"y": [2024, 2023, 2023], "m": [1, 2, 11]}, {"order": ["y", "m"]}, [1, 2, 3]),
        ({"at": ["1:00 PM", "9:00 AM", "10:00 AM"]}, {"order": "at"}, [1, 2, 3]),
        ({"date": DAYS}, {"order": False}, [3, 1, 2]),
        ({"hour": [23, 0, 1], "reaction_time": [3, 1, 2], "T": [20.5, 19.1, 20.0]}, {}, [3, 1, 2]),
        ({"step": [1, 2, 3], "due": DAYS}, {}, [3, 1, 2]),
        ({"month": ["Dec-23", "Jan-24", "Feb-24"]}, {}, [3, 1, 2]),
        ({"date": ["1975Q1", "1974Q3", "1974 Q4"]}, {}, [1, 2, 3]),
        ({"year": [2024, 2023, 2023], "month": [1, 2, 11]}, {}, [1, 2, 3]),
        (
            {"date": ["2024-01-02"] + ["2024-01-01"] * 2, "time": ["09:00", "9:30", "10:00"]},
            {},
            [1, 2, 3],
        ),
        ({"date": "2024-01-01", "hour": [14, 9, 10]}, {}, [1, 2, 3]),
        ({"year": 1990, "month": 5, "step": [3, 1, 2]}, {}, [1, 2, 3]),
        ({"visit_date": [20240213, 20231203, 20240102]}, {}, [1, 2, 3]),
        ({"T": [300, 280, 290], "position": [17, 2, 6]}, {}, [3, 1, 2]),
        (
            {"time": ["pre", "week 1", "late"], "product": ["Marker 3", "Marker 1", "Marker 2"]},
            {},
            [3, 1, 2],
        ),
    ],
)
def test_the_order_is_found_or_given(read, columns, options, expected):
    assert read(columns, **options) == expected


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"date": ["01/03/2024", "03/01/2024", "02/02/2024"]}, "two ways.*`dayfirst=True`"),
        (
            {
                "date": [
                    "01/13/2024",
                    "13/01/2024",
                    "02/02/2024",
                ][::-1],
                "step": [3, 1, 2],
            },
            "`order`",
        ),
        ({"at": ["23:00", "00:00", "01:00"]}, "not in the order of 'at'.*`order=False`"),
        ({"date": ["24/01/30", "24/01/31", "24/02/01"]}, "two ways"),
        ({"date": ["1/1/55", "1/1/65", "1/1/99"]}, "do not tell their century"),
        ({"date": [30122023, 31122023, 1012024]}, "not in the order of 'date'"),
        ({"time": [2330, 0, 30]}, "not in the order of 'time'"),
        ({"at": [f"2024-11-03 01:{end}" for end in ("30 EDT", "10 EST", "20 EST")]}, "time zones"),
        ({"birth_date": DAYS}, "not in the order of 'birth_date'"),
        ({"expiry_date": [20240213, 20231203, 20240102]}, "not in the order of 'expiry_date'"),
        ({"hired_at": [1.7e9, 1.5e9, 1.6e9]}, "not in the order of 'hired_at'"),
        ({"time": [0.71, 0.32, 0.55]}, "not in the order of 'time'"),
        ({"date": ["2024-01-03", "2024-01-01", "2024-02-31"]}, "row 4, column 'date'"),
        ({"date": ["3. März 2024", "1. März 2024", "2. März 2024"]}, "row 2.*`order=False`"),
    ],
)
def test_an_unclear_order_is_refused(read, columns, message):
    with pytest.raises(ValueError, match=message):
        read(columns)
    assert read(columns, order=False) == [3, 1, 2]


@pytest.mark.parametrize(
    ("dates", "message"),
    [
        (["24/02/01", "24/01/30", "24/01/31"], "two ways"),
        (["24-01-01", "23-11-01", "23-12-01"], "two ways"),
        (["1/1/65", "1/1/99", "1/1/55"], "century"),
        ([f"2024-11-03 01:{end}" for end in ("20 EST", "30 EDT", "10 EST")], "time zones"),
    ],
)
def test_naming_the_order_does_not_settle_how_its_dates_read(read, dates, message):
    with pytest.raises(ValueError, match=message):
        read({"d": dates}, order="d")


@pytest.mark.parametrize("spelling", ["%y/%m/%d", "%d/%m/%y", "%m/%d/%y"])
@pytest.mark.parametrize("order", [None, "date"])
def test_many_rows_in_order_tell_how_short_dates_read(spelling, order):
    dates = pd.date_range("2010-11-01", periods=12, freq="MS") + pd.to_timedelta([4, 1] * 6, "D")
    frame = pd.DataFrame({"id": "a", "date": dates.strftime(spelling), "x": np.sin(np.arange(12))})
    assert rk.read_sequences(frame, by="id", order=order).X[0][:, 0].tolist() == frame.x.tolist()


def test_the_order_is_a_feature_only_if_it_is_named():
    frame = pd.DataFrame({"id": "a", "step": [5, 4], "x": [0.5, 1.5]})
    assert rk.read_sequences(frame, by="id").X[0].tolist() == [[1.5], [0.5]]
    assert rk.read_sequences(frame, by="id", columns="step,x").X[0].tolist() == [[4, 1.5], [5, 0.5]]


def test_ids_that_differ_by_unicode_form_or_spaces_are_one():
    names = ["Jose\u0301 B", "José\u00a0B ", " José  B", "Jose B"]
    frame = pd.DataFrame({"id": names, "x": 0.5, "y": ["sí", "si\u0301", "sí ", "no"]})
    X, y, ids = rk.read_sequences(frame, by="id", label="y")
    assert (X.lengths.tolist(), y.tolist()) == ([3, 1], ["sí", "no"])
    assert ids.tolist() == ["José B", "Jose B"]
    model = rk.KernelRidge(rk.SetKernel(), alpha=1)
    found = model.fit(X, pd.Series([1.0, 2.0], names[:1:-1])).dual_coef_
    np.testing.assert_array_equal(found, model.fit(X, [2.0, 1.0]).dual_coef_)


@pytest.mark.parametrize("by", [["subject", "trial"], "subject,trial", iter([0, 1])])
def test_an_id_of_several_columns_matches_a_multiindex(tmp_path, by):
    (tmp_path / "t").write_text("subject,trial,x\np,1,0.1\np,2,0.7\nq,1,0.4\np,1,0.9\n")
    X, _, ids = rk.read_sequences(tmp_path / "t", by=by)
    assert (X.lengths.tolist(), ids.tolist()) == ([2, 1, 1], [("p", "1"), ("p", "2"), ("q", "1")])
    y = pd.Series({("q", 1): 3.0, ("p", 1): 1.0, ("p", 2): 2.0})
    model = rk.KernelRidge(rk.SetKernel(), alpha=1)
    found = model.fit(X, y).dual_coef_
    np.testing.assert_array_equal(found, model.fit(X, [1.0, 2.0, 3.0]).dual_coef_)
    with pytest.raises(ValueError, match="does not match"):
        model.fit(X, y.rename({"q": "r"}))

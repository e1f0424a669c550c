"""Whatever is written is read back, and damage is refused, reported, or in plain sight."""

import csv
import io
import warnings
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from hypothesis import assume, given
from hypothesis import strategies as st

import rfkernels as rk
from rfkernels._reading import delimited

words = st.text("abé=,;|\"' \t\n#7", max_size=4).map(lambda middle: f"k{middle}k")
numbers = st.floats(allow_nan=False, allow_infinity=False) | st.integers(-999, 999)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """Give the data or the refusal, and the warnings."""
    path = tmp_path_factory.mktemp("tables") / "input"

    def read(content, **options):
        path.write_bytes(content)
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                return rk.read_sequences(path, **options), caught
            except (ValueError, MemoryError) as error:
                refusal = str(error)
        assert refusal.startswith(f"{path}: ")
        return refusal, caught

    return read


@st.composite
def tables(draw):
    """Rows of an id, features and a label."""
    labels, d = draw(st.dictionaries(words, words, min_size=1, max_size=4)), draw(st.integers(1, 4))
    for each in (labels, labels.values()):  # Words that differ only in their spaces are one.
        assume(len({" ".join(word.split()) for word in each}) == len({*each}))
    owners = draw(st.lists(st.sampled_from(sorted(labels)), min_size=2, max_size=12))
    return [
        [each, *draw(st.lists(numbers, min_size=d, max_size=d)), labels[each]] for each in owners
    ]


def grouped(rows):
    sequences = {}
    for name, *token, label in rows:
        sequences.setdefault((name, label), []).append([float(value) for value in token])
    return list(sequences.items())


def as_read(data):
    return [((name, y), x.tolist()) for name, y, x in zip(data.ids, data.y, data.X, strict=True)]


def written(rows, delimiter=",", decimal=".", header=True, title="", **dialect):
    file = io.StringIO(newline="")
    file.write(title * header)
    writer = csv.writer(file, delimiter=delimiter, **dialect)
    writer.writerows([["Name", *(f"f{i}" for i in range(len(rows[0]) - 2)), "Class"]] * header)
    for name, *token, label in rows:
        writer.writerow([name, *(repr(value).replace(".", decimal) for value in token), label])
    return file.getvalue()


dialects = st.fixed_dictionaries(
    {
        "delimiter": st.sampled_from(",;\t|"),
        "decimal": st.sampled_from(".,"),
        "header": st.booleans(),
        "title": st.sampled_from(["", "Results of 3 May\n\n", "# a, b; c\n"]),
        "lineterminator": st.sampled_from(["\n", "\r\n", "\n\n"]),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    }
)


@given(tables(), dialects, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
def test_a_table_in_any_dialect_is_read_back_exactly(read, rows, dialect, encoding):
    names = {"by": "name", "label": "class"} if dialect["header"] else {"by": 0, "label": -1}
    content = written(rows, **dialect).encode(encoding)
    data, _ = read(content, **names)
    if isinstance(data, str) and "Say which with `delimiter`" in data:
        data, _ = read(content, delimiter=dialect["delimiter"], **names)
    if isinstance(data, str):
        assert "decimals or thousands" in data or "`header=True`" in data
    else:
        assert as_read(data) == grouped(rows)


@given(tables(), st.integers(1, 40))
def test_the_size_of_the_blocks_does_not_matter(read, rows, size):
    content = written(rows[:1] * 30 + rows)
    first = len(written(rows[:1] * 30))
    with mock.patch.object(delimited, "_BLOCK", first + size):
        data, _ = read(
            content.encode(), by="name", label="class", columns=range(1, len(rows[0]) - 1)
        )
    assert as_read(data) == grouped(rows[:1] * 30 + rows)


@given(tables(), st.data())
def test_one_bad_cell_is_found_wherever_it_is(read, rows, data):
    rows = [["a", *row[1:-1], "b"] for row in rows]
    i, j = data.draw(st.integers(0, len(rows) - 1)), data.draw(st.integers(1, len(rows[0]) - 2))
    rows[i][j] = "BAD"
    bad = data.draw(st.sampled_from(["", "NA", "nan", "inf", "1..2", "0x1F", "1_0", "1e", "--1"]))
    refusal, _ = read(written(rows).replace("'BAD'", bad).encode(), by="name", label="class")
    assert f"row {i + 2}, column 'f{j - 1}'" in refusal


ROWS = [[f"m{i % 3}", i + 0.25, -i / 8, "ab"[i % 3 == 0]] for i in range(9)]
TEXT = written(ROWS, lineterminator="\n").encode()
PIECES = [b"", b",", b";", b'"', b"\n", b"\r", b" ", b"\t", b"#", b".", b"-", b"e", b"7", b"\xff"]


def damaged(content, rng, pieces):
    content = bytearray(content)
    for _ in range(rng.integers(1, 3)):
        start = rng.integers(len(content))
        content[start : start + rng.integers(3)] = pieces[rng.integers(len(pieces))]
    return bytes(content)


def test_damaged_text_that_is_read_in_silence_is_what_pandas_sees(read):
    rng, n_read = np.random.default_rng(0), 0
    for _ in range(600):
        content = damaged(TEXT, rng, PIECES)
        data, caught = read(content, by="name", label="class")
        if isinstance(data, str) or caught or b"#" in content:
            continue
        lines = content.decode().splitlines()
        text = "\n".join(lines[next(i for i, line in enumerate(lines) if "Name" in line) :])
        frame = pd.read_csv(io.StringIO(text), dtype=str, usecols=range(4), skipinitialspace=True)
        frame = frame.dropna(how="all").dropna(how="all", axis=1)
        rows = [[name.strip(), *token, ""] for name, *token, _ in frame.to_numpy()]
        assert [x.tolist() for x in data.X] == [x for _, x in grouped(rows)], content
        n_read += 1
    assert n_read > 50


def parquet():
    frame = pd.DataFrame(ROWS, columns=["name", "x", "y", "class"])
    return frame.to_parquet(write_page_checksum=True), {"by": "name", "label": "class"}


def tensors():
    return safetensors.numpy.save({"tokens": np.ones((3, 3, 2)), "y": np.arange(3)}), {}


@pytest.mark.parametrize("make", [parquet, tensors])
def test_damaged_binary_files_are_refused_or_keep_their_shape(read, make):
    (content, options), rng = make(), np.random.default_rng(0)
    assert read(content, **options)[0].X.shape == (3, 3, 2)
    for _ in range(400):
        data, caught = read(damaged(content, rng, [bytes([b]) for b in range(256)]), **options)
        assert isinstance(data, str) or caught or data.X.shape == (3, 3, 2)
    for end in range(0, len(content), 17):
        assert isinstance(read(content[:end], **options)[0], str)


@given(st.binary(max_size=60) | st.text('01.,;"\n\t #e-ab', max_size=60).map(str.encode))
def test_any_bytes_are_read_or_refused(read, content):
    for options in ({"by": 0}, {"by": "a", "label": "b"}, {"by": 0, "label": 1, "header": True}):
        data, _ = read(content, **options)
        assert isinstance(data, str) or len(data.X) == len(data.ids) > 0

"""Compressed tables, workbooks, lists in cells, FASTA and the time-series archives' formats."""

import bz2
import gzip
import io
import json
import lzma
import re
import sys
import zipfile
from datetime import datetime

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pytest

import rfkernels as rk
from rfkernels._reading import formats
from rfkernels._runtime import memory

CSV = "id,x,y\n007,1.234,a\n7,2.5,b\n007,-3,a\n"
EXPECTED = [[[1.234], [-3.0]], [[2.5]]], ["a", "b"], ["007", "7"]
ROWS = [["id", "x", "y"], ["007", 1.234, "a"], ["7", 2.5, "b"], ["007", -3, "a"]]


@pytest.fixture
def read(tmp_path):
    def read(content, name="input", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        X, y, ids = rk.read_sequences(tmp_path / name, **options)
        return [x.tolist() for x in X], y if y is None else y.tolist(), ids.tolist()

    return read


def zipped(data, names=("folder/table.csv", "__MACOSX/._table.csv")):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, data)
    return file.getvalue()


def workbook(*sheets):
    book = openpyxl.Workbook(write_only=True)
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


PACKERS = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
    "zip": zipped,
}


@pytest.mark.parametrize("name", PACKERS)
def test_compressed_tables(read, name):
    packed = PACKERS[name](CSV.encode("utf-16"))
    assert read(packed, by="id", label="y") == EXPECTED
    with pytest.raises(ValueError, match="damaged"):
        read(packed[:-9], by="id", label="y")


@pytest.mark.parametrize("name", PACKERS)
def test_what_unpacks_beyond_memory_is_refused_with_its_size(read, name, monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 10**6)
    monkeypatch.setattr(formats, "_PIECE", 2**16)
    with pytest.raises(MemoryError, match=r"(Reading|estimated) [\d.]+ [kM]B.* needs"):
        read(PACKERS[name](b"a,1\n" * 300_000), by=0)


def test_a_workbook_or_parquet_file_beyond_memory_is_refused(read, monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 10**6)
    for content in (workbook([["a", 1]] * 3000), pd.DataFrame({"x": [0] * 10**5}).to_parquet()):
        assert len(content) < 50_000
        with pytest.raises(MemoryError, match=r"needs [\d.]+ MB"):
            read(content, by=0)


def test_workbooks(read):
    assert read(workbook(ROWS, []), by="id", label="y") == EXPECTED
    untidy = [["Results; all, 2024"], [], *([None, *row] for row in ROWS), [], [None, ""]]
    assert read(workbook(untidy), by="id", label="y") == EXPECTED
    mixed = [*ROWS[:2], ["7", "2,5", "b"], ROWS[3]]
    assert read(workbook(mixed), by="id", label="y", decimal=",") == EXPECTED
    dated = [["id", "when", "x"], *(["a", datetime(2024, 1, day), day] for day in (3, 1, 2))]
    assert read(workbook(dated), by="id")[0] == [[[1], [2], [3]]]
    with pytest.warns(UserWarning, match="Only the first sheet"):
        assert read(workbook(ROWS, ROWS), by="id", label="y") == EXPECTED


def test_only_a_workbook_needs_an_extra_and_the_advice_names_its_package(read, monkeypatch):
    content = workbook(ROWS)
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    assert read(CSV, by="id", label="y") == EXPECTED
    with pytest.raises(ImportError, match=r"pip install openpyxl$"):
        read(content, by="id")


def json_lines(columns):
    rows = zip(*columns.values(), strict=True)
    return "".join(json.dumps(dict(zip(columns, row, strict=True))) + "\r\n\n" for row in rows)


def polars_parquet(columns):
    pl.DataFrame(columns).write_parquet(file := io.BytesIO())
    return file.getvalue()


each_writer = pytest.mark.parametrize(
    "write", [json_lines, polars_parquet, lambda columns: pd.DataFrame(columns).to_parquet()]
)
VECTORS = [[[1.0, 2.0], [3.0, 4.0]], [[5.0, 6.0]]]
PADDED = [VECTORS[0], [[9.0, 9.0], [5.0, 6.0]]]
MASK = [[1, 1], [0, 1]]


@each_writer
@pytest.mark.parametrize(
    ("columns", "options", "expected"),
    [
        ({"states": VECTORS}, {}, VECTORS),
        (
            {"embeddings": PADDED, "input_ids": [[5, 6], [0, 7]], "attention_mask": MASK},
            {},
            VECTORS,
        ),
        ({"input_ids": [[5, 6], [0, 7]], "attention_mask": MASK}, {}, [[5, 6], [7]]),
        ({"input_ids": [[5, 6], [7]], "token_type_ids": [[0, 0], [0]]}, {}, [[5, 6], [7]]),
        ({"input_ids": [["5", "6"], ["7"]]}, {}, [[5, 6], [7]]),
        ({"words": [["a", "cat"], ["no"]]}, {}, [["a", "cat"], ["no"]]),
        ({"peptide": ["AC", "G"]}, {}, [["A", "C"], ["G"]]),
        ({"target": [[1.5, 0.0, 0.0], [2.5]]}, {}, [[[1.5], [0], [0]], [[2.5]]]),
        ({"u": [[1, 3], [5]], "v": [[2, 4], [6]]}, {"columns": "u,v"}, VECTORS),
    ],
)
def test_a_sequence_in_each_row(read, write, columns, options, expected):
    content = write({"id": ["p", "q"], **columns, "y": [0, 1]})
    assert read(content, by="id", label="y", **options) == (expected, [0, 1], ["p", "q"])
    assert read(write(columns), **options) == (expected, None, [0, 1])


@each_writer
def test_a_list_is_the_token_where_ids_repeat(read, write):
    columns = {
        "id": ["p", "q", "p"],
        "step": [1, 0, 0],
        "vec": [[3.0, 4.0], [5.0, 6.0], [1.0, 2.0]],
    }
    with pytest.warns(UserWarning, match=r"'step' \(a time or step"):
        assert read(write(columns), by="id")[0] == VECTORS
    assert read(write(columns), by="id", columns="step,vec")[0][1] == [[0, 5, 6]]


def test_lists_of_fixed_size_and_tensors():
    vectors = np.array(PADDED, np.float16)
    fixed = pa.FixedSizeListArray.from_arrays(vectors.ravel(), 2)
    X = rk.read_sequences(pa.table({"id": [0, 0, 1, 1], "vec": fixed}), by="id").X
    assert [x.tolist() for x in X] == PADDED
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(vectors)
    assert [x.tolist() for x in rk.read_sequences(pa.table({"states": tensors})).X] == PADDED


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"input_ids": [[5, 0, 0], [6, 7, 8]]}, {}, "padded with 0.*attention_mask"),
        ({"u": [[1], [2]], "v": [[1], [2]]}, {}, "'u', 'v' may hold the sequences"),
        ({"u": [[1], [2]], "v": [[1], [2, 3]]}, {"columns": "u,v"}, "record 1.*as that in 'u'"),
        ({"u": [[1], None], "id": [1, 2]}, {"by": "id"}, "record 1.*the list is empty"),
        ({"u": [[1.0], [2.0, None]]}, {}, "NaN"),
        ({"id": [1, 1], "u": [[1], [2, 3]]}, {"by": "id"}, "record 1.*as long as the first"),
        ({"id": [1, 1], "sequence": ["AC", "GT"]}, {"by": "id"}, "no column of numbers"),
        ({"sequence": ["s1"] * 3, "x": [0.5, 2, 1]}, {}, "`by` must name"),
        *(
            (
                {"id": [1, 1, 1], "x": [0.5, gap, 2]},
                {"by": "id"},
                "record 1.*'x': the value is miss",
            )
            for gap in (None, np.nan, "NA")
        ),
        ({"id": [1, 1, 1], "x": [0.5, "", 2]}, {"by": "id"}, "record 1.*'x': the cell is empty"),
        ({"u": [[1, 2], "NA", [3, 4]]}, {}, "record 1.*'u': the list is empty, missing"),
        ({"u": [[1, 2], [3, 4], ["a"]]}, {}, "record 2.*'u': the list is"),
        ({"u": [[1.5], [2.5, "NA"]]}, {}, "record 1.*'u'.*damaged"),
    ],
)
def test_a_fault_in_lists_is_named(read, columns, options, message):
    with pytest.raises(ValueError, match=message):
        read(json_lines(columns), **options)


def test_a_full_mask_keeps_what_looks_like_padding(read):
    ids = [[5, 9, 7] + [6, 8][: i % 3] + [0] * (4 - i % 3) for i in range(30)]
    with pytest.raises(ValueError, match="attention_mask"):
        read(json_lines({"input_ids": ids}))
    assert read(json_lines({"input_ids": ids, "attention_mask": [[1] * 7] * 30}))[0] == ids


def test_json_lines_may_have_comments(read):
    assert read('```json\n{"u": [1]}\n// more\n{"u": [2]}\n```\n')[0] == [[[1]], [[2]]]


@pytest.mark.parametrize("line", ['{"u": [NA]}', '{"u": }', '{"u": [2', "[2]"])
def test_a_damaged_line_of_json_has_its_number(read, line):
    with pytest.raises(ValueError, match="line 3 is not one JSON object"):
        read(f'{{"u": [1]}}\n\n{line}\n')


def test_text_in_a_csv_file(read):
    with pytest.warns(UserWarning, match="'name'.*'length'"):
        data = read("name,Sequence,length,y\np,AC,2,1\nq, G,1,0\n", label="y")
    assert data == ([["A", "C"], ["G"]], [1, 0], [0, 1])
    assert read("text\nso be it\nno\nit is so\n")[0] == [[*"so be it"], [*"no"], [*"it is so"]]
    words = "id,word,y\np,a,1\np,cat,1\nq,no,0\n"
    assert read(words, by="id", label="y") == ([["a", "cat"], ["no"]], [1, 0], ["p", "q"])


FASTA = "; two peptides\n>p|1 class=toxic\nAC\ngt\n\n>q|0 class=safe\nM K*\n"


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_fasta(read, end):
    content, letters = FASTA.replace("\n", end), [[*"ACGT"], [*"MK*"]]
    assert read(content, label="class") == (letters, ["toxic", "safe"], ["p|1", "q|0"])
    assert read(gzip.compress(content.encode())) == (letters, None, ["p|1", "q|0"])
    assert read(f">p|1{end}AC{end}>q|0{end}G", by="field_0", label="field_1")[1:] == (
        [1, 0],
        [*"pq"],
    )
    uniprot = f">sp|P1|HBA_HUMAN Hemoglobin OS=Homo sapiens OX=9606 [gene=thr L]{end}AC"
    labels = [read(uniprot, label=name)[1][0] for name in ("OS", "gene", "field_2")]
    assert labels == ["Homo sapiens", "thr L", "HBA_HUMAN"]
    assert read(f">p very toxic{end}AC", label="description")[1] == ["very toxic"]
    assert read(f">pos{end}AC{end}>pos{end}G", label="id") == (
        [[*"AC"], ["G"]],
        ["pos"] * 2,
        [0, 1],
    )


TS = "# Motions\n@problemName M\n@classLabel true a b\n@data\n1,3:2,4:a\n\n5,?:6,?:b\n"
STAMPED = "@timeStamps true\n@targetlabel true\n@data\n(2007-01-01 00:00:00,1),(1,0):2.5\n"
HEAD = "% Motions\n@RELATION m\n"
STEPS = "@attribute att1 numeric\n@attribute att2 numeric\n"
CLASSES = "@attribute target {a,b}\n@data\n"
RELATIONAL = f"{HEAD}@attribute bag relational\n{STEPS}@end bag\n{CLASSES}"


def test_the_time_series_archives(read):
    assert read(TS) == (VECTORS, ["a", "b"], [0, 1])
    assert read(STAMPED) == ([[[1], [0]]], [2.5], [0])
    assert read("@classLabel false\n@data\n1,2:3,4")[:2] == ([[[1, 3], [2, 4]]], None)
    assert read(RELATIONAL + "'1,3\\n2,4',a\n'5,?\\n6,?',b\n") == (VECTORS, ["a", "b"], [0, 1])
    assert read(f"{HEAD}{STEPS}{CLASSES}1,2,a\n3,?,b\n")[:2] == ([[[1], [2]], [[3]]], ["a", "b"])
    assert read(f"{HEAD}{STEPS}{CLASSES}1,2,?\n")[:2] == ([[[1], [2]]], None)


def test_other_arff_files_are_tables_or_bags(read):
    head = f"{HEAD}@attribute id {{p,q}}\n"
    expected = VECTORS, ["a", "b"], ["p", "q"]
    assert read(f"{head}{STEPS}{CLASSES}p,1,2,a\nq,5,6,b\np,3,4,a\n", by="id") == expected
    bags = RELATIONAL.replace(HEAD, head) + 'p,"1,2\\n3,4",a\nq,"5,6",b\n'
    assert read(bags, by="id") == expected


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (FASTA.replace("gt", "g1"), {}, r"'p\|1' holds '1'"),
        (FASTA + ">r\n", {}, "record 2.*empty"),
        (FASTA + ">p|1\nA", {"by": "id"}, "id repeats"),
        (FASTA + ">r\nA", {"label": "class"}, "'r' has no label"),
        (TS.replace("1,3", "?,3"), {}, r"\[0, 0, 0\] is NaN"),
        (TS.replace("1,3", "x,3"), {}, r"\.ts file.*'x'"),
        (TS.replace("1,3", "1"), {}, "record 0.*not as long"),
        (TS + "1,2", {}, "record 2.*no label"),
        (f"{HEAD}{STEPS}{CLASSES}1,2,?\n1,2,a\n", {}, "no label"),
        (f"{HEAD}{STEPS}{CLASSES}1,2,c\n", {}, "ARFF file"),
    ],
)
def test_a_fault_in_a_record_is_named(read, content, options, message):
    with pytest.raises(ValueError, match=message):
        read(content, **options)


def feather():
    pyarrow.feather.write_feather(pa.table({"x": [1]}), file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (json.dumps([{"id": 1, "x": 2}], indent=1), "input", "JSON without"),
        ('<?xml version="1.0"?>\n<a>1,2</a>', "input", "XML"),
        ("<table>\n<tr><td>1,2</td></tr>", "input", "HTML"),
        ("@r1\nACGT\n+\nIIII\n", "input", "FASTQ"),
        ("1 1:0.5 2:3\n", "input", "LIBSVM"),
        (f"{HEAD}{STEPS}{CLASSES}{{0 1, 2 a}}", "input", "sparse ARFF"),
        (feather(), "input", "Feather"),
        (b"\x89HDF\r\n\x1a\n", "input", "HDF5"),
        ("a: 1\nb: 2\n", "input.YAML", ".yaml"),
        (zipped(CSV, ["a.csv", "b.csv"]), "input", "zip file of 2 files"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_another_format_is_named(read, content, name, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read(content, name, by=0)


@pytest.mark.parametrize("form", [list, np.array])
def test_lists_that_pandas_wrote_to_csv(form, tmp_path):
    frame = pd.DataFrame({"input_ids": [form([101, 7, 102]), form([5])], "y": ["p", "q"]})
    frame.to_csv(path := tmp_path / "t.csv", index=False)
    assert [x.tolist() for x in rk.read_sequences(path, label="y").X] == [[101, 7, 102], [5]]
    pd.DataFrame({"id": "a", "vec": [form([1.0, -2.0]), form([3e-9, 4.0])]}).to_csv(
        path, index=False
    )
    assert rk.read_sequences(path, by="id").X[0].tolist() == [[1, -2], [3e-9, 4]]
    pd.DataFrame({"id": ["a"], "vec": [np.zeros(2000)]}).to_csv(path, index=False)
    with pytest.raises(ValueError, match="abridged"):
        rk.read_sequences(path, by="id")


def test_a_gap_in_lists_that_are_not_used_is_no_fault(read):
    table = "id,x,tags\na,1,\"['p', 'q']\"\na,2,\na,3,['p']\n"
    assert read(table, by="id", columns="x")[0] == [[[1], [2], [3]]]


def test_no_row_of_a_workbook_is_a_comment(tmp_path):
    texts = ["hello", "# heading", "% of people", "bye"]
    pd.DataFrame({"text": texts, "y": [*"pqpq"]}).to_excel(tmp_path / "t.xlsx", index=False)
    assert ["".join(x) for x in rk.read_sequences(tmp_path / "t.xlsx", label="y").X] == texts


def test_a_quotation_mark_that_joins_rows_gets_a_warning(tmp_path):
    (tmp_path / "t").write_text('text\ty\n"Great\t1\nplain\t0\nloved it"\t1\nbad\t0\n')
    with pytest.warns(UserWarning, match="joins row 2"):
        rk.read_sequences(tmp_path / "t", label="y")

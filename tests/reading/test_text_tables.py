"""Tables in text files, as people and programs write them."""

import csv
import io
import warnings

import numpy as np
import pytest

import rfkernels as rk
from rfkernels._reading import delimited
from rfkernels._runtime import memory

CLEAN = "name,x,y,class\nÉ,1.5,-2,a\nb,0.25,3e2,b\nÉ,1200.5,4,a\n"
TOKENS = [[[1.5, -2.0], [1200.5, 4.0]], [[0.25, 300.0]]]
HEADERLESS = CLEAN.partition("\n")[2]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(content, by="name", label="class", **options):
        path = tmp_path / "table.dat"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return rk.read_sequences(path, by=by, label=label, **options)

    return read


def contents(data):
    return [x.tolist() for x in data.X], data.y.tolist(), data.ids.tolist()


EXPECTED = TOKENS, ["a", "b"], ["É", "b"]
SAME = {
    "clean": CLEAN,
    "no last line end": CLEAN.rstrip(),
    "windows": CLEAN.replace("\n", "\r\n") + "\x1a",
    "old mac": CLEAN.replace("\n", "\r"),
    "doubled returns": CLEAN.replace("\n", "\r\r\n"),
    "utf-8-sig": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16-be": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "utf-32 without a mark": CLEAN.encode("utf-32-be"),
    "long preamble": "The gain is set to 3\n" * 12 + CLEAN,
    "padded tabs": CLEAN.replace(",", "\t "),
    "code fence": f"```csv\n{CLEAN}```\n",
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "thousands": GERMAN.replace("1200", "1.200"),
    "thin spaces": GERMAN.replace("1200", "1\u202f200"),
    "quoted thousands": CLEAN.replace("1200.5", '"1,200.5"'),
    "quoted decimal commas": '"' + GERMAN.replace(";", '","').replace("\n", '"\n"')[:-1],
    "minus sign": CLEAN.replace("-", "\u2212").replace(",4", ",+4"),
    "bars": CLEAN.replace(",", " | "),
    "aligned": " " + CLEAN.replace(",", "   ").replace("\n", " \n "),
    "spaces before quotes": CLEAN.replace(",a", ', "a"'),
    "sep line": "sep=;\n" + GERMAN,
    "title": "Batch 7, exported 2024-01-02\n\n" + CLEAN,
    "padded title": "name,,,\n,,,\n" + CLEAN,
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,,\n \n\n"),
    "comments": "# run 3\n# " + CLEAN.replace("\nb", "\n# checked\nb"),
    "comments between rows": CLEAN.replace("\nb", "\n# next\n#note\n% later\nb"),
    "title with the names": "# class by name too\n# name x y class\n"
    + HEADERLESS.replace(",", " "),
    "preamble": "name,Batch 7\nclass,B\n\n" + CLEAN,
    "header of savetxt": "# name x y class\n" + HEADERLESS,
    "header with commas": "% name, x, y, class\n" + HEADERLESS.replace(",", " "),
    "letter case": CLEAN.replace("name", " NAME").replace("class", "Class "),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "trailing in data": "name,x,y,class\n" + HEADERLESS.replace("\n", ",\n"),
    "twice trailing": "name,x,y,class\n" + HEADERLESS.replace("\n", ",,\n"),
    "spaces after quotes": CLEAN.replace("É,", '"É" ,'),
    "trailing in header": "name,x,y,class,,\n" + HEADERLESS,
    "joined files": CLEAN.replace("\nb", "\n\ufeffname,x,y,class\nb"),
    "label once": CLEAN.replace("-2,a", "-2,"),
    "numbers as names": CLEAN.replace("x,y", "0,1"),
}


@pytest.mark.parametrize("name", SAME)
def test_an_untidy_table_gives_what_the_clean_one_does(read, name):
    assert contents(read(SAME[name])) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("cp1252"), "read as Windows-1252"),
        (CLEAN.replace("\nb", "\n# b,9,9,b\n% c,1,1,a\nb"), "Row 3 is skipped as a comment"),
        (CLEAN.replace(",", ",word,", 1).replace("É,", "É,p,").replace("\nb,", "\nb,q,"), "'word'"),
        (",name,x,y,class\n0,É,1.5,-2,a\n1,b,0.25,300,b\n2,É,1200.5,4,a", r"0 \(an index"),
        (
            '"name" "x" "y" "class"\n"1" É 1.5 -2 a\n"2" b .25 300 b\n"3" É 1200.5 4 a',
            "an index|as R writes",
        ),
        ("limits,0,10,\n" + CLEAN, "Skipped row 1"),
    ],
    ids=["cp1252", "commented row", "text", "pandas", "R", "numbers above"],
)
def test_what_is_assumed_or_left_out_is_reported(read, content, message):
    with pytest.warns(UserWarning, match=message):
        assert contents(read(content)) == EXPECTED


@pytest.mark.parametrize(
    "content",
    [HEADERLESS, GERMAN.partition("\n")[2], GERMAN.replace(";", " ").partition("\n")[2], CLEAN],
)
def test_columns_go_by_number_too(read, content):
    assert contents(read(content, by=0, label=-1)) == EXPECTED
    assert contents(read(content, by="0", label="3", columns="1-2")) == EXPECTED


def test_lines_above_a_table_without_a_header_are_reported(read):
    with pytest.warns(UserWarning, match="skipped 'Results'"):
        assert contents(read("Results\n" + HEADERLESS, by=0, label=3)) == EXPECTED
    with pytest.warns(UserWarning, match="skipped .Simulation"):
        assert len(read("# Simulation output\n1 5 2\n1 3 7\n", by=0, label=None).X) == 1


@pytest.mark.parametrize("columns", [["y", "x"], "y,x", [2, 1], ["Y", "x..x"], np.array([2, 1])])
def test_columns_picks_and_orders_the_features(read, columns):
    assert read(CLEAN, columns=columns).X[1].tolist() == [[300.0, 0.25]]


def test_options_settle_what_is_ambiguous(read):
    table = 'name,x,class\na,"1,234",0\n'
    assert read(table, decimal=".").X[0].tolist() == [[1234]]
    assert read(table, decimal=",").X[0].tolist() == [[1.234]]
    assert read(table + "a,0.5,0").X[0].tolist() == [[1234], [0.5]]  # Or other cells do.
    assert contents(read(CLEAN.encode("utf-16-be"), encoding="utf-16-be")) == EXPECTED
    table = "id,0,1\na,5,6\n"
    assert len(read(table, by=0, label=None, header=False).X) == 2
    assert len(read(table, by="id", label=None).X) == 1
    assert contents(read(CLEAN.replace(",", ":"), delimiter=":")) == EXPECTED
    assert read(CLEAN.replace("É", "Ж").encode("cp1251"), encoding="cp1251").ids[0] == "Ж"


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN.replace("0.25", "O.25"), {}, "row 3, column 'x': 'O.25' is not a finite number"),
        ("Title\n\n" + CLEAN.replace("3e2", ""), {}, "row 5, column 'y': the cell is empty"),
        (CLEAN.replace("3e2", "NA"), {}, "row 3, column 'y': the value is missing"),
        (CLEAN.replace("3e2", "1e999"), {}, "row 3, column 'y': '1e999' is not a finite"),
        (CLEAN.replace("3e2", "true"), {}, "row 3, column 'y': 'true'"),
        (HEADERLESS.replace("3e2", "?"), {"by": 0, "label": 3}, "row 2, column 2"),
        (CLEAN.replace("4,a", "4,b"), {}, "row 4.*'É' has both 'a' and 'b'"),
        (CLEAN.replace("2,b", "2,"), {}, "row 3.*'b' has no label"),
        (CLEAN.replace("\nb", "\n"), {}, "row 3, column 'name': the cell is empty"),
        (CLEAN.replace("0.25,", ""), {}, "row 3 has 3 cells, but the table has 4"),
        (CLEAN.replace("0.25", "0,25"), {}, "row 3 has 5 cells"),
        (CLEAN.replace("\nb", '\n"b'), {}, "row 3 has a quotation mark"),
        ('name,x,class\na,7,0\na,"1,200",0\n', {}, "row 3.*decimals or thousands"),
        (CLEAN.replace("\n", "\n,m,kg,\n", 1), {}, "row 2.*a row of units"),
        (CLEAN.replace("\n", "\nunit,m,kg,-\n", 1), {}, "row 2.*a row of units"),
        (CLEAN + "Total,1202.25,302,\n", {}, "row 5 looks like a row of totals"),
        (CLEAN + "mean,400,101,a\n", {}, "row 5 looks like a row of totals"),
        (CLEAN + ",1202.25,302,\n", {}, "row 5.*a row of totals"),
        (CLEAN.encode() + b"\x81\x8d", {}, "give its `encoding`"),
        ("name;x;class\na;1;1,200\nb;2;3,400\n", {}, "row 2.*'class'.*decimals or thousands"),
        ("name;x;class\na;1,200;0\na;950;0\n", {}, "row 2.*decimals or thousands"),
        ("name;x;class\na;1,200;0\na;3,450;0\n", {}, "row 2.*decimals or thousands"),
        (CLEAN + 'c,1,2,"a\nd,1,2,b\n', {}, "row 5 has a quotation mark"),
        (CLEAN.replace("\nb", '\n"b"c'), {}, "row 3 has a quotation mark"),
        (CLEAN.replace(",", ":"), {}, "give `delimiter`"),
        ("s,400,y\na,5,p\nb,7,p\nc,1,q\nd,2,q", {"by": 0, "label": 2}, "may be a header"),
        ("name;x;class\na;1.234;0\n", {}, "row 2.*decimals or thousands"),
        (GERMAN.replace("0,25", "0.25"), {}, "row 3.*'0.25' is not a number with the table's"),
        (
            "id,0,1\na,5,6\nb,7,8\n",
            {"by": 0, "label": None},
            "row 1 may be a header.*`header=True`",
        ),
        ("id,400,410\n1,5,6\n2,7,8\n3,1,1", {"by": 0, "label": None}, "may be a header"),
        ("s,400,410,y\na,5,6,p\na,7,1,p", {"by": 0, "label": 3}, "may be a header"),
        ("s,400,410,420\na,5,6,1\nb,7,1,8", {"by": 0, "label": None}, "may be a header"),
        ("a,NaN,p\na,1,p\nb,3,q\n", {"by": 0, "label": 2}, "row 1, column 1: .* missing"),
        ("a,NA,NA,p\na,1,2,p\nb,3,4,q\n", {"by": 0, "label": 3}, "row 1, column 1"),
        ("name,x,class\n#1,1,2\n#1,5\n#2,3,4", {}, "row 3 has 2 cells"),
        (CLEAN, {"by": "nmae"}, "'nmae', which is not there. The columns are 'name', 'x'"),
        (HEADERLESS, {}, "No header was found.*from 0 to 3"),
        (HEADERLESS, {"by": 0, "label": "a"}, "No header was found"),
        (CLEAN, {"by": None}, "`by` must name"),
        (CLEAN, {"label": "name"}, "'name' is named twice"),
        (CLEAN, {"columns": "x..class"}, "'class' is named twice"),
        (CLEAN, {"columns": ["x", 1]}, "'x' is named twice"),
        (CLEAN, {"columns": "y..x"}, "backwards"),
        (CLEAN, {"label": None, "columns": "x,class"}, "row 2, column 'class': 'a' is not"),
        (CLEAN.replace("x,y", "x,x"), {}, "two columns are named 'x'"),
        (CLEAN.replace("x,y", "x,name"), {}, "2 columns are named 'name'"),
        (CLEAN, {"task": "regression"}, "row 2, column 'class': 'a' is not a finite number"),
        ("name,x,class\na,1,1\nb,1,2\nc,1,two", {}, "row 4.*`task=classification`"),
        ("name,class\na,b\n", {}, "no column of numbers"),
        ("name,x,class\n", {}, "no table with rows"),
        (" \n\n", {}, "holds no table"),
        (CLEAN.encode("cp1252"), {"encoding": "utf-8"}, "neither text in utf-8"),
        (CLEAN.replace("É", "Иванов").encode("cp1251"), {}, "Give its `encoding`"),
        (CLEAN.replace("É", "王芳").encode("gbk"), {}, "Give its `encoding`"),
        ("x\n1,5\n2,5\n3,1\n", {"by": 0, "label": None}, "at ',' or at ';'"),
        ("x\n1 234,5\n2 345,1\n", {"by": 0, "label": None}, "Say which with `delimiter`"),
        ("id,400,y\n1,5,p\n1,7,p\n2,1,q\n", {"by": 0, "label": 2}, "row 1 may be a header"),
        (CLEAN + "\0", {}, "neither text"),
        (CLEAN, {"by": 1.0}, "name or number"),
        (CLEAN, {"delimiter": "ab"}, "one ASCII character"),
        (CLEAN, {"encoding": "klingon"}, "does not know"),
    ],
)
def test_a_fault_is_named(read, content, options, message):
    with pytest.raises(ValueError, match=message):
        read(content, **options)


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["1", "-1", "+1"], {}, [1, -1, 1]),
        (["1", "2.5", "1e2"], {}, [1.0, 2.5, 100.0]),
        (["01", "1", "2"], {}, ["01", "1", "2"]),
        (["01", "1", "2"], {"task": "regression"}, [1, 1, 2]),
        (["1.1", "1.10", "2"], {"task": "classification"}, ["1.1", "1.10", "2"]),
        (["038.9", "38.9", "2"], {}, ["038.9", "38.9", "2"]),
        (["+", "-", "None"], {}, ["+", "-", "None"]),
        (["1", "2", "other"], {"task": "classification"}, ["1", "2", "other"]),
        ([str(2**60 + i) for i in range(3)], {}, [str(2**60 + i) for i in range(3)]),
    ],
)
def test_the_type_of_labels(read, cells, options, expected):
    rows = [f"s{i},0.5,{cell}" for i, cell in enumerate(cells)]
    assert repr(read("\n".join(["name,x,class", *rows]), **options).y.tolist()) == repr(expected)


def test_ids_are_text_and_equal_numbers_are_one_label(read):
    data = read('name,x,class\n007,1,1\n7,2,0\n007,3,1.0\n007,4,NA\n"#1,\n""b""",5,0\n')
    assert data.ids.tolist() == ["007", "7", '#1,\n"b"']
    assert (data.y.tolist(), data.X.lengths.tolist()) == ([1, 0, 0], [3, 1, 1])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("B,1,1,b", "'b' and 'B' in column 'name'"),
        ("#b,1,1,b", "Row 5 is read as data"),
        ("c,1,1,A", "'a' and 'A' in column 'class'"),
        ("NA,1,1,a", "may mean 'missing'"),
    ],
)
def test_doubtful_ids_and_labels_are_reported(read, row, message):
    with pytest.warns(UserWarning, match=message):
        assert len(read(CLEAN + row).X) == 3


@pytest.mark.parametrize("name", ["Ж", "€", "−2", "北京"])
@pytest.mark.parametrize("n_before", [0, 50_000])
def test_utf8_is_never_taken_for_another_encoding(read, name, n_before):
    assert read("name;x;class\n" + "b;0,5;a\n" * n_before + f"{name};1,5;a\n").ids[-1] == name


def test_an_accent_far_down_tells_the_encoding(read):
    with pytest.warns(UserWarning, match="Windows-1252"):
        data = read(("name,x,class\n" + "b,0.5,a\n" * 50_000 + "É,1.5,a\n").encode("cp1252"))
    assert data.ids.tolist() == ["b", "É"]


def test_a_line_in_a_quoted_cell_is_no_comment(read):
    assert read('name,x,class\n"a\n# b\n,,",1,0\n# c\n').ids.tolist() == ["a\n# b\n,,"]


def test_a_fraction_elsewhere_settles_a_comma_under_semicolons(read):
    assert read("name;x;class\na;1,200;0\na;0,125;0\n").X[0].tolist() == [[1.2], [0.125]]
    assert read("name;x;class\na;1,200;0\na;0.5;0\n").X[0].tolist() == [[1200], [0.5]]


def test_true_and_false_are_features(read):
    assert read("name,f,class\na,TRUE,0\na,false,0").X[0].tolist() == [[1], [0]]


def test_models_match_columns_by_name_in_any_case(read):
    model = rk.KernelRidge(rk.SetKernel(1e-4), alpha=1).fit(read(CLEAN).X, [0, 1])
    swapped = read(CLEAN.replace("x,y", "X,Y"), columns="y,x").X
    np.testing.assert_array_equal(model.predict(swapped), model.predict(read(CLEAN).X))


def test_a_late_fault_has_its_row_after_cells_that_span_blocks(read, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK", 60)
    table = "name,x,class\n" + "a,1.5,0\n" * 10 + '"b\n\nc",2,1\n\n' * 20
    assert read(table, columns="x").X.lengths.tolist() == [10, 20]
    with pytest.raises(ValueError, match="row 52, column 'x'"):
        read(table + "d,oops,1")


def test_too_much_is_refused_before_it_is_read(read, monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 10**6)
    with pytest.raises(MemoryError, match="Reading 600 kB of data needs"):
        read("name,x,class\n" + "a,1,0\n" * 100_000 + "a,never reached,0")


def test_the_other_limits(read):
    with pytest.raises(ValueError, match="20,001 columns"):
        read(",".join(["1.5"] * 20_001))
    limit = csv.field_size_limit(100)
    try:
        with pytest.raises(ValueError, match="a cell of over 100 characters"):
            read("name,x\n" + "a" * 101 + ",1")
    finally:
        csv.field_size_limit(limit)


def test_what_numpy_writes(read):
    values = np.array([[0, 0.1, 1], [1, 0.2, 0], [0, 1e-300, 1]])
    for header in ("", "name x class"):
        np.savetxt(file := io.BytesIO(), values, header=header)
        with warnings.catch_warnings(action="error"):
            data = read(file.getvalue(), by=0, label=2)
        assert contents(data)[:2] == ([[[0.1], [1e-300]], [[0.2]]], [1, 0])


@pytest.mark.parametrize(
    ("name", "delimiter"),
    [("May 3 2020", "\t"), ("k\tb", ";"), ("k\t k", "|"), ("sp|P1|X", " "), ("Lee, A", "\t")],
)
@pytest.mark.parametrize("decimal", ".,")
def test_the_numbers_tell_the_delimiter_from_one_in_the_ids(read, name, delimiter, decimal):
    content = f"{name}_1.5_7\n{name}_2.5_8\n".replace("_", delimiter).replace(".", decimal)
    with warnings.catch_warnings(action="error"):
        data = read(content, by=0, label=None)
    assert (data.ids.tolist(), data.X[0].tolist()) == ([name], [[1.5, 7], [2.5, 8]])


@pytest.mark.parametrize("name", ["a;7;b", "a\t7\tb", "Sample 1"])
def test_a_table_that_two_delimiters_fit_is_refused(read, name):
    content = f"{name},5\n{name},6\n"
    with pytest.raises(ValueError, match="Say which with `delimiter`"):
        read(content, by=0, label=None)
    for data in read(content, 0, None, delimiter=","), read("who,x\n" + content, 0, None):
        assert (data.ids.tolist(), data.X[0].tolist()) == ([name], [[5], [6]])


def test_a_column_of_sentences_is_not_cut(read):
    data = read('text\nA good film\n"Long, but fine"\nNot for me\nTop 10 of all\n', None, None)
    assert ["".join(x) for x in data.X][1:] == ["Long, but fine", "Not for me", "Top 10 of all"]


@pytest.mark.parametrize("title", ["# made by Ann", "Batch 7,in May,"])
def test_a_title_does_not_hide_a_header_with_numbers(read, title):
    content = f"{title}\nid,400,y\na,5,p\na,7,p\n"
    with pytest.raises(ValueError, match="row 2 may be a header"):
        read(content, by=0, label=2)
    assert contents(read(content, by=0, label=2, header=True)) == ([[[5], [7]]], ["p"], ["a"])

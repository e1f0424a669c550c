"""Tables in text. CleverCSV scores the delimiters, and Arrow parses the rows below the header."""

import csv
import io
import re
from collections import Counter
from contextlib import suppress
from itertools import starmap
from statistics import mode
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from rfkernels._base.columns import normalise_name
from rfkernels._reading import cells
from rfkernels._reading.request import ReadOptions, quote, refusal, warn
from rfkernels._reading.table import Table
from rfkernels.exceptions import FileError

_BLOCK = 2**22  # In bytes. The first block decides the layout.
_DELIMITERS = "\t;,| "
_RIVAL = 0.45  # The share of the best score from which a delimiter cuts evenly enough.
_COMMENTS = "# ", "% "
_WHOLE = r'(?m)((?:"[^"]*")+|\[[^\[\]\t\n]*\])|^[#%] .*'  # Quoted cells and lists; comments.
_is_decimal = re.compile(r"[-+−]?(?=.?\d)\d*([.,]\d{3})*([.,]\d*)?([eE][+-]?\d+)?").fullmatch
_is_number = re.compile(cells.NUMBER_LIKE).fullmatch
_is_value = re.compile(f"{cells.NUMBER_LIKE}|(?i:[+-]?inf)|(?=.){cells.MISSING}").fullmatch


class _Row(NamedTuple):
    number: int  # Of its first line, from 1.
    cells: list[str]
    is_comment: bool


def read_delimited(data: bytes, request: ReadOptions) -> Table:
    if stated := re.match(rb'"?sep=([ -~\t])[^\r\n]*', data):  # As Excel reads it.
        data = data[stated.end() :]
    keys = [request.by, request.label, request.columns or request.known_columns]
    keys = [key for each in keys for key in (each if isinstance(each, tuple) else [each])]
    asked = {normalise_name(key) for key in keys if isinstance(key, str) and not _is_value(key)}
    lines = data[:_BLOCK].splitlines(keepends=True)[:1000]
    head = [line.decode(errors="ignore") for line in lines]
    delimiter = request.delimiter or (stated[1].decode() if stated else _sniff(head, asked))
    rows = _first_rows(head, delimiter)
    header, body = _split_at_header(rows, asked, request.header) if rows else (None, [])
    if not body:
        too_long = f", or a cell of over {(limit := csv.field_size_limit()):,} characters"
        raise FileError("it holds no table with rows of data" + too_long * (len(data) > limit))
    width, start = _usual_width(body), body[0].number
    names = header.cells[:] if header else [f"column {at} of {width}" for at in range(width)]
    some = [row.cells for row in body if len(row.cells) == width and not row.is_comment]
    while len(names) > width and not names[-1]:
        names.pop()
    if not any(cell for row in some for cell in row[len(names) :]):
        names += [""] * (width - len(names))
    elif len(names) == width - 1 and len({row[0] for row in some}) == len(some):
        names.insert(0, "")  # R writes no name above its row names.
    table = Table(names, [], np.arange(0), has_header=header is not None, delimiter=delimiter)

    columns = [pa.chunked_array([each], pa.large_string()) for each in zip(*some, strict=True)]
    ids = table.find(request.by, "`by`") + table.find(request.groups, "`groups`")
    table.notation = cells.find_notation(columns, ids, request.decimal, delimiter)
    fraction = rf"-?\d*[{table.notation.decimal}]\d+([eE][+-]?\d+)?"
    floats = {at for at, each in enumerate(columns) if cells.matches(each, fraction).mean() > 0.5}
    floats -= floats if table.notation.is_unknown else {*ids, *table.find(request.label, "`label`")}

    repeated = lines[header.number - 1].strip(b" \r\n") if header else b""
    text = _tidied(data, sum(map(len, lines[: start - 1])), table, repeated)
    table.columns = _parse(text, start, table, floats, has_quotes := b'"' in data)
    table.numbers = start + np.arange(len(table.columns[0]))
    texts = filter(cells.is_text, table.columns if has_quotes else [])
    joins = np.flatnonzero(np.any([cells.matches(each, r"(?s:.*\n.*)") for each in texts], axis=0))
    if has_quotes and (len(joins) or len(table.numbers) * width < _BLOCK):  # The check is slow.
        _check_quotes(text, start, delimiter)
    if len(joins) and delimiter == "\t" and width > 1:
        warn("A quotation mark joins row {} with those below it.", start + joins[0])
    if b"#" in data and 0 < (hashed := cells.matches(table.columns[0], r"#\S.*")).mean() < 1:
        warn("Row {} is read as data. A comment starts with '# '.", start + hashed.argmax())
    return table


def _sniff(lines: list[str], asked: set[str]) -> str:
    """The delimiter that sets an asked name apart, or else cuts the rows of data evenly."""
    from clevercsv.detect_pattern import pattern_score  # It is slow to load.
    from clevercsv.dialect import SimpleDialect

    text = re.sub(_WHOLE, lambda match: "0" * bool(match[1]), "".join(lines))
    rows = re.findall(r"\S.*", re.sub(r"(?<=[\t;,| ]) +| +(?=[\t;,|]|\r?\n)|\r", "", text))
    sample = "\n".join(lower := rows[len(rows) // 2 :])[: 2**14]  # Titles stand in the upper half.
    titles = [re.sub(r'"|(?<=\t) +', "", x) for x in lines[:100] if not x.startswith(_COMMENTS)]
    named = [
        each
        for each in _DELIMITERS
        if any(each in line and asked & {*map(normalise_name, line.split(each))} for line in titles)
    ]
    cut = {each: [row for row in lower if each in row] for each in _DELIMITERS}
    cut[" "] = [row for row in cut[" "] if _numbers(row[:1000], " ")]  # Sentences have spaces too.
    usual = [each for each in _DELIMITERS if 2 * len(cut[each]) >= len(lower)]
    scores = {each: pattern_score(sample, SimpleDialect(each, "", "")) for each in named or usual}
    even = [each for each in scores if scores[each] >= _RIVAL * max(scores.values())]
    best, *rivals = _likeliest(even, rows, sample) or ["\t"]
    words = [row for row in rows if row.count(",") > 1 or not _is_number(row)]
    if best in ", " and words and best not in "".join(words):
        rivals = [";"]  # It may be one column, with a name and decimal commas.
    if rivals and (best != "\t" or _numbers(sample, rivals[0])):  # Prose holds no tabs.
        template = "its rows may be cut at {!r} or at {!r}. Say which with `delimiter`"
        raise refusal(template, best, rivals[0], kind=FileError)
    return best


def _likeliest(delimiters: list[str], rows: list[str], sample: str) -> list[str]:
    """Those that set apart all the numbers that the others do, and then fit the most rows."""
    numbers = {each: _numbers(sample, each) for each in delimiters}
    widths = {each: [row.count(each) for row in rows] for each in delimiters}
    fits = {each: x.count(mode(x[len(x) // 2 :] or [0])) for each, x in widths.items()}
    digits = {each: {at for span in numbers[each] for at in range(*span)} for each in numbers}

    def beats(one: str, other: str) -> bool:
        if other == " ":  # Names and dates hold numbers between spaces.
            return fits[one] > fits[other] or bool(digits[one] - digits[other])
        has_more = len(numbers[one]) > len(numbers[other]) and fits[one] >= fits[other]
        return digits[one] > digits[other] and (one != " " or has_more)

    left = [each for each in delimiters if not any(beats(one, each) for one in delimiters)]
    return [each for each in left if fits[each] == max(map(fits.__getitem__, left))]


def _numbers(text: str, delimiter: str) -> list[tuple[int, int]]:
    """Where the cells lie that are numbers."""
    return [x.span() for x in re.finditer(f"[^\n{delimiter}]+", text) if _is_decimal(x[0])]


def _first_rows(lines: list[str], delimiter: str) -> list[_Row]:
    """Those that are not empty. A comment is cut too, since NumPy writes its header as one."""

    def prepared(at: int, line: str) -> str:
        if at == start and line.startswith(_COMMENTS):
            line = line[2:].replace('"', "").strip()
            if delimiter == " " or delimiter not in line:
                line = delimiter.join(re.split(r"[\s,;]+", line))
        return line.replace("\t", " ").strip() + "\n" if delimiter == " " else line

    rows, start, texts = [], 0, starmap(prepared, enumerate(lines))
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True)
    with suppress(csv.Error):  # A cell is too long.
        for row in reader:
            is_comment = lines[start].startswith(_COMMENTS)
            rows.append(_Row(start + 1, [cell.strip() for cell in row], is_comment))
            start = reader.line_num
    rows = [row for row in rows if any(row.cells)]
    if (width := _usual_width(rows)) > 20_000:
        raise FileError(f"it has {width:,} columns, and the limit is 20,000")
    return rows[: 20 + 20_000 // width]


def _tidied(data: bytes, top: int, table: Table, header: bytes) -> Any:
    """The text from `top`, with no padding, and with comments and repeated headers made empty."""
    mark, is_spaced = re.escape(table.delimiter.encode()), table.delimiter == " "
    if is_spaced:
        data, header = data.replace(b"\t", b" "), header.replace(b"\t", b" ")
    text: Any = memoryview(data)[top:]
    skipped = rb"(?:[#%%] .*|(?:#|```)[^%b\r\n]*|[ \t%b]+| *%b *)(?![^\r\n])"
    skipped %= mark, mark, re.escape(header or b" ")
    has_skipped = re.match(skipped, text) or re.search(rb"\n" + skipped, text)
    signs = [b"  ", b" \r", b" \n", b"\n "] if is_spaced else [b' "', b'" '] * (b'"' in data)
    if not (has_skipped or b" " in (data[:1], data[-1:]) or any(each in data for each in signs)):
        return text
    row = rb"(?m)^[#%%] [^%b\n]*(%b[^%b\n]*){%d}$" % (mark, mark, mark, len(table.names) - 1)
    if len(table.names) > 1 and (comment := re.search(row, text)) and comment[0].strip() != header:
        number = data.count(b"\n", 0, top + comment.start()) + 1
        warn("Row {} is skipped as a comment. To keep it, quote it.", number)
    quoted = rb'(?<![^%b\n]) *("[^"]*(?:""[^"]*)*")' % mark  # It is put back as it is.
    padding = rb"|(?<![^\n]) +| +(?![^ \r\n])" if is_spaced else b" *"
    return re.sub(rb"(?<![^\n])%b|%b%b" % (skipped, quoted, padding), rb"\1", data[top:])


def _parse(text: Any, start: int, table: Table, floats: set[int], has_quotes: bool) -> Any:
    """Columns of `floats` are converted at once. If that fails, text tells which cell is bad."""
    names, faults = [str(at) for at in range(len(table.names))], list[Any]()
    quick = floats, min(_BLOCK, max(2**18, 2**13 * len(names))), None  # The blocks fit the cache.

    def note(row: Any) -> str:
        faults.append(row)
        return "error"

    for typed, block, on_fault in quick, (set(), 16 * _BLOCK, note):
        rows = pyarrow.csv.ParseOptions(delimiter=table.delimiter, invalid_row_handler=on_fault)
        rows.newlines_in_values, rows.ignore_empty_lines = has_quotes, False
        types = {name: pa.float64() if int(name) in typed else pa.large_string() for name in names}
        values = pyarrow.csv.ConvertOptions(column_types=types, null_values=[""])
        values.decimal_point = table.notation.decimal
        how = pyarrow.csv.ReadOptions(
            use_threads=not on_fault, block_size=block, column_names=names
        )
        with suppress(pa.ArrowInvalid):
            return pyarrow.csv.read_csv(pa.py_buffer(text or b"\n"), how, rows, values).columns
    if not faults:
        raise FileError(f"it has a row of over {block:,} bytes, or a quotation mark left open")
    _check_quotes(faults[0].text.encode(), number := start + faults[0].number - 1, table.delimiter)
    template = (
        "row {} has {} cells, but the table has {} columns, with {!r} between them. If it holds no "
        "data, start it with '# '. `delimiter` names another character"
    )
    counts = number, faults[0].actual_columns, len(names)
    raise refusal(template, *counts, table.delimiter, kind=FileError)


def _check_quotes(text: Any, number: int, delimiter: str) -> None:
    """Arrow lets a stray quotation mark vanish, or join rows. The first row has this `number`."""
    lines = io.TextIOWrapper(io.BytesIO(text), "utf-8", "ignore", newline="")
    try:
        for _ in csv.reader(lines, delimiter=delimiter, strict=True):
            number += 1
    except csv.Error as error:
        fault = "a quotation mark that is stray or never closed, or a cell that is too long"
        raise FileError(f"row {number} has {fault} ({error})") from None


def _usual_width(rows: list[_Row]) -> int:
    """Rows with numbers count more, so that a long preamble does not outvote a short table."""
    votes = Counter[int]()
    for row in reversed(rows):
        votes[len(row.cells)] += 1 + 2 * any(map(_is_number, row.cells[1:]))
    return max(votes, key=votes.__getitem__, default=1)


def _split_at_header(rows: list[_Row], asked: set[str], has_header: Any) -> tuple[Any, list[_Row]]:
    """The header or None, and the rows below it.

    It is the row that has the names asked for, or else the row of words above the numbers.
    """
    width = _usual_width(rows)
    full = [row for row in rows if len(row.cells) == width]
    lower = enumerate(zip(*(row.cells for row in full[len(full) // 2 :]), strict=True))
    numeric = [at for at, each in lower if 2 * sum(map(bool, map(_is_number, each))) > len(each)]

    def values(row: _Row) -> int:
        return sum(bool(_is_value(row.cells[at])) for at in numeric if len(row.cells) == width)

    def fits(row: _Row) -> bool:
        """Whether it has a name for most columns, and none besides."""
        is_short = len(row.cells) < width - (not row.is_comment) and any(full[-1].cells[-1:])
        is_filled = 2 * sum(map(bool, row.cells)) > min(width, 2 * width - 2)
        return is_filled and not (is_short or any(row.cells[width:]))

    def names(row: _Row) -> list[str]:
        return [cell for cell in row.cells if cell and asked and normalise_name(cell) in asked]

    first = next((row for row in full if 2 * values(row) > len(numeric)), full[0])
    above = rows[: rows.index(first)]
    # A title may have the names too, so of equals above the data the last one wins.
    ranked = [*above[::-1], *rows[len(above) : len(above) + 100]]
    header = max(ranked, key=lambda row: (len(names(row)), fits(row)))
    below = [row for row in full if row.number > header.number and row.cells != header.cells]
    recur = all(any(name in row.cells for row in below) for name in names(header))
    if not names(header) or (values(header) and recur):
        words = [row for row in above if fits(row) and not values(row)] if numeric else [first]
        header = (words or [row for row in above if fits(row)] or [first])[-1]
        below = [row for row in full[full.index(first) :] if row.cells != first.cells]
        is_loose = header.is_comment or not all(header.cells[1:width])  # As a title is.
        is_titled = words and is_loose and not all(map(_is_value, first.cells))
        if is_titled and _may_be_header(first, below, numeric):
            header, words = first, []
        tops = [] if words or has_header is not None else [*filter(values, above), first]
        for row in (row for row in tops if _may_be_header(row, below, numeric)):
            template = "row {} may be a header or data. Say `header=True` or `header=False`"
            raise refusal(template, row.number, kind=FileError)
        has_header = bool(words) if has_header is None else has_header
    if has_header is False:
        if start := rows.index(next(filter(values, above), first)):
            warn("Found no header, and skipped {} above the table.", quote(" ".join(rows[0].cells)))
        return None, rows[start:]
    for row in [row for row in rows[: rows.index(header)] if values(row) > 1][:1]:
        warn("Skipped row {}, which has numbers but stands above the header.", row.number)
    return header, rows[rows.index(header) + 1 :]


def _may_be_header(row: _Row, below: list[_Row], numeric: list[int]) -> bool:
    """Columns may be named by their places, or by years or wavelengths. Ids and classes recur."""
    words = [at for at, cell in enumerate(row.cells) if cell and not _is_value(cell)]
    are_new = words and below and all(row.cells[at] != x.cells[at] for x in below for at in words)
    texts = [cell.replace(",", ".") for cell in row.cells if _is_number(cell)]
    steps = np.diff([float(text) for text in texts if re.fullmatch(cells.PLAIN, text)])
    is_steady = len(steps) > 1 and 0 < steps.max() <= 1.001 * steps.min()
    is_steady |= len(steps) > 7 and abs(np.sign(steps).sum()) == len(steps)
    counts = len(steps) and texts == [*map(str, range(len(texts)))]
    return bool({*words} & {*numeric} or counts or (are_new and (is_steady or len(words) > 1)))

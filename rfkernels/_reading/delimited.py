"""Tables in text. CleverCSV finds the delimiter, and Arrow parses the rows below the header."""

import csv
import io
import re
from collections import Counter
from contextlib import suppress
from itertools import starmap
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
_DELIMITERS = "\t;,| "  # Of those that do equally well, the first wins.
_RIVAL = 0.7  # The share of the best score from which another delimiter gets a warning.
_COMMENTS = "# ", "% "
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
    asked = {normalise_name(key) for key in keys if isinstance(key, str) and not _is_number(key)}
    asked.discard("")
    lines = data[:_BLOCK].splitlines(keepends=True)[:1000]
    texts = [line.decode(errors="ignore") for line in lines]
    delimiter = request.delimiter or (stated[1].decode() if stated else _sniff(texts, asked))
    header, body = _split_at_header(_first_rows(texts, delimiter), asked, request.header)
    width, start = _usual_width(body), body[0].number
    names = header.cells[:] if header else [f"column {at} of {width}" for at in range(width)]
    some = [row.cells for row in body if len(row.cells) == width and not row.is_comment]
    while len(names) > width and not names[-1]:
        names.pop()
    if len(names) == width - 1 and not any(row[-1] for row in some):
        names.append("")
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
    if has_quotes:
        _check_quotes(text, start, table)
    if b"#" in data and 0 < (hashed := cells.matches(table.columns[0], r"#\S.*")).mean() < 1:
        warn("Row {} is read as data. A comment starts with '# '.", start + hashed.argmax())
    return table


def _sniff(lines: list[str], asked: set[str]) -> str:
    """CleverCSV's best delimiter for the rows of data, of those that set an asked name apart."""
    from clevercsv.consistency import ConsistencyDetector  # It is slow to load.
    from clevercsv.dialect import SimpleDialect

    text = re.sub(r'(?m)("[^"]*")+|^[#%] .*', lambda match: "0" * bool(match[1]), "".join(lines))
    rows = re.findall(r"\S.*", re.sub(r"(?<=[\t;,| ]) +| +(?=\t|\r?\n)|\r", "", text))[:200]
    sample = "\n".join(rows[len(rows) // 2 :])[: 2**16]  # Titles stand in the upper half.
    titles = [line.replace('"', "") for line in lines[:100] if not line.startswith(_COMMENTS)]
    usable = [
        each
        for each in _DELIMITERS
        if any(each in line and asked & {*map(normalise_name, line.split(each))} for line in titles)
    ]
    dialects = [SimpleDialect(each, "", "") for each in usable or _DELIMITERS]
    scores = ConsistencyDetector(skip=False).compute_consistency_scores(sample, dialects)
    best, *others = sorted(dialects, key=lambda each: -scores[each].Q)
    if not usable and scores[others[0]].Q > _RIVAL * scores[best].Q > 0.01:
        template = "Rows are cut at {!r}, but {!r} fits too. `delimiter` says which."
        warn(template, best.delimiter, others[0].delimiter)
    return str(best.delimiter)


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
    if not (rows := [row for row in rows if any(row.cells)]):
        raise _no_rows()
    if (width := _usual_width(rows)) > 20_000:
        raise FileError(f"it has {width:,} columns, and the limit is 20,000")
    return rows[: 20 + 20_000 // width]


def _no_rows() -> FileError:
    cell = f"a cell of over {csv.field_size_limit():,} characters"
    return FileError(f"it holds no table with rows of data, or {cell}")


def _tidied(data: bytes, top: int, table: Table, header: bytes) -> Any:
    """The text from `top`, with no padding, and with comments and repeated headers made empty."""
    mark, is_spaced = re.escape(table.delimiter.encode()), table.delimiter == " "
    text: Any = memoryview(data)[top:]
    skipped = rb"(?:[#%%] .*|(?:#|```)[^%b\r\n]*|[ \t%b]+| *%b *)(?![^\r\n])"
    skipped %= mark, mark, re.escape(header or b" ")
    has_skipped = re.match(skipped, text) or re.search(rb"\n" + skipped, text)
    is_aligned = is_spaced and re.search(rb"\t|(?<!\S) | (?!\S)", text[:_BLOCK])
    if not (has_skipped or is_aligned or (b'"' in data and b' "' in data)):
        return text
    row = rb"(?m)^[#%%] [^%b\n]*(%b[^%b\n]*){%d}$" % (mark, mark, mark, len(table.names) - 1)
    if len(table.names) > 1 and (comment := re.search(row, text)):
        number = data.count(b"\n", 0, top + comment.start()) + 1
        warn("Row {} is skipped as a comment. To keep it, quote it.", number)
    quoted = rb'(?<![^%b\n]) *("[^"]*(?:""[^"]*)*")' % mark  # It is put back as it is.
    padding = rb"|(?<![^\n]) +| +(?![^ \r\n])" * is_spaced
    text = data[top:].replace(b"\t", b" ") if is_spaced else data[top:]
    return re.sub(rb"(?<![^\n])%b|%b%b" % (skipped, quoted, padding), rb"\1", text)


def _parse(text: Any, start: int, table: Table, floats: set[int], has_quotes: bool) -> Any:
    """Columns of `floats` are converted at once. If that fails, text tells which cell is bad."""
    names, faults = [str(at) for at in range(len(table.names))], list[Any]()

    def columns(floats: set[int], block: int, on_fault: Any = None) -> Any:
        types = {name: pa.float64() if int(name) in floats else pa.large_string() for name in names}
        rows = {"newlines_in_values": has_quotes, "ignore_empty_lines": False}
        return pyarrow.csv.read_csv(
            pa.py_buffer(text or b"\n"),
            pyarrow.csv.ReadOptions(use_threads=not on_fault, block_size=block, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=table.delimiter, invalid_row_handler=on_fault, **rows
            ),
            pyarrow.csv.ConvertOptions(
                column_types=types, null_values=[""], decimal_point=table.notation.decimal
            ),
        ).columns

    with suppress(pa.ArrowInvalid):
        return columns(floats, min(_BLOCK, max(2**18, 2**13 * len(names))))  # It fits the cache.
    try:
        return columns(set(), 16 * _BLOCK, lambda row: faults.append(row) or "error")
    except pa.ArrowInvalid as error:
        template = "its rows cannot be parsed ({!s:.100}). If it is not UTF-8, give its `encoding`"
        if not faults:
            raise refusal(template, error, kind=FileError) from None
    _check_quotes(faults[0].text.encode(), number := start + faults[0].number - 1, table)
    template = (
        "row {} has {} cells, but the table has {} columns, with {!r} between them. If it holds no "
        "data, start it with '# '. `delimiter` names another character"
    )
    counts = number, faults[0].actual_columns, len(names)
    raise refusal(template, *counts, table.delimiter, kind=FileError)


def _check_quotes(text: Any, start: int, table: Table) -> None:
    """Arrow lets a stray quotation mark vanish, or join rows."""
    texts = filter(cells.is_text, table.columns)
    joins = np.any([cells.matches(each, r"(?s:.*\n.*)") for each in texts], axis=0)
    if joins.any() or len(text) < _BLOCK:  # Otherwise the check takes longer than the parsing.
        lines = io.TextIOWrapper(io.BytesIO(text), "utf-8", "ignore", newline="")
        reader, number = csv.reader(lines, delimiter=table.delimiter, strict=True), start
        try:
            for _ in reader:
                number += 1
        except csv.Error as error:
            fault = "a quotation mark that is stray or never closed, or a cell that is too long"
            raise FileError(f"row {number} has {fault} ({error})") from None
    for column in filter(cells.is_text, table.columns if table.delimiter == "\t" else []):
        for row in np.flatnonzero(cells.matches(column, r"(?s:.*\t.*\n.*)"))[:1]:
            warn("A quotation mark joins row {} with those below it.", start + row)


def _usual_width(rows: list[_Row]) -> int:
    """Rows with numbers count more, so that a long preamble does not outvote a short table."""
    votes = Counter[int]()
    for row in reversed(rows):
        votes[len(row.cells)] += 1 + 2 * any(map(_is_number, row.cells[1:]))
    return votes.most_common(1)[0][0]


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
        if not words and has_header is None and _may_be_header(first, full, numeric):
            template = "row {} may be a header or data. Say `header=True` or `header=False`"
            raise refusal(template, first.number, kind=FileError)
        has_header = bool(words) if has_header is None else has_header
    if has_header is False:
        if start := rows.index(next(filter(values, above), first)):
            warn("Found no header, and skipped {} above the table.", quote(" ".join(rows[0].cells)))
        return None, rows[start:]
    for row in [row for row in rows[: rows.index(header)] if values(row) > 1][:1]:
        warn("Skipped row {}, which has numbers but stands above the header.", row.number)
    if header is rows[-1]:
        raise _no_rows()
    return header, rows[rows.index(header) + 1 :]


def _may_be_header(row: _Row, full: list[_Row], numeric: list[int]) -> bool:
    """Columns may be named by numbers: by their places, or by years or wavelengths."""
    words = {at for at, cell in enumerate(row.cells) if cell and not _is_value(cell)}
    texts = [cell.replace(",", ".") for cell in row.cells if _is_number(cell)]
    steps = np.diff([float(text) for text in texts if re.fullmatch(cells.PLAIN, text)])
    is_steady = len(steps) > 1 and 0 < steps.max() <= 1.001 * steps.min()
    is_steady |= len(steps) > 7 and abs(np.sign(steps).sum()) == len(steps)
    counts = len(steps) and texts == [*map(str, range(len(texts)))]
    below = {at: [each.cells[at] for each in full if each.cells != row.cells] for at in words}
    are_new = words and all(row.cells[at] not in below[at] for at in words)
    # Ids and classes repeat.
    repeat = len(words) > 1 and any(0 < 2 * len({*each}) <= len(each) for each in below.values())
    return bool(words & {*numeric} or counts or (are_new and (is_steady or repeat)))

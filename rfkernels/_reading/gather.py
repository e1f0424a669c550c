"""Gather the rows of a table into sequences, with their ids and labels."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rfkernels._base.checks import IntArray
from rfkernels._base.ids import Ids
from rfkernels._base.parts import offsets_of, positions_of
from rfkernels._base.samples import crossed
from rfkernels._base.sequences import with_ids
from rfkernels._reading import cells, features
from rfkernels._reading.archives import COMPANIONS
from rfkernels._reading.leaks import Leaks
from rfkernels._reading.order import Order
from rfkernels._reading.request import Reading, ReadOptions, joined, quote, refusal, said, warn
from rfkernels._reading.table import Table
from rfkernels._runtime.memory import require_memory
from rfkernels.exceptions import ParameterError

_TOTALS = r"(?i:(.* )?totals?( .*)?|sum|summe|gesamt|all|mean|average):?"
_MIXED = said("it is no number, as the other labels are. For classes, say `task=classification`")


def read_table(table: Table, request: ReadOptions) -> Reading:
    table = _without_empty_rows(table)
    for at in range(len(table.columns)):
        table.read_lists(at)
    by, label, groups, query, named = _roles(table, request)
    free = sorted({*range(len(table.names))} - {*by, *label, *groups, *query})
    contents = {at: cells.content_of(table.columns[at]) for at in free}
    owners, ids = _group(table, by, is_one_series=bool(request.window))
    keys, lengths = joined(ids) if by else None, np.bincount(owners)

    whole = []  # The columns that hold a sequence in each cell.
    if request.rows_are_tokens is False and by:
        table.check(by[0], lengths[owners] > 1, "each row is a sequence, but this id repeats")
    if lengths.max() == 1 and not (request.rows_are_tokens or request.window or query):
        whole = named or features.sequence_column(table, contents, request)
        whole = whole if whole and contents.get(whole[0]) in ("lists", "text") else []
    if not (whole or by or request.flat or request.window):
        template = "a table has a row for each token, so `by` must name the column of ids. {}"
        raise refusal(template, table.offer(), kind=ParameterError)
    is_total = cells.matches(table.columns[(by or [0])[0]][-3:], _TOTALS)
    for row in [] if whole else table.numbers[-3:][is_total & (lengths[owners[-3:]] == 1)]:
        raise refusal("{} looks like a row of totals. Delete it", table.row.format(row))
    order, times, rows = Order(table, request, owners).find(contents)

    # Each row has a label if windows are cut, and otherwise each sequence has one.
    samples, names = (np.arange(len(rows)), None) if request.window else (owners, keys)
    y = related = None
    for at in label:
        y = _one_each(table, at, *_labels(table, at, request.task), samples, names)
    for at in groups:
        related = _one_each(table, at, *_names(table, at), samples, names)
    for at in query:
        rows, n_queries = _queries_first(table, at, rows, owners)
    chosen = named or whole
    expected = (*COMPANIONS, "input_ids")  # Beside a model's output.
    left_out = {at: "unused" for at in free if not (named or table.names[at].lower() in expected)}
    if not chosen:
        name = table.names[label[0]] if label else ""
        leaks = Leaks(rows, owners, samples, y, name, keys)
        chosen, tokens, left_out = features.find_tokens(table, contents, times, rows, leaks)
    elif not whole:
        tokens = features.tokens_of(table, chosen, rows)
    if request.window:
        is_short = lengths[owners] < request.window
        table.check((by or chosen)[0], is_short, said("its series has fewer rows than `window`"))
        windows = _windows(lengths, request.window, tokens[0:1].size)
        ends, tokens = rows[windows[:, -1]], tokens[windows.ravel()]
        ids = {name: each[owners[ends]] for name, each in ids.items()}
        ids["row"], lengths = table.numbers[ends], np.full(len(ends), request.window)
        y, related = (None if each is None else each[ends] for each in (y, related))
    columns = features.names_of(table, request, chosen)
    X = (
        features.from_cells(table, chosen)
        if whole
        else features.from_rows(tokens, lengths, columns)
    )
    X = with_ids(X, Ids(joined(ids))) if by else X
    recipe = {"known_columns": columns, "rows_are_tokens": not whole, "window": request.window}
    recipe |= {"order": order or False, "query_rows": request.query_rows}
    recipe |= {"decimal": request.decimal, "dayfirst": request.dayfirst}
    recipe |= {"known_by": [table.names[at] for at in by] if table.has_header else None}
    notes = [f"{table.title(at)!r} ({why})" for at, why in left_out.items() if at not in chosen]
    ids = ids or {"id": np.arange(len(X))}
    return Reading(crossed(X, n_queries) if query else X, y, ids, related, notes, recipe)


def _roles(table: Table, request: ReadOptions) -> list[list[int]]:
    """The columns of the ids, the labels, the groups, the marks of queries and the features."""
    names = ("by", "label", "groups", "query_rows")
    by, label, groups, query = (table.find(getattr(request, name), f"`{name}`") for name in names)
    if request.by is None and request.window:  # Without it, several series would run together.
        by = table.find(request.known_by, "the model")
    named = features.named_features(table, request)
    if max(map(len, (label, groups, query))) > 1:
        raise refusal("only `by`, `order` and `columns` take several columns", kind=ParameterError)
    if query and request.window:
        raise refusal("`query_rows` does not go with `window`", kind=ParameterError)
    for at in Counter([*by, *label, *named]) - Counter({*by, *label, *named}):
        template = "column {!r} is named twice among `by`, `label` and `columns`"
        raise refusal(template, table.title(at), kind=ParameterError)
    return [by, label, groups, query, named]


def _without_empty_rows(table: Table) -> Table:
    is_empty = np.ones(len(table.numbers), dtype=bool)
    for column in sorted(table.columns, key=cells.is_text):  # Numbers tell more quickly.
        if not (is_empty := is_empty & cells.matches(column, "")).any():
            break
    if is_empty.all():
        raise refusal("the table has no rows")
    if not is_empty.any():
        return table
    columns = [column.filter(~is_empty) for column in table.columns]
    return replace(table, columns=columns, numbers=table.numbers[~is_empty])


def _group(table: Table, by: list[int], is_one_series: bool) -> tuple[IntArray, dict[str, Any]]:
    """The sequence of each row, in order of first appearance, and the columns of their ids."""
    owners = np.arange(len(table.numbers)) * (not by and not is_one_series)
    keys: dict[str, Any] = {}
    for at in by:
        values, codes = _names(table, at)
        pairs = pa.chunked_array([owners * len(values) + codes])
        owners = cells.encoded(pairs)[1] if keys else codes
        keys["id" if len(by) == 1 else f"id_{table.title(at)}"] = values, codes
    firsts = np.flatnonzero(np.diff(np.maximum.accumulate(owners), prepend=-1))
    return owners, {name: values[codes[firsts]] for name, (values, codes) in keys.items()}


def _names(table: Table, at: int) -> tuple[NDArray[Any], IntArray]:
    """The distinct values of a column of ids, and the place among them of each row's."""
    distinct, codes = table.encoded(at)
    table.check(at, cells.matches(distinct, "")[codes], "the cell is empty, or merged with another")
    if (is_missing := cells.matches(distinct, cells.MISSING)).any():
        name = quote(distinct[int(is_missing.argmax())])
        warn("The rows whose id is {} are read as one sequence. It may mean 'missing'.", name)
    return _spelt(distinct, table.title(at)), codes


def _spelt(distinct: cells.Column, title: object) -> NDArray[Any]:
    values, seen = np.asarray(distinct), dict[str, str]()
    if not cells.is_text(distinct):
        return values
    for word in values if len(pc.utf8_lower(distinct).unique()) < len(values) else ():
        if (other := seen.setdefault(word.lower(), word)) != word:
            warn("{} and {} in column {!r} are kept apart.", quote(other), quote(word), title)
            break
    # NumPy's strings all take the room of the longest.
    return values.astype(str) if max(map(len, values)) <= 64 else values


def _labels(table: Table, at: int, task: str | None) -> tuple[NDArray[Any], IntArray]:
    """The distinct labels, and the place among them of each row's, or -1."""
    (distinct, codes), notation = table.encoded(at), table.notation
    if pa.types.is_decimal(distinct.type):  # As text, large ones stay apart.
        distinct, notation = distinct.cast(pa.large_string()).fill_null(""), cells.POINT
    is_missing = cells.matches(distinct, cells.MISSING)
    if not cells.is_text(distinct):
        values = np.asarray(distinct.filter(~is_missing))  # A null would make integers floats.
        is_number = values.dtype.kind in "biuf"
        if task == "regression" or (is_number and not task):
            is_finite = np.isfinite(cells.to_numbers(distinct, notation)) if is_number else False
            table.check(at, ~(is_finite | is_missing)[codes])
        places = np.where(is_missing, -1, np.cumsum(~is_missing) - 1)
        return values if is_number else values.astype(str), places[codes]

    numbers = cells.to_numbers(distinct, notation)
    is_word, has_fractions = ~(np.isfinite(numbers) | is_missing), np.nansum(numbers % 1) > 0
    # Codes such as 007, long serial numbers and the classes 1.1 and 1.10 stay text.
    is_code = cells.matches(distinct, r"0\d[\d.]*" + r"|-?\d{16,}" * (not has_fractions)).any()
    is_code |= task == "classification" and has_fractions
    are_numbers = not (task or is_code) and cells.content_of(table.columns[at]) == "numbers"
    if task == "regression" or are_numbers:
        is_mixed = not (task or cells.matches(distinct, cells.NUMBER_LIKE)[is_word].all())
        table.check(at, is_word[codes], _MIXED if is_mixed else "")
    elif is_code or is_word.any() or is_missing.all():  # Among words, "None" may be a class.
        is_blank = cells.matches(distinct, "")
        return _spelt(distinct, table.title(at)), np.where(is_blank[codes], -1, codes)
    values, same = np.unique(np.where(is_missing, 0, numbers), return_inverse=True)
    is_whole = cells.matches(distinct, r"[+-]?\d{1,15}")[~is_missing].all()
    return values.astype(np.int64 if is_whole else float), np.where(is_missing, -1, same)[codes]


def _one_each(table: Table, at: int, values: Any, codes: IntArray, owners: Any, ids: Any) -> Any:
    """The one value of each sequence. It need not stand in all of its rows."""
    firsts, rows = np.full(owners.max() + 1, len(codes)), np.flatnonzero(codes >= 0)
    np.minimum.at(firsts, owners[rows], rows)
    found = np.append(codes, -1)[firsts]
    is_bad = (found[owners] < 0) | ((codes >= 0) & (codes != found[owners]))
    for row in np.flatnonzero(is_bad):
        both = " and ".join(quote(values[i]) for i in (found[owners[row]], codes[row]) if i >= 0)
        name = "the row" if ids is None else f"the sequence {quote(ids[owners[row]])}"
        table.check(at, is_bad, f"{name} has " + (f"both {both}" if both else "no label"))
    return values[found]


def _windows(lengths: IntArray, length: int, width: int) -> Any:
    """The tokens of every window that lies within one sequence."""
    ends = np.flatnonzero(positions_of(offsets_of(lengths)) >= length - 1)
    require_memory(16 * len(ends) * length * (width + 1), "Cutting windows", "Use shorter ones.")
    return ends[:, np.newaxis] + np.arange(1 - length, 1)


def _queries_first(table: Table, at: int, rows: IntArray, owners: IntArray) -> tuple[Any, Any]:
    is_query = np.asarray(table.to_numbers(at))
    table.check(at, ~np.isin(is_query, (0, 1)), "a query is marked 1 or true, a key 0 or false")
    counts = np.bincount(owners, is_query).astype(np.int64)
    lacks = counts % np.bincount(owners) == 0
    table.check(at, lacks[owners], "its sequence needs both a query and a key")
    return rows[np.lexsort([-is_query[rows], owners[rows]])], counts

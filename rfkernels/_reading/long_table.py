"""Gather the rows of a table, one for each token, into sequences with their ids and labels."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rfkernels._base.checks import BoolArray, FloatArray, IntArray, first_non_finite
from rfkernels._base.ids import Ids
from rfkernels._base.messages import compose
from rfkernels._base.sequences import from_packed, with_ids
from rfkernels._reading import cells
from rfkernels._reading.cells import Column, Rows, Table
from rfkernels._reading.request import LabelledSequences, ReadOptions, keyword, quote, warn
from rfkernels._reading.roles import Roles, assign_roles
from rfkernels._runtime.memory import require_memory
from rfkernels.exceptions import InputError

# The numbers as read and as sorted; the ids, labels and indices of the rows.
_BYTES_A_NUMBER = 17
_BYTES_A_ROW = 120
_LONGEST_TEXT = 64  # Beyond it, NumPy's strings of one length could waste much memory.
_SUMMARIES = ("total", "totals", "grand total", "sum", "mean", "average")


def read_long_table(table: Table, request: ReadOptions) -> LabelledSequences:
    blocks = _without_empty_rows(table.blocks)
    if (first := next(blocks, None)) is None:
        raise InputError("the table has no rows")
    roles = assign_roles(table, first, request)
    row_bytes = len(roles.features) * _BYTES_A_NUMBER + _BYTES_A_ROW
    require_memory(table.n_rows * row_bytes, "Reading this table", "Split it into parts.")
    notation = _notation(table, first, roles, request)

    parts, row_numbers, n_rows = [], [], 0
    kept: dict[int, list[Column]] = {at: [] for at in (roles.by, roles.label) if at is not None}
    for rows in chain([first], blocks):
        parts.append(_features(table, rows, roles, notation))
        row_numbers.append(rows.numbers)
        for position, columns in kept.items():
            columns.append(cells.trimmed(rows.columns[position]))
        if (n_rows := n_rows + len(rows.numbers)) > 1.1 * table.n_rows:  # The estimate was low.
            require_memory(n_rows * row_bytes / 2, "Reading this table", "Split it into parts.")

    numbers = np.concatenate(row_numbers)
    whole = {at: _Whole(table, at, pa.chunked_array(kept[at]), numbers) for at in kept}
    ids, groups = (np.arange(n_rows),) * 2 if roles.by is None else _group_rows(whole[roles.by])
    y = None
    if roles.label is not None:
        y = _label_groups(whole[roles.label], ids, groups, notation, request.task)

    places = np.empty(n_rows, dtype=np.int64)
    places[np.argsort(groups, kind="stable")] = np.arange(n_rows)
    tokens = np.empty((n_rows, len(roles.features)))
    while parts:
        part = parts.pop()
        tokens[places[n_rows - len(part) : n_rows]] = part
        n_rows -= len(part)
    X = from_packed(tokens, np.bincount(groups), "X", roles.names)
    return LabelledSequences(X if roles.by is None else with_ids(X, Ids(ids)), y, ids)


def _without_empty_rows(blocks: Iterator[Rows]) -> Iterator[Rows]:
    for columns, numbers in blocks:
        is_empty = np.ones(len(numbers), dtype=bool)
        for column in columns:
            if is_empty.any():
                is_empty &= cells.is_blank(column)
        if not is_empty.any() and len(numbers):
            yield Rows(columns, numbers)
        elif not is_empty.all():
            filled = pa.array(~is_empty)
            yield Rows([column.filter(filled) for column in columns], numbers[~is_empty])


def _notation(table: Table, first: Rows, roles: Roles, request: ReadOptions) -> cells.Notation:
    if request.decimal:
        return cells.Notation(request.decimal, is_stated=True)
    positions = [*roles.features, *([] if roles.label is None else [roles.label])]
    return cells.find_notation((first.columns[at] for at in positions), table.usual_decimal)


def _features(table: Table, rows: Rows, roles: Roles, notation: cells.Notation) -> FloatArray:
    values = np.empty((len(rows.numbers), len(roles.features)), order="F")
    for place, (position, content) in enumerate(roles.features.items()):
        column = rows.columns[position]
        if content == "flags":
            values[:, place] = cells.to_flags(column)
        elif content == "numbers" or cells.is_text(column):
            values[:, place] = cells.to_numbers(column, notation)
        elif content == "nothing":
            values[:, place] = np.nan
        else:
            raise InputError(f"{table.column(position)} holds {quote(column.type)}, not numbers")
    if (bad := first_non_finite(values)) is not None:
        position, content = list(roles.features.items())[bad[1]]
        cell = rows.columns[position][bad[0]].as_py()
        fault = f"{quote(cell)} is not true or false" if content == "flags" else cells.fault(cell)
        raise InputError(compose("{}: {}", table.cell(rows.numbers[bad[0]], position), fault))
    return values


class _Whole(NamedTuple):
    """A column from the first row to the last."""

    table: Table
    position: int
    cells: Any  # A pyarrow.ChunkedArray.
    row_numbers: IntArray

    def error(self, is_bad: BoolArray, fault: str) -> InputError:
        row = self.row_numbers[is_bad.argmax()]
        return InputError(compose("{}: {}", self.table.cell(row, self.position), fault))

    def encoded(self) -> tuple[Column, IntArray]:
        """The distinct values in order of first appearance, and each row's place among them."""
        if pa.types.is_nested(self.cells.type):
            raise InputError(f"{self.table.column(self.position)} holds lists, not single values")
        column = self.cells.cast(pa.large_string()) if cells.is_text(self.cells) else self.cells
        encoded = column.combine_chunks().dictionary_encode("encode")
        return encoded.dictionary, encoded.indices.to_numpy().astype(np.int64)


def _group_rows(by: _Whole) -> tuple[NDArray[Any], IntArray]:
    """The ids of the sequences, and the sequence of each row."""
    distinct, groups = by.encoded()
    if (is_blank := cells.is_blank(distinct)).any():
        raise by.error(is_blank[groups], "the cell is empty, so the row belongs to no sequence")
    ids = _to_numpy(distinct)
    if cells.is_text(distinct):
        _warn_of_look_alikes(by, ids, "sequences")
        if (is_missing := cells.is_missing(distinct)).any():
            name = quote(ids[is_missing.argmax()])
            warn(f"The rows whose id is {name} are read as one sequence. It may mean 'missing'.")
        if (header := by.table.names[by.position]) in ids:
            warn(f"The id {quote(header)} is read as a sequence. It may be a second header.")
        if last := [name for name in ids[-8:] if name.casefold().rstrip(":") in _SUMMARIES]:
            warn(f"The id {quote(last[0])} is read as a sequence. It may sum up the others.")
    return ids, groups


def _label_groups(
    label: _Whole, ids: NDArray[Any], groups: IntArray, notation: cells.Notation, task: str | None
) -> NDArray[Any]:
    """The one label of each sequence. It need not stand in all of its rows."""
    distinct, codes = label.encoded()
    values, is_missing = _read_labels(label, distinct, codes, notation, task)
    rows = np.flatnonzero(~is_missing[codes])
    labelled, firsts = np.unique(groups[rows], return_index=True)
    if len(labelled) < len(ids):
        lacks = ~np.isin(groups, labelled)
        raise label.error(lacks, f"the sequence {quote(ids[groups[lacks][0]])} has no label")
    firsts = rows[firsts]
    y = values[codes[firsts]]

    same = np.zeros(len(values), dtype=np.int64)  # 1 and 1.0 are one label.
    same[~is_missing] = np.unique(values[~is_missing], return_inverse=True)[1]
    if (differs := ~is_missing[codes] & (same[codes] != same[codes[firsts]][groups])).any():
        group = groups[row := differs.argmax()]
        raise label.error(
            differs,
            f"the sequence {quote(ids[group])} has two labels, {quote(values[codes[row]])} here "
            f"and {quote(y[group])} in row {label.row_numbers[firsts[group]]}",
        )
    return y


def _read_labels(
    label: _Whole, distinct: Column, codes: IntArray, notation: cells.Notation, task: str | None
) -> tuple[NDArray[Any], BoolArray]:
    """The value of each distinct cell, and whether it stands for none."""
    is_missing = cells.is_missing(distinct)
    if not cells.is_text(distinct):
        present = _to_numpy(distinct.filter(pa.array(~is_missing)))
        if present.dtype.kind not in "biuf":  # Dates, say.
            if task == "regression":
                raise label.error(~is_missing[codes], "regression needs numbers")
            present = present.astype(str)
        values = np.zeros(len(distinct), dtype=present.dtype)
        values[~is_missing] = present
        if task != "classification" and values.dtype.kind == "f" and np.isinf(values).any():
            is_infinite = np.isinf(values)[codes]
            raise label.error(is_infinite, cells.fault(values[codes[is_infinite.argmax()]]))
        return values, is_missing

    numbers = cells.to_numbers(distinct, notation)
    is_word = ~(np.isfinite(numbers) | is_missing)
    has_zeros = task != "regression" and cells.matches(distinct, r"0\d[\d.]*").any()
    has_fractions = np.modf(numbers)[0][~is_missing].any()
    are_codes = has_zeros or (task == "classification" and has_fractions)  # 1.1 is not 1.10.
    if not (is_word.any() or are_codes or is_missing.all()):
        if cells.matches(distinct, r"[+-]?\d{1,15}")[~is_missing].all():
            return np.where(is_missing, 0, numbers).astype(np.int64), is_missing
        if task == "regression" or not cells.matches(distinct, r"\d{16,}")[~is_missing].all():
            return numbers, is_missing
    must_be_numbers = task == "regression" or (
        task is None
        and not are_codes
        and cells.content_of(distinct.take(codes[:10_000])) == "numbers"
    )
    if must_be_numbers and is_word.any():
        fault = cells.fault(distinct[int(is_word.argmax())].as_py())
        if not task:
            remedy = keyword("task", "classification")
            fault = compose("{}. If the labels are classes, say {}", fault, remedy)
        raise label.error(is_word[codes], fault)
    # Among words, "None" and "NA" may be classes. The classifier warns of them.
    _warn_of_look_alikes(label, words := _to_numpy(distinct), "labels")
    return words, cells.is_blank(distinct)


def _to_numpy(column: Column) -> NDArray[Any]:
    values: NDArray[Any] = column.to_numpy(zero_copy_only=False)
    is_short = cells.is_text(column) and max(map(len, values), default=0) <= _LONGEST_TEXT
    return values.astype(str) if is_short else values


def _warn_of_look_alikes(column: _Whole, words: NDArray[Any], what: str) -> None:
    seen: dict[str, str] = {}
    for word in words.tolist():
        if (other := seen.setdefault(word.casefold(), word)) != word:
            where = column.table.column(column.position)
            warn(f"{quote(other)} and {quote(word)} in {where} are read as different {what}.")
            return

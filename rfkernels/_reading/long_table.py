"""Gather the rows of a table, one for each token, into sequences."""

from collections.abc import Iterator
from itertools import chain

import numpy as np
import pyarrow as pa

from rfkernels._base.checks import FloatArray, first_non_finite
from rfkernels._base.messages import compose
from rfkernels._base.sequences import from_packed
from rfkernels._reading import cells
from rfkernels._reading.labels import Whole, group_rows, label_groups
from rfkernels._reading.request import LabelledSequences, ReadOptions, quote
from rfkernels._reading.roles import Roles, assign_roles
from rfkernels._reading.table import Column, Rows, Table
from rfkernels._runtime.memory import require_memory
from rfkernels.exceptions import InputError

# The numbers as read and as sorted; the ids, labels and indices of the rows.
_BYTES_A_NUMBER = 17
_BYTES_A_ROW = 120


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
    whole = {at: Whole(table, at, pa.chunked_array(kept[at]), numbers) for at in kept}
    ids, groups = (np.arange(n_rows),) * 2 if roles.by is None else group_rows(whole[roles.by])
    y = None
    if roles.label is not None:
        y = label_groups(whole[roles.label], ids, groups, notation, request.task)

    places = np.empty(n_rows, dtype=np.int64)
    places[np.argsort(groups, kind="stable")] = np.arange(n_rows)
    tokens = np.empty((n_rows, len(roles.features)))
    while parts:
        part = parts.pop()
        tokens[places[n_rows - len(part) : n_rows]] = part
        n_rows -= len(part)
    return LabelledSequences(from_packed(tokens, np.bincount(groups), "X", roles.names), y, ids)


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

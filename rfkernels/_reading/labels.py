"""The two columns that speak of whole sequences: their ids and their labels."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rfkernels._base.checks import BoolArray, IntArray
from rfkernels._base.messages import compose
from rfkernels._reading import cells
from rfkernels._reading.request import keyword, quote, warn
from rfkernels._reading.table import Column, Table
from rfkernels.exceptions import InputError

_LONGEST_TEXT = 64  # Beyond it, NumPy's strings of one length could waste much memory.
_SUMMARIES = ("total", "totals", "grand total", "sum", "mean", "average")


class Whole(NamedTuple):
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


def group_rows(by: Whole) -> tuple[NDArray[Any], IntArray]:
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


def label_groups(
    label: Whole, ids: NDArray[Any], groups: IntArray, notation: cells.Notation, task: str | None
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
    label: Whole, distinct: Column, codes: IntArray, notation: cells.Notation, task: str | None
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


def _warn_of_look_alikes(column: Whole, words: NDArray[Any], what: str) -> None:
    seen: dict[str, str] = {}
    for word in words.tolist():
        if (other := seen.setdefault(word.casefold(), word)) != word:
            where = column.table.column(column.position)
            warn(f"{quote(other)} and {quote(word)} in {where} are read as different {what}.")
            return

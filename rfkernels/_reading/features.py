"""Choose the columns of a table that hold its tokens, and make the sequences of them."""

import re
from typing import Any

import numpy as np
import pyarrow.compute as pc

from rfkernels._base.checks import FloatArray, IntArray, numeric_array, real_array
from rfkernels._base.parts import row_parts
from rfkernels._base.sequences import Sequences, from_packed, pack
from rfkernels._base.tokens import read_tokens
from rfkernels._reading import cells
from rfkernels._reading.archives import COMPANIONS, NAMES, refuse_padded_ids
from rfkernels._reading.leaks import Leaks
from rfkernels._reading.request import ReadOptions, listing, quote, refusal, warn
from rfkernels._reading.table import Table

_IDS = ("input_ids", "token_ids", "token_id")
_TEXTS = ("sequence", "seq", "text", "sentence", "smiles")
_VECTORS = ("embeddings", "embedding", "last_hidden_state", "token_embeddings")
_PREFERRED = (*_VECTORS, *_IDS, "tokens", *_TEXTS)
_KEY = re.compile(r"(?i)(.*[_ .])?id|date|time.?stamp")  # Often issued class by class.
_INDEX = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__|rownames")  # Of pandas and R.
_UNNAMED = re.compile(r"column \d+ of \d+")


def named_features(table: Table, request: ReadOptions) -> list[int]:
    """The columns that the user names, or else those that a model was fitted on."""
    known = request.known_columns or ()
    has_names = table.has_header and not any(map(_UNNAMED.fullmatch, known))
    if request.columns is None and (has_names or {*known} <= {*table.names}):
        return table.find(known, "the model, or X,")
    return table.find(request.columns, "`columns`")


def names_of(table: Table, request: ReadOptions, chosen: list[int]) -> tuple[str, ...]:
    names, known = tuple(table.names[at] for at in chosen), request.known_columns or ()
    if len({*names}) < len(names):
        raise refusal("two columns are named {}. Rename one", quote(max(names, key=names.count)))
    by_position = any(map(_UNNAMED.fullmatch, names + known)) and len(known) == len(names)
    if by_position and names != known and request.columns is None:
        shown = listing(map(table.title, chosen))
        warn("With no header to go by, the features are matched in order: {}.", shown)
    return known if by_position else names


def sequence_column(table: Table, contents: dict[int, str], request: ReadOptions) -> list[int]:
    """The column that holds a whole sequence in each cell, if there is one."""
    names = {at: table.names[at].lower() for at in contents}
    lists = [at for at in names if contents[at] == "lists"]
    lists = [at for at in lists if names[at] not in COMPANIONS]
    texts = [at for at in names if contents[at] == "text" and not request.flat]
    if request.by is None:  # Text that most rows repeat is an id, which `by` should name.
        texts = [at for at in texts if 2 * len(table.columns[at].unique()) > len(table.numbers)]
    found = [at for name in _PREFERRED for at in lists + texts if names[at] == name][:1]
    found = found or lists or ([] if "numbers" in contents.values() else texts)
    if len(found) > 1:
        shown = listing(map(table.title, found))
        raise refusal("any of {} may hold the sequences. Name it in `columns`", shown)
    return found


def token_columns(
    table: Table, contents: dict[int, str], times: list[int], leaks: Leaks
) -> tuple[list[int], dict[int, str]]:
    """The columns of numbers and vectors, or else the one of words; and why others are left out."""

    def objection(at: int) -> str:
        if contents[at] == "nothing":
            return "empty"
        if at in times:
            return "a time or step"
        if at >= len(table.names) - table.n_indexes or _INDEX.fullmatch(table.names[at]):
            return "an index"
        if _KEY.fullmatch(name := table.names[at]) and name.lower() not in _IDS:
            return "an id or a date"
        if contents[at] in ("numbers", "flags"):
            return leaks.find(table.to_numbers(at))
        if contents[at] != "lists" or cells.content_of(_items(table, at)) != "numbers":
            return "not numbers"
        vectors = _coordinates(table, at)  # They may be the label, one-hot.
        is_code = np.isin(vectors, (0, 1)).all() and all(map(leaks.find, vectors.T[:20]))
        return "unclear" if is_code else ""

    objections = {at: objection(at) for at in contents}
    chosen = [at for at in contents if not objections[at]]
    if unclear := [table.title(at) for at in contents if objections[at] == "unclear"]:
        raise refusal(
            "{} goes with the labels, and may be a feature, a second label or a running number. "
            "Name the features in `columns`. The others are {}",
            listing(unclear),
            listing(map(table.title, chosen), 12) or "none",
        )
    words = [at for at in contents if (contents[at], objections[at]) == ("text", "not numbers")]
    if not chosen and (len(words) != 1 or table.names[words[0]].lower() in _TEXTS):
        template = "there is no column of numbers left to be a feature. Name one in `columns`. {}"
        raise refusal(template, table.offer())
    # Nobody expects a date, or the nothing after a trailing delimiter, to be a feature.
    blank = [at for at in contents if objections[at] == "empty" and table.title(at) == at]
    quiet = blank + [at for at in times if contents.get(at) == "dates"]
    return chosen or words, {at: why for at, why in objections.items() if at not in quiet}


def from_rows(table: Table, chosen: list[int], rows: IntArray, lengths: Any, names: Any) -> Any:
    """The sequences whose tokens are these `rows`."""
    column, is_id = table.columns[at := chosen[0]], table.names[at].lower() in _IDS
    if len(chosen) == 1 and (is_id or cells.content_of(column) == "text"):
        table.check(at, cells.matches(column, ""), "the cell is empty")
        symbols = table.to_numbers(at) if is_id else np.asarray(cells.trimmed(column))
        return read_tokens(np.split(symbols[rows], np.cumsum(lengths)[:-1]), "X")
    parts = [_coordinates(table, at) for at in chosen]
    tokens = np.empty((len(column), sum(part.shape[1] for part in parts)))
    places, overlap = np.arange(len(tokens)), len(rows) > len(tokens)  # Windows repeat rows.
    if not overlap:
        places[rows] = np.arange(len(rows))
    for block in row_parts(len(tokens), tokens.shape[1], 2**16):  # Each stays in the cache.
        tokens[places[block]] = np.concatenate([part[block] for part in parts], axis=1)
    tokens = tokens[rows] if overlap else tokens
    return from_packed(tokens, lengths, "X", names if len(names) == tokens.shape[1] else None)


def _coordinates(table: Table, at: int) -> FloatArray:
    if cells.content_of(table.columns[at]) != "lists":
        return table.to_numbers(at)[:, np.newaxis]
    vectors = table.to_lists(at, like=None)
    return real_array(vectors, table.names[at]).reshape(len(vectors), -1)


def _items(table: Table, at: int) -> cells.Column:
    return cells.plain(pc.list_flatten(table.columns[at]))


def from_cells(table: Table, chosen: list[int]) -> Sequences:
    """The sequences of a table that has one in each row."""
    column, name = table.columns[at := chosen[0]], table.names[at]
    if len(chosen) == 1 and cells.is_text(column):
        table.check(at, cells.matches(column, ""), "the cell is empty")
        return read_tokens(cells.trimmed(column).to_pylist(), "X")
    lists = [table.to_lists(each, like=at) for each in chosen]
    inner = _items(table, at)
    if cells.is_text(inner) and cells.matches(inner, cells.PLAIN).all():  # Numbers in quotes.
        lists[0], inner = [item.astype(float) for item in lists[0]], inner.cast("double")
    are_symbols = len(chosen) == 1 and (name.lower() in _IDS or cells.is_text(inner))
    items: Any = lists[0]
    if not are_symbols:  # Each column is a channel of the series, or several.
        parts = ([numeric_array(cell, name) for cell in row] for row in zip(*lists, strict=True))
        items = list(map(np.column_stack, parts))
    places = {name.lower(): place for place, name in enumerate(table.names)}
    places = {name: at for name, at in places.items() if table.columns[at].type.num_fields}
    masks = [table.to_lists(places[name], like=at) for name in NAMES["mask"] if name in places]
    if masks:
        items = [item[mask != 0] for item, mask in zip(items, masks[0], strict=True)]
    elif len({*map(len, items)}) == 1:
        for place in (places[name] for name in _IDS if name in places):
            refuse_padded_ids(_coordinates(table, place))
    if are_symbols:
        return read_tokens(items, "X")
    # `pack` refuses embeddings that look padded. In a series of numbers, zeros are data.
    return pack(items) if inner.type.num_fields and not masks else Sequences(items)

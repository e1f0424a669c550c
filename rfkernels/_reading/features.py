"""Choose the columns of a table that hold its tokens, and make the sequences of them."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rfkernels._base.checks import FloatArray, IntArray, numeric_array, real_array
from rfkernels._base.sequences import Sequences, from_packed, pack
from rfkernels._base.tokens import read_tokens
from rfkernels._reading import cells
from rfkernels._reading.archives import COMPANIONS, NAMES, refuse_padded_ids
from rfkernels._reading.leaks import DOUBTS, OUTCOME, Leaks
from rfkernels._reading.request import ReadOptions, listing, quote, refusal, warn
from rfkernels._reading.table import Table
from rfkernels._runtime.threads import run_tasks, thread_count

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


def find_tokens(
    table: Table, contents: dict[int, str], times: list[int], rows: IntArray, leaks: Leaks
) -> tuple[list[int], NDArray[Any], dict[int, str]]:
    """The columns of numbers and vectors, or one of words; their tokens; and why others are out."""

    def objection(at: int) -> str:
        if contents[at] == "nothing":
            return "empty"
        if at in times:
            return "a time or step"
        if at >= len(table.names) - table.n_indexes or _INDEX.fullmatch(table.names[at]):
            return "an index"
        if _KEY.fullmatch(name := table.names[at]) and name.lower() not in _IDS:
            return "an id or a date"
        is_vector = contents[at] == "lists" and cells.content_of(_items(table, at)) == "numbers"
        return "" if is_vector or contents[at] in ("numbers", "flags") else "not numbers"

    objections = {at: objection(at) for at in contents}
    numeric = [at for at in contents if not objections[at]]
    tokens, sources = _matrix(table, numeric, rows)
    for at in numeric:
        start, stop = np.searchsorted(sources, [at, at + 1])
        found = (leaks.find(table.names[at], each) for each in tokens.T[start:stop][:20])
        if contents[at] != "lists":
            objections[at] = next(found)
        elif np.isin(tokens[:, start:stop], (0, 1)).all() and all(found):  # The label, one-hot.
            objections[at] = OUTCOME
    chosen = [at for at in numeric if not objections[at]]
    for doubt in (each for each in DOUBTS if each in objections.values()):
        unclear = listing(table.title(at) for at in numeric if objections[at] == doubt)
        others = listing(map(table.title, chosen), 12) or "none"
        template = "{} {}. Name the features in `columns`. The others are {}"
        raise refusal(template, unclear, doubt, others)
    words = [at for at in contents if (contents[at], objections[at]) == ("text", "not numbers")]
    if not chosen and (len(words) != 1 or table.names[words[0]].lower() in _TEXTS):
        template = "there is no column of numbers left to be a feature. Name one in `columns`. {}"
        raise refusal(template, table.offer())
    if chosen != numeric or not chosen:
        del tokens  # It is as large as the next.
        tokens = tokens_of(table, chosen or words, rows)
    # Nobody expects a date, or the nothing after a trailing delimiter, to be a feature.
    blank = [at for at in contents if objections[at] == "empty" and table.title(at) == at]
    quiet = blank + [at for at in times if contents.get(at) == "dates"]
    return chosen or words, tokens, {at: why for at, why in objections.items() if at not in quiet}


def tokens_of(table: Table, chosen: list[int], rows: IntArray) -> NDArray[Any]:
    """A word, or a vector, for each of the `rows`."""
    if len(chosen) == 1 and cells.content_of(column := table.columns[chosen[0]]) == "text":
        table.check(chosen[0], cells.matches(column, ""), "the cell is empty")
        return np.asarray(cells.trimmed(column))[rows]
    return _matrix(table, chosen, rows)[0]


def from_rows(tokens: NDArray[Any], lengths: IntArray, names: tuple[str, ...]) -> Sequences:
    if tokens.ndim == 1 or (tokens.shape[1] == 1 and names[0].lower() in _IDS):
        return read_tokens(np.split(tokens.ravel(), np.cumsum(lengths)[:-1]), "X")
    return from_packed(tokens, lengths, "X", names if len(names) == tokens.shape[1] else None)


def _matrix(table: Table, chosen: list[int], rows: IntArray) -> tuple[FloatArray, IntArray]:
    """The tokens of the `rows`, and the column from which each coordinate comes."""
    parts = [(at, each) for at in chosen for each in _coordinates(table, at)]
    tokens, places = np.empty((len(rows), len(parts))), np.empty_like(rows)
    places[rows] = np.arange(len(rows))
    columns = pa.table([each for _, each in parts], names=[""] * len(parts))
    batches = columns.to_batches(max_chunksize=1 + 2**16 // (len(parts) or 1))  # For the cache.
    starts = np.cumsum([0, *map(len, batches)])

    def scatter(i: int) -> None:
        tokens[places[starts[i] : starts[i + 1]]] = batches[i].to_tensor().to_numpy()

    run_tasks(scatter, range(len(batches)), thread_count(None))
    return tokens, np.array([at for at, _ in parts])


def _coordinates(table: Table, at: int) -> Any:
    if cells.content_of(table.columns[at]) != "lists":
        return [table.to_numbers(at)]
    vectors = table.to_lists(at, like=None)
    return real_array(vectors, table.names[at]).reshape(len(vectors), -1).T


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
            refuse_padded_ids(_coordinates(table, place).T)
    if are_symbols:
        return read_tokens(items, "X")
    # `pack` refuses embeddings that look padded. In a series of numbers, zeros are data.
    return pack(items) if inner.type.num_fields and not masks else Sequences(items)

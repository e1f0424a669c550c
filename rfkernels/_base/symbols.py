"""Read token ids, strings and words, and the tables that go with them."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rfkernels._base.checks import (
    IntArray,
    bad_input,
    first_non_finite,
    holds_objects,
    is_missing,
    items_of,
    numeric_array,
    unwrap,
)
from rfkernels._base.lookup import Embedding, Lookup
from rfkernels._base.messages import compose, sample_name
from rfkernels._base.parts import offsets_of, owners_of
from rfkernels.exceptions import InputError

_LARGEST_WHOLE_FLOAT = 2.0**53
_FORMS = "an integer array of shape (n, tokens), or a list of strings, of ids or of words"


def is_text(X: Any, name: str = "X") -> bool:
    """Whether X is strings or lists of words. Other text is likely a mistake, and is refused."""
    if isinstance(X, Mapping):
        return "input_ids" in X  # A tokenizer's output, whose error comes with its remedy.
    X = first = unwrap(X)
    for depth in range(3):
        if isinstance(first, str | bytes):
            break
        items = np.asarray(first) if depth == 0 and hasattr(first, "columns") else first
        may_be_text = isinstance(items, np.ndarray) and items.ndim and items.dtype.kind in "OSUT"
        if depth == 2 or not (may_be_text or isinstance(items, list | tuple)):
            return False
        first = unwrap(next((item for item in items if not is_missing(item)), None))
    if isinstance(first, str) and (depth == 1 or (depth and _are_words(X))):
        return True
    raise bad_input(
        name,
        "holds text, but not as a flat list or column of strings, nor as lists of words. Decode "
        f"bytes, convert numbers, or put one string in a list. Or else pass rk.Tokens({name}).",
    )


def _are_words(X: Any) -> bool:
    """Lists of one string each are a column, and numbers spelled out are a table."""
    if not holds_objects(X) or all(len(items_of(item) or "") == 1 for item in X):
        return False
    try:
        np.array(list(chain.from_iterable(X)), dtype=float)
    except (TypeError, ValueError):
        return True
    return False


def sequences_in(ids: object, name: str) -> list[Any]:
    """The items of a batch, each a string or an array of ids or words."""
    if isinstance(ids, Mapping):
        remedy = 'write Tokens.from_padded(ids["input_ids"], ids["attention_mask"])'
        raise bad_input(name, f"is a mapping. If it is a tokenizer's output, {remedy}.")
    if np.ma.is_masked(ids):
        raise bad_input(name, f"has masked entries. Write Tokens.from_padded({name}.data, mask).")
    if tuple(getattr(ids, "shape", ()))[1:] == (1,) and np.asarray(unwrap(ids)).dtype.kind in "OU":
        raise bad_input(name, "is a table of one column. Pass the column itself.")
    if isinstance(ids := unwrap(ids), np.ndarray) and ids.ndim == 2:
        return list(ids)
    if (items := items_of(ids)) is None:
        hint = f" For one sequence, write [{name}]." * isinstance(ids, str)
        raise bad_input(name, f"must be {_FORMS}; got {type(ids).__name__}.{hint}")
    for i, item in enumerate(items):
        if not isinstance(item, str):
            item = unwrap(item)
            items[i] = item = np.asarray(item, object if holds_objects(item) else None)
            if item.ndim != 1:
                found = f"has shape {item.shape}" if item.ndim else f"is {item.item()!r:.40}"
                fault = f"{found}, but {name} must be {_FORMS}."
                raise bad_input(sample_name(i, name, "Sequence"), fault, i)
    return items


def read_symbols(items: list[Any], name: str) -> tuple[NDArray[Any], IntArray]:
    """All tokens end to end, as int64, characters or str objects, and the sequences' offsets."""
    offsets = offsets_of(lengths := np.array([len(item) for item in items], dtype=np.int64))
    if not lengths.all():
        raise bad_input(sample_name(int(lengths.argmin()), name, "Sequence"), "has no tokens.")
    if not items:
        return np.empty(0, np.int64), offsets
    if all(strings := [isinstance(item, str) for item in items]):
        return np.array(["".join(items)]).view("U1"), offsets
    if any(strings):
        odd = sample_name(strings.index(not strings[0]), name, "Sequence")
        raise bad_input(odd, "is not in the form of the first. Pass only strings, or only lists.")
    is_numeric = len({item.dtype for item in items}) == 1 and items[0].dtype.kind in "biuf"
    symbols = np.concatenate(items, dtype=None if is_numeric else object)
    if isinstance(symbols[0], str):
        fits = np.array([isinstance(symbol, str) for symbol in symbols])
    elif is_numeric:
        limit = _LARGEST_WHOLE_FLOAT if symbols.dtype.kind == "f" else 2**63
        fits = (symbols >= 0) & (symbols * 1.0 < limit) & (np.floor(symbols) == symbols)
    else:
        fits = np.array([_is_id(symbol) for symbol in symbols])
    if not fits.all():
        rule = "Tokens are all text, or all whole numbers from 0. Tokens.from_padded drops padding"
        raise bad_symbol(symbols, offsets, int(fits.argmin()), name, rule)
    return symbols if isinstance(symbols[0], str) else symbols.astype(np.int64), offsets


def are_text(symbols: NDArray[Any]) -> bool:
    return symbols.dtype.kind != "i"


def _is_id(symbol: object) -> bool:
    if isinstance(symbol, float | np.floating):
        return bool(0 <= symbol < _LARGEST_WHOLE_FLOAT and symbol % 1 == 0)
    return isinstance(symbol, int | np.integer) and bool(0 <= symbol < 2**63)


def bad_symbol(
    symbols: NDArray[Any], offsets: IntArray, place: int, name: str, rule: str
) -> InputError:
    sequence = int(owners_of(offsets, np.array(place)))
    parts = place - offsets[sequence], sample_name(sequence, name), symbols[[place]].tolist()[0]
    message = compose("Token {} of {} is {!r}. {}.", *parts, rule)
    return InputError(message, argument=name, sample=sequence)


def read_embedding(table: Any, name: str) -> Embedding:
    """Copy an array, or a mapping or data frame whose keys name the rows."""
    symbols = source = None
    if isinstance(table, Mapping) or hasattr(table, "iloc"):
        keys = list(table if isinstance(table, Mapping) else table.index)
        if not (all(isinstance(key, str) for key in keys) or all(map(_is_id, keys))):
            raise bad_input(name, "must have only text, or only ids, as its keys or index.")
        symbols = np.array(keys, object if keys and isinstance(keys[0], str) else np.int64)
        table = [*map(unwrap, table.values())] if isinstance(table, Mapping) else table
    else:
        if getattr(table, "max_norm", None):
            raise bad_input(name, "has a max_norm, so it changes rows as they are read. Drop it.")
        weight = getattr(table, "weight", table)  # PyTorch's nn.Embedding.
        if getattr(weight, "requires_grad", False) or type(weight).__name__ == "Parameter":
            source = table if type(table).__name__ == "Embedding" else weight
        table = weight if source is None else weight.detach()
    vectors = numeric_array(table, name)
    if vectors.ndim != 2 or 0 in vectors.shape:
        raise bad_input(name, f"must have shape (rows, d), got {vectors.shape}.")
    with np.errstate(over="ignore"):  # A network's table is large, and float32 holds it exactly.
        is_short = all((row.astype(np.float32) == row).all() for row in (vectors[0], vectors))
    vectors = np.array(vectors, np.float32 if is_short else np.float64, order="C")
    if (place := first_non_finite(vectors)) is not None:
        raise bad_input(f"{name}{list(place)}", "is NaN or infinite; every value must be finite.")
    if symbols is not None:
        symbols, rows, counts = np.unique(symbols, return_index=True, return_counts=True)
        if counts.max() > 1:
            raise bad_input(name, f"has several rows for the symbol {symbols[counts.argmax()]}.")
        vectors = vectors[rows]
    vectors.flags.writeable = False
    return Embedding(vectors, 0, symbols, source)


def as_now(lookup: Lookup) -> Lookup:
    """With a new copy of each table that is being trained. That is refused if gradients are on."""
    tables = list(lookup.tables)
    for i, table in enumerate(tables):
        if table.source is not None:
            tables[i] = read_embedding(unwrap(table.tensor), "embeddings")
    return Lookup(lookup.codes, tuple(tables))


def rows_in(table: Embedding, symbols: NDArray[Any], offsets: IntArray, name: str) -> IntArray:
    """The row of each token in a table of embeddings."""
    count, known = len(table.vectors), table.symbols
    if len(symbols) and are_text(symbols) != (known is not None and are_text(known)):
        rule = "Text needs embeddings that map each symbol to its vector, and ids need an array"
        raise bad_symbol(symbols, offsets, 0, name, rule)
    rows = symbols if known is None else known.searchsorted(symbols.astype(known.dtype))
    found = rows < count if known is None else known[np.minimum(rows, count - 1)] == symbols
    if not found.all():
        rule = f"The embeddings have {count:,} rows, and none for it"
        raise bad_symbol(symbols, offsets, int(found.argmin()), name, rule)
    return rows

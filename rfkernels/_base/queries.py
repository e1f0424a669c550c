"""Read the separate queries of `CrossSequences`, and pack them together with their keys."""

import numpy as np

from rfkernels._base.checks import (
    BoolArray,
    IntArray,
    bad_input,
    holds_objects,
    numeric_array,
    unwrap,
)
from rfkernels._base.columns import columns_of
from rfkernels._base.ids import id_order, index_of
from rfkernels._base.lookup import Embedding
from rfkernels._base.messages import sample_name
from rfkernels._base.parts import positions_of
from rfkernels._base.sequences import (
    Sequences,
    column_names,
    from_packed,
    ids_of,
    pack,
    with_columns,
    with_ids,
    wrap_packed,
)
from rfkernels._base.symbols import are_text, sequences_in
from rfkernels._base.tokens import Spelling, Tokens, nature_of, read_tokens
from rfkernels.exceptions import InputError


def join_queries(given: object, keys: Sequences) -> tuple[Sequences, IntArray]:
    """Each sample's queries followed by its keys, and its number of queries."""
    queries = _read_queries(given, keys)
    if len(queries) != len(keys):
        hint = " For many queries on one set of keys, write CrossSequences([queries], [keys])."
        fault = f"has {len(queries)} samples, but keys has {len(keys)}."
        raise bad_input("queries", fault + hint * (len(keys) == 1))
    natures = [nature_of(each, with_positions=False) for each in (queries, keys)]
    if len(keys) and natures[0] != natures[1]:
        fault = "The queries are {}, but the keys are {}.".format(*natures)
        raise InputError(f"{fault} Pass both as Tokens, with the same embeddings.")
    if len(keys) and natures[1] == "vectors" and queries.shape[2] != keys.shape[2]:
        raise InputError(
            f"The queries have dimension d={queries.shape[2]}, but the keys d={keys.shape[2]}. "
            "Pad the narrower ones with zeros, or project both to one dimension."
        )
    queries = with_columns(queries, column_names(keys), "queries", "keys")
    if order := id_order(ids_of(queries), ids_of(keys), "queries", "keys"):
        queries = queries[order]
    offsets = queries.offsets + keys.offsets
    is_query = positions_of(offsets) < np.repeat(queries.lengths, np.diff(offsets))
    ids, padding = keys._ids or queries._ids, keys._padding or queries._padding
    if (joined := _interleaved(queries, keys, is_query, offsets)) is not None:
        return with_ids(joined, ids), queries.lengths
    tokens = np.empty((offsets[-1], keys.shape[2]))
    if len(keys):
        tokens[is_query], tokens[~is_query] = queries.tokens, keys.tokens
    columns = column_names(keys) or column_names(queries)
    return wrap_packed(tokens, offsets, columns, ids, padding), queries.lengths


def _read_queries(queries: object, keys: Sequences) -> Sequences:
    """Like `pack`, but a single vector or word is a sequence of one query."""
    symbols = Spelling.of(keys).symbols if isinstance(keys, Tokens) else np.zeros(0, int)
    if are_text(symbols) and not isinstance(queries, Sequences) and getattr(queries, "ndim", 1) < 2:
        texts = sequences_in(queries, "queries")
        if max(map(len, symbols)) > 1:  # Among words, a string is one word.
            texts = [[item] if isinstance(item, str) else item for item in texts]
        return with_ids(read_tokens(texts, "queries"), index_of(queries))
    items, ids = unwrap(queries), ids_of(queries)
    if holds_objects(items):
        items = list(items)
        for i, item in enumerate(items):
            array = numeric_array(item, sample_name(i, "queries", "Sample"))
            if array.ndim == 1:  # A row of a pandas frame keeps the names of its columns.
                items[i] = item.to_frame().T if hasattr(item, "iloc") else array[np.newaxis]
    elif not isinstance(items, Sequences) and (array := numeric_array(items, "queries")).ndim < 3:
        if array.ndim != 2:
            raise bad_input(
                "queries",
                f"must have shape (n, d) or (n, m, d), got {array.shape}. For one sample, "
                "write CrossSequences([query], [keys]); for one query in all, repeat it n times.",
            )
        rows = np.array(array, dtype=np.float64, order="C")
        items = from_packed(rows, np.ones(len(rows), np.int64), "queries", columns_of(items))
    return with_ids(pack(items, "queries"), ids)


def _interleaved(
    queries: Sequences, keys: Sequences, is_query: BoolArray, offsets: IntArray
) -> Tokens | None:
    """Both in one batch, or None if they are vectors that do not come from the same tables."""
    if not (isinstance(queries, Tokens) and isinstance(keys, Tokens)):
        return None
    a, b = Spelling.of(queries), Spelling.of(keys)
    positions = a.positions or b.positions
    if not _are_equal(positions, b.positions or positions):
        if a.embeddings is None:
            raise InputError("One-hot queries and keys cannot have different positions.")
        return None
    if not _are_equal(a.embeddings, b.embeddings):
        return None
    order = np.argsort(np.argsort(~is_query, kind="stable"))
    symbols, places = (np.concatenate(both)[order] for both in zip(a[:2], b[:2], strict=True))
    return b._replace(symbols=symbols, places=places, positions=positions).tokens(offsets, "keys")


def _are_equal(a: Embedding | None, b: Embedding | None) -> bool:
    if a is None or b is None:
        return a is b
    same_symbols = np.array_equal(np.asarray(a.symbols), np.asarray(b.symbols))
    return same_symbols and np.array_equal(a.vectors, b.vectors)

"""Match labels, weights and groups to the samples of a batch."""

from typing import Any

import numpy as np

from rfkernels._base.checks import bad_input, is_missing, items_of
from rfkernels._base.ids import id_order, index_of
from rfkernels._base.samples import PerToken, Samples, sequences_of, unpacked
from rfkernels._base.sequences import ids_of
from rfkernels._base.tokens import Tokens
from rfkernels.exceptions import InputError


def by_rows(values: Any, X: object, name: str) -> Any:
    """Order pandas `values` by the ids of X, and flatten nested ones for a `PerToken`."""
    if index := index_of(values):
        ids = ids_of(unpacked(X).sequences if isinstance(X, Samples) else X)
        is_by_token = isinstance(X, PerToken) and len(values) == len(X)  # Tokens have no ids.
        if not is_by_token and (order := id_order(index, ids, name, "X")):
            values = values.iloc[order]
    if not isinstance(X, PerToken) or not len(X) or (items := items_of(values)) is None:
        return values
    lengths = np.unique(X.groups, return_counts=True)[1]
    if isinstance(sequences_of(X), Tokens) and len(items) != len(X):  # A label for each letter.
        texts = zip(items, lengths, strict=False)
        if all(isinstance(item, str) and len(item) == length for item, length in texts):
            items = [list(item) for item in items]
    parts = [items_of(item) for item in items] if len(items) == len(lengths) else [None]
    # With one token a sequence, a table has a row for each either way.
    is_nested = all(part is not None and len(part) == 1 for part in parts)
    in_order = (np.diff(X._places) > 0).all()
    if len(items) == len(X) and not (is_nested and in_order):
        return values
    if all(part is None for part in parts):
        hint = f" To repeat one value along a sequence, write {name}[X.groups]."
        hint *= len(items) == len(lengths)
        raise InputError(
            f"X has {len(X)} tokens in {len(lengths)} sequences, but {name} has length "
            f"{len(items)}. It needs an entry for each token, or an array for each sequence.{hint}",
            argument=name,
        )
    if not in_order:
        fault = f"so {name} must be flat, and in the order of the rows"
        raise InputError(f"The rows of X are out of order, {fault}.", argument=name)
    flat: list[Any] = []
    for number, (part, length) in enumerate(zip(parts, lengths, strict=True)):
        if part is None or len(part) != length:
            found = "is no array" if part is None else f"has {len(part)}"
            message = f"Sequence {number} of X has {length} tokens, but {name}[{number}] {found}."
            raise InputError(message, argument=name, sample=number)
        if missing := [position for position, item in enumerate(part) if is_missing(item)]:
            remedy = f"Make {name} flat, and fit on X[known] and {name}[known]"
            fault = f"is NaN or missing. {remedy}: the other tokens then stay as context."
            raise bad_input(f"{name}[{number}][{missing[0]}]", fault, number)
        flat.extend(part)
    return flat

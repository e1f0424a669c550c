"""Labels and weights of single tokens, which may come as one array for each sequence."""

from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from rfkernels._base.checks import is_missing, opened
from rfkernels._base.samples import PerToken, places_of
from rfkernels._base.sequences import Sequences


def by_rows(values: Any, X: object, name: str) -> Any:
    """Flatten `values` if X is a `PerToken` and they are nested. Others are checked elsewhere."""
    if not isinstance(X, PerToken) or not len(X) or (items := _items(values)) is None:
        return values
    lengths = np.unique(X.groups, return_counts=True)[1]
    parts = [_items(item) for item in items] if len(items) == len(lengths) else [None]
    # With one token a sequence, a table has a row for each either way.
    is_nested = all(part is not None and len(part) == 1 for part in parts)
    in_order = (np.diff(places_of(X)) > 0).all()
    if len(items) == len(X) and not (is_nested and in_order):
        return values
    if all(part is None for part in parts):
        spread = f" To repeat one value along a sequence, write {name}[X.groups]."
        raise ValueError(
            f"X has {len(X)} tokens in {len(lengths)} sequences, but {name} has length "
            f"{len(items)}. It needs an entry for each token, or an array for each sequence."
            + spread
            * (len(items) == len(lengths))
        )
    if not in_order:
        raise ValueError(
            f"The rows of X are out of order, so {name} must be flat, and in the order of the rows."
        )
    flat: list[Any] = []
    for number, (part, length) in enumerate(zip(parts, lengths, strict=True)):
        if part is None or len(part) != length:
            found = "is no array" if part is None else f"has {len(part)}"
            raise ValueError(
                f"Sequence {number} of X has {length} tokens, but {name}[{number}] {found}."
            )
        if missing := [position for position, item in enumerate(part) if is_missing(item)]:
            raise ValueError(
                f"{name}[{number}][{missing[0]}] is NaN or missing. Make {name} flat, and fit on "
                f"X[known] and {name}[known]: the other tokens then stay as context."
            )
        flat.extend(part)
    return flat


def are_by_token(y: object, sequences: Sequences) -> bool:
    """Whether labels that were given for whole sequences would fit their tokens."""
    items = _items(y) or []
    if len(items) != len(sequences):
        return len(items) == len(sequences.tokens)
    return np.array_equal([len(_items(item) or ()) for item in items], sequences.lengths)


def _items(values: Any) -> list[Any] | None:
    """The entries along the first axis, or None if `values` has none in an order."""
    if hasattr(values, "columns"):  # A frame, which would go by its columns.
        table = values.to_numpy()
        values = table[:, 0] if table.shape[1] == 1 and table.dtype == object else table
    values = opened(values)
    if isinstance(values, str | bytes | Mapping | Set) or getattr(values, "ndim", 1) == 0:
        return None
    return list(values) if hasattr(values, "__len__") else None

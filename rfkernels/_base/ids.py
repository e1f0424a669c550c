"""The ids of samples, by which pandas labels are matched to them."""

import unicodedata
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rfkernels._base.checks import bad_input, is_missing
from rfkernels._base.parts import Selection


class Ids(NamedTuple):
    values: NDArray[Any]
    # Unnamed integers may be only what a split or a filter has left of the numbers of rows.
    may_be_rows: bool = False

    def select(self, selection: Selection) -> "Ids":
        return self._replace(values=self.values[selection])


def index_of(X: Any) -> Ids | None:
    """The index of a pandas Series or frame, unless it is the default."""
    if not hasattr(X, "iloc"):
        return None
    index = X.index
    may_be_rows = index.name is None and index.dtype.kind in "iu"
    if may_be_rows and type(index).__name__ == "RangeIndex" and (index.start, index.step) == (0, 1):
        return None
    return Ids(index.to_numpy(), may_be_rows)


def id_order(found: Ids | None, wanted: Ids | None, name: str, other: str) -> list[int] | None:
    """The positions in `found` of the `wanted` ids, or None to match by position."""
    if found is None or wanted is None:
        return None
    typed = _typed_as(wanted.values, found.values)
    ours, theirs = (
        list(map(id_key, ids.tolist())) for ids in (typed, _typed_as(found.values, typed))
    )
    known, places = set(ours), {each: place for place, each in enumerate(theirs)}
    if ours == theirs or known.isdisjoint(places):
        return None
    if known == places.keys() and len(known) == len(ours) == len(theirs):
        return [places[each] for each in ours]
    if found.may_be_rows or wanted.may_be_rows:
        return None
    faults = [f"it lacks {wanted.values[i]}" for i, each in enumerate(ours) if each not in places]
    faults = faults[:1] + [
        f"{other} lacks {found.values[i]}" for each, i in places.items() if each not in known
    ]
    raise bad_input(
        name,
        f"has an index that does not match the ids of {other}: "
        f"{', and '.join(faults[:2]) or 'some repeat, and in another order'}. Give both the same "
        f"ids, and the same order before a split. To match by position, pass {name}.to_numpy().",
    )


def id_key(value: Any) -> Any:
    """Ids that differ only by Unicode form or stray spaces are one id."""
    if isinstance(value, str):
        return " ".join(unicodedata.normalize("NFC", value).split())
    if isinstance(value, tuple):
        return tuple(map(id_key, value))
    return None if is_missing(value) else value


def _typed_as(ids: NDArray[Any], others: NDArray[Any]) -> NDArray[Any]:
    """A text file's ids are text, where pandas reads numbers or dates from the same cells."""
    if len(ids) and len(others) and type(ids[0]) is type(others[0]) is tuple:  # Level by level.
        ours, theirs = ([*map(np.array, zip(*each, strict=False))] for each in (ids, others))
        levels = [*map(_typed_as, ours, theirs), *ours[len(theirs) :]]
        return np.fromiter(zip(*(each.tolist() for each in levels), strict=True), object)
    if ids.dtype.kind in "OUM" and others.dtype.kind in "iufM":
        with suppress(TypeError, ValueError, OverflowError):
            return ids.astype(others.dtype)
    return ids

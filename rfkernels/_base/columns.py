"""Match the columns of data frames by name, since a position means nothing to their owner."""

import unicodedata
import warnings

Columns = tuple[str, ...] | None


def columns_of(frame: object) -> Columns:
    names = getattr(frame, "column_names", None) or getattr(frame, "columns", None)
    return None if names is None else tuple(map(str, names))


def loosely(name: str) -> str:
    """A name without what people do not see as part of it."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().lstrip("#").split())


def column_order(found: Columns, wanted: Columns, name: str, other: str) -> list[int] | None:
    """The positions in `found` of the `wanted` columns, or None to take them as they are."""
    if found is None or wanted is None or found == wanted or len(found) != len(wanted):
        return None
    for spelling in (str, loosely):
        places = {spelling(column): place for place, column in enumerate(found)}
        if sorted(places) == sorted(map(spelling, wanted)):
            return [places[spelling(column)] for column in wanted]
    difference = f"{name} has the columns {_few(found)}, but {other} has {_few(wanted)}"
    if any(a != b and (a in wanted or b in found) for a, b in zip(found, wanted, strict=True)):
        raise ValueError(f"{difference}. Give them the same names, or pass plain arrays.")
    if tuple(map(str, range(len(found)))) not in (found, wanted):  # Those are no names.
        warnings.warn(f"{difference}, so they are matched by position.", stacklevel=2)
    return None


def _few(names: tuple[str, ...]) -> str:
    return f"[{', '.join(map(repr, names[:8]))}{', ...' * (len(names) > 8)}]"

"""The names of the tokens' coordinates, by which the columns of data frames are matched."""

import re
import unicodedata

from rfkernels.exceptions import InputError

Columns = tuple[str, ...] | None


def columns_of(frame: object) -> Columns:
    names = getattr(frame, "column_names", None) or getattr(frame, "columns", None)
    return None if names is None else tuple(map(str, names))


def normalise_name(name: str) -> str:
    """A column's name without its letter case, extra spaces or leading #."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().lstrip("#").split())


def column_order(found: Columns, wanted: Columns, name: str, other: str) -> list[int] | None:
    """The positions in `found` of the `wanted` columns, or None to take them as they are."""
    if found is None or wanted is None or found == wanted or len(found) != len(wanted):
        return None
    for spelling in (str, normalise_name):
        places = {spelling(column): place for place, column in enumerate(found)}
        if sorted(places) == sorted(map(spelling, wanted)):
            return [places[spelling(column)] for column in wanted]
    moved = any(a != b and (a in wanted or b in found) for a, b in zip(found, wanted, strict=True))
    if not moved and (_are_made_up(found) or _are_made_up(wanted)):
        return None
    raise InputError(
        f"{name} has the columns {_few(found, wanted)}, but {other} has {_few(wanted, found)}. "
        "Give them the same names, or pass plain arrays to match them by position."
    )


def _are_made_up(names: tuple[str, ...]) -> bool:
    """Whether they are what pandas, Polars or `read_sequences` calls columns without a name."""
    return all(re.fullmatch(rf"(column_)?{i}|column \d+ of \d+", x) for i, x in enumerate(names))


def _few(names: tuple[str, ...], others: tuple[str, ...]) -> str:
    shown = names if len(names) <= 8 else sorted(names, key=set(others).__contains__)[:8]
    return f"[{', '.join(map(repr, shown))}{', ...' * (len(names) > 8)}]"

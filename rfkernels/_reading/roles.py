"""Decide which columns of a table are the ids, the labels and the features."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rfkernels._base.columns import normalise_name
from rfkernels._base.messages import compose
from rfkernels._reading.cells import Content, Rows, Table, content_of
from rfkernels._reading.request import Key, ReadOptions, keyword, listing, quote, warn
from rfkernels.exceptions import InputError, ParameterError

_ROW_NUMBERS = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__")  # As pandas leaves them.
_NUMBERED = re.compile(r"column \d+ of \d+")


class Roles(NamedTuple):
    by: int | None
    label: int | None
    features: dict[int, Content]
    names: tuple[str, ...]  # Of the features.


def assign_roles(table: Table, first: Rows, request: ReadOptions) -> Roles:
    finder = _Finder(table)
    by = None if request.by is None else finder.one(request.by, _asks("by"))
    label = None if request.label is None else finder.one(request.label, _asks("label"))
    if by is None and not request.rows_are_sequences:
        template = (
            "a table has a row for each token, so {} must name the column that tells which "
            "sequence a row belongs to. {}"
        )
        raise ParameterError(compose(template, keyword("by"), finder.offer()))
    if by is not None and by == label:
        both = keyword("by"), keyword("label")
        raise ParameterError(compose("{} and {} are both {}", *both, table.column(by)))

    content_at = functools.cache(lambda position: content_of(first.columns[position]))
    known, names = request.known_columns or (), None
    by_position = not table.has_header or any(map(_NUMBERED.fullmatch, known))
    if request.columns is not None:
        chosen = [position for key in request.columns for position in finder.several(key)]
    elif known and (not by_position or set(known) <= set(table.names)):
        chosen, names = [finder.one(name, "the features must include") for name in known], known
    else:
        chosen = _numeric_columns(table, content_at, taken=(by, label))
    if not chosen:
        raise InputError(
            "there is no column of numbers to serve as a feature, with one number in each cell. "
            f"{finder.offer()}"
        )

    if by_position and names is None and len(chosen) == len(known):
        names = known
        if request.columns is None:
            shown = [table.names[at] if table.has_header else at for at in chosen]
            warn(f"With no header to go by, the features are matched in order: {listing(shown)}.")

    features: dict[int, Content] = {}
    for position in chosen:
        if position in (by, label) or position in features:
            role = keyword("by" if position == by else "label")
            again = role if position in (by, label) else "a feature"
            column = table.column(position)
            raise ParameterError(compose("{} is a feature, and {} too", column, again))
        features[position] = content_at(position)
    names = names or tuple(table.names[position] for position in chosen)
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise InputError(f"two columns are named {quote(twice)}. Rename one")
    return Roles(by, label, features, names)


def _asks(argument: str) -> str:
    return compose("{} asks for", keyword(argument))


def _numeric_columns(
    table: Table, content_at: Callable[[int], Content], taken: tuple[int | None, ...]
) -> list[int]:
    chosen, left_out = [], defaultdict(list)
    for position, name in enumerate(table.names):
        if position in taken:
            continue
        content = content_at(position)
        shown = name if table.has_header and name else position
        if content == "nothing":
            if name and (table.has_header or position < len(table.names) - 1):
                left_out["as empty"].append(shown)
        elif name in table.indexes or _ROW_NUMBERS.fullmatch(name):
            left_out["as an index or without a name"].append(shown)
        elif content == "text":
            left_out["as not numbers"].append(shown)
        else:
            chosen.append(position)
    if left_out and chosen:
        reasons = (f"{listing(names, 12)} {reason}" for reason, names in left_out.items())
        template = "Left out columns: {}. {} picks the features."
        warn(compose(template, "; ".join(reasons), keyword("columns")))
    return chosen


class _Finder:
    """Looks columns up by name, whatever its letter case and spaces, or by number."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._exact, self._loose = defaultdict(list), defaultdict(list)
        for position, name in enumerate(table.names):
            self._exact[name].append(position)
            self._loose[normalise_name(name)].append(position)
        # Among columns named 0, 1, 2, a number that is no name must not count places.
        self._counts_places = not {"0", "1"} & set(table.names)

    def one(self, key: Key, asker: str) -> int:
        if (position := self._find(key)) is None:
            template = "{} the column {}, which is not there. {}"
            raise ParameterError(compose(template, asker, quote(key), self.offer()))
        return position

    def several(self, key: Key) -> Iterator[int]:
        """Also follow lists such as "a,b" and ranges such as "a..b" and "2-9"."""
        text, asker = str(key), _asks("columns")
        ends = re.fullmatch(r"(.+)\.\.(.+)", text) or re.fullmatch(r" *(\d+)-(\d+) *", text)
        if self._find(key) is not None or not ("," in text or ends):
            yield self.one(key, asker)
        elif "," in text or ends is None:
            for part in filter(str.strip, text.split(",")):
                yield from self.several(part)
        else:
            start, stop = (self.one(end, asker) for end in ends.groups() if end)
            if start > stop:
                template = "{} the range {}, which runs backwards"
                raise ParameterError(compose(template, asker, quote(key)))
            yield from range(start, stop + 1)

    def offer(self) -> str:
        names = self._table.names
        if self._table.has_header:
            return f"The columns are {listing(names)}"
        return f"No header was found, so the columns go by number, from 0 to {len(names) - 1}"

    def _find(self, key: Key) -> int | None:
        text, width = str(key), len(self._table.names) - len(self._table.indexes)
        if found := self._exact.get(text) or self._loose.get(normalise_name(text)):
            if len(found) > 1:
                raise InputError(f"{len(found)} columns are named {quote(key)}. Rename the others")
            return found[0]
        is_number = re.fullmatch(r" *-?\d{1,9} *", text) and (self._counts_places or "-" in text)
        return int(text) % width if is_number and -width <= int(text) < width else None

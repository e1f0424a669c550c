"""What a reader is asked for, what it gives back, and the parts of its messages."""

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rfkernels._base.columns import Columns
from rfkernels._base.messages import Message, compose
from rfkernels.exceptions import DataWarning, InputError


class ReadOptions(NamedTuple):
    """The arguments of `read_sequences`, and then those that only the command line gives."""

    by: Any = None
    label: Any = None
    columns: Any = None
    order: Any = None
    task: str | None = None
    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    dayfirst: bool | None = None
    encoding: str | None = None
    groups: str | None = None
    query_rows: str | None = None
    window: int | None = None
    flat: bool = False  # Whether the kernel takes a row of numbers as a sample.
    known_columns: Columns = None  # The features of the data that these must match.
    known_by: Any = None  # And their columns of ids.
    rows_are_tokens: bool | None = None


class Reading(NamedTuple):
    X: Any
    y: NDArray[Any] | None
    ids: dict[str, NDArray[Any]]  # Columns of ids, under their names in a table of predictions.
    groups: NDArray[Any] | None = None
    left_out: Sequence[str] = ()
    recipe: Mapping[str, Any] = {}  # The options that read another table in the same way.

    def warn_of_left_out(self) -> None:
        if self.left_out:
            warn("Left out {:.500}. `columns` picks a table's features.", ", ".join(self.left_out))


def joined(ids: dict[str, NDArray[Any]]) -> NDArray[Any]:
    """Ids of several columns are tuples, as in a pandas MultiIndex."""
    if len(ids) == 1:
        return next(iter(ids.values()))
    return np.fromiter(zip(*(each.tolist() for each in ids.values()), strict=True), object)


def said(template: str, *parts: object) -> Message:
    """A message in which `name` and `name=value` become flags on the command line."""

    def flag(match: re.Match[str]) -> str:
        name, _, value = match[1].replace("_", "-").partition("=")
        flags = {"True": f"--{name}", "False": f"--no-{name}", "": f"--{name}"}
        return flags.get(value, f"--{name} {value}")

    message = compose(template, *parts)
    message.shell = re.sub("`(.+?)`", flag, template)
    message.argument = message.argument or next(iter(re.findall(r"`(\w+)", template)), None)
    return message


def refusal(template: str, *parts: object, kind: type[ValueError] = InputError) -> ValueError:
    return kind(said(template, *parts))


def warn(template: str, *parts: object) -> None:
    warnings.warn(DataWarning(said(template, *parts)), stacklevel=2)


def quote(value: object) -> str:
    text = str(value)
    return repr(text if len(text) <= 40 else f"{text[:37]}...")


def listing(values: Iterable[object], most: int = 6) -> str:
    items = [quote(each) if isinstance(each, str) else str(each) for each in values]
    return ", ".join(items[:most]) + f" and {len(items) - most:,} more" * (len(items) > most)

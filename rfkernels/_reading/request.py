"""What a reader is asked for, what it gives back, and the parts of its messages."""

import numbers
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from rfkernels._base.columns import Columns
from rfkernels._base.messages import Message, option, worded
from rfkernels._base.sequences import Sequences
from rfkernels.exceptions import DataWarning

Key = str | int  # A column's name, or its number.


class LabelledSequences(NamedTuple):
    """What `read_sequences` gives: n sequences, with their labels, if any, and their ids."""

    X: Sequences
    y: NDArray[Any] | None
    ids: NDArray[Any]


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of `read_sequences`, and what the command line knows of the data's use."""

    by: Key | None = None
    label: Key | None = None
    columns: tuple[Key, ...] | None = None
    task: str | None = None
    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    rows_are_sequences: bool = False
    known_columns: Columns = None  # Those of the data that these must match.


def keyword(name: str, value: object = None) -> Message:
    """An argument of `read_sequences` as messages name it, or its flag on the command line."""
    if value is None:
        named = worded(f"`{name}`", f"--{name}")
    else:
        named = worded(f"`{name}={value}`", option(name, value).shell)
    named.argument = name
    return named


def warn(message: str) -> None:
    warnings.warn(DataWarning(message), stacklevel=2)


def quote(value: object) -> str:
    text = str(value)
    return repr(text if len(text) <= 40 else f"{text[:37]}...")


def listing(values: Iterable[object], most: int = 6) -> str:
    items = list(values)
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(_shown, items[:most])) + more


def _shown(value: object) -> str:
    return str(value) if isinstance(value, numbers.Real) else quote(value)

"""The options that describe an input file, and reading it. NumPy is loaded only on use."""

from __future__ import annotations

import argparse
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rfkernels._io.files import output_path

if TYPE_CHECKING:
    from rfkernels._base.checks import FloatArray
    from rfkernels._base.sequences import Columns
    from rfkernels._io.arrays import Headers
    from rfkernels._reading.request import LabelledSequences

_TYPED_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " "}
_SEQUENCE = re.compile(
    r"\b(?i:sequence|sample) (?P<number>\d+(?:,\d{3})*)(?: of (?P<input>[XY]))?"
    r"(?P<is_token> \(a PerToken, so that is its row\))?"
)


def add_table_options(parser: argparse.ArgumentParser, label_help: str) -> None:
    about = "Columns go by name, or by number from 0. Dialects are detected where a file tells."
    option = parser.add_argument_group("tables", about).add_argument
    option("--by", metavar="COLUMN", help="the column that tells which sequence a row belongs to")
    option("--label", metavar="COLUMN", help=label_help)
    option(
        "--columns",
        nargs="+",
        action="extend",
        metavar="COLUMN",
        help="the features, such as x,y,z or f1..f9 or 2-167 (default: all columns of numbers)",
    )
    option(
        "--header", action=argparse.BooleanOptionalAction, help="whether a row names the columns"
    )
    option("--delimiter", metavar="CHARACTER", help="between cells; or the word tab or space")
    option("--decimal", metavar="MARK", help="a point or a comma")
    option("--encoding", metavar="NAME", help="such as cp1250 or shift_jis")


def read_input(
    path: str,
    arguments: argparse.Namespace,
    rows_are_sequences: bool,
    *,
    task: str | None = "classification",  # Which takes any labels.
    known_columns: Columns = None,
) -> LabelledSequences:
    from rfkernels._reading.sources import make_request, read_source

    request = make_request(
        arguments.by,
        arguments.label,
        arguments.columns,
        task,
        arguments.header,
        _TYPED_DELIMITERS.get(arguments.delimiter, arguments.delimiter),
        arguments.decimal,
        arguments.encoding,
    )
    request = replace(request, rows_are_sequences=rows_are_sequences, known_columns=known_columns)
    return read_source(path, request)


def read_matrix(path: str) -> FloatArray:
    from rfkernels._base.checks import real_array
    from rfkernels._io.arrays import UNNAMED, read_arrays
    from rfkernels._reading.archives import check_sizes
    from rfkernels._reading.sources import naming

    def check(headers: Headers) -> None:
        if UNNAMED not in headers:
            raise ValueError("expected a .npy file with one matrix, found a .npz file")
        check_sizes(headers)

    with naming(path):
        return real_array(read_arrays(path, "biuf", check)[UNNAMED], "bias")


def check_output(output: str, *inputs: str | None) -> None:
    target = output_path(output)
    for source in inputs:
        if source and target.exists() and os.path.exists(source) and target.samefile(source):
            raise ValueError(f"{output} is an input too; choose another output")


@contextmanager
def naming_sequences(**inputs: LabelledSequences) -> Iterator[None]:
    """Where a message gives the number of a sequence of X or Y, add the id that its user knows."""

    def with_id(match: re.Match[str]) -> str:
        if len(inputs) > 1 and not match["input"]:
            return match[0]
        name, number = match["input"] or "X", int(match["number"].replace(",", ""))
        X, _, ids = inputs[name]
        place = match[0]
        if match["is_token"]:
            number = int(X.offsets.searchsorted(number, side="right")) - 1
            place = f"sequence {number} of {name}"
        if number >= len(ids) or str(ids[number]) == str(number):
            return place
        return f"{place} (id {str(ids[number])[:40]!r})"

    def named(message: object) -> str:
        return _SEQUENCE.sub(with_id, str(message))

    show: Any = warnings.showwarning
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *rest, **more: show(named(message), *rest, **more)
        try:
            yield
        except ValueError as error:
            raise ValueError(named(error)) from None

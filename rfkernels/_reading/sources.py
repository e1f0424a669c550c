"""`read_sequences`, which tells a file's kind from its first bytes."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rfkernels._base.checks import check_choice, check_flag, check_integer
from rfkernels._base.messages import compose, restated
from rfkernels._base.sequences import Sequences
from rfkernels._io.arrays import read_arrays, read_safetensors
from rfkernels._io.files import regular_size
from rfkernels._reading.archives import check_sizes, read_archive
from rfkernels._reading.request import Reading, ReadOptions, joined, refusal, said
from rfkernels.exceptions import FileError, InputError, ParameterError

_NUMPY = re.compile(rb"\x93NUMPY|PK\x03\x04.{26}[^\0]*\.npy|PK\x05\x06", re.DOTALL)
_SAFETENSORS = re.compile(rb".{4}\0{4}\{", re.DOTALL)
_PICKLE = re.compile(rb"\x80[\x02-\x05]|PK\x03\x04.{26}[^\0]*/data\.pkl", re.DOTALL)


class LabelledSequences(NamedTuple):
    """What `read_sequences` gives: n sequences, with their labels, if any, and their ids."""

    X: Sequences
    y: NDArray[Any] | None
    ids: NDArray[Any]


def read_sequences(
    source: Any,
    *,
    by: Iterable[str | int] | str | int | None = None,
    label: str | int | None = None,
    columns: Iterable[str | int] | str | None = None,
    order: Iterable[str | int] | str | int | bool | None = None,
    task: str | None = None,
    header: bool | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    dayfirst: bool | None = None,
    encoding: str | None = None,
) -> LabelledSequences:
    r"""Read sequences from a table, a FASTA or time-series file, or a file of arrays.

    Parameters
    ----------
    source : path, or a pandas, Polars, Dask or Arrow table
        CSV, ``.xlsx``, JSON Lines, Parquet, FASTA, ``.ts`` or ARFF, which may be compressed; or
        ``.npy``, ``.npz`` or ``.safetensors``. Nothing is ever unpickled.
    by : str or int, or a list of them, optional
        The columns, by name or by number from 0, that tell which sequence a row belongs to. A table
        with a row for each token needs it. In a file of arrays, it names the array of ids.
    label : str or int, optional
        The column, or the array, of labels. A sequence has one label.
    columns : str, or list of str or int, optional
        The features; "a..b" is the columns from a to b. By default they are the other columns of
        numbers, but for times, counters and copies of the id or label. A warning names the rest.
    order : str or int, or a list of them, or False, optional
        The columns that put a sequence's rows in order; False keeps the table's. By default it is
        the one column that clearly is a time or a step.
    task : "regression" or "classification", optional
        Labels must then be numbers, or may be any mixture of numbers and text.
    header, dayfirst : bool, optional
        Whether a row names the columns, and whether 01/02/2024 is in February.
    delimiter, decimal, encoding : str, optional
        The character between cells, the decimal mark, and the encoding, such as "cp1250". These
        and the two above are needed only where the file does not tell.

    Returns
    -------
    data : named tuple
        ``data.X`` is the n `Sequences`, in order of first appearance. ``data.y`` is their labels,
        of shape (n,), or None; a file of arrays may also give (n, targets). ``data.ids``, of shape
        (n,), is their values of `by` (as tuples, for several), their names or their numbers.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import rfkernels as rk
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "atoms.csv")
    ...     _ = path.write_text("name;mass;toxic\nCO;12,0;yes\nHe;4,0;no\nCO;16,0;yes\n")
    ...     data = rk.read_sequences(path, by="name", label="toxic")
    >>> data.ids.tolist(), data.y.tolist(), data.X[0].tolist()
    (['CO', 'He'], ['yes', 'no'], [[12.0], [16.0]])
    """
    dialect = header, delimiter, decimal, dayfirst, encoding
    data = read_source(source, ReadOptions(by, label, columns, order, task, *dialect))
    data.warn_of_left_out()
    return LabelledSequences(data.X, data.y, joined(data.ids))


def read_source(source: Any, request: ReadOptions) -> Reading:
    request = _checked(request)
    if isinstance(source, str | os.PathLike):
        with naming(path := os.fspath(source)):
            return _read_file(path, request)
    if not (hasattr(type(source), "columns") or hasattr(type(source), "column_names")):
        raise InputError(
            f"source must be a path or a data frame, got a {type(source).__name__}. Arrays and "
            "lists of arrays need no reading: every kernel and model takes them as they are.",
            argument="source",
        )
    from rfkernels._reading.formats import read_frame

    return read_frame(source, request)


def _checked(request: ReadOptions) -> ReadOptions:
    """Refuse bad options. Lists of columns become tuples, since they are read more than once."""
    given = {name: value for name, value in request._asdict().items() if value is not None}
    choices = {"task": ["regression", "classification"], "decimal": [".", ","]}
    for name, value in given.items():
        if name in choices:
            check_choice(value, said(f"`{name}`"), choices[name])
        elif name in ("header", "dayfirst"):
            check_flag(value, name)
        elif name == "window":
            check_integer(value, said("`window`"), minimum=1)
        elif np.iterable(value) and not isinstance(value, str):
            given[name] = tuple(value)
    if not re.fullmatch(r"[\t !#-~\x01-\x08\x1c-\x1f]", str(given.get("delimiter", ","))):
        raise refusal("`delimiter` must be one ASCII character.", kind=ParameterError)
    with suppress(LookupError, TypeError):
        "a".encode(given.get("encoding", "utf-8"))
        return ReadOptions(**given)
    raise refusal("Python does not know `encoding` {!r}.", request.encoding, kind=ParameterError)


@contextmanager
def naming(path: str) -> Iterator[None]:
    """Put a file's name on whatever goes wrong."""
    try:
        # A long double too large for float64 becomes inf, and is refused as such.
        with np.errstate(over="ignore", invalid="ignore"):
            yield
    except ValueError as error:
        raise restated(error, compose("{}: {}", path, error), FileError) from None
    except MemoryError as error:
        raise MemoryError(compose("{}: {}", path, error)) from None


def _read_file(path: str, request: ReadOptions) -> Reading:
    if os.path.isdir(path):
        raise FileError("not a regular file, but a folder. Join the parts of a table in one file")
    if regular_size(path) == 0:
        raise FileError("it is empty")
    with open(path, "rb") as file:
        start = file.read(512)
    if _SAFETENSORS.match(start):
        return read_archive(read_safetensors(path, check_sizes), request, is_in_order=False)
    if _PICKLE.match(start):
        raise FileError(
            "it is a pickle, and nothing is ever unpickled. Load it yourself, and pass or save its "
            "data. For a tensor: numpy.savez('out.npz', tokens=x.double().numpy(force=True))"
        )
    if _NUMPY.match(start):
        return read_archive(read_arrays(path, "biufUS", check_sizes), request, is_in_order=True)
    from rfkernels._reading.formats import read_file  # Arrays need not wait for Arrow.

    return read_file(path, start, request)

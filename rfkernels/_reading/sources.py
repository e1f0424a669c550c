"""`read_sequences`, which tells a file's kind from its first bytes and not from its name."""

import numbers
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from rfkernels._base.checks import check_choice, check_flag, must_be, require
from rfkernels._base.messages import compose, restated
from rfkernels._io.files import regular_size
from rfkernels._reading.archives import read_numpy, read_tensors
from rfkernels._reading.request import Key, LabelledSequences, ReadOptions, keyword
from rfkernels.exceptions import FileError, InputError, ParameterError

_TORCH = rb"\x80.(\x95.{8})?\x8a\x0a\x6c\xfc|PK\x03\x04.{26}[^\0]*/data\.pkl"
_NUMPY = rb"\x93NUMPY|PK\x03\x04|PK\x05\x06"
_SAFETENSORS = rb"[^\0].{3}\0{4}\{|\0[^\0].{2}\0{4}\{"
_UNREAD = {
    rb"\x80[\x02-\x05]": (
        "it is a pickle, and nothing is ever unpickled. Save it as CSV, Parquet or .npz"
    ),
    rb"PK\x03\x04.{26}(\[Content_Types|_rels/|docProps/|xl/|mimetype)|\xd0\xcf\x11\xe0": (
        "it is a spreadsheet or another office document. Save it as CSV"
    ),
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|PK\x03\x04.{26}[^\0]*\.(csv|tsv|txt)(?!\.npy)": (
        "it is compressed. Unpack it first"
    ),
    rb"\x89HDF|ARROW1|SQLite format|MATLAB \d": (
        "it is in a format that is not read. Save it as CSV, Parquet, .npz or .safetensors"
    ),
}
_CONVERSION = (
    "import sys,numpy,torch; x=torch.load(sys.argv[1],'cpu',weights_only=True); "
    "x=[x] if torch.is_tensor(x) else x; "
    "x=x.items() if isinstance(x,dict) else [(f'arr_{i}',t) for i,t in enumerate(x)]; "
    "x=[(f'{k}{i}',u) for k,t in x for i,u in "
    "(enumerate(t) if type(t) is list and getattr(t[0],'ndim',0) else [('',t)])]; "
    "f=lambda t: (t.float() if t.dtype==torch.bfloat16 else t).data if torch.is_tensor(t) else t; "
    "numpy.savez(sys.argv[1]+'.npz',**{k:numpy.asarray(f(t)) for k,t in x})"
)


def read_sequences(
    source: Any,
    *,
    by: str | int | None = None,
    label: str | int | None = None,
    columns: Iterable[str | int] | str | None = None,
    task: str | None = None,
    header: bool | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> LabelledSequences:
    r"""Read sequences from a table with one row for each token, or from a file of arrays.

    Tables need the ``tables`` extra. Nothing is ever unpickled.

    Parameters
    ----------
    source : path, or a pandas, Polars or Arrow table
        CSV in any dialect, Parquet, ``.npy``, ``.npz`` or ``.safetensors``, under any name.
    by : str or int
        The column that tells which sequence a row belongs to, by name or by number from 0. The
        rows of a sequence keep their order, and need not be adjacent. In a file of arrays it is
        optional, and names the array of ids.
    label : str or int, optional
        The column, or the array, of labels. A sequence has one label.
    columns : str, or list of str or int, optional
        The features of a token. "a..b" is the columns from a to b. By default they are all the
        other columns of numbers, and a warning names the rest.
    task : "regression" or "classification", optional
        Labels must then be numbers, or may be any mixture of numbers and text. By default a few
        words among numbers are an error.
    header : bool, optional
        Whether a row of a text file names the columns. This and the next three are told from the
        file by default.
    delimiter : str, optional
        The one character between cells. A space stands for any run of spaces and tabs.
    decimal : "." or ",", optional
        The decimal mark.
    encoding : str, optional
        Python's name for the file's encoding, such as "cp1250".

    Returns
    -------
    data : named tuple
        ``data.X`` is the n `Sequences`, in order of first appearance. ``data.y`` is their labels,
        of shape (n,), or None; a file of arrays may also give (n, targets). ``data.ids``, of shape
        (n,), is their values of `by`, the names of their arrays, or their numbers.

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
    request = make_request(by, label, columns, task, header, delimiter, decimal, encoding)
    return read_source(source, request)


def make_request(
    by: object,
    label: object,
    columns: object,
    task: object,
    header: object,
    delimiter: object,
    decimal: object,
    encoding: str | None,
) -> ReadOptions:
    if not (delimiter is None or (isinstance(delimiter, str) and _is_delimiter(delimiter))):
        raise must_be(keyword("delimiter"), "one ASCII character", delimiter)
    if encoding is not None:
        try:
            "a".encode(encoding)
        except (LookupError, TypeError):
            template = "{} is {!r}, which Python does not know."
            raise ParameterError(compose(template, keyword("encoding"), encoding)) from None
    listed = (
        columns if isinstance(columns, Iterable) and not isinstance(columns, str) else [columns]
    )
    return ReadOptions(
        None if by is None else _key(by, "by"),
        None if label is None else _key(label, "label"),
        None if columns is None else tuple(_key(each, "columns") for each in listed),
        None if task is None else check_choice(task, "task", ["regression", "classification"]),
        None if header is None else check_flag(header, "header"),
        delimiter,
        None if decimal is None else check_choice(decimal, keyword("decimal"), [".", ","]),
        encoding,
    )


def read_source(source: Any, request: ReadOptions) -> LabelledSequences:
    if isinstance(source, str | os.PathLike):
        with naming(path := os.fspath(source)):
            return _read_file(path, request)
    if not (hasattr(type(source), "columns") or hasattr(type(source), "column_names")):
        raise InputError(
            f"source must be a path or a data frame, got a {type(source).__name__}. Arrays and "
            "lists of arrays need no reading: every kernel and model takes them as they are.",
            argument="source",
        )
    require("pyarrow", "tables")
    from rfkernels._reading.frames import read_frame

    return read_frame(source, request)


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


def _read_file(path: str, request: ReadOptions) -> LabelledSequences:
    if os.path.isdir(path):
        raise FileError("not a regular file, but a folder. Join the parts of a table in one file")
    if regular_size(path) == 0:
        raise FileError("it is empty")
    with open(path, "rb") as file:
        start = file.read(512)

    def starts(pattern: bytes) -> bool:
        return re.match(pattern, start, re.DOTALL) is not None

    if starts(_SAFETENSORS):
        return read_tensors(path, request)
    if starts(_TORCH):
        raise FileError(
            "it is a pickle from torch.save, and nothing is ever unpickled. If it holds a tensor, "
            "or a list or dict of them, this saves a .npz file beside it: "
            f'python -c "{_CONVERSION}" {shlex.quote(path)}'
        )
    for pattern, reason in _UNREAD.items():
        if starts(pattern):
            raise FileError(reason)
    if starts(_NUMPY):
        return read_numpy(path, request)

    require("pyarrow", "tables")
    from rfkernels._reading.delimited import read_text
    from rfkernels._reading.frames import read_parquet

    return (read_parquet if starts(rb"PAR1\x15") else read_text)(path, request)


def _key(value: object, name: str) -> Key:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Integral):
        template = "{} takes a column's name or number, got {!r:.60}."
        raise ParameterError(compose(template, keyword(name), value))
    return str(value) if isinstance(value, str) else int(value)


def _is_delimiter(text: str) -> bool:
    return len(text) == 1 and text.isascii() and text not in '"\r\n\0'

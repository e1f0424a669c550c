"""Text with a record for each sequence. A reader gives its rows, and defaults for options."""

import io
import json
import re
from typing import Any

import numpy as np

from rfkernels._reading.request import ReadOptions
from rfkernels.exceptions import FileError

Records = tuple[list[dict[str, Any]], dict[str, Any]]


def _json_lines(data: bytes, _: ReadOptions) -> Records:
    rows = []
    for number, line in enumerate(io.BytesIO(data), 1):
        try:
            rows += [{**json.loads(line)}] if re.match(rb"\s*+(?!#|//|```|$)", line) else []
        except (ValueError, TypeError) as error:
            fault = getattr(error, "msg", error)
            raise FileError(f"line {number} is not one JSON object ({fault})") from None
    return rows, {}


def _fasta(data: bytes, request: ReadOptions) -> Records:
    rows = []
    for record in re.split(r"(?m)^[ \t\ufeff]*>", _text(data).read())[1:]:
        title, _, lines = record.partition("\n")
        name, *rest = title.split(maxsplit=1) or [""]
        letters = re.sub(r"(?m)^[;#].*|\s", "", lines).upper()
        if odd := re.search(r"[^A-Z*.-]", letters):
            raise FileError(f"the sequence {name!r:.40} holds {odd[0]!r}, which is no residue")
        row = {"id": name, "description": "".join(rest), "sequence": letters}
        parts = title.rstrip().split("|") if "|" in "".join(rest) else name.split("|")
        fields = {f"field_{i}": part for i, part in enumerate(parts) if "|" in title}
        pairs = re.findall(r"(\w+)=(.+?)(?=[\s,\[]+\w+=|\s*[|;\]]|\s*$)", title)
        rows.append(row | fields | dict(pairs) | row)
    has_ids = len({row["id"] for row in rows}) == len(rows) and request.label != "id"
    defaults = {"by": "id" if has_ids else None, "columns": "sequence", "rows_are_tokens": False}
    return rows, defaults


def _ts(data: bytes, _: ReadOptions) -> Records:
    lines, rows = [line.strip() for line in _text(data)], list[dict[str, Any]]()
    has_labels = any(re.match(r"(?i)@(class|target)label\s+true", line) for line in lines)
    for line in (line for line in lines if line[:1] not in "@#%"):
        channels = re.sub(r"\([^()]*,([^(),]*)\)", r"\1", line).split(":")  # Without time stamps.
        if len(channels) <= has_labels:
            raise FileError(f"record {len(rows)} (counting from 0) has no label after a colon")
        row = {"label": channels.pop()} if has_labels else {}
        rows.append(row | _channels([each.replace("?", "nan").split(",") for each in channels]))
    channels = [name for name in max(rows, key=len, default={}) if name != "label"]
    return rows, {"label": "label" if has_labels else None, "columns": channels}


def _arff(data: bytes, request: ReadOptions) -> Records:
    from scipy.io import arff

    if re.search(rb"\n\s*\{", data):
        raise FileError("its format, sparse ARFF, is not read")
    records, meta = arff.loadarff(_text(data))
    kinds = dict(zip(meta.names(), meta.types(), strict=True))
    label: Any = meta.names()[-1]
    label = label if kinds[label] == "nominal" or re.fullmatch("(?i)class|target", label) else None
    others = [name for name in kinds if name != label]
    # The archives give a series an attribute for each step, as in att1, att2 and so on.
    is_series = len({name.rstrip("0123456789") for name in others}) == 1 < len(others)
    is_series &= request.by is None and request.columns is None
    rows = []
    for record in records:
        row = {name: record[name].tolist() for name in kinds}
        row = {name: None if cell == b"?" else cell for name, cell in row.items()}
        if kinds[others[0]] == "relational":  # It has a row for each channel.
            row |= _channels(row.pop(others[0]))
        elif is_series:
            row |= _channels([[row.pop(name) for name in others]])
        rows.append(row)
    channels = [name for name in max(rows, key=len, default={}) if name not in kinds]
    has_labels = any(row.get(label) is not None for row in rows)  # A test set may have only "?".
    return rows, {"label": label if has_labels else None, "columns": channels or None}


def _channels(channels: Any) -> dict[str, Any]:
    """Columns of lists, without the missing values with which short series are filled up."""
    arrays = (np.array(channel, float) for channel in channels)
    return {f"dim_{i}": a[: len(np.trim_zeros(~np.isnan(a), "b"))] for i, a in enumerate(arrays)}


def _text(data: bytes) -> io.StringIO:
    return io.StringIO(data.decode(), newline=None)


# What marks the start of a file, once its comments are gone, and the reader.
FORMATS = {
    "JSON Lines": (rb'\A\{\s*"', _json_lines),
    "FASTA": (rb"\A>", _fasta),
    "ARFF": (rb"(?i)(?<![^\r\n])@relation\s", _arff),
    ".ts": (rb"(?i)[\r\n]@data *[\r\n]", _ts),
}

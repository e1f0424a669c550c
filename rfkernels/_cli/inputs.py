"""From a command's arguments to its sequences and its kernel."""

import argparse
import inspect
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

from rfkernels import _kernels as catalogue
from rfkernels._base.checks import FloatArray, real_array
from rfkernels._base.sequences import Columns
from rfkernels._io.arrays import UNNAMED, Headers, read_arrays
from rfkernels._io.files import output_path
from rfkernels._kernels.base import Kernel
from rfkernels._reading.archives import check_sizes
from rfkernels._reading.request import LabelledSequences
from rfkernels._reading.sources import make_request, naming, read_source

_TYPED_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " "}
_SEQUENCE = re.compile(
    r"\b(?i:sequence|sample) (?P<number>\d+(?:,\d{3})*)(?: of (?P<input>[XY]))?"
    r"(?P<is_token> \(a PerToken, so that is its row\))?"
)


def read_input(
    path: str,
    arguments: argparse.Namespace,
    rows_are_sequences: bool,
    *,
    task: str | None = "classification",  # Which takes any labels.
    known_columns: Columns = None,
) -> LabelledSequences:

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


_PARAMETERS = (
    *("bias", "weight_variance", "offset", "query", "activation", "tol", "gamma", "causal"),
    *("depth", "attention", "score_scale", "attention_gain", "mlp_gain", "pooling"),
)
_SAMPLING = ("width", "seed", "head_dim", "heads")


def build_kernel(arguments: argparse.Namespace) -> Kernel:
    def call(function: Callable[..., Kernel], options: dict[str, Any]) -> Kernel:
        for name in options:
            if name not in inspect.signature(function).parameters:
                raise ValueError(f"{_flag(name)} does not apply to --kernel {arguments.kernel}")
        if "bias" in options:
            options["bias"] = _read_bias(options["bias"])
        return function(**options)

    kind = catalogue.resolve(catalogue.NAMED[arguments.kernel])
    parameters, sampling = _given(arguments, *_PARAMETERS), _given(arguments, *_SAMPLING)
    if "width" in inspect.signature(kind).parameters:  # It is sampled in any case.
        parameters, sampling = parameters | sampling, {}
    kernel: Any = call(kind, parameters)
    if arguments.kernel == "set" and (sampling or arguments.ntk):
        raise ValueError(f"{_flag(next(iter(sampling), 'ntk'))} does not apply to --kernel set")
    if sampling and arguments.width is None:
        raise ValueError(f"{_flag(next(iter(sampling)))} needs --width")
    if sampling:
        kernel = call(kernel.finite, sampling)
    return cast(Kernel, kernel.ntk() if arguments.ntk else kernel)


def refuse_kernel_options(arguments: argparse.Namespace) -> None:
    for name in _given(arguments, *_PARAMETERS, *_SAMPLING, "ntk"):
        raise ValueError(f"{_flag(name)} needs --kernel, to name the kernel that it applies to")


def _read_bias(text: str) -> object:
    try:
        return float(text)
    except ValueError:
        return read_matrix(text)


def _given(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")

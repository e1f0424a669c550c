"""From a command's arguments to its sequences and its kernel."""

import argparse
import os
import warnings
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

from rfkernels import _kernels as catalogue
from rfkernels._base.checks import real_array
from rfkernels._base.messages import SampleName, in_shell, restated
from rfkernels._io.arrays import UNNAMED, Headers, read_arrays
from rfkernels._io.files import output_path
from rfkernels._kernels.base import Kernel
from rfkernels._kernels.combined import Combinable
from rfkernels._reading.archives import check_sizes
from rfkernels._reading.request import Reading, ReadOptions, joined
from rfkernels._reading.sources import naming, read_source
from rfkernels.exceptions import FileError, ParameterError

_TYPED_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " "}
_PARAMETERS = (
    *("bias", "weight_variance", "offset", "query", "activation", "tol", "gamma", "causal"),
    *("depth", "attention", "score_scale", "attention_gain", "mlp_gain", "pooling"),
)
_SAMPLING = ("width", "seed", "head_dim", "heads")


def read_input(path: str, arguments: argparse.Namespace, **implied: Any) -> Reading:
    """Read with the options that were given, and else with those that the data's use implies."""
    given = _given(arguments, *(name for name in ReadOptions._fields if name in arguments))
    implied.setdefault("task", "classification")  # Which takes any labels.
    if arguments.delimiter in _TYPED_DELIMITERS:
        given["delimiter"] = _TYPED_DELIMITERS[arguments.delimiter]
    data = read_source(path, ReadOptions(**implied | given))
    if arguments.command != "fit" or arguments.quiet:  # Otherwise its report tells.
        data.warn_of_left_out()
    return data


def check_output(output: str, *inputs: str | None) -> None:
    target = output_path(output)
    for source in inputs:
        if source and target.exists() and os.path.exists(source) and target.samefile(source):
            raise ParameterError(f"{output} is an input too; choose another output")


@contextmanager
def naming_sequences(**inputs: Reading) -> Iterator[None]:
    """Where a message gives the number of a sequence of X or Y, add the id that its user knows."""

    def with_id(name: SampleName) -> str:
        batch = name.argument or ("X" if len(inputs) == 1 else "")
        if batch not in inputs:
            return name.shell
        ids, number, place = joined(inputs[batch].ids), name.sample, name.shell
        if name.is_token:
            number = int(inputs[batch].X.offsets.searchsorted(number, side="right")) - 1
            place = f"sequence {number} of {batch}"
        if number >= len(ids) or str(ids[number]) == str(number):
            return place
        return f"{place} (id {str(ids[number])[:40]!r})"

    show: Any = warnings.showwarning
    with warnings.catch_warnings():
        warnings.showwarning = lambda text, *rest, **more: show(
            in_shell(text, with_id), *rest, **more
        )
        try:
            yield
        except ValueError as error:
            raise restated(error, str(in_shell(error, with_id))) from None


def build_kernel(arguments: argparse.Namespace) -> Kernel:
    """The kernel that the options describe. Each option must apply to it."""

    def check(options: Iterable[str], accepted: Container[str]) -> None:
        for name in options:
            if name not in accepted:
                raise ParameterError(f"{_flag(name)} does not apply to --kernel {arguments.kernel}")

    kind = catalogue.resolve(catalogue.NAMED[arguments.kernel])
    traits, own = kind().traits, [each.name for each in kind.parameters]
    settings, sampling = _given(arguments, *_PARAMETERS), _given(arguments, *_SAMPLING)
    if traits.finite:  # It is sampled in any case.
        settings, sampling = settings | sampling, {}
    check(settings, own)
    check(sampling, traits.finite_options)
    check(_given(arguments, "ntk"), ["ntk"] if traits.tangent else [])
    if sampling and arguments.width is None:
        raise ParameterError(f"{_flag(next(iter(sampling)))} needs --width")
    if "bias" in settings:
        settings["bias"] = _read_bias(settings["bias"])
    kernel = cast(Combinable, kind(**settings))
    kernel = kernel.finite(**sampling) if sampling else kernel
    return kernel.ntk() if arguments.ntk else kernel


def refuse_kernel_options(arguments: argparse.Namespace) -> None:
    for name in _given(arguments, *_PARAMETERS, *_SAMPLING, "ntk"):
        raise ParameterError(f"{_flag(name)} needs --kernel, to name the kernel that it applies to")


def _read_bias(text: str) -> object:
    """A number, or the matrix in the file of this name."""

    def check(headers: Headers) -> None:
        if UNNAMED not in headers:
            raise FileError("expected a .npy file with one matrix, found a .npz file")
        check_sizes(headers)

    with suppress(ValueError):
        return float(text)
    with naming(text):
        return real_array(read_arrays(text, "biuf", check)[UNNAMED], "bias")


def _given(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")

"""The options that describe a kernel."""

from __future__ import annotations

import argparse
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from rfkernels import _kernels as catalogue
from rfkernels._cli.inputs import read_matrix

if TYPE_CHECKING:
    from rfkernels._kernels.base import Kernel

_PARAMETERS = (
    *("bias", "weight_variance", "offset", "query", "activation", "tol", "gamma", "causal"),
    *("depth", "attention", "score_scale", "attention_gain", "mlp_gain", "pooling"),
)
_SAMPLING = ("width", "seed", "head_dim", "heads")


def add_kernel_options(parser: argparse.ArgumentParser, default: str) -> None:
    """Declare the options. Those left out stay None, so the library's own defaults apply."""
    option = parser.add_argument_group("kernel").add_argument
    kernels = list(dict.fromkeys([default, *catalogue.NAMED]))
    option("--kernel", choices=kernels, default=default, help="default: %(default)s")
    option(
        "--bias",
        metavar="NUMBER|FILE",
        help="a number, or a .npy file with a matrix (default: 1 for biased, else 0)",
    )
    option("--weight-variance", type=float, metavar="V", help="default: 0.25")
    option("--offset", type=float, metavar="C", help="appended to every token (default: 1)")
    option("--query", choices=("first", "last", "mean", "all"), help="default: first")
    option(
        "--activation",
        metavar="NAME",
        help="for smooth: gelu (default), erf, sigmoid, silu, tanh or identity",
    )
    option("--tol", type=float, help="for smooth: the error of its series (default: 1e-12)")
    option("--gamma", type=float, help="for set: in exp(-gamma |s - t|^2) (default: 1)")
    option("--causal", action="store_true", default=None, help="no token sees a later one")
    option(
        "--ntk",
        action="store_true",
        default=None,
        help="the neural tangent kernel of the same network",
    )

    option = parser.add_argument_group("transformer").add_argument
    option("--depth", type=int, metavar="L", help="the number of blocks (default: 1)")
    option("--attention", choices=("relu", "exp", "identity", "softmax"), help="default: relu")
    option("--score-scale", type=float, metavar="BETA", help="default: 1")
    option("--attention-gain", type=float, metavar="A", help="default: 1")
    option("--mlp-gain", type=float, metavar="B", help="default: 1")
    option("--pooling", choices=("mean", "first", "last"), help="default: mean")

    option = parser.add_argument_group("finite width").add_argument
    option("--width", type=int, metavar="M", help="sample M heads (default: exact; softmax 4096)")
    option("--seed", type=int, help="which heads to sample (default: 0)")
    option("--head-dim", type=int, metavar="R", help="separate query and key matrices of rank R")
    option(
        "--heads", type=int, metavar="H", help="for a transformer, whose --width is its stream's"
    )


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
    return cast("Kernel", kernel.ntk() if arguments.ntk else kernel)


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

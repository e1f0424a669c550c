"""``rfkernels gram``: token files in, a Gram matrix out."""

from __future__ import annotations

import argparse
import inspect
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rfkernels._io.files import output_path
from rfkernels._kernels import catalogue

if TYPE_CHECKING:
    from rfkernels._kernels.base import Kernel

DESCRIPTION = """\
Write the Gram matrix of X, or of X against Y, to a .npy file.

X and Y are .npy files of shape (n, tokens, d), or .npz files that hold "tokens"
and, for sequences of different lengths, "mask" or "lengths". The output appears
only when it is whole. To resume a stopped run, give the same command again."""

EXAMPLES = """\
examples:
  rfkernels gram train.npy -o gram.npy
  rfkernels gram test.npz train.npz -o test-by-train.npy --kernel biased --bias 4
  rfkernels gram train.npz -o gram.npy --query mean --offset 0 --dtype float32
  rfkernels gram train.npy -o gram.npy --width 1000 --seed 3"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options. Those left out stay None, so the library's own defaults apply."""
    parser.add_argument("X", help="the sequences of the rows")
    parser.add_argument("Y", nargs="?", help="the sequences of the columns (default: X)")
    parser.add_argument("-o", "--output", required=True, metavar="PATH", help="the file to write")

    option = parser.add_argument_group("kernel").add_argument
    option("--kernel", choices=catalogue.EXACT, default="attention", help="default: %(default)s")
    option(
        "--bias",
        metavar="NUMBER|FILE",
        help="a number, or a .npy file with a matrix (default: 1 for biased, 0 for exp)",
    )
    option("--weight-variance", type=float, metavar="V", help="default: 0.25")
    option("--offset", type=float, metavar="C", help="appended to every token (default: 1)")
    option("--query", choices=("first", "mean", "all"), help="default: first")

    option = parser.add_argument_group("finite width").add_argument
    option("--width", type=int, metavar="M", help="use M sampled heads, not the exact kernel")
    option("--seed", type=int, help="which heads to sample (default: 0)")
    option("--head-dim", type=int, metavar="R", help="separate query and key matrices of rank R")

    option = parser.add_argument_group("running").add_argument
    option("--dtype", choices=("float64", "float32"), default="float64", help="default: float64")
    option("--n-jobs", type=int, metavar="N", help="threads (default: what the process may use)")
    option("-q", "--quiet", action="store_true", help="write no progress to standard error")


def run(arguments: argparse.Namespace) -> None:
    """Check what is cheap to check, then read the input and write the matrix."""
    # These load NumPy, which --help does not need.
    from rfkernels._cli.inputs import read_tokens
    from rfkernels._kernels.base import takes_tables

    target = output_path(arguments.output)
    for source in (arguments.X, arguments.Y, arguments.bias):
        if source and target.exists() and os.path.exists(source) and target.samefile(source):
            raise ValueError(f"{arguments.output} is an input too; choose another output")

    kernel = _build_kernel(arguments)
    X = read_tokens(arguments.X, takes_tables(kernel))
    Y = None if arguments.Y is None else read_tokens(arguments.Y, takes_tables(kernel))
    kernel(
        X,
        Y,
        dtype=arguments.dtype,
        n_jobs=arguments.n_jobs,
        progress=not arguments.quiet,
        out=arguments.output,
    )


def _build_kernel(arguments: argparse.Namespace) -> Kernel:
    def call(function: Callable[..., Kernel], options: dict[str, Any]) -> Kernel:
        for name in options:
            if name not in inspect.signature(function).parameters:
                raise ValueError(f"{_flag(name)} does not apply to --kernel {arguments.kernel}")
        if "bias" in options:
            options["bias"] = _read_bias(options["bias"])
        return function(**options)

    parameters = _given(arguments, "bias", "weight_variance", "offset", "query")
    kernel = call(catalogue.resolve(catalogue.EXACT[arguments.kernel]), parameters)
    if not (sampling := _given(arguments, "width", "seed", "head_dim")):
        return kernel
    if arguments.width is None:
        raise ValueError(f"{_flag(next(iter(sampling)))} needs --width")
    if not hasattr(kernel, "finite"):
        raise ValueError(f"--width does not apply to --kernel {arguments.kernel}")
    return call(kernel.finite, sampling)


def _read_bias(text: str) -> object:
    from rfkernels._cli.inputs import read_matrix

    try:
        return float(text)
    except ValueError:
        return read_matrix(text)


def _given(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")

"""``rfkernels gram``: token files in, a Gram matrix out."""

from __future__ import annotations

import argparse
import inspect
import os
from typing import TYPE_CHECKING, Any

import rfkernels
from rfkernels._files import output_path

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

KERNELS = {
    "attention": "AttentionKernel",
    "biased": "BiasedAttentionKernel",
    "exp": "ExpAttentionKernel",
    "mlp": "MLPKernel",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options. Those left out stay None, so the library's own defaults apply."""
    parser.add_argument("X", help="the sequences of the rows")
    parser.add_argument("Y", nargs="?", help="the sequences of the columns (default: X)")
    parser.add_argument("-o", "--output", required=True, metavar="PATH", help="the file to write")

    option = parser.add_argument_group("kernel").add_argument
    option("--kernel", choices=KERNELS, default="attention", help="default: %(default)s")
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
    from rfkernels._cli.inputs import read_sequences  # loads NumPy, which --help does not need

    target = output_path(arguments.output)
    for source in (arguments.X, arguments.Y, arguments.bias):
        if source and target.exists() and os.path.exists(source) and target.samefile(source):
            raise ValueError(f"{arguments.output} is an input too; choose another output")

    kernel = _build_kernel(arguments)
    rows_are_sequences = arguments.kernel == "mlp"
    X = read_sequences(arguments.X, rows_are_sequences)
    Y = None if arguments.Y is None else read_sequences(arguments.Y, rows_are_sequences)
    kernel(
        X,
        Y,
        dtype=arguments.dtype,
        n_jobs=arguments.n_jobs,
        progress=not arguments.quiet,
        out=arguments.output,
    )


def _build_kernel(arguments: argparse.Namespace) -> Kernel:
    kernel_class = getattr(rfkernels, KERNELS[arguments.kernel])
    parameters = _given(arguments, "bias", "weight_variance", "offset", "query")
    for name in parameters:
        if name not in inspect.signature(kernel_class).parameters:
            raise ValueError(f"{_flag(name)} does not apply to --kernel {arguments.kernel}")
    if arguments.bias is not None:
        parameters["bias"] = _read_bias(arguments.bias)
    kernel: Kernel = kernel_class(**parameters)

    sampling = _given(arguments, "seed", "head_dim")
    if arguments.width is not None:
        if "head_dim" in sampling and arguments.kernel == "mlp":
            raise ValueError("--head-dim does not apply to --kernel mlp")
        return kernel.finite(arguments.width, **sampling)
    if sampling:
        raise ValueError(f"{_flag(next(iter(sampling)))} needs --width")
    return kernel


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

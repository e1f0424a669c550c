"""``rfkernels gram``: token files in, a Gram matrix out."""

from __future__ import annotations

import argparse
import inspect
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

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
  rfkernels gram train.npy -o gram.npy --width 1000 --seed 3
  rfkernels gram train.npy -o gram.npy --kernel smooth --activation silu --ntk
  rfkernels gram train.npz -o gram.npy --kernel transformer --depth 4 --causal"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options. Those left out stay None, so the library's own defaults apply."""
    parser.add_argument("X", help="the sequences of the rows")
    parser.add_argument("Y", nargs="?", help="the sequences of the columns (default: X)")
    parser.add_argument("-o", "--output", required=True, metavar="PATH", help="the file to write")

    option = parser.add_argument_group("kernel").add_argument
    option("--kernel", choices=catalogue.NAMED, default="attention", help="default: %(default)s")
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
    option("--per-token", action="store_true", help="a row and a column for each token")
    option("--ntk", action="store_true", help="the neural tangent kernel of the same network")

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

    option = parser.add_argument_group("running").add_argument
    option("--dtype", choices=("float64", "float32"), default="float64", help="default: float64")
    option("--n-jobs", type=int, metavar="N", help="threads (default: what the process may use)")
    option("-q", "--quiet", action="store_true", help="write no progress to standard error")


def run(arguments: argparse.Namespace) -> None:
    """Check what is cheap to check, then read the input and write the matrix."""
    # These load NumPy, which --help does not need.
    from rfkernels._base.per_token import PerToken
    from rfkernels._cli.inputs import read_tokens
    from rfkernels._kernels.base import takes_tables, takes_tokens

    target = output_path(arguments.output)
    for source in (arguments.X, arguments.Y, arguments.bias):
        if source and target.exists() and os.path.exists(source) and target.samefile(source):
            raise ValueError(f"{arguments.output} is an input too; choose another output")

    kernel = _build_kernel(arguments)
    if arguments.per_token and not takes_tokens(kernel):
        raise ValueError("--per-token needs --query all or --kernel transformer")
    if arguments.per_token and arguments.pooling:
        raise ValueError("--pooling does not apply with --per-token")

    def read(path: str) -> object:
        sequences = read_tokens(path, takes_tables(kernel))
        return PerToken(sequences) if arguments.per_token else sequences

    X, Y = read(arguments.X), None if arguments.Y is None else read(arguments.Y)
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

    kind = catalogue.resolve(catalogue.NAMED[arguments.kernel])
    parameters = _given(
        arguments,
        *("bias", "weight_variance", "offset", "query", "activation", "tol", "gamma", "causal"),
        *("depth", "attention", "score_scale", "attention_gain", "mlp_gain", "pooling"),
    )
    sampling = _given(arguments, "width", "seed", "head_dim", "heads")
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

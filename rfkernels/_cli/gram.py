"""``rfkernels gram``: token files in, a Gram matrix out."""

import argparse

from rfkernels._cli.inputs import add_table_options, check_output, naming_sequences, read_input
from rfkernels._cli.kernels import add_kernel_options, build_kernel

SUMMARY = "write the Gram matrix of token sequences to a .npy file"

DESCRIPTION = """\
Write the Gram matrix of X, or of X against Y, to a .npy file.

X and Y are tables with a row for each token (CSV, Parquet), or files of arrays
(.npy, .npz, .safetensors). The output appears only when it is whole. To resume
a stopped run, give the same command again."""

EXAMPLES = """\
examples:
  rfkernels gram train.npy -o gram.npy
  rfkernels gram molecules.csv --by molecule --label active -o gram.npy
  rfkernels gram test.npz train.npz -o test-by-train.npy --kernel biased --bias 4
  rfkernels gram train.npz -o gram.npy --query mean --offset 0 --dtype float32
  rfkernels gram train.npy -o gram.npy --width 1000 --seed 3
  rfkernels gram train.npy -o gram.npy --kernel smooth --activation silu --ntk
  rfkernels gram train.npz -o gram.npy --kernel transformer --depth 4 --causal"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("X", help="the sequences of the rows")
    parser.add_argument("Y", nargs="?", help="the sequences of the columns (default: X)")
    parser.add_argument("-o", "--output", required=True, metavar="PATH", help="the file to write")
    parser.add_argument("--per-token", action="store_true", help="a row and column for each token")
    add_table_options(parser, label_help="the column of labels, which is then no feature")
    add_kernel_options(parser, default="attention")

    option = parser.add_argument_group("running").add_argument
    option("--dtype", choices=("float64", "float32"), default="float64", help="default: float64")
    option("--n-jobs", type=int, metavar="N", help="threads (default: what the process may use)")
    option("-q", "--quiet", action="store_true", help="write no progress to standard error")


def run(arguments: argparse.Namespace) -> None:
    """Check what is cheap to check, then read the input and write the matrix."""
    # These load NumPy, which --help does not need.
    from rfkernels._base.samples import PerToken
    from rfkernels._base.sequences import column_names
    from rfkernels._kernels.base import takes_tables, takes_tokens

    check_output(arguments.output, arguments.X, arguments.Y, arguments.bias)
    kernel = build_kernel(arguments)
    if arguments.per_token and not takes_tokens(kernel):
        raise ValueError("--per-token needs --query all or --kernel transformer")
    if arguments.per_token and arguments.pooling:
        raise ValueError("--pooling does not apply with --per-token")

    data = {"X": read_input(arguments.X, arguments, takes_tables(kernel))}
    if arguments.Y is not None:
        columns = column_names(data["X"].X)
        data["Y"] = read_input(arguments.Y, arguments, takes_tables(kernel), known_columns=columns)
    with naming_sequences(**data):
        kernel(
            *(PerToken(each.X) if arguments.per_token else each.X for each in data.values()),
            dtype=arguments.dtype,
            n_jobs=arguments.n_jobs,
            progress=not arguments.quiet,
            out=arguments.output,
        )

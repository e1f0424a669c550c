"""The ``rfkernels`` command: its options, and how it reports failure.

Each subcommand is the `run` of the module of its name, which is imported only to run it. So
``--help`` waits for neither NumPy nor scikit-learn.
"""

import argparse
import importlib
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from rfkernels import __version__
from rfkernels._base.messages import in_shell
from rfkernels._kernels import NAMED

FAILED = 1
MISUSED = 2
INTERRUPTED = 130  # what a shell reports for a command ended by Ctrl-C

_MAIN = """\
Exact infinite-width attention kernels.

examples:
  rfkernels demo
  rfkernels fit molecules.csv --by molecule --label active -o model.npz
  rfkernels predict model.npz new.csv --by molecule -o predictions.csv
  rfkernels gram tokens.npy -o gram.npy"""

_DEMO = "Classify scikit-learn's bundled digits with seven kernels. Downloads nothing."

_FIT = """\
Scale the features, choose a kernel and a ridge, and save the fitted model.

DATA is a table (CSV, .xlsx, JSON Lines, Parquet), FASTA, .ts, ARFF, or arrays
(.npz, .safetensors). It holds the labels too.

examples:
  rfkernels fit molecules.csv --by molecule --label active -o model.npz
  rfkernels fit sensor.csv --window 50 --order time --label state -o model.npz
  rfkernels fit embeddings.npz -o model.npz --kernel biased --query mean
  rfkernels fit ratings.parquet --by review --label stars --task regression -o model.npz"""

_PREDICT = """\
Write a header, and then a row for each sequence: its id and its prediction.

MODEL is what 'rfkernels fit' or rk.save wrote. A table is read with the columns,
order, window and query rows of the fit.

examples:
  rfkernels predict model.npz new.csv --by molecule -o predictions.csv
  rfkernels predict model.npz new.csv --by molecule --probabilities -o predictions.xlsx
  rfkernels predict model.npz test.parquet --by review --label stars --std"""

_GRAM = """\
Write the Gram matrix of X, or of X against Y, to a .npy file.

X and Y are files such as 'rfkernels fit' reads. The output appears only when it
is whole. To resume a stopped run, give the same command again.

examples:
  rfkernels gram train.npy -o gram.npy
  rfkernels gram molecules.csv --by molecule --label active -o gram.npy
  rfkernels gram test.npz train.npz -o test-by-train.npy --kernel biased --bias 4
  rfkernels gram train.npz -o gram.npy --query mean --width 1000 --dtype float32
  rfkernels gram train.npy -o gram.npy --kernel smooth --activation silu --ntk
  rfkernels gram train.npz -o gram.npy --kernel transformer --depth 4 --causal"""


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    arguments = _build_parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _report(
                f"warning: {in_shell(message)}"
            )
            _run(arguments)
    except KeyboardInterrupt:
        _report("interrupted")
        return INTERRUPTED
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else in_shell(error)
        _report(f"error: {cause}")
        return FAILED
    except (ValueError, MemoryError, ImportError, RuntimeError) as error:
        _report(f"error: {str(in_shell(error)) or type(error).__name__}")
        return FAILED
    return 0


def _run(arguments: argparse.Namespace) -> None:
    if arguments.command == "demo":
        from rfkernels._cli.demo import run

        run(arguments.plot)
    else:
        importlib.import_module(f"{__name__}.{arguments.command}").run(arguments)


def _report(message: str) -> None:
    # A message may quote a damaged file: keep it to one line and free of control characters.
    printable = "".join(character if character.isprintable() else " " for character in message)
    print("rfkernels:", *printable.split(), file=sys.stderr)


class _Parser(argparse.ArgumentParser):
    def __init__(self, text: str, **settings: Any) -> None:
        """The examples that end `text` are shown after the options."""
        about, heading, examples = text.partition("examples:")
        settings |= {"formatter_class": argparse.RawDescriptionHelpFormatter, "allow_abbrev": False}
        super().__init__(description=about, epilog=heading + examples, **settings)

    def error(self, message: str) -> NoReturn:
        """Say what is wrong in one line, where argparse would add the whole usage."""
        _report(f"error: {message} (see '{self.prog} --help')")
        sys.exit(MISUSED)


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(_MAIN, prog="rfkernels")
    commands: Any = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND")
    commands.required, add = True, commands.add_parser
    _add_demo(add("demo", text=_DEMO, help="classify handwritten digits with seven kernels"))
    _add_fit(add("fit", text=_FIT, help="fit a model to labelled sequences, and save it"))
    _add_predict(add("predict", text=_PREDICT, help="predict with a saved model"))
    _add_gram(add("gram", text=_GRAM, help="write a Gram matrix to a .npy file"))
    for name in ("fit", "predict", "gram"):
        about = "threads (default: what the process may use)"
        commands.choices[name].add_argument("--n-jobs", type=int, metavar="N", help=about)
    for each in (parser, *commands.choices.values()):
        each.add_argument("--version", action="version", version=f"rfkernels {__version__}")
    return parser


def _add_demo(parser: argparse.ArgumentParser) -> None:
    about = "where to save the plot, if Matplotlib is installed (default: %(default)s)"
    parser.add_argument("--plot", metavar="PATH", default="rfkernels-demo.png", help=about)


def _add_fit(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="the sequences and their labels")
    parser.add_argument("-o", "--output", required=True, metavar="PATH", help="the file to write")
    _add_table_options(parser, label_help="the column of labels")

    option = parser.add_argument_group("model").add_argument
    option("--task", choices=("classification", "regression"), help="default: as the labels look")
    option("--alpha", type=float, help="the ridge (default: that with the least estimated error)")
    option("--solver", choices=("auto", "direct", "cg", "nystrom"), default="auto")
    option("--groups", metavar="COLUMN", help="sequences to hold out together, as of one person")
    option("--class-weight", nargs="+", metavar="CLASS=W", help="or the word balanced")
    option("--no-scale", action="store_true", help="take the features as they are")
    _add_kernel_options(parser, default="auto")

    option = parser.add_argument
    option("-q", "--quiet", action="store_true", help="print no report")


def _add_predict(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("model", metavar="MODEL", help="the model file")
    option("data", metavar="DATA", help="the sequences")
    option("-o", "--output", metavar="PATH", help=".csv, .tsv or .xlsx (default: standard output)")
    option("--std", action="store_true", help="add the standard deviation of a regression")
    option("--probabilities", action="store_true", help="add the probability of each class")
    _add_table_options(parser, label_help="the column of true labels, to report the error on")


def _add_gram(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("X", help="the sequences of the rows")
    parser.add_argument("Y", nargs="?", help="the sequences of the columns (default: X)")
    parser.add_argument("-o", "--output", required=True, metavar="PATH", help="the file to write")
    parser.add_argument("--per-token", action="store_true", help="a row and column for each token")
    _add_table_options(parser, label_help="the column of labels, which is then no feature")
    _add_kernel_options(parser, default="attention")

    option = parser.add_argument
    option("--dtype", choices=("float64", "float32"), default="float64", help="default: float64")
    option("-q", "--quiet", action="store_true", help="write no progress to standard error")


def _add_table_options(parser: argparse.ArgumentParser, label_help: str) -> None:
    about = "Columns go by name, or by number from 0. Dialects are detected where a file tells."
    option = parser.add_argument_group("tables", about).add_argument
    option("--by", action="append", metavar="COLUMN", help="a sequence's id; repeat for several")
    option("--label", metavar="COLUMN", help=label_help)
    about = "the features, such as x,y,z or f1..f9 or 2-167 (default: the columns of numbers)"
    option("--columns", nargs="+", action="extend", metavar="COLUMN", help=about)
    option("--order", metavar="COLUMNS", help="to sort rows by (default: a clear time or step)")
    option("--no-order", dest="order", action="store_const", const=False, help="keep their order")
    option("--window", type=int, metavar="ROWS", help="cut windows, labelled by their last row")
    option("--query-rows", metavar="COLUMN", help="1 or true at queries; the other rows are keys")
    option("--dayfirst", action=argparse.BooleanOptionalAction, help="whether days precede months")
    about = "whether a row names the columns"
    option("--header", action=argparse.BooleanOptionalAction, help=about)
    option("--delimiter", metavar="CHARACTER", help="between cells; or the word tab or space")
    option("--decimal", metavar="MARK", help="a point or a comma")
    option("--encoding", metavar="NAME", help="such as cp1250 or shift_jis")


def _add_kernel_options(parser: argparse.ArgumentParser, default: str) -> None:
    """Declare the options. Those left out stay None, so the library's own defaults apply."""
    option = parser.add_argument_group("kernel").add_argument
    kernels = list(dict.fromkeys([default, *NAMED]))
    option("--kernel", choices=kernels, default=default, help="default: %(default)s")
    about = "a number, or a .npy file with a matrix (default: 1 for biased, else 0)"
    option("--bias", metavar="NUMBER|FILE", help=about)
    option("--weight-variance", type=float, metavar="V", help="default: 0.25")
    option("--offset", type=float, metavar="C", help="appended to every token (default: 1)")
    option("--query", choices=("first", "last", "mean", "all"), help="default: first")
    about = "for smooth: gelu (default), erf, sigmoid, silu, tanh or identity"
    option("--activation", metavar="NAME", help=about)
    option("--tol", type=float, help="for smooth: the error of its series (default: 1e-12)")
    option("--gamma", type=float, help="for set: in exp(-gamma |s - t|^2) (default: 1)")
    option("--causal", action="store_true", default=None, help="no token sees a later one")
    about = "the neural tangent kernel of the same network"
    option("--ntk", action="store_true", default=None, help=about)

    option = parser.add_argument_group("transformer").add_argument
    option("--depth", type=int, metavar="L", help="the number of blocks (default: 1)")
    scores = "relu", "exp", "identity", "softmax", "standard"
    option(
        "--attention", choices=scores, help="default: relu; softmax ties the keys to the queries"
    )
    option("--score-scale", type=float, metavar="BETA", help="default: 1")
    option("--attention-gain", type=float, metavar="A", help="default: 1")
    option("--mlp-gain", type=float, metavar="B", help="default: 1")
    option("--pooling", choices=("mean", "first", "last"), help="default: mean")

    option = parser.add_argument_group("finite width").add_argument
    option("--width", type=int, metavar="M", help="sample M heads (default: exact; softmax 4096)")
    option("--seed", type=int, help="which heads to sample (default: 0)")
    option("--head-dim", type=int, metavar="R", help="separate query and key matrices of rank R")
    about = "for a transformer, whose --width is its stream's"
    option("--heads", type=int, metavar="H", help=about)

"""``rfkernels gram``: token files in, a Gram matrix out."""

import argparse

from rfkernels._base.samples import PerToken
from rfkernels._cli.inputs import build_kernel, check_output, naming_sequences, read_input
from rfkernels.exceptions import ParameterError


def run(arguments: argparse.Namespace) -> None:
    check_output(arguments.output, arguments.X, arguments.Y, arguments.bias)
    kernel = build_kernel(arguments)
    if arguments.per_token and not kernel.traits.per_token:
        raise ParameterError("--per-token needs --query all or --kernel transformer")
    if arguments.per_token and arguments.pooling:
        raise ParameterError("--pooling does not apply with --per-token")

    data = {"X": read_input(arguments.X, arguments, flat=kernel.traits.flat)}
    if arguments.Y is not None:
        data["Y"] = read_input(arguments.Y, arguments, flat=kernel.traits.flat, **data["X"].recipe)
    with naming_sequences(**data):
        kernel(
            *(PerToken(each.X) if arguments.per_token else each.X for each in data.values()),
            dtype=arguments.dtype,
            n_jobs=arguments.n_jobs,
            progress=not arguments.quiet,
            out=arguments.output,
        )

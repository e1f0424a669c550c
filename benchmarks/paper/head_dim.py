"""How a layer with separate query and key matrices (the paper's footnote 3) nears the kernel."""

from collections.abc import Iterator
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure

import rfkernels as rk

from .scales import Scale
from .table import Row, Table

HEAD_DIMS = (1, 2, 4, 8, 16, 32, 64)
SHOWN = (1, 4, 16)
FULL = "full"  # One Gaussian matrix a head.


def run(table: Table, scale: Scale) -> dict[str, Figure]:
    def measure(head_dim: int | str) -> Iterator[Row]:
        X = rk.datasets.sphere_sequences(32, n_keys=16, d=16)
        result = rk.convergence(
            rk.AttentionKernel(),
            X,
            scale.head_widths,
            head_dim=None if head_dim == FULL else head_dim,
        )
        for width, *errors in zip(
            result.widths, result.errors, result.expected_errors, strict=True
        ):
            yield {"width": width, "error": errors[0], "expected_error": errors[1]}

    for head_dim in (*HEAD_DIMS, FULL):
        table.fill(measure, head_dim=head_dim)
    return {"head-dim": draw(table)}


def draw(table: Table) -> Figure:
    def read(head_dim: int | str) -> SimpleNamespace:
        rows = table.where(head_dim=head_dim)
        names = ("width", "error", "expected_error")
        return SimpleNamespace(
            **{f"{name}s": np.array([row[name] for row in rows]) for name in names}
        )

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8))
    for head_dim in SHOWN:
        rk.plot.convergence(read(head_dim), label=f"head_dim = {head_dim}", ax=left)
    full = read(FULL)
    rk.plot.convergence(full, label="one full matrix", ax=left)
    left.set_ylim(bottom=left.get_ylim()[0] / 2)  # Room for the legend.
    left.legend(loc="lower left", fontsize=8)

    errors = np.array([read(head_dim).errors[-1] for head_dim in HEAD_DIMS])
    right.loglog(HEAD_DIMS, errors, "o-", color="#0072B2", label="measured")
    right.plot(HEAD_DIMS, errors[0] / HEAD_DIMS, ":", color="grey", label="slope −1")
    right.axhline(full.expected_errors[-1], color="black", ls="--", label="sampling error alone")
    right.set_xticks(HEAD_DIMS, HEAD_DIMS)
    right.set_xticks([], minor=True)
    right.set(xlabel="head_dim", ylabel=f"relative error at M = {full.widths[-1]:,}")
    right.grid(True, color="0.9")
    right.legend()
    return figure

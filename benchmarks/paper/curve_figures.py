"""Draw Figures 2 to 5, and sum them up in Markdown, from the table of learning curves."""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

import rfkernels as rk

from . import curves
from .curves import FIGURES, KERNELS, MODELS, PANELS, PREDICTED
from .scales import Scale
from .table import Table, mean_and_error

Panel = tuple[str, int, int]

COMPARISONS = [
    ("BRFA", "RFA"),
    ("RFMLP", "RFA"),
    ("exact BRFA", "exact RFA"),
    ("exact RFMLP", "exact RFA"),
    (PREDICTED, "exact RFA"),
]


def run(table: Table, scale: Scale) -> dict[str, Figure]:
    curves.measure(table, scale)
    table.path.with_name("summary.md").write_text(summarise(table), encoding="utf-8")
    return {f"figure{number}": draw(table, panels) for number, panels in FIGURES.items()}


def read(table: Table, panel: Panel, model: str, column: str = "error") -> tuple[np.ndarray, ...]:
    target, d, n_keys = panel
    return table.repeats(column, "n", target=target, d=d, n_keys=n_keys, model=model)


def draw(table: Table, panels: list[Panel]) -> Figure:
    figure, axes = plt.subplots(1, len(panels), figsize=(12, 4))
    for ax, panel in zip(axes, panels, strict=True):
        for name in KERNELS:
            rk.plot.learning_curves(*read(table, panel, name), label=name, ax=ax)
            exact = {"color": ax.lines[-1].get_color(), "linestyle": "--", "marker": "None"}
            name = f"exact {name}"
            rk.plot.learning_curves(*read(table, panel, name), label=name, ax=ax, **exact)
        sizes, errors = read(table, panel, PREDICTED)
        dotted = {"color": "black", "linestyle": ":", "marker": "None"}
        rk.plot.learning_curves(sizes, errors.mean(axis=0), label=PREDICTED, ax=ax, **dotted)

        target, d, n_keys = panel
        ax.set_title(f"$f_{{{target[1:].replace('_', ',')}}}$,  d = {d},  N = {n_keys}")
        ax.set_xticks(sizes[::2], sizes[::2])
        ax.set_xticks([], minor=True)
        low, high = ax.get_ylim()
        ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high > 8 * low else range(1, 10)))
        ax.yaxis.set_major_formatter("{x:g}")
        ax.yaxis.set_minor_formatter(NullFormatter())
        ax.get_legend().remove()
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=7)
    return figure


def summarise(table: Table) -> str:
    sizes = sorted(table.distinct("n"))

    def errors(panel: Panel, model: str, column: str = "error") -> np.ndarray:
        return read(table, panel, model, column)[1]

    sections = [
        _section(
            f"Test error at n = {sizes[-1]:,}, with the ridge chosen on the test set",
            [*MODELS, PREDICTED],
            [[errors(panel, model)[:, -1] for model in [*MODELS, PREDICTED]] for panel in PANELS],
        ),
        _section(
            f"Test error at n = {sizes[-1]:,}, with the ridge chosen by leave-one-out",
            MODELS,
            [[errors(p, model, "loo_ridge_error")[:, -1] for model in MODELS] for p in PANELS],
        ),
    ]
    for first, second in COMPARISONS:
        gaps = [list((errors(p, first) - errors(p, second)).T) for p in PANELS]
        title = f"Test error of {first} minus that of {second}, paired by repeat"
        sections.append(_section(title, [f"n = {n:,}" for n in sizes], gaps))

    lines = ["## Extra test error from choosing the ridge by leave-one-out\n"]
    lines += ["| n | Median | 90th percentile | Worst |", "| --- | --- | --- | --- |"]
    extra = np.concatenate(
        [errors(p, m, "loo_ridge_error") / errors(p, m) - 1 for p in PANELS for m in MODELS]
    )
    for n, shares in zip(sizes, np.quantile(extra, [0.5, 0.9, 1], axis=0).T, strict=True):
        lines.append(f"| {n:,} | {' | '.join(f'{share:.1%}' for share in shares)} |")
    heading = "# Learning curves\n\nMeans over repeats, with their standard errors."
    return "\n\n".join([heading, *sections, "\n".join(lines)]) + "\n"


def _section(title: str, columns: list[str], samples: list[list[np.ndarray]]) -> str:
    rows = [["Target", "d", "N", *columns], ["---"] * (3 + len(columns))]
    for (target, d, n_keys), cells in zip(PANELS, samples, strict=True):
        name = target.replace("_", ",").translate(str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉"))
        rows.append([name, str(d), str(n_keys), *map(_cell, cells)])
    return "\n".join([f"## {title}\n", *(f"| {' | '.join(row)} |" for row in rows)])


def _cell(repeats: np.ndarray) -> str:
    mean, error = mean_and_error(repeats)
    digits = 4 if abs(mean) < 0.05 else 3
    return f"{mean:z.{digits}f}" + (f" ± {error:.{digits}f}" if error > 1e-9 else "")

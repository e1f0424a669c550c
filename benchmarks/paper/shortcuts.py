"""What the two savings of Figures 2 to 5 cost: single precision, and one ridge a decade."""

import dataclasses
from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

from . import curves
from .scales import Scale
from .table import Row, Table

# As (d, model): every target with the smallest errors, and a badly conditioned matrix.
CASES = [(16, "exact RFA"), (8, "BRFA")]


def run(table: Table, scale: Scale) -> dict[str, Figure]:
    def measure(d: int, model: str) -> Iterator[Row]:
        def errors(scale: Scale, dtype: type = np.float32) -> np.ndarray:
            rows = curves.train(scale, 0, d, 16, model, dtype)
            return np.array([row["error"] for row in rows])

        finer = dataclasses.replace(scale, ridges=tuple(np.logspace(-4, 2, 19)))
        variants = {"float64": errors(scale, np.float64), "three ridges a decade": errors(finer)}
        published = errors(scale)
        for variant, changed in variants.items():
            change = np.abs(changed / published - 1)
            yield {
                "variant": variant,
                "median_change": np.median(change),
                "worst_change": change.max(),
            }

    for d, model in CASES:
        table.fill(measure, d=d, model=model)
    return {}

"""The excess risk of the constrained estimator against n and M, beside the rate of Theorem 2."""

from collections.abc import Iterator

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure

import rfkernels as rk

from .scales import Scale
from .table import Row, Table

D = N_KEYS = 4
DELTA = 0.5
# Half the width of the uniform label noise. With it |y| ≤ 1, as the theorem asks.
NOISES = (0.0, 0.25)
TARGET_SCALE = 0.75


def run(table: Table, scale: Scale) -> dict[str, Figure]:
    target = TARGET_SCALE * rk.targets.key_power(np.eye(D)[0], 2)
    complexity = rk.complexity(target, rk.AttentionKernel())
    most, widest = max(scale.risk_sizes), max(scale.risk_widths)

    def measure(repeat: int, noise: float) -> Iterator[Row]:
        X = rk.datasets.sphere_sequences(most + scale.n_test, N_KEYS, D, seed=repeat)
        truth = target(X)
        y = truth + np.random.default_rng([repeat, 1]).uniform(-noise, noise, len(X))
        cases = {(n, widest) for n in scale.risk_sizes} | {(most, M) for M in scale.risk_widths}
        for n, width in sorted(cases):
            finite = rk.AttentionKernel().finite(width, seed=repeat)
            # The theorem's bounds on the value vectors, with its constant C set to 1.
            model = rk.ConstrainedRegressor(finite, k1=complexity**0.5, k2=complexity / DELTA)
            misses = model.fit(X[:n], y[:n]).predict(X[most:]) - truth[most:]
            yield {"n": n, "width": width, "excess_risk": excess_risk(misses, noise)}

    for repeat in range(scale.repeats):
        for noise in NOISES:
            table.fill(measure, repeat=repeat, noise=noise)
    return {"excess-risk": draw(table, complexity)}


def excess_risk(misses: np.ndarray, noise: float) -> float:
    """The mean of E|miss − ε| − E|ε| for ε uniform on ±noise, integrated over ε exactly."""
    size = np.abs(misses)
    if noise == 0:
        return float(size.mean())
    return float(np.where(size < noise, size**2 / (2 * noise), size - noise / 2).mean())


def draw(table: Table, complexity: float) -> Figure:
    most, widest = max(table.distinct("n")), max(table.distinct("width"))
    figure, axes = plt.subplots(1, 2, figsize=(10, 4.2), sharey=True)
    sweeps = [("n", {"width": widest}), ("width", {"n": most})]
    for ax, (varied, fixed) in zip(axes, sweeps, strict=True):
        for noise in NOISES:
            x, risks = table.repeats("excess_risk", varied, noise=noise, **fixed)
            slope = np.polyfit(np.log(x), np.log(risks.mean(axis=0)), 1)[0]
            label = f"noise ±{noise:g}" if noise else "no noise"
            rk.plot.learning_curves(x, risks, label=f"{label}: slope {slope:.2f}", ax=ax)
        cases = [fixed | {varied: int(value)} for value in x]
        rates = [rk.bounds.excess_risk_rate(complexity, d=D, delta=DELTA, **case) for case in cases]
        ax.plot(x, rates, "--", color="black", label="Theorem 2, constant 1")
        ax.plot(x, 0.25 * np.sqrt(x[0] / x), ":", color="grey", label="slope −1/2")
        ax.set_xticks(x, x)
        ax.set_xticks([], minor=True)
        ax.legend(loc="center right", bbox_to_anchor=(1, 0.6), fontsize=9)
    axes[0].set(title=f"M = {widest:,}", ylabel="excess risk, absolute loss")
    axes[1].set(title=f"n = {most:,}", xlabel="width M", ylabel="")
    return figure

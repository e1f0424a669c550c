"""Time the kernels beside their peers, and print Markdown tables. Run it on an idle machine."""

import argparse
import importlib.util
from pathlib import Path

from . import baseline, crossover, footprint, gradients, network, transformer
from .cases import Bench

RACES = ("relu", "biased", "exp", "tangent", "smooth", "mlp", "features", "softmax")
TIMED = (*RACES, "tangent_costs", "approximation", "rates", "shapes", "predict", "self_attention")
TIMED += ("default_fit", "large_default_fit")
PARTS = (
    *TIMED,
    "transformer",
    "network",
    "gradients",
    "crossover",
    "start_up",
    "growth",
    "vocabulary",
)
KERNELS = (
    "AttentionKernel",
    "BiasedAttentionKernel",
    "ExpAttentionKernel",
    "SmoothAttentionKernel",
    "SoftmaxAttentionKernel",
    "TransformerKernel",
    "MLPKernel",
)
SHAPES = [(1000, 16, 16), (10_000, 16, 16), (1000, 160, 16), (1000, 16, 160), (2, 20_000, 4)]


def format_row(row):
    if row.must is None:
        return f"| {row.case} | {row.measured} | {row.ratio:.2f} | |"
    met = row.ratio <= row.must if row.is_cost else row.ratio >= row.must
    target = f"{'≤' if row.is_cost else '≥'} {row.must:g}{'' if met else ', **missed**'}"
    return f"| {row.case} | {row.measured} | {row.ratio:.3g} | {target} |"


def plot(rows, path):
    import matplotlib.pyplot as plt

    figure, ax = plt.subplots(figsize=(6.8, 0.3 * len(rows) + 0.9), layout="constrained")
    labels = [f"{row.case} (against {row.against})" for row in rows]
    bars = ax.barh(labels, [row.ratio for row in rows], color="#0072B2")
    ax.bar_label(bars, fmt="%.1f×", padding=3)
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set(xlabel="Speed-up over the fastest peer")
    ax.margins(x=0.12)
    ax.invert_yaxis()
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--output", type=Path, help="a folder for the plots")
    parser.add_argument("--tiny", action="store_true", help="only check that the cases run")
    parser.add_argument(
        "--neural-tangents", metavar="PYTHON", help="the interpreter of an environment that has it"
    )
    parser.add_argument("--baseline", metavar="COMMIT", help="time only whole jobs, beside this")
    parser.add_argument("--jobs", default="", metavar="TEXT", help="those whose names hold this")
    arguments = parser.parse_args()

    libraries = {"NumPy", "SciPy"}
    if arguments.baseline:
        arguments.only = ()
    elif not (arguments.tiny or {*arguments.only} <= {"start_up", "growth", "vocabulary"}):
        if not all(importlib.util.find_spec(module) for module in ("jax", "pykeops", "torch")):
            parser.error('the peers need JAX, KeOps and PyTorch: pip install ".[bench,plot]"')
        libraries |= {"JAX", "KeOps", "PyTorch"}
    bench = Bench(tiny=arguments.tiny, libraries=libraries)

    print("| Case | Measured | Ratio | Target |\n| --- | --- | --- | --- |")
    races = []
    parts = [getattr(bench, part)() for part in arguments.only if part in TIMED]
    if "transformer" in arguments.only:
        if arguments.neural_tangents:
            parts.append(transformer.against_neural_tangents(bench, arguments.neural_tangents))
        if "JAX" in libraries:
            parts.append(transformer.against_jax(bench))
        parts += [transformer.costs(bench), transformer.per_token(bench)]
    if "network" in arguments.only:
        if "JAX" in libraries:
            parts += [network.against_jax(bench), network.against_sampling(bench)]
        parts.append(network.costs(bench))
    if "gradients" in arguments.only:
        parts.append(gradients.races(bench))
    if arguments.baseline:
        parts.append(baseline.against_commit(bench, arguments.baseline, arguments.jobs))
    for part in parts:
        for row in part:
            print(format_row(row), flush=True)
            races += [row] if row.against else []
    if arguments.output:
        arguments.output.mkdir(parents=True, exist_ok=True)
    if arguments.output and races:
        plot(races, arguments.output / "speed.png")
    if "crossover" in arguments.only:
        ratios = crossover.measure(bench)
        print("", *crossover.table(ratios), sep="\n")
        if arguments.output:
            crossover.plot(ratios, arguments.output / "crossover.png")
    if "start_up" in arguments.only:
        print("", *footprint.start_up(KERNELS[-1:] if arguments.tiny else KERNELS), sep="\n")
    if "growth" in arguments.only:
        print("", *footprint.growth([(9, 4, 3)] if arguments.tiny else SHAPES), sep="\n")
    if "network" in arguments.only:
        shapes = [(2, 19, 3)] if arguments.tiny else [(4, 1023, 16)]
        kernel = 'rk.TransformerKernel(2, attention="standard", score_scale=0.31, causal=True)'
        print("", *footprint.growth(shapes, kernel), sep="\n")
    if "gradients" in arguments.only:
        print("", *footprint.of_gradients(9 if arguments.tiny else 4096), sep="\n")
    if "vocabulary" in arguments.only:
        shape = (9, 4, 3, 20) if arguments.tiny else (2000, 63, 768, 50_257)
        print("", *footprint.growth([shape]), sep="\n")


main()

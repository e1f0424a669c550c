"""Draw the norm that attention needs with and without a bias, for one key.

python benchmarks/bias_norms.py docs/figures/bias-norms.png
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np

import rfkernels as rk
from rfkernels import targets

ERROR = 0.1
COLOURS = "#0072B2", "#D55E00", "#009E73", "#000000"
STYLES = [{"color": c, "marker": m, "markersize": 4} for c, m in zip(COLOURS, "os^D", strict=True)]


def cubic(d):
    return targets.correlation_power(3, beta=np.eye(1, d)[0])


def squared_norm(f, bias, error=ERROR):
    return rk.rkhs_norm(f, rk.BiasedAttentionKernel(bias), error=error) ** 2


def against_dimension(ax, dimensions):
    for bias, style in zip((0, 1, 4), STYLES, strict=False):
        norms = [squared_norm(cubic(d), bias) for d in dimensions]
        ax.loglog(dimensions, norms, label=f"bias {bias}", **style)
    for bias, order, style in ((0, None, STYLES[0]), (1, 1, STYLES[1])):
        kernel = rk.BiasedAttentionKernel(bias)
        bounds = [rk.complexity(cubic(d), kernel, order=order) for d in dimensions]
        ax.loglog(dimensions, bounds, "--", color=style["color"], label=f"B, bias {bias}")
    ax.set(title="⟨x₀, x₁⟩³⟨β, x₁⟩", xlabel="dimension d", ylabel="squared norm", ylim=(0.1, 1e19))
    ax.legend(fontsize="small", ncols=2, loc="upper left")


def against_bias(ax, biases):
    for d, style in zip((8, 16, 32, 64), STYLES, strict=True):
        norms = [squared_norm(cubic(d), bias) for bias in biases]
        ax.semilogy(biases, norms, label=f"d = {d}", **style)
    ax.set(title="⟨x₀, x₁⟩³⟨β, x₁⟩", xlabel="bias", ylabel="squared norm")
    ax.legend(fontsize="small", ncols=2)


def other_targets(ax, biases, d=16):
    beta = np.eye(d)[0]
    cases = {
        "⟨β, x₁⟩²": targets.key_power(beta, 2),
        "⟨β, x₀⟩²": targets.query_power(beta, 2),
        "⟨x₀, x₁⟩²": targets.correlation_power(2, d=d),
    }
    for (name, f), style in zip(cases.items(), STYLES, strict=False):
        ratios = [squared_norm(f, bias) / squared_norm(f, 0) for bias in biases]
        ax.semilogy(biases, ratios, label=name, **style)
    ax.set(title=f"Other targets, d = {d}", xlabel="bias", ylabel="squared norm ÷ that of bias 0")
    ax.axhline(1, color="grey", linewidth=1)
    ax.legend(fontsize="small")


def against_error(ax, errors):
    for d, style in zip((8, 16, 32), STYLES, strict=False):
        ratios = [
            squared_norm(cubic(d), 4, each) / squared_norm(cubic(d), 0, each) for each in errors
        ]
        ax.loglog(errors, ratios, label=f"d = {d}", **style)
    ax.set(title="⟨x₀, x₁⟩³⟨β, x₁⟩, bias 4", xlabel="error", ylabel="squared norm ÷ that of bias 0")
    ax.axhline(1, color="grey", linewidth=1)
    ax.invert_xaxis()
    ax.legend(fontsize="small")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", help="the picture to write")
    parser.add_argument("--tiny", action="store_true", help="draw only a few points")
    arguments = parser.parse_args()
    points = slice(2, 4) if arguments.tiny else slice(None)
    biases = np.arange(0, 6.1, 0.5)[points]
    figure, axes = plt.subplots(2, 2, figsize=(8, 6.5), layout="constrained")
    against_dimension(axes[0, 0], [4, 6, 8, 12, 16, 32, 64, 128, 256, 512, 1024][points])
    against_bias(axes[0, 1], biases)
    other_targets(axes[1, 0], biases)
    against_error(axes[1, 1], np.geomspace(0.9, 0.005, 24)[points])
    for ax in axes.flat:
        ax.grid(True, color="0.9")
    figure.savefig(arguments.output, dpi=110)


if __name__ == "__main__":
    main()

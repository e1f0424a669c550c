"""How alike do a transformer's tokens become with depth, at initialisation?

The kernel between two tokens is the correlation of their representations. This plots its mean for
tokens of one sequence, and for tokens of two. It needs Matplotlib, as in the extra "plot".

    python examples/token_correlation.py
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np

import rfkernels as rk

KERNELS = {
    "Softmax": {"attention": "softmax"},
    "Softmax, score_scale=8": {"attention": "softmax", "score_scale": 8},
    "ReLU": {"attention": "relu"},
    "Exp": {"attention": "exp"},
    "Identity": {"attention": "identity"},
    "No attention": {"attention_gain": 0},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--depths", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32, 64, 128])
    parser.add_argument("--causal", action="store_true")
    parser.add_argument("--output", default="token-correlation.png")
    arguments = parser.parse_args()

    # Of the size that the branches have, and all but uncorrelated at the start.
    tokens = rk.PerToken(rk.datasets.sphere_sequences(32, n_keys=15, d=32))
    together = tokens.groups[:, None] == tokens.groups
    pairs = {
        "one sequence": together & ~np.eye(len(tokens), dtype=bool),
        "two sequences": ~together,
    }

    figure, axes = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    print(f"{'Depth':38}", *(f"{depth:5}" for depth in arguments.depths))
    for name, settings in KERNELS.items():
        grams = [
            rk.TransformerKernel(depth, offset=0, causal=arguments.causal, **settings)(tokens)
            for depth in arguments.depths
        ]
        for ax, (title, chosen) in zip(axes, pairs.items(), strict=True):
            means = [gram[chosen].mean() for gram in grams]
            print(f"{name + ', ' + title:38}", *(f"{mean:5.2f}" for mean in means))
            ax.semilogx(arguments.depths, means, "o-", base=2, label=name, markersize=3)
            ax.set(title=f"Tokens of {title}", xlabel="Depth")
            ax.spines[["top", "right"]].set_visible(False)
    axes[0].set(ylabel="Mean correlation")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right", frameon=False)
    figure.savefig(arguments.output, dpi=110)


if __name__ == "__main__":
    main()

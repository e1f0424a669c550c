"""How alike do the tokens of GPT-2, BERT and Llama become with depth, at initialisation?

This plots the mean correlation between the hidden states of two tokens: the kernel's as a curve,
and that of real, newly drawn networks as points. It needs Matplotlib, torch and transformers, and
downloads nothing.

    python examples/token_correlation.py
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import torch
from transformers import AutoModel, BertConfig, GPT2Config, LlamaConfig

import rfkernels as rk

IDS = np.arange(1, 129).reshape(8, 16)  # No symbol repeats.
TOGETHER = np.kron(np.eye(8), np.ones((16, 16))) == 1
PAIRS = {"one sequence": TOGETHER & ~np.eye(IDS.size, dtype=bool), "two sequences": ~TOGETHER}


def configs(depth):
    """All have the width of GPT-2 small and BERT base. The vocabulary's size has no effect."""
    common = {"num_hidden_layers": depth, "vocab_size": 256, "bos_token_id": 1, "eos_token_id": 2}
    llama = {"hidden_size": 768, "intermediate_size": 2048, "num_attention_heads": 12}
    return {
        "GPT-2": GPT2Config(**common),
        "BERT": BertConfig(**common),
        "Llama": LlamaConfig(**common, **llama),
    }


def mean_correlations(grams):
    """From a Gram matrix for each depth to an array of shape (kinds of pairs, depths)."""
    sizes = np.sqrt(np.diagonal(grams, axis1=1, axis2=2))
    correlations = grams / sizes[:, :, None] / sizes[:, None]
    return np.array([correlations[:, chosen].mean(axis=1) for chosen in PAIRS.values()])


def predicted(config):
    grams = rk.from_torch(config).by_layer(rk.PerToken(rk.Tokens(IDS)))
    # A block is two layers. BERT's has two norms as well, and one comes before the first.
    return mean_correlations(grams[1::4] if config.model_type == "bert" else grams[::2])


@torch.no_grad()
def measured(config):
    output = AutoModel.from_config(config).eval()(torch.tensor(IDS), output_hidden_states=True)
    states = torch.stack(output.hidden_states).flatten(1, 2)
    return mean_correlations((states @ states.mT).numpy())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--depth", type=int, default=12)
    parser.add_argument("--draws", type=int, default=8, help="networks of each kind, at least 2")
    parser.add_argument("--output", default="token-correlation.png")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    depths = np.arange(arguments.depth + 1)
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    print(f"{'Blocks':32}", *(f"{depth:6}" for depth in depths))
    for name, config in configs(arguments.depth).items():
        curves = predicted(config)
        draws = np.array([measured(config) for _ in range(arguments.draws)])
        means, errors = draws.mean(axis=0), draws.std(axis=0, ddof=1) / len(draws) ** 0.5
        for ax, pairs, curve, mean, error in zip(axes, PAIRS, curves, means, errors, strict=True):
            for source, values in (("kernel", curve), ("networks", mean)):
                print(f"{f'{name}, {pairs}, {source}':32}", *(f"{each:6.3f}" for each in values))
            (line,) = ax.plot(depths, curve, label=name)
            ax.errorbar(depths, mean, 2 * error, fmt="o", markersize=3.5, color=line.get_color())
            ax.set(title=f"Tokens of {pairs}", xlabel="Blocks")
            ax.spines[["top", "right"]].set_visible(False)
    axes[0].set(ylabel="Mean correlation")
    title = "Curves: kernel\nPoints: networks"
    handles = axes[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside right", frameon=False, title=title, alignment="left")
    figure.savefig(arguments.output, dpi=110)


if __name__ == "__main__":
    main()

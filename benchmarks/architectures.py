"""How closely do the kernels of `from_torch` match real networks at initialisation?

Each network is drawn many times and run on 4 sequences of 16 tokens. Its Gram matrix holds the mean
products of the last hidden states' coordinates, and has a diagonal of 1. Every figure is a root
mean square over the entries off that diagonal. It needs torch and transformers.

    python benchmarks/architectures.py
"""

import argparse
import copy

import numpy as np
import torch
from torch import nn
from transformers import AutoModel, BertConfig, GPT2Config, LlamaConfig

import rfkernels as rk

RNG = np.random.default_rng(0)
IDS = RNG.integers(1, 33, size=(4, 16))  # So few symbols that they repeat, as in text.
VECTORS = RNG.normal(size=(33, 512))[IDS]
LLAMA = LlamaConfig(
    hidden_size=1024,
    intermediate_size=2816,
    num_hidden_layers=8,
    num_attention_heads=16,
    num_key_value_heads=4,
)


def encoder(norm_first):
    """The default sizes of nn.Transformer, with layers drawn independently."""
    layers = [
        nn.TransformerEncoderLayer(512, 8, batch_first=True, norm_first=norm_first)
        for _ in range(6)
    ]
    module = nn.TransformerEncoder(layers[0], 6, nn.LayerNorm(512) if norm_first else None, False)
    module.layers = nn.ModuleList(layers)
    return module


NETWORKS = {
    "GPT-2 small": lambda: AutoModel.from_config(GPT2Config()),
    "BERT base": lambda: AutoModel.from_config(BertConfig()),
    "Llama, 8 blocks of width 1,024": lambda: AutoModel.from_config(LLAMA),
    "`nn.TransformerEncoder`, post-norm": lambda: encoder(False),
    "`nn.TransformerEncoder`, pre-norm": lambda: encoder(True),
}


def takes_vectors(model):
    return isinstance(model, nn.TransformerEncoder)


@torch.no_grad()
def gram(model):
    if takes_vectors(model):
        states = model.eval()(torch.tensor(VECTORS).float())
    else:
        states = model.eval()(torch.tensor(IDS)).last_hidden_state
    states = states.flatten(0, 1).double().numpy()
    return states @ states.T / states.shape[1]


def size(matrix):
    return np.sqrt(np.mean(matrix[~np.eye(len(matrix), dtype=bool)] ** 2))


def idealised(model):
    """The same weights, with exact GELU, and with no eps where the kernel leaves it out."""
    model = copy.deepcopy(model)
    norms = [part for part in model.modules() if type(part).__name__.endswith("Norm")]
    for norm in norms if takes_vectors(model) else norms[1:]:
        norm.eps = norm.variance_epsilon = 0.0
    for block in getattr(model, "h", []):
        block.mlp.act = nn.GELU()
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--draws", type=int, default=32)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=NETWORKS)
    arguments = parser.parse_args()

    print(
        "| Network | Kernel against the mean | Sampling error | Kernel without attention "
        "| Kernel against one network | Effect of eps and tanh-GELU |\n" + "| --- " * 6 + "|"
    )
    for name in arguments.networks:
        torch.manual_seed(0)
        model = NETWORKS[name]()
        tokens = rk.PerToken(VECTORS if takes_vectors(model) else rk.Tokens(IDS))
        kernel = rk.from_torch(model)
        exact = kernel(tokens)
        for layer in kernel.layers:
            if isinstance(layer, rk.layers.Attention):
                layer.set_params(gain=0.0)
        grams = np.array(
            [gram(model), *(gram(NETWORKS[name]()) for _ in range(arguments.draws - 1))]
        )
        mean, error = grams.mean(axis=0), grams.std(axis=0, ddof=1) / len(grams) ** 0.5
        differences = exact - mean, error, kernel(tokens) - mean, exact - grams[0]
        figures = [f"{size(each):.4f}" for each in differences]
        figures.append(f"{size(gram(idealised(model)) - grams[0]):.0e}")
        print(f"| {name} |", " | ".join(figures), "|", flush=True)


if __name__ == "__main__":
    main()

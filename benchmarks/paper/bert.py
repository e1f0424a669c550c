"""Figure 1: the query-key matrices of BERT, and one of them as the bias of a kernel."""

from collections.abc import Iterator
from dataclasses import dataclass

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure

import rfkernels as rk

from .scales import Scale
from .table import Row, Table

NAME = "google-bert/bert-base-uncased"
SHOWN_LAYERS = (2, 5, 8, 11)  # Counted from 1, as in the paper.
BLOCK = 32
SENTENCES = [
    "The striker scored twice in the second half.",
    "Our goalkeeper saved a late penalty.",
    "The referee stopped the match because of rain.",
    "They won the cup final after extra time.",
    "Simmer the soup for twenty minutes.",
    "Whisk the eggs with a pinch of salt.",
    "Bake the bread until the crust is brown.",
    "Chop the onions and fry them in butter.",
    "Why did the central bank raise interest rates?",
    "How far did shares fall after the report?",
    "When will inflation return to its target?",
    "Which lenders are buying government bonds?",
]


@dataclass(frozen=True)
class Encoder:
    """Projections of shape (layers, heads, head_dim, d + 1), whose last column is the additive
    term, and for each layer the token vectors that enter it: one (tokens, d) array a sentence."""

    queries: np.ndarray
    keys: np.ndarray
    inputs: list[list[np.ndarray]]

    def score_matrix(self, layer: int, head: int) -> np.ndarray:
        """The W for which [x; 1] @ W @ [x'; 1] is the head's score of key x' for query x."""
        query, key = self.queries[layer, head].astype(float), self.keys[layer, head]
        return query.T @ key / np.sqrt(len(query))


def load(name: str = NAME) -> Encoder:
    try:
        import torch  # noqa: F401 (transformers imports without it, and fails later)
        from transformers import AutoModel, AutoTokenizer
    except ImportError as error:
        raise SystemExit(f'BERT needs {error.name}: run pip install ".[text]"') from None

    model, tokenizer = AutoModel.from_pretrained(name).eval(), AutoTokenizer.from_pretrained(name)
    layers = [layer.attention.self for layer in model.encoder.layer]

    def projections(kind: str) -> np.ndarray:
        maps = [getattr(layer, kind) for layer in layers]
        stacked = np.stack([np.c_[linear.weight.numpy(), linear.bias.numpy()] for linear in maps])
        return stacked.reshape(len(layers), model.config.num_attention_heads, -1, stacked.shape[2])

    model.requires_grad_(False)
    states = [
        model(**tokenizer(text, return_tensors="pt"), output_hidden_states=True).hidden_states
        for text in SENTENCES
    ]
    inputs = [[state[layer][0].numpy() for state in states] for layer in range(len(layers))]
    return Encoder(projections("query"), projections("key"), inputs)


def random_encoder() -> Encoder:
    """A small encoder with random weights, to try the script without PyTorch or a download."""
    rng = np.random.default_rng(0)
    queries, keys = rng.standard_normal((2, max(SHOWN_LAYERS), 2, 3, 7))
    inputs = [list(rng.standard_normal((len(SENTENCES), 5, 6))) for _ in queries]
    return Encoder(queries, keys, inputs)


def diagonal_strength(W: np.ndarray) -> float:
    """The mean diagonal entry, in units of the root mean square of the other entries."""
    off_diagonal = W[~np.eye(len(W), dtype=bool)]
    return float(W.diagonal().mean() / np.sqrt(np.mean(off_diagonal**2)))


def run(table: Table, scale: Scale) -> dict[str, Figure]:
    encoder = load() if scale.pretrained else random_encoder()
    n_layers, n_heads = encoder.queries.shape[:2]

    def measure(layer: int) -> Iterator[Row]:
        for head in range(n_heads):
            W = encoder.score_matrix(layer - 1, head)[:-1, :-1]
            yield {"head": head + 1, "diagonal_strength": diagonal_strength(W)}

    for layer in range(1, n_layers + 1):
        table.fill(measure, layer=layer)
    strengths = np.reshape([row["diagonal_strength"] for row in table.rows], (n_layers, n_heads))
    return {
        "figure1": draw_matrices(encoder, strengths),
        "bert-bias": draw_bias(encoder, strengths),
    }


def draw_matrices(encoder: Encoder, strengths: np.ndarray) -> Figure:
    _, n_heads, head_dim, columns = encoder.queries.shape
    figure, axes = plt.subplots(len(SHOWN_LAYERS), n_heads, figsize=(12, 4.9), sharex=True)
    for layer, row in zip(SHOWN_LAYERS, axes, strict=True):
        for head, ax in enumerate(row):
            # The paper's scale, √d·QKᵀ, but with the signs that it drops.
            W = encoder.score_matrix(layer - 1, head) * np.sqrt(head_dim * (columns - 1))
            block = W[:-1, :-1][:BLOCK, :BLOCK]
            image = ax.imshow(block, cmap="RdBu_r", vmin=-2, vmax=2, interpolation="nearest")
            ax.set_title(f"{strengths[layer - 1, head]:+.1f}", fontsize=9, pad=2)
            ax.set(xticks=[], yticks=[])
        row[0].set_ylabel(f"layer {layer}")
    for head, ax in enumerate(axes[-1], start=1):
        ax.set_xlabel(f"head {head}")
    figure.suptitle(f"Top-left {BLOCK} × {BLOCK} blocks, with each head's diagonal strength")
    figure.colorbar(image, ax=axes, label=r"entry of $\sqrt{d}\,QK^\top$", extend="both", pad=0.01)
    return figure


def draw_bias(encoder: Encoder, strengths: np.ndarray) -> Figure:
    """Every head's diagonal strength, then the strongest head as the mean of the weights."""
    figure, (overview, *panels) = plt.subplots(1, 3, figsize=(12, 3.6))
    limit, (n_layers, n_heads) = np.abs(strengths).max(), strengths.shape
    extent = (0.5, n_heads + 0.5, n_layers + 0.5, 0.5)
    image = overview.imshow(
        strengths, cmap="RdBu_r", vmin=-limit, vmax=limit, extent=extent, aspect="auto"
    )
    figure.colorbar(image, ax=overview, label="diagonal strength")
    overview.set(xlabel="head", ylabel="layer", title="All heads")

    layer, head = np.unravel_index(strengths.argmax(), strengths.shape)
    X = encoder.inputs[layer]
    # This variance gives the random part of a score a standard deviation near 1.
    variance = float(np.mean(np.sum(np.concatenate(X) ** 2, axis=1) + 1)) ** -2
    biases = {
        "No bias": 0.0,
        f"Bias from layer {layer + 1}, head {head + 1}": encoder.score_matrix(layer, head),
    }
    for ax, (title, bias) in zip(panels, biases.items(), strict=True):
        rk.plot.gram(rk.BiasedAttentionKernel(bias, weight_variance=variance)(X), ax=ax)
        ax.set_title(title)
    return figure

"""Train an attention layer in PyTorch, and watch its predictions approach the tangent kernel's.

The layer starts from the very heads that rfkernels samples. Gradient descent trains their values
and their query-key weights, and `gradient_flow` predicts the outcome without any training. This
needs PyTorch and Matplotlib, as in the extras "text" and "plot".

    python examples/train_attention.py
    python examples/train_attention.py --attention softmax --widths 16 256 --output softmax.png
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import torch

import rfkernels as rk

D, N_KEYS, N_TRAIN, N_TEST = 4, 4, 32, 64

# Each kernel, and what its heads make of their scores. The keys are on the last axis.
ATTENTIONS = {
    "relu": (rk.AttentionKernel(), lambda scores: scores.relu() / N_KEYS),
    "gelu": (rk.SmoothAttentionKernel(), lambda scores: torch.nn.functional.gelu(scores) / N_KEYS),
    "softmax": (rk.SoftmaxAttentionKernel(width=2**18, seed=99), lambda scores: scores.softmax(-1)),
}


class Attention(torch.nn.Module):
    """The sum over heads of <value, attention-weighted keys>, over the root of the width."""

    def __init__(self, kernel, attend, width, seed):
        super().__init__()
        finite = kernel.finite(width, seed=seed)
        self.attend, self.offset, self.scale = attend, kernel.offset, kernel.weight_variance**0.5
        self.register_buffer("start", torch.from_numpy(finite.weights(D)))
        # The tangent kernel trains the weights in units of their standard deviation.
        self.change = torch.nn.Parameter(torch.zeros_like(self.start))
        self.values = torch.nn.Parameter(torch.from_numpy(finite.values(D)))

    def forward(self, X):
        tokens = torch.nn.functional.pad(X, (0, 1), value=self.offset)
        queries, keys = tokens[:, 0], tokens[:, 1:]
        weights = self.start + self.scale * self.change
        scores = torch.einsum("ni,hij->nhj", queries, weights) @ keys.mT
        outputs = self.attend(scores) @ keys
        return (outputs * self.values).sum(dim=(1, 2)) / len(self.values) ** 0.5


def train(layer, X, y, X_test, rate, steps):
    """Return the test predictions. The layer's first output is taken off, to start from 0."""
    X, y, X_test = map(torch.from_numpy, (X, y, X_test))
    with torch.no_grad():
        first, first_test = layer(X), layer(X_test)
    optimiser = torch.optim.SGD(layer.parameters(), lr=rate)
    for _ in range(steps):
        optimiser.zero_grad()
        ((layer(X) - first - y).square().sum() / 2).backward()
        optimiser.step()
    with torch.no_grad():
        return (layer(X_test) - first_test).numpy()


def plot(widths, trained, predicted, gaps, path):
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.8), layout="constrained")
    for width, predictions in zip(widths, trained, strict=True):
        left.plot(predicted, predictions, ".", label=f"{width:,} heads")
    left.axline((0, 0), slope=1, color="black", linewidth=0.8)
    left.set(xlabel="prediction of the tangent kernel", ylabel="prediction of the trained layer")
    for label, values in gaps.items():
        right.loglog(widths, values, "o-", label=label)
    right.set(xlabel="width M", ylabel="relative distance of the trained layer")
    left.legend(), right.legend()
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--attention", choices=ATTENTIONS, default="relu")
    parser.add_argument("--widths", type=int, nargs="+", default=[16, 64, 256, 1024, 4096])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="of the heads")
    parser.add_argument("--output", default="train_attention.png")
    arguments = parser.parse_args()

    X, X_test = np.split(rk.datasets.sphere_sequences(N_TRAIN + N_TEST, N_KEYS, D), [N_TRAIN])
    y = rk.targets.correlation_power(1, beta=np.eye(D)[0])(X)
    y /= y.std()
    kernel, attend = ATTENTIONS[arguments.attention]
    rate = 0.5 / np.linalg.eigvalsh(kernel.ntk()(X))[-1]  # Descent is stable up to four times this.

    def flow(kernel):
        return rk.gradient_flow(kernel, X, y, X_test, rate * arguments.steps)

    limits = {"from the tangent kernel": flow(kernel.ntk()), "from frozen weights": flow(kernel)}
    trained, gaps = [], {name: [] for name in limits}
    print("Heads", *(f"Distance {name}" for name in limits), sep=" | ")
    for width in arguments.widths:
        layer = Attention(kernel, attend, width, arguments.seed)
        trained.append(train(layer, X, y, X_test, rate, arguments.steps))
        for name, limit in limits.items():
            gaps[name].append(np.linalg.norm(trained[-1] - limit) / np.linalg.norm(limit))
        print(f"{width:,}", *(f"{each[-1]:.3f}" for each in gaps.values()), sep=" | ", flush=True)
    plot(arguments.widths, trained, limits["from the tangent kernel"], gaps, arguments.output)
    print(f"The plot is in {arguments.output}.")


if __name__ == "__main__":
    main()

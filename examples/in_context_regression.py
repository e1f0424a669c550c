"""Can a wide causal transformer learn to do linear regression in its context?

Each sequence has a weight vector w of its own. Token t holds a new input x_t with the previous
example, x_(t-1) and its label, and the target at token t is <w, x_t>. Ridge regression with the
tangent kernel is fitted to the tokens of many sequences, and tested on sequences with new w. This
needs Matplotlib, as in the extra "plot".

    python examples/in_context_regression.py
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np

import rfkernels as rk

D, LENGTH = 2, 12


def tasks(n, rng):
    """The inputs (n, LENGTH, D), and their labels, whose variance is 1."""
    inputs, weights = rng.normal(size=(n, LENGTH, D)), rng.normal(size=(n, D, 1)) / D**0.5
    return inputs, (inputs @ weights)[..., 0]


def tokens(inputs, labels):
    examples = np.concatenate([inputs, labels[..., None]], axis=2)
    previous = np.concatenate([np.zeros_like(examples[:, :1]), examples[:, :-1]], axis=1)
    return rk.PerToken(np.concatenate([inputs, previous], axis=2))


def least_squares(inputs, labels):
    """Predict each label from the examples before it, with the least norm if they are too few."""
    predictions = np.zeros_like(labels)
    for t in range(1, LENGTH):
        weights = np.linalg.pinv(inputs[:, :t]) @ labels[:, :t, None]
        predictions[:, t] = (inputs[:, t, None] @ weights).ravel()
    return predictions


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--depths", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--attention", default="identity")
    parser.add_argument("--train", type=int, default=350, help="sequences")
    parser.add_argument("--test", type=int, default=1000, help="sequences")
    parser.add_argument("--output", default="in-context-regression.png")
    arguments = parser.parse_args()

    rng = np.random.default_rng(0)
    train, test = tasks(arguments.train, rng), tasks(arguments.test, rng)
    kernels = {
        f"Depth {depth}": rk.TransformerKernel(depth, attention=arguments.attention, causal=True)
        for depth in arguments.depths
    }
    # It sees one example, which is in the token itself.
    kernels["No attention"] = rk.TransformerKernel(2, attention_gain=0)
    predictions = {"Least squares": least_squares(*test)}
    for name, kernel in kernels.items():
        model = rk.KernelRidge(kernel.ntk()).fit(tokens(*train), train[1])
        predictions[name] = model.predict(tokens(*test)).reshape(-1, LENGTH)

    figure, ax = plt.subplots(figsize=(6, 3.6), layout="constrained")
    shown = [0, 1, 2, 4, LENGTH - 1]
    print(f"{'Examples seen':14}", *(f"{t:5}" for t in shown))
    for name, predicted in predictions.items():
        errors = np.mean((predicted - test[1]) ** 2, axis=0)
        print(f"{name:14}", *(f"{errors[t]:5.2f}" for t in shown))
        ax.plot(errors, "o-" if name.startswith("Depth") else "--", label=name, markersize=3)
    ax.set(xlabel="Examples in the context", ylabel="Test error; predicting 0 gives 1")
    ax.legend(frameon=False, ncols=2)
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(arguments.output, dpi=110)


if __name__ == "__main__":
    main()

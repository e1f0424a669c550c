"""Distil 1,000 handwritten digits into 20 synthetic sequences, through the attention kernel.

Kernel ridge regression is fitted to 20 sequences of patches, and its error on the training set is
differentiated in their tokens. They start as two real digits of each class. It needs torch, and
downloads nothing.

    python examples/distil_digits.py
"""

import argparse

import numpy as np
import torch

import rfkernels as rk

KERNEL, RIDGE = rk.AttentionKernel(query="mean").normalized(), 1e-3


def accuracy(X, labels, X_test, labels_test):
    """Of a plain model, which knows nothing of PyTorch."""
    model = rk.KernelRidge(KERNEL, alpha=RIDGE, fit_intercept=False).fit(X, np.eye(10)[labels])
    return np.mean(model.predict(X_test).argmax(axis=1) == labels_test)


def distil(start, start_labels, X, labels, steps):
    module, support = rk.torch.Kernel(KERNEL), torch.tensor(start, requires_grad=True)
    X, targets, identity = torch.tensor(X), torch.eye(10).double(), torch.eye(len(start))
    optimiser = torch.optim.Adam([support], lr=0.02)
    for _ in range(steps):
        coef = torch.linalg.solve(module(support) + RIDGE * identity, targets[start_labels])
        loss = (module(X, support) @ coef - targets[labels]).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return support.detach().numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps

    X, labels = rk.datasets.digit_sequences()
    order = np.random.default_rng(0).permutation(len(X))
    train, test = ((X[rows], labels[rows]) for rows in np.split(order, [1000]))
    few = np.concatenate([np.flatnonzero(train[1] == digit)[:2] for digit in range(10)])
    start, start_labels = (each[few] for each in train)

    sets = {
        "20 real": (start, start_labels),
        "20 distilled": (distil(start, start_labels, *train, steps), start_labels),
        "1,000 real": train,
    }
    print(f"{'Training set':16}{'Test accuracy':>14}")
    for name, data in sets.items():
        print(f"{name:16}{accuracy(*data, *test):14.3f}")


if __name__ == "__main__":
    main()

"""Recover a planted query-key bias by maximising the marginal likelihood.

The targets are one draw of the Gaussian process of biased attention, with a little noise. L-BFGS
starts from no bias, once with gradients through the kernel and once with finite differences. It
needs torch.

    python examples/planted_bias.py
"""

import argparse
import time

import numpy as np
import torch
from scipy.linalg import cho_factor, cho_solve
from scipy.optimize import minimize

import rfkernels as rk

NOISE = 1e-4  # Its variance.


def by_gradients(X, y, d):
    module = rk.torch.Kernel(rk.BiasedAttentionKernel(np.zeros((d, d))), learn=["bias"])
    bias, X, y = module.learned["bias"], torch.tensor(X), torch.tensor(y)

    def loss_and_gradient(values):
        bias.data, bias.grad = torch.tensor(values).view(d, d), None
        gram = module(X)
        with torch.no_grad():  # The loss's gradient in the matrix has a closed form.
            root = torch.linalg.cholesky(gram + NOISE * torch.eye(len(y)))
            inverse = torch.cholesky_inverse(root)
            coef = inverse @ y
        gram.backward((inverse - torch.outer(coef, coef)) / 2)
        return float(y @ coef / 2 + root.diagonal().log().sum()), bias.grad.ravel().numpy()

    return minimize(loss_and_gradient, np.zeros(d * d), jac=True, method="L-BFGS-B", tol=1e-5)


def by_differences(X, y, d):
    def loss(values):
        gram = rk.BiasedAttentionKernel(values.reshape(d, d))(X)
        root = cho_factor(gram + NOISE * np.eye(len(y)))
        return y @ cho_solve(root, y) / 2 + np.log(root[0].diagonal()).sum()

    return minimize(loss, np.zeros(d * d), method="L-BFGS-B", tol=1e-5, options={"eps": 1e-6})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=600)
    parser.add_argument("--dimension", type=int, default=8)
    arguments = parser.parse_args()

    rng, d = np.random.default_rng(0), arguments.dimension
    X, planted = rk.datasets.sphere_sequences(arguments.samples, 8, d), rng.normal(size=(d, d))
    gram = rk.BiasedAttentionKernel(planted)(X) + NOISE * np.eye(len(X))
    y = np.linalg.cholesky(gram) @ rng.normal(size=len(X))
    by_gradients(X[:2], y[:2], d)  # So that neither time includes compiling.

    print(f"{'Method':20}{'Cosine':>8}{'Matrices':>10}{'Seconds':>9}")
    for name, method in {"Gradients": by_gradients, "Finite differences": by_differences}.items():
        start = time.perf_counter()
        result = method(X, y, d)
        seconds = time.perf_counter() - start
        cosine = result.x @ planted.ravel() / np.linalg.norm(result.x) / np.linalg.norm(planted)
        print(f"{name:20}{cosine:8.3f}{result.nfev:10}{seconds:9.1f}")


if __name__ == "__main__":
    main()

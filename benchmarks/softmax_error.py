"""Print the error of standard softmax's series, against quasi-Monte Carlo over its scores.

There are 36 cases: 4, 16 or 64 unit tokens, spread, clustered or repeated, under four masks. A
case's error is that of the attention branch's worst entry. The relative error divides each entry
by the root of its two tokens' own.
"""

import argparse
from itertools import product

import numpy as np
from scipy.special import softmax
from scipy.stats.qmc import MultivariateNormalQMC

import rfkernels as rk

MASKS = [{}, {"causal": True}, {"window": 3}, {"causal": True, "slopes": [0.5]}]


def geometries(rng, lengths=(4, 16, 64), d=6):
    """Yield pairs of sequences."""
    for length in lengths:
        spread = rng.normal(size=(2, length, d))
        words = rng.normal(size=(3, d))[rng.integers(3, size=(2, length))]
        for tokens in (spread, spread + 1, words):
            yield tokens / np.linalg.norm(tokens, axis=2, keepdims=True)


def sampled_branch(X, scale, draws, causal=False, window=None, slopes=(0,)):
    """The branch's NNGP and NTK between all the tokens of X. A score is scale * x @ G @ x'."""
    (_, length, d), (slope,) = X.shape, slopes
    lags = np.subtract.outer(np.arange(length), np.arange(length))
    hidden = (causal & (lags < 0)) | (abs(lags) >= (window or length))
    mask, normals = np.where(hidden, -np.inf, -slope * abs(lags)), MultivariateNormalQMC
    half = normals(np.zeros(d * d), seed=0).random(draws // 2)
    # With exact first and second moments, sampling errs only in the fourth power of the scale.
    half = half @ np.linalg.inv(np.linalg.cholesky(half.T @ half / len(half))).T
    matrices = np.r_[half, -half].reshape(-1, 128, 1, d, d)
    squares, nngp, spreads = np.einsum("sia,sib->siab", X, X).reshape(len(X), length, -1), 0, 0
    for G in matrices:
        weights = softmax(scale * X @ G @ X.swapaxes(1, 2) + mask, axis=-1)
        means = weights @ X
        # By Price's theorem, the scores' tangent meets the keys' covariance under the weights.
        outer = (means[..., None] * means[..., None, :]).reshape(*means.shape[:3], -1)
        first, second = (
            np.moveaxis(each, 0, 2).reshape(len(X) * length, -1)
            for each in (means, weights @ squares - outer)
        )
        nngp, spreads = nngp + first @ first.T / draws, spreads + second @ second.T / draws
    cosines = X.reshape(-1, d) @ X.reshape(-1, d).T
    return nngp, 4 * nngp + 4 * scale**2 * cosines * spreads


def errors(X, scale, draws, **mask):
    """The absolute and relative errors of the NNGP, and then of the NTK if it is offered."""
    kernel, found = rk.NetworkKernel([rk.layers.Attention(scale=scale, skip=0.0, **mask)]), []
    kernels = [kernel, kernel.ntk()][: 1 + (scale <= 1)]
    for each, true in zip(kernels, sampled_branch(X, scale, draws, **mask), strict=False):
        error, roots = abs(each(rk.PerToken(X)) - true), true.diagonal() ** 0.5
        found += [error.max(), np.max(error / np.outer(roots, roots))]
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=2**13, help="a power of 2, from 128")
    draws = parser.parse_args().draws
    print("| Scale | NNGP, absolute | NNGP, relative | NTK, absolute | NTK, relative |")
    print("| --- " * 5 + "|")
    for scale in (0.31, 0.5, 1, 2):
        cases = product(geometries(np.random.default_rng(0)), MASKS)
        found = np.array([errors(X, scale, draws, **mask) for X, mask in cases]).T
        cells = [f"{np.median(each):.1g}, {each.max():.2g}" for each in found]
        print(f"| {scale} |", " | ".join([*cells, "refused", "refused"][:4]), "|", flush=True)

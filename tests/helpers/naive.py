"""Slow twins of the exact kernels: the definitions, summed directly.

`gram` works in float64, and `precise_entry` in mpmath. Both get J by integrating over the first
normal variable, which shares nothing with the expansions that the library uses.
"""

import itertools

import mpmath as mp
import numpy as np
from scipy.special import ndtr

import rfkernels as rk

NODES, NODE_WEIGHTS = np.polynomial.legendre.leggauss(96)
TAIL = 9.5  # The normal density is below 1e-19 beyond this.


def pairs(kernel, sequence):
    """The queries and keys of all pairs, with the offset appended."""
    tokens = np.asarray(sequence, dtype=float)
    queries = {"first": tokens[:1], "mean": tokens.mean(axis=0)[None], "all": tokens}[kernel.query]
    keys = tokens[1:] if kernel.query == "first" else tokens
    both = [([*q, kernel.offset], [*k, kernel.offset]) for q in queries for k in keys]
    return tuple(np.array(side) for side in zip(*both, strict=True))


def mean_weights(kernel, d):
    bias = np.asarray(getattr(kernel, "bias", 0.0), dtype=float)
    bias = bias * np.eye(d) if bias.ndim == 0 else bias
    return np.pad(bias, (0, d + 1 - len(bias)))


def scores(kernel, sequence):
    """Queries, keys, and the mean and standard deviation of each pair's score."""
    q, k = pairs(kernel, sequence)
    h = np.einsum("pi,ij,pj->p", q, mean_weights(kernel, q.shape[1] - 1), k)
    return q, k, h, np.sqrt(kernel.weight_variance) * norms(q) * norms(k)


def norms(vectors):
    return np.linalg.norm(vectors, axis=-1)


def divide(top, bottom):
    return top / np.where(bottom == 0, 1, bottom)


def density(z):
    return np.exp(-z * z / 2) / np.sqrt(2 * np.pi)


def kappa(rho):
    return (rho * (np.pi - np.arccos(rho)) + np.sqrt((1 - rho) * (1 + rho))) / (2 * np.pi)


def shifted_relu(a, b, rho):
    """J(a, b, rho), by Gauss quadrature in pieces around the bend of the inner expectation."""
    a, b, rho = (x[..., None] for x in np.broadcast_arrays(a, b, rho))
    r = np.maximum(np.sqrt((1 - rho) * (1 + rho)), 1e-100)
    slope = np.where(np.abs(rho) < 1e-100, 1e-100, rho)
    bend, spread = -b / slope, TAIL * r / np.abs(slope)
    low = np.clip(-a, -TAIL, TAIL)
    edges = [low, *(np.clip(z, low, TAIL) for z in (bend - spread, bend + spread)), TAIL]
    total = 0
    for left, right in itertools.pairwise(edges):
        z = (left + right) / 2 + (right - left) / 2 * NODES
        centre = b + rho * z
        inner = centre * ndtr(centre / r) + r * density(centre / r)
        total += np.sum((z + a) * inner * density(z) * NODE_WEIGHTS * (right - left) / 2, axis=-1)
    return total


def entry(kernel, x, y, shifted_relu=shifted_relu):
    if isinstance(kernel, rk.MLPKernel):
        z, w = np.append(x, 1.0), np.append(y, 1.0)
        sizes = norms(z) * norms(w)
        return sizes * kappa(np.clip(z @ w / sizes, -1, 1)) / (len(x) + 1)
    (q, k, h, s), (q2, k2, h2, s2) = scores(kernel, x), scores(kernel, y)
    covariance = kernel.weight_variance * (q @ q2.T) * (k @ k2.T)
    h, s = h[:, None], s[:, None]
    rho = np.clip(divide(covariance, s * s2), -1, 1)
    if isinstance(kernel, rk.ExpAttentionKernel):
        g = np.exp(h + h2 + (s**2 + s2**2) / 2 + covariance)
    elif isinstance(kernel, rk.BiasedAttentionKernel):
        g = s * s2 * shifted_relu(divide(h, s), divide(h2, s2), rho)
    else:
        g = s * s2 * kappa(rho)
    return np.mean(g * (k @ k2.T))


def gram(kernel, X, Y=None, **options):
    return np.array([[entry(kernel, x, y, **options) for y in (X if Y is None else Y)] for x in X])


def precise_shifted_relu(a, b, rho):
    r = mp.sqrt(max(1 - rho * rho, mp.mpf(10) ** -60))

    def integrand(z):
        centre = b + rho * z
        ratio = max(min(centre / r, 40), -40)
        return (z + a) * (centre * mp.ncdf(ratio) + r * mp.npdf(ratio)) * mp.npdf(z)

    bends = [(-b + step * r) / rho for step in (-10, -3, 3, 10)] if rho else []
    edges = {min(max(z, -a, -TAIL), TAIL) for z in (-TAIL, -3, 3, TAIL, *bends)}
    return mp.quad(integrand, sorted(edges), method="gauss-legendre", maxdegree=4)


@mp.workdps(40)
def precise_entry(kernel, x, y):
    def precise_kappa(rho):
        rho = max(min(rho, 1), -1)
        return (rho * (mp.pi - mp.acos(rho)) + mp.sqrt(1 - rho * rho)) / (2 * mp.pi)

    if isinstance(kernel, rk.MLPKernel):
        z, w = (mp.matrix(np.append(tokens, 1.0)) for tokens in (x, y))
        sizes = mp.norm(z) * mp.norm(w)
        return sizes * precise_kappa(mp.fdot(z, w) / sizes) / (len(x) + 1)

    variance, mean = mp.mpf(kernel.weight_variance), mp.matrix(mean_weights(kernel, len(x[0])))

    def precise_scores(sequence):
        for q, k in zip(*pairs(kernel, sequence), strict=True):
            q, k = mp.matrix(q), mp.matrix(k)
            yield q, k, mp.fdot(q, mean * k), mp.sqrt(variance) * mp.norm(q) * mp.norm(k)

    terms = []
    for (q, k, h, s), (q2, k2, h2, s2) in itertools.product(precise_scores(x), precise_scores(y)):
        covariance = variance * mp.fdot(q, q2) * mp.fdot(k, k2)
        if isinstance(kernel, rk.ExpAttentionKernel):
            g = mp.exp(h + h2 + (s**2 + s2**2) / 2 + covariance)
        elif s * s2 == 0:
            g = 0
        elif isinstance(kernel, rk.BiasedAttentionKernel):
            g = s * s2 * precise_shifted_relu(h / s, h2 / s2, covariance / (s * s2))
        else:
            g = s * s2 * precise_kappa(covariance / (s * s2))
        terms.append(g * mp.fdot(k, k2))
    return mp.fsum(terms) / len(terms)


def size_and_conditioning(kernel, sequence):
    """S and A in the promised bound, error <= epsilon * A * S(x) * S(x')."""
    if isinstance(kernel, rk.MLPKernel):
        return norms(np.append(sequence, 1.0)) / np.sqrt(len(sequence) + 1), 1.0
    q, k, h, s = scores(kernel, sequence)
    bias = np.linalg.norm(mean_weights(kernel, q.shape[1] - 1), 2)
    if isinstance(kernel, rk.ExpAttentionKernel):
        conditioning = np.max(s**2 + bias * norms(q) * norms(k)) / 5
        return np.mean(np.exp(h + s**2) * norms(k)), max(1, conditioning)
    return np.mean(np.hypot(s, h) * norms(k)), max(1, bias / (20 * np.sqrt(kernel.weight_variance)))


def allowed_error(kernel, X, Y=None, dtype=np.float64):
    (sizes, a), (sizes2, a2) = (
        np.transpose([size_and_conditioning(kernel, sequence) for sequence in side])
        for side in (X, X if Y is None else Y)
    )
    epsilon = 1e-12 if dtype == np.float64 else 1e-5
    return epsilon * np.maximum.outer(a, a2) * np.outer(sizes, sizes2) + np.finfo(dtype).tiny


def assert_accurate(computed, expected, kernel, X, Y=None):
    __tracebackhide__ = True
    assert computed.shape == np.shape(expected)
    share = np.abs(computed - expected) / allowed_error(kernel, X, Y, computed.dtype)
    assert share.max() <= 1, f"{share.max():.3g} times the allowed error"

"""The same formulas in other libraries, for the default settings and query="first".

Each peer gets the advantages that carry over: tokens are normalised once, dot products go to a
matrix product, blocks fit in cache, and all cores work. Functions take (n, 1 + N, d) arrays.
"""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.polynomial import hermite_e
from scipy.special import factorial, ndtr, owens_t
from threadpoolctl import ThreadpoolController

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
BLAS = ThreadpoolController()
SQRT_VARIANCE = 0.5
HERMITE_TERMS = 64
GELU_TERMS = 35  # The fewest whose tail is below 1e-12 on unit tokens.


class Side(NamedTuple):
    queries: np.ndarray  # (n, d + 1), unit.
    keys: np.ndarray  # (n, N, d + 1), unit.
    weights: np.ndarray  # (n, N)
    table: np.ndarray  # (any, n, N): what the term needs of each key.


def with_offset(X):
    return np.concatenate([X, np.ones((*X.shape[:2], 1))], axis=2)


def prepare(X, term, bias):
    tokens = with_offset(X)
    norms = np.linalg.norm(tokens, axis=2)
    units = tokens / norms[..., None]
    sigmas = SQRT_VARIANCE * norms[:, :1] * norms[:, 1:]
    a = bias * np.einsum("nd,nkd->nk", X[:, 0], X[:, 1:]) / sigmas
    weights = np.exp(sigmas * a + sigmas**2 / 2) if term is exp_term else sigmas
    if term is hermite_term:
        table = hermite_coefficients(a)
    elif term is gelu_term:
        weights, table = 1.0, gelu_coefficients(a * sigmas, sigmas)
    else:
        table = [a, ndtr(a), density(a)] if term is owen_term else [sigmas]
    keys = np.ascontiguousarray(units[:, 1:])
    return Side(units[:, 0], keys, weights * norms[:, 1:] / keys.shape[1], np.array(table))


def density(z, xp=np):
    return xp.exp(-z * z / 2) / np.sqrt(2 * np.pi)


def hermite_coefficients(a, ndtr=ndtr, xp=np):
    table, previous, current = [a * ndtr(a) + density(a, xp), ndtr(a)], 0.0, density(a, xp)
    for n in range(HERMITE_TERMS - 2):
        table.append(current / np.sqrt((n + 1) * (n + 2)))
        previous, current = current, (-a * current - np.sqrt(n) * previous) / np.sqrt(n + 1)
    return table


def gelu_coefficients(means, sigmas):
    """By Gauss-Hermite quadrature, once for each different law of a score."""
    laws, places = np.unique(means.ravel() + 1j * sigmas.ravel(), return_inverse=True)
    z, weights = hermite_e.hermegauss(100)
    scores = laws.real + laws.imag * z[:, None]
    roots = np.sqrt(2 * np.pi * factorial(np.arange(GELU_TERMS)))
    basis = hermite_e.hermevander(z, GELU_TERMS - 1) * weights[:, None] / roots
    return (basis.T @ (scores * ndtr(scores)))[:, places].reshape(-1, *means.shape)


def relu_tangent_term(xp, rho, row, column):
    rho = xp.clip(rho, -1, 1)
    return (2 * rho * xp.arccos(-rho) + xp.sqrt(1 - rho * rho)) * (1 / (2 * np.pi))


def relu_term(xp, rho, row=None, column=None):
    rho = xp.clip(rho, -1, 1)
    return (rho * xp.arccos(-rho) + xp.sqrt(1 - rho * rho)) * (1 / (2 * np.pi))


def exp_term(xp, rho, row, column):
    return xp.exp(rho * row[0] * column[0])


def hermite_term(xp, rho, row, column):
    value = 0.0
    for degree in reversed(range(len(row))):
        value = value * rho + row[degree] * column[degree]
    return value


def gelu_term(xp, rho, row, column):
    return hermite_term(xp, rho, row, column)


def owen_term(xp, rho, row, column):
    """The closed form of J, with the bivariate distribution function from Owen's T."""
    (a, cdf_a, pdf_a), (b, cdf_b, pdf_b) = row, column
    gap = np.maximum(1 - rho, 1e-30)
    r = np.sqrt(gap * (1 + rho))
    u, v = (b - a + gap * a) / r, (a - b + gap * b) / r
    joint = (cdf_a + cdf_b - (a * b < 0)) / 2 - owens_t(a, u / a) - owens_t(b, v / b)
    return (a * b + rho) * joint + a * pdf_b * ndtr(v) + pdf_a * (b * ndtr(u) + r * density(u))


def one_row(xp, term, x, y):
    """One sequence, without its leading axis, against a block of sequences."""
    m, n_keys, depth = y.keys.shape
    cosines = x.keys @ y.keys.reshape(m * n_keys, depth).T
    rho = cosines * xp.repeat(y.queries @ x.queries, n_keys)
    terms = term(xp, rho, x.table[:, :, None], y.table.reshape(-1, m * n_keys))
    return ((x.weights @ (cosines * terms)).reshape(m, n_keys) * y.weights).sum(axis=1)


def take(side, part):
    return Side(side.queries[part], side.keys[part], side.weights[part], side.table[:, part])


def on_all_cores(work, items):
    with BLAS.limit(limits=1), ThreadPoolExecutor(CORES) as pool:
        return list(pool.map(work, items))


def numpy_gram(term, X, Y, bias=0.0, *, columns):
    x, y = prepare(X, term, bias), prepare(Y, term, bias)
    blocks = [take(y, slice(start, start + columns)) for start in range(0, len(Y), columns)]

    def row(i):
        return np.concatenate([one_row(np, term, take(x, i), block) for block in blocks])

    return np.array(on_all_cores(row, range(len(X))))


@functools.cache
def jax_rows(term, rows):
    import jax

    jax.config.update("jax_enable_x64", True)

    @jax.jit
    def compute(x, y):
        by_row = x._replace(table=x.table.swapaxes(0, 1))
        return jax.lax.map(lambda one: one_row(jax.numpy, term, one, y), by_row, batch_size=rows)

    return compute


def jax_gram(term, X, Y, bias=0.0, *, rows, columns):
    """`rows` sequences at a time (None: one) against `columns`. Python threads use every core."""
    x, y = prepare(X, term, bias), prepare(Y, term, bias)
    compute, width = jax_rows(term, rows), min(columns, -(-len(Y) // CORES))
    blocks = [take(y, slice(start, start + width)) for start in range(0, len(Y), width)]
    return np.hstack(on_all_cores(lambda block: np.asarray(compute(x, block)), blocks))


def keops_gram(term, X, Y):
    """One reduction over the keys of y, batched over its sequences."""
    from pykeops.numpy import LazyTensor

    def lazy(array):
        return LazyTensor(np.ascontiguousarray(array))

    x, y = prepare(X, term, 0.0), prepare(Y, term, 0.0)
    n, n_keys, depth = x.keys.shape
    cosines = lazy(x.keys.reshape(1, -1, 1, depth)) | lazy(y.keys[:, None])
    scales = np.repeat(y.queries @ x.queries.T, n_keys, axis=1)
    if term is exp_term:
        scales = scales * x.table.ravel()
        terms = (
            cosines * lazy(scales[:, :, None, None]) * lazy(y.table[0][:, None, :, None])
        ).exp()
    else:
        rho = (cosines * lazy(scales[:, :, None, None])).clamp(-1, 1)
        terms = (rho * (-rho).acos() + (1 - rho * rho).sqrt()) * (1 / (2 * np.pi))
    sums = (cosines * terms * lazy(y.weights[:, None, :, None])).sum(axis=2)
    return (sums.reshape(len(Y), n, n_keys) * x.weights).sum(axis=2).T


def flatten(X):
    return np.column_stack([X.reshape(len(X), -1), np.ones(len(X))])


def numpy_mlp(X, Y, *, rows):
    z, w = flatten(X), flatten(Y)
    z_norms, w_norms = (np.linalg.norm(A, axis=1) for A in (z, w))
    z, w = z / z_norms[:, None], w / w_norms[:, None]
    out = np.empty((len(X), len(Y)))

    def fill(corner):
        i, j = (slice(start, start + rows) for start in corner)
        out[i, j] = relu_term(np, z[i] @ w[j].T) * np.outer(
            z_norms[i] / (X.shape[1] + 1), w_norms[j]
        )

    on_all_cores(fill, [(i, j) for i in range(0, len(X), rows) for j in range(0, len(Y), rows)])
    return out


def numpy_features(X, heads, *, rows):
    """ReLU attention features for `heads` of shape (width, d + 1, d + 1)."""
    tokens, (width, depth, _) = with_offset(X), heads.shape
    stacked = heads.swapaxes(0, 1).reshape(depth, -1) / (np.sqrt(width) * (X.shape[1] - 1))
    out = np.empty((len(X), width, depth))

    def fill(start):
        part = slice(start, start + rows)
        keys = tokens[part, 1:]
        scores = (tokens[part, 0] @ stacked).reshape(-1, width, depth) @ keys.swapaxes(1, 2)
        np.matmul(np.maximum(scores, 0, out=scores), keys, out=out[part])

    on_all_cores(fill, range(0, len(X), rows))
    return out.reshape(len(X), -1)


def softmax_features(block, X, heads, *, rows):
    """`block(queries, keys, stacked)` gives the features of `rows` sequences, in one library."""
    tokens, (width, depth, _) = with_offset(X), heads.shape
    stacked, out = heads.swapaxes(0, 1).reshape(depth, -1), np.empty((len(X), width, depth))

    def fill(start):
        part = slice(start, start + rows)
        block(tokens[part, 0], tokens[part, 1:], stacked, out[part])

    on_all_cores(fill, range(0, len(X), rows))
    return out.reshape(len(X), -1)


def numpy_softmax(queries, keys, stacked, out):
    # With the heads last, the reductions over keys run along whole rows.
    scores = keys @ (queries @ stacked).reshape(out.shape).swapaxes(1, 2)
    scores -= scores.max(axis=1, keepdims=True)
    np.exp(scores, out=scores)
    scores *= out.shape[1] ** -0.5 / scores.sum(axis=1, keepdims=True)
    np.matmul(scores.swapaxes(1, 2), keys, out=out)


@functools.cache
def compiled_softmax():
    import jax

    jax.config.update("jax_enable_x64", True)

    @jax.jit
    def compute(queries, keys, stacked):
        probes = (queries @ stacked).reshape(len(keys), -1, keys.shape[2])
        weights = jax.nn.softmax(keys @ probes.swapaxes(1, 2), axis=1)
        return weights.swapaxes(1, 2) @ (keys * probes.shape[1] ** -0.5)

    return compute


def jax_softmax(queries, keys, stacked, out):
    out[:] = compiled_softmax()(queries, keys, stacked)


def torch_softmax(queries, keys, stacked, out, *, fused):
    import torch

    torch.set_num_threads(1)  # Python threads use every core.
    queries, keys, stacked, out = map(torch.from_numpy, (queries, keys, stacked, out))
    probes, values = (queries @ stacked).reshape(out.shape), keys * out.shape[1] ** -0.5
    if fused:
        attend = torch.nn.functional.scaled_dot_product_attention
        out[:] = attend(probes[:, None], keys[:, None], values[:, None], scale=1.0)[:, 0]
    else:
        torch.bmm(torch.softmax(keys @ probes.mT, dim=1).mT, values, out=out)


def numpy_mlp_features(X, units, *, rows):
    scaled, out = units.T / np.sqrt(len(units)), np.empty((len(X), len(units)))

    def fill(start):
        block = np.matmul(flatten(X[start : start + rows]), scaled, out=out[start : start + rows])
        np.maximum(block, 0, out=block)

    on_all_cores(fill, range(0, len(X), rows))
    return out

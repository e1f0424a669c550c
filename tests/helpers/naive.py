"""Slow twins of the exact kernels: the definitions, summed directly.

`gram` works in float64, and `precise_entry` in mpmath. Both get J by integrating over the first
normal variable, which shares nothing with the expansions that the library uses. A smooth
activation gets a double integral, and sampled heads get their gradients by complex steps.
"""

import itertools

import mpmath as mp
import numpy as np
from scipy.special import erf, ndtr

import rfkernels as rk
from rfkernels._kernels.combined import is_made_by
from rfkernels._kernels.operations import TANGENT
from rfkernels._kernels.sampling.seeds import standard_normals

NODES, NODE_WEIGHTS = np.polynomial.legendre.leggauss(96)
TAIL = 9.5  # The normal density is below 1e-19 beyond this.


# These take complex numbers, so that Im f(x + ih) / h is the derivative to the last digit.
STEP = 1e-100
ACTIVATIONS = {
    "gelu": lambda x: x * (1 + erf(x / 2**0.5)) / 2,
    "erf": erf,
    "sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "tanh": np.tanh,
    "identity": lambda x: x,
}


def is_tangent(kernel):
    return is_made_by(kernel, TANGENT)


def plain(kernel):
    """The kernel that holds the layer's parameters."""
    return kernel.kernel if is_tangent(kernel) else kernel


def activation_of(kernel):
    if isinstance(kernel, rk.SmoothAttentionKernel):
        return ACTIVATIONS.get(kernel.activation, kernel.activation)
    return np.exp if isinstance(kernel, rk.ExpAttentionKernel) else lambda x: x * (x.real > 0)


def pairs(kernel, sequence):
    """The queries and keys of all pairs, with the offset appended."""
    tokens = np.asarray(sequence, dtype=float)
    queries, keys = {
        "first": (tokens[:1], tokens[1:]),
        "last": (tokens[-1:], tokens[:-1]),
        "mean": (tokens.mean(axis=0)[None], tokens),
        "all": (tokens, tokens),
    }[kernel.query]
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


def snapped(rho):
    return np.where(np.abs(rho) > 1 - 1e-13, np.sign(rho), rho)


def kappa_slope(rho):
    return (np.pi - np.arccos(snapped(rho))) / (2 * np.pi)


def shifted_relu(a, b, rho, slope_instead=False):
    """J(a, b, rho), or dJ/drho, by Gauss quadrature in pieces around the inner bend."""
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
        both = ndtr(centre / r) if slope_instead else (z + a) * inner
        total += np.sum(both * density(z) * NODE_WEIGHTS * (right - left) / 2, axis=-1)
    return total


def grid(kernel, sigma):
    """Nodes and weights for a normal mean. A pole near the real axis needs a short step."""
    step = 0.9 / np.hypot(1, sigma) * (0.6 if kernel.activation in ("gelu", "erf") else 0.25)
    z = np.arange(-int(TAIL / step), int(TAIL / step) + 1) * step
    return z, density(z) * step


def smooth_mean(kernel, function, h, s, h2, s2, rho):
    """E[function(score) function(score')], for a column of pairs against a row."""
    z, weights = grid(kernel, max(s.max(), s2.max()))
    total, r = 0, np.sqrt((1 - rho) * (1 + rho))[..., None]
    for node, weight in zip(z, weights, strict=True):
        inner = function(h2[:, None] + s2[:, None] * (rho[..., None] * node + r * z)) @ weights
        total += weight * function(h + s * node) * inner
    return total


def head_outputs(kernel, weights, sequence):
    """The feature of each head, whose `weights` may be complex."""
    if isinstance(kernel, rk.MLPKernel):
        return activation_of(kernel)(weights @ np.append(sequence, 1.0))[:, None]
    q, k = pairs(kernel, sequence)
    scores = (q @ weights * k).sum(axis=-1)
    if not isinstance(kernel, rk.SoftmaxAttentionKernel):
        return activation_of(kernel)(scores) @ k / len(k)
    by_query = scores.reshape(len(weights), len(sequence) if kernel.query == "all" else 1, -1)
    attention = np.exp(by_query - by_query.real.max(axis=2, keepdims=True))
    attention /= attention.sum(axis=2, keepdims=True) * by_query.shape[1]
    return attention.reshape(scores.shape) @ k


def features(kernel, X, width, seed=0, head_dim=None):
    """For a tangent kernel, the gradients of the layer's output in its standard normals."""
    tangent, kernel, (length, d) = is_tangent(kernel), plain(kernel), np.shape(X[0])
    if isinstance(kernel, rk.MLPKernel):
        shape, n_values, mean, root = (length * d + 1,), 1, 0, (length + 1) ** -0.5
    else:
        shape, n_values = (2, d + 1, head_dim) if head_dim else (d + 1, d + 1), d + 1
        mean, root = mean_weights(kernel, d), kernel.weight_variance**0.5
    normals = standard_normals(seed, range(width), np.prod(shape) + n_values)
    noise, values = normals[:, :-n_values].reshape(width, *shape), normals[:, -n_values:]
    if head_dim:
        noise = np.array([Q @ K.T for Q, K in noise]) / np.sqrt(head_dim)
    rows = []
    for sequence in X:
        columns = [head_outputs(kernel, mean + root * noise, sequence)]
        for place in np.ndindex(shape) if tangent else ():
            nudged = noise.astype(complex)
            nudged[:, *place] += STEP * 1j
            outputs = head_outputs(kernel, mean + root * nudged, sequence)
            columns.append(np.sum(outputs * values, axis=1).imag / STEP)
        rows.append(np.column_stack(columns).ravel())
    return np.array(rows) / np.sqrt(width)


def own_features(kernel, X):
    own = plain(kernel)
    return features(kernel, X, own.width, own.seed, own.head_dim)


def entry(kernel, x, y, shifted_relu=shifted_relu):
    tangent, kernel = is_tangent(kernel), plain(kernel)
    if isinstance(kernel, rk.MLPKernel):
        z, w = np.append(x, 1.0), np.append(y, 1.0)
        sizes = norms(z) * norms(w)
        rho = np.clip(z @ w / sizes, -1, 1)
        return sizes * (kappa(rho) + tangent * rho * kappa_slope(rho)) / (len(x) + 1)
    (q, k, h, s), (q2, k2, h2, s2) = scores(kernel, x), scores(kernel, y)
    covariance = kernel.weight_variance * (q @ q2.T) * (k @ k2.T)
    h, s = h[:, None], s[:, None]
    rho = np.clip(divide(covariance, s * s2), -1, 1)
    if isinstance(kernel, rk.ExpAttentionKernel):
        g = slopes = np.exp(h + h2 + (s**2 + s2**2) / 2 + covariance)
    elif isinstance(kernel, rk.BiasedAttentionKernel):
        a, b = divide(h, s), divide(h2, s2)
        g = s * s2 * shifted_relu(a, b, rho)
        slopes = tangent and shifted_relu(a, b, snapped(rho), slope_instead=True)
    elif isinstance(kernel, rk.SmoothAttentionKernel):
        act, law = activation_of(kernel), (h, s, h2, s2, rho)
        g = smooth_mean(kernel, act, *law)
        slopes = tangent and smooth_mean(kernel, lambda x: act(x + STEP * 1j).imag / STEP, *law)
    else:
        g, slopes = s * s2 * kappa(rho), kappa_slope(rho)
    return np.mean((g + covariance * slopes if tangent else g) * (k @ k2.T))


def gram(kernel, X, Y=None, **options):
    if isinstance(plain(kernel), rk.SoftmaxAttentionKernel):
        return own_features(kernel, X) @ own_features(kernel, X if Y is None else Y).T
    return np.array([[entry(kernel, x, y, **options) for y in (X if Y is None else Y)] for x in X])


def precise_shifted_relu(a, b, rho, tangent=False):
    r = mp.sqrt(max(1 - rho * rho, mp.mpf(10) ** -60))

    def integrand(z):
        centre = b + rho * z
        ratio = max(min(centre / r, 40), -40)
        product = (z + a) * (centre * mp.ncdf(ratio) + r * mp.npdf(ratio))
        return (product + tangent * rho * mp.ncdf(ratio)) * mp.npdf(z)

    bends = [(-b + step * r) / rho for step in (-10, -3, 3, 10)] if rho else []
    edges = {min(max(z, -a, -TAIL), TAIL) for z in (-TAIL, -3, 3, TAIL, *bends)}
    return mp.quad(integrand, sorted(edges), method="gauss-legendre", maxdegree=4)


@mp.workdps(40)
def precise_entry(kernel, x, y):
    tangent, kernel = is_tangent(kernel), plain(kernel)

    def precise_kappa(rho):
        rho = max(min(rho, 1), -1)
        return ((1 + tangent) * rho * (mp.pi - mp.acos(rho)) + mp.sqrt(1 - rho * rho)) / (2 * mp.pi)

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
            g = mp.exp(h + h2 + (s**2 + s2**2) / 2 + covariance) * (1 + tangent * covariance)
        elif s * s2 == 0:
            g = 0
        elif isinstance(kernel, rk.BiasedAttentionKernel):
            g = s * s2 * precise_shifted_relu(h / s, h2 / s2, covariance / (s * s2), tangent)
        else:
            g = s * s2 * precise_kappa(covariance / (s * s2))
        terms.append(g * mp.fdot(k, k2))
    return mp.fsum(terms) / len(terms)


def size_and_conditioning(kernel, sequence):
    """S and A in the promised bound, error <= epsilon * A * S(x) * S(x')."""
    kernel = plain(kernel)
    if isinstance(kernel, rk.MLPKernel):
        return norms(np.append(sequence, 1.0)) / np.sqrt(len(sequence) + 1), 1.0
    q, k, h, s = scores(kernel, sequence)
    bias = np.linalg.norm(mean_weights(kernel, q.shape[1] - 1), 2)
    if isinstance(kernel, rk.SoftmaxAttentionKernel):
        return np.mean(norms(k) * np.hypot(1, s)), 1.0
    if isinstance(kernel, rk.SmoothAttentionKernel):
        z, weights = grid(kernel, s.max())
        squares = activation_of(kernel)(h[:, None] + s[:, None] * z) ** 2 @ weights
        return np.mean(np.sqrt(squares) * norms(k)), 1.0
    if isinstance(kernel, rk.ExpAttentionKernel):
        conditioning = np.max(s**2 + bias * norms(q) * norms(k)) / 5
        return np.mean(np.exp(h + s**2) * norms(k)), max(1, conditioning)
    return np.mean(np.hypot(s, h) * norms(k)), max(1, bias / (20 * np.sqrt(kernel.weight_variance)))


def allowed_error(kernel, X, Y=None, dtype=np.float64):
    (sizes, a), (sizes2, a2) = (
        np.transpose([size_and_conditioning(kernel, sequence) for sequence in side])
        for side in (X, X if Y is None else Y)
    )
    epsilon = 1e-5 if dtype == np.float32 else 1e-11 if is_tangent(kernel) else 1e-12
    epsilon = max(epsilon, getattr(plain(kernel), "tol", 0))
    return epsilon * np.maximum.outer(a, a2) * np.outer(sizes, sizes2) + np.finfo(dtype).tiny


def assert_accurate(computed, expected, kernel, X, Y=None):
    __tracebackhide__ = True
    assert computed.shape == np.shape(expected)
    share = np.abs(computed - expected) / allowed_error(kernel, X, Y, computed.dtype)
    assert share.max() <= 1, f"{share.max():.3g} times the allowed error"


def assert_close(computed, expected, tolerance=1e-13):
    assert computed.shape == expected.shape
    np.testing.assert_allclose(computed, expected, rtol=0, atol=tolerance * np.abs(expected).max())

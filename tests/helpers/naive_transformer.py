"""Slow twins of the transformer: its recursion by direct sums, and its network by complex steps."""

import mpmath as mp
import numpy as np

from rfkernels._kernels.sampling.seeds import standard_normals

STEP = 1e-100


class Floats:
    """Long doubles, in which parallel tokens still need their rounding removed."""

    pi, gap = 4 * np.arctan(np.longdouble(1)), 1e-14
    sqrt, exp, arccos = np.sqrt, np.exp, np.arccos

    def number(value):
        return np.asarray(value, dtype=np.longdouble)[()]


class Precise:
    """For use within mp.workdps(40)."""

    pi, gap = mp.pi, 1e-35
    sqrt, exp, arccos, number = (np.frompyfunc(f, 1, 1) for f in (mp.sqrt, mp.exp, mp.acos, mp.mpf))


def parts(kernel):
    """The kernel that holds the parameters, and whether this is its tangent kernel."""
    return getattr(kernel, "kernel", kernel), hasattr(kernel, "kernel")


def visible(kernel, length):
    return np.tri(length, dtype=int) if kernel.causal else np.ones((length, length), dtype=int)


def pooling(kernel, length):
    first, last = np.eye(length)[[0, -1]]
    return {"mean": np.full(length, 1 / length), "first": first, "last": last}[kernel.pooling]


def token_matrices(kernel, x, y, m=Floats):
    """The NNGP and the NTK of each token of x with each of y."""
    beta, a, b = map(m.number, (kernel.score_scale, kernel.attention_gain, kernel.mlp_gain))
    sides = [m.number(np.c_[tokens, np.full(len(tokens), kernel.offset)]) for tokens in (x, y)]
    pairs = [(0, 0), (1, 1), (0, 1)]
    sigma = {(i, j): sides[i] @ sides[j].T for i, j in pairs}
    theta = dict(sigma)

    def normalised():
        roots = [m.sqrt(sigma[i, i].diagonal()) for i in (0, 1)]
        C, P = (
            {(i, j): v[i, j] / np.outer(roots[i], roots[j]) for i, j in pairs}
            for v in (sigma, theta)
        )
        return {pair: np.where(abs(c) > 1 - m.gap, np.sign(c), c) for pair, c in C.items()}, P

    def relu(rho):
        slope = (m.pi - m.arccos(rho)) / (2 * m.pi)
        return rho * slope + m.sqrt(1 - rho * rho) / (2 * m.pi), slope

    def moments(rho):
        if kernel.attention == "exp":
            return [m.exp(beta**2 * (1 + rho))] * 2
        g, slope = relu(rho) if kernel.attention == "relu" else (rho, 1)
        return beta**2 * g, slope

    def key_weights(c):
        weights = m.number(visible(kernel, len(c)).astype(float))
        if kernel.attention == "softmax":
            weights = weights * m.exp(beta * c)
        return weights / weights.sum(axis=1, keepdims=True)

    for _ in range(kernel.depth):
        C, P = normalised()
        w = [key_weights(C[0, 0]), key_weights(C[1, 1])]
        for i, j in pairs:
            c, p = C[i, j], P[i, j]
            if kernel.attention == "softmax":
                branch, rest = w[i] @ c @ w[j].T, w[i] @ p @ w[j].T
            else:  # On the axes (t, u, i, j).
                s, q = c[:, :, None, None], p[:, :, None, None]
                g, slope = moments(s * c)
                means = w[i][:, None, :, None] * w[j][None, :, None, :]
                branch = (means * g * c).sum(axis=(2, 3))
                rest = g * p + beta**2 * slope * c * (2 * s * c + q * c + s * p)
                rest = (means * rest).sum(axis=(2, 3))
            sigma[i, j] = sigma[i, j] + a * a * branch
            theta[i, j] = theta[i, j] + a * a * (2 * branch + rest)
        C, P = normalised()
        for pair in pairs:
            g, slope = relu(C[pair])
            sigma[pair] = sigma[pair] + 2 * b * b * g
            theta[pair] = theta[pair] + 2 * b * b * (g + slope * (C[pair] + P[pair]))
    C, P = normalised()
    return C[0, 1].astype(float), (C[0, 1] + P[0, 1]).astype(float)


def gram(kernel, X, Y=None, per_token=False, m=Floats):
    kernel, tangent = parts(kernel)

    def entry(x, y):
        matrix = token_matrices(kernel, x, y, m)[tangent]
        return matrix if per_token else pooling(kernel, len(x)) @ matrix @ pooling(kernel, len(y))

    return np.block([[entry(x, y) for y in (X if Y is None else Y)] for x in X])


def allowed_error(kernel, X, Y=None, per_token=False, epsilon=1e-11):
    """Epsilon times the depth, and for the NTK times the tokens' own sizes."""
    kernel, tangent = parts(kernel)

    def sizes(x):
        roots = np.sqrt(token_matrices(kernel, x, x)[tangent].diagonal())
        return roots if per_token else [pooling(kernel, len(x)) @ roots]

    rows, columns = (np.concatenate([*map(sizes, side)]) for side in (X, X if Y is None else Y))
    return epsilon * kernel.depth * np.outer(rows, columns)


def weights_of(kernel, d, width, heads, head_dim, seed):
    """By the numbers that name their random streams."""
    inner, shapes = heads * head_dim, {0: (width, d + 1), 1: (width,)}
    block = [(inner, width)] * 3 + [(width, inner), (4 * width, width), (width, 4 * width)]
    shapes |= dict(enumerate(block * kernel.depth, start=2))
    return {
        k: standard_normals(seed, range(k, k + 1), int(np.prod(shape))).reshape(shape)
        for k, shape in shapes.items()
        if not (kernel.attention == "softmax" and k % 6 == 3)
    }


def hidden(kernel, weights, head_dim, x):
    """The last layer's normalised tokens. The `weights` may be complex."""

    def norm(z):
        return z / np.sqrt((z * z).mean(axis=1, keepdims=True))

    def linear(k, z):
        return z @ weights[k].T / np.sqrt(z.shape[1])

    def relu(z):
        return z * (z.real > 0)

    z, seen = np.c_[x, np.full(len(x), kernel.offset)] @ weights[0].T, visible(kernel, len(x))
    for k in range(2, 2 + 6 * kernel.depth, 6):
        q, v = linear(k, norm(z)), linear(k + 2, norm(z))
        keys, outputs = q if kernel.attention == "softmax" else linear(k + 1, norm(z)), []
        for head in np.arange(q.shape[1]).reshape(-1, head_dim):
            scores = kernel.score_scale * q[:, head] @ keys[:, head].T
            if kernel.attention == "softmax":
                terms = seen * np.exp(scores / head_dim)
                outputs.append(terms @ v[:, head] / terms.sum(axis=1, keepdims=True))
            else:
                act = {"relu": relu, "exp": np.exp, "identity": np.positive}[kernel.attention]
                terms = seen * act(scores / np.sqrt(head_dim))
                outputs.append(terms @ v[:, head] / seen.sum(axis=1, keepdims=True))
        z = z + kernel.attention_gain * linear(k + 3, np.hstack(outputs))
        z = z + kernel.mlp_gain * np.sqrt(2) * linear(k + 5, relu(linear(k + 4, norm(z))))
    return norm(z)


def token_features(kernel, x, width, heads, head_dim, seed=0):
    """For a tangent kernel, the gradient of each token's output in every weight."""
    kernel, tangent = parts(kernel)
    weights = weights_of(kernel, x.shape[1], width, heads, head_dim, seed)
    if not tangent:
        return hidden(kernel, weights, head_dim, x) / np.sqrt(width)
    columns = []
    for k, matrix in weights.items():
        for place in np.ndindex(matrix.shape):
            nudged = weights | {k: matrix.astype(complex)}
            nudged[k][place] += STEP * 1j
            columns.append((hidden(kernel, nudged, head_dim, x) @ nudged[1]).imag / STEP)
    return np.column_stack(columns) / np.sqrt(width)

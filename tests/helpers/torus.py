"""At d = 2 a query and a key are two angles, so a Fourier transform diagonalises every kernel.

This gives norms from function values alone, sharing no formula with the library's harmonics.
"""

import numpy as np


def grid(size, tokens=2):
    """Every sequence of `tokens` points of a regular polygon."""
    angles = np.stack(np.meshgrid(*[np.arange(size) * 2 * np.pi / size] * tokens, indexing="ij"))
    return np.stack([np.cos(angles), np.sin(angles)], axis=-1).reshape(tokens, -1, 2).swapaxes(0, 1)


def transform(values, size, tokens=2):
    return np.fft.fftn(values.reshape((size,) * tokens)) / size**tokens


def eigenvalues(kernel, size, tokens=2):
    X = grid(size, tokens)
    return transform(kernel(X[:1], X)[0], size, tokens).real


def squared_norm(f, eigenvalues, max_degree):
    """The sum of f's energies over `eigenvalues`, at frequencies up to `max_degree`."""
    size, tokens = 2 * max_degree + 2, eigenvalues.ndim
    kept = np.ix_(*[np.arange(-max_degree, max_degree + 1)] * tokens)
    energies = np.abs(transform(f(grid(size, tokens)), size, tokens)) ** 2
    return np.sum(energies[kept] / eigenvalues[kept])

"""The Mercer spectrum of the attention and exp kernels on independent uniform tokens."""

from dataclasses import dataclass

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray, check_integer
from rfkernels._kernels.base import Kernel
from rfkernels._runtime.memory import require_memory
from rfkernels._theory.assumptions import Model, model_of
from rfkernels._theory.eigenvalues import Eigenvalues
from rfkernels._theory.sphere import harmonic_count


@dataclass(frozen=True, eq=False)
class Spectrum:
    """The distinct eigenvalues of a kernel. The arrays are read-only.

    Attributes
    ----------
    eigenvalues : ndarray of shape (m,)
        In descending order.
    multiplicities : ndarray of shape (m,)
        Floats, since they soon outgrow 64-bit integers.
    degrees : ndarray of shape (m, 2)
        The harmonic degrees of the eigenfunctions, in the query and in the key.
    trace : float
        The mean of ``K(x, x)``, which is the sum over all degrees, those left out included.
    """

    eigenvalues: FloatArray
    multiplicities: FloatArray
    degrees: IntArray
    trace: float


def spectrum(kernel: Kernel, *, d: int, n_keys: int, max_degree: int) -> Spectrum:
    """Compute the Mercer eigenvalues of a kernel, for independent uniform unit tokens.

    Parameters
    ----------
    kernel : AttentionKernel or ExpAttentionKernel
        With the default offset and query; or its ``ntk()``, or a multiple of either. For any
        other, see `empirical_spectrum`.
    d : int
        The dimension of the tokens, at least 2.
    n_keys : int
        The number of keys.
    max_degree : int
        The highest harmonic degree, in the query and in the key.

    Returns
    -------
    Spectrum
        With ``eigenvalues`` in descending order and their ``multiplicities``, both of shape
        (m,) for m = (max_degree + 1)², their ``degrees`` (query, key) of shape (m, 2), and the
        kernel's whole ``trace``.

    Examples
    --------
    >>> import rfkernels as rk
    >>> result = rk.spectrum(rk.AttentionKernel(), d=16, n_keys=16, max_degree=1)
    >>> result.eigenvalues.round(4).tolist()
    [0.2319, 0.0049, 0.0012, 0.0]
    >>> result.multiplicities.tolist(), result.degrees.tolist()
    ([1.0, 16.0, 16.0, 256.0], [[0, 0], [1, 0], [0, 1], [1, 1]])
    """
    d = check_integer(d, "d", minimum=2)
    alternative = "empirical_spectrum(kernel, X) works for any kernel."
    return spectrum_of(
        model_of(kernel, d, ("attention", "exp"), "spectrum", alternative),
        d,
        check_integer(n_keys, "n_keys", minimum=1),
        check_integer(max_degree, "max_degree", minimum=0),
    )


def spectrum_of(model: Model, d: int, n_keys: int, max_degree: int) -> Spectrum:
    size = max_degree + 1
    require_memory(80 * size**2, f"A spectrum up to degree {max_degree:,}", "Lower max_degree.")
    if harmonic_count(max_degree, d) > 1e154:
        raise OverflowError(
            f"At d={d}, the multiplicities of degree {max_degree} are too large for a float. "
            "Lower max_degree."
        )
    one_key = Eigenvalues(model, d, max_degree)
    table = one_key.table()
    table[:, 1:] /= n_keys  # Averaging over the keys shrinks whatever varies with the key.
    counts = np.array([harmonic_count(a, d) for a in range(size)], dtype=np.float64)
    a, b = np.unravel_index(np.argsort(-table, axis=None, kind="stable"), table.shape)
    eigenvalues, multiplicities = table[a, b], counts[a] * counts[b]
    degrees = np.column_stack([a, b])
    for array in (eigenvalues, multiplicities, degrees):
        array.flags.writeable = False
    return Spectrum(eigenvalues, multiplicities, degrees, one_key.trace(n_keys))

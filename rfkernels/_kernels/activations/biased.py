"""The kernel of ReLU attention with a mean added to the weights."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rfkernels._base.checks import FloatArray, RealArray, check_integer, must_be, real_array
from rfkernels._base.samples import Samples
from rfkernels._gram.batch import Batch
from rfkernels._gram.matrix import gram_matrix
from rfkernels._kernels.activations import hermite
from rfkernels._kernels.activations.biased_loop import (
    TABLE_TERMS,
    TANGENT_TERMS,
    add_biased_tangents,
    add_biased_terms,
)
from rfkernels._kernels.activations.relu import ReLU
from rfkernels._kernels.attention.activation import Activation, prepare_pairs
from rfkernels._kernels.attention.kernel import AttentionBase
from rfkernels._kernels.attention.terms import Output
from rfkernels._kernels.base import Request, read_both
from rfkernels._kernels.parameters import parameter

_MOST_TERMS = 50_000  # Longer tables would not fit in a thread's workspace.
_LENGTHS = np.maximum(np.arange(2.0**14), 1)  # Those of the series for self-attention.


class ShiftedReLU(ReLU):
    """ReLU, with the exact terms of weights that have a mean."""

    loops, weigh = (add_biased_terms, add_biased_tangents), staticmethod(hermite.weigh_shifts)
    # The shortcut for self-attention needs a mean of 0.
    prepare, entry_cost = Activation.prepare, Activation.entry_cost
    series_gap, loop_cost = 0.4, 120
    advice = ReLU.advice._replace(
        overflow="scale the tokens down, or lower bias / sqrt(weight_variance)"
    )

    @property
    def expanded_width(self) -> int:  # type: ignore[override]
        return TANGENT_TERMS if self.tangent else int(max(TABLE_TERMS.values()))

    def expand(self, table: RealArray) -> RealArray:
        if not self.tangent:
            return hermite.tabulate(table.ravel(), TABLE_TERMS[table.dtype])
        whole = hermite.tabulate(table.ravel(), TANGENT_TERMS)
        whole[:, hermite.COEFFICIENTS :] *= np.sqrt(1 + np.arange(TANGENT_TERMS))
        return whole

    def true_sizes(self, table: RealArray) -> FloatArray:
        # Below zero, J(a, a, 1) falls as the normal density does.
        return np.asarray(np.exp(np.minimum(table[:, 0], 0) ** 2 / -4))

    def series_tails(self, table: FloatArray) -> tuple[FloatArray, FloatArray]:
        # The l a_l^2 are the squared coefficients of a step, whose series falls by at most
        # exp(-a^2 / 2) arccos(rho) / 2 pi from 1 to rho. Take rho^(L - 1) = 0.28, for L > 1.
        tails = (1 + self.tangent * _LENGTHS) / (2 * _LENGTHS * np.sqrt(_LENGTHS))
        return np.sqrt(tails), np.exp(np.clip(table[:, hermite.SHIFT], 0, 20) ** 2 / -4)

    def coefficients(self, table: FloatArray) -> Iterator[FloatArray]:
        yield from table[:, hermite.COEFFICIENTS : hermite.COEFFICIENTS + 2].T
        higher = hermite.from_degree_two(table[:, hermite.SHIFT].copy(), table[:, hermite.DENSITY])
        for n, coefficients in enumerate(higher, start=3):
            yield coefficients * math.sqrt(n) if self.tangent else coefficients


class BoundedGram(NamedTuple):
    """A Gram matrix from a cut series, and a bound on each entry's distance from the exact one."""

    gram: FloatArray
    error_bound: FloatArray


class BiasedAttentionKernel(AttentionBase):
    """The infinite-width kernel of ReLU attention whose random weights have a mean (BRFA).

    A head draws W with independent N(W0, v) entries, and maps a sequence to the mean over its
    (query, key) pairs of ``relu(q @ W @ k) * k``. With ``h = q @ W0 @ k`` and
    ``s = sqrt(v) |q| |k|``, the kernel is the mean over pairs from each sequence of::

        s s' J(h / s, h' / s', cos(q, q') cos(k, k')) <k, k'>
        J(a, b, r) = E[relu(Z + a) relu(Z' + b)],  for standard normals of correlation r

    Parameters
    ----------
    bias : float, or array of shape (d, d) or (d + 1, d + 1)
        The mean W0. A number, of either sign, multiplies the (d, d) identity. A (d, d) matrix is
        padded with zeros where it meets the offset. Rows meet the query, and columns the key.
    weight_variance, offset, query, causal
        As for `AttentionKernel`. The query "all" costs the third power of the length, or the
        fourth if most tokens are nearly parallel.

    Examples
    --------
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(5, n_keys=4, d=3)
    >>> rk.BiasedAttentionKernel(4.0)(X).shape
    (5, 5)
    """

    bias: ArrayLike = parameter(default=1.0, check=real_array)

    _activation = ShiftedReLU()

    def series(self, X: object, Y: object = None, *, terms: int) -> BoundedGram:
        """Compute the Gram matrix from the Hermite series of J, cut after `terms` terms.

        This is for studying the series, which converges slowly for parallel tokens and so on the
        diagonal. Calling the kernel gives the exact matrix.

        Parameters
        ----------
        X, Y : as for calling the kernel
        terms : int
            Keep the powers 0 to ``terms - 1`` of the correlation. At most 50,000.

        Returns
        -------
        gram : ndarray of shape (n, m)
        error_bound : ndarray of shape (n, m)
            Bounds ``abs(gram - kernel(X, Y))``, rounding aside.

        Examples
        --------
        >>> import rfkernels as rk
        >>> X = rk.datasets.sphere_sequences(5, n_keys=4, d=3)
        >>> kernel = rk.BiasedAttentionKernel()
        >>> gram, error_bound = kernel.series(X, terms=8)
        >>> bool((abs(gram - kernel(X)) <= error_bound + 1e-12).all())
        True
        """
        if (terms := check_integer(terms, "terms", minimum=1)) > _MOST_TERMS:
            raise must_be("terms", f"at most {_MOST_TERMS:,}; the kernel is their limit", terms)
        summands = hermite.CutSeries(terms), hermite.SeriesBound(terms)

        def prepare(samples: Samples, name: str) -> Batch:
            tokens, law = self._checked()._inputs(samples, name)
            sums = [Output(summand, law) for summand in summands]
            return prepare_pairs(tokens, sums, self._activation.advice, Request(name))

        rows, columns = read_both(self, X, Y)
        x, y = prepare(rows, "X"), None if columns is None else prepare(columns, "Y")
        return BoundedGram(*gram_matrix(x, y, progress="auto"))

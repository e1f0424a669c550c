"""The kernel of ReLU attention with a mean added to the weights."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rfkernels._checks import FloatArray, check_integer
from rfkernels._kernels.attention import AttentionBase
from rfkernels._kernels.pairs import Scores, Terms, sum_pairs
from rfkernels._loops.biased import TABLE_TERMS, add_biased_terms
from rfkernels._loops.hermite import (
    COEFFICIENTS,
    DENSITY,
    DISTRIBUTION,
    add_series_bounds,
    add_series_terms,
    tabulate,
)
from rfkernels._loops.products import Array

_MOST_TERMS = 50_000  # Longer tables would not fit in a thread's workspace.


class Series(NamedTuple):
    """A Gram matrix from a cut series, and a bound on each entry's distance from the exact one."""

    gram: FloatArray
    error_bound: FloatArray


class BiasedAttentionKernel(AttentionBase):
    """The infinite-width kernel of ReLU attention whose random weights have a mean (BRFA).

    A head draws W with independent N(W0, v) entries, and maps a sequence to the mean over its
    (query, key) pairs of ``relu(q @ W @ k) * k``. With h = q @ W0 @ k and s = sqrt(v) |q| |k|, the
    kernel is the mean over pairs from each sequence of::

        s s' J(h / s, h' / s', cos(q, q') cos(k, k')) <k, k'>
        J(a, b, r) = E[relu(Z + a) relu(Z' + b)],  for standard normals of correlation r

    Parameters
    ----------
    bias : float, or array of shape (d, d) or (d + 1, d + 1)
        The mean W0. A number, of either sign, multiplies the (d, d) identity. A (d, d) matrix is
        padded with zeros where it meets the offset. Rows meet the query, and columns the key.
    weight_variance : float
        The variance v of each weight.
    offset : float
        The constant appended to every token.
    query : {"first", "mean", "all"}
        As for `AttentionKernel`. "all" costs the fourth power of the length.

    Examples
    --------
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(5, n_keys=4, d=3)
    >>> rk.BiasedAttentionKernel(4.0)(X).shape
    (5, 5)
    """

    _activation = "relu"
    _overflow_remedy = "scale the tokens down, or lower bias / sqrt(weight_variance)"

    def __init__(
        self,
        bias: ArrayLike = 1.0,
        *,
        weight_variance: float = 0.25,
        offset: float = 1.0,
        query: str = "first",
    ) -> None:
        self.bias = bias
        self.weight_variance = weight_variance
        self.offset = offset
        self.query = query

    def series(self, X: object, Y: object = None, *, terms: int) -> Series:
        """Compute the Gram matrix from the Hermite series of J, cut after `terms` terms.

        This is for studying the series, which converges slowly for parallel tokens and so on the
        diagonal. Calling the kernel gives the exact matrix.

        Parameters
        ----------
        X, Y : sequences
            As for calling the kernel.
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
        terms = check_integer(terms, "terms", minimum=1)
        if terms > _MOST_TERMS:
            raise ValueError(
                f"terms must be at most {_MOST_TERMS:,}; call the kernel for the limit."
            )
        rows, columns = self._read_both(X, Y)
        x = self._prepare(rows)
        y = None if columns is None else self._prepare(columns, name="Y")
        blocks = (
            partial(sum_pairs, loop, expand=partial(expand, terms=terms), expanded_width=terms)
            for loop, expand in ((add_series_terms, _cut_table), (add_series_bounds, _tail_table))
        )
        return Series(*(self._gram(x, y, progress="auto", block=block) for block in blocks))

    @staticmethod
    def _weigh(scores: Scores) -> Terms:
        return Terms(scores.log_sigmas, scores.shifts[:, np.newaxis], np.hypot(1.0, scores.shifts))

    def _block(self, x: Any, y: Any) -> FloatArray:
        return sum_pairs(add_biased_terms, x, y, _full_table, max(TABLE_TERMS.values()))


def _full_table(shifts: Array) -> Array:
    return tabulate(shifts.ravel(), TABLE_TERMS[shifts.dtype])


def _cut_table(shifts: Array, terms: int) -> Array:
    return np.ascontiguousarray(tabulate(shifts.ravel(), terms)[:, : COEFFICIENTS + terms])


def _tail_table(shifts: Array, terms: int) -> Array:
    """Tabulate sqrt(T(a)), where T(a) = J(a, a, 1) less the squared coefficients that are kept."""
    # From two terms on T is even, and at -|a| the subtraction does not cancel.
    a = -np.abs(shifts.ravel())
    table = tabulate(a, terms)
    whole = (a * a + 1) * table[:, DISTRIBUTION] + a * table[:, DENSITY]
    tails = np.maximum(whole - np.sum(table[:, COEFFICIENTS:] ** 2, axis=1), 0.0)
    if terms == 1:
        tails += tabulate(shifts.ravel(), terms)[:, DISTRIBUTION] ** 2
    return np.column_stack([np.sqrt(tails), np.full(len(a), float(terms))])

"""The class of every target: a sum of terms, averaged over the keys."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from rfkernels._base.checks import FloatArray, check_real, first_non_finite
from rfkernels._base.sequences import Sequences, as_sequences
from rfkernels._targets import sums
from rfkernels._targets.terms import Term, constant_term
from rfkernels._targets.wide import wide_arithmetic

_WORKSPACE = 2**21  # Coordinates of tokens evaluated at once.


@dataclass(frozen=True, eq=False, repr=False)
class Target:
    """A function ``f(x) = mean_i F(x_0, x_i)`` of a sequence: a query, then its keys.

    Targets come from the functions of this module, and never change. They can be called on data,
    added to each other or to a number, subtracted, and multiplied or divided by a number.

    Attributes
    ----------
    d : int or None
        The dimension of the tokens. It is None for a function of the plain correlation alone,
        if none was given: that can be evaluated, but has no complexity or norm.

    Examples
    --------
    >>> import rfkernels as rk
    >>> f = rk.targets.key_power([1, 0], 2) + 10 * rk.targets.query_power([0, 1], 1)
    >>> f([[[0, 1], [1, 0], [3, 0]]]).tolist()
    [15.0]
    """

    d: int | None
    _terms: tuple[Term, ...]

    __array_ufunc__ = None  # A NumPy number times a target is ours to answer.

    @wide_arithmetic
    def __call__(self, X: object) -> FloatArray:
        """Evaluate the target. Tokens are taken as they are, whatever their norm.

        Parameters
        ----------
        X : array of shape (n, tokens, d), list of (tokens_i, d) arrays, or Sequences
            Token 0 of each sequence is its query.

        Returns
        -------
        ndarray of shape (n,)
        """
        sequences = self._read(X)
        tokens, offsets = sequences.tokens, sequences.offsets
        values, parts = np.zeros((2, len(sequences)))
        may_cancel = any(term.size > sums.LARGE_COEFFICIENT for term in self._terms)
        step = _WORKSPACE // max(tokens.shape[1], 1) + 2
        with np.errstate(over="ignore", invalid="ignore"):
            for start in range(0, len(tokens), step):
                rows = np.arange(start, min(start + step, len(tokens)))
                owners = np.searchsorted(offsets, rows, side="right") - 1
                is_key = rows != offsets[owners]
                owners = owners[is_key]
                queries, keys = tokens[offsets[owners]], tokens[rows[is_key]]
                for term in self._terms:
                    np.add.at(values, owners, summands := term(queries, keys))
                    if may_cancel:
                        np.add.at(parts, owners, np.abs(summands))
        if (position := first_non_finite(values)) is not None:
            raise OverflowError(
                f"The target overflows on sequence {position[0]} of X. Use shorter tokens."
            )
        if may_cancel and len(self._terms) > 1 and len(values):
            sums.require_digits(Decimal(np.abs(values).max()), Decimal(parts.max()), "its value")
        return values / (sequences.lengths - 1)

    @wide_arithmetic
    def __add__(self, other: Target | float) -> Target:
        if isinstance(other, numbers.Real):
            constant = Decimal(check_real(other, "A number that is added to a target"))
            return Target(self.d, (*self._terms, constant_term(constant))) if constant else self
        if not isinstance(other, Target):
            return NotImplemented
        return Target(shared_dimension(self, other, "add", "to"), self._terms + other._terms)

    def __radd__(self, other: float) -> Target:
        return self.__add__(other)

    def __sub__(self, other: Target | float) -> Target:
        if not isinstance(other, Target | numbers.Real):
            return NotImplemented
        return self.__add__(-other if isinstance(other, Target) else -float(other))

    def __rsub__(self, other: float) -> Target:
        return (-self).__add__(other)

    def __neg__(self) -> Target:
        return self * -1

    @wide_arithmetic
    def __mul__(self, factor: float) -> Target:
        if isinstance(factor, Target):
            raise TypeError(
                "f * g would multiply two means over the keys, which gives no target. To multiply "
                "key by key, before the mean, write targets.product(f, g)."
            )
        if not isinstance(factor, numbers.Real):
            return NotImplemented
        wide = Decimal(check_real(factor, "A target's factor"))
        return Target(self.d, tuple(term.scaled(wide) for term in self._terms))

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> Target:
        if not isinstance(divisor, numbers.Real):
            return NotImplemented
        return self * (1 / check_real(divisor, "A target's divisor"))

    def __repr__(self) -> str:
        terms = [*map(str, self._terms[:3]), *["..."] * (len(self._terms) > 3)]
        return f"<Target: d={self.d}, F = {' plus '.join(terms) or 0}>"

    def _read(self, X: object) -> Sequences:
        sequences = as_sequences(X)
        n, _, d = sequences.shape
        if n and self.d not in (None, d):
            raise ValueError(f"X has tokens of dimension d={d}, but the target has d={self.d}.")
        if n and sequences.lengths.min() < 2:
            raise ValueError(
                f"Sequence {np.argmin(sequences.lengths)} of X has no keys: a target takes its "
                "first token as the query, and needs at least one more."
            )
        return sequences


def shared_dimension(f: Target, g: Target, verb: str, preposition: str) -> int | None:
    if f.d and g.d and f.d != g.d:
        raise ValueError(f"Cannot {verb} a target with d={f.d} {preposition} one with d={g.d}.")
    return f.d or g.d

"""`Target`, a sum of terms averaged over the keys, and its construction from users' arguments."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
from numpy.typing import ArrayLike

from rfkernels._base.checks import (
    FloatArray,
    bad_input,
    check_count,
    check_integer,
    check_real,
    first_non_finite,
    must_be,
    real_array,
)
from rfkernels._base.messages import sample_name
from rfkernels._base.parts import owners_of, row_parts
from rfkernels._base.sequences import Sequences, as_sequences
from rfkernels._targets import sums
from rfkernels._targets.factors import Correlation, Monomial, Projection, Side, Tensor
from rfkernels._targets.series import Series
from rfkernels._targets.sums import ONE, ZERO, dot, high_precision
from rfkernels._targets.terms import HermiteTerm, SeriesTerm, Term, constant_term, is_polynomial
from rfkernels.exceptions import ParameterError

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

    __array_ufunc__ = None  # So that NumPy leaves `number * target` to `__rmul__`.

    @high_precision()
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
        with np.errstate(over="ignore", invalid="ignore"):
            for part in row_parts(len(tokens), tokens.shape[1], _WORKSPACE):
                rows = np.arange(part.start, part.stop)
                owners = owners_of(offsets, rows)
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

    @high_precision()
    def __add__(self, other: Target | float) -> Target:
        if isinstance(other, numbers.Real):
            constant = Decimal(check_real(other, "A number that is added to a target"))
            return Target(self.d, (*self._terms, constant_term(constant))) if constant else self
        if not isinstance(other, Target):
            return NotImplemented
        return Target(shared_dimension(self, other, "add", "to"), self._terms + other._terms)

    __radd__ = __add__

    def __sub__(self, other: Target | float) -> Target:
        if not isinstance(other, Target | numbers.Real):
            return NotImplemented
        return self.__add__(-other if isinstance(other, Target) else -float(other))

    def __rsub__(self, other: float) -> Target:
        return (-self).__add__(other)

    def __neg__(self) -> Target:
        return self * -1

    @high_precision()
    def __mul__(self, factor: float) -> Target:
        if isinstance(factor, Target):
            raise TypeError(
                "f * g would multiply two means over the keys, which gives no target. To multiply "
                "key by key, before the mean, write targets.product(f, g)."
            )
        if not isinstance(factor, numbers.Real):
            return NotImplemented
        scale = Decimal(check_real(factor, "A target's factor"))
        return Target(self.d, tuple(term.scaled(scale) for term in self._terms))

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> Target:
        if not isinstance(divisor, numbers.Real):
            return NotImplemented
        return self * (1 / check_real(divisor, "A target's divisor"))

    def __repr__(self) -> str:
        terms = [*map(str, self._terms[:3]), *["..."] * (len(self._terms) > 3)]
        return f"<Target: d={self.d}, F = {' plus '.join(terms) or 0}>"

    def _read(self, X: object) -> Sequences:
        sequences = Sequences(as_sequences(X))
        n, _, d = sequences.shape
        if n and self.d not in (None, d):
            raise bad_input("X", f"has tokens of dimension d={d}, but the target has d={self.d}.")
        if n and sequences.lengths.min() < 2:
            raise bad_input(
                sample_name(sequences.lengths.argmin(), "X", "Sequence"),
                "has no keys: a target takes its first token as the query, and needs at least one "
                "more.",
            )
        return sequences


def shared_dimension(f: Target, g: Target, verb: str, preposition: str) -> int | None:
    if f.d and g.d and f.d != g.d:
        raise ParameterError(f"Cannot {verb} a target with d={f.d} {preposition} one with d={g.d}.")
    return f.d or g.d


def one_power(exponent: object, name: str) -> Series:
    return Series({check_integer(exponent, name, minimum=0): ONE})


def projection_target(side: Side, beta: ArrayLike, g: Callable[[Decimal], Series]) -> Target:
    """A function of ⟨beta, x⟩. `g` takes |beta|, and gives its series in ⟨beta, x⟩ / |beta|."""
    vector = real_array(beta, "beta")
    if vector.ndim != 1 or vector.size == 0:
        raise bad_input("beta", f"must have shape (d,), got {vector.shape}.")
    direction, exact = _split_size(vector)[1], [Decimal(x) for x in vector.tolist()]
    size = dot(exact, exact).sqrt()
    unit = tuple(x / size for x in exact) if size else tuple(map(Decimal, direction.tolist()))
    return Target(len(vector), (SeriesTerm(g(size), Projection(side, direction, unit)),))


def correlation_target(
    series: Series, d: int | None, S: ArrayLike | None, G: Target | None, G_name: str
) -> Target:
    monomials = [Monomial(ONE, ())] if G is None else _monomials(G)
    dimensions = {"d": check_count(d, "d"), G_name: None if G is None else G.d}
    correlation = Correlation(None)
    if S is not None:
        matrix = real_array(S, "S")
        if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or matrix.size == 0:
            raise bad_input("S", f"must have shape (d, d), got {matrix.shape}.")
        dimensions["S"] = len(matrix)
        if np.array_equal(matrix, matrix[0, 0] * np.eye(len(matrix))):
            series = series.stretched(Decimal(matrix[0, 0]))
        else:
            size, unit = _split_size(matrix)
            series, correlation = series.stretched(size), Correlation(unit)
    given = {name: size for name, size in dimensions.items() if size is not None}
    if len(set(given.values())) > 1:
        found = ", ".join(f"{name} gives {size}" for name, size in given.items())
        raise ParameterError(f"The dimension of the tokens is inconsistent: {found}.")
    terms = tuple(SeriesTerm(series.scaled(a), correlation, product) for a, product in monomials)
    return Target(next(iter(given.values()), None), terms)


def taylor_term(degrees: object, tensor: ArrayLike, d: int) -> SeriesTerm:
    if not isinstance(degrees, tuple) or len(degrees) != 2:
        raise must_be("tensors", "keyed by a pair of degrees (r, s)", degrees)
    r, s = (check_integer(degree, f"Each degree in {degrees}", minimum=0) for degree in degrees)
    entries = _read_tensor(tensor, f"tensors[{r}, {s}]", d, r + s)
    if r + s == 0:
        return constant_term(Decimal(entries.item()))
    size, unit = _split_size(entries)
    return SeriesTerm(Series({1: ONE}).scaled(size), Tensor(unit, (r, s)))


def hermite_term(degree: object, tensor: ArrayLike, d: int) -> HermiteTerm:
    order = check_integer(degree, "Each key of tensors", minimum=0)
    size, unit = _split_size(_read_tensor(tensor, f"tensors[{order}]", d + 1, 2 * order + 1))
    return HermiteTerm(size, order, unit)


def tensor_target(tensors: object, d: int, read_term: Callable[..., Term]) -> Target:
    """The sum of ``read_term(degree, tensor, d)`` over the items of `tensors`."""
    d = check_integer(d, "d", minimum=1)
    if not isinstance(tensors, Mapping):
        raise must_be("tensors", "a dict keyed by degree", type(tensors))
    return Target(d, tuple(read_term(*item, d) for item in tensors.items()))


def _monomials(G: object) -> list[Monomial]:
    terms = [*filter(is_polynomial, G._terms)] if isinstance(G, Target) else []
    if not isinstance(G, Target) or len(terms) < len(G._terms):
        raise ParameterError(
            f"G must be a polynomial target, without infinite or Hermite series; got {G!r:.80}. "
            "targets.taylor makes one of tensors, and targets.product multiplies any two targets.",
            argument="G",
        )
    return [monomial for term in terms for monomial in term.monomials()]


def _read_tensor(tensor: ArrayLike, name: str, length: int, axes: int) -> FloatArray:
    entries = real_array(tensor, name)
    if entries.ndim != axes or any(size != length for size in entries.shape):
        raise bad_input(name, f"must have {axes} axes of length {length}, got {entries.shape}.")
    return entries


def _split_size(array: FloatArray) -> tuple[Decimal, FloatArray]:
    """The Frobenius norm, and a copy divided by it."""
    largest = float(np.abs(array).max())
    if largest == 0:
        return ZERO, np.full(array.shape, array.size**-0.5)
    scaled = np.ascontiguousarray(array / largest)
    norm = float(np.linalg.norm(scaled))
    return Decimal(largest) * Decimal(norm), scaled / norm

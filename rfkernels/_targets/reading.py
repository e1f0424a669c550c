"""Turn the arguments of `rfkernels.targets` into terms."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from rfkernels._base.checks import FloatArray, check_count, check_integer, real_array
from rfkernels._targets.factors import Correlation, Monomial, Projection, Tensor
from rfkernels._targets.function import read_function
from rfkernels._targets.series import Series
from rfkernels._targets.target import Target
from rfkernels._targets.terms import HermiteTerm, SeriesTerm, constant_term
from rfkernels._targets.wide import ONE, ZERO, dot


def one_power(exponent: object, name: str) -> Series:
    return Series({check_integer(exponent, name, minimum=0): ONE})


def projection_target(side: Literal["query", "key"], beta: ArrayLike, series: Series) -> Target:
    size, projection = _read_projection(side, beta)
    return Target(len(projection.direction), (SeriesTerm(series.stretched(size), projection),))


def function_target(side: Literal["query", "key"], beta: ArrayLike, g: object) -> Target:
    size, projection = _read_projection(side, beta)
    term = SeriesTerm(read_function(g, float(size)), projection)
    return Target(len(projection.direction), (term,))


def _read_projection(side: Literal["query", "key"], beta: ArrayLike) -> tuple[Decimal, Projection]:
    vector = real_array(beta, "beta")
    if vector.ndim != 1 or vector.size == 0:
        raise ValueError(f"beta must have shape (d,), got {vector.shape}.")
    direction, exact = _split_size(vector)[1], [Decimal(x) for x in vector.tolist()]
    size = dot(exact, exact).sqrt()
    unit = tuple(x / size for x in exact) if size else tuple(map(Decimal, direction.tolist()))
    return size, Projection(side, direction, unit)


def correlation_target(
    series: Series, d: int | None, S: ArrayLike | None, G: Target | None, G_name: str
) -> Target:
    monomials = [Monomial(ONE, ())] if G is None else _monomials(G)
    dimensions = {"d": check_count(d, "d"), G_name: None if G is None else G.d}
    correlation = Correlation(None)
    if S is not None:
        matrix = real_array(S, "S")
        if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or matrix.size == 0:
            raise ValueError(f"S must have shape (d, d), got {matrix.shape}.")
        dimensions["S"] = len(matrix)
        if np.array_equal(matrix, matrix[0, 0] * np.eye(len(matrix))):
            series = series.stretched(Decimal(matrix[0, 0]))
        else:
            size, unit = _split_size(matrix)
            series, correlation = series.stretched(size), Correlation(unit)
    given = {name: size for name, size in dimensions.items() if size is not None}
    if len(set(given.values())) > 1:
        found = ", ".join(f"{name} gives {size}" for name, size in given.items())
        raise ValueError(f"The dimension of the tokens is inconsistent: {found}.")
    terms = tuple(SeriesTerm(series.scaled(a), correlation, product) for a, product in monomials)
    return Target(next(iter(given.values()), None), terms)


def taylor_term(degrees: object, tensor: ArrayLike, d: int) -> SeriesTerm:
    if not isinstance(degrees, tuple) or len(degrees) != 2:
        raise ValueError(f"Each key of tensors must be a pair of degrees (r, s), got {degrees!r}.")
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


def check_mapping(tensors: object) -> None:
    if not isinstance(tensors, Mapping):
        raise ValueError(f"tensors must be a dict keyed by degree, got {type(tensors).__name__}.")


def _monomials(G: object) -> list[Monomial]:
    if not isinstance(G, Target):
        raise ValueError(
            f"G must be a polynomial target, got {type(G).__name__}. For a tensor, write "
            "targets.taylor({(r, s): tensor}, d=d)."
        )
    monomials: list[Monomial] = []
    for term in G._terms:
        if not isinstance(term, SeriesTerm) or term.series.infinite:
            raise ValueError(
                "G must be a polynomial target, without infinite or Hermite series. "
                "targets.product multiplies any two."
            )
        monomials += term.monomials()
    return monomials


def _read_tensor(tensor: ArrayLike, name: str, length: int, axes: int) -> FloatArray:
    entries = real_array(tensor, name)
    if entries.ndim != axes or any(size != length for size in entries.shape):
        raise ValueError(f"{name} must have {axes} axes of length {length}, got {entries.shape}.")
    return entries


def _split_size(array: FloatArray) -> tuple[Decimal, FloatArray]:
    """The Frobenius norm, and a copy divided by it."""
    largest = float(np.abs(array).max())
    if largest == 0:
        return ZERO, np.full(array.shape, array.size**-0.5)
    scaled = np.ascontiguousarray(array / largest)
    norm = float(np.linalg.norm(scaled))
    return Decimal(largest) * Decimal(norm), scaled / norm

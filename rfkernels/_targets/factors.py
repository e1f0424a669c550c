"""The factors of a monomial in a query and a key: projections, correlations and tensors.

Each factor is homogeneous in the query and in the key. Its size is kept out of it, in a Decimal
coefficient, so that no power of it overflows.
"""

import functools
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal, NamedTuple

import numpy as np

from rfkernels._base.checks import FloatArray, RealArray
from rfkernels._base.parts import row_parts
from rfkernels._runtime.memory import require_memory
from rfkernels._targets.sums import ONE, dot, expanded_square, unit_dot

Degrees = tuple[int, int]  # In the query, and in the key.
Side = Literal["query", "key"]

_WORKSPACE = 2**21  # Numbers held at once while a tensor is evaluated.


@dataclass(frozen=True, eq=False)
class Projection:
    """⟨direction, x⟩ for a unit direction, with x the query or the key."""

    side: Side
    direction: FloatArray
    exact: tuple[Decimal, ...]  # The same to all digits, since two targets may differ in the last.

    @property
    def degrees(self) -> Degrees:
        return (1, 0) if self.side == "query" else (0, 1)

    def __call__(self, queries: FloatArray, keys: FloatArray) -> FloatArray:
        return (queries if self.side == "query" else keys) @ self.direction

    def dense(self, d: int) -> FloatArray:
        return self.direction

    def __str__(self) -> str:
        return f"<beta, x_{0 if self.side == 'query' else 'i'}> / |beta|"


@dataclass(frozen=True, eq=False)
class Correlation:
    """⟨query, matrix @ key⟩. None stands for the identity."""

    matrix: FloatArray | None
    degrees = (1, 1)

    def __call__(self, queries: FloatArray, keys: FloatArray) -> FloatArray:
        mapped = queries if self.matrix is None else queries @ self.matrix
        return np.asarray(np.einsum("ij,ij->i", mapped, keys))

    def dense(self, d: int) -> FloatArray:
        return np.eye(d) if self.matrix is None else self.matrix

    def __str__(self) -> str:
        return "<x_0, x_i>" if self.matrix is None else "<x_0, S x_i> / |S|"


@dataclass(frozen=True, eq=False)
class Tensor:
    """⟨query^⊗r ⊗ key^⊗s, entries⟩. It is always a product's last factor, to the power 1."""

    entries: FloatArray
    degrees: Degrees

    def __call__(self, queries: FloatArray, keys: FloatArray) -> FloatArray:
        return contract(self.entries, [queries] * self.degrees[0] + [keys] * self.degrees[1])

    def dense(self, d: int) -> FloatArray:
        return self.entries

    def __str__(self) -> str:
        return f"a unit tensor of degrees {self.degrees}"


Factor = Projection | Correlation | Tensor

# Factors with their positive powers: any correlations first, then either one tensor, or the
# projections of the query followed by those of the key.
Product = tuple[tuple[Factor, int], ...]


class Monomial(NamedTuple):
    coefficient: Decimal
    product: Product


def is_dot_product(factor: Factor) -> bool:
    """Whether it is ⟨query, key⟩, with no matrix."""
    return isinstance(factor, Correlation) and factor.matrix is None


def degrees_of(product: Product) -> Degrees:
    r, s = (sum(factor.degrees[side] * power for factor, power in product) for side in (0, 1))
    return r, s


def contract(tensor: FloatArray, vectors: list[FloatArray]) -> FloatArray:
    """For each i, contract the tensor's axes in order with row i of each of `vectors`."""
    count, d = vectors[0].shape
    values = np.empty(count)
    for rows in row_parts(count, tensor.size // d, _WORKSPACE):
        rest = vectors[0][rows] @ tensor.reshape(d, -1)
        for vector in vectors[1:]:
            rest = (vector[rows, None] @ rest.reshape(len(rest), d, -1))[:, 0]
        values[rows] = rest[:, 0]
    return values


class TaylorTensors:
    """Frobenius inner products of the tensors of monomials, which are never formed.

    A product's tensor takes the query axes of its factors in order, then their key axes in order.
    """

    def __init__(self, d: int) -> None:
        self._d = d
        # Every degree of a series asks for the same few contractions.
        self._contract = functools.cache(self._contract_uncached)

    def inner(self, left: list[Monomial], right: list[Monomial]) -> list[Decimal]:
        """The products that add up to the inner product of two sums of monomials."""
        return [
            a * b * self._overlap(first, second)
            for a, first in left
            for b, second in right
            if degrees_of(first) == degrees_of(second)
        ]

    def squared_norm(self, monomials: list[Monomial]) -> Decimal:
        return expanded_square(self.inner(monomials, monomials))

    def _overlap(self, first: Product, second: Product) -> Decimal:
        if not first:
            return ONE
        (a, p), (b, q) = first[0], second[0]
        if type(a) is not type(b) or isinstance(a, Tensor):
            # One side is down to a given tensor, so the other is no larger when written out.
            return self._contract(first, second)
        shared = min(p, q)
        rest = self._overlap(_drop(first, shared), _drop(second, shared))
        return self._contract(((a, 1),), ((b, 1),)) ** shared * rest

    def _contract_uncached(self, first: Product, second: Product) -> Decimal:
        both = first + second
        if all(is_dot_product(factor) for factor, _ in both):
            return Decimal(self._d)
        if all(isinstance(factor, Projection) and power == 1 for factor, power in both):
            return dot(*(factor.exact for factor, _ in both if isinstance(factor, Projection)))
        # Every factor has norm 1, but for the identity.
        identities = sum(power for factor, power in both if is_dot_product(factor))
        cosine = unit_dot(dense(first, self._d), dense(second, self._d))
        return cosine * Decimal(self._d).sqrt() ** identities


def dense(product: Product, d: int) -> FloatArray:
    """The tensor as a matrix, with the query axes down and the key axes across."""
    what = f"A tensor of degrees {degrees_of(product)} at d={d}"
    require_memory(24 * d ** min(sum(degrees_of(product)), 64), what, "Lower d or the degree.")
    entries: RealArray = np.ones((1, 1))
    for factor, power in product:
        matrix = factor.dense(d).reshape(d ** factor.degrees[0], -1)
        for _ in range(power):
            entries = np.kron(entries, matrix)
    return entries


def _drop(product: Product, power: int) -> Product:
    factor, left = product[0][0], product[0][1] - power
    return ((factor, left), *product[1:]) if left else product[1:]

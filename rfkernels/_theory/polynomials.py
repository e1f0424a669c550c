"""Split any polynomial in a query and a key into spherical harmonics.

A homogeneous polynomial is held as its symmetric tensor, with one entry for each monomial, scaled
so that the Euclidean norm is the tensor's Frobenius norm. In that basis the Laplacian is, up to a
factor, the transpose of multiplying by |x|², and a harmonic part is a least-squares residual.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from rfkernels._base.checks import FloatArray
from rfkernels._runtime.memory import require_memory
from rfkernels._targets.factors import Degrees, Factor, Monomial, Product, degrees_of
from rfkernels._targets.sums import from_log
from rfkernels._theory.gegenbauer import log_power_coefficient

_Sparse = Any


class Polynomials:
    """Arithmetic on blocks: matrices with the query's monomials down and the key's across."""

    def __init__(self, d: int) -> None:
        self._d = d
        self._raising = functools.cache(self._build_raising)
        self._squaring = functools.cache(self._build_squaring)

    def require_room(self, degrees: set[Degrees]) -> None:
        """Raise a MemoryError if blocks of these degrees and their harmonics would not fit."""
        r, s = max(degrees, key=self._size)
        top = max(map(max, degrees))
        blocks = sum(self._size(pair) for pair in degrees) + 4 * self._size((r, s))
        tables = self._size((max(top - 1, 0), 0)) * self._d * (3 * top + 8)
        size = Decimal(self._size((r, s)))
        require_memory(
            8 * min(blocks + tables, 10**300),
            f"A general polynomial of degrees {(r, s)} at d={self._d}, with {size:.3g} "
            "coefficients,",
            "Lower d or the degree, or use rkhs_norm_lower_bound. Functions of <beta, x> need no "
            "such tensor, nor do functions of <x_0, x_i> times a polynomial in one token.",
        )

    def power_parts(self, factor: Factor, power: int) -> Iterator[tuple[int, FloatArray]]:
        """The harmonic components of a power of a factor in one token, highest degree first."""
        block = next(self._blocks([((factor, power),)])).reshape(-1, 1)
        return self._harmonic_parts({power * max(factor.degrees): block})

    def _harmonic_parts(self, blocks: dict[int, FloatArray]) -> Iterator[tuple[int, FloatArray]]:
        """The harmonic components, along the rows, of blocks keyed by degree. Empties `blocks`."""
        while blocks:
            r = max(blocks)
            part = blocks.pop(r)
            if r >= 2:
                times_square, solver = self._squaring(r - 2)
                lower = solver.solve(times_square.T @ part)
                part = part - times_square @ lower
                blocks[r - 2] = blocks.get(r - 2, 0.0) + lower  # On the sphere, |x|² is 1.
            yield r, part

    def energies(self, monomials: list[Monomial]) -> dict[Degrees, Decimal]:
        """The mean square of each component (a, b) of a sum of monomials."""
        self.require_room({degrees_of(product) for _, product in monomials})
        scale = max(abs(coefficient) for coefficient, _ in monomials)
        by_key_degree: dict[int, dict[int, FloatArray]] = {}
        written = self._blocks([product for _, product in monomials])
        for (coefficient, product), block in zip(monomials, written, strict=True):
            r, s = degrees_of(product)
            blocks = by_key_degree.setdefault(s, {})
            blocks[r] = blocks.get(r, 0.0) + float(coefficient / scale) * block

        by_query_degree: dict[int, dict[int, FloatArray]] = {}
        for s, blocks in by_key_degree.items():
            for a, part in self._harmonic_parts(blocks):
                by_query_degree.setdefault(a, {})[s] = part.T
        return {
            (a, b): (scale * self.root_mean_square(part, (a, b))) ** 2
            for a, blocks in by_query_degree.items()
            for b, part in self._harmonic_parts(blocks)
        }

    def root_mean_square(self, harmonic: FloatArray, degrees: Degrees) -> Decimal:
        log_weight = log_power_coefficient(degrees, degrees, self._d).sum() / 2
        return Decimal(float(np.linalg.norm(harmonic))) * from_log(log_weight)

    def _size(self, degrees: Degrees) -> int:
        return math.prod(math.comb(degree + self._d - 1, degree) for degree in degrees)

    def _blocks(self, products: list[Product]) -> Iterator[FloatArray]:
        """Expand each product, reusing the previous one where it is a prefix, as in a series."""
        done: list[Factor] = []
        block, degrees = np.ones((1, 1)), (0, 0)
        for product in products:
            # In reverse, so that a given tensor goes in first.
            factors = [factor for factor, power in reversed(product) for _ in range(power)]
            if factors[: len(done)] != done:
                done, block, degrees = [], np.ones((1, 1)), (0, 0)
            for factor in factors[len(done) :]:
                block = self._multiply(block, degrees, factor)
                degrees = degrees[0] + factor.degrees[0], degrees[1] + factor.degrees[1]
            done = factors
            yield block

    def _multiply(self, block: FloatArray, degrees: Degrees, factor: Factor) -> FloatArray:
        (r, s), entries = degrees, factor.dense(self._d)
        if factor.degrees == (1, 1):  # One coordinate of the query at a time, to save memory.
            return np.asarray(
                sum(
                    self._raising(r)[:, j :: self._d] @ (self._linear(s, row) @ block.T).T
                    for j, row in enumerate(entries)
                )
            )
        # Any other factor multiplies a block of degrees (0, 0), or is linear in one token.
        if degrees != (0, 0):
            on_query = factor.degrees == (1, 0)
            linear = self._linear(r if on_query else s, entries)
            return np.asarray(linear @ block if on_query else (linear @ block.T).T)
        rows = self._symmetrise(entries, factor.degrees[0])
        return self._symmetrise(rows.T, factor.degrees[1]).T

    def _symmetrise(self, tensor: FloatArray, axes: int) -> FloatArray:
        """Merge the leading `axes` axes, each of length d, into one that runs over monomials."""
        merged = tensor.reshape(1, -1)
        for r in range(axes):
            merged = self._raising(r) @ merged.reshape(len(merged) * self._d, -1)
        return merged

    def _linear(self, r: int, vector: FloatArray) -> _Sparse:
        """Multiplication of a polynomial of degree r by ⟨vector, x⟩."""
        spread = sparse.kron(sparse.identity(self._size((r, 0))), vector[:, None], format="csc")
        return self._raising(r) @ spread

    def _build_raising(self, r: int) -> _Sparse:
        """Multiplication by coordinates: column m * d + j is monomial m of degree r times x_j."""
        d = self._d
        monomials = np.array(
            list(itertools.combinations_with_replacement(range(d), r)), dtype=np.int64
        )
        monomials = monomials[np.argsort(self._rank(monomials))]
        variables = np.tile(np.arange(d), len(monomials))[:, None]
        products = np.sort(np.hstack([np.repeat(monomials, d, axis=0), variables]), axis=1)
        weights = np.sqrt((products == variables).sum(axis=1) / (r + 1))
        return sparse.csc_matrix(
            (weights, self._rank(products), np.arange(len(products) + 1)),
            shape=(self._size((r + 1, 0)), len(products)),
        )

    def _rank(self, monomials: Any) -> Any:
        """Number monomials, each a sorted row of variables, in the combinatorial number system."""
        ranks, binomials = np.zeros(len(monomials), dtype=np.int64), np.arange(self._d)
        for variables in monomials.T:
            ranks += binomials[variables]
            binomials = np.cumsum(binomials)
        return ranks

    def _build_squaring(self, r: int) -> tuple[_Sparse, Any]:
        """Multiplication of a polynomial of degree r by |x|², and its normal equations."""
        d, first, second = self._d, self._raising(r), self._raising(r + 1)
        times_square = sum(second[:, j::d] @ first[:, j::d] for j in range(d))
        normal = sparse.csc_matrix(sparse.csr_matrix(times_square).T @ times_square)
        return times_square, splu(normal, permc_spec="MMD_AT_PLUS_A")

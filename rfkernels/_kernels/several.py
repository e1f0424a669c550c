"""Several kernels on the same samples: each one's Gram matrix, or a formula of them all."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any, Self, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rfkernels._base.checks import FloatArray, FloatType, RealArray, check_dtype, must_be
from rfkernels._base.messages import compose
from rfkernels._base.parts import Selection
from rfkernels._base.samples import Samples, tokens_of
from rfkernels._gram.batch import Batch, Scattered, block_between, require_in_range
from rfkernels._gram.matrix import gram_diagonal
from rfkernels._kernels.base import (
    FLOAT64,
    Kernel,
    Request,
    Term,
    check_kernel,
    issue_warnings,
    read_both,
)
from rfkernels._kernels.operations import Formula, Values
from rfkernels._runtime.memory import allocate
from rfkernels._runtime.progress import check_progress
from rfkernels._runtime.threads import thread_count
from rfkernels.exceptions import ParameterError

_MOST_TOGETHER = 16  # Bounds a tile, and the tables that a batch holds.
_LEAST_SAVING = 192  # Multiply-adds a pair of keys. Holding dot products costs about that.


def grams(
    kernels: Iterable[Kernel],
    X: object,
    Y: object = None,
    *,
    dtype: DTypeLike = np.float64,
    n_jobs: int | None = None,
    progress: bool | str = "auto",
) -> NDArray[Any]:
    """Compute the Gram matrices of several kernels, sharing their dot products.

    Exact one-layer kernels and their tangent kernels share them if they have the same `query`,
    other than "all", and there are enough kernels and coordinates for that to pay. Their
    activations, biases, variances and offsets may differ. Other kernels are computed one by one.

    Parameters
    ----------
    kernels : iterable of kernels
    X, Y, dtype, n_jobs, progress
        As for calling a kernel.

    Returns
    -------
    ndarray of shape (kernels, n, m)

    Examples
    --------
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(5, n_keys=4, d=64)
    >>> rk.grams([rk.BiasedAttentionKernel(bias) for bias in (-4, 1, 4)], X).shape
    (3, 5, 5)
    """
    kernels, dtype = check_kernels(kernels), check_dtype(dtype)
    check_progress(progress)
    n_threads = thread_count(n_jobs)
    rows, columns = read_both(kernels[0], X, Y)
    for kernel in kernels[1:]:  # Each has conditions of its own.
        read_both(kernel, rows, columns)
    shape = len(kernels), len(rows), len(rows if columns is None else columns)
    out = allocate(shape, "array of Gram matrices", "Pass fewer kernels at a time.", dtype)
    alone = set(range(len(kernels)))
    for numbers in sharing_groups(kernels, rows) if out.size else ():  # An empty list has no d.
        together = [(kernels[number], Request(dtype=dtype)) for number in numbers]
        try:
            x = _prepare_together(together, rows, "X")
            y = None if columns is None else _prepare_together(together, columns, "Y")
        except ValueError:  # Alone, the culprit will be named.
            continue
        for batch in [x] if y is None else [x, y]:
            issue_warnings(batch)
        x.plan(y).fill_tiles(_some_matrices(out, numbers), n_threads, progress)
        alone -= {*numbers}
    for number in sorted(alone):
        kernel = kernels[number]
        try:
            kernel(rows, columns, dtype=dtype, n_jobs=n_jobs, progress=progress, out=out[number])
        except ValueError as error:
            reason = error.args[0] if error.args else ""  # The error must not hold itself.
            error.args = (compose("kernels[{}], {!r}: {}", number, kernel, reason),)
            raise
    return out


def check_kernels(kernels: object) -> list[Kernel]:
    if isinstance(kernels, str) or not isinstance(kernels, Iterable):
        raise must_be("kernels", "a list of kernels", kernels)
    if not (listed := [check_kernel(kernel) for kernel in kernels]):
        raise ParameterError("kernels is empty.", argument="kernels")
    return listed


def sharing_groups(kernels: list[Kernel], samples: Samples) -> Iterator[list[int]]:
    """The numbers of the kernels that gain from being computed together, by rising offset."""
    d, families = tokens_of(samples).shape[1], defaultdict(list)
    for number, kernel in enumerate(kernels):
        with suppress(ValueError):  # A kernel with a bad parameter stays alone, and is named.
            if (term := kernel.shared_term(d, Request())) is not None:
                families[term.family].append((term.offset, number))
    for family in families.values():
        numbers = [number for _, number in sorted(family)]
        parts = np.array_split(numbers, -(-len(numbers) // _MOST_TOGETHER))
        yield from (part.tolist() for part in parts if (len(part) - 1) * d >= _LEAST_SAVING)


def _prepare_together(group: list[tuple[Kernel, Request]], samples: Samples, name: str) -> Batch:
    """Prepare one of the `sharing_groups`."""
    d = tokens_of(samples).shape[1]
    terms = cast(list[Term], [kernel.shared_term(d, request) for kernel, request in group])
    return terms[0].prepare_all(terms, samples, group[0][1]._replace(name=name))


def _some_matrices(matrices: RealArray, numbers: list[int]) -> Scattered:
    """A view that writes tiles into some of the stacked Gram matrices."""
    return Scattered(matrices, lambda rows, columns: (numbers, rows, columns))


@dataclass
class Combination(Batch):
    """The batch of a formula of kernels. Its parts are in float64, as it may divide or subtract."""

    formula: Formula
    parts: list[Batch]  # One for each leaf, or for several that share their dot products.
    members: list[list[int]]  # The numbers of each part's leaves.
    leaf_diagonals: FloatArray  # (leaves, samples)
    leaf_scales: FloatArray  # Likewise, the parts' `log_scales`.
    own_diagonal: FloatArray

    @classmethod
    def of(cls, formula: Formula, leaves: list[Kernel], samples: Samples, request: Request) -> Self:
        name, resolutions = request.name, leaf_resolutions(request.resolution, len(leaves))
        plain = Request(name, rescalable=formula.normalises)
        asked = [
            (k, plain._replace(resolution=r)) for k, r in zip(leaves, resolutions, strict=True)
        ]
        parts, members = list[Batch](), list[list[int]]()
        for group in sharing_groups(leaves, samples):
            with suppress(ValueError):  # Alone, the culprit will give its own advice.
                parts.append(_prepare_together([asked[i] for i in group], samples, name))
                members.append(group)
                chosen = leaf_resolutions(parts[-1].resolution, len(group))
                for number, resolution in zip(group, chosen, strict=True):
                    resolutions[number] = resolution
        for number in sorted({*range(len(leaves))}.difference(*members)):
            parts.append(leaves[number].prepare(samples, asked[number][1]))
            members.append([number])
            resolutions[number] = parts[-1].resolution
        diagonals, scales = np.empty((2, len(leaves), len(samples)))
        for part, numbers in zip(parts, members, strict=True):
            diagonals[numbers] = gram_diagonal(part, 1, progress=False)
            scales[numbers] = log_scales_of(part)
        own, warnings = _checked_diagonal(formula, diagonals, scales, request)
        warnings += [each for part in parts for each in part.warnings]
        return cls(
            *(formula, parts, members, diagonals, scales, own),
            dtype=request.dtype,
            advice=parts[0].advice,
            warnings=tuple({each.args: each for each in warnings}.values()),  # Each once.
            resolution=pack_resolutions(resolutions),
        )

    @property
    def loads(self) -> FloatArray:
        return np.asarray(np.max([part.loads for part in self.parts], axis=0))

    def __len__(self) -> int:
        return len(self.own_diagonal)

    def __getitem__(self, selection: Selection) -> Self:
        return replace(
            self,
            parts=[part[selection] for part in self.parts],
            leaf_diagonals=self.leaf_diagonals[:, selection],
            leaf_scales=self.leaf_scales[:, selection],
            own_diagonal=self.own_diagonal[selection],
        )

    def diagonal(self) -> FloatArray:
        return self.own_diagonal

    def block(self, other: Self) -> FloatArray:
        diagonals = self.leaf_diagonals, other.leaf_diagonals
        scales = np.hstack([self.leaf_scales, other.leaf_scales])
        leaves = map(Values, self._leaf_blocks(other), *diagonals, scales)
        return self.formula.of(leaves).block

    def _leaf_blocks(self, other: Self) -> Iterator[FloatArray]:
        """Each leaf's entries in turn, computed late so that a long sum holds few at once."""
        places = {leaf: place for place, leaves in enumerate(self.members) for leaf in leaves}
        ready: dict[int, FloatArray] = {}
        for leaf, place in sorted(places.items()):
            if leaf not in ready:
                block = block_between(self.parts[place], other.parts[place])
                ready |= zip(self.members[place], block if block.ndim > 2 else [block], strict=True)
            yield ready.pop(leaf)


def log_scales_of(batch: Batch) -> FloatArray:
    return np.zeros((*batch.outputs, len(batch))) if batch.log_scales is None else batch.log_scales


def _checked_diagonal(
    formula: Formula, diagonals: FloatArray, scales: FloatArray, request: Request
) -> tuple[FloatArray, list[Warning]]:
    """A formula's diagonal and warnings. Any step may overflow, which a later one would hide."""
    warnings = []

    def check(values: Values, dtype: FloatType = FLOAT64) -> None:
        remedy = "scale the tokens down, or combine kernels that are normalized()"
        require_in_range(np.sqrt(np.abs(values.rows)), dtype, request.name, remedy)
        if values.warning is not None:
            warnings.append(values.warning)

    block, columns = np.empty((diagonals.shape[1], 0)), np.empty(0)
    leaves = map(Values, repeat(block), diagonals, repeat(columns), scales)
    with np.errstate(over="ignore", invalid="ignore"):
        values = formula.of(leaves, check)
    check(values._replace(warning=None), request.dtype)
    return values.rows, warnings


def pack_resolutions(resolutions: list[tuple[int, ...]]) -> tuple[int, ...]:
    """The leaves' resolutions as one, as model files hold it: each after its length."""
    return sum(((len(each), *each) for each in resolutions), ()) if any(resolutions) else ()


def leaf_resolutions(packed: tuple[int, ...], count: int) -> list[tuple[int, ...]]:
    """Take a combination's resolution apart."""
    resolutions, rest = [], packed or (0,) * count
    while rest and 0 <= rest[0] < len(rest):
        resolutions.append(rest[1 : 1 + rest[0]])
        rest = rest[1 + rest[0] :]
    if rest or len(resolutions) != count:
        raise ParameterError(f"The resolution {packed} does not fit a kernel of {count} parts.")
    return resolutions

"""The Gram matrices of several kernels on the same samples."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rfkernels._base.checks import FloatType, RealArray, check_dtype
from rfkernels._base.samples import Samples, sequences_of
from rfkernels._gram.batch import Several
from rfkernels._gram.matrix import fill_tiles, plan_tiles
from rfkernels._kernels.base import Kernel, Term, check_kernel, read_both
from rfkernels._runtime.memory import allocate
from rfkernels._runtime.progress import check_progress
from rfkernels._runtime.threads import thread_count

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
        together = [kernels[number] for number in numbers]
        try:
            x = bind_together(together, rows, "X", dtype)
            y = None if columns is None else bind_together(together, columns, "Y", dtype)
        except ValueError:  # Alone, the culprit will be named.
            continue
        target = cast(RealArray, _Layers(out, numbers))
        fill_tiles(x, y, target, plan_tiles(x, y), n_threads, progress)
        alone -= {*numbers}
    for number in sorted(alone):
        kernel = kernels[number]
        try:
            kernel(rows, columns, dtype=dtype, n_jobs=n_jobs, progress=progress, out=out[number])
        except ValueError as error:
            raise ValueError(f"kernels[{number}], {kernel!r}: {error}") from None
    return out


def check_kernels(kernels: object) -> list[Kernel]:
    if isinstance(kernels, str) or not isinstance(kernels, Iterable):
        raise ValueError(f"kernels must be a list of kernels, got {kernels!r}.")
    if not (listed := [check_kernel(kernel) for kernel in kernels]):
        raise ValueError("kernels is empty.")
    return listed


def sharing_groups(kernels: list[Kernel], samples: Samples) -> Iterator[list[int]]:
    """The numbers of the kernels that gain from being computed together, by rising offset."""
    d, families = sequences_of(samples).tokens.shape[1], defaultdict(list)
    for number, kernel in enumerate(kernels):
        with suppress(ValueError):  # A kernel with a bad parameter stays alone, and is named.
            if (term := kernel._term(d)) is not None:
                families[term.family].append((term.offset, number))
    for family in families.values():
        numbers = [number for _, number in sorted(family)]
        parts = np.array_split(numbers, -(-len(numbers) // _MOST_TOGETHER))
        yield from (part.tolist() for part in parts if (len(part) - 1) * d >= _LEAST_SAVING)


def bind_together(kernels: list[Kernel], samples: Samples, name: str, dtype: FloatType) -> Several:
    """Bind one of the `sharing_groups`."""
    d = sequences_of(samples).tokens.shape[1]
    terms = cast(list[Term], [kernel._term(d) for kernel in kernels])
    return terms[0].bind_all(terms, samples, name, dtype)


@dataclass
class _Layers:
    """Takes tiles for some of the matrices."""

    matrices: RealArray
    numbers: list[int]

    def __setitem__(self, key: tuple[object, slice, slice], values: RealArray) -> None:
        self.matrices[self.numbers, key[1], key[2]] = values

"""Gram matrices as lazy Dask arrays. Needs the ``dask`` extra.

To fit a model on a cluster, give the estimator a ``client`` instead.
"""

from __future__ import annotations

import copy
import uuid
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rfkernels._base.checks import bad_input, check_integer, require
from rfkernels._base.samples import Samples, warn_if_scattered
from rfkernels._gram.batch import Batch
from rfkernels._gram.matrix import gram_matrix
from rfkernels._kernels.base import Kernel, bind, check_kernel, read, read_against

if TYPE_CHECKING:
    import dask.array

__all__ = ["gram"]

_NEARLY_ZERO = 1e-6  # A large token could overflow a kernel, and a zero one cannot be normalised.


def gram(kernel: Kernel, X: object, Y: object = None, *, chunks: int = 2048) -> dask.array.Array:
    """Describe ``kernel(X, Y)`` as a lazy Dask array.

    Any of Dask's schedulers can compute it. Each block is one task on one thread, and each
    sequence's per-token work is done once.

    Parameters
    ----------
    kernel : kernel
        Any kernel of this package. Later changes to it do not affect the result.
    X : n sequences in any form a kernel takes, or a Dask array of shape (n, tokens, d)
        A Dask array stays lazy, so its values are checked only when they are computed.
    Y : the same, with m sequences, optional
        Without it, each block below the diagonal is the transpose of one above, and the result
        is exactly symmetric.
    chunks : int
        The number of sequences along each side of a block.

    Returns
    -------
    dask.array.Array of shape (n, m)
        The Gram matrix, in float64.

    Examples
    --------
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(10, n_keys=4, d=3)
    >>> K = rk.distributed.gram(rk.AttentionKernel(), X, chunks=4)
    >>> K.chunks
    ((4, 4, 2), (4, 4, 2))
    >>> K.sum(axis=1).compute().shape
    (10,)
    """
    da = require("dask.array", "dask")
    kernel = copy.deepcopy(check_kernel(kernel))
    chunks = check_integer(chunks, "chunks", minimum=1)
    rows = _split(kernel, X, "X", chunks)
    columns = rows if Y is None else _split(kernel, Y, "Y", chunks, rows.sample)
    if not (rows.sizes and columns.sizes):
        return da.empty((sum(rows.sizes), sum(columns.sizes)), chunks=chunks)

    name = f"rfkernels-gram-{uuid.uuid4().hex}"
    tasks = rows.tasks | columns.tasks
    evaluate = partial(gram_matrix, n_jobs=1)
    for i, row_key in enumerate(rows.tasks):
        for j, column_key in enumerate(columns.tasks):
            if Y is not None or i < j:
                tasks[name, i, j] = (evaluate, row_key, column_key)
            elif i == j:
                tasks[name, i, j] = (evaluate, row_key)
            else:
                tasks[name, i, j] = (np.transpose, (name, j, i))
    graph = require("dask.highlevelgraph", "dask").HighLevelGraph.from_collections(
        name, tasks, dependencies=[*rows.sources, *columns.sources]
    )
    return da.Array(graph, name, (rows.sizes, columns.sizes), meta=np.empty((0, 0)))


class _Side(NamedTuple):
    """The rows or the columns of a matrix, cut into chunks."""

    sizes: tuple[int, ...]
    tasks: dict[tuple[Any, ...], tuple[Any, ...]]  # one a chunk, giving its batch
    sample: Samples  # of the right shape, to check the other side against
    sources: list[Any]  # the Dask collections that the tasks read


def _split(kernel: Kernel, X: Any, name: str, size: int, against: Samples | None = None) -> _Side:
    def checked(X: object) -> Samples:
        return read(kernel, X) if against is None else read_against(kernel, X, against)

    key = f"rfkernels-bind-{uuid.uuid4().hex}"
    if not isinstance(X, require("dask.array", "dask").Array):
        sequences = checked(X)
        warn_if_scattered(sequences, name)
        batch = bind(kernel, sequences, name)
        parts = [batch[start : start + size] for start in range(0, len(batch), size)]
        # Inside a partial, Dask leaves a value alone instead of searching it for keys.
        held = {(key, i): (partial(copy.copy, part),) for i, part in enumerate(parts)}
        return _Side(tuple(map(len, parts)), held, sequences, [])

    if np.isnan(X.shape).any():
        raise bad_input(name, f"has an unknown shape: call {name}.compute_chunk_sizes().")
    # A stand-in of the same shape and type raises errors now and not on a worker.
    sample = checked(np.zeros((1, *X.shape[1:]), X.dtype))
    _read_and_bind(kernel, np.full((1, *X.shape[1:]), _NEARLY_ZERO), name)
    if len(X) == 0:
        return _Side((), {}, sample, [])
    X = X.rechunk((size, *X.shape[1:]))
    tasks = {}
    for i, length in enumerate(X.chunks[0]):
        label = f"{name}[{i * size}:{i * size + length}]"
        chunk = (X.name, i, *[0] * (X.ndim - 1))
        tasks[key, i] = (partial(_read_and_bind, kernel, name=label), chunk)
    return _Side(X.chunks[0], tasks, sample, [X])


def _read_and_bind(kernel: Kernel, X: object, name: str) -> Batch:
    return bind(kernel, read(kernel, X, name), name)

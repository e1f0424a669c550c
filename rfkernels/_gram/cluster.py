"""The solvers' operator on a Dask cluster.

Everything on a worker is the result of a task, never scattered data. So the scheduler can
recompute whatever a lost worker held, and nothing here needs to know that it happened. Sums run
in a fixed order, so that the answer does not depend on who computed what.
"""

from __future__ import annotations

import copy
import math
import operator
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray, must_be, require
from rfkernels._gram.batch import Batch
from rfkernels._gram.matrix import gram_diagonal, gram_matrix
from rfkernels._runtime.threads import blas_seat, single_threaded_blas
from rfkernels._solvers.operator import Summary

Future = Any

# Blocks are as large as balance allows: the fewer they are, the less a product has to send.
_BLOCKS_A_THREAD = 16
_LONGEST_SIDE = 8192  # 537 MB a block
_PARTS_A_THREAD = 4
_SUMMANDS_A_TASK = 4
_ENTRIES_NOT_WORTH_SENDING = 2**15
# A worker can spill only what no running task holds, so a task takes this share of a thread's
# memory at most.
_TASK_SHARE = 1 / 12

# Dask's settings belong to the process, and overlapping changes would restore the wrong value.
_settings_lock = threading.Lock()


class ClusterOperator:
    """The Gram matrix of a batch, evaluated and kept on a client's workers.

    Use it as a context manager: leaving it frees everything that the workers hold.
    """

    def __init__(self, client: Any, batch: Batch) -> None:
        if not isinstance(client, require("distributed", "dask").Client):
            raise must_be("client", "a dask.distributed.Client", client)
        self._client = client
        self._whole = batch
        self._n_threads = max(sum(client.nthreads().values()), 1)
        self._task_entries = _entries_a_task(client)
        self._edges = _chunk_edges(len(batch), self._n_threads, self._task_entries)
        self._chunks = _place(client, [batch[start:stop] for start, stop in pairwise(self._edges)])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # Every other task descends from the chunks, and is cancelled with them.
        if self._client.status == "running":
            self._client.cancel(self._chunks)

    def __len__(self) -> int:
        return len(self._whole)

    def diagonal(self) -> FloatArray:
        parts = _submit(self._client, _diagonal, [(chunk,) for chunk in self._chunks])
        return np.concatenate(self._client.gather(parts))

    def block(self, rows: IntArray, columns: IntArray) -> FloatArray:
        if len(rows) * len(columns) <= _ENTRIES_NOT_WORTH_SENDING:
            return _evaluate(self._whole, rows, self._whole[columns])
        (others,) = _place(self._client, [self._whole[columns]])
        calls = [(chunk, local, others) for chunk, local, _ in self._parts(rows)]
        return np.concatenate(self._client.gather(_submit(self._client, _evaluate, calls)))

    def sum_over_rows(
        self, summary: Summary, rows: IntArray, columns: IntArray, data: FloatArray
    ) -> FloatArray:
        shared = _place(self._client, [self._whole[columns], summary])
        # A part with fewer rows than columns would cost more to send back than it saves.
        parts = self._parts(rows, least=len(columns))
        calls = [(chunk, local, *shared, data[part]) for chunk, local, part in parts]
        sums = _submit(self._client, _summarise, calls)
        while len(sums) > 1:
            starts = range(0, len(sums), _SUMMANDS_A_TASK)
            groups = [sums[start : start + _SUMMANDS_A_TASK] for start in starts]
            sums = _submit(self._client, _add, [(group,) for group in groups], priority=1)
        return np.array(sums[0].result())

    def store(self) -> _StoredBlocks:
        count = len(self._chunks)
        # The diagonal's blocks cost half, so they go last and even out the finish.
        pairs = [(i, j) for i in range(count) for j in range(i + 1, count)]
        pairs += [(i, i) for i in range(count)]
        calls = [(self._chunks[i], None if i == j else self._chunks[j]) for i, j in pairs]
        blocks = dict(zip(pairs, _submit(self._client, _store, calls), strict=True))
        # Wait for the blocks, and raise their first error, without fetching them.
        self._client.gather(_submit(self._client, len, [(block,) for block in blocks.values()]))
        return _StoredBlocks(self._client, self._edges, blocks, self._task_entries)

    def _parts(self, rows: IntArray, least: int = 1) -> Iterator[tuple[Future, IntArray, IntArray]]:
        """Share out increasing `rows`, as (chunk, rows within the chunk, rows of the matrix)."""
        size = max(len(rows) / (_PARTS_A_THREAD * self._n_threads), least)
        groups = np.split(rows, rows.searchsorted(self._edges[1:-1]))
        for chunk, start, group in zip(self._chunks, self._edges, groups, strict=False):
            if len(group):
                for part in np.array_split(group, max(round(len(group) / size), 1)):
                    yield chunk, part - start, part


class _StoredBlocks:
    """The blocks on and above the diagonal. They stay where they are, and vectors come to them."""

    def __init__(
        self,
        client: Any,
        edges: list[int],
        blocks: dict[tuple[int, int], Future],
        task_entries: int,
    ) -> None:
        self._client, self._edges, self._blocks = client, edges, blocks
        self._spans = [slice(start, stop) for start, stop in pairwise(edges)]
        self._blocks_a_task = max(task_entries // int(np.diff(edges).max()) ** 2, 1)

    def __len__(self) -> int:
        return self._edges[-1]

    def diagonal(self) -> FloatArray:
        calls = [((i, i),) for i in range(len(self._spans))]
        return np.concatenate(self._visit(np.diagonal, calls))

    def block(self, rows: IntArray, columns: IntArray) -> FloatArray:
        places, calls = [], []
        column_groups = list(self._by_chunk(columns))
        for i, row_places, local_rows in self._by_chunk(rows):
            for j, column_places, local_columns in column_groups:
                places.append(np.ix_(row_places, column_places))
                calls.append(((min(i, j), max(i, j)), local_rows, local_columns, i > j))
        result = np.empty((len(rows), len(columns)))
        for place, piece in zip(places, self._visit(_read, calls), strict=True):
            result[place] = piece
        return result

    def product(self, vectors: FloatArray) -> FloatArray:
        parts = [np.ascontiguousarray(vectors[span]) for span in self._spans]
        calls = [((i, j), parts[j], None if i == j else parts[i]) for i, j in self._blocks]
        pieces = self._visit(_multiply, calls)
        result = np.zeros(vectors.shape)
        for (i, j), (direct, mirrored) in zip(self._blocks, pieces, strict=True):
            result[self._spans[i]] += direct
            if mirrored is not None:
                result[self._spans[j]] += mirrored
        return result

    def _visit(self, function: Callable[..., object], calls: list[tuple[Any, ...]]) -> list[Any]:
        """Return ``function(blocks[pair], *arguments)`` for each call ``(pair, *arguments)``.

        A task costs milliseconds, as much as a pass over a block does. So each thread of a worker
        gets one task, for its share of the blocks that the worker holds now, or more tasks if that
        share would not fit in memory.
        """
        blocks = [self._blocks[call[0]] for call in calls]
        holders, threads = self._client.who_has(blocks), self._client.nthreads()
        held = defaultdict(list)
        for number, block in enumerate(blocks):
            held[min(holders.get(block.key, ()), default=None)].append(number)
        shares = []
        for worker, numbers in held.items():
            # Blocks that were lost get a task each, so that they can settle on any worker.
            count = min(threads.get(worker, len(numbers)), len(numbers))
            count = max(count, math.ceil(len(numbers) / self._blocks_a_task))
            shares += [numbers[first::count] for first in range(count)]
        tasks = [
            (partial(_map, function, [calls[i][1:] for i in share]), [blocks[i] for i in share])
            for share in shares
        ]
        results = self._client.gather(_submit(self._client, operator.call, tasks))
        by_number = dict(zip(chain(*shares), chain(*results), strict=True))
        return [by_number[number] for number in range(len(calls))]

    def _by_chunk(self, indices: IntArray) -> Iterator[tuple[int, IntArray, IntArray]]:
        """Group `indices`, as (chunk number, places in `indices`, indices within the chunk)."""
        for number, span in enumerate(self._spans):
            if len(places := np.flatnonzero((span.start <= indices) & (indices < span.stop))):
                yield number, places, indices[places] - span.start


def _entries_a_task(client: Any) -> int:
    workers = client.scheduler_info()["workers"].values()
    limits = [each["memory_limit"] / each["nthreads"] for each in workers if each["memory_limit"]]
    return int(min(limits, default=2**60) * _TASK_SHARE / 8)


def _chunk_edges(n: int, n_threads: int, task_entries: int) -> list[int]:
    for_balance = math.ceil(math.sqrt(2 * _BLOCKS_A_THREAD * n_threads))
    side = min(_LONGEST_SIDE, math.sqrt(task_entries))
    count = min(max(for_balance, math.ceil(n / side)), n)
    return [n * i // count for i in range(count + 1)]


def _submit(
    client: Any, function: Callable[..., object], calls: list[tuple[Any, ...]], priority: int = 0
) -> list[Future]:
    # Dask warns of data in a graph, and suggests scattering. Here it is there to survive a loss.
    quiet = {"distributed.admin.large-graph-warning-threshold": "1 PB"}
    with _settings_lock, require("dask", "dask").config.set(quiet):
        name = f"rfkernels-{function.__name__.strip('_')}"
        arguments = zip(*calls, strict=True)
        return list(client.map(function, *arguments, key=name, pure=False, priority=priority))


def _place(client: Any, values: Iterable[object]) -> list[Future]:
    # Inside a partial, Dask leaves a value alone instead of searching it for futures.
    return _submit(client, operator.call, [(partial(copy.copy, value),) for value in values])


# What follows runs on the workers, each task on one thread.


def _map(
    function: Callable[..., object], arguments: list[tuple[Any, ...]], blocks: list[FloatArray]
) -> list[object]:
    with single_threaded_blas(), blas_seat():
        return [function(block, *rest) for block, rest in zip(blocks, arguments, strict=True)]


def _diagonal(chunk: Batch) -> FloatArray:
    return gram_diagonal(chunk, n_jobs=1, progress=False)


def _store(rows: Batch, columns: Batch | None) -> FloatArray:
    return gram_matrix(rows, columns, n_jobs=1)


def _evaluate(chunk: Batch, rows: IntArray, columns: Batch) -> FloatArray:
    return _store(chunk[rows], columns)


def _summarise(
    chunk: Batch, rows: IntArray, columns: Batch, summary: Summary, data: FloatArray
) -> FloatArray:
    with single_threaded_blas(), blas_seat():
        return summary(_evaluate(chunk, rows, columns), data)


def _add(summands: list[FloatArray]) -> FloatArray:
    return sum(summands[1:], summands[0])


def _read(block: FloatArray, rows: IntArray, columns: IntArray, mirrored: bool) -> FloatArray:
    return (block.T if mirrored else block)[np.ix_(rows, columns)]


def _multiply(
    block: FloatArray, right: FloatArray, left: FloatArray | None
) -> tuple[FloatArray, FloatArray | None]:
    return block @ right, None if left is None else (left.T @ block).T

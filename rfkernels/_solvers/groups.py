"""Samples that must be left out together, because one gives the others away.

Groups are given as labels: one integer for each sample.
"""

from collections.abc import Iterator

import numpy as np
from numpy.random import RandomState
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from rfkernels._base.checks import BoolArray, FloatArray, IntArray, RealArray
from rfkernels._base.parts import row_parts

_MOST_HELD_OUT = 10_000
_SCANNED_ENTRIES = 2**18  # Stays in cache.
# Two samples are one to the kernel if their squared distance is below the accuracy of its entries,
# and also far below their usual distance from others.
_ACCURACY = {8: 1e-12, 4: 1e-6, 2: 1e-3}  # By the size of an entry.
_SHARE_OF_USUAL = 1e-4


def merge(*labellings: IntArray) -> IntArray:
    """The finest groups that split no group of any of `labellings`."""
    n = len(labellings[0])
    firsts = [np.unique(each, return_index=True, return_inverse=True)[1:] for each in labellings]
    links = np.concatenate([first[inverse] for first, inverse in firsts])
    samples = np.tile(np.arange(n), len(labellings))
    graph = sparse.csr_matrix((np.ones(len(links)), (samples, links)), shape=(n, n))
    return np.asarray(connected_components(graph, directed=False)[1], dtype=np.int64)


def equal_rows(matrix: RealArray) -> IntArray:
    """Group the samples that a Gram matrix cannot tell apart."""
    halves = matrix.diagonal().astype(np.float64) / 2
    labels, accuracy = np.arange(len(matrix)), _ACCURACY[min(matrix.itemsize, 8)]
    for part in row_parts(len(matrix), len(matrix), _SCANNED_ENTRIES):
        distances = np.abs(halves[part, np.newaxis] + halves - matrix[part])
        usual = np.median(distances[:, :: len(matrix) // 32 + 1], axis=1)
        limits = np.minimum(2 * accuracy * np.abs(halves[part]), _SHARE_OF_USUAL * usual)
        labels[part] = np.argmax(distances <= limits[:, np.newaxis], axis=1)
    return labels


def by_size(labels: IntArray, rows: IntArray, width: int) -> Iterator[IntArray]:
    """Yield the groups among `rows`, as arrays of shape (groups, size).

    Each array is small enough to take `width` numbers for each of its samples.
    """
    _, inverse, counts = np.unique(labels[rows], return_inverse=True, return_counts=True)
    in_order = np.argsort(inverse, kind="stable")
    for size in np.unique(counts):
        members = rows[in_order[counts[inverse[in_order]] == size]].reshape(-1, size)
        yield from (members[part] for part in row_parts(len(members), size * width))


def hold_out(
    labels: IntArray, weights: FloatArray, scored: BoolArray, rng: RandomState
) -> BoolArray:
    """Pick whole groups with about a fifth of the weighted samples, some of which are `scored`."""
    rows = np.flatnonzero(weights)
    _, inverse, counts = np.unique(labels[rows], return_inverse=True, return_counts=True)
    if len(counts) < 2:
        raise ValueError("A hold-out cannot choose alpha from 1 sample. Pass a number.")
    order = rng.permutation(len(counts))
    order = order[np.bincount(inverse, scored[rows])[order] > 0]
    room = max(min(len(rows) // 5, _MOST_HELD_OUT), counts[order].min())
    order = order[counts[order] <= 2 * room]
    order = order[_interleaved((np.bincount(inverse, weights[rows]) / counts)[order])]
    # The group that crosses the line is held too, unless it is the last.
    count = min(int(counts[order].cumsum().searchsorted(room)) + 1, len(counts) - 1)
    held = np.zeros(len(labels), dtype=bool)
    held[rows] = np.isin(inverse, order[:count])
    return held


def _interleaved(weights: FloatArray) -> IntArray:
    """An order whose every beginning has its share of each decade of `weights`.

    Otherwise a hold-out could miss the few samples that carry nearly all the weight.
    """
    decades = np.floor(np.log10(weights.max()) - np.log10(weights))
    places = np.empty(len(weights))
    for decade in np.unique(decades):
        count = np.count_nonzero(decades == decade)
        places[decades == decade] = (np.arange(count) + 0.5) / count
    return np.argsort(places, kind="stable")

"""Each key's share of a fitted function, for kernels that are a mean over keys.

Such a kernel of a sample is the mean of the same kernel of its (query, key) pairs, each taken as a
sample of its own. `CrossSequences` can hold those, whichever tokens the queries are.
"""

from typing import NamedTuple, Self

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._base.lookup import Vectors, stacked
from rfkernels._base.parts import cut, offsets_of, positions_of, row_parts
from rfkernels._base.samples import CrossSequences, Samples, crossed, is_cross
from rfkernels._base.sequences import wrap_packed
from rfkernels._gram.matrix import gram_matrix, times
from rfkernels._kernels.attention.geometry import split_tokens
from rfkernels._kernels.base import Kernel, bind
from rfkernels._kernels.combined import Wrapper, formula_of, is_made_by, leaves_of
from rfkernels._kernels.operations import PREPROCESSED, Values
from rfkernels._kernels.parameters import brief, fold, walk
from rfkernels._kernels.preprocessed import preprocess
from rfkernels._kernels.several import leaf_resolutions
from rfkernels.exceptions import UnsupportedError

_NUMBERS_HELD = 2**22


class FittedFunction(NamedTuple):
    """The function sum of coef[i] K(., samples[i])."""

    samples: Samples
    coef: FloatArray
    feature_coef: FloatArray | None  # The same function on a finite kernel's features.


def require_mean_over_keys(kernel: Kernel) -> None:
    if kernel.traits.mean_over_keys:
        return
    kernel = next(node for node in walk(kernel) if not node.traits.mean_over_keys)
    raise UnsupportedError(
        f"explain needs a kernel that is a mean over keys, but in {brief(kernel)} a key's effect "
        "depends on the other keys, so it has no exact share. Those that do are one layer without "
        "softmax, SetKernel, and their sums and multiples."
    )


def key_shares(
    kernel: Kernel, resolution: tuple[int, ...], f: FittedFunction, new: Samples, n_jobs: int | None
) -> list[tuple[IntArray, FloatArray]]:
    """For each new sample, its keys' positions, and their (keys, targets) shares of f."""
    if len(new) == 0:
        return []
    leaves = leaves_of(kernel)
    resolutions = [resolution] if leaves == [kernel] else leaf_resolutions(resolution, len(leaves))
    # The formula is linear, so its value at a unit vector is that leaf's factor.
    factors = formula_of(kernel).of(Values(unit, unit, unit) for unit in np.eye(len(leaves))).block
    places, shares = [], []
    for leaf, factor, kept in zip(leaves, factors, resolutions, strict=True):
        # To a kernel without a query, such as the set kernel, all the tokens are keys.
        query, causal = leaf.traits.query or "mean", leaf.traits.causal
        known, own = (_Queries.of(_seen_by(leaf, each), query, causal) for each in (f.samples, new))
        layer = fold(leaf, _without_preprocessing)._for_separate_queries()
        values = _at_pairs(layer, kept, f, known, own, n_jobs)
        counts = own.n_keys
        shares.append(factor * values * np.repeat(own.weights / counts, counts)[:, np.newaxis])
        skips_a_token = query == "first" and not is_cross(new)
        positions = positions_of(offsets_of(counts)) + skips_a_token
        places.append(np.repeat(own.owners, counts) << 32 | positions)
    keys, numbers = np.unique(np.concatenate(places), return_inverse=True)
    totals = np.zeros((len(keys), f.coef.shape[1]))
    np.add.at(totals, numbers, np.concatenate(shares))
    starts = np.flatnonzero(np.diff(keys >> 32)) + 1
    return list(zip(np.split(keys % 2**32, starts), np.split(totals, starts), strict=True))


def _seen_by(leaf: Kernel, samples: Samples) -> Samples:
    """The samples that reach the layer. Once cut into pairs, they would have no positions."""
    for node in reversed(walk(leaf)):
        if isinstance(node, Wrapper) and node.operation is PREPROCESSED:
            samples = preprocess(samples, "X", **node._settings())
    return samples


def _without_preprocessing(node: Kernel, parts: dict[str, Kernel]) -> Kernel:
    if is_made_by(node, PREPROCESSED):
        return parts["kernel"]
    return node._with(parts) if isinstance(node, Wrapper) else node


class _Queries(NamedTuple):
    """All the queries of some samples, with the keys that each one sees."""

    queries: Vectors
    keys: Vectors
    starts: IntArray
    n_keys: IntArray
    owners: IntArray  # Each one's sample,
    weights: FloatArray  # and its share of that.

    @classmethod
    def of(cls, samples: Samples, query: str, causal: bool) -> Self:
        tokens = split_tokens(samples, query, causal, None, "X")
        (starts, stops), counts = tokens.spans().T, np.diff(tokens.query_offsets)
        owners = np.repeat(np.arange(len(counts)), counts)
        return cls(tokens.queries, tokens.keys, starts, stops - starts, owners, 1 / counts[owners])

    def parts(self) -> list[slice]:
        loads = (self.n_keys + 1) * self.keys.shape[1] / _NUMBERS_HELD
        return cut(loads, 1.0, 2048)

    def as_samples(self, part: slice, *, by_key: bool) -> CrossSequences:
        """A sample for each query, or for each (query, key) pair."""
        queries, counts = self.queries[part], self.n_keys[part]
        keys = self.keys[np.repeat(self.starts[part], counts) + positions_of(offsets_of(counts))]
        if by_key:
            queries = queries[np.repeat(np.arange(len(counts)), counts)]
            counts = np.ones(len(keys), np.int64)
        query_rows = len(keys) + np.arange(len(counts))
        order = np.insert(np.arange(len(keys)), offsets_of(counts)[:-1], query_rows)
        tokens = stacked(keys, queries)[order]
        return crossed(wrap_packed(tokens, offsets_of(counts + 1)), np.ones_like(counts))


def _at_pairs(
    kernel: Kernel,
    resolution: tuple[int, ...],
    f: FittedFunction,
    known: _Queries,
    new: _Queries,
    n_jobs: int | None,
) -> FloatArray:
    """The function at each (query, key) pair of `new`."""
    coef, values = f.coef[known.owners] * known.weights[:, np.newaxis], []
    for part in new.parts():
        pairs = bind(kernel, new.as_samples(part, by_key=True), resolution=resolution)
        if f.feature_coef is not None:
            values.append(times(pairs.features, f.feature_coef, n_jobs))
            continue
        values.append(np.zeros((len(pairs), coef.shape[1])))
        for some in known.parts():
            columns = bind(kernel, known.as_samples(some, by_key=False), resolution=resolution)
            for rows in row_parts(len(pairs), len(columns)):
                values[-1][rows] += gram_matrix(pairs[rows], columns, n_jobs=n_jobs) @ coef[some]
    return np.concatenate(values)

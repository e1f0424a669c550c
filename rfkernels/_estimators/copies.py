"""Find the training sequences that are copies of each other, as one group label a sample."""

import hashlib

import numpy as np

from rfkernels._base.checks import BoolArray, FloatArray, IntArray
from rfkernels._base.parts import owners_of
from rfkernels._base.samples import PerToken, unpacked
from rfkernels._base.sequences import Sequences
from rfkernels._solvers.operator import Entries
from rfkernels._solvers.problem import merge_groups

_PROBES = 8
_ROUNDING = 2e-6  # Of a copy that went through float32, or through six decimals.
_SHARE_OF_USUAL = 0.01
_CHANCE_FACTOR = 1.5
_SHORTEST_PREFIX = 3  # Tokens. Many sentences begin with a shorter one.


def equal_sequences(sequences: Sequences, rows: IntArray) -> IntArray:
    firsts: dict[bytes, int] = {}
    # Adding 0 turns -0.0 into 0.0.
    keys = (hashlib.sha256((sequences[row] + 0.0).data).digest() for row in rows.tolist())
    return np.array([firsts.setdefault(key, len(firsts)) for key in keys])


def by_sequence(tokens: PerToken) -> IntArray:
    """Group tokens by sequence, with its copies and prefixes. If one group results, by position.

    Tokens after a short shared prefix look alike to a causal kernel, but are fair tests.
    """
    sequences, places, _ = unpacked(tokens)
    assert places is not None
    owners, rows = owners_of(sequences.offsets, places), np.arange(len(sequences))
    mantissas, exponents = np.frexp(sequences.tokens)
    rounded = np.ldexp(mantissas.astype(np.float32).astype(np.float64), exponents) + 0.0
    words = np.unique(rounded.view(f"V{rounded[0].nbytes}").ravel(), return_inverse=True)[1]
    sentences = np.split(words, sequences.offsets[1:-1])
    firsts: dict[bytes, int] = {}
    equal = np.array([firsts.setdefault(each.tobytes(), i) for i, each in enumerate(sentences)])
    if (by_chance := repeat_by_chance(sequences, rows, equal)).any():
        return np.where(by_chance, rows, equal)[owners]
    labels = equal.copy()
    for i in np.argsort(sequences.lengths):  # A prefix has its label before what it begins.
        labels[i] = labels[_prefix_of(sentences[i], firsts)]
    return labels[owners] if np.ptp(labels) else places - sequences.offsets[owners]


def _prefix_of(sentence: IntArray, known: dict[bytes, int]) -> int:
    """The label of the longest `known` prefix that is half of `sentence` or more, or its own."""
    for length in range(len(sentence) - 1, max((len(sentence) - 1) // 2, _SHORTEST_PREFIX - 1), -1):
        if (found := known.get(sentence[:length].tobytes())) is not None:
            return found
    return known[sentence.tobytes()]


def repeat_by_chance(sequences: Sequences, rows: IntArray, equal: IntArray) -> BoolArray:
    """Which `rows` have so small a vocabulary that independent draws repeat as they do.

    New sequences will then repeat them too, and a repeat is a fair test of a model.
    """
    lengths, expected = sequences.lengths[rows], 0.0
    short = np.zeros(len(rows), dtype=bool)  # Of the lengths at which chance plays any part.
    for length in np.unique(lengths):
        among = lengths == length
        if pairs := _pairs_by_chance(sequences, rows[among], len(np.unique(equal[among]))):
            short[among], expected = True, expected + pairs
    counts = np.unique(equal[short], return_counts=True)[1]
    if not short.any() or counts.min() == counts.max() > 1:  # The same set, several times over.
        return np.zeros_like(short)
    found, noise = counts @ (counts - 1) / 2, 3 * expected**0.5
    likely = expected / _CHANCE_FACTOR - noise < found < expected * _CHANCE_FACTOR + noise
    return short & bool(likely)


def _pairs_by_chance(sequences: Sequences, rows: IntArray, n_different: int) -> float:
    """The equal pairs to expect among `rows` of one length, or 0 if that is under a half."""
    pairs, starts = len(rows) * (len(rows) - 1) / 2, sequences.offsets[rows]
    for position in range(sequences.lengths[rows[0]]):
        tokens = sequences.tokens[starts + position] + 0.0
        uses = np.unique(tokens.view(f"V{tokens[0].nbytes}"), return_counts=True)[1]
        pairs *= float(np.sum((uses / len(rows)) ** 2))
        # A token that all but names its sequence repeats because the sequence does.
        if pairs < 0.5 or 2 * len(uses) > n_different:
            return 0.0
    return pairs


def equal_to_kernel(
    sequences: Sequences, equal: IntArray, entries: Entries, rows: IntArray
) -> IntArray:
    """Group the `rows` that differ by rounding, or by an order of tokens that the kernel ignores.

    Only sequences that seem to hold the same tokens cost kernel entries, and only a few each.
    """
    directions = np.random.default_rng(0).normal(size=(sequences.shape[2], 4))
    sums = np.add.reduceat(np.abs(sequences.tokens @ directions), sequences.offsets[:-1])
    alike = _neighbours(sums[rows], np.inf)
    mixed = alike[equal != equal[np.unique(alike, return_index=True)[1]][alike]]
    labels = np.arange(len(rows))
    if len(suspects := np.flatnonzero(np.isin(alike, mixed))):
        probes = rows[:: -(-len(rows) // _PROBES)]
        among_probes = entries.block(probes, probes)
        norms = np.sqrt(np.where(among_probes.diagonal() > 0, among_probes.diagonal(), 1.0))
        views = entries.block(rows[suspects], probes) / norms
        labels[suspects] = len(rows) + _neighbours(views, _spread(among_probes / norms))
    return labels


def _spread(points: FloatArray) -> float:
    return float(np.median(np.abs(points - np.median(points, axis=0)).max(axis=1)))


def _neighbours(points: FloatArray, usual: float) -> IntArray:
    """Group the rows that agree to rounding. One sort could put a third row between a pair."""
    limits = np.minimum(_ROUNDING * np.abs(points).max(axis=1), _SHARE_OF_USUAL * usual)
    labellings = np.zeros((2, len(points)), dtype=np.int64)
    for labels, key in zip(labellings, (points[:, 0], points.sum(axis=1)), strict=True):
        order = np.argsort(key)
        steps = np.abs(np.diff(points[order], axis=0)).max(axis=1)
        labels[order[1:]] = np.cumsum(steps > limits[order[1:]])
    return merge_groups(*labellings)

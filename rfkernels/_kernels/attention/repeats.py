"""Find equal tokens, and hold a batch's tokens in the form that makes dot products cheapest."""

import numpy as np
from numpy.typing import NDArray

from rfkernels._base.checks import IntArray
from rfkernels._base.lookup import Embedding, Lookup, Vectors, signatures
from rfkernels._base.samples import Samples, tokens_of, with_tokens
from rfkernels._simd.jit import inlined, jit
from rfkernels._simd.lookups import LOOKUP_COST

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # Spreads every bit of a number over the upper ones.
_HALF = np.uint64(32)
_NEIGHBOURS = 2048  # Tokens of one panel, which share a table of dot products.


def in_cheapest_form(samples: Samples, self_attention: bool = False) -> Samples:
    """Narrow tokens are cheapest in an array, and wide ones that repeat in a `Lookup`."""
    tokens = tokens_of(samples)
    is_narrow = tokens.shape[1] < 2 * LOOKUP_COST
    if isinstance(tokens, Lookup):
        is_dense = is_narrow and not tokens.is_one_hot
        return with_tokens(samples, tokens.coordinates()) if is_dense else samples
    if is_narrow or len(tokens) < _NEIGHBOURS // 4:
        return samples
    share = len(distinct(tokens[:_NEIGHBOURS])[0]) / min(len(tokens), _NEIGHBOURS)
    cost = LOOKUP_COST * (3 if self_attention else 1)  # Its panels are smaller, and share less.
    if share**2 + cost / tokens.shape[1] > 2 / 3:
        return samples
    firsts, rows = distinct(tokens)
    return with_tokens(samples, Lookup.at(Embedding(tokens[firsts]), rows))


def distinct(tokens: Vectors) -> tuple[IntArray, IntArray]:
    """The first place of each distinct token, and every token's number among those."""
    places, own = first_places(tokens), np.arange(len(tokens))
    if places is None:
        return own, own
    return np.flatnonzero(places == own), (np.cumsum(places == own) - 1)[places]


def count_repeats(keys: Vectors, offsets: IntArray) -> IntArray:
    """How often each key stands in its sequence. All but its first place get 0."""
    places = first_places(keys, offsets)
    return np.ones(len(keys), np.int64) if places is None else np.bincount(places, None, len(keys))


def first_places(tokens: Vectors, offsets: IntArray | None = None) -> IntArray | None:
    """Where each token first stands in its sequence, bit for bit; None if plainly none repeats."""
    bits = signatures(tokens).view(np.uint64)
    leading = np.sort(bits[:, :1], axis=None)
    if (leading[1:] != leading[:-1]).all():  # Continuous data need no compiled code.
        return None
    offsets = np.array([0, len(bits)] if offsets is None else offsets)
    bits.flags.writeable = False  # So that all arrays share one compiled loop.
    places = np.empty(len(bits), np.int64)
    _find_firsts(bits, offsets, np.full(2 * np.diff(offsets).max(), -1), places)
    return places


@jit
def _find_firsts(
    bits: NDArray[np.uint64], offsets: IntArray, firsts: IntArray, places: IntArray
) -> None:
    """Search the hash table `firsts`, at most half full. Earlier sequences' keys are gaps."""
    for i in range(len(offsets) - 1):
        for key in range(offsets[i], offsets[i + 1]):
            slot = _hash(bits[key]) * len(firsts) >> 31
            while firsts[slot] >= offsets[i] and not _equal(bits, key, firsts[slot]):
                slot = (slot + 1) % len(firsts)
            if firsts[slot] < offsets[i]:
                firsts[slot] = key
            places[key] = firsts[slot]


@inlined
def _hash(bits: NDArray[np.uint64]) -> np.int64:
    """A number below 2**31."""
    # Everything wraps on purpose. Uncompiled, the operators would warn of it; ufuncs do not.
    total, factor = np.uint64(0), _GOLDEN
    for k in range(len(bits)):
        total = np.add(total, np.multiply(bits[k] ^ (bits[k] >> _HALF), factor))
        factor = np.add(factor, np.add(_GOLDEN, _GOLDEN))
    return np.int64(np.multiply(total ^ (total >> _HALF), _GOLDEN) >> _HALF) >> 1


@inlined
def _equal(bits: NDArray[np.uint64], a: int, b: int) -> bool:
    differences = np.uint64(0)
    for k in range(bits.shape[1]):
        differences |= bits[a, k] ^ bits[b, k]
    return not differences

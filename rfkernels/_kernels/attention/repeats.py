"""Find the keys that a sequence holds more than once. Each then costs one term, with a weight."""

import numpy as np
from numpy.typing import NDArray

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._simd.jit import inlined, jit

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # Spreads every bit of a number over the upper ones.
_HALF = np.uint64(32)


@jit
def count_repeats(keys: FloatArray, offsets: IntArray) -> IntArray:
    """How often each key stands in its sequence, bit for bit. All but its first place get 0."""
    bits, counts = keys.view(np.uint64), np.zeros(len(keys), np.int64)
    firsts = np.empty(0, np.int64)  # A hash table, at most half full.
    for i in range(len(offsets) - 1):
        size = 2
        while size < 2 * (offsets[i + 1] - offsets[i]):
            size *= 2
        if len(firsts) < size:
            firsts = np.empty(size, np.int64)
        firsts[:size] = -1
        for key in range(offsets[i], offsets[i + 1]):
            slot = _hash(bits[key]) & (size - 1)
            while firsts[slot] >= 0 and not _equal(bits[key], bits[firsts[slot]]):
                slot = (slot + 1) & (size - 1)
            if firsts[slot] < 0:
                firsts[slot] = key
            counts[firsts[slot]] += 1
    return counts


@inlined
def _hash(bits: NDArray[np.uint64]) -> int:
    # Everything wraps on purpose. Uncompiled, the operators would warn of it; ufuncs do not.
    total, factor = np.uint64(0), _GOLDEN
    for k in range(len(bits)):
        total = np.add(total, np.multiply(bits[k] ^ (bits[k] >> _HALF), factor))
        factor = np.add(factor, np.add(_GOLDEN, _GOLDEN))
    return int(np.int64(np.multiply(total ^ (total >> _HALF), _GOLDEN) >> _HALF))


@inlined
def _equal(a: NDArray[np.uint64], b: NDArray[np.uint64]) -> bool:
    differences = np.uint64(0)
    for k in range(len(a)):
        differences |= a[k] ^ b[k]
    return bool(differences == 0)

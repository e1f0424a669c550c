"""The random numbers that a seed names.

Saved models hold only a seed, so nothing here may ever change. NumPy promises that the raw output
of a bit generator stays the same, but not that its normal sampler does; hence the inverse
distribution function.
"""

import functools
from typing import NamedTuple

import numpy as np
import scipy  # Its special functions load on first use, which exact kernels never come to.

from rfkernels._base.checks import FloatArray, check_integer
from rfkernels.exceptions import ParameterError

# The top word of Philox's counter. It keeps heads apart from any stream a user draws data from.
_STREAM = int.from_bytes(b"rfkernel", "big")

# Drawing a number costs as much as 500 multiply-adds, so the most recent small draws are kept.
LARGEST_KEPT_DRAW = 2**16
_KEPT_DRAWS = 128

# A model file may ask for no more, since they cost time and memory out of proportion to its size.
LARGEST_WIDTH, LARGEST_HEAD_DIM = 2**26, 2**16


class Draw(NamedTuple):
    """The arguments of ``finite``: which weights to sample. An MLP's unit counts as a head."""

    width: int
    seed: int
    heads: int | None  # Of a transformer, whose `width` is that of its residual stream.
    head_dim: int | None


def check_seed(seed: object, name: str = "seed") -> int:
    checked = check_integer(seed, name, minimum=0)
    if checked >= 2**64:
        raise ParameterError(f"{name} must be less than 2**64, got {seed!r}.", argument=name)
    return checked


def standard_normals(seed: int, heads: range, size: int) -> FloatArray:
    """The first `size` numbers of each head, as a read-only array of shape (len(heads), size)."""
    draw = _draw_and_keep if len(heads) * size <= LARGEST_KEPT_DRAW else _draw
    return draw(seed, heads, size)


def _draw(seed: int, heads: range, size: int) -> FloatArray:
    key = np.array([seed, 0], dtype=np.uint64)
    generator = np.random.Philox(key=key, counter=np.array([0, 0, 0, _STREAM], dtype=np.uint64))
    start = generator.state  # Resetting a generator is far cheaper than building one.
    bits = np.empty((len(heads), size), dtype=np.uint64)
    for row, head in enumerate(heads):
        start["state"]["key"][1] = head
        generator.state = start
        bits[row] = generator.random_raw(size)

    # Midpoints of 2**52 equal cells are exact in float64, symmetric, and never 0 or 1.
    bits >>= np.uint64(12)
    normals: FloatArray = np.add(bits, 0.5, dtype=np.float64)
    normals *= 2.0**-52
    scipy.special.ndtri(normals, out=normals)
    normals.flags.writeable = False
    return normals


_draw_and_keep = functools.lru_cache(maxsize=_KEPT_DRAWS)(_draw)

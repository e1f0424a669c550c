"""Split vectors into directions and norms."""

import math

import numpy as np

from rfkernels._base.checks import FloatArray
from rfkernels._simd.jit import jit

_BLOCK = 512  # A longer plain sum could leave a vector's cosine with itself too far from 1.


@jit
def normalise(vectors: FloatArray) -> FloatArray:
    """Scale each row to unit length in place, and return the norms. A zero row stays zero."""
    norms = np.empty(len(vectors))
    for row in range(len(vectors)):
        peak = 0.0
        for k in range(vectors.shape[1]):
            peak = max(peak, abs(vectors[row, k]))
        # Scaling by an exact power of two keeps the squares in range.
        scale = 2.0**600 if peak < 1e-100 else 2.0**-600 if peak > 1e100 else 1.0
        squares = lost = 0.0
        for start in range(0, vectors.shape[1], _BLOCK):  # Kahan's sum of blocks.
            block = -lost
            for k in range(start, min(start + _BLOCK, vectors.shape[1])):
                block += (vectors[row, k] * scale) ** 2
            squares, lost = squares + block, (squares + block) - squares - block
        length = math.sqrt(squares)
        inverse = 1 / length if length else 0.0
        for k in range(vectors.shape[1]):
            vectors[row, k] = vectors[row, k] * scale * inverse
        norms[row] = length / scale
    return norms

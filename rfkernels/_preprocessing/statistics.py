"""What the scalers measure of each feature of (total, d) tokens."""

import numpy as np

from rfkernels._base.checks import FloatArray

_ROUNDING = 1e-15  # Of float64, as a share of a feature's size.
# The span of each short type's errors, as such a share: two of its steps, and eight.
_SPANS = {"float16": 2 * 2.0**-10, "float32": 8 * 2.0**-23}


def mean_token(tokens: FloatArray) -> FloatArray:
    """The mean token. It is exact for equal tokens, whose rounding would be scaled up."""
    return np.asarray(tokens[0] + (tokens - tokens[0]).mean(axis=0))


def unit_and_rounding(tokens: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Each feature's size, as a power of two, and how far its values differ by rounding alone."""
    low, high = tokens.min(axis=0), tokens.max(axis=0)
    unit = np.ldexp(0.5, np.frexp(np.maximum(high, -low))[1])
    rounding = _ROUNDING * unit
    with np.errstate(over="ignore", invalid="ignore"):
        span = high - low
        for i in np.flatnonzero((span > rounding) & (span <= _SPANS["float16"] * unit)):
            if _is_one_number(tokens[:, i], unit[i]):
                rounding[i] = span[i]
    return unit, rounding


def _is_one_number(values: FloatArray, unit: float) -> bool:
    """Whether the values are a constant, and what short types make of it.

    Their span alone cannot tell: 1e8 + noise varies less than a step of float32. But its values lie
    between that type's. Whole numbers, such as counts and timestamps, are taken as exact.
    """
    for dtype, span in _SPANS.items():
        rounded = values.astype(dtype)
        is_short = rounded == values
        if (values[is_short] % 1).any():
            if is_short.all():
                return bool(np.ptp(values) <= span * unit)
            if np.ptp(rounded) == 0:
                values = values[~is_short]
    return bool(np.ptp(values) <= 2 * _ROUNDING * unit)

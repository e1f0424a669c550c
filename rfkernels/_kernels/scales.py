"""Keep sizes apart from directions, so that the loops see only numbers of order one."""

import numpy as np

from rfkernels._base.checks import FloatArray, FloatType, IntArray


def relative_weights(log_weights: FloatArray, bounds: IntArray) -> tuple[FloatArray, FloatArray]:
    """Split weights into their share of the largest in their group, and the log of that one."""
    log_peaks = np.maximum.reduceat(log_weights, bounds[:-1])
    divisors = np.where(log_peaks == -np.inf, 0.0, log_peaks)
    weights = np.exp(log_weights - np.repeat(divisors, bounds[1:] - bounds[:-1]))
    return weights, log_peaks


def require_in_range(sizes: FloatArray, dtype: FloatType, name: str, remedy: str) -> None:
    """Refuse sequences whose entries, at most ``sizes[i] * sizes[j]``, could overflow."""
    fits = sizes < np.sqrt(np.finfo(dtype).max) * (1 - 1e-5)  # False at NaN too.
    if not fits.all():
        raise overflow(dtype, remedy, f" on sequence {np.argmin(fits)} of {name}")


def overflow(dtype: FloatType, remedy: str, where: str = "") -> ValueError:
    wider = ", or use dtype=float64" if dtype == np.float32 else ""
    return ValueError(f"The kernel overflows {dtype}{where}: {remedy}{wider}.")

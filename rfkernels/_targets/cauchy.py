"""The Taylor series of a function, from its values on circles in the complex plane.

On a circle of radius r, the Fourier coefficient of order k of an analytic function is a_k r^k, and
those of negative order vanish. So their size measures the error, and exposes a kink or a pole.
Each coefficient is taken from the circle on which it stands highest above that error.
"""

import math
import sys
import warnings
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
from scipy import fft, ndimage

from rfkernels._base.checks import FloatArray
from rfkernels._runtime.threads import filtering
from rfkernels._targets.series import Series

_POINTS = 8192
_DEGREES = 512
_STEP = 2**0.125  # Between radii. Any degree then has a circle on which it is near the largest.
_LEAST_RADIUS, _GREATEST_RADIUS = 2.0**-10, 2.0**40
_ROUNDING = 1e-12  # Of each coefficient, beside its neighbours.
_FEWEST_KNOWN = 32


class _Circle(NamedTuple):
    radius: float
    terms: FloatArray  # a_k r^k, with zeros for those that are lost in the noise.
    noise: float


def derive_series(g: Callable[[Any], Any]) -> Series | None:
    """The series of g about 0, as far as it is reliable. Whether it equals g is not checked."""
    circles, is_entire = _circles(g)
    if not circles:
        return None
    radii, terms, noises = (np.array(each) for each in zip(*circles, strict=True))
    degrees = np.arange(_DEGREES)
    best = np.argmin(np.log(noises)[:, np.newaxis] - np.outer(np.log(radii), degrees), axis=0)
    coefficients = {
        k: Decimal(terms[circle, k]) / Decimal(radii[circle]) ** k
        for k, circle in enumerate(best.tolist())
        if terms[circle, k]
    }
    # Only a polynomial has the same highest term on a circle half as large.
    tops = {len(np.trim_zeros(each, "b")) for each in terms[-9:]}
    if is_entire and len(tops) == 1 and max(tops) < _DEGREES - 8:
        return Series(coefficients, None, _ROUNDING)

    nearby = ndimage.maximum_filter1d(np.abs(terms), 9, axis=1)[best, degrees]
    is_poor = (nearby * _ROUNDING < noises[best]) & (degrees > min(coefficients, default=0))
    known = int(is_poor.argmax()) if is_poor.any() else _DEGREES
    if known < _FEWEST_KNOWN or not coefficients:
        return None
    return Series({k: a for k, a in coefficients.items() if k < known}, known, _ROUNDING)


def _circles(g: Callable[[Any], Any]) -> tuple[list[_Circle], bool]:
    """Circles within which g is analytic, and whether nothing but overflow ended them."""
    circles: list[_Circle] = []
    for radius in _radii():
        try:
            circle = _on_circle(g, radius)
        except OverflowError:
            return circles, True
        if circle is not None:
            circles.append(circle)
        elif circles:  # Close in on the singularity, near which the high degrees show.
            for halving in range(1, 6):
                closer = _on_circle(g, circles[-1].radius * _STEP ** (0.5**halving))
                circles += [closer] if closer else []
            return circles, False
        elif radius > 1:  # Small circles may fail because g cancels near 0.
            break
    return circles, True


def _radii() -> Iterator[float]:
    count = round(math.log(_GREATEST_RADIUS / _LEAST_RADIUS, _STEP))
    return (_LEAST_RADIUS * _STEP**step for step in range(count + 1))


def _on_circle(g: Callable[[Any], Any], radius: float) -> _Circle | None:
    points = radius * np.exp(2j * np.pi / _POINTS * np.arange(_POINTS))
    try:
        with np.errstate(all="ignore"), filtering("ignore"):
            warnings.simplefilter("error", np.exceptions.ComplexWarning)
            values = np.broadcast_to(np.asarray(g(points), dtype=complex), points.shape)
    except Exception:  # It is the user's, and was not written for complex numbers.
        return None
    if not (size := float(np.abs(values).max())) < 1e300:
        raise OverflowError
    size = max(size, 1e-280)
    terms = fft.fft(values / size, norm="forward")
    noise = max(np.abs(terms[_POINTS // 2 :]).max(), np.abs(terms.imag).max())
    if noise > 1e-13:
        return None
    noise = max(noise, sys.float_info.epsilon * float(np.linalg.norm(terms)), 1e-20)
    kept = terms.real[:_DEGREES]
    return _Circle(radius, size * np.where(np.abs(kept) > 8 * noise, kept, 0), size * noise)

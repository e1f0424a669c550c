"""A function of one number that is given as a callable, and its Chebyshev and Taylor series."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy import fft, ndimage

from rfkernels._base.checks import FloatArray, first_non_finite, must_be, numeric_array, spell
from rfkernels._runtime.threads import filtering
from rfkernels._targets import sums
from rfkernels._targets.series import EPSILON, Series
from rfkernels.exceptions import NumericalError, ParameterError

Elementwise = Callable[[Any], Any]

_NODES = 2**20  # Chebyshev nodes. So many locate a jump to six digits.
_MOST_SMOOTH_DEGREES = 1000
_PROBE = np.linspace(-1, 1, 2002)[1:-1]

# For Cauchy's integral.
_POINTS, _DEGREES, _FEWEST_KNOWN = 8192, 512, 32
_CIRCLE = np.exp(2j * np.pi / _POINTS * np.arange(_POINTS))
_STEP = 2**0.125  # Between radii. Any degree then has a circle on which it is near the largest.
_RADII = [2.0**-10 * _STEP**step for step in range(401)]  # Up to 2**40.
_ROUNDING = 1e-12  # The error of each coefficient, relative to its neighbours.


@dataclass(frozen=True, eq=False)
class Chebyshev:
    """The Chebyshev coefficients of a function on [-1, 1]."""

    coefficients: FloatArray
    noise: float  # The error of each.
    is_smooth: bool  # Whether they fall geometrically, into the rounding. They then end there.

    @classmethod
    def of(cls, values: FloatArray) -> Chebyshev:
        coefficients = fft.dct(values / _NODES)
        coefficients[0] /= 2
        sizes = np.abs(coefficients)
        rounding = EPSILON * float(np.abs(values).max())
        noise = max(rounding, float(sizes[_NODES // 2 :].max()))
        count = len(np.trim_zeros(sizes * (sizes > 4 * noise), "b"))
        # A power law has done most of its falling by half way. Eight degrees are too few to tell.
        is_geometric = count <= 8 or sizes[count // 2 :].max() > noise * 10**4.5
        is_smooth = count < _MOST_SMOOTH_DEGREES and noise <= 1e3 * rounding and is_geometric
        kept = np.append(coefficients[:count], np.zeros(8)) if is_smooth else coefficients[: 2**16]
        return cls(kept.copy(), noise, bool(is_smooth))


@dataclass(frozen=True, eq=False)
class Function(Series):
    """A callable g with its Taylor series, as far as that could be derived. `known` may be 0."""

    g: Elementwise = field(kw_only=True)
    name: str = field(kw_only=True)
    converges: bool = field(kw_only=True)  # Whether the series is g on all of [-1, 1].
    sup_norm: Decimal = field(kw_only=True)  # About the largest |g| on [-1, 1].
    snapshots: tuple[tuple[Elementwise, FloatArray], ...] = field(kw_only=True)  # g at `_PROBE`.

    def __call__(self, z: FloatArray) -> FloatArray:
        return _values(self.g, _clip_rounding(z), self.name)

    def __str__(self) -> str:
        return self.name

    @property
    def size(self) -> Decimal:
        return self.sup_norm

    def scaled(self, factor: Decimal) -> Series:
        if not factor:
            return Series({})
        if factor == 1:
            return self
        return self._times(factor, 0, super().scaled(factor), f"{float(factor):.3g}")

    def shifted(self, degree: int) -> Series:
        return self._times(sums.ONE, degree, super().shifted(degree), f"z^{degree}")

    @cached_property
    def chebyshev(self) -> Chebyshev:
        return Chebyshev.of(self(_nodes()))

    def chebyshev_of_square(self) -> tuple[Decimal, Chebyshev]:
        """The largest g², and the Chebyshev coefficients of g² divided by it."""
        values = self(_nodes())
        size = float(np.abs(values).max()) or 1.0
        return Decimal(size) ** 2, Chebyshev.of((values / size) ** 2)

    def require_unchanged(self) -> None:
        """Refuse a g whose values have changed, since its series are cached."""
        if not all(_agree(_values(g, _PROBE, self.name), then) for g, then in self.snapshots):
            raise ParameterError(
                f"{self.name} has changed since the target was made. g must not be random, or use "
                "a variable that changes: in a loop, write lambda z, a=a: ..."
            )

    def _times(self, factor: Decimal, power: int, series: Series, prefix: str) -> Function:
        """The product with ``factor * z**power``, whose Taylor series is `series`."""
        return replace(
            self,
            coefficients=series.coefficients,
            known=series.known if self.coefficients else self.known,
            g=partial(_transformed, self.g, float(factor), power, 1.0),
            name=f"{prefix} {self.name}",
            sup_norm=self.sup_norm * abs(factor),
        )


def combined(operation: np.ufunc, first: Series, second: Series) -> Function:
    """The sum or the product of two functions of one argument, as one with no Taylor series."""
    parts = [each for each in (first, second) if isinstance(each, Function)]
    names = (f"[{getattr(each, 'name', 'a series')}]" for each in (first, second))
    return Function(
        {},
        0,
        g=partial(_apply, operation, first, second),
        name=(" + " if operation is np.add else " ").join(names),
        converges=False,
        sup_norm=operation(first.size, second.size),
        snapshots=tuple(snapshot for each in parts for snapshot in each.snapshots),
    )


def lacks_series(series: Series) -> bool:
    return isinstance(series, Function) and series.known == 0


# These three stand in for closures, which cannot be pickled.
def _apply(operation: np.ufunc, first: Series, second: Series, z: FloatArray) -> Any:
    return operation(first(z), second(z))


def _transformed(g: Elementwise, factor: float, power: int, stretch: float, z: Any) -> Any:
    return factor * z**power * np.asarray(g(stretch * z))


def _one_by_one(g: Elementwise, z: Any) -> Any:
    return np.array([g(each) for each in z.tolist()]).reshape(z.shape)


def read_function(g: object, scale: Decimal = sums.ONE) -> Function:
    """The function ``z -> g(scale * z)``."""
    if not callable(g):
        raise must_be("g", "a function (coefficients go to key_series and its like)", g)
    stretch = float(_clip_rounding(float(scale)))
    name = getattr(g, "__name__", "g").replace("<lambda>", "g")
    elementwise = _elementwise(g, stretch * _PROBE)
    function = partial(_transformed, elementwise, 1.0, 0, stretch)
    name = f"{name}(z)" if stretch == 1 else f"{name}({stretch:.3g} z)"
    values = _values(function, _PROBE, name)
    if not _agree(_values(function, _PROBE[-300:], name), values[-300:]):
        raise ParameterError(
            f"g must act on each number alone, and the same way each time, but {name} does not.",
            argument="g",
        )

    series = _taylor_series(function) if elementwise is g else None
    converges = series is not None and _converges_to(series, function, name)
    # One that diverges is worth keeping, since it makes the complexity infinite.
    if series is None or not (converges or sums.diverges(series.magnitudes())):
        series = Series({}, 0)
    return Function(
        series.coefficients,
        series.known,
        series.rounding,
        g=function,
        name=name,
        converges=converges,
        sup_norm=Decimal(float(np.abs(values).max())),
        snapshots=((function, values),),
    )


def _converges_to(series: Series, g: Elementwise, name: str) -> bool:
    if sums.diverges(series.magnitudes()):
        return False
    # A polynomial skips the quadrature, so only a fine grid here can show a narrow bump.
    z = _PROBE if series.infinite else _nodes()
    values, powers = _values(g, z, name), np.zeros(series.degree + 1)
    powers[list(series.coefficients)] = list(series.coefficients.values())
    with np.errstate(all="ignore"):
        gap = np.abs(np.polyval(powers[::-1], z) - values).max()
        return bool(gap < 1e-11 * np.abs(values).max() + 1e-14 * np.abs(powers).sum() + 1e-300)


def _agree(now: FloatArray, then: FloatArray) -> bool:
    """Whether they agree to six digits. In float32, SIMD and scalar code can differ that much."""
    return bool(np.abs(now - then).max() <= 1e-6 * np.abs(then).max())


def _elementwise(g: Elementwise, probe: FloatArray) -> Elementwise:
    """g, or a loop over it if it takes only single numbers."""
    with suppress(TypeError, ValueError), np.errstate(all="ignore"):
        if np.shape(g(probe.copy())) == probe.shape:
            return g
    return partial(_one_by_one, g)


def _values(g: Elementwise, z: FloatArray, name: str) -> FloatArray:
    try:
        with np.errstate(all="ignore"):
            values = numeric_array(g(z), name).astype(np.float64)
    except (TypeError, ValueError, ArithmeticError) as error:
        raise ParameterError(
            f"g must give one real number for each z, but failed for z from {z.min():.3g} to "
            f"{z.max():.3g}: {error}"
        ) from error
    if (position := first_non_finite(values)) is not None:
        raise NumericalError(f"{name} is {spell(values[position])} at z = {float(z[position])!r}.")
    return values


def _clip_rounding(z: FloatArray | float) -> FloatArray:
    """Clip values that only rounding has put past ±1, where a function such as arccos ends."""
    return np.where(np.abs(z) <= 1 + 8 * EPSILON, np.clip(z, -1, 1), z)


def _nodes() -> FloatArray:
    return np.sin(np.pi / _NODES * np.arange((_NODES - 1) / 2, -_NODES / 2, -1))


def _taylor_series(g: Elementwise) -> Series | None:
    """The series of g about 0 by Cauchy's integral, as far as it is accurate. It may not equal g.

    On a circle of radius r, the Fourier coefficient of order k of an analytic function is a_k r^k,
    and those of negative order vanish. So their size measures the error, and exposes a kink or a
    pole. Each coefficient is taken from the circle on which it is largest beside that error.
    """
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


class _Circle(NamedTuple):
    radius: float
    terms: FloatArray  # a_k r^k, with zeros for those that are lost in the noise.
    noise: float


def _circles(g: Elementwise) -> tuple[list[_Circle], bool]:
    """Circles within which g is analytic, and whether nothing but overflow ended them."""
    circles: list[_Circle] = []
    for radius in _RADII:
        try:
            circle = _on_circle(g, radius)
        except OverflowError:
            break
        if circle is not None:
            circles.append(circle)
        elif circles:  # Bisect towards the singularity, near which the high degrees show.
            for halving in range(1, 6):
                closer = _on_circle(g, circles[-1].radius * _STEP ** (0.5**halving))
                circles += [closer] if closer else []
            return circles, False
        elif radius > 1:  # Small circles may fail because g cancels near 0.
            break
    return circles, True


def _on_circle(g: Elementwise, radius: float) -> _Circle | None:
    try:
        with np.errstate(all="ignore"), filtering("ignore"):
            warnings.simplefilter("error", np.exceptions.ComplexWarning)
            values = np.broadcast_to(np.asarray(g(radius * _CIRCLE), dtype=complex), _POINTS)
    except Exception:  # It is the user's, and was not written for complex numbers.
        return None
    if not (size := float(np.abs(values).max())) < 1e300:
        raise OverflowError
    size = max(size, 1e-280)
    terms = fft.fft(values / size, norm="forward")
    noise = max(np.abs(terms[_POINTS // 2 :]).max(), np.abs(terms.imag).max())
    if noise > 1e-13:
        return None
    noise = max(noise, EPSILON * float(np.linalg.norm(terms)), 1e-20)
    kept = terms.real[:_DEGREES]
    return _Circle(radius, size * np.where(np.abs(kept) > 8 * noise, kept, 0), size * noise)

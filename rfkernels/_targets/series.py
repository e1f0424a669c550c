"""Power series: read from the user, scaled, and evaluated."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction
from itertools import islice

import numpy as np

from rfkernels._base.checks import FloatArray, check_real, must_be
from rfkernels._targets import sums
from rfkernels._targets.sums import DIGITS, ZERO, from_ratio, total
from rfkernels.exceptions import NumericalError, ParameterError

Coefficients = Iterable[float | Fraction] | Callable[[int], float | Fraction]

MAX_TERMS = 2048  # A function of the degree is asked for this many coefficients.
EPSILON = sys.float_info.epsilon
_LIBRARIES_OF_FUNCTIONS = {"cmath", "jax", "math", "mpmath", "numpy", "torch"}


@dataclass(frozen=True, eq=False)
class Series:
    """The sum of ``coefficients[k] * z**k``."""

    coefficients: dict[int, Decimal]  # The non-zero ones, by rising degree.
    known: int | None = None  # An infinite series is known below this degree.
    rounding: float = 10.0**-DIGITS  # The relative error of a coefficient.

    @property
    def infinite(self) -> bool:
        return self.known is not None

    @property
    def degree(self) -> int:
        return max(self.coefficients, default=0)

    @property
    def size(self) -> Decimal:
        """The largest absolute value among the first eight coefficients."""
        return max(map(abs, islice(self.coefficients.values(), 8)), default=ZERO)

    def scaled(self, factor: Decimal) -> Series:
        return self._with({k: a * factor for k, a in self.coefficients.items()})

    def stretched(self, factor: Decimal) -> Series:
        """The series of g(factor * z)."""
        if factor == 1:
            return self
        return self._with({k: a * factor**k if k else a for k, a in self.coefficients.items()})

    def shifted(self, degree: int) -> Series:
        """The series of z**degree * g(z)."""
        known = None if self.known is None else self.known + degree
        return Series({k + degree: a for k, a in self.coefficients.items()}, known, self.rounding)

    def magnitudes(self) -> list[Decimal]:
        """The absolute value of each known coefficient of an infinite series."""
        return [abs(self.coefficients.get(k, ZERO)) for k in range(self.known or 0)]

    def __call__(self, z: FloatArray) -> FloatArray:
        radius = float(np.abs(z).max(initial=0.0)) or 1.0
        series = self.stretched(Decimal(radius) if z.any() else ZERO)
        if not series.infinite:
            return _horner(series.coefficients, z / radius)

        sizes = series.magnitudes()
        if sums.diverges(sizes) or sums.tail(sizes) > total(sizes) * sums.NEGLIGIBLE:
            raise NumericalError(
                f"The target's power series does not converge on these tokens within the "
                f"{self.known} coefficients that are known. Use shorter tokens, or pass a list of "
                "coefficients to cut the series yourself."
            )
        # Measured against the first term, so that small arguments lose nothing to large ones.
        lowest = min(series.coefficients)
        first = abs(series.coefficients[lowest])
        kept = {k: a for k, a in series.coefficients.items() if abs(a) > first.scaleb(-20)}
        values, ratios = _horner(kept, z / radius), np.abs(z / radius)
        term_sums = _horner({k: abs(a) for k, a in kept.items()}, ratios)
        # Near a zero of the function, digits are counted from the first term instead.
        scales = np.maximum(np.abs(values), float(first) * ratios**lowest)
        if (cancelled := term_sums * EPSILON > 1e-8 * scales).any():
            raise NumericalError(
                f"The target's power series cancels on these tokens: its terms add up to "
                f"{term_sums[cancelled].max():.1e} in size, which leaves fewer than 8 digits. "
                "Use shorter tokens."
            )
        return values

    def __str__(self) -> str:
        first = islice(self.coefficients.items(), 3)
        powers = [f"{float(a):.3g}" + {0: "", 1: " z"}.get(k, f" z^{k}") for k, a in first]
        more = ["..."] * (self.infinite or len(self.coefficients) > 3)
        return f"({' + '.join(powers + more).replace('+ -', '- ') or 0})"

    def _with(self, coefficients: dict[int, Decimal]) -> Series:
        kept = {k: a for k, a in coefficients.items() if a}
        return replace(self, coefficients=kept, known=self.known if any(kept) else None)


def read_series(a: Coefficients) -> Series:
    if callable(a):
        library = (getattr(a, "__module__", None) or "").partition(".")[0]
        if isinstance(a, np.ufunc) or library in _LIBRARIES_OF_FUNCTIONS:
            name = getattr(a, "__name__", "g")
            raise ParameterError(
                f"a must give the coefficient of each degree k, but {name} looks like the function "
                f"g itself. Pass that to key_function, query_function or correlation_function. For "
                f"the series of {name}(k) z**k, write lambda k: {name}(k).",
                argument="a",
            )
        return _read_function(a)
    if isinstance(a, str | bytes | dict | set) or not np.iterable(a):
        raise must_be("a", "a list of coefficients or a function of the degree", a)
    read = {k: _read_number(value, f"a[{k}]") for k, value in enumerate(a)}
    return Series({k: value for k, value in read.items() if value})


def _read_function(a: Callable[[int], float | Fraction]) -> Series:
    """Read `MAX_TERMS` coefficients, or stop where the function overflows or underflows."""
    coefficients: dict[int, Decimal] = {}
    known, exact = MAX_TERMS, True
    for k in range(MAX_TERMS):
        try:
            with np.errstate(all="ignore"):
                value = a(k)
            # Deep in a series, inf and NaN are how NumPy overflows; early on they are mistakes.
            if k > 100 and isinstance(value, float) and not math.isfinite(value):
                raise OverflowError
        except (OverflowError, ZeroDivisionError) as error:
            if not coefficients or (k <= 100 and isinstance(error, ZeroDivisionError)):
                raise ParameterError(f"a({k}) raised {error!r}.", argument="a") from error
            known = k
            break
        if number := _read_number(value, f"a({k})"):
            if not isinstance(value, numbers.Rational):
                exact = False
                if abs(value) < sys.float_info.min:  # Subnormal: digits are already lost.
                    known = k
                    break
            coefficients[k] = number

    last = max(coefficients, default=0)
    if not coefficients:
        return Series({})
    if not exact and abs(coefficients[last]) < 1e-250:  # The zeros after this are underflow.
        known = last + 1
    elif known == MAX_TERMS and last < MAX_TERMS - 64:
        return Series(coefficients)
    return Series(coefficients, known) if exact else Series(coefficients, known, 2 * EPSILON)


def _read_number(value: object, name: str) -> Decimal:
    if isinstance(value, numbers.Rational):
        return from_ratio(int(value.numerator), int(value.denominator))
    return Decimal(check_real(value, name))


def _horner(coefficients: dict[int, Decimal], z: FloatArray) -> FloatArray:
    values, above = np.zeros_like(z), max(coefficients, default=0)
    for k, a in reversed(coefficients.items()):
        values = values * z ** (above - k) + float(a)
        above = k
    return values * z**above

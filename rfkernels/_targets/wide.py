"""Numbers beyond the range and the precision of floats.

Complexities multiply factorials by their inverses, and the harmonics of an alternating series
cancel over a hundred digits. Scalars are therefore Decimals until the final result.
"""

import decimal
import functools
import math
import sys
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import ParamSpec, TypeVar

import numpy as np

from rfkernels._base.checks import FloatArray

DIGITS = 200
ZERO, ONE, INFINITY = Decimal(0), Decimal(1), Decimal("Infinity")

_LOG_TEN = math.log(10)
_CONTEXT = decimal.Context(
    prec=DIGITS,
    rounding=decimal.ROUND_HALF_EVEN,
    Emin=decimal.MIN_EMIN,
    Emax=decimal.MAX_EMAX,
    traps=[decimal.InvalidOperation, decimal.DivisionByZero, decimal.Overflow],
)

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def wide_arithmetic(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Run `function` at our precision, whatever the caller has set for Decimals."""

    @functools.wraps(function)
    def wrapped(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with decimal.localcontext(_CONTEXT):
            return function(*args, **kwargs)

    return wrapped


def from_ratio(numerator: int, denominator: int) -> Decimal:
    # Converting an integer takes time quadratic in its length, so drop the idle bits first.
    shifts = [max(part.bit_length() - 4 * DIGITS, 0) for part in (numerator, denominator)]
    ratio = Decimal(numerator >> shifts[0]) / Decimal(denominator >> shifts[1])
    return ratio * Decimal(2) ** (shifts[0] - shifts[1])


def from_log(logarithm: float) -> Decimal:
    tens = math.floor(logarithm / _LOG_TEN)
    return Decimal(math.exp(logarithm - tens * _LOG_TEN)).scaleb(tens)


def log_abs(number: Decimal) -> float:
    if not number:
        return -math.inf
    tens = number.adjusted()
    return math.log(abs(number.scaleb(-tens))) + tens * _LOG_TEN


def power(base: Decimal, exponent: int) -> Decimal:
    return base**exponent if exponent else ONE  # Decimal refuses 0 ** 0.


def total(numbers: Iterable[Decimal]) -> Decimal:
    return sum(numbers, ZERO)


def expanded_square(products: list[Decimal]) -> Decimal:
    """Add up the products that a squared norm expands to, giving zero where they cancel."""
    result = total(products)
    return result if result > total(map(abs, products)).scaleb(20 - DIGITS) else ZERO


def dot(a: Iterable[Decimal], b: Iterable[Decimal]) -> Decimal:
    return total(x * y for x, y in zip(a, b, strict=True))


def unit_dot(a: FloatArray, b: FloatArray) -> Decimal:
    """The cosine of two arrays. Near ±1 it comes from their distance, which keeps its digits."""
    a, b = a / np.linalg.norm(a), b / np.linalg.norm(b)
    if abs(cosine := float(np.vdot(a, b))) < 0.5:
        return Decimal(cosine)
    sign = 1 if cosine > 0 else -1
    return sign * (1 - Decimal(float(np.sum((a - sign * b) ** 2))) / 2)


def to_float(number: Decimal, what: str) -> float:
    """Round a result. Infinity stands for divergence alone, so a huge finite value is an error."""
    if number.is_finite() and abs(number) > Decimal(sys.float_info.max):
        raise OverflowError(f"{what} is finite but too large for a float: {number:.6e}.")
    return float(number)

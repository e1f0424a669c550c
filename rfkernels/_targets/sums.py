"""Sums of Decimals, and convergence tests for infinite sums of non-negative terms.

Complexities multiply factorials by their inverses, and the Gegenbauer coefficients of an
alternating series cancel over a hundred digits. So scalars are Decimals until the final result.
"""

import decimal
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal

import numpy as np

from rfkernels._base.checks import FloatArray
from rfkernels.exceptions import NumericalError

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

# A sum is carried on until its tail is below the first of these fractions of it. Where no more
# terms are known, the second is accepted.
NEGLIGIBLE = Decimal("1e-13")
TOLERABLE = Decimal("1e-7")

# Terms with smaller coefficients may cancel to nothing: what is left is then plainly rounding.
LARGE_COEFFICIENT = 10**6
_LEAST_REMAINDER = Decimal("1e-11")  # Of terms that cancel. It leaves five digits.
_FEWEST_POINTS = 12


class DivergenceError(Exception):
    """The sum is infinite. Public functions turn this into ``inf``."""


class UndecidedError(NumericalError):
    """The known terms show neither convergence nor divergence."""


@contextmanager
def high_precision() -> Iterator[None]:
    """Compute with `DIGITS` digits, whatever the caller has set for Decimals."""
    with decimal.localcontext(_CONTEXT):
        yield


def from_ratio(numerator: int, denominator: int) -> Decimal:
    # Converting an integer takes time quadratic in its length, so drop the surplus bits first.
    shifts = [max(part.bit_length() - 4 * DIGITS, 0) for part in (numerator, denominator)]
    ratio = Decimal(numerator >> shifts[0]) / Decimal(denominator >> shifts[1])
    return ratio * Decimal(2) ** (shifts[0] - shifts[1])


def from_log(logarithm: float) -> Decimal:
    if logarithm == -math.inf:
        return ZERO
    tens = math.floor(logarithm / _LOG_TEN)
    return Decimal(math.exp(logarithm - tens * _LOG_TEN)).scaleb(tens)


def log_abs(number: Decimal) -> float:
    if not number:
        return -math.inf
    tens = number.adjusted()
    return math.log(abs(number.scaleb(-tens))) + tens * _LOG_TEN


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


def require_digits(result: Decimal, parts: Decimal, what: str) -> None:
    """Refuse a `result` that is lost in the rounding of terms whose sizes add up to `parts`."""
    if result < (least := parts * _LEAST_REMAINDER):
        raise NumericalError(
            f"Digits are lost: the target's terms cancel, so that {what} is below {least:.1e} but "
            "not known. Write the target without the subtraction."
        )


def require_convergence(terms: Sequence[Decimal], what: str) -> None:
    """Raise unless the sum converges and its tail beyond these terms is negligible."""
    if diverges(terms):
        raise DivergenceError
    if tail(terms) > total(terms) * TOLERABLE:
        raise undecided(what, len(terms))


def tail(terms: Sequence[Decimal]) -> Decimal:
    """Estimate the sum of the terms beyond these, from the decay of the last two eighths."""
    width = 4 * max(len(terms) // 32, 1)  # Whole periods of a series that skips degrees.
    if len(terms) < 2 * width:
        return INFINITY
    earlier, last = total(terms[-2 * width : -width]), total(terms[-width:])
    if not last:
        return ZERO
    return last * last / (earlier - last) if last < earlier else INFINITY


def diverges(terms: Sequence[Decimal], *, asymptotic_from: int = 0) -> bool:
    """Tell whether the sum clearly diverges, by fitting k!^s r^k k^p to its terms.

    Size alone would mislead both ways: the terms of a convergent sum can rise for a thousand
    degrees, and those of k! / 100^k are tiny long before they grow. With fewer than
    `asymptotic_from` terms the rate r may still be drifting, and only s is used.
    """
    k, logs = _smooth_logs(terms)
    if len(k) < _FEWEST_POINTS:
        return False
    factorial, geometric, polynomial = k * np.log(k / k[-1]), k, np.log(k)

    s, error = _leading_coefficient([factorial, geometric, polynomial], k, logs)
    asymptotic = len(terms) >= asymptotic_from
    if s - 10 * error > (0.05 if asymptotic else 0.4):
        return True
    if not asymptotic or s + error < -1e-3 or error > 0.05:
        return False

    log_r, error = _leading_coefficient([geometric, polynomial], k, logs)
    if abs(log_r) > error or error > 1e-8:
        rising = logs[-1] > logs[len(k) // 2]
        return bool(log_r > (error if rising else 1000 * error))

    p, error = _leading_coefficient([polynomial], k, logs)
    return p - error > -1 or (p + error >= -1 and error < 1e-6)


def undecided(what: str, known: int) -> UndecidedError:
    return UndecidedError(
        f"Cannot decide {what}: over the {known} degrees that are known well enough, its terms "
        "neither become negligible nor clearly diverge. Pass a list of coefficients to cut the "
        "series yourself. If the coefficients are floats, exact ones (fractions.Fraction) reach "
        "further."
    )


def _smooth_logs(terms: Sequence[Decimal]) -> tuple[FloatArray, FloatArray]:
    """The logs of the last three quarters, summed in blocks that even out any period."""
    k = logs = np.empty(0)
    for width in (1, 2, 4, 12, 60):
        starts = range(len(terms) // 4 + 1, len(terms) - width + 1, width)
        if len(starts) < _FEWEST_POINTS:
            break
        sums = [total(terms[start : start + width]) for start in starts]
        if all(sums):
            k, logs = np.array(starts) + (width - 1) / 2, np.array([log_abs(x) for x in sums])
            if np.abs(np.diff(logs, 4)).max() < 1e-3:
                break
    return k, logs


def _leading_coefficient(
    regressors: list[FloatArray], k: FloatArray, logs: FloatArray
) -> tuple[float, float]:
    """Regress `logs` on `regressors` and powers of 1/k: the first coefficient, and its error."""
    fits = []
    for corrections in range(1, 7):
        design = np.column_stack(regressors + [k**-order for order in range(corrections)])
        scales = np.abs(design).max(axis=0)
        inverse = np.linalg.pinv(design / scales)
        coefficients = inverse @ logs
        residual = np.abs(design / scales @ coefficients - logs).max() + 1e-13
        fits.append((coefficients[0], residual * np.linalg.norm(inverse[0])) / scales[0])
    values, scatter = np.transpose(fits)
    errors = 4 * (scatter[:-1] + np.abs(np.diff(values)))
    best = np.argmin(errors)
    return float(values[best]), float(errors[best])

"""Judge an infinite sum of non-negative terms by the terms that are known."""

from collections.abc import Sequence
from decimal import Decimal

import numpy as np

from rfkernels._base.checks import FloatArray
from rfkernels._targets.wide import INFINITY, ZERO, log_abs, total

# A sum is carried on until the part left out is below the first of these shares. Where no more
# terms can be had, the second is accepted.
NEGLIGIBLE = Decimal("1e-13")
TOLERABLE = Decimal("1e-7")

# Terms with smaller coefficients may cancel to nothing: what is left is then plainly rounding.
LARGE_COEFFICIENT = 10**6
_LEAST_SHARE = Decimal("1e-11")  # Leaves five digits.

_FEWEST_POINTS = 12


class DivergenceError(Exception):
    """The sum is infinite. Public functions turn this into ``inf``."""


class UndecidedError(ValueError):
    """The known terms do not tell whether it is."""


def require_digits(result: Decimal, parts: Decimal, what: str) -> None:
    """Refuse a `result` that is lost in the rounding of terms whose sizes add up to `parts`."""
    if result < parts * _LEAST_SHARE:
        raise ValueError(
            f"Digits are lost: the target's terms cancel, so that {what} is below "
            f"{parts * _LEAST_SHARE:.1e} but not known. Write the target without the subtraction."
        )


def require_convergence(terms: Sequence[Decimal], what: str) -> None:
    """Return only if these terms are as good as the whole sum."""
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


def diverges(terms: Sequence[Decimal], *, settled_from: int = 0) -> bool:
    """Tell whether the terms clearly follow a law whose sum is infinite.

    The law is k!^s r^k k^p. Size alone would mislead both ways: the terms of a convergent sum can
    rise for a thousand degrees, and those of k! / 100^k are tiny long before they grow.
    With fewer than `settled_from` terms the rate r may still be drifting, and only s is believed.
    """
    k, logs = _smooth_logs(terms)
    if len(k) < _FEWEST_POINTS:
        return False
    factorial, geometric, polynomial = k * np.log(k / k[-1]), k, np.log(k)

    s, doubt = _leading_coefficient([factorial, geometric, polynomial], k, logs)
    settled = len(terms) >= settled_from
    if s - 10 * doubt > (0.05 if settled else 0.4):
        return True
    if not settled or s + doubt < -1e-3 or doubt > 0.05:
        return False

    log_r, doubt = _leading_coefficient([geometric, polynomial], k, logs)
    if abs(log_r) > doubt or doubt > 1e-8:
        rising = logs[-1] > logs[len(k) // 2]
        return bool(log_r > (doubt if rising else 1000 * doubt))

    p, doubt = _leading_coefficient([polynomial], k, logs)
    return p - doubt > -1 or (p + doubt >= -1 and doubt < 1e-6)


def undecided(what: str, known: int) -> ValueError:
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
    laws: list[FloatArray], k: FloatArray, logs: FloatArray
) -> tuple[float, float]:
    """Fit `logs` to the laws and to powers of 1/k: the first law's coefficient, and its doubt."""
    fits = []
    for corrections in range(1, 7):
        design = np.column_stack(laws + [k**-order for order in range(corrections)])
        scales = np.abs(design).max(axis=0)
        inverse = np.linalg.pinv(design / scales)
        coefficients = inverse @ logs
        residual = np.abs(design / scales @ coefficients - logs).max() + 1e-13
        fits.append((coefficients[0], residual * np.linalg.norm(inverse[0])) / scales[0])
    values, scatter = np.transpose(fits)
    doubts = 4 * (scatter[:-1] + np.abs(np.diff(values)))
    best = np.argmin(doubts)
    return float(values[best]), float(doubts[best])

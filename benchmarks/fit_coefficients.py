"""Fit the approximations that the compiled loops use, and print them as a Python module.

python benchmarks/fit_coefficients.py > rfkernels/_simd/coefficients.py
"""

import mpmath as mp
import numpy as np
import scipy.linalg

mp.mp.dps = 80


def kappa_excess(e):
    """P(e) in 4 kappa(rho) = rho + |rho| + e^(3/2) P(e), where e = 1 - |rho|."""
    angle = mp.acos(1 - e)
    return 2 * (mp.sin(angle) - angle * mp.cos(angle)) / (mp.pi * e**1.5)


def first_moment(w):
    """e^x times the integral of v^(-1/2) e^(-x/v) over [0, 1], where w = (3 - z) / (3 + z)."""
    z = 3 * (1 - w) / (1 + w)  # The square root of x.
    return 2 - 2 * mp.sqrt(mp.pi) * z * mp.exp(z * z) * mp.erfc(z)


def even_kappa(w):
    """kappa(rho) - rho / 4, where w = rho^2."""
    return (mp.sqrt(w) * mp.asin(mp.sqrt(w)) + mp.sqrt(1 - w)) / (2 * mp.pi)


def tangent_excess(e):
    """Q(e) in 4 (kappa + rho kappa') = 2 (rho + |rho|) + e^(1/2) Q(e), where e = 1 - |rho|."""
    angle = mp.acos(1 - e)
    return 2 * (mp.sin(angle) - 2 * angle * mp.cos(angle)) / (mp.pi * mp.sqrt(e))


def even_tangent(w):
    """kappa + rho kappa' - rho / 2, where w = rho^2."""
    return (2 * mp.sqrt(w) * mp.asin(mp.sqrt(w)) + mp.sqrt(1 - w)) / (2 * mp.pi)


def even_slope(w):
    """rho kappa' - rho / 4, where w = rho^2."""
    return mp.sqrt(w) * mp.asin(mp.sqrt(w)) / (2 * mp.pi)


def angle_excess(e):
    """arccos(1 - e) / (2 pi e^(1/2)), which gives kappa'."""
    return mp.acos(1 - e) / (2 * mp.pi * mp.sqrt(e))


def print_numbers(values, indent):
    for start in range(0, len(values), 3):
        print(" " * indent + " ".join(f"{float(value)!r}," for value in values[start : start + 3]))


def print_table(name, comment, values, bits=64):
    print(f"\n# {comment}\n{name} = np.array([")
    print_numbers(values, indent=4)
    print(f"], np.float{bits})")


def fit(function, interval, count, weight=lambda x: 1):
    """Least squares at Chebyshev nodes, which is nearly minimax for the weighted error."""
    low, high = interval
    nodes = [low + (high - low) * mp.sin(mp.pi * (i + 0.5) / 200) ** 2 for i in range(100)]
    targets = mp.matrix([weight(x) * function(x) for x in nodes])
    powers = mp.matrix([[weight(x) * x**k for k in reversed(range(count))] for x in nodes])
    coefficients = mp.lu_solve(powers, targets)
    return list(coefficients), float(mp.norm(powers * coefficients - targets, mp.inf))


def print_polynomials(name, function, interval, counts, **options):
    for bits, count in counts.items():
        coefficients, error = fit(function, interval, count, **options)
        comment = f"{function.__name__} on {interval}, to {error:.0e}."
        print_table(f"{name}_{bits}", comment, coefficients, bits)


def print_ladder(name, function, reaches, variable=lambda reach: reach, **options):
    """Ever longer float64 fits, each good from 0 up to its own reach."""
    print(f"\n# {function.__name__}, as (reach, coefficients).\n{name} = (")
    for count, reach in reaches.items():
        coefficients, error = fit(function, [0, variable(reach)], count, **options)
        print(f"    ({reach}, np.array([  # To {error:.0e}.")
        print_numbers(coefficients, indent=8)
        print("    ])),")
    print(")")


def print_powers(name, function, doublings, ends=(), least=0):
    """Fit by powers of w that double, which resolve a singularity at w = 1.

    If the `least` exponent is 1, the error stays small even when it is divided by sqrt(w).
    """
    doubled = (base * 2**k for base in (4, 5, 6) for k in range(doublings))
    exponents = sorted({*range(least, 9), *doubled})

    def sample(count):
        decay = np.r_[ends, np.geomspace(1e-13, 60, count)]  # -log w
        targets = np.array([float(function(mp.exp(-mp.mpf(rate)))) for rate in decay])
        weights = np.exp(least * decay / 2)
        return np.exp(-np.outer(decay, exponents)) * weights[:, None], targets * weights

    powers, targets = sample(4000)
    coefficients = scipy.linalg.lstsq(powers, targets, cond=1e-15)[0]
    powers, targets = sample(9001)
    error = np.abs(powers @ coefficients - targets).max()
    comment = f"on [0, 1], to {error:.0e}, for exponents {least} to 8, 10, 12, 16, 20, 24, ..."
    print_table(name, f"{function.__name__} {comment}", coefficients)


def four_even_tangent(w):
    return 4 * even_tangent(w)


def four_even_kappa(w):
    return 4 * even_kappa(w)


def three_halves(e):
    return e**1.5


def power_of_two(x):
    return mp.mpf(2) ** x


if __name__ == "__main__":
    print('"""Written by benchmarks/fit_coefficients.py. Polynomials start at the top degree."""')
    print("\nimport numpy as np\n\n# fmt: off")
    print_polynomials("KAPPA", kappa_excess, [0, 1], counts={32: 4}, weight=three_halves)
    print_polynomials("EXP2", power_of_two, [-0.5, 0.5], counts={64: 10, 32: 6})
    print_polynomials("MOMENT", first_moment, [-0.4, 1], counts={64: 16, 32: 10})
    print_ladder(
        "OUTER_KAPPA", kappa_excess, {6: 0.23, 8: 0.5, 10: 0.77, 12: 1.0}, weight=three_halves
    )
    reaches = {6: 0.26, 8: 0.44, 10: 0.58, 12: 0.69, 14: 0.77}
    print_ladder("CENTRAL_KAPPA", four_even_kappa, reaches, variable=lambda rho: rho**2)
    print_powers("EVEN_KAPPA", even_kappa, doublings=24)
    reaches = {6: 0.12, 8: 0.35, 10: 0.6, 12: 0.83, 14: 1.0}
    print_ladder("OUTER_TANGENT", tangent_excess, reaches, weight=mp.sqrt)
    reaches = {6: 0.25, 8: 0.43, 10: 0.57, 12: 0.67, 14: 0.75}
    print_ladder("CENTRAL_TANGENT", four_even_tangent, reaches, variable=lambda rho: rho**2)
    print_powers("EVEN_TANGENT", even_tangent, doublings=44, ends=[0.0])
    print_powers("EVEN_SLOPE", even_slope, doublings=44, ends=[0.0], least=1)
    print_polynomials("ANGLE", angle_excess, [0, 1], counts={64: 16}, weight=mp.sqrt)

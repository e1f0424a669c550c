"""Fit the approximations that the compiled loops use, and print them as a Python module.

python benchmarks/fit_coefficients.py > rfkernels/_loops/coefficients.py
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


def print_table(name, comment, values):
    print(f"\n# {comment}\n{name} = (")
    for start in range(0, len(values), 3):
        print("   ", *(f"{float(value)!r}," for value in values[start : start + 3]))
    print(")")


def print_polynomials(name, function, interval, degrees, weight=lambda x: 1):
    """Least squares at Chebyshev nodes, which is nearly minimax for the weighted error."""
    low, high = interval
    nodes = [low + (high - low) * mp.sin(mp.pi * (i + 0.5) / 400) ** 2 for i in range(200)]
    targets = mp.matrix([weight(x) * function(x) for x in nodes])
    for bits, degree in zip((64, 32), degrees, strict=True):
        powers = mp.matrix([[weight(x) * x**k for k in range(degree + 1)] for x in nodes])
        coefficients = mp.lu_solve(powers, targets)
        error = mp.norm(powers * coefficients - targets, mp.inf)
        comment = f"{function.__name__} on {interval}, to {float(error):.0e}."
        print_table(f"{name}_{bits}", comment, list(coefficients))


def print_powers():
    """Fit even_kappa by powers of w that double, which resolve its singularity at w = 1."""
    exponents = sorted({*range(9), *(base * 2**k for base in (4, 5, 6) for k in range(24))})

    def sample(count):
        decay = np.geomspace(1e-13, 60, count)  # -log w
        targets = np.array([float(even_kappa(mp.exp(-mp.mpf(rate)))) for rate in decay])
        return np.exp(-np.outer(decay, exponents)), targets

    powers, targets = sample(4000)
    coefficients = scipy.linalg.lstsq(powers, targets, cond=1e-15)[0]
    powers, targets = sample(9001)
    error = np.abs(powers @ coefficients - targets).max()
    comment = f"even_kappa on [0, 1], to {error:.0e}, for exponents 0 to 8, 10, 12, 16, 20, 24, ..."
    print_table("EVEN_KAPPA", comment, coefficients)


def power_of_two(x):
    return mp.mpf(2) ** x


if __name__ == "__main__":
    print('"""Coefficients, lowest degree first. Written by benchmarks/fit_coefficients.py."""')
    print("\n# fmt: off")
    print_polynomials("KAPPA", kappa_excess, [0, 1], degrees=(11, 3), weight=lambda e: e**1.5)
    print_polynomials("EXP2", power_of_two, [-0.5, 0.5], degrees=(9, 5))
    print_polynomials("MOMENT", first_moment, [-0.4, 1], degrees=(16, 8))
    print_powers()

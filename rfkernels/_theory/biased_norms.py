"""Norms under the biased kernel with one key and a scalar bias γ.

Its integral operator is T = Σ D_l Λ_l D_l. D_l multiplies by α_l(γ ⟨x_0, x_1⟩), the Hermite
coefficient of the shifted ReLU, and Λ_l is 2 μ_a(l) μ_b(l + 1) on the harmonics of degrees (a, b).
Rotations commute with T, so each degree j in β of `axial` is a block of its own.
"""

import math
from decimal import Decimal

import numpy as np
from scipy import linalg, special

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._base.parts import row_parts
from rfkernels._runtime.threads import single_threaded_blas
from rfkernels._targets.wide import ZERO, from_log
from rfkernels._theory import axial
from rfkernels._theory.assumptions import Model
from rfkernels._theory.eigenvalues import log_affine_harmonics
from rfkernels._theory.trade_off import trade_off, unsettled

_DEGREES_TRIED = (8, 12, 18, 26, 36, 48, 64, 84, 110)
_SETTLED = 1e-5  # The last change of the norm. The one before may be its square root.
_MOST_WORK = 1.5e10  # For one degree: the terms times the cube of the blocks' sizes.


def biased_norm(
    form: list[list[axial.Axial]], model: Model, d: int, error: float, rest: float, size: Decimal
) -> Decimal:
    """The norm for `size` times a target of mean square 1, which is known to within `rest`."""
    logs: dict[int, float] = {}
    for top in (degree + axial.polynomial_degree(form) for degree in _DEGREES_TRIED):
        coefficients = axial.expand(form, d, top)
        energies = np.square(coefficients).sum(axis=(0, 1))
        # Leaving a block out counts its energy as error, which is harmless if that is small.
        least = 1e-8 * error or 1e-28
        highest = top // 2 + axial.polynomial_degree(form)
        blocks = [j for j, energy in enumerate(energies[: highest + 1]) if energy > least]
        work = _count_of_terms(model, d, top) * sum(len(_basis(j, d, top)[0]) ** 3 for j in blocks)
        if work > _MOST_WORK:
            break
        with single_threaded_blas():  # On matrices this narrow, threads mostly wait.
            modes = [_modes(coefficients[:, :, j], j, model, d, top) for j in blocks]
        amplitudes, roots = np.hstack([np.empty((2, 0)), *modes])
        left_out = 1 - energies[blocks].sum()
        allowed = error - left_out * (left_out > 1e-13)
        with np.errstate(divide="ignore"):
            spectrum = 2 * np.log(np.abs(amplitudes)), 2 * np.log(np.maximum(roots, 1e-150))
        log_norm = trade_off(*spectrum, allowed).log_norm
        # Without a threshold, the amplitudes' rounding is divided by ever smaller eigenvalues.
        if not error and len(logs) > 2 and math.log(1e-12) - spectrum[1].min() / 2 > log_norm:
            break
        logs[top] = log_norm
        if len(logs) > 2 and all(map(math.isfinite, last := [*logs.values()][-3:])):
            earlier, change = np.abs(np.diff(last))
            doubt = abs(trade_off(*spectrum, allowed - rest).log_norm - last[-1]) if rest else 0
            if change < _SETTLED and earlier < _SETTLED**0.5 and doubt < 1e-3:
                return size * from_log(last[-1])
        if logs[top] == -math.inf:
            return ZERO
    found = [
        f"{size * from_log(log):.6g} up to degree {top}" if log < math.inf else f"inf up to {top}"
        for top, log in logs.items()
    ]
    known = f"the harmonics give {', '.join(found[-3:])}" if found else "no value"
    raise unsettled(error, f"{known}, and higher degrees are out of reach")


def _count_of_terms(model: Model, d: int, top: int) -> int:
    """μ_a(l) peaks near l = a² / d, and α_l(h) near h² / 4."""
    return round(2 * top + 4 * top**2 / (d - 1) + min(model.bias * model.bias, 1e18))


def _basis(j: int, d: int, top: int) -> tuple[IntArray, ...]:
    """The degrees a and b of one block. On a circle, frequencies only add or subtract."""
    a, b = np.indices((top + 1, top + 1), sparse=True)
    return np.nonzero(axial.is_triangle(a, b, j) if d > 2 else (a + b == j) | (abs(a - b) == j))


def _modes(target: FloatArray, j: int, model: Model, d: int, top: int) -> FloatArray:
    """The target's amplitude on each eigenvector of one block, and the root of its eigenvalue.

    T is BᵀB, for a tall B. Its singular values keep the digits of eigenvalues far below the
    rounding of T, which are those that count in high dimension.
    """
    a, b = _basis(j, d, top)
    up, down = axial.couplings(a, b, j, d)
    rise, shift = np.subtract.outer(a, a), np.subtract.outer(b, b)
    correlations, basis = linalg.eigh((rise == 1) * ((shift == 1) * up + (shift == -1) * down))

    powers = np.arange(float(_count_of_terms(model, d, top)))
    log_weights = np.log(2 * (1 + powers * model.tangent)) + math.log(model.scale)
    query, key = (log_affine_harmonics(each, d, top) for each in (powers, powers + 1))
    roots = np.exp((query[a] + key[b] + log_weights).T / 2)
    alphas = _shifted_relu_coefficients(model.bias * correlations, len(powers))

    factor = np.empty((0, len(a)))
    for part in row_parts(len(powers), len(a) ** 2, 8 * len(a) ** 2 + 2**18):
        tall = roots[part, :, np.newaxis] * basis * alphas[part, np.newaxis, :]
        stacked = np.vstack([factor, tall[roots[part] > 0]])
        factor = linalg.qr(stacked, mode="raw", overwrite_a=True, check_finite=False)[1]
    _, singular_values, vectors = linalg.svd(factor, lapack_driver="gesvd")
    padded = np.pad(target, [(0, top + 1 - length) for length in target.shape])
    return np.array([vectors @ (padded[a, b] @ basis), singular_values])


def _shifted_relu_coefficients(h: FloatArray, count: int) -> FloatArray:
    """α_l(h) = E[(h + Z)₊ He_l(Z)] / √l!, with l down.

    The kernel's `hermite.tabulate` has the same values, but the calculator runs without the JIT.
    """
    density, alphas = np.exp(-h * h / 2) / math.sqrt(2 * math.pi), np.empty((count, len(h)))
    alphas[0], alphas[1] = h * special.ndtr(h) + density, special.ndtr(h)
    before, now = np.zeros_like(h), density  # φ(h) He_k(−h) / √k!
    for k in range(count - 2):
        alphas[k + 2] = now / math.sqrt((k + 1) * (k + 2))
        before, now = now, (-h * now - math.sqrt(k) * before) / math.sqrt(k + 1)
    return alphas

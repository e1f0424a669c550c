"""The RKHS norm of a target, and the least norm within an error of it."""

import math
from decimal import Decimal
from functools import partial
from itertools import islice

import numpy as np
from scipy import linalg, special
from scipy.optimize import brentq
from scipy.special import logsumexp

from rfkernels._base.checks import FloatArray, IntArray, check_real
from rfkernels._base.parts import row_parts
from rfkernels._kernels.activations.hermite import from_degree_two
from rfkernels._kernels.base import Kernel
from rfkernels._runtime.threads import single_threaded_blas
from rfkernels._targets import sums
from rfkernels._targets.sums import (
    UndecidedError,
    from_log,
    high_precision,
    log_abs,
    to_float,
    total,
)
from rfkernels._targets.target import Target
from rfkernels._targets.terms import AnalyticTerm, has_infinite_series, series_factors
from rfkernels._theory import assumptions, axial
from rfkernels._theory.assumptions import USE_LOWER_BOUND, Model
from rfkernels._theory.energies import DEGREES_TRIED, EnergySum, MeanSquare, Shares
from rfkernels._theory.gegenbauer import is_rough, needs_quadrature
from rfkernels._theory.spectra import log_affine_coefficients, log_averaging, log_eigenvalues
from rfkernels.exceptions import UnsupportedError

_ASK_FOR_ERROR = "Pass error > 0 for the least norm within that relative squared error."
_MOST_ROUNDS = 8

# With a bias.
_BIASED_DEGREES = (8, 12, 18, 26, 36, 48, 64, 84, 110)
_BIASED_TOL = 1e-5  # For the last change of the norm. The one before may be its square root.
_MOST_WORK = 1.5e10  # For one degree: the terms times the cube of the blocks' sizes.


@high_precision()
def rkhs_norm(f: Target, kernel: Kernel, *, n_keys: int | None = None, error: float = 0.0) -> float:
    """Compute the norm of a target in a kernel's RKHS, or the least norm within an error of it.

    Parameters
    ----------
    f : Target
        With d at least 2. Tokens are of unit length, and for `error` independent and uniform.
    kernel : AttentionKernel, BiasedAttentionKernel, ExpAttentionKernel or MLPKernel
        With the default offset and query; or its ``ntk()``, or a multiple of either. The biased
        kernel needs a scalar bias, one key, a target with at most one direction beta, and as a
        rule a positive `error`.
    n_keys : int, optional
        The number of keys. `MLPKernel` needs it. For the others it matters only with `error`,
        and is 1 by default.
    error : float
        The mean squared error that is allowed, as a share of the mean square of `f`. From 1 on,
        the norm is 0.

    Returns
    -------
    float
        The norm, not its square. It is ``inf`` if the target is outside the RKHS and `error` is 0.

    Raises
    ------
    ValueError
        If an assumption fails, or the answer does not settle. The message gives what is known.
    MemoryError
        If the target has no closed form and its coefficients are too many to hold.
    OverflowError
        If the norm is finite but beyond the range of floats.

    Examples
    --------
    >>> import numpy as np
    >>> import rfkernels as rk
    >>> f = rk.targets.key_power(np.eye(16)[0], 2)
    >>> round(rk.rkhs_norm(f, rk.AttentionKernel()), 4)
    3.4516
    >>> round(rk.rkhs_norm(f, rk.MLPKernel(), n_keys=16), 4)
    15.4216
    >>> round(rk.rkhs_norm(f, rk.BiasedAttentionKernel(4), error=0.1) ** 2, 3)
    14.787
    """
    d = assumptions.dimension_of(f, minimum=2)
    model = assumptions.model_of(kernel, d, "rkhs_norm")
    keys = assumptions.check_keys(n_keys, model.family)
    error = check_real(error, "error", minimum=0)
    terms = assumptions.analytic_terms(f, "rkhs_norm")
    if error >= 1:
        return 0.0
    if model.family == "biased":
        norm = _biased(terms, model, d, keys, error)
    else:
        norm = _within(terms, model, d, keys, error) if error else _exact(terms, model, d, keys)
    return to_float(norm, "The RKHS norm")


def _exact(terms: list[AnalyticTerm], model: Model, d: int, keys: int) -> Decimal:
    """The root of the sum of the energies over the eigenvalues."""
    functions = [g for term in terms for g, _ in series_factors(term) if needs_quadrature(g)]
    if any(map(is_rough, functions)) or (functions and model.family == "exp"):
        cause = (
            "the exp kernel's eigenvalues fall faster than any geometric series"
            if model.family == "exp"
            else "the harmonics of g fall too slowly, as at a kink or a jump"
        )
        raise UndecidedError(
            f"Quadrature cannot tell whether this norm is finite, since {cause}. {_ASK_FOR_ERROR}"
        )

    def log_weights(a: IntArray, b: IntArray) -> FloatArray:
        return log_averaging(b, keys) - log_eigenvalues(model, d, keys, a, b)

    squared_norm = EnergySum("the RKHS norm", d, log_weights, can_diverge=model.family == "exp")
    try:
        return total(squared_norm.shares(terms).values()).sqrt()
    except sums.DivergenceError:
        return sums.INFINITY
    except UndecidedError as failure:
        raise UndecidedError(f"{failure} {_ASK_FOR_ERROR}") from None


def _within(terms: list[AnalyticTerm], model: Model, d: int, keys: int, error: float) -> Decimal:
    """The least norm within a relative squared error."""
    whole = MeanSquare(terms, d, keys)
    if not whole.total:
        return sums.ZERO
    log_total, eigenvalues_at = log_abs(whole.total), partial(log_eigenvalues, model, d, keys)

    def as_logs(shares: Shares) -> tuple[FloatArray, FloatArray]:
        logs = np.array([log_abs(share) for share in shares.values()]) - log_total
        return logs, eigenvalues_at(*np.array(list(shares)).T) if shares else np.empty(0)

    spectrum, tail = as_logs(whole.energies), float(whole.tail / whole.total)
    log_k, log_norm = _ridge_solution(*spectrum, error - tail)

    if whole.tail:  # It was all counted as error, which holds if its eigenvalues are small.
        top, margin = DEGREES_TRIED[-1], float(whole.tail_error / whole.total)
        edge = eigenvalues_at(np.array([0, top]), np.array([top, 0])).max()
        learned = tail * -math.expm1(_log_unlearned(edge, log_k))
        low = _ridge_solution(*spectrum, error - tail + margin + learned)[1]
        high = _ridge_solution(*spectrum, error - tail - margin)[1]
        if not high - low < 2e-3:
            found = (math.exp(min(log + log_total / 2, 709)) for log in (low, high))
            bounds = ", and they give a norm of {:.4g} to {:.4g}".format(*found) * (high < math.inf)
            known = f"harmonics up to degree {top - 1} leave an error of {tail:.2g}{bounds}"
            raise _not_converged(error, known)
    elif has_infinite_series(*terms):
        # Energies that are negligible beside the mean square need not be so beside the error. So
        # sum the error itself to convergence, until the ridge k stops moving.
        def log_weights(a: IntArray, b: IntArray) -> FloatArray:
            return log_averaging(b, keys) + _log_unlearned(eigenvalues_at(a, b), log_k)

        unlearned = EnergySum(f"the norm for error={error:g}", d, log_weights, is_bounded=True)
        for _ in range(_MOST_ROUNDS):
            previous, (log_errors, logs) = log_k, as_logs(unlearned.shares(terms))
            log_k, log_norm = _ridge_solution(log_errors - _log_unlearned(logs, log_k), logs, error)
            if abs(log_k - previous) < 1e-3:
                break
        else:
            last = from_log(log_norm + log_total / 2)
            known = f"it still moves after {_MOST_ROUNDS} rounds, and was last {last:.4g}"
            raise _not_converged(error, known)
    return from_log(log_norm + log_total / 2)


def _ridge_solution(log_e: FloatArray, log_eigs: FloatArray, error: float) -> tuple[float, float]:
    """The logs of the ridge k and of the least norm, for energies e on eigenvalues λ.

    The squared norm is Σ e λ / (λ + k)², where k leaves the error Σ e k² / (λ + k)². It is
    infinite if `error` is negative.
    """
    if error < 0 or not len(log_e):
        return -math.inf, math.inf if error < 0 else -math.inf

    def excess(log_k: float) -> float:
        return float(logsumexp(log_e + _log_unlearned(log_eigs, log_k)) - math.log(error))

    log_k, highest = -math.inf, log_eigs.max() + 40
    if error and excess(highest) <= 0:
        return highest, -math.inf
    if error:
        log_k = brentq(excess, log_eigs.min() - 400, highest, xtol=1e-13, maxiter=500)
    return log_k, float(logsumexp(log_e + log_eigs - 2 * np.logaddexp(log_eigs, log_k))) / 2


def _log_unlearned(log_eigs: FloatArray, log_k: float) -> FloatArray:
    """log k² / (λ + k)²: the fraction of a mode's energy that stays as error."""
    return np.asarray(-2 * np.logaddexp(0, log_eigs - log_k))


def _not_converged(error: float, known: str) -> UndecidedError:
    return UndecidedError(
        f"The norm for error={error:g} has not settled: {known}. Ask for a larger error, or use "
        "rkhs_norm_lower_bound."
    )


def _biased(terms: list[AnalyticTerm], model: Model, d: int, keys: int, error: float) -> Decimal:
    """The norm under the biased kernel, with one key and a scalar bias γ.

    Its integral operator is T = Σ D_l Λ_l D_l. D_l multiplies by α_l(γ ⟨x_0, x_1⟩), the Hermite
    coefficient of the shifted ReLU, and Λ_l is 2 μ_a(l) μ_b(l + 1) on the harmonics of degrees
    (a, b). Rotations commute with T, so each degree j in β of `axial` is a block of its own.
    """

    def refusal(assumption: str) -> UnsupportedError:
        return UnsupportedError(f"With a bias, rkhs_norm assumes {assumption}. {USE_LOWER_BOUND}")

    if keys > 1:
        raise refusal(f"one key, but got n_keys={keys}")
    if axial.axial_form(terms) is None:
        raise refusal("a target of <x_0, x_i> and one direction beta, with no matrix or tensor")
    if not error and has_infinite_series(*terms):
        raise UndecidedError(f"With a bias, only polynomials have an exact norm. {_ASK_FOR_ERROR}")
    whole = MeanSquare(terms, d, 1)
    if not (size := whole.total.sqrt()):
        return sums.ZERO
    form = axial.axial_form([term.scaled(1 / size) for term in terms]) or []
    margin, lowest = float(whole.tail_error / whole.total), axial.polynomial_degree(form)

    logs: dict[int, float] = {}
    for top in (lowest + degree for degree in _BIASED_DEGREES):
        coefficients = axial.expand(form, d, top)
        energies = np.square(coefficients).sum(axis=(0, 1))
        # Leaving a block out counts its energy as error, which is harmless if that is small.
        least = 1e-8 * error or 1e-28
        blocks = [j for j, energy in enumerate(energies[: top // 2 + lowest + 1]) if energy > least]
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
        log_norm = _ridge_solution(*spectrum, allowed)[1]
        # Without a ridge, the amplitudes' rounding is divided by ever smaller eigenvalues.
        if not error and len(logs) > 2 and math.log(1e-12) - spectrum[1].min() / 2 > log_norm:
            break
        if log_norm == -math.inf:
            return sums.ZERO
        logs[top] = log_norm
        if len(logs) > 2 and all(map(math.isfinite, last := [*logs.values()][-3:])):
            earlier, change = np.abs(np.diff(last))
            spread = abs(_ridge_solution(*spectrum, allowed - margin)[1] - log_norm)
            if change < _BIASED_TOL and earlier < _BIASED_TOL**0.5 and spread < 1e-3:
                return size * from_log(log_norm)
    found = [
        f"{size * from_log(log):.6g} up to degree {top}" if log < math.inf else f"inf up to {top}"
        for top, log in logs.items()
    ]
    known = f"the harmonics give {', '.join(found[-3:])}" if found else "no value"
    raise _not_converged(error, f"{known}, and higher degrees are out of reach")


def _count_of_terms(model: Model, d: int, top: int) -> int:
    """The number of terms of T to keep: μ_a(l) peaks near l = a² / d, and α_l(h) near h² / 4."""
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
    query, key = (log_affine_coefficients(each, d, top) for each in (powers, powers + 1))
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
    """The Hermite coefficients α_l(h) = E[(h + Z)₊ He_l(Z)] / √l!, with l down."""
    density, step = np.exp(-h * h / 2) / math.sqrt(2 * math.pi), special.ndtr(h)
    return np.array([h * step + density, step, *islice(from_degree_two(h, density), count - 2)])

"""The paper's complexity B(f) under each of its models."""

import math
from decimal import Decimal

from rfkernels._base.checks import check_integer
from rfkernels._kernels.base import Kernel
from rfkernels._targets.sums import DivergenceError
from rfkernels._targets.target import Target
from rfkernels._targets.terms import HermiteTerm, has_infinite_series
from rfkernels._targets.wide import to_float, total, wide_arithmetic
from rfkernels._theory import assumptions
from rfkernels._theory.biased_complexity import CorrelationForm, hermite_shares
from rfkernels._theory.summands import checked_shares
from rfkernels._theory.taylor_complexity import TaylorComplexity


@wide_arithmetic
def complexity(
    f: Target,
    kernel: Kernel,
    *,
    n_keys: int | None = None,
    order: int | None = None,
    infimum: bool = False,
) -> float:
    """Compute the paper's complexity B(f) of a target on unit tokens.

    B drops constant factors, so it does not bound the squared `rkhs_norm`, except in (75).

    Parameters
    ----------
    f : Target
    kernel : kernel
        `AttentionKernel` gives the paper's (10), `ExpAttentionKernel` (65) and `MLPKernel` the
        measure of its section B.4.1. `BiasedAttentionKernel` gives (18), or (75) for a Hermite
        target. Each must have its default parameters.
    n_keys : int, optional
        The number of keys. Only `MLPKernel` needs it.
    order : int, optional
        The L of (18), at least 1. No other complexity has one.
    infimum : bool
        Take the least B over all power series that equal `f` on unit tokens, instead of B for `f`
        as it is written. The biased kernel has no such form.

    Returns
    -------
    float
        It is ``inf`` if the sum diverges.

    Raises
    ------
    ValueError
        If an assumption fails, or a series neither converges nor clearly diverges.
    OverflowError
        If B is finite but beyond the range of floats. The message gives its value.

    Examples
    --------
    >>> import numpy as np
    >>> import rfkernels as rk
    >>> f = rk.targets.key_power(np.eye(16)[0], 2)
    >>> round(rk.complexity(f, rk.AttentionKernel()), 2)
    362.04
    >>> round(rk.complexity(f, rk.AttentionKernel(), infimum=True), 2)
    319.17
    """
    try:
        shares = _shares(f, kernel, n_keys, order, infimum)
    except DivergenceError:
        return math.inf
    return to_float(total(shares.values()), "The complexity")


@wide_arithmetic
def complexity_by_degree(
    f: Target,
    kernel: Kernel,
    *,
    n_keys: int | None = None,
    order: int | None = None,
    infimum: bool = False,
) -> dict[int, float]:
    """Split `complexity` into the share of each degree.

    The degree is ``max(r, s)``, or ``r + s`` for the MLP; with `infimum`, r and s are harmonic
    degrees. Since (18) is the square of a sum over the degrees of F, it is split in proportion to
    the terms of that sum.

    Parameters
    ----------
    f, kernel, n_keys, order, infimum
        As for `complexity`. A divergent sum has no shares, and raises a ValueError.

    Returns
    -------
    dict from degree to float
        By rising degree, adding up to `complexity`. An infinite series leaves out the shares that
        are too small to change that sum.

    Examples
    --------
    >>> import rfkernels as rk
    >>> f = rk.targets.key_series([1, 0], [3, 1, 0, 0, 0.5])
    >>> shares = rk.complexity_by_degree(f, rk.AttentionKernel())
    >>> {degree: round(share) for degree, share in shares.items()}
    {0: 9, 1: 4, 4: 32768}
    """
    try:
        shares = _shares(f, kernel, n_keys, order, infimum)
    except DivergenceError:
        raise ValueError(
            "The complexity is infinite, so it has no shares. To see how they grow, cut the series "
            "by passing a list of coefficients."
        ) from None
    polynomial = not has_infinite_series(*f._terms)
    floor = 0 if polynomial else total(shares.values()).scaleb(-18)
    return {k: to_float(shares[k], "The complexity") for k in sorted(shares) if shares[k] > floor}


def _shares(
    f: Target, kernel: Kernel, n_keys: int | None, order: int | None, infimum: bool
) -> dict[int, Decimal]:
    d = assumptions.dimension_of(f, minimum=2 if infimum else 1)
    family = assumptions.family_of(kernel, d, "complexity")
    keys = assumptions.check_keys(n_keys, family)
    if family == "biased" and infimum:
        raise ValueError(
            f"infimum=True assumes a kernel without bias. {assumptions.USE_LOWER_BOUND}"
        )
    hermite = [term for term in f._terms if isinstance(term, HermiteTerm)]
    is_hermite = family == "biased" and 0 < len(hermite) == len(f._terms)
    if order is not None and (family != "biased" or is_hermite):
        raise ValueError(
            "order is the L of the paper's (18), for a power series under "
            "BiasedAttentionKernel(1.0). This complexity has none: leave it out."
        )
    what = "the root of the complexity"
    if is_hermite:
        return checked_shares(hermite_shares, hermite, what)
    terms = assumptions.series_terms(f, "This complexity")
    if family == "biased":
        checked = check_integer(order, "Under the biased kernel, order", minimum=1)
        return checked_shares(lambda some: CorrelationForm(some, d).shares(checked), terms, what)
    model = TaylorComplexity(family, d, keys)
    return model.infimum(terms) if infimum else checked_shares(model.as_written, terms, what)

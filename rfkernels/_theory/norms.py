"""Exact RKHS norms: the sum of a target's energies over the kernel's eigenvalues."""

import math

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray
from rfkernels._kernels.base import Kernel
from rfkernels._targets.sums import DivergenceError
from rfkernels._targets.target import Target
from rfkernels._targets.wide import to_float, total, wide_arithmetic
from rfkernels._theory import assumptions
from rfkernels._theory.eigenvalues import Eigenvalues
from rfkernels._theory.energies import EnergySum
from rfkernels._theory.mlp_eigenvalues import log_mlp_eigenvalues


@wide_arithmetic
def rkhs_norm(f: Target, kernel: Kernel, *, n_keys: int | None = None) -> float:
    """Compute the exact norm of a target in a kernel's RKHS, on unit tokens.

    Parameters
    ----------
    f : Target
        A polynomial or a power series, with d at least 2.
    kernel : AttentionKernel, ExpAttentionKernel or MLPKernel
        With its default parameters.
    n_keys : int, optional
        The number of keys. Only `MLPKernel` needs it: the other norms do not depend on it.

    Returns
    -------
    float
        The norm, not its square. It is ``inf`` if the target is outside the RKHS.

    Raises
    ------
    ValueError
        If an assumption fails, or a series neither converges nor clearly diverges.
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
    """
    d = assumptions.dimension_of(f, minimum=2)
    family = assumptions.family_of(
        kernel, d, ("attention", "exp", "mlp"), "rkhs_norm", assumptions.USE_LOWER_BOUND
    )
    keys = assumptions.check_keys(n_keys, family)

    def log_weights(a: IntArray, b: IntArray) -> FloatArray:
        if family != "mlp":
            return -Eigenvalues(family, d, int(max(a.max(), b.max()))).logs(a, b)
        # To the MLP, a function of the key is N orthogonal functions, each of size 1/N.
        return -log_mlp_eigenvalues(a, b, d, keys) - np.where(b > 0, math.log(keys), 0)

    squared_norm = EnergySum("the RKHS norm", d, log_weights, can_diverge=family == "exp")
    try:
        shares = squared_norm.shares(assumptions.series_terms(f, "rkhs_norm"))
    except DivergenceError:
        return math.inf
    return to_float(total(shares.values()).sqrt(), "The RKHS norm")

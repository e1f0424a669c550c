"""Rates and bounds for random-feature models.

A **rate** is the right-hand side of a theorem with its unknown constant, and any logarithms that
the theorem hides, set to 1. It shows how a quantity scales; it does not bound it. A **bound** has
its constants, and holds as it stands.

In all of them `width` is the number M of heads or features, `n` the number of training samples,
and `delta` the probability with which the statement may fail.
"""

import itertools
import math
from decimal import Decimal

from rfkernels._base.checks import check_integer, check_real, must_be
from rfkernels._kernels.base import Kernel, check_kernel
from rfkernels._targets.sums import INFINITY, DivergenceError, high_precision, to_float, total
from rfkernels._targets.target import Target
from rfkernels._theory import assumptions
from rfkernels._theory.complexities import CorrelationForm
from rfkernels.exceptions import InputError, UnsupportedError

__all__ = [
    "approximation_bound",
    "approximation_rate",
    "biased_excess_risk_rate",
    "excess_risk_rate",
    "generalization_rate",
    "rademacher_bound",
    "weight_norm_rates",
]


def approximation_rate(complexity: float, *, d: int, width: int, delta: float) -> float:
    """The rate ``(d² + log M) B / (δ M)`` of the mean squared error: Theorem 1, the paper's (8).

    Parameters
    ----------
    complexity : float
        B, from `rfkernels.complexity`.
    d : int
        The dimension of the tokens.
    width : int
        The number M of heads or features.
    delta : float
        The probability of failure, strictly between 0 and 1.

    Returns
    -------
    float

    Examples
    --------
    >>> approximation_rate(10.0, d=3, width=1, delta=0.5)
    180.0
    """
    d, width = _count(d, "d"), _count(width, "width")
    size = _size(complexity, "complexity")
    return (d * d + math.log(width)) * size / (_probability(delta) * width)


def weight_norm_rates(complexity: float, *, width: int, delta: float) -> tuple[float, float]:
    """The rates of ``Σ |v_m|`` and ``Σ |v_m|²`` for the approximant of Theorem 1, the paper's (9).

    They are ``√B + √(B / (δ M))`` and ``B / (δ M)``.

    Parameters
    ----------
    complexity, width, delta
        As for `approximation_rate`.

    Returns
    -------
    norms : float
        The rate of the sum of the norms.
    squares : float
        That of the sum of their squares.

    Examples
    --------
    >>> weight_norm_rates(16.0, width=8, delta=0.5)
    (6.0, 4.0)
    """
    squares = _size(complexity, "complexity") / (_probability(delta) * _count(width, "width"))
    return math.sqrt(complexity) + math.sqrt(squares), squares


def excess_risk_rate(complexity: float, *, n: int, d: int, width: int, delta: float) -> float:
    """The rate ``√B (1/√n + d/√(δ M))`` of the excess risk: Theorem 2 and Proposition B.2.

    The estimator is `ConstrainedRegressor`. The theorems assume ``M > 1/δ`` and ``n > log(d M)``.

    Parameters
    ----------
    complexity : float
        B, from `rfkernels.complexity`: under the attention kernel for the paper's (13), and under
        the MLP kernel for its (58).
    n : int
        The number of training samples.
    d, width, delta
        As for `approximation_rate`.

    Returns
    -------
    float

    Examples
    --------
    >>> round(excess_risk_rate(4.0, n=100, d=2, width=800, delta=0.5), 6)
    0.4
    """
    return math.sqrt(_size(complexity, "complexity")) * _sampling_rate(n, d, width, delta)


@high_precision()
def biased_excess_risk_rate(
    f: Target, *, sup_norm: float, n: int, width: int, delta: float
) -> tuple[float, int]:
    """The rate of the excess risk of the biased model at its best order: Theorem 3, eq. (17).

    It is the least, over integers L ≥ 1, of ``√B(f, L) (1/√n + d/√(δ M)) + ε_L sup_norm``, with
    ``ε_L = 1 / (2^(L+1) (L+1)!)``. The assumptions are those of `excess_risk_rate`, and bias 1.

    Parameters
    ----------
    f : Target
        Of the paper's form (16).
    sup_norm : float
        The largest ``|f|`` on unit tokens, or a bound on it.
    n, width, delta
        As for `excess_risk_rate`.

    Returns
    -------
    rate : float
        At the best order.
    order : int
        The best L.

    Examples
    --------
    >>> import rfkernels as rk
    >>> f = rk.targets.correlation_power(1, beta=[1, 0])
    >>> rate, order = biased_excess_risk_rate(f, sup_norm=1, n=10**14, width=10**16, delta=0.1)
    >>> round(rate, 4), order
    (0.0142, 3)
    """
    d = assumptions.dimension_of(f, minimum=1)
    form = CorrelationForm(assumptions.series_terms(f, "Theorem 3"), d)
    sampling = Decimal(_sampling_rate(n, d, width, delta))
    largest = Decimal(check_real(sup_norm, "sup_norm", minimum=0))
    best, best_order = INFINITY, 1
    for order in itertools.count(1):
        try:
            estimation = total(form.shares(order).values()).sqrt() * sampling
        except DivergenceError:
            break
        if not estimation:  # The target is zero.
            return 0.0, order
        if estimation >= best:  # B rises with the order, so no later one can win.
            break
        rate = estimation + largest / (2 ** (order + 1) * math.factorial(order + 1))
        if rate < best:
            best, best_order = rate, order
    return to_float(best, "The rate"), best_order


def approximation_bound(norm: float, *, width: int, delta: float | None = None) -> float:
    """Bound the L² error of the M-feature average that samples ``f = E[β(w) ψ(x; w)]``.

    The features must satisfy ``|ψ| ≤ 1``; for ``|ψ| ≤ c``, multiply `norm` by c. ReLU and exp
    features of Gaussian weights are unbounded, and for them this is only a rate.

    Parameters
    ----------
    norm : float
        Without `delta`, the RKHS norm of f. With it, the largest ``|β(w)|``.
    width, delta
        As for `approximation_rate`, but `delta` is optional.

    Returns
    -------
    float
        Without `delta`, ``norm / √M``, a bound on the mean error. With it, that times
        ``1 + √(2 log(1/δ))``, which holds with probability 1 − δ by McDiarmid's inequality.

    Examples
    --------
    >>> approximation_bound(3.0, width=100)
    0.3
    """
    mean = _size(norm, "norm") / math.sqrt(_count(width, "width"))
    return mean if delta is None else mean * (1 + math.sqrt(-2 * math.log(_probability(delta))))


def rademacher_bound(radius: float, kernel: Kernel, X: object) -> float:
    """Bound the empirical Rademacher complexity of an RKHS ball, by ``radius √(tr K) / n``.

    Parameters
    ----------
    radius : float
        The largest RKHS norm in the ball.
    kernel : any kernel
    X : array of shape (n, tokens, d), list of (tokens_i, d) arrays, or Sequences

    Returns
    -------
    float

    Examples
    --------
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(100, n_keys=1, d=3)
    >>> round(rademacher_bound(2.0, rk.AttentionKernel(), X), 6)
    0.2
    """
    radius = check_real(radius, "radius", minimum=0)
    diagonal = check_kernel(kernel).diag(X)
    if not len(diagonal):
        raise InputError("X must hold at least one sequence.", argument="X")
    return radius * math.sqrt(diagonal.sum()) / len(diagonal)


def generalization_rate(norm: float, *, n: int, width: int, delta: float) -> float:
    """The rate of the squared-error risk of a norm-penalised fit with M features ``|ψ| ≤ 1``.

    With ``Q = norm`` and ``t = log(2/δ)`` it is ``Q² (1 + √t)² / M + Q/√n + √(t/n)``: the error of
    approximation, the Rademacher complexity, and the sampling error. The target, and the
    model after clipping, lie in [−1, 1].

    Parameters
    ----------
    norm : float
        The largest ``|β(w)|`` in ``f = E[β(w) ψ(x; w)]``.
    n, width, delta
        As for `excess_risk_rate`. The draws of the features and of the samples share δ equally.

    Returns
    -------
    float

    Examples
    --------
    >>> round(generalization_rate(2.0, n=10_000, width=1000, delta=0.1), 4)
    0.0671
    """
    deviation = math.sqrt(math.log(2 / _probability(delta)))
    approximation = (_size(norm, "norm") * (1 + deviation)) ** 2 / _count(width, "width")
    return approximation + (norm + deviation) / math.sqrt(_count(n, "n"))


def _sampling_rate(n: int, d: int, width: int, delta: float) -> float:
    n, d, width = _count(n, "n"), _count(d, "d"), _count(width, "width")
    if width * _probability(delta) <= 1:
        raise UnsupportedError(
            f"The theorem assumes width > 1/delta = {1 / delta:g}, got {width}.", argument="width"
        )
    if n <= math.log(d * width):
        raise UnsupportedError(
            f"The theorem assumes n > log(d * width) = {math.log(d * width):.3g}, got {n}.",
            argument="n",
        )
    return 1 / math.sqrt(n) + d / math.sqrt(delta * width)


def _count(value: int, name: str) -> int:
    return check_integer(value, name, minimum=1)


def _size(value: float, name: str) -> float:
    infinite = isinstance(value, float) and value == math.inf  # As a divergent complexity is.
    return value if infinite else check_real(value, name, minimum=0)


def _probability(delta: float) -> float:
    if not 0 < check_real(delta, "delta") < 1:
        raise must_be("delta", "strictly between 0 and 1", delta)
    return float(delta)

"""Target functions ``f(x) = mean_i F(x_0, x_i)``, to evaluate on data and to measure.

Every function here returns a `Target`, but for `exp`, `cos` and `z_arctan`, which give series.
A direction ``beta`` is used as it is, whatever its norm, and powers are at least 0.

A power series ``a`` is a list of coefficients, lowest degree first, or a function of the degree.
A function is asked for the degrees below 2,048, or until its floats overflow or underflow. Exact
coefficients (ints and ``fractions.Fraction``) can decide sums that rounded ones cannot.

>>> import rfkernels as rk
>>> f = rk.targets.key_series([1, 0], rk.targets.cos)
>>> f([[[0, 1], [1, 0]]]).round(6).tolist()
[0.540302]
"""

import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import lru_cache, partial

from numpy.typing import ArrayLike

from rfkernels._base.checks import check_integer, check_real
from rfkernels._targets import target
from rfkernels._targets.function import Elementwise, read_function
from rfkernels._targets.series import MAX_TERMS, Coefficients, read_series
from rfkernels._targets.sums import high_precision
from rfkernels._targets.target import Target, shared_dimension
from rfkernels._targets.terms import multiply
from rfkernels.exceptions import ParameterError

__all__ = [
    "Target",
    "correlation_function",
    "correlation_power",
    "correlation_series",
    "cos",
    "exp",
    "hermite",
    "key_function",
    "key_power",
    "key_series",
    "product",
    "query_function",
    "query_power",
    "query_series",
    "taylor",
    "z_arctan",
]

_factorial = lru_cache(MAX_TERMS)(math.factorial)  # Every target made of a series asks for all.


@high_precision()
def key_power(beta: ArrayLike, p: int) -> Target:
    """The target ``mean_i <beta, x_i>**p``, the paper's (20).

    Parameters
    ----------
    beta : array of shape (d,)
    p : int

    Examples
    --------
    >>> key_power([1, 0], 2)([[[0, 1], [1, 0], [3, 0]]]).tolist()
    [5.0]
    """
    return target.projection_target("key", beta, target.one_power(p, "p").stretched)


@high_precision()
def query_power(beta: ArrayLike, p: int) -> Target:
    """The target ``<beta, x_0>**p``, the paper's (79).

    Parameters
    ----------
    beta : array of shape (d,)
    p : int

    Examples
    --------
    >>> query_power([1, 0], 3)([[[2, 0], [0, 1]]]).tolist()
    [8.0]
    """
    return target.projection_target("query", beta, target.one_power(p, "p").stretched)


@high_precision()
def correlation_power(
    q: int, *, d: int | None = None, beta: ArrayLike | None = None, S: ArrayLike | None = None
) -> Target:
    """The target ``mean_i <x_0, S x_i>**q * <beta, x_i>``, the paper's (21) and (80).

    Parameters
    ----------
    q : int
    d : int, optional
        The dimension of the tokens, where neither `beta` nor `S` gives it.
    beta : array of shape (d,), optional
        Without it, the last factor is 1.
    S : array of shape (d, d), optional
        The identity by default.

    Examples
    --------
    >>> correlation_power(3, beta=[0, 1])([[[1, 0], [2, 5]]]).tolist()
    [40.0]
    """
    G = None if beta is None else key_power(beta, 1)
    return target.correlation_target(target.one_power(q, "q"), d, S, G, "beta")


@high_precision()
def key_series(beta: ArrayLike, a: Coefficients) -> Target:
    """The target ``mean_i g(<beta, x_i>)`` with ``g(z) = sum_k a[k] * z**k``.

    Parameters
    ----------
    beta : array of shape (d,)
    a : list of numbers, or function of the degree

    Examples
    --------
    >>> key_series([1, 0], [1, 0, 3])([[[0, 1], [2, 0]]]).tolist()
    [13.0]
    """
    return target.projection_target("key", beta, read_series(a).stretched)


@high_precision()
def query_series(beta: ArrayLike, a: Coefficients) -> Target:
    """The target ``g(<beta, x_0>)`` with ``g(z) = sum_k a[k] * z**k``.

    Parameters
    ----------
    beta : array of shape (d,)
    a : list of numbers, or function of the degree

    Examples
    --------
    >>> query_series([1, 0], lambda k: 0.5**k)([[[1, 0], [0, 1]]]).round(12).tolist()
    [2.0]
    """
    return target.projection_target("query", beta, read_series(a).stretched)


@high_precision()
def correlation_series(
    a: Coefficients, *, d: int | None = None, S: ArrayLike | None = None, G: Target | None = None
) -> Target:
    """The target ``mean_i g(<x_0, S x_i>) * G(x_0, x_i)``, as in the paper's (16) and Example 3.

    Parameters
    ----------
    a : list of numbers, or function of the degree
        The coefficients of ``g(z) = sum_k a[k] * z**k``.
    d : int, optional
        The dimension of the tokens, where neither `S` nor `G` gives it.
    S : array of shape (d, d), optional
        The identity by default.
    G : Target, optional
        A polynomial. The product is taken for each key, before the mean. Without it, G = 1.

    Examples
    --------
    >>> f = correlation_series([1, 1], G=key_power([0, 1], 2))
    >>> f([[[1, 0], [2, 5]]]).tolist()
    [75.0]
    """
    return target.correlation_target(read_series(a), d, S, G, "G")


@high_precision()
def key_function(beta: ArrayLike, g: Elementwise) -> Target:
    """The target ``mean_i g(<beta, x_i>)``, for the function g itself.

    Parameters
    ----------
    beta : array of shape (d,)
    g : function
        Of an array, entry by entry, or of one number. It is also tried on complex numbers, to
        derive its Taylor series.

    Examples
    --------
    >>> key_function([1, 0], abs)([[[0, 1], [-2, 0], [4, 0]]]).tolist()
    [3.0]
    """
    return target.projection_target("key", beta, partial(read_function, g))


@high_precision()
def query_function(beta: ArrayLike, g: Elementwise) -> Target:
    """The target ``g(<beta, x_0>)``, for the function g itself.

    Parameters
    ----------
    beta : array of shape (d,)
    g : function
        As for `key_function`.

    Examples
    --------
    >>> query_function([1, 0], lambda z: max(z, 0))([[[2, 0], [0, 1]]]).tolist()
    [2.0]
    """
    return target.projection_target("query", beta, partial(read_function, g))


@high_precision()
def correlation_function(g: Elementwise, *, d: int | None = None) -> Target:
    """The target ``mean_i g(<x_0, x_i>)``, for the function g itself.

    Parameters
    ----------
    g : function
        As for `key_function`.
    d : int, optional
        The dimension of the tokens, which norms and complexities need.

    Examples
    --------
    >>> correlation_function(lambda z: z > 0, d=2)([[[1, 0], [1, 1], [-1, 1]]]).tolist()
    [0.5]
    """
    return target.correlation_target(read_function(g), d, None, None, "G")


@high_precision()
def product(f: Target, g: Target) -> Target:
    """The target ``mean_i F(x_0, x_i) * G(x_0, x_i)``: two targets multiplied key by key.

    Parameters
    ----------
    f, g : Target

    Examples
    --------
    >>> f = product(query_power([1, 0], 1), key_power([0, 1], 2))
    >>> f([[[2, 0], [0, 1], [0, 3]]]).tolist()
    [10.0]
    """
    if not (isinstance(f, Target) and isinstance(g, Target)):
        raise ParameterError(f"product takes two targets, got {f!r:.80} and {g!r:.80}.")
    d = shared_dimension(f, g, "multiply", "by")
    return Target(d, tuple(z for x in f._terms for y in g._terms for z in multiply(x, y, d)))


@high_precision()
def taylor(tensors: Mapping[tuple[int, int], ArrayLike], *, d: int) -> Target:
    """The target with ``F = sum_rs <x_0^⊗r ⊗ x_i^⊗s, tensors[r, s]>``, the paper's (7).

    Parameters
    ----------
    tensors : dict from (r, s) to an array with r + s axes of length d
        The query's axes come first. The arrays are copied, and never symmetrised.
    d : int
        The dimension of the tokens.

    Examples
    --------
    >>> f = taylor({(0, 0): 1, (1, 1): [[0, 1], [0, 0]]}, d=2)
    >>> f([[[2, 0], [0, 3]]]).tolist()
    [7.0]
    """
    return target.tensor_target(tensors, d, target.taylor_term)


@high_precision()
def hermite(tensors: Mapping[int, ArrayLike], *, d: int) -> Target:
    """The target with ``F = sum_l <u_l, tensors[l]>``, the paper's (71).

    These are the functions that ``BiasedAttentionKernel(1.0)`` represents exactly. With
    ``h = <x_0, x_i>`` and a 1 appended to each token, ``u_l = w_l(h) (x_0 ⊗ x_i)^⊗l ⊗ x_i``, where
    ``w_0 = h Φ(h) + φ(h)``, ``w_1 = Φ(h)`` and ``w_l = φ(h) He_(l-2)(h)``.

    Parameters
    ----------
    tensors : dict from l to an array with 2l + 1 axes of length d + 1
        The axes alternate as in u: query, key, ..., query, key, and last the key again.
    d : int
        The dimension of the tokens.

    Examples
    --------
    >>> hermite({0: [0, 0, 1]}, d=2)([[[1, 0], [0, 1]]]).round(6).tolist()
    [0.398942]
    """
    return target.tensor_target(tensors, d, target.hermite_term)


def exp(k: int) -> Fraction:
    """The coefficient of degree `k` in the series of exp(z). Pass the function itself as ``a``.

    Parameters
    ----------
    k : int

    Examples
    --------
    >>> exp(3)
    Fraction(1, 6)
    """
    return Fraction(1, _factorial(check_integer(k, "k", minimum=0)))


def cos(k: int) -> Fraction:
    """The coefficient of degree `k` in the series of cos(z). Pass the function itself as ``a``.

    Parameters
    ----------
    k : int

    Examples
    --------
    >>> cos(2)
    Fraction(-1, 2)
    """
    half, odd = divmod(check_integer(k, "k", minimum=0), 2)
    return Fraction(0) if odd else exp(k) * Fraction(-1) ** half


def z_arctan(eta: float) -> Callable[[int], Fraction]:
    """The series of ``z * arctan(z / eta)``, from the paper's Example 2, to pass as ``a``.

    Parameters
    ----------
    eta : float
        Positive. The series converges for ``|z| < eta``.

    Examples
    --------
    >>> z_arctan(2)(4)
    Fraction(-1, 24)
    """
    # The decimal as written keeps the fractions short: 1.3 is 13/10.
    inverse = 1 / Fraction(repr(check_real(eta, "eta", minimum=0, exclusive=True)))

    def coefficient(k: int) -> Fraction:
        half, odd = divmod(check_integer(k, "k", minimum=0), 2)
        if odd or k == 0:
            return Fraction(0)
        return Fraction(1 if half % 2 else -1, k - 1) * inverse ** (k - 1)

    return coefficient

"""Attention with any smooth function of the scores."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY
from functools import partial

import numpy as np
import scipy  # Its special functions load on first use.
from numpy.typing import ArrayLike

from rfkernels._base.checks import FloatArray, first_non_finite, numeric_array, real_array, spell
from rfkernels._kernels.activations.smooth_series import LOOSEST_TOL, Resolution, Smooth
from rfkernels._kernels.attention.activation import Activation, Elementwise, HeadRule
from rfkernels._kernels.attention.kernel import AttentionBase
from rfkernels._kernels.base import Request
from rfkernels._kernels.parameters import parameter, positive
from rfkernels.exceptions import ParameterError


def _sigmoid(x: FloatArray) -> FloatArray:
    return np.asarray(scipy.special.expit(x))


def _density(x: FloatArray) -> FloatArray:
    return np.exp(x * x / -2) / math.sqrt(2 * math.pi)


# Each function, and its derivative.
ACTIVATIONS: dict[str, tuple[Elementwise, Elementwise]] = {
    "gelu": (
        lambda x: x * scipy.special.ndtr(x),
        lambda x: scipy.special.ndtr(x) + x * _density(x),
    ),
    "erf": (lambda x: scipy.special.erf(x), lambda x: np.exp(-x * x) * (2 / math.sqrt(math.pi))),
    "sigmoid": (_sigmoid, lambda x: _sigmoid(x) * _sigmoid(-x)),
    "silu": (lambda x: x * _sigmoid(x), lambda x: _sigmoid(x) * (1 + x * _sigmoid(-x))),
    "tanh": (np.tanh, lambda x: np.cosh(x) ** -2),
    "identity": (np.positive, np.ones_like),
}


def _named(name: str, derivative: int, scores: FloatArray) -> FloatArray:
    """Apply a named function or its derivative. Unlike a lambda, a partial of this pickles."""
    return ACTIVATIONS[name][derivative](scores)


def _apply_checked(function: Callable[..., object], scores: FloatArray) -> FloatArray:
    """Apply a user's function, which gets a flat copy to do with as it likes."""
    needs = "activation must map a NumPy array to one of the same shape, as np.tanh does"
    try:
        result = function(scores.flatten())
    except (TypeError, ValueError) as error:
        remedy = "Wrap one from PyTorch as lambda z: f(torch.from_numpy(z))"
        raise ParameterError(f"{needs}. {remedy}. On such an array it failed: {error}") from error
    values = numeric_array(result, "The activation's result")
    if values.dtype.kind in "iu":
        raise ParameterError(
            "The activation returned integers, as np.vectorize does with all values if the first "
            "is one. Pass it otypes=[float], or else return floats."
        )
    if values.shape != (scores.size,):
        raise ParameterError(f"{needs}, but it turned shape {(scores.size,)} into {values.shape}.")
    if (place := first_non_finite(values)) and math.isfinite(score := scores.flat[place[0]]):
        raise ParameterError(
            f"The activation gives {spell(values[place])} at {score:.4g}. A score is normal, so "
            "the function must be finite for all real numbers. If it overflows, scale the tokens "
            "down or lower weight_variance."
        )
    return values.astype(np.float64, copy=False).reshape(scores.shape)


def _check_activation(value: object, name: str) -> object:
    if not (callable(value) or (isinstance(value, str) and value in ACTIVATIONS)):
        raise ParameterError(
            f"{name} must be a function or one of {', '.join(map(repr, ACTIVATIONS))}, got "
            f"{value!r}. ReLU, exp and softmax have kernels of their own.",
            argument=name,
        )
    return value


def _check_tol(value: object, name: str) -> float:
    if (tol := positive(value, name)) > LOOSEST_TOL:
        raise ParameterError(f"{name} must be at most {LOOSEST_TOL}, got {value!r}.", argument=name)
    return tol


class SmoothAttentionKernel(AttentionBase):
    """The infinite-width kernel of attention with any smooth activation, such as GELU.

    A head draws W with independent N(W0, v) entries, and maps a sequence to the mean over its
    (query, key) pairs of ``activation(q @ W @ k) * k``. The kernel is the mean over pairs from each
    sequence of::

        <k, k'> * sum over l of  a_l a'_l (cos(q, q') cos(k, k'))^l

    where a_l are the Hermite coefficients of the activation, under the normal law of the pair's
    score. The series has as many terms as `tol` needs, up to 4,096.

    Parameters
    ----------
    activation : {"gelu", "erf", "sigmoid", "silu", "tanh", "identity"} or callable
        A callable maps a NumPy array entry by entry. A model that holds one cannot be saved.
    bias : float, or array of shape (d, d) or (d + 1, d + 1)
        The mean W0, as for `BiasedAttentionKernel`.
    tol : float
        The largest error of an entry, relative to the sizes of its two sequences' features; at
        most 0.1. If the function is too rough for it, or the scores too wide, a ValueError names
        a `tol` that can be met.
    weight_variance : float
        The variance v of each weight.
    offset : float
        The constant appended to every token.
    query : {"first", "last", "mean", "all"}
        As for `AttentionKernel`. "all" costs the third power of the length.
    causal : bool
        As for `AttentionKernel`.

    Examples
    --------
    >>> import numpy as np
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(2, n_keys=1, d=3)
    >>> rk.SmoothAttentionKernel("gelu")(X).shape
    (2, 2)
    >>> squared_relu = rk.SmoothAttentionKernel(lambda z: np.maximum(z, 0) ** 2, tol=1e-5)
    >>> squared_relu.diag(X).round(4).tolist()
    [3.0, 3.0]
    """

    activation: str | Callable[[FloatArray], ArrayLike] = parameter(
        default="gelu", check=_check_activation
    )
    bias: ArrayLike = parameter(default=0.0, check=real_array)
    _: KW_ONLY
    tol: float = parameter(default=1e-12, check=_check_tol)

    def _rule(self, request: Request) -> HeadRule:
        if isinstance(self.activation, Activation):  # It knows its own closed form.
            return self.activation.as_requested(request)
        if callable(self.activation):
            function, slope = partial(_apply_checked, self.activation), None
        else:
            function, slope = (partial(_named, self.activation, order) for order in (0, 1))
        settled = bool(request.resolution)
        at = Resolution.checked(request.resolution) if settled else Resolution()
        return Smooth(function, self.tol, slope, at, settled, tangent=request.tangent)

"""Check that a formula holds for the kernel and the target it is asked about."""

import math
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from rfkernels._base.checks import check_integer, check_real, must_be
from rfkernels._kernels.activations.biased import BiasedAttentionKernel
from rfkernels._kernels.activations.exp import ExpAttentionKernel
from rfkernels._kernels.activations.relu import AttentionKernel
from rfkernels._kernels.attention.terms import checked_bias
from rfkernels._kernels.base import Kernel, check_kernel
from rfkernels._kernels.combined import is_made_by
from rfkernels._kernels.mlp import MLPKernel
from rfkernels._kernels.operations import SCALED, TANGENT
from rfkernels._targets.function import Function, lacks_series
from rfkernels._targets.series import Series
from rfkernels._targets.target import Target
from rfkernels._targets.terms import (
    AnalyticTerm,
    HermiteTerm,
    ProductTerm,
    SeriesTerm,
    factors_of,
    merge_functions,
    series_factors,
)
from rfkernels.exceptions import ParameterError, UnsupportedError

Family = Literal["attention", "exp", "mlp", "biased"]

# The formulas hold for these very classes. A subclass, or a kernel of the same activation, may be
# any other function.
_FAMILIES: dict[type, Family] = {
    AttentionKernel: "attention",
    BiasedAttentionKernel: "biased",
    ExpAttentionKernel: "exp",
    MLPKernel: "mlp",
}

USE_LOWER_BOUND = "rkhs_norm_lower_bound(f, kernel, X) works for any kernel and target."


class Model(NamedTuple):
    """`scale` times one of the paper's kernels, or times its tangent kernel."""

    family: Family
    tangent: bool = False
    scale: float = 1.0
    bias: float = 0.0


def dimension_of(f: object, *, minimum: int) -> int:
    if not isinstance(f, Target):
        raise must_be("f", "a target from rfkernels.targets, such as key_function makes", f)
    if f.d is None:
        raise ParameterError(
            "The result depends on the dimension of the tokens: give the target d=.", argument="f"
        )
    return check_integer(f.d, "The target's dimension d", minimum=minimum)


def analytic_terms(f: Target, caller: str) -> list[AnalyticTerm]:
    if any(isinstance(factor, HermiteTerm) for term in f._terms for factor in factors_of(term)):
        raise UnsupportedError(
            f"{caller} assumes a power series or a function, but f has Hermite terms. On their "
            f"own, those have a complexity under BiasedAttentionKernel(1.0). {USE_LOWER_BOUND}"
        )
    for series, _ in (leaf for term in f._terms for leaf in series_factors(term)):
        if isinstance(series, Function):
            series.require_unchanged()
    return merge_functions([term for term in f._terms if not isinstance(term, HermiteTerm)])


def series_terms(f: Target, caller: str) -> list[SeriesTerm]:
    """The terms, with each function replaced by its Taylor series."""
    terms = []
    for term in analytic_terms(f, caller):
        if isinstance(term, ProductTerm):
            raise UnsupportedError(
                f"{caller} assumes one power series in each term, but f has {term}. Cut the "
                "series to lists of coefficients, or use rkhs_norm."
            )
        if isinstance(g := term.series, Function):
            if lacks_series(g):
                raise UnsupportedError(
                    f"{caller} needs Taylor coefficients, and those of {g.name} cannot be derived "
                    "reliably: g must be analytic, and take complex arrays, as np.tanh does. Pass "
                    "them to key_series or its like, or use rkhs_norm."
                )
            term = replace(term, series=Series(g.coefficients, g.known, g.rounding))
        terms.append(term)
    return terms


def model_of(
    kernel: Kernel, d: int, caller: str, remedy: str = USE_LOWER_BOUND, with_spectrum: bool = False
) -> Model:
    """Tell which model `kernel` is, or say which assumption it breaks."""

    def refusal(assumption: str) -> ValueError:
        return UnsupportedError(f"{caller} assumes {assumption}, but got {kernel!r}. {remedy}")

    layer: Any = check_kernel(kernel)
    scale, tangent = 1.0, False
    while is_made_by(layer, SCALED):
        scale *= check_real(layer.factor, "A kernel's factor", minimum=0, exclusive=True)
        layer = layer.kernel
    if is_made_by(layer, TANGENT):
        layer, tangent = layer.kernel, True
    if (family := _FAMILIES.get(type(layer))) is None:
        raise refusal("infinite width, and one of the paper's own kernels")
    if family == "mlp":
        if with_spectrum:
            raise refusal("an attention or exp kernel")
        return Model(family, tangent, scale)

    fixed: dict[str, Any] = {"weight_variance": 0.25} if family == "exp" else {}
    fixed |= {"offset": 1.0, "query": "first", "causal": False}
    for name, required in fixed.items():
        if not np.array_equal(getattr(layer, name), required):
            raise refusal(f"{name}={required!r}")
    # ReLU is homogeneous, so larger weights are a larger kernel with a smaller bias.
    gain = 4 * check_real(layer.weight_variance, "weight_variance", minimum=0, exclusive=True)
    bias = checked_bias(layer.bias, d)
    if not bias.any():
        return Model("exp" if family == "exp" else "attention", tangent, scale * gain)
    if family == "exp" or with_spectrum:
        raise refusal("bias=0")
    if bias.ndim and not np.array_equal(bias, bias[0, 0] * np.diag(np.arange(len(bias)) < d)):
        raise refusal("bias=a number")
    return Model(family, tangent, scale * gain, float(bias.flat[0]) / math.sqrt(gain))


def family_of(kernel: Kernel, d: int, caller: str) -> Family:
    """Name the paper's own model that `kernel` is."""
    model = model_of(kernel, d, caller)
    if model.tangent or model.scale != 1:
        assumption = "weight_variance=0.25, and neither a tangent kernel nor a multiple"
    elif model.bias not in (0, 1):
        assumption = "bias=1 or bias=0"
    else:
        return model.family
    raise UnsupportedError(f"{caller} assumes {assumption}, but got {kernel!r}. {USE_LOWER_BOUND}")


def check_keys(n_keys: object, family: Family) -> int:
    """The number of keys, which is one unless it is given."""
    if n_keys is None and family == "mlp":
        message = "The result for MLPKernel depends on the number of keys: pass n_keys=."
        raise ParameterError(message, argument="n_keys")
    return 1 if n_keys is None else check_integer(n_keys, "n_keys", minimum=1)

"""Check that a formula holds for the kernel and the target it is asked about."""

from typing import Literal

import numpy as np

from rfkernels._base.checks import check_integer
from rfkernels._kernels.activations.biased import BiasedAttentionKernel
from rfkernels._kernels.activations.exp import ExpAttentionKernel
from rfkernels._kernels.activations.relu import AttentionKernel
from rfkernels._kernels.attention.weights import checked_bias
from rfkernels._kernels.base import Kernel, check_kernel
from rfkernels._kernels.mlp import MLPKernel
from rfkernels._targets.target import Target
from rfkernels._targets.terms import SeriesTerm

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


def check_target(f: object) -> Target:
    if not isinstance(f, Target):
        raise ValueError(f"f must be a target from rfkernels.targets, got {f!r}.")
    return f


def dimension_of(f: object, *, minimum: int) -> int:
    d = check_target(f).d
    if d is None:
        raise ValueError("The result depends on the dimension of the tokens: give the target d=.")
    return check_integer(d, "The target's dimension d", minimum=minimum)


def series_terms(f: Target, caller: str) -> list[SeriesTerm]:
    terms = [term for term in f._terms if isinstance(term, SeriesTerm)]
    if len(terms) < len(f._terms):
        raise ValueError(
            f"{caller} assumes a polynomial or a power series, but f has Hermite terms. On their "
            f"own, those have a complexity under BiasedAttentionKernel(1.0). {USE_LOWER_BOUND}"
        )
    return terms


def family_of(
    kernel: Kernel, d: int, allowed: tuple[Family, ...], caller: str, alternative: str
) -> Family:
    """Name the paper's model that `kernel` is, or say which assumption it breaks."""

    def refusal(assumption: str) -> ValueError:
        return ValueError(f"{caller} assumes {assumption}, but got {kernel!r}. {alternative}")

    if (family := _FAMILIES.get(type(check_kernel(kernel)))) is None:
        raise refusal("infinite width, and one of the paper's own kernels")
    if family == "mlp":
        if "mlp" not in allowed:
            raise refusal("an attention or exp kernel")
        return family
    parameters = kernel.get_params()
    for name, required in (("weight_variance", 0.25), ("offset", 1.0), ("query", "first")):
        if not np.array_equal(parameters[name], required):
            raise refusal(f"{name}={required!r}")
    bias = checked_bias(parameters.get("bias", 0.0), d)
    if not bias.any():
        return "exp" if family == "exp" else "attention"
    if family == "exp" or "biased" not in allowed:
        raise refusal("bias=0")
    if not np.array_equal(bias, np.diag(np.arange(len(bias)) < d) if bias.ndim else 1):
        raise refusal("bias=1 or bias=0")
    return family


def check_keys(n_keys: object, family: Family) -> int:
    """The number of keys, which only the MLP's results depend on."""
    if n_keys is None and family == "mlp":
        raise ValueError("The result for MLPKernel depends on the number of keys: pass n_keys=.")
    return 1 if n_keys is None else check_integer(n_keys, "n_keys", minimum=1)

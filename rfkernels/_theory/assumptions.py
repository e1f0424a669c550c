"""Check that a formula holds for the kernel and the target it is asked about."""

from typing import Literal

import numpy as np

from rfkernels._checks import check_integer
from rfkernels._kernels.attention import AttentionBase
from rfkernels._kernels.base import Kernel
from rfkernels._kernels.mlp import MLPKernel
from rfkernels._targets.target import Target
from rfkernels._targets.terms import SeriesTerm

Family = Literal["attention", "exp", "mlp", "biased"]

USE_LOWER_BOUND = "rkhs_norm_lower_bound(f, kernel, X) works for any kernel and target."


def check_kernel(kernel: object) -> Kernel:
    if not isinstance(kernel, Kernel):
        raise ValueError(f"kernel must be a kernel such as AttentionKernel(), got {kernel!r}.")
    return kernel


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
    kernel: object, d: int, allowed: tuple[Family, ...], caller: str, alternative: str
) -> Family:
    """Name the paper's model that `kernel` is, or say which assumption it breaks."""

    def refusal(assumption: str) -> ValueError:
        return ValueError(f"{caller} assumes {assumption}, but got {kernel!r}. {alternative}")

    if isinstance(check_kernel(kernel), MLPKernel):
        if "mlp" not in allowed:
            raise refusal("an attention or exp kernel")
        return "mlp"
    if not isinstance(kernel, AttentionBase):
        raise refusal("infinite width")
    if kernel._activation not in ("relu", "exp"):
        raise refusal("a ReLU or exp activation")
    settings = kernel._settings(d)
    for name, required in (("weight_variance", 0.25), ("offset", 1.0), ("query", "first")):
        if getattr(settings, name) != required:
            raise refusal(f"{name}={required!r}")
    if settings.mean is None:
        return "exp" if kernel._activation == "exp" else "attention"
    if kernel._activation == "exp" or "biased" not in allowed:
        raise refusal("bias=0")
    if not np.array_equal(settings.mean, np.diag([1.0] * d + [0.0])):
        raise refusal("bias=1 or bias=0")
    return "biased"


def check_keys(n_keys: object, family: Family) -> int:
    """The number of keys, which only the MLP's results depend on."""
    if n_keys is None and family == "mlp":
        raise ValueError("The result for MLPKernel depends on the number of keys: pass n_keys=.")
    return 1 if n_keys is None else check_integer(n_keys, "n_keys", minimum=1)

"""Exact infinite-width kernels for random-feature attention.

>>> import rfkernels as rk
>>> X = rk.datasets.sphere_sequences(5, n_keys=4, d=3)
>>> rk.AttentionKernel()(X).shape
(5, 5)
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

# Each name is imported on first use, so that nobody pays for Numba, scikit-learn or Dask unasked.
_HOMES = {
    "AttentionKernel": "_kernels.relu",
    "BiasedAttentionKernel": "_kernels.biased",
    "ConstrainedRegressor": "_estimators.constrained",
    "ExpAttentionKernel": "_kernels.exp",
    "KernelRidge": "_estimators.ridge",
    "KernelRidgeClassifier": "_estimators.ridge",
    "MLPKernel": "_kernels.mlp",
    "Sequences": "_sequences",
    "complexity": "_theory",
    "complexity_by_degree": "_theory",
    "convergence": "_convergence",
    "effective_dimension": "_theory",
    "empirical_spectrum": "_theory",
    "load": "_estimators.saving",
    "predict_test_error": "_theory",
    "rkhs_norm": "_theory",
    "rkhs_norm_lower_bound": "_theory",
    "samples_needed": "_theory",
    "select_kernel": "_estimators.selection",
    "spectrum": "_theory",
}
_SUBMODULES = ("bounds", "datasets", "distributed", "plot", "preprocessing", "targets")

__all__ = [
    "AttentionKernel",
    "BiasedAttentionKernel",
    "ConstrainedRegressor",
    "ExpAttentionKernel",
    "KernelRidge",
    "KernelRidgeClassifier",
    "MLPKernel",
    "Sequences",
    "bounds",
    "complexity",
    "complexity_by_degree",
    "convergence",
    "datasets",
    "distributed",
    "effective_dimension",
    "empirical_spectrum",
    "load",
    "plot",
    "predict_test_error",
    "preprocessing",
    "rkhs_norm",
    "rkhs_norm_lower_bound",
    "samples_needed",
    "select_kernel",
    "spectrum",
    "targets",
]

if TYPE_CHECKING:
    from rfkernels import bounds, datasets, distributed, plot, preprocessing, targets
    from rfkernels._convergence import convergence
    from rfkernels._estimators.constrained import ConstrainedRegressor
    from rfkernels._estimators.ridge import KernelRidge, KernelRidgeClassifier
    from rfkernels._estimators.saving import load
    from rfkernels._estimators.selection import select_kernel
    from rfkernels._kernels.biased import BiasedAttentionKernel
    from rfkernels._kernels.exp import ExpAttentionKernel
    from rfkernels._kernels.mlp import MLPKernel
    from rfkernels._kernels.relu import AttentionKernel
    from rfkernels._sequences import Sequences
    from rfkernels._theory import (
        complexity,
        complexity_by_degree,
        effective_dimension,
        empirical_spectrum,
        predict_test_error,
        rkhs_norm,
        rkhs_norm_lower_bound,
        samples_needed,
        spectrum,
    )
else:

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return _import_module(f"{__name__}.{name}")
        if name in _HOMES:
            return getattr(_import_module(f"{__name__}.{_HOMES[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

"""How hard a target is for a kernel: complexity, RKHS norms, spectra and learning curves."""

from rfkernels._theory.complexities import complexity, complexity_by_degree
from rfkernels._theory.empirical import (
    effective_dimension,
    empirical_spectrum,
    rkhs_norm_lower_bound,
)
from rfkernels._theory.learning_curves import predict_test_error, samples_needed
from rfkernels._theory.norms import rkhs_norm
from rfkernels._theory.spectra import spectrum

__all__ = [
    "complexity",
    "complexity_by_degree",
    "effective_dimension",
    "empirical_spectrum",
    "predict_test_error",
    "rkhs_norm",
    "rkhs_norm_lower_bound",
    "samples_needed",
    "spectrum",
]

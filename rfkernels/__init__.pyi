from . import bounds as bounds
from . import datasets as datasets
from . import distributed as distributed
from . import plot as plot
from . import preprocessing as preprocessing
from . import targets as targets
from ._base.sequences import Sequences as Sequences
from ._estimators.constrained import ConstrainedRegressor as ConstrainedRegressor
from ._estimators.loading import load as load
from ._estimators.ridge import KernelRidge as KernelRidge
from ._estimators.ridge import KernelRidgeClassifier as KernelRidgeClassifier
from ._estimators.selection import select_kernel as select_kernel
from ._kernels.activations.biased import BiasedAttentionKernel as BiasedAttentionKernel
from ._kernels.activations.exp import ExpAttentionKernel as ExpAttentionKernel
from ._kernels.activations.relu import AttentionKernel as AttentionKernel
from ._kernels.mlp import MLPKernel as MLPKernel
from ._kernels.sampling.convergence import convergence as convergence
from ._theory.complexities import complexity as complexity
from ._theory.complexities import complexity_by_degree as complexity_by_degree
from ._theory.empirical import effective_dimension as effective_dimension
from ._theory.empirical import empirical_spectrum as empirical_spectrum
from ._theory.empirical import rkhs_norm_lower_bound as rkhs_norm_lower_bound
from ._theory.learning_curves import predict_test_error as predict_test_error
from ._theory.learning_curves import samples_needed as samples_needed
from ._theory.norms import rkhs_norm as rkhs_norm
from ._theory.spectra import spectrum as spectrum

__version__: str

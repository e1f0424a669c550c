"""Exact infinite-width kernels for random-feature attention.

>>> import rfkernels as rk
>>> X = rk.datasets.sphere_sequences(5, n_keys=4, d=3)
>>> rk.AttentionKernel()(X).shape
(5, 5)
"""

from lazy_loader import attach_stub as _attach_stub

from rfkernels._runtime import limits as _limits  # noqa: F401

__version__ = "0.3.0"

# The public names are those of __init__.pyi. Each is imported on first use, so that nobody pays
# for Numba, scikit-learn or Dask unasked.
__getattr__, __dir__, __all__ = _attach_stub(__name__, __file__)
__all__.remove("torch")  # A star import must not hide PyTorch itself.

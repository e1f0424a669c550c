"""The kernels that the shared tests run over. A new kernel is one more line here."""

import numpy as np
import pytest

import rfkernels as rk

ATTENTION_KERNELS = [
    make(query=query)
    for query in ("first", "mean", "all")
    for make in (
        rk.AttentionKernel,
        lambda query: rk.BiasedAttentionKernel(-1.5, offset=0.5, query=query),
        lambda query: rk.ExpAttentionKernel(0.3, weight_variance=0.05, query=query),
    )
]
KERNELS = [*ATTENTION_KERNELS, rk.MLPKernel()]

every_kernel = pytest.mark.parametrize("kernel", KERNELS, ids=repr)
every_attention_kernel = pytest.mark.parametrize("kernel", ATTENTION_KERNELS, ids=repr)
both_precisions = pytest.mark.parametrize("dtype", [np.float64, np.float32])


def random_sequences(rng, kernel, lengths, d=3):
    """Tokens of mixed norms. The MLP gets one length, as it must."""
    if isinstance(kernel, rk.MLPKernel):
        lengths = [4] * len(lengths)
    return [rng.normal(size=(n, d)) * rng.uniform(0.2, 1.5, (n, 1)) / d**0.5 for n in lengths]

"""The kernels that the shared tests run over. A new kernel is one more line here."""

import numpy as np
import pytest

import rfkernels as rk
from rfkernels._kernels.base import traits_of
from rfkernels._kernels.combined import wrap
from rfkernels._kernels.operations import PREPROCESSED

ATTENTION_KERNELS = [
    make(query=query)
    for query in ("first", "mean", "all")
    for make in (
        rk.AttentionKernel,
        lambda query: rk.BiasedAttentionKernel(-1.5, offset=0.5, query=query),
        lambda query: rk.ExpAttentionKernel(0.3, weight_variance=0.05, query=query),
    )
] + [
    rk.AttentionKernel(query="last"),
    rk.SmoothAttentionKernel("gelu", 0.5),
    rk.SmoothAttentionKernel("erf", -0.5, weight_variance=0.05, query="all"),
    rk.AttentionKernel().ntk(),
    rk.AttentionKernel(query="all").ntk(),
    rk.BiasedAttentionKernel(-1.5, offset=0.5, query="mean").ntk(),
    rk.ExpAttentionKernel(0.3, weight_variance=0.05, query="last").ntk(),
    rk.SmoothAttentionKernel("gelu", 0.5, weight_variance=0.1).ntk(),
]
EXACT_KERNELS = [*ATTENTION_KERNELS, rk.MLPKernel(), rk.MLPKernel().ntk()]
SAMPLED_KERNELS = [
    rk.SoftmaxAttentionKernel(1.0, width=19, query="all"),
    rk.SoftmaxAttentionKernel(2.0, width=3, weight_variance=0, query="last"),
    rk.SoftmaxAttentionKernel(width=3).ntk(),
]
KERNELS = EXACT_KERNELS + SAMPLED_KERNELS  # `naive` has a twin of each of these.
ALL_KERNELS = [
    *KERNELS,
    rk.AttentionKernel(query="all", causal=True),
    rk.SetKernel(0.7),
    rk.TransformerKernel(2),
    rk.TransformerKernel(attention="softmax", causal=True, pooling="last"),
    rk.TransformerKernel(attention="exp", score_scale=0.5).ntk(),
    rk.NetworkKernel(
        [
            rk.layers.Attention(scale=0.5, causal=True, slopes=[0.1, 1.0], rotary=np.ones(1)),
            rk.layers.MLP("gelu", norm=False, gated=True),
        ],
        scale=0.5,
        offset=1.0,
    ),
    rk.TransformerKernel().finite(8, heads=2),
    rk.TransformerKernel().ntk().finite(4),
    rk.BiasedAttentionKernel(0.5).finite(5, seed=1),
    rk.MLPKernel().finite(5).ntk(),
    rk.AttentionKernel(query="mean") + 2.0 * rk.SetKernel(),
    rk.ExpAttentionKernel(query="mean").normalized() * rk.SetKernel().readout(0.5),
    wrap(
        PREPROCESSED,
        kernel=rk.AttentionKernel(query="mean"),
        tokens="bounded",
        positions=0.0,
        wavelength=16.0,
        centre=0.0,
        scale=2.0,
        columns="[]",
    ),
]

every_kind_of_kernel = pytest.mark.parametrize("kernel", ALL_KERNELS, ids=repr)
every_kernel = pytest.mark.parametrize("kernel", KERNELS, ids=repr)
every_exact_kernel = pytest.mark.parametrize("kernel", EXACT_KERNELS, ids=repr)
every_attention_kernel = pytest.mark.parametrize(
    "kernel", ATTENTION_KERNELS + SAMPLED_KERNELS, ids=repr
)
both_precisions = pytest.mark.parametrize("dtype", [np.float64, np.float32])


def random_sequences(rng, kernel, lengths, d=3):
    """Tokens of mixed norms. The MLP gets one length, as it must."""
    if traits_of(kernel).flat:
        lengths = [4] * len(lengths)
    return [rng.normal(size=(n, d)) * rng.uniform(0.2, 1.5, (n, 1)) / d**0.5 for n in lengths]

"""The PyTorch example's layer has the library's tangent kernel. This needs PyTorch installed."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import rfkernels as rk

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("attention", ["relu", "gelu", "softmax"])
def test_autograd_gives_the_finite_tangent_kernel(attention):
    torch = pytest.importorskip("torch")
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "train_attention.py")
    kernel, attend = example["ATTENTIONS"][attention]
    layer = example["Attention"](kernel, attend, 7, 3)
    X = rk.datasets.sphere_sequences(5, example["N_KEYS"], example["D"])
    gradients = [
        torch.cat(
            [g.ravel() for g in torch.autograd.grad(f, layer.parameters(), retain_graph=True)]
        )
        for f in layer(torch.from_numpy(X))
    ]
    expected = np.inner(*[torch.stack(gradients).numpy()] * 2)
    np.testing.assert_allclose(kernel.ntk().finite(7, seed=3)(X), expected, rtol=1e-12)

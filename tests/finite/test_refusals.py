"""Finite widths and the theory refuse what they would get wrong."""

import numpy as np
import pytest

import rfkernels as rk
from rfkernels._kernels.base import Kernel

X = rk.datasets.sphere_sequences(6, n_keys=2, d=3)


class OtherActivation(rk.AttentionKernel):
    _activation = "identity"


class OtherShape(Kernel):
    def _prepare(self, sequences, dtype=np.float64, name="X"):
        return sequences

    def _block(self, x, y):
        return np.ones((len(x), len(y)))


@pytest.mark.parametrize("route", ["path", "memory map"])
def test_tiles_refuse_to_overflow_float32(route, tmp_path):
    out = tmp_path / "gram.npy"
    if route == "memory map":
        out = np.memmap(out, np.float32, "w+", shape=(6, 6))
    with pytest.raises(ValueError, match="overflows float32"):
        rk.MLPKernel().finite(20)(1e25 * X, dtype=np.float32, out=out)


@pytest.mark.parametrize("kernel", [OtherActivation, OtherShape])
def test_a_new_kernel_does_not_get_another_one_s_features(kernel):
    with pytest.raises(ValueError, match="no finite-width features"):
        kernel().finite(4).features(X)


def test_a_new_activation_does_not_get_the_theory_of_relu():
    from rfkernels._theory.assumptions import family_of

    with pytest.raises(ValueError, match="ReLU or exp activation"):
        family_of(OtherActivation(), 3, ("attention", "exp"), "complexity", "")

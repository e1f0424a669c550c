"""Finite widths and the theory refuse what they would get wrong."""

import numpy as np
import pytest
from probes import Spy

import rfkernels as rk
from rfkernels._kernels.activations.relu import ReLU
from rfkernels._kernels.attention.kernel import AttentionBase

X = rk.datasets.sphere_sequences(6, n_keys=2, d=3)


class Doubled(Spy):
    def __getitem__(self, selection):
        return Doubled(self.inner[selection])

    def block(self, other):
        return 2 * super().block(other)


def twice(kind):
    class Twice(kind):
        def prepare(self, *arguments):
            return Doubled(super().prepare(*arguments))

    return Twice()


class SameActivation(AttentionBase):
    _activation = ReLU()


KINDS = [rk.AttentionKernel, rk.BiasedAttentionKernel, rk.ExpAttentionKernel, rk.MLPKernel]
unknown_kernels = pytest.mark.parametrize("kernel", [*map(twice, KINDS)])


@pytest.mark.parametrize("route", ["path", "memory map"])
def test_tiles_refuse_to_overflow_float32(route, tmp_path):
    out = tmp_path / "gram.npy"
    if route == "memory map":
        out = np.memmap(out, np.float32, "w+", shape=(6, 6))
    with pytest.raises(ValueError, match="overflows float32"):
        rk.MLPKernel().finite(20)(1e25 * X, dtype=np.float32, out=out)


@pytest.mark.parametrize("kind", KINDS)
def test_an_unknown_kernel_gets_what_holds_for_any(kind):
    np.testing.assert_array_equal(twice(kind)(X), 2 * kind()(X))
    f = rk.targets.key_power([1, 0, 0], 2)
    bounds = [rk.rkhs_norm_lower_bound(f, kernel, X) for kernel in (twice(kind), kind())]
    assert bounds[0] == pytest.approx(bounds[1] / 2**0.5)


@unknown_kernels
def test_an_unknown_kernel_does_not_get_another_one_s_features(kernel):
    for use in (lambda: kernel.finite(4).features(X), lambda: rk.convergence(kernel, X, [4])):
        with pytest.raises(ValueError, match="no finite-width features"):
            use()


@pytest.mark.parametrize("kernel", [*map(twice, KINDS), SameActivation()])
def test_an_unknown_kernel_does_not_get_another_one_s_theory(kernel):
    f = rk.targets.key_power([1, 0, 0], 2)
    for use in (
        lambda: rk.rkhs_norm(f, kernel, n_keys=2),
        lambda: rk.complexity(f, kernel, n_keys=2),
        lambda: rk.spectrum(kernel, d=3, n_keys=2, max_degree=1),
        lambda: rk.predict_test_error(f, kernel, 10, n_keys=2, alpha=1.0),
    ):
        with pytest.raises(ValueError, match="one of the paper's own kernels"):
            use()


@unknown_kernels
def test_an_unknown_kernel_does_not_get_another_one_s_tangent_kernel(kernel):
    swapped = rk.AttentionKernel().ntk().set_params(kernel=kernel)
    for use in (kernel.ntk, lambda: swapped(X)):
        with pytest.raises(ValueError, match="no tangent kernel"):
            use()

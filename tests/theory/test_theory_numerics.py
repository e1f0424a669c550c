"""The calculator's numerical parts, at extremes that its public functions seldom reach."""

import mpmath
import numpy as np
import pytest

from rfkernels import targets
from rfkernels._targets.sums import high_precision
from rfkernels._theory.energies import EnergySum
from rfkernels._theory.gegenbauer import log_rising
from rfkernels._theory.spectra import _log_exp_coefficients, log_mlp_eigenvalues


@pytest.mark.parametrize("x", [0.5, 99.5, 100, 1e4, 1e15])
@pytest.mark.parametrize("n", [0, 1.5, 300])
def test_log_rising(x, n):
    with mpmath.workdps(40):
        expected = float(mpmath.log(mpmath.rf(x, n)))
    assert log_rising(x, n) == pytest.approx(expected, rel=2e-14, abs=1e-13)


@pytest.mark.parametrize("d", [2, 3, 4000])
def test_harmonics_of_the_exponential(d):
    w = np.array([1e-12, 1, 2000])
    logs = _log_exp_coefficients(w, d, 40)
    for a in (0, 40):
        expected = [
            mpmath.log((x / 2) ** a / mpmath.rf(d / 2, a) * mpmath.hyp0f1(a + d / 2, x**2 / 4)) - x
            for x in map(mpmath.mpf, w)
        ]
        np.testing.assert_allclose(logs[a], np.array(expected, dtype=float), rtol=1e-13, atol=1e-13)


def test_a_kink_in_the_terms_is_not_divergence():
    """The MLP's eigenvalues change law at high degrees, and a smooth fit then reads growth."""
    f = targets.correlation_series(targets.cos, G=targets.key_power(np.eye(16)[0], 3))

    def shares(can_diverge):
        norm = EnergySum("", 16, lambda a, b: -log_mlp_eigenvalues(a, b, 16, 16), can_diverge)
        return high_precision()(norm.shares)(list(f._terms))

    assert shares(can_diverge=True) == shares(can_diverge=False)

"""Each value of a power series is judged by its own terms."""

import math
from fractions import Fraction

import numpy as np
import pytest

import rfkernels as rk


def test_a_large_value_does_not_hide_the_cancellation_of_another():
    with pytest.raises(ValueError, match="cancels"):
        rk.targets.key_series([1.0], rk.targets.exp)([[[0.0], [-40.0]], [[0.0], [40.0]]])


@pytest.mark.parametrize(("parity", "function"), [(0, np.cos), (1, np.sin)])
def test_ordinary_zeros_are_not_cancellation(parity, function):
    def coefficient(k):
        return Fraction((-1) ** (k // 2) * (k % 2 == parity), math.factorial(k))

    z = np.pi / 2 * np.arange(5)
    values = rk.targets.key_series([1.0], coefficient)([[[0.0], [key]] for key in z])
    np.testing.assert_allclose(values, function(z), rtol=0, atol=1e-12)

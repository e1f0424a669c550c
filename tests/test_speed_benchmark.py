"""The benchmark and coefficient scripts run, and the peers agree with the kernels."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from rfkernels._loops import coefficients

ROOT = Path(__file__).parents[1]


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
def test_tiny_speed_benchmark(tmp_path):
    command = [sys.executable, "-m", "benchmarks.speed", "--tiny", "--output", tmp_path]
    output = subprocess.check_output(command, cwd=ROOT, encoding="utf-8")
    assert "| Biased, clustered | ns per key pair: ours" in output
    assert (tmp_path / "speed.png").stat().st_size > 0


def test_the_script_reproduces_the_coefficients():
    fitted = {}
    exec(subprocess.check_output([sys.executable, ROOT / "benchmarks/fit_coefficients.py"]), fitted)
    # The powers of EVEN_KAPPA are nearly dependent, so its digits follow the LAPACK in use.
    assert fitted["EVEN_KAPPA"].sum() == pytest.approx(coefficients.EVEN_KAPPA.sum(), abs=1e-12)
    for name in (name for name in vars(coefficients) if name.isupper() and name != "EVEN_KAPPA"):
        np.testing.assert_equal(fitted[name], getattr(coefficients, name))

"""The transformer's examples run, and their tables show what theory says they must."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.slow


def table(script, width, *options):
    output = subprocess.check_output([sys.executable, EXAMPLES / script, *options], text=True)
    return {row[:width].strip(): [*map(float, row[width:].split())] for row in output.splitlines()}


def test_in_context_regression(tmp_path):
    options = "--depths", "2", "--train", "80", "--test", "200", "--output", tmp_path / "plot.png"
    errors = table("in_context_regression.py", 14, *options)
    assert errors["Least squares"][2:] == [0, 0, 0]
    assert errors["Depth 2"][-1] < 0.8 < errors["Depth 2"][0]
    assert (tmp_path / "plot.png").stat().st_size > 0


def test_token_correlation(tmp_path):
    means = table("token_correlation.py", 38, "--depths", "1", "8", "--output", tmp_path / "a.png")
    # One MLP takes orthogonal unit tokens to 2 kappa(0) / 2 = 0.16.
    assert means["No attention, two sequences"][0] == pytest.approx(0.16, abs=0.011)
    assert means["Softmax, one sequence"][1] > means["Softmax, two sequences"][1]

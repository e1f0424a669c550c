import sys
from pathlib import Path

import pytest
from child_process import run

FOLDER = Path(__file__).parents[2] / "benchmarks"

pytestmark = pytest.mark.slow


def test_the_figure_of_norms_is_drawn(tmp_path):
    status, _, errors = run(
        [sys.executable, FOLDER / "bias_norms.py", tmp_path / "a.png", "--tiny"]
    )
    assert status == 0, errors
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_the_accuracy_of_curves_is_measured():
    status, output, errors = run([sys.executable, FOLDER / "curve_accuracy.py", "--tiny"])
    assert status == 0, errors
    assert output.count(" to ") == 3

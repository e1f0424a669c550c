"""The examples of networks and gradients run, and their tables show what theory says they must."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.slow


def table(script, width, *options):
    output = subprocess.check_output([sys.executable, EXAMPLES / script, *options], text=True)
    rows = (row for row in output.splitlines() if row[-1:].isdigit())
    return {row[:width].strip(): [*map(float, row[width:].split())] for row in rows}


def test_in_context_regression(tmp_path):
    options = "--depths", "2", "--train", "80", "--test", "200", "--output", tmp_path / "plot.png"
    errors = table("in_context_regression.py", 14, *options)
    assert errors["Least squares"][2:] == [0, 0, 0]
    assert errors["Depth 2"][-1] < 0.8 < errors["Depth 2"][0]
    assert (tmp_path / "plot.png").stat().st_size > 0


def test_token_correlation(tmp_path):
    options = "--depth", "2", "--draws", "4", "--output", tmp_path / "plot.png"
    means = table("token_correlation.py", 32, *options)
    # Distinct symbols at distinct places share only BERT's token type, one embedding of three.
    assert means["BERT, one sequence, kernel"][0] == 0.333
    assert means["Llama, one sequence, kernel"][0] == 0
    for name in ("GPT-2", "BERT", "Llama"):
        for pairs in ("one sequence", "two sequences"):
            curve, points = (means[f"{name}, {pairs}, {each}"] for each in ("kernel", "networks"))
            assert curve == pytest.approx(points, abs=0.03)  # One network's noise is 1 / sqrt(768).
            assert curve[2] > curve[0] + 0.03 or (name, pairs) == ("Llama", "two sequences")
    assert (tmp_path / "plot.png").stat().st_size > 0


def test_architectures_benchmark():
    script = EXAMPLES.parent / "benchmarks" / "architectures.py"
    options = "--draws", "6", "--networks", "`nn.TransformerEncoder`, pre-norm"
    output = subprocess.check_output([sys.executable, script, *options], text=True)
    difference, error, wrong = map(float, output.splitlines()[2].split("|")[2:5])
    assert difference < 1.5 * error < wrong / 2


def test_planted_bias():
    found = table("planted_bias.py", 20, "--samples", "150", "--dimension", "3")
    assert found["Gradients"][0] > 0.95
    assert found["Gradients"][0] == pytest.approx(found["Finite differences"][0], abs=0.01)
    assert found["Gradients"][1] * 5 < found["Finite differences"][1]


def test_distil_digits():
    accuracies = table("distil_digits.py", 16, "--steps", "20")
    assert (
        accuracies["20 real"][0] + 0.05
        < accuracies["20 distilled"][0]
        < accuracies["1,000 real"][0]
    )

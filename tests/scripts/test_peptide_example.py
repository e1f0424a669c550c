"""The example on peptides runs on a user's file, and its models see what they should."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "peptides.py"


@pytest.mark.slow
def test_only_models_that_see_positions_find_a_label_in_one(rng, tmp_path):
    sequences = ["".join(rng.permutation(list("AAKKLLGG"))) for _ in range(400)]
    lines = [f"{each},{each[3] in 'AK'}" for each in sequences]
    (path := tmp_path / "peptides.csv").write_text("\n".join(["sequence,label", *lines]))
    output = subprocess.check_output([sys.executable, SCRIPT, path, "--train", "250"], text=True)
    scores = {row[:30].strip(): float(row[30:].split()[0]) for row in output.splitlines()[2:]}
    assert scores["Linear on one-hot letters"] == 100
    assert scores["The default fit"] > 90
    assert scores["k-mer spectrum, up to k = 4"] < 70  # All have the same letters.

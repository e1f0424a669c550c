"""The speed benchmark runs, and the peers agree with the kernels."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.slow


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
def test_tiny_speed_benchmark(tmp_path):
    command = [sys.executable, "-m", "benchmarks.speed", "--tiny", "--output", tmp_path]
    output = subprocess.check_output(command, cwd=ROOT, encoding="utf-8")
    assert "| Biased, clustered | ns per key pair: ours" in output
    assert (tmp_path / "speed.png").stat().st_size > 0
    assert (tmp_path / "crossover.png").stat().st_size > 0


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="the baseline is a commit")
def test_whole_jobs_beside_a_commit():
    options = ["--tiny", "--baseline", "HEAD", "--jobs", "N = 3"]
    command = [sys.executable, "-m", "benchmarks.speed", *options]
    output = subprocess.check_output(command, cwd=ROOT, encoding="utf-8")
    assert re.search(r"\| ReLU, N = 3 \| \S+ s against \S+ s \|", output)

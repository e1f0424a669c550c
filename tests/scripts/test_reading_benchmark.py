import sys
from pathlib import Path

import pytest
from child_process import run

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "reading.py"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads memory use from /proc")
def test_the_benchmark_runs_and_agrees_with_pandas():
    status, output, errors = run([sys.executable, SCRIPT, "--rows", 500, "--repeats", 1])
    assert status == 0, errors
    assert output.count("| 500 |") == 4

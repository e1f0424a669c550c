"""Time whole jobs beside those of another commit, each version in a process of its own."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from .cases import Row
from .jobs import JOBS

ROOT = Path(__file__).parents[2]


def check_out(commit, folder):
    archive = subprocess.check_output(["git", "archive", commit, "rfkernels"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)


def against_commit(bench, commit, only=""):
    """`only` is a part of the names of the jobs to run."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        check_out(commit, folder)
        command = [sys.executable, "-P", Path(__file__).with_name("jobs.py"), str(bench.shrink)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        workers = [
            stack.enter_context(
                subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(path)}, **pipes)
            )
            for path in (ROOT, folder)
        ]

        def run(worker, name):
            time.sleep(0.15 * (bench.repeats > 1))  # BLAS threads spin for a while after a call.
            print(json.dumps([name, f"{folder}/result.npy"]), file=worker.stdin, flush=True)
            return float(worker.stdout.readline()), np.load(f"{folder}/result.npy")

        for name, (_, tolerance) in JOBS.items():
            if only not in name:
                continue
            (_, ours), (_, theirs) = (run(worker, name) for worker in workers)
            if not (error := np.abs(ours - theirs).max() / np.abs(theirs).max()) < tolerance:
                raise AssertionError(f"{name} differs from {commit} by {error:.1e}.")
            rounds = []
            while len(rounds) < min(bench.repeats, 3) or (bench.repeats > 1 and np.sum(rounds) < 8):
                rounds.append([run(worker, name)[0] for worker in workers])
            now, then = map(statistics.median, zip(*rounds, strict=True))
            yield Row(name, f"{now:.3g} s against {then:.3g} s", then / now, None)

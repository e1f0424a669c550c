"""Run Python in a real child process, for what cannot be tested from inside one."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress

import pytest

# Only there to turn a hang into a failure; it allows for compiling on a busy machine.
PATIENCE = 120

COMMAND = [sys.executable, "-m", "rfkernels"]


def python(source, *arguments):
    """The command that runs `source` with `np`, `rk` and `report(**values)` at hand."""
    preamble = (
        "import json, os, sys\n"
        f"sys.path.append({os.path.dirname(__file__)!r})\n"
        "import numpy as np\n"
        "import rfkernels as rk\n"
        "def report(**values): print(json.dumps(values), flush=True)\n"
    )
    return [sys.executable, "-c", preamble + textwrap.dedent(source), *arguments]


@contextmanager
def started(command, *, cwd=None, **variables):
    """Start a command, and end it and its children on the way out. None unsets a variable."""
    environment = {key: str(v) for key, v in (os.environ | variables).items() if v is not None}
    with subprocess.Popen(
        [str(part) for part in command],
        cwd=cwd,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A suite run in the background inherits an ignored Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run(command, **options):
    """Run a command to its end, and return its status, output and error output."""
    with started(command, **options) as process:
        output, errors = process.communicate(timeout=PATIENCE)
        return process.returncode, output, errors


def reported(command, **options):
    """Run a command that must succeed in silence, and return what it passed to `report`."""
    status, output, errors = run(command, **options)
    assert (status, errors) == (0, ""), errors
    return json.loads(output)


def wait_until(condition, process=None):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert process is None or process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def skip_unless_it_runs(command, what):
    try:
        status, _, errors = run(command)
    except FileNotFoundError as error:
        status, errors = 1, str(error)
    if status:
        pytest.skip(f"cannot arrange {what}: {errors.strip()}")

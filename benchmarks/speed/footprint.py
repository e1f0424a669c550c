"""Start-up time and peak memory, each measured in a process of its own."""

import os
import subprocess
import sys
import tempfile

START_UP = """
import time
start = time.perf_counter()
import rfkernels as rk
kernel = rk.{name}()
imported = time.perf_counter()
kernel([[[1.0], [2.0]]])
print(imported - start, time.perf_counter() - imported)
"""

# The resident size is read from Linux; writing 5 to clear_refs resets its high-water mark.
MEGABYTES = """
import pathlib, time, numpy as np, rfkernels as rk
def megabytes(field):
    return int(pathlib.Path("/proc/self/status").read_text().split(field)[1].split()[0]) * 1024e-6
"""
GRADIENT = """
import torch
X = torch.tensor(rk.datasets.sphere_sequences({n}, 16, 16), requires_grad=True)
module, weights = rk.torch.Kernel(rk.{name}()), torch.rand({n}, {n}, dtype=X.dtype)
module(X[:2]).sum().backward()
pathlib.Path("/proc/self/clear_refs").write_text("5")
before, start = megabytes("VmRSS:"), time.perf_counter()
(gram := module(X)).backward(weights)
print(time.perf_counter() - start, megabytes("VmHWM:") - before - gram.nbytes / 1e6)
"""
GROWTH = """
X, kernel = {data}, {kernel}
kernel({batch}[:2])
pathlib.Path("/proc/self/clear_refs").write_text("5")
before, start = megabytes("VmRSS:"), time.perf_counter()
gram = kernel({batch})
print(time.perf_counter() - start, X.nbytes / 1e6, gram.nbytes / 1e6, megabytes("VmHWM:") - before)
"""


def run(program, **environment):
    output = subprocess.check_output([sys.executable, "-c", program], env=os.environ | environment)
    return [float(word) for word in output.split()]


def start_up(names):
    yield "| Kernel | Import, with Numba | First call, cold cache | First call, next process |"
    yield "| --- | --- | --- | --- |"
    for name in names:
        with tempfile.TemporaryDirectory() as cache:
            _, cold = run(START_UP.format(name=name), NUMBA_CACHE_DIR=cache)
            imported, warm = run(START_UP.format(name=name), NUMBA_CACHE_DIR=cache)
        yield f"| `{name}` | {imported:.2f} s | {cold:.1f} s | {warm:.2f} s |"


def growth(shapes, kernel="rk.AttentionKernel()"):
    """A shape with a fourth number is `Tokens`, drawn evenly from a vocabulary of that size."""
    yield "| n | N | d | Time | Input | Result | Peak memory, less the result |"
    yield "| --- | --- | --- | --- | --- | --- | --- |"
    for n, n_keys, d, *vocabulary in shapes:
        data, batch = f"rk.datasets.sphere_sequences({n}, {n_keys}, {d})", "X"
        for size in vocabulary:
            data = f"np.random.default_rng(0).normal(size=({size}, {d}))"
            ids = f"np.random.default_rng(1).integers({size}, size=({n}, {n_keys + 1}))"
            batch = f"rk.Tokens({ids}, X)"
        time, tokens, result, peak = run(
            MEGABYTES + GROWTH.format(data=data, batch=batch, kernel=kernel)
        )
        yield (
            f"| {n:,} | {n_keys:,} | {d} | {time:.2f} s | {tokens:.3g} MB | {result:.3g} MB "
            f"| {peak - result:.0f} MB |"
        )


def of_gradients(n):
    yield f"| Gradient, n = {n:,} | Time | Peak memory, less the matrix and its gradient |"
    yield "| --- | --- | --- |"
    for name in ("AttentionKernel", "BiasedAttentionKernel"):
        time, peak = run(MEGABYTES + GRADIENT.format(n=n, name=name))
        yield f"| `{name}` | {time:.1f} s | {peak:.0f} MB |"

"""Whole jobs, in the words of the first release, for whichever rfkernels is on the path.

Each line of input names a job and a file. The job is run, its result goes to the file, and its
seconds to the output.
"""

import json
import sys
import time
from functools import cache, partial

import numpy as np

import rfkernels as rk

SHRINK = int(sys.argv[1]) if __name__ == "__main__" else 1


def tokens(n, length=17, d=16, centre=0.0):
    """Two batches of unit tokens."""
    X = np.random.default_rng(0).normal(size=(2, max(n // SHRINK, 4), length, d)) / np.sqrt(d)
    X[..., 0] += centre
    return X / np.linalg.norm(X, axis=3, keepdims=True)


def labelled(n, d):
    X = tokens(n, d=d)[0]
    signal = (X[:, 1:, 0] ** 2).mean(axis=1)
    return X, signal / signal.std() + 0.3 * np.random.default_rng(1).normal(size=len(X))


def gram(kernel, *shape, **options):
    return partial(kernel, *tokens(*shape, **options))


def fit():
    data = labelled(4096, 16)
    return lambda: rk.KernelRidge().fit(*data).loo_error_


def selection():
    kernels = [rk.BiasedAttentionKernel(b, offset=c) for b in (-4, -1, 1, 4) for c in (0.5, 1, 2)]
    data = labelled(1000, 384)
    return lambda: rk.select_kernel(rk.KernelRidge(), kernels, *data).loo_error_


def letters():
    X = np.eye(20)[np.random.default_rng(0).integers(20, size=(2, max(256 // SHRINK, 2), 300))]
    return partial(rk.AttentionKernel(query="mean"), *X)


RELU, BIASED = rk.AttentionKernel(), rk.BiasedAttentionKernel(4.0, query="all")
# What sets each job up, and the relative difference that its results may have.
JOBS = {
    "ReLU, uniform": (partial(gram, RELU, 1024), 1e-11),
    "ReLU, clustered": (partial(gram, RELU, 1024, centre=2), 1e-11),
    "Exp": (partial(gram, rk.ExpAttentionKernel(), 1024), 1e-11),
    "ReLU, N = 3": (partial(gram, RELU, 4096, 4), 1e-11),
    "`KernelRidge().fit`, n = 4,096": (fit, 1e-3),
    "`select_kernel`, 12 biased kernels, n = 1,000, d = 384": (selection, 1e-8),
    'Exp with a bias, `"all"`, 32 tokens': (
        partial(gram, rk.ExpAttentionKernel(1.0, query="all"), 64, 32),
        1e-11,
    ),
    'Biased, `"all"`, 32 uniform tokens': (partial(gram, BIASED, 64, 32), 1e-11),
    'Biased, `"all"`, 32 clustered tokens': (partial(gram, BIASED, 24, 32, centre=2), 1e-11),
    '`"mean"`, 300 tokens of 20 letters': (letters, 1e-11),
}

if __name__ == "__main__":
    set_up = cache(lambda name: JOBS[name][0]())
    for line in sys.stdin:
        name, path = json.loads(line)
        job = set_up(name)
        start = time.perf_counter()
        result, seconds = job(), time.perf_counter() - start
        np.save(path, result)
        print(seconds, flush=True)

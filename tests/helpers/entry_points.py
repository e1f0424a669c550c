"""One small job for each way into the product, for the process tests to run in their children."""

import tempfile
from functools import partial

import numpy as np

import rfkernels as rk
from rfkernels import _cli
from rfkernels._gram import batch as tiling

X = np.random.default_rng(0).normal(size=(40, 4, 3)) / 2
y = X[:, 1:, 0].mean(axis=1) ** 2


def use_small_tiles():
    """Make even these small matrices take several tiles, and so several threads."""
    tiling._LONGEST_SIDE = tiling._LONGEST_THIN_SIDE = 16


def fit(**options):
    return rk.KernelRidge(alpha=1e-3, **options).fit(X, y).predict(X)


def fit_on_disk():
    with tempfile.TemporaryDirectory() as folder:
        return fit(solver="cg", cache_dir=folder)


def command_line():
    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/x.npy", X)
        assert _cli.main(["gram", f"{folder}/x.npy", "-o", f"{folder}/k.npy", "-q"]) == 0
        return np.load(f"{folder}/k.npy")


JOBS = {
    "attention": lambda: rk.AttentionKernel()(X),
    "self-attention": lambda: rk.AttentionKernel(query="all")(X),
    "biased": lambda: rk.BiasedAttentionKernel()(X, X[:20]),
    "exp": lambda: rk.ExpAttentionKernel()(X),
    "deep": lambda: rk.TransformerKernel(2).ntk()(X),
    "mlp": lambda: rk.MLPKernel()(X),
    "diag": lambda: rk.AttentionKernel().diag(X),
    "finite": lambda: rk.AttentionKernel().finite(64)(X),
    "features": lambda: rk.AttentionKernel().finite(64).features(X),
    "direct": partial(fit, solver="direct"),
    "cg": fit_on_disk,
    "nystrom": partial(fit, solver="nystrom", rank=20),
    "primal": lambda: fit(kernel=rk.AttentionKernel().finite(4)),
    "classifier": lambda: rk.KernelRidgeClassifier().fit(X, y > 0.05).decision_function(X),
    "transformer": lambda: rk.preprocessing.GramTransformer(rk.AttentionKernel()).fit_transform(X),
    "command line": command_line,
}


def run_jobs(first=0):
    names = list(JOBS)
    return {name: JOBS[name]() for name in names[first:] + names[:first]}


def differing(results, expected):
    """The jobs whose results differ by more than the rounding of a threaded BLAS can explain."""
    return [name for name in JOBS if not np.allclose(results[name], expected[name], 1e-9, 1e-9)]


def blas_threads():
    from threadpoolctl import threadpool_info

    return sorted({pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"})

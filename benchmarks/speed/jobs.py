"""Whole jobs, through the public API of whichever rfkernels is on the path.

Each line of input names a job and a file. The job is run, its result goes to the file, and its
seconds to the output. Those with a tangent kernel, GELU, softmax or a transformer need 0.2.0.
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
    return lambda: rk.KernelRidge(RELU).fit(*data).loo_error_


def search():
    data = labelled(2000, 16)
    return lambda: rk.select_kernel(rk.KernelRidge(), "auto", *data).loo_error_


def selection():
    kernels = [rk.BiasedAttentionKernel(b, offset=c) for b in (-4, -1, 1, 4) for c in (0.5, 1, 2)]
    data = labelled(1000, 384)
    return lambda: rk.select_kernel(rk.KernelRidge(), kernels, *data).loo_error_


def letters():
    X = np.eye(20)[np.random.default_rng(0).integers(20, size=(2, max(256 // SHRINK, 2), 300))]
    return partial(rk.AttentionKernel(query="mean"), *X)


def symbols(kernel, ids, embeddings=None, positions=None):
    """The symmetric matrix of `Tokens`, or in a version without those, of their vectors."""
    if hasattr(rk, "Tokens"):
        return lambda: kernel(rk.Tokens(ids, embeddings, positions=positions))
    X = (np.eye(ids.max() + 1) if embeddings is None else embeddings)[ids]
    return partial(kernel, X if positions is None else X + positions)


def peptides(kernel, corner=None):
    """Without `Tokens`, only a `corner` is computed, and its time stands for that of the whole."""
    ids = np.random.default_rng(0).integers(20, size=(max(300 // SHRINK, 4), max(100 // SHRINK, 8)))
    count = len(ids) if hasattr(rk, "Tokens") else corner or len(ids)
    whole = symbols(kernel, ids[:count])

    def job():
        return whole()[:corner, :corner]

    job.time_factor = len(ids) * (len(ids) + 1) / (count * (count + 1))
    return job


def words():
    rng, shares = np.random.default_rng(0), 1 / np.arange(1, 5001)
    ids = rng.choice(5000, size=(max(1000 // SHRINK, 4), 16), p=shares / shares.sum())
    return symbols(RELU, ids, *(rng.normal(size=(rows, 384)) / 384**0.5 for rows in (5000, 16)))


def features(make_kernel, n):
    return partial(make_kernel().features, tokens(n)[0])


def predict_one_by_one():
    X, new = tokens(4096)
    model = rk.KernelRidge(RELU, alpha=1e-3).fit(X, X[:, 0, 0])
    return lambda: np.concatenate([model.predict(x[None]) for x in new[:100]])


def ragged():
    lengths = np.random.default_rng(0).integers(3, 62, 512)
    return partial(
        RELU, *([x[:n] for x, n in zip(X, lengths, strict=False)] for X in tokens(512, 61))
    )


def per_token():
    return partial(rk.AttentionKernel(query="all"), *map(rk.PerToken, tokens(128, 32)))


def lazily(make_kernel, *shape, **options):
    return lambda: gram(make_kernel(), *shape, **options), 1e-11


RELU, BIASED = rk.AttentionKernel(), rk.BiasedAttentionKernel(4.0, query="all")
# What sets each job up, and the relative difference that its results may have.
JOBS = {
    "ReLU, uniform": (partial(gram, RELU, 1024), 1e-11),
    "ReLU, clustered": (partial(gram, RELU, 1024, centre=2), 1e-11),
    "Exp": (partial(gram, rk.ExpAttentionKernel(), 1024), 1e-11),
    "ReLU, N = 3": (partial(gram, RELU, 4096, 4), 1e-11),
    "`KernelRidge(AttentionKernel()).fit`, n = 4,096": (fit, 1e-3),
    # Two searches need not find one kernel, nor the same error.
    '`"auto"`, n = 2,000': (search, np.inf),
    "`select_kernel`, 12 biased kernels, n = 1,000, d = 384": (selection, 1e-8),
    'Exp with a bias, `"all"`, 32 tokens': (
        partial(gram, rk.ExpAttentionKernel(1.0, query="all"), 64, 32),
        1e-11,
    ),
    'Biased, `"all"`, 32 uniform tokens': (partial(gram, BIASED, 64, 32), 1e-11),
    'Biased, `"all"`, 32 clustered tokens': (partial(gram, BIASED, 24, 32, centre=2), 1e-11),
    'Tokens: dense and clustered, 16 x 64, biased, `"all"`': (
        partial(gram, BIASED, 16, 64, centre=2),
        1e-12,
    ),
    '`"mean"`, 300 tokens of 20 letters': (letters, 1e-11),
    'Tokens: 20 letters, 300 x 100, ReLU, `"all"`': (
        partial(peptides, rk.AttentionKernel(query="all")),
        1e-12,
    ),
    "Tokens: the same, biased, against a 4 x 4 corner": (partial(peptides, BIASED, 4), 1e-12),
    "Tokens: Zipf words with positions, 1,000 x 16, d = 384": (words, 1e-12),
    "Tokens: dense, none repeated, 1,000 x 16, d = 384": (
        lambda: partial(RELU, tokens(1000, 16, 384)[0]),
        1e-12,
    ),
    "ReLU, float32": (lambda: partial(RELU, *tokens(1024), dtype=np.float32), 1e-5),
    "ReLU, one thread": (lambda: partial(RELU, *tokens(1024), n_jobs=1), 1e-11),
    "ReLU, N = 500": lazily(rk.AttentionKernel, 32, 501),
    "ReLU, ragged": (ragged, 1e-11),
    "ReLU NTK": lazily(lambda: RELU.ntk(), 1024),
    "Biased, uniform": lazily(lambda: rk.BiasedAttentionKernel(4.0), 512),
    "Biased, clustered": lazily(lambda: rk.BiasedAttentionKernel(4.0), 512, centre=2),
    "GELU": lazily(lambda: rk.SmoothAttentionKernel(), 1024),
    "MLP": lazily(rk.MLPKernel, 4096),
    'ReLU, `"all"`, 16 tokens': lazily(lambda: rk.AttentionKernel(query="all"), 512, 16),
    'ReLU, `"all"`, 128 tokens': lazily(lambda: rk.AttentionKernel(query="all"), 64, 128),
    'ReLU, `"all"`, d = 384': lazily(lambda: rk.AttentionKernel(query="all"), 256, 16, 384),
    'ReLU NTK, `"all"`': lazily(lambda: rk.AttentionKernel(query="all").ntk(), 512, 16),
    "`PerToken`": (per_token, 1e-11),
    "Transformer, ReLU": lazily(lambda: rk.TransformerKernel(2), 384, 16),
    "Transformer, causal NTK": lazily(lambda: rk.TransformerKernel(2, causal=True).ntk(), 256, 16),
    "Transformer, softmax": lazily(lambda: rk.TransformerKernel(2, attention="softmax"), 384, 16),
    "Attention features": (partial(features, lambda: RELU.finite(1000), 4096), 1e-11),
    "MLP features": (partial(features, lambda: rk.MLPKernel().finite(1000), 8192), 1e-11),
    "Softmax features": (
        partial(features, lambda: rk.SoftmaxAttentionKernel(width=1000), 4096),
        1e-11,
    ),
    "`predict`, one sequence at a time": (predict_one_by_one, 1e-9),
}

if __name__ == "__main__":
    set_up = cache(lambda name: JOBS[name][0]())
    for line in sys.stdin:
        name, path = json.loads(line)
        job = set_up(name)
        start = time.perf_counter()
        result, seconds = job(), time.perf_counter() - start
        np.save(path, result)
        print(seconds * getattr(job, "time_factor", 1), flush=True)

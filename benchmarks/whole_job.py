"""Time one whole job on labelled text, beside the same job in JAX and scikit-learn.

    python benchmarks/whole_job.py TREC.train.all TREC.test.all --cache build/embeddings

Both sides choose among the four kernels of examples/classify_text.py and a list of ridges by
leave-one-out on a subsample, fit all the training texts, and predict the test texts, in float64.
"""

import argparse
import runpy
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import RidgeCV

import rfkernels as rk

REAL_DATA = runpy.run_path(str(Path(__file__).with_name("real_data.py")))
EXAMPLE = REAL_DATA["EXAMPLE"]
KERNELS = EXAMPLE["KERNELS"]
RIDGES = np.logspace(-3, 3, 13)
BIN_KEYS, BIN_SEQUENCES = 1024, 128

jax.config.update("jax_enable_x64", True)


def with_rfkernels(train, targets, test, some):
    model = rk.KernelRidge(alphas=RIDGES, fit_intercept=False)
    chosen = rk.select_kernel(model, KERNELS, train[some], targets[some])
    yield
    model.set_params(kernel=chosen.kernel_, alpha=chosen.alpha_).fit(train, targets)
    yield
    yield model.predict(test)


def with_jax(train, targets, test, some):
    searches = [
        RidgeCV(RIDGES, fit_intercept=False).fit(np.linalg.cholesky(gram), targets[some])
        for gram in jax_grams(KERNELS, train[some])
    ]
    best = np.argmax([search.best_score_ for search in searches])
    yield
    model = KernelRidge(searches[best].alpha_, kernel="precomputed")
    model.fit(jax_grams([KERNELS[best]], train)[0], targets)
    yield
    yield model.predict(jax_grams([KERNELS[best]], test, train)[0])


def bins(kernels, X):
    """Pack whole sequences into arrays of one shape: little padding, and one compilation."""
    biases, variances = np.array([(each.bias, each.weight_variance) for each in kernels]).T
    start = 0
    while start < len(X):
        fitting = np.cumsum(X.lengths[start : start + BIN_SEQUENCES] - 1) <= BIN_KEYS
        part = X[start : start + fitting.sum()]
        queries, keys = part.tokens[part.offsets[:-1]], np.delete(part.tokens, part.offsets[:-1], 0)
        owners = np.repeat(np.arange(len(part)), part.lengths - 1)
        scores = (queries[owners] * keys).sum(axis=1)
        squares = np.square(queries).sum(axis=1)[owners] * np.square(keys).sum(axis=1)
        weights = np.exp(np.outer(scores, biases) + np.outer(squares, variances) / 2)
        by_key = keys, owners, weights / (part.lengths - 1)[owners, None]
        arrays = [padded(queries, BIN_SEQUENCES), *(padded(each, BIN_KEYS) for each in by_key)]
        yield slice(start, start + len(part)), arrays
        start += len(part)


def padded(array, rows):
    return jnp.asarray(np.pad(array, [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1)))


@jax.jit
def between_bins(variances, x, y):
    """The kernels share their dot products."""
    (queries, keys, owners, weights), (y_queries, y_keys, y_owners, y_weights) = x, y
    dots = keys @ y_keys.T
    both = (queries @ y_queries.T)[:, y_owners][owners] * dots
    blocks = []
    for i, variance in enumerate(variances):
        terms = weights[:, i, None] * dots * jnp.exp(variance * both)
        rows = jax.ops.segment_sum(terms, owners, BIN_SEQUENCES) * y_weights[:, i]
        blocks.append(jax.ops.segment_sum(rows.T, y_owners, BIN_SEQUENCES).T)
    return jnp.stack(blocks)


def jax_grams(kernels, X, Y=None):
    """Without `Y`, one triangle is computed."""
    variances = jnp.array([kernel.weight_variance for kernel in kernels])
    out = np.empty((len(kernels), len(X), len(X if Y is None else Y)))
    x_bins = list(bins(kernels, X))
    y_bins = x_bins if Y is None else list(bins(kernels, Y))
    for i, (rows, x) in enumerate(x_bins):
        wanted = y_bins[i:] if Y is None else y_bins
        blocks = [between_bins(variances, x, y) for _, y in wanted]  # Queued, not yet waited for.
        for (columns, _), block in zip(wanted, blocks, strict=True):
            height, width = out[0, rows, columns].shape
            out[:, rows, columns] = np.asarray(block)[:, :height, :width]
            if Y is None:
                out[:, columns, rows] = out[:, rows, columns].swapaxes(1, 2)
    return out


def timed(steps):
    """The seconds of each step, and what the last one gave."""
    marks, results = [time.perf_counter()], []
    for result in steps:
        marks.append(time.perf_counter())
        results.append(result)
    return np.diff(marks), results[-1]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--cache", type=Path, metavar="DIR", help="keep the embeddings here")
    args = parser.parse_args()

    data = REAL_DATA["trec"](args.train, args.test, args.cache)
    n = len(data.y) - data.n_test
    X = REAL_DATA["preprocessing"](1.0).fit(data.X[:n]).transform(data.X)
    X, classes = EXAMPLE["with_weak_query"](X), np.unique(data.y)
    targets, some = np.where(data.y[:n, None] == classes, 1.0, -1.0), data.split()[0]

    print("| Seconds | Select | Fit | Predict | In all | Accuracy |\n" + "| --- " * 6 + "|")
    scores = []
    for name, job in {"rfkernels": with_rfkernels, "JAX and scikit-learn": with_jax}.items():
        timed(job(X[:50], targets[:50], X[n : n + 5], np.arange(40)))  # Compiles.
        seconds, predicted = timed(job(X[:n], targets, X[n:], some))
        scores.append(predicted)
        accuracy = np.mean(classes[predicted.argmax(axis=1)] == data.y[n:])
        cells = [f"{each:.1f}" for each in (*seconds, seconds.sum())]
        print(f"| {name} | {' | '.join(cells)} | {accuracy:.1%} |", flush=True)
    print(f"\nThe scores differ by at most {np.abs(np.subtract(*scores)).max():.1e}.")


if __name__ == "__main__":
    main()

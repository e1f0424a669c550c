"""Attention kernels and simpler ones on SICK, where the label depends on a real query.

    python benchmarks/real_queries.py SICK_train.txt SICK_test_annotated.txt

Each family gets the same number of settings, spread evenly over wide ranges, and is tuned by
leave-one-out on 1,500 training pairs. Then it is fitted to them all.
"""

import argparse
import runpy
import time
import warnings
from pathlib import Path

import numpy as np
from scipy.special import softmax
from scipy.stats import qmc
from sklearn.base import clone
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.preprocessing import normalize

import rfkernels as rk

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "sentence_pairs.py"))
BUDGET, N_TUNING = 80, 1500
TASK_MADE = "RBF on features made for the task"


def between(low, high, share):
    return low * (high / low) ** share


def signed(low, high, share):
    return np.sign(share - 0.5) * between(low, high, abs(2 * share - 1))


def rbf(squared_distances, share):
    return np.exp(-between(0.03, 10, share) * squared_distances / np.median(squared_distances))


def on_features(share, *columns):
    return rbf(euclidean_distances(np.hstack(columns), squared=True), share)


def read_out(kernel, X, share, normalises):
    gram = (kernel.normalized() if normalises > 0.5 else kernel)(X)
    return rbf(gram.diagonal() + gram.diagonal()[:, None] - 2 * gram, share)


def pooled(X, sharpness=0.0):
    """The queries, and the unit softmax-weighted means of their keys."""
    queries = X.queries.tokens
    means = [softmax(sharpness * k @ q) @ k for q, k in zip(queries, X.keys, strict=True)]
    return queries, normalize(means)


def concatenated(X, u, sharpness=0.0):
    queries, means = pooled(X, sharpness)
    return on_features(u[0], queries, between(0.25, 4, u[1]) * means)


def task_made(X, u):
    q, m = pooled(X)
    cosines = np.sum(q * m, axis=1, keepdims=True)
    weighted = between(0.5, 16, u[1]) * q * m, between(0.1, 10, u[2]) * cosines
    return on_features(u[0], np.abs(q - m), *weighted)


def biased(u, sign=1):
    return rk.BiasedAttentionKernel(sign * signed(1, 32, u[0]), offset=between(0.25, 4, u[1]))


# Each gives a Gram matrix, from the pairs and a point of the unit cube.
FAMILIES = {
    "RBF set kernel": lambda X, u: rk.SetKernel(between(0.1, 20, u[0]))(X),
    "RBF on [query, mean key]": concatenated,
    "RBF on [query, softmax-pooled key]": lambda X, u: concatenated(X, u, signed(0.5, 32, u[2])),
    "Unbiased attention": lambda X, u: rk.AttentionKernel(offset=between(0.1, 8, u[0]))(X),
    "Biased attention": lambda X, u: biased(u)(X),
    "Biased attention, with a readout": lambda X, u: read_out(biased(u), X, u[2], u[3]),
    "Two opposite biases, with a readout": lambda X, u: read_out(
        biased(u) + biased(u, -1), X, u[2], u[3]
    ),
    TASK_MADE: task_made,
}


def tuned_predictions(family, X, tasks, n_tuning, budget):
    """For each task, the predictions for the rows of X that follow its training rows."""
    points, errors = qmc.Halton(4, seed=0).random(budget), []
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # Of poor settings.
        for point in points:
            gram = family(X[:n_tuning], point)
            errors.append([clone(model).fit(gram, y[:n_tuning]).loo_error_ for model, y in tasks])
    for (model, y), point in zip(tasks, points[np.argmin(errors, axis=0)], strict=True):
        gram, n = family(X, point), len(y)
        yield clone(model).fit(gram[:n, :n], y).predict(gram[n:, :n])


def mean_and_error(samples, digits, sign=""):
    error = samples.std(ddof=1) / len(samples) ** 0.5
    return f"{samples.mean():{sign}.{digits}f} ± {error:.{digits}f}"


def compare(train, test, n_tuning, budget):
    both = rk.CrossSequences([*train.X.queries, *test.X.queries], [*train.X.keys, *test.X.keys])
    tasks = [
        (rk.KernelRidge("precomputed"), train.relatedness),
        (rk.KernelRidgeClassifier("precomputed"), train.entailment),
    ]
    predictions = {
        name: list(tuned_predictions(family, both, tasks, n_tuning, budget))
        for name, family in FAMILIES.items()
    }
    predictions['`"auto"`'] = []
    for model, y in tasks:
        start = time.perf_counter()
        best = rk.select_kernel(model, "auto", train.X, y)
        seconds = time.perf_counter() - start
        print(f"{len(best.candidates_)} kernels in {seconds:.0f} s: {best.kernel_!r}")
        predictions['`"auto"`'].append(best.predict(test.X))

    scores = {
        name: ((related - test.relatedness) ** 2, 100.0 * (judged == test.entailment))
        for name, (related, judged) in predictions.items()
    }
    print("\n| Kernel | Relatedness, squared error | Difference | Entailment, % | Difference |")
    print("| --- " * 5 + "|")
    for name, own in scores.items():
        cells = [name]
        for samples, reference, digits in zip(own, scores[TASK_MADE], (3, 1), strict=True):
            paired = "" if name == TASK_MADE else mean_and_error(samples - reference, digits, "+")
            cells += [mean_and_error(samples, digits), paired]
        print(f"| {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("train")
    parser.add_argument("test")
    args = parser.parse_args()
    compare(*EXAMPLE["load"](args.train, args.test, 2000), N_TUNING, BUDGET)


if __name__ == "__main__":
    main()

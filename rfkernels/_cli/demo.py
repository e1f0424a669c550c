"""Classify handwritten digits with seven kernels, and watch finite layers approach theirs."""

import os
import time
from typing import Any

import numpy as np
from sklearn.datasets import load_digits
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import train_test_split

import rfkernels as rk
from rfkernels._base.checks import FloatArray, IntArray, require
from rfkernels._io.files import atomic_write
from rfkernels._kernels.base import Kernel
from rfkernels._kernels.sampling.convergence import Convergence
from rfkernels._runtime.threads import run_tasks, thread_count

_WIDTHS = (4, 16, 64, 256, 1024)
_IMAGES_COMPARED = 50
# Digits are so alike that one seed's errors all move together, and say little about the trend.
_SEEDS = 16


def run(plot_path: str | os.PathLike[str]) -> None:
    """Print both tables and, if Matplotlib is installed, plot the second."""
    layers: dict[str, Kernel] = {
        "attention": rk.AttentionKernel(),
        "biased attention": rk.BiasedAttentionKernel(),
        # At the default variance, exp features are too heavy-tailed for these widths.
        "exp attention": rk.ExpAttentionKernel(weight_variance=0.1),
        "attention NTK": rk.AttentionKernel().ntk(),
        "MLP": rk.MLPKernel(),
    }
    kernels = layers | {"transformer": rk.TransformerKernel(depth=2), "set kernel": rk.SetKernel()}
    X, y = rk.datasets.digit_sequences()
    print(
        f"{len(X):,} handwritten digits, each {X.shape[1]} patch tokens of dimension {X.shape[2]}."
    )
    print("Compiling the loops, which later runs reuse", end="", flush=True)
    for kernel in kernels.values():
        kernel(X[:2])
        print(".", end="", flush=True)
    print()

    _compare_accuracy(kernels, X, y)
    results = _compare_widths(layers, X[:_IMAGES_COMPARED])
    _save_plot(results, plot_path)


def _compare_accuracy(kernels: dict[str, Kernel], X: FloatArray, y: IntArray) -> None:
    train, test = train_test_split(np.arange(len(y)), test_size=1 / 3, stratify=y, random_state=0)
    print(f"\nKernel ridge regression, fitted to {len(train):,} and tested on {len(test)}:")
    print(f"{'kernel':<18}{'accuracy ± s.e.':>17}{'seconds':>10}")

    def report(name: str, model: Any, known: FloatArray, unknown: FloatArray, start: float) -> None:
        correct = model.fit(known, y[train]).predict(unknown) == y[test]
        accuracy = f"{correct.mean():.1%} ± {correct.std() / len(test) ** 0.5:.1%}"
        print(f"{name:<18}{accuracy:>17}{time.perf_counter() - start:>10.2f}", flush=True)

    for name, kernel in kernels.items():
        report(name, rk.KernelRidgeClassifier(kernel), X[train], X[test], time.perf_counter())

    pixels, start = load_digits().data, time.perf_counter()
    gamma = 1 / (pixels.shape[1] * pixels[train].var())  # The default of scikit-learn's SVC.
    gram = rbf_kernel(pixels, pixels[train], gamma=gamma)
    report("RBF on pixels", rk.KernelRidgeClassifier("precomputed"), gram[train], gram[test], start)


def _compare_widths(kernels: dict[str, Kernel], X: FloatArray) -> dict[str, Convergence]:
    print(f"\nRelative error of the Gram matrix of {len(X)} digits with M random heads")
    print(f"(root mean square over {_SEEDS} seeds; in theory the log-log slope is -0.5):")
    print(f"{'kernel':<18}" + "".join(f"{f'M={width}':>9}" for width in _WIDTHS) + f"{'slope':>8}")
    runs = {}

    def measure(seed: int) -> None:
        for name, kernel in kernels.items():  # In this order, the kernels share a seed's draws.
            runs[name, seed] = rk.convergence(kernel, X, _WIDTHS, seed=seed)

    # The matrices are too small for BLAS to gain from threads, so the seeds share the cores.
    run_tasks(measure, range(_SEEDS), thread_count(None))
    results = {name: _mean([runs[name, seed] for seed in range(_SEEDS)]) for name in kernels}
    for name, result in results.items():
        errors = "".join(f"{error:>9.4f}" for error in result.errors)
        print(f"{name:<18}{errors}{result.slope:>8.2f}", flush=True)
    return results


def _mean(runs: list[Convergence]) -> Convergence:
    squares = np.square([(each.errors, each.expected_errors) for each in runs])
    errors, expected_errors = np.sqrt(squares.mean(axis=0))
    return Convergence(runs[0].widths, errors, expected_errors)


def _save_plot(results: dict[str, Convergence], path: str | os.PathLike[str]) -> None:
    try:
        figures = require("matplotlib.figure", "plot")
    except ImportError as error:
        print(f"\nNo plot was saved. {error}")
        return
    figure = figures.Figure(layout="constrained")  # Unlike pyplot, this needs no display.
    ax = figure.subplots()
    for name, result in results.items():
        rk.plot.convergence(result, label=name, ax=ax)
    with atomic_write(path) as file:
        figure.savefig(file, format=os.path.splitext(path)[1].removeprefix(".") or "png")
    print(f"\nSaved the plot to {os.fspath(path)}")

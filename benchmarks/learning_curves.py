"""Predicted test error against trained models, on the paper's three main targets.

    python benchmarks/learning_curves.py [--kernel exp] [--tiny]
    python benchmarks/learning_curves.py --cost

The first form exits with an error if a prediction is more than 15% from the mean of the runs. The
second measures the time and memory that the calculator takes on two hard targets.
"""

import argparse
import math
import sys
import time
import tracemalloc

import numpy as np

import rfkernels as rk

ALPHA = 1e-6
ALLOWED_GAP = 0.15


def moment(power: int, d: int) -> float:
    """E[t^power] for an even power of one coordinate of a uniform unit vector."""
    return math.prod((k + 1) / (k + d) for k in range(0, power, 2))


def main_targets(d: int, n_keys: int) -> dict[str, tuple[rk.targets.Target, float, float]]:
    """Each target with its population mean and variance, worked out apart from the library."""
    beta = np.eye(d)[0]

    def key_power(p: int) -> tuple[rk.targets.Target, float, float]:
        variance = (moment(2 * p, d) - moment(p, d) ** 2) / n_keys
        return rk.targets.key_power(beta, p), moment(p, d), variance

    # Given the query, F has mean E[t^4] <beta, x_0>, which averaging over keys does not shrink.
    shared = moment(4, d) ** 2 / d
    variance = shared + (moment(6, d) / d - shared) / n_keys
    return {
        "f_1,2": key_power(2),
        "f_1,4": key_power(4),
        "f_2,3": (rk.targets.correlation_power(3, beta=beta), 0.0, variance),
    }


def compare(kernel, d: int, n_keys: int, sizes: list[int], runs: int, n_test: int) -> float:
    """Print the table, and return the largest relative gap."""
    cases = main_targets(d, n_keys)
    trained = np.empty((runs, len(sizes), len(cases)))
    for run in range(runs):
        X = rk.datasets.sphere_sequences(n_test + max(sizes), n_keys, d, seed=run)
        y = np.column_stack([(f(X) - mean) / math.sqrt(var) for f, mean, var in cases.values()])
        X_test, X_train, y_test, y_train = X[:n_test], X[n_test:], y[:n_test], y[n_test:]
        gram, cross = kernel(X_train), kernel(X_test, X_train)
        for i, n in enumerate(sizes):
            model = rk.KernelRidge("precomputed", alpha=ALPHA, fit_intercept=False)
            predictions = model.fit(gram[:n, :n], y_train[:n]).predict(cross[:, :n])
            trained[run, i] = np.mean((predictions - y_test) ** 2, axis=0)

    means, errors = trained.mean(axis=0), trained.std(axis=0, ddof=1) / math.sqrt(runs)
    print(f"{kernel!r}, d={d}, N={n_keys}, alpha={ALPHA}, {runs} runs, {n_test} test points\n")
    print("| Target | n | Predicted | Trained | Gap |\n| --- | --- | --- | --- | --- |")
    gaps = []
    for j, (name, (f, _, _)) in enumerate(cases.items()):
        curve = rk.predict_test_error(
            f, kernel, sizes, n_keys=n_keys, alpha=ALPHA, standardize=True
        )
        for n, predicted, mean, error in zip(sizes, curve, means[:, j], errors[:, j], strict=True):
            gaps.append(predicted / mean - 1)
            print(
                f"| {name} | {n} | {predicted:.4f} | {mean:.4f} ± {error:.4f} | {gaps[-1]:+.1%} |"
            )
    return max(map(abs, gaps))


def report_cost(d: int) -> None:
    S = np.random.default_rng(0).normal(size=(d, d)) / math.sqrt(d)
    cases = {
        f"degree (3, 4), random S, d={d}": rk.targets.correlation_power(3, beta=np.eye(d)[0], S=S),
        "degree (10, 11), d=1000": rk.targets.correlation_power(10, beta=np.eye(1, 1000)[0]),
    }
    rkhs_norm, kernel = rk.rkhs_norm, rk.AttentionKernel()  # Imported before the clock starts.
    for name, f in cases.items():
        start = time.perf_counter()
        norm = rkhs_norm(f, kernel)
        seconds = time.perf_counter() - start
        tracemalloc.start()
        rkhs_norm(f, kernel)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"rkhs_norm, {name}: {norm:.6g} in {seconds:.3f} s, allocating {peak / 1e6:.1f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kernel", choices=["attention", "exp"], default="attention")
    parser.add_argument("--cost", action="store_true", help="time the calculator instead")
    parser.add_argument("--tiny", action="store_true", help="run both parts in seconds, unjudged")
    args = parser.parse_args()
    kernel = rk.ExpAttentionKernel() if args.kernel == "exp" else rk.AttentionKernel()
    if args.tiny:
        print(f"\nLargest gap: {compare(kernel, 8, 3, [32, 64], runs=2, n_test=100):.1%}")
        report_cost(4)
    elif args.cost:
        report_cost(16)
    else:
        gap = compare(kernel, 16, 16, [256, 512, 1024, 2048], runs=5, n_test=2000)
        print(f"\nLargest gap: {gap:.1%} (allowed: {ALLOWED_GAP:.0%})")
        sys.exit(0 if gap <= ALLOWED_GAP else 1)


if __name__ == "__main__":
    main()

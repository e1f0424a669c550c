"""Where predicted learning curves hold, against the mean of trained runs. Prints Markdown.

python benchmarks/curve_accuracy.py [--tiny]
"""

import argparse
import itertools

import numpy as np
from scipy import linalg
from sklearn.datasets import load_digits

import rfkernels as rk
from rfkernels.datasets import sphere_sequences

ATTENTION = rk.AttentionKernel()
N_TEST = 1000


def targets_at(d):
    beta = np.eye(d)[0]
    return rk.targets.key_power(beta, 2), rk.targets.correlation_power(3, beta=beta)


def held_out_errors(K, y, sizes, alpha):
    """Train on the first rows, and test on the last. K has columns for the training rows alone."""
    errors = []
    for n in sizes:
        coefficients = linalg.solve(K[:n, :n] + alpha * np.eye(n), y[:n])
        misses = K[-N_TEST:, :n] @ coefficients - y[-N_TEST:]
        errors.append(np.mean(misses**2, axis=0))
    return np.array(errors)


def span(ratios):
    return f"{np.min(ratios):.2f} to {np.max(ratios):.2f}"


def from_the_spectrum(dimensions, sizes, runs, alphas=(1e-6, 1e-3, 1e-1)):
    print("| d |", " | ".join(f"α = {alpha:g}" for alpha in alphas), "|\n" + "| --- " * 4 + "|")
    for d in dimensions:
        ratios, targets = {alpha: [] for alpha in alphas}, targets_at(d)
        for kernel, n_keys in itertools.product((ATTENTION, ATTENTION.ntk()), (1, 4)):
            trained = dict.fromkeys(alphas, 0)
            for run in range(runs):
                X = sphere_sequences(max(sizes) + N_TEST, n_keys, d, seed=run)
                K = kernel(X, X[: max(sizes)], progress=False)
                y = np.column_stack([f(X) for f in targets])
                for alpha in alphas:
                    trained[alpha] += held_out_errors(K, y, sizes, alpha) / runs
            for alpha, (j, f) in itertools.product(alphas, enumerate(targets)):
                predicted = rk.predict_test_error(f, kernel, sizes, n_keys=n_keys, alpha=alpha)
                ratios[alpha].append(trained[alpha][:, j] / predicted)
        print(f"| {d} |", " | ".join(map(span, ratios.values())), "|", flush=True)


def the_cause(n, runs, max_degree, alpha=1e-6):
    """The same spectrum with Gaussian features, and where on the sphere the error lies."""
    f = targets_at(2)[0]
    predicted = rk.predict_test_error(f, ATTENTION, n, n_keys=1, alpha=alpha)
    spectrum = rk.spectrum(ATTENTION, d=2, n_keys=1, max_degree=max_degree)
    counts = spectrum.multiplicities.astype(int)
    values, degrees = spectrum.eigenvalues.repeat(counts), spectrum.degrees.repeat(counts, axis=0)
    target = np.zeros(len(values))  # cos² t = 1/2 + cos(2t) / 2.
    for pair, energy in {(0, 0): 1 / 4, (0, 2): 1 / 8}.items():
        target[(degrees == pair).all(axis=1).argmax()] = energy**0.5
    ridge = (alpha + spectrum.trace - values.sum()) * np.eye(n)

    gaussian, real, in_gaps = [], [], []
    for run in range(runs):
        Z = np.random.default_rng(run).normal(size=(n, len(values)))
        fitted = values * (linalg.solve((Z * values) @ Z.T + ridge, Z @ target) @ Z)
        gaussian.append(np.sum((fitted - target) ** 2))
        X = sphere_sequences(n + N_TEST, 1, 2, seed=run)
        model = rk.KernelRidge(ATTENTION, alpha=alpha, fit_intercept=False).fit(X[:n], f(X[:n]))
        predictions, spread = model.predict(X[n:], return_std=True)
        squares = (predictions - f(X[n:]))[np.argsort(spread)] ** 2
        real.append(squares.mean())
        in_gaps.append(squares[-N_TEST // 10 :].sum() / N_TEST)
    print(
        f"\nAt d = 2, one key and n = {n}, trained over predicted is "
        f"{np.mean(real) / predicted:.2f}, and with Gaussian features "
        f"{np.mean(gaussian) / predicted:.2f}. The tenth of the test "
        f"points with the most posterior variance has {np.mean(in_gaps) / np.mean(real):.0%} of "
        "the error.\n"
    )


def from_a_sample(m, sizes, runs, alpha=1e-3):
    """On the sphere each run has new data. The digits' runs are subsets of the sample."""
    f, rng = sum(targets_at(8)), np.random.default_rng(0)
    images, digits = load_digits(return_X_y=True)
    rows = rk.preprocessing.UnitTokens().fit_transform(images.reshape(-1, 8, 8))
    print("| Kernel | Sphere | Digits |\n" + "| --- " * 3 + "|")
    for kernel in (
        rk.BiasedAttentionKernel(1),
        rk.BiasedAttentionKernel(4),
        rk.TransformerKernel(2),
    ):
        X, y = sphere_sequences(m, 4, 8, seed=runs), np.where(digits % 2, 1.0, -1.0)
        K, on_sphere, on_digits = kernel(rows, progress=False), 0, 0
        for run in range(runs):
            new, order = (
                sphere_sequences(max(sizes) + N_TEST, 4, 8, seed=run),
                rng.permutation(len(y)),
            )
            cross = kernel(new, new[: max(sizes)], progress=False)
            on_sphere += held_out_errors(cross, f(new), sizes, alpha) / runs
            on_digits += held_out_errors(K[order][:, order], y[order], sizes, alpha) / runs
        ratios = (
            on_sphere / rk.empirical_learning_curve(kernel, X, f(X), sizes, alpha=alpha),
            on_digits / rk.empirical_learning_curve("precomputed", K, y, sizes, alpha=alpha),
        )
        print(f"| `{kernel!r}` |", " | ".join(map(span, ratios)), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="run every part in seconds")
    if parser.parse_args().tiny:
        from_the_spectrum([8], [16], runs=1)
        the_cause(16, runs=1, max_degree=8)
        from_a_sample(100, [10], runs=1)
    else:
        from_the_spectrum([2, 3, 4, 6, 8, 16], [16, 64, 256], runs=100)
        the_cause(64, runs=100, max_degree=60)
        from_a_sample(1800, [20, 45, 90, 180], runs=100)


if __name__ == "__main__":
    main()

"""Where predicted learning curves hold and where they are refused, against trained runs.

python benchmarks/curve_accuracy.py [--tiny]
"""

import argparse
import itertools
from typing import NamedTuple

import numpy as np
from scipy import interpolate, linalg, special

import rfkernels as rk
from rfkernels._theory import learning_curves
from rfkernels.datasets import sphere_sequences

RELU, EXP = rk.AttentionKernel(), rk.ExpAttentionKernel()
ALPHAS, SIZES = (1e-10, 1e-6, 1e-4, 1e-3, 1e-2, 0.1, 1.0), (16, 32, 64, 128, 256, 512)
NOISE_SHARES = (0, 0.1)  # Of the target's mean square.
ENDLESS = 10**12  # With this many keys, only the query matters.


class Setting(NamedTuple):
    kernel: object
    d: int
    n_keys: int
    n_train: int
    n_test: int
    seeds: range
    most_subsets: int  # Of one seed's training samples, for each size.

    @property
    def sizes(self):
        return [n for n in SIZES if n <= self.n_train]


def settings():
    kernels = RELU, RELU.ntk(), EXP, EXP.ntk()
    for d, kernel, n_keys in itertools.product((2, 3, 4, 6, 8), kernels, (1, 2, 4)):
        if kernel is not kernels[-1] or n_keys != 2:
            yield Setting(kernel, d, n_keys, 512, 500, range(32 if d < 5 else 12), 6)
    for kernel in (RELU, EXP):
        yield Setting(kernel, 5, 1, 256, 400, range(100, 130), 4)
        yield from (Setting(kernel, d, 64, 64, 200, range(100, 110), 4) for d in range(2, 5))
        for d in (2, 3, 4, 5, 6, 8):
            yield Setting(kernel, d, 16, 128, 400, range(100, 120), 4)
            yield Setting(kernel, d, ENDLESS, 128, 400, range(100, 124), 4)


def targets_of(setting):
    beta, targets = np.eye(setting.d)[0], rk.targets
    if setting.n_keys == ENDLESS:
        return [targets.query_power(beta, 1)]
    return [
        targets.key_power(beta, 2),
        targets.correlation_power(3, beta=beta),
        targets.query_power(beta, 1),
        targets.key_series(beta, targets.exp),
        targets.correlation_power(1, d=setting.d),
    ]


def averaged_over_keys(kernel, d):
    """The kernel's limit for many keys, which is a function of the angle between the queries."""
    spectrum = rk.spectrum(kernel, d=d, n_keys=1, max_degree=200 if d < 4 else 60)
    kept, angles, half = spectrum.degrees[:, 1] == 0, np.linspace(0, np.pi, 2001), (d - 3) / 2
    zonal = special.eval_jacobi(spectrum.degrees[kept, :1], half, half, np.cos(angles))
    values = (spectrum.eigenvalues * spectrum.multiplicities)[kept] @ (zonal / zonal[:, :1])
    spline = interpolate.CubicSpline(angles, values)
    return lambda X, Y, progress: spline(np.arccos(np.clip(X[:, 0] @ Y[:, 0].T, -1, 1)))


def trained(setting):
    """By size and ridge: each target's mean test error, and last what unit label noise adds."""
    kernel, d, n_keys, m, n_test, seeds, most_subsets = setting
    if n_keys == ENDLESS:
        kernel, n_keys = averaged_over_keys(kernel, d), 1
    errors = {key: [] for key in itertools.product(setting.sizes, ALPHAS)}
    for seed in seeds:
        X = sphere_sequences(m + n_test, n_keys, d, seed=seed)
        K = kernel(X, X[:m], progress=False)
        y = np.column_stack([f(X) for f in targets_of(setting)])
        for n in setting.sizes:
            for rows in [slice(start, start + n) for start in range(0, m, n)][:most_subsets]:
                values, vectors = linalg.eigh(K[rows, rows], driver="evd")
                cross, labels = K[m:, rows] @ vectors, vectors.T @ y[rows]
                for alpha in ALPHAS:
                    weights = cross / (values + alpha)
                    biases = np.mean((weights @ labels - y[m:]) ** 2, axis=0)
                    errors[n, alpha].append([*biases, np.sum(weights**2) / n_test])
    return {key: np.mean(each, axis=0) for key, each in errors.items()}


def compare(setting):
    """Yield d, the number of keys, the trained error over the formula's, and if that is refused."""
    errors, (kernel, d, n_keys) = trained(setting), setting[:3]
    for j, f in enumerate(targets_of(setting)):
        # The public function would hide the values that it refuses.
        curves = learning_curves._Curves(f, kernel, n_keys, False, "compare")
        mean_square = curves.of(1e30, 0)(1).error
        for (n, alpha), share in itertools.product(errors, NOISE_SHARES):
            if n_keys < ENDLESS or alpha >= 1e-6:  # Below that, the spline's error would show.
                noise, measured = share * mean_square, errors[n, alpha]
                predicted = curves.of(alpha, noise)(n)
                ratio = (measured[j] + noise * (1 + measured[-1])) / predicted.error
                yield d, n_keys, ratio, predicted.has_gaps


def report(chosen):
    learning_curves._UNLEARNED = 1e-3  # Three digits suffice, and take far fewer harmonics.
    d, n_keys, ratios, refused = np.array([row for each in chosen for row in compare(each)]).T
    refused, is_right = refused > 0, (ratios >= 3 / 4) & (ratios <= 4 / 3)
    groups = {f"d = {each:g}": (d == each) & (n_keys < ENDLESS) for each in np.unique(d)}
    groups["Endless keys"] = n_keys == ENDLESS
    print("| Cases | Count | Ratio if given | Largest ratio | Refused | Refused, though right |")
    print("| --- " * 6 + "|")
    for name, rows in (groups | {"All": d > 0}).items():
        given = ratios[rows & ~refused]
        print(
            f"| {name} | {rows.sum():,} | {given.min():.2f} to {given.max():.2f} | "
            f"{ratios[rows].max():.3g} | {refused[rows].mean():.0%} | "
            f"{(refused & is_right)[rows].mean():.0%} |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="run every part in seconds")
    tiny = [Setting(RELU, 8, n_keys, 16, 50, range(1), 1) for n_keys in (1, ENDLESS)]
    report(tiny if parser.parse_args().tiny else settings())


if __name__ == "__main__":
    main()

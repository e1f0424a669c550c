"""Measure the learning curves of Figures 2 to 5 (the paper's sections 5 and D)."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import rfkernels as rk

from .nested_ridge import ridge_errors
from .scales import Scale
from .table import Row, Table

# Each panel as (target, d, n_keys). Those of one shape share data, Gram matrices and factors.
FIGURES = {
    2: [("f1_2", 16, 16), ("f1_4", 16, 16), ("f2_3", 16, 16)],
    3: [("f3_2", 16, 4), ("f3_2", 16, 8), ("f3_2", 16, 16)],
    4: [("f2_3", 8, 16), ("f2_3", 16, 16), ("f2_3", 32, 16)],
    5: [("f4_0", 16, 16), ("f4_2", 16, 16), ("f4_8", 16, 16)],
}
PANELS = list(dict.fromkeys(panel for panels in FIGURES.values() for panel in panels))
KERNELS = {
    "RFA": rk.AttentionKernel,
    "BRFA": partial(rk.BiasedAttentionKernel, 4.0),
    "RFMLP": rk.MLPKernel,
}
MODELS = [*KERNELS, *(f"exact {name}" for name in KERNELS)]
PREDICTED = "predicted RFA"
# Figure 2 has these too. Softmax has no closed form, so its tangent kernel is sampled as well.
SOFTMAX = {
    "softmax": rk.SoftmaxAttentionKernel,
    "biased softmax": partial(rk.SoftmaxAttentionKernel, 4.0),
}
ADDED = [*SOFTMAX, *(f"NTK {name}" for name in (*KERNELS, "softmax"))]


def measure(table: Table, scale: Scale) -> None:
    for repeat in range(scale.repeats):
        for d, n_keys in dict.fromkeys(panel[1:] for panel in PANELS):
            for model in [*MODELS, PREDICTED, *(ADDED if (d, n_keys) == FIGURES[2][0][1:] else ())]:
                job = partial(predict if model == PREDICTED else train, scale)
                table.fill(job, repeat=repeat, d=d, n_keys=n_keys, model=model)


def draw_targets(repeat: int, d: int, n_keys: int) -> dict:
    """The targets (20), (21), (79) and (80) of the panels with this shape, by name."""
    rng = np.random.default_rng([repeat, d])
    beta = rng.standard_normal(d)
    beta /= np.linalg.norm(beta)
    Z = rng.standard_normal((d, d)) / np.sqrt(d)
    targets = {
        "f1_2": rk.targets.key_power(beta, 2),
        "f1_4": rk.targets.key_power(beta, 4),
        "f2_3": rk.targets.correlation_power(3, beta=beta),
        "f3_2": rk.targets.query_power(beta, 2),
    }
    for gamma in (0, 2, 8):
        targets[f"f4_{gamma}"] = rk.targets.correlation_power(3, beta=beta, S=Z + gamma * np.eye(d))
    return {name: f for name, f in targets.items() if (name, d, n_keys) in PANELS}


def draw_sample(scale: Scale, repeat: int, d: int, n_keys: int) -> tuple[np.ndarray, np.ndarray]:
    """Training then test sequences, and their standardised labels: one column a target."""
    X = rk.datasets.sphere_sequences(max(scale.sizes) + scale.n_test, n_keys, d, seed=repeat)
    labels = np.column_stack([f(X) for f in draw_targets(repeat, d, n_keys).values()])
    return X, (labels - labels.mean(axis=0)) / labels.std(axis=0)


def gram_matrix(model: str, X: np.ndarray, width: int, seed: int, dtype: type) -> np.ndarray:
    name = model.removeprefix("exact ").removeprefix("NTK ")
    kernel = SOFTMAX[name](width=width, seed=seed) if name in SOFTMAX else KERNELS[name]()
    if model.startswith("NTK"):
        return kernel.ntk()(X, dtype=dtype, progress=False)
    if model.startswith("exact"):
        return kernel(X, dtype=dtype, progress=False)
    if model == "RFMLP":
        width *= X.shape[2] + 1  # As many parameters as the attention models.
    features = kernel.finite(width, seed=seed).features(X).astype(dtype, copy=False)
    return features @ features.T


def train(
    scale: Scale, repeat: int, d: int, n_keys: int, model: str, dtype: type = np.float32
) -> Iterator[Row]:
    """Fit one model for every target, size and ridge, and report two choices of the ridge."""
    X, labels = draw_sample(scale, repeat, d, n_keys)
    gram = gram_matrix(model, X, scale.width, repeat, dtype)
    ridges = np.r_[scale.ridges, np.inf]  # An infinite ridge predicts zero.
    alphas = ridges * gram.diagonal().mean(dtype=float)
    errors = np.array([ridge_errors(gram, labels, scale.sizes, alpha) for alpha in alphas])
    for column, target in enumerate(draw_targets(repeat, d, n_keys)):
        for row, n in enumerate(scale.sizes):
            test, leave_one_out = errors[:, :, row, column].T
            best, chosen = test.argmin(), leave_one_out.argmin()
            yield {
                "target": target,
                "n": n,
                "ridge": ridges[best],
                "error": test[best],
                "loo_ridge": ridges[chosen],
                "loo_ridge_error": test[chosen],
            }


def predict(scale: Scale, repeat: int, d: int, n_keys: int, model: str) -> Iterator[Row]:
    """The exact RFA kernel's error from its spectrum, at the best of the same ridges."""
    kernel = KERNELS[model.removeprefix("predicted ")]()
    ridges = np.r_[scale.ridges, np.inf]
    diagonal = kernel.diag(draw_sample(scale, repeat, d, n_keys)[0]).mean()
    for target, f in draw_targets(repeat, d, n_keys).items():
        settings = {"n_keys": n_keys, "standardize": True}
        errors = [
            rk.predict_test_error(f, kernel, scale.sizes, alpha=ridge * diagonal, **settings)
            for ridge in scale.ridges
        ]
        errors.append(np.ones(len(scale.sizes)))  # Predicting zero for standardised labels.
        for n, by_ridge in zip(scale.sizes, np.transpose(errors), strict=True):
            best = by_ridge.argmin()
            yield {"target": target, "n": n, "ridge": ridges[best], "error": by_ridge[best]}

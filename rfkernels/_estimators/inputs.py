"""Check what the estimators are given, in the words that scikit-learn's users expect."""

import copy
from numbers import Integral
from typing import Any

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import check_array, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d, validate_data

from rfkernels._base.checks import (
    FloatArray,
    IntArray,
    first_non_finite,
    holds_objects,
    is_missing,
    is_table,
    numeric_array,
    real_array,
    spell,
    unwrap,
)
from rfkernels._base.parts import row_parts
from rfkernels._base.samples import PerToken, Samples, by_rows, sequences_of
from rfkernels._base.sequences import remember_columns
from rfkernels._kernels.activations.relu import AttentionKernel
from rfkernels._kernels.base import Kernel, check_kernel, read, takes_tables

_LARGEST_VALUE = 1e100  # Solvers square and sum targets and weights.


def own_kernel(kernel: object, accepted: str = "an rfkernels kernel or None") -> Kernel:
    """A copy of `kernel` that later changes to the original cannot reach."""
    return AttentionKernel() if kernel is None else copy.deepcopy(check_kernel(kernel, accepted))


def read_samples(estimator: Any, kernel: Kernel, X: object, *, reset: bool) -> Samples:
    """Read X. With `reset` it is training data, and sets `n_features_in_` to d."""
    X = unwrap(X)
    if as_table := takes_tables(kernel) and not isinstance(X, PerToken) and is_table(X):
        X = read_table(estimator, X, reset=reset)
    samples = read(kernel, X)
    if reset:
        if not as_table:
            remember_columns(estimator, sequences_of(samples))
        if len(samples) == 0:
            raise ValueError("X holds no sequences, so there is nothing to fit.")
        estimator.n_features_in_ = samples.shape[-1]
    return samples


def read_table(estimator: Any, X: Any, *, reset: bool) -> NDArray[Any]:
    """Read a 2-D array. One of floats is not copied, so it may be a large memory map."""
    if np.ma.is_masked(X):
        raise ValueError("X has masked entries, which would be read as data.")
    X = unwrap(X)
    X = list(X) if holds_objects(X) else X
    table = check_array(X, ensure_all_finite=False, ensure_min_samples=int(reset), input_name="X")
    table = numeric_array(table, "X")
    for part in row_parts(*table.shape):
        if (position := first_non_finite(table[part])) is not None:
            i, j = part.start + position[0], position[1]
            raise ValueError(f"X[{i}, {j}] is {spell(table[i, j])}; every value must be finite.")
    validate_data(estimator, X, reset=reset, skip_check_array=True)
    return table if table.dtype.kind == "f" else table.astype(np.float64)


def require_y(estimator: object, y: object) -> None:
    if y is None:
        name = type(estimator).__name__
        raise ValueError(f"{name} requires y to be passed, but the target y is None.")


def read_targets(y: object, n: int) -> FloatArray:
    targets = real_array(y, "y")
    if targets.ndim not in (1, 2) or 0 in targets.shape[1:]:
        raise ValueError(f"y must have shape (n,) or (n, targets), got {targets.shape}.")
    _check_length(targets, n)
    return _moderate(targets, "y")


def read_labels(y: object, n: int) -> NDArray[Any]:
    labels = whole_labels(y, "y")
    if labels.ndim == 0 or labels.shape[1:] not in ((), (1,)):
        raise ValueError(f"y must hold one label a sample, but has shape {labels.shape}.")
    labels = np.asarray(column_or_1d(labels, warn=True))
    _check_length(labels, n)
    if labels.dtype == object and all(isinstance(label, Integral) for label in labels):
        labels = np.array(labels.tolist())  # As from a column of lists that was exploded.
    if labels.dtype.kind == "f":
        real_array(labels, "y")
    check_classification_targets(labels)
    return labels


def read_groups(groups: object, weights: FloatArray, *, choosing: bool) -> IntArray | None:
    """Number the groups from 0."""
    if groups is None:
        return None
    names = whole_labels(groups, "groups")
    if names.shape not in (weights.shape, (*weights.shape, 1)):
        raise ValueError(f"groups must have shape {weights.shape}, got {names.shape}.")
    if isinstance(groups, list | tuple):  # NumPy rounds 64-bit hashes of both signs to floats.
        names = np.array(groups, dtype=object)
    numbers: dict[object, int] = {}
    labels = np.array([numbers.setdefault(name, len(numbers)) for name in names.ravel().tolist()])
    if choosing and np.ptp(labels[weights > 0]) == 0:
        raise ValueError("groups has 1 group, which cannot choose alpha. Pass a number as alpha.")
    return labels


def whole_labels(labels: Any, name: str) -> NDArray[Any]:
    """Labels as an array, none of which is missing."""
    array = np.asarray(unwrap(labels))
    # Among text, NumPy would spell a NaN out.
    items = np.asarray(labels, dtype=object) if array.dtype.kind in "SU" else array
    if items.dtype == object:
        missing = np.array([is_missing(item) for item in items.flat], dtype=bool)
    else:
        missing = items != items
    if (missing := np.ravel(missing) | np.ravel(np.ma.getmask(labels))).any():
        raise ValueError(
            f"{name}[{missing.argmax()}] is NaN or missing. Drop the samples that have no label."
        )
    return array


def read_weights(sample_weight: object, n: int) -> FloatArray:
    if sample_weight is None:
        return np.ones(n)
    weights = real_array(sample_weight, "sample_weight")
    if weights.shape not in ((), (n,)):
        raise ValueError(f"sample_weight must have shape ({n},), got {weights.shape}.")
    weights = np.broadcast_to(weights, n).copy()
    if weights.min() < 0:
        raise ValueError(f"sample_weight[{weights.argmin()}] is negative: {weights.min()}.")
    if not weights.any():
        raise ValueError("sample_weight is zero everywhere; at least one weight must be positive.")
    if weights.max() < np.finfo(float).tiny:
        raise ValueError("sample_weight is so small everywhere that it underflows. Rescale it.")
    return _moderate(weights, "sample_weight")


def read_alpha(alpha: object, n_targets: int) -> FloatArray | None:
    """One ridge for each target, or None for "auto"."""
    if isinstance(alpha, str | bool) or alpha is None:
        if alpha != "auto":
            raise ValueError(f"alpha must be 'auto', a number or one a target, got {alpha!r}.")
        return None
    values = _ridges(alpha, "alpha")
    if values.shape not in ((), (1,), (n_targets,)):
        raise ValueError(
            f"alpha must be one number, or one for each of the {n_targets} targets; "
            f"got shape {values.shape}."
        )
    return np.broadcast_to(values, n_targets).copy()


def read_alphas(alphas: object) -> FloatArray | None:
    if alphas is None:
        return None
    values = _ridges(alphas, "alphas")
    if values.ndim != 1 or len(values) == 0:
        raise ValueError(f"alphas must be a non-empty list of numbers, got {alphas!r}.")
    return values


def read_random_state(random_state: object) -> RandomState:
    try:
        rng: RandomState = check_random_state(random_state)
    except ValueError:
        raise ValueError(
            "random_state must be None, an integer from 0 to 2**32 - 1 or a "
            f"numpy.random.RandomState, got {random_state!r}."
        ) from None
    return rng


def _check_length(y: NDArray[Any], n: int) -> None:
    if len(y) != n:
        raise ValueError(f"X has {n} samples, but y has {len(y)}.")


def _ridges(value: object, name: str) -> FloatArray:
    values = real_array(value, name)
    if (values < 0).any():
        raise ValueError(f"{name} must be at least 0, got {value!r}.")
    return values


def _moderate(values: FloatArray, name: str) -> FloatArray:
    if np.abs(values).max(initial=0) > _LARGEST_VALUE:
        raise ValueError(
            f"{name} has values beyond {_LARGEST_VALUE:g}, which overflow. Rescale it."
        )
    return values


def r_squared(predicted: FloatArray, X: object, y: object, sample_weight: object) -> float:
    targets = read_targets(by_rows(y, X, "y"), len(predicted))
    # The squares of tiny targets would vanish, which scores as a perfect fit.
    largest = max(np.abs(each).max(initial=0) for each in (targets, predicted))
    exponent = min(np.frexp(largest)[1], 0)
    targets, predicted = np.ldexp(targets, -exponent), np.ldexp(predicted, -exponent)
    weights = _weights(sample_weight, X, len(predicted))
    return float(r2_score(targets, predicted, sample_weight=weights))


def accuracy(predicted: NDArray[Any], X: object, y: object, sample_weight: object) -> float:
    labels = whole_labels(by_rows(y, X, "y"), "y")
    weights = _weights(sample_weight, X, len(predicted))
    return float(accuracy_score(labels, predicted, sample_weight=weights))


def _weights(given: object, X: object, n: int) -> FloatArray | None:
    return None if given is None else read_weights(by_rows(given, X, "sample_weight"), n)

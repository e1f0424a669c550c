"""Read and check the estimators' samples, labels, weights and ridges."""

import copy
from numbers import Integral
from typing import Any, cast

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray
from sklearn.utils import check_array, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d, validate_data

from rfkernels._base.checks import (
    FloatArray,
    IntArray,
    bad_input,
    first_non_finite,
    holds_objects,
    is_missing,
    is_table,
    must_be,
    numeric_array,
    real_array,
    spell,
    unwrap,
    unwrap_batch,
)
from rfkernels._base.ids import index_of
from rfkernels._base.labels import by_rows
from rfkernels._base.parts import row_parts
from rfkernels._base.samples import PerToken, Samples, as_samples, sequences_of
from rfkernels._base.sequences import from_packed, remember_input, with_ids
from rfkernels._base.symbols import is_text
from rfkernels._kernels.activations.relu import AttentionKernel
from rfkernels._kernels.base import Kernel, check_kernel, read
from rfkernels._runtime.memory import available_bytes, format_bytes
from rfkernels.exceptions import InputError, ParameterError

_LARGEST_VALUE = 1e100  # Solvers square and sum targets and weights.
_COPIES_OF_TARGETS, _MANY_CLASSES = 8, 5000


def copy_kernel(kernel: object, accepted: str = "an rfkernels kernel or None") -> Kernel:
    """A copy of `kernel` that later changes to the original cannot reach."""
    return AttentionKernel() if kernel is None else copy.deepcopy(check_kernel(kernel, accepted))


def read_samples(estimator: Any, kernel: Kernel, X: object, *, reset: bool) -> Samples:
    """Read X for `kernel`. With `reset` it is training data, and sets the ``*_in_`` attributes."""
    if kernel.traits.flat:
        X = as_batch(estimator, X, reset=reset)
    held_zeros = None if reset else getattr(estimator, "_held_zeros", None)
    samples = read(kernel, as_samples(X, held_zeros=held_zeros))
    if reset:
        if len(samples) == 0:
            raise bad_input("X", "holds no sequences, so there is nothing to fit.")
        remember_input(estimator, sequences_of(samples))
        estimator.n_features_in_ = samples.shape[-1]
    return samples


def as_batch(estimator: Any, X: object, *, reset: bool) -> Samples:
    """Read X for a kernel that takes tables, which are checked as scikit-learn checks them."""
    if isinstance(X, PerToken) or is_text(X := unwrap_batch(X)) or not is_table(X):
        return as_samples(X, rows_are_sequences=True)
    rows = np.array(read_table(estimator, X, reset=reset), dtype=np.float64, order="C")
    columns = tuple(getattr(estimator, "feature_names_in_", ())) or None
    return with_ids(from_packed(rows, np.ones(len(rows), np.int64), columns=columns), index_of(X))


def read_table(estimator: Any, X: Any, *, reset: bool) -> NDArray[Any]:
    """Read a 2-D array. One of floats is not copied, so it may be a large memory map."""
    if np.ma.is_masked(X):
        raise bad_input("X", "has masked entries, which would be read as data.")
    X = unwrap(X)
    X = list(X) if holds_objects(X) else X
    table = check_array(X, ensure_all_finite=False, ensure_min_samples=int(reset), input_name="X")
    table = numeric_array(table, "X")
    for part in row_parts(*table.shape):
        if (position := first_non_finite(table[part])) is not None:
            i, j = part.start + position[0], position[1]
            fault = f"is {spell(table[i, j])}; every value must be finite."
            raise bad_input(f"X[{i}, {j}]", fault, i)
    validate_data(estimator, X, reset=reset, skip_check_array=True)
    return table if table.dtype.kind == "f" else table.astype(np.float64)


def require_y(estimator: object, y: object) -> None:
    if y is None:
        name = type(estimator).__name__
        raise InputError(f"{name} requires y to be passed, but the target y is None.", argument="y")


def read_targets(y: object, n: int) -> FloatArray:
    targets = real_array(y, "y", rows_are_samples=True)
    if targets.ndim not in (1, 2) or 0 in targets.shape[1:]:
        raise bad_input("y", f"must have shape (n,) or (n, targets), got {targets.shape}.")
    _check_length(targets, n)
    return _bounded(targets, "y")


def read_labels(y: object, n: int) -> NDArray[Any]:
    labels = complete_labels(y, "y")
    if labels.ndim == 0 or labels.shape[1:] not in ((), (1,)):
        raise bad_input("y", f"must hold one label a sample, but has shape {labels.shape}.")
    labels = np.asarray(column_or_1d(labels, warn=True))
    _check_length(labels, n)
    if labels.dtype == object and all(isinstance(label, Integral) for label in labels):
        labels = np.array(labels.tolist())  # As from a column of lists that was exploded.
    if labels.dtype.kind == "f":
        real_array(labels, "y", rows_are_samples=True)
    count = len(set(labels.tolist()))
    needed = 8 * _COPIES_OF_TARGETS * n * count
    if count > max(n / 2, _MANY_CLASSES) or (count > 2 and needed > available_bytes()):
        fault = f"has {count:,} classes among {n:,} samples, which take {format_bytes(needed)}."
        raise bad_input("y", f"{fault} Is this regression? If so, use KernelRidge.")
    check_classification_targets(labels)
    return labels


def read_groups(groups: object, weights: FloatArray, *, choosing: bool) -> IntArray | None:
    """Number the groups from 0."""
    if groups is None:
        return None
    names = complete_labels(groups, "groups")
    if names.shape not in (weights.shape, (*weights.shape, 1)):
        raise bad_input("groups", f"must have shape {weights.shape}, got {names.shape}.")
    if isinstance(groups, list | tuple):  # NumPy rounds 64-bit hashes of both signs to floats.
        names = np.array(groups, dtype=object)
    numbers: dict[object, int] = {}
    labels = np.array([numbers.setdefault(name, len(numbers)) for name in names.ravel().tolist()])
    if choosing and np.ptp(labels[weights > 0]) == 0:
        raise bad_input("groups", "has 1 group, which cannot choose alpha. Pass a number as alpha.")
    return labels


def complete_labels(labels: Any, name: str) -> NDArray[Any]:
    """Labels as an array, none of which is missing."""
    array = np.asarray(unwrap(labels))
    # Among text, NumPy would spell a NaN out.
    items = np.asarray(labels, dtype=object) if array.dtype.kind in "SU" else array
    if items.dtype == object:
        missing = np.array([is_missing(item) for item in items.flat], dtype=bool)
    else:
        missing = items != items
    for i in np.flatnonzero(np.ravel(missing) | np.ravel(np.ma.getmask(labels))).tolist():
        raise bad_input(f"{name}[{i}]", "is NaN or missing. Drop samples that have no label.", i)
    return array


def read_weights(sample_weight: object, n: int) -> FloatArray:
    if sample_weight is None:
        return np.ones(n)
    weights = real_array(sample_weight, "sample_weight", rows_are_samples=True)
    if weights.shape not in ((), (n,)):
        raise bad_input("sample_weight", f"must have shape ({n},), got {weights.shape}.")
    weights = np.broadcast_to(weights, n).copy()
    if weights[i := int(weights.argmin())] < 0:
        raise bad_input(f"sample_weight[{i}]", f"is negative: {weights[i]}.", i)
    if not weights.any():
        fault = "is zero everywhere; at least one weight must be positive."
        raise bad_input("sample_weight", fault)
    if weights.max() < np.finfo(float).tiny:
        raise bad_input("sample_weight", "is so small everywhere that it underflows. Rescale it.")
    return _bounded(weights, "sample_weight")


def read_alpha(alpha: object, n_targets: int) -> FloatArray | None:
    """One ridge for each target, or None for "auto"."""
    if isinstance(alpha, str | bool) or alpha is None:
        if alpha != "auto":
            raise must_be("alpha", "'auto', a number or one a target", alpha)
        return None
    values = _ridges(alpha, "alpha")
    if values.shape not in ((), (1,), (n_targets,)):
        wanted = f"one number, or one for each of the {n_targets} targets"
        raise ParameterError(f"alpha must be {wanted}; got shape {values.shape}.", argument="alpha")
    return np.broadcast_to(values, n_targets).copy()


def read_alphas(alphas: object) -> FloatArray | None:
    if alphas is None:
        return None
    values = _ridges(alphas, "alphas")
    if values.ndim != 1 or len(values) == 0:
        raise must_be("alphas", "a non-empty list of numbers", alphas)
    return values


def read_random_state(random_state: object) -> RandomState:
    try:
        return cast(RandomState, check_random_state(random_state))
    except ValueError:
        wanted = "None, an integer from 0 to 2**32 - 1 or a numpy.random.RandomState"
        raise must_be("random_state", wanted, random_state) from None


def _check_length(y: NDArray[Any], n: int) -> None:
    if len(y) != n:
        raise InputError(f"X has {n} samples, but y has {len(y)}.", argument="y")


def _ridges(value: object, name: str) -> FloatArray:
    values = real_array(value, name)
    if (values < 0).any():
        raise must_be(name, "at least 0", value)
    return values


def _bounded(values: FloatArray, name: str) -> FloatArray:
    if np.abs(values).max(initial=0) > _LARGEST_VALUE:
        raise bad_input(name, f"has values beyond {_LARGEST_VALUE:g}, which overflow. Rescale it.")
    return values


def score_weights(sample_weight: object, X: object, n: int) -> FloatArray | None:
    weights = by_rows(sample_weight, X, "sample_weight")
    return None if weights is None else read_weights(weights, n)

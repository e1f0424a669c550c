"""Model files: one uncompressed ``.npz`` of plain arrays, with a JSON header among them."""

import json
import os
from dataclasses import fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rfkernels import __version__
from rfkernels._checks import check_choice, check_integer, real_array
from rfkernels._estimators.archive import PLAIN_KINDS, Arrays, read_arrays, write_arrays
from rfkernels._estimators.base import RidgeBase
from rfkernels._estimators.fitted import Fitted
from rfkernels._estimators.fitting import Options
from rfkernels._estimators.inputs import is_precomputed
from rfkernels._estimators.parameters import construct, decode, encode, encode_all
from rfkernels._estimators.reference import Reference
from rfkernels._estimators.ridge import KernelRidge, KernelRidgeClassifier
from rfkernels._files import PathLike
from rfkernels._kernels.base import Kernel
from rfkernels._kernels.finite import FiniteKernel, exact_kernel
from rfkernels._memory import require_memory
from rfkernels._sequences import from_packed
from rfkernels._solvers.problem import Solution

FORMAT = "rfkernels-model"
VERSION = 1

_ESTIMATORS = {kind.__name__: kind for kind in (KernelRidge, KernelRidgeClassifier)}
_SCORES = ("log_likelihood", "loo_error", "holdout_error", "residual", "trace_left_out")
# These belong to a machine, not to a model, so a file has no say in them.
_MACHINE_SETTINGS = {"n_jobs": None, "cache_dir": None, "client": None}
_LONGEST_HEADER = 2**16
# A seed stands for the weights, so these numbers cost memory out of proportion to the file.
_FINITE_LIMITS = {"width": 2**26, "head_dim": 2**16}


def save(model: RidgeBase, path: PathLike) -> None:
    if type(model) not in _ESTIMATORS.values():
        raise ValueError(f"Subclasses such as {type(model).__name__} cannot be saved. Use pickle.")
    fitted = model._fitted
    Options.of(model)  # Never write what `load` would refuse.
    _check_limits(model.kernel_)
    values = {field.name: getattr(fitted.solution, field.name) for field in fields(Solution)}
    arrays = {name: np.asarray(value) for name, value in values.items() if value is not None}
    arrays["weights"] = fitted.weights
    if fitted.reference is not None:
        arrays["tokens"] = fitted.reference.sequences.tokens
        arrays["lengths"] = fitted.reference.sequences.lengths
    for name in ("classes", "feature_names_in"):
        if hasattr(model, f"{name}_"):
            arrays[name] = _plain(getattr(model, f"{name}_"), name)

    params = model.get_params(deep=False) | _MACHINE_SETTINGS
    if isinstance(params["random_state"], np.random.RandomState):
        params["random_state"] = None
    header = {
        "format": FORMAT,
        "version": VERSION,
        "written_by": __version__,
        "estimator": type(model).__name__,
        "params": encode_all(params, "params", arrays),
        "kernel": encode(model.kernel_, "kernel", arrays),
        "solver": fitted.solver,
        "fit_intercept": fitted.fit_intercept,
        "flat": fitted.flat,
    }
    arrays["header"] = np.array(json.dumps(header | {"arrays": sorted(arrays)}).encode())
    write_arrays(path, arrays)


def load(path: PathLike) -> KernelRidge | KernelRidgeClassifier:
    """Read a model that ``model.save`` wrote. Nothing is unpickled.

    Parameters
    ----------
    path : str or path

    Returns
    -------
    KernelRidge or KernelRidgeClassifier
        Fitted, and with the predictions of the model that was saved.

    Raises
    ------
    ValueError
        If the file is damaged, is no model file, or is in a newer format.
    MemoryError
        If it is too large for the free memory, before any is taken.

    Examples
    --------
    >>> import tempfile
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(20, n_keys=4, d=3)
    >>> model = rk.KernelRidge().fit(X, X[:, 1, 0])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     model.save(f"{folder}/model.npz")
    ...     loaded = rk.load(f"{folder}/model.npz")
    >>> bool((loaded.predict(X) == model.predict(X)).all())
    True
    """
    path = os.fspath(path)
    try:
        return _model(read_arrays(path))
    except (ValueError, OverflowError, RecursionError) as error:
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise ValueError(f"Cannot load {path}: {cause}.") from None


def _plain(labels: NDArray[Any], name: str) -> NDArray[Any]:
    plain = np.array(labels.tolist()) if labels.dtype == object else labels
    if plain.dtype.kind not in PLAIN_KINDS or plain.tolist() != labels.tolist():
        raise ValueError(f"Only numbers or text can be saved as {name}_. Use pickle.")
    return plain


def _check_limits(kernel: object) -> None:
    for name, limit in _FINITE_LIMITS.items():
        value = getattr(kernel, name, None)
        if value is not None and check_integer(value, name, minimum=1) > limit:
            raise ValueError(f"a model file allows a {name} of at most {limit:,}, not {value:,}")


def _model(arrays: Arrays) -> KernelRidge | KernelRidgeClassifier:
    header = _header(arrays)
    kind = _ESTIMATORS[check_choice(header.get("estimator"), "its estimator", list(_ESTIMATORS))]
    solver = check_choice(header.get("solver"), "its solver", ("direct", "primal", "cg", "nystrom"))
    fit_intercept, flat = header.get("fit_intercept"), header.get("flat")
    if not (isinstance(fit_intercept, bool) and isinstance(flat, bool)):
        raise ValueError("its header is incomplete")

    weights = real_array(_take(arrays, "weights", "f", (None,)), "weights")
    n, t = len(weights), len(_take(arrays, "alpha", "f", (1 if flat else None,)))
    require_memory(8 * n * t, "The model's coefficients", "Free some memory.")
    support = _take(arrays, "support", "i", (None,)).astype(np.int64)
    if support.min() < 0 or support.max() >= n or (np.diff(support) <= 0).any():
        raise ValueError("its support is not a list of training samples")
    if weights.min() < 0 or not weights[support].all():
        raise ValueError("its sample weights are not positive")
    reference = _reference(decode(header.get("kernel"), arrays), arrays, len(support))
    solution = _solution(arrays, solver, support, t, reference)

    model: KernelRidge | KernelRidgeClassifier = construct(kind, header.get("params"), arrays)
    Options.of(model.set_params(**_MACHINE_SETTINGS))
    model._adopt(Fitted(solver, solution, weights, fit_intercept, flat, reference))
    model.n_features_in_ = n if reference is None else reference.sequences.tokens.shape[1]
    if isinstance(model, KernelRidgeClassifier):
        model.classes_ = _take(arrays, "classes", PLAIN_KINDS, (2 if flat else t,))
    if "feature_names_in" in arrays:
        names = _take(arrays, "feature_names_in", "U", (model.n_features_in_,))
        model.feature_names_in_ = names.astype(object)
    return model


def _header(arrays: Arrays) -> dict[str, Any]:
    text = arrays.get("header")
    header = None
    if text is not None and text.dtype.kind == "S" and text.shape == ():
        if text.nbytes > _LONGEST_HEADER:
            raise ValueError(f"its header is longer than the limit of {_LONGEST_HEADER:,} bytes")
        try:
            header = json.loads(text.item())
        except ValueError:
            raise ValueError("its header is damaged") from None
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise ValueError("it is not an rfkernels model file")
    version = check_integer(header.get("version"), "its format version", minimum=1)
    if version > VERSION:
        raise ValueError(
            f"it is in format version {version}, and rfkernels {__version__} reads up to version "
            f"{VERSION}. Upgrade rfkernels"
        )
    # A zip file's index has no checksum, so damage there can hide an optional array.
    if header.get("arrays") != sorted(arrays.keys() - {"header"}):
        raise ValueError("it does not hold the arrays that its header lists")
    return header


def _reference(kernel: object, arrays: Arrays, count: int) -> Reference | None:
    if is_precomputed(kernel):
        return None
    if not isinstance(kernel, Kernel):
        raise ValueError("it names no kernel")
    _check_limits(kernel)
    tokens = _take(arrays, "tokens", "f", (None, None))
    lengths = _take(arrays, "lengths", "i", (count,))
    if lengths.min() < 1 or lengths.max() > len(tokens) or lengths.sum() != len(tokens):
        raise ValueError("its lengths do not add up to its tokens")
    if hasattr(exact_kernel(kernel), "bias"):
        require_memory(3 * 8 * (tokens.shape[1] + 1) ** 2, "The model's bias", "Free some memory.")
    sequences = kernel._read(from_packed(tokens, lengths, "its tokens"), "its tokens")
    return Reference(kernel, sequences, kernel._prepare(sequences, name="its tokens"))


def _solution(
    arrays: Arrays, solver: str, support: NDArray[Any], t: int, reference: Reference | None
) -> Solution:
    shapes: dict[str, tuple[int, ...]] = {"coef": (len(support), t)}
    shapes |= dict.fromkeys(("intercept", "alpha", "squared_norm"), (t,))
    if solver in ("direct", "primal"):
        shapes["amplitude"] = (t,)
    if solver == "primal" or "feature_coef" in arrays:
        if reference is None or not isinstance(reference.kernel, FiniteKernel):
            raise ValueError("it has weights for features, but no finite kernel")
        shapes["feature_coef"] = reference.kernel._feature_count(reference.prepared), t
    values: dict[str, Any] = {
        name: real_array(_take(arrays, name, "f", shape), name) for name, shape in shapes.items()
    }
    if any((values[name] < 0).any() for name in values.keys() & {"alpha", "amplitude"}):
        raise ValueError("its ridge or its amplitude is negative")
    values |= {name: float(_take(arrays, name, "f", ())) for name in _SCORES if name in arrays}
    return Solution(support, n_iter=int(_take(arrays, "n_iter", "i", ())), **values)


def _take(arrays: Arrays, name: str, kinds: str, shape: tuple[int | None, ...]) -> NDArray[Any]:
    """Return an array of the expected type and shape, in which None is any positive length."""
    if (array := arrays.get(name)) is None:
        raise ValueError(f"it lacks the array {name!r}")
    fits = array.ndim == len(shape) and all(
        found == wanted if wanted else found > 0
        for found, wanted in zip(array.shape, shape, strict=True)
    )
    if not fits or array.dtype.kind not in kinds:
        raise ValueError(f"its array {name!r} has type {array.dtype} and shape {array.shape}")
    return array

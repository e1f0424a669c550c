"""`save` and `load`, for every estimator and for pipelines of them.

Every name in quotes here is part of the format of model files, and so are the classes' names.
"""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from rfkernels._base.checks import check_choice, is_precomputed
from rfkernels._base.samples import Contexts
from rfkernels._estimators.base import RidgeBase
from rfkernels._estimators.classifier import KernelRidgeClassifier
from rfkernels._estimators.constrained import ConstrainedRegressor
from rfkernels._estimators.fitted import Fitted, TrainingSet
from rfkernels._estimators.fitting import Options
from rfkernels._estimators.model_file import (
    MACHINE_SETTINGS,
    PLAIN_KINDS,
    SCORES,
    Record,
    construct,
    decode_kernel,
    decode_sequences,
    error_names,
    read_record,
    record_of,
    write_record,
)
from rfkernels._estimators.ridge import KernelRidge
from rfkernels._estimators.transformers import GramTransformer, NystromFeatures
from rfkernels._io.arrays import Arrays
from rfkernels._io.files import PathLike
from rfkernels._preprocessing.cutting import ImagePatches, SlidingWindows
from rfkernels._preprocessing.tokens import PositionalEncoding, StandardTokens, UnitTokens
from rfkernels._runtime.memory import require_memory
from rfkernels._solvers.problem import Solution
from rfkernels.exceptions import FileError, ParameterError, UnsupportedError

_SKIPPED = (None, "passthrough")
_NO_LIMIT = np.finfo(np.float64).max


def save(pipeline: Any, path: PathLike) -> None:
    """Write a fitted pipeline to one ``.npz`` file, without pickle. `load` reads it back.

    Parameters
    ----------
    pipeline : Pipeline, model or transformer
        Every step must be one of this library's, or a pipeline of them.
    path : str or path
        Used as it is. An existing file is replaced only once the new one is complete.

    Examples
    --------
    >>> import tempfile
    >>> from sklearn.pipeline import make_pipeline
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(20, n_keys=4, d=3)
    >>> model = make_pipeline(rk.preprocessing.UnitTokens(), rk.KernelRidge()).fit(X, X[:, 1, 0])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     rk.save(model, f"{folder}/model.npz")
    ...     loaded = rk.load(f"{folder}/model.npz")
    >>> bool((loaded.predict(X) == model.predict(X)).all())
    True
    """
    if isinstance(pipeline, str | os.PathLike):
        raise ParameterError("The path comes second: save(pipeline, path).", argument="pipeline")
    write_record(path, _record(pipeline))


def load(path: PathLike) -> Any:
    """Read what `save` or ``model.save`` wrote. Nothing is unpickled.

    Parameters
    ----------
    path : str or path

    Returns
    -------
    Pipeline, model or transformer
        Fitted, and with the predictions of the one that was saved.

    Raises
    ------
    FileError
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
        return _restore(read_record(path))
    except (ValueError, OverflowError, RecursionError) as error:
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise FileError(f"Cannot load {path}: {cause}.", argument="path") from None


def _record(estimator: Any) -> Record:
    """The record of an estimator, or of a pipeline with each step's arrays under its number."""
    if type(estimator) in _RESTORERS:
        check_is_fitted(estimator)
        if isinstance(estimator, RidgeBase):
            Options.of(estimator)  # Never write what `load` would refuse.
        return record_of(estimator)
    if type(estimator) is not Pipeline:
        raise UnsupportedError(
            "A model file holds no code, so it can keep only this library's own transformers and "
            f"models, and pipelines of them; not {type(estimator).__name__}. Use pickle."
        )
    if not estimator.steps or _has_early_model(estimator.steps):
        raise UnsupportedError(
            "A pipeline needs at least one step, and only its last may be a model."
        )
    steps = []
    arrays: Arrays = {}
    for number, (name, step) in enumerate(estimator.steps):
        header, own = (step, {}) if step in _SKIPPED else _record(step)
        steps.append([name, header])
        arrays |= {f"{number}/{key}": array for key, array in own.items()}
    reading = {"reading": estimator._reading} if hasattr(estimator, "_reading") else {}
    return Record({"estimator": "Pipeline", "steps": steps, **reading}, arrays)


def _has_early_model(steps: list[tuple[str, Any]]) -> bool:
    return not all(step in _SKIPPED or hasattr(step, "transform") for _, step in steps[:-1])


def _restore(record: Record) -> Any:
    if record.header.get("estimator") == "Pipeline":
        return _restore_pipeline(record)
    kinds = {kind.__name__: kind for kind in _RESTORERS}
    kind = kinds[check_choice(record.header.get("estimator"), "its estimator", list(kinds))]
    step = construct(kind, record.header.get("params"), record.arrays)
    step.set_params(**{name: None for name in MACHINE_SETTINGS if hasattr(step, name)})
    _RESTORERS[kind](step, record)
    if (held_zeros := record.header.get("held_zeros", True)) is not None:  # Old files refuse none.
        step._held_zeros = held_zeros
    if isinstance(form := record.header.get("form"), str):
        step._form = form
    d = getattr(step, "n_features_in_", None) or len(getattr(step, "_names_in", ()))
    if (names := record.columns(d)) is not None:
        step.feature_names_in_ = np.array(names, dtype=object)
    return step


def _restore_pipeline(record: Record) -> Pipeline:
    if not (isinstance(listed := record.header.get("steps"), list) and listed):
        raise FileError("its pipeline has no steps")
    steps = []
    for number, step in enumerate(listed):
        match step:
            case [str(name), None | "passthrough" as skipped]:
                steps.append((name, skipped))
            case [str(name), dict(header)]:
                folder = f"{number}/"
                keys = [key for key in record.arrays if key.startswith(folder)]
                arrays = {key.removeprefix(folder): record.arrays[key] for key in keys}
                steps.append((name, _restore(Record(header, arrays))))
            case _:
                raise FileError(f"step {number} of its pipeline is damaged")
    if _has_early_model(steps):
        raise FileError("its pipeline has a model before its last step")
    pipeline = Pipeline(steps)
    if isinstance(reading := record.header.get("reading"), dict):  # Of `rfkernels fit`.
        pipeline._reading = reading
    return pipeline


def _restore_ridge(model: Any, record: Record) -> None:
    Options.of(model)
    solvers = ("direct", "primal", "cg", "nystrom")
    solver = check_choice(record.header.get("solver"), "its solver", solvers)
    fit_intercept, flat = record.header.get("fit_intercept"), record.header.get("flat")
    if not (isinstance(fit_intercept, bool) and isinstance(flat, bool)):
        raise FileError("its header is incomplete")

    weights, alpha = record.finite("weights", None), record.finite("alpha", 1 if flat else None)
    n, t = len(weights), len(alpha)
    require_memory(8 * n * t, "The model's coefficients", "Free some memory.")
    support = record.take("support", "i", None).astype(np.int64)
    if support.min() < 0 or support.max() >= n or (np.diff(support) <= 0).any():
        raise FileError("its support is not a list of training samples")
    if weights.min() < 0 or not weights[support].all():
        raise FileError("its sample weights are not positive")
    amplitude = record.finite("amplitude", t) if solver in ("direct", "primal") else None
    if alpha.min() < 0 or (amplitude is not None and amplitude.min() < 0):
        raise FileError("its ridge or its amplitude is negative")

    model.n_features_in_, training, feature_coef, calibration = n, None, None, None
    if not is_precomputed(record.header.get("kernel")):
        training = _restore_samples(model, record, len(support))
    if solver == "primal" or "feature_coef" in record.arrays:
        if training is None or not training.kernel.traits.finite:
            raise FileError("it has weights for features, but no finite kernel")
        feature_coef = record.finite("feature_coef", training.batch.features.shape[1], t)
    scores: dict[str, Any] = {name: record.number(name) for name in SCORES}
    solution = Solution(
        support=support,
        coef=record.finite("coef", len(support), t),
        intercept=record.finite("intercept", t),
        alpha=alpha,
        squared_norm=record.finite("squared_norm", t),
        feature_coef=feature_coef,
        amplitude=amplitude,
        n_iter=int(record.take("n_iter", "i")),
        unit=float(record.finite("unit")) if "unit" in record.arrays else 1.0,
        **scores,
    )
    if "calibration" in record.arrays:
        if len(calibration := record.finite("calibration", None)) == 1 + max(t, 2):
            calibration = np.r_[calibration, np.zeros(max(t, 2)), _NO_LIMIT]  # As in version 2.
        if len(calibration) != 2 + 2 * max(t, 2) or calibration[-1] <= 0:
            raise FileError("its calibration is damaged")
    errors = tuple(map(record.number, error_names(solver)))
    parts = solver, solution, weights, fit_intercept, flat, training, calibration, errors
    model._set_fitted(Fitted(*parts))
    if isinstance(model, KernelRidgeClassifier):
        model.classes_ = record.take("classes", PLAIN_KINDS, 2 if flat else t)


def _restore_samples(step: Any, record: Record, count: int | None) -> TrainingSet:
    """The kernel with its samples, which must be `count` if that is given."""
    kernel, per_token = decode_kernel(record), "places" in record.arrays
    sequences = decode_sequences(record, None if per_token else count)
    lengths = sequences.lengths
    places = n_queries = None
    if per_token:
        places = record.take("places", "i", count).astype(np.int64)
        if places.min() < 0 or places.max() >= lengths.sum():
            raise FileError("its places are not among its tokens")
    if "n_queries" in record.arrays:
        n_queries = record.take("n_queries", "i", len(lengths)).astype(np.int64)
        if n_queries.min() < 1 or (n_queries >= lengths).any():
            raise FileError("its sequences do not all have both queries and keys")
    contexts = Contexts(sequences, places, n_queries)
    if per_token and not contexts.are_queries()[places].all():
        raise FileError("its places are not among its queries")
    resolution = record.take("choices", "i", None).tolist() if "choices" in record.arrays else ()
    step.n_features_in_ = sequences.shape[2]
    return TrainingSet(kernel, contexts.samples(), "its tokens", tuple(resolution))


def _restore_constrained(model: Any, record: Record) -> None:
    model._training = _restore_samples(model, record, 1)
    if not model._training.kernel.traits.finite:
        raise FileError("it has value vectors, but no finite kernel")
    model.finite_, features = model._training.kernel, model._training.batch.features
    model.values_ = record.finite("values", features.width, features.shape[1] // features.width)
    model.loss_, model.duality_gap_ = (float(record.finite(n)) for n in ("loss", "duality_gap"))
    model.n_iter_ = int(record.take("n_iter", "i"))


def _restore_gram(step: Any, record: Record, count: int | None = None) -> None:
    step._training = _restore_samples(step, record, count)
    step.kernel_ = step._training.kernel


def _restore_nystrom(step: Any, record: Record) -> None:
    step.landmarks_ = record.take("landmarks", "i", None)
    _restore_gram(step, record, rank := len(step.landmarks_))
    step._triangle = record.finite("triangle", rank, rank)
    if step._triangle.diagonal().min() <= 0:
        raise FileError("its triangle is singular")
    step.trace_left_out_ = float(record.take("trace_left_out", "f"))


def _restore_scaler(step: Any, record: Record) -> None:
    step.mean_ = record.finite("mean", None)
    d = len(step.mean_)
    step._names_in = record.take("names", "U", d).tolist()
    if isinstance(step, StandardTokens):
        step.scale_ = record.finite("scale", d)
        if step.scale_.min() <= 0:
            raise FileError("its scales are not positive")
    else:
        is_known = "rounding" in record.arrays
        step._rounding = record.finite("rounding", d) if is_known else np.zeros(d)


def _restore_stateless(step: Any, record: Record) -> None:
    if "names" in record.arrays:
        step._names_in = record.take("names", "U", None).tolist()


# Each checks what its kind of estimator has learned, and sets it on a new one.
_RESTORERS: dict[type, Callable[[Any, Record], None]] = {
    KernelRidge: _restore_ridge,
    KernelRidgeClassifier: _restore_ridge,
    ConstrainedRegressor: _restore_constrained,
    UnitTokens: _restore_scaler,
    StandardTokens: _restore_scaler,
    PositionalEncoding: _restore_stateless,
    ImagePatches: _restore_stateless,
    SlidingWindows: _restore_stateless,
    GramTransformer: _restore_gram,
    NystromFeatures: _restore_nystrom,
}

"""What each kind of estimator learns, to a record and back.

Every name in quotes here is part of the format, and so are the names of the classes.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from rfkernels._base.checks import check_choice
from rfkernels._estimators.classifier import KernelRidgeClassifier
from rfkernels._estimators.constrained import ConstrainedRegressor
from rfkernels._estimators.model_file import PLAIN_KINDS, Record
from rfkernels._estimators.options import Options
from rfkernels._estimators.parameters import construct
from rfkernels._estimators.records import (
    MACHINE_SETTINGS,
    read_fitted,
    read_reference,
    record_of,
    with_reference,
)
from rfkernels._estimators.reference import Reference
from rfkernels._estimators.ridge import KernelRidge
from rfkernels._estimators.transformers import GramTransformer, NystromFeatures
from rfkernels._preprocessing.patches import ImagePatches
from rfkernels._preprocessing.tokens import PositionalEncoding, StandardTokens, UnitTokens


def record_step(step: Any) -> Record:
    if type(step) not in _KINDS:
        raise ValueError(
            "A model file holds no code, so it can keep only this library's own transformers and "
            f"models, and pipelines of them; not {type(step).__name__}. Use pickle."
        )
    check_is_fitted(step)
    return _KINDS[type(step)][0](step)


def restore_step(record: Record) -> Any:
    kinds = {kind.__name__: kind for kind in _KINDS}
    kind = kinds[check_choice(record.header.get("estimator"), "its estimator", list(kinds))]
    step = construct(kind, record.header.get("params"), record.arrays)
    step.set_params(**{name: None for name in MACHINE_SETTINGS if hasattr(step, name)})
    if (names := record.columns(_KINDS[kind][1](step, record))) is not None:
        step.feature_names_in_ = np.array(names, dtype=object)
    return step


def _restore_ridge(model: Any, record: Record) -> int:
    Options.of(model)
    model._adopt(fitted := read_fitted(record))
    if isinstance(model, KernelRidgeClassifier):
        n_classes = 2 if fitted.flat else len(fitted.solution.alpha)
        model.classes_ = record.take("classes", PLAIN_KINDS, n_classes)
    reference = fitted.reference
    model.n_features_in_ = d = reference.samples.shape[-1] if reference else len(fitted.weights)
    return d


def _record_stateless(step: Any) -> Record:
    return record_of(step, {"names": vars(step).get("_names_in")})


def _restore_stateless(step: Any, record: Record) -> int:
    if "names" in record.arrays:
        step._names_in = record.take("names", "U", None).tolist()
    return len(vars(step).get("_names_in", ()))


def _record_scaler(step: Any) -> Record:
    learned = {"names": step._names_in, "mean": step.mean_, "scale": vars(step).get("scale_")}
    return record_of(step, learned)


def _restore_scaler(step: Any, record: Record) -> int:
    step.mean_ = record.finite("mean", None)
    d = len(step.mean_)
    step._names_in, step._columns = record.take("names", "U", d).tolist(), record.columns(d)
    if isinstance(step, StandardTokens):
        step.scale_ = record.finite("scale", d)
        if step.scale_.min() <= 0:
            raise ValueError("its scales are not positive")
    return d


def _record_gram(step: Any) -> Record:
    return with_reference(record_of(step, {}), step._reference)


def _restore_gram(step: Any, record: Record) -> int:
    step.kernel_ = _restore_reference(step, record, None).kernel
    return int(step.n_features_in_)


def _record_nystrom(step: Any) -> Record:
    learned = {
        "landmarks": step.landmarks_,
        "triangle": step._triangle,
        "trace_left_out": step.trace_left_out_,
    }
    return with_reference(record_of(step, learned), step._reference)


def _restore_nystrom(step: Any, record: Record) -> int:
    step.landmarks_ = record.take("landmarks", "i", None)
    rank = len(step.landmarks_)
    step.kernel_ = _restore_reference(step, record, rank).kernel
    step._triangle = record.finite("triangle", rank, rank)
    if step._triangle.diagonal().min() <= 0:
        raise ValueError("its triangle is singular")
    step.trace_left_out_ = float(record.take("trace_left_out", "f"))
    return int(step.n_features_in_)


def _record_constrained(model: Any) -> Record:
    learned = {
        "values": model.values_,
        "loss": model.loss_,
        "duality_gap": model.duality_gap_,
        "n_iter": model.n_iter_,
    }
    return with_reference(record_of(model, learned), model._reference)


def _restore_constrained(model: Any, record: Record) -> int:
    reference = _restore_reference(model, record, 1)
    if (features := reference.batch.features) is None:
        raise ValueError("it has value vectors, but no finite kernel")
    model.finite_ = reference.kernel
    model.values_ = record.finite("values", features.width, features.shape[1] // features.width)
    model.loss_, model.duality_gap_ = (float(record.finite(n)) for n in ("loss", "duality_gap"))
    model.n_iter_ = int(record.take("n_iter", "i"))
    return int(model.n_features_in_)


def _restore_reference(step: Any, record: Record, count: int | None) -> Reference:
    if (reference := read_reference(record, count)) is None:
        raise ValueError("it names no kernel")
    step._reference, step.n_features_in_ = reference, reference.samples.shape[-1]
    return reference


# Restoring fills in a new estimator, and returns the number of columns that it takes.
_KINDS: dict[type, tuple[Callable[[Any], Record], Callable[[Any, Record], int]]] = {
    KernelRidge: (KernelRidge._record, _restore_ridge),
    KernelRidgeClassifier: (KernelRidgeClassifier._record, _restore_ridge),
    ConstrainedRegressor: (_record_constrained, _restore_constrained),
    UnitTokens: (_record_scaler, _restore_scaler),
    StandardTokens: (_record_scaler, _restore_scaler),
    PositionalEncoding: (_record_stateless, _restore_stateless),
    ImagePatches: (_record_stateless, _restore_stateless),
    GramTransformer: (_record_gram, _restore_gram),
    NystromFeatures: (_record_nystrom, _restore_nystrom),
}

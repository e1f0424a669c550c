"""A fitted function, and the samples that it keeps, as the arrays of a model file.

Every name in quotes here is part of the format, whatever the classes call their fields.
"""

from typing import Any

import numpy as np

from rfkernels._base.checks import check_choice, check_integer
from rfkernels._base.precomputed import is_precomputed
from rfkernels._base.samples import Contexts, are_queries, unpacked
from rfkernels._base.sequences import from_packed
from rfkernels._estimators.fitted import Fitted
from rfkernels._estimators.model_file import Record, plain, present
from rfkernels._estimators.parameters import decode, encode, encode_all
from rfkernels._estimators.reference import Reference
from rfkernels._io.arrays import Arrays
from rfkernels._kernels.base import Kernel
from rfkernels._runtime.memory import require_memory
from rfkernels._solvers.problem import Solution

# These belong to a machine, not to a model, so a file has no say in them.
MACHINE_SETTINGS = ("n_jobs", "cache_dir", "client")

# These numbers cost memory or time out of proportion to the file.
_LIMITS = {"width": 2**26, "head_dim": 2**16, "heads": 2**16, "depth": 2**12}


def record_of(estimator: Any, values: dict[str, Any], **header: object) -> Record:
    """An estimator's class, arguments and names of columns, with what is particular to it."""
    params = {
        name: None
        if name in MACHINE_SETTINGS or isinstance(value, np.random.RandomState)
        else value
        for name, value in estimator.get_params(deep=False).items()
    }
    names = plain(vars(estimator).get("feature_names_in_"), "feature_names_in")
    arrays = present(values | {"feature_names_in": names})
    settings = {
        "estimator": type(estimator).__name__,
        "params": encode_all(params, "params", arrays),
    }
    return Record(settings | header, arrays)


def with_reference(record: Record, reference: Reference | None) -> Record:
    if reference is None:
        return Record(record.header | {"kernel": "precomputed"}, record.arrays)
    _check_limits(reference.kernel)
    sequences, places, n_queries = unpacked(reference.samples)
    arrays: Arrays = present(
        {
            "tokens": sequences.tokens,
            "lengths": sequences.lengths,
            "places": places,
            "n_queries": n_queries,
            "choices": reference.batch.choices or None,
        }
    )
    kernel = encode(reference.kernel, "kernel", arrays)
    return Record(record.header | {"kernel": kernel}, record.arrays | arrays)


def ridge_record(model: Any, fitted: Fitted) -> Record:
    solution = fitted.solution
    values = {
        "support": solution.support,
        "coef": solution.coef,
        "intercept": solution.intercept,
        "alpha": solution.alpha,
        "squared_norm": solution.squared_norm,
        "feature_coef": solution.feature_coef,
        "amplitude": solution.amplitude,
        "log_likelihood": solution.log_likelihood,
        "loo_error": solution.loo_error,
        "holdout_error": solution.holdout_error,
        "residual": solution.residual,
        "trace_left_out": solution.trace_left_out,
        "n_iter": solution.n_iter,
        "unit": None if solution.unit == 1 else solution.unit,
        "weights": fitted.weights,
        "calibration": fitted.calibration,
        "classes": plain(vars(model).get("classes_"), "classes"),
    }
    how = {"solver": fitted.solver, "fit_intercept": fitted.fit_intercept, "flat": fitted.flat}
    return with_reference(record_of(model, values, **how), fitted.reference)


def read_fitted(record: Record) -> Fitted:
    solvers = ("direct", "primal", "cg", "nystrom")
    solver = check_choice(record.header.get("solver"), "its solver", solvers)
    fit_intercept, flat = record.header.get("fit_intercept"), record.header.get("flat")
    if not (isinstance(fit_intercept, bool) and isinstance(flat, bool)):
        raise ValueError("its header is incomplete")

    weights, alpha = record.finite("weights", None), record.finite("alpha", 1 if flat else None)
    n, t = len(weights), len(alpha)
    require_memory(8 * n * t, "The model's coefficients", "Free some memory.")
    support = record.take("support", "i", None).astype(np.int64)
    if support.min() < 0 or support.max() >= n or (np.diff(support) <= 0).any():
        raise ValueError("its support is not a list of training samples")
    if weights.min() < 0 or not weights[support].all():
        raise ValueError("its sample weights are not positive")
    amplitude = record.finite("amplitude", t) if solver in ("direct", "primal") else None
    if alpha.min() < 0 or (amplitude is not None and amplitude.min() < 0):
        raise ValueError("its ridge or its amplitude is negative")
    reference, feature_coef = read_reference(record, len(support)), None
    if solver == "primal" or "feature_coef" in record.arrays:
        if reference is None or reference.batch.features is None:
            raise ValueError("it has weights for features, but no finite kernel")
        feature_coef = record.finite("feature_coef", reference.batch.features.shape[1], t)

    solution = Solution(
        support=support,
        coef=record.finite("coef", len(support), t),
        intercept=record.finite("intercept", t),
        alpha=alpha,
        squared_norm=record.finite("squared_norm", t),
        feature_coef=feature_coef,
        amplitude=amplitude,
        log_likelihood=_score(record, "log_likelihood"),
        loo_error=_score(record, "loo_error"),
        holdout_error=_score(record, "holdout_error"),
        residual=_score(record, "residual"),
        trace_left_out=_score(record, "trace_left_out"),
        n_iter=int(record.take("n_iter", "i")),
        unit=float(record.finite("unit")) if "unit" in record.arrays else 1.0,
    )
    calibration = None
    if "calibration" in record.arrays:
        calibration = record.finite("calibration", 1 + max(t, 2))
    return Fitted(solver, solution, weights, fit_intercept, flat, reference, calibration)


def read_reference(record: Record, count: int | None) -> Reference | None:
    """The kernel with its samples, which must be `count` if that is given."""
    kernel = decode(record.header.get("kernel"), record.arrays)
    if is_precomputed(kernel):
        return None
    if not isinstance(kernel, Kernel):
        raise ValueError("it names no kernel")
    _check_limits(kernel)
    per_token = "places" in record.arrays
    tokens = record.take("tokens", "f", None, None)
    lengths = record.take("lengths", "i", None if per_token else count)
    if lengths.min() < 1 or lengths.max() > len(tokens) or lengths.sum() != len(tokens):
        raise ValueError("its lengths do not add up to its tokens")
    sequences = from_packed(tokens, lengths, "its tokens", record.columns(tokens.shape[1]))
    places = n_queries = None
    if per_token:
        places = record.take("places", "i", count).astype(np.int64)
        if places.min() < 0 or places.max() >= len(tokens):
            raise ValueError("its places are not among its tokens")
    if "n_queries" in record.arrays:
        n_queries = record.take("n_queries", "i", len(lengths)).astype(np.int64)
        if n_queries.min() < 1 or (n_queries >= lengths).any():
            raise ValueError("its sequences do not all have both queries and keys")
        if per_token and not are_queries(sequences, n_queries)[places].all():
            raise ValueError("its places are not among its queries")
    samples = Contexts(sequences, places, n_queries).samples()
    choices = record.take("choices", "i", None).tolist() if "choices" in record.arrays else ()
    return Reference(kernel, samples, "its tokens", tuple(choices))


def _score(record: Record, name: str) -> float | None:
    return float(record.take(name, "f")) if name in record.arrays else None


def _check_limits(kernel: Kernel) -> None:
    for key, value in kernel.get_params().items():
        limit = _LIMITS.get(name := key.rpartition("__")[2])
        if limit and value is not None and check_integer(value, name, minimum=1) > limit:
            raise ValueError(f"a model file allows a {name} of at most {limit:,}, not {value:,}")

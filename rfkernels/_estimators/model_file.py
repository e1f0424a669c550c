"""Model files: one uncompressed ``.npz`` of plain arrays, with a JSON header among them.

Every name in quotes here is part of the format, whatever the classes call their fields.
"""

import json
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rfkernels import __version__
from rfkernels._base.checks import FloatArray, check_choice, check_integer, real_array
from rfkernels._base.columns import Columns
from rfkernels._base.cross import are_queries
from rfkernels._base.samples import Contexts, unpacked
from rfkernels._base.sequences import from_packed
from rfkernels._estimators.fitted import Fitted
from rfkernels._estimators.inputs import is_precomputed
from rfkernels._estimators.parameters import decode, encode, encode_all
from rfkernels._estimators.reference import Reference
from rfkernels._io.arrays import Arrays, read_arrays, write_arrays
from rfkernels._io.files import PathLike
from rfkernels._kernels.base import Kernel
from rfkernels._runtime.memory import require_memory
from rfkernels._solvers.problem import Solution

FORMAT = "rfkernels-model"
VERSION = 1

PLAIN_KINDS = "biufSU"
# These belong to a machine, not to a model, so a file has no say in them.
MACHINE_SETTINGS = {"n_jobs": None, "cache_dir": None, "client": None}

_LONGEST_HEADER = 2**16
_COPIES = 3  # The array as read, in this machine's byte order, and what validating it takes.
# These numbers cost memory or time out of proportion to the file.
_LIMITS = {"width": 2**26, "head_dim": 2**16, "heads": 2**16, "depth": 2**12}


def write(
    path: PathLike,
    estimator: str,
    params: dict[str, object],
    fitted: Fitted,
    classes: NDArray[Any] | None,
    columns: NDArray[Any] | None,
) -> None:
    solution, reference = fitted.solution, fitted.reference
    kernel = reference.kernel if reference else "precomputed"
    _check_limits(kernel)
    sequences, places, n_queries = unpacked(reference.samples) if reference else (None,) * 3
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
        "tokens": sequences and sequences.tokens,
        "lengths": sequences and sequences.lengths,
        "places": places,
        "n_queries": n_queries,
        "choices": (reference and reference.batch.choices) or None,
        "classes": None if classes is None else _plain(classes, "classes"),
        "feature_names_in": None if columns is None else _plain(columns, "feature_names_in"),
    }
    arrays = {name: np.asarray(value) for name, value in values.items() if value is not None}
    params = params | MACHINE_SETTINGS
    if isinstance(params["random_state"], np.random.RandomState):
        params["random_state"] = None
    header = {
        "format": FORMAT,
        "version": VERSION,
        "written_by": __version__,
        "estimator": estimator,
        "params": encode_all(params, "params", arrays),
        "kernel": encode(kernel, "kernel", arrays),
        "solver": fitted.solver,
        "fit_intercept": fitted.fit_intercept,
        "flat": fitted.flat,
    }
    arrays["header"] = np.array(json.dumps(header | {"arrays": sorted(arrays)}).encode())
    write_arrays(path, arrays)


class Contents:
    """What a model file holds. Each part is checked as it is taken."""

    def __init__(self, path: str) -> None:
        def require_room(headers: object) -> None:
            require_memory(_COPIES * os.path.getsize(path), f"Loading {path}", "Free some memory.")

        # Without compression, the size of the file bounds the memory taken.
        self.arrays = read_arrays(path, PLAIN_KINDS, require_room, compressed=False)
        self.header = _header(self.arrays)

    def take(self, name: str, kinds: str, *shape: int | None) -> NDArray[Any]:
        """An array of the expected type and shape, in which None is any positive length."""
        if (array := self.arrays.get(name)) is None:
            raise ValueError(f"it lacks the array {name!r}")
        fits = array.ndim == len(shape) and all(
            found == wanted if wanted else found > 0
            for found, wanted in zip(array.shape, shape, strict=True)
        )
        if not fits or array.dtype.kind not in kinds:
            raise ValueError(f"its array {name!r} has type {array.dtype} and shape {array.shape}")
        return array

    def fitted(self) -> Fitted:
        solvers = ("direct", "primal", "cg", "nystrom")
        solver = check_choice(self.header.get("solver"), "its solver", solvers)
        fit_intercept, flat = self.header.get("fit_intercept"), self.header.get("flat")
        if not (isinstance(fit_intercept, bool) and isinstance(flat, bool)):
            raise ValueError("its header is incomplete")

        weights, alpha = self._finite("weights", None), self._finite("alpha", 1 if flat else None)
        n, t = len(weights), len(alpha)
        require_memory(8 * n * t, "The model's coefficients", "Free some memory.")
        support = self.take("support", "i", None).astype(np.int64)
        if support.min() < 0 or support.max() >= n or (np.diff(support) <= 0).any():
            raise ValueError("its support is not a list of training samples")
        if weights.min() < 0 or not weights[support].all():
            raise ValueError("its sample weights are not positive")
        amplitude = self._finite("amplitude", t) if solver in ("direct", "primal") else None
        if alpha.min() < 0 or (amplitude is not None and amplitude.min() < 0):
            raise ValueError("its ridge or its amplitude is negative")
        reference, feature_coef = self._reference(len(support)), None
        if solver == "primal" or "feature_coef" in self.arrays:
            if reference is None or reference.batch.features is None:
                raise ValueError("it has weights for features, but no finite kernel")
            feature_coef = self._finite("feature_coef", reference.batch.features.shape[1], t)

        solution = Solution(
            support=support,
            coef=self._finite("coef", len(support), t),
            intercept=self._finite("intercept", t),
            alpha=alpha,
            squared_norm=self._finite("squared_norm", t),
            feature_coef=feature_coef,
            amplitude=amplitude,
            log_likelihood=self._score("log_likelihood"),
            loo_error=self._score("loo_error"),
            holdout_error=self._score("holdout_error"),
            residual=self._score("residual"),
            trace_left_out=self._score("trace_left_out"),
            n_iter=int(self.take("n_iter", "i")),
            unit=float(self._finite("unit")) if "unit" in self.arrays else 1.0,
        )
        calibration = None
        if "calibration" in self.arrays:
            calibration = self._finite("calibration", 1 + max(t, 2))
        return Fitted(solver, solution, weights, fit_intercept, flat, reference, calibration)

    def columns(self, count: int) -> Columns:
        if "feature_names_in" not in self.arrays:
            return None
        return tuple(self.take("feature_names_in", "U", count).tolist())

    def _finite(self, name: str, *shape: int | None) -> FloatArray:
        return real_array(self.take(name, "f", *shape), name)

    def _score(self, name: str) -> float | None:
        return float(self.take(name, "f")) if name in self.arrays else None

    def _reference(self, count: int) -> Reference | None:
        kernel = decode(self.header.get("kernel"), self.arrays)
        if is_precomputed(kernel):
            return None
        if not isinstance(kernel, Kernel):
            raise ValueError("it names no kernel")
        _check_limits(kernel)
        per_token = "places" in self.arrays
        tokens = self.take("tokens", "f", None, None)
        lengths = self.take("lengths", "i", None if per_token else count)
        if lengths.min() < 1 or lengths.max() > len(tokens) or lengths.sum() != len(tokens):
            raise ValueError("its lengths do not add up to its tokens")
        sequences = from_packed(tokens, lengths, "its tokens", self.columns(tokens.shape[1]))
        places = n_queries = None
        if per_token:
            places = self.take("places", "i", count).astype(np.int64)
            if places.min() < 0 or places.max() >= len(tokens):
                raise ValueError("its places are not among its tokens")
        if "n_queries" in self.arrays:
            n_queries = self.take("n_queries", "i", len(lengths)).astype(np.int64)
            if n_queries.min() < 1 or (n_queries >= lengths).any():
                raise ValueError("its sequences do not all have both queries and keys")
            if per_token and not are_queries(sequences, n_queries)[places].all():
                raise ValueError("its places are not among its queries")
        samples = Contexts(sequences, places, n_queries).samples()
        choices = self.take("choices", "i", None).tolist() if "choices" in self.arrays else ()
        return Reference(kernel, samples, "its tokens", tuple(choices))


def _plain(labels: NDArray[Any], name: str) -> NDArray[Any]:
    plain = np.array(labels.tolist()) if labels.dtype == object else labels
    if plain.dtype.kind not in PLAIN_KINDS or plain.tolist() != labels.tolist():
        raise ValueError(f"Only numbers or text can be saved as {name}_. Use pickle.")
    return plain


def _check_limits(kernel: object) -> None:
    for key, value in kernel.get_params().items() if isinstance(kernel, Kernel) else ():
        limit = _LIMITS.get(name := key.rpartition("__")[2])
        if limit and value is not None and check_integer(value, name, minimum=1) > limit:
            raise ValueError(f"a model file allows a {name} of at most {limit:,}, not {value:,}")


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

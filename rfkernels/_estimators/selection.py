"""Choose among kernels by exact leave-one-out."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone

from rfkernels._base.checks import FloatArray, check_choice, is_table, unwrap_batch
from rfkernels._base.messages import compose
from rfkernels._base.parts import row_parts
from rfkernels._base.samples import PerToken, Samples, as_samples
from rfkernels._base.symbols import is_text
from rfkernels._estimators.base import Labels, RidgeBase
from rfkernels._estimators.inputs import as_batch, copy_kernel, require_y
from rfkernels._estimators.review import warn
from rfkernels._estimators.search import Candidate
from rfkernels._kernels.base import Kernel
from rfkernels._kernels.several import check_kernels, grams, sharing_groups
from rfkernels._runtime.memory import available_bytes
from rfkernels.exceptions import DataWarning, InputError, ParameterError, UnsupportedError

Model = TypeVar("Model", bound=RidgeBase)

_BYTES_HELD = 2**30  # In matrices that wait for their fit; or a quarter of the free memory.


def select_kernel(
    model: Model,
    kernels: Iterable[Kernel] | Literal["auto"],
    X: object,
    y: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> Model:
    """Fit `model` with each kernel, and return the fit with the least leave-one-out error.

    A kernel costs one Gram matrix and one decomposition, however many ridges are tried, and
    kernels share their dot products as in `grams`. The winner is not fitted again. Errors are
    compared in units of each target's variance, and no miss counts for more than its range.

    Parameters
    ----------
    model : KernelRidge or KernelRidgeClassifier
        Gives every setting but the kernel, and is not changed. Only the direct solver computes
        leave-one-out errors, so ``solver="auto"`` means that one here.
    kernels : iterable of kernels, or "auto"
        Of kernels that tie, the first wins. One that cannot be fitted, as when it overflows, is
        skipped with a warning. "auto" is the search of the estimators' ``kernel="auto"``. For a
        `PerToken` its kernels are causal, unless the model has a kernel that is not.
    X : array of shape (n, tokens, d), list of (tokens_i, d) arrays, or a batch
    y : array of shape (n,), or (n, targets) for regression
    sample_weight, groups : array of shape (n,), optional
        As for ``model.fit``.

    Returns
    -------
    KernelRidge or KernelRidgeClassifier
        A fitted clone. Its ``kernel_`` is the winner. ``candidates_`` lists a
        (kernel, alpha, error) for each kernel, in the order tried. With "auto", those errors are on
        the samples that were searched.

    Examples
    --------
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(100, n_keys=4, d=3)
    >>> y = (X[:, 1:, 0] ** 2).mean(axis=1)
    >>> kernels = [rk.MLPKernel(), rk.AttentionKernel()]
    >>> rk.select_kernel(rk.KernelRidge(), kernels, X, y).kernel_
    AttentionKernel()
    """
    if not isinstance(model, RidgeBase):
        raise ParameterError(
            f"model must be a KernelRidge or KernelRidgeClassifier, got {model!r}. Of a pipeline, "
            "pass pipeline[-1], with pipeline[:-1].fit_transform(X).",
            argument="model",
        )
    require_y(model, y)
    labels = Labels(y, sample_weight, groups)
    if isinstance(kernels, str):
        check_choice(kernels, "kernels, if it is no list,", ["auto"])
        searched: Model = clone(model).set_params(kernel="auto")
        is_causal = not isinstance(model.kernel, Kernel) or model.kernel.traits.causal
        searched._fit(X, labels, causal=is_causal)
        return searched.set_params(kernel=copy_kernel(searched.kernel_))
    if model.solver not in ("auto", "direct") or model.client is not None:
        raise UnsupportedError(
            'select_kernel needs the leave-one-out errors of solver="direct", without a client. '
            "Select on a subsample, as kernels='auto' does, or use scikit-learn's GridSearchCV."
        )
    if isinstance(kernels, Iterable):
        kernels = map(copy_kernel, kernels)
    candidates = check_kernels(kernels)

    X, flat = unwrap_batch(X), [kernel.traits.flat for kernel in candidates]
    is_rows = any(flat) and not isinstance(X, PerToken) and not is_text(X) and is_table(X)
    samples = as_batch(clone(model), X, reset=True) if is_rows or all(flat) else as_samples(X)

    best: tuple[float, Model, list[Warning]] | None = None
    failures: list[tuple[Kernel, ValueError]] = []
    tried: list[Candidate] = []
    for kernel, gram in _with_shared_grams(candidates, samples, model.n_jobs):
        candidate: Model = clone(model).set_params(kernel=kernel, solver="direct")
        data = X if is_rows and not kernel.traits.flat else samples  # To refuse a table.
        reported: list[Warning] = []  # Only the winner's warnings reach the user.
        try:
            error = candidate._fit(data, labels, reported.append, gram)
        except ValueError as failure:
            failures.append((kernel, failure.with_traceback(None)))  # That would hold its matrix.
            tried.append(Candidate(kernel, None, np.inf))
            continue
        tried.append(Candidate(kernel, candidate.alpha_, candidate.loo_error_ or 0.0))
        if best is None or error < best[0]:
            best = error, candidate, reported
    if best is None:  # Most likely the data are at fault, and every kernel said the same.
        raise failures[0][1]
    _, winner, reported = best
    skipped = [DataWarning(compose("Skipped {!r}: {}", *each)) for each in failures]
    if winner.loo_error_ == np.inf and len(tried) > 1:
        raise InputError(
            "No kernel has a finite held-out error, so none can be chosen. Give more samples or "
            "groups, or raise alpha."
        )
    for warning in (*skipped, *reported):
        warn(warning)
    winner.candidates_ = tried
    return winner.set_params(solver=model.solver)


def _with_shared_grams(
    kernels: list[Kernel], samples: Samples, n_jobs: int | None
) -> Iterator[tuple[Kernel, FloatArray | None]]:
    """Yield the kernels in order, each with its matrix if that was computed with others."""
    size = 8 * len(samples) ** 2
    for part in row_parts(len(kernels), size, max(min(_BYTES_HELD, available_bytes() // 4), 1)):
        some, known = kernels[part], dict[int, FloatArray]()
        with suppress(ValueError):  # Each is then fitted alone, and the culprit is skipped.
            for numbers in sharing_groups(some, samples) if samples else ():
                together = grams([some[number] for number in numbers], samples, n_jobs=n_jobs)
                known |= zip(numbers, together, strict=True)
        for number, kernel in enumerate(some):
            yield kernel, known.pop(number, None)

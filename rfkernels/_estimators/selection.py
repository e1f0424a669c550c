"""Choose among kernels by exact leave-one-out."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

from numpy.typing import ArrayLike
from sklearn.base import clone

from rfkernels._base.checks import FloatArray
from rfkernels._base.parts import row_parts
from rfkernels._estimators.base import RidgeBase
from rfkernels._estimators.inputs import own_kernel
from rfkernels._estimators.review import warn
from rfkernels._kernels.base import Kernel, read
from rfkernels._kernels.several import check_kernels, grams, sharing_groups
from rfkernels._runtime.memory import available_bytes

Model = TypeVar("Model", bound=RidgeBase)

_BYTES_HELD = 2**30  # In matrices that wait for their fit; or a quarter of the free memory.


def select_kernel(
    model: Model,
    kernels: Iterable[Kernel],
    X: object,
    y: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> Model:
    """Fit `model` with each kernel, and return the fit with the least leave-one-out error.

    A kernel costs one Gram matrix and one decomposition, however many ridges are tried, and
    kernels share their dot products as in `grams`. The winner is not fitted again.
    Samples that dominate a kernel's fit count against it, as if they
    were predicted by the mean; a warning says so if that decides the choice.

    Parameters
    ----------
    model : KernelRidge or KernelRidgeClassifier
        Gives every setting but the kernel, and is not changed. Only the direct solver computes
        leave-one-out errors, so ``solver="auto"`` means that one here.
    kernels : iterable of kernels
        Of kernels that tie, the first wins. One that cannot be fitted, as when it overflows, is
        skipped with a warning.
    X : array of shape (n, tokens, d), list of (tokens_i, d) arrays, or Sequences
    y : array of shape (n,), or (n, targets) for regression
    sample_weight, groups : array of shape (n,), optional
        As for ``model.fit``.

    Returns
    -------
    model
        A fitted clone. Its ``kernel_`` is the winner and its ``loo_error_`` the winning error.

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
        raise ValueError(f"model must be a KernelRidge or KernelRidgeClassifier, got {model!r}.")
    if model.solver not in ("auto", "direct") or model.client is not None:
        raise ValueError(
            'select_kernel needs the leave-one-out errors of solver="direct", without a client. '
            "Select on a subsample, or use scikit-learn's GridSearchCV."
        )
    if isinstance(kernels, Iterable) and not isinstance(kernels, str):
        kernels = map(own_kernel, kernels)
    candidates = check_kernels(kernels)

    best: tuple[float, Model, list[str]] | None = None
    failures: list[tuple[Kernel, ValueError]] = []
    scores: list[tuple[float, Kernel]] = []
    for kernel, data, gram in _with_shared_grams(candidates, X, model.n_jobs):
        candidate: Model = clone(model).set_params(kernel=kernel, solver="direct")
        findings: list[str] = []
        try:
            error = candidate._fit(data, y, sample_weight, groups, findings.append, gram)
        except ValueError as failure:
            failures.append((kernel, failure.with_traceback(None)))  # That would hold its matrix.
            continue
        scores.append((candidate.loo_error_ or 0.0, kernel))
        if best is None or error < best[0]:
            best = error, candidate, findings
    if best is None:  # Most likely the data are at fault, and every kernel said the same.
        raise failures[0][1]
    least, rival = min(scores, key=lambda score: score[0])
    if least < (best[1].loo_error_ or 0.0):
        best[2].append(
            f"{rival!r} has the least loo_error_, {least:.3g}, but only without some samples that "
            "dominate its fit, so it was passed over. Fit it alone to see which they are."
        )
    # What was found in a loser's fit is no concern of the user's.
    for finding in [f"Skipped {kernel!r}: {failure}" for kernel, failure in failures] + best[2]:
        warn(finding)
    return best[1].set_params(solver=model.solver)


def _with_shared_grams(
    kernels: list[Kernel], X: object, n_jobs: int | None
) -> Iterator[tuple[Kernel, object, FloatArray | None]]:
    """Yield the kernels in order, with their input, and their matrix if it came with others."""
    samples = None
    with suppress(ValueError):  # The fits will tell.
        samples = read(kernels[0], X)
    size = 8 * len(samples or ()) ** 2
    for part in row_parts(len(kernels), size, max(min(_BYTES_HELD, available_bytes() // 4), 1)):
        some, known = kernels[part], dict[int, FloatArray]()
        with suppress(ValueError):  # Each is then fitted alone, and the culprit is skipped.
            for numbers in sharing_groups(some, samples) if samples else ():
                together = grams([some[number] for number in numbers], samples, n_jobs=n_jobs)
                known |= zip(numbers, together, strict=True)
        for number, kernel in enumerate(some):
            yield kernel, samples if number in known else X, known.pop(number, None)

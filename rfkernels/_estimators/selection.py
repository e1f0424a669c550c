"""Choose among kernels by exact leave-one-out."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone, is_classifier

from rfkernels._base.checks import FloatArray, check_choice
from rfkernels._base.parts import row_parts
from rfkernels._base.samples import PerToken, as_samples, is_cross
from rfkernels._base.sequences import Sequences
from rfkernels._estimators.base import RidgeBase
from rfkernels._estimators.fitting import Options
from rfkernels._estimators.inputs import own_kernel
from rfkernels._estimators.review import ignore, warn, warn_of_data
from rfkernels._estimators.search import Candidate, Search, queries_for, subsample
from rfkernels._kernels.activations.relu import AttentionKernel
from rfkernels._kernels.base import Kernel, read
from rfkernels._kernels.several import check_kernels, grams, sharing_groups
from rfkernels._runtime.memory import available_bytes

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
    kernels share their dot products as in `grams`. The winner is not fitted again.
    Samples that dominate a kernel's fit count against it, with their left-out errors or at worst
    the mean's; a warning says so if that decides the choice.

    Parameters
    ----------
    model : KernelRidge or KernelRidgeClassifier
        Gives every setting but the kernel, and is not changed. Only the direct solver computes
        leave-one-out errors, so ``solver="auto"`` means that one here.
    kernels : iterable of kernels, or "auto"
        Of kernels that tie, the first wins. One that cannot be fitted, as when it overflows, is
        skipped with a warning. "auto" is a staged search among attention kernels, the set kernel
        and their combinations, scaled to the data. It looks at up to 1,500 samples, and then fits
        the winner to them all with the model's own solver. For the single tokens of a `PerToken`,
        its kernels are causal only if the model's is.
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
        raise ValueError(
            f"model must be a KernelRidge or KernelRidgeClassifier, got {model!r}. Of a pipeline, "
            "pass pipeline[-1], with pipeline[:-1].fit_transform(X)."
        )
    if isinstance(kernels, str):
        check_choice(kernels, "kernels, if it is no list,", ["auto"])
        return _search(model, X, y, sample_weight, groups)
    if model.solver not in ("auto", "direct") or model.client is not None:
        raise ValueError(
            'select_kernel needs the leave-one-out errors of solver="direct", without a client. '
            "Select on a subsample, as kernels='auto' does, or use scikit-learn's GridSearchCV."
        )
    if isinstance(kernels, Iterable):
        kernels = map(own_kernel, kernels)
    candidates = check_kernels(kernels)

    best: tuple[float, Model, list[str]] | None = None
    failures: list[tuple[Kernel, ValueError]] = []
    tried: list[Candidate] = []
    for kernel, data, gram in _with_shared_grams(candidates, X, model.n_jobs):
        candidate: Model = clone(model).set_params(kernel=kernel, solver="direct")
        findings: list[str] = []
        try:
            error = candidate._fit(data, y, sample_weight, groups, findings.append, gram)
        except ValueError as failure:
            failures.append((kernel, failure.with_traceback(None)))  # That would hold its matrix.
            tried.append(Candidate(kernel, None, np.inf))
            continue
        tried.append(Candidate(kernel, candidate.alpha_, candidate.loo_error_ or 0.0))
        if best is None or error < best[0]:
            best = error, candidate, findings
    if best is None:  # Most likely the data are at fault, and every kernel said the same.
        raise failures[0][1]
    best[2].extend(_warnings_on_choice(tried, best[1].loo_error_ or 0.0))
    # What was found in a loser's fit is no concern of the user's.
    for finding in [f"Skipped {kernel!r}: {failure}" for kernel, failure in failures] + best[2]:
        warn(finding)
    best[1].candidates_ = tried
    return best[1].set_params(solver=model.solver)


def _search(model: Model, X: object, y: object, weights: object, groups: object) -> Model:
    X = as_samples(X)
    reader = AttentionKernel(query="first" if is_cross(X) else "all")
    probe: Model = clone(model).set_params(kernel=reader)
    _, task, _ = probe._read_task(X, y, weights, groups, ignore, is_checked=True)
    rows, queries = subsample(X, task, is_classifier(model)), queries_for(X)
    own = model.kernel.get_params() if isinstance(model.kernel, Kernel) else {}
    is_causal = any(value for name, value in own.items() if name.endswith("causal"))
    settings = Options.of(probe), is_causal and isinstance(X, PerToken)
    if queries == ["mean"] and isinstance(X, Sequences):
        longer = rows[X.lengths[rows] > 1]
        if len(longer) > len(rows) / 2:
            query = Search(X, task, longer, *settings).best_start(queries_for(X[longer])).query
            if query != "mean":
                warn(
                    f'query="{query}" suits most sequences better, but was left out of the search, '
                    f"since sequence {X.lengths.argmin()} has one token, and so would have no key. "
                    "Drop such sequences, or repeat their token."
                )
    search = Search(X, task, rows, *settings)
    search.explore(queries)

    failures = []
    for kernel, _, error in search.ranking:
        best: Model = clone(model).set_params(kernel=kernel)
        try:
            best._fit(X, y, weights, groups, warn_of_data)
        except ValueError as failure:  # It may overflow on a sample that the search did not see.
            failures.append(failure.with_traceback(None))
            continue
        if failures:
            warn(f"Skipped {len(failures)} kernels that did better on a subsample: {failures[0]}")
        else:  # Less than this may be the handicap of a special token.
            for finding in _warnings_on_choice(search.candidates, error / (1 + len(rows) ** -0.5)):
                warn(finding)
        best.candidates_ = search.candidates
        return best
    raise failures[0]


def _warnings_on_choice(tried: list[Candidate], winning_error: float) -> Iterator[str]:
    rival, _, least = min(tried, key=lambda each: each.error)
    if least == np.inf and len(tried) > 1:
        yield (
            "No kernel has a finite left-out error, so the choice among them is arbitrary. Give "
            "more samples or groups, or raise alpha."
        )
    if least < winning_error:
        yield (
            f"{rival!r} has the least loo_error_, {least:.3g}, but only without some samples that "
            "dominate its fit, so it was passed over. Fit it alone to see which they are."
        )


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

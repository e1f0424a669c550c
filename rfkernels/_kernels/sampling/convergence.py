"""Measure how fast a finite width approaches the exact kernel."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from rfkernels._base.checks import FloatArray, IntArray, check_integer, must_be, real_array
from rfkernels._gram.batch import plan_tiles, write_mirrored
from rfkernels._kernels.base import Kernel, check_kernel, read
from rfkernels._kernels.combined import Combinable
from rfkernels._kernels.sampling.layer import Layer, NoHeadsError, by_heads
from rfkernels._kernels.sampling.sampled import SamplingWarning, sampled_layer, squared_gram_norms
from rfkernels._kernels.sampling.seeds import Draw, check_seed
from rfkernels._runtime.memory import require_memory
from rfkernels._runtime.threads import blas_threads, thread_count
from rfkernels.exceptions import InputError, NumericalError

# The variance across heads is estimated from at least this many, however small the widths.
_FEWEST_HEADS = 512
_SEEDS = 16  # And that of a user's layer, or of a transformer, from this many draws.

Sampler = Callable[[Any, int, int], ArrayLike]


@dataclass(frozen=True, eq=False)
class Convergence:
    """The error of the finite-width Gram matrix at each width, as `convergence` describes it."""

    widths: IntArray
    errors: FloatArray
    expected_errors: FloatArray

    @property
    def slope(self) -> float:
        """The least-squares slope of log error against log width; -1/2 in theory."""
        if len(set(self.widths)) < 2 or not self.errors.all():
            raise NumericalError("A slope needs two different widths, and errors above zero.")
        return float(np.polyfit(np.log(self.widths), np.log(self.errors), 1)[0])


def convergence(
    kernel: Kernel,
    X: object,
    widths: Iterable[int],
    *,
    seed: int = 0,
    head_dim: int | None = None,
    sampler: Sampler | None = None,
    n_jobs: int | None = None,
) -> Convergence:
    """Compare ``kernel.finite(width)(X)`` with ``kernel(X)`` at several widths.

    The widths share their heads, so all of them together cost as much as the largest. A
    transformer's heads depend on each other, so it is sampled with 16 further seeds at each width.
    Its `expected_errors` leave out its bias, and with the default heads its slope is about -1/4.

    Parameters
    ----------
    kernel : kernel
        An exact kernel, or a softmax kernel far wider than `widths`, which stands for its limit.
    X, n_jobs
        As for calling the kernel.
    widths : iterable of int
        The numbers of heads to compare, or a transformer's widths.
    seed : int
        Names the heads, as in ``kernel.finite``.
    head_dim : int, optional
        As in ``kernel.finite``. The errors then level off at the distance between this layer's own
        limit and the exact kernel, which `expected_errors` leaves out.
    sampler : callable, optional
        ``sampler(X, width, seed)`` returns the (n, n) Gram matrix of a layer of your own, which is
        then compared in place of ``kernel.finite(width)``. It is called once for each width.
        `expected_errors` stays that of the kernel's own heads; if it has none, the sampler is
        called with 16 further seeds at the least width.

    Returns
    -------
    result
        With ``widths``, ``errors`` (relative, in Frobenius norm) and ``expected_errors`` (their
        root mean square over seeds, from the variance across heads), all of shape (n_widths,),
        and the fitted log-log ``slope``.

    Warns
    -----
    RuntimeWarning
        When the features are too heavy-tailed for `expected_errors` to be trusted, or a softmax
        kernel is too narrow to stand for its limit.

    Examples
    --------
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(30, n_keys=4, d=8)
    >>> result = rk.convergence(rk.AttentionKernel(), X, [10, 100, 1000])
    >>> result.expected_errors.round(2).tolist(), round(result.slope, 1)
    ([0.6, 0.19, 0.06], -0.5)
    """
    if not (isinstance(widths, Iterable) and (listed := list(widths))):
        raise must_be("widths", "a list of at least one integer", widths)
    checked = [check_integer(width, f"widths[{i}]", minimum=1) for i, width in enumerate(listed)]
    seed, n_jobs = check_seed(seed), thread_count(n_jobs)
    if sampler is not None and not callable(sampler):
        raise must_be("sampler", "a function of (X, width, seed)", sampler)
    samples, traits, layer = read(check_kernel(kernel), X), kernel.traits, None
    # Left out, head_dim is the kernel's default, and a softmax kernel has one of its own.
    options = {} if head_dim is None else {"head_dim": head_dim}

    def finite(width: int, seed: int) -> Kernel:
        return cast(Combinable, kernel).finite(width, seed=seed, **options)

    if not traits.deep:
        try:
            layer = sampled_layer(finite(max(*checked, _FEWEST_HEADS), seed), samples)
        except NoHeadsError:
            if sampler is None:
                raise
    n = len(samples)
    require_memory(3 * 8 * n**2, f"Comparing {n:,} x {n:,} matrices", "Pass fewer sequences.")
    exact = kernel(samples, n_jobs=n_jobs)
    largest = float(exact.max(initial=0))
    if largest == 0:
        raise InputError("The Gram matrix of X is empty or zero, so no error is relative to it.")
    exact /= largest  # Fourth powers of the features must neither overflow nor underflow.

    def users_gram(width: int, seed: int) -> FloatArray:
        assert sampler is not None
        gram = real_array(sampler(X, width, seed), "The sampler's result")
        if gram.shape != exact.shape:
            raise InputError(f"sampler must return shape {exact.shape}, but gave {gram.shape}.")
        return gram / largest

    widths_array = np.array(checked, dtype=np.int64)
    distances: dict[int, Any]
    variance: Any
    if traits.deep:

        def own_gram(width: int, seed: int) -> FloatArray:
            return np.asarray(finite(width, seed)(samples, n_jobs=n_jobs) / largest)

        # It need not fall as 1 / width, so each width has its own.
        by_width = {w: _variance_across_seeds(own_gram, w, seed) for w in dict.fromkeys(checked)}
        distances = {w: np.linalg.norm(own_gram(w, seed) - exact) for w in by_width}
        variance = np.array([by_width[width] for width in checked])
    elif layer is None:
        distances, variance = {}, _variance_across_seeds(users_gram, min(checked), seed)
    else:
        with blas_threads(n_jobs):
            distances, variance = _errors_by_width(layer, checked, exact, largest, n_jobs)
    if sampler is not None:
        distances = {w: np.linalg.norm(users_gram(w, seed) - exact) for w in dict.fromkeys(checked)}
    shares = 1 / widths_array
    if traits.finite and variance > 0:
        own = sampled_layer(kernel, samples).draw
        same_heads = sampler is None and own.seed == seed and head_dim in (None, own.head_dim)
        shares = _against_sampled(own, widths_array, same_heads)
    norm = np.linalg.norm(exact)
    errors = np.array([distances[width] for width in checked]) / norm
    return Convergence(widths_array, errors, np.sqrt(variance * shares) / norm)


def _errors_by_width(
    layer: Layer, widths: list[int], exact: FloatArray, unit: float, n_threads: int
) -> tuple[dict[int, Any], float]:
    """Each width's distance from `exact`, and one head's variance summed over the entries.

    All come from one pass over the heads. Matrices are in units of `unit`.
    """
    if layer.all_alike:
        return dict.fromkeys(widths, 0.0), 0.0
    total = np.zeros_like(exact)  # The sum of the Gram matrices of the heads seen so far.
    distances, squares, seen, size = {}, [], 0, layer.head.features
    for group in by_heads([layer], n_threads):
        group *= (layer.width / unit) ** 0.5
        squares.append(squared_gram_norms(layer, group))
        first, last = seen, seen + group.shape[1] // size
        for stop in sorted({width for width in widths if first < width < last} | {last}):
            features = group[:, (seen - first) * size : (stop - first) * size]
            for tile in plan_tiles(layer):
                more = layer.inner(layer, tile, features[tile.rows], features[tile.columns])
                write_mirrored(total, tile, total[tile] + more)
            seen = stop
            if seen in widths:
                distances[seen] = np.linalg.norm(total / seen - exact)

    head_squares = np.concatenate(squares)
    if reason := layer.heavy_tail() or _rests_on_few(head_squares):
        warnings.warn(
            f"The features are heavy-tailed, so expected_errors cannot be trusted: {reason}",
            SamplingWarning,
            stacklevel=3,
        )
    return distances, max(head_squares.sum() - np.vdot(total, total) / seen, 0) / (seen - 1)


def _rests_on_few(head_squares: FloatArray) -> str | None:
    if np.count_nonzero(head_squares) < 10 or 2 * head_squares.max() >= head_squares.sum():
        return (
            f"it rests on at most a few of {len(head_squares):,} heads. "
            "Use a larger width, or a bias that silences fewer heads."
        )
    return None


def _variance_across_seeds(gram: Callable[[int, int], FloatArray], width: int, seed: int) -> float:
    """The variance for one head, if that of `width` heads is 1 / `width` of it."""
    grams = (gram(width, (seed + 1 + step) % 2**64) for step in range(_SEEDS))
    return width * float(np.mean([np.sum((a - b) ** 2) / 2 for a, b in pairwise(grams)]))


def _against_sampled(own: Draw, widths: IntArray, same_heads: bool) -> FloatArray:
    """The variance's factor in place of 1 / width, if the reference is sampled too."""
    if 4 * widths.max() > own.width:
        warnings.warn(
            f"The kernel has only {own.width:,} sampled heads, so its own error shows at width "
            f"{widths.max():,}. Give it a width of at least {4 * widths.max():,}.",
            SamplingWarning,
            stacklevel=3,
        )
    return np.abs(1 / widths + (-1 if same_heads else 1) / own.width)

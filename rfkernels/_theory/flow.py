"""The predictions of a kernel model during gradient flow on the squared loss."""

import warnings

import numpy as np
from numpy.typing import ArrayLike

from rfkernels._base.checks import FloatArray, bad_input, must_be, numeric_array, real_array
from rfkernels._base.labels import by_rows
from rfkernels._base.parts import row_parts
from rfkernels._gram.batch import Batch
from rfkernels._gram.matrix import gram_matrix
from rfkernels._kernels.base import Kernel, bind, check_kernel, read, read_against
from rfkernels._runtime.memory import allocate
from rfkernels._solvers.arrays import RoundingWarning, Scaling, eigh, rounding_level
from rfkernels._theory.empirical import graded_eigh, require_room

_NEGLIGIBLE = 1e-6  # As a share of y.
_EARLY = 0.01  # Of the time in which an eigenvalue at the level of rounding decays.


def gradient_flow(
    kernel: Kernel, X: object, y: ArrayLike, X_new: object, times: ArrayLike
) -> FloatArray:
    """Predict with a model that follows the gradient of ``sum((f(X) - y) ** 2) / 2`` from f = 0.

    With K = ``kernel(X)``, the prediction at time t is::

        kernel(X_new, X) @ inv(K) @ (I - expm(-t K)) @ y

    For a tangent kernel, that is what small steps of gradient descent give at infinite width, at
    t = steps * learning rate. A real network starts from a random function: train its output less
    its initial output. If its loss is a mean of squares, t = 2 * steps * learning rate / n.

    Parameters
    ----------
    kernel : any kernel
    X : array of shape (n, tokens, d), list of (tokens_i, d) arrays, or Sequences
        The training samples.
    y : array of shape (n, ...)
        Their labels.
    X_new : array, list or Sequences
        The m samples to predict, of the same kind as `X`.
    times : array of shape (k,), or a number
        At least 0. At ``np.inf`` the model interpolates y, or fits it by least squares.

    Returns
    -------
    ndarray of shape (k, m, ...), or (m, ...) for a single number

    Warns
    -----
    LinAlgWarning
        When a time is so long that eigenvalues which rounding hides would count, and when a few
        samples are so much larger than the rest that predictions for their like lose digits.

    Examples
    --------
    >>> import numpy as np
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(1, n_keys=1, d=3)
    >>> ntk = rk.AttentionKernel().ntk()  # It is 2 here, so f = 1 - exp(-2 t).
    >>> rk.gradient_flow(ntk, X, [1.0], X, [0, 0.5, np.inf]).round(3).tolist()
    [[0.0], [0.632], [1.0]]
    """
    train = read(check_kernel(kernel), X)
    new = read_against(kernel, X_new, train, "X_new")
    n, labels = len(train), real_array(by_rows(y, train, "y"), "y")
    if n == 0 or labels.shape[:1] != (n,):
        fault = f"needs a row for each of X's {n} sequences, but has shape {labels.shape}."
        raise bad_input("y", fault)
    instants = numeric_array(times, "times").astype(np.float64)
    if instants.ndim > 1 or not (instants >= 0).all():
        raise must_be("times", "a number or a list of numbers, at least 0", times)
    require_room(n, 4)

    x = bind(kernel, train)
    x_new = bind(kernel, new, "X_new", x.resolution)
    rates, modes, readout, cutoff = _decompose(x, instants.max(initial=0))
    columns = labels.reshape(n, -1)
    projected, visible = modes.T @ columns, rates > cutoff
    if (instants > _EARLY / cutoff).any():
        lost = np.abs(columns - modes @ (visible[:, np.newaxis] * projected)).max(axis=0)
        if (lost > _NEGLIGIBLE * np.abs(columns).max(axis=0)).any():
            warnings.warn(
                f"The Gram matrix is singular to rounding, so after time {_EARLY / cutoff:.1g} the "
                "predictions lose digits, and tend to those of a least-squares fit. Repeated "
                "sequences do this, and so does a kernel of few features.",
                RoundingWarning,
                stacklevel=2,
            )
    gains = _gains(rates, instants.ravel(), cutoff)
    shape = instants.size, len(new), projected.shape[1]
    predictions = allocate(shape, "array of predictions", "Ask for fewer times.")
    for part in row_parts(len(new), n):
        seen = gram_matrix(x_new[part], x, progress="auto") @ readout
        for at_time, gain in zip(predictions, gains, strict=True):
            at_time[part] = seen @ (gain[:, np.newaxis] * projected)
    return predictions.reshape(*instants.shape, len(new), *labels.shape[1:])


def _decompose(x: Batch, latest: float) -> tuple[FloatArray, FloatArray, FloatArray, float]:
    """The eigendecomposition as `graded_eigh` gives it, and the eigenvalues' rounding level."""
    gram = gram_matrix(x, progress="auto")
    diagonal = gram.diagonal().copy()
    scaling, cutoff = Scaling.of(diagonal, np.ones(len(x))), rounding_level(float(diagonal.sum()))
    # The graded routine is far slower, so it waits for a time at which the usual one would fail.
    if latest <= _EARLY / cutoff or not scaling.heavy.any():
        values, vectors = eigh(gram.T)
        return values, vectors, vectors, cutoff
    warnings.warn(
        f"Sample {diagonal.argmax()} of X is far larger than the rest: its kernel value with "
        f"itself is {diagonal.max():.3g}, where {scaling.level:.3g} is usual. Predictions for its "
        f"like are unreliable. {x.advice.uneven}",
        RoundingWarning,
        stacklevel=3,
    )
    return *graded_eigh(gram, vectors=True), scaling.cutoff


def _gains(rates: FloatArray, times: FloatArray, cutoff: float) -> FloatArray:
    """(1 - exp(-t rate)) / rate, for each time and each eigenvalue."""
    t = times[:, np.newaxis]
    gains: FloatArray = np.repeat(t, len(rates), axis=1)  # The limit at a rate of 0.
    with np.errstate(over="ignore"):
        gains[:, rates > 0] = -np.expm1(-t * rates[rates > 0]) / rates[rates > 0]
    # No prediction sees the null space, but a long time would magnify its rounding errors.
    gains[(t > 1 / cutoff) & (rates <= cutoff)] = 0
    return gains

"""The test error of ridge regression, predicted from the spectrum without training."""

import functools
from collections.abc import Callable
from typing import NamedTuple, NotRequired, TypedDict, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike

from rfkernels._base.checks import BoolArray, FloatArray, check_integer, check_real, real_array
from rfkernels._kernels.base import Kernel
from rfkernels._targets.sums import ONE, ZERO, high_precision, to_float
from rfkernels._targets.target import Target
from rfkernels._theory.assumptions import analytic_terms, dimension_of, model_of
from rfkernels._theory.energies import MeanSquare
from rfkernels._theory.spectra import effective_ridge, spectrum_of
from rfkernels.exceptions import ParameterError, UnsupportedError

_DEGREES_TRIED = (8, 16, 32, 64, 128, 256, 512, 1024)
_MOST_SAMPLES = 10**60
_UNLEARNED = 1e-6  # Modes this far below the threshold are not learned, and act as a ridge.


class _Setting(TypedDict):
    n_keys: int
    alpha: float
    noise_variance: NotRequired[float]
    standardize: NotRequired[bool]


@overload
def predict_test_error(f: Target, kernel: Kernel, n: int, **setting: Unpack[_Setting]) -> float: ...
@overload
def predict_test_error(
    f: Target, kernel: Kernel, n: ArrayLike, **setting: Unpack[_Setting]
) -> float | FloatArray: ...
def predict_test_error(
    f: Target,
    kernel: Kernel,
    n: ArrayLike,
    *,
    n_keys: int,
    alpha: float,
    noise_variance: float = 0.0,
    standardize: bool = False,
) -> float | FloatArray:
    """Predict the mean squared test error of ridge regression, without training.

    The model is ``KernelRidge(kernel, alpha=alpha, fit_intercept=False)`` on independent uniform
    unit tokens. The formula is the deterministic equivalent, an approximation to the mean over
    training sets. It is refused where it may be off by more than a third.

    Parameters
    ----------
    f : Target
    kernel : AttentionKernel or ExpAttentionKernel
        With the default offset and query; or its ``ntk()``, or a multiple of either.
    n : int, or array of them
        The number of training sequences.
    n_keys : int
        The number of keys in a sequence.
    alpha : float
        The ridge, as in ``(K + alpha * I) a = y``. It may be 0.
    noise_variance : float
        Of independent noise on the training labels and on the test labels alike. With
        `standardize`, it is added after the target is scaled.
    standardize : bool
        Shift and scale the target to mean 0 and variance 1 over the population.

    Returns
    -------
    float, or ndarray shaped like `n`

    Raises
    ------
    UnsupportedError
        If at some `n` the error lies in chance gaps between the training points, which the formula
        leaves out. That takes few dimensions, little noise and a small ridge.
        `empirical_learning_curve` works there.

    Examples
    --------
    >>> import numpy as np
    >>> import rfkernels as rk
    >>> f = rk.targets.key_power(np.eye(16)[0], 2)
    >>> rk.predict_test_error(
    ...     f, rk.AttentionKernel(), [256, 1024, 2048], n_keys=16, alpha=1e-6, standardize=True
    ... ).round(3).tolist()
    [0.784, 0.137, 0.025]
    """
    sizes = real_array(n, "n")
    if (sizes < 1).any():
        raise ParameterError(f"n must be at least 1, got {sizes.min():g}.", argument="n")
    curves = _Curves(f, kernel, n_keys, standardize, "predict_test_error")
    curve = curves.of(alpha, noise_variance)
    errors = np.array([curve(size).trusted() for size in sizes.flat]).reshape(sizes.shape)
    return errors if errors.ndim else float(errors)


def samples_needed(
    f: Target,
    kernel: Kernel,
    error: float,
    *,
    n_keys: int,
    alpha: float,
    noise_variance: float = 0.0,
    standardize: bool = False,
) -> int:
    """Find the number of training sequences at which `predict_test_error` first falls to `error`.

    With little ridge a learning curve can rise again after a dip. The search moves up in steps
    of 5%, so it finds any dip wider than that. It is refused if the prediction there is.

    Parameters
    ----------
    f, kernel, n_keys, alpha, noise_variance, standardize
        As for `predict_test_error`.
    error : float
        The mean squared test error to reach. It must exceed `noise_variance`.

    Returns
    -------
    int

    Examples
    --------
    >>> import numpy as np
    >>> import rfkernels as rk
    >>> f = rk.targets.key_power(np.eye(16)[0], 2)
    >>> rk.samples_needed(f, rk.AttentionKernel(), 0.1, n_keys=16, alpha=1e-6, standardize=True)
    1178
    """
    goal = check_real(error, "error", minimum=0, exclusive=True)
    curve = _Curves(f, kernel, n_keys, standardize, "samples_needed").of(alpha, noise_variance)
    if goal <= noise_variance:
        raise ParameterError(
            f"error={error!r} cannot be reached: the test error includes the noise on the test "
            f"labels, so it stays above noise_variance={noise_variance!r}.",
            argument="error",
        )
    too_few, enough = 0, 1
    while curve(enough).error > goal:
        too_few, enough = enough, enough + enough // 20 + 1
        if enough > _MOST_SAMPLES:
            raise OverflowError(f"error={error!r} needs over {_MOST_SAMPLES:.0e} sequences.")
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (middle, enough) if curve(middle).error > goal else (too_few, middle)
    curve(enough).trusted()  # Gaps only add to the error, so smaller n need no check.
    return enough


class _Prediction(NamedTuple):
    n: float
    error: float
    has_gaps: bool  # So that the true error may be over a third higher.

    def trusted(self) -> float:
        if self.has_gaps:
            raise UnsupportedError(
                f"At n={self.n:.6g} the predicted error may be far too low: in so few dimensions "
                "and with so little ridge, much of the error lies in chance gaps between the "
                "training points. Raise alpha, or measure it with empirical_learning_curve(kernel, "
                "X, f, n, alpha=alpha), on a larger X from datasets.sphere_sequences."
            )
        return self.error


class _Modes(NamedTuple):
    """The eigenvalues and the target's energies up to some degree, and the sums of the rest."""

    eigenvalues: FloatArray
    multiplicities: FloatArray
    energies: FloatArray
    of_keys: BoolArray  # Whether each varies with the keys.
    edge: float  # No eigenvalue left out is larger.
    trace_left: float
    energy_left: float


class _Curves:
    """The predicted errors for one target and kernel."""

    @high_precision()
    def __init__(
        self, f: Target, kernel: Kernel, n_keys: int, standardize: bool, caller: str
    ) -> None:
        self._d = dimension_of(f, minimum=2)
        alternative = "empirical_learning_curve measures that of KernelRidge for any kernel."
        self._model = model_of(kernel, self._d, caller, alternative, with_spectrum=True)
        self._n_keys = check_integer(n_keys, "n_keys", minimum=1)
        self._modes = functools.cache(self._build_modes)

        whole = MeanSquare(analytic_terms(f, caller), self._d, self._n_keys)
        scale = ONE
        if standardize:
            constant = whole.energies.pop((0, 0), ZERO)
            if (scale := whole.total) <= constant.scaleb(-28):
                raise ParameterError("The target is constant, so it cannot be standardized.")
        self._energies = {p: to_float(e / scale, "An energy") for p, e in whole.energies.items()}
        self._tail = to_float(whole.tail / scale, "An energy")

    def of(self, alpha: float, noise_variance: float) -> Callable[[float], _Prediction]:
        alpha = check_real(alpha, "alpha", minimum=0)
        noise = check_real(noise_variance, "noise_variance", minimum=0)
        return functools.partial(self._predict, alpha, noise)

    def _predict(self, alpha: float, noise: float, n: float) -> _Prediction:
        for max_degree in _DEGREES_TRIED:
            modes = self._modes(max_degree)
            ridge = alpha + modes.trace_left
            threshold = effective_ridge(modes.eigenvalues, modes.multiplicities, ridge, float(n))
            margin = 1e-2 if max_degree == _DEGREES_TRIED[-1] else _UNLEARNED
            if modes.edge <= margin * threshold and threshold > 0:
                learned = modes.eigenvalues / (modes.eigenvalues + threshold)
                missed = threshold / (modes.eigenvalues + threshold)
                # n − Σ m L², written without the subtraction.
                slack = float(modes.multiplicities @ (learned * missed)) + ridge / threshold
                residuals = modes.energies * missed**2
                error = residuals.sum() + modes.energy_left + noise
                depth = residuals @ learned / error if error else 0.0
                has_gaps = self._has_gaps(modes, learned, n / slack, depth)
                return _Prediction(n, float(n / slack * error), has_gaps)
        raise UnsupportedError(
            f"At d={self._d}, n={n:.3g} sequences learn harmonics of too high a degree for the "
            f"spectrum, which is computed up to degree {_DEGREES_TRIED[-1]}."
        )

    def _has_gaps(self, modes: _Modes, learned: FloatArray, overfit: float, depth: float) -> bool:
        """Whether the error depends too much on where the training points happen to lie.

        The formula takes the eigenfunctions for independent Gaussians, which leave no gaps. The
        part of the error that comes from the draw is ``overfit - 1`` times the rest. A gap matters
        more the larger the `depth`, the share of the error in modes that are learned elsewhere. And
        gaps even out as the learned modes span more dimensions: those of the query's sphere, and of
        the keys' as far as they vary with them. benchmarks/curve_accuracy.py tests the constants.
        """
        counts = modes.multiplicities * learned
        of_keys = counts[modes.of_keys].sum() / (counts.sum() or 1.0)
        dimensions = (self._d - 1) * (1 + of_keys * min(self._n_keys, 2))
        return bool((overfit - 1) * (1 + 5 * depth) > dimensions / 2)

    def _build_modes(self, max_degree: int) -> _Modes:
        spectrum = spectrum_of(self._model, self._d, self._n_keys, max_degree)
        table, energy_left = np.zeros((max_degree + 1, max_degree + 1)), self._tail
        for pair, energy in self._energies.items():
            if max(pair) <= max_degree:
                table[pair] = energy
            else:
                energy_left += energy
        trace_left = spectrum.trace - float(spectrum.multiplicities @ spectrum.eigenvalues)
        return _Modes(
            spectrum.eigenvalues,
            spectrum.multiplicities,
            table[tuple(spectrum.degrees.T)],
            spectrum.degrees[:, 1] > 0,
            spectrum.eigenvalues[spectrum.degrees.max(axis=1) == max_degree].max(),
            trace_left if trace_left > 1e-13 * spectrum.trace else 0.0,  # Else it is rounding.
            energy_left,
        )

"""The test error of ridge regression, predicted from the spectrum without training."""

import functools
from typing import NamedTuple, NotRequired, TypedDict, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike

from rfkernels._base.checks import FloatArray, check_integer, check_real, real_array
from rfkernels._kernels.base import Kernel
from rfkernels._targets.sums import ONE, ZERO, high_precision, to_float
from rfkernels._targets.target import Target
from rfkernels._theory.assumptions import analytic_terms, dimension_of, model_of
from rfkernels._theory.energies import MeanSquare
from rfkernels._theory.spectra import effective_ridge, spectrum_of
from rfkernels.exceptions import ParameterError, UnsupportedError

_DEGREES_TRIED = (8, 16, 32, 64, 128, 256, 512, 1024)
_MOST_SAMPLES = 10**60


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
    training sets. It is close from d = 6 on. Below that, with a small ridge, it can be up to ten
    times too low, since the error then lies in the chance gaps between training points.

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
    curve = _Curve(f, kernel, n_keys, alpha, noise_variance, standardize, "predict_test_error")
    errors = np.array([curve(size) for size in sizes.flat]).reshape(sizes.shape)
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
    of 5%, so it finds any dip wider than that.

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
    curve = _Curve(f, kernel, n_keys, alpha, noise_variance, standardize, "samples_needed")
    if goal <= noise_variance:
        raise ParameterError(
            f"error={error!r} cannot be reached: the test error includes the noise on the test "
            f"labels, so it stays above noise_variance={noise_variance!r}.",
            argument="error",
        )
    too_few, enough = 0, 1
    while curve(enough) > goal:
        too_few, enough = enough, enough + enough // 20 + 1
        if enough > _MOST_SAMPLES:
            raise OverflowError(f"error={error!r} needs over {_MOST_SAMPLES:.0e} sequences.")
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (middle, enough) if curve(middle) > goal else (too_few, middle)
    return enough


class _Modes(NamedTuple):
    """The eigenvalues and the target's energies up to some degree, and the sums of the rest."""

    eigenvalues: FloatArray
    multiplicities: FloatArray
    energies: FloatArray
    edge: float  # No eigenvalue left out is larger.
    trace_left: float
    energy_left: float


class _Curve:
    """The predicted error as a function of n."""

    @high_precision()
    def __init__(
        self,
        f: Target,
        kernel: Kernel,
        n_keys: int,
        alpha: float,
        noise_variance: float,
        standardize: bool,
        caller: str,
    ) -> None:
        self._d = dimension_of(f, minimum=2)
        alternative = "empirical_learning_curve predicts that of KernelRidge for any kernel."
        self._model = model_of(kernel, self._d, ("attention", "exp"), caller, alternative)
        self._n_keys = check_integer(n_keys, "n_keys", minimum=1)
        self._alpha = check_real(alpha, "alpha", minimum=0)
        self._noise = check_real(noise_variance, "noise_variance", minimum=0)
        self._modes = functools.cache(self._build_modes)

        whole = MeanSquare(analytic_terms(f, caller), self._d, self._n_keys)
        scale = ONE
        if standardize:
            constant = whole.energies.pop((0, 0), ZERO)
            if (scale := whole.total) <= constant.scaleb(-28):
                raise ParameterError("The target is constant, so it cannot be standardized.")
        self._energies = {p: to_float(e / scale, "An energy") for p, e in whole.energies.items()}
        self._tail = to_float(whole.tail / scale, "An energy")

    def __call__(self, n: float) -> float:
        for max_degree in _DEGREES_TRIED:
            modes = self._modes(max_degree)
            ridge = self._alpha + modes.trace_left
            threshold = effective_ridge(modes.eigenvalues, modes.multiplicities, ridge, float(n))
            # Modes this far below the threshold are not learned, and act as a ridge.
            margin = 1e-2 if max_degree == _DEGREES_TRIED[-1] else 1e-6
            if modes.edge <= margin * threshold and threshold > 0:
                learned = modes.eigenvalues / (modes.eigenvalues + threshold)
                missed = threshold / (modes.eigenvalues + threshold)
                # n − Σ m L², written without the subtraction.
                slack = modes.multiplicities @ (learned * missed) + ridge / threshold
                bias = modes.energies @ missed**2 + modes.energy_left
                return float(n / slack * (bias + self._noise))
        raise UnsupportedError(
            f"At d={self._d}, n={n:.3g} sequences learn harmonics of too high a degree for the "
            f"spectrum, which is computed up to degree {_DEGREES_TRIED[-1]}."
        )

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
            spectrum.eigenvalues[spectrum.degrees.max(axis=1) == max_degree].max(),
            trace_left if trace_left > 1e-13 * spectrum.trace else 0.0,  # Else it is rounding.
            energy_left,
        )

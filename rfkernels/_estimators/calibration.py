"""Class probabilities from ridge scores: a softmax, with one slope and a bias for each class.

For two classes that is Platt's scaling. A calibration is the slope, followed by the biases.
"""

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from rfkernels._base.checks import FloatArray


def calibrate(scores: FloatArray, targets: FloatArray, weights: FloatArray) -> FloatArray:
    """Fit it to left-out scores. `targets` are the classifier's +1 and -1."""
    known = np.isfinite(scores).all(axis=1)
    if not known.any():
        raise ValueError(
            "probability=True needs leave-one-out scores, but no sample has one. Raise alpha, or "
            "give more groups."
        )
    scores, members = _by_class(scores[known]), _by_class(targets[known]) > 0
    shares = weights[known] / weights[known].max()
    shares /= shares.sum()
    # One imagined sample of another class keeps classes that never overlap from certainty.
    doubt = 1 / (members @ members.sum(axis=0)[:, np.newaxis] + 2)
    wanted = np.where(members, 1 - doubt, doubt / (members.shape[1] - 1))
    # Under a large ridge the scores hardly vary, and the slope has to make up for that.
    centre = shares @ scores
    spread = float(np.sqrt(shares @ np.mean((scores - centre) ** 2, axis=1))) or 1.0
    standard = (scores - centre) / spread

    def loss(calibration: FloatArray) -> tuple[float, FloatArray]:
        logs = log_softmax(calibration[0] * standard + calibration[1:], axis=1)
        misses = shares[:, np.newaxis] * (np.exp(logs) - wanted)
        gradient = np.append(np.sum(misses * standard), misses.sum(axis=0))
        return -float(shares @ np.sum(wanted * logs, axis=1)), gradient

    # Leaving a sample out moves the intercept against its class; a negative slope would learn it.
    bounds = [(0, None)] + [(None, None)] * members.shape[1]
    options = {"ftol": 1e-14, "gtol": 1e-10}
    best = minimize(loss, np.zeros(len(bounds)), jac=True, bounds=bounds, options=options).x
    return np.append(best[0] / spread, best[1:] - best[0] / spread * centre)


def misclassified(scores: FloatArray, targets: FloatArray, weights: FloatArray) -> float:
    """The weighted share of the left-out scores, of those known, that pick the wrong class."""
    known = np.isfinite(scores).all(axis=1)
    picked, right = (_by_class(each[known]).argmax(axis=1) for each in (scores, targets))
    return float(np.average(picked != right, weights=weights[known] / weights[known].max()))


def probabilities(scores: FloatArray, calibration: FloatArray) -> FloatArray:
    return np.asarray(softmax(calibration[0] * _by_class(scores) + calibration[1:], axis=1))


def _by_class(columns: FloatArray) -> FloatArray:
    """Two classes share one column."""
    return np.hstack([-columns, columns]) if columns.shape[1] == 1 else columns

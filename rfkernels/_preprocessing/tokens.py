"""Transformers that change every token of a sequence, and their base class."""

from abc import abstractmethod
from itertools import product
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from rfkernels._base.checks import (
    FloatArray,
    bad_input,
    check_flag,
    check_integer,
    check_real,
    first_non_finite,
)
from rfkernels._base.lookup import is_one_hot
from rfkernels._base.messages import compose, sample_name
from rfkernels._base.padding import unpadded
from rfkernels._base.parts import owners_of
from rfkernels._base.samples import (
    Contexts,
    Samples,
    as_given,
    as_samples,
    densified,
    in_column_order,
    sequences_of,
    tokens_of,
    unpacked,
)
from rfkernels._base.sequences import column_names, from_packed, ids_of, remember_input, with_ids
from rfkernels._base.tokens import form_of
from rfkernels._kernels.preprocessed import SHORTEST_WAVELENGTH, position_codes
from rfkernels._simd.products import normalise
from rfkernels.exceptions import NumericalError

_ROUNDING = 1e-15  # Of float64, as a share of a feature's size.
# The span of each short type's errors, as such a share: two of its steps, and eight.
_SPANS = {"float16": 2 * 2.0**-10, "float32": 8 * 2.0**-23}


class SequenceTransformer(TransformerMixin, BaseEstimator, auto_wrap_output_keys=None):  # type: ignore[misc, call-arg]
    """A scikit-learn transformer whose features are the coordinates of a token."""

    _names_in: list[str]
    _is_stateless = True  # Whether `transform` works without `fit`.

    def __init_subclass__(cls, **options: Any) -> None:
        # Or scikit-learn's global `transform_output` would force the result into a table.
        super().__init_subclass__(**options | {"auto_wrap_output_keys": None})

    def fit(self, X: object, y: object = None) -> Self:
        """Record the names of the coordinates, and a scaler's statistics over all tokens alike.

        Transformers other than scalers need no fit, and check their parameters in `transform`.

        Parameters
        ----------
        X : as for `transform`
        y : ignored

        Returns
        -------
        self
        """
        if X is not None or not self._is_stateless:
            self._fit(X)
        return self

    def set_output(self, *, transform: str | None = None) -> Self:
        """Do nothing, so that a pipeline's `set_output` works for its later steps.

        Parameters
        ----------
        transform : ignored
            Sequences have three axes, and fit in no table.

        Returns
        -------
        self
        """
        return self

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> NDArray[np.object_]:
        """Name the coordinates of the tokens that `transform` gives.

        Parameters
        ----------
        input_features : array of shape (d,), optional
            The names of the coordinates, or an image's channels, that `fit` saw. By default those
            of its data frames, or x0, x1, ...

        Returns
        -------
        ndarray of shape (new d,)
        """
        known = vars(self).get("_names_in")
        if input_features is None and known is None:
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        names = self._names_in if input_features is None else [*map(str, np.ravel(input_features))]
        if known is not None and len(names) != len(known):
            raise bad_input("input_features", f"must hold {len(known)} names, got {len(names)}.")
        if "feature_names_in_" in vars(self) and names != known and {*names} == {*self._names_in}:
            fault = f"must be in the order that fit saw: {known!r:.200}."
            raise bad_input("input_features", fault)
        return np.array(self._names_out(names), dtype=object)

    @abstractmethod
    def _fit(self, X: object) -> None: ...

    def _names_out(self, names: list[str]) -> list[str]:
        return names

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        tags.requires_fit = not self._is_stateless
        return tags


class _TokenTransformer(SequenceTransformer):
    @abstractmethod
    def _new_tokens(self, contexts: Contexts) -> FloatArray: ...

    def transform(self, X: object) -> FloatArray | Samples:
        """Change every token.

        Parameters
        ----------
        X : array of shape (n, tokens, d), list of (tokens_i, d) arrays, or a batch

        Returns
        -------
        ndarray of shape (n, tokens, new d), or a batch
            A 3-D ndarray gives another, a batch one of its own kind, and other input `Sequences`.
        """
        samples = as_samples(X, held_zeros=getattr(self, "_held_zeros", None))
        fitted = getattr(self, "_form", form := form_of(sequences_of(samples)))
        is_vectors = "vectors" in (form, fitted) and not is_one_hot(tokens_of(samples))
        if form != fitted and not is_vectors:
            fault = f"holds {form}, but {type(self).__name__} was fitted on {fitted}"
            raise bad_input("X", f"{fault}. A transformer keeps no tables, so pass the same ones.")
        samples = densified(samples)
        if not self._is_stateless:  # It has learned something of each column.
            known = tuple(getattr(self, "feature_names_in_", ())) or None
            samples = in_column_order(samples, known, "X", "the training data")
        contexts = as_given(samples)
        tokens, columns = self._new_tokens(contexts), column_names(contexts.sequences)
        if isinstance(X, np.ndarray) and X.ndim == 3:
            return unpadded(tokens.reshape(*X.shape[:2], tokens.shape[1]))
        names = None if columns is None else tuple(self._names_out(list(columns)))
        changed = from_packed(tokens, contexts.sequences.lengths, columns=names)
        return contexts._replace(sequences=with_ids(changed, ids_of(contexts.sequences))).samples()

    def _fit(self, X: object) -> None:
        given = unpacked(as_samples(X)).sequences
        sequences = sequences_of(densified(given))
        if len(sequences) == 0 and not self._is_stateless:
            raise bad_input("X", "has no sequences to fit.")
        self._learn(sequences.tokens)
        self._form = form_of(given)
        remember_input(self, sequences)
        numbered = (f"x{i}" for i in range(sequences.shape[2]))
        self._names_in = list(column_names(sequences) or numbered)

    def _learn(self, tokens: FloatArray) -> None:
        """Take the statistics of the training tokens."""


class _Scaler(_TokenTransformer):
    """Subtracts `mean_` from each token, and then scales it."""

    mean_: FloatArray
    _is_stateless = False

    @abstractmethod
    def _scale(self, centred: FloatArray) -> None: ...

    def _new_tokens(self, contexts: Contexts) -> FloatArray:
        check_is_fitted(self, "mean_")
        sequences = contexts.sequences
        d = sequences.tokens.shape[1]
        if d not in (0, len(self.mean_)):  # An empty list has no d.
            fitted = f"{type(self).__name__} was fitted with d={len(self.mean_)}"
            raise bad_input("X", f"has tokens of dimension d={d}, but {fitted}.")
        with np.errstate(over="ignore", invalid="ignore"):
            tokens = sequences.tokens.reshape(-1, len(self.mean_)) - self.mean_
            self._scale(tokens)
        if (position := first_non_finite(tokens)) is not None:
            number = owners_of(sequences.offsets, np.array(position[:1]))[0]
            template = (
                "{} overflows float64 on {}, which lies too far from the training tokens. Check "
                "its units."
            )
            raise NumericalError(compose(template, type(self).__name__, sample_name(number, "X")))
        return tokens


def _mean_token(tokens: FloatArray) -> FloatArray:
    """The mean token. It is exact for equal tokens, whose rounding would be scaled up."""
    return np.asarray(tokens[0] + (tokens - tokens[0]).mean(axis=0))


def _unit_and_rounding(tokens: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Each feature's size, as a power of two, and how far its values differ by rounding alone."""
    low, high = tokens.min(axis=0), tokens.max(axis=0)
    unit = np.ldexp(0.5, np.frexp(np.maximum(high, -low))[1])
    rounding = _ROUNDING * unit
    with np.errstate(over="ignore", invalid="ignore"):
        span = high - low
        for i in np.flatnonzero((span > rounding) & (span <= _SPANS["float16"] * unit)):
            if _is_one_number(tokens[:, i], unit[i]):
                rounding[i] = span[i]
    return unit, rounding


def _is_one_number(values: FloatArray, unit: float) -> bool:
    """Whether the values are a constant, and what short types make of it.

    Their span alone cannot tell: 1e8 + noise varies less than a step of float32. But its values lie
    between that type's. Whole numbers, such as counts and timestamps, are taken as exact.
    """
    for dtype, span in _SPANS.items():
        rounded = values.astype(dtype)
        is_short = rounded == values
        if (values[is_short] % 1).any():
            if is_short.all():
                return bool(np.ptp(values) <= span * unit)
            if np.ptp(rounded) == 0:
                values = values[~is_short]
    return bool(np.ptp(values) <= 2 * _ROUNDING * unit)


class UnitTokens(_Scaler):
    """Subtract the mean training token, then scale each token to unit length.

    A token that equals the mean to rounding becomes zero.

    Parameters
    ----------
    center : bool
        Without centring nothing is learned, and blank tokens stay blank.

    Attributes
    ----------
    mean_ : ndarray of shape (d,)
        The mean of all training tokens, or zeros without centring.

    Examples
    --------
    >>> from rfkernels.preprocessing import UnitTokens
    >>> scaler = UnitTokens().fit([[[0.0, 1.0], [2.0, 1.0]], [[1.0, 1.0]]])
    >>> scaler.mean_.tolist(), scaler.transform([[[4.0, 5.0], [1.0, 1.0]]])[0].round(9).tolist()
    ([1.0, 1.0], [[0.6, 0.8], [0.0, 0.0]])
    """

    def __init__(self, *, center: bool = True) -> None:
        self.center = center

    def _learn(self, tokens: FloatArray) -> None:
        if check_flag(self.center, "center"):
            self.mean_, self._rounding = _mean_token(tokens), _unit_and_rounding(tokens)[1]
        else:
            self.mean_, self._rounding = np.zeros((2, tokens.shape[1]))

    def _scale(self, centred: FloatArray) -> None:
        centred[np.abs(centred) <= self._rounding] = 0
        normalise(centred)


class StandardTokens(_Scaler):
    """Give each feature of the tokens mean 0 and the same variance.

    This is for features in different units. Unlike `UnitTokens`, it keeps each token's size. A
    feature that is constant in training, if only to the rounding of float32 or float16, is only
    centred.

    Parameters
    ----------
    length : float, optional
        The root-mean-square length of the training tokens afterwards. The kernels' defaults suit
        1. None gives each feature variance 1, as scikit-learn's `StandardScaler` does.

    Attributes
    ----------
    mean_ : ndarray of shape (d,)
        The mean of all training tokens.
    scale_ : ndarray of shape (d,)
        A token becomes ``(token - mean_) / scale_``.

    Examples
    --------
    >>> from rfkernels.preprocessing import StandardTokens
    >>> X = [[[0.0, 100.0], [2.0, 300.0]]]
    >>> StandardTokens().fit_transform(X)[0].tolist()
    [[-1.0, -1.0], [1.0, 1.0]]
    >>> StandardTokens(length=1).fit_transform(X)[0].round(3).tolist()
    [[-0.707, -0.707], [0.707, 0.707]]
    """

    def __init__(self, *, length: float | None = None) -> None:
        self.length = length

    def _learn(self, tokens: FloatArray) -> None:
        unit, rounding = _unit_and_rounding(tokens)
        # Squares of the features themselves could overflow, or vanish.
        scaled, rounding = tokens / unit, rounding / unit
        mean = _mean_token(scaled)
        deviation = np.sqrt(np.mean(np.square(scaled - mean, out=scaled), axis=0))
        varies = deviation > rounding
        scale = deviation * unit
        if self.length is not None:
            length = check_real(self.length, "length", minimum=0, exclusive=True)
            scale *= np.sqrt(np.count_nonzero(varies)) / length
        constant = np.maximum(1.0, rounding**0.5 * unit)  # Its rounding errors must stay small.
        self.mean_, self.scale_ = mean * unit, np.where(varies, scale, constant)

    def _scale(self, centred: FloatArray) -> None:
        centred /= self.scale_


class PositionalEncoding(_TokenTransformer):
    """Append to each token a code of its position in the sequence.

    The code holds the cosine and the sine of the position at several wavelengths. The inner product
    of two codes depends only on the distance between the positions. In `CrossSequences`, the keys
    count from 0, and every query is at 0.

    Parameters
    ----------
    weight : float
        The length of the code. Beside unit tokens, 1 gives position as much weight as content.
    n_frequencies : int
        Tokens gain ``2 * n_frequencies`` coordinates.
    longest_wavelength : float
        Wavelengths fall geometrically from this many tokens to 4. Choose it above the length of
        most sequences.

    Examples
    --------
    >>> import numpy as np
    >>> from rfkernels.preprocessing import PositionalEncoding
    >>> X = PositionalEncoding(weight=0.5).fit_transform([np.zeros((2, 3)), np.zeros((5, 3))])
    >>> X.shape, float(np.linalg.norm(X[1][4]).round(10))
    ((2, 5, 11), 0.5)
    """

    def __init__(
        self, weight: float = 1.0, *, n_frequencies: int = 4, longest_wavelength: float = 64.0
    ) -> None:
        self.weight = weight
        self.n_frequencies = n_frequencies
        self.longest_wavelength = longest_wavelength

    def _new_tokens(self, contexts: Contexts) -> FloatArray:
        sequences = contexts.sequences
        weight = check_real(self.weight, "weight", minimum=0)
        count = check_integer(self.n_frequencies, "n_frequencies", minimum=1)
        longest = check_real(
            self.longest_wavelength, "longest_wavelength", minimum=SHORTEST_WAVELENGTH
        )
        codes = weight * position_codes(sequences.shape[1], count, longest)
        return np.hstack([sequences.tokens, codes[contexts.positions()]])

    def _names_out(self, names: list[str]) -> list[str]:
        waves = product(("cos", "sin"), range(self.n_frequencies))
        return names + [f"position_{wave}{i}" for wave, i in waves]

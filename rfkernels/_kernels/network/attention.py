"""The attention layer: its masks, the loop that serves it, and its finite heads."""

import math
from dataclasses import KW_ONLY

import numpy as np

from rfkernels._base.checks import (
    FloatArray,
    IntArray,
    check_count,
    check_flag,
    must_be,
    real_array,
)
from rfkernels._kernels.network import pointwise, standard
from rfkernels._kernels.network.branches import TIED, turn_table
from rfkernels._kernels.network.layer import Back, Branch, Group, Linear, Residual
from rfkernels._kernels.network.mean_weights import mean_weights, softmax
from rfkernels._kernels.network.panel import LayerSide, Panel
from rfkernels._kernels.parameters import non_negative, one_of, parameter
from rfkernels._kernels.sampling.seeds import Draw
from rfkernels._kernels.tokenwise import sums

SCORES = ("standard", "softmax", "relu", "exp", "identity")

WIDEST_STANDARD = {False: 2.0, True: 1.0}  # By whether it is the tangent kernel.
WIDEST_EXP = 25.0  # The branch has the size exp(scale^2).
_FUNCTIONS = {"relu": pointwise.RELU, "exp": pointwise.EXP, "identity": pointwise.IDENTITY}
_COST = 50  # About the most multiply-adds for one key, or one pair of keys, of one entry.


def check_numbers(value: object, name: str) -> FloatArray | None:
    if value is None:
        return None
    numbers = real_array(value, name)
    if numbers.ndim != 1 or not len(numbers) or numbers.min() < 0:
        example = "base ** -(np.arange(0, r, 2) / r)" if name == "rotary" else "[0.5, 0.25]"
        raise must_be(name, f"None or a list of numbers from 0, such as {example}", value)
    return numbers


class Attention(Residual):
    """A residual layer of multi-head self-attention.

    With x the normalised tokens, or the tokens themselves without `norm`::

        z = skip * z + gain * O @ heads(x)

    A head of dimension r weighs the values ``V @ x`` of the keys that a query sees. Each matrix is
    standard normal, divided by the root of its number of inputs.

    Parameters
    ----------
    scores : {"standard", "softmax", "relu", "exp", "identity"}
        "standard" is the softmax of ``scale * <Q x, K x'> / sqrt(r)``, as people train it. Its
        kernel is an approximation with a measured error, for a `scale` of at most 2, or 1 for the
        tangent kernel. Without `norm` that limit is on `scale` times a token's variance.
        The others are exact. "softmax" ties the keys to the queries and divides by r, so its
        weights are not random. The last three apply that function to the standard score, and take
        the mean over the keys.
    scale, gain, skip : float
        At least 0.
    norm : bool
        Whether the branch sees normalised tokens, as in a pre-norm block.
    causal : bool
        A token sees only itself and those before it.
    window : int, optional
        A token sees only those fewer than this many places away.
    slopes : list of float, optional
        ALiBi. The heads are shared equally among the slopes, and weigh each key by
        ``exp(-slope * distance)`` too.
    rotary : list of float, optional
        Rotary positions. Each head's pairs of coordinates are shared equally among these angles,
        and queries and keys are turned by the angle times their position.

    Examples
    --------
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(5, n_keys=7, d=3)
    >>> layer = rk.layers.Attention(scale=0.5, causal=True, window=4, rotary=[1.0, 0.1])
    >>> rk.NetworkKernel([layer])(X).shape
    (5, 5)
    """

    scores: str = parameter(default="standard", check=one_of(*SCORES))
    _: KW_ONLY
    scale: float = parameter(default=1.0, check=non_negative)
    gain: float = parameter(default=1.0, check=non_negative)
    skip: float = parameter(default=1.0, check=non_negative)
    norm: bool = parameter(default=True, check=check_flag)
    causal: bool = parameter(default=False, check=check_flag)
    window: int | None = parameter(default=None, check=check_count)
    slopes: FloatArray | None = parameter(default=None, check=check_numbers)
    rotary: FloatArray | None = parameter(default=None, check=check_numbers)

    @property
    def _is_causal(self) -> bool:
        return self.causal

    @property
    def _matrices_held(self) -> int:
        return 5 if self._factorises else 24 + 4 * (1 if self.slopes is None else len(self.slopes))

    @property
    def _factorises(self) -> bool:
        is_plain = self.window is None and self.slopes is None and self.rotary is None
        return is_plain and self.scores in _FUNCTIONS and (self.norm or self.scores != "exp")

    def _log_masks(self, length: int) -> FloatArray:
        """The log weights of the keys, up to a constant, of shape (slopes, queries, keys)."""
        lags = np.subtract.outer(np.arange(length), np.arange(length))
        is_hidden = (np.abs(lags) >= min(self.window or length, length)) | (
            (lags < 0) & self.causal
        )
        slopes = np.zeros(1) if self.slopes is None else self.slopes
        return np.where(is_hidden, -np.inf, -np.multiply.outer(slopes, np.abs(lags)))

    def _rotations(self, lags: IntArray) -> FloatArray:
        """What is left of a score's covariance when the two differ by these lags."""
        angles = np.zeros(1) if self.rotary is None else self.rotary
        return np.asarray(np.cos(np.multiply.outer(lags, angles)).mean(axis=-1))

    def _exact_branch(self, group: Group) -> Branch:
        deviations, length = group.deviations, group.deviations.shape[1]
        widths, ones = self.scale * deviations**2, np.ones_like(deviations)
        if self.scores == "exp":
            group.require_in_range(widths <= WIDEST_EXP)
        if self._factorises:
            sizes = np.exp(widths**2) if self.scores == "exp" else self.scale * deviations
            counts = np.arange(1, length + 1) if self.causal else length
            return Branch(sizes / counts, [] if self.norm else [deviations**2])

        masks, by_key = self._log_masks(length)[:, np.newaxis], deviations[:, np.newaxis]
        share = len(masks) ** -0.5  # The branch is a mean over the masks.
        if self.scores == "exp":
            halves = np.where(masks[0] > -np.inf, widths[..., None] * widths[:, None] / 2, 0)
            tops = 2 * halves.max(axis=-1)  # The largest variance of a query's scores.
            weights = softmax(masks) * np.exp(halves - tops[..., np.newaxis])
            return Branch(share * np.exp(tops), [deviations], [*weights])
        if self.scores in _FUNCTIONS:
            return Branch(share * self.scale * deviations, [ones], [*softmax(masks) * by_key**2])

        keys = values = group.cosines() * deviations[..., np.newaxis] * by_key
        if self.rotary is not None:
            lags = np.arange(length)
            keys = values * self._rotations(lags)[np.abs(np.subtract.outer(lags, lags))]
        if self.scores == "softmax":
            return Branch(share * ones, [], [*softmax(masks + self.scale * keys) * by_key])
        group.require(
            widths,
            WIDEST_STANDARD[group.tangent],
            "The scale of standard softmax"
            + (" in layer {3} is {1:.7g}." if self.norm else ", times a variance, is {1:.7g} {0}.")
            + f" Its {'tangent ' * group.tangent}kernel is accurate only up to {{2:g}}. Lower the "
            + ("scale" if self.norm else "scale or the size of the tokens")
            + ", or sample with {4}.",
        )
        found = [mean_weights(mask[0], keys, values, self.scale * widths) for mask in masks]
        weights, dampings = zip(*found, strict=True)
        return Branch(share * ones, [deviations, *dampings], weights)

    def _step(self, panel: Panel, x: LayerSide, y: LayerSide) -> None:
        sides, slots = (panel, x, y, self.causal), panel.state.shape[2]
        if self._factorises:
            moments = sums.RELU if self.scores == "relu" else sums.IDENTITY
            moments = sums.exp_moments(self.scale**2) if self.scores == "exp" else moments
            work = moments.tangent.workspace(slots, self.causal)
            options = pointwise.Factorised(moments, work, not self.norm)
            pointwise.FACTORISED.run(*sides, options, 2, 0)
            return
        rows, columns = int(np.diff(panel.bounds).max()), int(panel.positions.max()) + 1
        cost = len(x.weights) * (rows + columns)
        if self.scores == "softmax":
            TIED.run(*sides, None, 1, cost)
        elif self.scores == "standard":
            is_turned = self.rotary is not None
            turns = turn_table(self._rotations, panel) if is_turned else np.empty((0, 0))
            spares = standard.SPARES[is_turned or len(panel.state) == 2]
            cost *= _COST * (rows + columns if is_turned else 1)
            terms = standard.most_terms(self.scale**2) if self.norm else standard.MOST_TERMS
            series = standard.Standard(self.scale**2, terms + len(panel.state) - 1, turns, rows)
            standard.STANDARD.run(*sides, series, spares, cost)
        else:
            variance = self.scale**2 if self.scores == "exp" else 1.0
            reach, turns = min(self.window or rows, rows), turn_table(self._rotations, panel)
            direct = pointwise.Direct(_FUNCTIONS[self.scores], variance, reach, turns, rows)
            pointwise.DIRECT.run(*sides, direct, 1, len(x.weights) * rows * columns * _COST)

    def _head_shape(self, draw: Draw) -> tuple[int, int]:
        slopes = 1 if self.slopes is None else len(self.slopes)
        return head_shape(draw, slopes, 1 if self.rotary is None else 2 * len(self.rotary))

    def _shapes(self, draw: Draw) -> list[tuple[int, int]]:
        inward = math.prod(self._head_shape(draw)), draw.width
        keys = (0, draw.width) if self.scores == "softmax" else inward
        return [inward, keys, inward, inward[::-1]]

    def _finite_branch(self, x: FloatArray, linear: Linear, draw: Draw) -> tuple[FloatArray, Back]:
        (heads, head_dim), is_tied = self._head_shape(draw), self.scores == "softmax"
        scale, length = self.scale / (head_dim if is_tied else math.sqrt(head_dim)), x.shape[1]

        def by_head(z: FloatArray) -> FloatArray:
            return z.reshape(*z.shape[:2], heads, head_dim).swapaxes(1, 2)

        def joined(z: FloatArray) -> FloatArray:
            return z.swapaxes(1, 2).reshape(*x.shape[:2], -1)

        def turned(z: FloatArray, sense: int) -> FloatArray:
            if self.rotary is None:
                return z
            angles = np.outer(np.arange(length), np.resize(self.rotary, head_dim // 2))
            pairs = np.ascontiguousarray(z).view(np.complex128)
            return np.asarray(pairs * np.exp(sense * 1j * angles), order="C").view(np.float64)

        q, from_q = linear(0, x)
        k, from_k = (q, from_q) if is_tied else linear(1, x)
        v, from_v = linear(2, x)
        q, k, v = turned(by_head(q), 1), turned(by_head(k), 1), by_head(v)
        masks = self._log_masks(length)
        masks = masks if len(masks) == 1 else np.resize(masks, (heads, length, length))
        weights, to_scores = _key_weights(self.scores, masks, scale * q @ k.swapaxes(2, 3))
        output, to_heads = linear(3, joined(weights @ v))

        def back(gradient: FloatArray) -> FloatArray:
            in_heads = by_head(to_heads(gradient))
            in_scores = scale * to_scores(in_heads @ v.swapaxes(2, 3))
            in_q = joined(turned(in_scores @ k, -1))
            in_k = joined(turned(in_scores.swapaxes(2, 3) @ q, -1))
            by_scores = from_q(in_q + in_k) if is_tied else from_q(in_q) + from_k(in_k)
            return by_scores + from_v(joined(weights.swapaxes(2, 3) @ in_heads))

        return output, back


def head_shape(draw: Draw, slopes: int = 1, coordinates: int = 1) -> tuple[int, int]:
    """The number of heads and their dimension, as multiples of these two numbers."""
    root, shape = math.isqrt(draw.width - 1) + 1, []
    for name, unit, reason in (
        ("heads", slopes, "the number of slopes"),
        ("head_dim", coordinates, "twice the number of rotary angles"),
    ):
        shape.append(getattr(draw, name) or -(-root // unit) * unit)
        if shape[-1] % unit:
            raise must_be(name, f"a multiple of {unit}, {reason}", shape[-1])
    return shape[0], shape[1]


def _key_weights(kind: str, log_masks: FloatArray, scores: FloatArray) -> tuple[FloatArray, Back]:
    """The weight of each key in a finite head, along the last axis."""
    if kind not in _FUNCTIONS:
        p = softmax(scores + log_masks)
        return p, lambda gradient: p * (gradient - np.sum(p * gradient, axis=-1, keepdims=True))
    slopes = softmax(log_masks)
    if kind == "exp":
        weights = slopes = slopes * np.exp(scores * (slopes > 0))
    else:
        slopes = slopes * (scores > 0) if kind == "relu" else slopes
        weights = slopes * scores
    return weights, lambda gradient: slopes * gradient

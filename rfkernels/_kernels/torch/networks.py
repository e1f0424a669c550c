"""The recursion of a network of layers in PyTorch, as docs/networks.md states it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rfkernels._kernels.network.attention import WIDEST_EXP, WIDEST_STANDARD, Attention
from rfkernels._kernels.network.layer import NetworkLayer, Residual
from rfkernels._kernels.network.mlp import MLP
from rfkernels._kernels.network.recursion import with_known_norms
from rfkernels._kernels.network.standard import most_terms
from rfkernels._kernels.tokenwise import sums
from rfkernels._kernels.torch.functions import (
    hermite_coefficients,
    hermite_moments,
    is_double,
    product,
    relu_moments,
    rounded_parallel,
    with_offset,
)
from rfkernels._kernels.torch.inputs import Padded, require_each
from rfkernels._kernels.torch.one_layer import NO_DIRECTION, key_shares, pooled, token_products
from rfkernels._kernels.torch.powers import sum_over_keys
from rfkernels._kernels.torch.standard import mean_weights, standard_branch
from rfkernels._kernels.torch.tiles import Items, TorchFormula

Both = tuple[Tensor, Tensor]  # A covariance and its tangent, which an NNGP leaves meaningless.


class Own(NamedTuple):
    """What a layer needs of each sequence. Any axes before these are those of the batch."""

    deviations: Tensor  # (T,)
    sizes: Tensor  # (T,), or (1,) if the branch sees normalised tokens.
    table: Tensor  # Hermite coefficients, (T or 1, terms), or dampings, (masks, T).
    weights: Tensor  # (masks, T or 1, T)


class Meeting(NamedTuple):
    """Two sides in an attention layer. The matrices have an axis for the masks."""

    x: Own
    y: Own
    c: Tensor
    p: Tensor
    sizes: Tensor
    turns: Tensor | None  # What rotary positions leave of the keys' covariance.


class Recursion(TorchFormula):
    def __init__(self, kernel: Any, tangent: bool) -> None:
        super().__init__(kernel._architecture(), tangent)
        self.layers = with_known_norms(self.kernel.layers)

    def prepare(self, sequences: Padded, name: str) -> Items:
        (tokens, mask, _), network = sequences, self.kernel
        tokens, lengths = with_offset(tokens, network.offset) * network.scale, mask.sum(1)
        if network.positions:
            fault = f"is longer than the network's {network.positions:,} positions."
            require_each(lengths <= network.positions, name, fault)
        places = torch.arange(mask.shape[1], device=mask.device)
        read = {"mean": mask, "first": mask & (places == 0), "last": places == lengths[:, None] - 1}
        items = [tokens, key_shares(read[network.pooling], False, tokens)[:, 0]]
        state = self._input(tokens @ tokens.mT)
        for depth, layer in enumerate(self.layers):
            variances = state[0].diagonal(0, -2, -1)
            if layer._normalises:
                fault = f"has a zero token in layer {depth}, which cannot be normalised."
                require_each(((variances > 0) | ~mask).all(1), name, fault)
            elif variances.requires_grad:
                require_each(((variances > 0) | ~mask).all(1), name, NO_DIRECTION)
            is_real = mask & (variances > 0)
            deviations, unused = variances.where(is_real, 1.0).sqrt(), torch.zeros_like(variances)
            sizes = unused[:, :1] + 1 if layer._normalises else deviations * is_real
            own = Own(deviations, sizes, unused, unused)
            if isinstance(layer, Attention):
                limits = {"exp": WIDEST_EXP, "standard": WIDEST_STANDARD[self.tangent]}
                limit = limits.get(layer.scores, torch.inf)
                fault = f"has a scale times a variance above {limit:g} in layer {depth}."
                require_each((layer.scale * sizes**2 <= limit * (1 + 1e-6)).all(1), name, fault)
                own = _with_weights(layer, own, state[0], mask)
            elif isinstance(layer, MLP) and layer.activation != "relu":
                series = hermite_coefficients(layer.activation, 0.0, layer.scale * sizes)
                own = own._replace(table=series)
            items += own
            if depth + 1 < len(self.layers):
                state = _step(layer, own, own, state, tangent=False)
        return items

    def block(self, x: Items, y: Items) -> Tensor:
        state = self._input(token_products(x[0], y[0]))
        for layer, at in zip(self.layers, range(2, len(x), 4), strict=True):
            rows, columns = (v[:, None] for v in x[at : at + 4]), (v[None] for v in y[at : at + 4])
            state = _step(layer, Own(*rows), Own(*columns), state, self.tangent)
        return pooled(state[0] + state[1] if self.tangent else state[0], x[1], y[1])

    def numbers_held(self, x: Items, y: Items) -> int:
        count = 10
        for layer, table, weights in zip(self.layers, x[4::4], x[5::4], strict=True):
            is_standard = isinstance(layer, Attention) and layer.scores == "standard"
            count += 12 + (table.shape[2] if table.ndim == 3 and weights.ndim == 2 else 0)
            count += 60 * weights.shape[1] if is_standard else 0
        return count * (1 + 2 * self.tangent) * x[0].shape[1] * y[0].shape[1]

    def _input(self, products: Tensor) -> Both:
        if self.kernel.positions:
            same_place = torch.ones_like(products).tril().triu()
            products = products + self.kernel.scale**2 * same_place
        return products, products


def _with_weights(layer: Attention, own: Own, sigma: Tensor, mask: Tensor) -> Own:
    (deviations, sizes, _, _), length = own, mask.shape[1]
    widths, places = layer.scale * sizes[:, None] ** 2, torch.arange(length, device=mask.device)
    lags = places[:, None] - places
    is_seen = (lags.abs() < min(layer.window or length, length)) & mask[:, None]
    is_seen = is_seen.tril() if layer.causal else is_seen
    is_seen |= ~mask[..., None] & (places == 0)  # Padding needs a token to see, too.
    slopes = [0.0] if layer.slopes is None else layer.slopes
    rates = torch.as_tensor(slopes, dtype=sigma.dtype, device=sigma.device)[:, None, None]
    logits = (-rates * lags.abs()).where(is_seen[:, None], -torch.inf)
    if layer.scores in ("softmax", "standard"):
        cosines = rounded_parallel(sigma / _outer(deviations, deviations))
        keys = values = (cosines * _outer(sizes, sizes))[:, None]
        keys = keys if layer.rotary is None else keys * _rotations(layer, lags.to(sigma))
        if layer.scores == "softmax":
            return own._replace(weights=(logits + layer.scale * keys).softmax(-1))
        weights, dampings = mean_weights(logits, keys, values, layer.scale * widths)
        return own._replace(weights=weights, table=dampings)
    is_plain = not (layer.causal or layer.window or layer.slopes is not None)
    shares = (logits[:, :, :1] if is_plain else logits).softmax(-1)
    if layer.scores == "exp":
        return own._replace(weights=shares * (_outer(widths, widths) / 2).exp())
    return own._replace(weights=shares * sizes[:, None, None])


def _outer(x: Tensor, y: Tensor) -> Tensor:
    return x[..., :, None] * y[..., None, :]


def _rotations(layer: Attention, lags: Tensor) -> Tensor:
    angles = torch.as_tensor(layer.rotary, dtype=lags.dtype, device=lags.device)
    return torch.cos(lags[..., None] * angles).mean(-1)


def _step(layer: NetworkLayer, x: Own, y: Own, state: Both, tangent: bool) -> Both:
    scales = _outer(1 / x.deviations, 1 / y.deviations)
    c = rounded_parallel(state[0] * scales, tangent)
    p = state[1] * scales if tangent else c
    if not isinstance(layer, Residual):
        return c, p
    if isinstance(layer, Attention):
        branch, change = _attention(layer, x, y, c, p, tangent)
    else:
        branch, change = _mlp(layer, x, y, c, p, tangent)
    sigma = layer.skip**2 * state[0] + layer.gain**2 * branch
    return sigma, layer.skip**2 * state[1] + layer.gain**2 * change if tangent else sigma


def _mlp(layer: Any, x: Own, y: Own, c: Tensor, p: Tensor, tangent: bool) -> Both:
    sizes = layer.scale**2 * _outer(x.sizes, y.sizes)
    if layer.activation == "relu":
        moment, slope = (sizes * each for each in relu_moments(c))
    else:
        series = x.table[..., :, None, :], y.table[..., None, :, :]
        moment, slope = hermite_moments(*series, c, tangent)
    if layer.gated:
        moment, slope = sizes * moment * c, sizes * (slope * c + moment)
    return moment, moment + slope * (c + p) if tangent else moment


def _attention(layer: Attention, x: Own, y: Own, c: Tensor, p: Tensor, tangent: bool) -> Both:
    c, p, sizes = (each[..., None, :, :] for each in (c, p, _outer(x.sizes, y.sizes)))  # For masks.

    def given(turns: Tensor | None) -> Tensor:
        """A, and if `tangent` the rest of the tangent, for keys that are turned like this."""
        if layer.scores == "softmax":
            return product(
                product(x.weights, sizes * torch.stack([c, p][: 1 + tangent])), y.weights.mT
            )
        return (_standard if layer.scores == "standard" else _pointwise)(
            layer, Meeting(x, y, c, p, sizes, turns), tangent
        )

    if layer.rotary is None or layer.scores == "softmax":
        both = given(None)
    else:  # The keys depend on the difference of the queries' positions, so each has a pass.
        rows, columns = c.shape[-2:]
        places = torch.arange(rows + columns, device=c.device)
        lags, turned = places[:rows, None] - places[:columns], _rotations(layer, places.to(c))
        both = c.new_zeros(())
        for lag in range(1 - columns, rows):
            whole = checkpoint(given, turned[(lag - lags).abs()], use_reentrant=False)
            both = whole.where(lags == lag, both)
    both = both.mean(-3)
    return both[0], 2 * both[0] + both[-1] if tangent else both[0]


def _standard(layer: Attention, meeting: Meeting, tangent: bool) -> Tensor:
    x, y, c, p, sizes, turns = meeting
    # The compiled loop cuts the series by the scale alone if it can, and else sums it all.
    terms = (
        most_terms(float((layer.scale * sizes).detach().max()) ** 2)
        + tangent
        + 4 * (not layer.norm)
    )
    scores = values = c if layer.norm else sizes * c
    step = 1e-30 if is_double(c) else 1e-10
    if tangent:  # The series is a polynomial, so an imaginary step gives its derivative exactly.
        scores, values = (torch.complex(values, step * sizes * each) for each in (c + p, p))
    keys = scores if turns is None else scores * turns
    own = x.weights.to(keys), y.weights.to(keys), (x.table, y.table)
    branch = standard_branch(layer.scale**2 * scores, keys, values, *own, terms)
    return torch.stack([branch.real, branch.imag / step]) if tangent else branch[None]


def _pointwise(layer: Attention, meeting: Meeting, tangent: bool) -> Tensor:
    x, y, c, p, sizes, turns = meeting
    factor, queries, keys, shrink = layer.scale**2 * sizes, c, c, c.new_ones(())
    moments = sums.RELU if layer.scores == "relu" else sums.IDENTITY
    if layer.scores == "exp":  # Its series is in the covariance, over a bound on that.
        first, second = (max(float(each.detach().max()), 1e-30) for each in (factor, sizes))
        queries, keys = c * (shrink := factor / first), c * (sizes / second)
        factor, moments = c.new_tensor(first * second).exp(), sums.exp_moments(first * second)
    keys = keys if turns is None else keys * turns

    def over_keys(series: sums.PowerSum, values: Tensor, lowered: bool = False) -> Tensor:
        weights = x.weights, y.weights
        return factor * sum_over_keys(series, queries, keys, sizes * values, *weights, lowered)

    if not tangent:
        return over_keys(moments.plain, c)[None]
    by_scores = (2 * c + p) * shrink * over_keys(moments.slope, c, lowered=True)
    return torch.stack([over_keys(moments.plain, c), over_keys(moments.tangent, p) + by_scores])

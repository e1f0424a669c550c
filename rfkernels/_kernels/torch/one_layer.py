"""The formulas of one layer in PyTorch: attention, the flat MLP and the set kernel."""

import numpy as np
import torch
from torch import Tensor

from rfkernels._kernels.attention.terms import checked_bias
from rfkernels._kernels.tokenwise.sums import RELU
from rfkernels._kernels.torch import backward_loops, tiles
from rfkernels._kernels.torch.functions import (
    hermite_coefficients,
    hermite_moments,
    relu_moments,
    rounded_parallel,
    shifted_relu_moments,
    sizes_and_units,
    with_offset,
)
from rfkernels._kernels.torch.inputs import Padded, require_each
from rfkernels._kernels.torch.powers import sum_over_keys
from rfkernels._kernels.torch.tiles import Items, Layout, TorchFormula

NO_DIRECTION = "has a zero token, which has no direction to differentiate. Use another offset."


def token_products(x: Tensor, y: Tensor) -> Tensor:
    """Dot products, on the axes (x's items, y's items, x's tokens, y's tokens)."""
    return torch.einsum("aid,bjd->abij", x, y).contiguous()


def outer(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Values of each item's tokens, put on those axes."""
    return x[:, None, :, None], y[None, :, None]


def pooled(matrices: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return ((matrices * y[None, :, None]).sum(3) * x[:, None]).sum(2)


def key_shares(mask: Tensor, causal: bool, like: Tensor) -> Tensor:
    """Each key's share of a query's mean. Unless `causal`, one row stands for all the queries."""
    seen = mask[:, None].to(like)
    seen = seen.expand(-1, mask.shape[1], -1).tril() if causal else seen
    return seen / seen.sum(2, keepdim=True)


class PairSums(TorchFormula):
    """Attention as a sum over pairs of keys, of w w' t F(s t) for dot products s and t.

    An item is one query with its keys, their weights w, and what else F needs of each.
    """

    loop: backward_loops.BackwardLoop | None = None

    def _weigh(self, queries: Tensor, keys: Tensor, shares: Tensor, means: Tensor) -> Items:
        """The items, from queries that carry the weights' scale, and the scores' means."""
        (query_sizes, queries), (key_sizes, keys) = map(sizes_and_units, (queries, keys))
        factors, table = self._tabulate(means, query_sizes[:, None] * key_sizes)
        return [queries, keys, shares * key_sizes * factors, table]

    def _tabulate(self, means: Tensor, sigmas: Tensor) -> tuple[Tensor, Tensor]:
        return sigmas, means / sigmas.where(sigmas > 0, 1.0)

    def _moments(self, x: Tensor, y: Tensor, rho: Tensor) -> tuple[Tensor, Tensor]:
        """F and its derivative, from two tables."""
        return relu_moments(rho)

    def prepare(self, sequences: Padded, name: str) -> Items:
        (tokens, mask, _), kernel = sequences, self.kernel
        keys, lengths = with_offset(tokens, kernel.offset), mask.sum(1, keepdim=True)
        if kernel.query == "all":
            queries, shares = keys, key_shares(mask, kernel.causal, keys)
            shares = shares * (mask.to(keys) / lengths)[..., None]
        elif kernel.query == "mean":
            shares = key_shares(mask, False, keys)
            queries = shares @ keys
        else:
            fault = f"has one token, so with query={kernel.query!r} it has no keys."
            require_each(lengths[:, 0] > 1, name, fault)
            if kernel.query == "first":
                queries, keys = keys[:, :1], keys[:, 1:]
            else:
                queries, keys = keys.take_along_dim(lengths[..., None] - 1, 1), keys[:, :-1]
            shares = key_shares(mask[:, 1:], False, keys)
        keys = keys[:, None].expand(-1, queries.shape[1], -1, -1).flatten(0, 1)
        queries, d = queries.flatten(0, 1), tokens.shape[2]
        bias = torch.as_tensor(kernel.bias, dtype=keys.dtype, device=keys.device)
        size = len(bias) if checked_bias(np.zeros(bias.shape), d).ndim else d
        probes = queries[:, :size] @ bias if bias.ndim else queries[:, :size] * bias
        means = (keys[..., :size] @ probes[..., None])[..., 0]
        return self._weigh(queries * kernel.weight_variance**0.5, keys, shares.flatten(0, 1), means)

    def block(self, x: Items, y: Items) -> Tensor:
        products = token_products(x[1], y[1])
        rho = (x[0] @ y[0].T)[..., None, None] * products
        moment, slope = self._moments(*outer(x[3], y[3]), rho)
        return pooled(products * (moment + rho * slope if self.tangent else moment), x[2], y[2])

    def numbers_held(self, x: Items, y: Items) -> int:
        terms = x[3][0, 0].numel() * (1 + self.tangent)
        return x[1].shape[1] * y[1].shape[1] * (30 + 2 * terms)

    def pull_back(self, x: Items, y: Items, layout: Layout, gradient: Tensor) -> list[Items]:
        if self.loop is None or self.tangent or gradient.device.type not in tiles.COMPILED_DEVICES:
            return super().pull_back(x, y, layout, gradient)
        return self.loop.pull_back(x, y, layout, gradient)


class ReLUPairs(PairSums):
    loop = backward_loops.RELU


class BiasedPairs(PairSums):
    loop = backward_loops.BIASED

    def _moments(self, x: Tensor, y: Tensor, rho: Tensor) -> tuple[Tensor, Tensor]:
        return shifted_relu_moments(x, y, rho)


class ExpPairs(PairSums):
    """It takes the tokens as they are, and so is smooth where one is zero."""

    loop = backward_loops.EXP

    def _weigh(self, queries: Tensor, keys: Tensor, shares: Tensor, means: Tensor) -> Items:
        variances = queries.square().sum(1, keepdim=True) * keys.square().sum(2)
        return [queries, keys, shares * (means + variances / 2).where(shares > 0, 0.0).exp(), means]

    def _moments(self, x: Tensor, y: Tensor, rho: Tensor) -> tuple[Tensor, Tensor]:
        return (moment := rho.exp()), moment


class SmoothPairs(PairSums):
    def prepare(self, sequences: Padded, name: str) -> Items:
        items = super().prepare(sequences, name)
        if items[1].requires_grad:
            is_zero = ~with_offset(sequences.tokens, self.kernel.offset).any(2) & sequences.mask
            require_each(~is_zero.any(1), name, NO_DIRECTION)
        return items

    def _tabulate(self, means: Tensor, sigmas: Tensor) -> tuple[Tensor, Tensor]:
        return torch.ones_like(sigmas), hermite_coefficients(self.kernel.activation, means, sigmas)

    def _moments(self, x: Tensor, y: Tensor, rho: Tensor) -> tuple[Tensor, Tensor]:
        return hermite_moments(x, y, rho, self.tangent)


class ReLUPowers(TorchFormula):
    """ReLU self-attention, which factorises."""

    def prepare(self, sequences: Padded, name: str) -> Items:
        (tokens, mask, _), kernel = sequences, self.kernel
        sizes, units = sizes_and_units(with_offset(tokens, kernel.offset))
        as_queries = sizes * kernel.weight_variance**0.5 * key_shares(mask, False, sizes)[:, 0]
        return [units, key_shares(mask, kernel.causal, sizes) * sizes[:, None] ** 2, as_queries]

    def block(self, x: Items, y: Items) -> Tensor:
        cosines = rounded_parallel(token_products(x[0], y[0]), self.tangent)
        series = RELU.tangent if self.tangent else RELU.plain
        sums = sum_over_keys(series, cosines, cosines, cosines, x[1][:, None], y[1][None])
        return pooled(sums, x[2], y[2])

    def numbers_held(self, x: Items, y: Items) -> int:
        return 100 * x[0].shape[1] * y[0].shape[1]  # More than it holds, to stay in cache.


class FlatReLU(TorchFormula):
    def prepare(self, sequences: Padded, name: str) -> Items:
        require_each(sequences.mask.all(1), name, "is shorter than others, but needs their length.")
        sizes, units = sizes_and_units(with_offset(sequences.tokens.flatten(1), 1.0))
        return [units, sizes / (sequences.mask.shape[1] + 1) ** 0.5]

    def block(self, x: Items, y: Items) -> Tensor:
        moment, slope = relu_moments(rho := x[0] @ y[0].T)
        return (moment + rho * slope if self.tangent else moment) * x[1][:, None] * y[1]

    def numbers_held(self, x: Items, y: Items) -> int:
        return 30


class SetMeans(TorchFormula):
    def prepare(self, sequences: Padded, name: str) -> Items:
        return [sequences.tokens, key_shares(sequences.mask, False, sequences.tokens)[:, 0]]

    def block(self, x: Items, y: Items) -> Tensor:
        # By differences, since dot products would lose the distances of far tokens.
        rows, columns = x[0].flatten(0, 1), y[0].flatten(0, 1)
        distances = torch.cdist(rows, columns, compute_mode="donot_use_mm_for_euclid_dist")
        terms = torch.exp(-self.kernel.gamma * distances.square()).view(*x[1].shape, *y[1].shape)
        return pooled(terms.transpose(1, 2), x[1], y[1])

    def numbers_held(self, x: Items, y: Items) -> int:
        return 10 * x[0].shape[1] * y[0].shape[1]

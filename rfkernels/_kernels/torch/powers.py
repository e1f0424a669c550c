"""The sums of self-attention as sums of powers, at the cost of pairs of tokens and not of fours."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rfkernels._kernels.tokenwise.sums import PowerSum, truncated
from rfkernels._kernels.torch.functions import is_double, nudged


def sum_over_keys(
    series: PowerSum,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    left: Tensor,
    right: Tensor,
    lowered: bool = False,
) -> Tensor:
    """The sum over i and j of ``left[t, i] right[u, j] f(queries[t, u] keys[i, j]) values[i, j]``.

    If `lowered`, it is divided by the queries. Weights that all queries share may have one row.
    """
    terms, shape = (
        series.truncations[0],
        (*(left.sum((-2, -1)) * right.sum((-2, -1))).shape, -1, -1),
    )
    queries, keys, values = (each.expand(shape) for each in (queries, keys, values))
    if series.doubling and queries.device.type == "cpu":  # Elsewhere it would have to wait.
        sizes = torch.maximum(*(each.abs().where(each.abs() < 1, 0.0) for each in (queries, keys)))
        terms = truncated(series, float(sizes.detach().max()))
    constants = terms.ravel().tolist(), series.doubling, int(lowered)
    sums: Tensor = _SumOfPowers.apply(queries, keys, values, left, right, constants)  # type: ignore[no-untyped-call]
    return sums


class _SumOfPowers(torch.autograd.Function):
    """Autograd would keep every power. This computes them again."""

    @staticmethod
    def forward(context: Any, *inputs: Any) -> Tensor:
        context.save_for_backward(*inputs[:5])
        context.constants = inputs[5]
        queries, keys, values, left, right, (terms, doubling, lowered) = inputs
        both, sums = nudged(torch.stack([queries, keys])), torch.zeros_like(values)
        for term, (_, powers) in zip(terms, _powers(both, doubling), strict=False):
            sums.addcmul_(powers[0], left @ (powers[1] * values) @ right.mT, value=term)
        return sums / both[0] if lowered else sums

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values, left, right = context.saved_tensors
        (terms, doubling, lowered), both = context.constants, nudged(torch.stack([queries, keys]))
        gradient = gradients[0] / both[0] if lowered else gradients[0]
        in_queries, in_keys, in_values, in_left, in_right = (
            torch.zeros_like(each) for each in (values, values, values, left, right)
        )
        for term, (exponent, powers) in zip(terms, _powers(both, doubling), strict=False):
            half = (weighted := powers[1] * values) @ right.mT
            sums = left @ half
            in_sums = (gradient * powers[0]).sum_to_size(sums.shape) * term
            in_weighted = (left.mT @ in_sums @ right).mul_(powers[1])
            in_queries.addcmul_(powers[0], sums, value=term * (exponent - lowered))
            in_keys.add_(in_weighted, alpha=exponent)
            in_values.add_(in_weighted)
            if any(context.needs_input_grad[3:]):
                in_left += (in_sums @ half.mT).sum_to_size(left.shape)
                in_right += (in_sums.mT @ (left @ weighted)).sum_to_size(right.shape)
        in_queries, in_keys = in_queries * gradient / both[0], in_keys * values / both[1]
        return in_queries, in_keys, in_values, in_left, in_right, None


def _powers(base: Tensor, doubling: bool) -> Iterator[tuple[float, Tensor]]:
    """Yield the exponents and powers of a `PowerSum`, in its order."""
    floor = base.new_tensor(1e-100 if is_double(base) else 1e-36)  # Against denormals.

    def times(a: tuple[float, Tensor], b: tuple[float, Tensor]) -> tuple[float, Tensor]:
        return a[0] + b[0], torch.addcmul(floor, a[1], b[1])

    first = 1.0, base
    yield from ((0.0, torch.ones_like(base)), first, power := times(first, first))
    while not doubling:
        yield (power := times(power, first))
    fourth = times(power, power)
    sixth, eighth = times(fourth, power), times(fourth, fourth)
    yield from (fourth, sixth, times(eighth, sixth))
    level = [eighth, times(fourth, sixth), times(sixth, sixth)]
    while True:
        yield from level
        level = [times(each, each) for each in level]

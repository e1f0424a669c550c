"""The sums of self-attention as sums of powers, at the cost of pairs of tokens and not of fours."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rfkernels._kernels.tokenwise.sums import PowerSum, truncated
from rfkernels._kernels.torch.functions import is_double, nudged, product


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
    terms, bases = series.truncations[0], torch.stack([queries, keys][: 1 + (keys is not queries)])
    if series.doubling and queries.device.type == "cpu":  # Elsewhere it would have to wait.
        sizes = bases.detach().abs()
        terms = truncated(series, float(sizes.where(sizes < 1, 0.0).max()))
    shape = torch.broadcast_shapes(values.shape[:-2], left.shape[:-2], right.shape[:-2])  # type: ignore[no-untyped-call]
    if left.shape[-2] == right.shape[-2] == 1:  # Each power then needs only a total.
        values, left, right = values * left.mT * right, left[:0], right[:0]
    else:  # The other side may have one row, which the backward pass does not expect.
        left, right = (each.expand(*each.shape[:-2], each.shape[-1], -1) for each in (left, right))
    matrices = nudged(bases).expand(-1, *shape, -1, -1), values.expand(*shape, -1, -1)
    constants = terms.ravel().tolist(), series.doubling, int(lowered)
    sums: Tensor = _SumOfPowers.apply(*matrices, left, right, constants)  # type: ignore[no-untyped-call]
    return sums


class _SumOfPowers(torch.autograd.Function):
    """Autograd would keep every power. This computes them again."""

    @staticmethod
    def forward(context: Any, *inputs: Any) -> Tensor:
        context.save_for_backward(*inputs[:4])
        bases, values, left, right, context.constants = inputs
        (terms, doubling, lowered), sums = context.constants, torch.zeros_like(values)
        for term, (_, powers) in zip(terms, _powers(bases, doubling), strict=False):
            sums.addcmul_(powers[0], _averaged(left, powers[-1] * values, right), value=term)
        return sums / bases[0] if lowered else sums

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (bases, values, left, right), (terms, doubling, lowered) = (
            context.saved_tensors,
            context.constants,
        )
        gradient = gradients[0] / bases[0] if lowered else gradients[0]
        in_queries, in_keys, in_values, in_left, in_right = (
            torch.zeros_like(each) for each in (values, values, values, left, right)
        )
        for term, (exponent, powers) in zip(terms, _powers(bases, doubling), strict=False):
            weighted, in_sums = powers[-1] * values, powers[0] * gradient
            sums, in_weighted = (
                _averaged(left, weighted, right),
                _averaged(left.mT, in_sums, right.mT),
            )
            in_queries.addcmul_(powers[0], sums, value=term * (exponent - lowered))
            in_keys.addcmul_(powers[-1], in_weighted, value=term * exponent)
            in_values.addcmul_(powers[-1], in_weighted, value=term)
            if len(left) and any(context.needs_input_grad[2:]):
                in_left += term * product(in_sums, product(right, weighted.mT)).sum_to_size(
                    left.shape
                )
                in_right += term * product(in_sums.mT, product(left, weighted)).sum_to_size(
                    right.shape
                )
        in_bases = torch.stack([in_queries * gradient, in_keys * values]) / bases
        return in_bases.sum_to_size(bases.shape), in_values, in_left, in_right, None


def _averaged(left: Tensor, matrix: Tensor, right: Tensor) -> Tensor:
    if not len(left):
        return matrix.sum((-2, -1), keepdim=True)
    return product(product(left, matrix), right.mT)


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

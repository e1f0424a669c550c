"""Standard softmax in PyTorch: its series, and the fixed point of its weights and dampings."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from rfkernels._kernels.network.mean_weights import (
    LEAST_SPREAD,
    MOST_SWEEPS,
    NEARLY_SETTLED,
    UNSETTLED,
)
from rfkernels._kernels.network.standard import EXPONENT, MOST_TERMS
from rfkernels._kernels.torch.functions import is_double, product
from rfkernels.exceptions import NumericalError


def _first_orders(keys: Tensor, values: Tensor, left: Tensor, right: Tensor) -> list[Tensor]:
    """W V W'^T, O_1, the centred S, and that times the centred V."""

    def averages(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        by_rows, by_columns = product(left, matrix), product(matrix, right.mT)
        both = product(left, by_columns)
        return by_rows, by_columns, both, matrix - by_rows - by_columns + both

    v = averages(values)
    s = v if keys is values else averages(keys)
    first = product(product(left, keys * values).addcmul(s[0], v[0], value=-1), right.mT)
    first = (first - product(left, s[1] * v[1])).addcmul(s[2], v[2])
    return [v[2], first, s[3], s[3] * v[3]]


def standard_branch(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    left: Tensor,
    right: Tensor,
    dampings: tuple[Tensor, Tensor],
    terms: int,
) -> Tensor:
    """`dampings` are gamma of the rows and of the columns."""
    mean, first, base, power = _first_orders(keys, values, left, right)
    rows, columns = (each[..., None] for each in dampings)
    orders = [mean, first * rows * columns.mT]
    for n in range(2, terms + 1):
        power, exponent = power * base, n**EXPONENT
        orders.append(
            product(product(left * rows**exponent, power), (right * columns**exponent).mT)
        )
    total = orders.pop()
    while orders:  # Horner's rule.
        total = orders.pop().addcmul(total, queries, value=1 / (len(orders) + 1))
    return total


def mean_weights(
    logits: Tensor, keys: Tensor, values: Tensor, queries: Tensor
) -> tuple[Tensor, Tensor]:
    """W and gamma, from each sequence's own S and V, and the diagonal of its Q."""
    tolerance, least = (1e-14, LEAST_SPREAD) if is_double(values) else (1e-7, 1e-3)
    key_sizes, value_sizes = (each.diagonal(0, -2, -1)[..., None, :] for each in (keys, values))

    def sweep(state: Tensor) -> Tensor:
        weights, damping = state[..., :-1], state[..., -1].clamp(min=1e-20)
        mean, order, base, power = _first_orders(keys, values, weights, weights)
        size, order = (weights * value_sizes).sum(-1), order.diagonal(0, -2, -1)
        spread = (1 - mean.diagonal(0, -2, -1) / (size := size.where(size > 0, 1.0))).clamp(min=0)
        fading = spread / (spread**2 + least**2) * (weights * value_sizes).any(-1)
        factor, residual, slope = fading / size, damping - fading * spread, 1.0
        previous = order.new_ones(())
        for n in range(1, MOST_TERMS):
            factor, exponent = factor * queries / n, 2 * n**EXPONENT
            term = factor * damping**exponent * order
            residual, slope = residual + term, slope + (term * exponent / damping).detach()
            if torch.maximum(term.abs().max(), previous) < tolerance:
                break
            previous = term.abs().max()
            order = (weights @ (power := power * base) * weights).sum(-1)
        pull, means = (queries * damping / 2)[..., None], weights @ keys
        change = (logits + pull * (key_sizes - 2 * means)).softmax(-1) - weights
        share = 1 / (1 + pull * (weights * (key_sizes - means)).sum(-1, keepdim=True)).detach()
        return torch.cat([weights + share * change, (damping - residual / slope)[..., None]], -1)

    start = torch.nn.functional.pad(logits.detach().softmax(-1), (0, 1), value=1.0)
    state = _fixed_point(sweep, start, 10 * tolerance)
    return state[..., :-1], state[..., -1].clamp(min=0)


def _fixed_point(sweep: Callable[[Tensor], Tensor], state: Tensor, tolerance: float) -> Tensor:
    """Differentiate it implicitly, so that autograd keeps two sweeps and not all of them."""
    with torch.no_grad():
        state = _settled(sweep, state, tolerance)
    if (result := sweep(state)).requires_grad:
        again = sweep(probe := state.clone().requires_grad_())

        def through_all_sweeps(gradient: Tensor) -> Tensor:
            def once_more(total: Tensor) -> Tensor:
                return gradient + torch.autograd.grad(again, probe, total, retain_graph=True)[0]

            return _settled(once_more, gradient, 100 * tolerance)

        result.register_hook(through_all_sweeps)  # type: ignore[no-untyped-call]
    return result


def _settled(step: Callable[[Tensor], Tensor], state: Tensor, tolerance: float) -> Tensor:
    pace, moved, near = 1.0, math.inf, NEARLY_SETTLED if is_double(state) else 1e-3
    for _ in range(MOST_SWEEPS):
        change, before = step(state) - state, moved
        state = state + pace * change
        moved = float(change.abs().max() / state.abs().max().clamp(min=1e-37))
        if not moved > tolerance or before <= moved < near:  # NaN is for the caller to report.
            return state
        pace = max(pace / 2, 0.02) if moved > 0.99 * before else pace
    raise NumericalError(UNSETTLED)

"""Standard softmax in PyTorch: its series, and the fixed point of its weights and dampings."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from rfkernels._kernels.network.standard import EXPONENT, MOST_TERMS
from rfkernels._kernels.torch.functions import is_double

_MOST_SWEEPS = 500


def _orders(keys: Tensor, values: Tensor, left: Tensor, right: Tensor) -> Iterator[Tensor]:
    """Yield W V W'^T, and then O_1, O_2, ..."""

    def averages(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        by_rows, by_columns = left @ matrix, matrix @ right.mT
        both = left @ by_columns
        return by_rows, by_columns, both, matrix - by_rows - by_columns + both

    v = averages(values)
    s = v if keys is values else averages(keys)
    yield v[2]
    yield (left @ (keys * values) - s[0] * v[0]) @ right.mT - left @ (s[1] * v[1]) + s[2] * v[2]
    power = s[3] * v[3]
    while True:
        yield left @ (power := power * s[3]) @ right.mT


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
    orders = _orders(keys, values, left, right)
    total, power = next(orders), queries
    for n, order in zip(range(1, terms + 1), orders, strict=False):
        rows, columns = (each ** (n**EXPONENT) for each in dampings)
        power = power * queries if n > 1 else power
        total = total.addcmul(
            power * order, (rows / math.gamma(n + 1))[..., None] * columns[..., None, :]
        )
    return total


def mean_weights(
    logits: Tensor, keys: Tensor, values: Tensor, queries: Tensor
) -> tuple[Tensor, Tensor]:
    """W and gamma, from each sequence's own S and V, and the diagonal of its Q."""
    tolerance = 1e-14 if is_double(values) else 1e-7
    key_sizes, value_sizes = (each.diagonal(0, -2, -1)[..., None, :] for each in (keys, values))

    def spread_of(weights: Tensor) -> tuple[Tensor, Tensor]:
        size = (weights * value_sizes).sum(-1)
        spread = size - (weights @ values * weights).sum(-1)
        return spread, spread > 100 * tolerance * size

    def sweep(state: Tensor) -> Tensor:
        weights, damping = state[..., :-1], state[..., -1]
        (spread, varies), orders = spread_of(weights), _orders(keys, values, weights, weights)
        factor, residual, slope = varies / spread.where(varies, 1.0), damping - 1, 1.0
        for n, order in zip(range(MOST_TERMS), orders, strict=False):
            if n:
                factor, power = factor * queries / n, 2 * n**EXPONENT
                term = factor * damping**power * order.diagonal(0, -2, -1)
                residual, slope = residual + term, slope + term.detach() * power / damping.detach()
                if n % 2 and term.abs().max() < tolerance:
                    break
        pull, means = (queries * damping * varies / 2)[..., None], weights @ keys
        change = (logits + pull * (key_sizes - 2 * means)).softmax(-1) - weights
        share = 1 / (1 + pull * (weights * (key_sizes - means)).sum(-1, keepdim=True)).detach()
        return torch.cat([weights + share * change, (damping - residual / slope)[..., None]], -1)

    start = torch.nn.functional.pad(logits.detach().softmax(-1), (0, 1), value=1.0)
    state = _fixed_point(sweep, start, 10 * tolerance)
    return state[..., :-1], state[..., -1] * spread_of(state[..., :-1])[1]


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
    moves = [torch.inf] * 8
    for _ in range(_MOST_SWEEPS):
        state, before = step(state), state
        moves.append(float((state - before).abs().max()))
        # Where tokens nearly coincide, gamma is only rounding, and stops improving.
        if moves[-1] <= tolerance * state.abs().max() or moves[-1] >= moves[-9]:
            break
    return state

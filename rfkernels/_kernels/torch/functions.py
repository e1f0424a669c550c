"""The expectations behind the kernels in PyTorch, with derivatives that are finite at +-1.

They are differentiable once. Several state their own derivatives, since those of arccos and of
square roots are infinite where the true ones are not.
"""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from rfkernels._kernels.activations.smooth_series import DOUBLINGS, Resolution, hermite_functions
from rfkernels._simd.functions import PARALLEL_GAP
from rfkernels.exceptions import NumericalError

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": torch.nn.functional.gelu,
    "silu": torch.nn.functional.silu,
    "erf": torch.erf,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "identity": torch.positive,
}

_NODES, _NODE_WEIGHTS = np.polynomial.legendre.leggauss(28)  # On a range that is twice the needed.


def is_double(x: Tensor) -> bool:
    return x.dtype == torch.float64


def nudged(x: Tensor) -> Tensor:
    """Move zeros by far less than rounding, so that they can divide."""
    tiny = 1e-30 if is_double(x) else 1e-9
    return torch.where(x.abs() < tiny, x - x.detach() + tiny, x)


def sizes_and_units(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """A zero token keeps the size 0 and the direction 0."""
    sizes = torch.linalg.vector_norm(tokens, dim=-1)
    return sizes, tokens / torch.where(sizes > 0, sizes, 1.0)[..., None]


def with_offset(tokens: Tensor, offset: Tensor | float) -> Tensor:
    return torch.cat([tokens, offset * torch.ones_like(tokens[..., :1])], -1)


def product(left: Tensor, right: Tensor) -> Tensor:
    """``left @ right``. Where one is broadcast, this makes few large products of many small."""
    return torch.einsum("...ij,...jk->...ik", left, right)


def rounded_parallel(cosines: Tensor, tangent: bool = False) -> Tensor:
    """Round what is all but +-1 to that. A tangent kernel has a cusp there, and no derivative."""
    fixed, gap = cosines.detach(), PARALLEL_GAP if is_double(cosines) else 1e-6
    rounded = fixed.sign() if tangent else fixed.sign() + (cosines - fixed)
    return torch.where(fixed.abs() > 1 - gap, rounded, cosines)


def _with_slopes(value: Tensor, *slopes: tuple[Tensor, Tensor]) -> Tensor:
    """The constant `value`, with these derivatives in these variables."""
    for variable, slope in slopes:
        if variable.requires_grad:
            value = value.addcmul(slope, variable - variable.detach())
    return value


def relu_moments(rho: Tensor) -> tuple[Tensor, Tensor]:
    """E[relu(Z) relu(Z')] at the correlation rho, and its derivative in that."""
    at = rounded_parallel(rho.detach())
    root, slope = ((1 - at) * (1 + at)).sqrt(), torch.acos(-at) / (2 * math.pi)
    curvature = torch.where(root > 0, 1 / (2 * math.pi * root), 0.0)
    moment = at * slope + root / (2 * math.pi)
    return _with_slopes(moment, (rho, slope)), _with_slopes(slope, (rho, curvature))


def shifted_relu_moments(left: Tensor, right: Tensor, rho: Tensor) -> tuple[Tensor, Tensor]:
    """As `relu_moments`, for Z + left and Z' + right."""
    a, b, at = nudged(left.detach()), nudged(right.detach()), rounded_parallel(rho.detach())
    exact, sign = ((1 - at) * (1 + at)).sqrt(), torch.where(at < 0, -1.0, 1.0)
    root = exact.clamp(min=1e-100 if is_double(at) else 1e-18)
    # In this form b - rho a does not cancel near +-1.
    x, y = (((v - sign * u) + (sign - at) * u) / root for u, v in ((a, b), (b, a)))
    both = (torch.special.ndtr(a) + torch.special.ndtr(b) - (a * b < 0).to(a)) / 2
    both = both - _owen(a, x) - _owen(b, y)  # The bivariate distribution function.
    by_a, by_b = _density(a) * torch.special.ndtr(x), _density(b) * torch.special.ndtr(y)
    joint = _density(a) * _density(x)
    moment = (a * b + at) * both + a * by_b + b * by_a + exact * joint
    in_a, in_b = b * both + by_b + at * by_a, a * both + by_a + at * by_b
    curvature = torch.where(exact > 0, joint / root, 0.0)
    return (
        _with_slopes(moment, (left, in_a), (right, in_b), (rho, both)),
        _with_slopes(both, (left, by_a), (right, by_b), (rho, curvature)),
    )


def _density(x: Tensor) -> Tensor:
    return torch.exp(x * x / -2) / math.sqrt(2 * math.pi)


def _owen(h: Tensor, x: Tensor) -> Tensor:
    """Owen's T(h, x / h) by quadrature, reflected so that the slope is at most 1."""
    is_steep = x.abs() > h.abs()
    height, slope = torch.where(is_steep, x, h), torch.where(is_steep, h / x, x / h)
    rate, squares, total = (height * height / -2).clamp(min=-80), slope * slope, 0 * slope
    for node, weight in zip(_NODES[_NODES > 0], _NODE_WEIGHTS[_NODES > 0], strict=True):
        spread = squares * node**2 + 1
        total.addcdiv_((rate * spread).exp_(), spread, value=weight / (2 * math.pi))
    corner = (1 - torch.erf(h.abs() * 0.5**0.5) * torch.erf(x.abs() * 0.5**0.5)) / 4
    return torch.where(is_steep, corner * h.sign() * x.sign() - total * slope, total * slope)


def hermite_coefficients(activation: str, means: Tensor | float, sigmas: Tensor) -> Tensor:
    """The activation's series under each of these normal laws, along a new last axis."""
    negligible, means = 1e-26 if is_double(sigmas) else 1e-12, means + 0 * sigmas
    for at in DOUBLINGS:
        nodes, roots, functions = _grid(at, sigmas.dtype, sigmas.device)
        samples = ACTIVATIONS[activation](means[..., None] + sigmas[..., None] * nodes) * roots
        series = samples @ functions.T
        squares = series.detach().flatten(0, -2) ** 2
        tails = (squares / squares.sum(1).max().clamp(min=1e-37)).amax(0).flip(0).cumsum(0).flip(0)
        if tails[-len(tails) // 8] < (negligible if at != DOUBLINGS[-1] else negligible**0.5):
            return series[..., : max(int((tails > negligible).sum()), 2)]
    raise NumericalError(
        f"The series of {activation} does not converge on inputs with a standard deviation of "
        f"{float(sigmas.detach().max()):.3g}. Scale the tokens or the weights down."
    )


@lru_cache(maxsize=len(DOUBLINGS))
def _grid(at: Resolution, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    with torch.inference_mode(False):  # The cache outlives that mode.
        arrays = at.nodes, at.roots, hermite_functions(at)
        return [torch.tensor(each, dtype=dtype, device=device) for each in arrays]


def hermite_moments(
    left: Tensor, right: Tensor, rho: Tensor, tangent: bool
) -> tuple[Tensor, Tensor]:
    """As `relu_moments`, from two series. The derivative is computed only if `tangent`."""
    count = min(left.shape[-1], right.shape[-1])
    peaks = [each.detach().flatten(0, -2).abs().amax(0)[:count] for each in (left, right)]
    sizes = peaks[0] * peaks[1]
    # A term's derivative in its coefficients may matter where the term does not, unless it is late.
    last = int((sizes >= sizes.max() * (1e-15 if is_double(rho) else 1e-8)).nonzero().max())
    terms = [a * b for a, b in zip(left.unbind(-1)[: last + 3], right.unbind(-1), strict=False)]
    if terms[0].requires_grad:
        moment, *slopes = _horner(terms, rho, tangent)
        return moment, slopes[0] if tangent else moment
    moment, slope, *half_curvature = _horner(terms, rho.detach(), 1 + tangent)  # Far quicker.
    bent = _with_slopes(slope, *((rho, 2 * each) for each in half_curvature))
    return _with_slopes(moment, (rho, slope)), bent


def _horner(terms: list[Tensor], x: Tensor, derivatives: int) -> list[Tensor]:
    """A polynomial's first Taylor coefficients at x."""
    sums = [x.new_zeros(())] * (1 + derivatives)
    for term in reversed(terms):
        sums = [torch.addcmul(a, b, x) for a, b in zip([term, *sums], sums, strict=False)]
    return sums

"""The MLP layer. ReLU has a closed form, and the other activations a Hermite series."""

from dataclasses import KW_ONLY

import numpy as np

from rfkernels._base.checks import FloatArray, check_flag
from rfkernels._kernels.activations.smooth import ACTIVATIONS
from rfkernels._kernels.activations.smooth_series import DOUBLINGS, Normals, expand
from rfkernels._kernels.network.layer import Back, Branch, Group, Linear, Residual
from rfkernels._kernels.network.panel import (
    OWN,
    LayerSide,
    Panel,
    add_branch,
    relu_moment,
    relu_slope,
)
from rfkernels._kernels.parameters import non_negative, one_of, parameter
from rfkernels._kernels.sampling.seeds import Draw
from rfkernels._simd.jit import inlined, jit
from rfkernels._simd.vectors import LANES, Vector, absolute, filled, fma, largest, load, maximum

_WIDTH_RATIO = 4
_FUNCTIONS = {"relu": (lambda x: np.maximum(x, 0), lambda x: 1.0 * (x > 0))} | ACTIVATIONS

# Beyond degree 1, each series has only even or only odd terms. For each: the first such degree,
# and the widest input, as a standard deviation, that 4,096 terms resolve.
_SERIES = {
    "gelu": (2, 12.0),
    "silu": (2, 12.0),
    "erf": (3, 8.0),
    "sigmoid": (3, 12.0),
    "tanh": (3, 6.0),
    "identity": (3, np.inf),
}
_NEGLIGIBLE_TAIL = 1e-24  # A cut moves an entry by up to the root of this.
_NEGLIGIBLE_TERM = 1e-14


class MLP(Residual):
    """A residual MLP, applied to each token alone.

    With x the normalised token, or the token itself without `norm`::

        z = skip * z + gain * U2 @ activation(scale * U1 @ x)

    Each matrix is standard normal, divided by the root of its number of inputs.

    Parameters
    ----------
    activation : {"relu", "gelu", "silu", "tanh", "erf", "sigmoid", "identity"}
        All but the first and last are summed as a series, for inputs whose standard deviation is
        at most 6 (tanh), 8 (erf) or 12. Wider inputs are refused.
    scale, gain, skip : float
        At least 0.
    norm : bool
        Whether the branch sees normalised tokens, as in a pre-norm block.
    gated : bool
        Multiply the activation by ``scale * U3 @ x``. With "silu" this is SwiGLU.

    Examples
    --------
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(2, n_keys=1, d=3)
    >>> layer = rk.layers.MLP("relu", skip=0.0)
    >>> rk.NetworkKernel([layer], pooling="first").diag(X).round(10).tolist()
    [0.5, 0.5]
    """

    activation: str = parameter(default="relu", check=one_of(*_FUNCTIONS))
    _: KW_ONLY
    scale: float = parameter(default=1.0, check=non_negative)
    gain: float = parameter(default=1.0, check=non_negative)
    skip: float = parameter(default=1.0, check=non_negative)
    norm: bool = parameter(default=True, check=check_flag)
    gated: bool = parameter(default=False, check=check_flag)

    def _exact_branch(self, group: Group) -> Branch:
        sigmas = self.scale * group.deviations
        gate = sigmas if self.gated else 1.0
        if self.activation == "relu":
            return Branch(sigmas * gate)
        first, widest = _SERIES[self.activation]
        group.require(
            sigmas,
            widest,
            f"The input of {self.activation} {{0}} has a standard deviation of {{1:.3g}}, and its "
            "series reaches {2:g}. Lower the scale, normalise, or sample with {4}.",
        )
        distinct, places = np.unique(sigmas.ravel(), return_inverse=True)
        norms, coefficients = _hermite_series(self.activation, distinct)
        columns = np.hstack([coefficients[:, :2], coefficients[:, first::2]])
        return Branch(
            norms[places].reshape(sigmas.shape) * gate, [columns[places].reshape(*sigmas.shape, -1)]
        )

    def _step(self, panel: Panel, x: LayerSide, y: LayerSide) -> None:
        first = 0 if self.activation == "relu" else _SERIES[self.activation][0]
        _add_mlp(panel, x.table, y.table, first, self.gated)

    def _shapes(self, draw: Draw) -> list[tuple[int, int]]:
        up = _WIDTH_RATIO * draw.width, draw.width
        return [up, up[::-1]] + [up] * self.gated

    def _finite_branch(self, x: FloatArray, linear: Linear, draw: Draw) -> tuple[FloatArray, Back]:
        function, slope = _FUNCTIONS[self.activation]
        wide, from_wide = linear(0, x)
        gate, from_gate = linear(2, x) if self.gated else (None, None)
        active = function(self.scale * wide)
        output, to_active = linear(1, active if gate is None else active * self.scale * gate)

        def back(gradient: FloatArray) -> FloatArray:
            inner, slopes = self.scale * to_active(gradient), slope(self.scale * wide)
            if gate is None or from_gate is None:
                return from_wide(inner * slopes)
            return from_wide(inner * slopes * self.scale * gate) + from_gate(inner * active)

        return output, back


def _hermite_series(activation: str, sigmas: FloatArray) -> tuple[FloatArray, FloatArray]:
    """The root of E[act^2] for each rising sigma, and the coefficients divided by it.

    Each series is cut by its own tail alone, so that a token's features depend on no other.
    """
    function, laws = ACTIVATIONS[activation][0], Normals(np.zeros_like(sigmas), sigmas)
    for at in DOUBLINGS:
        widest = expand(function, laws.take(slice(-1, None)), at, False).coefficients
        if np.sum(widest[0, -at.terms // 8 :] ** 2) < _NEGLIGIBLE_TAIL:
            break
    norms, _, coefficients = expand(function, laws, at, False)
    matters = np.cumsum(coefficients[:, ::-1] ** 2, axis=1)[:, ::-1] > _NEGLIGIBLE_TAIL
    return norms, (coefficients * matters)[:, : max(matters.sum(axis=1).max(), 2)]


@jit
def _add_mlp(panel: Panel, table: FloatArray, stacks: FloatArray, first: int, gated: bool) -> None:
    """Apply an MLP whose series goes on from the degree `first`, or with 0 ReLU's."""
    state, bounds, tangent = panel.state, panel.bounds, len(panel.state) == 2
    for i in range(len(bounds) - 1):
        slots = stacks[min(i, len(stacks) - 1)]
        last = _last_column(table[bounds[i] : bounds[i + 1]], slots)
        for row in range(bounds[i], bounds[i + 1]):
            own = table[row]
            for slot in range(0, state.shape[2], LANES):
                c = load(state, 0, row, slot)
                if first:
                    moment, slope = _series(c, own, slots, slot, first, last, tangent)
                else:
                    moment, slope = relu_moment(c), relu_slope(c) if tangent else c
                if gated:
                    moment, slope = moment * c, fma(slope, c, moment)
                change = c + load(state, len(state) - 1, row, slot)
                add_branch(panel, row, slot, own, slots, moment, fma(slope, change, moment))


@inlined
def _last_column(table: FloatArray, slots: FloatArray) -> int:
    """The last coefficient that matters to some pair of these tokens."""
    for column in range(min(table.shape[1], len(slots)) - 1, OWN + 1, -1):
        own, theirs = 0.0, filled(slots, 0.0)
        for row in range(len(table)):
            own = max(own, abs(table[row, column]))
        for slot in range(0, slots.shape[1], LANES):
            theirs = maximum(theirs, absolute(load(slots, column, slot)))
        if own * largest(theirs) * column > _NEGLIGIBLE_TERM:
            return column
    return OWN + 1


@inlined
def _series(
    c: Vector, own: FloatArray, slots: FloatArray, slot: int, first: int, last: int, tangent: bool
) -> tuple[Vector, Vector]:
    """The series at the cosines c, and if `tangent` its derivative. Horner's rule is in c^2."""
    square = c * c
    rest = rest_slope = filled(c, 0.0)
    for column in range(last, OWN + 1, -1):
        if tangent:
            rest_slope = fma(rest_slope, square, rest)
        rest = fma(rest, square, load(slots, column, slot) * own[np.uint64(column)])
    constant, linear = load(slots, OWN, slot) * own[OWN], load(slots, OWN + 1, slot) * own[OWN + 1]
    lead = c if first == 2 else square
    slope = fma(lead, fma(rest_slope * square, 2.0, rest * first), linear)
    return fma(fma(rest, lead, linear), c, constant), slope

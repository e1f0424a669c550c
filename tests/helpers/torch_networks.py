"""Networks in plain PyTorch, and their sampled kernels. This shares no code with rfkernels."""

import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F


class Matrix(nn.Module):
    """Standard normal weights, divided by the root of their number of inputs."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs))

    def forward(self, x):
        return F.linear(x, self.weight) / math.sqrt(x.shape[-1])


class Residual(nn.Module):
    def __init__(self, width, scale=1.0, gain=1.0, skip=1.0, norm=True):
        super().__init__()
        self.scale, self.gain, self.skip = scale, gain, skip
        self.norm = Norm(width) if norm else nn.Identity()

    def forward(self, z):
        return self.skip * z + self.gain * self.branch(self.norm(z))


class Norm(nn.LayerNorm):
    def __init__(self, width):
        super().__init__(width, eps=0.0, elementwise_affine=False)


class MLP(Residual):
    def __init__(self, width, activation="relu", gated=False, **options):
        super().__init__(width, **options)
        self.up, self.down = Matrix(width, 2 * width), Matrix(2 * width, width)
        self.activation, self.gate = getattr(F, activation), gated and Matrix(width, 2 * width)

    def branch(self, x):
        hidden = self.activation(self.scale * self.up(x))
        return self.down(hidden * self.scale * self.gate(x) if self.gate else hidden)


class Attention(Residual):
    heads = 4

    def __init__(self, width, causal=False, window=None, slopes=(0.0,), rotary=(0.0,), **options):
        super().__init__(width, **options)
        self.q, self.k, self.v, self.out = (Matrix(width, width) for _ in range(4))
        self.causal, self.window = causal, window or math.inf
        self.slopes = torch.tensor(slopes).repeat(self.heads // len(slopes))
        self.angles = torch.tensor(rotary).repeat(width // self.heads // 2 // len(rotary))

    def branch(self, x):
        q, k, v = (
            matrix(x).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for matrix in (self.q, self.k, self.v)
        )
        places = torch.arange(x.shape[1])
        lags, turns = places[:, None] - places, places[:, None] * self.angles
        is_hidden = (lags.abs() >= self.window) | ((lags < 0) & self.causal)
        mask = (-self.slopes[:, None, None] * lags.abs()).masked_fill(is_hidden, -math.inf)

        def turned(z):
            (a, b), cos, sin = z.chunk(2, -1), turns.cos(), turns.sin()
            return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)

        heads = F.scaled_dot_product_attention(self.scale * turned(q), turned(k), v, mask)
        return self.out(heads.transpose(1, 2).flatten(2))


def plain(layers, X, width):
    """Draw a network of (class name, options) pairs, and run it on an array of tokens."""
    embedding = nn.Parameter(torch.randn(X.shape[2], width))
    network = nn.Sequential(*(globals()[kind](width, **options) for kind, options in layers))
    states = network(torch.tensor(X, dtype=torch.float32) @ embedding)
    return states, [(weight, 1.0) for weight in (embedding, *network.parameters())]


def matrices_of(model):
    """Each matrix with its variance, which takes its gradient into units of a standard normal."""
    matrices = [weight for weight in model.parameters() if weight.dim() == 2]
    return [(weight, weight.detach()[weight.any(1)].square().mean()) for weight in matrices]


def kernels(states, weights, tangent):
    """The NNGP of one network's tokens, and if `tangent` the NTK with a random linear readout."""
    states = states.flatten(0, 1)
    gram = (states @ states.T).detach() / states.shape[1]
    if not tangent:
        return [gram]
    outputs = states @ torch.randn(states.shape[1]) / math.sqrt(states.shape[1])
    matrices, ntk = [matrix for matrix, _ in weights], gram.clone()  # The readout's own share.
    gradients = [torch.autograd.grad(output, matrices, retain_graph=True) for output in outputs]
    for (_, variance), rows in zip(weights, zip(*gradients, strict=True), strict=True):
        jacobian = torch.stack(rows).flatten(1)
        ntk += variance * jacobian @ jacobian.T
    return [gram, ntk]


def sample(draw, count, tangent=True):
    """For each kernel, its mean and standard error. `draw` gives a network's states and weights."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        found = np.array([[k.numpy() for k in kernels(*draw(), tangent)] for _ in range(count)])
    return [*zip(found.mean(0), found.std(0, ddof=1) / math.sqrt(count), strict=True)]

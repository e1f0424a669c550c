"""The timed cases of standard softmax: two causal blocks with GELU, at GPT-2's scales."""

import functools
import math
from functools import partial

import numpy as np

import rfkernels as rk

from . import peers
from .cases import Row
from .transformer import DEPTH, token_pairs

SCALE = 0.02**2 * 768
ATTENTION_GAIN, MLP_GAIN = SCALE / math.sqrt(24), 0.02 * math.sqrt(3072 / 24)
TERMS, SWEEPS = 6, 7  # As many terms as ours, and the sweeps for the same accuracy.


def gpt2_blocks(**options):
    attention = rk.layers.Attention(scale=SCALE, gain=ATTENTION_GAIN, causal=True, **options)
    mlp = rk.layers.MLP("gelu", scale=math.sqrt(SCALE), gain=MLP_GAIN)
    return rk.NetworkKernel([attention, mlp] * DEPTH + [rk.layers.Norm()], scale=0.02)


def against_jax(bench):
    X, Y = bench.two(256, 15)
    ways = [partial(jax_gram, X, Y, columns=n, last=last) for n in (8, 32) for last in (0, 1)]
    ours, count = partial(gpt2_blocks(), X, Y), token_pairs(X, Y)
    yield bench.race(
        "Standard softmax, GELU", ours, {"JAX": ways}, 4, count=count, unit="token pair"
    )


def against_sampling(bench):
    """Sampling costs time as n, and the kernel as its square, so there are two sizes."""
    for n in (128, 512):
        X, kernel = bench.tokens(n, 15), gpt2_blocks()
        exact, (sampled, networks) = kernel(X), sampled_gram(X)
        error = np.mean((sampled - exact) ** 2) ** 0.5
        times = bench.time(ours=partial(kernel, X), torch=partial(sampled_gram, X))
        measured = f"{times['ours']:.3g} s against {times['torch']:.3g} s for {networks} networks"
        case = f"Standard softmax against sampling to 1%, n = {n}"
        yield Row(case, f"{measured}, off by {error:.2g}", times["torch"] / times["ours"], 20)


def costs(bench):
    kernel, data = gpt2_blocks(), bench.two(256, 15)
    cases = {
        "`by_layer`": (kernel.by_layer, data),
        "NTK": (kernel.ntk(), data),
        "rotary positions": (gpt2_blocks(rotary=1e4 ** -np.linspace(0, 1, 32)), bench.two(64, 15)),
        "128 tokens": (kernel, bench.two(16, 127)),
        "base": (kernel, data),
    }
    times = bench.time(**{name: partial(call, *both) for name, (call, both) in cases.items()})
    each = {name: times[name] / token_pairs(*cases[name][1]) * 1e9 for name in cases}
    base = each.pop("base")
    for name, cost in each.items():
        measured, must = f"{cost:.3g} ns a token pair against {base:.3g}", {"`by_layer`": 1.3}
        yield Row(f"Cost: standard softmax, {name}", measured, cost / base, must.get(name), True)


@functools.cache
def jax_functions(last):
    """The same recursion. With `last`, the batch is the last axis of each token matrix."""
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    exponents = np.arange(1, TERMS + 1) ** 1.25

    def orders(c, left, right):
        by_rows, by_columns = left(c), right(c)
        mean = left(by_columns)
        yield mean
        yield right(left(c * c) - by_rows**2) - left(by_columns**2) + mean**2
        centred = c - by_rows - by_columns + mean
        power = centred**2
        for _ in range(1, TERMS):
            power *= centred
            yield left(right(power))

    def gelu(c):
        rho, shrunk = c * SCALE / (1 + SCALE), c / (1 + SCALE)
        root = jnp.sqrt(1 - rho**2)
        edge = SCALE**2 / (1 + SCALE) * (shrunk**2 / root + root)
        return (edge + SCALE * c * jnp.arccos(-rho)) / (2 * np.pi)

    def attention(c, left, right, damping):
        terms = orders(c, left, right)
        total, factor = next(terms), 1.0
        for n, order in enumerate(terms):
            factor *= SCALE**2 * c / (n + 1)
            total += factor * damping(n) * order
        return total

    def mean_weights(c):
        def sweep(_, state):
            w, gamma = state
            mean, *rest = map(jnp.diagonal, orders(c, lambda m: w @ m, lambda m: m @ w.T))
            strengths = SCALE ** (2.0 * np.arange(1, TERMS + 1)) / np.cumprod(range(1, TERMS + 1))
            terms = strengths * jnp.stack(rest, 1) * gamma[:, None] ** (2 * exponents)
            terms /= jnp.maximum(1 - mean, 1e-12)[:, None]
            gamma -= (gamma - 1 + terms.sum(1)) / (1 + terms @ (2 * exponents) / gamma)
            return jax.nn.softmax(mask - SCALE**2 * gamma[:, None] * (w @ c)), gamma

        mask = np.where(np.tri(len(c)), 0, -np.inf)
        w, gamma = jax.lax.fori_loop(0, SWEEPS, sweep, (jax.nn.softmax(mask), jnp.ones(len(c))))
        return w, gamma ** exponents[:, None]

    @jax.jit
    @jax.vmap
    def own(tokens):
        sigma, scales, found = 0.02**2 * tokens @ tokens.T, [], []

        def cosines():
            scales.append(jnp.diagonal(sigma) ** -0.5)
            return sigma * jnp.outer(scales[-1], scales[-1])

        for _ in range(DEPTH):
            c = cosines()
            w, powers = mean_weights(c)
            found.append((w, powers))
            sides = partial(jnp.matmul, w), lambda m, w=w: m @ w.T
            sigma += ATTENTION_GAIN**2 * attention(
                c, *sides, lambda n, g=powers: jnp.outer(g[n], g[n])
            )
            sigma += MLP_GAIN**2 * gelu(cosines())
        cosines()
        return tokens, scales, found

    axes = "tum" if last else "mtu"

    @jax.jit
    def gram(x, y):
        def row(one):
            outer = partial(jnp.einsum, f"t,mu->{axes}")
            sigma = 0.02**2 * jnp.einsum(f"td,mud->{axes}", one[0], y[0])
            scales = map(outer, one[1], y[1])
            for (w, own), (theirs, others) in zip(one[2], y[2], strict=True):
                left = partial(jnp.einsum, f"ti,{axes.replace('t', 'i')}->{axes}", w)
                right = partial(jnp.einsum, f"muj,{axes.replace('u', 'j')}->{axes}", theirs)
                dampings = [outer(own[n], others[:, n]) for n in range(TERMS)]
                branch = attention(sigma * next(scales), left, right, dampings.__getitem__)
                sigma += ATTENTION_GAIN**2 * branch
                sigma += MLP_GAIN**2 * gelu(sigma * next(scales))
            return jnp.einsum(f"{axes}->m", sigma * next(scales)) / (len(w) * theirs.shape[1])

        return jax.lax.map(row, x)

    return own, gram, jax.tree.map


def jax_gram(X, Y, *, columns, last):
    own, gram, tree_map = jax_functions(last)
    x, y = own(X), own(Y)

    def band(j):
        return np.asarray(gram(x, tree_map(lambda each: each[j : j + columns], y)))

    return np.hstack(peers.on_all_cores(band, range(0, len(Y), columns)))


def sampled_gram(X, width=128, heads=8):
    """Average real networks until the standard error is 1% of the tokens' variance, which is 1.

    It is the root mean square over the tokens of two sequences.
    Narrow networks are the cheapest way there.
    """
    import torch
    from torch.nn.functional import gelu, rms_norm, scaled_dot_product_attention

    tokens, random = torch.from_numpy(X), torch.Generator().manual_seed(0)

    def linear(z, outputs, scale=1.0):
        matrix = torch.randn(z.shape[-1], outputs, generator=random)
        return z @ matrix.double().mul_(scale / math.sqrt(z.shape[-1]))

    def norm(z):
        return rms_norm(z, (width,), eps=0.0)

    total = squares = probes = count = 0
    while count < 16 or (squares / count - (probes / count) ** 2).mean() > 1e-4 * (count - 1):
        z = linear(tokens, width, 0.02 * math.sqrt(X.shape[-1]))
        for _ in range(DEPTH):
            q, k, v = linear(norm(z), 3 * width).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
            scale = SCALE / math.sqrt(width / heads)
            mixed = scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
            z += linear(mixed.transpose(1, 2).flatten(2), width, ATTENTION_GAIN)
            z += linear(gelu(linear(norm(z), 4 * width, math.sqrt(SCALE))), width, MLP_GAIN)
        pooled, few = norm(z).mean(1), norm(z[:2]).flatten(0, 1)
        total, probe, count = total + pooled @ pooled.T / width, few @ few.T / width, count + 1
        probes, squares = probes + probe, squares + probe**2
    return (total / count).numpy(), count

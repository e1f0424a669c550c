"""The timed cases of whole transformers, with two blocks, and of samples that are tokens."""

import functools
import json
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import rfkernels as rk
from rfkernels._simd.coefficients import EVEN_KAPPA  # The peer must use the same powers.

from . import peers
from .cases import Row

DEPTH = 2


def token_pairs(X, Y):
    return X[..., 0].size * Y[..., 0].size


def against_neural_tangents(bench, python):
    """`python` is the interpreter of an environment that has that library."""
    X, Y = bench.two(512, 15)
    script = Path(__file__).with_name("neural_tangents_worker.py")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/X.npy", X), np.save(f"{folder}/Y.npy", Y)
        with subprocess.Popen([python, "-W", "ignore", script, folder], **pipes) as worker:

            def ask(*request):
                print(json.dumps(request), file=worker.stdin, flush=True)
                if not worker.stdout.readline():
                    raise RuntimeError("neural-tangents failed.")
                return np.load(f"{folder}/gram.npy")

            for attention in ("softmax", "identity"):
                plain = rk.TransformerKernel(DEPTH, attention=attention)
                for get, kernel in (("nngp", plain), ("ntk", plain.ntk())):
                    ways = [partial(ask, attention, get, side, side) for side in (8, 16, 32)]
                    yield bench.race(
                        f"Transformer, {attention}, {get.upper()}",
                        partial(kernel, X, Y),
                        {"neural-tangents": ways},
                        5,
                        count=token_pairs(X, Y),
                        unit="token pair",
                    )


def against_jax(bench):
    X, Y = bench.two(512, 15)
    ways = [
        partial(jax_gram, X, Y, columns=columns, unroll=unroll)
        for columns in (16, 128)
        for unroll in (1, True)
    ]
    ours, count = partial(rk.TransformerKernel(DEPTH), X, Y), token_pairs(X, Y)
    yield bench.race("Transformer, ReLU", ours, {"JAX": ways}, 5, count=count, unit="token pair")


def costs(bench):
    short, long = bench.two(512, 15), bench.two(64, 127)
    for attention in ("relu", "exp", "identity", "softmax"):
        plain, causal = (
            rk.TransformerKernel(DEPTH, attention=attention, causal=each) for each in (False, True)
        )
        cases = {
            "causal": (causal, short),
            "NTK": (plain.ntk(), short),
            "128 tokens": (plain, long),
        }
        cases |= {"causal, 128 tokens": (causal, long), "base": (plain, short)}
        times = bench.time(**{name: partial(k, *data) for name, (k, data) in cases.items()})
        each = {name: times[name] / token_pairs(*cases[name][1]) * 1e9 for name in cases}
        base = each.pop("base")
        for name, cost in each.items():
            must = 1.5 if name == "causal" or (name, attention) == ("128 tokens", "relu") else None
            measured = f"{cost:.3g} ns a token pair against {base:.3g}"
            yield Row(f"Cost: transformer, {attention}, {name}", measured, cost / base, must, True)


def per_token(bench):
    X, Y = bench.two(96, 31)

    def copies(Z):
        return np.array([np.r_[z[t : t + 1], z] for z in Z for t in range(len(z))])

    ours = partial(rk.AttentionKernel(query="all"), rk.PerToken(X), rk.PerToken(Y))
    rivals = {"copies": [partial(rk.AttentionKernel(), copies(X), copies(Y))]}
    case = "`PerToken`, 32 tokens"
    row = bench.race(case, ours, rivals, 30, count=token_pairs(X, Y), unit="entry")
    yield row._replace(against=None)


@functools.cache
def jax_kappa():
    """With a derivative of its own, which is finite at 1 and shares the arccos."""
    import jax
    import jax.numpy as jnp

    kappa = jax.custom_jvp(lambda rho: peers.relu_term(jnp, rho))
    kappa.defjvps(lambda change, _, rho: change * jnp.arccos(-jnp.clip(rho, -1, 1)) / (2 * np.pi))
    return kappa


@functools.cache
def jax_functions(unroll):
    """The ReLU transformer's NNGP, by the same 77 powers."""
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    doubled = np.r_[EVEN_KAPPA[4:7], EVEN_KAPPA[8:]].reshape(-1, 3)

    def branch(c):
        def term(power):
            return power * jnp.mean(power * c, axis=(-2, -1), keepdims=True)

        def level(state, coefficients):
            powers, total = state
            total += sum(k * term(power) for k, power in zip(coefficients, powers, strict=True))
            return ([power * power for power in powers], total), None

        w = jnp.minimum(c * c, 1)
        low = term(c) / 4 + sum(EVEN_KAPPA[p] * term(w**p) for p in (0, 1, 2, 3, 7))
        return jax.lax.scan(level, ([w**4, w**5, w**6], low), doubled, unroll=unroll)[0][1]

    def blocks(sigma, scale):
        """`scale(step, sigma)` gives the factors that turn it into cosines."""
        for block in range(DEPTH):
            sigma += branch(sigma * scale(2 * block, sigma))
            sigma += 2 * jax_kappa()(sigma * scale(2 * block + 1, sigma))
        return sigma * scale(2 * DEPTH, sigma)

    @jax.jit
    def own(tokens):
        found = []

        def scale(step, sigma):
            found.append(jnp.diagonal(sigma, axis1=1, axis2=2) ** -0.5)
            return found[-1][:, :, None] * found[-1][:, None]

        blocks(tokens @ tokens.swapaxes(1, 2), scale)
        return jnp.stack(found, axis=1)

    @jax.jit
    def gram(x, x_scales, y, y_scales):
        def row(one):
            def scale(step, sigma):
                return one[1][step][:, None] * y_scales[:, step, None]

            return blocks(jnp.einsum("td,mud->mtu", one[0], y), scale).mean(axis=(1, 2))

        return jax.lax.map(row, (x, x_scales))

    return own, gram


def jax_gram(X, Y, *, columns, unroll):
    (own, gram), x, y = jax_functions(unroll), peers.with_offset(X), peers.with_offset(Y)
    x_scales, y_scales = own(x), own(y)

    def band(j):
        return np.asarray(gram(x, x_scales, y[j : j + columns], y_scales[j : j + columns]))

    return np.hstack(peers.on_all_cores(band, range(0, len(y), columns)))

"""The timed cases of gradients: a weighted sum of X against Y, and its gradient in both."""

import functools
from functools import partial

import numpy as np

import rfkernels as rk

from . import network, peers, transformer
from .cases import BIASED, RELU, Row, key_pairs


def ours(kernel, X, Y, weights):
    import torch

    x, y = (torch.tensor(each, requires_grad=True) for each in (X, Y))
    value = (rk.torch.Kernel(kernel)(x, y) * torch.from_numpy(weights)).sum()
    value.backward()
    return np.r_[value.item(), x.grad.ravel(), y.grad.ravel()]


def races(bench):
    wide, long = bench.two(1024), bench.two(128, 15)
    cases = {
        "ReLU attention": (RELU, wide, partial(one_layer, 0.0), 5),
        "biased attention": (BIASED, wide, partial(one_layer, BIASED.bias), 5),
        "two ReLU blocks": (rk.TransformerKernel(2), long, relu_blocks, 1),
        "two standard blocks": (network.gpt2_blocks(), long, standard_blocks, 1),
    }
    for name, (kernel, (X, Y), functions, must) in cases.items():
        weights = bench.rng.normal(size=(len(X), len(Y)))
        call, is_layer = partial(ours, kernel, X, Y, weights), must > 1
        times = bench.time(both=call, forward=partial(kernel, X, Y))
        measured = f"{times['both']:.3g} s against {times['forward']:.3g} s"
        ratio = times["both"] / times["forward"]
        yield Row(f"Cost: gradient, {name}", measured, ratio, 5 if is_layer else None, True)
        if kernel is BIASED:  # JAX would take a quarter of an hour.
            X, Y, weights = X[:256], Y[:256], weights[:256, :256]
            call = partial(ours, kernel, X, Y, weights)
        count = key_pairs(X, Y) if is_layer else transformer.token_pairs(X, Y)
        if "JAX" in bench.libraries:
            ways = [partial(jax_gradient, functions, X, Y, weights, columns=n) for n in (16, 64)]
            unit = "key pair" if is_layer else "token pair"
            case = f"Gradient, {name}"
            yield bench.race(
                case, call, {"JAX": ways}, must, count=count, unit=unit, tolerance=1e-8
            )


def one_layer(bias):
    """Without a bias the closed form, and with one the Hermite series."""
    import jax
    import jax.numpy as jnp

    def prepare(X):
        tokens = jnp.concatenate([X, jnp.ones_like(X[..., :1])], axis=2)
        norms = jnp.linalg.norm(tokens, axis=2)
        units, sigmas = tokens / norms[..., None], peers.SQRT_VARIANCE * norms[:, :1] * norms[:, 1:]
        a = bias * jnp.einsum("nd,nkd->nk", X[:, 0], X[:, 1:]) / sigmas
        table = peers.hermite_coefficients(a, jax.scipy.special.ndtr, jnp) if bias else [a]
        weights = sigmas * norms[:, 1:] / sigmas.shape[1]
        return peers.Side(units[:, 0], units[:, 1:], weights, jnp.stack(table, axis=1))

    def block(x, y):
        term = peers.hermite_term if bias else lambda xp, rho, *_: transformer.jax_kappa()(rho)
        one, y = peers.Side(*(each[0] for each in x)), y._replace(table=y.table.swapaxes(0, 1))
        return peers.one_row(jnp, term, one, y)[None]

    return prepare, block


def relu_blocks():
    import jax.numpy as jnp

    own, gram = transformer.jax_functions(True)

    def prepare(X):
        return (tokens := jnp.concatenate([X, jnp.ones_like(X[..., :1])], axis=2)), own(tokens)

    return prepare, lambda x, y: gram(*x, *y)


def standard_blocks():
    return network.jax_functions(0)[:2]


@functools.cache
def compiled(functions):
    """A row at a time, so that what autodiff keeps stays in cache."""
    import jax

    jax.config.update("jax_enable_x64", True)
    (prepare, block), tree_map = functions(), jax.tree.map

    @jax.jit
    def band(x, y, weights):
        @partial(jax.value_and_grad, argnums=(0, 1))
        def row_sum(one, y, own):
            return block(tree_map(lambda each: each[None], one), y)[0] @ own

        def step(in_y, row):
            value, (in_row, more) = row_sum(row[0], y, row[1])
            return tree_map(jax.numpy.add, in_y, more), (value, in_row)

        in_y, (values, in_x) = jax.lax.scan(step, tree_map(jax.numpy.zeros_like, y), (x, weights))
        return values.sum(), in_x, in_y

    return jax.jit(prepare), band, jax.jit(lambda X, side: jax.vjp(prepare, X)[1](side)[0])


def jax_gradient(functions, X, Y, weights, *, columns):
    import jax

    (prepare, band, pull_back), tree_map = compiled(functions), jax.tree.map
    x, y = prepare(X), tree_map(np.asarray, prepare(Y))

    def work(j):
        some = tree_map(lambda each: each[j : j + columns], y)
        return tree_map(np.asarray, band(x, some, weights[:, j : j + columns]))

    values, in_x, in_y = zip(*peers.on_all_cores(work, range(0, len(Y), columns)), strict=True)
    in_x = pull_back(X, tree_map(lambda *parts: sum(parts), *in_x))
    in_y = pull_back(Y, tree_map(lambda *parts: np.concatenate(parts), *in_y))
    return np.r_[sum(values), np.ravel(in_x), np.ravel(in_y)]

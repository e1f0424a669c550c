"""Write neural_tangents.json: transformer kernels as an independent library computes them.

It needs an environment of its own, with Python 3.11:

    pip install neural-tangents==0.6.5 jax==0.4.30 jaxlib==0.4.30
    python tests/reference/neural_tangents_values.py
"""

import json
from pathlib import Path

import jax
import neural_tangents
import numpy as np
from neural_tangents import stax

jax.config.update("jax_enable_x64", True)


def layers(length, d, *, depth, attention, score_scale, attention_gain, mlp_gain, offset):
    """The network up to its last normalisation, on sequences of one length."""

    def residual(*branch):
        both = stax.parallel(stax.Identity(), stax.serial(stax.LayerNorm(), *branch))
        return stax.serial(stax.FanOut(2), both, stax.FanInSum())

    is_softmax = attention == "softmax"
    heads = stax.GlobalSelfAttention(
        1,
        1,
        1,
        1,
        linear_scaling=is_softmax,
        W_query_std=score_scale,
        W_out_std=attention_gain / (1 if is_softmax else length),
        b_std=0.0,
        attention_mechanism=attention.upper(),
    )
    mlp = stax.Dense(1), stax.Relu(), stax.Dense(1, W_std=mlp_gain * 2**0.5)
    blocks = [residual(heads), residual(*mlp)] * depth
    return stax.Dense(1, W_std=d**0.5, b_std=offset), *blocks, stax.LayerNorm()


def case(X, **params):
    n, length, d = X.shape
    body, found = layers(length, d, **params), {"params": params}
    by_token = stax.serial(*body, stax.Dense(1))[2](X, None, diagonal_spatial=False)
    pooled = stax.serial(*body, stax.GlobalAvgPool(), stax.Dense(1))[2](X, None)
    for name in ("nngp", "ntk"):
        matrix = np.asarray(getattr(by_token, name)).swapaxes(1, 2).reshape(n * length, -1)
        found[name] = {"tokens": matrix.tolist(), "mean": getattr(pooled, name).tolist()}
    return found


if __name__ == "__main__":
    X = np.random.default_rng(0).normal(size=(3, 4, 3)).round(3)
    plain = {"score_scale": 1.0, "attention_gain": 1.0, "mlp_gain": 1.0, "offset": 1.0}
    other = {"score_scale": 1.7, "attention_gain": 0.8, "mlp_gain": 1.2, "offset": 0.5}
    cases = [
        case(X, depth=depth, attention=attention, **settings)
        for attention in ("identity", "softmax")
        for depth, settings in ((1, plain), (3, other), (6, plain))
    ]
    content = {"version": neural_tangents.__version__, "X": X.tolist(), "cases": cases}
    Path(__file__).with_name("neural_tangents.json").write_text(json.dumps(content) + "\n")

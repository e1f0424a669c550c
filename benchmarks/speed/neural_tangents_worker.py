"""Compute Gram matrices with neural-tangents on request, in an environment of its own.

Each line of input is [attention, "nngp" or "ntk", rows, columns]. The answer is an empty line,
once gram.npy is in the folder that is the argument. That folder holds X.npy and Y.npy.
"""

import functools
import json
import os
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
from neural_tangents import stax

SCRIPT = Path(__file__).parents[2] / "tests" / "reference" / "neural_tangents_values.py"
SETTINGS = {"depth": 2, "score_scale": 1.0, "attention_gain": 1.0, "mlp_gain": 1.0, "offset": 1.0}
layers, folder = runpy.run_path(str(SCRIPT))["layers"], Path(sys.argv[1])
X, Y = (np.load(folder / name) for name in ("X.npy", "Y.npy"))


@functools.cache
def compiled(attention, get):
    body = layers(*X.shape[1:], attention=attention, **SETTINGS)
    return jax.jit(
        functools.partial(stax.serial(*body, stax.GlobalAvgPool(), stax.Dense(1))[2], get=get)
    )


def gram(attention, get, rows, columns):
    def band(top):
        x, starts = X[top : top + rows], range(0, len(Y), columns)
        return np.hstack([compiled(attention, get)(x, Y[j : j + columns]) for j in starts])

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return np.vstack(list(pool.map(band, range(0, len(X), rows))))


for line in sys.stdin:
    np.save(folder / "gram.npy", gram(*json.loads(line)))
    print(flush=True)

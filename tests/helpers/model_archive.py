"""Take a model file apart and put it together again, without the library."""

import json

import numpy as np


def contents(path):
    with np.load(path, allow_pickle=False) as file:
        arrays = dict(file)
    return json.loads(arrays.pop("header").item()), arrays


def write(path, header, arrays):
    np.savez(path, header=json.dumps(header).encode(), **arrays)

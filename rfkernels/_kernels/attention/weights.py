"""The law of a head's random weights W, and so of the score q @ W @ k of each pair."""

from typing import NamedTuple

import numpy as np

from rfkernels._base.checks import FloatArray, real_array
from rfkernels._kernels.attention.geometry import Pairs, PairSizes


class Scores(NamedTuple):
    """The normal law of each pair's score, with standard deviation sigma."""

    log_sigmas: FloatArray
    shifts: FloatArray  # The mean, in units of sigma.


class WeightLaw(NamedTuple):
    """Independent normal entries of one variance, whose mean is the bias."""

    variance: float
    bias: FloatArray  # Of shape (), standing for that times I_d; or (d, d); or (d + 1, d + 1).

    def add_mean(self, weights: FloatArray) -> None:
        """Add W0 to each of `weights`, of shape (heads, d + 1, d + 1)."""
        if self.bias.ndim:
            weights[:, : len(self.bias), : len(self.bias)] += self.bias
        elif self.bias:
            np.einsum("hii->hi", weights[:, :-1, :-1])[:] += self.bias

    def times_mean(self, queries: FloatArray) -> FloatArray:
        """``queries @ W0``, whose rows and columns past the bias are 0."""
        probes, size = np.zeros_like(queries), len(self.bias) if self.bias.ndim else -1
        probes[:, :size] = np.dot(queries[:, :size], self.bias)
        return probes

    def scores(self, pairs: Pairs, sizes: PairSizes) -> Scores:
        n_keys = pairs.bounds[1:] - pairs.bounds[:-1]
        log_queries = sizes.log_query_norms + np.log(self.variance) / 2
        log_sigmas = np.repeat(log_queries, n_keys) + sizes.log_key_norms
        if not self.bias.any():
            return Scores(log_sigmas, np.zeros(len(log_sigmas)))
        probes = self.times_mean(pairs.queries) / np.sqrt(self.variance)
        shifts = np.einsum("ij,ij->i", np.repeat(probes, n_keys, axis=0), pairs.keys)
        return Scores(log_sigmas, shifts)


def checked_bias(bias: object, d: int) -> FloatArray:
    mean = real_array(bias, "bias")
    if d and mean.shape not in ((), (d, d), (d + 1, d + 1)):  # An empty list has no d.
        raise ValueError(
            f"bias must be a number or, for tokens of dimension d={d}, a matrix of shape "
            f"{(d, d)} or {(d + 1, d + 1)}; got shape {mean.shape}."
        )
    return mean.copy() if d else np.zeros(())

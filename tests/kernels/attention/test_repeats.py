"""Equal keys of a sequence are merged, which changes the work and not the result."""

import naive
import numpy as np
import pytest
from kernel_cases import ATTENTION_KERNELS
from probes import bound

import rfkernels as rk
from rfkernels._kernels.attention.geometry import count_repeats


def test_counts_are_those_of_numpy(rng):
    keys = np.eye(40)[rng.integers(40, size=900)] * rng.choice([1, 1 + 2**-52], (900, 1))
    offsets, expected = np.array([0, 1, 3, 40, 900]), np.zeros(900, dtype=int)
    for start, own in zip(offsets, np.split(keys, offsets[1:-1]), strict=False):
        _, firsts, counts = np.unique(own, axis=0, return_index=True, return_counts=True)
        expected[start + firsts] = counts
    assert np.array_equal(count_repeats(keys, offsets), expected)


@pytest.mark.parametrize(
    "kernel", [k for k in ATTENTION_KERNELS if naive.plain(k).query != "all"], ids=repr
)
def test_repeated_words(kernel, rng):
    words = np.r_[rng.normal(size=(3, 3)) / 2, np.zeros((1, 3))]
    X = [words[list(each)] for each in ([0, 0, 0, 1, 0], [1, 2], [3, 3, 2, 3, 2, 2])]
    naive.assert_accurate(kernel(X), naive.gram(kernel, X), kernel, X)


def test_the_work_follows_the_distinct_keys(rng):
    letters, kernel = np.eye(20)[np.arange(300) % 20][None], rk.AttentionKernel(query="mean")
    assert bound(kernel, letters).loads == bound(kernel, letters[:, :20]).loads

"""However many kernels and steps of a fit need a sample, it is converted and checked once."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

import rfkernels as rk
from rfkernels._base import sequences
from rfkernels.preprocessing import GramTransformer, NystromFeatures

X = rk.datasets.sphere_sequences(12, n_keys=2, d=2)
Y = X[:, 1, 0]
KERNELS = [rk.MLPKernel(), rk.AttentionKernel(), rk.AttentionKernel(offset=2), rk.SetKernel()]


class Tensor:
    """As much of a torch tensor as the library uses. It counts the moves off its device."""

    def __init__(self, values, moves):
        self.values, self.shape, self.moves = values, values.shape, moves

    def cpu(self):
        self.moves[id(self)] += 1
        return self

    def detach(self):
        return self

    def double(self):
        return self

    def is_complex(self):
        return False

    def __array__(self, dtype=None, copy=None):
        return self.values


@pytest.fixture
def scans(monkeypatch):
    """The number of tokens in each array that was searched for values that are not finite."""
    sizes, scan = [], sequences.first_non_finite
    monkeypatch.setattr(sequences, "first_non_finite", lambda a: sizes.append(len(a)) or scan(a))
    return sizes


CALLS = {
    "fit": lambda data: rk.KernelRidge().fit(data, Y),
    "fit a flattening kernel": lambda data: rk.KernelRidge(rk.MLPKernel()).fit(data, Y),
    "fit a classifier": lambda data: rk.KernelRidgeClassifier().fit(data, Y > 0),
    "gram": lambda data: GramTransformer().fit_transform(data),
    "nystrom": lambda data: NystromFeatures(rank=5).fit_transform(data),
    "select": lambda data: rk.select_kernel(rk.KernelRidge(), KERNELS, data, Y),
}


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("call", CALLS)
def test_training_samples(call, whole, scans):
    moves = Counter()
    CALLS[call](Tensor(X, moves) if whole else [Tensor(x, moves) for x in X])
    assert list(moves.values()) == [1] * (1 if whole else len(X))
    assert scans == [36]


@pytest.mark.parametrize("options", [{}, {"return_std": True}, {"return_cov": True}])
@pytest.mark.parametrize("kernel", KERNELS[:2], ids=repr)
def test_new_samples(kernel, options, scans):
    model, moves = rk.KernelRidge(kernel).fit(X, Y), Counter()
    model.predict([Tensor(x, moves) for x in X[:5]], **options)
    assert list(moves.values()) == [1] * 5
    assert scans == [36, 15]


def test_a_table_is_read_once_for_all_kernels_and_keeps_its_names(scans):
    table = pd.DataFrame(X[:, 1], columns=["a", "b"])
    kernels = [rk.MLPKernel(), 2 * rk.MLPKernel(), rk.SetKernel()]
    with pytest.warns(rk.exceptions.DataWarning, match="Skipped SetKernel.*ambiguous"):
        best = rk.select_kernel(rk.KernelRidge(), kernels, table, Y)
    assert scans == [12]
    assert best.feature_names_in_.tolist() == ["a", "b"]
    alone = rk.KernelRidge(best.kernel_).fit(X[:, 1], Y)
    np.testing.assert_allclose(best.predict(table), alone.predict(X[:, 1]), atol=1e-9)


def test_separate_queries_and_keys(scans):
    cross = rk.CrossSequences(X[:, 0], X[:, 1:])
    rk.KernelRidge().fit(cross, Y).predict(cross)
    assert scans == [24, 12]

"""Several kernels at once give what each gives alone."""

import naive
import numpy as np
import pytest
from kernel_cases import both_precisions, random_sequences

import rfkernels as rk
from rfkernels._estimators import selection
from rfkernels._kernels import several
from rfkernels._kernels.attention import offsets

SHARING = [
    rk.BiasedAttentionKernel(2.0, offset=2),
    rk.AttentionKernel(offset=0),
    rk.ExpAttentionKernel(0.3, weight_variance=0.05, offset=-0.5),
    rk.BiasedAttentionKernel(-1.0, offset=2),
    rk.AttentionKernel(query="mean").ntk(),
    rk.SmoothAttentionKernel(query="mean", offset=0.5),
]


class Doubled(rk.AttentionKernel):
    def prepare(self, samples, request):
        return rk.AttentionKernel(weight_variance=0.5).prepare(samples, request)


@pytest.fixture
def products(monkeypatch, pairs_share):
    taken, between = [], offsets.Cosines.between
    monkeypatch.setattr(offsets.Cosines, "between", lambda *a: taken.append(1) or between(*a))
    return taken


@both_precisions
@pytest.mark.parametrize("d", [offsets.NARROWEST_SHARED - 1, offsets.NARROWEST_SHARED])
def test_each_matrix_is_its_kernels_own(d, dtype, rng, products, monkeypatch):
    X, Y = (random_sequences(rng, None, lengths, d) for lengths in ([2, 5, 4], [3, 9]))
    X[1][2], X[1][3], X[2][0] = 0, X[1][1], 0
    Y[0] *= 1e-9
    square = rk.grams(SHARING, X, dtype=dtype)
    assert len(products) == (2 if d == offsets.NARROWEST_SHARED else 0)
    monkeypatch.setattr(offsets, "_SIDE", 4)
    for kernel, own, cross in zip(
        SHARING, square, rk.grams(SHARING, X, Y, dtype=dtype), strict=True
    ):
        assert np.array_equal(own, own.T)
        naive.assert_accurate(own, naive.gram(kernel, X), kernel, X)
        naive.assert_accurate(cross, naive.gram(kernel, X, Y), kernel, X, Y)


def test_other_kernels_are_computed_alone(rng):
    X = rng.normal(size=(3, 4, 50)) / 7
    others = [rk.MLPKernel(), rk.TransformerKernel(), rk.AttentionKernel(query="all"), Doubled()]
    kernels = [*others, rk.SoftmaxAttentionKernel(width=2), *SHARING[:2] * 9, SHARING[1].finite(2)]
    naive.assert_close(rk.grams(iter(kernels), X), np.array([kernel(X) for kernel in kernels]))
    assert rk.grams(kernels, X[:0], X).shape == (len(kernels), 0, 3)


@pytest.mark.parametrize(("count", "groups"), [(2, []), (3, [[0, 1, 2]])])
def test_too_few_kernels_do_not_share(count, groups):
    samples = rk.Sequences(np.ones((1, 2, 100)))
    assert list(several.sharing_groups([SHARING[1]] * count, samples)) == groups


@pytest.mark.usefixtures("pairs_share")
def test_refusals(rng):
    X = rng.normal(size=(3, 4, 50))
    for kernels, data, message in [
        ([], X, "kernels is empty"),
        (SHARING[0], X, "must be a list of kernels"),
        ([SHARING[0], "exp"], X, "must be a kernel"),
        ([SHARING[0], rk.MLPKernel()], [X[0], X[1, :2]], "of one length"),
        ([SHARING[0], rk.ExpAttentionKernel()], X, r"kernels\[1\], Exp.*overflows.*exp\(2"),
        ([SHARING[0], rk.ExpAttentionKernel(np.eye(2))], X, r"kernels\[1\], Exp.*bias must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            rk.grams(kernels, data)
    with pytest.raises(ValueError, match=r"^n_jobs"):
        rk.grams(SHARING[:1], X, n_jobs=0)


def test_a_search_shares_them_within_its_memory(rng, products, monkeypatch):
    X, kernels = rng.normal(size=(30, 4, 50)) / 7, SHARING[:4]
    y, weights = X[:, 1:, 0].sum(axis=1), np.arange(30) % 5
    fits = [rk.KernelRidge(kernel).fit(X, y, weights) for kernel in kernels]
    expected = min(fits, key=lambda model: model.loo_error_)
    for held, count in ((4, 1), (2, 2), (1, 0)):
        monkeypatch.setattr(selection, "_BYTES_HELD", held * 8 * 30**2)
        products.clear()
        best = rk.select_kernel(rk.KernelRidge(), kernels, X, y, sample_weight=weights)
        assert (repr(best.kernel_), len(products)) == (repr(expected.kernel_), count)
        np.testing.assert_allclose(best.predict(X), expected.predict(X), atol=1e-9)


@pytest.mark.usefixtures("pairs_share")
def test_one_kernel_that_overflows_does_not_stop_a_search(rng):
    X, bad = rng.normal(size=(30, 4, 50)) / 7, rk.ExpAttentionKernel(weight_variance=1e3)
    with pytest.warns(UserWarning, match="Skipped ExpAttentionKernel"):
        best = rk.select_kernel(rk.KernelRidge(), [bad, SHARING[0]], X, X[:, 1, 0])
    assert repr(best.kernel_) == repr(SHARING[0])

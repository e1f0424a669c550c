import numpy as np
import pytest
from scipy import stats
from sklearn.datasets import load_digits

import rfkernels as rk


def test_sphere_tokens_are_uniform():
    X = rk.datasets.sphere_sequences(2000, 4, 3)
    assert X.shape == (2000, 5, 3)
    np.testing.assert_allclose(np.linalg.norm(X, axis=-1), 1, rtol=1e-15)
    # In three dimensions, a projection on any direction is uniform (Archimedes).
    for projections in (X[..., 0].ravel(), np.sum(X[:, 0] * X[:, 1], axis=-1)):
        assert stats.kstest(projections, stats.uniform(-1, 2).cdf).pvalue > 1e-3


def test_a_seed_fixes_the_sphere_tokens():
    X = rk.datasets.sphere_sequences(5, 2, 3, seed=1)
    assert np.array_equal(rk.datasets.sphere_sequences(3, 2, 3, seed=1), X[:3])
    assert not np.allclose(rk.datasets.sphere_sequences(5, 2, 3), X)


@pytest.mark.parametrize("bad", [{"n": -1}, {"n_keys": 1.5}, {"d": 0}, {"seed": None}])
def test_bad_sizes_are_named(bad):
    with pytest.raises(ValueError, match=f"^{next(iter(bad))} must be"):
        rk.datasets.sphere_sequences(**{"n": 2, "n_keys": 2, "d": 2, **bad})


def test_digit_tokens_are_patches_with_positions():
    (X, y), digits = rk.datasets.digit_sequences(), load_digits()
    assert X.shape == (1797, 9, 24)
    assert np.array_equal(y, digits.target)
    np.testing.assert_allclose(np.linalg.norm(X, axis=-1), 1, rtol=1e-15)
    patch = digits.images[100, 2:6, 4:8].ravel()
    np.testing.assert_allclose(X[100, 5, :16], patch / np.linalg.norm(patch) / 2**0.5, atol=1e-15)
    assert len(np.unique(X[100, :, 16:].round(6), axis=0)) == 9

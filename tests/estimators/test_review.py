"""Fits that would mislead say so, and clean ones stay silent."""

from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
import ridge_twin as twin
from probes import subclass_with_offset
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits
from sklearn.pipeline import make_pipeline

import rfkernels as rk

KERNEL = rk.AttentionKernel()
X, Y = twin.sample(120, noise=0.5)
every_solver = pytest.mark.parametrize(
    ("kernel", "solver"),
    [(KERNEL, "direct"), (KERNEL, "cg"), (KERNEL, "nystrom"), (KERNEL.finite(20), "direct")],
)


@every_solver
@pytest.mark.parametrize(("alphas", "end"), [([1e-7, 1e-6], "largest"), ([1e3, 1e4], "smallest")])
def test_a_search_that_ends_at_its_edge(kernel, solver, alphas, end):
    model = rk.KernelRidge(kernel, solver=solver, alphas=alphas)
    with pytest.warns(UserWarning, match=f"best of alphas is its {end}"):
        model.fit(*twin.sample(120, noise=0.5 if end == "largest" else 0.05))
    assert model.alpha_ in alphas


@every_solver
@pytest.mark.parametrize("alphas", [None, [1e-5, 1e-2, 1]])
def test_noise_free_labels_may_take_the_smallest_ridge(kernel, solver, alphas):
    y = kernel(X, X[:2]).sum(axis=1)
    assert rk.KernelRidge(kernel, solver=solver, alphas=alphas).fit(X, y).alpha_ <= 1e-5


def test_digits_are_fitted_in_silence():
    digits = load_digits()
    model = make_pipeline(
        rk.preprocessing.ImagePatches(4),
        rk.preprocessing.UnitTokens(),
        rk.KernelRidgeClassifier(KERNEL),
    )
    assert (
        model.fit(digits.images[:300], digits.target[:300]).score(
            digits.images[:300], digits.target[:300]
        )
        > 0.5
    )


@pytest.mark.parametrize("solver", ["direct", "cg", "nystrom"])
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine"])
def test_distances_are_no_kernel(solver, metric, recwarn):
    flat = X.reshape(120, -1)
    with suppress(ValueError):  # Nyström finds no landmark on a zero diagonal.
        rk.KernelRidge("precomputed", solver=solver).fit(cdist(flat, flat, metric), Y)
    assert "is no kernel" in str(recwarn[0].message)


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA, pd.NaT])
@pytest.mark.parametrize("container", [list, lambda y: np.array(y, dtype=object), pd.Series])
def test_missing_labels_are_refused(missing, container):
    labels = ["a", "b"] * 60
    labels[5] = missing
    with pytest.raises(ValueError, match=r"y\[5\].*missing"):
        rk.KernelRidgeClassifier(KERNEL).fit(X, container(labels))
    with pytest.raises(ValueError, match=r"y\[5\].*missing"):
        rk.KernelRidgeClassifier(KERNEL).fit(X, ["none", "mild"] * 60).score(X, container(labels))


@pytest.mark.parametrize("spelling", ["", "nan", "NA", " n/a", "None", "?"])
def test_labels_that_spell_a_missing_one_are_refused_unless_named(spelling):
    model, labels = rk.KernelRidgeClassifier(KERNEL), ["a", "b", spelling] * 40
    with pytest.raises(rk.exceptions.InputError, match=r"looks like a missing one.*class_weight="):
        model.fit(X, labels)
    assert spelling in model.set_params(class_weight={spelling: 1}).fit(X, labels).classes_


def test_a_class_for_each_sample_is_refused_before_it_takes_memory():
    with pytest.raises(rk.exceptions.InputError, match=r"40,000 classes.*Is this regression"):
        rk.KernelRidgeClassifier().fit(np.ones((40_000, 2, 1)), np.arange(40_000))


def test_selection_skips_a_kernel_that_overflows():
    exp = rk.ExpAttentionKernel()
    with pytest.warns(UserWarning, match=r"ExpAttentionKernel\(\).*overflow"):
        result = rk.select_kernel(rk.KernelRidge(), [exp, KERNEL], 7 * X, Y)
    assert isinstance(result.kernel_, rk.AttentionKernel)
    with pytest.raises(ValueError, match="overflow"):
        rk.select_kernel(rk.KernelRidge(), [exp], 7 * X, Y)


@every_solver
def test_the_norm_under_a_huge_ridge(kernel, solver):
    model = rk.KernelRidge(kernel, solver=solver, alpha=1e15).fit(X, Y)
    centred = Y - Y.mean()
    expected = np.sqrt(centred @ kernel(X) @ centred) / 1e15
    assert model.rkhs_norm_ == pytest.approx(expected, rel=1e-6, abs=0)


@every_solver
def test_tiny_targets_are_fitted_as_ordinary_ones(kernel, solver, tmp_path):
    plain = rk.KernelRidge(kernel, solver=solver).fit(X, Y)
    rk.KernelRidge(kernel, solver=solver).fit(X, Y * 1e-170).save(tmp_path / "m.npz")
    tiny = rk.load(tmp_path / "m.npz")
    assert tiny.alpha_ == plain.alpha_
    assert tiny.rkhs_norm_ * 1e170 == pytest.approx(plain.rkhs_norm_, rel=1e-4)
    np.testing.assert_allclose(tiny.predict(X) * 1e170, plain.predict(X), rtol=1e-4)


@pytest.mark.parametrize("unit", [1, 1e-170])
def test_the_score_does_not_depend_on_the_unit_of_the_targets(unit):
    weights = twin.uneven_weights(len(Y))
    model = rk.KernelRidge(KERNEL, alpha=0.1).fit(X, Y * unit)
    misses, spread = Y - model.predict(X) / unit, Y - np.average(Y, weights=weights)
    expected = 1 - (weights @ misses**2) / (weights @ spread**2)
    assert model.score(X, Y * unit, weights) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("kind", [rk.KernelRidge, rk.KernelRidgeClassifier])
def test_a_score_refuses_the_labels_and_weights_that_a_fit_would(kind):
    y, ones, mask = np.arange(20) % 2, np.ones(20), np.arange(20) == 3
    model = kind().fit(X[:20], y)
    for labels, weights, cause in [
        (np.ma.array(y, mask=mask), None, "missing"),
        (y, np.ma.array(ones, mask=mask), "sample_weight has masked"),
        (y, ones - 2 * mask, r"sample_weight\[3\] is negative"),
    ]:
        with pytest.raises(ValueError, match=cause):
            model.score(X[:20], labels, weights)


class TestCacheFolder:
    def fit(self, kernel, folder):
        model = rk.KernelRidge(kernel, alpha=0.01, solver="cg", tol=1e-10, cache_dir=folder)
        return model.fit(X, Y).predict(X)

    def test_an_edited_kernel(self, tmp_path):
        self.fit(subclass_with_offset(1.0), tmp_path)
        with pytest.warns(UserWarning, match="computed again"):
            found = self.fit(subclass_with_offset(0.5), tmp_path)
        np.testing.assert_allclose(found, self.fit(rk.AttentionKernel(offset=0.5), None))

    @pytest.mark.parametrize("where", [np.s_[50:60], np.s_[17, 23]], ids=["rows", "entry"])
    def test_a_damaged_file(self, tmp_path, where):
        expected = self.fit(KERNEL, tmp_path)
        (path,) = tmp_path.glob("*.npy")
        np.load(path, mmap_mode="r+")[where] = 0
        with pytest.warns(UserWarning, match="computed again"):
            np.testing.assert_array_equal(self.fit(KERNEL, tmp_path), expected)
        np.testing.assert_array_equal(self.fit(KERNEL, tmp_path), expected)

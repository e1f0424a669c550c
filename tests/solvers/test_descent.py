"""The ridge from a few Cholesky factors, against the whole grid from eigenvectors."""

import numpy as np
import pytest

import rfkernels as rk
from rfkernels._solvers import decomposition, direct
from rfkernels._solvers.direct import GCV, descend

X = rk.datasets.sphere_sequences(300, n_keys=3, d=4)
SIGNAL, NOISE = 6 * (X[:, 1:, 0] ** 2).mean(axis=1), np.random.default_rng(0).normal(size=(6, 300))
TWICE = np.r_[0:280, 0:20]
CASES = {
    "noisy": (X, SIGNAL + 0.3 * NOISE[0], None),
    "nearly clean": (X, SIGNAL + 0.01 * NOISE[0], None),
    "clean": (X, SIGNAL, None),
    "only noise": (X, NOISE[0], None),
    "many targets": (X, (SIGNAL + 0.2 * NOISE).T, None),
    "weights": (X, SIGNAL + 0.3 * NOISE[0], np.exp(NOISE[1])),
    "a few copies": (X[TWICE], (SIGNAL + 0.3 * NOISE[0])[TWICE], None),
}


def both_ways(monkeypatch, model, *data):
    whole = model.fit(*data).loo_error_
    calls, eigh = [], decomposition.eigh
    monkeypatch.setattr(decomposition, "eigh", lambda matrix: calls.append(1) or eigh(matrix))
    monkeypatch.setattr(direct, "_FEWEST_FOR_DESCENT", 100)
    assert whole * (1 - 1e-6) <= model.fit(*data).loo_error_ <= whole * 1.001
    return len(calls)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_the_error_is_that_of_the_grids_best(case, fit_intercept, monkeypatch):
    model = rk.KernelRidge(rk.AttentionKernel(), fit_intercept=fit_intercept)
    both_ways(monkeypatch, model, *CASES[case])
    fixed = rk.KernelRidge(
        rk.AttentionKernel(), alpha=model.alpha_, fit_intercept=fit_intercept
    ).fit(*CASES[case])
    np.testing.assert_allclose(model.dual_coef_, fixed.dual_coef_)
    assert model.loo_error_ == pytest.approx(fixed.loo_error_)


def test_even_leverages_need_no_eigenvectors(monkeypatch):
    wide = rk.datasets.sphere_sequences(600, n_keys=8, d=24)
    y = 5 * wide[:, 1:, 0].mean(axis=1) + 0.3 * NOISE[:2].ravel()
    assert both_ways(monkeypatch, rk.KernelRidge(rk.AttentionKernel()), wide, y) == 0


def test_a_few_near_copies_do_not_lead_it_into_the_wrong_valley(monkeypatch, rng):
    wide = rng.normal(size=(600, 3, 20)) / 20**0.5
    y = wide[:, 1, 0] + NOISE[:2].ravel()
    wide[-60:], y[-60:] = wide[:60] + 1e-4 * rng.normal(size=(60, 3, 20)), y[:60]
    both_ways(monkeypatch, rk.KernelRidge(rk.AttentionKernel()), wide, y)


def test_near_copies_make_a_valley_at_interpolation(monkeypatch):
    shift = 1e-3 * np.random.default_rng(1).normal(size=X[:150].shape)
    y = np.tile(SIGNAL[:150] + NOISE[0, :150], 2) + 0.3 * NOISE[1]
    both_ways(monkeypatch, rk.KernelRidge(rk.AttentionKernel()), np.r_[X[:150], X[:150] + shift], y)


def test_a_list_of_ridges_and_large_groups_get_the_whole_grid(monkeypatch):
    y = CASES["noisy"][1]
    assert (
        both_ways(
            monkeypatch, rk.KernelRidge(rk.AttentionKernel(), alphas=np.logspace(-4, 2, 13)), X, y
        )
        == 1
    )
    assert (
        both_ways(
            monkeypatch, rk.KernelRidge(rk.AttentionKernel()), X, y, None, np.arange(300) // 3
        )
        == 1
    )


def test_what_cannot_be_trusted_is_declined():
    valley = 1 + 1e-3 * (np.arange(25.0) - 8) ** 2
    hidden = np.r_[valley[:-1], 0.5]

    def walk(gcv, errors, is_resolved=True):
        return descend(GCV(gcv, is_resolved), {12: errors[12]}, errors.__getitem__)

    assert walk(valley, np.roll(valley, 2)) == 10
    assert walk(valley, valley**4) is None
    assert walk(hidden, valley) is None
    assert walk(valley, hidden, is_resolved=False) is None
    assert walk(valley, 1 - 6e-4 * np.arange(25.0)) is None
    assert walk(valley, np.full(25, np.inf)) is None


def test_two_targets_descend_to_their_own_ridges(monkeypatch):
    wide = rk.datasets.sphere_sequences(600, n_keys=8, d=24)
    y = 5 * wide[:, 1:, 0].mean(axis=1) + [[0.3], [1.0]] * NOISE[:4].reshape(2, -1)
    model = rk.KernelRidge(rk.AttentionKernel())
    assert both_ways(monkeypatch, model, wide, y.T) == 0
    assert model.alpha_[0] < model.alpha_[1]

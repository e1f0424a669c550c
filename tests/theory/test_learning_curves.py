"""Predicted test errors against trained models, and the samples needed against the prediction."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import rfkernels as rk
from rfkernels import targets
from rfkernels._theory.learning_curves import _Curves
from rfkernels.exceptions import UnsupportedError

ATTENTION, EXP = rk.AttentionKernel(), rk.ExpAttentionKernel()
SQUARE = targets.key_power(np.full(16, 0.25), 2)


def test_reference_curve():
    errors = rk.predict_test_error(
        SQUARE, ATTENTION, [[256, 1024, 2048]], n_keys=16, alpha=1e-6, standardize=True
    )
    np.testing.assert_allclose(errors, [[0.784, 0.137, 0.025]], atol=5e-4)


@pytest.mark.parametrize(
    ("kernel", "alpha", "noise"), [(ATTENTION, 0.0, 0.0), (ATTENTION, 0.3, 0.02), (EXP, 0.5, 0.1)]
)
@pytest.mark.slow
def test_prediction_against_trained_models(kernel, alpha, noise, rng):
    beta = np.eye(8)[0]
    f = targets.key_series(beta, targets.exp) + targets.correlation_power(1, d=8)
    f += targets.query_power(beta, 2)
    errors = []
    for seed in range(12):
        X = rk.datasets.sphere_sequences(700, 3, 8, seed=seed)
        y = f(X) + np.sqrt(noise) * rng.normal(size=700)
        K = kernel(X, X[:200])
        fitted = K[200:] @ np.linalg.solve(K[:200] + alpha * np.eye(200), y[:200])
        errors.append(np.mean((fitted - y[200:]) ** 2))
    predicted = rk.predict_test_error(f, kernel, 200, n_keys=3, alpha=alpha, noise_variance=noise)
    assert isinstance(predicted, float)
    assert abs(predicted - np.mean(errors)) < 4 * np.std(errors, ddof=1) / np.sqrt(len(errors))


def test_with_nothing_learned_the_error_is_the_mean_square():
    """Here a power of degree 12 lies mostly beyond the degrees that the spectrum needs."""
    f, moment = targets.key_power([1, 0], 12), [924 / 2**12, 2704156 / 2**24]
    mean_square = moment[0] ** 2 + (moment[1] - moment[0] ** 2) / 3
    options = {"n_keys": 3, "alpha": 1e14, "noise_variance": 0.25}
    assert rk.predict_test_error(f, EXP, 1, **options) == pytest.approx(
        mean_square + 0.25, rel=1e-10
    )
    assert rk.predict_test_error(f, EXP, 1, **options, standardize=True) == pytest.approx(1.25)


def test_the_spectrum_grows_with_n():
    """At d = 2, this many samples learn harmonics far beyond the first degrees tried."""
    f, n = targets.correlation_power(30, d=2), 3000
    result = rk.spectrum(ATTENTION, d=2, n_keys=1, max_degree=600)
    eigenvalues, counts = result.eigenvalues, result.multiplicities
    left, k = result.trace - counts @ eigenvalues, 1.0
    for _ in range(200):
        k = (counts @ (eigenvalues * k / (eigenvalues + k)) + left) / n
    t = np.cos(np.arange(64) * np.pi / 32)
    energy = np.abs(np.fft.rfft(t**30) / 64)[:31] ** 2 * np.r_[1, np.full(30, 2)]
    a, b = result.degrees.T
    energies = np.where((a == b) & (a <= 30), energy[np.minimum(a, 30)], 0)
    learned = eigenvalues / (eigenvalues + k)
    expected = n / (n - counts @ learned**2) * energies @ (1 - learned) ** 2
    predicted = _Curves(f, ATTENTION, 1, False, "").of(0, 0)(n).error  # Users are refused it.
    assert predicted == pytest.approx(expected, rel=1e-6)


def mean_of_fits(f, kernel, n, n_keys, alpha, noise=0.0, runs=100):
    rng, errors = np.random.default_rng(0), []
    for seed in range(runs):
        X = rk.datasets.sphere_sequences(n + 200, n_keys, f.d, seed=seed)
        K, y = kernel(X, X[:n]), f(X) + noise**0.5 * rng.normal(size=len(X))
        fitted = K[n:] @ np.linalg.solve(K[:n] + alpha * np.eye(n), y[:n])
        errors.append(np.mean((fitted - y[n:]) ** 2))
    return np.mean(errors)


@pytest.mark.parametrize(
    ("kernel", "d", "n_keys", "alpha"),
    [(ATTENTION, 2, 1, 1e-10), (EXP, 2, 1, 0), (ATTENTION, 2, 4, 1e-6), (ATTENTION, 3, 1, 1e-6)],
)
def test_an_error_that_lies_in_gaps_is_refused(kernel, d, n_keys, alpha):
    f = targets.query_power(np.eye(d)[0], 1)
    formula = _Curves(f, kernel, n_keys, False, "").of(alpha, 0)(64).error
    assert mean_of_fits(f, kernel, 64, n_keys, alpha) > 4 / 3 * formula
    with pytest.raises(UnsupportedError, match=r"At n=64 .* empirical_learning_curve"):
        rk.predict_test_error(f, kernel, [1, 64], n_keys=n_keys, alpha=alpha)
    with pytest.raises(UnsupportedError, match="At n=64 "):
        rk.samples_needed(f, kernel, formula * 1.0001, n_keys=n_keys, alpha=alpha)


def test_many_keys_leave_only_the_dimensions_of_the_query():
    f = targets.query_power(np.eye(6)[0], 1)
    assert rk.predict_test_error(f, EXP, 128, n_keys=4, alpha=1e-6) > 0
    with pytest.raises(UnsupportedError, match="gaps"):
        rk.predict_test_error(f, EXP, 128, n_keys=10**6, alpha=1e-6)


@pytest.mark.parametrize(
    ("d", "n_keys", "alpha", "noise"),
    [(2, 1, 1, 0), (2, 1, 0.1, 0.1), (3, 1, 1e-6, 1), (4, 4, 0, 0)],
)
def test_few_dimensions_are_not_refused_where_the_formula_holds(d, n_keys, alpha, noise):
    f = targets.key_power(np.eye(d)[0], 2)
    found = rk.predict_test_error(
        f, ATTENTION, 32, n_keys=n_keys, alpha=alpha, noise_variance=noise
    )
    assert 3 / 4 < mean_of_fits(f, ATTENTION, 32, n_keys, alpha, noise) / found < 4 / 3


@pytest.mark.parametrize("kernel", [ATTENTION, rk.MLPKernel()], ids=repr)
def test_the_remedy_that_a_refusal_names_is_right(kernel):
    f, X = targets.key_power([1, 0], 2), rk.datasets.sphere_sequences(1000, 1, 2, seed=1000)
    found = rk.empirical_learning_curve(kernel, X, f, 64, alpha=1e-10)
    assert 3 / 4 < mean_of_fits(f, kernel, 64, 1, 1e-10, runs=300) / found < 4 / 3


@pytest.mark.parametrize(("error", "noise"), [(0.5, 0.0), (1e-4, 0.0), (0.11, 0.1), (5.0, 0.0)])
def test_samples_needed_inverts_the_prediction(error, noise):
    options = {"n_keys": 16, "alpha": 1e-2, "noise_variance": noise, "standardize": True}
    n = rk.samples_needed(SQUARE, ATTENTION, error, **options)
    assert rk.predict_test_error(SQUARE, ATTENTION, n, **options) <= error
    assert n == 1 or rk.predict_test_error(SQUARE, ATTENTION, n - 1, **options) > error


def test_samples_needed_finds_the_first_crossing_of_a_curve_that_rises_again():
    f, options = (
        targets.query_power(np.eye(100)[0], 0),
        {"n_keys": 1, "alpha": 0, "noise_variance": 1},
    )
    curve = rk.predict_test_error(f, ATTENTION, np.arange(1, 200), **options)
    dip = np.flatnonzero(np.diff(curve) > 0)[0]
    goal = curve[dip] * 1.002
    assert curve[dip:].max() > goal
    assert rk.samples_needed(f, ATTENTION, goal, **options) == np.argmax(curve <= goal) + 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rk.predict_test_error(SQUARE, EXP, [5, 0], n_keys=1, alpha=1), "n must be"),
        (lambda: rk.predict_test_error(SQUARE, EXP, 5, n_keys=1, alpha=-1), "alpha"),
        (
            lambda: rk.predict_test_error(
                targets.taylor({(2, 0): np.eye(3)}, d=3),
                EXP,
                5,
                n_keys=1,
                alpha=1,
                standardize=True,
            ),
            "constant",
        ),
        (
            lambda: rk.samples_needed(SQUARE, EXP, 0.1, n_keys=1, alpha=1, noise_variance=0.1),
            "cannot be reached",
        ),
        (
            lambda: rk.predict_test_error(
                targets.key_power([1, 0], 1), ATTENTION, 1e9, n_keys=1, alpha=0
            ),
            "too high a degree",
        ),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_benchmark_runs(monkeypatch, capsys):
    script = Path(__file__).parents[2] / "benchmarks" / "learning_curves.py"
    monkeypatch.setattr(sys, "argv", [str(script), "--tiny"])
    runpy.run_path(str(script), run_name="__main__")
    assert "Largest gap" in capsys.readouterr().out

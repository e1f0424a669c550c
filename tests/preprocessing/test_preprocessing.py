import itertools
import math
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import rfkernels as rk
from rfkernels._runtime import memory
from rfkernels.preprocessing import (
    ImagePatches,
    PositionalEncoding,
    SlidingWindows,
    StandardTokens,
    UnitTokens,
)


@pytest.fixture
def ragged(rng):
    return [rng.standard_normal((length, 3)) + 2 for length in (2, 3, 5, 2, 4, 6)]


def test_the_mean_comes_from_training_tokens_only(ragged):
    mean = np.concatenate(ragged[:4]).mean(axis=0)
    scaled = UnitTokens().fit(ragged[:4]).transform(ragged[4:])
    for computed, tokens in zip(scaled, ragged[4:], strict=True):
        expected = [(token - mean) / math.dist(token, mean) for token in tokens]
        np.testing.assert_allclose(computed, expected, atol=1e-14)


def test_zero_tokens_stay_zero_and_extreme_ones_reach_unit_length():
    X = np.array([[[0, 0], [3e-200, -4e-200], [3e200, 4e200]]])
    expected = [[[0, 0], [0.6, -0.8], [0.6, 0.8]]]
    np.testing.assert_allclose(UnitTokens(center=False).fit_transform(X), expected, rtol=1e-15)
    assert not UnitTokens().fit_transform(np.full((7, 3, 2), 0.1)).any()


def test_position_codes_restart_in_each_sequence(ragged):
    encoded = PositionalEncoding(3.0, n_frequencies=3, longest_wavelength=16).transform(ragged)
    for computed, tokens in zip(encoded, ragged, strict=True):
        for position, token in enumerate(tokens):
            angles = [2 * math.pi * position / wavelength for wavelength in (16, 8, 4)]
            code = np.array([*map(math.cos, angles), *map(math.sin, angles)]) * math.sqrt(3)
            np.testing.assert_allclose(computed[position], [*token, *code], atol=1e-14)


def test_standard_tokens_agree_with_scikit_learn(ragged):
    X = [np.c_[x * [1, 1e3, 1e-3], np.full(len(x), 0.1)] for x in ragged]
    expected = StandardScaler().fit(np.concatenate(X[:4])).transform(np.concatenate(X))
    np.testing.assert_allclose(
        StandardTokens().fit(X[:4]).transform(X).tokens, expected, atol=1e-13
    )


@pytest.mark.parametrize("unit", [1e-300, 1.0, 1e300])
def test_standard_tokens_have_the_length_asked_for_in_any_units(ragged, unit):
    tokens = StandardTokens(length=2).fit_transform([x * unit for x in ragged]).tokens
    np.testing.assert_allclose(tokens.var(axis=0), 4 / 3, rtol=1e-13)


def test_rounding_errors_are_not_scaled_up_to_a_feature():
    X = [[[0.3, 1.0], [0.1 + 0.2, 2.0]]]
    np.testing.assert_allclose(StandardTokens().fit_transform(X)[0], [[0, -1], [0, 1]], atol=1e-15)


def stored(value, *types):
    return [float(np.dtype(each).type(value)) for each in types]


@pytest.mark.parametrize(
    "values",
    [
        *(stored(c, "f8", short) for c in (0.1, -1 / 3, 273.15) for short in ("f4", "f2")),
        stored(0.1, "f4", "f2"),
        stored(0.1, "f8", "f4", "f2"),
        stored(1e-20, "f8", "f4"),
        [1 - 2**-24, 1, 1 + 2**-23],  # Norms of unit vectors, computed in float32.
        [1 - 2**-11, 1, 1 + 2**-10],
    ],
)
def test_a_feature_that_is_constant_to_rounding_is_constant(values, tmp_path):
    X = np.stack([np.resize(values, (6, 3)), np.resize([-1.0, 0, 1], (6, 3))], axis=2)
    new = X * [1.1, 1]
    exact = np.stack([new[..., 0] - X[..., 0].mean(), X[..., 1] * 1.5**0.5], axis=2)
    scaled = StandardTokens(length=1).fit(X).transform(new)
    np.testing.assert_allclose(scaled[..., 1], exact[..., 1], rtol=1e-14)
    assert (np.abs(scaled[..., 0]) <= np.abs(exact[..., 0]) * (1 + 1e-12)).all()
    rk.save(UnitTokens().fit(X), tmp_path / "step.npz")
    assert np.array_equal(rk.load(tmp_path / "step.npz").transform(X), X * [0, 1])


@pytest.mark.parametrize(
    "values",
    [
        1e8 + np.sin(np.arange(50.0)),
        1 + 1e-10 * np.sin(np.arange(50.0)),
        np.float32(1e4 + np.sin(np.arange(50.0))),
        1.7e9 + np.arange(4) / 2,
        [1.7e9, 1.7e9 + 1],  # The first is what float32 makes of the second.
        [1e8, 1e8 + 0.5],
        [2048, 2049],
        [100.25, 100.3],
    ],
)
def test_a_signal_of_tiny_relative_size_is_kept(values):
    X = np.array(values, dtype=float).reshape(1, -1, 1)
    signal = X - X.min()
    signal -= signal.mean()
    np.testing.assert_allclose(StandardTokens().fit_transform(X), signal / signal.std(), atol=1e-5)
    np.testing.assert_allclose(UnitTokens().fit_transform(X), np.sign(signal), rtol=1e-15)


def test_a_token_at_the_mean_gets_no_direction_from_rounding():
    X = np.array([[[0.1], [0.2], [0.3]], [[0.7], [-0.3], [0.2]]])
    assert X[0, 1] != UnitTokens().fit(X).mean_
    np.testing.assert_allclose(UnitTokens().fit_transform(X)[..., 0], [[-1, 0, 1], [1, -1, 0]])


@pytest.mark.parametrize(
    "transformer", [UnitTokens(), StandardTokens(), PositionalEncoding(0.5)], ids=repr
)
def test_every_form_of_input_gives_the_same_tokens(transformer, rng):
    X = rng.standard_normal((7, 4, 3))
    original, fitted = X.copy(), pickle.loads(pickle.dumps(clone(transformer).fit(X)))
    expected = fitted.transform(X)
    assert expected.shape[:2] == (7, 4)
    assert np.array_equal(X, original)
    assert np.array_equal(fitted.transform(np.asfortranarray(X)), expected)
    padded = np.concatenate([np.full((7, 1, 3), np.nan), X], axis=1)
    for form in (list(X), X.tolist(), rk.Sequences.from_padded(padded, ~np.isnan(padded[..., 0]))):
        assert np.array_equal(list(fitted.transform(form)), expected)
    assert fitted.transform(X[:0]).shape == (0, *expected.shape[1:])
    assert len(fitted.transform([])) == 0


@given(*[st.integers(1, 7)] * 2, *[st.integers(1, 4)] * 3)
def test_patches_match_slicing(height, width, channels, size, stride):
    stride = min(stride, size)
    images = np.arange(1.0, 2 * height * width * channels + 1).reshape(2, height, width, channels)
    canvas = np.zeros((2, 20, 20, channels))
    canvas[:, :height, :width] = images

    def corners(side):
        return [at for at in range(0, side, stride) if at == 0 or at - stride + size < side]

    expected = [
        canvas[:, top : top + size, left : left + size].reshape(2, -1)
        for top, left in itertools.product(corners(height), corners(width))
    ]
    patches = ImagePatches(size, stride=stride).fit_transform(images)
    assert np.array_equal(patches, np.stack(expected, axis=1))
    assert not np.shares_memory(patches, images)


@given(st.integers(1, 5), st.integers(1, 6), st.integers(0, 7))
def test_windows_match_slicing_bit_for_bit(length, stride, extra):
    steps = np.random.default_rng(0).normal(size=(length + extra, 2))
    starts = range(0, extra + 1, stride)
    expected = np.stack([steps[start : start + length] for start in starts])
    cutter, columns = SlidingWindows(length, stride=stride), {"a": steps[:, 0], "b": steps[:, 1]}
    for form in (steps, steps.tolist(), pd.DataFrame(columns), pl.DataFrame(columns)):
        assert np.array_equal(list(cutter.fit_transform(form)), expected)
    assert cutter.get_feature_names_out().tolist() == ["a", "b"]
    for form in (steps[:, 0], pd.Series(steps[:, 0]), pl.Series(steps[:, 0])):
        assert np.array_equal(cutter.transform(form), expected[:, :, :1])
    assert np.array_equal(steps[length - 1 :: stride], expected[:, -1])  # As the docstring says.
    assert not np.shares_memory(cutter.transform(steps), steps)


def test_images_may_differ_in_size(rng):
    images, cutter = [rng.integers(256, size=shape) for shape in [(2, 4), (6, 5)]], ImagePatches(2)
    for form in (images, np.array(images, dtype=object)):
        sequences = cutter.transform(form)
        assert sequences.lengths.tolist() == [2, 9]
        assert np.array_equal(sequences[1], cutter.transform(images[1][None, ..., None])[0])


def test_a_pipeline_from_ragged_images_can_be_searched(rng):
    # Only the position of the bright patch tells the classes apart.
    y = np.arange(24) % 2
    images = [rng.random((2, 2 * length)) / 10 for length in rng.integers(2, 5, size=24)]
    for image, label in zip(images, y, strict=True):
        image[:, 2 * label : 2 * label + 2] += 1
    pipeline = make_pipeline(
        ImagePatches(2),
        UnitTokens(),
        PositionalEncoding(),
        rk.KernelRidgeClassifier(rk.AttentionKernel(query="mean"), alpha=0.01),
    )
    search = GridSearchCV(pipeline, {"positionalencoding__weight": [0.0, 1.0]}, cv=3).fit(images, y)
    blind, informed = search.cv_results_["mean_test_score"]
    assert blind < 0.8
    assert informed == 1


@pytest.mark.parametrize(
    ("transformer", "X", "message"),
    [
        (UnitTokens(center="no"), np.ones((1, 2, 3)), "center"),
        (UnitTokens(), np.ones((2, 3)), "ambiguous"),
        (UnitTokens(), [], "no sequences"),
        (UnitTokens(), [[[1.0]], [[np.nan]]], r"X\[1, 0, 0\] is NaN"),
        (PositionalEncoding(-1), np.ones((1, 2, 3)), "weight"),
        (PositionalEncoding(n_frequencies=0), np.ones((1, 2, 3)), "n_frequencies"),
        (PositionalEncoding(longest_wavelength=2), np.ones((1, 2, 3)), "longest_wavelength"),
        (ImagePatches(0), np.ones((1, 4, 4)), "size"),
        (ImagePatches(2, stride=3), np.ones((1, 4, 4)), "skip pixels"),
        (ImagePatches(), np.ones((5, 64)), r"height, width.*got shape \(5, 64\)"),
        (ImagePatches(), np.ones((5, 0, 4)), "got shape"),
        (ImagePatches(), [np.ones((4, 4)), np.ones(4)], "Image 1 of X must have shape"),
        (ImagePatches(), [np.ones((4, 4)), np.ones((4, 4, 3))], "Image 1 of X has 3 channels"),
        (ImagePatches(), [np.ones((1, 1)), [[1, np.inf]]], r"X\[1\]\[0, 1\] is inf"),
        (SlidingWindows(0), np.ones(4), "length"),
        (SlidingWindows(2, stride=0), np.ones(4), "stride"),
        (SlidingWindows(5), np.ones(4), "4 time steps, too few for length=5"),
        (SlidingWindows(2), np.ones((4, 4, 1)), "one series"),
        (SlidingWindows(2), [1, 2, np.nan], r"X\[2\] is NaN"),
    ],
)
def test_bad_input_is_named(transformer, X, message):
    with pytest.raises(ValueError, match=message):
        transformer.fit_transform(X)


def test_unit_tokens_needs_a_fit_of_the_same_dimension():
    with pytest.raises(NotFittedError):
        UnitTokens().transform(np.ones((1, 2, 3)))
    with pytest.raises(ValueError, match="d=1, but UnitTokens was fitted with d=3"):
        UnitTokens().fit(np.ones((1, 2, 3))).transform(np.ones((1, 3, 1)))


def test_too_many_patches_are_refused(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 10**6)
    with pytest.raises(MemoryError, match="larger stride"):
        ImagePatches(16, stride=1).transform(np.ones((1, 64, 64)))


@pytest.mark.parametrize("form", [np.array, list])
def test_tokens_that_overflow_are_named(form):
    X = np.arange(1.0, 13).reshape(3, 2, 2) * 1e-300
    scaler = StandardTokens().fit(X)
    X[2, 0, 1] = 1e100
    with pytest.raises(ValueError, match="overflows float64 on sequence 2"):
        scaler.transform(form(X))


def test_names_in_another_order_do_not_relabel_the_coordinates():
    scaler = StandardTokens().fit([pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 5.0]})])
    assert scaler.get_feature_names_out(["a", "b"]).tolist() == ["a", "b"]
    with pytest.raises(ValueError, match="order that fit saw"):
        scaler.get_feature_names_out(["b", "a"])

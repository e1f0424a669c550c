import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from model_archive import contents, write
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer

import rfkernels as rk
from rfkernels._estimators.model_file import VERSION
from rfkernels.preprocessing import (
    GramTransformer,
    ImagePatches,
    NystromFeatures,
    PositionalEncoding,
    StandardTokens,
    UnitTokens,
)

VERSION_2 = Path(__file__).parent / "version-2"
RNG = np.random.default_rng(0)
RAGGED = [RNG.normal(size=(2 + i % 4, 3)) * [1, 10, 100] + 5 for i in range(20)]
FRAMES = [pd.DataFrame(x, columns=["mass", "charge", "größe"]) for x in RAGGED]
CROSS = rk.CrossSequences([x[:1] for x in RAGGED], [x[1:] for x in RAGGED])
IMAGES = RNG.random((20, 4, 4))
FINITE = rk.AttentionKernel().finite(3)


def scaled(*steps):
    return make_pipeline(StandardTokens(length=1), *steps)


CASES = {
    "regression": (scaled(rk.KernelRidge()), RAGGED),
    "frames": (scaled(PositionalEncoding(0.5), UnitTokens(), rk.KernelRidgeClassifier()), FRAMES),
    "queries": (scaled(rk.KernelRidge(rk.BiasedAttentionKernel() + rk.SetKernel())), CROSS),
    "tokens": (scaled(rk.KernelRidge(rk.TransformerKernel(causal=True))), rk.PerToken(RAGGED)),
    "images": (make_pipeline(ImagePatches(2), UnitTokens(center=False), rk.KernelRidge()), IMAGES),
    "gram": (scaled(GramTransformer(rk.SetKernel()), rk.KernelRidge("precomputed")), RAGGED),
    "nystrom": (scaled(NystromFeatures(rank=5), rk.KernelRidge(rk.MLPKernel())), RAGGED),
    "constrained": (scaled(rk.ConstrainedRegressor(FINITE, k1=1, k2=1, tol=1e-2)), RAGGED),
    "nested": (
        Pipeline([("a", scaled(UnitTokens())), ("b", "passthrough"), ("c", rk.KernelRidge())]),
        RAGGED,
    ),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.npz"


def fitted(name):
    pipeline, X = CASES[name]
    return pipeline.fit(X, np.arange(len(X)) % 3), X


def learned(estimator):
    if isinstance(estimator, Pipeline):
        return [(name, learned(step)) for name, step in estimator.steps]
    found = getattr(estimator, "__dict__", {})
    return {
        name: repr(value) if name in ("kernel_", "finite_") else value
        for name, value in found.items()
        if name.endswith("_") and name != "candidates_"
    }


@pytest.mark.parametrize("name", CASES)
def test_a_loaded_pipeline_is_the_saved_one(path, name):
    pipeline, X = fitted(name)
    rk.save(pipeline, path)
    loaded = rk.load(path)
    assert_array_equal(loaded.predict(X), pipeline.predict(X))
    assert repr(loaded) == repr(pipeline)
    assert_equal(learned(loaded), learned(pipeline))
    assert_array_equal(loaded.fit(X, np.arange(len(X)) % 3).predict(X), pipeline.predict(X))


def test_columns_are_still_matched_by_name(path):
    pipeline, X = fitted("frames")
    rk.save(pipeline, path)
    loaded = rk.load(path)
    reordered = [frame.iloc[:, ::-1] for frame in X]
    assert_array_equal(loaded.decision_function(reordered), pipeline.decision_function(X))
    assert_array_equal(loaded[:-1].get_feature_names_out(), pipeline[:-1].get_feature_names_out())


def test_a_transformer_or_a_model_alone(path):
    rk.save(scaler := UnitTokens().fit(RAGGED), path)
    assert_array_equal(rk.load(path).transform(RAGGED).tokens, scaler.transform(RAGGED).tokens)
    rk.save(rk.KernelRidge().fit(scaler.transform(RAGGED), np.arange(20)), path)
    assert contents(path)[0]["version"] == VERSION


@pytest.mark.parametrize("name", ["images", "nystrom", "gram", "constrained"])
def test_version_2_files_load_for_good(name):
    """These files and their expected values are never to be written again."""
    expected = json.loads((VERSION_2 / "expected.json").read_text())[name]
    predictions = rk.load(VERSION_2 / f"{name}.npz").predict(np.array(expected["X"]))
    assert_allclose(predictions, expected["predict"], rtol=1e-9)


def test_what_cannot_be_saved_is_refused_and_the_earlier_file_survives(path):
    path.write_bytes(b"earlier")
    y = np.arange(20)
    own = rk.KernelRidge(rk.SmoothAttentionKernel(np.tanh, tol=1e-4))
    with pytest.raises(ValueError, match="function of your own"):
        rk.save(scaled(own).fit(RAGGED, y), path)
    with pytest.raises(ValueError, match="not FunctionTransformer"):
        rk.save(scaled(FunctionTransformer(), rk.KernelRidge()).fit(RAGGED, y), path)
    with pytest.raises(NotFittedError):
        rk.save(scaled(rk.KernelRidge()), path)
    model = rk.KernelRidge().fit(RAGGED, y)
    for steps in [], [("first", model), ("second", model)]:
        with pytest.raises(ValueError, match="at least one step, and only its last"):
            rk.save(Pipeline(steps), path)
    with pytest.raises(ValueError, match="path comes second"):
        rk.save(path, fitted("regression")[0])
    assert path.read_bytes() == b"earlier"


@pytest.mark.parametrize("name", ["frames", "nystrom", "constrained"])
def test_every_array_of_a_step_is_checked(path, name):
    rk.save(fitted(name)[0], path)
    header, arrays = contents(path)
    for key, array in arrays.items():
        wrong = [array[np.newaxis]] + ([array[1:]] if array.ndim else [])
        wrong += [array * np.nan] if array.ndim and array.dtype.kind == "f" else []
        wrong += [array * 0] if key.endswith(("scale", "triangle")) else []
        for replacement in wrong:
            write(path, header, arrays | {key: replacement})
            with pytest.raises(ValueError, match=r"^Cannot load"):
                rk.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda steps: [], "no steps"),
        (lambda steps: [steps[0], "junk"], "step 1 of its pipeline"),
        (lambda steps: [["a", {"estimator": "os.system"}]], "its estimator must be"),
        (lambda steps: steps[::-1], "lacks the array"),
        (lambda steps: [*steps, ["more", None]], "model before its last step"),
    ],
)
def test_the_list_of_steps_is_checked(path, change, message):
    rk.save(fitted("regression")[0], path)
    header, arrays = contents(path)
    write(path, header | {"steps": change(header["steps"])}, arrays)
    with pytest.raises(ValueError, match=message):
        rk.load(path)


def test_a_step_that_was_fitted_on_no_sequences_loads(tmp_path):
    rk.save(rk.preprocessing.PositionalEncoding(0.5).fit([]), tmp_path / "step.npz")
    assert rk.load(tmp_path / "step.npz").weight == 0.5

"""Every kernel, wrapper, batch and step that a release saved still loads, and is saved today."""

import json
from pathlib import Path

import numpy as np
import pytest
from frozen_models import answers, cases, fitted

import rfkernels as rk

FOLDER = Path(__file__).parent / "version-2-every-kind"
EXPECTED = json.loads((FOLDER / "expected.json").read_text("utf-8"))


def shown_params(model):
    """Nested parameters as text, since kernels have no equality."""
    return {name: repr(value) for name, value in model.get_params().items() if name != "steps"}


@pytest.mark.parametrize("name", cases())
def test_version_2_loads_whole(name):
    loaded = rk.load(FOLDER / f"{name}.npz")
    np.testing.assert_allclose(answers(name, loaded), EXPECTED[name], rtol=0, atol=1e-12)
    assert shown_params(loaded) == shown_params(cases()[name][0])


@pytest.mark.parametrize("name", cases())
def test_a_new_fit_predicts_the_same_and_survives_saving(name, tmp_path):
    # The classifier's samples are of uneven sizes, for which version 2 chose another ridge.
    ridge = {"alpha": rk.load(FOLDER / f"{name}.npz").alpha_} if name == "classifier" else {}
    rk.save(model := fitted(name, **ridge), tmp_path / "model.npz")
    np.testing.assert_array_equal(
        answers(name, rk.load(tmp_path / "model.npz")), answers(name, model)
    )
    # Conjugate gradients stop at a residual of 1e-8, and the ridge magnifies rounding.
    np.testing.assert_allclose(answers(name, model), EXPECTED[name], rtol=0, atol=1e-7)

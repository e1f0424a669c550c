"""Errors and warnings have categories and fields, and a wording for the command line."""

import pickle

import numpy as np
import pytest

import rfkernels as rk
from rfkernels._base.messages import compose, in_shell, option, sample_name
from rfkernels.exceptions import (
    DataWarning,
    DegenerateKernelWarning,
    FileError,
    InputError,
    ParameterError,
    UnsupportedError,
)

X = rk.datasets.sphere_sequences(12, n_keys=2, d=2)
Y = X[:, 1, 0]
THIRD = np.arange(12) == 3


def fit(X=X, y=Y, sample_weight=None, **settings):
    return rk.KernelRidge(**settings).fit(X, y, sample_weight)


def classify(**settings):
    return rk.KernelRidgeClassifier(**settings).fit(X, Y > 0)


@pytest.mark.parametrize(
    ("call", "category", "argument", "sample"),
    [
        (lambda: fit(np.where(THIRD[:, None, None], np.nan, X)), InputError, "X", 3),
        (lambda: fit([*X[:3], X[3][:, :1]]), InputError, "X", 3),
        (lambda: fit([*X[:3], [["a", "b"]]]), InputError, "X", 3),
        (lambda: fit(y=Y[:5]), InputError, "y", None),
        (lambda: fit(sample_weight=1 - 2 * THIRD), InputError, "sample_weight", 3),
        (lambda: fit(y=np.where(THIRD, np.nan, Y)), InputError, "y", 3),
        (lambda: fit(sample_weight=np.where(THIRD, np.inf, 1)), InputError, "sample_weight", 3),
        (lambda: rk.preprocessing.ImagePatches().transform([[[np.nan]]]), InputError, "X", None),
        (lambda: classify(class_weight={True: -1}), ParameterError, "class_weight", None),
        (lambda: fit(tol=0), ParameterError, "tol", None),
        (lambda: fit(n_jobs=0), ParameterError, "n_jobs", None),
        (lambda: fit(solver="cg").predict(X, return_std=True), UnsupportedError, None, None),
        (lambda: rk.load(__file__), FileError, "path", None),
        (lambda: rk.read_sequences(__file__, decimal="x"), ParameterError, "decimal", None),
    ],
)
def test_an_error_names_what_is_at_fault(call, category, argument, sample):
    with pytest.raises(category) as caught:
        call()
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert (error.argument, error.sample, str(error)) == (argument, sample, str(caught.value))


def test_the_warnings_of_a_fit_have_categories():
    with pytest.warns(DataWarning, match="best of alphas") as caught:
        fit(y=X[:, 1:, 0].mean(axis=1), kernel=rk.AttentionKernel(), alphas=[1e3, 1e4])
    assert [w.message.argument for w in caught] == ["alphas"]
    with pytest.warns(DegenerateKernelWarning):
        fit(np.eye(12), kernel="precomputed")


def test_both_wordings_survive_nesting_and_pickling():
    inner = InputError(compose("{} needs {}", sample_name(4, "Y"), option("query", "all")))
    outer = InputError(compose("{}: {} ({!r:.9})", "{x}.csv", inner, lambda: 0))
    assert (outer.argument, outer.sample) == ("Y", 4)
    for error in (outer, pickle.loads(pickle.dumps(outer))):
        assert str(error) == "{x}.csv: sequence 4 of Y needs query='all' (<function)"
        assert in_shell(error) == "{x}.csv: sequence 4 of Y needs --query all (<function)"
    assert in_shell(inner, lambda name: f"#{name.sample}") == "#4 needs --query all"

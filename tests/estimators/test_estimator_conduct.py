"""What estimators owe their caller besides numbers: bounded resources, warnings, clean failure."""

import io
import threading
import warnings

import numpy as np
import pytest
from probes import watched
from sklearn.exceptions import NotFittedError

import rfkernels as rk
from rfkernels._io import arrays
from rfkernels._kernels.sampling.layer import Layer
from rfkernels._runtime import threads

X = rk.datasets.sphere_sequences(20, n_keys=2, d=3)
Y = X[:, 1, 0]


def constrained():
    return rk.ConstrainedRegressor(rk.MLPKernel().finite(8), k1=1, k2=1, tol=1e-2)


def test_the_diagonal_is_computed_a_few_sequences_at_a_time(monkeypatch):
    sizes, diagonal = [], Layer.diagonal
    monkeypatch.setattr(Layer, "diagonal", lambda x: sizes.append(len(x)) or diagonal(x))
    many = rk.datasets.sphere_sequences(1200, n_keys=2, d=3)
    rk.preprocessing.NystromFeatures(rk.MLPKernel().finite(8), rank=3, n_jobs=2).fit(many)
    assert sum(sizes) == 1200
    assert max(sizes) <= 512


def test_a_failed_constrained_fit_leaves_nothing_behind():
    model = constrained()
    with pytest.raises(ValueError, match="samples"):
        model.fit(X, Y[:3])
    with pytest.raises(NotFittedError):
        model.predict(X)


def test_degenerate_input_is_warned_of_once():
    transformer = rk.preprocessing.GramTransformer(rk.MLPKernel())
    for fit in (constrained().fit, transformer.fit, transformer.fit_transform):
        with pytest.warns(UserWarning, match="nearly constant") as caught:
            fit(1e-6 * X, Y)
        assert len(caught) == 1


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_one_job_holds_blas_while_predicting(n_jobs):
    held = []
    kernel = watched(rk.MLPKernel(), on_matrix=lambda *_: held.append(threads._guard.users > 0))
    ridge = rk.KernelRidge(kernel, n_jobs=n_jobs).fit(X, Y)
    nystrom = rk.preprocessing.NystromFeatures(kernel, rank=3, n_jobs=n_jobs).fit(X)
    held.clear()
    ridge.predict(X), ridge.predict(X, return_std=True), nystrom.transform(X)
    assert set(held) == {n_jobs == 1}


def test_overlapping_reads_leave_the_warning_filters_alone(monkeypatch):
    file = io.BytesIO()
    np.save(file, Y)
    data, parse = file.getvalue(), np.lib.format.read_array_header_1_0
    second_inside, first_done = threading.Event(), threading.Event()

    def read():
        arrays.read_header(io.BytesIO(data), len(data), "f")

    second = threading.Thread(target=read)

    def overlapping(stream):
        if threading.current_thread() is second:
            second_inside.set()
            first_done.wait(10)
        else:
            second.start()
            second_inside.wait(0.1)
        return parse(stream)

    monkeypatch.setattr(np.lib.format, "read_array_header_1_0", overlapping)
    before = list(warnings.filters)
    read()
    first_done.set()
    second.join()
    assert warnings.filters == before


@pytest.mark.parametrize(
    "make",
    [rk.KernelRidge, rk.KernelRidgeClassifier, constrained, rk.preprocessing.NystromFeatures],
)
def test_dask_keeps_fitted_models_whole_and_apart(make):
    """It would hash and rebuild a dataclass from its fields alone, which leaves out the fit."""
    dask = pytest.importorskip("dask")
    first, second = (make().fit(X[rows], np.sign(Y[rows])) for rows in (slice(10), slice(10, 20)))
    assert dask.base.tokenize(first) != dask.base.tokenize(second)
    assert dask.compute(first, dask.delayed(0))[0].n_features_in_ == 3


def test_a_score_counts_only_the_arrays_that_it_was_given():
    with pytest.raises(ValueError, match=r"numbers of samples: \[5, 20\]"):
        rk.KernelRidgeClassifier().fit(X, Y > 0).score(X, Y[:5] > 0)

"""Build an estimator from a model file."""

import os

import numpy as np

from rfkernels._base.checks import check_choice
from rfkernels._estimators import model_file
from rfkernels._estimators.classifier import KernelRidgeClassifier
from rfkernels._estimators.options import Options
from rfkernels._estimators.parameters import construct
from rfkernels._estimators.ridge import KernelRidge
from rfkernels._io.files import PathLike

_ESTIMATORS = {"KernelRidge": KernelRidge, "KernelRidgeClassifier": KernelRidgeClassifier}


def load(path: PathLike) -> KernelRidge | KernelRidgeClassifier:
    """Read a model that ``model.save`` wrote. Nothing is unpickled.

    Parameters
    ----------
    path : str or path

    Returns
    -------
    KernelRidge or KernelRidgeClassifier
        Fitted, and with the predictions of the model that was saved.

    Raises
    ------
    ValueError
        If the file is damaged, is no model file, or is in a newer format.
    MemoryError
        If it is too large for the free memory, before any is taken.

    Examples
    --------
    >>> import tempfile
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(20, n_keys=4, d=3)
    >>> model = rk.KernelRidge().fit(X, X[:, 1, 0])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     model.save(f"{folder}/model.npz")
    ...     loaded = rk.load(f"{folder}/model.npz")
    >>> bool((loaded.predict(X) == model.predict(X)).all())
    True
    """
    path = os.fspath(path)
    try:
        return _model(model_file.Contents(path))
    except (ValueError, OverflowError, RecursionError) as error:
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise ValueError(f"Cannot load {path}: {cause}.") from None


def _model(file: model_file.Contents) -> KernelRidge | KernelRidgeClassifier:
    name = check_choice(file.header.get("estimator"), "its estimator", list(_ESTIMATORS))
    fitted = file.fitted()
    kind, params = _ESTIMATORS[name], file.header.get("params")
    model: KernelRidge | KernelRidgeClassifier = construct(kind, params, file.arrays)
    Options.of(model.set_params(**model_file.MACHINE_SETTINGS))
    model._adopt(fitted)
    reference, n_classes = fitted.reference, 2 if fitted.flat else len(fitted.solution.alpha)
    model.n_features_in_ = reference.samples.shape[-1] if reference else len(fitted.weights)
    if isinstance(model, KernelRidgeClassifier):
        model.classes_ = file.take("classes", model_file.PLAIN_KINDS, n_classes)
    if (names := file.columns(model.n_features_in_)) is not None:
        model.feature_names_in_ = np.array(names, dtype=object)
    return model

"""``rfkernels fit``: labelled sequences in, a model file out."""

import argparse
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.pipeline import make_pipeline

from rfkernels._base.checks import real_array
from rfkernels._base.samples import unpacked
from rfkernels._base.tokens import Tokens
from rfkernels._cli.inputs import (
    build_kernel,
    check_output,
    naming_sequences,
    read_input,
    refuse_kernel_options,
)
from rfkernels._estimators.base import RidgeBase
from rfkernels._estimators.classifier import KernelRidgeClassifier
from rfkernels._estimators.fitting import Options
from rfkernels._estimators.ridge import KernelRidge
from rfkernels._kernels.base import Kernel, traits_of
from rfkernels._preprocessing.tokens import StandardTokens
from rfkernels._reading.request import Reading, listing
from rfkernels._saving import save
from rfkernels.exceptions import InputError, ParameterError

_MOST_NUMBERED_CLASSES = 20


def run(arguments: argparse.Namespace) -> None:
    def report(topic: str, text: str) -> None:
        if text and not arguments.quiet:
            encoding = sys.stdout.encoding or "utf-8"  # A name that it lacks must not end the fit.
            text = text.encode(encoding, "backslashreplace").decode(encoding)
            print(f"{topic + ':':<10}{text}", flush=True)

    check_output(arguments.output, arguments.data, arguments.bias)
    kernel: Kernel | str = "auto" if arguments.kernel == "auto" else build_kernel(arguments)
    if kernel == "auto":
        refuse_kernel_options(arguments)
    data = read_input(arguments.data, arguments, flat=traits_of(kernel).flat, task=None)
    X, y = data.X, data.y
    if y is None:
        raise InputError(f"{arguments.data}: name the column or the array of labels with --label")
    if (y == y[:1]).all():
        raise InputError(f"{arguments.data}: all labels are the same, so there is nothing to learn")
    task, y = _guess_task(y, arguments.task)
    is_scaled = not (arguments.no_scale or isinstance(unpacked(X).sequences, Tokens))
    model = _new_model(task, kernel, y, arguments)
    for topic, text in _describe_data(data, is_scaled).items():
        report(topic, text)
    report("Task", _describe_task(task, y, is_guess=arguments.task is None))

    with naming_sequences(X=data):
        steps = [StandardTokens(length=1).fit(X)] if is_scaled else []
        model.fit(steps[0].transform(X) if steps else X, y, groups=data.groups)
    pipeline = make_pipeline(*steps, model)
    pipeline._reading = data.recipe
    save(pipeline, arguments.output)
    among = f", chosen among {len(model.candidates_)}" if kernel == "auto" else ""
    report("Kernel", " ".join(repr(model.kernel_).split()) + among)
    ridges = ", ".join(f"{alpha:.3g}" for alpha in np.ravel(model.alpha_))
    report("Ridge", f"{ridges}, with the {model.solver_} solver")
    report("Error", _describe_error(model))
    report("Saved", arguments.output)


def _guess_task(y: NDArray[Any], task: str | None) -> tuple[str, NDArray[Any]]:
    """The task, guessed if need be, and the labels in the type that suits it."""
    if y.ndim > 1 and task != "regression":
        raise InputError(
            f"the labels have shape {y.shape}, and fit takes one for each sequence. If they are "
            "several targets, say --task regression. Labels of tokens need rk.PerToken, in Python"
        )
    if y.dtype.kind not in "biuf":
        return "classification", y
    numbers = real_array(y, "labels")
    are_whole = ((numbers == np.round(numbers)) & (np.abs(numbers) < 2**63)).all()
    are_few = len(np.unique(y)) <= min(_MOST_NUMBERED_CLASSES, max(len(y) // 2, 2))
    if task == "regression" or (task is None and not (are_whole and are_few)):
        return "regression", numbers
    if y.dtype.kind == "f":  # scikit-learn refuses fractions as classes.
        texts = [str(label).removesuffix(".0") for label in y]
        y = y.astype(np.int64) if are_whole else np.array(texts)
    return "classification", y


def _new_model(task: str, kernel: Kernel | str, y: Any, arguments: argparse.Namespace) -> RidgeBase:
    kind = KernelRidge if task == "regression" else KernelRidgeClassifier
    alpha = "auto" if arguments.alpha is None else arguments.alpha
    model = kind(kernel, alpha=alpha, solver=arguments.solver, n_jobs=arguments.n_jobs)
    if isinstance(model, KernelRidgeClassifier):  # Only the direct solver can calibrate.
        options = Options.of(model)
        solver = options.solver_for(len(y), None) if options.solver == "auto" else options.solver
        model.probability = solver == "direct"
        model.class_weight = _class_weight(arguments.class_weight, y)
    elif arguments.class_weight:
        raise ParameterError("--class-weight is for classification, and this is a regression")
    return model


def _class_weight(given: list[str] | None, y: NDArray[Any]) -> Any:
    if given in (None, ["balanced"]):
        return given and given[0]
    classes = {str(each): each for each in np.unique(y).tolist()}
    try:
        return {classes[name]: float(w) for name, _, w in (x.rpartition("=") for x in given or ())}
    except (KeyError, ValueError):
        wanted = f"balanced, or CLASS=WEIGHT for some of {listing(classes)}"
        raise ParameterError(f"--class-weight takes {wanted}") from None


def _describe_data(data: Reading, is_scaled: bool) -> dict[str, str]:
    X, names = unpacked(data.X).sequences, data.recipe.get("known_columns", ())
    lengths = " to ".join(f"{n:,}" for n in sorted({X.lengths.min(), X.shape[1]}))
    kind = "symbols" if isinstance(X, Tokens) else "standardised" if is_scaled else "not scaled"
    return {
        "Data": f"{len(X):,} sequences of {lengths} token{'s' * (X.shape[1] != 1)}",
        "Features": f"{X.shape[2]:,}, {kind}" + f": {listing(names, len(names))}" * bool(names),
        "Order": listing(data.recipe.get("order") or ()),
        "Left out": ", ".join(data.left_out),
    }


def _describe_task(task: str, y: NDArray[Any], *, is_guess: bool) -> str:
    if task == "classification":
        classes = np.unique(y)
        task += f" into {len(classes):,} classes, {listing(classes)}"
    return task + " (guessed from the labels; --task overrides it)" * is_guess


def _describe_error(model: RidgeBase) -> str:
    squared = model.holdout_error_ if model.loo_error_ is None else model.loo_error_
    if squared is None:
        return "not estimated, since this solver does so only when it chooses the ridge"
    if (rates := model._fitted.error_rates) is not None:
        rate, spread, guess = (f"{each:.1%}" for each in rates)
        error = f"{rate} +/- {spread} misclassified, against {guess} for the commonest class"
    else:
        root, constant = np.sqrt([squared, model.baseline_error_ or 0.0])
        margin = model.loo_standard_error_ / (2 * root) if 0 < root < np.inf else root
        error = f"{root:.3g} +/- {margin:.2g} root mean square, against {constant:.3g} for the mean"
    method = "a hold-out" if model.loo_error_ is None else "leaving out each sequence, or group"
    return f"{error}\n{'':10}Estimated by {method}, with one standard error."

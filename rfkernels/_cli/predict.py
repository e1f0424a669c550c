"""``rfkernels predict``: a model and sequences in, a table of predictions out."""

import argparse
import csv
import io
import os
import re
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from rfkernels._base.checks import real_array, require
from rfkernels._base.samples import unpacked
from rfkernels._base.sequences import Sequences, column_names
from rfkernels._base.tokens import Tokens
from rfkernels._cli.inputs import check_output, naming_sequences, read_input
from rfkernels._estimators.base import RidgeBase
from rfkernels._io.files import atomic_write
from rfkernels._kernels.base import traits_of
from rfkernels._reading.request import ReadOptions, listing, warn
from rfkernels._saving import load
from rfkernels.exceptions import InputError, UnsupportedError

_OTHER_FORMATS = re.compile(r"\.(parquet|pq|npy|npz|xls|ods|json|gz|zip|feather)")
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
_EXACT_IN_A_SHEET = 10**15


def run(arguments: argparse.Namespace) -> None:
    if arguments.output in ("-", "/dev/stdout"):
        arguments.output = None
    if arguments.output is not None:
        check_output(arguments.output, arguments.model, arguments.data)
        _check_format(arguments.output)
    steps = _steps(pipeline := load(arguments.model))
    model = steps[-1] if steps else None
    _check_model(model, arguments)
    kernels = [step.kernel for step in steps if hasattr(step, "kernel")]
    if kernels == ["precomputed"]:
        raise UnsupportedError(f"{arguments.model} takes a precomputed matrix. Use it in Python")
    for step in steps:
        if hasattr(step, "n_jobs"):
            step.n_jobs = arguments.n_jobs

    names = getattr(steps[0], "feature_names_in_", None)
    recipe = getattr(pipeline, "_reading", {})
    implied = {name: recipe[name] for name in ReadOptions._fields if name in recipe}
    implied |= {} if names is None else {"known_columns": names}
    implied |= {"task": "regression"} if arguments.label and not is_classifier(model) else {}
    implied["flat"] = any(traits_of(kernel).flat for kernel in kernels)
    data = read_input(arguments.data, arguments, **implied)
    X, y, sequences = data.X, data.y, unpacked(data.X).sequences
    if not isinstance(sequences, Tokens) and X.shape[2] != (d := _dimension(steps[0], X.shape[2])):
        raise InputError(
            f"{arguments.data}: its tokens have {X.shape[2]} features, but the model was fitted on "
            f"{d}. In a table, --columns picks them and --label sets the labels aside"
        )
    if not ("known_columns" in implied or arguments.columns) and (found := column_names(sequences)):
        warn("The model knows no names, so the features are matched in order: {}.", listing(found))
    with naming_sequences(X=data):
        for step in steps[:-1]:
            X = step.transform(X)
        columns = _predictions(model, X, arguments)
    # Scoring can refuse the labels, and a failure must leave an earlier output as it was.
    score = _score(model, y, columns) if arguments.label and y is not None else None
    _write_table(arguments.output, data.ids | columns)
    if score:
        print(score, file=sys.stderr)


def _steps(estimator: Any) -> list[Any]:
    if not hasattr(estimator, "steps"):
        return [] if estimator in (None, "passthrough") else [estimator]
    return [step for _, part in estimator.steps for step in _steps(part)]


def _dimension(first_step: Any, default: int) -> int:
    names = vars(first_step).get("_names_in")
    return len(names) if names else getattr(first_step, "n_features_in_", default)


def _check_model(model: Any, arguments: argparse.Namespace) -> None:
    if not hasattr(model, "predict"):
        raise UnsupportedError(f"{arguments.model} holds only transformers, and no model")
    if arguments.std and is_classifier(model):
        raise UnsupportedError("--std is for regression. For classes, use --probabilities")
    if arguments.probabilities and not is_classifier(model):
        raise UnsupportedError("--probabilities is for classes. For a regression, use --std")
    if arguments.std and not isinstance(model, RidgeBase):
        raise UnsupportedError(f"--std is not available for a {type(model).__name__}")
    if arguments.std and model.solver_ not in ("direct", "primal"):
        raise UnsupportedError(f"--std needs a fit with --solver direct, not {model.solver_}")
    if arguments.probabilities and not model.probability:
        raise UnsupportedError("--probabilities needs --solver direct, or probability=True")


def _predictions(model: Any, X: Sequences, arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.std:
        results = dict(zip(("prediction", "std"), model.predict(X, return_std=True), strict=True))
    else:
        results = {"prediction": model.predict(X)}
    columns = {}
    for name, values in results.items():
        if values.ndim == 1:
            columns[name] = values
        else:
            columns |= {f"{name}_{target}": each for target, each in enumerate(values.T)}
    if arguments.probabilities:
        by_class = zip(model.classes_, model.predict_proba(X).T, strict=True)
        columns |= {f"probability_{label}": values for label, values in by_class}
    return columns


def _score(model: Any, y: Any, columns: dict[str, Any]) -> str:
    found = np.column_stack([each for name, each in columns.items() if name.startswith("predict")])
    if found.size != y.size:
        raise InputError(f"the predictions have shape {found.shape}, but the labels {y.shape}")
    if not hasattr(model, "classes_"):
        error = np.sqrt(np.mean((found.ravel() - real_array(y, "labels").ravel()) ** 2))
        return f"Error: {error:.3g} root mean square, on {len(y):,} sequences"
    classes = model.classes_.tolist()
    spellings = {spell(each): each for spell in (_normalise_label, str) for each in classes}
    truth = [spellings.get(str(x), spellings.get(_normalise_label(x))) for x in y.ravel().tolist()]
    missed = np.mean([a != b for a, b in zip(found.ravel().tolist(), truth, strict=True)])
    unknown = truth.count(None)
    note = f", of which {unknown:,} have a label that the model does not know" * (unknown > 0)
    return f"Error: {missed:.1%} misclassified, on {len(y):,} sequences{note}"


def _normalise_label(label: object) -> object:
    """One value for the spellings of a class, such as True, TRUE, 1 and 1.0."""
    text = str(label).casefold()
    try:
        return float({"true": "1", "false": "0"}.get(text, text).replace(",", "."))
    except ValueError:
        return text


def _check_format(path: str) -> None:
    if _OTHER_FORMATS.fullmatch(_suffix(path)):
        raise UnsupportedError(f"{path}: predictions are written as .csv, .tsv or .xlsx")
    if _suffix(path) == ".xlsx":
        require("xlsxwriter", "tables")


def _write_table(path: str | None, columns: dict[str, Any]) -> None:
    """Write arrays of one length under their names, to a file or else to standard output."""
    if path is None:
        sys.stdout.buffer.write(_as_text(columns, ",").encode())
        sys.stdout.buffer.flush()
        return
    with atomic_write(path) as file:
        if _suffix(path) == ".xlsx":
            _write_workbook(file, columns)
        else:
            file.write(_as_text(columns, "\t" if _suffix(path) == ".tsv" else ",").encode())


def _rows(columns: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
    yield tuple(columns)
    # pandas leaves the time of day out where all are midnight.
    arrays = [pd.Index(a).astype(str) if a.dtype.kind in "Mm" else a for a in columns.values()]
    yield from zip(*(a.tolist() for a in arrays), strict=True)


def _as_text(columns: dict[str, Any], delimiter: str) -> str:
    """CSV in which a spreadsheet runs no text as a formula."""

    def guarded(cell: object) -> object:
        is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
        return f"'{cell}" if is_formula else cell

    text = io.StringIO()
    writer = partial(csv.writer, text, delimiter=delimiter, lineterminator="\n")
    # Where spreadsheets split at semicolons, "a;=1" would end in a formula.
    plain, quoted = writer(), writer(quoting=csv.QUOTE_NONNUMERIC)
    for row in _rows(columns):
        splits = any(isinstance(cell, str) and re.search("[;,\t\r]", cell) for cell in row)
        (quoted if splits else plain).writerow(map(guarded, row))
    return text.getvalue()


def _write_workbook(file: BinaryIO, columns: dict[str, Any]) -> None:
    content = io.BytesIO()
    with require("xlsxwriter", "tables").Workbook(content, {"in_memory": True}) as workbook:
        sheet = workbook.add_worksheet("predictions")
        for i, row in enumerate(_rows(columns)):
            for j, cell in enumerate(row):
                is_exact = type(cell) is int and abs(cell) < _EXACT_IN_A_SHEET
                is_number = is_exact or (isinstance(cell, float) and np.isfinite(cell))
                write = sheet.write_number if is_number else sheet.write_string
                if write(i, j, cell if is_number else str(cell)):
                    message = f"row {i + 1} is past the limits of a spreadsheet. Write a .csv"
                    raise UnsupportedError(message)
    file.write(content.getvalue())


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()

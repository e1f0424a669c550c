"""The kernel protocol, and the functions that check input against a kernel and bind the two."""

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Hashable
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rfkernels._base.checks import FloatArray, FloatType, check_dtype, numeric_array
from rfkernels._base.messages import compose, option, sample_name, worded
from rfkernels._base.samples import (
    PerToken,
    Samples,
    as_samples,
    in_column_order,
    is_cross,
    kind_of,
    sequences_of,
    tokens_of,
    warn_if_scattered,
)
from rfkernels._base.sequences import column_names
from rfkernels._base.tokens import nature_of
from rfkernels._gram.batch import Batch
from rfkernels._gram.file import write_gram
from rfkernels._gram.matrix import gram_diagonal, gram_matrix
from rfkernels._kernels.parameters import Parametrised, are_layers, brief, step_of, walk
from rfkernels._kernels.sampling.seeds import Draw
from rfkernels._runtime.progress import check_progress
from rfkernels.exceptions import InputError, ParameterError, UnsupportedError

FLOAT64 = np.dtype(np.float64)


class Traits(NamedTuple):
    """What other code may know of a kernel, without knowing its class."""

    # How it reads its input.
    flat: bool = False  # A sequence is one vector, so all need one length, and a table will do.
    per_token: bool = False  # It takes a `PerToken`.
    cross: bool = False  # It takes `CrossSequences`, whole or by query.
    query: str | None = None  # The tokens that are queries, in a single layer of attention.
    causal: bool = False  # No token sees a later one.
    # What holds of its formula.
    mean_over_keys: bool = False  # A sample's features are the mean of its keys', each on its own.
    finite: bool = False  # Its batches have explicit `features`.
    tangent: bool = False  # It has a tangent kernel.
    finite_options: tuple[str, ...] = ()  # The arguments of ``finite`` that apply, if it has any.
    deep: bool = False  # A finite width is one network, and no mean over independent heads.

    def of_input(self) -> "Traits":
        return Traits(self.flat, self.per_token, self.cross, self.query, self.causal)


class Request(NamedTuple):
    """Which form of a kernel to prepare. Only forms that its `Traits` offer are asked for."""

    name: str = "X"  # Of the samples, for messages.
    dtype: FloatType = FLOAT64  # Of the Gram matrix.
    tangent: bool = False
    draw: Draw | None = None  # For a finite width.
    resolution: tuple[int, ...] = ()  # That of a fitted model's training batch.
    by_layer: bool = False  # The batch has an output for a network's input, and for each layer.
    rescalable: bool = False  # The batch may divide samples by factors, given in its `log_scales`.


class Term(Protocol):
    """A kernel as one output of a batch in which several kernels share their dot products."""

    @property
    def family(self) -> Hashable:
        """Terms of one family can be prepared together."""

    @property
    def offset(self) -> float: ...

    @staticmethod
    def prepare_all(terms: list[Any], samples: Samples, request: Request) -> Batch:
        """The batch with an output for each term, and their resolutions packed into one."""


class Kernel(Parametrised, ABC):
    """A kernel on sequences. A subclass declares parameters and `traits`, and writes `prepare`."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # A class that changes the formula must not inherit its parent's claims about it.
        if {"prepare", "__call__"} & vars(cls).keys() and "traits" not in vars(cls):
            cls.traits = property(partial(_inherited_traits, cls))  # type: ignore

    @property
    def traits(self) -> Traits:
        return Traits()

    @abstractmethod
    def prepare(self, samples: Samples, request: Request) -> Batch:
        """Check the parameters, and do the work that each sample needs only once.

        This has no side effect: what deserves a warning goes in the batch's ``warnings``.
        """

    def shared_term(self, d: int, request: Request) -> Term | None:
        """This kernel as a `Term`, if it can share dot products of tokens of dimension d."""
        return None

    def _for_separate_queries(self) -> "Kernel":
        """The same layer for `CrossSequences`, whichever tokens were its queries."""
        return self

    def __call__(
        self,
        X: object,
        Y: object = None,
        *,
        dtype: DTypeLike = np.float64,
        n_jobs: int | None = None,
        progress: bool | str = "auto",
        out: NDArray[Any] | str | os.PathLike[str] | None = None,
    ) -> NDArray[Any]:
        """Compute the Gram matrix.

        Parameters
        ----------
        X : array of shape (n, tokens, d), list of (tokens_i, d) arrays, or a batch
            A batch is `Sequences`, `Tokens`, `CrossSequences` or `PerToken`. A list of strings is
            read as `Tokens`.
        Y : as X, optional
            Of m samples. Without it, one triangle is computed and the result is exactly symmetric.
        dtype : float64 or float32
            The type of the result, whatever the input's. Some kernels are faster in float32.
        n_jobs : int, optional
            Threads. None follows CPU affinity, CPU quota and OMP_NUM_THREADS; -1 is all cores.
        progress : bool or "auto"
            "auto" shows a bar for long work in a terminal or notebook.
        out : array of shape (n, m) or path, optional
            An array or memory map of type `dtype` to fill. A path gets a standard .npy file, and
            a run that was stopped resumes from its finished tiles.

        Returns
        -------
        ndarray of shape (n, m)
            `out` if it is an array, and a read-only memory map if it is a path.

        Examples
        --------
        >>> import rfkernels as rk
        >>> X = rk.datasets.sphere_sequences(5, n_keys=4, d=3)
        >>> rk.AttentionKernel()(X, X[:2]).shape
        (5, 2)
        """
        dtype = check_dtype(dtype)
        check_progress(progress)
        rows, columns = read_both(self, X, Y)
        x = bind(self, rows, "X", dtype=dtype)
        y = None if columns is None else bind(self, columns, "Y", dtype=dtype)
        if isinstance(out, str | os.PathLike):
            warn_if_scattered(rows, "X")
            warn_if_scattered(columns, "Y")
            source = *identity_of(self), rows, columns
            return write_gram(x, y, out, source=source, n_jobs=n_jobs, progress=progress)
        return gram_matrix(x, y, n_jobs=n_jobs, progress=progress, out=out)

    def diag(self, X: object) -> FloatArray:
        """Compute the diagonal of ``kernel(X)``, and nothing else.

        Parameters
        ----------
        X : sequences
            As for calling the kernel.

        Returns
        -------
        ndarray of shape (n,)

        Examples
        --------
        >>> import rfkernels as rk
        >>> X = rk.datasets.sphere_sequences(2, n_keys=1, d=3)
        >>> rk.AttentionKernel().diag(X).round(10).tolist()
        [1.0, 1.0]
        """
        return gram_diagonal(bind(self, read(self, X)))


def _inherited_traits(kind: Any, kernel: Any) -> Any:
    return super(kind, kernel).traits.of_input()


def check_kernel(kernel: object, accepted: str = "a kernel such as AttentionKernel()") -> Kernel:
    if not isinstance(kernel, Kernel):
        raise ParameterError(f"kernel must be {accepted}, got {kernel!r}.", argument="kernel")
    return kernel


def traits_of(kernel: object) -> Traits:
    """The traits of an estimator's `kernel` argument, which may be None or "precomputed"."""
    return kernel.traits if isinstance(kernel, Kernel) else Traits()


def identity_of(kernel: Parametrised) -> list[object]:
    """The names and parameters that define `kernel`, as one flat list for a fingerprint."""
    items: list[object] = []
    for name, values in map(step_of, walk(kernel)):
        items.append(name)
        for key, value in sorted(values.items()):
            items += [key, *chain(*map(identity_of, value))] if are_layers(value) else [key, value]
    return items


def bind(
    kernel: Kernel,
    samples: Samples,
    name: str = "X",
    resolution: tuple[int, ...] = (),
    dtype: FloatType = FLOAT64,
) -> Batch:
    """Prepare `samples` for `kernel`, and issue the batch's warnings.

    A fitted model passes the `resolution` of its training batch. With another the kernel would
    change, if only within its tolerance, and a small ridge would magnify that.
    """
    _check_kind(kernel, samples, name)
    batch = kernel.prepare(samples, Request(name, dtype, resolution=resolution))
    if resolution and len(resolution) != len(batch.resolution):
        raise ParameterError(f"The resolution {resolution} does not fit {kernel!r}.")
    issue_warnings(batch)
    return batch


def grams_by_layer(
    kernel: Kernel, X: object, Y: object, n_jobs: int | None = None, progress: bool | str = "auto"
) -> FloatArray:
    check_progress(progress)
    rows, columns = read_both(kernel, X, Y)
    x = kernel.prepare(rows, Request("X", by_layer=True))
    y = None if columns is None else kernel.prepare(columns, Request("Y", by_layer=True))
    return gram_matrix(x, y, n_jobs=n_jobs, progress=progress)


def issue_warnings(batch: Batch) -> None:
    for warning in batch.warnings:
        warnings.warn(warning, stacklevel=4)


def read(kernel: Kernel, X: object, name: str = "X") -> Samples:
    """Validate input in any form that `kernel` takes."""
    samples = as_samples(X, name, rows_are_sequences=kernel.traits.flat)
    _check_kind(kernel, samples, name)
    return samples


def read_both(kernel: Kernel, X: object, Y: object) -> tuple[Samples, Samples | None]:
    if Y is not None and _is_mask(Y, X):
        raise InputError(
            "The second argument is another batch of sequences, but looks like a mask of the "
            "first. Write kernel(Sequences.from_padded(tokens, mask)).",
            argument="Y",
        )
    rows = read(kernel, X)
    return rows, None if Y is None else read_against(kernel, Y, rows)


def read_against(kernel: Kernel, Y: object, X: Samples, name: str = "Y") -> Samples:
    """Read Y, with its columns in the order of those of X."""
    columns = read(kernel, Y, name)
    check_match(kernel, X, columns, name)
    return in_column_order(columns, column_names(sequences_of(X)), name, "X")


def check_match(kernel: Kernel, X: Samples, Y: Samples, name: str = "Y") -> None:
    """Refuse two batches that `kernel` cannot compare. `name` is that of the second."""
    if kind_of(X) != kind_of(Y):
        wrapper = "PerToken" if is_cross(X) == is_cross(Y) else "CrossSequences"
        remedy = worded(
            f"Use {wrapper} for both or for neither", f"Predict in Python, with rk.{wrapper}"
        )
        template = "The samples of X are {}, but those of {} are {}. {}."
        raise InputError(compose(template, kind_of(X), name, kind_of(Y), remedy))
    own, theirs = nature_of(sequences_of(X)), nature_of(sequences_of(Y))
    if own != theirs and len(X) and len(Y):
        raise InputError(
            f"The tokens of X are {own}, but those of {name} are {theirs}. Pass both as Tokens of "
            "one kind, with the same embeddings and positions."
        )
    d_x, d_y = tokens_of(X).shape[1], tokens_of(Y).shape[1]
    if d_x != d_y and d_x and d_y:  # An empty list has no d.
        message = f"X has tokens of dimension d={d_x}, but {name} has d={d_y}."
        raise InputError(message, argument="Y" if name == "Y" else "X")
    if kernel.traits.flat and len(X) and len(Y) and X.shape[1] != Y.shape[1]:
        raise InputError(
            f"{kernel!r} needs sequences of one length, but those of X have {X.shape[1]} tokens "
            f"and those of {name} have {Y.shape[1]}."
        )


def _check_kind(kernel: Kernel, samples: Samples, name: str) -> None:
    """Refuse a kind of batch that `kernel` does not take."""
    traits = kernel.traits
    if is_cross(samples):
        if not traits.cross:
            raise UnsupportedError(
                f"{name} has separate queries, which {brief(kernel)} cannot use. CrossSequences "
                "need a one-layer attention kernel with the default query, or a SetKernel.",
                argument=name,
            )
    elif isinstance(samples, PerToken):
        if not traits.per_token:
            template = (
                "{} is a PerToken, but {} has no output for each token. Use an attention kernel "
                "with {}, a TransformerKernel or a NetworkKernel."
            )
            message = compose(template, name, brief(kernel), option("query", "all"))
            raise UnsupportedError(message, argument=name)
    elif traits.flat and np.diff(lengths := sequences_of(samples).lengths).any():
        odd = int(np.argmax(lengths != lengths[0]))
        template = "{!r} needs sequences of one length, but {} has {} tokens and {} has {}."
        parts = sample_name(odd, name), lengths[odd], sample_name(0), lengths[0]
        raise InputError(compose(template, kernel, *parts))


def _is_mask(Y: object, X: object) -> bool:
    shape = tuple(getattr(X, "shape", ()))
    fits = len(shape) == 3 and shape[1] > 1 and tuple(getattr(Y, "shape", ())) == shape[:2]
    fits &= not isinstance(Y, PerToken)
    return fits and bool(np.isin(numeric_array(Y, "Y"), (0, 1)).all())

"""What every kernel shares, and the functions that bind one to a batch of sequences."""

import inspect
import os
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rfkernels._base.checks import FloatArray, FloatType, check_dtype, numeric_array
from rfkernels._base.samples import (
    PerToken,
    Samples,
    as_samples,
    in_column_order,
    is_cross,
    kind_of,
    sequences_of,
    warn_if_scattered,
)
from rfkernels._base.sequences import column_names
from rfkernels._gram.batch import Batch, Several
from rfkernels._gram.file import write_gram
from rfkernels._gram.matrix import gram_diagonal, gram_matrix
from rfkernels._runtime.progress import check_progress

_FLOAT64 = np.dtype(np.float64)


class Term(Protocol):
    """A kernel as a part of a batch with several outputs."""

    @property
    def family(self) -> Hashable:
        """Terms of one family can be bound together."""

    @property
    def offset(self) -> float: ...

    @staticmethod
    def bind_all(terms: list[Any], samples: Samples, name: str, dtype: FloatType) -> Several: ...


class Kernel(ABC):
    """A kernel on sequences. A subclass stores its arguments, and writes `_bind`."""

    @abstractmethod
    def _bind(self, samples: Samples, name: str, dtype: FloatType) -> Batch:
        """Check the parameters, and do the work that each sequence needs only once."""

    def _flattens(self) -> bool:
        """Whether a sequence is one vector to it, so that all need one length."""
        return False

    def _has_token_outputs(self) -> bool:
        """Whether it takes a `PerToken`."""
        return False

    def _takes_cross(self) -> bool:
        """Whether it takes `CrossSequences`, whole or by query."""
        return False

    def _averages_keys(self) -> bool:
        """Whether a sample's features are the mean of its keys', each on its own."""
        return False

    def _term(self, d: int) -> "Term | None":
        """What it is, if it can share its work on tokens of this dimension with other kernels."""
        return None

    def _keeping(self, choices: tuple[int, ...]) -> "Kernel":
        """This kernel with the `choices` of one of its batches made for good."""
        raise ValueError(f"{self!r} makes no choices to keep.")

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
            A batch is `Sequences`, `CrossSequences` or `PerToken`.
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
        x = self._bind(rows, "X", dtype)
        y = None if columns is None else self._bind(columns, "Y", dtype)
        if isinstance(out, str | os.PathLike):
            warn_if_scattered(rows, "X")
            warn_if_scattered(columns, "Y")
            source = self, rows, columns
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
        return gram_diagonal(bind(self, X))

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments by name, as scikit-learn estimators do.

        Parameters
        ----------
        deep : bool
            Add those of the kernels that this one holds, under names such as ``kernel__bias``.

        Returns
        -------
        dict
        """
        params = {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}
        for name, value in list(params.items()):
            if deep and isinstance(value, Kernel):
                params |= {f"{name}__{key}": item for key, item in value.get_params().items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """Change the constructor's arguments by name, as scikit-learn estimators do.

        Parameters
        ----------
        **params
            New values for any of the names in `get_params`. They are checked on use.

        Returns
        -------
        kernel
            This one.
        """
        # Plain names go first, so that `kernel__bias` reaches a `kernel` set in the same call.
        for key in sorted(params, key=lambda key: "__" in key):
            if key not in self.get_params():
                raise ValueError(
                    f"{type(self).__name__} has no parameter {key!r}; "
                    f"its parameters are {sorted(self.get_params())}."
                )
            name, _, inner = key.partition("__")
            if inner:
                getattr(self, name).set_params(**{inner: params[key]})
            else:
                setattr(self, name, params[key])
        return self

    def __repr__(self) -> str:
        shown = []
        for name, parameter in inspect.signature(type(self)).parameters.items():
            value = getattr(self, name)
            if isinstance(value, np.ndarray) and value.ndim > 0:
                shown.append(f"{name}=<array of shape {value.shape}>")
            elif repr(value) != repr(parameter.default):
                shown.append(f"{name}={value!r}")
        return f"{type(self).__name__}({', '.join(shown)})"


def check_kernel(kernel: object, accepted: str = "a kernel such as AttentionKernel()") -> Kernel:
    if not isinstance(kernel, Kernel):
        raise ValueError(f"kernel must be {accepted}, got {kernel!r}.")
    return kernel


def takes_tables(kernel: object) -> bool:
    """Whether `kernel` reads an array of shape (n, d), as n sequences of one token."""
    return isinstance(kernel, Kernel) and kernel._flattens()


def takes_tokens(kernel: object) -> bool:
    """Whether `kernel` has an output for each token."""
    return isinstance(kernel, Kernel) and kernel._has_token_outputs()


def takes_cross(kernel: object) -> bool:
    return isinstance(kernel, Kernel) and kernel._takes_cross()


def averages_keys(kernel: object) -> bool:
    return isinstance(kernel, Kernel) and kernel._averages_keys()


def read(kernel: Kernel, X: object, name: str = "X") -> Samples:
    """Validate input in any form that `kernel` takes."""
    samples = as_samples(X, name, rows_are_sequences=kernel._flattens())
    if is_cross(samples):
        if not kernel._takes_cross():
            raise ValueError(
                f"{name} has separate queries, which {kernel!r} cannot use. CrossSequences need a "
                "one-layer attention kernel with the default query, or a SetKernel."
            )
    elif isinstance(samples, PerToken):
        if not kernel._has_token_outputs():
            raise ValueError(
                f"{name} is a PerToken, but {kernel!r} has no output for each token. Use an "
                "attention kernel with query='all', or a TransformerKernel."
            )
    elif kernel._flattens() and np.diff(lengths := sequences_of(samples).lengths).any():
        odd = int(np.argmax(lengths != lengths[0]))
        raise ValueError(
            f"{kernel!r} needs sequences of one length, but sequence {odd} of {name} has "
            f"{lengths[odd]} tokens and sequence 0 has {lengths[0]}."
        )
    return samples


def read_both(kernel: Kernel, X: object, Y: object) -> tuple[Samples, Samples | None]:
    if Y is not None and _is_mask(Y, X):
        raise ValueError(
            "The second argument is another batch of sequences, but looks like a mask of the "
            "first. Write kernel(Sequences.from_padded(tokens, mask))."
        )
    rows = read(kernel, X)
    return rows, None if Y is None else read_against(kernel, Y, rows)


def read_against(kernel: Kernel, Y: object, X: Samples, name: str = "Y") -> Samples:
    columns = read(kernel, Y, name)
    check_match(kernel, X, columns, name)
    return in_column_order(columns, column_names(sequences_of(X)), name, "X")


def _is_mask(Y: object, X: object) -> bool:
    shape = tuple(getattr(X, "shape", ()))
    fits = len(shape) == 3 and shape[1] > 1 and tuple(getattr(Y, "shape", ())) == shape[:2]
    fits &= not isinstance(Y, PerToken)
    return fits and bool(np.isin(numeric_array(Y, "Y"), (0, 1)).all())


def check_match(kernel: Kernel, X: Samples, Y: Samples, name: str = "Y") -> None:
    """Refuse two batches that `kernel` cannot compare. `name` is that of the second."""
    if kind_of(X) != kind_of(Y):
        wrapper = "PerToken" if is_cross(X) == is_cross(Y) else "CrossSequences"
        raise ValueError(
            f"The samples of X are {kind_of(X)}, but those of {name} are {kind_of(Y)}. Use "
            f"{wrapper} for both or for neither."
        )
    d_x, d_y = sequences_of(X).tokens.shape[1], sequences_of(Y).tokens.shape[1]
    if d_x != d_y and d_x and d_y:  # An empty list has no d.
        raise ValueError(f"X has tokens of dimension d={d_x}, but {name} has d={d_y}.")
    if kernel._flattens() and len(X) and len(Y) and X.shape[1] != Y.shape[1]:
        raise ValueError(
            f"{kernel!r} needs sequences of one length, but those of X have {X.shape[1]} tokens "
            f"and those of {name} have {Y.shape[1]}."
        )


def bind(kernel: Kernel, X: object, name: str = "X", choices: tuple[int, ...] = ()) -> Batch:
    """Give `kernel` its input, in float64. Everything else is asked of the batch.

    A fitted model passes the `choices` of its training batch. With any others the kernel would
    change, if only within its tolerance, and a small ridge would magnify that.
    """
    kept = kernel._keeping(choices) if choices else kernel
    return kept._bind(read(kernel, X, name), name, _FLOAT64)

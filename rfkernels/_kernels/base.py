"""What every kernel shares: input handling, tiling, and scikit-learn's parameter protocol."""

from __future__ import annotations

import inspect
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rfkernels._checks import FloatArray, check_dtype
from rfkernels._memory import require_memory
from rfkernels._progress import Progress
from rfkernels._sequences import Sequences, as_sequences
from rfkernels._threads import run_tasks, thread_count
from rfkernels._tiling import cut, fill_tiles, plan_tiles

if TYPE_CHECKING:
    from rfkernels._kernels.finite import FiniteKernel


class Kernel(ABC):
    """A kernel on sequences. A subclass writes `_prepare` and `_block`."""

    def __call__(
        self,
        X: object,
        Y: object = None,
        *,
        dtype: DTypeLike = np.float64,
        n_jobs: int | None = None,
        progress: Progress = "auto",
        out: NDArray[Any] | str | os.PathLike[str] | None = None,
    ) -> NDArray[Any]:
        """Compute the Gram matrix.

        Parameters
        ----------
        X : array of shape (n, tokens, d), list of (tokens_i, d) arrays, or Sequences
        Y : the same, with m sequences, optional
            Without it, one triangle is computed and the result is exactly symmetric.
        dtype : float64 or float32
            The type of the result and of the inner loop, whatever the type of the input.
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
        rows, columns = self._read_both(X, Y)
        if isinstance(out, str | os.PathLike):
            from rfkernels._gram_file import write_gram

            return write_gram(
                self, rows, columns, out, dtype=dtype, n_jobs=n_jobs, progress=progress
            )
        x = self._prepare(rows, dtype)
        y = None if columns is None else self._prepare(columns, dtype, "Y")
        return self._gram(x, y, dtype=dtype, n_jobs=n_jobs, progress=progress, out=out)

    def diag(self, X: object) -> FloatArray:
        """Compute the diagonal of ``kernel(X)``, and nothing else.

        Parameters
        ----------
        X : array of shape (n, tokens, d), list of (tokens_i, d) arrays, or Sequences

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
        return self._tiled_diagonal(self._prepare(self._read(X)), n_jobs=None)

    def finite(self, width: int, *, seed: int = 0) -> FiniteKernel:
        """Sample the random features whose limit this kernel is.

        Parameters
        ----------
        width : int
            The number of hidden units.
        seed : int
            Names the same units for good; a smaller width is a prefix of a larger one.

        Returns
        -------
        kernel
            A kernel like any other, which also has ``features(X)``.

        Examples
        --------
        >>> import rfkernels as rk
        >>> X = rk.datasets.sphere_sequences(5, n_keys=4, d=3)
        >>> rk.MLPKernel().finite(100).features(X).shape
        (5, 100)
        """
        from rfkernels._kernels.finite import FiniteKernel

        return FiniteKernel(self, width, seed=seed)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments by name, as scikit-learn estimators do."""
        params = {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}
        for name, value in list(params.items()):
            if deep and isinstance(value, Kernel):
                params |= {f"{name}__{key}": item for key, item in value.get_params().items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """Change the constructor's arguments by name, as scikit-learn estimators do."""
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

    def _read(self, X: object, name: str = "X") -> Sequences:
        return as_sequences(X, name)

    def _read_both(self, X: object, Y: object) -> tuple[Sequences, Sequences | None]:
        rows = self._read(X)
        if Y is None:
            return rows, None
        columns = self._read(Y, "Y")
        self._check_match(rows, columns)
        return rows, columns

    def _check_match(self, X: Sequences, Y: Sequences, names: tuple[str, str] = ("X", "Y")) -> None:
        """Refuse two batches that this kernel cannot compare."""
        d_x, d_y = X.tokens.shape[1], Y.tokens.shape[1]
        if d_x != d_y and d_x and d_y:  # An empty list has no d.
            raise ValueError(
                f"{names[0]} has tokens of dimension d={d_x}, but {names[1]} has d={d_y}."
            )

    @abstractmethod
    def _prepare(self, sequences: Sequences, dtype: DTypeLike = np.float64, name: str = "X") -> Any:
        """Validate the parameters and do the per-token work. The result is a `Prepared`."""

    @abstractmethod
    def _block(self, x: Any, y: Any) -> FloatArray:
        """Compute every entry between two prepared batches, on this thread."""

    def _diagonal(self, x: Any) -> FloatArray:
        diagonal = np.empty(len(x))
        # Small blocks waste entries, but cost less than a call for every sequence would.
        for part in cut(x.loads, capacity=1 / 8, longest=64):
            few = x[part]
            diagonal[part] = self._block(few, few).diagonal()
        return diagonal

    def _tiled_diagonal(self, x: Any, n_jobs: int | None) -> FloatArray:
        """The diagonal of a batch of any size. `_diagonal` takes one side of a tile at most."""
        diagonal = np.empty(len(x))

        def fill(part: slice) -> None:
            diagonal[part] = self._diagonal(x[part])

        run_tasks(fill, cut(x.loads, capacity=1.0, longest=len(x)), thread_count(n_jobs))
        return diagonal

    def _gram(
        self,
        x: Any,
        y: Any = None,
        *,
        dtype: DTypeLike = np.float64,
        n_jobs: int | None = None,
        progress: Progress = False,
        out: NDArray[Any] | None = None,
        block: Callable[[Any, Any], FloatArray] | None = None,
    ) -> NDArray[Any]:
        """The tiled, threaded Gram matrix of prepared batches, from `block` or from `_block`."""
        out = result_array(out, (len(x), len(x if y is None else y)), np.dtype(dtype))
        tiles = plan_tiles(x, y)
        fill_tiles(block or self._block, x, y, out, tiles, n_jobs=n_jobs, progress=progress)
        return out


def result_array(out: object, shape: tuple[int, int], dtype: np.dtype[Any]) -> NDArray[Any]:
    if out is None:
        require_memory(
            shape[0] * shape[1] * dtype.itemsize,
            f"A {shape[0]:,} x {shape[1]:,} Gram matrix",
            'Pass fewer sequences, or call the kernel itself: kernel(X, out="gram.npy") writes to '
            "disk.",
        )
        return np.empty(shape, dtype)
    if not isinstance(out, np.ndarray):
        raise ValueError(f"out must be a NumPy array or a path, got {type(out).__name__}.")
    if out.shape != shape or out.dtype != dtype:
        raise ValueError(
            f"out must have shape {shape} and dtype={dtype}, got {out.shape} and {out.dtype}."
        )
    if not out.flags.writeable:
        raise ValueError("out is read-only.")
    return out

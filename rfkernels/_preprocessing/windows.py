"""Cut a series into sequences."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rfkernels._base.checks import FloatArray, bad_input, check_integer, real_array
from rfkernels._base.padding import unpadded
from rfkernels._base.sequences import Sequences, columns_of, from_packed
from rfkernels._preprocessing.tokens import SequenceTransformer
from rfkernels._runtime.memory import require_memory


class SlidingWindows(SequenceTransformer):
    """Cut one series into windows, each a sequence with a token for every time step.

    Window i holds the steps from ``i * stride`` to ``i * stride + length - 1``, unchanged. Steps
    after the last whole window are left out.

    A model needs a label for each window, and matches them by position, in a pipeline too. Of
    labels y for each step, ``y[length - 1 :: stride]`` are those of the windows' last steps. To
    forecast the next step, cut ``X[:-1]`` and take ``y[length::stride]``.

    Parameters
    ----------
    length : int
        The number of steps in a window.
    stride : int
        The number of steps from the start of one window to that of the next.

    Examples
    --------
    >>> import numpy as np
    >>> from rfkernels.preprocessing import SlidingWindows
    >>> series = np.arange(6.0)
    >>> X, y = SlidingWindows(3, stride=2).fit_transform(series[:-1]), series[3::2]
    >>> X.shape, X[:, :, 0].tolist(), y.tolist()
    ((2, 3, 1), [[0.0, 1.0, 2.0], [2.0, 3.0, 4.0]], [3.0, 5.0])
    """

    def __init__(self, length: int, *, stride: int = 1) -> None:
        self.length = length
        self.stride = stride

    def transform(self, X: Any) -> FloatArray | Sequences:
        """Cut the series.

        Parameters
        ----------
        X : array, Series or data frame of shape (time,) or (time, d)
            The rows are taken in the order given.

        Returns
        -------
        ndarray of shape (windows, length, d), or Sequences for a data frame
            `Sequences` keep the names of the columns.
        """
        length = check_integer(self.length, "length", minimum=1)
        stride = check_integer(self.stride, "stride", minimum=1)
        if len(steps := _read_steps(X)) < length:
            raise bad_input("X", f"has {len(steps)} time steps, too few for length={length}.")
        view = sliding_window_view(steps, length, axis=0)[::stride].swapaxes(1, 2)
        require_memory(8 * view.size, "Cutting the windows", "Use a larger stride.")
        windows = np.array(view, order="C")
        if (columns := columns_of(X)) is None:
            return unpadded(windows)
        tokens = windows.reshape(-1, len(columns))
        return from_packed(tokens, np.full(len(windows), length), columns=columns)

    def _fit(self, X: Any) -> None:
        numbered = (f"x{i}" for i in range(_read_steps(X).shape[1]))
        self._names_in = list(columns_of(X) or numbered)


def _read_steps(X: object) -> FloatArray:
    steps = real_array(X, "X")
    if steps.ndim not in (1, 2) or 0 in steps.shape[1:]:
        raise bad_input("X", f"must be one series, (time,) or (time, d); got shape {steps.shape}.")
    return steps[:, np.newaxis] if steps.ndim == 1 else steps

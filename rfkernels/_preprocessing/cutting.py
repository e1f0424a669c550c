"""Cut images into patches, and series into windows."""

from itertools import product
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rfkernels._base.checks import (
    FloatArray,
    bad_input,
    check_count,
    check_integer,
    holds_objects,
    must_be,
    real_array,
    unwrap,
)
from rfkernels._base.columns import columns_of
from rfkernels._base.ids import index_of
from rfkernels._base.messages import sample_name
from rfkernels._base.padding import unpadded
from rfkernels._base.sequences import Sequences, from_packed, with_ids
from rfkernels._preprocessing.tokens import SequenceTransformer
from rfkernels._runtime.memory import require_memory


class ImagePatches(SequenceTransformer):
    """Cut each image into square patches, row by row, and make each patch a token.

    Where the last patches would not fit, the bottom and right edges are padded with zeros, so that
    no pixel is dropped.

    Parameters
    ----------
    size : int
        The side of a patch, in pixels. A token holds its ``size * size * channels`` values.
    stride : int, optional
        The step between patches, at most `size`. By default they do not overlap.

    Examples
    --------
    >>> import numpy as np
    >>> from rfkernels.preprocessing import ImagePatches
    >>> ImagePatches(4, stride=2).fit_transform(np.ones((10, 8, 8))).shape
    (10, 9, 16)
    >>> ImagePatches(2).fit_transform([np.ones((2, 4, 3)), np.ones((6, 5, 3))]).lengths.tolist()
    [2, 9]
    """

    def __init__(self, size: int = 4, *, stride: int | None = None) -> None:
        self.size = size
        self.stride = stride

    def transform(self, X: Any) -> FloatArray | Sequences:
        """Cut the images.

        Parameters
        ----------
        X : array of shape (n, height, width) or (n, height, width, channels), or list of images
            The images of a list may differ in height and width.

        Returns
        -------
        ndarray of shape (n, patches, d), or Sequences for a list
        """
        size = check_integer(self.size, "size", minimum=1)
        stride = check_count(self.stride, "stride") or size
        if stride > size:
            raise must_be("stride", f"at most size={size}, or it would skip pixels", stride)

        ids = index_of(X)
        if not holds_objects(X := unwrap(X)):
            images = real_array(X, "X")
            if images.ndim not in (3, 4) or 0 in images.shape[1:]:
                wanted = (
                    "(n, height, width) or (n, height, width, channels), or be a list of images"
                )
                raise bad_input("X", f"must have shape {wanted}; got shape {images.shape}.")
            return unpadded(_cut(images, size, stride))

        sequences = []
        for i, item in enumerate(X):
            image, name = real_array(item, f"X[{i}]"), sample_name(i, "X", "Image")
            if image.ndim not in (2, 3) or image.size == 0:
                wanted = "(height, width) or (height, width, channels)"
                raise bad_input(name, f"must have shape {wanted}, got {image.shape}.")
            sequences.append(_cut(image[np.newaxis], size, stride)[0])
            channels = [tokens.shape[1] // size**2 for tokens in (sequences[0], sequences[i])]
            if channels[0] != channels[1]:
                raise bad_input(name, f"has {channels[1]} channels, but image 0 has {channels[0]}.")
        tokens = np.concatenate(sequences) if sequences else np.empty((0, 0))
        lengths = np.array([len(patches) for patches in sequences], np.int64)
        return with_ids(from_packed(tokens, lengths), ids)

    def _fit(self, X: Any) -> None:
        X = unwrap(X)
        shape = np.shape(unwrap(next(iter(X), None))) if holds_objects(X) else np.shape(X)[1:]
        self._names_in = [f"x{channel}" for channel in range(shape[2] if len(shape) == 3 else 1)]

    def _names_out(self, names: list[str]) -> list[str]:
        places = product(range(self.size), range(self.size), names)
        return [f"{name}_row{row}_column{column}" for row, column, name in places]


def _cut(images: FloatArray, size: int, stride: int) -> FloatArray:
    if images.ndim == 3:
        images = images[..., np.newaxis]
    n, height, width, channels = images.shape
    below, right = (max(size - side, (size - side) % stride) for side in (height, width))
    n_patches = ((height + below - size) // stride + 1) * ((width + right - size) // stride + 1)
    d = size * size * channels
    require_memory(8 * n * n_patches * d, "Cutting the patches", "Use a larger stride.")
    padded = np.pad(images, [(0, 0), (0, below), (0, right), (0, 0)])
    windows = sliding_window_view(padded, (size, size), axis=(1, 2))[:, ::stride, ::stride]
    return np.array(np.moveaxis(windows, 3, -1), order="C").reshape(n, n_patches, d)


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

"""Features, weights and standard errors of the kernels of finite width."""

import warnings
from collections.abc import Iterator
from functools import partial

import numpy as np

from rfkernels._base.checks import FloatArray, check_integer
from rfkernels._base.parts import row_parts
from rfkernels._base.samples import Samples
from rfkernels._base.sequences import Sequences
from rfkernels._gram.batch import Tile, gram_shape, plan_tiles, write_mirrored
from rfkernels._kernels.base import Kernel, bind, read, read_both
from rfkernels._kernels.sampling.layer import ONLY_ATTENTION_HEADS, Factored, Layer, by_heads
from rfkernels._runtime.memory import allocate, require_memory
from rfkernels._runtime.progress import progress_bar
from rfkernels._runtime.threads import checkpoint, run_tasks, thread_count
from rfkernels.exceptions import AccuracyWarning, ParameterError, UnsupportedError

_ENTRIES_HELD = 2**18


class SamplingWarning(AccuracyWarning, RuntimeWarning):
    """Too few heads were sampled for an error estimate to be trusted."""


class SampledKernel(Kernel):
    """The methods of a kernel of finite width."""

    def features(self, X: object) -> FloatArray:
        """Compute the random features F, for which ``F @ F.T`` is this kernel's Gram matrix.

        Parameters
        ----------
        X : as for calling the kernel

        Returns
        -------
        ndarray of shape (n, width * (d + 1)), or (n, width) for `MLPKernel`
            The heads' outputs side by side, divided by the square root of the width. For a tangent
            kernel, each head's output is followed by the gradient in its weights, which makes
            ``width * (d + 1) * (d + 2)`` columns for attention. With ``weight_variance=0`` there is
            no such gradient. A transformer's are what its readout sees, (n, width), or for its
            tangent kernel the gradient in every weight.

        Examples
        --------
        >>> import numpy as np
        >>> import rfkernels as rk
        >>> X = rk.datasets.sphere_sequences(5, n_keys=4, d=3)
        >>> finite = rk.AttentionKernel().finite(100)
        >>> F = finite.features(X)
        >>> F.shape, np.allclose(F @ F.T, finite(X))
        ((5, 400), True)
        """
        batch = bind(self, read(self, X))
        features = batch.features.rows(slice(None), thread_count(None))
        if not (isinstance(batch, Layer) and batch.all_alike):
            return features
        (n, size), width = features.shape, batch.draw.width  # One head stands for them all.
        repeated = allocate((n, width * size), "feature matrix", "Lower width.")
        repeated.reshape(n, width, size)[:] = features[:, np.newaxis] / width**0.5
        return repeated

    def standard_error(self, X: object, Y: object = None) -> FloatArray:
        """Estimate the standard error of each entry of the Gram matrix, from the heads' spread.

        Parameters
        ----------
        X, Y : as for calling the kernel

        Returns
        -------
        ndarray of shape (n, m)
            The sample standard deviation across heads, over the square root of the width.

        Raises
        ------
        UnsupportedError
            For a transformer, whose heads depend on each other. Compare several seeds instead.

        Warns
        -----
        RuntimeWarning
            When the features are too heavy-tailed for the estimate to be trusted.

        Examples
        --------
        >>> import rfkernels as rk
        >>> X = rk.datasets.sphere_sequences(5, n_keys=4, d=3)
        >>> kernel = rk.AttentionKernel()
        >>> finite = kernel.finite(1000)
        >>> bool((abs(finite(X) - kernel(X)) < 4 * finite.standard_error(X)).all())
        True
        """
        if self.traits.deep:
            raise UnsupportedError(
                "The heads of a transformer depend on each other, so their spread gives no "
                "standard error. Compare several seeds, as rk.convergence does."
            )
        rows, columns = read_both(self, X, Y)
        x = sampled_layer(self, rows)
        y = None if columns is None else sampled_layer(self, columns, "Y")
        if x.all_alike or not len(rows) or (y is not None and not len(y)):
            return np.zeros((len(x), len(x if y is None else y)))
        if x.width == 1:
            raise ParameterError("A standard error needs a width of at least 2.", argument="width")
        if reason := x.heavy_tail() or (y and y.heavy_tail()):
            warnings.warn(
                f"The features are heavy-tailed, so standard errors cannot be trusted: {reason}",
                SamplingWarning,
                stacklevel=2,
            )
        if y is not None:
            x, y = x.against(y), y.against(x)
        return standard_errors(x, y, thread_count(None))

    def weights(self, d: int) -> FloatArray:
        """Return the matrix W of each attention head, whose scores are ``q @ W @ k``.

        Parameters
        ----------
        d : int
            The dimension of the tokens, without the offset.

        Returns
        -------
        ndarray of shape (width, d + 1, d + 1)
            With the bias added. Rows meet the query, and the last row and column the offset.

        Examples
        --------
        >>> import rfkernels as rk
        >>> rk.AttentionKernel().finite(100).weights(3).shape
        (100, 4, 4)
        """
        return self._gather(d, axes=2)

    def values(self, d: int) -> FloatArray:
        """Return the initial value vector of each attention head, which the tangent kernel uses.

        Parameters
        ----------
        d : as for `weights`

        Returns
        -------
        ndarray of shape (width, d + 1)
            Standard normal. The layer's output is ``features(X) @ values(d).ravel()``.

        Examples
        --------
        >>> import rfkernels as rk
        >>> rk.AttentionKernel().finite(100).values(3).shape
        (100, 4)
        """
        return self._gather(d, axes=1)

    def _gather(self, d: int, axes: int) -> FloatArray:
        size = check_integer(d, "d", minimum=1) + 1
        layer = sampled_layer(self, Sequences(np.ones((1, 2, d))))
        heads = range(layer.draw.width)
        gathered = allocate((len(heads), *[size] * axes), "array of weights", "Lower width.")
        for part in row_parts(len(heads), size * max(size, 2 * (layer.draw.head_dim or 0))):
            weights, values = layer.matrices(heads[part])
            gathered[part] = weights if axes == 2 else values
        return gathered


def sampled_layer(kernel: Kernel, samples: Samples, name: str = "X") -> Layer:
    """Bind a kernel that is a mean over independent heads."""
    if not isinstance(layer := bind(kernel, samples, name), Layer):
        raise UnsupportedError(ONLY_ATTENTION_HEADS)
    return layer


def head_grams(
    x: Layer, y: Layer, tile: Tile, rows: FloatArray, columns: FloatArray
) -> Iterator[FloatArray]:
    """Yield each head's own entries of `tile`, a few heads at a time, from all their features."""
    rows, columns = (
        np.reshape(features[part], (part.stop - part.start, -1, x.head.features)).swapaxes(0, 1)
        for features, part in ((rows, tile.rows), (columns, tile.columns))
    )
    for heads in row_parts(len(rows), rows.shape[1] * columns.shape[1], _ENTRIES_HELD):
        checkpoint()
        yield x.inner(y, tile, rows[heads], columns[heads])


def squared_gram_norms(layer: Layer, features: FloatArray) -> FloatArray:
    """The squared Frobenius norm of each head's Gram matrix."""

    def squares(grams: FloatArray) -> FloatArray:
        return np.asarray(np.einsum("hij,hij->h", grams, grams))

    n, size = len(layer), layer.head.features
    if n >= size and not isinstance(layer, Factored):  # F' F has the norm of F F', and is smaller.
        heads = features.reshape(n, -1, size).transpose(1, 2, 0)
        return squares(heads @ heads.swapaxes(1, 2))
    norms = np.zeros(features.shape[1] // size)
    for tile in plan_tiles(layer, layer):
        norms += np.concatenate([*map(squares, head_grams(layer, layer, tile, features, features))])
    return norms


def standard_errors(x: Layer, y: Layer | None, n_threads: int) -> FloatArray:
    """The standard error of each entry, as the mean of two or more heads."""
    other, tiles, layers = x if y is None else y, plan_tiles(x, y), [x] if y is None else [x, y]
    n, m = gram_shape(x, y)
    require_memory(4 * 8 * n * m, f"Finding {n:,} x {m:,} standard errors", "Pass fewer sequences.")
    # Taking the first head's entries off the others' keeps the variance from cancelling.
    first, sums, squares = np.empty((3, n, m))
    # Each sequence is brought to unit size, so that no square overflows.
    sizes = np.sqrt(np.concatenate([layer.diagonal() for layer in layers]))
    sizes[sizes == 0] = 1
    columns = slice(0 if y is None else len(x), None)

    def add(features: FloatArray, starting: bool, tile: Tile) -> None:
        for grams in head_grams(x, other, tile, features[: len(x)], features[columns]):
            if starting:
                first[tile], sums[tile], squares[tile], starting = grams[0], 0, 0, False
            grams -= first[tile]
            sums[tile] += grams.sum(axis=0)
            squares[tile] += np.einsum("hij,hij->ij", grams, grams)

    with progress_bar(x.shape[1], "auto") as advance:
        for group, features in enumerate(by_heads(layers, n_threads)):
            features /= sizes[:, np.newaxis]
            run_tasks(partial(add, features, group == 0), tiles, n_threads)
            advance(features.shape[1])

    errors = np.empty((n, m))
    for tile in tiles:
        # A head's entries are divided by the width already.
        variances = np.maximum(x.width * squares[tile] - sums[tile] ** 2, 0) / (x.width - 1)
        errors[tile] = np.sqrt(variances) * np.outer(sizes[tile.rows], sizes[columns][tile.columns])
        if y is None:
            write_mirrored(errors, tile, errors[tile])
    return errors

"""Plots of convergence, learning curves, spectra, depth, matrices and shares (the extra ``plot``).

Each function draws on `ax`, or on a new figure without one, and returns the axes. Call it again
with those axes to add a curve, which takes the next colour and marker.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import ArrayLike

from rfkernels._base.checks import FloatArray, bad_input, real_array, require
from rfkernels.exceptions import InputError, ParameterError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

    from rfkernels._kernels.sampling.convergence import Convergence

__all__ = ["by_layer", "convergence", "explanation", "gram", "learning_curves", "spectrum"]

# Okabe and Ito's colours, which stay apart under colour blindness. Markers tell them apart in grey.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#000000", "#CC79A7", "#E69F00", "#56B4E9")
_MARKERS = "os^DvPX"
_EXPECTED = "expected"


def convergence(
    result: Convergence, *, label: str | None = None, ax: Axes | None = None, **style: Any
) -> Axes:
    """Plot the error of a finite width against the width, with the expected error dashed.

    Parameters
    ----------
    result : what ``rfkernels.convergence`` returns
    label : str, optional
        The curve's name in the legend.
    ax : matplotlib Axes, optional
    **style
        Line properties such as ``color`` and ``linestyle``, for Matplotlib.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(20, n_keys=4, d=8)
    >>> result = rk.convergence(rk.AttentionKernel(), X, [10, 100, 1000])
    >>> rk.plot.convergence(result, label="attention").get_xlabel()
    'width M'
    """
    if not hasattr(result, "expected_errors"):
        raise ParameterError(
            f"result must come from rfkernels.convergence, got {type(result).__name__}.",
            argument="result",
        )
    order = np.argsort(result.widths)
    widths = result.widths[order]
    ax = _axes(ax)
    (expected,) = ax.plot(widths, result.expected_errors[order], "--", color="grey", linewidth=1)
    if _EXPECTED not in ax.get_legend_handles_labels()[1]:
        ax.plot([], [], "--", color="grey", linewidth=1, label=_EXPECTED)
    line = _curve(ax, widths, result.errors[order], label or "measured", style)
    expected.set_color(line.get_color())
    return _finish(ax, "width M", "relative error")


def learning_curves(
    sizes: ArrayLike,
    errors: ArrayLike,
    *,
    label: str | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Plot test error against the number of training samples.

    Parameters
    ----------
    sizes : array of shape (n_sizes,)
        The numbers of training samples. Like the errors, they must be positive and finite.
    errors : array of shape (n_sizes,) or (n_repeats, n_sizes)
        Repeats are drawn as their mean, with bars of one standard error.
    label : str, optional
        The curve's name in the legend.
    ax : matplotlib Axes, optional
    **style
        Line properties such as ``color`` and ``linestyle``, for Matplotlib.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> import rfkernels as rk
    >>> ax = rk.plot.learning_curves([16, 64], [[0.9, 0.4], [1.1, 0.5]], label="trained")
    >>> rk.plot.learning_curves([16, 64], [1.0, 0.45], label="predicted", ax=ax) is ax
    True
    """
    n, repeats = _positive(sizes, "sizes"), np.atleast_2d(_positive(errors, "errors"))
    if n.ndim != 1 or repeats.ndim != 2 or repeats.shape[1] != len(n) or not repeats.size:
        raise InputError(
            "sizes must have shape (n_sizes,), and errors (n_sizes,) or (n_repeats, n_sizes); "
            f"got {n.shape} and {np.shape(errors)}."
        )
    n, repeats = np.sort(n), repeats[:, np.argsort(n)]
    ax = _axes(ax)
    means = repeats.mean(axis=0)
    line = _curve(ax, n, means, label, style)
    if len(repeats) > 1:
        spread = repeats.std(axis=0, ddof=1) / np.sqrt(len(repeats))
        ax.vlines(
            n,
            means - spread,
            means + spread,
            color=line.get_color(),
            alpha=line.get_alpha(),
            linewidth=1,
        )
    return _finish(ax, "training samples n", "test error")


def spectrum(
    result: object, *, label: str | None = None, ax: Axes | None = None, **style: Any
) -> Axes:
    """Plot eigenvalues against their rank, each as a step as long as its multiplicity.

    Parameters
    ----------
    result : what ``rfkernels.spectrum`` returns, or an array of shape (n,) of eigenvalues
        The axes are logarithmic, so eigenvalues that are not positive are left out.
    label : str, optional
        The curve's name in the legend.
    ax : matplotlib Axes, optional
    **style
        Line properties such as ``color`` and ``linestyle``, for Matplotlib.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> import rfkernels as rk
    >>> exact = rk.spectrum(rk.AttentionKernel(), d=4, n_keys=4, max_degree=3)
    >>> rk.plot.spectrum(exact).get_ylabel()
    'eigenvalue'
    """
    eigenvalues = real_array(getattr(result, "eigenvalues", result), "eigenvalues")
    if eigenvalues.ndim != 1 or not (eigenvalues > 0).any():
        raise InputError(
            "eigenvalues must have shape (n,) and hold a positive number; "
            f"got shape {eigenvalues.shape}, with {np.sum(eigenvalues > 0)} positive."
        )
    counts = np.asarray(getattr(result, "multiplicities", np.ones(len(eigenvalues))), dtype=float)
    order = np.argsort(-eigenvalues)[: np.sum(eigenvalues > 0)]
    last_ranks = np.cumsum(counts[order])
    ranks = np.column_stack([last_ranks - counts[order] + 1, last_ranks]).ravel()
    ax = _axes(ax)
    # A fraction spaces the markers along the curve, however many eigenvalues there are.
    _curve(ax, ranks, eigenvalues[order].repeat(2), label, {"markevery": 0.1} | style)
    return _finish(ax, "rank", "eigenvalue")


def by_layer(
    grams: ArrayLike,
    groups: ArrayLike | None = None,
    *,
    label: str | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Plot the mean correlation between different samples, against the number of layers.

    Parameters
    ----------
    grams : array of shape (layers + 1, n, n)
        What ``kernel.by_layer(X)`` returns.
    groups : array of shape (n,) or PerToken, optional
        Only pairs within a group count. With a `PerToken`, the curve is that of
        tokens in one sequence, and reaches 1 at rank collapse.
    label, ax, **style
        As for `convergence`.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> import rfkernels as rk
    >>> tokens = rk.PerToken(rk.datasets.sphere_sequences(3, n_keys=4, d=8))
    >>> rk.plot.by_layer(rk.TransformerKernel(4).by_layer(tokens), tokens.groups).get_xlabel()
    'layers'
    """
    values = real_array(grams, "grams")
    if values.ndim != 3 or not np.array_equal(values, values.swapaxes(1, 2)):
        raise bad_input("grams", "must be symmetric matrices, from kernel.by_layer(X) without Y.")
    groups = getattr(groups, "groups", groups)
    owners = np.zeros(values.shape[1]) if groups is None else np.asarray(groups)
    if owners.shape != values.shape[1:2]:
        raise bad_input("groups", f"must have shape {values.shape[1:2]}, got {owners.shape}.")
    rows, columns = np.nonzero(np.triu(owners[:, np.newaxis] == owners, 1))
    roots = np.sqrt(values.diagonal(0, 1, 2).clip(0))
    if not (len(rows) and roots.all()):
        raise bad_input("grams", "has no two samples in one group, or a sample that is zero.")
    correlations = values[:, rows, columns] / roots[:, rows] / roots[:, columns]
    _curve(ax := _axes(ax), np.arange(len(values)), correlations.mean(axis=1), label, style)
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="layers", ylabel="mean correlation")
    if label:
        ax.legend()
    return ax


def gram(K: ArrayLike, *, ax: Axes | None = None, **style: Any) -> Axes:
    """Draw a Gram matrix as a heat map with a colour bar.

    Parameters
    ----------
    K : array of shape (n, m)
        With entries of both signs, the colours diverge from white at zero.
    ax : matplotlib Axes, optional
    **style
        Arguments of Matplotlib's ``imshow``, such as ``cmap`` and ``vmax``.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(20, n_keys=4, d=8)
    >>> len(rk.plot.gram(rk.AttentionKernel()(X)).images)
    1
    """
    matrix = real_array(K, "K")
    if matrix.ndim != 2 or not matrix.size:
        raise bad_input("K", f"must be a matrix with at least one entry, got shape {matrix.shape}.")
    ax = _axes(ax)
    low, high = float(matrix.min()), float(matrix.max())
    defaults: dict[str, Any] = {"aspect": "auto", "cmap": "viridis"}
    if low < 0 < high and "norm" not in style:
        limit = abs(style.get("vmax") or style.get("vmin") or max(-low, high))
        defaults |= {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit}
    image = ax.imshow(matrix, **defaults | style)
    ax.figure.colorbar(image, ax=ax, label="kernel value")
    ax.locator_params(integer=True, min_n_ticks=1)
    ax.set(xlabel="column sequence", ylabel="row sequence")
    return ax


def explanation(
    shares: ArrayLike,
    labels: Sequence[object] | None = None,
    *,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Draw each key's share of one prediction as a bar.

    Parameters
    ----------
    shares : array of shape (keys,)
        One item of ``model.explain(X)``. With several targets or classes, one column of it.
    labels : sequence of length keys, optional
        The keys' names, such as their words. By default the symbols of `Tokens`, or else numbers.
        If they do not all fit, those with the largest shares are shown.
    ax : matplotlib Axes, optional
    **style
        Arguments of Matplotlib's ``bar``, such as ``color`` and ``width``.

    Returns
    -------
    matplotlib Axes

    Examples
    --------
    >>> import rfkernels as rk
    >>> len(rk.plot.explanation([0.1, -0.4, 0.2], ["a", "dog", "runs"]).patches)
    3
    """
    values = real_array(shares, "shares")
    if values.ndim != 1 or not values.size:
        raise InputError(
            f"shares must have shape (keys,), got {values.shape}. Pass model.explain(X)[i], or "
            "with several targets model.explain(X)[i][:, target], or for Tokens [i][target].",
            argument="shares",
        )
    if labels is None and hasattr(shares, "iloc"):
        labels = list(cast(Any, shares).index)
    if labels is not None and len(labels) != len(values):
        raise InputError(
            f"There are {len(values)} shares, but {len(labels)} labels. A token that is only a "
            "query has no share."
        )
    ax, places = _axes(ax), np.arange(len(values))
    style = {"color": [_COLOURS[int(value < 0)] for value in values]} | style
    ax.bar(places, values, **style)
    ax.axhline(0, color="black", linewidth=0.8)
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    if labels is not None:
        named, names = _labelled_places(ax, values), [str(each) for each in labels]
        shown = [names[i] if len(names[i]) <= 16 else f"{names[i][:15]}…" for i in named]
        ax.set_xticks(named, shown, rotation=90, fontsize="small", parse_math=False)
    ax.set(xlabel="key", ylabel="share of the prediction")
    return ax


def _axes(ax: Axes | None) -> Axes:
    if ax is None:
        new: Axes = require("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]
        return new
    is_axes = isinstance(ax, require("matplotlib.axes", "plot").Axes)
    if not is_axes:
        raise ParameterError(
            f"ax must be one Matplotlib Axes, got {type(ax).__name__}.", argument="ax"
        )
    return ax


def _curve(
    ax: Axes, x: ArrayLike, y: ArrayLike, label: str | None, style: dict[str, Any]
) -> Line2D:
    turn = sum(line.get_marker() != "None" for line in ax.lines) % len(_COLOURS)
    own: dict[str, Any] = {"color": _COLOURS[turn], "marker": _MARKERS[turn], "markersize": 4}
    (line,) = ax.plot(x, y, label=label, **own)
    # This takes short names too, such as c and ls.
    line.set(**{name: value for name, value in style.items() if value is not None})
    return line


def _labelled_places(ax: Axes, values: FloatArray) -> list[int]:
    """The indices to label: those of the largest values, at least a line of text apart."""
    font = ax.xaxis.get_major_ticks(1)[0].label1.get_fontsize()
    points = ax.get_window_extent().width * 72 / ax.figure.dpi
    gap, places = 1.25 * float(font) * len(values) / points, list[int]()
    for place in np.argsort(-np.abs(values), kind="stable").tolist():
        if all(abs(place - other) >= gap for other in places):
            places.append(place)
    return sorted(places)


def _positive(value: ArrayLike, name: str) -> FloatArray:
    array = real_array(value, name)
    if (array <= 0).any():
        raise bad_input(name, f"must be positive on logarithmic axes, but holds {array.min():g}.")
    return array


def _finish(ax: Axes, xlabel: str, ylabel: str) -> Axes:
    ax.set(xscale="log", yscale="log", xlabel=xlabel, ylabel=ylabel)
    ax.grid(True, color="0.9")
    # Within a decade, Matplotlib's labels of the form 2×10² would run into each other.
    ticker = require("matplotlib.ticker", "plot")
    low, high = ax.get_xlim()
    if high < 20 * low:
        ax.xaxis.set_major_locator(
            ticker.LogLocator(subs=(1, 2, 5))
            if high > 5 * low
            else ticker.MaxNLocator(4, integer=True)
        )
        ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter(ticker.NullFormatter())
    if ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize="small", labelspacing=0.3)
    return ax

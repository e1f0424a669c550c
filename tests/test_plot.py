import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import rfkernels as rk

plt = pytest.importorskip("matplotlib.pyplot")

RESULT = SimpleNamespace(
    widths=np.array([100, 10]), errors=np.array([0.1, 0.4]), expected_errors=np.array([0.2, 0.6])
)
PLOTS = {
    "by_layer": ([np.eye(2)],),
    "convergence": (RESULT,),
    "learning_curves": ([4, 8], [0.5, 0.2]),
    "spectrum": ([3.0, 1.0],),
    "gram": (np.eye(2),),
    "explanation": ([0.5, -1.0],),
}


@pytest.fixture(autouse=True)
def close_figures():
    plt.close("all")  # The docs' examples draw too.
    yield
    plt.close("all")


def legend_texts(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


@pytest.mark.parametrize("name", rk.plot.__all__)
def test_draws_on_the_given_axes_or_on_new_ones(name):
    figure, (given, other) = plt.subplots(1, 2)
    draw = getattr(rk.plot, name)
    assert draw(*PLOTS[name], ax=given) is given
    assert plt.get_fignums() == [figure.number]
    assert given.has_data()
    assert not other.has_data()
    assert given.get_xlabel()
    assert given.get_ylabel()
    figure.canvas.draw()
    assert draw(*PLOTS[name]).figure is not figure
    with pytest.raises(ValueError, match="ax must be one Matplotlib Axes, got Figure"):
        draw(*PLOTS[name], ax=figure)


@pytest.mark.parametrize("name", ["convergence", "learning_curves", "spectrum"])
def test_overlaid_curves_differ_in_colour_and_marker(name):
    ax = None
    for label in "abc":
        ax = getattr(rk.plot, name)(*PLOTS[name], label=label, ax=ax)
    curves = [line for line in ax.lines if line.get_label() in tuple("abc")]
    assert len({line.get_color() for line in curves}) == 3
    assert len({line.get_marker() for line in curves}) == 3
    assert legend_texts(ax)[-3:] == ["a", "b", "c"]
    assert len(set(legend_texts(ax))) == len(legend_texts(ax))
    assert ax.get_xscale() == ax.get_yscale() == "log"


def test_convergence_shows_both_errors_in_order_of_width():
    expected, _, measured = rk.plot.convergence(RESULT).lines
    assert measured.get_xydata().tolist() == [[10, 0.4], [100, 0.1]]
    assert expected.get_xydata().tolist() == [[10, 0.6], [100, 0.2]]
    assert expected.get_color() == measured.get_color()


def test_repeats_become_a_mean_and_a_standard_error():
    ax = rk.plot.learning_curves([8, 4], [[1.0, 4.0], [3.0, 8.0]], c="red", ls=":")
    assert ax.lines[0].get_xydata().tolist() == [[4, 6], [8, 2]]
    assert (ax.lines[0].get_color(), ax.lines[0].get_linestyle()) == ("red", ":")
    bars = ax.collections[0].get_segments()
    np.testing.assert_allclose(bars, [[[4, 4], [4, 8]], [[8, 1], [8, 3]]])
    assert not rk.plot.learning_curves([8, 4], [1.0, 4.0]).collections


def test_multiplicities_become_steps():
    result = SimpleNamespace(eigenvalues=[0.1, 0.0, 2.0, -1e-17], multiplicities=[3, 9, 2, 1])
    steps = rk.plot.spectrum(result).lines[0].get_xydata()
    assert steps.tolist() == [[1, 2.0], [2, 2.0], [3, 0.1], [5, 0.1]]


def test_gram_colours_diverge_only_for_both_signs():
    signed = rk.plot.gram([[1.0, -4.0, 2.0]]).images[0]
    assert signed.get_array().tolist() == [[1, -4, 2]]
    assert signed.get_clim() == (-4, 4)
    assert signed.colorbar is not None
    assert rk.plot.gram([[1.0, 3.0]]).images[0].get_clim() == (1, 3)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("convergence", ([0.1, 0.2],), "result must come from rfkernels.convergence"),
        ("learning_curves", ([4, 8], [0.5]), r"got \(2,\) and \(1,\)"),
        ("learning_curves", ([], []), "must have shape"),
        ("learning_curves", ([4, 8], [0.5, 0.0]), "errors must be positive"),
        ("learning_curves", ([4, 8], [0.5, np.nan]), r"errors\[1\] is NaN"),
        ("spectrum", (np.eye(2),), r"got shape \(2, 2\)"),
        ("spectrum", ([0.0],), "with 0 positive"),
        ("gram", ([1.0],), "must be a matrix"),
        ("gram", (np.empty((0, 3)),), "at least one entry"),
        ("gram", ([[np.inf]],), r"K\[0, 0\] is inf"),
    ],
)
def test_bad_input_is_refused_before_a_figure_opens(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(rk.plot, name)(*arguments)
    assert not plt.get_fignums()


def test_without_matplotlib_the_error_names_the_extra():
    code = "import sys, rfkernels; sys.modules['matplotlib'] = None; rfkernels.plot.gram([[1]])"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install matplotlib" in run.stderr.splitlines()[-1]


def test_shares_are_bars_under_their_words():
    ax = rk.plot.explanation([0.5, -1.0, 2.0], ["a", "$_$", "a"])
    ax.figure.canvas.draw()
    assert [bar.get_height() for bar in ax.patches] == [0.5, -1.0, 2.0]
    assert [label.get_text() for label in ax.get_xticklabels()] == ["a", "$_$", "a"]
    assert {17, 98} <= set(
        rk.plot.explanation([*range(17), 99, *range(81)], range(99)).get_xticks()
    )
    with pytest.raises(ValueError, match="only a query has no share"):
        rk.plot.explanation([1.0], ["query", "key"])
    with pytest.raises(ValueError, match=r"\[:, target\]"):
        rk.plot.explanation(np.ones((3, 2)))


def test_styles_are_passed_on():
    X = rk.datasets.sphere_sequences(5, n_keys=2, d=3)
    result = rk.convergence(rk.AttentionKernel(), X, [4, 8])
    expected, _, measured = rk.plot.convergence(result, c="red", ls=":").lines
    assert (expected.get_color(), measured.get_color()) == ("red", "red")
    assert measured.get_linestyle() == ":"
    assert rk.plot.spectrum([2, 1], lw=3, marker=None, markevery=2).lines[0].get_linewidth() == 3
    image = rk.plot.gram([[-1, 2]], cmap="gray", vmax=5).images[0]
    assert (image.get_cmap().name, image.get_clim()) == ("gray", (-5, 5))
    bar = rk.plot.explanation([1], color="red", width=0.5).patches[0]
    assert (bar.get_facecolor(), bar.get_width()) == ((1, 0, 0, 1), 0.5)


@pytest.mark.parametrize(
    "draw",
    [
        lambda ax: rk.plot.learning_curves([100, 200, 400], [3, 2, 1], label="trained", ax=ax),
        lambda ax: rk.plot.learning_curves([1000, 9000], [3, 1], ax=ax),
        lambda ax: rk.plot.spectrum(1 / np.arange(1, 30), ax=ax),
        lambda ax: rk.plot.explanation(np.sin(np.arange(60)), ["a rather long name"] * 60, ax=ax),
        lambda ax: rk.plot.gram(np.eye(2000), ax=ax),
    ],
)
def test_labels_stay_apart_in_a_narrow_panel(draw):
    figure, ax = plt.subplots(figsize=(3.5, 2.8), layout="constrained")
    draw(ax)
    figure.canvas.draw()
    low, high = sorted(ax.get_xlim())
    labels = [each for each in ax.get_xticklabels(which="both") if each.get_text()]
    boxes = [each.get_window_extent() for each in labels if low <= each.get_position()[0] <= high]
    assert len(boxes) > 1
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)


def test_shares_go_on_axes_whose_labels_are_hidden():
    upper, _ = plt.subplots(2, 1, sharex=True)[1]
    assert rk.plot.explanation([1, 2], ["a", "b"], ax=upper).get_xticks().tolist() == [0, 1]


def test_by_layer_draws_the_mean_correlation_within_groups():
    grams = np.array([np.eye(3), [[4, 1, 6], [1, 1, 0], [6, 0, 9]]])
    assert rk.plot.by_layer(grams).lines[0].get_ydata().tolist() == [0, 0.5]
    assert rk.plot.by_layer(grams, ["a", "b", "a"]).lines[0].get_ydata().tolist() == [0, 1]
    for bad in [(grams[0],), (grams[:, :2],), (grams, [0, 1]), (grams, [0, 1, 2]), (0 * grams,)]:
        with pytest.raises(rk.exceptions.InputError, match=r"grams|groups"):
            rk.plot.by_layer(*bad)

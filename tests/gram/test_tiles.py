"""Tiles, threads, workspace and progress."""

import sys
import tracemalloc

import naive
import numpy as np
import pytest
from kernel_cases import every_kernel, random_sequences
from probes import bound, watched

import rfkernels as rk
from rfkernels._gram import batch as tiling
from rfkernels._runtime import memory
from rfkernels._runtime import progress as progress_module


@every_kernel
@pytest.mark.parametrize(("side", "n_jobs"), [(1, 1), (2, 3), (5, -1)])
def test_tiles_and_threads_do_not_matter(kernel, side, n_jobs, rng, monkeypatch):
    X, Y = (random_sequences(rng, kernel, rng.integers(2, 6, n)) for n in (7, 11))
    rectangular, square = kernel(X, Y), kernel(X)
    monkeypatch.setattr(tiling, "_LONGEST_SIDE", side)
    monkeypatch.setattr(tiling, "_LONGEST_THIN_SIDE", side)
    out = np.full((7, 11), np.nan)
    assert kernel(X, Y, n_jobs=n_jobs, out=out) is out
    naive.assert_accurate(out, rectangular, kernel, X, Y)
    tiled = kernel(X, n_jobs=n_jobs)
    naive.assert_accurate(tiled, square, kernel, X)
    assert np.array_equal(tiled, tiled.T)


@every_kernel
def test_many_sequences_agree_with_a_few_at_a_time(kernel, rng):
    X = random_sequences(rng, kernel, rng.integers(2, 5, 420))
    picks = rng.choice(len(X), 9)
    few = [X[i] for i in picks]
    gram = kernel(X)
    naive.assert_accurate(gram[np.ix_(picks, picks)], naive.gram(kernel, few), kernel, few)
    np.testing.assert_allclose(kernel.diag(X), gram.diagonal(), rtol=1e-11, atol=1e-13)
    batch = bound(kernel, X)
    naive.assert_accurate(batch[picks].block(batch[picks]), kernel(few), kernel, few)


def test_a_square_matrix_takes_one_triangle():
    kernel = rk.AttentionKernel()
    tiles = tiling.plan_tiles(bound(kernel, rk.datasets.sphere_sequences(5000, 16, 2)))
    assert 0.5 < sum((r.stop - r.start) * (c.stop - c.start) for r, c in tiles) / 5000**2 < 0.52


@pytest.mark.parametrize(
    ("kernel", "shape"),
    [
        (rk.AttentionKernel(), (2, 20_000, 4)),
        (rk.AttentionKernel(), (200, 129, 4)),
        (rk.AttentionKernel(query="all"), (1, 5000, 4)),
        (rk.BiasedAttentionKernel(), (1, 5000, 4)),
        (rk.ExpAttentionKernel(query="all"), (1, 80, 4)),
    ],
    ids=str,
)
def test_workspace_stays_bounded(kernel, shape, rng):
    X = rng.normal(size=shape) / 2
    kernel(X[:1, :2])
    tracemalloc.start()
    try:
        kernel(X, n_jobs=2)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 32e6  # One matrix over all pairs would take 200 MB or more.


def test_a_result_too_large_for_memory_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 10**6)
    with pytest.raises(MemoryError, match=r"1,000 x 1,000 .* 8 MB .* out="):
        rk.AttentionKernel()(np.ones((1000, 2, 1)))


def test_a_failure_in_one_tile_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        watched(rk.AttentionKernel(), on_block=lambda *_: 1 / 0)(np.ones((500, 17, 1)), n_jobs=2)


@pytest.mark.parametrize(
    ("progress", "terminal", "wait", "shown"),
    [
        (True, False, 60, True),
        (False, True, 0, False),
        ("auto", False, 0, False),
        ("auto", True, 60, False),
        ("auto", True, 0, True),
    ],
)
def test_progress_bar(progress, terminal, wait, shown, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setattr(progress_module, "_SECONDS_BEFORE_SHOWING", wait)
    rk.AttentionKernel()(np.ones((3, 2, 1)), progress=progress)
    captured = capsys.readouterr()
    assert ("%|" in captured.err, captured.out) == (shown, "")

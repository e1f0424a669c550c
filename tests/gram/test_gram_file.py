import errno
import io
import os
import shutil
import signal
import sys
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
from child_process import PATIENCE, python, started
from probes import subclass_with_offset, watched

import rfkernels as rk
from rfkernels._gram import batch as tiling
from rfkernels._gram import file as gram_file
from rfkernels._io.files import locked

X = rk.datasets.sphere_sequences(23, n_keys=3, d=4)
Y = rk.datasets.sphere_sequences(11, n_keys=5, d=4, seed=1)
SIDE, TILES = 5, 15  # five cuts of X, and their triangle


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiling, "_LONGEST_SIDE", SIDE)
    monkeypatch.setattr(tiling, "_LONGEST_THIN_SIDE", SIDE)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "gram.npy"


@pytest.fixture
def draft(tmp_path):
    return tmp_path / "gram.npy.partial"


def compute(kernel, *arguments, on_tile=None, **options):
    """Call the kernel on one thread, and count the tiles that it evaluates."""
    count = 0

    def counted(x, y):
        nonlocal count
        if len(x) == 1 and sys._getframe(3).f_code.co_name == "_unfinished":
            return  # One row of a finished tile, by which a draft is checked.
        if on_tile is not None:
            on_tile(count)
        count += 1

    try:
        return watched(kernel, on_block=counted)(*arguments, n_jobs=1, **options), count
    finally:
        del kernel.prepare


def interrupt(kernel, *arguments, after=4, **options):
    def stop(count):
        if count == after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        compute(kernel, *arguments, on_tile=stop, **options)
    return caught


def saved(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("data", [(X,), (X, Y), (X[:1],), (X[:0],), (X[:0], Y), (X, Y[:0])])
def test_the_file_is_what_numpy_would_save(path, data, dtype):
    kernel = rk.AttentionKernel()
    result = kernel(*data, dtype=dtype, out=str(path))
    expected = kernel(*data, dtype=dtype)
    assert path.read_bytes() == saved(expected)
    assert os.listdir(path.parent) == [path.name]
    assert isinstance(result, np.memmap)
    assert os.path.samefile(result.filename, path)
    assert not result.flags.writeable
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda: rk.BiasedAttentionKernel(np.eye(4)),
        rk.ExpAttentionKernel,
        rk.MLPKernel,
        lambda: rk.AttentionKernel().finite(8),
    ],
)
@pytest.mark.parametrize("data", [(X,), (X, X[:11])])
def test_an_interrupted_run_resumes_from_its_finished_tiles(path, draft, make, data):
    expected, all_tiles = compute(make(), *data, out=path.with_name("in one go.npy"))
    np.testing.assert_allclose(expected, make()(*data), rtol=1e-12, atol=1e-14)
    path.write_bytes(b"earlier")
    interrupt(make(), *data, out=path, after=4)
    interrupt(make(), *data, out=path, after=0)
    interrupt(make(), *data, out=path, after=2)
    assert path.read_bytes() == b"earlier"
    with pytest.raises(ValueError, match="pickle"):  # NumPy's word for "not an array"
        np.load(draft)

    _, tiles = compute(make(), *data, out=path)
    assert tiles == all_tiles - 6
    assert path.read_bytes() == saved(expected)
    assert not draft.exists()


def test_a_traceback_that_is_kept_as_in_a_notebook_does_not_hold_the_lock(path):
    caught = interrupt(rk.AttentionKernel(), X, out=path)
    assert compute(rk.AttentionKernel(), X, out=path)[1] == TILES - 4
    assert caught.tb is not None  # and with it the first run's memory map


def test_a_killed_writer_holds_off_others_until_it_dies_and_is_then_resumed(path, draft):
    source = f"""
        from rfkernels._gram import batch as tiling
        tiling._LONGEST_SIDE = {SIDE}
        from probes import watched
        left = iter(range(6))
        def stall(x, y):
            if next(left, None) is None:
                report(stalled=True)
                signal.pause()
        import signal
        kernel = watched(rk.AttentionKernel(), on_block=stall)
        kernel(rk.datasets.sphere_sequences(23, n_keys=3, d=4), n_jobs=1, out=sys.argv[1])
    """
    kernel = rk.AttentionKernel()
    with started(python(source, path)) as writer:
        assert "stalled" in writer.stdout.readline(), writer.stderr.read()
        before = draft.read_bytes()
        for data in (X, Y):
            with pytest.raises(OSError, match=r"Another run is writing.*gram\.npy"):
                kernel(data, out=path)
        assert draft.read_bytes() == before
        writer.kill()
        assert writer.wait(PATIENCE) == -signal.SIGKILL
    assert not path.exists()

    _, tiles = compute(kernel, X, out=path)
    assert tiles == TILES - 6
    assert path.read_bytes() == saved(kernel(X))


def test_a_second_thread_is_refused_too(path):
    refusals = []

    def second():
        try:
            rk.AttentionKernel()(Y, out=path)
        except OSError as error:
            refusals.append(error.errno)

    def start_second(count):
        if count == 3:
            thread = threading.Thread(target=second)
            thread.start()
            thread.join()

    compute(rk.AttentionKernel(), X, out=path, on_tile=start_second)
    assert refusals == [errno.EBUSY]
    assert path.read_bytes() == saved(rk.AttentionKernel()(X))


def test_a_writer_that_locks_a_removed_lock_file_does_not_pass_another(path, monkeypatch):
    """The lock file goes when its holder leaves, so a late writer may have opened a dead one."""
    import fcntl

    def let_one_finish_and_another_begin(*arguments):
        monkeypatch.setattr(fcntl, "flock", flock)
        rk.AttentionKernel()(X, out=path)
        another.enter_context(locked(path.with_name("gram.npy.partial"), wait=False))
        flock(*arguments)

    flock = fcntl.flock
    monkeypatch.setattr(fcntl, "flock", let_one_finish_and_another_begin)
    with ExitStack() as another, pytest.raises(OSError, match="Another run"):
        rk.AttentionKernel()(Y, out=path)
    assert path.read_bytes() == saved(rk.AttentionKernel()(X))


def test_a_draft_of_a_kernel_that_was_edited_since_starts_afresh(path):
    interrupt(subclass_with_offset(1.0), X, out=path)
    with pytest.warns(UserWarning, match="starts from the beginning"):
        result = subclass_with_offset(1.001)(X, out=path)
    np.testing.assert_array_equal(result, rk.AttentionKernel(offset=1.001)(X))


def nudged(array):
    array = array.copy()
    array.flat[array.size // 2] = np.nextafter(array.flat[array.size // 2], 9)
    return array


def regrouped(first):
    tokens = X.reshape(-1, 4)
    return [tokens[:first], tokens[first:8], *X[2:]]


RELU = rk.AttentionKernel
BIASED = rk.BiasedAttentionKernel


@pytest.mark.parametrize(
    ("begun", "then"),
    [
        pytest.param((RELU(), X), (RELU(), nudged(X)), id="one bit of X"),
        pytest.param((RELU(), X, Y), (RELU(), X, nudged(Y)), id="one bit of Y"),
        pytest.param((RELU(), regrouped(3)), (RELU(), regrouped(5)), id="lengths"),
        pytest.param((RELU(), X), (RELU(), X[:20]), id="fewer"),
        pytest.param((RELU(), X[:20]), (RELU(), X), id="more"),
        pytest.param((RELU(), X), (RELU(), X, X), id="symmetry"),
        pytest.param((RELU(), X), (RELU(offset=1 + 1e-15), X), id="offset"),
        pytest.param((RELU(), X), (RELU(query="mean"), X), id="query"),
        pytest.param((BIASED(0.0), X), (rk.ExpAttentionKernel(0.0), X), id="class"),
        pytest.param((BIASED(np.eye(5)), X), (BIASED(nudged(np.eye(5))), X), id="bias matrix"),
        pytest.param(
            (RELU().finite(8, seed=2**60), X), (RELU().finite(8, seed=2**60 + 1), X), id="seed"
        ),
        pytest.param((RELU().finite(8), X), (RELU(offset=2).finite(8), X), id="inner kernel"),
    ],
)
def test_other_data_or_parameters_start_afresh(path, begun, then):
    interrupt(*begun, out=path)
    expected, all_tiles = compute(*then, out=path.with_name("in one go.npy"))
    with pytest.warns(UserWarning, match="starts from the beginning"):
        _, tiles = compute(*then, out=path)
    assert tiles == all_tiles
    assert path.read_bytes() == saved(expected)


def test_the_same_numbers_in_another_form_resume(path):
    interrupt(BIASED(4, offset=np.float32(0.5)), X, out=path)
    assert compute(BIASED(4.0, offset=0.5), list(X), out=path)[1] == TILES - 4


def test_other_tiles_another_type_or_another_release_start_afresh(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tiling, "_LONGEST_SIDE", SIDE + 1)
        interrupt(RELU(), X, out=path)
    with pytest.warns(UserWarning, match="starts from the beginning"):
        interrupt(RELU(), X, out=path)
    with pytest.warns(UserWarning, match="starts from the beginning"):
        interrupt(RELU(), X, out=path, dtype=np.float32)
    monkeypatch.setattr(gram_file, "__version__", "99")
    with pytest.warns(UserWarning, match="starts from the beginning"):
        assert compute(RELU(), X, out=path, dtype=np.float32)[1] == TILES


@pytest.mark.parametrize("entry", [(1, 7), (7, 1)], ids=["tile", "mirror"])
def test_a_tile_that_never_reached_the_disk_is_computed_again(path, draft, entry):
    expected = RELU()(X)
    interrupt(RELU(), X, out=path, after=4)
    header = len(saved(expected)) - expected.nbytes
    np.memmap(draft, np.float64, "r+", header, expected.shape)[entry] = 0
    assert compute(RELU(), X, out=path)[1] == TILES - 3
    assert path.read_bytes() == saved(expected)


@pytest.mark.filterwarnings("ignore:.*starts from the beginning")
@pytest.mark.parametrize("kept", [0, 1, 200, -140, -100, -1])
def test_a_truncated_draft_does_no_harm(path, draft, kept):
    interrupt(RELU(), X, out=path, after=9)
    draft.write_bytes(draft.read_bytes()[:kept])
    RELU()(X, out=path)
    assert path.read_bytes() == saved(RELU()(X))


def test_a_run_resumes_if_only_the_columns_have_a_small_vocabulary(path, monkeypatch, rng):
    kernel, repeating = rk.AttentionKernel(query="all"), X[0][rng.integers(4, size=(20, 12))]
    with monkeypatch.context() as patch:
        patch.setattr(gram_file, "publish", None)
        with pytest.raises(TypeError, match="not callable"):
            kernel(X, repeating, out=path)
    np.testing.assert_allclose(kernel(X, repeating, out=path), kernel(X, repeating))


def test_a_stop_at_the_last_moment_loses_nothing(path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", stop)
        with pytest.raises(KeyboardInterrupt):
            RELU()(X, out=path)
    assert not path.exists()
    assert compute(RELU(), X, out=path)[1] == 0
    assert path.read_bytes() == saved(RELU()(X))


def test_a_run_that_achieved_nothing_leaves_nothing(path):
    interrupt(RELU(), X, out=path, after=0)
    assert os.listdir(path.parent) == []


@pytest.mark.parametrize(
    ("kernel", "options"),
    [(RELU(weight_variance=0), {}), (RELU(), {"n_jobs": 0}), (RELU(), {"progress": "yes"})],
)
def test_a_refused_call_leaves_an_earlier_draft_alone(path, draft, kernel, options):
    interrupt(RELU(), X, out=path)
    before = draft.read_bytes()
    with pytest.raises(ValueError, match="must be"):
        kernel(Y, out=path, **options)
    assert draft.read_bytes() == before


def test_free_space_is_checked_first_and_counts_the_draft(path, monkeypatch):
    def leave_free(n_bytes):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=n_bytes))

    leave_free(23 * 23 * 8 - 1)
    with pytest.raises(OSError, match=r"23 x 23 matrix needs 4\.23 kB.*float32") as caught:
        RELU()(X, out=path)
    assert caught.value.errno == errno.ENOSPC
    assert os.listdir(path.parent) == []

    leave_free(23 * 23 * 8)
    interrupt(RELU(), X, out=path)
    leave_free(0)
    assert compute(RELU(), X, out=path)[1] == TILES - 4


def test_a_matrix_too_large_for_any_disk_is_refused_at_once(path):
    with pytest.raises(OSError, match="5,000,000 x 5,000,000 matrix needs 200 TB"):
        rk.MLPKernel()(np.ones((5_000_000, 1, 1)), out=path)

"""Real signals. The jobs are endless, so that one which ignores Ctrl-C fails by hanging."""

import signal

import numpy as np
import pytest
from child_process import COMMAND, PATIENCE, python, reported, started, wait_until

pytestmark = pytest.mark.slow


def test_ctrl_c_stops_even_a_single_endless_entry_and_leaves_the_process_usable(tmp_path):
    source = """
        import gc, signal, threading, traceback
        from entry_points import *

        long = np.random.default_rng(0).normal(size=(2, 1_000_000, 1)) / 10
        cases = [
            (rk.AttentionKernel(), long),
            (rk.BiasedAttentionKernel(), long),
            (rk.ExpAttentionKernel(), long),
            (rk.AttentionKernel(query="all"), long[:, :200_000]),
            (rk.ExpAttentionKernel(query="all"), long[:, :1000]),
            (rk.AttentionKernel(query="all").finite(100), long[:, :200_000]),
        ]
        kernels = [kernel for kernel, _ in cases]
        expected, before = [kernel(X) for kernel in kernels], blas_threads()
        jobs = [partial(kernel, data, n_jobs=n) for kernel, data in cases for n in (1, 2)]
        jobs += [partial(kernels[0].diag, long), partial(kernels[0], long, out="gram.npy")]
        for solver in ("direct", "cg", "nystrom"):
            jobs.append(partial(rk.KernelRidge(solver=solver, alpha=1.0).fit, long, [0, 1]))

        def is_evaluating(frame):
            names = {each.f_code.co_name for each, _ in traceback.walk_stack(frame)}
            return names & {"block", "diagonal", "apply"}

        def press_ctrl_c_once_work_has_begun():
            while not any(map(is_evaluating, sys._current_frames().values())):
                threading.Event().wait(0.01)
            threading.Event().wait(0.05)
            os.kill(os.getpid(), signal.SIGINT)

        stopped = 0
        for job in jobs:
            gc.collect()  # Python drops a Ctrl-C that lands in the finaliser of an earlier thread.
            finger = threading.Thread(target=press_ctrl_c_once_work_has_begun)
            finger.start()
            try:
                job()
            except KeyboardInterrupt:
                finger.join()
                stopped += threading.active_count() == 1 and blas_threads() == before
        same = [np.array_equal(kernel(X), K) for kernel, K in zip(kernels, expected)]
        report(not_stopped=len(jobs) - stopped, usable=all(same), files=os.listdir())
    """
    outcome = reported(python(source), cwd=tmp_path, OMP_NUM_THREADS=2)
    assert outcome == {"not_stopped": 0, "usable": True, "files": []}


def test_ctrl_c_at_the_command_line_leaves_a_draft_and_the_earlier_output(tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(1000, 2000, 1)))
    output, draft = tmp_path / "gram.npy", tmp_path / "gram.npy.partial"
    output.write_bytes(b"earlier")

    def has_finished_tiles():
        return draft.exists() and np.count_nonzero(np.fromfile(draft, count=1000)) > 20

    with started([*COMMAND, "gram", "x.npy", "-o", output, "-q"], cwd=tmp_path) as process:
        wait_until(has_finished_tiles, process)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=PATIENCE) == ("", "rfkernels: interrupted\n")
        assert process.returncode == 130
    assert output.read_bytes() == b"earlier"
    assert has_finished_tiles()
    with pytest.raises(ValueError, match="pickle"):  # NumPy's word for "not an array"
        np.load(draft)

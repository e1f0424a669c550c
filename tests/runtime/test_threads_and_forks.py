"""Every entry point under callers' threads, forks and limits on cores, in real processes."""

import os
import shutil
import sys

import pytest
from child_process import python, reported

from rfkernels._runtime.limits import cpu_quotas

CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
UNLIMITED = {"OMP_NUM_THREADS": None, "OPENBLAS_NUM_THREADS": None, "MKL_NUM_THREADS": None}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(min([len(CORES), *cpu_quotas()]) < 2, reason="needs two cores"),
]


def test_four_threads_make_the_first_calls_at_once():
    source = """
        from concurrent.futures import ThreadPoolExecutor
        import scipy.linalg
        from entry_points import *
        use_small_tiles()
        before = blas_threads()
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(run_jobs, [0, 0, 6, 10]))
        after, expected = blas_threads(), run_jobs()
        report(differing=[differing(each, expected) for each in results], blas=[before, after])
    """
    outcome = reported(python(source), **UNLIMITED)
    assert outcome["differing"] == [[]] * 4
    before, after = outcome["blas"]
    assert after == before != [1]


def test_a_pool_forks_after_a_first_call_and_during_another():
    source = """
        import multiprocessing, threading
        from probes import watched
        from entry_points import *
        use_small_tiles()
        expected, before = run_jobs(), blas_threads()

        def in_child(_):
            return [differing(run_jobs(), expected), blas_threads() == before]

        def fork():
            with multiprocessing.get_context("fork").Pool(2) as pool:
                return pool.map(in_child, range(2))

        def stall(x, y):
            inside.set()
            forked.wait()

        after = fork()
        inside, forked = threading.Event(), threading.Event()
        other = threading.Thread(target=watched(rk.AttentionKernel(), on_block=stall), args=[X])
        other.start()
        inside.wait()
        held, during = blas_threads(), fork()
        forked.set()
        other.join()
        report(after=after, during=during, held=held, restored=blas_threads() == before)
    """
    fine = [[[], True]] * 2
    outcome = reported(python(source), **UNLIMITED)
    assert outcome == {"after": fine, "during": fine, "held": [1], "restored": True}


COUNT_THREADS = """
    import threading
    from entry_points import *
    use_small_tiles()
    started, start = [], threading.Thread.start
    threading.Thread.start = lambda thread: started.append(start(thread))

    def threads_started(job):
        started.clear()
        job()
        return len(started)
"""


@pytest.mark.parametrize(
    ("prefix", "variables"),
    [(["taskset", "-c", *CORES[:1]], {}), ([], {"OMP_NUM_THREADS": 1})],
    ids=["taskset", "OMP_NUM_THREADS"],
)
def test_one_allowed_core_means_no_threads(prefix, variables):
    if prefix and not shutil.which("taskset"):
        pytest.skip("needs taskset")
    source = """
    report(
        threaded=[name for name, job in JOBS.items() if threads_started(job)],
        when_asked=threads_started(lambda: rk.AttentionKernel()(X, n_jobs=2)),
        blas=blas_threads(),
    )
    """
    outcome = reported([*prefix, *python(COUNT_THREADS + source)], **UNLIMITED | variables)
    assert outcome == {"threaded": [], "when_asked": 0 if prefix else 2, "blas": [1]}


def test_a_parallel_grid_search_shares_the_cores_out():
    source = """
    import joblib
    from sklearn.model_selection import GridSearchCV

    def threads(model, X, y):
        from rfkernels._runtime.threads import thread_count
        return thread_count(model.n_jobs)

    def search(n_jobs):
        model, grid = rk.KernelRidge(rk.AttentionKernel()), {"kernel__offset": [0.5, 1.0]}
        scoring = {"r2": "r2", "threads": threads}
        found = GridSearchCV(model, grid, scoring=scoring, refit="r2", cv=2, n_jobs=n_jobs)
        results = found.fit(X, y).cv_results_
        return {name: results[f"mean_test_{name}"].tolist() for name in scoring}

    import scipy.linalg
    before = blas_threads()
    report(
        alone=search(1),
        shared=search(2),
        half=joblib.cpu_count() // 2,
        default=threads_started(JOBS["attention"]),
        restored=blas_threads() == before,
    )
    """
    outcome = reported(python(COUNT_THREADS + source), **UNLIMITED)
    assert outcome["default"] > 1
    assert outcome["alone"]["threads"][0] > outcome["half"]
    assert outcome["shared"]["threads"] == [outcome["half"]] * 2
    assert outcome["shared"]["r2"] == pytest.approx(outcome["alone"]["r2"], abs=1e-9)
    assert outcome["restored"]


@pytest.mark.parametrize("import_first", [True, False])
@pytest.mark.parametrize("own_limit", [None, 1])
def test_a_local_cluster_leaves_the_thread_count_as_it_was(own_limit, import_first):
    pytest.importorskip("distributed")
    source = f"""if True:
        import json, os
        {"import rfkernels" if import_first else ""}
        from distributed import LocalCluster
        quiet = dict(dashboard=False, dashboard_address="127.0.0.1:0")
        local = dict(host="127.0.0.1", dashboard_address=None, scheduler_kwargs=quiet)
        LocalCluster(n_workers=1, **local).close()
        from rfkernels._runtime.threads import thread_count
        print(json.dumps([os.environ["OMP_NUM_THREADS"], thread_count(None)]))
    """
    outcome = reported([sys.executable, "-c", source], **UNLIMITED | {"OMP_NUM_THREADS": own_limit})
    assert outcome == ["1", own_limit or min([len(CORES), *cpu_quotas()])]

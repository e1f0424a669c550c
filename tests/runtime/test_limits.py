"""Thread counts and free memory follow the limits that the process runs under."""

import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
from child_process import python, reported
from threadpoolctl import threadpool_limits

import rfkernels as rk
from rfkernels._runtime import limits, memory, threads


@pytest.fixture
def control_groups(tmp_path, monkeypatch):
    """Make up the files through which Linux tells a process its limits."""
    monkeypatch.setattr(limits, "_ROOT", tmp_path)
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.setattr(memory, "_free_bytes", lambda: 10**9)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def forget():
        threads._cpu_quotas.cache_clear()
        limits._groups.cache_clear()

    def make(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        forget()

    yield make
    forget()


CONTAINER = {
    "membership": "0::/\n",
    "cpu.max": "250000 100000\n",
    "memory.max": "5000\n",
    "memory.stat": "anon 400\nfile 3600\nshmem 600\n",
}
BATCH_JOB = {
    "membership": "0::/slurm/job/step\n",
    "slurm/job/cpu.max": "300000 100000\n",
    "slurm/job/memory.max": "5000\n",
    "slurm/job/memory.stat": "anon 1000\nfile 3000\n",
    "slurm/job/step/cpu.max": "max 100000\n",
    "slurm/job/step/memory.max": "max\n",
    "slurm/other/memory.max": "1\n",
}
VERSION_1 = {
    "membership": "5:memory:/job\n4:cpu,cpuacct:/job\n1:name=systemd:/other\n",
    "cpu/cpu.cfs_quota_us": "-1\n",
    "cpu/cpu.cfs_period_us": "100000\n",
    "cpu/job/cpu.cfs_quota_us": "300000\n",
    "cpu/job/cpu.cfs_period_us": "100000\n",
    "memory/job/memory.limit_in_bytes": "5000\n",
    "memory/job/memory.stat": "total_cache 3600\ntotal_rss 400\ntotal_shmem 600\n",
}


@pytest.mark.parametrize("files", [CONTAINER, BATCH_JOB, VERSION_1])
def test_control_groups_are_obeyed(control_groups, files):
    control_groups(files)
    assert threads.thread_count(None) == 3
    assert threads.thread_count(-1) == threads.thread_count(256) == 16
    assert memory.available_bytes() == 4000


def test_without_control_groups_the_machine_is_the_limit(control_groups):
    control_groups({})
    assert threads.thread_count(None) == 16
    assert memory.available_bytes() == 10**9


@pytest.mark.parametrize(
    ("value", "count"), [("2", 2), ("2,1", 2), ("99", 3), ("0", 3), ("", 3), ("many", 3), ("²", 3)]
)
def test_the_least_limit_wins(control_groups, monkeypatch, value, count):
    control_groups(CONTAINER)
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert threads.thread_count(None) == count
    assert threads.thread_count(5) == 5


class FakeBlas:
    """A library whose limit is kept in `state`: for the process, or for each thread."""

    def __init__(self, state):
        self.state = state

    @property
    def num_threads(self):
        return getattr(self.state, "limit", 8)

    def set_num_threads(self, count):
        self.state.limit = count


@pytest.fixture(params=[SimpleNamespace, threading.local], ids=["process", "thread"])
def blas(request, monkeypatch):
    library = FakeBlas(request.param())
    monkeypatch.setattr(threads, "_libraries", lambda: [library])
    monkeypatch.setattr(threads, "_guard", threads._Guard())
    return library


def test_blas_is_limited_in_every_thread_of_a_pool(blas):
    seen = []
    threads.run_tasks(lambda _: seen.append(blas.num_threads), range(4), n_threads=2)
    assert seen == [1] * 4
    assert blas.num_threads == 8


def test_the_first_user_of_the_guard_may_leave_before_the_second(blas):
    mine, theirs = ExitStack(), ExitStack()
    with ThreadPoolExecutor(1) as other:

        def counts():
            return blas.num_threads, other.submit(lambda: blas.num_threads).result()

        mine.enter_context(threads.single_threaded_blas())
        other.submit(theirs.enter_context, threads.single_threaded_blas()).result()
        both = counts()
        mine.close()
        _, second_alone = counts()
        other.submit(theirs.close).result()
        assert (both, second_alone, counts()) == ((1, 1), 1, (8, 8))


def test_no_more_threads_call_blas_than_it_was_built_for(blas, monkeypatch):
    monkeypatch.setattr(threads, "_most_callers", lambda: 3)
    inside, most, full = [], [], threading.Barrier(3, timeout=60)

    def work(_):
        inside.append(None)
        threads.run_tasks(lambda _: full.wait(), [0], n_threads=1)  # A task may run tasks itself.
        most.append(len(inside))
        inside.pop()

    with ThreadPoolExecutor(2) as callers:
        list(callers.map(lambda _: threads.run_tasks(work, range(6), n_threads=6), range(2)))
    assert (len(most), max(most)) == (12, 3)


def test_the_limit_on_callers_is_read_from_openblas():
    libraries = [each for each in threads._libraries() if each.internal_api == "openblas"]
    if not libraries:
        pytest.skip("needs OpenBLAS")
    assert threads._ALWAYS_ALLOWED < threads._most_callers() < threads._UNLIMITED


def test_a_caller_s_own_limit_does_not_disable_the_guard_in_other_threads():
    def counts():
        return {library.num_threads for library in threads._libraries()}

    def guarded():
        with threads.single_threaded_blas():
            return counts()

    before = counts()
    with threadpool_limits(2), ThreadPoolExecutor(1) as other:
        limited = counts()
        assert other.submit(guarded).result() == {1}
        assert counts() == limited
    assert counts() == before


@pytest.mark.parametrize(("name", "usage"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_ulimit_is_obeyed(name, usage):
    source = f"""
        import psutil, resource
        X = np.ones((20_000, 1))
        rk.MLPKernel()(X[:2])
        limit = psutil.Process().memory_info().{usage} + 10**9
        resource.setrlimit(resource.{name}, (limit, limit))
        try:
            rk.MLPKernel()(X)
        except MemoryError as error:
            report(message=str(error))
    """
    assert re.search(r"needs 3\.2 GB .* only (1 GB|9.. MB)", reported(python(source))["message"])


@pytest.mark.parametrize(
    "call",
    [
        lambda X, **jobs: rk.convergence(rk.AttentionKernel(), X, [4, 16], **jobs).errors,
        lambda X, **jobs: rk.empirical_spectrum(rk.AttentionKernel(), X, **jobs),
    ],
    ids=["convergence", "spectrum"],
)
def test_n_jobs_decides_whether_a_study_starts_threads(call, monkeypatch):
    X, started, start = rk.datasets.sphere_sequences(300, 8, 3), [], threading.Thread.start
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1}, raising=False)
    monkeypatch.setattr(threads, "_cpu_quotas", list)
    monkeypatch.setattr(threading.Thread, "start", lambda each: started.append(start(each)))
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    alone = call(X, n_jobs=1)
    assert not started
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    np.testing.assert_allclose(call(X, n_jobs=2), alone, atol=1e-12)
    assert started
    with pytest.raises(rk.exceptions.ParameterError, match="n_jobs"):
        call(X, n_jobs=0)

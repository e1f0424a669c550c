"""Fits and lazy arrays on a real cluster: two worker processes on the loopback interface."""

import os
import pickle
import signal
import threading
from contextlib import suppress
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
from child_process import PATIENCE, wait_until
from probes import Spy, bound
from sklearn.base import clone

import rfkernels as rk
from rfkernels._gram import cluster
from rfkernels._gram.cluster import ClusterOperator
from rfkernels._solvers import nystrom

distributed = pytest.importorskip("distributed")
config = pytest.importorskip("dask.config")

X = rk.datasets.sphere_sequences(150, n_keys=3, d=4)
RAGGED = [x[: 2 + i % 3] for i, x in enumerate(X)]
y = X[:, 1:, 0].mean(axis=1) ** 2 + X[:, 0, 1]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            # Without a dashboard the scheduler still serves health checks, by default on 8787.
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=tmp_path_factory.mktemp("workers"),
            silence_logs=50,
        ) as local,
        distributed.Client(local, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(autouse=True)
def _send_everything_to_the_workers(monkeypatch):
    monkeypatch.setattr(cluster, "_ENTRIES_NOT_WORTH_SENDING", 0)
    monkeypatch.setattr(nystrom, "_FACTOR_ENTRIES", 0)  # so that most rows are streamed


def operator_of(client, kernel, data):
    return ClusterOperator(client, bound(kernel, data))


def kernel_that_calls(on_block):
    class Calling(rk.AttentionKernel):
        def prepare(self, *arguments):
            return Spy(super().prepare(*arguments), on_block)

    return Calling()


def close(result, expected, tolerance=1e-12):
    assert result.shape == expected.shape
    np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance)


def held(client, stem=""):
    return [str(key) for keys in client.has_what().values() for key in keys if stem in str(key)]


@pytest.mark.parametrize(
    ("kernel", "data"),
    [
        (rk.BiasedAttentionKernel(2.0), RAGGED),
        (rk.AttentionKernel().finite(8), X),
        (rk.MLPKernel(), X[:3]),
    ],
    ids=["ragged", "finite", "fewer sequences than chunks"],
)
def test_the_operator_is_the_gram_matrix(client, kernel, data, rng):
    K, n = kernel(data), len(data)
    rows = np.sort(rng.permutation(n)[: 2 * n // 3])
    columns, vectors = rng.permutation(n)[:9], rng.normal(size=(n, 2))
    with operator_of(client, kernel, data) as operator:
        stored = operator.store()
        for matrix in (operator, stored):
            assert len(matrix) == n
            close(matrix.diagonal(), K.diagonal())
            close(matrix.block(rows, columns), K[np.ix_(rows, columns)])
        close(stored.product(vectors), K @ vectors)
        total = operator.sum_over_rows(lambda block, data: block.T @ data, rows, columns, vectors)
        close(total, K[np.ix_(rows, columns)].T @ vectors[rows])
        assert total.flags.writeable


def test_a_small_block_is_evaluated_in_place(client, monkeypatch):
    monkeypatch.setattr(cluster, "_ENTRIES_NOT_WORTH_SENDING", 6)
    kernel, rows, columns = rk.AttentionKernel(), np.array([1, 70, 149]), np.array([9, 2])
    with operator_of(client, kernel, X) as operator:
        monkeypatch.setattr(cluster, "_submit", None)
        close(operator.block(rows, columns), kernel(X[rows], X[columns]))


def test_one_triangle_is_evaluated_once_kept_on_the_workers_and_then_freed(client):
    def stores_run(dask_worker):
        log = dask_worker.state.log
        return [
            e[0]
            for e in log
            if e[1:3] == ("executing", "memory") and "rfkernels-store" in str(e[0])
        ]

    wait_until(lambda: not held(client))
    with operator_of(client, rk.AttentionKernel(), X) as operator:
        stored = operator.store()
        blocks = set(held(client, "rfkernels-store"))
        assert len(blocks) == 8 * 9 // 2
        for _ in range(3):
            stored.product(np.ones((len(X), 1)))
        runs = [key for keys in client.run(stores_run).values() for key in keys if key in blocks]
        assert sorted(runs) == sorted(blocks)
    wait_until(lambda: not held(client))


SOLVERS = [{"solver": "cg", "tol": 1e-11, "rank": 100}, {"solver": "nystrom", "rank": 15}]


@pytest.mark.parametrize("options", SOLVERS, ids=["cg", "nystrom"])
def test_a_fit_matches_the_local_one_and_outlives_the_cluster(client, options, rng, tmp_path):
    options = options | {"alphas": [0.1, 1.0]}
    targets, weights = np.column_stack([y, y**2]), rng.uniform(size=len(y))
    local = rk.KernelRidge(**options).fit(RAGGED, targets, weights)
    model = rk.KernelRidge(client=client, **options).fit(RAGGED, targets, weights)
    wait_until(lambda: not held(client))
    np.testing.assert_array_equal(model.alpha_, local.alpha_)
    close(model.predict(X), local.predict(X), 1e-9)
    model.save(tmp_path / "model.npz")
    close(rk.load(tmp_path / "model.npz").predict(X), model.predict(X), 0)


def test_a_model_with_a_client_can_be_cloned_and_pickled(client):
    model = clone(rk.KernelRidge(alpha=0.1, client=client, **SOLVERS[1]))
    assert model.client is client
    close(pickle.loads(pickle.dumps(model.fit(X, y))).predict(X), model.predict(X), 0)


def test_a_client_that_a_pickle_dropped_is_missed_aloud(client):
    model = pickle.loads(pickle.dumps(rk.KernelRidge(alpha=0.1, client=client, **SOLVERS[1])))
    for each in (model, clone(model), pickle.loads(pickle.dumps(model))):
        with pytest.warns(UserWarning, match="client stayed behind.*fitted locally"):
            each.fit(X, y)
    model.set_params(client=None).fit(X, y)


def test_no_task_holds_more_than_its_share_of_a_worker_s_memory(client, monkeypatch):
    held_at_once, submit = [], cluster._submit

    def watched(client, function, calls, **options):
        held_at_once.extend(len(call[-1]) for call in calls if isinstance(call[-1], list))
        return submit(client, function, calls, **options)

    room = min(each["memory_limit"] for each in client.scheduler_info()["workers"].values())
    monkeypatch.setattr(cluster, "_TASK_SHARE", 8 * 230 / room)  # One block of 15 x 15.
    monkeypatch.setattr(cluster, "_submit", watched)
    with operator_of(client, rk.AttentionKernel(), X) as operator:
        close(operator.store().product(y[:, None]), rk.AttentionKernel()(X) @ y[:, None])
    assert held_at_once == [1] * (10 * 11 // 2)


def test_overlapping_submissions_leave_dask_s_settings_alone():
    second_inside, first_done = threading.Event(), threading.Event()

    def overlap(*_, **__):
        if threading.current_thread() is second:
            second_inside.set()
            first_done.wait(PATIENCE)
        else:
            second.start()
            second_inside.wait(0.2)
        return []

    arguments = SimpleNamespace(map=overlap), len, [((),)]
    second, before = (
        threading.Thread(target=cluster._submit, args=arguments),
        deepcopy(config.config),
    )
    cluster._submit(*arguments)
    first_done.set()
    second.join()
    assert config.config == before


def test_an_error_on_a_worker_reaches_the_caller(client):
    def fail(x, y):
        raise ValueError(f"in process {os.getpid()}")

    with pytest.raises(ValueError, match="in process") as caught:
        rk.KernelRidge(kernel_that_calls(fail), solver="cg", client=client).fit(X, y)
    assert str(caught.value) != f"in process {os.getpid()}"
    wait_until(lambda: not held(client))


def test_an_address_is_not_a_client():
    with pytest.raises(ValueError, match="client must be"):
        rk.KernelRidge(solver="cg", client="scheduler").fit(X, y)


def fatal_kernel(fuse):
    """A kernel that kills the first worker to evaluate a block while the file `fuse` exists."""
    parent = os.getpid()

    def die(x, y):
        if os.getpid() != parent:
            with suppress(FileNotFoundError):
                os.unlink(fuse)
                os.kill(os.getpid(), signal.SIGKILL)

    return kernel_that_calls(die)


@pytest.fixture
def fuse(client, tmp_path):
    """The fuse of `fatal_kernel`. Afterwards, checks that a worker really was replaced."""
    before = set(client.nthreads())
    yield tmp_path / "fuse"
    client.wait_for_workers(2, timeout=PATIENCE)
    assert len(before - set(client.nthreads())) == 1


def on_call(monkeypatch, owner, name, number, action):
    """Run `action` just before the given call of a method."""
    method, calls = getattr(owner, name), []

    def counted(*arguments):
        calls.append(None)
        if len(calls) == number:
            action()
        return method(*arguments)

    monkeypatch.setattr(owner, name, counted)


def test_cg_survives_losing_a_worker_with_its_blocks(client, fuse, monkeypatch):
    def kill_the_fullest_worker():
        keys = client.has_what()
        os.kill(client.run(os.getpid)[max(keys, key=lambda w: len(keys[w]))], signal.SIGKILL)

    model = rk.KernelRidge(alpha=0.1, client=client, **SOLVERS[0])
    expected = model.fit(X, y).dual_coef_
    on_call(monkeypatch, cluster._StoredBlocks, "product", 3, kill_the_fullest_worker)
    np.testing.assert_array_equal(model.fit(X, y).dual_coef_, expected)


def test_nystrom_survives_a_worker_killed_inside_a_task(client, fuse, monkeypatch):
    model = rk.KernelRidge(fatal_kernel(fuse), alpha=0.1, client=client, **SOLVERS[1])
    expected = model.fit(X, y).dual_coef_
    on_call(monkeypatch, ClusterOperator, "sum_over_rows", 1, fuse.touch)
    np.testing.assert_array_equal(model.fit(X, y).dual_coef_, expected)


def test_a_lazy_array_runs_there_too(client):
    K = rk.distributed.gram(rk.AttentionKernel(), RAGGED, chunks=60)
    close(client.compute(K).result(), rk.AttentionKernel()(RAGGED))

import errno
import io
import json
import os
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import ridge_twin as twin
from model_archive import contents, write
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from sklearn.exceptions import NotFittedError

import rfkernels as rk
from rfkernels._runtime import memory

VERSION_1 = Path(__file__).parent / "version-1"
KERNEL = rk.AttentionKernel()
KERNELS = [
    None,
    rk.AttentionKernel(offset=0.3, query="all"),
    rk.BiasedAttentionKernel(np.arange(9).reshape(3, 3) / 7, weight_variance=np.float32(0.3)),
    rk.ExpAttentionKernel(-0.5, query="mean"),
    rk.MLPKernel(),
    rk.BiasedAttentionKernel(np.eye(4)).finite(30, seed=2**63 + 1, head_dim=2),
    rk.MLPKernel().finite(np.int64(8)),
    "precomputed",
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.npz"


@pytest.fixture
def saved(path):
    """A small model whose file has every optional part."""
    X, y = twin.sample(12)
    kernel = rk.BiasedAttentionKernel(np.eye(3)).finite(2)
    model = rk.KernelRidgeClassifier(kernel, alphas=[0.1, 1]).fit(X, np.arange(len(y)) % 3)
    model.save(path)
    return model, X


def refusal(path, message=None):
    with pytest.raises(ValueError, match=message) as caught:
        rk.load(path)
    assert str(caught.value).startswith(f"Cannot load {path}: ")
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("solver", ["direct", "cg", "nystrom"])
@pytest.mark.parametrize("kernel", KERNELS, ids=repr)
def test_a_loaded_model_is_the_saved_one(path, kernel, solver):
    X, y = twin.sample(30, 2)
    weights = twin.uneven_weights(20) * (np.arange(20) != 3)
    train, new = (KERNEL(X[:20]), KERNEL(X, X[:20])) if kernel == "precomputed" else (X[:20], X)
    model = rk.KernelRidge(kernel, solver=solver, rank=9).fit(train, y[:20], weights)
    model.save(path)
    loaded = rk.load(path)

    assert_array_equal(loaded.predict(new), model.predict(new))
    assert vars(loaded).keys() == vars(model).keys() - {"candidates_"}
    for name in vars(loaded).keys() - {"kernel", "kernel_", "_fitted"}:
        assert_equal(getattr(loaded, name), getattr(model, name))
    if solver == "direct":
        assert loaded.log_marginal_likelihood() == model.log_marginal_likelihood()
        if kernel != "precomputed":
            assert_array_equal(loaded.predict(new, True), model.predict(new, True))
    assert_array_equal(loaded.fit(train, y[:20], weights).predict(new), model.predict(new))


@pytest.mark.parametrize(
    "classes",
    [["é", "bb"], np.array(["x", "y", "z"], object), [True, False], [3, -1, 7], [1.0, 2.0]],
)
def test_a_classifier_on_ragged_input_keeps_its_labels(path, rng, classes):
    X = [rng.standard_normal((length, 3)) for length in (2, 3, 5, 2, 4, 6)]
    model = rk.KernelRidgeClassifier().fit(X, np.resize(classes, 6))
    model.save(path)
    assert rk.load(path).predict(X).tolist() == model.predict(X).tolist()


def test_the_file_is_written_where_asked_and_holds_no_local_settings(tmp_path):
    X, y = twin.sample(10)
    model = rk.KernelRidge(cache_dir=tmp_path / "cache", random_state=np.random.RandomState(1))
    model.set_params(n_jobs=2).fit(X, y).save(tmp_path / "model")
    assert sorted(os.listdir(tmp_path)) == ["cache", "model"]
    loaded = rk.load(tmp_path / "model")
    assert loaded.cache_dir is loaded.n_jobs is loaded.random_state is None


@pytest.mark.parametrize("name", ["direct", "cg", "nystrom", "primal"])
def test_version_1_files_load_for_good(name):
    """These files and their expected values are never to be written again."""
    expected = json.loads((VERSION_1 / "expected.json").read_text())
    model = rk.load(VERSION_1 / f"{name}.npz")
    assert model.solver_ == name
    for method, values in expected[name].items():
        if method == "std":
            result = model.predict(expected["X"], return_std=True)[1]
        else:
            result = getattr(model, method)(expected["X"])
        assert_allclose(result, values, rtol=1e-9)


def test_what_cannot_be_saved_is_refused_and_the_earlier_file_survives(path, saved, monkeypatch):
    class Subclass(rk.KernelRidge):
        pass

    model, X = saved
    before, y = path.read_bytes(), X[:, 1, 0]
    with pytest.raises(NotFittedError):
        rk.KernelRidge().save(path)
    with pytest.raises(ValueError, match="built-in kernels"):
        rk.KernelRidge(twin.CountingKernel()).fit(X, y).save(path)
    with pytest.raises(ValueError, match="Subclass"):
        Subclass().fit(X, y).save(path)

    def fill_the_disk(file, array, **options):
        file.write(b"part of an array")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(np.lib.format, "write_array", fill_the_disk)
    with pytest.raises(OSError, match=r"No space left.*model\.npz"):
        model.save(path)
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == [path.name]


def test_foreign_files(path):
    with pytest.raises(FileNotFoundError):
        rk.load(path)
    refusal(path.parent, "not a regular file")
    for content in (b"", b"label text\n", b"\x80\x04N."):
        path.write_bytes(content)
        refusal(path, "not a NumPy array file")
    np.savez(path, tokens=np.ones((2, 2)))
    refusal(path, "not an rfkernels model file")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "text")
    refusal(path, "not a NumPy array")


def test_nothing_is_unpickled(path, saved, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    header, arrays = contents(path)
    write(path, header, arrays | {"classes": np.array([Trap()] * 3)})
    refusal(path, "type object")
    assert not (tmp_path / "sprung").exists()


def test_a_newer_format(path, saved):
    header, arrays = contents(path)
    write(path, header | {"version": 4}, arrays)
    refusal(path, "format version 4.*Upgrade")


def test_sizes_past_the_limits_are_refused_before_memory_is_taken(path, saved, monkeypatch):
    header, arrays = contents(path)
    tracemalloc.start()
    try:
        for name in ("width", "head_dim"):
            exact, finite = header["kernel"]["postfix"]
            kernel = {"postfix": [exact, finite | {"params": finite["params"] | {name: 10**12}}]}
            write(path, header | {"kernel": kernel}, arrays)
            refusal(path, f"{name} of at most")
        write(path, header | {"note": "x" * 2**20}, arrays)
        refusal(path, "header is longer")
        write(path, header, arrays | {f"a{i}": 0 for i in range(1024)})
        refusal(path, "limit is 1,024")
        np.savez_compressed(path, **arrays)
        refusal(path, "compressed")

        member = io.BytesIO()
        declared = {"descr": "<f8", "fortran_order": False, "shape": (10**9,)}
        np.lib.format.write_array_header_1_0(member, declared)
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("tokens.npy", member.getvalue())
        refusal(path, "takes 8,000,000,000 bytes and there are 0")
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("tokens.npy", member.getvalue())
            archive.filelist[0].file_size = archive.filelist[0].compress_size = 10**9
        refusal(path, "declares more data")
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()

    monkeypatch.setattr(memory, "available_bytes", lambda: 10**6)
    write(path, header, arrays | {"tokens": np.ones((20_000, 3))})
    with pytest.raises(MemoryError, match=r"Loading .*model\.npz needs 1\.4\d MB"):
        rk.load(path)
    write(path, header, arrays | {"weights": np.ones(1000), "alpha": np.ones(1000)})
    with pytest.raises(MemoryError, match="coefficients needs 8 MB"):
        rk.load(path)


def test_damaged_bytes_give_one_line_or_the_very_same_model(path, saved, rng):
    model, X = saved
    original, expected = path.read_bytes(), model.decision_function(X)
    index_start, refused = original.index(b"PK\x01\x02"), 0
    trials = int(os.environ.get("FUZZ_TRIALS", 200))
    for trial in range(trials):
        damaged = bytearray(original)
        # Checksums guard the arrays, so half of the damage goes to the index, which has none.
        at = rng.integers(index_start * (trial % 2), len(damaged))
        match rng.integers(4):
            case 0:
                del damaged[at:]
            case 1:
                del damaged[at : at + rng.integers(1, 50)]
            case 2:
                damaged[at : at + 4] = rng.bytes(4)
            case 3:
                damaged[at] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        try:
            loaded = rk.load(path)
        except ValueError:
            refusal(path)
            refused += 1
        else:
            assert_array_equal(loaded.decision_function(X), expected)
            assert loaded.loo_error_ == model.loo_error_
    assert trials / 2 < refused < trials


def test_every_array_is_checked(path, saved):
    header, arrays = contents(path)
    for name, array in arrays.items():
        write(path, header, {key: value for key, value in arrays.items() if key != name})
        refusal(path, "arrays that its header lists")
        if name.startswith("params."):  # Settings for the next fit, which checks them.
            continue
        wrong = [array[np.newaxis], np.zeros(array.shape, complex)]
        if array.ndim:
            wrong += [array[:0], array[1:]]
        if array.ndim and array.dtype.kind == "f":
            wrong += [np.full_like(array, np.nan)]
        if name in ("support", "lengths", "weights", "alpha", "amplitude"):
            wrong += [-array - 1]
        if name in ("support", "lengths"):
            wrong += [array + 2**62, array * 0]
        for replacement in wrong:
            write(path, header, arrays | {name: replacement})
            refusal(path)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("n_queries", lambda counts: counts * 0, "both queries and keys"),
        ("n_queries", lambda counts: counts + 2, "both queries and keys"),
        ("n_queries", lambda counts: counts[1:], "n_queries"),
        ("places", lambda places: places + 1, "not among its queries"),
        ("calibration", lambda values: values[1:], "calibration"),
        ("calibration", lambda values: values * np.nan, "calibration"),
    ],
)
def test_queries_and_calibrations_are_checked(path, name, change, message):
    X = rk.datasets.sphere_sequences(6, n_keys=3, d=2)
    queries = rk.PerToken(rk.CrossSequences(X[:, :2], X[:, 2:]))
    rk.KernelRidgeClassifier(probability=True).fit(queries, np.arange(12) % 3).save(path)
    header, arrays = contents(path)
    write(path, header, arrays | {name: change(arrays[name])})
    refusal(path, message)


def test_every_value_in_the_header_is_checked(path, saved):
    """A value of the wrong kind is refused, unless it is a setting for the next fit."""
    model, X = saved
    header, arrays = contents(path)
    expected = model.decision_function(X)

    def variants(tree):
        for key, value in tree.items():
            for junk in ([], {"kernel": []}, "junk", -1.5, 10**400):
                yield tree | {key: junk}
            if isinstance(value, dict):
                yield from (tree | {key: variant} for variant in variants(value))
        yield tree | {"junk": 1}

    refused = 0
    for variant in variants(header):
        write(path, variant, arrays)
        try:
            loaded = rk.load(path)
        except ValueError:
            refused += 1
        else:
            scores = loaded.decision_function(X)
            assert np.isfinite(scores).all()
            if variant["kernel"] == header["kernel"]:
                assert_array_equal(scores, expected)
    assert refused > 100

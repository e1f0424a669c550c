"""Whatever is wrong with Numba's cache costs a compilation, and no more."""

import importlib.util
import sys

import numba
import pytest
from child_process import python, reported

SOURCE = """
from rfkernels._simd.jit import jit

@jit
def double(x):
    return 2 * x
"""


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    """Imports the function anew, as another process would."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "cached.py").write_text(SOURCE)

    def load():
        spec = importlib.util.spec_from_file_location("cached", tmp_path / "cached.py")
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "cached", module)
        spec.loader.exec_module(module)
        return module.double

    return load


def hits(function, value):
    assert function(value) == 2 * value
    return sum(function.stats.cache_hits.values())


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-40],
        lambda data: data[:-300] + bytes(200) + data[-100:],
    ],
    ids=["empty", "cut", "zeroed"],
)
def test_a_damaged_file_is_a_miss_and_is_mended(fresh, tmp_path, suffix, damage):
    assert hits(fresh(), 3) == 0
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert [hits(fresh(), 3), hits(fresh(), 3)] == [0, 1]


def test_an_index_that_points_at_other_code(fresh, tmp_path):
    function = fresh()
    function(3), function(1.5)
    for_integers, for_floats = sorted(tmp_path.rglob("*.nbc"))
    for_floats.write_bytes(for_integers.read_bytes())
    assert hits(fresh(), 1.5) == 0


def test_changed_internals_cost_only_the_cache(fresh, monkeypatch):
    monkeypatch.delattr("numba.core.caching.FunctionCache")
    assert [hits(fresh(), 3), hits(fresh(), 3)] == [0, 0]


@pytest.mark.slow
def test_without_the_compiler():
    source = """
        model = rk.KernelRidge("precomputed", alpha=1.0).fit(np.eye(3) + 1, [1, 2, 3])
        try:
            rk.AttentionKernel()(np.ones((2, 2, 2)))
        except RuntimeError as error:
            report(error=str(error))
    """
    assert "NUMBA_DISABLE_JIT" in reported(python(source), NUMBA_DISABLE_JIT=1)["error"]

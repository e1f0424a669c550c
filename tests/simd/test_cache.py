"""Compiled code is reused exactly when all that it uses is unchanged, and its file is whole."""

import gc
import importlib.util
import shutil
import sys
from pathlib import Path

import numba
import pytest
from child_process import python, reported

import rfkernels as rk

CALLEES = '''
"""The callees."""
from typing import NamedTuple
import numpy as np
from rfkernels._simd.jit import inlined, jit
from rfkernels._simd.vectors import filled, largest, maximum as pick

TABLE = np.ones(2000)
ONES, TENS, UNUSED = 1, 10, 5

class Pair(NamedTuple):
    first: int
    second: int

@inlined
def inner(x):
    """Some words."""
    return x + ONES + 100 + TABLE[1000] + largest(pick(filled(TABLE, 0.0), 1000.0))

@jit
def outer(x, step=0):
    return inner(x) + step + 10000
'''
CALLER = '''
import callees
from callees import outer
from rfkernels._simd.jit import jit

def make(factor):
    def function(pair):
        """More words."""
        return factor * (outer(pair.first) + callees.TENS)
    return jit(function)

function = make(1)
'''
RESULT = 1 + 100 + 1 + 1000 + 10000 + 10


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    """Import edited sources as another process would. Give the result, and whether it compiled."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def call(old="", new="", first=0):
        assert old in CALLEES + CALLER
        for name, source in [("callees", CALLEES), ("caller", CALLER)]:
            (tmp_path / f"{name}.py").write_text(source.replace(old, new))
            spec = importlib.util.spec_from_file_location(name, tmp_path / f"{name}.py")
            module = importlib.util.module_from_spec(spec)
            monkeypatch.setitem(sys.modules, name, module)
            spec.loader.exec_module(module)
        result = module.function(module.callees.Pair(first, 7))
        return result, bool(module.function.stats.cache_misses)

    return call


def test_edits_that_compile_nothing(fresh):
    assert fresh() == (RESULT, True)
    for edit in [
        ("words.", "other\nwords."),
        ("The callees.", "The\n\ncallees."),
        ("1, 10, 5", "1, 10, 6"),
        ("def make", "def unrelated(): pass\ndef make"),
    ]:
        assert fresh(*edit) == (RESULT, False), edit


@pytest.mark.parametrize(
    ("old", "new", "change"),
    [
        ("+ 10000", "+ 10001", 1),
        ("x + ONES", "x - ONES", -2),
        ("1, 10, 5", "2, 10, 5", 1),
        ("1, 10, 5", "1, 11, 5", 1),
        ("step=0", "step=1", 1),
        ("ones(2000)", "ones(2000); TABLE[1000] = 2", 1),
        ("maximum as", "minimum as", -1000),
        ("make(1)", "make(2)", RESULT),
        ("jit(function)", "jit(function, fastmath=True)", 0),
        ("first: int\n    second", "second: int\n    first", 7),
    ],
)
def test_edits_that_compile_again(fresh, old, new, change):
    fresh()
    assert fresh(old, new) == (RESULT + change, True)


def test_stale_entries_are_removed(fresh, tmp_path):
    fresh(), fresh(first=0.5)
    assert len(list(tmp_path.rglob("caller.*.nbc"))) == 2
    fresh("make(1)", "make(2)")
    assert len(list(tmp_path.rglob("caller.*.nbc"))) == 1


def test_a_damaged_file_is_a_miss_and_is_mended(fresh, tmp_path):
    fresh()
    (path,) = tmp_path.rglob("caller.*.nbc")
    data = path.read_bytes()
    for damaged in [b"", data[:-40], data[:300] + bytes(200) + data[500:]]:
        path.write_bytes(damaged)
        assert [fresh(), fresh()] == [(RESULT, True), (RESULT, False)]


def test_a_file_that_holds_other_code(fresh, tmp_path):
    fresh()
    (for_integers,) = tmp_path.rglob("caller.*.nbc")
    fresh(first=0.5)
    (for_floats,) = set(tmp_path.rglob("caller.*.nbc")) - {for_integers}
    for_floats.write_bytes(for_integers.read_bytes())
    assert fresh(first=0.5) == (RESULT + 0.5, True)


@pytest.mark.parametrize("enabled", [False, True])
def test_compiling_leaves_the_garbage_collector_as_it_was(fresh, request, enabled):
    request.addfinalizer(gc.enable)
    if not enabled:
        gc.disable()
    with pytest.raises(numba.TypingError):
        fresh("pair.first", "pair.third")
    assert gc.isenabled() == enabled


def test_changed_internals_cost_only_the_cache(fresh, monkeypatch):
    monkeypatch.delattr("numba.core.caching.FunctionCache")
    assert [fresh(), fresh()] == [(RESULT, True)] * 2


@pytest.mark.slow
def test_a_copy_of_the_package_compiles_once_until_an_operator_changes(tmp_path):
    """The first run is from source and the second from bytecode, as after `uv pip install`."""
    package = tmp_path / "rfkernels"
    shutil.copytree(Path(rk.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    source = """
        from numba.core import event
        with event.install_recorder("numba:compile") as record:
            rk.AttentionKernel()(np.ones((2, 2, 2)))
        report(compiled=bool(record.buffer), file=rk.__file__)
    """

    def compiles():
        unset = dict.fromkeys(["NUMBA_CACHE_DIR", "PYTHONDONTWRITEBYTECODE"])
        outcome = reported(python(source), cwd=tmp_path, **unset)
        assert Path(outcome["file"]).parent == package
        return outcome["compiled"]

    assert [compiles(), compiles()] == [True, False]
    for path in package.rglob("*.py"):
        path.write_text(path.read_text("utf-8").replace('."""', '!"""'), "utf-8")
    assert not compiles()
    vectors = package / "_simd" / "vectors.py"
    vectors.write_text(vectors.read_text("utf-8").replace("IRBuilder.fdiv", "IRBuilder.frem"))
    assert compiles()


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

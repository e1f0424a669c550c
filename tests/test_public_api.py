"""Programs depend on these names and signatures, to which only options may be added."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rfkernels as rk
from rfkernels._base.checks import require

PINNED = Path(__file__).with_name("public_api.txt")
PROTOCOL = ("parameters", "traits", "prepare", "shared_term")  # For kernel authors only.


def signature(function):
    bare = inspect.signature(function).replace(return_annotation=inspect.Signature.empty)
    parameters = [p.replace(annotation=inspect.Parameter.empty) for p in bare.parameters.values()]
    return str(bare.replace(parameters=[p for p in parameters if p.name != "self"]))


def members(name, cls):
    """The methods and properties that rfkernels itself defines."""
    for attribute, value in inspect.getmembers(cls):
        home = getattr(getattr(value, "fget", value), "__module__", None) or ""
        is_public = attribute == "__call__" or not (attribute[0] == "_" or attribute in PROTOCOL)
        if home.startswith("rfkernels") and is_public:
            yield f"{name}.{attribute}", value


def public_objects(module=rk):
    for short in [*module.__all__, *["torch"] * (module is rk)]:
        name, value = f"{module.__name__}.{short}", getattr(module, short)
        if inspect.ismodule(value):
            yield from public_objects(value)
        else:
            yield name, value
            yield from members(name, value) if inspect.isclass(value) else ()
    if module is rk:
        yield from members("finite", type(rk.MLPKernel().finite(1)))
        yield from members("kernel", type(rk.MLPKernel() + rk.MLPKernel()))


def described():
    lines = [
        # Targets are built by the functions beside the class; its constructor is private.
        name + (signature(value) if callable(value) and value is not rk.targets.Target else "")
        for name, value in public_objects()
    ]
    X = rk.datasets.sphere_sequences(20, n_keys=2, d=2)
    for model in (
        rk.KernelRidge(),
        rk.KernelRidgeClassifier(),
        rk.ConstrainedRegressor(rk.AttentionKernel().finite(2), k1=1, k2=1, tol=1e-2),
        rk.preprocessing.UnitTokens(),
        rk.preprocessing.StandardTokens(),
        rk.preprocessing.GramTransformer(),
        rk.preprocessing.NystromFeatures(),
    ):
        attributes = sorted(vars(model.fit(X, np.arange(20) % 2)))
        lines += [f"{type(model).__name__}().{name}" for name in attributes if name.endswith("_")]
    return lines


def test_names_and_signatures():
    assert described() == PINNED.read_text("utf-8").splitlines()


def undocumented(names, pages):
    """The names that no page shows as code, whole, and together with their module or class."""
    code = [" ".join(re.findall(r"```.*?```|`[^`]+`", page, re.DOTALL)) for page in pages]
    words = [{"rfkernels", *re.findall(r"\w+", each)} for each in code]
    return [name for name in names if not any({*name.split(".")[-2:]} <= each for each in words)]


def test_everything_public_is_documented():
    objects = dict(public_objects())
    assert [name for name, value in objects.items() if not inspect.getdoc(value)] == []
    pages = [page.read_text("utf-8") for page in PINNED.parents[1].glob("docs/*.md")]
    # Calls are no words, and other libraries' manuals cover the methods of their protocols.
    conventions = ("__call__", "fit_transform", "transform", "fit", "get_params", "set_params")
    conventions += ("get_feature_names_out", "set_output", "extra_repr", "dtype", "device")
    names = [name for name in objects if name.rpartition(".")[2] not in conventions]
    assert undocumented(names, pages) == []


def test_the_reference_lists_every_name_once():
    page, listed = (PINNED.parents[1] / "docs" / "reference.md").read_text("utf-8"), []
    for module, block in re.findall(r"currentmodule:: (\S+)(.*?)```", page, re.DOTALL):
        listed += [f"{module}.{name}" for name in re.findall(r"^   (\w\S*)$", block, re.MULTILINE)]
    objects = dict(public_objects())
    names = [name for name in objects if name.rpartition(".")[0] not in objects]
    assert sorted(listed) == sorted(name for name in names if name.startswith("rfkernels."))


def test_a_passing_mention_does_not_count_as_documentation():
    names = ["rfkernels.load", "rfkernels.targets.exp", "rfkernels.plot.gram"]
    pages = ["We load it, or `download` it. `rk.plot.gram(K)` draws `exp`.", "See `targets`."]
    assert undocumented(names, pages) == names[:2]


def test_importing_is_lazy():
    program = """
import sys, rfkernels as rk
assert "numba" not in sys.modules
rk.AttentionKernel()
assert "scipy.sparse" not in sys.modules
rk.MLPKernel()([[1.0]]), rk.AttentionKernel().finite(2), rk.targets.key_power([1.0, 0.0], 2)
assert "sklearn" not in sys.modules
from rfkernels import *
assert not {"matplotlib", "dask"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_missing_extra_says_what_to_install():
    with pytest.raises(ImportError, match=r"needs absent, .* pip install absent$"):
        require("absent.module", "plot")

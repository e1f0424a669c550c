"""The package has the shape that docs/architecture.md gives it."""

import ast
import graphlib
import re
from collections import Counter
from pathlib import Path

import rfkernels as rk

PACKAGE = Path(rk.__file__).parent
PAGE = Path(__file__).parents[1] / "docs" / "architecture.md"


def module_name(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")


TREES = {module_name(path): ast.parse(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py")}


def imports_of(tree):
    """The package's modules that `tree` imports anywhere: in functions and for annotations too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "Imports are absolute."
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        for name in names:
            if name.startswith("rfkernels.") and name != "rfkernels.__version__":
                name = name.removeprefix("rfkernels.")
                yield name if name in TREES else name.rpartition(".")[0]


IMPORTS = {module: set(imports_of(tree)) for module, tree in TREES.items()}


def test_no_import_cycle():
    assert "_gram.batch" in IMPORTS["_kernels.base"]
    assert "_cli.demo" in IMPORTS["_cli"]  # Inside a function.
    graphlib.TopologicalSorter(IMPORTS).prepare()


def test_imports_point_up_the_table_of_layers():
    section = PAGE.read_text("utf-8").partition("## Layers")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    parts = [name.strip("/").replace("/", ".") for row in rows for name in row.split("`")[1::2]]

    def level(module):
        homes = [part for part in parts if f"{module}.".startswith(f"{part}.")]
        assert homes, f"{module} is in no layer"
        return parts.index(max(homes, key=len))

    downwards = [
        (module, imported)
        for module in TREES.keys() - {"__init__"}
        for imported in IMPORTS[module]
        if level(imported) > level(module)
    ]
    assert downwards == []


def test_only_kernels_use_what_is_private_to_kernels():
    inside = [tree for module, tree in TREES.items() if module.startswith("_kernels")]
    kinds = [node for tree in inside for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    private = {"_activation"} | {
        member.name
        for kind in kinds
        for member in kind.body
        if isinstance(member, ast.FunctionDef) and re.fullmatch("_[a-z_]*[a-z]", member.name)
    }
    assert {"_checked", "_rule"} < private

    def used(tree):
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                yield node.attr
            elif isinstance(node, ast.alias):
                yield node.name

    outside = {module: tree for module, tree in TREES.items() if tree not in inside}
    assert {(m, name) for m, tree in outside.items() for name in private & {*used(tree)}} == set()


def test_a_class_name_has_one_meaning():
    names = Counter(
        node.name
        for tree in TREES.values()
        for node in tree.body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert [name for name, count in names.items() if count > 1] == ["Kernel"]  # And its module.


def test_errors_and_warnings_have_categories():
    calls = [
        (module, node)
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
    ]
    assert [module for module, call in calls if ast.unparse(call.func) == "ValueError"] == []
    warns = [(module, call) for module, call in calls if ast.unparse(call.func) == "warnings.warn"]
    texts = [
        (m, call) for m, call in warns if isinstance(call.args[0], ast.Constant | ast.JoinedStr)
    ]
    assert texts
    assert [module for module, call in texts if len(call.args) < 2] == []

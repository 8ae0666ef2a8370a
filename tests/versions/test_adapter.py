"""Only `compat_engine/adapters/flax` knows Flax's private names."""

import ast
import re
from pathlib import Path

import pytest
from flax import nnx

from compat._core.own_code import FOLDERS

ROOT = FOLDERS[0].parent
ADAPTER = ROOT / "compat_engine/adapters/flax"
VERSION_CHECK = ROOT / "compat_engine/adapters/versions.py"
"""It tries Flax before the adapter can be imported."""
TABLES = ROOT / "compat/_tools"
"""Text there describes what users write."""
SUBMODULES = {"graphlib", "statelib", "variablelib", "pytreelib", "rnglib", "filterlib"}
SUBMODULES |= {"bridge", "extract", "recurrent", "tracers"}
PRIVATE = re.compile(r"_(?!_.*__$|_*$)\w+")
NAMED_TUPLES = {"_asdict", "_fields", "_make", "_replace"}


def nodes_of(file):
    return list(ast.walk(ast.parse(file.read_text(encoding="utf-8"))))


def defined(nodes):
    """The functions, the classes, and the attributes that are assigned."""
    for node in nodes:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr
        if isinstance(node, ast.ClassDef):
            for line in node.body:
                targets = getattr(line, "targets", [getattr(line, "target", None)])
                yield from (target.id for target in targets if isinstance(target, ast.Name))


@pytest.fixture(scope="module")
def private_names():
    files = Path(nnx.__file__).parent.rglob("*.py")
    names = {name for file in files for name in defined(nodes_of(file))}
    return set(filter(PRIVATE.fullmatch, names)) - NAMED_TUPLES


def uses(nodes, private_names, *, in_text=True):
    """A name that the file defines itself is its own, even if Flax has one like it."""
    foreign = (private_names - set(defined(filter(is_own, nodes)))) | SUBMODULES
    for node in nodes:
        if isinstance(node, ast.Attribute):
            names = {node.attr}
        elif isinstance(node, ast.alias):
            names = set(node.name.split("."))
        elif isinstance(node, ast.ImportFrom) and "flax" in (node.module or ""):
            names = set(node.module.split("."))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and in_text:
            names = set(node.value.split("."))
        else:
            continue
        yield from ((node.lineno, name) for name in names & foreign)


def is_own(node):
    return not isinstance(node, ast.Attribute) or ast.unparse(node.value) == "self"


def test_nothing_outside_the_adapter_uses_a_private_name(private_names):
    found = [
        f"{file.relative_to(ROOT)}:{line}: {name}"
        for folder in FOLDERS
        for file in folder.rglob("*.py")
        if ADAPTER not in file.parents and file != VERSION_CHECK
        for line, name in uses(nodes_of(file), private_names, in_text=TABLES not in file.parents)
    ]
    assert found == []


@pytest.mark.parametrize(
    "source",
    [
        "from flax.nnx import graphlib",
        "from flax.nnx.graphlib import flatten",
        "import_module('flax.nnx.graphlib')",
        "nnx.graphlib.flatten(model)",
        "variable._trace_state",
        "variable._trace_state = None",
        "getattr(module, '_graph_node_flatten')",
    ],
)
def test_a_use_is_found(source, private_names):
    assert list(uses(list(ast.walk(ast.parse(source))), private_names))

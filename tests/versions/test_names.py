import ast
import importlib
import inspect
from pathlib import Path

import pytest
from flax import nnx
from support import Meter, contents

import compat
from compat._tools import api_names


def test_every_name_of_flaxs_legacy_namespace_has_a_counterpart():
    legacy = pytest.importorskip("flax.nnx.compat", reason="this Flax has no `nnx.compat`")
    public = {name for name, x in vars(legacy).items() if name[0] != "_" and callable(x)}
    assert {"jit", "split"} <= public <= set(compat.__all__)


def test_every_name_that_the_tools_write_exists():
    assert api_names.FUNCTIONS | {"Optimizer", "List", "Dict", "data"} <= set(compat.__all__)


@pytest.mark.parametrize("name", sorted(api_names.GRAPH_FUNCTIONS))
def test_a_graph_function_takes_graph_and_flaxs_keywords(name):
    ours = inspect.signature(getattr(compat, name)).parameters
    assert ours["graph"].default is None
    if hasattr(nnx, "compat") and hasattr(nnx, name):  # the newest signatures
        theirs = inspect.signature(getattr(nnx, name)).parameters.values()
        assert {p.name for p in theirs if p.default is not p.empty} <= ours.keys()


def test_type_checkers_see_the_names_that_load_at_run_time():
    tree = ast.parse(Path(compat.__file__).read_text())
    block = next(node for node in tree.body if isinstance(node, ast.If))
    declared = {alias.asname: line.module for line in block.body for alias in line.names}
    assert sorted(declared) == compat.__all__
    for name, module in declared.items():
        assert getattr(compat, name) is getattr(importlib.import_module(module), name)


def test_the_graph_functions_work_while_they_stand_in_for_flaxs(monkeypatch):
    for name in api_names.GRAPH_FUNCTIONS:
        monkeypatch.setattr(nnx, name, getattr(compat, name), raising=False)
    model = Meter(1.0)
    nnx.update(model, nnx.state(nnx.clone(nnx.merge(*nnx.split(Meter(2.0))))))
    assert contents(model) == contents(Meter(2.0))

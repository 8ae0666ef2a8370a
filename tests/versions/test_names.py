import inspect
import pickle
import traceback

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
    assert api_names.OLD_OPTIMIZER in compat.__all__


@pytest.mark.parametrize("name", sorted(api_names.GRAPH_FUNCTIONS))
def test_a_graph_function_takes_graph_and_flaxs_keywords(name):
    ours = inspect.signature(getattr(compat, name)).parameters
    assert ours["graph"].default is None
    if hasattr(nnx, "compat") and hasattr(nnx, name):  # the newest signatures
        theirs = inspect.signature(getattr(nnx, name)).parameters.values()
        assert {p.name for p in theirs if p.default is not p.empty} <= ours.keys()


@pytest.mark.parametrize("name", [n for n in compat.__all__ if n.endswith(("Error", "Warning"))])
def test_errors_show_under_their_public_name(name):
    error = getattr(compat, name)("why")
    assert traceback.format_exception_only(error) == [f"compat.{name}: why\n"]
    assert type(pickle.loads(pickle.dumps(error))) is type(error)


def test_the_graph_functions_work_while_they_stand_in_for_flaxs(monkeypatch):
    for name in api_names.GRAPH_FUNCTIONS:
        monkeypatch.setattr(nnx, name, getattr(compat, name), raising=False)
    model = Meter(1.0)
    nnx.update(model, nnx.state(nnx.clone(nnx.merge(*nnx.split(Meter(2.0))))))
    assert contents(model) == contents(Meter(2.0))

"""What only a run shows, from the audit to the findings of migrate."""

import pickle
import re
from pathlib import Path

import jax
import pytest
from flax import nnx

from compat_engine.adapters import flax as flax_adapter

sees_containers = not hasattr(nnx, "List")


def hazards(result, code):
    return [(h["file"], h["line"]) for h in result.report["hazards"] if h["code"] == code]


def marked(*names):
    """The lines that end in a class of finding, each with that class."""
    return {
        (name, number): match[1]
        for name in names
        for number, line in enumerate(Path(name).read_text().splitlines(), 1)
        if (match := re.search(r"# (will fail|changes numbers|advice)$", line))
    }


def migrated(shell, code):
    result = shell.compat("migrate", ".", "--audit=audit.json", "--check", "--unfold")
    assert result.status in (0, 1), result.err
    found = re.findall(rf"^(\S+):(\d+): {code} \[(.*?)\]", result.out, re.MULTILINE)
    return {(Path(name).as_posix(), int(line)): label for name, line, label in found}


def test_modules_as_leaves(shell, monkeypatch):
    monkeypatch.setattr(jax, "bound_early", jax.tree_util.tree_leaves, raising=False)
    result = shell.audit("""
        heads = {"a": nnx.Linear(1, 1, rngs=nnx.Rngs(0)), "b": nnx.Linear(1, 1, rngs=nnx.Rngs(1))}
        stop = lambda x: isinstance(x, nnx.Module)
        print(jax.tree.map(lambda head: head.in_features, heads, is_leaf=stop))
        if len(jax.bound_early(heads)) == 2:  # changes numbers
            jax.tree.map(lambda head: head(jnp.ones(1)), heads)  # will fail
            jax.tree.map(lambda x: x.a if x is None else x, heads)  # changes numbers
        jax.tree.structure([nnx.Rngs(0)], lambda x: x is None)  # changes numbers
        jax.tree.map(lambda _, head: head, {"a": 0, "b": 0}, heads)
        jax.tree.leaves([nnx.state(heads["a"]), type("Leaf", (nnx.Object,), {})()])
        optax.tree_utils.tree_map_params(optax.sgd(1.0), abs, optax.sgd(1.0).init(heads))
    """)
    assert result.out.startswith("{'a': 1, 'b': 1}\n")
    expected = {} if flax_adapter.STATE_HOLDS_VARIABLES else marked("main.py")
    assert migrated(shell, "NC209") == expected
    assert ("isinstance(x, nnx.Rngs)" in result.out) == bool(expected)


def test_writes_to_captured_objects(shell):
    result = shell.audit("""
        def make():
            return nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
        def attempt(number, write):
            try:
                jax.jit(lambda x, model=make(): [write(model, x)][:0])(jnp.ones((2, 1)))
                print("passed", number)
            except flax.errors.TraceContextError:
                pass
        import flax
        attempt(11, lambda model, x: model(x))
        attempt(12, lambda model, x: model.eval())
        attempt(13, lambda model, x: nnx.update(model, nnx.state(make())))
        attempt(0, lambda model, x: make()(model(x, use_running_average=True)))
        step, model = compat.jit(lambda model, x: model(x)), make()
        step(model, jnp.ones((2, 1)))
        print("mean", model.mean[0])
    """)
    passed = [int(number) for number in re.findall(r"passed (\d+)", result.out)]
    assert passed.pop() == 0
    assert "mean 0.5" in result.out
    assert hazards(result, "NC210") == [("main.py", line) for line in passed]
    assert migrated(shell, "NC210") == {("main.py", line): "will fail" for line in passed}


def test_pickles(shell, old_flax):
    Path("earlier.pkl").write_bytes(pickle.dumps(nnx.Param(3.0)))
    result = shell.audit("""
        import copy, pickle, numpy as np
        model = nnx.Sequential(nnx.Rngs(), nnx.Variable(2.0))
        graphdef, state = nnx.split(nnx.Sequential(nnx.Sequential()))[0], nnx.state(model)
        with open("earlier.pkl", "rb") as file:
            print(pickle.load(file).value)  # will fail
        saved = pickle.dumps(state)  # will fail
        print(jax.tree.leaves(pickle.loads(saved)))  # will fail
        saved = pickle.dumps(graphdef)  # will fail
        print(pickle.loads(saved) == graphdef)  # will fail
        np.save("model.npy", {"model": nnx.Sequential()})  # will fail
        np.load("model.npy", allow_pickle=True)  # will fail
        copy.deepcopy([model, state, graphdef]), copy.copy(model.layers[1])
        pickle.loads(pickle.dumps(state))
        pickle.dumps([nnx.State({"w": 1.0}), jax.device_get(state.to_pure_dict())])
    """)
    assert result.out.startswith("3.0\n[2.0]\nTrue\n")
    assert "main.py:6  pickled state\n    NC211 this unpickles" in result.out
    assert migrated(shell, "NC211") == marked("main.py")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_plain_arrays_take_the_place_of_a_pickled_state():
    saved, model = (nnx.Linear(1, 1, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    content = pickle.dumps(jax.device_get(nnx.state(saved).to_pure_dict()))
    nnx.update(model, pickle.loads(content))
    assert b"flax" not in content
    assert model.kernel[0, 0] == saved.kernel[0, 0]


UNLOADED = """
from bases import Base as Root
from torch_like import Block

class Wide(Root):  # will fail
    def __init__(self, make):
        self.heads = make()
    def __call__(self, x):
        return [head(x) for head in self.heads.values()]

class Foreign(Block):
    def __init__(self, parts):
        self.parts = parts
"""


def test_classes_that_were_never_built(shell):
    shell.write("\nclass Base(nnx.Module):\n    def __init__(self, n): self.n = n\n", "bases.py")
    shell.write("class Block: ...", "torch_like.py", prelude=False)
    shell.write(UNLOADED, "more/wide.py", prelude=False)
    shell.write(UNLOADED, "env/wide.py", prelude=False)
    Path("env/pyvenv.cfg").touch()
    result = shell.audit("""
        from bases import Base
        class Block(Base): ...
        class Sibling(Base): ...  # advice
        class Deep(nnx.Module):  # will fail
            def __init__(self, layers):
                self.layers = layers
            def __call__(self, x):
                return self.layers[0](x)
        class Plain(nnx.Module):
            def __init__(self, width: int, rngs):
                self.width = width
                self.block = Block(width) if width else None
                self.layers = [nnx.Linear(width, width, rngs=rngs)]
        Block(1)
    """)
    expected = marked("main.py", "more/wide.py") if sees_containers else {}
    assert migrated(shell, "NC212") == expected
    assert ("NC212 Wide was never built" in result.out) == sees_containers
    assert "env/wide.py" not in result.report["files"]
    shell.write(f"{UNLOADED}\nimport flax.nnx\nflax.nnx.jit(f)", "more/wide.py", prelude=False)
    assert shell.compat("migrate", "more", "--audit=audit.json").status == 1  # and not stale

"""`to_jax`, and what it gives in a process that cannot import Flax."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import export
from jax.experimental.serialize_executable import serialize
from safetensors.numpy import save_file
from support import Box, Meter, Tally, Tied, X, close, contents, get, needs_refs, put, refused

import compat
from compat_engine.adapters import flax as flax_adapter


class Net(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
        self.norm = nnx.BatchNorm(2, momentum=0.5, rngs=nnx.Rngs(0))
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(1))

    def __call__(self, x):
        return {"y": self.dropout(self.norm(self.linear(x)))}


def batch(size):
    return np.arange(3.0 * size, dtype=np.float32).reshape(size, 3) ** 2


SERVER = """
import pickle, sys
sys.modules.update(dict.fromkeys(["flax", "compat", "compat_engine"]))  # now they cannot load
import jax, numpy as np
from jax import export
from jax.experimental.serialize_executable import deserialize_and_load
from safetensors.numpy import load_file

exported, executable, batches = pickle.loads(open("programs", "rb").read())
state, results = jax.device_put(load_file("state.safetensors")), []
try:
    compiled = deserialize_and_load(*executable, execution_devices=jax.devices()[:1])
except TypeError:  # before JAX had that option
    compiled = deserialize_and_load(*executable)
for function, x in zip([export.deserialize(exported).call] * 2 + [compiled], batches):
    result, updates = function(state, x)
    state |= updates
    results.append(np.asarray(result["y"]))
np.savez("results.npz", *results)
"""


def test_another_process_serves_it_without_flax(tmp_path):
    model, batches = Net(), [batch(2), batch(5), batch(4)]
    put(model.linear.kernel, get(model.linear.kernel).astype(jnp.bfloat16))  # `np.savez` loses it
    function, state = compat.to_jax(compat.jit(Net.__call__), model)
    any_batch = jax.ShapeDtypeStruct(export.symbolic_shape("batch, 3"), jnp.float32)
    exported = export.export(function)(state, any_batch).serialize()
    executable = serialize(function.lower(state, batches[-1]).compile())
    (tmp_path / "programs").write_bytes(pickle.dumps((exported, executable, batches)))
    arrays = {name: np.asarray(value, order="C") for name, value in state.items()}
    save_file(arrays, tmp_path / "state.safetensors")
    done = subprocess.run([sys.executable, "-c", SERVER], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    results = np.load(tmp_path / "results.npz")
    for number, x in enumerate(batches):
        np.testing.assert_allclose(results[f"arr_{number}"], model(x)["y"], atol=1e-4)


def test_only_written_state_comes_back_and_the_objects_stay(mode):
    model = Meter(3.0)
    before = contents(model)
    function, state = compat.to_jax(model)
    y, updates = function(state, x=X)
    close(y, 3 * X)
    assert (list(state), updates) == (["self.calls", "self.w"], {"self.calls": 1})
    close(function(state | {"self.w": 5.0}, X)[0], 5 * X)
    assert contents(model) == before


def test_a_shared_variable_is_stored_once(graph_mode):
    function, state = compat.to_jax(lambda m, x: m(x), Tied(3.0))
    assert list(state) == ["m.a.w"]
    close(function(state, X)[0], 9 * X)


def test_each_array_of_a_variable_has_its_own_name():
    def swap(m):
        put(m.pair, get(m.pair)[::-1])

    function, state = compat.to_jax(swap, Box(pair=Tally((1.0, 2.0))))
    assert function(state)[1] == dict(zip(state, (2.0, 1.0), strict=True))


def test_an_abstract_model_gives_the_same_program():
    function, shapes = compat.to_jax(Net.__call__, compat.eval_shape(Net))
    exported = export.export(function)(shapes, batch(2))
    state = compat.to_jax(Net.__call__, Net())[1]
    np.testing.assert_allclose(exported.call(state, batch(2))[0]["y"], Net()(batch(2))["y"], 1e-4)


@needs_refs
def test_refs_become_arrays():
    def count(m):
        m.calls[...] += 1

    model = Box(calls=Tally(jnp.array(4), ref=True))
    function, state = compat.to_jax(count, model)
    assert function(state) == (None, {"m.calls": 5}) and model.calls[...] == 4


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (lambda m: m.sow(nnx.Intermediate, "seen", 1.0), compat.StructureError, "m.seen"),
        (lambda m: compat.clone(m), compat.ArgumentError, "needs Flax"),
        (lambda m: compat.state(m, copy=True), compat.ArgumentError, "needs Flax"),
    ],
)
def test_what_needs_flax_is_refused(f, error, message):
    function, state = compat.to_jax(f, Meter())
    with refused(error=error, match=message):
        function(state)


def test_a_state_with_other_keys_is_refused():
    function, _ = compat.to_jax(Meter())
    with refused(error=compat.ArgumentError, match=r"self\.calls"):
        function({"self.w": 1.0}, X)


def test_exporting_our_jit_names_the_route():
    with refused(error=compat.UnsupportedError, match="compat.to_jax"):
        export.export(compat.jit(Meter.__call__))(Meter(), X)
    with refused(error=compat.UnsupportedError, match="compat.to_jax"):
        export.export(compat.jit(Meter()))(X)


@pytest.mark.skipif(not flax_adapter.STATE_HOLDS_VARIABLES, reason="JAX itself refuses a module")
def test_a_module_among_the_other_arguments_is_refused():
    function, state = compat.to_jax(nnx.Dropout(0.5))
    rngs = nnx.Rngs(0)
    with refused(rngs, error=compat.ArgumentError, match="`rngs` is a .*Give it to `to_jax`"):
        function(state, X, rngs=rngs)


def test_arrays_with_one_name_are_refused():
    model = Box(**{"a.b": Tally(jnp.array(1))}, a=Box(b=Tally(jnp.array(2))))
    with refused(error=compat.ArgumentError, match=r"model\.a\.b"):
        compat.to_jax(lambda model: None, model)


@pytest.mark.parametrize("option", [{"donate_argnums": 0}, {"donate_argnames": ["state"]}])
def test_donation_spares_the_model_and_what_is_only_read(option):
    model, eager = Meter(3.0), Meter(3.0)
    function, state = compat.to_jax(Meter.__call__, model, **option)
    for _ in range(2):
        result, updates = function(state, X)
        state |= updates
        close(result, eager(X))
    assert state["self.calls"] == 2 and contents(model) == contents(Meter(3.0))


@pytest.mark.parametrize("option", [{"static_argnums": 2}, {"static_argnames": "on"}])
def test_a_static_argument_goes_by_position_or_by_keyword(option):
    function, state = compat.to_jax(lambda m, x, on: m(x) if on else x, Meter(3.0), **option)
    close(function(state, X, True)[0], 3 * X)
    close(function(state, X, on=False)[0], X)


def test_a_write_to_a_plain_dict_is_an_update_and_no_warning():
    function, state = compat.to_jax(lambda cache, x: cache.update(k=x), cache := {"k": 0 * X})
    close(function(state, X)[1]["cache['k']"], X)
    close(cache["k"], 0 * X)

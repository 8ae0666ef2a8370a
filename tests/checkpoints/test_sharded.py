import contextlib
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
from legacy import legacy_python
from orbax.checkpoint import type_handlers
from sharding.test_processes import EXAMPLE, free_port, losses, run_together
from support import Box, Gain, Tally, contents, get, line_mesh, needs_refs

import compat
from compat_engine.adapters import jax_adapter

VALUES = np.arange(16, dtype="f4").reshape(4, 4)


def placed(sharding, scale):
    keys = jax.random.split(jax.random.key(scale), (4, 4))
    weight, keys = jax.device_put((jnp.asarray(VALUES * scale), keys), sharding)
    return Box(gain=Gain(weight), keys=Tally(keys))


@pytest.mark.parametrize("is_abstract", [False, True])
@pytest.mark.parametrize("is_on_disk", [False, True])
def test_arrays_land_on_the_sharding_of_the_target(tmp_path, is_on_disk, is_abstract):
    saved = placed(NamedSharding(line_mesh(), P("all")), 1)
    compat.save(tmp_path / "a", saved)
    other_mesh = Mesh(np.array(jax.devices()[:1:-1]), ("pair",))
    target = placed(wanted := NamedSharding(other_mesh, P(None, "pair")), 0)
    if is_abstract:
        graphdef, state = compat.split(target)
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=wanted), state
        )
        target = compat.merge(graphdef, shapes)
    compat.restore(tmp_path / "a" if is_on_disk else compat.state(saved), target)
    assert contents(target) == contents(saved)
    for array in (get(target.gain.w), get(target.keys)):
        assert array.sharding.is_equivalent_to(wanted, 2)


def test_a_sharded_array_is_never_read_whole(tmp_path, monkeypatch):
    compat.save(tmp_path / "a", placed(None, 1))
    target = placed(NamedSharding(line_mesh(), P("all")), 0)
    monkeypatch.delattr(type_handlers.NumpyHandler, "deserialize")
    compat.restore(tmp_path / "a", target)
    assert contents(target) == contents(placed(None, 1))


@pytest.mark.slow
def test_an_old_flax_on_four_devices_is_resumed_by_two_processes(tmp_path):
    def run(*arguments):
        cluster = ["--coordinator", f"127.0.0.1:{free_port()}", "--processes", "2", "--process-id"]
        return run_together([[*arguments, *cluster, number] for number in "01"], devices=2)

    first, second = tmp_path / "first", tmp_path / "second"
    old = legacy_python("COMPAT_TEST_OLDEST_PYTHON")
    (whole,) = run_together([[]], devices=4, python=old)
    run_together([["--steps=3", "--save", first]], devices=4, python=old)
    saving = ["--steps=6", "--resume", first, "--save", second]
    if jax.__version_info__ < (0, 5):  # where Orbax cannot save from several processes
        run_together([saving], devices=4)
        saving = saving[:-2]
    for output in run(*saving):
        np.testing.assert_allclose(losses(output), losses(whole)[3:6], rtol=1e-4)
    for mode in ("legacy", "tree"):
        tool = "-m", "compat", "run", f"--mode={mode}"
        (output,) = run_together([["--resume", second]], 4, tool)
        np.testing.assert_allclose(losses(output), losses(whole)[6:], rtol=1e-4)


@pytest.mark.slow
def test_an_exchange_between_processes_never_overtakes_the_one_before():
    port, program = str(free_port()), Path(__file__).with_name("many_exchanges.py")
    outputs = run_together([[port, n] for n in "01"], devices=2, program=program)
    assert [output.splitlines()[-1] for output in outputs] == ["done", "done"]


def test_a_sharding_that_does_not_divide_is_named(tmp_path):
    compat.save(tmp_path / "a", {"w": jnp.ones(3)})
    target = {"w": jax.ShapeDtypeStruct((3,), "f4", sharding=NamedSharding(line_mesh(), P("all")))}
    with pytest.raises(compat.CheckpointError, match="`w` cannot have the target's sharding"):
        compat.restore(tmp_path / "a", target)


def shardings(node):
    return [(get(leaf).sharding, get(leaf).ndim) for _, leaf in compat.flatten(node)[1]]


def check_placed_alike(got, want):
    for (first, rank), (second, _) in zip(shardings(got), shardings(want), strict=True):
        assert first.is_equivalent_to(second, rank)


def test_the_example_resumes_onto_its_shardings(tmp_path, mode):
    example = runpy.run_path(str(EXAMPLE))
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("data", "model"))
    example["train"](2, None, tmp_path)
    model, optimizer = resumed = example["start"](mesh, tmp_path)
    assert optimizer.step[...] == 2 and get(model.up.kernel).sharding.spec == P(None, "model")
    check_placed_alike(resumed, example["start"](mesh, None))


@pytest.mark.parametrize("is_under_mesh", [False, True])
@pytest.mark.parametrize("way", ["jit", "nested", "method", "constraint", "device_put"])
def test_an_abstract_target_has_the_shardings_of_a_built_one(tmp_path, way, is_under_mesh):
    rows = NamedSharding(line_mesh(), P("all"))
    jitted = compat.jit(lambda: placed(None, 1), out_shardings=rows)
    create = {
        "nested": lambda: jitted(),
        "constraint": compat.jit(lambda: Gain(jax.lax.with_sharding_constraint(VALUES, rows))),
        "device_put": lambda: placed(rows, 1),
    }.get(way, jitted)
    with jax_adapter.use_mesh(rows.mesh) if is_under_mesh else contextlib.nullcontext():
        compat.save(tmp_path / "a", built := create())
        target = jitted.eval_shape() if way == "method" else compat.eval_shape(create)
        compat.restore(tmp_path / "a", target)
    check_placed_alike(target, built)
    assert contents(target) == contents(built)


@needs_refs
def test_abstract_refs_are_sharded_too(tmp_path):
    rows = NamedSharding(line_mesh(), P("all"))
    with nnx.var_defaults(ref=True):
        create = compat.jit(lambda: Gain(VALUES), out_shardings=rows)
        compat.save(tmp_path / "a", create())
        target = compat.eval_shape(create)
    compat.restore(tmp_path / "a", target)
    assert isinstance(ref := target.w.get_raw_value(), jax.Ref)
    assert ref[...].sharding.is_equivalent_to(rows, 2)


def test_a_cast_keeps_the_sharding(tmp_path):
    compat.save(tmp_path / "a", {"w": jnp.asarray(VALUES)})
    rows = NamedSharding(line_mesh(), P("all"))
    target = {"w": jax.ShapeDtypeStruct((4, 4), "bfloat16", sharding=rows)}
    compat.restore(tmp_path / "a", target, cast=True)
    assert target["w"].sharding.is_equivalent_to(rows, 2) and (target["w"] == VALUES).all()


@pytest.mark.slow
@pytest.mark.skipif(jax.__version_info__ < (0, 5), reason="Orbax needs JAX 0.5 for this")
def test_what_fails_in_one_process_raises_in_all(tmp_path):
    port, program = str(free_port()), Path(__file__).with_name("two_processes.py")
    outputs = run_together([[port, n, tmp_path] for n in "01"], devices=2, program=program)
    assert [output.splitlines()[-1] for output in outputs] == ["done", "done"]

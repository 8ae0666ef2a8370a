"""A write to a leaf of a Flax 0.10 `State`, which Flax's transforms pass by value."""

import runpy
from pathlib import Path

import pytest
from flax import nnx
from legacy import require_flax_transforms

PROGRAM = """
from flax.training.train_state import TrainState
def state(): return nnx.state(Gain(X))
def make(): return [state()["w"], state(), {"s": state()}, TrainState(0, None, state(), None, ())]
def leaves(held): return [held[0], held[1]["w"], held[2]["s"]["w"], held[3].params["w"]]
def write(held, x=1.0):
    for leaf in leaves(held):
        WRITE
    return x * sum(leaf.value.sum() for leaf in leaves(held))
def step(held): return (write(held), held)[1]
def custom(f):
    f.defvjp(lambda held, x: (write(held, x), None), lambda _, g: None)
    return f
held = make()
print(CALL)
print([(leaf.value, getattr(leaf, "tag", None)) for leaf in leaves(held)])
"""
VALUE, METADATA = "leaf.value += 1", "leaf.tag = 'new'"
MESH = "mesh=jax.sharding.Mesh(jax.devices()[:1], 'a')"
P = "jax.sharding.PartitionSpec()"
CALLS = {
    "jit": "nnx.jit(write)(held)",
    "keyword": "nnx.jit(write)(held=held)",
    "remat": "nnx.remat(write)(held)",
    "grad": "nnx.grad(write, argnums=1)(held, 1.0)",
    "value_and_grad": "nnx.value_and_grad(write, argnums=1)(held, 1.0)",
    "custom_vjp": "jax.vjp(lambda x: custom(nnx.custom_vjp(write))(held, x), 1.0)[0]",
    "vmap": "nnx.vmap(write, in_axes=(None, 0))(held, X)",
    "pmap": "nnx.pmap(write, in_axes=(None, 0))(held, X[:1])",
    "shard_map": f"nnx.shard_map(write, {MESH}, in_specs={P}, out_specs={P})(held)",
    "checkify": "nnx.checkify(write)(held)[1]",
    "scan": "nnx.scan(write, in_axes=(None, 0), out_axes=0)(held, X)",
    "scan carry": "nnx.scan(lambda h, x: (h, write(h, x)))(held, X)[1]",
    "cond": "nnx.cond(True, write, write, held)",
    "switch": "nnx.switch(0, [write], held)",
    "fori_loop": "nnx.fori_loop(0, 2, lambda _, c: (c[0], write(c[0])), (held, 0.0))[1]",
    "while_loop": "leaves(nnx.while_loop(lambda h: h[0].value[0] < 3, step, held))[0].value",
}
CASES = [(name, VALUE) for name in CALLS]
CASES += [(name, METADATA) for name in ("jit", "grad", "vmap", "cond")]


@pytest.fixture(autouse=True)
def _stock_flax(old_flax):
    require_flax_transforms()


@pytest.mark.parametrize(("name", "write"), CASES)
def test_the_write_is_dropped_as_by_flax_and_migrate_reports_it(shell, capfd, name, write):
    if name in ("shard_map", "checkify") and not hasattr(nnx, name):
        pytest.skip(f"needs Flax's {name}")
    audited = shell.audit(PROGRAM.replace("WRITE", write).replace("CALL", CALLS[name]))
    runpy.run_path("main.py")
    expected = capfd.readouterr().out
    assert shell.compat("run", "main.py").out == expected
    assert audited.out.startswith(expected)
    (site,) = audited.report["sites"]
    (finding,) = (found for found in site["findings"] if found["code"] == "NC170")
    assert "a leaf of a State" in finding["message"] and len(finding["paths"]) == 4
    out = shell.compat("migrate", "--audit", "audit.json", "main.py").out
    assert "main.py:15: NC170 [changes numbers]" in out
    assert "with_jax_containers" not in Path("main.py").read_text()


def test_the_fix_keeps_flaxs_numbers_and_clears_the_finding(shell, capfd):
    program = PROGRAM.replace("WRITE", VALUE).replace("CALL", CALLS["jit"])
    shell.write(program)
    runpy.run_path("main.py")
    expected = capfd.readouterr().out
    fixed = program.replace("x=1.0):", "x=1.0):\n    held = jax.tree.map(lambda x: x, held)")
    audited = shell.audit(fixed.replace("nnx.jit", "compat.jit"))
    assert audited.out.startswith(expected)
    assert [verdict[2:] for verdict in audited.verdicts] == [("tree",)]


def test_a_wrapper_does_not_hide_what_the_upgrade_will_change(shell):
    call = "compat.jit(compat.with_jax_containers(write))(held)"
    audited = shell.audit(PROGRAM.replace("WRITE", VALUE).replace("CALL", call))
    assert [verdict[2:] for verdict in audited.verdicts] == [("tree", "NC170")]

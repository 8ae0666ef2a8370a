"""The lines that save or load state whose paths change."""

from pathlib import Path

import pytest
from tools.test_audit_hazards import hazards, marked, migrated


@pytest.mark.slow
def test_an_audit_names_the_lines_and_the_paths(shell, old_flax):
    result = shell.audit("""
        import os, flax.serialization as msgpack, orbax.checkpoint as ocp
        rngs, at = nnx.Rngs(0), os.path.abspath
        model = nnx.Sequential(nnx.Linear(1, 1, rngs=rngs))
        state = nnx.state(nnx.Optimizer(model, optax.sgd(0.1)))
        with ocp.StandardCheckpointer() as files, ocp.CheckpointManager(at("run")) as manager:
            files.save(at("optimizer"), state)  # advice
            files.save(at("model"), {"model": nnx.state(model), "step": 1})
            manager.save(0, args=ocp.args.Composite(a=ocp.args.StandardSave(state)))  # advice
            files.wait_until_finished(), manager.wait_until_finished()
            files.restore(at("optimizer"), state)  # advice
            manager.restore(0)  # advice
            if not state:
                manager.restore(1)  # advice
        dropout = nnx.state(nnx.Dropout(0.5, rngs=rngs)).to_pure_dict()
        saved = msgpack.to_bytes(jax.tree.map(lambda x: 0, dropout))  # advice
        msgpack.msgpack_restore(saved)  # advice
        msgpack.to_bytes(nnx.state(model).to_pure_dict())
        compat.save("new", state)
        import flax.struct
        Run = flax.struct.dataclass(type("Run", (), {"__annotations__": {"opt": object}}))
        ocp.PyTreeCheckpointer().save(at("run-state"), Run(state))  # advice
    """)
    assert migrated(shell, "NC213") == marked("main.py")
    assert len(hazards(result, "NC213")) == len(marked("main.py")) - 1
    paths = [hazard["paths"] for hazard in result.report["hazards"] if hazard["code"] == "NC213"]
    assert paths == [
        ["model"],
        ["a/model"],
        ["model"],
        ["a/model"],
        ["rngs"],
        ["rngs"],
        ["opt/model"],
    ]
    assert "compat.restore" in result.out


SOURCE = """
import orbax.checkpoint as ocp
from flax import nnx, serialization

class Trainer(nnx.Module):
    def __init__(self):
        self.files = ocp.StandardCheckpointer()

    def save(self, manager, image, state):
        self.files.save("a", state)  # advice
        manager.save(1, args=ocp.args.StandardSave(state))  # advice
        with ocp.PyTreeCheckpointer() as files:
            files.restore("a")  # advice
        serialization.from_bytes(state, b"")  # advice
        image.save("a.png")
"""


@pytest.mark.parametrize(("flax", "is_reported"), [("0.10.7", True), ("0.12.0", False)])
def test_without_an_audit_the_source_decides(shell, flax, is_reported):
    Path("a.py").write_text(SOURCE)
    Path("linen.py").write_text("import flax.serialization as s\ns.to_bytes({})\n")
    out = shell.compat("migrate", ".", f"--from-flax={flax}", "--check", "--unfold").out
    found = {line.split(": ")[0] for line in out.splitlines() if ": NC213" in line}
    assert found == {f"{name}:{line}" for name, line in marked("a.py") if is_reported}

"""A program is recorded on Flax 0.10 and migrated. Each fault that is then put in is caught."""

import shutil
import subprocess
from pathlib import Path

import jax
import pytest
from legacy import legacy_python

from compat._tools.cli.main import main
from compat_engine.adapters import flax as flax_adapter

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning:__main__|flax"),
]

PROGRAM = """\
import jax, jax.numpy as jnp, numpy as np, optax
from flax import nnx

jax.config.update("jax_threefry_partitionable", True)

class Net(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(8, 8, rngs=rngs)
        self.norm = nnx.BatchNorm(8, rngs=rngs)
        self.second = nnx.Linear(8, 8, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=nnx.Rngs(1))

    def __call__(self, x):
        return self.second(self.dropout(nnx.relu(self.norm(self.first(x)))))

@nnx.jit
def step(model, optimizer, batch):
    batch["x"] = batch["x"] / 255
    loss, grads = nnx.value_and_grad(lambda m: ((m(batch["x"]) - batch["y"]) ** 2).mean())(model)
    optimizer.update(grads)
    return loss

@nnx.jit
def predict(model, x):
    return model(x)

def main():
    model, data = Net(nnx.Rngs(0)), np.random.default_rng(0)
    mask = lambda params: jax.tree.map(lambda x: x.ndim > 1, params)
    schedule = optax.piecewise_constant_schedule(1e-3, {5: 0.5})
    optimizer = nnx.Optimizer(model, optax.adamw(schedule, weight_decay=0.01, mask=mask))
    batches = [
        {"x": data.uniform(0, 255, (16, 8)), "y": data.normal(size=(16, 8))} for _ in range(3)
    ]
    for count in range(9):
        step(model, optimizer, batches[count % 3])
        if count == 1:
            best = nnx.state(model, nnx.Param)
    nnx.update(model, best)
    model.eval()
    predict(model, batches[0]["y"])
    model.second.kernel.value *= 0.5

main()
"""
FIRST, SECOND = (f"self.{name} = nnx.Linear(8, 8, rngs=rngs)" for name in ("first", "second"))
STEP = "step(model, optimizer, batches[count % 3])"
FAULTS = {
    "learning rate": ("(1e-3,", "(1.01e-3,", "outputs", "step", 1, "model.second.kernel"),
    "late learning rate": ("5: 0.5", "5: 0.505", "outputs", "step", 6, "model.second.kernel"),
    "schedule": ("{5:", "{6:", "outputs", "step", 6, "model.second.bias"),
    "lost mask": ("mask=mask", "mask=None", "outputs", "step", 1, "model.norm.scale"),
    "shared snapshot": ("copy=True", "copy=False", "inputs", "predict", 1, "model.second.kernel"),
    "other stream": ("Rngs(1)", "Rngs(2)", "inputs", "step", 1, "model.dropout.rngs.default.key"),
    "forked stream": (
        "compat.with_old_rngs(nnx.Dropout)",
        "nnx.Dropout",
        "inputs",
        "step",
        1,
        None,
    ),
    "other seed": ("Rngs(0)", "Rngs(3)", "inputs", "step", 1, "model.first.kernel"),
    "swapped layers": (
        SECOND,
        f"{SECOND}; self.first, self.second = self.second, self.first",
        "inputs",
        "step",
        1,
        "model.first.kernel",
    ),
    "rescaled twice": (
        STEP,
        f'{STEP}; batches[count % 3]["x"] /= 255',
        "inputs",
        "step",
        4,
        "batch.x",
    ),
    "shuffled batch": ("(16, 8))}", "(16, 8))[::-1]}", "inputs", "step", 1, "batch.y"),
    "momentum": ("Norm(8,", "Norm(8, momentum=0.98,", "outputs", "step", 1, "model.norm.var"),
    "activation": ("nnx.relu", "nnx.gelu", "outputs", "step", 1, "result"),
    "no eval": ("model.eval()", "pass", "outputs", "predict", 1, "result"),
    "lost bias": (FIRST, FIRST[:-1] + ", use_bias=False)", "missing leaf", "step", 1, None),
    "lost call": ('predict(model, batches[0]["y"])', "pass", "missing call", "predict", 1, None),
    "eager write": ("*= 0.5", "*= 0.51", "module", "Net", 1, "Net.second.kernel"),
}
NEEDS_NEW_FLAX = ("forked stream", "shared snapshot")


@pytest.fixture(scope="module")
def migrated(tmp_path_factory):
    python, folder = legacy_python(), tmp_path_factory.mktemp("faults")
    (folder / "main.py").write_text(PROGRAM)
    command = [python, "-m", "compat", "record", "--output=before.rec", "main.py"]
    subprocess.run(command, cwd=folder, check=True)
    assert main(["migrate", str(folder), "--from-flax=0.10.7"]) == 1
    return folder


@pytest.fixture
def verify(migrated, shell):
    setting = jax.config.jax_threefry_partitionable

    def verify(old="", new="", *options):
        shutil.copytree(migrated, ".", dirs_exist_ok=True)
        text = Path("main.py").read_text()
        assert old in text
        Path("main.py").write_text(text.replace(old, new))
        return shell.verify(None, *options)

    yield verify
    jax.config.update("jax_threefry_partitionable", setting)


@pytest.mark.parametrize("mode", ["legacy", "shared"])
def test_the_faithful_program_passes(verify, mode):
    verdict = verify("", "", f"--mode={mode}")
    assert (verdict["status"], verdict["difference"]) == (0, None)
    assert (verdict["compared"]["calls"], verdict["compared"]["modules"]) == (10, 2)


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_caught_at_its_call(verify, name):
    old, new, kind, subject, number, path = FAULTS[name]
    if name in NEEDS_NEW_FLAX and not flax_adapter.STATE_HOLDS_VARIABLES:
        pytest.skip("this Flax neither forks nor shares")
    verdict = verify(old, new)
    found = verdict["difference"]
    assert verdict["status"] == 1
    assert (found["kind"], found["subject"], found["number"]) == (kind, subject, number)
    assert path is None or path in [leaf["path"] for leaf in found["leaves"]]


def test_a_setting_that_differs_is_named(verify):
    verdict = verify('partitionable", True', 'partitionable", False')
    assert verdict["difference"]["kind"] == "inputs"
    assert verdict["environment"]["jax_threefry_partitionable"] == ["True", "False"]


def test_a_wider_tolerance_lets_a_small_fault_pass(verify):
    assert verify("(1e-3,", "(1.01e-3,", "--rtol=0.05")["status"] == 0


def test_a_weight_that_drifts_hides_no_fault_in_later_data(verify):
    found = verify('predict(model, batches[0]["y"])', 'predict(model, batches[0]["y"] * 1.01)')
    assert [leaf["path"] for leaf in found["difference"]["leaves"]] == ["x"]

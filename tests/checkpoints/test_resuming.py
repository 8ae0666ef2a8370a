"""What Flax 0.10 saved is resumed here, with the losses that its own run went on to get."""

import json
import shutil
import subprocess
from pathlib import Path

import flax.serialization
import numpy as np
import pytest
from checkpoints import old_training
from checkpoints.old_training import HALF, TX, Net, batch
from flax import nnx
from legacy import legacy_python
from support import MODES, using

import compat

FORMATS = Path(__file__).parents[1] / "formats"
WAYS = ["compat", "orbax", "orbax-pure", "manager/3", "state.msgpack", "state.pickle"]


def source(path):
    if path.suffix == ".msgpack":
        return flax.serialization.msgpack_restore(path.read_bytes())
    return compat.unpickle_state(path) if path.suffix == ".pickle" else path


@compat.jit
def step(model, optimizer, x, target):
    def loss_fn(model):
        y = model.body(x) @ model.body.layers[0].kernel + model.head.bias
        return ((y - target) ** 2).mean()

    loss, grads = compat.value_and_grad(loss_fn, wrt=nnx.Param)(model)
    optimizer.update(model, grads)
    return loss


def objects(mode):
    model = Net(7)
    if mode == "tree":  # which allows no ties
        del model.head.kernel
    return model, compat.Optimizer(model, TX, wrt=nnx.Param)


def check_goes_on(model, optimizer, folder):
    with old_training.same_random_numbers():
        batches = map(batch, range(HALF, 2 * HALF))
        losses = [step(model, optimizer, x, np.sin(x)) for x in batches]
    np.testing.assert_allclose(losses, json.loads((folder / "losses.json").read_text()), rtol=1e-5)


def check_resumes(folder, way, mode):
    model, optimizer = compat.eval_shape(lambda: objects(mode))
    compat.restore(source(folder / way), model, at="model")
    compat.restore(source(folder / way), optimizer)
    check_goes_on(model, optimizer, folder)


@pytest.fixture(scope="module", params=["0.10.2", "0.10.7"])
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(FORMATS / f"checkpoints-flax-{request.param}.zip", folder)
    return folder


@pytest.mark.parametrize("way", WAYS)
def test_a_stored_checkpoint_resumes(stored, way, mode):
    check_resumes(stored, way, mode)


def test_a_model_and_its_optimizer_resume_together(stored, mode):
    model, optimizer = objects(mode)
    compat.restore(stored / "compat-both", {"model": model, "optimizer": optimizer})
    check_goes_on(model, optimizer, stored)


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["COMPAT_TEST_OLDEST_PYTHON", "COMPAT_TEST_LEGACY_PYTHON"])
def test_what_an_old_flax_saves_today_resumes(variable, tmp_path):
    program = [legacy_python(variable), old_training.__file__, tmp_path]
    subprocess.run(program, check=True)
    ways = [*WAYS, *(path.name for path in tmp_path.glob("orbax-keys"))]
    for mode in MODES:
        with using(mode):
            for way in ways:
                check_resumes(tmp_path, way, mode)

"""Weights from elsewhere, and checkpoints of a model that has since been edited."""

import json

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import save_file
from support import Box, Gain, Tied, contents, get, refused

import compat

ADAM = optax.adam(0.1)


def net(seed):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.Linear(2, 3, rngs=rngs))


def flat(model, separator=".", prefix="", dtype="f4"):
    return {
        prefix + separator.join(map(str, path)): np.asarray(get(leaf), dtype)
        for path, leaf in compat.flatten(model)[1]
    }


@pytest.fixture(params=["mapping", "orbax", "file", "index", "folder"])
def publish(request, tmp_path):
    def publish(weights):
        if request.param == "mapping":
            return weights
        if request.param == "orbax":
            compat.save(tmp_path / "a", weights)
            return tmp_path / "a"
        if request.param == "file":
            save_file(weights, tmp_path / "blob")
            (tmp_path / "model.safetensors").symlink_to("blob")  # as in a model hub's cache
            return tmp_path / "model.safetensors"
        files = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(weights)}
        for file in set(files.values()):
            save_file({n: x for n, x in weights.items() if files[n] == file}, tmp_path / file)
        index = tmp_path / "model.safetensors.index.json"
        index.write_text(json.dumps({"weight_map": files}), encoding="utf-8-sig")
        return index if request.param == "index" else tmp_path

    return publish


@pytest.mark.parametrize("separator", "./")
def test_flat_keys_are_paths(publish, separator, mode):
    target = compat.eval_shape(lambda: net(1))
    compat.restore(publish(flat(net(0), separator, f"net{separator}")), target, at="net")
    assert contents(target) == contents(net(0))


def test_each_misfit_names_the_option_that_helps(publish):
    weights = flat(net(0), prefix="net.", dtype="bfloat16") | {"mask": np.ones(1, bool)}
    source, target = publish(weights), net(1)
    with refused(target, match='(?s)Did you mean `at="net"`.*`rename=` to give'):
        compat.restore(source, target)
    with refused(target, match="`cast=True` to convert floating dtypes, or `rename=` to drop"):
        compat.restore(source, target, rename=lambda path: path.removeprefix("net/"))
    names = {"mask": None}
    report = compat.restore(source, target, rename=lambda p: names.get(p, p[4:]), cast=True)
    assert contents(flat(target)) == contents(flat(net(0), dtype="bfloat16"))
    assert get(target.layers[0].kernel).dtype == jnp.float32
    assert list(report.dropped) == ["mask"]
    assert report.renamed["net/layers/0/bias"] == "layers/0/bias"


def test_rename_sees_the_paths_below_at(tmp_path):
    compat.save(tmp_path / "a", {"model": Box(old=Gain(5.0)), "step": 1})
    target = Box(new=Gain())
    compat.restore(tmp_path / "a", target, at="model", rename={"old/w": "new/w"}.__getitem__)
    assert get(target.new.w) == 5


@pytest.mark.parametrize(
    ("weight", "dtype", "message"),
    [
        (np.full(1, 1e6, "f4"), "f2", "`w` has a number, which is out of range for float16"),
        (np.full(1, 1e300), "f4", "out of range for float32"),
        (np.ones(1, "i4"), "f4", r"int32\[1\] in the source"),
    ],
)
def test_a_cast_only_rounds(publish, weight, dtype, message):
    target = Gain(jnp.zeros(1, dtype))
    with refused(target, match=message):
        compat.restore(publish({"w": weight}), target, cast=True)


@pytest.mark.parametrize(
    ("rename", "message"),
    [({}, "`rename` is a dict"), (lambda path: 0, "gave 0"), (lambda path: "w", "takes both")],
)
def test_a_bad_rename_is_named(rename, message):
    with pytest.raises(compat.ArgumentError, match=message):
        compat.restore({"a": 1.0, "b": 2.0}, Gain(), rename=rename)


def test_bad_safetensors_are_named(tmp_path):
    target = net(1)
    save_file(flat(net(0)), file := tmp_path / "a.safetensors")
    file.write_bytes(file.read_bytes()[:-4])
    (tmp_path / "a.safetensors.index.json").write_text('{"weight_map": {"w": "b.safetensors"}}')
    (tmp_path / "b.safetensors.index.json").write_text("[]")
    for name, message in {
        "a.safetensors": "a.safetensors cannot be read",
        "a.safetensors.index.json": "b.safetensors cannot be read",
        "b.safetensors.index.json": "index.json cannot be read",
        "": "several sets of weights",
    }.items():
        with refused(target, error=compat.CheckpointError, match=message):
            compat.restore(tmp_path / name, target)


def test_a_target_may_have_dots_in_its_own_keys():
    target = {"lr 0.1": {"w": 0}}
    compat.restore({"lr 0.1.w": 1}, target, rename=str)
    assert target == {"lr 0.1": {"w": 1}}


def test_tied_weights_fill_an_untied_model(tmp_path, mode):
    compat.save(tmp_path / "a", Box(first=(tied := Tied(5.0)), second=tied))
    target = Box(first=Box(a=Gain(), b=Gain()), second=Box(a=Gain(), b=Gain()))
    report = compat.restore(tmp_path / "a", target)
    assert report.copied == dict.fromkeys(["first/b/w", "second/a/w", "second/b/w"], "first/a/w")
    get(target.first.a.w).delete()  # as a donation does
    assert get(target.first.b.w) == get(target.second.a.w) == get(target.second.b.w) == 5


@pytest.mark.parametrize("options", [{}, {"rename": lambda path: None if "a" in path else path}])
def test_a_tied_weight_is_found_under_any_of_its_paths(tmp_path, options):
    compat.save(tmp_path / "a", Tied(5.0))
    compat.restore(tmp_path / "a", target := Box(b=Gain()), **options)
    compat.restore(tmp_path / "a", alone := Gain(), at="b", **options)
    assert get(target.b.w) == get(alone.w) == 5


def test_a_cycle_is_saved_once(tmp_path):
    def ring(w):
        model = Box(child=Gain(w))
        model.child.parent = model
        return model

    compat.save(tmp_path / "a", ring(5.0))
    compat.restore(tmp_path / "a", target := ring(0.0))
    assert contents(target) == contents(ring(5.0))


@pytest.mark.parametrize("was_wrapped", [False, True])
def test_wrapping_a_layer_changes_nothing(tmp_path, was_wrapped, mode):
    def start(seed, is_wrapped):
        model = Box(block=compat.remat(net(seed)) if is_wrapped else net(seed))
        return model, compat.Optimizer(model, ADAM, wrt=nnx.Param)

    def step(model, optimizer):
        loss, grads = compat.value_and_grad(
            lambda m: (m.block(jnp.ones(2)) ** 2).sum(), wrt=nnx.Param
        )(model)
        optimizer.update(model, grads)
        return loss

    saved, target = start(0, was_wrapped), start(1, not was_wrapped)
    step(*saved)
    compat.save(tmp_path / "a", saved)
    compat.restore(tmp_path / "a", target)
    for _ in range(2):
        np.testing.assert_allclose(step(*target), step(*saved), rtol=1e-6)


@pytest.mark.parametrize("was_wrapped", [False, True])
def test_wrapping_a_tied_layer_keeps_the_optimizers_state(tmp_path, was_wrapped, graph_mode):
    def start(is_wrapped):
        model = Tied(3.0)
        model.a = compat.remat(model.a) if is_wrapped else model.a
        return model, compat.Optimizer(model, ADAM, wrt=nnx.Param)

    def step(model, optimizer):
        optimizer.update(model, compat.grad(lambda m: m(1.0) ** 2, wrt=nnx.Param)(model))
        return get(model.b.w)

    saved, target = start(was_wrapped), start(not was_wrapped)
    step(*saved)
    compat.save(tmp_path / "a", saved)
    compat.restore(tmp_path / "a", target)
    assert step(*target) == step(*saved)

import contextlib
import inspect
import pickle

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import Box, Gain, Meter, Tied, X, close, contents, get, refused, using

import compat

INPUTS = np.linspace(-1, 2, 12, dtype=np.float32).reshape(4, 3) ** 2
KERNEL = np.linspace(-1, 1, 6, dtype=np.float32).reshape(3, 2)
TX = optax.sgd(0.1, momentum=0.9)


def square(model):
    return (model(X) ** 2).mean()


def plain_training(loss, params, tx=TX, steps=3):
    @jax.jit
    def step(params, state):
        value, grads = jax.value_and_grad(loss)(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    state, losses = tx.init(params), []
    for _ in range(steps):
        params, state, value = step(params, state)
        losses.append(value)
    return losses


class Network(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        linear = nnx.Linear(3, 2, kernel_init=lambda *_: jnp.asarray(KERNEL), rngs=rngs)
        self.layers = compat.List([linear, nnx.BatchNorm(2, momentum=0.5, rngs=rngs), jnp.tanh])

    def __call__(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def network_loss(model):
    return ((model(INPUTS) - 0.5) ** 2).mean()


@pytest.fixture(scope="module")
def plain_losses():
    def loss(params):
        kernel, bias, scale, shift = params
        y = INPUTS @ kernel + bias
        y = (y - y.mean(0)) / jnp.sqrt(y.var(0) + 1e-5) * scale + shift
        return ((jnp.tanh(y) - 0.5) ** 2).mean()

    return plain_training(loss, (KERNEL, jnp.zeros(2), jnp.ones(2), jnp.zeros(2)))


def training_step(loss, **options):
    @compat.jit
    def step(model, optimizer):
        value, grads = compat.value_and_grad(loss, **options)(model)
        optimizer.update(model, grads)
        return value

    return step


@pytest.mark.parametrize("options", [{}, {"wrt": nnx.Param}], ids=["whole", "wrt"])
def test_a_model_trains_as_in_plain_jax(mode, options, plain_losses):
    model, step = Network(), training_step(network_loss, **options)
    optimizer = compat.Optimizer(model, TX, wrt=nnx.Param)
    losses = [step(model, optimizer)]
    close(get(model.layers[1].mean), 0.5 * (INPUTS @ KERNEL).mean(0))
    losses += [step(model, optimizer) for _ in range(2)]
    close(losses, plain_losses)
    assert get(optimizer.step) == 3


def flax_switches_off():
    stack = contextlib.ExitStack()
    for name in ("set_graph_mode", "set_graph_updates"):
        if hasattr(nnx, name):
            stack.enter_context(getattr(nnx, name)(False))
    return stack


def test_tied_weights_train_with_flaxs_switches_off(graph_mode):
    with flax_switches_off():
        model, step = Tied(0.5), training_step(square)
        optimizer = compat.Optimizer(model, TX, wrt=nnx.Param)
        losses = [step(model, optimizer) for _ in range(2)]
        value, grads = compat.value_and_grad(square)(model)
        optimizer.update(model, grads)
        losses += [value, square(model)]
    close(losses, plain_training(lambda w: ((w * w * X) ** 2).mean(), jnp.array(0.5), steps=4))
    assert model.a.w is model.b.w


def test_the_keyword_also_governs_update():
    model = Box(a=Gain(), b=Gain())
    strict, lenient = (compat.Optimizer(model, TX, wrt=nnx.Param, graph=g) for g in (False, True))
    grads = compat.state(model, copy=True)
    model.c = model.b
    with refused(model, strict, error=compat.AliasError):
        strict.update(model, grads)
    with using("tree"):
        lenient.update(model, grads)
    close(get(model.c.w), 1.8)


def test_flaxs_own_optimizer_trains_in_legacy_mode(plain_losses):
    """On Flax 0.10 it holds the model, which is then reached by two paths."""
    holds_model = "model" not in inspect.signature(nnx.Optimizer.update).parameters
    model = Network()
    optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)

    @compat.jit
    def step(model, optimizer):
        value, grads = compat.value_and_grad(network_loss)(model)
        optimizer.update(*([grads] if holds_model else [model, grads]))
        return value

    with using("legacy"):
        close([step(model, optimizer) for _ in range(3)], plain_losses)


def test_the_state_paths_are_the_same_on_every_release():
    optimizer = compat.Optimizer(Box(a=compat.List([Meter()])), optax.adam(0.1), wrt=nnx.Param)
    assert isinstance(optimizer, nnx.Optimizer)
    assert not hasattr(optimizer, "model")
    assert compat.flatten(optimizer)[1].paths == (
        ("opt_state", 0, "count"),
        ("opt_state", 0, "mu", "a", 0, "w"),
        ("opt_state", 0, "nu", "a", 0, "w"),
        ("step",),
    )


@pytest.mark.parametrize(
    "grads",
    [{"w": jnp.array(3.0)}, compat.state(Meter(3.0)), Meter(3.0)],
    ids=["arrays", "state", "module"],
)
def test_update_ignores_what_wrt_leaves_out_and_returns_the_updates(grads):
    model = Meter(2.0)
    updates = compat.Optimizer(model, TX, wrt=nnx.Param).update(model, grads)
    close([updates["w"], get(model.w), get(model.calls)], [-0.3, 1.7, 0])


def test_keywords_reach_the_transformation():
    model = Gain(2.0)
    optimizer = compat.Optimizer(model, optax.polyak_sgd(), wrt=nnx.Param)
    optimizer.update(model, Gain(4.0), value=8.0)
    close(get(model.w), 2.0 - 8.0 / 4.0**2 * 4.0)


def test_labels_freeze_part_of_a_model():
    model = Box(a=Gain(2.0), b=Gain(2.0))
    labels = nnx.State({"a": "train", "b": "freeze"})
    tx = optax.multi_transform({"train": TX, "freeze": optax.set_to_zero()}, labels)
    optimizer = compat.Optimizer(model, tx, wrt=nnx.Param)
    compat.jit(lambda m, o: o.update(m, compat.clone(m)))(model, optimizer)
    close([get(model.a.w), get(model.b.w)], [1.8, 2.0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, o: compat.Optimizer(m, TX), "`wrt`"),
        (lambda m, o: o.update(compat.state(m)), r"update\(model, grads\)"),
        (lambda m, o: o.update(m, {"a": Gain()}), r"no gradient for `model\.b\.w`"),
        (lambda m, o: jax.jit(lambda: o.update(compat.clone(m), m))(), r"optimizer\.step"),
    ],
)
def test_a_bad_call_changes_nothing(call, message):
    model = Box(a=Gain(), b=Gain())
    optimizer = compat.Optimizer(model, TX, wrt=nnx.Param)
    with refused(model, optimizer, match=message):
        call(model, optimizer)


def test_training_resumes_from_an_orbax_checkpoint(tmp_path, plain_losses):
    import orbax.checkpoint as ocp

    def fresh():
        model = Network()
        return {"model": model, "optimizer": compat.Optimizer(model, TX, wrt=nnx.Param)}

    saved, restored, step = fresh(), fresh(), training_step(network_loss)
    step(**saved)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step-1", compat.state(saved))
        checkpointer.wait_until_finished()
        target = compat.state(compat.eval_shape(fresh))
        compat.update(restored, checkpointer.restore(tmp_path / "step-1", target))
    got, want = (compat.flatten(x, with_paths=False)[1] for x in (restored, saved))
    assert contents(got) == contents(want)
    close([step(**restored) for _ in range(2)], plain_losses[1:])


def test_a_filter_that_matches_nothing_is_refused(mode):
    with pytest.raises(compat.ArgumentError, match=r"`wrt=BatchStat`.* 1 Param, 1 Tally"):
        compat.Optimizer(Meter(), TX, wrt=nnx.BatchStat)
    with pytest.raises(compat.ArgumentError, match="no Variable"):
        compat.Optimizer(Box(w=jnp.ones(2)), TX, wrt=nnx.Param)


def test_an_optimizer_that_has_come_to_match_nothing_loads_but_takes_no_step():
    optimizer = compat.Optimizer(model := Gain(), TX, wrt=nnx.Param)
    optimizer.wrt = nnx.BatchStat
    loaded = pickle.loads(cloudpickle.dumps(optimizer))
    with refused(model, loaded, match="matches nothing"):
        loaded.update(model, Gain())


def test_an_old_optimizer_of_nothing_warns_and_runs_as_it_did():
    with pytest.warns(UserWarning, match="matches nothing"):
        optimizer = compat.OldOptimizer(Gain(), TX, nnx.BatchStat)
    optimizer.update(nnx.State({}))
    assert get(optimizer.step) == 1


def take_step(model, optimizer):
    optimizer.update(model, compat.state(model, nnx.Param, copy=True))


SURGERY = {
    "`model.c.w` is new": lambda model: setattr(model, "c", Gain()),
    "`model.b.w` is gone": lambda model: delattr(model, "b"),
    "`model.b.w` has another shape": lambda model: setattr(model, "b", Gain(np.ones(3, "f4"))),
    "`model.d.w` has another shape": lambda model: setattr(model, "d", Gain(np.ones(1, "f4"))),
}


@pytest.mark.parametrize("step", [take_step, compat.jit(take_step)], ids=["eager", "jit"])
@pytest.mark.parametrize("problem", SURGERY)
def test_surgery_is_named_and_the_remedy_keeps_the_old_state(problem, step):
    model = Box(a=Gain(2.0), b=Gain(np.ones(2, "f4")), d=Gain(np.ones(2, "f4")))
    old = compat.Optimizer(model, TX, wrt=nnx.Param)
    step(model, old)
    SURGERY[problem](model)
    with refused(model, old, error=compat.StructureError, match=rf"made:\n  {problem}\nMake"):
        step(model, old)
    new = compat.Optimizer(model, TX, wrt=nnx.Param)
    compat.restore(compat.state(old), new, strict=False)
    step(model, new)
    close(get(model.a.w) ** 2 / 2, plain_training(lambda w: w**2 / 2, jnp.array(2.0))[-1])


def test_surgery_is_named_despite_labels_for_the_old_model():
    model = Box(a=Gain(), b=Gain())
    tx = optax.multi_transform({0: TX, 1: optax.set_to_zero()}, nnx.State({"a": 0, "b": 1}))
    optimizer = compat.Optimizer(model, tx, wrt=nnx.Param)
    model.c = Gain()
    with refused(model, optimizer, match=r"made:\n  `model.c.w` is new\nMake"):
        take_step(model, optimizer)


def test_an_old_optimizer_names_surgery_too():
    optimizer = compat.OldOptimizer(model := Box(a=Gain()), TX)
    model.c = Gain()
    with refused(optimizer, match=r"made:\n  `model.c.w` is new\nMake"):
        optimizer.update(compat.state(model, copy=True))


def test_another_failure_of_a_step_keeps_its_error():
    model = Gain(np.ones((4, 4), "f4"))
    tx = optax.chain(optax.scale_by_factored_rms(min_dim_size_to_factor=2), optax.polyak_sgd())
    with refused(model, error=TypeError, match="value"):
        take_step(model, compat.Optimizer(model, tx, wrt=nnx.Param))

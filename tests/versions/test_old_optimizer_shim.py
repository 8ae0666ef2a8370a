"""`compat.OldOptimizer`, against plain Optax and, where it is installed, the Flax 0.10 class."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from support import Box, Gain, Meter, Tally, Tied, X, close, contents, get, refused, using

import compat
from compat_engine.adapters import flax as flax_adapter

ADAM = optax.adam(0.1)


def pair():
    return Box(a=Gain(2.0), b=Meter(-1.5))


def loss(model):
    return ((get(model.a.w) * X + get(model.b.w)) ** 2).mean()


def plain_loss(params):
    return ((params["a"]["w"]["value"] * X + params["b"]["w"]["value"]) ** 2).mean()


def by_path(yes, no):
    """As on Flax 0.10, the last key of a path is that of the Variable's value."""
    return lambda tree: jax.tree_util.tree_map_with_path(
        lambda path, _: yes if path[-3].key == "a" else no, tree
    )


def by_value(params, yes, no):
    return jax.tree.map(lambda x: yes if x > 0 else no, params)


def frozen(labels):
    return optax.multi_transform({"train": ADAM, "freeze": optax.set_to_zero()}, labels)


TRANSFORMATIONS = {
    "mask": lambda p: optax.adamw(0.1, weight_decay=0.5, mask=by_value(p, True, False)),
    "path mask": lambda p: optax.adamw(0.1, weight_decay=0.5, mask=by_path(True, False)),
    "labels": lambda p: frozen(by_value(p, "train", "freeze")),
    "accumulated": lambda p: optax.MultiSteps(frozen(by_path("train", "freeze")), 2),
    "injected": lambda p: optax.inject_hyperparams(optax.sgd)(0.1, momentum=0.9),
}


def plain_training(make, **extra):
    params = {"a": {"w": {"value": jnp.array(2.0)}}, "b": {"w": {"value": jnp.array(-1.5)}}}
    tx = make(params)

    @jax.jit
    def step(params, state):
        value, grads = jax.value_and_grad(plain_loss)(params)
        more = {"value": value, "grad": grads, **extra} if extra else {}
        updates, state = tx.update(grads, state, params, **more)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for _ in range(3):
        params, state = step(params, state)
    return jax.tree.leaves(params)


def weights(model):
    return [get(model.a.w), get(model.b.w)]


@compat.jit
def step(optimizer):
    optimizer.update(grads=compat.grad(loss, wrt=nnx.Param)(optimizer.model))


@pytest.mark.parametrize("make", TRANSFORMATIONS.values(), ids=TRANSFORMATIONS)
def test_optax_sees_the_tree_of_the_state(make):
    model = pair()
    optimizer = compat.OldOptimizer(model, make(compat.state(model, nnx.Param)))
    with using("tree"):
        for _ in range(3):
            step(optimizer)
    close(weights(model), plain_training(make))
    assert get(optimizer.step) == 3


@pytest.mark.skipif(flax_adapter.STATE_HOLDS_VARIABLES, reason="needs the class of Flax 0.10")
@pytest.mark.parametrize("make", TRANSFORMATIONS.values(), ids=TRANSFORMATIONS)
def test_the_state_has_the_paths_classes_and_metadata_of_flaxs(make):
    tx = make(nnx.state(pair(), nnx.Param))
    ours, flaxs = (nnx.state(cls(pair(), tx)) for cls in (compat.OldOptimizer, nnx.Optimizer))
    assert jax.tree.structure(ours) == jax.tree.structure(flaxs)


def test_extra_arguments_get_and_take_states():
    def make(_):
        return optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5))

    model = pair()
    optimizer = compat.OldOptimizer(model, make(None))

    @compat.jit
    def search(optimizer):
        graphdef, _, rest = compat.split(optimizer.model, nnx.Param, ...)
        value, grads = compat.value_and_grad(loss, wrt=nnx.Param)(optimizer.model)
        optimizer.update(
            grads, value=value, grad=grads, value_fn=lambda p: loss(compat.merge(graphdef, p, rest))
        )

    for _ in range(3):
        search(optimizer)
    close(weights(model), plain_training(make, value_fn=plain_loss))


def test_the_gradient_of_every_mode_is_taken(mode):
    model = Gain(2.0)
    compat.OldOptimizer(model, optax.sgd(0.1)).update(compat.grad(lambda m: m(3.0))(model))
    close(get(model.w), 1.7)


def test_wrt_may_be_positional_and_variables_keep_their_metadata():
    model = Box(w=nnx.Param(jnp.array(2.0)), t=Tally(jnp.array(2.0), group="x"))
    optimizer = compat.OldOptimizer(model, optax.sgd(0.1, momentum=0.9), Tally)
    optimizer.update(compat.state(model, Tally))
    close([get(model.w), get(model.t)], [2.0, 1.8])
    assert model.t.group == optimizer.opt_state[0].trace["t"].group == "x"


def test_tied_weights_train_once_in_any_context():
    model = Tied(2.0)
    with using("tree"):
        compat.OldOptimizer(model, optax.sgd(0.1)).update(compat.state(model, graph=True))
    close(get(model.b.w), 1.8)


def test_beside_its_model_it_needs_a_graph_mode():
    model = pair()
    optimizer = compat.OldOptimizer(model, ADAM)
    both = compat.jit(lambda m, o: o.update(compat.grad(loss, wrt=nnx.Param)(m)))
    with using("tree"), refused(optimizer, error=compat.AliasError):
        both(model, optimizer)
    with using("shared"):
        both(model, optimizer)
    close(weights(model), [1.9, -1.4])


def test_a_subclass_may_keep_any_state(mode):
    class Learner(compat.OldOptimizer[Box]):
        def __init__(self, model):
            self.meters = {"steps": Meter()}
            super().__init__(model, ADAM)

        def update(self, *, grads):
            self.meters["steps"](1.0)
            super().update(grads)

    learner = Learner(pair())
    step(learner)
    assert isinstance(learner, nnx.Optimizer)
    close([*weights(learner.model), get(learner.meters["steps"].calls)], [1.9, -1.4, 1])


def test_a_container_can_be_the_model():
    models = [Gain(2.0), Gain(3.0)]
    optimizer = compat.OldOptimizer(models, optax.sgd(0.1))
    compat.jit(lambda o: o.update(compat.state(o.model)))(optimizer)
    close([get(model.w) for model in models], [1.8, 2.7])


def test_the_state_paths_are_those_of_the_old_flax():
    assert compat.flatten(compat.OldOptimizer(Gain(), ADAM))[1].paths == (
        ("model", "w"),
        ("opt_state", 0, "count"),
        ("opt_state", 0, "mu", "w"),
        ("opt_state", 0, "nu", "w"),
        ("step",),
    )


def test_training_resumes_from_an_orbax_checkpoint(tmp_path):
    import orbax.checkpoint as ocp

    saved, restored = (compat.OldOptimizer(pair(), ADAM) for _ in range(2))
    step(saved)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step-1", compat.state(saved))
        checkpointer.wait_until_finished()
        compat.update(restored, checkpointer.restore(tmp_path / "step-1", compat.state(restored)))
    assert contents(restored.model) == contents(saved.model)
    step(restored)
    step(restored)
    close(weights(restored.model), plain_training(lambda _: ADAM))


def test_a_weight_of_another_shape_is_refused_though_its_state_would_broadcast():
    model = Box(head=Gain(jnp.ones(3)))
    optimizer = compat.OldOptimizer(model, optax.adam(0.1))
    model.head = Gain(jnp.ones(1))
    with refused(model, error=compat.StructureError, match="head.w` has another shape"):
        optimizer.update(compat.state(model, copy=True))

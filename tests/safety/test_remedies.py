"""Following an error's advice gives the right result."""

import re
import types

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from support import Box, Gain, Meter, Tally, Tied, X, close, get, needs_refs, refused

import compat


def slopes(loss, *args, **options):
    return jax.tree.leaves(compat.grad(loss, wrt=nnx.Param, **options)(*args))


def test_each_remedy_for_an_alias_keeps_the_tie():
    tied = Tied(3.0)
    with refused(tied, error=compat.AliasError, match="keep the tie") as caught:
        slopes(lambda m: m(X).sum(), tied, graph=False)
    assert "clone" not in str(caught.value)
    with refused(tied, error=compat.AliasError, match="pass a shared argument once"):
        slopes(lambda a, b: b(a(X)).sum(), tied.a, tied.a, graph=False)

    class Borrowing(nnx.Module):
        def __call__(self, x, w):
            return get(w) * x

    held_once = Box(a=Gain(3.0), b=Borrowing())
    want = [jax.grad(lambda w: (w * w * X).sum())(3.0)]
    close(slopes(lambda m: m.b(m.a(X), m.a.w).sum(), held_once, graph=False), want)
    close(slopes(lambda a: a(a(X)).sum(), tied.a, graph=False), want)
    close(slopes(lambda m: m(X).sum(), tied, graph=True), want)


def test_a_value_in_place_of_a_second_prefix_keeps_the_tie(mode):
    def loss(m):
        return compat.vmap(lambda a, b: get(a) * b, in_axes=(0, None))(m.w, get(m.w)).sum()

    close(slopes(loss, Gain(X)), [jax.grad(lambda w: jnp.outer(w, w).sum())(X)])


class Trainer:
    def __init__(self):
        self.model = Meter(2.0)

    def step(self, x):
        return self.model(x)

    static_step = compat.jit(step, static_argnums=0)


class ModuleTrainer(Trainer, nnx.Module):
    pass


STEPS = {"bound": lambda t: compat.jit(t.step), "static": lambda t: t.static_step}


@pytest.mark.parametrize("jitted", STEPS.values(), ids=STEPS)
def test_a_plain_trainer_is_told_what_it_can_pass(jitted, mode):
    trainer, module = Trainer(), ModuleTrainer()
    with refused(
        trainer.model,
        error=compat.CapturedWriteError,
        match=r"Pass `self\.model` as.*Trainer.*`nnx\.Module`",
    ) as caught:
        jitted(trainer)(X)
    assert ("ref=True" in str(caught.value)) == hasattr(nnx, "var_defaults")
    close(compat.jit(lambda model, x: model(x))(trainer.model, X), 2 * X)
    close(jitted(module)(X), 2 * X)
    assert get(trainer.model.calls) == get(module.model.calls) == 1


@needs_refs
@pytest.mark.parametrize("jitted", STEPS.values(), ids=STEPS)
def test_a_plain_trainer_can_write_to_a_ref(jitted, mode):
    class Counting(Box):
        def __call__(self, x):
            self.calls[...] += 1

    trainer = Trainer()
    trainer.model = Counting(calls=Tally(jnp.array(0), ref=True))
    step = jitted(trainer)
    step(X), step(X)
    assert trainer.model.calls[...] == 2


@pytest.mark.parametrize(
    ("hold", "use", "passed"),
    [
        (lambda t: {"a": t}, lambda held: held["a"].model(X), "held['a'].model"),
        (lambda t: Box(helper=t), lambda held: held.helper.model(X), "held.helper.model"),
        (lambda t: Box(model=t.model), lambda held: held.model(X), "held"),
        (lambda t: types.SimpleNamespace(m=t.model), lambda held: held.m(X), "held.m"),
    ],
)
def test_what_is_to_be_passed_lies_below_every_plain_holder(hold, use, passed):
    held = hold(trainer := Trainer())
    with refused(
        trainer.model, error=compat.CapturedWriteError, match=re.escape(f"Pass `{passed}` as")
    ):
        compat.jit(lambda: use(held))()

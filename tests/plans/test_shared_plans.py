"""Transforms that are made anew at each call share plans, and see all that a walk would."""

import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from plans.structures import CHANGES, Config, Frozen, Meddler, model
from support import Box, Gain, Meter, X, close, contents, get, using

import compat
from compat_engine.plan import shared
from compat_engine.plan.recent import Recent

pytestmark = pytest.mark.usefixtures("no_plans", "halves")
OFTEN = range(5)
EAGER = {
    "vmap": lambda f, m: compat.vmap(lambda m, _: f(m), in_axes=(None, 0))(m, X),
    "grad": lambda f, m: compat.grad(lambda x, m: x * f(m))(1.0, m),
}
eagerly = pytest.mark.parametrize("run", EAGER.values(), ids=EAGER)


@pytest.fixture
def walks(monkeypatch):
    seen, walk = [], shared.walk
    monkeypatch.setattr(shared, "walk", lambda *args: seen.append(1) or walk(*args))
    return seen


@eagerly
def test_a_structure_that_comes_again_is_not_walked(mode, run, walks):
    for w in OFTEN:
        walks.clear()
        m = Meter(float(w))
        assert (run(lambda m: m(3.0), m) == 3.0 * w).all()
        assert get(m.calls) == 1
    assert not walks


@pytest.mark.parametrize("is_inside", [False, True], ids=["between calls", "in the function"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_gives_what_it_gives_without_a_plan(name, is_inside, monkeypatch, walks):
    def outcome(m):
        def function(inner):
            if is_inside:
                CHANGES[name](inner)
            seen.append(repr(contents(inner)))
            return 1.0

        seen = []
        if not is_inside:
            CHANGES[name](m)
        try:
            EAGER["vmap"](function, m)
        except compat.CompatError as error:
            seen.append(str(error))
        return seen, repr(contents(m))

    with using("legacy"):
        with monkeypatch.context() as patch:
            patch.setattr(Recent, "missed", lambda *_: None)
            expected = outcome(model())
        m = model()
        for _ in OFTEN:
            walks.clear()
            EAGER["vmap"](lambda m: 1.0, m)
        assert not walks
        assert outcome(m) == expected


@eagerly
@pytest.mark.parametrize("make", [Meddler, lambda: Frozen(1.0)])
def test_the_function_gets_the_callers_own_static_objects(mode, run, make):
    def function(inner):
        seen.extend([inner.value, inner.items[0], inner.w.note])
        return 1.0

    for _ in OFTEN:
        seen, own = [], [make(), make(), make()]
        m = Box(value=own[0], items=(own[1],), w=nnx.Param(X, note=own[2]))
        for _ in OFTEN:
            run(function, m)
        assert list(map(id, seen)) == list(map(id, own)) * len(OFTEN)


@eagerly
def test_the_function_gets_the_attributes_in_their_order(mode, run):
    def function(inner):
        seen.append([name for name in vars(inner) if len(name) == 1])
        return 1.0

    seen = []
    for order in ["ab"] * 5 + ["ba"]:
        run(function, Box(**{name: Gain() for name in order}))
    assert seen[-2:] == [["a", "b"], ["b", "a"]]


@eagerly
def test_a_plan_keeps_nothing_past_a_collection(run):
    m = Box(layer=Gain(), value=Meddler())
    for _ in OFTEN:
        run(lambda m: m.layer(1.0), m)
    assert shared._recent.plans
    references = list(map(weakref.ref, (m, m.value, get(m.layer.w))))
    del m
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


@eagerly
@pytest.mark.parametrize(
    "wrap, call",
    [
        (Config, lambda config: config.sizes(1.0)),
        (functools.partial, lambda partial: partial(1.0)),
        (lambda f: getattr(f, "__call__", f), lambda method: method(1.0)),  # noqa: B004
    ],
    ids=["dataclass", "partial", "method"],
)
def test_what_was_a_leaf_is_entered_once_it_holds_a_module(mode, run, wrap, call):
    class Plain:
        def __call__(self, x):
            return x

    for _ in OFTEN:
        run(call, wrap(Plain()))
    run(call, wrap(m := Meter()))
    assert get(m.calls) == 1


def test_a_clone_copies_a_module_in_what_was_a_leaf():
    for _ in OFTEN:
        compat.clone([Config(1)])
    assert compat.clone([Config(m := Gain())])[0].sizes is not m


@eagerly
def test_what_was_static_is_entered_once_it_holds_a_module(mode, run):
    m = Box(act=functools.partial(lambda x, meter=float: meter(x)))
    for _ in OFTEN:
        run(lambda m: m.act(1.0), m)
    meter = m.act.keywords["meter"] = Meter()
    run(lambda m: m.act(1.0), m)
    assert get(meter.calls) == 1


def test_an_array_of_text_is_static_where_numbers_were_traced(mode):
    for names in [np.arange(2)] * 5 + [np.array(["a", "b", "c"])]:
        close(compat.jit(lambda m: len(m.names))(Box(names=names)), len(names))


@eagerly
def test_a_value_that_cannot_be_planned_is_walked(mode, run):
    class Unlisted(list):
        def __iter__(self):
            raise RuntimeError("mine")

    vars(m := Meter())["value"] = Unlisted()
    for _ in range(9):
        run(lambda m: m(1.0), m)
    assert get(m.calls) == 9


def test_a_filter_is_asked_again_unless_it_is_a_class(mode):
    class Tagged(nnx.Param):
        tag = "train"

    m = Box(a=Tagged(X), b=nnx.Param(X, tag="train"))
    for tag in ["train"] * 5 + ["frozen"]:
        Tagged.tag = tag
        gradients = compat.grad(lambda m: (get(m.a) * get(m.b)).sum(), wrt="train")(m)
        assert list(gradients) == (["a", "b"] if tag == "train" else ["b"])


def test_a_compiled_stage_keeps_no_argument():
    m = Gain(jnp.ones(3))
    compiled, reference = compat.jit(Gain.__call__).lower(m, X).compile(), weakref.ref(get(m.w))
    del m
    gc.collect()
    assert reference() is None and compiled.out_info.shape == (3,)


def test_a_plan_keeps_no_tracer(mode):
    def outer(x):
        m = Box(layer=Gain(), shift=lambda y: y + x)
        return sum(compat.vmap(lambda m, y: m.shift(y), in_axes=(None, 0))(m, X) for _ in OFTEN)

    with jax.checking_leaks():
        close(jax.jit(outer)(jnp.ones(())), 5 * (X + 1))

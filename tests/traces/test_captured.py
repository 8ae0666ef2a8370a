"""Captured modules: what counts as read, and what tracing leaves alone."""

import argparse
import dataclasses
import functools
import gc
import inspect
import operator
import pickle
import sys
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safety.crossings import ONE, across
from scipy.sparse import csr_matrix
from support import Box, Gain, Meter, X, close, data, get, put, refused

import compat

changes_a_capture = pytest.mark.filterwarnings("ignore::compat.CaptureWarning")


def bump(model):
    put(model.w, get(model.w) + 1)


@changes_a_capture
def test_a_global_that_is_defined_after_a_failed_call_is_watched():
    names = {}
    exec("def forward(x): return model(x)", names)
    forward = compat.jit(names["forward"])
    with pytest.raises(NameError):
        forward(ONE)
    names["model"] = Gain(1.0)
    forward(ONE)
    bump(names["model"])
    close(forward(ONE), 2 * ONE)


@changes_a_capture
def test_a_static_self_is_watched():
    class Trainer:
        model = None

        @compat.jit(static_argnums=0)
        def predict(self, x):
            return x if self.model is None else self.model(x)

    trainer = Trainer()
    for edit in (int, lambda: setattr(trainer, "model", Gain()), lambda: bump(trainer.model)):
        edit()
        close(trainer.predict(ONE), trainer.model(ONE) if trainer.model else ONE)


@changes_a_capture
def test_a_module_is_seen_where_there_was_none():
    teacher, layers = None, [jnp.negative]

    def f(x):
        x = functools.reduce(lambda x, layer: layer(x), layers, x)
        return x if teacher is None else teacher(x)

    jitted = compat.jit(f)
    jitted(ONE)
    teacher = Gain(3.0)
    close(jitted(ONE), f(ONE))
    layers.append(Gain(5.0))
    close(jitted(ONE), f(ONE))


class Slots:
    teacher = None

    def __init__(self, **attributes):
        vars(self).update(attributes)


def apply_all(found, x):
    return functools.reduce(lambda x, f: f(x) if isinstance(f, Gain) else x, found, x)


# What is captured, how the function finds the candidates in it, and how a module is put there.
VACANCIES = {
    "long list": (lambda: [None] * 30_000, list, lambda h, m: h.__setitem__(12_345, m)),
    "long dict": (lambda: dict.fromkeys(range(99), 0.5), dict.values, lambda h, m: h.update(a=m)),
    "nested": (lambda: [([0],), ([0],)], lambda h: h[-1][0], lambda h, m: h[1][0].append(m)),
    "beside functions": (lambda: [apply_all] * 40, list, lambda h, m: h.append(m)),
    "number": (lambda: Slots(a=1.0), lambda h: [h.a], lambda h, m: setattr(h, "a", m)),
    "default": (Slots, lambda h: [h.teacher], lambda h, m: setattr(h, "teacher", m)),
    "objects": (
        lambda: [Slots(a=None) for _ in range(20)],
        lambda h: [each.a for each in h],
        lambda h, m: setattr(h[19], "a", m),
    ),
    "new list": (lambda: Slots(a=None), lambda h: h.a or [], lambda h, m: setattr(h, "a", [m])),
    "any attribute": (Slots, lambda h: vars(h).values(), lambda h, m: setattr(h, "a", m)),
    "partial": (
        lambda: Slots(a=functools.partial(list, ())),
        lambda h: h.a(),
        lambda h, m: setattr(h, "a", functools.partial(list, [m])),
    ),
    "new tuple": (lambda: Slots(a=(0, 1)), lambda h: h.a, lambda h, m: setattr(h, "a", (0, m))),
}


@changes_a_capture
@pytest.mark.parametrize(("make", "find", "place"), VACANCIES.values(), ids=VACANCIES)
def test_a_module_is_seen_in_any_place_that_was_read(make, find, place):
    holder = make()
    f = compat.jit(lambda x: apply_all(find(holder), x), max_traces=2)
    assert f(ONE) == f(ONE) == ONE
    place(holder, Gain(3.0))
    assert f(ONE) == f(ONE) == 3 * ONE


@across("jit", "grad", "cond")
def test_data_that_is_only_counted_is_not_searched_at_each_call(wrap, monkeypatch):
    trainer, looked_at = Slots(data=[{"x": [n]} for n in range(9)]), []
    f = wrap(lambda _, x: (lambda t: x / len(t.data))(trainer))
    f(Box(), ONE)
    original = gc.get_referents
    monkeypatch.setattr(gc, "get_referents", lambda *xs: looked_at.extend(xs) or original(*xs))
    close(f(Box(), ONE), ONE / 9)
    assert not any(each is trainer.data[0] for each in looked_at)


def test_captured_data_is_not_kept_alive():
    data = [jnp.ones(3)]
    f = compat.jit(lambda x: x / len(list(data)))
    f(ONE), f(ONE)
    array = weakref.ref(data.pop())
    assert array() is None


@across("grad", "cond")
def test_a_write_to_a_module_in_nested_data_is_refused_by_name(wrap):
    nets = [[{"meter": Meter()}]]
    with refused(nets, error=compat.CapturedWriteError, match=r"nets\[0\]\[0\]"):
        wrap(lambda _, x: list(nets)[0][0]["meter"](x))(Box(), ONE)  # noqa: RUF015


@dataclasses.dataclass
class Settings:
    scale: float = 1.0


def scale_of(holder):
    return (lambda scale: scale)(**vars(holder))


DETAILS = {
    "config": (Settings, lambda v: v.scale, lambda v: setattr(v, "scale", 2.0)),
    "array": (lambda: np.ones(2), lambda v: v[0], lambda v: v.fill(2)),
    "plain object": (lambda: Slots(scale=1.0), scale_of, lambda v: setattr(v, "scale", 2.0)),
    "sparse": (lambda: csr_matrix(np.eye(2)), lambda v: v[0, 0], lambda v: v.data.fill(2)),
}


@changes_a_capture
@pytest.mark.parametrize(("make", "read", "edit"), DETAILS.values(), ids=DETAILS)
def test_an_edit_within_metadata_is_seen(make, read, edit):
    model = Gain()
    compat.set_metadata(model.w, detail=(detail := make()))
    f = compat.jit(lambda x: x * read(model.w.detail))
    assert f(ONE) == ONE
    edit(detail)
    assert f(ONE) == 2 * ONE


def test_reading_a_cached_property_of_a_config_is_no_write():
    @dataclasses.dataclass
    class Config:
        @functools.cached_property
        def scale(self):
            return 2.0

    model = Box(config=Config())
    close(compat.jit(lambda x: x * model.config.scale)(ONE), 2 * ONE)


def test_other_changes_around_a_module_cost_no_trace():
    trainer = Slots(model=Gain(), rate=None, losses=[], hooks=[apply_all])
    f = compat.jit(
        lambda x: (lambda t: t.model(x) if t.rate or t.losses or t.hooks else x)(trainer),
        max_traces=1,
    )
    for step in range(3):
        close(f(ONE), 2 * ONE)
        trainer.rate = trainer.best = step / 2
        trainer.losses.append({"loss": jnp.ones(())})
        trainer.hooks.append(print)


@changes_a_capture
def test_a_module_that_is_found_by_library_code_is_followed_from_then_on():
    holder = Slots(hidden=Gain(1.0))
    f = compat.jit(lambda x: inspect.getattr_static(holder, "hid" + str("den"))(x))  # noqa: UP018
    f(ONE)
    old, holder.hidden = holder.hidden, Gain(3.0)
    assert f(ONE) == 3 * ONE != old(ONE)


@across("jit", "remat", "scan")  # `jax.pmap` itself keeps a dropped function
def test_a_captured_model_that_is_dropped_is_freed(wrap):
    model = Gain(jnp.full(3, 3.0))
    f = wrap(lambda _, x: model(x * jnp.ones(3)).sum())
    f(Box(), ONE)
    weight, model = weakref.ref(get(model.w)), None
    gc.collect()
    assert weight() is None


@across("jit", "grad", "scan")
def test_a_function_sees_the_attributes_of_each_module_in_their_own_order(wrap):
    def f(m, x):
        layers = [layer for layer in vars(m).values() if isinstance(layer, Gain)]
        return layers[0](x) - layers[1](x)

    wrapped = wrap(f)
    for model in (Box(b=Gain(1.0), a=Gain(3.0)), Box(a=Gain(3.0), b=Gain(1.0))) * 3:
        close(wrapped(model, ONE), f(model, ONE))


def test_another_order_costs_at_most_one_trace():
    blind = compat.jit(lambda m: m.a(1.0), max_traces=1)
    looking = compat.jit(lambda m: len(vars(m)), max_traces=2)
    for model in (Box(b=Gain(), a=Gain()), Box(a=Gain(), b=Gain())) * 3:
        assert (blind(model), looking(model)) == (2, len(vars(model)))


@changes_a_capture
def test_a_module_that_no_name_leads_to_is_watched():
    load = functools.cache(Gain)
    load()
    f = compat.jit(lambda x: load()(x))
    f(ONE)
    bump(load())
    close(f(ONE), 3 * ONE)


@pytest.mark.parametrize("wrap", [compat.jit, compat.grad], ids=["jit", "grad"])
def test_an_overlap_is_refused_where_no_name_leads_to_the_module(wrap, monkeypatch):
    monkeypatch.setitem(sys.modules, "zoo", types.SimpleNamespace(model=(model := Gain())))

    def step(given):
        bump(given)
        return sys.modules["zoo"].model(ONE).sum()

    with refused(model, error=compat.CaptureError):
        wrap(step)(model)


READS = {
    "library layer": (lambda m, x: m.drop(x), lambda m: m.drop.eval()),
    "state": (lambda m, x: x * get(nnx.state(m.inner)["w"]), bump),
    "merged": (lambda m, x: x * get(nnx.merge(*nnx.split(m.inner)).w), bump),
    "clone": (lambda m, x: x * get(compat.clone(m).w), bump),
    "flattened": (lambda m, x: x * compat.flatten(m.w, with_paths=False)[1][0], bump),
    "inner transform": (lambda m, x: x * compat.jit(lambda m: get(m.w))(m), bump),
    "shape": (lambda m, x: x * len(m.w.shape), lambda m: put(m.w, X)),
    "numpy": (lambda m, x: x * m.table.sum(), lambda m: m.table.fill(3)),
    "list": (lambda m, x: x * sum(m.sizes), lambda m: m.sizes.append(2)),
    "no call": (
        lambda m, x: x * sum(part.rate for part in m.parts),
        lambda m: setattr(m.parts[0], "rate", 0.5),
    ),
}


@changes_a_capture
@pytest.mark.parametrize(("read", "edit"), READS.values(), ids=READS)
def test_each_way_of_reading_is_watched(read, edit):
    model = Box(w=nnx.Param(jnp.array(2.0)), drop=nnx.Dropout(1.0), sizes=[1])
    model.inner = Box(w=model.w)
    model.table, model.parts = np.ones(2, np.float32), data([Box(rate=1.0)])
    f = compat.jit(lambda x: read(model, x))
    before = f(ONE)
    edit(model)
    assert before != read(model, ONE)
    close(f(ONE), read(model, ONE))


@across("jit", "scan")
@pytest.mark.parametrize("find", ["nets['teacher']", "nets[name]", "[*nets.values()][1]"])
def test_training_a_sibling_costs_no_trace(wrap, find):
    nets, runs = {"student": Gain(np.float32(1)), "teacher": Gain(3.0)}, []
    names = {"nets": nets, "name": "teacher", "runs": runs, "get": get, "put": put}
    exec(f"def f(m, x): runs.append(1); put(m.w, get(m.w) + {find}(x)); return x", names)
    train = wrap(names["f"])
    for _ in range(3):
        train(nets["student"], ONE)
    close(get(nets["student"].w), 1 + 9 * ONE)
    assert len(runs) == 1


@across("jit", "vmap", "grad", "cond")
def test_the_shape_of_a_written_argument_can_be_read_by_closure(wrap):
    model, runs = Meter(), []

    def f(m, x):
        runs.append(1)
        return (
            m(x)
            + len(model.calls.shape)
            + model.calls[...].ndim
            + len(str(compat.graphdef(model))) * 0
        )

    close(wrap(f)(model, ONE), 2 * ONE)
    assert (len(runs), get(model.calls)) == (1, 1)


def test_an_overlap_is_refused_before_a_kept_trace_donates():
    captured = Meter()
    f = compat.jit(lambda m: m(1.0) + get(captured.calls), donate_argnums=0)
    f(Meter())
    with refused(captured, error=compat.CaptureError):
        f(captured)


@pytest.mark.parametrize("transform", [compat.jit, compat.grad])
def test_tracing_a_reader_leaves_another_threads_writes_alone(transform):
    model = Box(inner=Gain(1.0), steps=0, history=[])
    train = compat.jit(bump)

    def work():
        for _ in range(20):
            train(model.inner)
            model.steps += 1
            model.history.append(1)

    def read(x):
        y = [model.inner(x) + model.steps + len(model.history)]
        thread.start()
        thread.join()
        y.append(1)
        return y[0]

    thread = threading.Thread(target=work)
    transform(read)(ONE)
    assert (get(model.inner.w), model.steps, len(model.history)) == (21, 20, 20)


def test_a_branch_that_its_own_object_holds_is_freed():
    class Trainer:
        def __init__(self):
            self.model = Gain()
            self.branch = lambda x: self.model(x)

    trainer = Trainer()
    compat.cond(True, trainer.branch, jnp.negative, ONE)
    reference = weakref.ref(trainer.model)
    del trainer
    gc.collect()
    assert reference() is None


class Other(Gain):
    pass


GLANCES = {
    "len": (len, lambda ms: ms.append(Gain())),
    "type": (lambda ms: isinstance(ms[-1:][0], Other), lambda ms: ms.__setitem__(0, Other())),
    "getattr": (lambda ms: sum(getattr(m, "k", 0) for m in ms), lambda ms: setattr(ms[0], "k", 2)),
    "attrgetter": (
        lambda ms, k=operator.attrgetter("k"): sum(map(k, ms)),
        lambda ms: setattr(ms[0], "k", 2),
    ),
    "config": (lambda ms: sum(m.config.k for m in ms), lambda ms: setattr(ms[0].config, "k", 2)),
}


@changes_a_capture
@pytest.mark.parametrize(("glance", "edit"), GLANCES.values(), ids=GLANCES)
def test_a_module_that_is_only_looked_at_is_watched(glance, edit):
    def make():
        return Box(k=1, config=types.SimpleNamespace(k=1, helper=Box()))

    models, runs = [make()], []
    f = compat.jit(lambda x: runs.append(1) or x * glance(models))
    before = f(ONE)
    assert f(ONE) == before and len(runs) == 1
    edit(models)
    assert f(ONE) == ONE * glance(models) != before


@changes_a_capture
def test_a_module_is_seen_in_place_of_a_function():
    def head(x):
        return x

    holder = types.SimpleNamespace(tail=head)
    f = compat.jit(lambda x: holder.tail(head(x)))
    f(ONE)
    holder.tail = Gain(2.0)
    close(f(ONE), 2 * ONE)
    head = Gain(3.0)
    close(f(ONE), 6 * ONE)


INDIRECT_READS = {
    "reduce": lambda m: functools.reduce(getattr, ["settings", "SCALE".lower()], m),
    "format": lambda m: float(("{0.settings." + "SCALE".lower() + "}").format(m)),
    "library": lambda m: dataclasses.astuple(inspect.getattr_static(m, "SETTINGS".lower()))[0],
    "pickle": lambda m: sum(pickle.dumps(object.__getattribute__(m, "SETTINGS".lower()))),
    "equality": lambda m: m.settings == Settings(),
}


def test_a_helper_that_is_not_read_and_an_equal_setting_cost_no_trace():
    class Log:
        def __init__(self):
            self.rows = []

    model = Box(log=Log(), settings={"scale": 1.5})
    f = compat.jit(lambda x: x * model.settings["scale"], max_traces=1)
    for step in range(3):
        close(f(ONE), 1.5 * ONE)
        model.log.rows.append(step)
        model.settings["scale"] = float("1.5")


@changes_a_capture
@pytest.mark.parametrize("is_captured", [True, False])
def test_an_edit_of_another_objects_own_dict_is_seen(is_captured):
    options = argparse.Namespace(scale=1.0)
    model = Box(options=vars(options), w=nnx.Param(ONE, options=vars(options)))
    f = compat.jit(lambda w: get(w) * (model if is_captured else w).options["scale"])
    argument = nnx.Param(ONE) if is_captured else model.w
    for _ in range(5):
        f(argument)
    (model if is_captured else model.w).options["scale"] = 2.0
    close(f(argument), 2 * ONE)


@changes_a_capture
def test_a_module_that_joins_another_objects_own_dict_is_seen():
    table = vars(options := argparse.Namespace(head=None))
    f = compat.jit(lambda x: x + sum(m(x) for m in table.values() if m))
    f(ONE)
    options.head = Gain(2.0)
    close(f(ONE), 3 * ONE)


@changes_a_capture
@pytest.mark.parametrize("read", INDIRECT_READS.values(), ids=INDIRECT_READS)
def test_a_setting_of_a_module_is_watched_though_no_code_names_it(read):
    model = Box(settings=Settings())
    f = compat.jit(lambda x: x * read(model))
    before = f(ONE)
    model.settings.scale = 2.0
    assert f(ONE) == ONE * read(model) != before


def test_what_lies_beside_a_named_part_costs_no_trace():
    trainer = Box(model=Gain(), steps=0)
    f = compat.jit(lambda x: trainer.model(x), max_traces=1)
    for trainer.steps in range(3):
        close(f(ONE), 2 * ONE)


@changes_a_capture
@pytest.mark.parametrize("find", ["nets['teacher']", "nets[name]"])
def test_a_sibling_that_writes_a_bare_array_is_no_overlap(find):
    class Counting(Gain):
        def __call__(self, x, count=False):
            if count:
                self.seen += 1
            return super().__call__(x)

    nets = {"student": Counting(), "teacher": Counting(3.0)}
    nets["student"].seen = jnp.zeros(())
    names = {"nets": nets, "name": "teacher"}
    train = compat.jit(eval(f"lambda m, x: m(x, count=True) + {find}(x)", names))
    for _ in range(2):
        close(train(nets["student"], ONE), 5 * ONE)
    assert nets["student"].seen == 2


def test_another_threads_appends_stay_though_the_function_has_one_too():
    model, tracing, done = (
        Box(inner=Gain(), debug=False, log=[]),
        threading.Event(),
        threading.Event(),
    )

    def read(x):
        if model.debug:
            model.log.append("never")
        tracing.set()
        done.wait(60)
        return model.inner(x)

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(compat.jit(read), ONE)
        tracing.wait(60)
        model.log.extend(range(100))
        done.set()
        close(result.result(), 2 * ONE)
    assert len(model.log) == 100


class Raising:
    def __getattribute__(self, name):
        raise RuntimeError(name)


class Unhashable(type):
    __hash__ = None


ODD = {
    "proxy": Raising,
    "dead proxy": lambda: weakref.proxy(Gain()),
    "no module": type("Odd", (), {"__module__": None}),
    "metaclass": Unhashable("Odd", (), {}),
}


@across("jit", "grad", "cond")
@pytest.mark.parametrize("make", ODD.values(), ids=ODD)
def test_an_odd_object_that_is_not_used_does_no_harm(wrap, make):
    odd, model, debug = make(), Gain(), False

    def f(_, x):
        if debug:
            print(odd, odd.name)
        return model(x)

    wrapped = wrap(f)
    for _ in range(2):
        close(wrapped(Box(), ONE), 2 * ONE)


@pytest.mark.parametrize("hold", [lambda odd: odd, lambda odd: (odd,)], ids=["bare", "tuple"])
def test_a_captured_module_may_hold_an_object_whose_class_has_no_hash(hold):
    model = Gain()
    vars(model)["odd"] = hold(ODD["metaclass"]())
    close(compat.jit(lambda x: model(x))(ONE), 2 * ONE)


@pytest.mark.parametrize("make", [float, complex, lambda text: (float(text),)])
def test_an_equal_value_in_a_captured_module_costs_no_trace(make):
    model = Gain()
    f = compat.jit(lambda x: model(x), max_traces=1)
    for setting in (make("1.5"), make("1.5")):
        model.setting = setting
        close(f(ONE), 2 * ONE)

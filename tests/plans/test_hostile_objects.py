"""The check and the write-back, with objects that raise, change, or are interrupted."""

import collections
import gc
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from plans.structures import Meddler, model
from support import Box, Gain, Meter, X, close, contents, data, get, put, refused

import compat
from compat_engine.adapters.flax import VALUE_FIELD
from compat_engine.objects.layout import ARGUMENT
from compat_engine.plan.planner import Planner

pytestmark = [
    pytest.mark.usefixtures("halves"),
    pytest.mark.filterwarnings("ignore::compat.RetraceWarning"),
]


PLACES = {
    "attribute": lambda: Meddler(),
    "item": lambda: [1, Meddler(), 2],
    "key": lambda: {Meddler(): 1},
    "set": lambda: {Meddler()},
}


def meddled(place):
    return Box(before=Meter(), value=PLACES[place](), layers=data([Gain(), Gain()]))


@pytest.mark.parametrize("place", PLACES)
def test_eq_that_raises_leaves_the_model_alone(place):
    def fail():
        raise KeyError("mine")

    f = compat.jit(lambda m: m.before(X))
    for _ in range(3):
        f(meddled(place))
    m = meddled(place)
    with refused(m.before, error=KeyError, match="mine"), Meddler.armed(fail):
        f(m)
    close(f(m), 2 * X)
    assert get(m.before.calls) == 1


@pytest.mark.parametrize("place", PLACES)
def test_eq_that_empties_the_model_during_the_check(place):
    def empty():
        for part in (m.layers, m.value, vars(m.before), vars(m)):
            getattr(part, "clear", tuple)()
        gc.collect(0)

    planner = Planner(["m"], [ARGUMENT])
    layout = planner.flatten([meddled(place)]).layout
    m = meddled(place)
    with Meddler.armed(empty):
        flat = planner.recognise([m])
    assert not vars(m)
    assert flat is None or list(map(float, flat.leaves)) == [0.0, 2.0, 2.0, 2.0]
    assert planner.recognise([m]) is None
    assert planner.recognise([meddled(place)]).layout is layout


def test_eight_threads_check_a_model_that_a_ninth_changes():
    planner, m, stop = Planner(["m"], [ARGUMENT]), model(), threading.Event()
    sizes = len(planner.flatten([m]).leaves)

    def change():
        while not stop.is_set():
            m.layers[0], m.sizes = Gain(X), [1, 2]

    def check(_):
        found = (planner.recognise([m]) for _ in range(300))
        return {len(flat.leaves) for flat in found if flat}

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(9) as pool:
        changing = pool.submit(change)
        try:
            m.layers[0] = Gain(X)
            planner.flatten([m])
            assert set().union(*pool.map(check, range(8))) == {sizes}
        finally:
            stop.set()
            sys.setswitchinterval(interval)
        changing.result()


@pytest.mark.parametrize("calls", [1_000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_reference_counts_and_memory_stay_flat(calls):
    outer = Gain(X)
    f = compat.jit(lambda m, x: (m(x), outer(x))[0])
    m, other, x = Meter(), Meter(), jnp.asarray(X)
    m.sizes, other.sizes = [1.5], [2.5, None]  # each misses the other's plan
    m.table = collections.OrderedDict(a=1)
    watched = [m, m.w, get(m.w), m.sizes, m.sizes[0], m.table, outer, outer.w, x, Meter, nnx.Param]

    def measure(count):
        for each in itertools.islice(itertools.cycle([m, other]), count):
            f(each, x)
        jax.block_until_ready([get(m.calls), get(other.calls)])
        gc.collect()
        return list(map(sys.getrefcount, watched)), sys.getallocatedblocks()

    measure(200)
    counts, blocks = measure(2)
    later_counts, later_blocks = measure(calls)
    assert later_counts == counts
    assert later_blocks - blocks < 200
    assert get(m.calls) == (calls + 202) // 2


def interrupt_at(count, action):
    """Raises KeyboardInterrupt at the nth line, ours or JAX's. Whether it came to that."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith(("compat", "jax._src.tree")):
            return None
        if event == "line" and next(lines) == count:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


def stateful():
    return Box(
        a=nnx.Param(jnp.zeros(2)),
        b=nnx.Param((jnp.zeros(2), jnp.zeros(2))),
        c=data(jnp.zeros(2)),
        d=data([jnp.zeros(2), jnp.zeros(2)]),
    )


def advance(m):
    put(m.a, get(m.a) + 1)
    put(m.b, tuple(x + 1 for x in get(m.b)))
    m.c += 1
    m.d[1] += 1


def advance_variable(m):
    put(m.a, get(m.a) + 1)


def load(m):
    compat.update(m, jax.tree.map(lambda x: x + 1, compat.state(m, nnx.Param)))


@pytest.mark.parametrize(
    "name, make",
    [
        ("jit", lambda: compat.jit(advance)),
        ("donated", lambda: compat.jit(advance, donate_argnums=0)),
        ("donated Variable", lambda: compat.jit(advance_variable, donate_argnums=0)),
        ("update", lambda: load),
    ],
)
def test_ctrl_c_leaves_the_model_as_before_or_as_after(name, make):
    step, done = make(), stateful()
    step(done)
    for _ in range(4):
        step(stateful())
    outcomes = [contents(stateful()), contents(done)]
    for count in itertools.count():
        m = stateful()
        was_interrupted = interrupt_at(count, lambda m=m: step(m))
        assert contents(m) in outcomes, count
        if not was_interrupted:
            break
    assert count > 10


@jax.tree_util.register_pytree_node_class
class Brittle:
    """A pytree that cannot be built around real arrays, once it is told so."""

    is_broken = False

    def __init__(self, array):
        self.array = array

    def tree_flatten(self):
        return (self.array,), None

    @classmethod
    def tree_unflatten(cls, _, children):
        if cls.is_broken and not isinstance(children[0], jax.core.Tracer):
            raise KeyError("mine")
        return cls(*children)


def test_a_write_back_that_fails_at_a_pytree_is_taken_back(mode, monkeypatch):
    def step(m):
        advance(m.first)
        m.middle = data(Brittle(m.middle.array + 1))
        advance(m.second)

    m = Box(first=stateful(), middle=data(Brittle(jnp.zeros(2))), second=stateful())
    step = compat.jit(step)
    step(m)
    monkeypatch.setattr(Brittle, "is_broken", True)
    with refused(m, error=KeyError, match="mine"):
        step(m)
    close(m.middle.array, jnp.ones(2))


@pytest.mark.parametrize("error", [KeyError, MemoryError])
def test_a_write_back_that_fails_at_a_variable_is_taken_back(mode, error, monkeypatch):
    class Fussy(nnx.Variable):
        pass

    def fail(self, value):
        raise error

    def step(m):
        for variable in (m.a, m.b, m.c):
            put(variable, get(variable) + 1)

    m, step = Box(a=nnx.Param(X), b=Fussy(X), c=nnx.Param(X)), compat.jit(step)
    step(m)
    step(m)
    value = get(m.b)
    monkeypatch.setattr(Fussy, VALUE_FIELD, property(lambda _: value, fail), raising=False)
    with refused(m, error=error):
        step(m)


@pytest.mark.parametrize("donated, steps", [((), 1), (1, 1), (0, 2)])
def test_a_result_that_cannot_be_built_leaves_the_model_whole(mode, donated, steps, monkeypatch):
    """It is as before, unless that state was donated."""
    m, expected = stateful(), stateful()
    step = compat.jit(lambda m, x: advance(m) or Brittle(x + 1), donate_argnums=donated)
    step(m, jnp.ones(2))
    monkeypatch.setattr(Brittle, "is_broken", True)
    with pytest.raises(KeyError, match="mine"):
        step(m, jnp.ones(2))
    for _ in range(steps):
        advance(expected)
    assert contents(m) == contents(expected)


def test_a_write_back_that_is_taken_back_keeps_the_metadata_itself(monkeypatch):
    def step(m):
        m.z.notes.append(2)
        m.a.array += 1

    m = Box(a=data(Brittle(jnp.zeros(2))), z=nnx.Param(X, notes=[1]))
    notes = m.z.notes
    monkeypatch.setattr(Brittle, "is_broken", True)
    with pytest.raises(KeyError, match="mine"):
        compat.jit(step, graph=True, graph_updates=True)(m)
    assert m.z.notes is notes and notes == [1]


def test_an_interrupted_pop_takes_all_or_nothing():
    for count in itertools.count():
        m = Box(a=nnx.Intermediate(1), b=nnx.Intermediate(2))
        if not interrupt_at(count, lambda m=m: compat.pop(m, nnx.Intermediate)):
            break
        assert hasattr(m, "a") == hasattr(m, "b")
    assert count > 10

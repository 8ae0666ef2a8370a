"""Random ways for a function to reach a module that it is not passed, written out as source."""

import contextvars
import dataclasses
import functools
import types
import weakref
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from support import Box, get, put


class Leaf(nnx.Module):
    def __init__(self, w):
        self.w, self.table, self.gain = nnx.Param(jnp.asarray(w)), jnp.asarray(1.0), 1.0
        self.unread = nnx.Param(jnp.asarray(0.0))

    def __call__(self, x):
        return get(self.w) * self.table * self.gain * x


class Plain:
    def __init__(self, held):
        self.held, self.log = held, []

    def fetch(self):
        return self.held

    @property
    def shown(self):
        return self.held

    @jax.named_scope("scope")
    def decorated(self):
        return self.held


class Child(Plain):
    def fetch(self):
        return super().fetch()


class Slotted:
    __slots__ = ("held",)

    def __init__(self, held):
        self.held = held


@dataclasses.dataclass
class Record:
    held: object


class Weak:
    def __init__(self, held):
        self.hold(held)

    def hold(self, held):
        self.keeps_alive = Plain(held)
        self.reference = weakref.ref(self.keeps_alive)


def closure(held):
    return lambda: held


def in_context(held):
    variable = contextvars.ContextVar("held")
    variable.set(held)
    return variable


def other_file(held):
    module = types.ModuleType("elsewhere")
    exec("def fetch(): return held", vars(module))
    module.held = held
    return module


def set_held(holder, new):
    holder.held = new


class Hop(NamedTuple):
    make: object
    read: str
    rebind: object


HOPS = {
    "attribute": Hop(Plain, "{}.held", set_held),
    "method": Hop(Plain, "{}.fetch()", set_held),
    "property": Hop(Plain, "{}.shown", set_held),
    "decorated": Hop(Plain, "{}.decorated()", set_held),
    "super": Hop(Child, "{}.fetch()", set_held),
    "getattr": Hop(Plain, "getattr({}, 'he' + str('ld'))", set_held),
    "slots": Hop(Slotted, "{}.held", set_held),
    "dataclass": Hop(Record, "{}.held", set_held),
    "namespace": Hop(lambda held: types.SimpleNamespace(held=held), "{}.held", set_held),
    "class": Hop(
        lambda held: type("Holder", (), {"held": [held]}),
        "{}.held[0]",
        lambda h, new: set_held(h, [new]),
    ),
    "module": Hop(
        lambda held: Box(held=Plain(held)), "{}.held.held", lambda h, new: set_held(h, Plain(new))
    ),
    "index": Hop(lambda held: [0, held], "{}[1]", lambda h, new: h.__setitem__(1, new)),
    "last": Hop(lambda held: [0, held], "list({})[-1]", list.append),
    "key": Hop(
        lambda held: {"k": held, "other": Leaf(9.0)}, "{}['k']", lambda h, new: h.update(k=new)
    ),
    "get": Hop(
        lambda held: {"k": held, "other": Leaf(9.0)}, "{}.get('k')", lambda h, new: h.update(k=new)
    ),
    "weak": Hop(Weak, "{}.reference().held", Weak.hold),
    "closure": Hop(closure, "{}()", lambda h, new: setattr(h.__closure__[0], "cell_contents", new)),
    "partial": Hop(
        lambda held: functools.partial(list.copy, [held]),
        "{}()[0]",
        lambda h, new: h.args[0].__setitem__(0, new),
    ),
    "context": Hop(in_context, "{}.get()", contextvars.ContextVar.set),
    "other file": Hop(other_file, "{}.fetch()", set_held),
}

# Each defines `f(m, x)`, `argument` and `rebind(new)`, given `root`. USE stands for the reading.
ROOTS = {
    "global": """
def f(m, x): return USE(root)
def rebind(new): globals()["root"] = new
""",
    "cell": """
def make(cell):
    def f(m, x): return USE(cell)
    def rebind(new):
        nonlocal cell
        cell = new
    return f, rebind
f, rebind = make(root)
""",
    "helper": """
def helper(x): return USE(root)
def f(m, x): return helper(x)
def rebind(new): globals()["root"] = new
""",
    "method of the argument": """
class Student(Box):
    def __call__(self, x): return USE(root)
argument = Student()
def f(m, x): return m(x)
def rebind(new): globals()["root"] = new
""",
    "static attribute": """
argument = Box(static=Plain(root))
def f(m, x): return USE(m.static.held)
def rebind(new): argument.static.held = new
""",
    "inner jit": """
inner = compat.jit(lambda x: USE(root))
inner(ONE)  # so that its function does not run again
def f(m, x): return inner(x)
def rebind(new): globals()["root"] = new
""",
}

EDITS = {
    "weight": lambda leaf: put(leaf.w, get(leaf.w) + 1),
    "variable": lambda leaf: setattr(leaf, "w", nnx.Param(get(leaf.w) + 1)),
    "array": lambda leaf: setattr(leaf, "table", leaf.table + 1),
    "static": lambda leaf: setattr(leaf, "gain", leaf.gain + 1),
}
HARMLESS = {
    "nothing": lambda leaf: None,
    "unread": lambda leaf: put(leaf.unread, get(leaf.unread) + 1),
}


def build(hops, w):
    """The objects from the root down, the last of which is the module."""
    objects = [Leaf(w)]
    for name in reversed(hops):
        objects.insert(0, HOPS[name].make(objects[0]))
    return objects


def source(root, hops):
    before, _, rest = ROOTS[root].partition("USE(")
    expression, _, after = rest.partition(")")
    for name in hops:
        expression = HOPS[name].read.format(expression)
    return f"{before}(runs.append(1) or {expression}(x)){after}"

"""Random object graphs, random programs that mutate them, and nestings of transforms.

Everything is drawn as plain data, so that the same graph can be built twice: once for eager
Python and once for the transforms.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P
from support import Box, Tally, data, get, line_mesh, put

import compat

NAMES = st.sampled_from("abc")
CHOICE = st.integers(0, 11)
NUMBER = st.integers(1, 3)

# A value is ("variable", n), ("module", i), ("shared", i), ("array", n), ("static", n),
# or a container of values.
values = st.recursive(
    st.one_of(
        st.tuples(st.sampled_from(["variable", "variable", "array", "static", "pair"]), NUMBER),
        st.tuples(st.sampled_from(["module", "shared", "shared list"]), CHOICE),
    ),
    lambda inner: st.tuples(
        st.sampled_from(["list", "dict", "tuple"]), st.lists(inner, max_size=2)
    ),
    max_leaves=3,
)
graphs = st.lists(st.dictionaries(NAMES, values, min_size=1), min_size=1, max_size=3)

WRITES = ["add", "add", "copy", "bump array", "read", "temporary", "renew list"]
EDITS = ["set", "delete", "link", "append", "pop", "metadata", "grow value", "detach"]


def programs(operations):
    return st.lists(st.tuples(st.sampled_from(operations), CHOICE, CHOICE, NAMES), max_size=4)


def number(value):
    return jnp.asarray(np.float32(value))


def build(graph):
    """Two roots. A module that nothing refers to is attached to the one before it."""
    modules, variables, lists, used = [Box() for _ in graph], [], [], {0}

    def make(kind, argument):
        if kind == "module":
            used.add(argument % len(modules))
            return modules[argument % len(modules)]
        if kind in ("shared", "shared list") and (pool := variables if kind == "shared" else lists):
            return pool[argument % len(pool)]
        if kind in ("variable", "shared", "shared list"):
            variables.append(nnx.Param(number(argument)))
            return variables[-1]
        if kind == "pair":
            return Tally({"y": number(argument), "x": (number(1),)})
        if kind in ("array", "static"):
            return number(argument) if kind == "array" else f"text {argument}"
        items = [make(*item) for item in argument]
        if kind == "list":
            lists.append(items)
        return {"list": items, "tuple": tuple(items), "dict": dict(zip("zy", items, strict=False))}[
            kind
        ]

    for module, attributes in zip(modules, graph, strict=True):
        for name, value in attributes.items():
            setattr(module, name, data(make(*value)))
    for at in set(range(len(modules) - 1)) - used:
        modules[at - 1].child = modules[at]
    return modules[0], modules[-1] if len(modules) - 1 not in used else Box()


def items_of(value):
    if isinstance(value, Box):
        return [(name, vars(value)[name]) for name in sorted(vars(value)) if name[0] != "_"]
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, (list, tuple)) else []


def reachable(roots):
    """Each module, Variable and mutable container once, and whether one is reached twice."""
    found, seen, stack = [], set(), list(roots)
    while stack:
        value = stack.pop()
        if isinstance(value, (Box, nnx.Variable, list, dict)):
            if id(value) in seen:
                continue
            seen.add(id(value))
            found.append(value)
        stack.extend(child for _, child in items_of(value))
    return found


def assign(holder, key, value):
    if isinstance(holder, Box):
        setattr(holder, key, data(value))
    else:
        holder[key] = value


def is_array(value):
    return hasattr(type(value), "dtype") and not isinstance(value, nnx.Variable)


def run(program, roots, x):
    """Mutates the graph, and returns a number that depends on what it read."""
    for operation, first, second, name in program:
        found = reachable(roots)

        def pick(cls, choice, found=found):
            matching = [item for item in found if isinstance(item, cls)]
            return matching[choice % len(matching)] if matching else None

        module, variable, other = pick(Box, first), pick(nnx.Param, first), pick(nnx.Param, second)
        items, tally = pick(list, first), pick(Tally, first)
        arrays = [(h, key) for h in found for key, item in items_of(h) if is_array(item)]
        if operation == "add" and variable is not None:
            put(variable, get(variable) + x)
        elif operation == "add" and tally is not None:
            put(tally, {**get(tally), "y": get(tally)["y"] + x})
        elif operation == "copy" and variable is not None:
            put(variable, get(other))
        elif operation == "bump array" and arrays:
            holder, key = arrays[second % len(arrays)]
            assign(holder, key, dict(items_of(holder))[key] + x)
        elif operation == "read":
            x = x + sum(get(item) for item in found if isinstance(item, nnx.Param)) / 8
        elif operation == "temporary":
            module.scratch = Tally(x)
            x = get(module.scratch) + 1
            del module.scratch
        elif operation == "renew list" and type(old := vars(module).get(name)) is list:
            assign(module, name, [item + x if is_array(item) else item for item in old])
        elif operation == "set":
            assign(module, name, [nnx.Param(x + 1), x + 2, "new", Box(a=nnx.Param(x))][second % 4])
        elif operation == "delete" and name in vars(module):
            delattr(module, name)
        elif operation == "link":
            assign(module, name, found[second % len(found)])
        elif operation == "append" and items is not None:
            items.insert(second % 2, nnx.Param(x))
        elif operation == "pop" and items:
            items.pop(0)
        elif operation == "metadata" and variable is not None:
            compat.set_metadata(variable, note=second)
        elif operation == "grow value" and tally is not None:
            put(tally, {**get(tally), "x": (*get(tally)["x"], x)})
        elif operation == "detach" and isinstance(old := vars(module).get(name), nnx.Param):
            put(old, get(old) + x)
            delattr(module, name)
    return x


def _twice(f):
    return lambda a, b, x: f(a, b, f(a, b, x))


def _scan_carry(f):
    step = compat.scan(
        lambda c: (c[0], c[1], f(*c)), in_axes=compat.Carry, out_axes=compat.Carry, length=2
    )
    return lambda a, b, x: step((a, b, x))[2]


def _while(f):
    def step(c):
        return c[0] + 1, c[1], c[2], f(*c[1:])

    return lambda a, b, x: compat.while_loop(lambda c: c[0] < 2, step, (0, a, b, x))[3]


def _fori(f):
    return lambda a, b, x: compat.fori_loop(0, 2, lambda _, c: (*c[:2], f(*c)), (a, b, x))[2]


def _vmap(f):
    mapped = compat.vmap(f, in_axes=None, axis_size=2)
    return lambda a, b, x: mapped(a, b, x)[1]


def _pmap(f):
    # JAX wants a mapped argument. It is not `x`, so that the devices write alike.
    mapped = compat.pmap(lambda a, b, x, _: f(a, b, x), in_axes=(None, None, None, 0))
    return lambda a, b, x: mapped(a, b, x, np.zeros(4))[-1]


def _shard_map(f):
    check = hasattr(jax, "shard_map")  # the experimental one has no rule for `cond` or `while`
    return compat.shard_map(f, mesh=line_mesh(), in_specs=P(), out_specs=P(), check_vma=check)


def _grad(f):
    differentiated = compat.value_and_grad(f, argnums=(0, 1), wrt=nnx.Param)
    return lambda a, b, x: differentiated(a, b, x)[0]


def _jacobian(transform):
    def wrap(f):
        twin = transform(lambda *a: (y := f(*a), y), argnums=(0, 1, 2), wrt=nnx.Param, has_aux=True)
        return lambda a, b, x: twin(a, b, x)[1]

    return wrap


def _custom_jvp(f):
    function = compat.custom_jvp(f)
    function.defjvp(lambda primals, tangents: (f(*primals), tangents[2]))
    return function


def _map(batch_size):
    def wrap(f):
        def mapped(a, b, x):
            return compat.map(functools.partial(f, a, b), jnp.stack([x, x]), batch_size=batch_size)

        return lambda a, b, x: mapped(a, b, x).sum()

    return wrap


def _summed(f):
    return lambda a, b, x: f(a, b, x) + f(a, b, x)


def _skip(a, b, x):
    return x


def _same(f):
    return f


# Each transform, with the eager Python that it stands for.
STRAIGHT = {
    "jit": (compat.jit, _same),
    "donating jit": (lambda f: compat.jit(f, donate_argnums=(0, 1)), _same),
    "remat": (compat.remat, _same),
    "vmap": (_vmap, _same),
    "pmap": (_pmap, _same),
    "shard_map": (_shard_map, _same),
    "grad": (_grad, _same),
    "jvp": (lambda f: lambda *args: compat.jvp(f, args, (None, None, args[2]))[0], _same),
    "jacfwd": (_jacobian(compat.jacfwd), _same),
    "jacrev": (_jacobian(compat.jacrev), _same),
    "hessian": (_jacobian(compat.hessian), _same),
    "custom_jvp": (_custom_jvp, _same),
    "checkify": (lambda f: lambda *args: compat.checkify(f)(*args)[1], _same),
    "switch alike": (lambda f: lambda *args: compat.switch(1, [f, lambda *a: f(*a)], *args), _same),
    "twice": (_twice, _twice),
}
CONTROL = {
    "cond taken": (lambda f: lambda *args: compat.cond(True, f, _skip, *args), _same),
    "cond not taken": (
        lambda f: lambda *args: compat.cond(False, f, _skip, *args),
        lambda f: _skip,
    ),
    "scan broadcast": (
        compat.scan(in_axes=(None, None, compat.Carry), out_axes=compat.Carry, length=2),
        _twice,
    ),
    "scan carry": (_scan_carry, _twice),
    "map": (_map(None), _summed),
    "map in batches": (_map(2), _summed),
    "while": (_while, _twice),
    "fori": (_fori, _twice),
}
TRANSFORMS = STRAIGHT | CONTROL


@functools.cache
def _pmap_can_be_inner():
    """The older `jax.pmap` cannot compile or differentiate an unmapped output from outside."""
    try:
        jax.jit(jax.pmap(lambda _: 0.0, out_axes=None))(np.zeros(4))
    except TypeError:
        return False
    return True


def jax_can_nest(names):
    """Whether JAX itself runs these transforms, listed from the inside out."""
    if names.count("pmap") + names.count("shard_map") > 1:
        return False  # each takes all the devices
    return "pmap" not in names[:-1] or _pmap_can_be_inner()


def nest(names, program, eager):
    def function(a, b, x):
        return run(program, (a, b), x)

    for name in names:
        function = TRANSFORMS[name][eager](function)
    return function

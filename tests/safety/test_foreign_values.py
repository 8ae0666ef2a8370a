"""Other libraries' pytrees as arguments and as values of Variables."""

import collections
import dataclasses
import functools

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safety.crossings import NARROW, ONE, PER_DEVICE, across
from support import Box, Meter, Tally, X, close, get, put, refused

import compat


@functools.partial(jax.tree_util.register_dataclass, data_fields=["value"], meta_fields=["name"])
@dataclasses.dataclass
class Record:
    value: object
    name: str = "record"


@flax.struct.dataclass
class Quantised:
    codes: object
    scale: object
    bits: int = flax.struct.field(pytree_node=False, default=8)


@jax.tree_util.register_pytree_node_class
class Padded:
    def __init__(self, value):
        self.value = value

    def tree_flatten(self):
        return (self.value, np.zeros((), np.float32)), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(children[0])


def foreign():
    return [
        Record(ONE),
        Quantised(np.int8(3), ONE),
        Padded(ONE),
        optax.ScaleByAdamState(np.int32(0), {"w": ONE}, {"w": ONE}),
        collections.OrderedDict(z=ONE, a=np.float32(2)),
        collections.defaultdict(list, k=ONE),
    ]


def total(tree):
    return sum(leaf.astype(np.float32) for leaf in jax.tree.leaves(tree))


@across()
def test_foreign_arguments_and_values(wrap):
    def f(parts, x):
        plain, variable = parts
        assert jax.tree.structure(plain) == jax.tree.structure(foreign())
        put(variable, jax.tree.map(lambda leaf: leaf + leaf, get(variable)))
        return x + total(plain) + total(get(variable))

    ours, eager = Tally(foreign()), Tally(foreign())
    close(wrap(f)((foreign(), ours), ONE), f((foreign(), eager), ONE))
    assert jax.tree.structure(get(ours)) == jax.tree.structure(get(eager))
    close(jax.tree.leaves(get(ours)), jax.tree.leaves(get(eager)))


@across()
def test_module_inside_a_foreign_pytree_is_updated(wrap):
    record = Record(Meter())
    close(wrap(lambda r, x: r.value(x))(record, ONE), 2 * ONE)
    assert get(record.value.calls) == 1


@across(modes=NARROW)
def test_reading_keeps_a_foreign_value_itself(wrap):
    value = Padded(ONE)
    model = Box(v=Tally(value))
    close(wrap(lambda m, x: x * get(m.v).value)(model, ONE), ONE * ONE)
    assert get(model.v).value is value.value


def test_gradient_of_a_pytree_value(mode):
    grads = compat.grad(lambda m: get(m.w).value ** 2, wrt=nnx.Param)(Box(w=nnx.Param(Record(ONE))))
    close(get(grads["w"]).value, 2 * ONE)


def test_changed_static_field_is_seen(mode):
    f = compat.jit(lambda m: get(m.q).bits)
    assert [f(Box(q=Tally(Quantised(ONE, ONE, bits)))) for bits in (8, 4)] == [8, 4]


def ref_variable(value):
    # Not the older `mutable=True`: Flax itself sets such a Variable to None when it is traced.
    for keyword in ("ref", "use_ref"):
        variable = Tally(jnp.asarray(value), **{keyword: True})
        kinds = {type(leaf).__name__ for leaf in jax.tree.leaves(variable)}
        if kinds & {"Ref", "ArrayRef"}:
            return variable
    pytest.skip("this Flax has no Ref Variables")


# JAX refuses writes to a ref that is not mapped, and any ref in an eager `shard_map`.
@across(without=("vmap", *PER_DEVICE))
def test_ref_variables_are_updated(wrap):
    def f(m, x):
        m.v[...] = m.v[...] + 1
        return x * m.v[...]

    model = Box(v=ref_variable(1.0))
    wrapped = wrap(f)
    close(wrapped(model, ONE), 2 * ONE)
    close(wrapped(model, ONE), 3 * ONE)
    close(model.v[...], 3.0)


def test_mapped_ref_variable_is_updated(mode):
    def add(m, x):
        m.v[...] = m.v[...] + x

    model = Box(v=ref_variable(X))
    compat.vmap(add)(model, X)
    close(model.v[...], 2 * X)


@across()
def test_hijax_variables_are_refused(wrap):
    try:
        variable = Tally(jnp.asarray(1.0), hijax=True)
    except AttributeError:
        pytest.skip("hijax does not work with this JAX")
    if type(variable) is Tally:
        pytest.skip("this Flax has no hijax Variables")

    def f(m, x):
        put(m.v, get(m.v) + 1)
        return x

    with pytest.raises(compat.UnsupportedError, match=r"(?i)hijax"):
        wrap(f)(Box(v=variable), ONE)
    close(get(variable), 1.0)


@across("jit", "remat", "cond", "scan_carry", "fori_loop", *PER_DEVICE)
def test_object_that_is_no_pytree_is_named(wrap):
    meter = Meter()
    with refused(meter, error=compat.ArgumentError, match=r"\['odd'\]|\.odd"):
        wrap(lambda parts, x: parts["m"](x))({"m": meter, "odd": object()}, ONE)

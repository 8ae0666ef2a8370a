import copy
import dataclasses
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import Box, Gain, Meter, X, close, contents, get, refused, using

import compat

NEW = Gain(9.0)


def outcome(operation, container):
    try:
        return operation(container)
    except (LookupError, ValueError) as error:
        return type(error)


def state_paths(node):
    """As Flax's own `state` gives them."""
    found = jax.tree_util.tree_leaves_with_path(
        nnx.state(node), lambda x: hasattr(x, "get_metadata")
    )
    return [tuple(part.key for part in path) for path, _ in found]


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: (x[-1], x[np.int32(1)], x[::2], len(x), bool(x), list(reversed(x))),
        lambda x: (x + [NEW], [NEW] + x, x * 2, x.copy(), jnp.tanh in x, x.index(jnp.tanh)),  # noqa: RUF005
        lambda x: x[3],
        lambda x: x.insert(0, NEW),
        lambda x: x.insert(-1, jnp.sin),
        lambda x: x.append(NEW),
        lambda x: x.extend(x),
        lambda x: x.pop(0),
        lambda x: x.remove(jnp.tanh),
        lambda x: x.remove(NEW),
        lambda x: x.reverse(),
        lambda x: x.sort(key=lambda item: isinstance(item, Gain)),
        lambda x: x.clear(),
        lambda x: operator.iadd(x, [NEW]) is x,
        lambda x: operator.setitem(x, 1, NEW),
        lambda x: operator.setitem(x, 0, jnp.sin),
        lambda x: operator.setitem(x, 5, NEW),
        lambda x: operator.setitem(x, slice(0, 2), [NEW]),
        lambda x: operator.delitem(x, slice(None, None, 2)),
    ],
)
def test_a_list_behaves_as_pythons(operation):
    plain = [Gain(1.0), jnp.tanh, Gain(2.0)]
    ours = compat.List(plain)
    assert outcome(operation, ours) == outcome(operation, plain)
    assert ours == plain
    fresh = compat.List(plain)
    assert compat.flatten(ours)[1].paths == compat.flatten(fresh)[1].paths
    assert all(not callable(leaf) or leaf is ours for leaf in jax.tree.leaves(ours))


@pytest.mark.parametrize("keys", [("z", "values", "0"), (10, 2, 0)])
@pytest.mark.parametrize(
    "operation",
    [
        lambda x, k: (x[k], len(x), list(x.values()), list(reversed(x)), x.copy(), x | {k: 1}),
        lambda x, k: (k in x, "get" in x, "eval" in x, 7 in x, x.get("absent", 1)),
        lambda x, k: x["items"],
        lambda x, k: x.pop(k),
        lambda x, k: x.popitem(),
        lambda x, k: x.setdefault(k * 2, NEW),
        lambda x, k: x.update({k: NEW}),
        lambda x, k: (x.pop(k), x.update({k: jnp.sin})),
        lambda x, k: operator.delitem(x, k * 2),
        lambda x, k: x.clear(),
    ],
)
def test_a_dict_behaves_as_pythons(keys, operation):
    plain = dict(zip(keys, [Gain(1.0), jnp.tanh, Gain(2.0)], strict=True))
    ours = compat.Dict(plain)
    results = [outcome(lambda x: operation(x, keys[1]), container) for container in (ours, plain)]
    assert results[0] == results[1]
    assert list(ours.items()) == list(plain.items())
    assert ours == plain


@pytest.mark.parametrize("key", [1, (1, 2), None])
def test_a_key_that_a_state_path_cannot_hold_is_refused(key):
    heads = compat.Dict(a=Gain())
    with refused(heads, match=r"compat\.data"):
        heads[key] = NEW


def network():
    return Box(
        layers=compat.List(Gain(float(i)) for i in range(11)),
        named=compat.Dict({"z": Gain(), "0": Gain()}),
        numbered=compat.Dict({10: Gain(), 2: Gain()}),
    )


def test_state_paths_are_those_of_the_plain_containers():
    model = network()
    plain = {name: getattr(model, name).copy() for name in ("layers", "named", "numbered")}
    assert state_paths(model) == state_paths(plain)


@pytest.mark.parametrize(
    "duplicate",
    [
        nnx.clone,
        compat.clone,
        copy.deepcopy,
        lambda model: compat.merge(*compat.split(model)),
        lambda model: jax.tree.map(lambda x: x, model),
        lambda model: compat.jit(compat.clone)(model),
    ],
)
def test_a_copy_has_the_same_items_in_the_same_order(duplicate):
    twin = duplicate(network())
    assert [get(layer.w) for layer in twin.layers] == list(range(11))
    assert (list(twin.named), list(twin.numbered)) == (["z", "0"], [10, 2])


def test_flaxs_own_methods_reach_the_items():
    model = Box(a=compat.List([nnx.Dropout(0.5)]), b=compat.Dict({1: nnx.Dropout(0.5)}))
    model.eval()
    assert model.a[0].deterministic and model.b[1].deterministic
    target = network()
    nnx.update(target, jax.tree.map(jnp.negative, nnx.state(target)))
    assert (get(target.layers[10].w), get(target.numbered[2].w)) == (-10, -2)
    assert "Dropout" in repr(model)


def run(model, x):
    for layer in (*model.layers, *model.named.values(), *model.numbered.values()):
        x = layer(x)
    return x.sum()


def _loop(model, x):
    return compat.fori_loop(0, 1, lambda _, c: (c[0], run(c[0], x)), (model, jnp.zeros(())))[1]


@pytest.mark.parametrize(
    "transformed",
    [
        compat.jit(run),
        compat.remat(run),
        _loop,
        lambda m, x: compat.value_and_grad(run, wrt=nnx.Param)(m, x)[0],
        lambda m, x: compat.vmap(run, in_axes=(None, 0))(m, x[None])[0],
        lambda m, x: compat.scan(run, in_axes=(None, 0), out_axes=0)(m, x[None])[0],
        lambda m, x: compat.cond(True, run, run, m, x),
    ],
)
def test_containers_cross_the_transforms(mode, transformed):
    model = Box(
        layers=compat.List([Meter(2.0), jnp.tanh]),
        named=compat.Dict(z=jnp.abs, a=Meter(3.0)),
        numbered=compat.Dict({1: Gain(-1.0)}),
    )
    close(transformed(model, X), -3 * np.abs(np.tanh(2 * X)).sum())
    assert (get(model.layers[0].calls), get(model.named.a.calls)) == (1, 1)


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: m.layers.insert(0, Gain(5.0)),
        lambda m: m.layers.pop(0) and None,
        lambda m: m.named.update(a=Gain(5.0)),
        lambda m: m.named.update({0: Gain(5.0)}),
    ],
)
def test_an_edit_inside_a_transform_is_kept_in_legacy_mode_only(edit):
    eager, traced = (
        Box(layers=compat.List([jnp.tanh, Gain()]), named=compat.Dict()) for _ in range(2)
    )
    with using("tree"), refused(traced, error=compat.StructureError):
        compat.jit(edit)(traced)
    edit(eager)
    with using("legacy"):
        compat.jit(edit)(traced)
    assert contents(traced) == contents(eager)
    assert state_paths(traced) == state_paths(eager)


@pytest.mark.parametrize(
    ("value", "paths"),
    [
        ([Gain()], [("x", 0, "w")]),
        ((None, Gain()), [("x", 1, "w")]),
        ({"a": Gain()}, [("x", "a", "w")]),
        (None, []),
    ],
)
def test_data_stores_the_value_itself(value, paths):
    model = Box(x=compat.data(value))
    assert model.x is value
    assert state_paths(model) == paths
    model.x = nnx.Param(X)
    assert state_paths(model) == [("x",)]


def test_data_declares_a_dataclass_field():
    @dataclasses.dataclass
    class Stack(nnx.Module):
        layers: list = compat.data(default_factory=list)  # noqa: RUF009

    assert Stack().layers == []
    assert state_paths(Stack([Gain()])) == [("layers", 0, "w")]


def test_a_refused_deletion_leaves_the_attribute_in_the_state():
    model = Box(kept=nnx.Param(1.0))
    with pytest.raises(compat.StructureError):
        compat.jit(lambda model: delattr(model, "kept"), graph=False)(model)
    assert list(nnx.state(model)) == ["kept"]
    if hasattr(nnx, "Pytree"):
        assert jax.tree.leaves(model) == [1.0]


@pytest.mark.parametrize("view", ["keys", "values", "items"])
def test_the_views_of_a_dict_are_reversible_and_live(view):
    plain, ours = {"z": 1, "a": 2}, compat.Dict(z=1, a=2)
    expected, got = getattr(plain, view)(), getattr(ours, view)()
    for edited in (plain, ours):
        edited.update(m=3, z=4)
    assert list(reversed(got)) == list(reversed(expected))

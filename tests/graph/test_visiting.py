import jax.numpy as jnp
import pytest
from flax import nnx
from support import Box, Gain, Meter, Tied, X, close, contents, get, refused

import compat


def test_iter_graph_goes_children_first_in_path_order(mode):
    model = Box(z=compat.data([Gain(), "text"]), a=3, none=None)
    found = dict(compat.iter_graph(model))
    assert list(found) == [("a",), ("none",), ("z", 0, "w"), ("z", 0), ("z", 1), ("z",), ()]
    assert found["z", 0, "w"] is model.z[0].w


def test_what_is_shared_comes_once(graph_mode):
    model = Tied()
    model.c, model.a.owner = model.b, model
    assert [path for path, _ in compat.iter_graph(model)] == [("a", "w"), ("a",), ("b",), ()]


def test_iter_modules_orders_positions_as_numbers(mode):
    model = Box(layers=compat.List(Gain() for _ in range(11)), rngs=nnx.Rngs(0))
    expected = [*(("layers", i) for i in range(11)), ("layers",), ()]
    assert [path for path, _ in compat.iter_modules(model)] == expected


def test_iter_children_stays_on_one_level(mode):
    model = Box(b=Box(deep=Gain()), a=nnx.Param(X), size=3)
    assert [(key, id(x)) for key, x in compat.iter_children(model)] == [
        ("a", id(model.a)),
        ("b", id(model.b)),
    ]
    with refused(match="not a int"):
        compat.iter_children(3)


def test_recursive_map_replaces_parts_of_a_copy(mode):
    def swap(path, part):
        if isinstance(part, nnx.Param):
            return nnx.Param(get(part) + 1)
        return Meter(get(part.w)) if type(part) is Gain else part

    def build(layer, w):
        return Box(one=layer(w), pair=compat.data((layer(w), 7)), many=compat.List([layer(w)]))

    model = build(Gain, 1.0)
    assert contents(compat.recursive_map(swap, model)) == contents(build(Meter, 2.0))
    assert contents(model) == contents(build(Gain, 1.0))


def test_recursive_map_keeps_ties_and_refuses_cycles(graph_mode):
    model = Tied()
    mapped = compat.recursive_map(lambda _, x: nnx.Param(X) if x is model.a.w else x, model)
    assert mapped.a.w is mapped.b.w is not model.a.w
    model.a.owner = model
    with refused(model, error=compat.AliasError, match=r"cycle .*node\.a\.owner"):
        compat.recursive_map(lambda _, x: x, model)


class Scaled(Gain):
    scale = 1

    def set_view(self, scale: int = 1):
        """Choose the scale.

        Args:
          scale: What the output
            is multiplied by.
        """
        self.scale = scale


def layers():
    rngs = nnx.Rngs(0)
    return Box(drop=nnx.Dropout(0.5), norm=nnx.BatchNorm(3, rngs=rngs), own=Scaled())


def test_a_view_has_other_settings_and_the_same_variables(mode):
    model = layers()
    before = contents(model)
    view = compat.view(model, deterministic=True, use_running_average=True, scale=2)
    close(view.drop(X), X)
    assert (view.norm.use_running_average, view.own.scale) == (True, 2)
    assert view.norm.mean is model.norm.mean
    assert contents(model) == before


def test_a_view_can_be_limited_to_some_modules():
    model = Box(a=Scaled(), b=Scaled())
    view = compat.view(model, only=nnx.PathContains("b"), scale=5)
    assert (view.a.scale, view.b.scale) == (1, 5)


def test_a_view_switches_attention_to_decoding():
    attention = compat.eval_shape(
        lambda: nnx.MultiHeadAttention(1, 2, decode=False, dtype=jnp.float32, rngs=nnx.Rngs(0))
    )
    view = compat.view(attention, decode=True, deterministic=True, batch_size=1, max_length=4)
    assert (view.decode, view.deterministic, attention.decode) == (True, True, False)


@pytest.mark.parametrize("only", [..., nnx.Dropout])
def test_a_setting_that_nothing_takes_is_refused(only):
    model = layers()
    with refused(model, match=r"Unused keys.*\['determinstic'\]"):
        compat.view(model, only=only, determinstic=True)
    assert not compat.view(model, determinstic=True, raise_if_not_found=False).drop.deterministic


def test_view_info_lists_the_settings():
    text = compat.view_info(layers())
    assert [line for line in text.splitlines() if line[0] != " "] == [
        "BatchNorm:",
        "Dropout:",
        "Scaled:",
    ]
    assert "  deterministic: bool | None = None\n" in text
    assert text.endswith("  scale: <class 'int'> = 1\n    What the output\n    is multiplied by.")


def test_view_sets_variables_too_unless_it_fails():
    class Switch(nnx.Variable):
        def set_view(self, flag=None):
            compat.set_metadata(self, flag=flag)

    model = Box(switch=Switch(1.0))
    with refused(model, error=compat.ArgumentError, match="unknown"):
        compat.view(model, flag=True, unknown=1)
    assert compat.view(model, flag=True).switch.flag

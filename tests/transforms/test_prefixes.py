import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import MODES, Box, Gain, Tally, Tied, X, close, data, get, put, refused, using

import compat

AXES = {nnx.Param: None, Tally: 0}


def make():
    return Box(w=nnx.Param(jnp.asarray(2.0)), total=Tally(X), drop=nnx.Dropout(0.5))


def step(m):
    put(m.total, get(m.total) * get(m.w))
    return get(m.total)


@pytest.mark.parametrize("built_in", MODES)
def test_prefix_from_any_mode_works_in_every_mode_also_after_eval(mode, built_in):
    model = make()
    with using(built_in):
        axes = compat.prefix(model, AXES)
    assert isinstance(axes, compat.TreeState) == (built_in != "tree")
    f = compat.vmap(step, in_axes=(axes,))
    close(f(model), 2 * X)
    model.eval()
    close(f(model), 4 * X)


def test_function_gets_paths_and_variables(mode):
    model, seen = Box(parts=data([make()])), {}

    def choose(path, variable):
        seen[path] = type(variable)
        return 0 if path[-1] == "total" else None

    axes = compat.prefix(model, choose)
    close(compat.vmap(lambda m: step(m.parts[0]), in_axes=(axes,))(model), 2 * X)
    assert seen == {("parts", 0, "w"): nnx.Param, ("parts", 0, "total"): Tally}


def test_first_filter_wins_and_an_abstract_model_serves_for_out_axes(mode):
    axes = compat.prefix(compat.eval_shape(make), {nnx.Param: None, ...: 1})
    model = compat.vmap(make, in_axes=(), out_axes=axes, axis_size=2)()
    close(get(model.w), 2.0)
    close(get(model.total), np.stack([X, X], 1))


def test_a_state_gives_each_path_its_own(mode):
    model = Box(w=nnx.Param(jnp.asarray(2.0)), total=Tally(X))
    axes = jax.tree.map(lambda value: 0 if value.ndim else None, compat.state(model))
    close(compat.vmap(step, in_axes=(compat.prefix(model, axes),))(model), 2 * X)


def test_prefix_of_all_arguments(mode):
    args = make(), make()
    f = compat.vmap(lambda a, b: step(a) + step(b), in_axes=compat.prefix(args, AXES))
    close(f(*args), 4 * X)


def test_unmatched_variable_is_named(mode):
    with pytest.raises(compat.PrefixError, match="total"):
        compat.prefix(make(), {nnx.Param: 0})


def test_state_axes_work_in_legacy_mode_only(mode):
    model, f = make(), compat.vmap(step, in_axes=(compat.StateAxes(AXES),))
    if mode == "legacy":
        close(f(model), 2 * X)
    else:
        with refused(model, error=compat.PrefixError, match=r"(?s)StateAxes.*prefix"):
            f(model)


@pytest.mark.parametrize("flags", [{"graph": False}, {"graph_updates": False}])
def test_keywords_are_checked_at_decoration(flags):
    with pytest.raises(compat.PrefixError, match="StateAxes"):
        compat.vmap(step, in_axes=(compat.StateAxes(AXES),), **flags)


@pytest.mark.parametrize("transform", [compat.vmap, compat.scan])
def test_one_variable_under_two_prefixes(graph_mode, transform):
    first, second = Gain(X), Gain()
    second.w = first.w
    with refused(first, error=ValueError, match=r"(?s)Inconsistent aliasing.*a\.w.*b\.w"):
        transform(lambda a, b: a(b(1.0)), in_axes=(0, None), out_axes=0)(first, second)


def test_input_returned_along_another_axis():
    model = Gain(np.ones((2, 2)))
    with refused(model, error=compat.AliasError, match="Inconsistent aliasing"):
        compat.vmap(lambda m: m, out_axes=1)(model)


def test_prefix_of_a_model_with_tied_weights(graph_mode):
    model = Tied(X)
    axes = compat.prefix(model, {nnx.Param: 0})
    close(compat.vmap(lambda m: m(1.0), in_axes=(axes,))(model), X * X)


def test_variable_is_no_prefix(mode):
    with pytest.raises(compat.PrefixError, match="Variable"):
        compat.vmap(get, in_axes=(nnx.Param(0),))(nnx.Param(X))


def test_hand_made_module_is_no_prefix_in_graph_mode(graph_mode):
    with pytest.raises(compat.PrefixError, match="prefix"):
        compat.vmap(lambda m: m.a, in_axes=(Box(a=0),))(Box(a=X))


def test_a_filter_sees_the_first_path_to_a_variable_in_a_plain_dataclass():
    @dataclasses.dataclass
    class Pair:
        a: object
        b: object

    shared = nnx.Param(X)
    axes = compat.StateAxes({nnx.PathContains("a"): 0, ...: None})
    close(
        compat.vmap(lambda m: get(m.pair.a).sum(), in_axes=axes)(Box(pair=Pair(shared, shared))), X
    )


def test_two_modules_must_agree_about_a_variable_that_they_share(graph_mode):
    shared = nnx.Param(jnp.ones((2, 2)))
    first, second = Box(rows=shared), Box(columns=shared)
    both = r"(?s)Inconsistent aliasing.*node\[0\].rows: 0.*node\[1\].columns: 1"
    with refused(error=compat.AliasError, match=both):
        compat.prefix((first, second), {nnx.PathContains("columns"): 1, ...: 0})
    with refused(error=compat.AliasError, match=r"(?s)node\[0\].rows: 0.*node\[1\].rows: 1"):
        compat.prefix((first, first), lambda path, _: path[0])


def test_a_conflict_over_a_shared_module_names_both_paths(graph_mode):
    layer = Box(inner=Gain(X))
    with refused(error=compat.AliasError, match=r"(?s)student.inner.w: 0.*teacher.inner.w: None"):
        compat.vmap(lambda student, teacher: None, in_axes=(0, None))(layer, layer)

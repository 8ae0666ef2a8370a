import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import Box, Gain, Meter, Tally, Tied, X, close, get, put, refused

import compat

GRID = np.arange(6, dtype=np.float32).reshape(2, 3)


def accumulate(m, x):
    put(m.total, get(m.total) + x)
    return get(m.total) * 2


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_state_returns_along_its_own_axis(mode, axis):
    model, xs = Box(total=Tally(GRID)), np.moveaxis(GRID, axis, 0)
    found = compat.vmap(accumulate, in_axes=(axis, 0), out_axes=1)(model, xs)
    close(found, 4 * xs.T)
    close(get(model.total), 2 * GRID)


def test_constant_written_to_mapped_state_is_stacked(mode):
    model = Gain(X)
    compat.vmap(lambda m: put(m.w, jnp.asarray(7.0)))(model)
    close(get(model.w), np.full(3, 7.0))


def test_unbatched_write_happens_once(mode):
    model = Meter()
    close(compat.vmap(lambda m, x: m(x), in_axes=(None, 0))(model, X), 2 * X)
    assert get(model.calls) == 1


def test_batched_write_to_broadcast_state_is_refused_by_name(mode):
    model = Box(total=Tally(jnp.asarray(0.0)))
    with refused(model, error=compat.PrefixError, match=r"m\.total"):
        compat.vmap(accumulate, in_axes=(None, 0))(model, X)


def test_collective_makes_a_write_unbatched(mode):
    def f(m, x):
        return accumulate(m, jax.lax.pmean(x, "batch"))

    model = Box(total=Tally(jnp.asarray(0.0)))
    compat.vmap(f, in_axes=(None, 0), axis_name="batch")(model, X)
    close(get(model.total), X.mean())


def test_ensemble_is_built_and_applied(mode):
    models = compat.vmap(Meter)(X)
    assert type(models) is Meter
    close(compat.vmap(lambda m, x: m(x), in_axes=(0, None))(models, 2.0), 2 * X)
    close(get(models.calls), [1, 1, 1])


def test_axes_are_prefixes_of_arguments_and_results(mode):
    def f(parts):
        return {"y": parts["m"](parts["x"]), "k": parts["k"]}

    axes = {"in_axes": ({"m": 0, "x": 1, "k": None},), "out_axes": {"y": 1, "k": None}}
    found = compat.vmap(f, **axes)({"m": Gain(X), "x": GRID, "k": 5.0})
    close(found["y"], GRID * X)
    close(found["k"], 5.0)


def test_nested_maps(mode):
    model = Box(total=Tally(GRID))
    close(compat.vmap(compat.vmap(accumulate), in_axes=(1, 0))(model, GRID.T), 4 * GRID.T)
    close(get(model.total), 2 * GRID)


@pytest.mark.filterwarnings("ignore:Using 'Module.sow")
def test_sown_values_are_stacked():
    model = Gain(X)
    compat.vmap(lambda m: m.sow(nnx.Intermediate, "seen", m(2.0)) and None)(model)
    close(get(model.seen)[0], 2 * X)


def test_sharing_survives(graph_mode):
    models = compat.vmap(Tied)(X)
    assert models.a.w is models.b.w
    close(compat.vmap(lambda m: m(1.0))(models), X * X)


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"in_axes": 0}, r"model\.calls"),
        ({"in_axes": (None, 0, 0)}, "in_axes"),
        ({"in_axes": (None, 2)}, r"\bx\b"),
        ({"in_axes": (None, "0")}, "in_axes"),
        ({"in_axes": None}, "in_axes|axis_size"),
        ({"in_axes": (None, 0), "axis_size": 2}, "size"),
        ({"in_axes": (None, 0), "out_axes": None}, "out_axes"),
        ({"in_axes": (None, 0), "out_axes": (0, 0)}, "out_axes"),
    ],
    ids=str,
)
def test_bad_axes_are_explained(options, match):
    model = Meter(X)
    with refused(model, error=compat.PrefixError, match=match):
        compat.vmap(lambda model, x: model(x), **options)(model, X)


def test_sizes_that_differ_are_named(mode):
    with pytest.raises(ValueError, match=r"model\.w"):
        compat.vmap(lambda model, x: model(x))(Gain(X), X[:2])

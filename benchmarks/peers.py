"""Each way to jit a step, behind one interface. A peer that the installed Flax lacks is absent."""

import functools
import importlib.util
import inspect

import jax
from flax import nnx

import compat

FLOOR, PLAIN = "jax.jit, flat", "jax, dicts"
MODES = {
    "legacy": {"graph": True, "graph_updates": True},
    "shared": {"graph": True, "graph_updates": False},
    "tree": {"graph": False, "graph_updates": False},
}
FLAX_MODES = MODES if "graph_updates" in inspect.signature(nnx.jit).parameters else {"legacy": {}}
LIBRARIES = (compat, "compat", MODES), (nnx, "nnx", FLAX_MODES)
HAS_EQUINOX = importlib.util.find_spec("equinox") is not None


def jits(tied=False):
    """The transforms that take the objects with each call."""
    found = {f"compat {mode}": functools.partial(compat.jit, **MODES[mode]) for mode in MODES}
    found |= {f"nnx {m}": functools.partial(nnx.jit, **flags) for m, flags in FLAX_MODES.items()}
    return {name: jit for name, jit in found.items() if not (tied and name.endswith("tree"))}


def flat_jit(step, objects, writes, donate):
    """Hand-written JAX: a flat list of arrays goes in, and the written ones come out."""
    graphdef, state = compat.split(objects)
    arrays, structure = jax.tree.flatten(state)
    is_key = [jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key) for array in arrays]
    is_written = [writes and not key for key in is_key]

    def part(leaves, written):
        return [leaf for leaf, flag in zip(leaves, is_written, strict=True) if flag == written]

    @functools.partial(jax.jit, donate_argnums=(0,) if donate else ())
    def function(written, constant, x):
        sources = {True: iter(written), False: iter(constant)}
        inner = compat.merge(graphdef, structure.unflatten([next(sources[w]) for w in is_written]))
        return step(*inner, x), part(jax.tree.leaves(compat.state(inner)), True)

    return function, part(arrays, True), part(arrays, False)


def _floor(step, objects, x, writes, donate):
    function, written, constant = flat_jit(step, objects, writes, donate)

    def call():
        nonlocal written
        result, written = function(written, constant, x)
        return result

    return call


def _stepping(function, x, state):
    """Each call gets the state that the last one returned, if it returned any."""

    def call():
        nonlocal state
        result, updated = function(x, state)
        state = updated or state
        return result

    return call


def _on_dicts(step, objects, x, writes, donate):
    """JAX as most people write it: the state goes in and out as nested dicts."""
    graphdef, state = compat.split(objects)
    dicts, structure = state.to_pure_dict(), jax.tree.structure(state)

    @functools.partial(jax.jit, donate_argnums=(1,) if donate else ())
    def function(x, dicts):
        inner = compat.merge(graphdef, structure.unflatten(jax.tree.leaves(dicts)))
        return step(*inner, x), compat.state(inner).to_pure_dict() if writes else None

    return _stepping(function, x, dicts)


def _equinox(step, kind, arrays, x, donate):
    import equinox
    import equinox_models

    state = equinox_models.make_state(kind, arrays)
    step = getattr(equinox_models, step.__name__)
    function = equinox.filter_jit(step, donate="all-except-first" if donate else "none")
    return _stepping(function, x, state)


def calls(step, objects, x, *, writes=False, donate=False, tied=False, like=None):
    """For each peer, a function that runs one step on its own copy of the objects.

    `like` is the kind and size of model for Equinox.
    """

    def own():
        return compat.clone(objects, arrays=True)

    options = {"donate_argnums": (0, 1)} if donate else {}
    found = {FLOOR: _floor(step, own(), x, writes, donate)}
    found[PLAIN] = _on_dicts(step, own(), x, writes, donate)
    for name, jit in jits(tied).items():
        found[name] = functools.partial(jit(step, **options), *own(), x)
    if hasattr(nnx, "cached_partial"):
        legacy = nnx.jit(step, **options, **FLAX_MODES["legacy"])
        found["nnx.cached_partial"] = functools.partial(nnx.cached_partial(legacy, *own()), x)
    if hasattr(nnx, "jit_partial"):
        options = {"donate_argnums": (0,)} if donate else {}  # it counts the bound ones as one
        partial = nnx.jit_partial(step, *own(), **options, **MODES["shared" if tied else "tree"])
        found["nnx.jit_partial"] = functools.partial(partial, x)
    if like and HAS_EQUINOX:
        found["equinox.filter_jit"] = _equinox(step, *like, x, donate)
    return found

"""`to_jax`: a function of modules as a plain JAX function, which runs without Flax."""

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from compat._core.call import guards
from compat._core.call.boundary import Body
from compat._core.call.lifting import signature_of
from compat._core.call.public import public, user_facing
from compat._core.call.transformed import Call, Transformed
from compat._core.function import Function
from compat._core.modes.choice import Flags
from compat._transforms._shared.refs import RefsByValue
from compat_engine.adapters import flax as flax_adapter, jax_adapter
from compat_engine.changes.changes import Changes
from compat_engine.errors import ArgumentError, StructureError
from compat_engine.objects import kinds
from compat_engine.objects.layout import COPIED, Layout, listing
from compat_engine.objects.rebuild import roots_of
from compat_engine.objects.walk import walk


def _name(layout: Layout, index: int) -> str:
    """A Variable whose value is a pytree has several arrays."""
    place = layout.places[index]
    is_whole = place.parent < 0 or layout.entries[place.parent].kind is kinds.VARIABLE
    return layout.name(index) if is_whole else layout.name_at(*place)


def _is_key(value: object) -> bool:
    return bool(jnp.issubdtype(jax_adapter.dtype_of(value), jax.dtypes.prng_key))


def _stored(value: Any) -> object:
    """NumPy has no type for RNG keys."""
    if not _is_key(value):
        return value
    is_abstract = jax_adapter.is_abstract(value)
    return jax.eval_shape(jax.random.key_data, value) if is_abstract else jax.random.key_data(value)


def _check_is_plain(changes: Changes) -> None:
    if lines := [line for index in changes.edits for line in changes.edit_descriptions(index)]:
        raise StructureError(
            f"A plain JAX function cannot change the structure of its state:{listing(lines)}"
            "Make the change before `to_jax`, or keep the value in an existing Variable."
        )
    after = changes.after
    for index in after.below(changes.result):
        entry = after.entries[index]
        if entry.kind.is_node or entry.cls is flax_adapter.nnx.State:
            raise ArgumentError(
                f"The result holds a {entry.cls.__name__}, which needs Flax to load. Return its "
                "arrays instead, in a plain dict, list or tuple."
            )


def _check_has_no_nodes(args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    layout = walk([args, *kwargs.values()], ["rest", *kwargs]).layout
    if layout.nodes:
        index = layout.nodes[0]
        raise ArgumentError(
            f"`{layout.name(index)}` is a {layout.entries[index].noun()}, and a plain JAX function "
            "would lose a write to it. Give it to `to_jax`, after the function or in a partial, so "
            "that its arrays are in `state`."
        )


def _names(layout: Layout) -> list[str]:
    names = [_name(layout, index) for index in layout.leaves]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ArgumentError(
            f"Two arrays would have the same key in `state`:{listing(repeated)}Rename one."
        )
    return names


def _signature(function: Function, given: int) -> inspect.Signature | None:
    """With it, `jax.jit` takes a static argument both by position and by keyword."""
    signature = signature_of(functools.partial(function, *[None] * given))
    if signature is None or "state" in signature.parameters:
        return None
    rest = list(signature.parameters.values())
    kind = min([inspect.Parameter.POSITIONAL_OR_KEYWORD, *(each.kind for each in rest)])
    return inspect.Signature([inspect.Parameter("state", kind), *rest])


def _donates_state(options: Mapping[str, object]) -> bool:
    donated = jax.tree.leaves([options.get("donate_argnums"), options.get("donate_argnames")])
    return 0 in donated or "state" in donated


class _Plain(NamedTuple):
    """Holds none of the caller's objects or arrays."""

    make_body: Callable[[tuple[Any, ...], dict[str, Any]], Body]
    names: list[str]
    key_types: dict[int, object]
    refs: RefsByValue
    is_donated: bool

    def __call__(
        self, state: Mapping[str, Any], *args: object, **kwargs: object
    ) -> tuple[object, object]:
        if wrong := sorted(set(self.names).symmetric_difference(state)):
            raise ArgumentError(
                f"`state` must have the keys that `to_jax` gave, but differs in:{listing(wrong)}"
                "Pass that dict first, and merge the updates into it."
            )
        _check_has_no_nodes(args, kwargs)
        leaves = [state[name] for name in self.names]
        for at, impl in self.key_types.items():
            leaves[at] = jax.random.wrap_key_data(leaves[at], impl=impl)
        outcome, values = self.refs.call(self.make_body(args, kwargs), leaves)
        changes = outcome.changes
        _check_is_plain(changes)
        written = [*map(changes.before.leaf_numbers.__getitem__, changes.writes)]
        count = len(changes.outputs)
        pairs = zip(
            [*written, *self.refs.positions],
            [*values[: len(written)], *values[count:]],
            strict=True,
        )
        result = outcome.rebuild_result(leaves, values[:count])
        updates = {self.names[at]: _stored(value) for at, value in pairs}
        return result, {**state, **updates} if self.is_donated else updates


class ToJax(Transformed):
    def __init__(self, function: Function, flags: Flags, options: Mapping[str, object]) -> None:
        super().__init__(function, flags)
        self._options = jax_adapter.supported(jax.jit, options)

    def _run(self, call: Call) -> object:
        self._admit(call)
        pattern, mode, callee = call.pattern, call.mode, self._callee
        # Plain data is state here too: a write to it comes back among the updates.
        contexts = [context & ~COPIED for context in pattern.planner.contexts]
        layout, _, leaves, _ = walk(roots_of(call.flat), pattern.planner.names, contexts)
        guards.require_arrays(layout, layout.leaves, leaves, "Capture it")
        refs = RefsByValue.among(leaves, range(len(leaves)))
        leaves = refs.read(leaves)

        def make_body(args: tuple[object, ...], kwargs: dict[str, object]) -> Body:
            def invoke(function: Function, roots: list[object]) -> object:
                return pattern.invoke(lambda *a, **k: function(*a, *args, **k | kwargs), roots)

            return Body(callee, invoke, layout, mode, writes_back=False)

        names, is_donated = _names(layout), _donates_state(self._options)
        key_types = {at: jax_adapter.key_impl(x) for at, x in enumerate(leaves) if _is_key(x)}
        plain = _Plain(make_body, names, key_types, refs, is_donated)

        @user_facing
        def function(state: Mapping[str, object], *args: object, **kwargs: object) -> object:
            return plain(state, *args, **kwargs)

        function.__name__ = function.__qualname__ = callee.name
        vars(function)["__signature__"] = _signature(callee.function, pattern.count)
        state = dict(zip(names, map(_stored, leaves), strict=True))
        if is_donated:
            state = {key: x.copy() if isinstance(x, jax.Array) else x for key, x in state.items()}
        return jax.jit(function, **self._options), state


@public
def to_jax(
    f: Callable[..., object],
    /,
    *objects: object,
    graph: bool | None = None,
    graph_updates: bool | None = None,
    **options: object,
) -> tuple[Any, dict[str, Any]]:
    """Turn a function of modules into a `jax.jit` of plain arrays, to export it or to serve it.

    The objects' structure and static values are fixed as they are now, so call `eval()` first. The
    objects are never written. See docs/serving.md.

    Args:
        f: A function, jitted or not, a callable module, a bound method or a partial. It returns
            arrays in plain containers.
        *objects: The first arguments of `f`, such as a model. They may be abstract.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.
        graph_updates: True for legacy mode, False for shared. None follows `set_graph_updates`.
        **options: Passed to `jax.jit`. Argument 0 is the state. If that is donated, `state` is a
            copy of the objects' arrays, and `updates` has all its entries.

    Returns:
        `(function, state)`. `state` is a flat dict from names to the arrays of the objects, and of
        the modules that `f` holds. RNG keys are in it as their integers. `function(state, *rest)`
        gives `(result, updates)`, where `updates` has the entries of `state` that the call wrote.

    Modes:
        No mode lets `f` change the objects' structure. Tree mode refuses shared objects.

    Example:
        >>> norm = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
        >>> function, state = compat.to_jax(lambda norm, x: norm(x), norm)
        >>> y, updates = function(state, jnp.full((4, 1), 6.0))
        >>> list(updates), updates["norm.mean"].tolist()
        (['norm.mean', 'norm.var'], [3.0])
    """
    made: tuple[object, dict[str, object]] = ToJax(
        f, Flags(graph, graph_updates), options
    ).for_user()(*objects)
    return made

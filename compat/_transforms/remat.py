"""`remat`: recompute in the backward pass instead of saving."""

import functools
from collections.abc import Callable, Mapping

import jax
from typing_extensions import TypedDict, Unpack

from compat._core.call import guards
from compat._core.call.parameters import Names, Numbers
from compat._core.call.transformed import Cached, Call
from compat._core.function import Function
from compat._core.modes.choice import Flags
from compat._transforms._shared.decorators import (
    SameType,
    transform,
)
from compat._transforms._shared.refs import RefsByValue
from compat_engine.adapters import jax_adapter
from compat_engine.prefixes.assignment import Assignment


class RematOptions(TypedDict, total=False):
    concrete: bool


_ByRefPositions = Callable[[tuple[int, ...]], Function]


class Remat(Cached[_ByRefPositions]):
    def __init__(
        self,
        function: Function,
        flags: Flags,
        prevent_cse: object,
        static: tuple[Numbers, Names],
        options: Mapping[str, object],
    ) -> None:
        super().__init__(function, flags)
        self._static = self._parameters.select("static_argnums", *static)
        self._prevent_cse = self._prefix("prevent_cse", prevent_cse)
        self._options = jax_adapter.supported(jax.checkpoint, options)

    def _build(self, call: Call, prefixes: Assignment | None) -> _ByRefPositions:
        guards.require_array_arguments(call.flat)
        prevent_cse = self._prevent_cse.spec
        if not isinstance(prevent_cse, bool):
            specs = self._specs(
                call, self._prevent_cse, keywords=True, hidden=True, lists_static=False
            )
            each = call.assign(specs, "prevent_cse").of_leaves()
            prevent_cse = tuple(each) if len(set(each)) > 1 else all(each)
        body = self._body(call)

        @functools.cache
        def checkpointed(ref_positions: tuple[int, ...]) -> Function:
            function = body.named(lambda *values: RefsByValue(ref_positions).call(body, values))
            return jax.checkpoint(function, prevent_cse=prevent_cse, **self._options)

        return checkpointed

    def _run(self, call: Call) -> object:
        leaves = call.flat.leaves
        refs = RefsByValue.among(leaves, range(len(leaves)))
        checkpointed, _ = self._program(call)
        outcome, values = checkpointed(refs.positions)(*refs.read(leaves))
        return call.finish(outcome, refs.write(leaves, values))


@transform(SameType)
def remat(
    f: Function,
    /,
    *,
    prevent_cse: bool | tuple[object, ...] = True,
    static_argnums: Numbers = (),
    static_argnames: Names = (),
    policy: Callable[..., object] | None = None,
    graph: bool | None = None,
    graph_updates: bool | None = None,
    **options: Unpack[RematOptions],
) -> Function:
    """Save memory in a gradient: recompute the function's inner values instead of keeping them.

    This is `jax.checkpoint` for functions of modules. Each write happens once, although the
    computation runs twice. Use it as `remat(f, ...)` or as a decorator.

    Args:
        f: A function, a callable module, a bound method or a partial.
        prevent_cse: Whether to stop the compiler from merging the two computations, which would
            undo the saving. A tuple has an entry for each positional argument that is not static.
        static_argnums: The positions of arguments that are not traced.
        static_argnames: The same, by name.
        policy: Which inner values to keep after all, such as one of `jax.checkpoint_policies`. None
            keeps none.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.
        graph_updates: True for legacy mode, False for shared. None follows `set_graph_updates`.
        **options: Passed to `jax.checkpoint`.

    Returns:
        A function with the arguments, the result and the gradient of `f`.

    Modes:
        Only legacy mode lets `f` change a module's structure or return an input Variable. Tree mode
        refuses shared objects. See docs/modes.md, also for modules that the function
        captures.

    Example:
        >>> @compat.remat
        ... def loss(layer, x):
        ...     return jnp.tanh(layer(x)).sum()
        >>> layer = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
        >>> compat.grad(loss, argnums=1)(layer, jnp.ones(2)).shape
        (2,)
    """
    static = static_argnums, static_argnames
    flags = Flags(graph, graph_updates)
    return Remat(f, flags, prevent_cse, static, {"policy": policy, **options}).for_user()

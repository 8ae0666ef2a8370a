"""`remat`: recompute in the backward pass instead of saving."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from compat._core import guards
from compat._core.parameters import Names, Numbers
from compat._core.transformed import Cached, Call, transform
from compat._transforms.refs import RefsByValue
from tree_mode import jax_adapter
from tree_mode.assignment import Assignment


class Remat(Cached):
    def __init__(
        self,
        function: Any,
        prevent_cse: Any,
        static: tuple[Numbers, Names],
        options: dict[str, Any],
        *flags: Any,
    ) -> None:
        super().__init__(function, *flags)
        self._static = self._parameters.select("static_argnums", *static)
        self._prevent_cse = self._prefix("prevent_cse", prevent_cse)
        self._options = jax_adapter.supported(jax.checkpoint, options)

    def _build(self, call: Call, prefixes: Assignment | None) -> Any:
        guards.require_arrays(call.flat.layout, call.flat.layout.leaves, call.flat.leaves)
        prevent_cse = self._prevent_cse.spec
        if not isinstance(prevent_cse, bool):
            specs = self._specs(
                call, self._prevent_cse, keywords=True, hidden=True, lists_static=False
            )
            each = Assignment.of(call.flat, specs, "prevent_cse").of_leaves()
            prevent_cse = tuple(each) if len(set(each)) > 1 else all(each)
        body = self._body(call)

        @functools.cache
        def checkpointed(ref_positions: tuple[int, ...]) -> Any:
            function = body.named(lambda *values: RefsByValue(ref_positions).call(body, values))
            return jax.checkpoint(function, prevent_cse=prevent_cse, **self._options)

        return checkpointed

    def _run(self, call: Call) -> Any:
        leaves = call.flat.leaves
        refs = RefsByValue.among(leaves, range(len(leaves)))
        outcome, values = self._program(call)(refs.positions)(*refs.read(leaves))
        return call.finish(outcome, refs.write(leaves, values))


@transform
def remat(
    f: Callable[..., Any],
    /,
    *,
    prevent_cse: bool | tuple[Any, ...] = True,
    static_argnums: Numbers = (),
    static_argnames: Names = (),
    policy: Callable[..., Any] | None = None,
    graph: bool | None = None,
    graph_updates: bool | None = None,
    **options: Any,
) -> Any:
    """`jax.checkpoint` for functions of modules. Each write happens once."""
    static = static_argnums, static_argnames
    return Remat(f, prevent_cse, static, {"policy": policy, **options}, graph, graph_updates)

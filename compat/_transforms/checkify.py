"""`checkify`: run-time checks as a returned error."""

from collections.abc import Callable
from typing import Any

from jax.experimental import checkify as jax_checkify

from compat._core.transformed import Call, Transformed, reshaping_transform


class Checkify(Transformed):
    def __init__(self, function: Any, errors: frozenset[Any], *flags: Any) -> None:
        super().__init__(function, *flags)
        self._errors = errors

    def _run(self, call: Call) -> Any:
        self._admit(call)
        checked = jax_checkify.checkify(self._body(call).named(), self._errors)
        error, output = checked(*call.flat.leaves)
        return error, call.finish(*output)


@reshaping_transform
def checkify(
    f: Callable[..., Any],
    errors: frozenset[Any] = jax_checkify.user_checks,
    graph: bool | None = None,
    graph_updates: bool | None = None,
) -> Any:
    """A function that returns `(error, result)`. Writes are kept, whether or not a check fails."""
    return Checkify(f, errors, graph, graph_updates)

"""What the transforms that only trace share. They write nothing back."""

from collections.abc import Callable, Sequence
from typing import Any

from compat._core.call import guards
from compat._core.call.outcome import Outcome
from compat._core.call.transformed import Call, Transformed
from compat_engine.objects.rebuild import rebuild_below


def abstract_result(inputs: Sequence[object], outcome: Outcome, values: Sequence[object]) -> Any:
    """The result as new objects throughout, even where the function returned an input."""
    changes = outcome.changes
    leaves = dict(zip(changes.before.leaves, inputs, strict=True))
    leaves.update(zip(changes.outputs, values, strict=True))
    return rebuild_below(changes.after, [changes.result], leaves)[0]


class Tracing(Transformed):
    def _enter(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], only_traces: bool = True
    ) -> Call:
        return super()._enter(args, kwargs, only_traces)

    def _flat_function(self, call: Call) -> Callable[..., Any]:
        self._admit(call)
        guards.require_arrays(call.flat.layout, call.flat.layout.leaves, call.flat.leaves)
        return self._body(call, may_return_captured=True, writes_back=False).named()

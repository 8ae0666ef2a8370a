"""What the transforms that only trace share. They write nothing back."""

from collections.abc import Callable

from compat._core.call import guards
from compat._core.call.transformed import Call, Transformed


class Tracing(Transformed):
    def _enter(
        self, args: tuple[object, ...], kwargs: dict[str, object], only_traces: bool = True
    ) -> Call:
        return super()._enter(args, kwargs, only_traces)

    def _flat_function(self, call: Call) -> Callable[..., object]:
        self._admit(call)
        guards.require_array_arguments(call.flat)
        return self._body(call, may_return_captured=True, writes_back=False).named()

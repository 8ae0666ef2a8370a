"""What `cond`, `switch` and the loops share: several functions over the same operands."""

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from compat._core.call import boundary, guards, observer
from compat._core.call.boundary import Body, StepResult
from compat._core.call.by_value import copied
from compat._core.call.callee import Callee
from compat._core.call.lifting import lift
from compat._core.call.outcome import Output
from compat._core.call.parameters import Parameters
from compat._core.function import Function
from compat._core.modes.choice import Mode
from compat._transforms._shared.control_flow import closed_functions, programs
from compat_engine.objects.layout import ARGUMENT, HIDDEN
from compat_engine.objects.rebuild import with_new_containers, with_states_copied
from compat_engine.objects.walk import walk
from compat_engine.plan.picking import picker

Traced = Callable[..., Output]


class _Binding(NamedTuple):
    """The roots that one function is called with."""

    args: tuple[int, ...]
    kwargs: tuple[tuple[str, int], ...]
    carry: int | None
    by_value: bool

    def invoke(self, function: Function, roots: list[object]) -> object:
        keywords = {name: roots[at] for name, at in self.kwargs}
        result = function(*(roots[at] for at in self.args), **keywords)
        return (
            with_states_copied(result)
            if self.carry is None
            else StepResult(None, self.carry, result)
        )


class ControlFlow:
    """One call. The roots are the operands, then the modules hidden in the functions."""

    def __init__(
        self,
        functions: Sequence[Function],
        operands: Sequence[object],
        mode: Mode,
        carry: int | None = None,
    ) -> None:
        """With a `carry`, the last function is a loop body that returns that operand."""
        self._mode, self._roots = mode, list(operands)
        lifted = list(map(lift, functions))
        hidden: dict[int, int] = {}

        def root_of(value: object) -> int:
            if id(value) not in hidden:
                hidden[id(value)] = len(self._roots)
                self._roots.append(value)
            return hidden[id(value)]

        self._functions = [item.function for item in lifted]
        self._bindings = [
            _Binding(
                (*map(root_of, item.args), *range(len(operands))),
                tuple((name, root_of(value)) for name, value in item.kwargs.items()),
                carry if at == len(lifted) - 1 else None,
                item.by_value,
            )
            for at, item in enumerate(lifted)
        ]
        self._contexts = [ARGUMENT] * len(operands) + [HIDDEN] * len(hidden)
        self.flat = walk(self._roots, self._names(), self._contexts)
        self.layout = self.flat.layout
        if observer.active:
            observer.active.called(None, self._functions, self.flat, mode, ())

    def _names(self) -> list[str]:
        names = [""] * len(self._roots)
        for function, binding in zip(self._functions, self._bindings, strict=True):
            labels = Parameters(function).labels(len(binding.args))
            for name, root in (*zip(labels, binding.args, strict=True), *binding.kwargs):
                names[root] = name
        return names

    def _check_inputs(self, binding: _Binding) -> None:
        """Two functions may hide the same module, which is no alias for either of them."""
        own, layout = [*binding.args, *(root for _, root in binding.kwargs)], self.layout
        if layout.repeats or len(set(own)) < len(own):
            pick = picker(own)
            layout = walk(pick(self._roots), pick(layout.names), pick(self._contexts)).layout
        self._mode.backend.check_inputs(layout)

    def _traced(self) -> list[Traced]:
        """A function that is given twice runs once."""
        found: dict[tuple[int, _Binding], Traced] = {}
        for function, binding in zip(self._functions, self._bindings, strict=True):
            if (id(function), binding) in found:
                continue
            self._check_inputs(binding)
            callee, is_step = Callee(function, by_value=binding.by_value), binding.carry is not None
            body = Body(callee, binding.invoke, self.layout, self._mode, is_loop_step=is_step)
            found[id(function), binding] = body.traced_once()
        return [found[key] for key in zip(map(id, self._functions), self._bindings, strict=True)]

    def run(self, name: str, combine: Callable[..., Output], *dynamic: object) -> Output:
        """Trace and run `combine(functions, leaves, *dynamic)`."""
        traced, layout, leaves = self._traced(), self.layout, self.flat.leaves
        guards.require_array_arguments(self.flat)
        keeping: AbstractContextManager[list[Traced]] = contextlib.nullcontext(traced)
        if self._mode.backend.keeps_closed_functions():
            keeping = closed_functions.kept(
                self._functions, layout, (*self._bindings, self._mode), traced
            )
        with keeping as functions:

            def flat(dynamic: Sequence[object], *leaves: object) -> Output:
                return combine(functions, list(leaves), *dynamic)

            return boundary.with_arguments(
                self.flat, programs.compiled_by_structure(name, flat), dynamic, *leaves
            )

    def last_carry(self, output: Output) -> Any:
        """Write back, and give the result of a loop."""
        objects, body = boundary.finish(self.flat, *output)[1], self._bindings[-1]
        assert body.carry is not None
        carry = with_new_containers(self.layout, self.layout.roots[body.carry], objects)
        return copied(carry) if body.by_value else carry

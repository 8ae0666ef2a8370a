"""What `cond`, `switch` and the loops share: several functions over the same operands.

They are given their functions anew with each call, so their caches hang on the functions.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax

from compat._core import boundary, guards, observer
from compat._core.boundary import Body, Output, StepResult
from compat._core.by_value import copied
from compat._core.callee import Cache, Callee, Traces, cached_under
from compat._core.function import Function
from compat._core.lifting import Lifted, lift
from compat._core.modes import Mode
from compat._core.parameters import Parameters
from compat_engine.objects.layout import ARGUMENT, ATTRIBUTE, Flat, Layout
from compat_engine.objects.rebuild import roots_of, with_states_copied
from compat_engine.objects.walk import walk
from compat_engine.plan.picking import picker
from compat_engine.plan.planner import Planner

Traced = Callable[..., Output]


class _Binding(NamedTuple):
    """The roots that one function is called with."""

    args: tuple[int, ...]
    kwargs: tuple[tuple[str, int], ...]
    carry: int | None

    def invoke(self, function: Function, roots: list[Any]) -> Any:
        keywords = {name: roots[at] for name, at in self.kwargs}
        result = function(*(roots[at] for at in self.args), **keywords)
        return (
            with_states_copied(result)
            if self.carry is None
            else StepResult(None, self.carry, result)
        )


def _callee(lifted: Lifted) -> Callee:
    """Flax traces these functions anew at each call, so every change must be seen."""
    function, by_value = lifted.function, lifted.by_value
    return cached_under(
        (function,),
        (Callee, by_value),
        lambda is_cached: Callee(function, by_value=by_value, is_exact=True, weak=is_cached),
    )


class ControlFlow:
    """One call. The roots are the operands, then the modules hidden in the functions."""

    def __init__(
        self,
        functions: Sequence[Any],
        operands: Sequence[Any],
        mode: Mode,
        carry: int | None = None,
    ) -> None:
        """With a `carry`, the last function is a loop body that returns that operand."""
        self._mode, self._count = mode, len(operands)
        roots, lifted = list(operands), list(map(lift, functions))
        hidden: dict[int, int] = {}

        def root_of(value: object) -> int:
            if id(value) not in hidden:
                hidden[id(value)] = len(roots)
                roots.append(value)
            return hidden[id(value)]

        self._bindings = tuple(
            _Binding(
                (*map(root_of, args), *range(len(operands))),
                tuple((name, root_of(value)) for name, value in kwargs.items()),
                carry if at == len(lifted) - 1 else None,
            )
            for at, (_, args, kwargs, *_) in enumerate(lifted)
        )
        self._functions = tuple(item.function for item in lifted)
        self._callees = list(map(_callee, lifted))
        self._planner, self._programs = cached_under(
            self._functions, self._bindings, lambda _: (self._new_planner(len(roots)), Cache())
        )
        self.flat: Flat = self._planner.flatten(roots)
        if observer.active:
            observer.active.called(None, self._functions, self.flat, mode, ())

    def _new_planner(self, size: int) -> Planner:
        names = [""] * size
        for function, binding in zip(self._functions, self._bindings, strict=True):
            labels = Parameters(function).labels(len(binding.args))
            for name, root in (*zip(labels, binding.args, strict=True), *binding.kwargs):
                names[root] = name
        contexts = [ARGUMENT if root < self._count else ATTRIBUTE for root in range(size)]
        return Planner(names, contexts, walks_first=1)

    def _traced(self, callee: Callee, binding: _Binding) -> Traced:
        layout = self.flat.layout

        def build(traces: Traces) -> Traced:
            self._mode.backend.check_inputs(self._seen_by(binding).layout)
            guards.require_arrays(layout, layout.leaves, self.flat.leaves)
            is_step = binding.carry is not None
            body = Body(callee, binding.invoke, layout, self._mode, traces, is_loop_step=is_step)
            return body.traced_once()

        traced: Traced = callee.keep((binding, layout, self._mode), self.flat, build).program
        return traced

    def _seen_by(self, binding: _Binding) -> Flat:
        """Two functions may hide the same module, which is no alias for either of them."""
        own = [*binding.args, *(root for _, root in binding.kwargs)]
        if not self.flat.layout.repeats and len(set(own)) == len(own):
            return self.flat
        pick, planner = picker(own), self._planner
        return walk(pick(roots_of(self.flat)), pick(planner.names), pick(planner.contexts))

    def run(
        self, combine: Callable[..., Output], static: Hashable, *dynamic: Any
    ) -> tuple[Any, Sequence[Any]]:
        """Call `combine(layout, functions, static, dynamic, leaves)` behind JAX's caches."""
        layout = self.flat.layout
        traced = list(map(self._traced, self._callees, self._bindings))
        key = combine, layout, self._mode
        built_from, program = self._programs.get(key, (None, None))
        if built_from != traced:
            self._programs.pop(key, None)
            program = _jitted(combine, layout, traced)
            self._programs.put(key, (traced, program))
        output = boundary.with_arguments(
            self.flat, program, static, dynamic, list(self.flat.leaves)
        )
        return boundary.finish(self.flat, *output)

    def last_carry(self, objects: Sequence[Any]) -> Any:
        layout, root = self.flat.layout, self._bindings[-1].carry
        assert root is not None
        carry = layout.value(layout.roots[root], objects)
        return copied(carry) if self._callees[-1].by_value else carry


def _jitted(combine: Callable[..., Output], layout: Layout, traced: list[Traced]) -> Any:
    def flat(static: object, dynamic: object, leaves: object) -> Output:
        return combine(layout, traced, static, dynamic, leaves)

    flat.__name__ = flat.__qualname__ = combine.__name__.strip("_")
    return jax.jit(flat, static_argnums=0, inline=True)

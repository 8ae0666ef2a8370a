"""Watch the transforms: each call is tied to the spot that named the transform."""

import functools
import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from compat._core.call.by_value import ByValue
from compat._core.call.lifting import lift
from compat._core.call.observer import Observer, TraceObserver
from compat._core.call.outcome import Outcome
from compat._core.function import Function
from compat._core.modes.choice import Flags, Mode
from compat._tools.api_names import GRAD_TRANSFORMS, JACOBIANS
from compat._tools.audit.journal import Calls, Journal, Observation
from compat._tools.audit.watchers.calls import (
    diagnosis,
    dropped_writes,
    frozen_modules,
    gradients,
    plain_containers,
    state_leaves,
)
from compat._tools.audit.watchers.calls.arguments import ArgumentWatcher
from compat._tools.audit.watchers.calls.plain_containers import Copying
from compat._tools.findings.codes import Code
from compat._tools.running.frames import Spot
from compat_engine.adapters import flax as flax_adapter
from compat_engine.changes.changes import Changes
from compat_engine.objects.layout import Flat, Layout
from compat_engine.objects.walk import walk
from compat_engine.prefixes.specs import Prefix

_RNG_TRANSFORMS = ("split_rngs", "fork_rngs", "with_rngs")
_CONTROL_FLOW = ("cond", "switch", "while_loop", "fori_loop")
"""These hand a `State` on by value, on every Flax."""


@dataclass(eq=False)
class _Token:
    """One use of a transform, such as one `jit(f)`."""

    spot: Spot
    name: str
    calls: Calls
    options: dict[str, Any]
    hidden: int
    is_by_value: bool
    """Whether the program itself asks for JAX's containers."""
    bound: frozen_modules.BoundModules | None = None
    last: tuple[Layout, Mode] | None = None
    state_leaves: Sequence[int] = ()
    """Their positions in the last layout."""

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, ()  # a function that is pickled is watched no more


class _Note(NamedTuple):
    """What shows only inside a trace."""

    written: list[int]
    order: list[Observation]
    aliases: list[Observation]


class _TraceWatcher(TraceObserver):
    def __init__(self) -> None:
        self._copyings: list[Copying] = []

    def copying(
        self, function: Function, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Function:
        return plain_containers.logged(function, (args, kwargs), self._copyings)

    def collected(self, changes: Changes, after: Flat) -> Sequence[object]:
        note = _Note([], [], list(state_leaves.of_result(changes, after, self._copyings)))
        for copying in self._copyings:
            note.written.extend(plain_containers.written(changes, after, copying))
            note.order.extend(plain_containers.of_order(changes, copying))
        return [note]


class TransformWatcher(Observer):
    def __init__(self, journal: Journal, arguments: ArgumentWatcher) -> None:
        self._journal, self._arguments = journal, arguments
        self._current: ContextVar[_Token | None] = ContextVar("audited", default=None)
        self._running: dict[int, _Token | None] = {}
        self._seen: weakref.WeakKeyDictionary[Outcome, set[Calls]] = weakref.WeakKeyDictionary()

    def wrap(self, spot: Spot | None, name: str, transform: Function) -> Function:
        if spot and name in _RNG_TRANSFORMS:
            return functools.partial(self._split, spot, name, transform)
        return functools.partial(self._apply, spot, name, transform, {})

    def _apply(
        self,
        spot: Spot | None,
        name: str,
        transform: Function,
        earlier: dict[str, Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        __tracebackhide__ = True
        token = None
        options = earlier | {key: kwargs[key] for key in ("argnums", "wrt") if key in kwargs}
        if spot:
            is_derivative = (
                name in (*GRAD_TRANSFORMS, *JACOBIANS, "vjp") and args and callable(args[0])
            )
            hidden = len(lift(args[0]).args) if is_derivative else 0
            is_by_value = any(type(f) is ByValue for f in _spread(*args, *kwargs.values()))
            calls = self._journal.calls[spot, name]
            token = _Token(spot, name, calls, options, hidden, is_by_value)
            if name == "cached_partial" and args:  # it only binds arguments
                _count(token.calls, args[:1])
            elif args and callable(args[0]):
                token.bound = frozen_modules.watch_bound(name, args[0])
        reset = self._current.set(token)
        try:
            result = transform(*args, **kwargs)
        finally:
            self._current.reset(reset)
        if type(result) is functools.partial and name != "eval_shape" and len(args) < 2:
            return functools.partial(self._apply, spot, name, result, options)  # `jit(option=...)`
        if token:
            self._arguments.stored_transforms.made(name, result, token.calls)
        return result

    def created(self) -> object:
        return self._current.get() or False

    def called(
        self,
        token: Any,
        functions: Sequence[Any],
        flat: Flat,
        mode: Mode,
        prefixes: Sequence[Prefix],
    ) -> None:
        token = self._current.get() if token is None else token
        self._running[id(flat)] = token or None
        if not token:
            return
        calls = token.calls
        _count(calls, functions)
        if token.name != "to_jax":  # Its function runs later, and may edit nothing in any mode.
            calls.has_returned = bool(calls.has_returned)
        if token.bound:
            calls.observe(token.bound.see(flat))
        is_known = token.last == (flat.layout, mode)
        if not is_known:
            token.state_leaves = state_leaves.positions(flat.layout)
        if token.state_leaves:
            calls.observe(state_leaves.of_arguments(flat, token.state_leaves))
        if is_known:
            return
        token.last = flat.layout, mode
        self._arguments.see(token.spot, calls, flat)
        calls.observe(diagnosis.of_prefixes(prefixes))
        is_legacy = mode.backend.default_wrt() is not None and token.options.get("wrt") is None
        if token.name in GRAD_TRANSFORMS:
            facts, found = gradients.UNCHANGED, list[Observation]()
            if is_legacy:
                facts, found = gradients.of_grad(flat, token.hidden, token.options)
            calls.gradients.add(facts)
            calls.observe(found)
        elif token.name in JACOBIANS and is_legacy:  # Migrate adds no `wrt=` to these.
            _, found = gradients.of_grad(flat, token.hidden, token.options)
            calls.observe(seen._replace(needs="legacy") for seen in found)
        elif token.name == "vjp" and is_legacy:
            calls.observe(gradients.of_vjp(flat.layout, token.hidden))
        elif token.name == "custom_vjp" and mode.backend.backward_rule_takes_states():
            calls.observe([Observation(Code.LEGACY_CUSTOM_VJP, "legacy")])

    def recaptured(self, flat: Flat, name: str) -> None:
        if token := self._running.get(id(flat)):
            token.calls.observe(frozen_modules.of_change(token.name, name))

    def tracing(self) -> TraceObserver:
        return _TraceWatcher()

    def finished(self, flat: Flat, outcome: Outcome) -> None:
        token = self._running.pop(id(flat), None)
        if token is None:
            return
        token.calls.has_returned = True
        if token.name == "transform_metadata":  # the enclosing one has the rules
            return
        seen = self._seen.setdefault(outcome, set())
        if token.calls not in seen:
            seen.add(token.calls)
            token.calls.observe(diagnosis.of_changes(outcome.changes))
            token.calls.observe(dropped_writes.find(token.name, outcome))
            for written, order, aliases in outcome.notes:
                is_wrapped = token.is_by_value
                token.calls.observe(
                    dropped_writes.of_copies(token.name, outcome, written, is_wrapped=is_wrapped)
                )
                token.calls.observe(() if is_wrapped else order)
                token.calls.observe(() if token.name in _CONTROL_FLOW else aliases)
            self._arguments.see_result(token.calls, outcome.changes)

    def _split(self, spot: Spot, name: str, split: Function, /, *args: Any, **kwargs: Any) -> Any:
        """These do not cross the boundary, so the core does not report them."""
        __tracebackhide__ = True
        calls = self._journal.calls[spot, name]
        flags = Flags(kwargs.get("graph"), kwargs.get("graph_updates"))

        def is_in_place() -> bool:
            return name != "with_rngs" and flags.mode().backend.splits_rngs_in_place()

        if args:
            calls.count += 1
            self._arguments.see_node(spot, calls, args[0])
            calls.observe([Observation(Code.IN_PLACE_RNG_SPLIT, "legacy")] * is_in_place())
            return split(*args, **kwargs)
        decorate = split(**kwargs)

        def decorate_and_watch(function: Function) -> Function:
            decorated = decorate(function)

            @functools.wraps(decorated)
            def watched(*args: Any, **kwargs: Any) -> Any:
                _count(calls, [function])
                result = decorated(*args, **kwargs)
                if is_in_place() and (paths := _returned_streams((args, kwargs), result)):
                    message = "the result holds the Rngs that was split, which legacy mode restores"
                    fix = "give the result Rngs of its own, or pass rngs= at call time"
                    found = Observation(Code.RETURNED_INPUT, "legacy", paths, fix, message)
                    calls.observe([found])
                return result

            return watched

        return decorate_and_watch


def _spread(*values: Any) -> list[Any]:
    """With the branches of a `switch`."""
    return [item for v in values for item in (v if isinstance(v, list | tuple) else [v])]


def _count(calls: Calls, functions: Sequence[Any]) -> None:
    calls.count += 1
    if not calls.function:
        names = (getattr(f, "func", f) for f in functions)
        calls.function = ", ".join(getattr(f, "__name__", type(f).__name__) for f in names)


def _returned_streams(arguments: Any, result: Any) -> tuple[str, ...]:
    layout, objects, *_ = walk([result], ["result"])
    keys = [at for at, obj in enumerate(objects) if isinstance(obj, flax_adapter.nnx.RngKey)]
    given = set(map(id, walk([arguments], ["arguments"]).objects)) if keys else set()
    return tuple(layout.name(at).removesuffix(".key") for at in keys if id(objects[at]) in given)

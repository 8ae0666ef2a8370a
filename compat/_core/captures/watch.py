"""Watching one run of the user's function: which code ran, and which outside objects it used."""

import enum
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import TypeVar

from compat._core.captures import call_hooks
from compat._core.captures.names import SHAPE_NAMES, shape_reads
from compat._core.captures.originals import Originals
from compat._core.captures.origins import Origin, is_users_code
from compat._core.captures.reach import Reach, leads_on
from compat._core.function import Function
from compat_engine.adapters import access, flax as flax_adapter, jax_adapter
from compat_engine.objects import statics
from compat_engine.objects.layout import Flat, Layout

T = TypeVar("T")

_NEED_NO_VALUES = SHAPE_NAMES | {"__len__", "get_metadata", "has_metadata", "__hash__"}
_NEED_NO_VALUES |= {"eval_shape", "graphdef", "prefix", "ones_like", "zeros_like"}
_IMPORT_SYSTEM = ("importlib._bootstrap", "_frozen_importlib")
_USER = Origin.USER
_serial_numbers = itertools.count(1)


class Use(enum.IntEnum):
    """How much of a module or a Variable was used. Each includes the one before."""

    PART = 1
    """A Variable's shape and metadata. The attributes of a module that the user's code names."""
    WHOLE = 2


def current() -> "Watch | None":
    listener = access.thread.listener
    return listener if isinstance(listener, Watch) else None


class Watch:
    """Whatever it hears, the watches of the enclosing transforms hear too."""

    def __init__(self, function: Function, inner: Flat, is_kept: bool) -> None:
        """`inner` is the rebuilt arguments. The caller keeps them alive during the run."""
        self.function, self._outer = function, current()
        self._number = next(_serial_numbers)
        self._births: dict[int, int] = self._outer._births if self._outer else {}
        """By its `id`, the watch in which a `TraceState`, and so a node, was made."""
        self._copied: set[int] = set()
        self.used: dict[int, Use] = {}
        self.is_complete = False
        layout = inner.layout
        for index in layout.nodes[:1]:  # they all have the same
            self._births[id(flax_adapter.trace_state_of(inner.objects[index]))] = self._number
        self._argument_ids = set(map(id, inner.objects))
        self.originals = Originals()
        self.reach = Reach(self._is_inside_test(), self.originals.save, is_kept)
        self.reach.add_root(function, getattr(function, "__name__", "self"))
        for name, value in layout.derived(_static_roots):
            self.reach.add_root(value, name)

    def _is_inside_test(self) -> Callable[[object], bool]:
        """Not a method, as a cycle through `reach` would keep tracers alive."""
        births, number = self._births, self._number

        def is_inside(node: object) -> bool:
            state = flax_adapter.trace_state_of(node)
            return state is None or births.get(id(state), 0) >= number

        return is_inside

    def run(self, action: Callable[[], T]) -> T:
        with call_hooks.listening(self._hear):
            was_hearing = call_hooks.is_hearing()
            access.thread.listener = self
            try:
                return action()
            finally:
                access.thread.listener = self._outer
                self.is_complete = was_hearing and call_hooks.is_hearing()

    def finish(self, returned: Iterable[object]) -> None:
        """`returned` is what has newly come into the result or the arguments."""
        self.reading(returned)
        self.reach.finish()
        # These are read without a call: the value by its own field, and on Flax 0.10.2 metadata.
        names = self.reach.names.attributes
        for variable in filter(_is_variable, [self.reach.objects[key] for key in self.reach.nodes]):
            if flax_adapter.VALUE_FIELD in names:
                self.use(variable, Use.WHOLE)
            elif not (flax_adapter.METADATA_FIELD or names.isdisjoint(vars(variable))):
                self.use(variable, Use.PART)

    def is_outside(self, node: object) -> bool:
        if self.reach.is_inside(node):
            return False
        # On some releases the copy of a Variable shares its `TraceState`.
        return id(node) in self.reach.objects or (
            id(flax_adapter.trace_state_of(node)) not in self._copied
        )

    # Events

    def ran(self, code: CodeType, frame: FrameType | None, owner: type | None = None) -> None:
        """`owner` is the class of the first argument, for when there is no frame."""
        watch: Watch | None = self
        while watch and id(code) not in watch.reach.ran:
            if frame and not owner and code.co_argcount:
                owner = type(frame.f_locals.get(code.co_varnames[0]))
            watch.reach.enter(code, frame.f_globals if frame else None, owner)
            watch = watch._outer

    def use(self, node: object, use: Use) -> None:
        for watch in self._from_outside(node):
            if watch.used.get(id(node), 0) < use:
                watch.used[id(node)] = use
                watch.reach.use_node(node, wholly=use is Use.WHOLE)

    def reading(self, objects: Iterable[object]) -> None:
        """The engine reads these without calling Flax."""
        if outside := [obj for obj in objects if statics.is_node(obj) and self.is_outside(obj)]:
            use = self._use_by(sys._getframe(1), None)
            for node in outside:
                self.use(node, use if _has_array(node) else Use.WHOLE)

    def writing(self, objects: Iterable[object]) -> None:
        for obj in objects:
            for watch in self._from_outside(obj) if statics.is_node(obj) else (self,):
                watch.originals.expect_write(obj)

    def _from_outside(self, node: object) -> Iterator["Watch"]:
        watch: Watch | None = self
        while watch and watch.is_outside(node):
            yield watch
            watch = watch._outer

    def _hear(self, frame: FrameType, origin: Origin) -> None:
        code = frame.f_code
        is_users = origin is _USER
        if is_users and id(code) not in self.reach.ran and not _is_importing(frame):
            self.ran(code, frame)
        if not code.co_argcount:
            return
        subject = frame.f_locals.get(code.co_varnames[0])
        if id(subject) in self._argument_ids:  # as it mostly is
            return
        if is_users:
            if issubclass(type(subject), flax_adapter.Node) and id(subject) not in self.used:
                self.use(subject, Use.PART)
        elif type(subject) is flax_adapter.TraceState:
            if code.co_name in ("__init__", "__setstate__"):
                self._births[id(subject)] = self._number
        elif statics.is_node(subject) and self.is_outside(subject):
            self._hear_flax(frame, subject)

    def _hear_flax(self, frame: FrameType, node: object) -> None:
        code = frame.f_code
        if flax_adapter.is_writer(code):
            self.writing([node])
        if not _is_variable(node):
            self.use(node, Use.WHOLE)
            if flax_adapter.reads_values_unseen(code):
                self.reading(filter(_is_variable, statics.nearby(list(vars(node).values()))))
        elif frame.f_globals is flax_adapter.VARIABLE_NAMESPACE:
            if flax_adapter.is_copier(code):
                for watch in self._from_outside(node):
                    watch._copied.add(id(flax_adapter.trace_state_of(node)))
            if self.used.get(id(node)) is not Use.WHOLE:
                self.use(node, self._use_by(frame, node) if _has_array(node) else Use.WHOLE)

    def _use_by(self, frame: FrameType | None, variable: object) -> Use:
        """From the calls between the user's code and a read: `w.shape` needs no value."""
        is_direct = True
        while frame and not is_users_code(frame.f_globals):
            name = frame.f_code.co_name
            if frame.f_code is Watch.run.__code__ or frame.f_code is Watch.finish.__code__:
                return Use.WHOLE
            is_direct = is_direct and frame.f_globals is flax_adapter.VARIABLE_NAMESPACE
            if is_direct and name == "__getattr__":
                name = frame.f_locals[frame.f_code.co_varnames[1]]
                if name in flax_adapter.metadata(variable):
                    return Use.PART
            if name in _NEED_NO_VALUES:
                return Use.PART
            frame = frame.f_back
        asks_shape = is_direct and frame and frame.f_lasti in shape_reads(frame.f_code)
        return Use.PART if asks_shape else Use.WHOLE


def _static_roots(layout: Layout) -> list[tuple[str, object]]:
    return [(name, value) for name, value in layout.static_objects if leads_on(value)]


def _is_importing(frame: FrameType | None) -> bool:
    """Whether an import runs this code, and not the traced function."""
    while frame and frame.f_code is not Watch.run.__code__:
        if frame.f_globals.get("__name__") in _IMPORT_SYSTEM:
            return True
        frame = frame.f_back
    return False


def _is_variable(value: object) -> bool:
    return issubclass(type(value), flax_adapter.Variable)


def _has_array(node: object) -> bool:
    value = flax_adapter.raw_value(node) if _is_variable(node) else None
    return isinstance(value, jax_adapter.ARRAY_CLASSES)

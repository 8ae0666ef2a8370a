"""The objects that are saved or filled, by the paths that their parts have in a checkpoint.

A module is read as the transforms read it: its static attributes belong to the code that builds it.
Everything else is data: what lies outside the modules, and the value of a Variable.
"""

import contextlib
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from compat._checkpoints.contents import plain_values
from compat._checkpoints.contents.arrays import ArrayType, Form
from compat._checkpoints.contents.keys import VALUE, WRAPPER, Key, split
from compat_engine.adapters import access, flax as flax_adapter, jax_adapter
from compat_engine.adapters.flax import BRIDGE_RENAMES, LinenBridge, nnx
from compat_engine.changes.write_back import despite_interrupts
from compat_engine.errors import AliasError, ArgumentError, CheckpointError
from compat_engine.objects import kinds, layout, statics, walk
from compat_engine.objects.layout import Context, Entry
from compat_engine.objects.paths import traverse


def _is_data(context: Context) -> bool:
    return bool(context & layout.PLAIN) or context == layout.VALUE


@dataclasses.dataclass(eq=False, slots=True)
class Part:
    """One object. A leaf is an array, or a value such as a string."""

    obj: Any
    key: Key
    context: Context
    holders: list[tuple["Part", object]]
    """Each part that refers to it, with the key that it has there."""
    entry: Entry | None = None
    """None for a leaf."""
    type: ArrayType | None = None
    children: dict[str, "Part"] = dataclasses.field(default_factory=dict)
    joined_names: dict[Key, str] = dataclasses.field(default_factory=dict)
    """Those of its children that have a slash or a dot, by their steps."""
    snapshot: object = None
    """The JSON of a list or the like that is saved whole."""

    @property
    def parent(self) -> "Part | None":
        return self.holders[0][0] if self.holders else None

    @property
    def is_data(self) -> bool:
        return _is_data(self.context)

    @property
    def takes_anything(self) -> bool:
        """An array has a type that the saved one must have. A number or a string has none."""
        return not self.type or (self.is_data and self.type.form is Form.NUMBER)

    def way_up(self) -> Iterator[tuple[Entry, object]]:
        """The first holders, each with the key that leads here, up to a module or a Variable."""
        part = self
        while part.holders:
            part, key = part.holders[0]
            assert part.entry
            yield part.entry, key
            if part.entry.kind.is_node:
                return

    def below(self) -> Iterator["Part"]:
        """Itself and all that it leads to, once."""
        stack, seen = [self], {self}
        while stack:
            yield (part := stack.pop())
            stack += (new := [child for child in part.children.values() if child not in seen])
            seen.update(new)


class Reached(NamedTuple):
    """How far a stored path leads."""

    part: Part
    rest: Key
    is_renamed: bool = False

    @property
    def leaf(self) -> Part | None:
        return None if self.rest or self.part.entry else self.part


def is_numbered(value: Any) -> bool:
    """A container whose length and order are data too, unlike a dict whose keys are names."""
    if type(value) not in plain_values.CONTAINERS:
        return False
    return not (type(value) in (dict, defaultdict) and any(isinstance(key, str) for key in value))


class ObjectTree:
    """Shared objects are allowed in every mode, and are one part."""

    def __init__(self, node: object, name: str, *, is_saved: bool) -> None:
        if jax_adapter.is_tracing():
            raise ArgumentError("Files cannot be used inside a transform. Make the call outside.")
        if not kinds.kind_of(node):
            raise ArgumentError(
                f"`{name}` is a {type(node).__name__}. Pass a module, an optimizer, or a dict, "
                "list or dataclass of them."
            )
        self._name, self._is_saved = name, is_saved
        self.root = Part(node, (), layout.ROOT, [])
        self.parts: list[Part] = []
        """Each comes after its first holder."""
        self._known: dict[int, Part] = {}
        traverse(self.root, self._visit, lambda part: part.entry)
        self.leaves = [part for part in self.parts if not part.entry]
        access.note_read([part.obj for part in self.parts])

    def _visit(self, part: Part) -> list[Part]:
        """Add it, unless it is static or known. Returns its children."""
        value, kind = part.obj, self._kind(part)
        if kind is None:
            return []
        first = self._known.setdefault(id(value), part) if self._is_unique(part, kind) else part
        if parent := part.parent:
            if part.key[-1] in parent.children:
                raise self.name_clash(parent.children[part.key[-1]], part)
            parent.children[step := part.key[-1]] = first
            if "/" in step or "." in step:
                parent.joined_names[split((step,))] = step
        if first is not part:
            first.holders += part.holders
            return []
        self.parts.append(part)
        if kind is kinds.LEAF:
            part.type = ArrayType.of(value)
            return []
        if kind.is_node:
            return self._children(part, kind)
        self._refuse_cycle(part)
        if self._is_saved and part.is_data and is_numbered(value):
            with contextlib.suppress(plain_values.NotPlain, RecursionError):
                part.snapshot = plain_values.encode(value)  # far faster than an array for each item
                return []
        return self._children(part, kind)

    def _kind(self, part: Part) -> kinds.Kind | None:
        value, parent, is_data = part.obj, part.parent, part.is_data
        if plain_values.is_generator(value):
            return kinds.LEAF
        kind = walk.classify(value, layout.ROOT if is_data else part.context)
        if not is_data or type(value) in walk.array_types:
            return None if kind is kinds.SET else kind
        if value is None and parent and _is_param(parent.obj):
            return None  # an absent bias on Flax 0.10.2
        if statics.is_record(type(value)) and kind is kinds.LEAF:
            return kinds.RECORD
        return kinds.LEAF if kind in (None, kinds.SET) else kind

    def _is_unique(self, part: Part, kind: kinds.Kind) -> bool:
        """Data that is passed twice is saved twice. A target can hold only one value in it."""
        if layout.has_identity(kind, part.context):
            return True
        is_mutable = kind.mutable or type(part.obj) is set or plain_values.is_generator(part.obj)
        return is_mutable and not (self._is_saved or _may_be_copy(part))

    def _refuse_cycle(self, part: Part) -> None:
        above = part.parent
        while above and above.entry and not above.entry.has_identity():
            if above.obj is part.obj:
                raise AliasError(f"`{self.name(part)}` contains itself. Break the cycle.")
            above = above.parent

    def _children(self, part: Part, kind: kinds.Kind) -> list[Part]:
        entry, values = walk.describe(part.obj, kind, part.context)
        part.entry, keys, contexts = entry, entry.keys, entry.child_contexts()
        if kind is kinds.RECORD and part.is_data:
            contexts = [part.context] * len(values)
        if kind is kinds.PYTREE:
            fields = dict(_static_fields(part.obj, entry))
            keys, values = (*keys, *fields), (*values, *fields.values())
            contexts += [part.context] * len(fields)
        children = [
            Part(value, (*part.key, str(key)), context, [(part, key)])
            for key, value, context in zip(keys, values, contexts, strict=True)
            if type(value) not in walk.SCALAR_TYPES or context & layout.NUMBERS
        ]
        return children[::-1] if kind.indirect else children  # as in `state_paths`

    def name_clash(self, first: Part, second: Part) -> CheckpointError:
        return CheckpointError(
            f"`{self.name(first)}` and `{self.name(second)}` would have the same name in a "
            "checkpoint. Rename one."
        )

    def name(self, part: Part) -> str:
        """How the user would write it, such as `node['model'].layers[0].kernel`."""
        steps = []
        while part.holders:
            part, key = part.holders[0]
            assert part.entry
            if not (part.entry.kind in kinds.VARIABLES and key == VALUE):
                steps.append(part.entry.step(key))
        return self._name + "".join(reversed(steps))

    def links(self) -> Iterator[tuple[Key, Key]]:
        """Each further reference to a shared object, with the object's first path."""
        for part in self.parts:
            for holder, key in part.holders[1:]:
                yield (*holder.key, str(key)), part.key

    def follow(self, key: Key, start: Part | None = None, *, to_leaf: bool = True) -> Reached:
        """Any path to a shared object leads to it. It ends at a leaf if one fits."""
        stack = [farthest := Reached(start or self.root, key)]
        while stack:
            here = stack.pop()
            if not here.rest and not (to_leaf and here.part.entry):
                return here
            if len("".join(here.rest)) < len("".join(farthest.rest)):
                farthest = here
            stack += _next_steps(here)
        return farthest

    def fill(self, values: Mapping[Part, object]) -> None:
        """Give these parts new values, or raise before the first write."""
        writes: list[Callable[[], object]] = []
        changed: dict[Part, dict[object, object]] = defaultdict(dict)

        def settle(part: Part, new: object, write: Callable[[], object] | None) -> None:
            if write:
                writes.append(write)
            elif not part.holders:
                raise ArgumentError(
                    f"`target` is a {type(part.obj).__name__} whose items cannot be replaced in "
                    "place. Pass a list or a dict."
                )
            if not write or _may_be_copy(part):
                for holder, key in part.holders:
                    changed[holder][key] = part.obj if write else new

        for part, value in values.items():
            if jax_adapter.is_ref(part.obj):
                writes.append(functools.partial(part.obj.__setitem__, ..., value))
            elif value is not part.obj:
                settle(part, value, plain_values.updater(part.obj, value))
        for part in reversed(self.parts):
            if part in changed:
                settle(part, *_with_children(part, changed[part]))
        despite_interrupts(lambda: [write() for write in writes])


def _is_param(value: object) -> bool:
    if not flax_adapter.is_state_leaf(value):
        return False
    return issubclass(flax_adapter.leaf_class(value), nnx.Param)


def _may_be_copy(part: Part) -> bool:
    """A pytree node may hand out a copy of its list or dict."""
    holder = part.parent and part.parent.entry
    return bool(holder and holder.kind is kinds.PYTREE) and not statics.is_node(part.obj)


def _static_fields(value: object, entry: Entry) -> Iterator[tuple[str, object]]:
    """A dataclass that is a pytree must declare its text static. Functions there are left alone."""
    is_dataclass = statics.is_record(entry.cls) and not flax_adapter.is_state_leaf(value)
    if not (is_dataclass and entry.context & layout.PLAIN):
        return
    fields = statics.attributes(value)
    for name in sorted(fields.keys() - entry.keys) if fields.keys() >= set(entry.keys) else ():
        if _is_storable(fields[name]):
            yield name, fields[name]


def _is_storable(value: object) -> bool:
    try:
        if statics.is_record(type(value)):
            return all(map(_is_storable, statics.attributes(value).values()))
        plain_values.encode_leaf(value, any_shape=True)
    except (plain_values.NotPlain, RecursionError):
        return False
    return True


def _next_steps(here: Reached) -> Iterator[Reached]:
    """The likeliest comes last."""
    part, rest, is_renamed = here
    children = part.children
    if VALUE in children and flax_adapter.is_state_leaf(part.obj):
        yield Reached(children[VALUE], rest, is_renamed)
    if not rest:
        return
    if rest[0] in children:
        yield Reached(children[rest[0]], rest[1:], is_renamed)
    elif isinstance(part.obj, LinenBridge) and BRIDGE_RENAMES.get(rest[0]) in children:
        yield Reached(children[BRIDGE_RENAMES[rest[0]]], rest[1:], True)
    elif rest[:2] == WRAPPER:
        yield Reached(part, rest[2:], is_renamed)
    elif (steps := split(rest)) != rest:
        yield Reached(part, steps, is_renamed)
    elif (args := children.get(WRAPPER[0])) and list(args.children) == [WRAPPER[1]]:
        yield Reached(args.children[WRAPPER[1]], rest, is_renamed)
    else:
        for length in range(2, len(rest) + 1):
            if name := part.joined_names.get(rest[:length]):
                yield Reached(children[name], rest[length:], is_renamed)


def _with_children(part: Part, new: dict[Any, Any]) -> tuple[object, Callable[[], object] | None]:
    """A new object with these children, or else a write that gives them to this one."""
    obj, entry = part.obj, part.entry
    assert entry
    kind = entry.kind
    aux, keys, old = kind.split(obj)
    fields = dict(new)
    values = [fields.pop(key, value) for key, value in zip(keys, old, strict=True)]
    is_editable = entry.is_editable()
    if kind is kinds.PYTREE:
        has_room = isinstance(obj, (dict, list)) or statics.has_attributes(entry.cls)
        is_editable &= has_room and not isinstance(obj, (tuple, functools.partial))
    # A pytree is built in any case, so that a check in its constructor raises in time.
    built = None if is_editable and kind.mutable else kind.build(entry.cls, aux, keys, values)

    def write() -> None:
        kind.fill(obj, aux, keys, values)
        for name, value in fields.items():  # its static fields
            object.__setattr__(obj, name, value)

    return built, write if is_editable else None

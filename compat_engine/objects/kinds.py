"""The kinds of object that have children, and how each is taken apart and put together."""

import functools
import operator
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic

import jax
from typing_extensions import TypeVar

from compat_engine.adapters import flax as flax_adapter, jax_adapter
from compat_engine.objects import statics

Parts = tuple[Any, tuple[Any, ...], Sequence[Any]]
"""Auxiliary data, keys and children, in the object's own order."""

Obj = TypeVar("Obj", default=Any)
Aux = TypeVar("Aux", default=Any)
Key = TypeVar("Key")
Items = Sequence[object]
Metadata = dict[str, object]


class Kind(Generic[Obj, Aux]):
    """For objects of the type `Obj`, whose auxiliary data is an `Aux`."""

    mutable = True
    """Made empty and filled later, so it can be in a cycle and be changed in place."""
    is_node = False
    """A module or a Variable: its identity always matters."""
    indirect = False
    """Flax's state paths do not lead through it."""
    dotted = False
    """Its keys are attribute names."""

    def split(self, obj: Obj) -> Parts:
        raise NotImplementedError

    def create(self, cls: type[Obj], aux: Aux, level: object) -> Obj:
        return cls()

    def fill(self, obj: Obj, aux: Aux, keys: Items, values: Items) -> None:
        raise NotImplementedError

    def build(self, cls: type[Obj], aux: Aux, keys: Items, values: Items) -> Obj:
        obj = self.create(cls, aux, flax_adapter.TraceState())
        self.fill(obj, aux, keys, values)
        return obj

    def undoing(self, obj: Obj) -> Callable[[], None]:
        """What makes the object again as it is now, after a `fill`."""
        cls, parts = type(obj), self.split(obj)

        def undo() -> None:
            if type(obj) is not cls:
                object.__setattr__(obj, "__class__", cls)
            self.fill(obj, *parts)

        return undo

    def tag(self, aux: Aux, keys: Items) -> Hashable:
        """What a trace can see of the auxiliary data."""
        return None if aux is None else statics.fingerprint(aux)

    def peek(self, obj: Obj) -> tuple[object, Items]:
        """A static value that changes whenever the auxiliary data or keys do, and the children."""
        aux, keys, values = self.split(obj)
        return (keys if aux is None else (aux, keys)), values


def _items(aux: object, items: Mapping[Key, object]) -> Parts:
    return aux, tuple(items), list(items.values())


def _indexed(aux: object, values: Collection[object]) -> Parts:
    return aux, tuple(range(len(values))), list(values)


def _set_attributes(obj: object, old: Iterable[str], keys: Sequence[Any], values: Items) -> None:
    for name in old:
        object.__delattr__(obj, name)
    for name, value in zip(keys, values, strict=True):
        object.__setattr__(obj, name, value)


class _Module(Kind[object, flax_adapter.Bookkeeping]):
    is_node = dotted = True

    def split(self, obj: object) -> Parts:
        return _items(*flax_adapter.split_module(obj))

    def create(self, cls: type, aux: flax_adapter.Bookkeeping, level: object) -> object:
        return flax_adapter.empty_module(cls, level)

    def fill(
        self,
        obj: object,
        aux: flax_adapter.Bookkeeping,
        keys: Items,
        values: Items,
    ) -> None:
        flax_adapter.fill_module(obj, aux, zip(keys, values, strict=True))

    def tag(self, aux: flax_adapter.Bookkeeping, keys: Items) -> Hashable:
        return aux.flags, flax_adapter.data_names(aux, keys)


VALUE_KEY = ("value",)


class _Variable(Kind[object, Metadata]):
    """The first child is the value. Any others are attributes that a subclass added."""

    is_node = dotted = True

    def __init__(self, extended: bool) -> None:
        self.extended = extended

    def split(self, obj: object) -> Parts:
        aux = statics.copy_containers(flax_adapter.metadata(obj))
        if self.extended:
            own = flax_adapter.own_attributes(obj)
            return aux, (*VALUE_KEY, *own), [flax_adapter.raw_value(obj), *own.values()]
        return aux, VALUE_KEY, [flax_adapter.raw_value(obj)]

    def create(self, cls: type, aux: Metadata, level: object) -> object:
        return flax_adapter.empty_variable(cls, level)

    def fill(self, obj: object, aux: Metadata, keys: Items, values: Items) -> None:
        flax_adapter.set_metadata(obj, statics.copy_containers(aux))
        flax_adapter.set_raw_value(obj, values[0])
        if self.extended:
            _set_attributes(obj, flax_adapter.own_attributes(obj), keys[1:], values[1:])

    def undoing(self, obj: object) -> Callable[[], None]:
        undo_with_copies, own = super().undoing(obj), dict(flax_adapter.metadata(obj))

        def undo() -> None:
            undo_with_copies()
            flax_adapter.set_metadata(obj, own)

        return undo

    def tag(self, aux: Metadata, keys: Items) -> Hashable:
        return frozenset(zip(aux, statics.fingerprints(aux.values()), strict=True))


class _List(Kind[list[object] | deque[object], int | None]):
    def split(self, obj: list[object] | deque[object]) -> Parts:
        return _indexed(obj.maxlen if type(obj) is deque else None, obj)

    def create(self, cls: type, aux: int | None, level: object) -> list[object] | deque[object]:
        return deque(maxlen=aux) if cls is deque else []

    def fill(
        self,
        obj: list[object] | deque[object],
        aux: int | None,
        keys: Items,
        values: Items,
    ) -> None:
        obj.clear()
        obj.extend(values)


def _attributes_or_none(obj: object) -> dict[str, object] | None:
    """Those that were set on a container. They are static."""
    found: dict[str, object] = statics.copy_containers(vars(obj))
    return found or None


class _Dict(Kind[dict[object, object], Any]):
    def split(self, obj: dict[object, object]) -> Parts:
        if type(obj) is OrderedDict:
            return _items(_attributes_or_none(obj), obj)
        return _items(obj.default_factory if type(obj) is defaultdict else None, obj)

    def fill(self, obj: dict[object, object], aux: Any, keys: Items, values: Items) -> None:
        obj.clear()
        obj.update(zip(keys, values, strict=True))
        if type(obj) is defaultdict:
            obj.default_factory = aux
        elif type(obj) is OrderedDict:
            vars(obj).clear()
            vars(obj).update(statics.copy_containers(aux or {}))


class _Set(Kind[set[object], frozenset[object]]):
    def split(self, obj: set[object]) -> Parts:
        return frozenset(obj), (), ()

    def fill(
        self,
        obj: set[object],
        aux: frozenset[object],
        keys: Items,
        values: Items,
    ) -> None:
        obj.clear()
        obj.update(aux)


class _Record(Kind[object, None]):
    """A dataclass that is no pytree. It is copied, so that a write to it is seen."""

    indirect = dotted = True

    def split(self, obj: object) -> Parts:
        return _items(None, statics.attributes(obj))

    def create(self, cls: type[object], aux: None, level: object) -> object:
        return cls.__new__(cls)

    def fill(self, obj: object, aux: None, keys: Items, values: Items) -> None:
        _set_attributes(obj, statics.attributes(obj), keys, values)


class _Tuple(Kind[tuple[object, ...], None]):
    mutable = False

    def split(self, obj: tuple[object, ...]) -> Parts:
        return _indexed(None, obj)

    def build(
        self,
        cls: type[tuple[object, ...]],
        aux: None,
        keys: Items,
        values: Items,
    ) -> tuple[object, ...]:
        return tuple(values)


class _Method(Kind[types.MethodType, None]):
    mutable = False
    indirect = dotted = True

    def split(self, obj: types.MethodType) -> Parts:
        return None, ("__func__", "__self__"), (obj.__func__, obj.__self__)

    def build(
        self, cls: type[types.MethodType], aux: None, keys: Items, values: Sequence[Any]
    ) -> types.MethodType:
        return types.MethodType(*values)


class _Partial(Kind[functools.partial[object], Metadata | None]):
    mutable = False
    indirect = dotted = True

    def split(self, obj: functools.partial[object]) -> Parts:
        children = obj.args, obj.func, obj.keywords
        return _attributes_or_none(obj), ("args", "func", "keywords"), children

    def build(
        self,
        cls: type[functools.partial[object]],
        aux: Metadata | None,
        keys: Items,
        values: Sequence[Any],
    ) -> functools.partial[object]:
        args, function, keywords = values
        partial = cls(function, *args, **keywords)
        vars(partial).update(statics.copy_containers(aux or {}))
        return partial


class _NewRef(Kind[Any, None]):
    """A JAX ref made inside a transform. Only its contents can leave."""

    mutable = False

    def split(self, obj: Any) -> Parts:
        return None, VALUE_KEY, (obj[...],)

    def build(self, cls: type, aux: None, keys: Items, values: Items) -> object:
        is_abstract = isinstance(values[0], jax.ShapeDtypeStruct)
        return values[0] if is_abstract else jax_adapter.new_ref(values[0])


class _Pytree(Kind[object, Any]):
    """Any other registered pytree node. The auxiliary data is its treedef, one level deep."""

    mutable = False

    def split(self, obj: object) -> Parts:
        found, treedef = jax.tree_util.tree_flatten_with_path(obj, lambda child: child is not obj)
        return treedef, tuple(_key(path[0]) for path, _ in found), [child for _, child in found]

    def build(self, cls: type, aux: Any, keys: Items, values: Items) -> object:
        return aux.unflatten(values)

    def fill(self, obj: object, aux: Any, keys: Items, values: Items) -> None:
        self._copying(aux.unflatten(values), obj)()

    def undoing(self, obj: object) -> Callable[[], None]:
        return self._copying(obj, obj)  # `unflatten` may be what has failed

    def _copying(self, source: Any, obj: object) -> Callable[[], None]:
        items: Any = (
            dict(source)
            if isinstance(obj, dict)
            else list(source)
            if isinstance(obj, list)
            else None
        )
        attributes = statics.attributes(source)

        def copy() -> None:
            if isinstance(obj, dict):
                dict.clear(obj)
                dict.update(obj, items)
            elif isinstance(obj, list):
                obj[:] = items
            for name, value in attributes.items():
                object.__setattr__(obj, name, value)

        return copy

    def tag(self, aux: Any, keys: Items) -> Hashable:
        return statics.fingerprint(aux.node_data()[1])

    def peek(self, obj: object) -> tuple[object, Items]:
        children, aux = jax_adapter.flatten_one_level(obj) or ((), None)
        return aux, list(children)


def _key(key: object) -> object:
    return next((getattr(key, name) for name in ("key", "idx", "name") if hasattr(key, name)), key)


def identical(first: Items, second: Items) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


MODULE, VARIABLE, EXTENDED_VARIABLE = _Module(), _Variable(False), _Variable(True)
LIST, DICT, SET, RECORD, TUPLE = _List(), _Dict(), _Set(), _Record(), _Tuple()
METHOD, PARTIAL, NEW_REF, PYTREE = _Method(), _Partial(), _NewRef(), _Pytree()
LEAF: Kind = Kind()
LEAF.mutable = False
VARIABLES = (VARIABLE, EXTENDED_VARIABLE)

_BY_TYPE: dict[type, Kind] = {
    **dict.fromkeys((list, deque), LIST),
    **dict.fromkeys((dict, OrderedDict, defaultdict), DICT),
    tuple: TUPLE,
    set: SET,
}
OF_NODE_CLASS: dict[type, Kind] = {}
"""For the classes of modules and Variables that were met so far."""


def kind_of(value: object) -> Kind | None:
    """None for what has no children."""
    cls = type(value)
    if kind := OF_NODE_CLASS.get(cls) or _BY_TYPE.get(cls):
        return kind
    if issubclass(cls, flax_adapter.Node):
        return OF_NODE_CLASS.setdefault(cls, MODULE)
    if issubclass(cls, flax_adapter.Variable):
        extended = flax_adapter.has_own_attributes(cls)
        return OF_NODE_CLASS.setdefault(cls, EXTENDED_VARIABLE if extended else VARIABLE)
    if jax_adapter.is_pytree_node(value):
        return PYTREE
    if cls is types.MethodType or issubclass(cls, functools.partial):
        if statics.holds_nodes(value):
            return METHOD if cls is types.MethodType else PARTIAL
        return None
    return RECORD if statics.is_record(cls) else None

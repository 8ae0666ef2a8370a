"""`List` and `Dict`: containers of modules and Variables that every Flax accepts."""

import operator
from collections.abc import (
    Callable,
    ItemsView,
    Iterable,
    Iterator,
    KeysView,
    MutableMapping,
    MutableSequence,
    ValuesView,
)
from itertools import filterfalse
from typing import Any, SupportsIndex, TypeVar, overload

from compat_engine.adapters import flax as flax_adapter
from compat_engine.errors import ArgumentError

A = TypeVar("A")
_ORDER = "_dict__order"
_BOOKKEEPING = frozenset({flax_adapter.STATE_KEY, flax_adapter.DATA_KEY, _ORDER})


def _store(container: object, name: str, value: object) -> None:
    """Whether an item is state depends on the item, not on what was there before."""
    flax_adapter.forget_attribute(container, name)
    flax_adapter.set_attribute(container, name, value)


class List(flax_adapter.NumberedModule, MutableSequence[A]):
    """A list that is a module, and so can hold modules and Variables on every Flax.

    It has the methods of `list` and the state paths of a plain list, but is no instance of `list`
    or `nnx.List`. Slices, sums and copies of it are plain lists.

    Args:
        items: The first items. They may mix modules, Variables, arrays and static values, such as
            functions.

    Modes:
        It works in every mode. Inside a transform, only legacy mode lets an argument's `List` gain
        or lose items, or replace one that is no array.

    Example:
        >>> layers = compat.List([nnx.Linear(2, 3, rngs=nnx.Rngs(0)), nnx.relu])
        >>> layers.append(nnx.Linear(3, 1, rngs=nnx.Rngs(1)))
        >>> len(layers), list(compat.state(layers))
        (3, [0, 2])
    """

    def __init__(self, items: Iterable[A] | None = None, /) -> None:
        self._length = 0
        self.extend(() if items is None else items)

    def _edit(self, edit: Callable[[list[A]], object]) -> None:
        """Try the edit on a plain list, so that its rules and errors are Python's own."""
        before, after = list(self), list(self)
        edit(after)
        self._length = len(after)  # first, since Flax refuses it if the list is captured
        for index, item in enumerate(after):
            if index >= len(before) or item is not before[index]:
                _store(self, str(index), item)
        for index in range(len(after), len(before)):
            flax_adapter.forget_attribute(self, str(index))

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: SupportsIndex) -> A: ...
    @overload
    def __getitem__(self, index: slice) -> list[A]: ...
    def __getitem__(self, index: SupportsIndex | slice) -> A | list[A]:
        try:
            found = range(self._length)[index]
        except IndexError:
            raise IndexError("list index out of range") from None
        fields = vars(self)
        return [fields[str(i)] for i in found] if isinstance(found, range) else fields[str(found)]

    def __setitem__(self, index: Any, value: Any) -> None:
        self._edit(lambda items: operator.setitem(items, index, value))

    def __delitem__(self, index: Any) -> None:
        self._edit(lambda items: operator.delitem(items, index))

    def insert(self, index: SupportsIndex, value: A) -> None:
        self._edit(lambda items: items.insert(index, value))

    def append(self, value: A) -> None:
        self._length += 1
        _store(self, str(self._length - 1), value)

    def clear(self) -> None:
        self._edit(list.clear)

    def reverse(self) -> None:
        self._edit(list.reverse)

    def sort(self, *, key: Any = None, reverse: bool = False) -> None:
        self._edit(lambda items: items.sort(key=key, reverse=reverse))

    def copy(self) -> list[A]:
        return list(self)

    def __add__(self, other: "list[A] | List[A]") -> list[A]:
        return [*self, *other] if isinstance(other, (list, List)) else NotImplemented

    def __radd__(self, other: list[A]) -> list[A]:
        return [*other, *self] if isinstance(other, list) else NotImplemented

    def __mul__(self, count: SupportsIndex) -> list[A]:
        return list(self) * count

    __rmul__ = __mul__

    def __eq__(self, other: object) -> bool:
        return list(self) == list(other) if isinstance(other, (list, List)) else NotImplemented

    __hash__ = object.__hash__


class _Reversible:
    """As the views of a `dict` are."""

    def __reversed__(self: Iterable[A]) -> Iterator[A]:
        yield from reversed(list(self))


class _Keys(_Reversible, KeysView[Any]): ...


class _Values(_Reversible, ValuesView[Any]): ...


class _Items(_Reversible, ItemsView[Any, Any]): ...


class Dict(flax_adapter.nnx.Module, MutableMapping[Any, A]):  # type: ignore[misc]
    """A dict that is a module, and so can hold modules and Variables on every Flax.

    It has the methods of `dict` and the state paths of a plain dict, but is no instance of `dict`
    or `nnx.Dict`. It keeps the order of insertion, also through `split` and `merge`. Items can also
    be read as attributes, unless a method has that name.

    Args:
        items: A mapping, or `(key, value)` pairs. The keys are all strings, or all ints from 0 up.
        **named: More items, by keyword.

    Modes:
        It works in every mode. Inside a transform, only legacy mode lets an argument's `Dict` gain
        or lose items, or replace one that is no array.

    Example:
        >>> heads = compat.Dict(value=nnx.Linear(2, 1, rngs=nnx.Rngs(0)))
        >>> heads["policy"] = nnx.Linear(2, 4, rngs=nnx.Rngs(1))
        >>> {name: head(jnp.ones(2)).shape for name, head in heads.items()}
        {'value': (1,), 'policy': (4,)}
    """

    def __init__(self, items: Any = None, /, **named: A) -> None:
        setattr(self, _ORDER, ())
        for key, value in dict(() if items is None else items, **named).items():
            _store(self, self._new_name(key), value)
        self._fix_order()

    def __getattribute__(self, name: str) -> Any:
        if name in object.__getattribute__(self, "__dict__") and name not in _BOOKKEEPING:
            method = getattr(type(self), name, None)
            if hasattr(method, "__get__") and callable(method):
                return method.__get__(self)
        return object.__getattribute__(self, name)

    def _name(self, key: object) -> str | None:
        """The attribute that holds the item, or None if this dict cannot have such a key."""
        if isinstance(self, _NumberedDict):
            return str(int(key)) if isinstance(key, int) and key >= 0 else None
        return key if isinstance(key, str) and key not in _BOOKKEEPING else None

    def _new_name(self, key: object) -> str:
        if type(key) is int and key >= 0 and type(self) is Dict and not self:
            self.__class__ = _NumberedDict
        if (name := self._name(key)) is None:
            raise ArgumentError(
                f"This `compat.Dict` cannot have the key {key!r}: its keys are all strings, or all "
                "ints from 0 up. For other keys, assign `compat.data({...})`."
            )
        return name

    def _names(self) -> tuple[str, ...]:
        fields = vars(self)
        names = dict.fromkeys((*fields[_ORDER], *fields))
        return tuple(filterfalse(_BOOKKEEPING.__contains__, filter(fields.__contains__, names)))

    def _fix_order(self) -> None:
        """Flax sorts the attributes when it rebuilds a module, so the order is kept apart.

        An assignment would have Flax search all the names for arrays.
        """
        self.__dict__[_ORDER] = self._names()

    def _check_writable(self) -> None:
        """Flax refuses any assignment to a captured module."""
        order = vars(self)[_ORDER]
        setattr(self, _ORDER, ())
        self.__dict__[_ORDER] = order

    def __iter__(self) -> Iterator[Any]:
        yield from [flax_adapter.path_key(type(self), name) for name in self._names()]

    def keys(self) -> KeysView[Any]:
        return _Keys(self)

    def values(self) -> ValuesView[A]:
        return _Values(self)

    def items(self) -> ItemsView[Any, A]:
        return _Items(self)

    def __reversed__(self) -> Iterator[Any]:
        yield from reversed(list(self))

    def __len__(self) -> int:
        return len(vars(self)) - sum(map(vars(self).__contains__, _BOOKKEEPING))

    def __getitem__(self, key: Any) -> A:
        if (name := self._name(key)) is None or name not in vars(self):
            raise KeyError(key)
        item: A = vars(self)[name]
        return item

    def __setitem__(self, key: Any, value: A) -> None:
        self._check_writable()
        name, fields = self._new_name(key), self.__dict__
        is_new = name not in fields
        if len(fields[_ORDER]) != len(self):  # an item came or went as an attribute
            self._fix_order()
        _store(self, name, value)
        if is_new:
            fields[_ORDER] += (name,)

    def __delitem__(self, key: Any) -> None:
        if key not in self:
            raise KeyError(key)
        self._check_writable()
        flax_adapter.forget_attribute(self, str(self._name(key)))
        self._fix_order()

    def popitem(self) -> tuple[Any, A]:
        for key in reversed(self):
            return key, self.pop(key)
        raise KeyError("popitem(): dictionary is empty")

    def copy(self) -> dict[Any, A]:
        return dict(self)

    def __or__(self, other: Any) -> dict[Any, A]:
        return {**self, **other}

    def __ror__(self, other: Any) -> dict[Any, A]:
        return {**other, **self}

    def __ior__(self, other: Any) -> "Dict[A]":
        self.update(other)
        return self

    __hash__ = object.__hash__


class _NumberedDict(Dict[A], flax_adapter.NumberedModule):
    """What a `Dict` becomes with its first int key: Flax tells such keys by the class."""

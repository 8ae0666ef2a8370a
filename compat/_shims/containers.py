"""`List`, `Dict` and `data`: containers of modules and Variables that every Flax accepts."""

import operator
from collections.abc import Callable, Iterable, Iterator, MutableMapping, MutableSequence
from typing import Any, SupportsIndex, TypeVar, overload

from tree_mode import flax_adapter, flax_api
from tree_mode.errors import ArgumentError

A = TypeVar("A")
_NO_VALUE: Any = object()
_ORDER = "_dict__order"
_BOOKKEEPING = frozenset({flax_adapter.STATE_KEY, flax_adapter.DATA_KEY, _ORDER})


def data(value: Any = _NO_VALUE, /, **field_options: Any) -> Any:
    """Mark what is assigned to a module's attribute as state: `self.x = compat.data([...])`.

    Without a value it is a dataclass field, and takes the keywords of `dataclasses.field`.
    """
    if value is _NO_VALUE:
        return flax_api.data_field(**field_options)
    if field_options:
        raise ArgumentError("`data` takes a value or the keywords of a field, but not both.")
    return flax_api.data(value)


def _store(container: Any, name: str, value: Any) -> None:
    """Whether an item is state depends on the item, not on what was there before."""
    flax_api.forget_attribute(container, name)
    flax_api.set_attribute(container, name, value)


class List(flax_api.NumberedModule, MutableSequence[A]):
    """A list that is a module. Slices, sums and copies of it are plain lists."""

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
            flax_api.forget_attribute(self, str(index))

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: SupportsIndex) -> A: ...
    @overload
    def __getitem__(self, index: slice) -> list[A]: ...
    def __getitem__(self, index: SupportsIndex | slice) -> Any:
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


class Dict(flax_api.Module, MutableMapping[Any, A]):  # type: ignore[misc]
    """A dict that is a module. Its keys are all strings, or all ints from 0 up.

    Items can also be read as attributes, unless a method has that name.
    """

    def __init__(self, items: Any = None, /, **named: A) -> None:
        setattr(self, _ORDER, ())
        for key, value in dict(() if items is None else items, **named).items():
            self[key] = value

    def __getattribute__(self, name: str) -> Any:
        if name in object.__getattribute__(self, "__dict__") and name not in _BOOKKEEPING:
            method = getattr(type(self), name, None)
            if hasattr(method, "__get__") and callable(method):
                return method.__get__(self)
        return object.__getattribute__(self, name)

    def _name(self, key: Any) -> str | None:
        """The attribute that holds the item, or None if this dict cannot have such a key."""
        if isinstance(self, _NumberedDict):
            return str(int(key)) if isinstance(key, int) and key >= 0 else None
        return key if isinstance(key, str) and key not in _BOOKKEEPING else None

    def __iter__(self) -> Iterator[Any]:
        # Flax sorts the attributes when it rebuilds a module, so the order is kept apart.
        fields = vars(self)
        names = dict.fromkeys((*fields[_ORDER], *fields))
        present = [name for name in names if name in fields and name not in _BOOKKEEPING]
        yield from [flax_adapter.path_key(type(self), name) for name in present]

    def __reversed__(self) -> Iterator[Any]:
        yield from reversed(list(self))

    def __len__(self) -> int:
        return len(vars(self).keys() - _BOOKKEEPING)

    def __getitem__(self, key: Any) -> A:
        if (name := self._name(key)) is None or name not in vars(self):
            raise KeyError(key)
        item: A = vars(self)[name]
        return item

    def __setitem__(self, key: Any, value: A) -> None:
        if type(key) is int and key >= 0 and type(self) is Dict and not self:
            self.__class__ = _NumberedDict
        if (name := self._name(key)) is None:
            raise ArgumentError(
                f"This `compat.Dict` cannot have the key {key!r}: its keys are all strings, or all "
                "ints from 0 up. For other keys, assign `compat.data({...})`."
            )
        setattr(self, _ORDER, tuple(dict.fromkeys((*map(str, self), name))))
        _store(self, name, value)

    def __delitem__(self, key: Any) -> None:
        if key not in self:
            raise KeyError(key)
        setattr(self, _ORDER, tuple(str(other) for other in self if other != key))
        flax_api.forget_attribute(self, str(self._name(key)))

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


class _NumberedDict(Dict[A], flax_api.NumberedModule):
    """What a `Dict` becomes with its first int key: Flax tells such keys by the class."""

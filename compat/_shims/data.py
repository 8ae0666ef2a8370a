"""`data`: marking an attribute as state, on every Flax."""

import dataclasses
import inspect
from typing import Any, TypeVar, overload

from compat._core.call.public import Omitted
from compat_engine.adapters import flax as flax_adapter
from compat_engine.errors import ArgumentError

A = TypeVar("A")
_NO_VALUE: Any = Omitted.OMITTED


class _DataField:
    """Marks its attribute as data, on the releases whose `data` makes no dataclass fields."""

    def __init__(self, field: object) -> None:
        self._field = field

    def __set_name__(self, owner: type, name: str) -> None:
        setattr(owner, name, self._field)
        flax_adapter.mark_data_on_class(owner, name)


def _field(options: dict[str, Any]) -> object:
    flax_data = flax_adapter.mark_data
    if flax_data and "kwargs" in inspect.signature(flax_data).parameters:
        return flax_data(**options)
    return _DataField(dataclasses.field(**options))


@overload
def data(value: A, /) -> A: ...
@overload
def data(**field_options: Any) -> Any: ...
def data(value: object = _NO_VALUE, /, **field_options: Any) -> Any:
    """Mark what is assigned to a module's attribute as state, on every Flax.

    From Flax 0.12 a module refuses a plain container of modules, Variables or arrays unless it is
    marked.

    Args:
        value: A list, tuple or dict, or None for an attribute that gets a Variable later. Without
            it, `data` declares a dataclass field.
        **field_options: For a field, the keywords of `dataclasses.field`. They cannot be combined
            with `value`.

    Returns:
        Something to assign at once, and to use for nothing else. The attribute then holds `value`
        itself.

    Modes:
        Nothing differs.

    Example:
        >>> class Stack(nnx.Module):
        ...     def __init__(self, rngs):
        ...         self.layers = compat.data([nnx.Linear(2, 2, rngs=rngs) for _ in range(2)])
        >>> stack = Stack(nnx.Rngs(0))
        >>> type(stack.layers).__name__, list(compat.state(stack)["layers"])
        ('list', [0, 1])
    """
    if value is _NO_VALUE:
        return _field(field_options)
    if field_options:
        raise ArgumentError("`data` takes a value or the keywords of a field, but not both.")
    return flax_adapter.as_data(value)

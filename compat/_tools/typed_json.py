"""Build dataclasses from parsed JSON, checking it against their annotations."""

import dataclasses
import functools
import reprlib
import types
import typing
from typing import Any, Literal, TypeVar

T = TypeVar("T")

_DESCRIPTIONS = {
    bool: "true or false",
    dict: "an object",
    int: "an integer",
    list: "a list",
    str: "a string",
}
_type_hints = functools.cache(typing.get_type_hints)


class ShapeError(Exception):
    """The JSON is well formed, but a value is missing or of the wrong type."""


def from_json(cls: type[T], value: object) -> T:
    """Unknown keys are ignored. An error names the value, as in `sites[3].line`."""
    return typing.cast(T, _convert(cls, value, ""))


def _convert(annotation: Any, value: Any, where: str) -> Any:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):  # Only `X | None` is supported.
        return None if value is None else _convert(arguments[0], value, where)
    if origin is Literal:
        if value not in arguments:
            raise _mismatch(where, f"one of {', '.join(arguments)}", value)
        return value
    expected = dict if dataclasses.is_dataclass(annotation) else origin or annotation
    if type(value) is not expected:
        raise _mismatch(where, _DESCRIPTIONS[expected], value)
    if origin is list:
        return [_convert(arguments[0], item, f"{where}[{i}]") for i, item in enumerate(value)]
    if origin is dict:
        return {key: _convert(arguments[1], v, f"{where}[{key!r}]") for key, v in value.items()}
    return _build(annotation, value, where) if expected is dict else value


def _build(cls: Any, value: dict[str, Any], where: str) -> Any:
    fields = {}
    for field in dataclasses.fields(cls):
        path = f"{where}.{field.name}".lstrip(".")
        if field.name in value:
            fields[field.name] = _convert(_type_hints(cls)[field.name], value[field.name], path)
        elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            raise ShapeError(f"{path} is missing")
    return cls(**fields)


def _mismatch(where: str, expected: str, value: object) -> ShapeError:
    return ShapeError(f"{where} must be {expected}, not {reprlib.repr(value)}")

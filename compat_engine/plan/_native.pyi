from collections.abc import Sequence
from typing import Any, final

@final
class Gatherer:
    """The twin of `shape.Shape`. `native_plan.py` writes its table."""

    last: tuple[Any, ...]

    def __new__(
        cls,
        roots: tuple[int, ...],
        forms: tuple[tuple[int, type, Any, int, tuple[object, ...] | None], ...],
        steps: tuple[int, ...],
        leaves: tuple[int, ...],
        unique: tuple[int, ...],
        objects: int,
        registers: int,
        values: int,
        /,
    ) -> Gatherer: ...
    def gather(
        self, roots: Sequence[object], /
    ) -> tuple[tuple[Any, ...], tuple[Any, ...], tuple[Any, ...]] | None:
        """Objects, leaves and static values. Those are `last` itself if it can stand for them."""

def differences(first: tuple[Any, ...], second: tuple[Any, ...], /) -> list[int]:
    """Where two tuples may differ. With `NativeSettings`, the twin of `settings.Settings`."""

def distinct(objects: Sequence[object], /) -> bool:
    """The twin of `shape._distinct`."""

def has_parts(obj: object, addresses: bytes, /) -> bool:
    """The twin of `contents._has_parts`."""

def follow(
    pool: list[Any],
    is_item: bool,
    through: str | None,
    positions: tuple[int, ...],
    keys: tuple[Any, ...],
    expected: tuple[Any, ...],
    by_id: bool,
    missing: object,
    /,
) -> list[Any] | None:
    """The twin of one level of `Checks.failure`: what the links lead to, if all is as it was."""

def set_fields(objects: Sequence[object], name: str, values: Sequence[object], /) -> None:
    """The twin of `write_back._set_fields`."""

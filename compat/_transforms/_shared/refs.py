"""Passing JAX refs by value, to transforms that would repeat their writes or cannot see them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from compat._core.call.outcome import Output
from compat_engine.adapters import jax_adapter


class RefsByValue(NamedTuple):
    """The refs are read before the call and written after it. The function gets new ones."""

    positions: tuple[int, ...]

    @classmethod
    def among(cls, leaves: Sequence[object], candidates: Iterable[int]) -> "RefsByValue":
        return cls(tuple(at for at in candidates if jax_adapter.is_ref(leaves[at])))

    def read(self, leaves: Sequence[object]) -> list[object]:
        return self._changed(leaves, lambda ref: ref[...])

    def call(self, body: Callable[..., Output], values: Sequence[object]) -> Output:
        """The refs' last values follow the body's own outputs."""
        leaves = self._changed(values, jax_adapter.new_ref)
        outcome, outputs = body(*leaves)
        return outcome, [*outputs, *(leaves[at][...] for at in self.positions)]

    def write(self, leaves: Sequence[Any], outputs: Sequence[object]) -> Sequence[object]:
        """Returns the body's own outputs."""
        count = len(outputs) - len(self.positions)
        for at, value in zip(self.positions, outputs[count:], strict=True):
            leaves[at][...] = value
        return outputs[:count]

    def _changed(self, leaves: Sequence[object], change: Callable[[Any], object]) -> list[Any]:
        replaced = list(leaves)
        for at in self.positions:
            replaced[at] = change(leaves[at])
        return replaced

"""The half of a plan that checks static values, once `Shape` has gathered them."""

import operator
from collections.abc import Sequence

from compat_engine.adapters import flax as flax_adapter
from compat_engine.objects import statics
from compat_engine.objects.layout import Layout
from compat_engine.plan.contents import Changeable
from compat_engine.plan.picking import picker
from compat_engine.plan.shape import View


def equality_suffices(value: object) -> bool:
    """Whether an equal value of the same type is sure to have the same fingerprint."""
    if type(value) in statics.ATOMS:
        return True
    if type(value) is tuple:
        return not value
    if isinstance(value, float):
        return value != 0 and value == value
    return statics.is_opaque(value)


class _Exact:
    """Expected values that `==` cannot vouch for."""

    def __init__(self, values: Sequence[object]) -> None:
        self.expected = list(map(Changeable, values))
        # No value is identical to `self`, so what can change in place is always looked into.
        self.frozen = [value if statics.is_frozen(value) else self for value in values]

    def matches(self, values: Sequence[object]) -> bool:
        if all(map(operator.is_, values, self.frozen)):
            return True
        return all(
            value is frozen or expected.matches(value)
            for value, frozen, expected in zip(values, self.frozen, self.expected, strict=True)
        )


class Settings:
    """The static values that go with one layout of a shape, such as those after `eval()`."""

    def __init__(self, view: View, layout: Layout) -> None:
        self.layout, self.types, self.flags = layout, view.types, view.flags
        is_easy = list(map(equality_suffices, view.values))
        self.pick_easy = picker([at for at, easy in enumerate(is_easy) if easy])
        self.pick_hard = picker([at for at, easy in enumerate(is_easy) if not easy])
        self.easy = self.pick_easy(list(map(flax_adapter.unshared, view.values)))
        self.metadata = list(map(statics.copy_containers, view.metadata))
        hard_items = [
            (at, key)
            for at, items in enumerate(view.metadata)
            for key, value in items.items()
            if key not in flax_adapter.FLAG_METADATA and (type(value) is not tuple or value)
        ]
        self.pick_annotated = picker([at for at, _ in hard_items])
        self.hard_keys = [key for _, key in hard_items]
        self.hard = _Exact(self._hard_values(view))

    def _hard_values(self, view: View) -> list[object]:
        annotations = map(operator.getitem, self.pick_annotated(view.metadata), self.hard_keys)
        return [*self.pick_hard(view.values), *annotations]

    def matches(self, view: View) -> bool:
        try:
            return (
                view.types == self.types
                and self.pick_easy(view.values) == self.easy
                and view.flags == self.flags
                and view.metadata == self.metadata
                and (not self.hard.expected or self.hard.matches(self._hard_values(view)))
            )
        except (TypeError, ValueError):  # an `==` that gives no bool
            return False

"""Plain prefix trees: a prefix has the shape of its argument, and holds no filters."""

from collections.abc import Callable, Mapping

from compat_engine.errors import PrefixError
from compat_engine.objects import kinds
from compat_engine.objects.layout import Flat
from compat_engine.objects.rebuild import rebuild_around
from compat_engine.prefixes.specs import Prefix, Rule, Spec, mark_built
from tree_mode.remedies import LEGACY_KEYWORDS

_INSTEAD = {
    "argnums": "`wrt=FILTER`",
    "nondiff_argnums": "a rule that returns zeros for that state",
}


def refuse_filters(prefix: Prefix, mode: str) -> None:
    for rule in prefix.rules:
        if rule.legacy_name:
            remedy = _INSTEAD.get(prefix.option, "`compat.prefix`")
            raise PrefixError(
                f"`{prefix.option}` cannot contain `{rule.legacy_name}` objects in {mode} "
                f"mode. Use {remedy}, which works in every mode, or pass {LEGACY_KEYWORDS}."
            )


def build(flat: Flat, chosen: Mapping[int, Spec], rule_below: Callable[[int], Rule]) -> object:
    """A copy of the objects, with prefixes in place of their state."""
    objects = rebuild_around(flat, chosen)
    for index, entry in enumerate(flat.layout.entries):
        if entry.kind is kinds.MODULE and index not in chosen:
            mark_built(objects[index], rule_below(index))
    return flat.layout.value(flat.layout.roots[0], objects)

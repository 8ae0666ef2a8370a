"""The tree backend. A backend is the steps of a call, plus the rules that its mode adds."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from tree_mode import aliases, kinds, prefixes
from tree_mode.changes import Changes, structure_updates
from tree_mode.errors import AliasError, PrefixError, StructureError
from tree_mode.layout import Flat, Layout, listing
from tree_mode.prefixes import Prefix, Rule
from tree_mode.rebuild import rebuild_around

LEGACY = "`graph=True, graph_updates=True`"


class Backend:
    """Tree mode: arguments and results are trees, and only arrays and Variables may change."""

    name = "tree"
    graph = False
    graph_updates = False
    """Also selects Flax's older conventions: gradients as `State`, RNG splits in place."""

    def __repr__(self) -> str:
        return f"<{self.name} mode>"

    def flax_switches(self) -> AbstractContextManager[None]:
        """The context in which the user's function, or Flax, is called."""
        return contextlib.nullcontext()

    def check_inputs(self, layout: Layout) -> None:
        if layout.repeats:
            self._refuse(aliases.shared(layout), "Give each place its own object (`compat.clone`)")

    def check_changes(self, changes: Changes) -> None:
        if updates := list(structure_updates(changes)):
            lines = [line for index in updates for line in changes.edit_descriptions(index)]
            raise StructureError(
                f"The function changed the structure of its arguments:{listing(lines)}"
                f"In {self.name} mode only Variables and arrays can be written. Make the change "
                f"outside the transform, keep the value in an existing Variable, or pass {LEGACY}."
            )
        if returned := aliases.returned_inputs(changes):
            remedy = "The caller's object is updated in place, so leave it out of the result"
            self._refuse(returned, remedy, LEGACY)
        self.check_outputs(changes)

    def check_outputs(self, changes: Changes) -> None:
        self._refuse(aliases.shared_outputs(changes), "Give each place its own object")

    def _refuse(self, found: list[aliases.Alias], remedy: str, flags: str = "`graph=True`") -> None:
        if found:
            lines = [f"Duplicate {a.what} found at paths: {', '.join(a.paths)}" for a in found]
            raise AliasError(
                f"{self.name.capitalize()} mode does not support Variable aliasing here:"
                f"{listing(lines, limit=50)}{remedy}, or pass {flags}."
            )

    def check_prefix(self, prefix: Prefix) -> None:
        for rule in prefix.rules:
            if rule.legacy_name:
                remedy = "`wrt=FILTER`" if "argnums" in prefix.option else "`compat.prefix`"
                if prefix.option == "nondiff_argnums":
                    remedy = "a rule that returns zeros for that state"
                raise PrefixError(
                    f"`{prefix.option}` cannot contain `{rule.legacy_name}` objects in {self.name} "
                    f"mode. Use {remedy}, which works in every mode, or pass {LEGACY}."
                )

    def build_prefix(
        self, flat: Flat, chosen: Mapping[int, Any], rule_below: Callable[[int], Rule]
    ) -> Any:
        """The result of `compat.prefix`: the objects, with prefixes in place of their state."""
        objects: Sequence[Any] = rebuild_around(flat, chosen)
        for index, entry in enumerate(flat.layout.entries):
            if entry.kind is kinds.MODULE and index not in chosen:
                prefixes.mark_built(objects[index], rule_below(index))
        return flat.layout.value(flat.layout.roots[0], objects)


TREE = Backend()

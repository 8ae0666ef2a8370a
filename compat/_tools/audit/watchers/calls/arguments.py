"""Look at the objects that a transform or graph function is given, once for each structure."""

from collections import defaultdict
from typing import Any

from compat._core.call.callee import Cache
from compat._tools.audit.journal import Calls, Journal, Observation, Use
from compat._tools.audit.watchers.attributes import AttributeWatcher
from compat._tools.audit.watchers.calls import diagnosis
from compat._tools.audit.watchers.calls.frozen_modules import StoredTransforms
from compat._tools.findings.codes import Code
from compat._tools.running.frames import Spot
from compat_engine.changes.changes import Changes
from compat_engine.errors import CompatError
from compat_engine.objects import kinds
from compat_engine.objects.layout import ARGUMENT, Flat
from compat_engine.objects.rebuild import rebuild_below
from compat_engine.plan.planner import Planner


class ArgumentWatcher:
    def __init__(self, journal: Journal, attributes: AttributeWatcher) -> None:
        self._journal, self._attributes = journal, attributes
        self._layouts: dict[Calls, Cache] = defaultdict(Cache)
        self._planners: dict[Calls, Planner] = {}
        self._origins: dict[Any, set[Spot]] = defaultdict(set)
        self.stored_transforms = StoredTransforms()

    def origins(self, tx: Any) -> set[Spot]:
        """Where the optimizers of this transformation were made. Their copies keep it too."""
        return self._origins[getattr(tx, "update", None)]

    def see(self, spot: Spot, calls: Calls, flat: Flat, *, keeps_paths: bool = False) -> None:
        """`keeps_paths` is for a call whose result depends on the first path to each object."""
        layout = flat.layout
        if layout in self._layouts[calls]:
            return
        self._layouts[calls].put(layout, None)
        calls.observe(diagnosis.of_arguments(flat))
        self.stored_transforms.see(flat)
        for entry, obj in zip(layout.entries, flat.objects, strict=True):
            if entry.kind is kinds.MODULE:
                self._attributes.inspect(obj)
        repeated = {index for index, _ in layout.repeats}
        for index, models in diagnosis.held_models(layout):
            origins = self.origins(flat.objects[index].tx) & self._journal.optimizers.keys()
            calls.optimizers |= origins
            comes_first = any(index in layout.ancestors(model) for model in models)
            if not repeated.issuperset(models) or (keeps_paths and comes_first):
                for origin in origins:
                    self._journal.optimizers[origin].uses[Use(spot, "carrier")] = []

    def see_node(self, spot: Spot, calls: Calls, node: Any, name: str = "node") -> None:
        if calls not in self._planners:
            self._planners[calls] = Planner([name], [ARGUMENT], walks_first=1)
        try:
            flat = self._planners[calls].flatten([node])
        except CompatError as error:  # Flax, which makes this call, takes more than we do
            calls.observe([Observation(Code.NOT_A_PYTREE, "shared", message=str(error))])
        else:
            self.see(spot, calls, flat, keeps_paths=True)

    def see_result(self, calls: Calls, changes: Changes) -> None:
        """The verdict of a call that makes an old optimizer counts on its rewrite too."""
        after = changes.after
        for index, _ in diagnosis.held_models(after):
            entry = after.entries[index]
            if index >= len(changes.before.entries) and "tx" in entry.keys:
                tx = rebuild_below(after, [entry.slots[entry.keys.index("tx")]], {})[0]
                calls.optimizers |= self.origins(tx) & self._journal.optimizers.keys()

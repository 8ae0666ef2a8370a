"""Install every watcher. This module imports JAX."""

import functools
from contextlib import ExitStack
from types import FrameType
from typing import Any

from compat._core.call import observer
from compat._core.function import Function
from compat._tools.api_names import ALL_TRANSFORMS, COPYING_FUNCTIONS, FUNCTIONS, GRAPH_FUNCTIONS
from compat._tools.audit.journal import Journal, Observation
from compat._tools.audit.watchers import (
    annotations,
    captured_writes,
    checkpoints,
    construction,
    pickles,
    tree_leaves,
    variables,
)
from compat._tools.audit.watchers.attributes import AttributeWatcher
from compat._tools.audit.watchers.calls.arguments import ArgumentWatcher
from compat._tools.audit.watchers.calls.transforms import TransformWatcher
from compat._tools.audit.watchers.optimizers import OptimizerWatcher
from compat._tools.findings.codes import Code
from compat._tools.running import frames
from compat._tools.running.frames import Spot
from compat._tools.running.stand_ins import is_internal, replace_in_flax
from compat_engine.adapters import flax as flax_adapter

_MAKERS = ("merge", "get_abstract_model")
"""The graph functions whose node is their result."""


class _Watcher(TransformWatcher):
    """Adds the graph functions and the optimizers to what is watched."""

    def __init__(self, journal: Journal, arguments: ArgumentWatcher) -> None:
        super().__init__(journal, arguments)
        self.optimizers = OptimizerWatcher(journal, arguments)

    def calling(self, name: str, function: Function, caller: FrameType) -> Function:
        if is_internal(caller):
            return function
        spot = frames.spot_of(caller)
        if name in ALL_TRANSFORMS:
            return self.wrap(spot, name, function)
        if spot and name in GRAPH_FUNCTIONS:
            return functools.partial(self._graph_call, spot, name, function)
        return function

    def _graph_call(
        self, spot: Spot, name: str, function: Function, /, *args: Any, **kwargs: Any
    ) -> Any:
        __tracebackhide__ = True
        calls = self._journal.calls[spot, name]
        calls.count += 1
        if name in COPYING_FUNCTIONS and self._journal.flax_copies_state and "copy" not in kwargs:
            calls.observe([Observation(Code.STATE_COPY, "tree")])
        if name not in _MAKERS:
            nodes = args[1:] if name == "recursive_map" else args
            self._arguments.see_node(spot, calls, nodes[0] if nodes else kwargs.get("node"))
        result = function(*args, **kwargs)
        if name in _MAKERS:
            self._arguments.see_node(spot, calls, result, "result")
        return result

    def optimizer_made(self, optimizer: Any, model: object) -> None:
        self.optimizers.made(optimizer, model)

    def optimizer_updating(self, optimizer: Any, model: object) -> None:
        self.optimizers.updating(optimizer, model)


def install(journal: Journal, running: ExitStack) -> None:
    """Our own functions report to the observer. Flax's have to be wrapped."""
    journal.flax_copies_state = not flax_adapter.STATE_HOLDS_VARIABLES
    attributes = AttributeWatcher(journal)
    arguments = ArgumentWatcher(journal, attributes)
    watcher = _Watcher(journal, arguments)
    watcher.optimizers.wrap_flax_optimizer()
    replace_in_flax(FUNCTIONS, watcher.calling)
    on_built: list[construction.Listener] = [arguments.stored_transforms.built]
    attributes.install(running, on_built)
    construction.install(on_built)
    variables.install(journal)
    annotations.install(journal, running)
    tree_leaves.install(journal, running)
    captured_writes.install(journal, running)
    pickles.install(journal, running)
    checkpoints.install(journal, running)
    observer.install(watcher)

"""Install every watcher. This module imports JAX."""

import functools
from types import FrameType
from typing import Any

import compat
from compat._core import observer
from compat._tools.api_names import COPYING_FUNCTIONS, FUNCTIONS, GRAPH_FUNCTIONS, TRANSFORMS
from compat._tools.audit import frames, state_leaves
from compat._tools.audit.arguments import ArgumentWatcher
from compat._tools.audit.attributes import AttributeWatcher
from compat._tools.audit.frames import Spot
from compat._tools.audit.journal import Journal, Observation
from compat._tools.audit.optimizers import OptimizerWatcher
from compat._tools.audit.transforms import TransformWatcher
from compat._tools.codes import Code
from compat._tools.stand_ins import Function, replace_in_flax, stand_in
from tree_mode import flax_adapter

_MAKERS = ("merge", "get_abstract_model")
"""The graph functions whose node is their result."""


def install(journal: Journal) -> None:
    journal.flax_copies_state = not flax_adapter.STATE_HOLDS_VARIABLES
    attributes = AttributeWatcher(journal)
    arguments = ArgumentWatcher(journal, attributes)
    transforms = TransformWatcher(journal, arguments)
    ours = {name: getattr(compat, name) for name in TRANSFORMS | GRAPH_FUNCTIONS}

    def graph_call(spot: Spot, name: str, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        calls = journal.calls[spot, name]
        calls.count += 1
        if name in COPYING_FUNCTIONS and journal.flax_copies_state and "copy" not in kwargs:
            calls.observe([Observation(Code.STATE_COPY, "tree")])
        if name not in _MAKERS:
            nodes = args[name == "recursive_map" :]
            arguments.see_node(spot, calls, nodes[0] if nodes else kwargs.get("node"))
        result = function(*args, **kwargs)
        if name in _MAKERS:
            arguments.see_node(spot, calls, result, "result")
        return result

    def watch(name: str, function: Function, caller: FrameType) -> Function:
        spot = frames.spot_of(caller)
        if name in TRANSFORMS:
            return transforms.wrap(spot, name, function)
        if spot and name in GRAPH_FUNCTIONS:
            return functools.partial(graph_call, spot, name, function)
        return function

    optimizers = OptimizerWatcher(journal, arguments)
    for cls in dict.fromkeys((flax_adapter.nnx.Optimizer, compat.Optimizer)):
        optimizers.install(cls)
    for name, function in ours.items():
        setattr(compat, name, stand_in(name, function, watch))
    replace_in_flax(FUNCTIONS, watch)
    attributes.install()
    state_leaves.install()
    observer.install(transforms)

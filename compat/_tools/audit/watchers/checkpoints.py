"""Watch state go through Orbax and `flax.serialization`, for paths that a later Flax changes."""

import functools
import importlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from types import FrameType
from typing import Any

from compat._tools.audit.journal import Hazard, Journal
from compat._tools.findings.codes import Code
from compat._tools.running import frames
from compat._tools.running.patching import after_import, patch
from compat_engine.adapters import flax as flax_adapter, jax_adapter
from compat_engine.objects import kinds

_Path = tuple[str, ...]
_SKIPPED = "value"
"""A step that is left out of paths."""
_HOLDERS: dict[str, dict[str, tuple[str, ...]]] = {
    "flax.serialization": {"": ("msgpack_serialize", "msgpack_restore", "from_bytes")},
    "orbax.checkpoint": {
        "Checkpointer": ("save", "restore"),
        "AsyncCheckpointer": ("save", "restore"),
    },
}
"""By module and class, what every way to save or load comes to."""


def install(journal: Journal, running: ExitStack) -> None:
    def watch(module: str) -> None:
        for cls, names in _HOLDERS[module].items():
            owner = getattr(sys.modules[module], cls) if cls else sys.modules[module]
            for name in names:
                patch(running, owner, name, _watched(journal, getattr(owner, name)))

    if not flax_adapter.STATE_HOLDS_VARIABLES:
        importlib.import_module("flax.serialization")
        for module in _HOLDERS:
            after_import(module, functools.partial(watch, module))


def _watched(journal: Journal, function: Any) -> Any:
    saves = function.__name__ in ("save", "msgpack_serialize")

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        result = function(*args, **kwargs)
        _record(journal, sys._getframe(), [*args, *kwargs.values()] if saves else [result], saves)
        return result

    return call


def _record(journal: Journal, frame: FrameType, trees: list[Any], saves: bool) -> None:
    is_ours = any(module.startswith("compat._checkpoints") for module in frames.callers(frame))
    if is_ours or not (spot := frames.nearest_spot(frame)):
        return
    leaves = (leaf for tree in trees for leaf in _leaves(tree, ()))
    changes = dict(_changes(dict(leaves), has_layers=bool(journal.rng_layers)))
    if not changes:
        journal.stable_saves.add(spot)
        return
    what = " and ".join(sorted(set(changes.values())))
    message = f"this {'saves' if saves else 'loads'} {what}, which today's classes store otherwise"
    paths = tuple(sorted(map("/".join, changes)))
    if not any(
        hazard[:3] == (spot.path, spot.line, Code.SAVED_STATE) for hazard in journal.hazards
    ):
        journal.hazards.add(Hazard(spot.path, spot.line, Code.SAVED_STATE, message, paths=paths))


def _leaves(tree: Any, path: _Path) -> Iterator[tuple[_Path, object]]:
    items: Iterable[tuple[object, object]]
    is_orbax = type(tree).__module__.startswith("orbax.")
    if flax_adapter.is_state_leaf(tree):
        items = [(_SKIPPED, tree.value)]
    elif is_orbax and hasattr(tree, "items"):  # a manager's only item is restored without its name
        items = [(_SKIPPED if name == "default" else name, item) for name, item in tree.items()]
    elif is_orbax and hasattr(tree, "item"):
        items = [(_SKIPPED, tree.item)]
    elif isinstance(tree, Mapping):
        items = tree.items()
    elif tree is not None and jax_adapter.is_pytree_node(tree):
        items = zip(*kinds.PYTREE.split(tree)[1:], strict=True)
    else:
        yield path, tree
        return
    for key, child in items:
        yield from _leaves(child, path if key == _SKIPPED else (*path, str(key)))


def _changes(leaves: dict[_Path, object], *, has_layers: bool) -> Iterator[tuple[_Path, str]]:
    optimizers = {path[: path.index("model")] for path in leaves if "model" in path}
    for path, leaf in leaves.items():
        if path[-1:] == ("step",) and path[:-1] in optimizers and _is_step(leaf):
            yield (*path[:-1], "model"), "an optimizer's model"
        elif has_layers and path[-3:-2] == ("rngs",) and path[-1] == "key":
            yield path[:-2], "a layer's Rngs"
        elif leaf is None and path[-1:] in (("bias",), ("scale",)):
            yield path, "an absent bias or scale"


def _is_step(leaf: object) -> bool:
    """An optimizer counts in `uint32`, unlike the user's own `{"model": ..., "step": 1}`."""
    return bool(getattr(leaf, "dtype", None) == "uint32")

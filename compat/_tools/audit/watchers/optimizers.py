"""Watch optimizers: where each is made, and what relies on its holding the model."""

import functools
import inspect
import sys
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import Any, Literal

from compat._tools.api_names import OPTIMIZER
from compat._tools.audit.journal import Journal, Use
from compat._tools.audit.watchers.calls.arguments import ArgumentWatcher
from compat._tools.running import frames
from compat._tools.running.frames import Spot
from compat._tools.running.stand_ins import is_internal
from compat_engine.adapters import flax as flax_adapter


class OptimizerWatcher:
    def __init__(self, journal: Journal, arguments: ArgumentWatcher) -> None:
        self._journal, self._arguments = journal, arguments

    def made(self, optimizer: Any, model: object) -> Spot | None:
        """Returns where it was made, if that is in the user's code."""
        frame = frames.outside_flax(sys._getframe())
        while frame and frame.f_locals.get("self") is optimizer:  # a subclass's `__init__`
            frame = frames.outside_flax(frame.f_back)
        if spot := frames.spot_of(frame):
            self._arguments.origins(optimizer.tx).add(spot)
            calls = self._journal.calls[spot, OPTIMIZER]
            calls.count += 1
            self._arguments.see_node(spot, calls, model, "model")
        return spot

    def updating(self, optimizer: Any, model: object) -> None:
        for spot in self._arguments.origins(optimizer.tx):
            self._arguments.see_node(spot, self._journal.calls[spot, OPTIMIZER], model, "model")

    def wrap_flax_optimizer(self) -> None:
        cls = flax_adapter.nnx.Optimizer
        initialize, update = cls.__init__, cls.update
        holds_model = "model" not in inspect.signature(update).parameters

        @functools.wraps(initialize)
        def watched_initialize(optimizer: Any, model: Any, *args: Any, **kwargs: Any) -> None:
            initialize(optimizer, model, *args, **kwargs)
            if (spot := self.made(optimizer, model)) and holds_model:
                subclass = None if type(optimizer) is cls else type(optimizer).__name__
                self._journal.optimizers[spot].subclass = subclass

        @functools.wraps(update)
        def watched_update(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if holds_model:
                model = vars(optimizer)["model"]
                self._used(optimizer, "update", sys._getframe(1))
            else:
                model = args[0] if args else kwargs.get("model")
            self.updating(optimizer, model)
            return update(optimizer, *args, **kwargs)

        cls.__init__, cls.update = watched_initialize, watched_update
        if holds_model:
            cls.model = property(self._read_model, _set_model, _delete_model)

    def _read_model(self, optimizer: Any) -> Any:
        if "model" not in vars(optimizer):
            raise AttributeError("model")
        if not is_internal(caller := sys._getframe(1)):
            self._used(optimizer, "model", caller)
        return vars(optimizer)["model"]

    def _used(self, optimizer: Any, kind: Literal["update", "model"], caller: FrameType) -> None:
        spot = frames.nearest_spot(caller)
        if spot is None:
            return
        # What an installed library does with it cannot be rewritten.
        use = Use(spot, kind if frames.spot_of(caller) else "carrier")
        model = vars(optimizer)["model"]
        origins = self._arguments.origins(vars(optimizer).get("tx"))
        for origin in origins & self._journal.optimizers.keys():
            uses = self._journal.optimizers[origin].uses
            scope = _visible_names(caller)
            names = uses[use] if use in uses else _candidates(scope, optimizer)
            uses[use] = [name for name in names if _look_up(scope, name) is model]


def _set_model(optimizer: Any, model: Any) -> None:
    vars(optimizer)["model"] = model


def _delete_model(optimizer: Any) -> None:
    del vars(optimizer)["model"]


def _visible_names(frame: FrameType) -> dict[str, Any]:
    """The locals, and then the globals that no local hides."""
    code, local = frame.f_code, dict(frame.f_locals)
    hidden = {*local, *code.co_varnames, *code.co_cellvars, *code.co_freevars}
    return local | {name: value for name, value in frame.f_globals.items() if name not in hidden}


def _attributes(value: Any) -> dict[Any, Any]:
    """Without running any of the object's code."""
    if issubclass(type(value), (type, ModuleType)) or not type(value).__dictoffset__:
        return {}
    return dict(object.__getattribute__(value, "__dict__"))


def _candidates(scope: dict[str, Any], optimizer: Any) -> Iterator[str]:
    # pytest's rewritten assertions have locals that are no identifiers.
    names = [name for name in scope if name.isidentifier() and name != "_"]
    yield from names
    for name in names:
        if not isinstance(scope[name], type(optimizer)):
            yield from (f"{name}.{key}" for key in _attributes(scope[name]) if isinstance(key, str))


def _look_up(scope: dict[str, Any], name: str) -> Any:
    owner, _, attribute = name.partition(".")
    return _attributes(scope.get(owner)).get(attribute) if attribute else scope.get(owner)

"""Watch `jax.tree` and `jax.tree_util` for leaves that a later Flax makes into pytrees."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import FrameType, FunctionType
from typing import Any

import jax

from compat._core.captures.origins import is_users_code
from compat._core.function import Function
from compat._tools.audit.journal import Hazard, Journal
from compat._tools.findings.codes import Code
from compat._tools.running import frames
from compat._tools.running.patching import patch
from compat_engine.adapters import flax as flax_adapter, jax_adapter

_TREES = frozenset({"tree", "prefix_tree", "full_tree", "pytree_to_transpose", "iterable"})
"""The parameters that are flattened. The further trees of `map` only follow the first."""
_NAMES = ("Module", "Rngs", "RngStream", "Optimizer", "Metric", "Variable")
"""Not `Object`, whose other subclasses are leaves on the newest Flax too."""
_BASES = {name: getattr(flax_adapter.nnx, name) for name in _NAMES}
_CLASSES = tuple(_BASES.values())


def install(journal: Journal, running: ExitStack) -> None:
    if flax_adapter.STATE_HOLDS_VARIABLES:  # the release that made them pytrees
        return
    public = (*vars(jax.tree).values(), *vars(jax.tree_util).values())
    for function in {f for f in public if isinstance(f, FunctionType) and not f.__closure__}:
        if not _TREES.isdisjoint(inspect.signature(function).parameters):
            _divert(running, function, functools.partial(_watched, journal))


def _divert(running: ExitStack, function: FunctionType, wrap: Callable[[Any], Function]) -> None:
    """In place, since the program may have imported the function before it imported Flax."""
    original = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__

    def entry(*args: Any, _audited: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return _audited(args, kwargs)

    patch(running, function, "__dict__", vars(function) | {"__wrapped__": original})
    patch(running, function, "__kwdefaults__", {"_audited": wrap(original)})
    patch(running, function, "__code__", entry.__code__)


def _watched(journal: Journal, function: FunctionType) -> Function:
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    takes_is_leaf = "is_leaf" in inspect.signature(function).parameters

    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        caller = sys._getframe(1).f_back
        if caller is None or not _counts(caller):
            return function(*args, **kwargs)
        given = dict(zip(positional, args, strict=False)) | kwargs  # `Signature.bind` is slow
        leaves: list[object] = []
        if given.get("is_leaf") is None:
            leaves = jax.tree_util.tree_leaves([given[name] for name in _TREES & given.keys()])
        elif "is_leaf" in kwargs:
            kwargs["is_leaf"] = functools.partial(_ask, given["is_leaf"], leaves)
        else:
            at = positional.index("is_leaf")
            args = (*args[:at], functools.partial(_ask, args[at], leaves), *args[at + 1 :])
        try:
            return function(*args, **kwargs)
        finally:
            _record(journal, caller, leaves, takes_is_leaf)

    return call


def _counts(caller: FrameType) -> bool:
    """JAX, Flax, Optax and their like are upgraded together, and know their own leaves."""
    is_other_library = is_users_code(caller.f_globals)
    return is_other_library or frames.is_users(caller.f_code.co_filename)


def _ask(is_leaf: Function, passed: list[object], *arguments: Any) -> Any:
    """Collects the leaves at which the program's `is_leaf` does not stop. A path may come first."""
    stops, node = is_leaf(*arguments), arguments[-1]
    if issubclass(type(node), _CLASSES) and not stops and not jax_adapter.is_pytree_node(node):
        passed.append(node)
    return stops


def _record(
    journal: Journal, caller: FrameType, leaves: Iterable[object], takes_is_leaf: bool
) -> None:
    classes = [cls for cls in set(map(type, leaves)) if issubclass(cls, _CLASSES)]
    if not classes or not (spot := frames.nearest_spot(caller)):
        return
    names = [f"nnx.{n}" for n, base in _BASES.items() if any(issubclass(c, base) for c in classes)]
    message = f"jax.tree takes an {' or '.join(names)} for a leaf here, "
    message += "and from Flax 0.11 looks inside it"
    fix = f"pass is_leaf=lambda x: isinstance(x, {' | '.join(names)})"
    if library := next(frames.callers(caller), None):
        fix = f"have {library}, which makes the call, {fix}"
    elif not takes_is_leaf:
        fix = f"flatten the tree yourself, and {fix}"
    journal.hazards.add(Hazard(spot.path, spot.line, Code.MODULE_AS_LEAF, message, fix))

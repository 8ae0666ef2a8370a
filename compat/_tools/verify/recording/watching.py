"""Put a witness around what the transforms of Flax, `compat` and JAX return."""

import functools
import inspect
import sys
import types
from contextlib import ExitStack
from types import FrameType
from typing import Any, NamedTuple

import jax

from compat._core.call import observer
from compat._core.call.lifting import Bound, lift, signature_of
from compat._core.function import Function
from compat._tools.api_names import TRANSFORMS
from compat._tools.running.patching import patch
from compat._tools.running.stand_ins import is_internal, stand_in_for_flax
from compat._tools.verify.recording.events import Kind
from compat._tools.verify.recording.witness import Witness
from compat_engine.adapters import flax as flax_adapter

COMPUTE_NOTHING = {"cached_partial", "eval_shape", "make_jaxpr", "transform_metadata"}
COMPUTE_NOTHING |= {"fork_rngs", "split_rngs", "with_rngs"}
_COPIERS = {"clone", "merge"}
_WATCHED = TRANSFORMS - COMPUTE_NOTHING | _COPIERS | {"lax.scan"}
_CONTROL_FLOW = {"cond", "fori_loop", "switch", "while_loop"}
_OPTIONS = {"graph", "graph_updates", "has_aux", "unroll", "wrt"}
_STAGES = ("trace", "lower", "compile")
_STAGE_TYPES = (jax.stages.Traced, jax.stages.Lowered, jax.stages.Compiled)

_witness: Witness | None = None
"""No attribute of a watched function, through which `compat` would find the program's modules."""


class _Target(NamedTuple):
    """The user's function, below all wrappers."""

    name: str
    function: object
    transform: str
    parameters: tuple[str, ...]
    args: tuple[Any, ...] = ()
    """What is bound to it, and so is not among the arguments of a call."""
    kwargs: tuple[tuple[str, Any], ...] = ()

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        values, known = (*self.args, *args), self.parameters
        names = [*known, *(f"args[{at}]" for at in range(len(values) - len(known)))]
        return dict(zip(names, values, strict=False)) | dict(self.kwargs) | kwargs


def _target(function: Any, transform: str) -> _Target:
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}
    while True:
        function, more_args, more_kwargs, *_ = lift(function)
        args, kwargs = more_args + args, more_kwargs | kwargs
        if isinstance(function, _Watched):
            transform += f" of {function._target.transform}"
        if isinstance(function, functools.partial):
            args, kwargs = function.args + args, function.keywords | kwargs
            function = function.func
        elif isinstance(function, types.MethodType):
            args, function = (function.__self__, *args), function.__func__
        elif callable(inner := getattr(function, "__wrapped__", None)) and inner is not function:
            function = inner
        else:
            break
    signature = signature_of(function)
    parameters = signature.parameters.values() if signature else ()
    names = tuple(p.name for p in parameters if p.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD)
    name = getattr(function, "__qualname__", type(function).__qualname__)
    name = name.rpartition("<locals>.")[2]
    return _Target(name, function, transform, names, args, tuple(kwargs.items()))


class _Watched:
    """A transformed function, or one of its stages."""

    def __init__(self, inner: Any, target: _Target, original: Any) -> None:
        names = ("__module__", "__name__", "__qualname__", "__doc__")
        vars(self).update({name: getattr(inner, name) for name in names if hasattr(inner, name)})
        vars(self).update(_inner=inner, _target=target, __wrapped__=original)
        for name in filter(functools.partial(hasattr, inner), _STAGES):  # JAX looks in `vars`
            vars(self)[name] = functools.partial(
                _next_stage, getattr(inner, name), target, original
            )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        target = self._target
        if _witness is None:
            return self._inner(*args, **kwargs)
        run = functools.partial(self._inner, *args, **kwargs)
        arguments = target.arguments(args, kwargs)
        return _witness.call(target.name, target.function, target.transform, arguments, run)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance(compiled, jax.stages.Compiled)`, and for a method to pass for one."""
        is_posing = isinstance(self._inner, (*_STAGE_TYPES, types.FunctionType))
        return self._inner.__class__ if is_posing else _Watched

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._inner, name, value)
        vars(self).pop(name, None)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if not hasattr(type(self._inner), "__get__"):
            return self
        bound = self._inner.__get__(instance, owner)
        if bound is self._inner:
            return self
        return Bound(self, instance) if type(bound) is Bound else types.MethodType(self, instance)

    def __eq__(self, other: object) -> bool:
        return type(other) is _Watched and bool(self._inner == other._inner)

    def __hash__(self) -> int:
        return hash(self._inner)

    def __repr__(self) -> str:
        return repr(self._inner)

    def __reduce__(self) -> Any:
        name = vars(self).get("__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return next, (iter([self._inner]),)  # A copy is watched no more.

    def __copy__(self) -> "_Watched":
        return self

    def __deepcopy__(self, _: object) -> "_Watched":
        return self


def _next_stage(
    make: Function, target: _Target, original: Any, /, *args: Any, **kwargs: Any
) -> Any:
    stage = make(*args, **kwargs)
    is_for_jax = str(sys._getframe(1).f_globals.get("__name__")).startswith("jax.")
    return stage if is_for_jax else _Watched(stage, target, original)


def watch(name: str, function: Function, caller: FrameType | None = None) -> Function:
    """What to run in place of a transform, or of `merge` or `clone`."""
    if name not in _WATCHED or _witness is None or (caller and is_internal(caller)):
        return function
    return functools.partial(_apply, _witness, name, function)


def _apply(witness: Witness, name: str, transform: Function, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    run = functools.partial(transform, *args, **kwargs)
    if name in _COPIERS:
        return witness.making(Kind.COPY, run)
    function = args[0] if args else kwargs.get("f", kwargs.get("fun"))
    has_primals = len(args) > 1 or "primals" in kwargs
    # Named as a call of the other `scan` is, which may replace it.
    if name == "lax.scan" and callable(function):
        given = dict(zip(("f", "init", "xs"), args, strict=False)) | kwargs
        body, scanned = _target(function, name), {key: given.get(key) for key in ("init", "xs")}
        return witness.call(body.name, body.function, name, scanned, run)
    if name in _CONTROL_FLOW or (name in ("jvp", "vjp") and has_primals):
        given = {f"args[{at}]": value for at, value in enumerate(args)}
        given |= {key: value for key, value in kwargs.items() if key not in _OPTIONS}
        return witness.call(*_label(name, list(given.values())), name, given, run)
    result = run()
    if not callable(function):  # as in `@jit(option=...)`
        return functools.partial(_apply, witness, name, result)
    target = _target(function, name)
    if witness.is_outermost():  # Its number must not depend on which function is called first.
        witness.subject(target.name, target.function)
    if type(result) is Bound:  # which must go on showing its modules
        inner = _Watched(result.func, target._replace(args=(), kwargs=()), result.func)
        return Bound(inner, *result.args, **result.keywords)
    if name == "jit_partial":
        target = target._replace(args=(*target.args, *args[1:]))
    return _Watched(result, target, function)


def _label(transform: str, values: list[Any]) -> tuple[str, object]:
    """By the last function, which is a loop's body."""
    items = [item for v in values for item in (v if type(v) in (list, tuple) else [v])]
    functions = [f for f in items if callable(f) and not isinstance(f, flax_adapter.Node)]
    if not functions:
        return transform, None
    target = _target(functions[-1], transform)
    return f"{transform} of {target.name}", target.function


class _Observer(observer.Observer):
    def calling(self, name: str, function: Function, caller: FrameType) -> Function:
        return watch(name, function, caller)


def install(witness: Witness, running: ExitStack) -> None:
    patch(running, sys.modules[__name__], "_witness", witness)
    stand_in_for_flax(_WATCHED, lambda _: watch)
    observer.install(_Observer())
    metaclass = type(flax_adapter.Node)
    construct = metaclass.__call__

    def watched_construct(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        make = functools.partial(construct, cls, *args, **kwargs)
        return make() if is_internal(sys._getframe(1)) else witness.making(Kind.MODULE, make)

    patch(running, metaclass, "__call__", watched_construct)

"""Turning the modules inside a callable into hidden arguments."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from compat._core.call.by_value import ByValue
from compat._core.function import Function
from compat_engine.adapters import flax as flax_adapter
from compat_engine.errors import ArgumentError
from compat_engine.objects import recipes, statics


class Lifted(NamedTuple):
    function: Callable[..., object]
    args: tuple[object, ...]
    kwargs: dict[str, object]
    by_value: bool
    is_module: bool
    """Whether the callable was a module, or a transformed one, and nothing more."""


def lift(target: Any) -> Lifted:
    """Split a callable into a function that holds no modules, and arguments that it was given."""
    if not callable(target):
        raise ArgumentError(
            f"Expected a function or a callable module, not a {type(target).__name__}. "
            "Options are passed by keyword."
        )
    args: tuple[object, ...] = ()
    kwargs: dict[str, object] = {}
    by_value = is_module = False
    while type(target) is ByValue or (
        not isinstance(target, (types.FunctionType, type)) and statics.holds_nodes(target)
    ):
        is_module |= isinstance(target, (flax_adapter.Node, TransformedModule))
        if type(target) is ByValue:
            target, by_value = target.function, True
        elif isinstance(target, functools.partial):
            target, args, kwargs = target.func, target.args + args, target.keywords | kwargs
        elif isinstance(target, types.MethodType):
            target, args = target.__func__, (target.__self__, *args)
        else:
            target, args = type(target).__call__, (target, *args)
    return Lifted(target, args, kwargs, by_value, is_module and len(args) == 1 and not kwargs)


class Bound(functools.partial[Any]):
    """A transformed function with its first arguments. Only our own walk sees them."""

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") and name not in ("__name__", "__qualname__"):
            raise AttributeError(name)
        return getattr(self.func, name)

    def _staging(self, name: str) -> Callable[..., object]:
        found = getattr(self.func, name)

        def stage(*args: object, **kwargs: object) -> object:
            made = found(*self.args, *args, **self.keywords | kwargs)
            return made if name == "eval_shape" else made.given(self.args, self.keywords)

        return stage

    # On the class, where `jax.export` looks for them.
    trace = property(lambda self: self._staging("trace"))
    lower = property(lambda self: self._staging("lower"))
    eval_shape = property(lambda self: self._staging("eval_shape"))

    def __get__(self, instance: object, owner: object = None) -> object:
        return self


@flax_adapter.as_data_type
@jax.tree_util.register_pytree_with_keys_class
class TransformedModule(Bound):
    """Such as `remat(layer)`. As a pytree it shows the layer to Flax, which saves and `eval`s it.

    A transformed method is none, since the module that holds it is mostly its own `self`.
    """

    def decorated(
        self, decorate: Callable[[Function], Function], *how: object
    ) -> "TransformedModule":
        """Wrap the function, which takes the layer first. A closure would hide the layer."""
        recipes.note_wrapper(wrapper := decorate(self.func), self.func, *how)
        return TransformedModule(wrapper, *self.args)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, object]], object]:
        return [(jax.tree_util.GetAttrKey("args"), self.args)], recipes.recipe_of(self.func)

    @classmethod
    def tree_unflatten(cls, recipe: recipes.Recipe, children: Any) -> "TransformedModule":
        function, (args,) = recipe.function, children
        return cls(function, *args) if type(args) is tuple else cls(function, args)


def signature_of(function: Function) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return None

"""Views: the same Variables under other settings, such as `deterministic=True`."""

import inspect
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from compat._core.call.public import public
from compat._graph import nodes
from compat._graph.splitting import clone
from compat._graph.visiting import iter_graph
from compat_engine.adapters.flax import Variable, view_setter
from compat_engine.errors import ArgumentError
from compat_engine.objects import statics

A = TypeVar("A")
Setter = Callable[..., Any]


def _configurable(
    node: object, only: object, graph: bool | None
) -> Iterator[tuple[object, Setter]]:
    position = nodes.first_match([only])
    for path, part in iter_graph(node, graph=graph):
        setter = statics.is_node(part) and view_setter(type(part))
        if setter and position(path, part) == 0:
            yield part, setter


def _settings(setter: Setter) -> list[inspect.Parameter]:
    _, *parameters = inspect.signature(setter).parameters.values()
    return [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def _configure(module: object, setter: Setter, settings: dict[str, object]) -> set[str]:
    """Returns the names that the module used."""
    if inspect.getfullargspec(inspect.unwrap(setter)).varkw is None:
        names = {parameter.name for parameter in _settings(setter)}
        settings = {name: value for name, value in settings.items() if name in names}
    unused = setter(module, **settings)  # the first form of `set_view` returned what it ignored
    return set(settings).difference(unused if isinstance(unused, Mapping) else ())


@public
def view(
    node: A,
    /,
    *,
    only: object = ...,
    raise_if_not_found: bool = True,
    graph: bool | None = None,
    **kwargs: object,
) -> A:
    """Make a copy with other settings, such as for evaluation, that shares the node's Variables.

    Each module's `set_view` method gets the settings that it takes. `Dropout`, `BatchNorm` and
    `MultiHeadAttention` take theirs on every Flax. A Variable's `set_view` is called too, and since
    Variables are shared, that shows in `node`.

    Args:
        node: A module, or a container of modules. They are not changed.
        only: A filter for the modules to set, such as `nnx.Dropout`. The default is all.
        raise_if_not_found: Whether a setting that no module takes is an `ArgumentError`.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.
        **kwargs: The settings, such as `deterministic=True`. `view_info` lists them.

    Returns:
        The copy. A write to its Variables shows in `node`, and the other way round.

    Modes:
        Tree mode raises an `AliasError` for a shared object or a cycle. Nothing else differs.

    Example:
        >>> training = nnx.BatchNorm(3, use_running_average=False, rngs=nnx.Rngs(0))
        >>> evaluating = compat.view(training, use_running_average=True)
        >>> training.use_running_average, evaluating.use_running_average
        (False, True)
        >>> evaluating.mean is training.mean
        True
    """
    result, unused = clone(node, variables=False, graph=graph), set(kwargs)
    variables = []
    for part, setter in _configurable(result, only, graph=True):
        if isinstance(part, Variable):  # it is the node's own, so a copy is tried first
            variables.append((part, setter))
            part = clone(part)
        unused -= _configure(part, setter, kwargs)
    if unused and raise_if_not_found:
        raise ArgumentError(
            f"Unused keys found in view: {sorted(unused)}. `compat.view_info(node)` lists the keys "
            "that its modules take; `raise_if_not_found=False` ignores the others."
        )
    for variable, setter in variables:
        _configure(variable, setter, kwargs)
    return result


def _describe(setter: Setter) -> Iterator[str]:
    _, _, arguments = (inspect.getdoc(setter) or "").partition("Args:\n")
    for parameter in _settings(setter):
        annotation = "" if parameter.annotation is parameter.empty else f": {parameter.annotation}"
        default = "" if parameter.default is parameter.empty else f" = {parameter.default}"
        yield f"  {parameter.name}{annotation}{default}"
        if found := re.search(rf"^( +){parameter.name}: *(.*(?:\n\1 +.*)*)", arguments, re.M):
            yield textwrap.indent(inspect.cleandoc(found[2]), "    ")


@public
def view_info(node: object, /, *, only: object = ..., graph: bool | None = None) -> str:
    """List the settings that `view` takes for some modules.

    Args:
        node: A module, or a container of modules.
        only: A filter for the modules to list, such as `nnx.Dropout`. The default is all.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.

    Returns:
        Text to print. For each class it has the settings, with their types, defaults and
        documentation.

    Modes:
        Tree mode raises an `AliasError` for a shared object or a cycle. Nothing else differs.

    Example:
        >>> text = compat.view_info([nnx.Dropout(0.5), nnx.Linear(2, 3, rngs=nnx.Rngs(0))])
        >>> [line.split(":")[0] for line in text.splitlines()[:2]]
        ['Dropout', '  deterministic']
    """
    setters = {type(module): setter for module, setter in _configurable(node, only, graph)}
    lines = []
    for cls in sorted(setters, key=lambda cls: cls.__qualname__):
        lines += [f"{cls.__qualname__}:", *_describe(setters[cls])]
    return "\n".join(lines)

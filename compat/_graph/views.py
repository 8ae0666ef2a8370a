"""Views: the same Variables under other settings, such as `deterministic=True`."""

import inspect
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from compat._core.tracebacks import user_facing
from compat._graph import nodes
from compat._graph.splitting import clone
from compat._graph.visiting import iter_graph
from tree_mode import flax_adapter, flax_api
from tree_mode.errors import ArgumentError

A = TypeVar("A")
Setter = Callable[..., Any]


def _configurable(node: Any, only: Any, graph: bool | None) -> Iterator[tuple[Any, Setter]]:
    position = nodes.first_match([only])
    for path, part in iter_graph(node, graph=graph):
        setter = isinstance(part, flax_adapter.Node) and flax_api.view_setter(type(part))
        if setter and position(path, part) == 0:
            yield part, setter


def _settings(setter: Setter) -> list[inspect.Parameter]:
    _, *parameters = inspect.signature(setter).parameters.values()
    return [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def _configure(module: Any, setter: Setter, settings: dict[str, Any]) -> set[str]:
    """Returns the names that the module used."""
    if inspect.getfullargspec(inspect.unwrap(setter)).varkw is None:
        names = {parameter.name for parameter in _settings(setter)}
        settings = {name: value for name, value in settings.items() if name in names}
    unused = setter(module, **settings)  # the first form of `set_view` returned what it ignored
    return set(settings).difference(unused if isinstance(unused, Mapping) else ())


@user_facing
def view(
    node: A,
    /,
    *,
    only: Any = ...,
    raise_if_not_found: bool = True,
    graph: bool | None = None,
    **kwargs: Any,
) -> A:
    """A copy that shares the node's Variables, with the keywords passed to each `set_view`."""
    result, unused = clone(node, variables=False, graph=graph), set(kwargs)
    for module, setter in _configurable(result, only, graph=True):
        unused -= _configure(module, setter, kwargs)
    if unused and raise_if_not_found:
        raise ArgumentError(
            f"Unused keys found in view: {sorted(unused)}. `compat.view_info(node)` lists the keys "
            "that its modules take; `raise_if_not_found=False` ignores the others."
        )
    return result


def _describe(setter: Setter) -> Iterator[str]:
    _, _, arguments = (inspect.getdoc(setter) or "").partition("Args:\n")
    for parameter in _settings(setter):
        has_type, has_default = (
            value is not parameter.empty for value in (parameter.annotation, parameter.default)
        )
        annotation, default = f": {parameter.annotation}", f" = {parameter.default}"
        yield f"  {parameter.name}{annotation * has_type}{default * has_default}"
        if found := re.search(rf"^( +){parameter.name}: *(.*(?:\n\1 +.*)*)", arguments, re.M):
            yield textwrap.indent(inspect.cleandoc(found[2]), "    ")


@user_facing
def view_info(node: Any, /, *, only: Any = ..., graph: bool | None = None) -> str:
    """The keywords that `view` takes for this node, by class and with their documentation."""
    setters = {type(module): setter for module, setter in _configurable(node, only, graph)}
    lines = []
    for cls in sorted(setters, key=lambda cls: cls.__qualname__):
        lines += [f"{cls.__qualname__}:", *_describe(setters[cls])]
    return "\n".join(lines)

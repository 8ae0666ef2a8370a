"""What the code that has run can have read, as links from a few roots.

A function leads to its closure, its defaults and the globals that it names. A container leads to
its items, a module to all its attributes, and another object to those that code which ran names.
"""

import array
import contextlib
import contextvars
import dataclasses
import functools
import importlib.util
import sys
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from itertools import filterfalse
from typing import Any, cast

import numpy as np

from compat._core.captures import attributes, links, origins, summaries
from compat._core.captures.link_graph import LinkGraph
from compat._core.captures.links import Fetch
from compat._core.captures.names import Chain, Names, Step, names_in
from compat_engine.adapters import flax as flax_adapter, jax_adapter
from compat_engine.objects import statics
from compat_engine.plan.contents import CONTAINERS

_PARTS: dict[type | tuple[type, ...], list[tuple[Fetch, str | None]]] = {
    types.MethodType: [(links.PART, "__func__"), (links.BOUND, "__self__")],
    (types.BuiltinFunctionType, types.MethodWrapperType): [(links.BOUND, "__self__")],
    (staticmethod, classmethod): [(links.PART, "__func__")],
    property: [(links.PART, "fget")],
    functools.partial: [(links.PART, name) for name in ("func", "args", "keywords")],
    weakref.ref: [(links.REFERENT, None)],
    contextvars.ContextVar: [(links.CONTEXT_VALUE, None)],
    types.MappingProxyType: [(links.PROXIED, None)],
}
_REFLECTION = frozenset({"getattr", "vars", "__dict__"})
_NAMESPACES = (type, types.ModuleType)
"""Only their named attributes are ever followed, since the rest lead to whole packages."""
_BUFFERS = (np.ndarray, bytearray, array.array, memoryview)


def leads_on(value: object) -> bool:
    if issubclass(type(value), type):
        return origins.is_users_class(cast(type, value))
    return not (summaries.is_inert(value) or (type(value) is tuple and summaries.is_fixed(value)))


class Reach(LinkGraph):
    def __init__(
        self, is_inside: Callable[[Any], bool], on_mutable: Callable[[object], None], is_kept: bool
    ) -> None:
        """For a trace that is not kept, nested data is searched only once a module is missed."""
        super().__init__(on_mutable)
        self.is_inside, self._searches_data = is_inside, is_kept
        self._unsearched: list[object] = []
        self.ran: dict[int, tuple[types.CodeType, type | None]] = {}
        """Each of the user's functions that ran, with the class of its first argument."""
        self.names = Names()
        self.buffers: set[int] = set()
        self.fixed: set[int] = set()
        """The containers in which nothing can change."""
        self._followed: set[tuple[int, bool]] = set()
        self._functions: dict[int, list[types.FunctionType]] = defaultdict(list)
        self._unnamed: list[tuple[object, set[str]]] = []
        """Objects with the attributes that no code has named yet."""
        self._imports: set[tuple[str, str]] = set()
        self._pending: deque[object] = deque()

    # Events

    def add_root(self, value: object, name: str) -> None:
        if leads_on(value):
            self.root(value, name)
            self._follow(value)
            self._drain()

    def enter(
        self, code: types.CodeType, namespace: dict[str, object] | None, owner: type | None
    ) -> None:
        """This code of the user's is about to run. `namespace` is its globals, if known."""
        self.ran[id(code)] = code, owner
        is_covered, names = id(code) in self.names.nested, names_in(code)
        self.names.update(names)
        self.names.attributes.add(code.co_name)
        self._imports.update((n, str((namespace or {}).get("__package__"))) for n in names.imports)
        self._follow_named(self._unnamed)
        for function in list(self._functions.get(id(code), ())):
            self._enter_function(function)
        self._drain()
        if is_covered or id(code) in self._functions:
            return
        # No link leads to its function, as for a callback or a class that a library had stored.
        if owner and origins.is_users_class(owner):
            self.add_root(owner, owner.__name__)
        if namespace is not None and id(code) not in self._functions:
            self.root(namespace, "globals()")
            self._follow_chains(namespace, links.NAMED_ITEM, names.globals)
            self._drain()

    def use_node(self, node: object, wholly: bool) -> None:
        """A module or a Variable is seen to be used, however the code has come by it."""
        while self._unsearched and id(node) not in self.objects:
            self._searches_data = True
            self._try(self._expand_container, self._unsearched.pop())
            self._drain()
        while id(node) not in self.objects and self._follow_unnamed():
            self._drain()
        self.root(node, f"<a {type(node).__name__}>")
        self._follow(node)
        if isinstance(node, flax_adapter.Variable):
            self.link(node, links.METADATA)
            items = flax_adapter.metadata(node).items()  # for these, `==` does not tell all
            unsure = [key for key, value in items if type(value) not in (bool, str, type(None))]
            self._follow_each(node, links.METADATUM, unsure)
            value = self.link(node, links.VALUE if wholly else links.SHAPE)
            self._follow(value if wholly else None)
            self._follow_attributes(node)
        self._drain()

    def finish(self) -> None:
        """Only now is a module that a function imports sure to be loaded."""
        for name, package in self._imports:
            with contextlib.suppress(ImportError):
                name = importlib.util.resolve_name(name, package)
            for module in {name, name.partition(".")[0]} & sys.modules.keys():
                self.add_root(sys.modules[module], module)

    # Links

    def _follow(self, value: object) -> None:
        key = id(value), id(value) in self.within_nodes  # where more of it counts
        if key not in self._followed and not summaries.is_inert(value):
            self._followed.add(key)
            self._pending.append(value)

    def _follow_each(self, owner: object, fetch: Fetch, keys: Iterable[object]) -> None:
        for key in keys:
            self._follow(self.link(owner, fetch, key))

    def _follow_chains(self, owner: object, fetch: Fetch, chains: set[Chain]) -> None:
        for name, steps in sorted(chains, key=str):
            self._try(self._follow_end, self.link(owner, fetch, name), steps)

    def _follow_end(self, value: object, steps: Iterable[Step]) -> None:
        """Only what a chain ends at can be passed on. A method or a property gets its owner."""
        for key, is_attribute in steps:
            fetch = attributes.stored_in(value, key, is_attribute)
            if not fetch or (statics.is_node(value) and self.is_inside(value)):
                break
            value = self.link(value, fetch, key)
        self._follow(value)

    def _follow_attributes(self, obj: object, names: Iterable[str] | None = None) -> None:
        for name in attributes.names(obj) if names is None else names:
            self._follow(self.link(obj, attributes.fetch_of(obj, name), name))

    def _follow_when_named(self, obj: object) -> None:
        self._unnamed.append((obj, set(attributes.names(obj))))
        self._follow_named(self._unnamed[-1:])

    def _follow_named(self, objects: list[tuple[object, set[str]]]) -> None:
        for obj, unnamed in objects:
            is_open = id(obj) in self.within_nodes and not issubclass(type(obj), _NAMESPACES)
            is_open = is_open and not _REFLECTION.isdisjoint(self.names.handled)
            names = set(unnamed) if is_open else unnamed & self.names.attributes
            unnamed -= names
            self._try(self._follow_attributes, obj, sorted(names, key=str))

    def _follow_unnamed(self) -> bool:
        """For code that is seen to read more than it names. Returns whether anything was left."""
        left = [
            (obj, unnamed)
            for obj, unnamed in self._unnamed
            if unnamed and not issubclass(type(obj), _NAMESPACES)
        ]
        for obj, unnamed in left:
            self._try(self._follow_attributes, obj, sorted(unnamed, key=str))
            unnamed.clear()
        return bool(left)

    def _drain(self) -> None:
        while self._pending:
            self._try(self._expand, self._pending.popleft())

    def _try(self, look: Callable[..., None], *args: object) -> None:
        try:  # noqa: SIM105  (`suppress` takes longer than most looks)
            look(*args)
        except Exception:  # a proxy or a metaclass can raise at any look
            pass

    # Objects

    def _expand(self, value: Any) -> None:
        cls = type(value)
        if cls is types.FunctionType:
            self._expand_function(value)
        elif issubclass(cls, type):
            self._expand_class(value)
        elif issubclass(cls, _BUFFERS):
            self.buffers.add(id(value))
        elif issubclass(cls, types.ModuleType):
            if origins.is_users_code(vars(value)):
                self._follow_when_named(value)
        elif statics.is_node(value):
            if not self.is_inside(value):
                self._follow(self.link(value, links.TYPE))
                if isinstance(value, flax_adapter.Node):  # a Variable waits until it is read
                    self.link(value, links.NAMES)
                    self._follow_attributes(value)
        elif not issubclass(cls, flax_adapter.GRAPH_DEFS):
            self._expand_instance(value)

    def _expand_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        if not origins.is_users_code(function.__globals__):
            self._follow_wrapped(function, links.CELL, code.co_freevars)
            self._follow_wrapped(function, links.ATTRIBUTE, list(vars(function)))
            return
        self._functions[id(code)].append(function)
        if vars(function):
            self._follow_when_named(function)
        if id(code) in self.ran:
            self._enter_function(function)

    def _enter_function(self, function: types.FunctionType) -> None:
        self._follow_chains(function, links.GLOBAL, names_in(function.__code__).globals)
        self._follow_chains(function, links.CELL, names_in(function.__code__).cells)
        self._follow_each(function, links.DEFAULT, links.defaults(function))

    def _follow_wrapped(self, wrapper: object, fetch: Fetch, keys: Iterable[str]) -> None:
        """A library's wrapper matters for the functions and modules that it has been given."""
        for key in keys:
            value = fetch.one(wrapper, key)
            for item in value if type(value) in (tuple, list) else (value,):
                if not issubclass(type(item), type) if callable(item) else statics.is_node(item):
                    self._follow(self.link(wrapper, fetch, key))
                    break

    def _expand_class(self, cls: type) -> None:
        if origins.is_users_class(cls):
            # Python calls these without naming them.
            special = (name for name in vars(cls) if name.startswith("__"))
            self._follow_attributes(cls, (n for n in special if callable(vars(cls)[n])))
            self._follow_when_named(cls)
            self._follow_each(cls, links.BASE, range(len(cls.__bases__)))

    def _expand_instance(self, obj: object) -> None:
        cls = type(obj)
        parts = next((found for base, found in _PARTS.items() if issubclass(cls, base)), [])
        for fetch, key in parts:
            self._follow(self.link(obj, fetch, key))
        if issubclass(cls, CONTAINERS):
            self._expand_container(obj)
        if cls in CONTAINERS or (parts and not attributes.has_dict(cls)):
            return
        is_pytree = jax_adapter.is_pytree_node(obj)
        is_data = (is_pytree or dataclasses.is_dataclass(cls)) and not callable(obj)
        if origins.hides_its_state(cls) and not is_data:
            names = list(vars(obj)) if attributes.has_dict(cls) else []
            self._follow_wrapped(obj, links.ATTRIBUTE, names)
            return
        self._follow(self.link(obj, links.TYPE))
        is_state = id(obj) in self.within_nodes
        if attributes.has_dict(cls):
            self.link(obj, links.NAMES if is_state else links.MODULE_NAMES)
        # As in an argument, one without `==`, such as a logger, is no part of the module's value.
        if (
            is_pytree
            or (is_state and not statics.is_unique(cls))
            or origins.has_library_methods(cls)
        ):
            self._follow_attributes(obj)
        else:
            self._follow_when_named(obj)

    def _expand_container(self, container: object) -> None:
        cls, is_state = type(container), id(container) in self.within_nodes
        if not (is_state or self._searches_data or summaries.may_hold_module(container, False)):
            self._unsearched.append(container)
        elif not is_state and self._searches_data and not summaries.may_hold_module(container):
            self.link(container, links.NO_MODULE)
        elif summaries.is_fixed(container):
            self.fixed.add(id(container))
        elif summaries.holds_only_fixed(container):
            self.link(container, links.ATOMS)
        elif issubclass(cls, summaries.SEQUENCES):
            _, length = self.link(container, links.OUTLINE)
            self._follow_each(container, links.INDEX, range(length))
        else:
            _, members = self.link(container, links.OUTLINE)
            self._follow_each(container, links.ITEM, members if issubclass(cls, dict) else ())
            self._follow_each(container, links.MEMBER, filterfalse(summaries.is_inert, members))

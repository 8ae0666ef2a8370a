"""What the code that has run can have read, as links from a few roots.

A chain such as `config.model.width` is followed exactly. Whatever it ends at may then be passed
anywhere, so all of that is followed: a container's items, and an object's attributes as far as
any code that ran has named them.
"""

import array
import contextvars
import dataclasses
import functools
import importlib.util
import operator
import sys
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from compat._core.basis import anatomy, links, origins, summaries
from compat._core.basis.bytecode import Chain, Uses, uses
from compat._core.basis.link_graph import LinkGraph
from compat._core.basis.links import MISSING, Fetch
from compat._core.basis.origins import ORIGINS, Origin
from compat._core.basis.summaries import CONTAINERS
from compat_engine.adapters import flax_adapter, jax_adapter
from compat_engine.objects import statics

_PARTS: dict[type, tuple[str, ...]] = {
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_FIND_ANYTHING = frozenset({"eval", "exec", "globals", "__import__", "import_module"})
_BUFFERS = (np.ndarray, bytearray, array.array, memoryview)
_Memoised = type(functools.cache(len))

_SUPPOSED_FUNCTIONS = 100
"""With more than these in reach, it is cheaper to watch the function run."""


class Reach(LinkGraph):
    def __init__(
        self, is_inside: Callable[[Any], bool], on_mutable: Callable[[object], None]
    ) -> None:
        super().__init__(on_mutable)
        self.is_inside = is_inside
        self.ran: dict[int, tuple[types.CodeType, type | None]] = {}
        """Each of the user's functions that ran, with the class of its first argument."""
        self.used = Uses()
        """The names in all the code that ran."""
        self.on_chains: set[int] = set()
        self.buffers: set[int] = set()
        self.fixed: set[int] = set()
        """The containers in which nothing can change."""
        self.is_reflective = False
        """Whether the code may read attributes that it does not name."""
        self._is_blind = False
        """Whether the code may find a module to which no link leads."""
        self._followed: set[tuple[int, bool]] = set()
        self._functions: dict[int, list[types.FunctionType]] = defaultdict(list)
        self._covered: set[int] = set()
        self._unnamed: list[tuple[Any, set[str]]] = []
        """Objects with the attributes that no code has named yet."""
        self._imports: set[tuple[str, str]] = set()
        self._pending: deque[Any] = deque()

    # Events

    def add_root(self, value: object, name: str) -> None:
        if not anatomy.is_inert(value):
            self.root(value, name)
            self._follow(value)
            self._drain()

    def enter(
        self, code: types.CodeType, namespace: dict[str, Any] | None, owner: type | None
    ) -> None:
        """This code of the user's is about to run. `namespace` is its globals, if known."""
        self.ran[id(code)] = code, owner
        if id(code) not in self._covered:
            self._learn(uses(code), code.co_name, namespace)
        for function in list(self._functions.get(id(code), ())):
            self._enter_function(function)
        self._drain()
        if id(code) not in self._covered and id(code) not in self._functions:
            self._enter_unknown(code, namespace, owner)
        self._covered.update(map(id, uses(code).nested))

    def use_node(self, node: object, wholly: bool) -> None:
        """A module or a Variable is seen to be used, however the code has come by it."""
        if id(node) not in self.objects:  # so the code reads more than it names
            self._reflect()
            self._drain()
        self.root(node, f"<a {type(node).__name__}>")
        self._follow(node)
        if isinstance(node, flax_adapter.Variable):
            self.link(node, links.METADATA)
            self._open(node)
            if wholly:
                self._follow(self.link(node, links.VALUE))
            else:
                self.link(node, links.SHAPE)
        elif wholly:
            self._open(node)
        self._drain()

    def rules_out_nodes(self) -> bool:
        """Whether no outside module is in reach, even if every function in reach were to run."""
        while not (self.nodes or self._is_blind) and len(self.ran) < _SUPPOSED_FUNCTIONS:
            self.finish()
            waiting = [group[0] for key, group in self._functions.items() if key not in self.ran]
            if not waiting:
                return not (self.nodes or self._is_blind)
            for function in waiting:
                self.enter(function.__code__, function.__globals__, None)
        return False

    def finish(self) -> None:
        """Only now is a module that a function imports sure to be loaded."""
        for name, package in self._imports:
            try:
                name = importlib.util.resolve_name(name, package)
            except ImportError:
                continue
            for module in (name, name.partition(".")[0]):
                if module in sys.modules:
                    self.add_root(sys.modules[module], module)

    # Links

    def _follow(self, value: object) -> None:
        """All of the value may be read."""
        key = id(value), id(value) in self.within_nodes  # where more of it counts
        if key not in self._followed and not anatomy.is_inert(value):
            self._followed.add(key)
            self._pending.append(value)

    def _drain(self) -> None:
        while self._pending:
            self._try(self._expand, self._pending.popleft())

    def _try(self, look: Callable[..., None], *args: object) -> None:
        try:
            look(*args)
        except Exception:  # a proxy or a metaclass can raise at any look, used or not
            self._is_blind = True

    # Code

    def _learn(self, new: Uses, name: str, namespace: dict[str, Any] | None) -> None:
        names = (new.names | {name}) - self.used.names
        self.used.names |= names
        self.used.others_names |= new.others_names
        package = str((namespace or {}).get("__package__"))
        self._imports.update(("." * level + module, package) for module, level in new.imports)
        if not _FIND_ANYTHING.isdisjoint([*names, *(chain.name for chain in new.globals)]):
            self._is_blind = True
        if any(not _is_library_module(chain, namespace) for chain in new.reflects_on):
            self._reflect()
        for obj, unnamed in self._unnamed:
            self._try(self._follow_named, obj, unnamed, names)

    def _reflect(self) -> None:
        if not self.is_reflective:
            self.is_reflective = True
            for obj, unnamed in self._unnamed:
                self._try(self._follow_named, obj, unnamed, unnamed)

    def _enter_function(self, function: types.FunctionType) -> None:
        used = uses(self.link(function, links.PART, "__code__"))
        for fetch, chains in ((links.GLOBAL, used.globals), (links.CELL, used.cells)):
            for chain in chains:
                self._try(self._follow_chain, self.link(function, fetch, chain.name), chain)
        for name in links.defaults(function):
            self._follow(self.link(function, links.DEFAULT, name))

    def _enter_unknown(
        self, code: types.CodeType, namespace: dict[str, Any] | None, owner: type | None
    ) -> None:
        """No link leads to its function, as for a callback or a class that a library had stored."""
        if owner and origins.is_users_class(owner):
            self.add_root(owner, owner.__name__)
        if id(code) in self._functions:
            return
        if namespace is not None and uses(code).globals:
            self.root(namespace, "globals()")
            for chain in uses(code).globals:
                value = self.link(namespace, links.NAMED_ITEM, chain.name)
                self._try(self._follow_chain, value, chain)
            self._drain()

    def _follow_chain(self, value: object, chain: Chain) -> None:
        for key, is_attribute in chain.hops:
            self.on_chains.add(id(value))
            cls, child = type(value), MISSING
            if is_attribute:
                child = self._stored_attribute(value, str(key))
            elif cls is dict:
                child = self.link(value, links.ITEM, key)
            elif cls in (list, tuple) and isinstance(key, int):
                child = self.link(value, links.INDEX, key)
            if child is MISSING:
                break
            value = child
        self.on_chains.add(id(value))
        self._follow(value)

    def _stored_attribute(self, owner: object, name: str) -> Any:
        """MISSING unless it is plain data. A method or a property is given the whole owner."""
        cls = type(owner)
        if anatomy.is_inert(owner) or issubclass(cls, (type, flax_adapter.Variable)):
            return MISSING
        if issubclass(cls, types.ModuleType):
            is_lazy = name not in vars(owner) and "__getattr__" in vars(owner)
            return MISSING if is_lazy else self.link(owner, links.ATTRIBUTE, name)
        if statics.is_node(owner) and self.is_inside(owner):
            return MISSING
        member = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)
        if name in flax_adapter.slot_names(cls):
            return self.link(owner, links.SLOT, name)
        is_plain = not hasattr(type(member), "__set__") and anatomy.has_dict(cls)
        if not is_plain or (origins.hides_its_state(cls) and not statics.is_node(owner)):
            return MISSING
        return self.link(owner, links.ATTRIBUTE, name)

    # Objects

    def _expand(self, value: Any) -> None:
        cls = type(value)
        if cls is types.FunctionType:
            self._expand_function(value)
        elif issubclass(cls, type):
            self._expand_class(value)
        elif issubclass(cls, _BUFFERS):
            self.buffers.add(id(value))
            self._is_blind |= issubclass(cls, np.ndarray) and value.dtype.hasobject
        elif issubclass(cls, types.ModuleType):
            if origins.is_users_code(vars(value)):
                self._follow_attributes(value)
        elif cls is types.MappingProxyType:
            self._follow(self.link(value, links.PROXIED))
        elif cls is types.MethodType:
            self._follow(self.link(value, links.PART, "__func__"))
            self._follow(self.link(value, links.BOUND))
        elif cls in (types.BuiltinFunctionType, types.MethodWrapperType):
            if not isinstance(value.__self__, types.ModuleType):
                self._follow(self.link(value, links.BOUND))
        elif issubclass(cls, weakref.ref):
            self._follow(self.link(value, links.REFERENT))
        elif cls in (operator.attrgetter, operator.methodcaller):
            self._reflect()
        elif cls is contextvars.ContextVar:
            self._follow(self.link(value, links.CONTEXT_VALUE))
        elif statics.is_node(value):
            self._expand_node(value)
        elif not issubclass(cls, flax_adapter.GRAPH_DEFS):
            self._expand_instance(value)

    def _expand_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        if origins.is_users_code(function.__globals__):
            self._functions[id(code)].append(function)
            if vars(function):
                self._follow_attributes(function)
            if id(code) in self.ran:
                self._enter_function(function)
            return
        self._follow_wrapped(function, links.CELL, code.co_freevars)
        self._follow_wrapped(function, links.ATTRIBUTE, list(vars(function)))

    def _follow_wrapped(self, wrapper: object, fetch: Fetch, keys: Iterable[str]) -> None:
        """A library's wrapper matters for the functions and modules that it has been given."""
        for key in keys:
            value = fetch.one(wrapper, key)
            items = value if type(value) in (tuple, list) else (value,)
            if any(statics.is_node(item) or anatomy.is_function_like(item) for item in items):
                self._follow(self.link(wrapper, fetch, key))

    def _expand_class(self, cls: type) -> None:
        is_users = origins.is_users_class(cls)
        if not is_users and not issubclass(cls, flax_adapter.Node):
            return
        # Python calls these without naming them.
        special = (
            [name for name in vars(cls) if name.startswith("__")] if is_users else ["__call__"]
        )
        for name in special:
            if isinstance(vars(cls).get(name), types.FunctionType):
                self._follow(self.link(cls, links.CLASS_ATTRIBUTE, name))
        self._follow_attributes(cls)
        for base in cls.__bases__:
            if base is not object:
                self._follow(self.link(cls, links.BASE, cls.__mro__.index(base)))

    def _expand_node(self, node: object) -> None:
        if self.is_inside(node):
            return
        self._follow(self.link(node, links.TYPE))
        if isinstance(node, flax_adapter.Node):  # a Variable is followed when it is seen to be read
            self.link(node, links.NAMES)
            self._follow_attributes(node)

    def _expand_instance(self, obj: object) -> None:
        cls = type(obj)
        parts = next((names for base, names in _PARTS.items() if issubclass(cls, base)), ())
        for name in parts:
            self._follow(self.link(obj, links.PART, name))
        if issubclass(cls, CONTAINERS):
            self._expand_container(obj)
        if cls in CONTAINERS:
            return
        is_pytree = jax_adapter.is_pytree_node(obj)
        is_data = is_pytree or dataclasses.is_dataclass(cls)
        if cls is _Memoised and ORIGINS[vars(obj).get("__module__")] is Origin.USER:
            self._is_blind = True  # what it returns can change without any code running
        if origins.hides_its_state(cls) and not (is_data and not callable(obj)):
            self._follow_wrapped(
                obj, links.ATTRIBUTE, list(vars(obj)) if anatomy.has_dict(cls) else ()
            )
            return
        if not parts and anatomy.has_native_state(cls):
            self._is_blind = True
        self._follow(self.link(obj, links.TYPE))
        if anatomy.has_dict(cls):
            self.link(obj, links.NAMES)
        if is_pytree or not all(map(origins.is_users_class, anatomy.behaviour(cls))):
            self._open(obj)
        else:
            self._follow_attributes(obj)

    def _expand_container(self, container: Any) -> None:
        cls, is_state = type(container), id(container) in self.within_nodes
        data = summaries.as_data(container) if cls in (tuple, frozenset) or not is_state else None
        if data and not is_state:
            self.link(container, links.NO_MODULE)
            for users in filter(origins.is_users_class, data.classes):
                self.root(users, users.__name__)
                self._follow(users)
            return
        if data and data.is_fixed:
            self.fixed.add(id(container))
            return
        if set(map(type, summaries.items(container))) <= anatomy.INERT_TYPES:
            self.link(container, links.ATOMS)
            return
        self.link(container, links.OUTLINE)
        members, is_dict = summaries.members(container), issubclass(cls, dict)
        is_sequence = issubclass(cls, summaries.SEQUENCES)
        for at, member in enumerate(members):
            if is_sequence:
                self._follow(self.link(container, links.INDEX, at))
            if is_dict:
                self._follow(self.link(container, links.ITEM, member))
            if not (is_sequence or anatomy.is_inert(member)):
                self._follow(self.link(container, links.MEMBER, member))

    # Attributes

    def _follow_attributes(self, obj: object) -> None:
        unnamed = set(anatomy.attribute_names(obj))
        self._unnamed.append((obj, unnamed))
        self._follow_named(obj, unnamed, unnamed if self.is_reflective else self.used.names)

    def _follow_named(self, obj: object, unnamed: set[str], names: set[str]) -> None:
        is_users = not isinstance(obj, type) or origins.is_users_class(obj)
        for name in sorted(unnamed & names, key=str):
            # Reflection is after data, not after Python's or a library's own names.
            if name in self.used.names or (is_users and not str(name).startswith("__")):
                unnamed.discard(name)
                self._follow(self.link(obj, anatomy.attribute_fetch(obj, name), name))

    def _open(self, obj: object) -> None:
        self._follow(obj)
        for name in anatomy.attribute_names(obj):
            self._follow(self.link(obj, anatomy.attribute_fetch(obj, name), name))


def _is_library_module(chain: Chain | None, namespace: dict[str, Any] | None) -> bool:
    value = namespace.get(chain.name) if chain and namespace else None
    for hop in chain.hops if chain else ():
        value = vars(value).get(str(hop.key)) if type(value) is types.ModuleType else None
    return type(value) is types.ModuleType and ORIGINS[value.__name__] is not Origin.USER

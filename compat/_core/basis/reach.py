"""What the code that has run can have read, as links from a few roots.

A chain such as `config.model.width` is followed exactly. Whatever it ends at may then be passed
anywhere, so all of that is followed: a container's items, and an object's attributes as far as
any code that ran has named them.
"""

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
from compat._core.basis.bytecode import COLLECTING, Chain, Uses, uses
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
_IMPURE_BUILTINS = frozenset({"eval", "exec", "globals", "input", "open", "__import__"})
_IMPURE_FUNCTIONS = frozenset(map(id, (np.load, np.loadtxt, np.fromfile, importlib.import_module)))
_FILE_READS = frozenset({"read_bytes", "read_text"})
_COLLECTORS = (list, dict, set, deque)
_Memoised = type(functools.cache(len))

_SUPPOSED_FUNCTIONS = 100
_BUDGET = 5_000
"""How many items of containers are followed, other than modules: a closure may hold a data set."""


class Reach(LinkGraph):
    def __init__(
        self, is_inside: Callable[[Any], bool], on_mutable: Callable[[object], None], is_exact: bool
    ) -> None:
        """Without `is_exact`, what is costly to follow and cannot be a module is left out."""
        super().__init__(on_mutable)
        self.is_inside, self.is_exact = is_inside, is_exact
        self.ran: dict[int, tuple[types.CodeType, type | None]] = {}
        """Each of the user's functions that ran, with the class of its first argument."""
        self.used = Uses()
        """The names in all the code that ran."""
        self.whole: set[int] = set()
        """The objects that may have been passed on."""
        self.on_chains: set[int] = set()
        self.doubt: str | None = None
        """What the code may have read that no link covers."""
        self._functions: dict[int, list[types.FunctionType]] = defaultdict(list)
        self._covered: set[int] = set()
        self._opened: set[int] = set()
        self._unnamed: list[tuple[Any, set[str]]] = []
        """Objects with the attributes that no code has named yet."""
        self._imports: set[tuple[str, str]] = set()
        self.is_reflective = False
        """Whether the code may read attributes that it does not name."""
        self._pending: deque[Any] = deque()
        self._budget = _BUDGET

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
        if id(node) not in self.objects:
            self.root(node, f"<a {type(node).__name__}>")
            self._doubt(node)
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
        while not (self.nodes or self.doubt) and len(self.ran) < _SUPPOSED_FUNCTIONS:
            self.finish()
            waiting = [group[0] for key, group in self._functions.items() if key not in self.ran]
            if not waiting:
                return not (self.nodes or self.doubt)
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
            for attribute in self.used.names:  # as in `import numpy`, then `numpy.random`
                if origins.is_impure(f"{name}.{attribute}"):
                    self.doubt = self.doubt or name
            for module in (name, name.partition(".")[0]):
                if module in sys.modules:
                    self.add_root(sys.modules[module], module)

    # Links

    def _follow(self, value: object) -> None:
        """All of the value may be read."""
        if id(value) not in self.whole and not anatomy.is_inert(value):
            self.whole.add(id(value))
            self._pending.append(value)

    def _drain(self) -> None:
        while self._pending:
            value = self._pending.popleft()
            try:
                self._expand(value)
            except Exception:  # a proxy or a metaclass can raise at any look, used or not
                self._doubt(value)

    def _doubt(self, value: object) -> None:
        self.doubt = self.doubt or str(self.routes[id(value)])

    # Code

    def _learn(self, new: Uses, name: str, namespace: dict[str, Any] | None) -> None:
        used = self.used
        names = (new.names | new.collectors | {name}) - used.names
        used.names |= new.names | {name}
        used.collectors |= new.collectors
        used.others_names |= new.others_names
        package = str((namespace or {}).get("__package__"))
        self._imports.update(("." * level + module, package) for module, level in new.imports)
        if any(not _is_library_module(chain, namespace) for chain in new.reflects_on):
            self.is_reflective = True
        if not _FILE_READS.isdisjoint(new.names):
            self.doubt = self.doubt or name
        self._follow_newly_named(names)

    def _follow_newly_named(self, names: set[str]) -> None:
        for obj, unnamed in self._unnamed:
            try:
                self._follow_named(obj, unnamed, unnamed if self.is_reflective else names)
            except Exception:  # see `_drain`
                self._doubt(obj)

    def _enter_function(self, function: types.FunctionType) -> None:
        used = uses(self.link(function, links.PART, "__code__"))
        for fetch, chains in ((links.GLOBAL, used.globals), (links.CELL, used.cells)):
            for chain in chains:
                self._follow_chain(self.link(function, fetch, chain.name), chain)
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
        if namespace is None or set(code.co_freevars) - {"__class__"}:
            self.doubt = self.doubt or code.co_name
        if namespace is not None and uses(code).globals:
            self.root(namespace, "globals()")
            for chain in uses(code).globals:
                self._follow_chain(self.link(namespace, links.NAMED_ITEM, chain.name), chain)
            self._drain()

    def _follow_chain(self, value: object, chain: Chain) -> None:
        try:
            self._follow_hops(value, chain)
        except Exception:  # see `_drain`
            self.doubt = self.doubt or chain.name

    def _follow_hops(self, value: object, chain: Chain) -> None:
        if value is MISSING and chain.name in _IMPURE_BUILTINS:
            self.doubt = self.doubt or chain.name
        for key, is_attribute in chain.hops:
            self.on_chains.add(id(value))
            cls, child = type(value), MISSING
            if is_attribute and cls in _COLLECTORS and key in COLLECTING:
                return
            if is_attribute:
                child = self._stored_attribute(value, str(key))
            elif cls is dict:
                child = self.link(value, links.ITEM, key)
            elif cls in (list, tuple) and isinstance(key, int):
                child = self.link(value, links.INDEX, key)
            if child is MISSING:
                self._follow(value)
                return
            value = child
        self.on_chains.add(id(value))
        if chain.is_read:
            self._follow(value)

    def _stored_attribute(self, owner: object, name: str) -> Any:
        """MISSING unless it is plain data. A method or a property is given the whole owner."""
        cls = type(owner)
        if anatomy.is_inert(owner) or issubclass(cls, (type, flax_adapter.Variable)):
            return MISSING
        if issubclass(cls, types.ModuleType):
            self._check_purity(owner, vars(owner).get("__name__"))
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
        elif issubclass(cls, np.ndarray):
            if value.dtype.hasobject:
                self._doubt(value)
            elif self.is_exact:
                self.link(value, links.BYTES)
        elif issubclass(cls, types.ModuleType):
            self._check_purity(value, name := vars(value).get("__name__"))
            if ORIGINS[name] is Origin.USER:
                self._follow_attributes(value)
        elif cls is types.MethodType:
            self._follow(self.link(value, links.PART, "__func__"))
            self._follow(self.link(value, links.BOUND))
        elif cls in (types.BuiltinFunctionType, types.MethodWrapperType):
            self._check_purity(value, getattr(value, "__module__", None))
            if not isinstance(value.__self__, types.ModuleType):
                self._follow(self.link(value, links.BOUND))
        elif issubclass(cls, weakref.ref):
            self._follow(self.link(value, links.REFERENT))
        elif cls in (operator.attrgetter, operator.methodcaller):
            self.is_reflective = True
            self._follow_newly_named(set())
        elif cls is contextvars.ContextVar:
            self._follow(self.link(value, links.CONTEXT_VALUE))
        elif statics.is_node(value):
            self._expand_node(value)
        elif self.is_exact or not issubclass(cls, flax_adapter.GRAPH_DEFS):
            self._expand_instance(value)

    def _check_purity(self, value: object, module: object) -> None:
        if origins.is_impure(module) or id(value) in _IMPURE_FUNCTIONS:
            self._doubt(value)

    def _expand_function(self, function: types.FunctionType) -> None:
        module, code = function.__globals__.get("__name__"), function.__code__
        self._check_purity(function, module)
        if ORIGINS[module] is Origin.USER:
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
            items = value if type(value) in (tuple, list) and len(value) < 100 else (value,)
            if any(statics.is_node(item) or anatomy.is_function_like(item) for item in items):
                self._follow(self.link(wrapper, fetch, key))

    def _expand_class(self, cls: type) -> None:
        self._check_purity(cls, cls.__module__)
        is_users = origins.is_users_class(cls)
        if not is_users and not issubclass(cls, flax_adapter.Node):
            return
        if is_users:
            self.link(cls, links.ATTRIBUTE_COUNT)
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
            self.link(node, links.ATTRIBUTE_COUNT)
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
            self._doubt(obj)  # what it returns can change without any code running
        if origins.hides_its_state(cls) and not (is_data and not callable(obj)):
            self._check_purity(obj, cls.__module__)
            self._follow_wrapped(
                obj, links.ATTRIBUTE, list(vars(obj)) if anatomy.has_dict(cls) else ()
            )
            return
        if not parts and anatomy.has_native_state(cls):
            self._doubt(obj)
        self._follow(self.link(obj, links.TYPE))
        if anatomy.has_dict(cls):
            self.link(obj, links.ATTRIBUTE_COUNT)
        if is_pytree or not all(map(origins.is_users_class, anatomy.behaviour(cls))):
            self._open(obj)
        else:
            self._follow_attributes(obj)

    def _expand_container(self, container: Any) -> None:
        members = summaries.members(container)
        is_dict = issubclass(type(container), dict)
        items = [*members, *dict.values(container)] if is_dict else members
        classes = set(map(type, items))
        is_sampled = len(members) > summaries.MANY_ITEMS and not self.is_exact
        if classes <= anatomy.INERT_TYPES:
            self.link(container, links.SOME_ITEMS if is_sampled else links.ATOMS)
            return
        if not any(issubclass(cls, (flax_adapter.Node, flax_adapter.Variable)) for cls in classes):
            if len(members) > self._budget:
                self._doubt(container)
                return
            self._budget -= len(members)
        self.link(container, links.SOME_ITEMS if is_sampled else links.OUTLINE)
        skipped = anatomy.INERT_TYPES if is_sampled else ()
        is_sequence = issubclass(type(container), summaries.SEQUENCES)
        for at, member in enumerate(members):
            if is_sequence and type(member) not in skipped:
                self._follow(self.link(container, links.INDEX, at))
            if is_dict and type(dict.get(container, member)) not in skipped:
                self._follow(self.link(container, links.ITEM, member))
            if not (is_sequence or anatomy.is_inert(member)):
                self._follow(self.link(container, links.MEMBER, member))

    # Attributes

    def _follow_attributes(self, obj: object) -> None:
        unnamed = set(anatomy.attribute_names(obj))
        self._unnamed.append((obj, unnamed))
        names = unnamed if self.is_reflective else self.used.names | self.used.collectors
        self._follow_named(obj, unnamed, names)

    def _follow_named(self, obj: object, unnamed: set[str], names: set[str]) -> None:
        is_users = not isinstance(obj, type) or origins.is_users_class(obj)
        for name in sorted(unnamed & names, key=str):
            is_named = name in self.used.names
            is_dunder = str(name).startswith("__")
            if not is_named and name not in self.used.collectors and (is_dunder or not is_users):
                continue  # reflection is after data, not after Python's or a library's own names
            value = self.link(obj, anatomy.attribute_fetch(obj, name), name)
            is_collector = name in self.used.collectors and type(value) in _COLLECTORS
            if is_named or not is_collector:
                unnamed.discard(name)
                self._follow(value)

    def _open(self, obj: object) -> None:
        if id(obj) not in self._opened:
            self._opened.add(id(obj))
            self._follow(obj)
            for name in anatomy.attribute_names(obj):
                self._follow(self.link(obj, anatomy.attribute_fetch(obj, name), name))


def _is_library_module(chain: Chain | None, namespace: dict[str, Any] | None) -> bool:
    value = namespace.get(chain.name) if chain and namespace else None
    for hop in chain.hops if chain else ():
        value = vars(value).get(str(hop.key)) if type(value) is types.ModuleType else None
    return type(value) is types.ModuleType and ORIGINS[value.__name__] is not Origin.USER

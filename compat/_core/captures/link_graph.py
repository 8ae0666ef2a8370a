"""Objects and the links between them, as they were when first looked at."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

from compat._core.captures.links import Fetch, Link, Route
from compat_engine.adapters import flax as flax_adapter
from compat_engine.objects import statics

_MUTABLE = flax_adapter.Node, list, dict, set, deque


class LinkGraph:
    """Objects go by their `id`."""

    def __init__(self, on_mutable: Callable[[object], None]) -> None:
        """`on_mutable` is called with each module, container and record as it is first reached."""
        self._on_mutable = on_mutable
        self.objects: dict[int, object] = {}
        self.routes: dict[int, Route] = {}
        self.roots: list[int] = []
        self.nodes: list[int] = []
        self.within_nodes: set[int] = set()
        """The modules and Variables, and the values that are part of one."""
        self.links: dict[tuple[int, Fetch, object], Link] = {}
        """In the order in which they were found, so an owner's first link comes before its own."""

    def _register(self, value: object, route: Route) -> None:
        self.objects[id(value)], self.routes[id(value)] = value, route
        cls = type(value)
        try:
            if cls in statics.ATOMS:
                return
            if statics.is_node(value):
                self.nodes.append(id(value))
                self.within_nodes.add(id(value))
            if issubclass(cls, _MUTABLE) or statics.is_record(cls):
                self._on_mutable(value)
        except Exception:  # a metaclass can raise at any look
            pass

    def root(self, value: object, name: str) -> None:
        if id(value) not in self.objects:
            self.roots.append(id(value))
            self._register(value, Route(None, "{key}", name))

    def link(self, owner: object, fetch: Fetch, key: object = None) -> Any:
        """The value as it was when it was first asked for."""
        identity = id(owner), fetch, key
        if (link := self.links.get(identity)) is None:
            value = fetch.one(owner, key)
            route = Route(self.routes[id(owner)], fetch.label, key)
            if fetch.snapshot:
                value = fetch.snapshot(value)
            elif not fetch.is_summary and id(value) not in self.objects:
                self._register(value, route)
            link = self.links[identity] = Link(id(owner), fetch, key, value, route)
        if fetch.is_content and not fetch.is_summary and id(owner) in self.within_nodes:
            self.within_nodes.add(id(link.value))
        return link.value

    def below(self, starts: Iterable[int], through: Callable[[Link], bool] = bool) -> set[int]:
        """These objects, and all that the accepted links lead to from them."""
        stack = list(starts)
        found, children = set(stack), defaultdict(list)
        for link in self.links.values() if stack else ():
            if not link.fetch.is_summary and through(link):
                children[link.owner].append(id(link.value))
        while stack:
            new = set(children[stack.pop()]) - found
            found |= new
            stack += new
        return found

    def leading_to(self, targets: Iterable[int]) -> list[Link]:
        """Every link on a way from a root to one of these objects."""
        stack, found = list(set(targets)), []
        incoming = defaultdict(list)
        for link in self.links.values() if stack else ():
            if not link.fetch.is_summary:
                incoming[id(link.value)].append(link)
        while stack:
            new = incoming.pop(stack.pop(), [])
            found += new
            stack += (link.owner for link in new)
        return found

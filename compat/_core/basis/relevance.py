"""Which links a kept trace rests on.

What was read of a module must stay as it was, and so must the way to it. All other captured values
are constants, as in JAX, but none of them may give way to a module.
"""

import types
from collections import Counter
from collections.abc import Iterator
from typing import Any

from compat._core.basis import links
from compat._core.basis.links import Link
from compat._core.basis.origins import hides_its_state, is_users_class, is_users_code
from compat._core.basis.reach import Reach
from compat._core.basis.recording import Recording
from compat._core.basis.summaries import CONTAINERS
from compat_engine.objects import statics

_PLACES = (
    *(links.GLOBAL, links.NAMED_ITEM, links.CELL, links.DEFAULT, links.CONTEXT_VALUE),
    *(links.ATTRIBUTE, links.SLOT, links.CLASS_ATTRIBUTE, links.ITEM, links.INDEX),
    *(links.NAMES, links.OUTLINE, links.NO_MODULE),
)


def read_of_modules(recording: Recording) -> list[Link]:
    """Nothing is called for `layer.width`, so of a module that was not heard the name has to do."""
    reach, nodes = recording.reach, set(recording.reach.nodes)

    def is_read(link: Link) -> bool:
        if link.owner in recording.used or link.owner not in nodes:
            return link.fetch.is_content
        is_named = reach.is_reflective or link.key in reach.names.of_others
        return link.fetch is links.ATTRIBUTE and is_named and id(link.value) not in nodes

    parts = reach.below(nodes, is_read)
    for buffer in parts & reach.buffers:
        reach.link(reach.objects[buffer], links.BYTES)
    return [link for link in reach.links.values() if link.owner in parts and is_read(link)]


def exact(recording: Recording, read: list[Link]) -> list[Link]:
    """A module that was not heard may give way to one that looks the same, unless it is shared."""
    reach, owners, ids = recording.reach, {link.owner for link in read}, set(map(id, read))
    glanced = reach.below(set(reach.nodes).difference(recording.used), lambda k: id(k) in ids)
    routes = Counter(id(link.value) for link in reach.leading_to(owners))
    shared = (key for key, count in routes.items() if count > 1 and key in glanced)
    ways = reach.leading_to([*recording.used, *(owners - glanced), *shared])
    passed = owners | set(reach.nodes)
    ends = (k for k in read if k.owner not in glanced or id(k.value) not in passed)
    # A container that was gone through for its modules must not gain or lose any.
    holders = (link.owner for link in reach.leading_to(reach.nodes))
    outlines = (reach.links.get((holder, links.OUTLINE, None)) for holder in holders)
    return [*ends, *ways, *filter(None, outlines)]


def vacancies(reach: Reach) -> Iterator[Link]:
    """Each place that the code may have read, and in which the user can put something else."""
    held, nodes = set[int](), set(reach.nodes)
    for link in reach.links.values():
        cls, is_open = type(link.value), link.owner in held or link.fetch is links.NAMED_ITEM
        is_open = is_open or (link.owner not in nodes and _is_users(reach.objects[link.owner]))
        if link.fetch in _PLACES and (is_open or id(link.value) in nodes) and not _is_code(link):
            yield link
            if issubclass(cls, CONTAINERS) or statics.is_record(cls):
                held.add(id(link.value))


def _is_users(owner: Any) -> bool:
    """A container or a record counts only where such an owner holds it."""
    cls = type(owner)
    if cls is types.FunctionType or issubclass(cls, types.ModuleType):
        return is_users_code(owner.__globals__ if cls is types.FunctionType else vars(owner))
    if issubclass(cls, type):
        return is_users_class(owner)
    is_record = statics.is_record(cls) and not statics.is_unique(cls)
    return not (is_record or issubclass(cls, CONTAINERS) or hides_its_state(cls))


def _is_code(link: Link) -> bool:
    """An import, a class, a method or a builtin."""
    if link.fetch is links.CLASS_ATTRIBUTE:
        return hasattr(type(link.value), "__get__") or str(link.key).startswith("__")
    is_builtin = link.value is links.MISSING and link.fetch in (links.GLOBAL, links.NAMED_ITEM)
    return is_builtin or issubclass(type(link.value), (type, types.ModuleType))

"""Which links a kept trace rests on.

What was read of a module must stay as it was, and so must the way to it. All other captured values
are constants, as in JAX, but none of them may give way to a module.
"""

import types
from collections.abc import Iterator
from typing import Any

from compat._core.basis import links
from compat._core.basis.links import Link
from compat._core.basis.origins import hides_its_state, is_users_class, is_users_code
from compat._core.basis.reach import Reach
from compat._core.basis.recording import Recording
from compat._core.basis.summaries import CONTAINERS, NODES
from compat_engine.objects import statics

_PLACES = (
    *(links.GLOBAL, links.NAMED_ITEM, links.CELL, links.DEFAULT, links.CONTEXT_VALUE),
    *(links.ATTRIBUTE, links.SLOT, links.CLASS_ATTRIBUTE, links.ITEM, links.INDEX),
    *(links.NAMES, links.OUTLINE, links.NO_MODULE),
)


def of_modules(recording: Recording) -> list[Link]:
    reach = recording.reach
    if not reach.nodes:
        return []
    in_use = set(reach.nodes) & {*recording.used, *reach.on_chains}
    read = _contents(reach, in_use)
    ways = reach.leading_to([*in_use, *(link.owner for link in read)])
    # A container that was gone through for its modules must not gain or lose any.
    outlines = (
        reach.links.get((link.owner, links.OUTLINE, None)) for link in reach.leading_to(reach.nodes)
    )
    glanced = _glances(reach, set(reach.nodes) - in_use)
    return [*read, *ways, *glanced, *filter(None, outlines)]


def _contents(reach: Reach, owners: set[int]) -> list[Link]:
    """What was read of these objects, up to the next module or Variable."""
    nodes = set(reach.nodes)
    parts = reach.below(owners, lambda link: link.fetch.is_content and id(link.value) not in nodes)
    for buffer in parts & reach.buffers:
        reach.link(reach.objects[buffer], links.BYTES)
    return [link for link in reach.links.values() if link.owner in parts and link.fetch.is_content]


def _glances(reach: Reach, unused: set[int]) -> list[Link]:
    """Nothing is called for `isinstance(layer, A)` or `layer.width`, so there the name has to do.

    Such a module may give way to another that looks the same.
    """
    own = [link for link in reach.links.values() if link.owner in unused]
    named = [
        link
        for link in own
        if link.fetch is links.ATTRIBUTE and not statics.is_node(link.value)
        if reach.is_reflective or link.key in reach.used.others_names
    ]
    below = _contents(reach, {id(link.value) for link in named})
    on_the_way = {*reach.nodes, *(link.owner for link in below)}
    ends = [k for k in (*named, *below) if k.fetch.is_summary or id(k.value) not in on_the_way]
    return [link for link in own if link.fetch is links.TYPE] + ends


def vacancies(reach: Reach) -> Iterator[Link]:
    """Each place that the code may have read, and in which the user can put something else."""
    held: set[int] = set()
    for link in reach.links.values():
        is_open = link.owner in held or link.fetch is links.NAMED_ITEM
        if link.fetch in _PLACES and (is_open or _is_users(reach.objects[link.owner])):
            if not _is_code(link):
                yield link
            if issubclass(type(link.value), CONTAINERS) or statics.is_record(type(link.value)):
                held.add(id(link.value))


def _is_users(owner: Any) -> bool:
    """A container or a record counts only where such an owner holds it."""
    cls = type(owner)
    if cls is types.FunctionType or issubclass(cls, types.ModuleType):
        return is_users_code(owner.__globals__ if cls is types.FunctionType else vars(owner))
    if issubclass(cls, type):
        return is_users_class(owner)
    is_record = statics.is_record(cls) and not statics.is_unique(cls)
    return not (is_record or issubclass(cls, (*CONTAINERS, *NODES)) or hides_its_state(cls))


def _is_code(link: Link) -> bool:
    """An import, a class, a method or a builtin."""
    if link.fetch is links.CLASS_ATTRIBUTE:
        return hasattr(type(link.value), "__get__") or str(link.key).startswith("__")
    is_builtin = link.value is links.MISSING and link.fetch is links.GLOBAL
    return is_builtin or issubclass(type(link.value), (type, types.ModuleType))

"""Which links concern modules. To `jit`, as to JAX's, all other captured values are constants."""

import contextlib
import types
from typing import NamedTuple

import numpy as np

from compat._core.basis import anatomy, links, summaries
from compat._core.basis.links import Link
from compat._core.basis.origins import is_users_code
from compat._core.basis.reach import Reach
from compat._core.basis.recording import Recording
from compat_engine.objects import statics

_SHORT = 16
_PLACES = (links.GLOBAL, links.CELL, links.ATTRIBUTE, links.SLOT, links.ITEM, links.CLASS_ATTRIBUTE)


class Selection(NamedTuple):
    compared: list[Link]
    passed: list[Link]
    """They lead to the owners of the others, and may lead to other objects next time."""


def of_modules(recording: Recording) -> Selection:
    reach = recording.reach
    if not reach.nodes:
        return Selection([], [])
    in_use = set(reach.nodes) & {*recording.used, *reach.on_chains}
    read = _contents(reach, in_use)
    ways = reach.leading_to([*in_use, *(link.owner for link in read)])
    glanced = _glances(reach, set(reach.nodes) - in_use)
    passed = reach.leading_to(link.owner for link in glanced)
    # A container that was gone through for its modules must not gain or lose any.
    outlines = (
        reach.links.get((link.owner, outline, None))
        for link in (*ways, *passed)
        for outline in (links.OUTLINE, links.SOME_ITEMS)
    )
    compared = {id(link): link for link in (*read, *ways, *glanced, *outlines) if link}
    return Selection(list(compared.values()), passed)


def _contents(reach: Reach, owners: set[int]) -> list[Link]:
    """What was read of these objects, up to the next module or Variable."""
    nodes = set(reach.nodes)
    parts = reach.below(owners, lambda link: link.fetch.is_content and id(link.value) not in nodes)
    for part in map(reach.objects.__getitem__, parts):
        if issubclass(type(part), np.ndarray):
            is_sampled = part.nbytes > summaries.MANY_BYTES and not reach.is_exact
            reach.link(part, links.SOME_BYTES if is_sampled else links.BYTES)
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


def vacancies(recording: Recording, checked: set[int]) -> Selection:
    """Where a module may yet be put: an object in use, a None, a function, a short list or dict."""
    reach, found = recording.reach, []
    with_methods = {id(owner) for _, owner in reach.ran.values()}
    for key, obj in list(reach.objects.items()):
        if key in reach.on_chains or (key in reach.whole and id(type(obj)) in with_methods):
            with contextlib.suppress(Exception):  # it has no `vars`, or is a proxy
                if statics.is_users_instance(obj) and not statics.is_node(obj):
                    reach.link(obj, links.NODE_COUNT)
                    found.append(reach.links[key, links.NODE_COUNT, None])
    for link in list(reach.links.values()):
        if link.fetch in _PLACES and id(link) not in checked and _is_vacant(recording, link):
            probe = links.leading_to_node(link.fetch)
            with contextlib.suppress(Exception):
                if not reach.link(reach.objects[link.owner], probe, link.key):
                    found.append(reach.links[link.owner, probe, link.key])
    return Selection(found, reach.leading_to(link.owner for link in found))


def _is_vacant(recording: Recording, link: Link) -> bool:
    """Only what is cheap to look at on every call."""
    value, cls = link.value, type(link.value)
    if cls is types.FunctionType:
        return _is_users(value) and link.owner == id(recording.function)
    owner = recording.reach.objects[link.owner]
    if link.fetch is links.CELL and cls not in (list, dict) and not _is_users(owner):
        return False  # only the library could rebind it, as with the parts of `optax.chain`
    if cls in (list, tuple, dict) and id(value) in recording.reach.whole and len(value) <= _SHORT:
        items = value.values() if cls is dict else value
        return all(anatomy.is_inert(item) or callable(item) for item in items)
    return value is None


def _is_users(function: object) -> bool:
    return is_users_code(getattr(function, "__globals__", {}))

"""Whether a gradient keeps its type and leaves outside legacy mode, given `wrt=`."""

from collections.abc import Iterator, Mapping
from typing import Any

from compat._tools.audit.journal import Observation
from compat._tools.findings.codes import Code
from compat._tools.findings.report import GradFacts
from compat_engine.adapters import flax as flax_adapter
from compat_engine.objects import kinds
from compat_engine.objects.layout import Flat, Layout

nnx = flax_adapter.nnx
UNCHANGED = GradFacts(modules=False)


def of_grad(
    flat: Flat, hidden: int, options: Mapping[str, Any]
) -> tuple[GradFacts, list[Observation]]:
    """For a call in legacy mode without `wrt=`. The first `hidden` roots are not arguments."""
    layout, argnums = flat.layout, options.get("argnums", 0)
    items = list(argnums) if isinstance(argnums, (tuple, list, range)) else [argnums]
    states = [item for item in items if isinstance(item, nnx.DiffState)]
    numbers = [getattr(item, "argnum", item) for item in items]
    roots = layout.roots[hidden:]
    slots = [roots[number] for number in numbers if -len(roots) <= number < len(roots)]
    nodes = [index for slot in slots for index in layout.outermost_nodes(slot)]
    if not nodes and not states:
        return UNCHANGED, []
    if states:
        wrt = states[0].filter
        # A DiffState's paths start at each module, and those of `wrt=` at the argument.
        has_same_paths = nodes == slots or isinstance(wrt, type)
        is_equivalent = has_same_paths and [s.filter for s in states] == [wrt] * len(items)
        fix = f"replace the DiffState by its argnum and wrt={getattr(wrt, '__name__', 'FILTER')}"
    else:
        is_equivalent = all(issubclass(cls, nnx.Param) for cls in _bare_variables(flat, slots))
        fix = "pass wrt=nnx.Param"
    if not is_equivalent:
        fix = "no single wrt= gives these gradients: take them one argument at a time"
    paths = tuple(map(layout.name, nodes))
    found = Observation(Code.GRAD_WRT, "tree" if is_equivalent else "legacy", paths, fix)
    facts = GradFacts(modules=bool(nodes), diff_state=bool(states), wrt_is_equivalent=is_equivalent)
    return facts, [found]


def of_vjp(layout: Layout, hidden: int) -> Iterator[Observation]:
    nodes = [index for slot in layout.roots[hidden:] for index in layout.outermost_nodes(slot)]
    if nodes:
        paths = tuple(map(layout.name, nodes))
        yield Observation(Code.GRAD_WRT, "legacy", paths, "pass wrt=nnx.Param")


def _bare_variables(flat: Flat, slots: list[int]) -> Iterator[type]:
    """The types of the Variables and state leaves outside modules, which `wrt=` filters too."""
    pending = list(slots)
    while pending:
        if (index := pending.pop()) < 0:
            continue
        entry = flat.layout.entries[index]
        if entry.kind in kinds.VARIABLES:
            yield entry.cls
        elif flax_adapter.is_state_leaf_class(entry.cls):
            yield flat.objects[index].type
        elif not entry.kind.is_node:
            pending += entry.slots

"""What a narrower mode would refuse in a call's arguments and changes, and why."""

import re
from collections.abc import Iterator, Sequence

from compat._shims.old_optimizer import OldOptimizer
from compat._tools.audit.journal import Observation
from compat._tools.findings.codes import Code
from compat_engine.adapters import flax as flax_adapter, jax_adapter
from compat_engine.changes.changes import Changes, EditedKey
from compat_engine.objects import kinds
from compat_engine.objects.layout import PLAIN, Flat, Layout
from compat_engine.prefixes.specs import Prefix
from tree_mode import no_aliases
from tree_mode.no_structure_updates import replaced_variables, structure_updates

nnx = flax_adapter.nnx


def of_arguments(flat: Flat) -> Iterator[Observation]:
    layout = flat.layout
    yield from _sharing(layout, no_aliases.shared(layout))
    for index, entry in enumerate(layout.entries):
        if entry.kind is kinds.MODULE and not _stays_a_pytree(flat.objects[index]):
            fix = f"derive {entry.cls.__name__} from nnx.Module, without pytree=False"
            yield Observation(Code.NOT_A_PYTREE, "tree", (layout.name(index),), fix)
        elif _is_unsorted_dict_of_modules(layout, index):
            yield Observation(Code.DICT_ORDER, "tree", (layout.name(index),))


def _is_unsorted_dict_of_modules(layout: Layout, index: int) -> bool:
    entry = layout.entries[index]
    if entry.cls is not dict or entry.context & PLAIN or entry.order == entry.keys:
        return False
    return any(layout.entries[node].kind is kinds.MODULE for node in layout.outermost_nodes(index))


def of_changes(changes: Changes) -> Iterator[Observation]:
    before = changes.before
    for index in structure_updates(changes):
        keys = list(changes.edited_keys(index))
        yield from (_edit(changes, key) for key in keys)
        if not keys:
            yield Observation(Code.STATIC_WRITE, "legacy", (before.name(index),))
    for index in replaced_variables(changes):
        yield Observation(Code.REPLACED_ATTRIBUTE, "legacy", (before.name(index),))
    for alias in no_aliases.returned_inputs(changes):
        fix = f"leave `{alias.paths[0]}` out of the result: the caller's object is updated in place"
        is_returned = any(_root(path) == "result" for path in alias.paths)
        if is_returned:  # Otherwise it was stored somewhere, which is an edit.
            yield Observation(Code.RETURNED_INPUT, "legacy", tuple(alias.paths), fix)
        elif not list(structure_updates(changes)):
            yield Observation(Code.REPLACED_ATTRIBUTE, "legacy", tuple(alias.paths))
    yield from _sharing(changes.after, no_aliases.shared_outputs(changes))


def of_prefixes(prefixes: Sequence[Prefix]) -> Iterator[Observation]:
    for prefix in prefixes:
        for rule in prefix.rules:
            if rule.legacy_name and prefix.option != "argnums":  # that one becomes `wrt=`
                message = f"{rule.legacy_name} works in legacy mode only"
                is_rule = prefix.option == "nondiff_argnums"
                fix = "return zeros for that state from the backward rule" if is_rule else ""
                yield Observation(Code.PREFIX_FILTER, "legacy", (prefix.option,), fix, message)


def held_models(layout: Layout) -> Iterator[tuple[int, list[int]]]:
    """Each Flax 0.10 optimizer, with the modules that it holds as its model."""
    for index, entry in enumerate(layout.entries):
        is_flaxs = issubclass(entry.cls, nnx.Optimizer) and not issubclass(entry.cls, OldOptimizer)
        if is_flaxs and "model" in entry.keys:
            yield index, list(layout.outermost_nodes(entry.slots[entry.keys.index("model")]))


def _without_optimizers(
    layout: Layout, found: list[no_aliases.Alias]
) -> Iterator[no_aliases.Alias]:
    """An old optimizer's reference to its model goes away in the migration."""
    held = list(held_models(layout)) if found and not flax_adapter.STATE_HOLDS_VARIABLES else []
    for alias in found:
        through = [f"{layout.name(at)}.model" for at, models in held if alias.index in models]
        paths = [path for path in alias.paths if not any(_is_item(path, n) for n in through)]
        if len(paths) > 1:
            yield alias._replace(paths=paths)


def _is_item(path: str, name: str) -> bool:
    return re.fullmatch(rf"{re.escape(name)}(\[[^]]*\])*", path) is not None


def _root(path: str) -> str:
    return re.split(r"[.\[]", path)[0]


def _sharing(layout: Layout, found: list[no_aliases.Alias]) -> Iterator[Observation]:
    for index, _, paths in _without_optimizers(layout, found):
        first, last = paths[0], paths[-1]
        if issubclass(layout.entries[index].cls, (nnx.Rngs, nnx.RngStream, nnx.RngState)):
            code, fix = Code.SHARED_RNGS, ""
        elif last.startswith((f"{first}.", f"{first}[")):
            code, fix = Code.REFERENCE_CYCLE, f"drop `{last}`, and pass `{first}` at call time"
        elif len(set(map(_root, paths))) == len(paths):
            code, fix = Code.REPEATED_ARGUMENT, f"pass it once, and use `{first}` for `{last}`"
        else:
            code, fix = Code.TIED_WEIGHTS, f"drop `{last}`, and pass `{first}` at call time"
        yield Observation(code, "shared", tuple(paths), fix)


def _edit(changes: Changes, key: EditedKey) -> Observation:
    after = changes.after
    is_new_static = key.new is not None and key.new < 0
    was_none = key.old is not None and key.old < 0 and changes.before.statics[~key.old] is None
    if key.new is not None and key.new >= 0 and _is_sown(after, key.new):
        code = Code.SOWN_VALUE
    elif key.old is not None and key.old < 0 and is_new_static:
        code = Code.STATIC_WRITE
    elif key.verb != "replaced" or was_none:
        code = Code.ADDED_ATTRIBUTE
    else:
        code = Code.REPLACED_ATTRIBUTE
    return Observation(code, "legacy", (key.name,))


def _is_sown(layout: Layout, index: int) -> bool:
    """`sow` takes any type of Variable, and by default collects into a tuple."""
    entry = layout.entries[index]
    if entry.kind not in kinds.VARIABLES:
        return False
    holds_tuple = entry.slots[0] >= 0 and layout.entries[entry.slots[0]].kind is kinds.TUPLE
    return holds_tuple or issubclass(entry.cls, nnx.Intermediate)


def _stays_a_pytree(node: object) -> bool:
    """Whether it is one on the newest Flax. On Flax 0.10 no module is."""
    if flax_adapter.STATE_HOLDS_VARIABLES:
        return jax_adapter.is_pytree_node(node)
    base = next(cls for cls in type(node).__mro__ if cls.__module__.startswith("flax."))
    return base is not flax_adapter.Node

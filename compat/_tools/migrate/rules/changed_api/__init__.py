"""Rewrite or report the uses of what `flax_changes` lists."""

import re
from collections import defaultdict
from collections.abc import Iterator

import libcst as cst
from libcst.helpers import get_full_name_for_node
from packaging.version import Version

from compat._tools.findings.codes import Code
from compat._tools.migrate.editing.edits import insertion
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.migrate.rules.changed_api.flax_changes import (
    CHANGES,
    FAILS,
    GONE_MODULES,
    Change,
    Exact,
)
from compat._tools.syntax import inference
from compat._tools.syntax.sites import imported_references
from compat._tools.syntax.source import Source

# Only through Flax's modules, which are lower case: `nnx.Variable.mutable` is not `nnx.mutable`.
_IN_NNX = re.compile(r"flax\.(?:experimental\.)?nnx\.(?:[a-z_]+\.)*(\w+)")

_BY_NAME: dict[str, list[Change]] = defaultdict(list)
for _change in CHANGES:
    for _name in _change.names.split():
        _BY_NAME[_name].append(_change)
_MEMBERS = {name.partition(".")[2] for name in _BY_NAME}


def apply(rewrite: Rewrite) -> None:
    source, written_for = rewrite.source, rewrite.written_for.release
    for node, name in (*_flax_names(source), *_members(source)):
        for change in _BY_NAME.get(name, ()):
            is_later = not change.needs_release
            if written_for:
                is_later = written_for < Version(change.release).release
            subject = _subject(source, node, name, change)
            if subject and (is_later or change.is_gone) and not _mend(rewrite, node, name, change):
                _note(rewrite, node, subject, change)
    for statement in source.nodes(cst.ImportFrom):
        _check_import(rewrite, statement)
    for alias in (alias for statement in source.nodes(cst.Import) for alias in statement.names):
        _note_module(rewrite, alias.name, alias.evaluated_name)


def _note(rewrite: Rewrite, node: cst.CSTNode, subject: str, change: Change) -> None:
    problem = f"from Flax {change.release}, {subject} {change.problem}"
    rewrite.note(node, Code.CHANGED_API, problem, change.fix, severity=change.severity)


def _note_module(rewrite: Rewrite, node: cst.CSTNode, module: str) -> None:
    if module in GONE_MODULES:
        release, fix = GONE_MODULES[module]
        problem = f"from Flax {release}, the module {module} is gone"
        rewrite.note(node, Code.CHANGED_API, problem, fix)


def _check_import(rewrite: Rewrite, statement: cst.ImportFrom) -> None:
    """An import fails even if nothing uses the name."""
    if statement.relative or statement.module is None:
        return
    module = get_full_name_for_node(statement.module) or ""
    aliases = () if isinstance(statement.names, cst.ImportStar) else statement.names
    is_public = aliases and all(alias.evaluated_name == "Object" for alias in aliases)
    if module == "flax.nnx.object" and is_public and not rewrite.is_ignored(statement):
        rewrite.replace(statement.module, "flax.nnx")
    else:
        _note_module(rewrite, statement, module)
    for alias in aliases:
        match = _IN_NNX.fullmatch(f"{module}.{alias.evaluated_name}")
        for change in _BY_NAME.get(match[1], ()) if match else ():
            if change.is_gone and not (change.exact and _is_used(rewrite, alias)):
                _note(rewrite, alias.name, alias.evaluated_name, change)


def _is_used(rewrite: Rewrite, alias: cst.ImportAlias) -> bool:
    """Then its uses are rewritten, and the import goes with them."""
    name = alias.evaluated_alias or alias.evaluated_name
    is_taken = rewrite.neighbours.exports_everything(rewrite.path) or (
        name in rewrite.neighbours.imported_from(rewrite.path)
    )
    nodes = imported_references(rewrite.source)
    return not is_taken and any(isinstance(n, cst.Name) and n.value == name for n in nodes)


def _mend(rewrite: Rewrite, node: cst.CSTNode, name: str, change: Change) -> bool:
    source = rewrite.source
    call = inference.call_of(source, node)
    if rewrite.is_ignored(node):
        return False
    if change.exact is Exact.SHIM and len(source.paths(node)) == 1:
        rewrite.move(node, name)
    elif change.exact is Exact.DICT and call:
        rewrite.enclose(call, "dict(", ")")
    elif change.exact is Exact.KEYWORD and call and change.positional:
        unnamed = [argument for argument in call.args if not argument.keyword]
        is_sure = rewrite.written_for.release or change.severity is FAILS
        if not is_sure or len(unnamed) != change.positional.start:
            return False
        rewrite.edits.append(insertion(source.span(unnamed[-1]).start, change.fix.split()[-1]))
    else:
        return False
    return True


def _flax_names(source: Source) -> Iterator[tuple[cst.CSTNode, str]]:
    for node in imported_references(source):
        matches = filter(None, map(_IN_NNX.fullmatch, source.paths(node)))
        yield from ((node, match[1]) for match in matches)


def _members(source: Source) -> Iterator[tuple[cst.CSTNode, str]]:
    """These go by name, so those that the file defines itself are left out."""
    attributes = source.nodes(cst.Attribute)
    own = {function.name.value for function in source.nodes(cst.FunctionDef)} - {"update"}
    own |= {inference.last_name(field.target) or "" for field in source.nodes(cst.AnnAssign)}
    own |= {inference.last_name(to.target) or "" for to in source.nodes(cst.AssignTarget)}
    streams = {  # A stream that was given by name still goes before the sampler.
        argument.keyword.value
        for call in source.nodes(cst.Call)
        if source.nnx_name(call.func) == "Rngs"
        for argument in call.args
        if argument.keyword
    }
    classes = {
        inference.last_name(target): cls
        for call in source.nodes(cst.Call)
        if (target := inference.assigned_target(source, call))
        if (cls := source.nnx_name(call.func))
    }
    for node in attributes:
        if (name := node.attr.value) not in _MEMBERS or name in streams:
            continue
        owner = inference.last_name(node.value)
        is_inherited = owner != "self" or inference.is_subclass(
            source, source.enclosing(node, cst.ClassDef), inference.MODULE_CLASSES - {"Module"}
        )
        is_flaxs = is_inherited or not name.endswith("_init")
        keys = [f"{owner}.{name}", f"{classes.get(owner)}.{name}"]
        keys += [f".{name}"] * (is_flaxs and name not in own and owner not in ("cfg", "config"))
        yield from ((node, k) for k in keys if k in _BY_NAME and not any(source.paths(node)))
    for call in source.nodes(cst.Call) if classes else ():
        yield call.func, f"{classes.get(inference.last_name(call.func))}()"


def _subject(source: Source, node: cst.CSTNode, name: str, change: Change) -> str | None:
    """How to speak of this use, if the change concerns it."""
    call = inference.call_of(source, node)
    arguments = call.args if call else ()
    if change.keywords:
        given = [
            a.keyword.value
            for a in arguments
            if a.keyword and not _is_stock(source, a.value, change)
        ]
        wanted = set(given) - {"rngs"} if change.keywords == "*" else change.keywords.split()
        keyword = next((word for word in given if word in wanted), None)
        return keyword and f"{name.removesuffix('()')}({keyword}=)"
    if change.positional:
        is_bare = not arguments or 0 not in change.positional
        is_hit = call and is_bare and len(inference.positional(arguments)) in change.positional
        return name if is_hit else None
    if change.then:
        use = call and source.parent(call)
        is_read = isinstance(use, cst.Attribute) and use.attr.value in change.then.split()
        return name if is_read else None
    is_type = source.enclosing(node, cst.Annotation) is not None
    return name if change.is_gone or not is_type else None


def _is_stock(source: Source, value: cst.BaseExpression, change: Change) -> bool:
    """An option spelled out at its usual value, which no change concerns."""
    if change.keywords in ("*", "precision"):
        return inference.last_name(value) == "None"
    is_library = any(path.startswith(("jax.lax.", "flax.")) for path in source.paths(value))
    return is_library or inference.last_name(value) in ("None", "True", "float32")

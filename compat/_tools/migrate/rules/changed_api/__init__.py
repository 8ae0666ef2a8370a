"""Rewrite or report the uses of what `flax_changes` lists."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator

from packaging.version import Version

from compat._tools.findings.codes import Code
from compat._tools.migrate.editing.arguments import name_argument
from compat._tools.migrate.editing.edits import Edit
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.migrate.rules.changed_api.flax_changes import (
    CHANGES,
    FAILS,
    GONE_MODULES,
    Change,
    Exact,
)
from compat._tools.syntax import inference
from compat._tools.syntax.arguments import Arguments
from compat._tools.syntax.inference import MODULE_CLASSES, last_name
from compat._tools.syntax.positions import Span
from compat._tools.syntax.source import Source, remembered
from compat._tools.syntax.tree import Located

# Only through Flax's modules, which are lower case: `nnx.Variable.mutable` is not `nnx.mutable`.
_IN_NNX = re.compile(r"flax\.(?:experimental\.)?nnx\.(?:[a-z_]+\.)*(\w+)")

_BY_NAME: dict[str, list[Change]] = defaultdict(list)
for _change in CHANGES:
    for _name in _change.names.split():
        _BY_NAME[_name].append(_change)
_MEMBERS = sorted({name.partition(".")[2] for name in _BY_NAME})


def apply(rewrite: Rewrite) -> None:
    source, written_for = rewrite.source, rewrite.written_for.release
    for node, name in (*_flax_names(source), *_members(source)):
        for change in _BY_NAME.get(name, ()):
            is_later = not change.needs_release
            if written_for:
                is_later = written_for < Version(change.release).release
            if (is_later or change.is_gone) and (subject := _subject(source, node, name, change)):
                _note(rewrite, node, subject, change, is_mended=_mend(rewrite, node, name, change))
    for statement in source.nodes(ast.ImportFrom):
        _check_import(rewrite, statement)
    for alias in (alias for statement in source.nodes(ast.Import) for alias in statement.names):
        _note_module(rewrite, alias, alias.name)


def _note(
    rewrite: Rewrite, node: Located, subject: str, change: Change, *, is_mended: bool = False
) -> None:
    problem = f"from Flax {change.release}, {subject} {change.problem}"
    rewrite.note(
        node, Code.CHANGED_API, problem, change.fix, severity=change.severity, is_mended=is_mended
    )


def _note_module(rewrite: Rewrite, node: Located, module: str, *, is_mended: bool = False) -> None:
    if module in GONE_MODULES:
        release, fix = GONE_MODULES[module]
        problem = f"from Flax {release}, the module {module} is gone"
        rewrite.note(node, Code.CHANGED_API, problem, fix, is_mended=is_mended)


def _check_import(rewrite: Rewrite, statement: ast.ImportFrom) -> None:
    """An import fails even if nothing uses the name."""
    source, module = rewrite.source, statement.module
    if statement.level or module is None:
        return
    is_public = all(alias.name == "Object" for alias in statement.names)
    is_mended = module == "flax.nnx.object" and is_public and not rewrite.is_ignored(statement)
    if is_mended:
        start = source.next_token(source.span(statement).start.moved(len("from")))
        end = start.moved(len(module))
        if is_mended := source.between(start, end) == module:
            rewrite.edits.append(Edit(Span(start, end), "flax.nnx"))
    _note_module(rewrite, statement, module, is_mended=is_mended)
    for alias in statement.names:
        match = _IN_NNX.fullmatch(f"{module}.{alias.name}")
        for change in _BY_NAME.get(match[1], ()) if match else ():
            if change.is_gone and not (change.exact and _is_used(rewrite, alias)):
                _note(rewrite, alias, alias.name, change)


def _is_used(rewrite: Rewrite, alias: ast.alias) -> bool:
    """Then its uses are rewritten, and the import goes with them."""
    name = alias.asname or alias.name
    is_taken = rewrite.neighbours.exports_everything(rewrite.path) or (
        name in rewrite.neighbours.imported_from(rewrite.path)
    )
    return not is_taken and any(any(rewrite.source.paths(n)) for n in rewrite.source.names(name))


def _mend(rewrite: Rewrite, node: ast.expr, name: str, change: Change) -> bool:
    source = rewrite.source
    call = inference.call_of(source, node)
    if rewrite.is_ignored(node):
        return False
    if change.exact is Exact.SHIM and len(source.paths(node)) == 1:
        rewrite.move(node, name)
    elif change.exact is Exact.DICT and call:
        rewrite.enclose(call, "dict")
    elif change.exact is Exact.KEYWORD and call and change.positional:
        is_sure = rewrite.written_for.release or change.severity is FAILS
        if not is_sure or len(call.args) != change.positional.start:
            return False
        keyword = change.fix.split()[-1].removesuffix("=")
        rewrite.edits.append(name_argument(source, call.args[-1], keyword))
    else:
        return False
    return True


def _flax_names(source: Source) -> Iterator[tuple[ast.expr, str]]:
    for node in source.api_references:
        matches = filter(None, map(_IN_NNX.fullmatch, source.paths(node)))
        yield from ((node, match[1]) for match in matches)


def _members(source: Source) -> Iterator[tuple[ast.expr, str]]:
    """These go by name, so those that the file defines itself are left out."""
    made = {
        call: cls
        for node in source.api_references
        if (cls := source.nnx_name(node)) and (call := inference.call_of(source, node))
    }
    # A stream that was given by name still goes before the sampler.
    streams = {k.arg for call, cls in made.items() if cls == "Rngs" for k in call.keywords}
    classes = {
        name: cls
        for call, cls in made.items()
        if (name := last_name(inference.assigned_target(source, call)))
    }
    for node in source.attributes(*(name for name in _MEMBERS if name not in streams)):
        name, owner = node.attr, last_name(node.value)
        is_inherited = owner != "self" or inference.is_in_class(
            source, node, MODULE_CLASSES - {"Module"}
        )
        is_flaxs = is_inherited or not name.endswith("_init")
        keys = [f"{owner}.{name}", f"{classes.get(owner or '')}.{name}"]
        if is_flaxs and name not in _own_names(source) and owner not in ("cfg", "config"):
            keys.append(f".{name}")
        yield from ((node, k) for k in keys if k in _BY_NAME and not any(source.paths(node)))
    for call in source.unordered(ast.Call) if classes else ():
        if cls := classes.get(last_name(call.func) or ""):
            yield call.func, f"{cls}()"


@remembered
def _own_names(source: Source) -> set[str | None]:
    targets = [field.target for field in source.unordered(ast.AnnAssign)]
    assigned = (target for assign in source.unordered(ast.Assign) for target in assign.targets)
    return {*inference.function_names(source) - {"update"}, *map(last_name, (*targets, *assigned))}


def _subject(source: Source, node: ast.expr, name: str, change: Change) -> str | None:
    """How to speak of this use, if the change concerns it."""
    call = inference.call_of(source, node)
    arguments = Arguments.of(call)
    if change.keywords:
        given = [
            word for word, value in arguments.named.items() if not _is_stock(source, value, change)
        ]
        wanted = set(given) - {"rngs"} if change.keywords == "*" else change.keywords.split()
        keyword = next((word for word in given if word in wanted), None)
        return keyword and f"{name.removesuffix('()')}({keyword}=)"
    if change.positional:
        is_bare = not arguments.values or 0 not in change.positional
        is_hit = call and is_bare and len(arguments.positional) in change.positional
        return name if is_hit else None
    if change.then:
        use = call and source.parent(call)
        return name if isinstance(use, ast.Attribute) and use.attr in change.then.split() else None
    return name if change.is_gone or not inference.is_annotation(source, node) else None


def _is_stock(source: Source, value: ast.expr, change: Change) -> bool:
    """An option spelled out at its usual value, which no change concerns."""
    if inference.is_constant(value, None) or change.keywords in ("*", "precision"):
        return inference.is_constant(value, None)
    is_library = any(path.startswith(("jax.lax.", "flax.")) for path in source.paths(value))
    return is_library or inference.is_constant(value, True) or last_name(value) == "float32"

"""`StateAxes` and `StateSharding` become `compat.prefix`, which needs the argument itself.

Where that is not at hand yet, the transform is applied later: in a wrapper, or just once before
its first call if it compiles.
"""

import ast
import functools
from collections.abc import Iterator
from typing import NamedTuple

from compat._tools.findings.codes import Code
from compat._tools.migrate.editing.edits import Edit
from compat._tools.syntax import inference
from compat._tools.syntax.arguments import Arguments, parameters
from compat._tools.syntax.positions import Position, Span
from compat._tools.syntax.sites import SourceSite
from compat._tools.upgrade.code import calls, names, statements
from compat._tools.upgrade.code.calls import Call
from compat._tools.upgrade.code.editor import Editor, bracketed
from compat._tools.upgrade.code.project import Declined, Mark, Project
from compat._tools.upgrade.code.wrapper import with_wrapper
from compat._tools.upgrade.conversions.proposal import Proposal, sites_with

_CLASSES = ("StateAxes", "StateSharding")
_COMPILING = ("jit", "pmap", "shard_map")
_SHARED_FOR_GOOD = (Code.TIED_WEIGHTS, Code.REPEATED_ARGUMENT, Code.REFERENCE_CYCLE)


class _Filter(NamedTuple):
    node: ast.Call
    option: str
    position: int | None
    """In the option's tuple. None if it is the whole option."""

    @property
    def mapping(self) -> ast.expr:
        return Arguments.of(self.node).values[0]


def propose(project: Project) -> Iterator[Proposal]:
    shared = {mark for mark, _, _ in sites_with(project, *_SHARED_FOR_GOOD)}
    for mark, _, _ in sites_with(project, Code.PREFIX_FILTER):
        apply = functools.partial(_convert, mark, ", graph=True" * (mark in shared))
        yield Proposal(mark, Code.PREFIX_FILTER, "the filters are a `compat.prefix`", apply)


def _convert(mark: Mark, pin: str, project: Project) -> Project:
    project = _with_inline_filters(project, mark)
    site = _site(project, mark)
    filters = list(_filters(project, site))
    if not filters:
        raise Declined("the filter is not written in the transform's options")
    try:
        return _in_place(project, mark, filters, pin)
    except Declined:
        if site.name not in _COMPILING:
            project = with_wrapper(project, mark, is_outermost=True)
        return _applied_later(project, mark, pin)


def _site(project: Project, mark: Mark) -> SourceSite:
    calls.applied_at(project, mark)
    site = project.site_at(mark)
    assert site is not None
    return site


def _is_filter(project: Project, node: ast.AST | None) -> bool:
    if not isinstance(node, ast.Call) or len(Arguments.of(node).values) != 1:
        return False
    return project.source_of(node).api_member(node.func) in _CLASSES


def _with_inline_filters(project: Project, mark: Mark) -> Project:
    """A filter with a name becomes its plain mapping, and each use makes the filter of that."""
    editor, options = Editor(project), _site(project, mark).arguments.named.values()
    parts = (part for option in options for part in ast.walk(option))
    for made in dict.fromkeys(names.value_of(project, part) for part in parts):
        if isinstance(made, ast.Call) and _is_filter(project, made):
            source = editor.source(made)
            target = inference.assigned_target(source, made)
            if not isinstance(target, ast.Name | ast.Attribute):
                continue
            cls = source.api_member(made.func)
            editor.unwrap(made, Arguments.of(made).values[0])
            editor.drop(made.func)
            for use in names.uses_of(project, target):
                editor.surround(use, f"{editor.spell('compat', cls, use)}(", ")")
    return editor.done()


def _filters(project: Project, site: SourceSite) -> Iterator[_Filter]:
    for name, option in site.arguments.named.items():
        for at, entry in enumerate(option.elts if isinstance(option, ast.Tuple) else [option]):
            is_known = name.startswith("in_") or (site.name == "vmap" and entry is option)
            if is_known and isinstance(entry, ast.Call) and _is_filter(project, entry):
                yield _Filter(entry, name, None if entry is option else at)
            elif any(_is_filter(project, part) for part in ast.walk(entry)):
                raise Declined(f"`{name}` has a filter that is not for one whole argument")


def _callers(project: Project, mark: Mark) -> list[Call]:
    site = _site(project, mark)
    found = calls.calls_of(project, calls.function_at(project, mark))
    found = [call for call in found if site.node in (it.reference for it in call.through)]
    if not found or any(call.is_partial for call in found):
        raise Declined("its calls are not in sight")
    return found


def _argument(callers: list[Call], wanted: _Filter, at: ast.AST, project: Project) -> str:
    """What all the callers pass, if it is known by the time of the statement `at`."""
    source, positional = project.source_of(at), parameters(callers[0].function)
    index = wanted.position or 0
    if index >= len(positional) or (wanted.position is None and len(positional) > 1):
        raise Declined("the filter is not for one named parameter")
    given = [call.argument(positional[index].arg) for call in callers]
    scope, statement = source.scopes.scope(at), source.statement(at)
    for call, argument in zip(callers, given, strict=True):
        is_here = call.node in source and source.is_within(call.node, scope)
        if argument and is_here and statements.is_stable(argument):
            symbol = inference.bound_once(source, statements.root_of(argument))
            is_bound = symbol and symbol is source.scopes.look_up(symbol.name, scope)
            if symbol and is_bound and statements.is_same(argument, given[0]):
                is_outside = symbol.scope is not scope and scope is source.scopes.scope(call.node)
                if is_outside or symbol.bindings[0].since <= (
                    statement.lineno,
                    statement.col_offset,
                ):
                    continue
        raise Declined("its calls do not pass one module that is made beforehand")
    assert given[0] is not None
    return ast.unparse(given[0])


def _in_place(project: Project, mark: Mark, filters: list[_Filter], pin: str) -> Project:
    editor, callers = Editor(project), _callers(project, mark)
    for it in filters:
        if it.option == "out_axes":
            raise Declined("the result is not known yet")
        node, prefix = (
            _argument(callers, it, it.node, project),
            editor.spell("compat", "prefix", it.node),
        )
        opening, closing = ("(", ",)") if it.position is None else ("", "")
        editor.unwrap(it.node, it.mapping, f"{opening}{prefix}({node}, ", f"{pin}){closing}")
        editor.drop(it.node.func)
    return editor.done()


def _applied_later(project: Project, mark: Mark, pin: str) -> Project:
    editor, site, callers = Editor(project), _site(project, mark), _callers(project, mark)
    source, first = editor.source(site.node), callers[0]
    if site.call is None or any(c.through[-1].reference is not site.node for c in callers):
        raise Declined("another transform is applied to it")
    if not first.through[-1].has_plain_options or source.comments_within(site.call):
        raise Declined("its options cannot move")
    if not all(statements.is_stable(call.node.func) for call in callers):
        raise Declined("it is called on the result of another call")
    filters = list(_filters(project, site))
    statement = _place_for(project, site, callers, filters)
    function = _take_off(editor, site, first)
    transform, prefix = editor.text(site.node), editor.spell("compat", "prefix", site.node)
    lines: list[str] = []
    prefixes: dict[ast.Call, str] = {}
    for it in filters:
        editor.drop(it.node.func)
        if it.option == "out_axes":
            node, wish = editor.new_name(statement, "shapes"), "out_axes"
            lines.append(f"{node} = {_abstract_result(editor, site, function, first, prefixes)}")
        else:
            node, wish = _argument(callers, it, statement, project), it.option.removeprefix("in_")
            if len(filters) > 1:
                wish = f"{parameters(first.function)[it.position or 0].arg}_{wish}"
        name = editor.new_name(statement, wish, f"{wish}_prefix", moved=site.call)
        is_whole = it.position is None and it.option != "out_axes"
        prefixes[it.node] = f"({name},)" if is_whole else name
        lines.append(bracketed(f"{name} = {prefix}", [node, editor.one_line(it.mapping) + pin]))
    stem = (inference.last_name(first.node.func) or "function").strip("_")
    name = editor.new_name(
        statement, f"{'sharded' if site.name in _COMPILING else 'mapped'}_{stem}"
    )
    lines.append(bracketed(f"{name} = {transform}", [function, *_options(editor, site, prefixes)]))
    editor.before(statement, "\n".join(lines))
    for call in callers:
        editor.replace(call.node.func, name)
        if call.receiver:
            editor.prepend_argument(call.node, ast.unparse(call.receiver))
    return editor.done()


def _abstract_result(
    editor: Editor, site: SourceSite, function: str, call: Call, prefixes: dict[ast.Call, str]
) -> str:
    options = [it for it in _options(editor, site, prefixes) if it.startswith(("in_", "axis_"))]
    mapped = f"{editor.text(site.node)}({', '.join([function, *options])})"
    given = ", ".join([mapped, *map(ast.unparse, call.node.args)])
    return f"{editor.spell('compat', 'eval_shape', site.node)}({given})"


def _place_for(
    project: Project, site: SourceSite, callers: list[Call], filters: list[_Filter]
) -> ast.stmt:
    """The first statement that has a call, in the outermost block that knows the arguments."""
    source, first = project.source_of(site.node), callers[0].node
    if any(call.node not in source for call in callers):
        raise Declined("it is called in another file")
    scope = source.scopes.scope(first)
    for name in statements.names_in(site.call or site.node):
        is_own = source.is_within(
            getattr(source.symbol(name), "scope", source.module), site.call or site.node
        )
        if not is_own and source.symbol(name) is not source.scopes.look_up(name.id, scope):
            raise Declined(f"`{name.id}` means something else where it is called")
    around = [it for it in source.ancestors(first) if isinstance(it, ast.stmt) and it is not scope]
    for statement in reversed([it for it in around if source.is_within(it, scope)]):
        try:
            for it in filters:
                if it.option != "out_axes":
                    _argument(callers, it, statement, project)
        except Declined:
            continue
        block = source.block(statement)
        if not all(any(b is block for b in source.blocks_around(call.node)) for call in callers):
            break
        is_repeated = source.span(statement).start in map(project.now, project.audited.repeated)
        if site.name in _COMPILING and is_repeated:
            raise Declined("it would compile anew each time that its caller runs")
        return statement
    raise Declined("its calls do not pass one module that is made beforehand")


def _take_off(editor: Editor, site: SourceSite, call: Call) -> str:
    """Removes the transform from where it is. Gives what it is to be applied to."""
    source = editor.source(site.node)
    assert site.call is not None
    if site.decorated:
        start, end = source.outer_span(site.call)
        comment = source.comment(end.line)
        whole = Span(Position(start.line, 0), Position(end.line + 1, 0))
        indent = source.indent_before(source.previous_character(start))
        editor.add(site.node, [Edit(whole, f"{indent}{comment.string}\n" if comment else "")])
        if call.receiver:
            return f"type({ast.unparse(call.receiver)}).{site.decorated.name}"
        return ast.unparse(call.node.func)
    applied, statement = calls.application(source, site.call), source.statement(site.call)
    if not applied or not inference.assigned_target(source, site.call):
        raise Declined("the transformed function has no name of its own")
    editor.remove(statement)
    return editor.one_line(applied[1])


def _options(editor: Editor, site: SourceSite, prefixes: dict[ast.Call, str]) -> list[str]:
    named = {name: it for name, it in site.arguments.named.items() if name not in ("f", "fun")}
    return [f"{name}={editor.one_line(option, prefixes)}" for name, option in named.items()]

"""`copy=True` goes where the source shows that nobody could tell a copy from the original.

No run on Flax 0.10 shows that, since it always copies. It holds if the original is never used
again, or if the result is used up before anything is written.
"""

import ast
import functools
from collections.abc import Iterator

from compat._tools.api_names import COPYING_FUNCTIONS
from compat._tools.findings.codes import Code
from compat._tools.syntax import inference
from compat._tools.syntax.arguments import Arguments
from compat._tools.syntax.inference import is_target, last_name
from compat._tools.syntax.sites import SourceSite
from compat._tools.syntax.source import Source
from compat._tools.upgrade.code import calls, names
from compat._tools.upgrade.code.editor import Editor
from compat._tools.upgrade.code.project import Declined, Mark, Project
from compat._tools.upgrade.conversions.proposal import Proposal

_READING_PACKAGES = ("builtins.", "jax.", "math.", "numpy.", "optax.", "orbax.", "os.", "pickle.")
_CONSUMERS = frozenset(
    """display get_named_sharding get_partition_spec len pure restore save to_bytes to_pure_dict
    update print dump dumps""".split()  # noqa: SIM905
)
"""They keep no Variable that they are given, and return none."""
_READERS = _CONSUMERS | {
    "dict",
    "filter",
    "flat_state",
    "graphdef",
    "items",
    "split",
    "state",
    "values",
}
"""They write to no Variable. `update` does, so it may only come last."""


def propose(project: Project) -> Iterator[Proposal]:
    sites = [
        site for site in project.sites(*sorted(COPYING_FUNCTIONS)) if _is_needless(project, site)
    ]
    if marks := [project.mark(site.node) for site in sites]:
        outcome = "no `copy=True` where nobody could tell"
        yield Proposal(
            marks[0],
            Code.STATE_COPY,
            outcome,
            functools.partial(_convert, marks),
            is_optional=True,
            affects_pins=False,
        )


def _convert(marks: list[Mark], project: Project) -> Project:
    editor = Editor(project)
    for site in filter(None, map(project.site_at, marks)):
        if site.call and _is_needless(project, site):
            editor.remove_items(site.call, [it for it in site.call.keywords if it.arg == "copy"])
    return editor.done()


def _is_needless(project: Project, site: SourceSite) -> bool:
    if (
        not site.call
        or site.call.func is not site.node
        or not inference.is_constant(site.keyword("copy"), True)
    ):
        return False
    given = site.call.args[1:] if site.name == "merge" else site.call.args[:1]
    try:
        if all(_is_last_use(project, argument) for argument in given):
            return True
        return site.name != "merge" and _is_used_up(project, site, site.call)
    except Declined:
        return False


def _is_last_use(project: Project, node: ast.expr) -> bool:
    """Whether its Variables belong to this function alone, which does not come back to them."""
    source = project.source_of(node)
    if isinstance(node, ast.Tuple | ast.List):
        return all(_is_last_use(project, item) for item in node.elts)
    if not isinstance(node, ast.Name):
        return _is_fresh(project, node)
    symbol, statement = source.symbol(node), source.statement(node)
    if symbol is None or symbol.scope is not source.scopes.scope(node):
        return False
    reads, start = names.reads(project, symbol), source.span(node).start
    if any(read not in source or source.scopes.scope(read) is not symbol.scope for read in reads):
        return False
    earlier = [it for it in symbol.bindings if it.since <= (node.lineno, node.col_offset)]
    again = [source.statement(it.node) for it in symbol.bindings if it not in earlier]
    later = (read for read in reads if source.span(read).start > start)
    loops = [it for it in source.ancestors(node) if isinstance(it, ast.For | ast.While)]
    return (
        all(
            any(source.surely_precedes(it, read) and not source.is_within(read, it) for it in again)
            for read in later
        )
        and all(_is_only_used(source, read) for read in reads if source.span(read).start < start)
        and all(_is_own(project, it.node) for it in (symbol.bindings if loops else earlier))
        and (
            not loops
            or any(
                source.block(source.statement(it.node)) is source.block(statement) for it in earlier
            )
        )
    )


def _is_only_used(source: Source, read: ast.expr) -> bool:
    """Called, or given to a function as a statement or as an operand, and not given another name."""
    node: ast.AST = read
    while isinstance(source.parent(node), ast.Attribute | ast.Subscript | ast.Tuple | ast.keyword):
        node = source.parent(node)
    call = source.parent(node)
    if not isinstance(call, ast.Call):
        return False
    is_transformed = calls.application(source, inference.resolved(source, call.func))
    return call.func is node or bool(is_transformed) or _consumes(source, call)


def _is_own(project: Project, binder: ast.AST) -> bool:
    source = project.source_of(binder)
    if isinstance(binder, ast.arg):
        function = source.parent(source.parent(binder))
        return isinstance(function, calls.Function) and _is_under_jax(project, function)
    statement = source.statement(binder)
    return (
        isinstance(statement, ast.Assign)
        and len(statement.targets) == 1
        and _is_fresh(project, statement.value)
    )


def _is_under_jax(project: Project, function: calls.Function) -> bool:
    """Then its arguments and its result are rebuilt from their arrays."""
    source = project.source_of(function)
    uses: list[ast.expr] = (
        [function] if isinstance(function, ast.Lambda) else function.decorator_list[-1:]
    )
    if isinstance(function, ast.FunctionDef) and uses:
        transforms = [calls.as_decorator(source, uses[0])]
    else:
        uses = uses or names.uses_of(project, function)  # type: ignore[arg-type]
        applied = (calls.application(project.source_of(use), project.parent(use)) for use in uses)
        transforms = [it and it[0] for it in applied]
    return bool(transforms) and all(
        it
        and it.name in ("jit", "pmap")
        and not project.source_of(it.reference).api_name(it.reference)
        for it in transforms
    )


def _is_fresh(project: Project, node: ast.expr) -> bool:
    if not isinstance(node, ast.Call):
        return False
    source = project.source_of(node)
    _, name = source.api_name(node.func) or (None, "")
    made = names.value_of(project, node.func)
    is_given_names = any(
        isinstance(it, ast.Name) and "rng" not in it.id for it in Arguments.of(node).values
    )
    is_built = (
        isinstance(made, ast.ClassDef) or name in inference.MODULE_CLASSES
    ) and not is_given_names
    return (
        is_built
        or name in ("merge", "clone", "eval_shape")
        or last_name(node.func) in ("restore", "load")
    )


def _consumes(source: Source, call: ast.Call) -> bool:
    is_jax = any(path.startswith("jax.") for path in source.paths(call.func))
    if is_jax:
        return "is_leaf" not in Arguments.of(call).named
    if last_name(call.func) == "update":  # A dict's would keep them.
        return source.api_name(call.func) is not None
    return last_name(call.func) in _CONSUMERS and not isinstance(
        inference.resolved(source, call.func), ast.FunctionDef
    )


def _is_used_up(project: Project, site: SourceSite, call: ast.Call) -> bool:
    source = project.source_of(call)
    ends = list(_consumers(project, call, skips_graphdef=site.name == "split"))
    if None in ends:
        return False
    first = source.statement(call)
    block = source.block(first)
    holders = [
        next((it for it in block if end and source.is_within(end, it)), None) for end in ends
    ]
    if None in holders:
        return False
    last = max((block.index(it) for it in holders if it), default=block.index(first))
    window = block[block.index(first) : last + 1]
    parts: list[ast.AST] = [*window] if len(window) > 1 else [it for it in ends if it]
    final = window[-1].value if isinstance(window[-1], ast.Expr) else None
    return all(
        _only_reads(project, node) or (node is final and node in ends)
        for part in parts
        for node in ast.walk(part)
    )


def _consumers(
    project: Project, node: ast.expr, *, skips_graphdef: bool = False
) -> Iterator[ast.AST | None]:
    """Where the Variables that `node` holds are last seen. None if some may get further."""
    source = project.source_of(node)
    user = source.parent(node)
    user = source.parent(user) if isinstance(user, ast.keyword) else user
    match user:
        case ast.Call() if _consumes(source, user):
            yield user
        case ast.Call() if _only_reads(project, user) and last_name(user.func) not in ("setattr",):
            yield from _consumers(project, user)
        case ast.Attribute(_, "value" | "shape" | "size" | "ndim") if not is_target(user):
            yield user
        case ast.Attribute() | ast.Subscript() | ast.Tuple() | ast.List() | ast.Dict() if (
            not is_target(user)
        ):
            yield from _consumers(project, user)
        case ast.FormattedValue() | ast.Expr():
            yield user
        case ast.Return() | ast.Lambda():
            function = source.scopes.scope(node)
            yield (
                node
                if isinstance(function, calls.Function) and _is_under_jax(project, function)
                else None
            )
        case ast.Assign([target]):
            for name in getattr(target, "elts", [target])[
                skips_graphdef and isinstance(target, ast.Tuple) :
            ]:
                yield from _consumers_of_name(project, name, user)
        case _:
            yield None


def _consumers_of_name(
    project: Project, target: ast.expr, assignment: ast.Assign
) -> Iterator[ast.AST | None]:
    source = project.source_of(target)
    symbol = source.symbol(target)
    if symbol is None or symbol.scope is not source.scopes.scope(target):
        yield None
        return
    block = source.block(assignment)
    following = block[block.index(assignment) + 1 :]
    again = [source.statement(it.node) for it in symbol.bindings if it.node is not target]
    end = next(
        (at for at, it in enumerate(following) if it in again and isinstance(it, ast.Assign)), None
    )
    span = following if end is None else following[: end + 1]
    for read in names.reads(project, symbol):
        if read in source and any(source.is_within(read, it) for it in span):
            is_later = source.enclosing(read, ast.FunctionDef) is not source.enclosing(
                target, ast.FunctionDef
            )
            yield from (
                [None]
                if is_later or source.enclosing(read, ast.Lambda)
                else _consumers(project, read)
            )
        elif (
            read not in source
            or source.scopes.scope(read) is not symbol.scope
            or (
                end is None
                and not any(
                    source.surely_precedes(it, read) and not source.surely_precedes(it, assignment)
                    for it in again
                )
            )
        ):
            yield None


def _only_reads(project: Project, node: ast.AST) -> bool:
    source = (
        project.source_of(node)
        if not isinstance(
            node, ast.expr_context | ast.operator | ast.cmpop | ast.boolop | ast.unaryop
        )
        else None
    )
    if source is None or not isinstance(node, ast.Call):
        return not isinstance(node, ast.AugAssign | ast.Yield) and (
            isinstance(node, ast.Name) or not is_target(node)
        )
    paths, name = source.paths(node.func), last_name(node.func)
    if paths and all(path.startswith(_READING_PACKAGES) for path in paths):
        return name not in ("next", "setattr")
    return name in _READERS - {"update"} and names.value_of(project, node.func) is None

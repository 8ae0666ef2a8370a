"""The gradient of a module gets `wrt=`, which keeps its type and leaves in every mode."""

import ast

from compat._tools.api_names import GRAD_TRANSFORMS
from compat._tools.findings.codes import Code
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.syntax import inference
from compat._tools.syntax.arguments import Arguments, parameters
from compat._tools.syntax.inference import MODULE_CLASSES
from compat._tools.syntax.sites import Form, SourceSite
from compat._tools.syntax.source import Source, remembered


def apply(rewrite: Rewrite) -> None:
    for site in rewrite.sites:
        if site.name not in GRAD_TRANSFORMS or _is_settled(rewrite, site):
            continue
        if problem := _add_wrt(rewrite, site):
            rewrite.note(site.node, Code.GRAD_WRT, f"{site.name} may need wrt=, but {problem}")


def _is_settled(rewrite: Rewrite, site: SourceSite) -> bool:
    """With an explicit mode, the gradient already has the one type that its author expects."""
    return any(rewrite.has_keyword(site, name) for name in ("wrt", "graph", "graph_updates"))


def _add_wrt(rewrite: Rewrite, site: SourceSite) -> str | None:
    """Add `wrt=` if it is needed, or else say why that is not safe."""
    runs = rewrite.evidence.transform_runs(site) if rewrite.evidence else []
    facts = [run.grad for run in runs if run.grad]
    if facts and not any(fact.modules or fact.diff_state for fact in facts):
        return None
    if not all(fact.wrt_is_equivalent for fact in facts):
        return "no single filter gives the gradients that the audit saw"
    if not rewrite.is_compat(site):
        return "it is still Flax's"
    if obstacle := rewrite.keyword_obstacle(site):
        return obstacle
    argnums = site.keyword("argnums") or ast.Constant(0)
    entries = argnums.elts if isinstance(argnums, ast.Tuple | ast.List) else [argnums]
    numbers = [e.value for e in entries if isinstance(e, ast.Constant) and type(e.value) is int]
    if any(fact.diff_state for fact in facts) or not (facts or len(numbers) == len(entries)):
        return _replace_diff_states(rewrite, site, entries)
    if not facts and not all(_is_module(rewrite.source, site, number) for number in numbers):
        return "only an audit can tell whether it differentiates a module"
    rewrite.add_keyword(site, "wrt", f"{rewrite.imports.spell('flax.nnx', site.node)}.Param")
    return None


def _replace_diff_states(rewrite: Rewrite, site: SourceSite, entries: list[ast.expr]) -> str | None:
    parts = [_diff_state_parts(rewrite, entry) for entry in entries]
    simple = [part for part in parts if part]
    if len(simple) < len(parts) or len({wrt for _, wrt in simple}) != 1:
        return "argnums is not plainly made of DiffStates with one filter"
    for entry, (argnum, _) in zip(entries, simple, strict=True):
        rewrite.replace(entry, argnum)
        if isinstance(entry, ast.Call):
            rewrite.imports.drop(entry.func)
    rewrite.add_keyword(site, "wrt", simple[0][1])
    return None


def _diff_state_parts(rewrite: Rewrite, node: ast.expr) -> tuple[str, str] | None:
    """The code of a DiffState's argnum and of its filter."""
    source = rewrite.source
    call = inference.resolved(source, node)
    if not isinstance(call, ast.Call) or source.nnx_name(call.func) != "DiffState":
        return None
    if isinstance(node, ast.Name):
        return f"{node.id}.argnum", f"{node.id}.filter"
    arguments = Arguments.of(call)
    argnum, wrt = arguments.get(0, "argnum"), arguments.get(1, "filter")
    if not argnum or not wrt or source.comments_within(call) or rewrite.is_ignored(call):
        return None
    return source.text(argnum), source.text(wrt)


def _is_module(source: Source, site: SourceSite, index: int) -> bool:
    """Whether the argument is a module, by how it is made, annotated or used."""
    function: ast.AST | None = None
    candidates: list[ast.AST | None] = []
    if site.decorated:
        is_innermost = site.decorated.decorator_list[-1] is (site.call or site.node)
        function = site.decorated if is_innermost else None
    elif site.call and (given := site.arguments.get(0)):
        function = inference.resolved(source, given)
        if isinstance(function, ast.FunctionDef) and function.decorator_list:
            function = None  # A decorator may change the signature.
        if site.form is Form.CALL:
            candidates.append(Arguments.of(inference.call_of(source, site.call)).get(index))
    for parameter in parameters(function)[index : index + 1]:
        if parameter in _called_parameters(source, parameter.arg):
            return True
        candidates.append(parameter)
    return any(inference.is_instance(source, c, MODULE_CLASSES) for c in candidates)


@remembered
def _called_parameters(source: Source, name: str) -> set[ast.AST | None]:
    """What is called is neither a State nor a bare Variable, for which `wrt=` could drop leaves."""
    called = (node for node in source.names(name) if inference.call_of(source, node))
    return {inference.definition(source, node) for node in called}

"""The gradient of a module gets `wrt=`, which keeps its type and leaves in every mode."""

import libcst as cst

from compat._tools.api_names import GRAD_TRANSFORMS
from compat._tools.findings.codes import Code
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.syntax import inference
from compat._tools.syntax.sites import Form, SourceSite
from compat._tools.syntax.source import Source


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
    argnums = site.keyword("argnums")
    entries = _entries(argnums.value if argnums else cst.Integer("0"))
    is_literal = all(isinstance(entry, cst.Integer) for entry in entries)
    if any(fact.diff_state for fact in facts) or not (facts or is_literal):
        return _replace_diff_states(rewrite, site, entries)
    if not facts and not all(_is_module(rewrite.source, site, entry) for entry in entries):
        return "only an audit can tell whether it differentiates a module"
    rewrite.add_keyword(site, "wrt", _spell_param(rewrite, site))
    return None


def _entries(argnums: cst.BaseExpression) -> list[cst.BaseExpression]:
    if isinstance(argnums, cst.Tuple | cst.List):
        return [element.value for element in argnums.elements]
    return [argnums]


def _spell_param(rewrite: Rewrite, site: SourceSite) -> str:
    return f"{rewrite.imports.spell('flax.nnx', site.node)}.Param"


def _replace_diff_states(
    rewrite: Rewrite, site: SourceSite, entries: list[cst.BaseExpression]
) -> str | None:
    parts = [_diff_state_parts(rewrite, entry) for entry in entries]
    simple = [part for part in parts if part]
    if len(simple) < len(parts) or len({wrt for _, wrt in simple}) != 1:
        return "argnums is not plainly made of DiffStates with one filter"
    for entry, (argnum, _) in zip(entries, simple, strict=True):
        rewrite.replace(entry, argnum)
        if isinstance(entry, cst.Call):
            rewrite.imports.drop(entry.func)
    rewrite.add_keyword(site, "wrt", simple[0][1])
    return None


def _diff_state_parts(rewrite: Rewrite, node: cst.BaseExpression) -> tuple[str, str] | None:
    """The code of a DiffState's argnum and of its filter."""
    source = rewrite.source
    call = inference.definition(source, node) or node
    if not isinstance(call, cst.Call) or source.nnx_name(call.func) != "DiffState":
        return None
    if isinstance(node, cst.Name):
        return f"{node.value}.argnum", f"{node.value}.filter"
    fields = dict(zip(("argnum", "filter"), inference.positional(call.args), strict=False))
    fields |= {argument.keyword.value: argument.value for argument in call.args if argument.keyword}
    has_comment = bool(source.comments_within(call))
    if fields.keys() != {"argnum", "filter"} or has_comment or rewrite.is_ignored(call):
        return None
    return source.text(fields["argnum"]), source.text(fields["filter"])


def _is_module(source: Source, site: SourceSite, argnum: cst.BaseExpression) -> bool:
    """Whether the argument is a module, by how it is made, annotated or used."""
    assert isinstance(argnum, cst.Integer)
    index = argnum.evaluated_value
    function: cst.CSTNode | None = None
    candidates: list[cst.CSTNode] = []
    if site.decorated:
        is_innermost = site.decorated.decorators[-1].decorator is (site.call or site.node)
        function = site.decorated if is_innermost else None
    elif site.call and (given := inference.positional(site.arguments)):
        function = inference.definition(source, given[0]) or given[0]
        if isinstance(function, cst.FunctionDef) and function.decorators:
            function = None  # A decorator may change the signature.
        if site.form is Form.CALL and (call := inference.call_of(source, site.call)):
            candidates += inference.positional(call.args)[index : index + 1]
    for parameter in inference.parameters(function)[index : index + 1]:
        if _is_called(source, parameter):
            return True
        candidates.append(parameter)
    return any(inference.is_instance(source, c, inference.MODULE_CLASSES) for c in candidates)


def _is_called(source: Source, parameter: cst.Param) -> bool:
    """What is called is neither a State nor a bare Variable, for which `wrt=` could drop leaves."""
    return any(
        inference.definition(source, call.func) is parameter
        for call in source.nodes(cst.Call)
        if isinstance(call.func, cst.Name) and call.func.value == parameter.name.value
    )

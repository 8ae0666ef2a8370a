"""A function gets its containers as in Flax, where the audit saw that it can tell."""

import libcst as cst

from compat._tools.findings.codes import Code
from compat._tools.flax_options import FUNCTION_PARAMETERS, PLAIN_CONTAINER
from compat._tools.migrate.editing.edits import insertion
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.migrate.rules import changed_results
from compat._tools.syntax import inference
from compat._tools.syntax.sites import Form, SourceSite
from compat._tools.syntax.source import Position, Source

_SHIM = "with_jax_containers"


def apply(rewrite: Rewrite) -> None:
    evidence = rewrite.evidence
    for site in filter(rewrite.is_moved, rewrite.sites):
        runs = evidence.transform_runs(site) if evidence else []
        is_needed = any(PLAIN_CONTAINER in f.message for run in runs for f in run.findings)
        if not is_needed or site.name not in FUNCTION_PARAMETERS:
            continue
        if site.decorated:
            _decorate(rewrite, site)
        elif functions := _functions(rewrite.source, site):
            _wrap(rewrite, site, functions)
    changed_results.apply(rewrite, Code.DROPPED_WRITE)


def _functions(source: Source, site: SourceSite) -> list[cst.BaseExpression]:
    """What the site transforms. Empty unless all of it is written out."""
    arguments = site.arguments
    parameters = FUNCTION_PARAMETERS[site.name]
    outer = site.call and inference.call_of(source, site.call)
    if outer and not inference.positional(arguments) and 0 in parameters:  # `jit(option=...)(f)`
        arguments = [*outer.args, *arguments] if not _named(arguments, parameters[0]) else arguments
    positional = inference.positional(arguments) if site.form is not Form.REFERENCE else []
    found = []
    for position, keywords in parameters.items():
        given = positional[position : position + 1] or _named(arguments, keywords)
        if site.name == "switch" and given:
            branches = given[0].elements if isinstance(given[0], cst.List | cst.Tuple) else ()
            is_plain = branches and all(isinstance(branch, cst.Element) for branch in branches)
            given = [branch.value for branch in branches] if is_plain else []
        if not given:
            return []
        found += given
    return found


def _named(arguments: list[cst.Arg], keywords: tuple[str, ...]) -> list[cst.BaseExpression]:
    return [a.value for a in arguments if a.keyword and a.keyword.value in keywords]


def _decorate(rewrite: Rewrite, site: SourceSite) -> None:
    source = rewrite.source
    start, end = source.span(source.parent(site.call or site.node))
    indent = source.lines[start.line - 1][: start.offset]
    line = f"{indent}@{rewrite.imports.spell('compat', site.node)}.{_SHIM}\n"
    rewrite.edits.append(insertion(Position(end.line + 1, 0), line))
    rewrite.has_jax_containers.add(site)


def _wrap(rewrite: Rewrite, site: SourceSite, functions: list[cst.BaseExpression]) -> None:
    opening = f"{rewrite.imports.spell('compat', site.node)}.{_SHIM}("
    for function in functions:
        rewrite.enclose(function, opening, ")")
    rewrite.has_jax_containers.add(site)

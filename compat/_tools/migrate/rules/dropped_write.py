"""A function gets its containers as in Flax, where the audit saw that it can tell."""

import ast

from compat._tools.findings.codes import Code
from compat._tools.flax_options import FUNCTION_PARAMETERS, PLAIN_CONTAINER
from compat._tools.migrate.editing.edits import insertion
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.migrate.rules._audited import note_changed_results
from compat._tools.syntax import inference
from compat._tools.syntax.arguments import Arguments
from compat._tools.syntax.positions import Position
from compat._tools.syntax.sites import SourceSite
from compat._tools.syntax.source import Source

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
            rewrite.has_jax_containers.add(site)
        for function in () if site.decorated else _functions(rewrite.source, site):
            rewrite.enclose(function, rewrite.compat_name(_SHIM, site.node))
            rewrite.has_jax_containers.add(site)
    note_changed_results(rewrite, Code.DROPPED_WRITE)


def _functions(source: Source, site: SourceSite) -> list[ast.expr]:
    """What the site transforms. Empty unless all of it is written out."""
    arguments, wanted = site.arguments, FUNCTION_PARAMETERS[site.name]
    outer = site.call and inference.call_of(source, site.call)
    if outer and 0 in wanted and not arguments.get(0, *wanted[0]):  # `jit(option=...)(f)`
        arguments = Arguments.of(outer)
    found: list[ast.expr] = []
    for position, keywords in wanted.items():
        given = arguments.get(position, *keywords)
        functions = [given] if given else []
        if site.name == "switch":
            functions = given.elts if isinstance(given, ast.List | ast.Tuple) else []
        if not functions or any(isinstance(function, ast.Starred) for function in functions):
            return []
        found += functions
    return found


def _decorate(rewrite: Rewrite, site: SourceSite) -> None:
    source = rewrite.source
    start, end = source.outer_span(site.call or site.node)
    indent = source.indent_before(source.previous_character(start))
    line = f"{indent}@{rewrite.compat_name(_SHIM, site.node)}\n"
    rewrite.edits.append(insertion(Position(end.line + 1, 0), line))

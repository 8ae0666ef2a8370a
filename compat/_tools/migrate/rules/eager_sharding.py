"""From Flax 0.12 an annotation shards its Variable at once, unless that is switched off."""

import ast

from compat._tools.api_names import VALUE_NAMES
from compat._tools.findings.codes import Code, Severity
from compat._tools.migrate.editing.arguments import append_arguments
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.migrate.rules._audited import hazards, note_hazard
from compat._tools.migrate.written_for import WrittenFor
from compat._tools.syntax import inference
from compat._tools.syntax.arguments import Arguments
from compat._tools.syntax.inference import VARIABLE_CLASSES, is_target, last_name
from compat._tools.syntax.source import Source

_NO_VARIABLES = ("args", "cfg", "config", *VALUE_NAMES)
_READ = "if this is a Variable, from Flax 0.11.2 .sharding is its array's, not its annotation"
_READ_FIX = "use compat.old_sharding or nnx.get_partition_spec"


def apply(rewrite: Rewrite) -> None:
    source = rewrite.source
    calls = source.nodes(ast.Call)
    annotated = [c for c in calls if _annotates(source, c) and not rewrite.is_ignored(c.func)]
    found = hazards(rewrite, Code.EAGER_SHARDING)
    spans = map(source.span, annotated if found else ())
    plain = {line for start, end in spans for line in range(start.line, end.line + 1)}
    for hazard in found:
        if hazard.line not in plain:
            note_hazard(rewrite, hazard, Code.EAGER_SHARDING)
    release = rewrite.written_for.release
    if release and release < (0, 12):
        for call in annotated:
            takes_keyword = source.nnx_name(call.func) is not None  # A subclass may not.
            if takes_keyword:
                rewrite.edits += append_arguments(source, call, ["eager_sharding=False"])
            rewrite.note(call.func, Code.EAGER_SHARDING, is_mended=takes_keyword)
        if reads_annotations(rewrite.written_for) and rewrite.neighbours.has_annotations:
            _keep_reads(rewrite)
    elif (
        annotated and not release and not any("jax.set_mesh" in source.paths(c.func) for c in calls)
    ):
        rewrite.note(annotated[0].func, Code.EAGER_SHARDING)  # One mesh serves them all.


def reads_annotations(written_for: WrittenFor) -> bool:
    """Whether a Variable's `.sharding` is its annotation in this code, and not its array's."""
    return written_for.release is not None and written_for.release < (0, 11, 2)


def _keep_reads(rewrite: Rewrite) -> None:
    """The source does not tell a Variable from an array, so the shim takes either."""
    source, code, severity = rewrite.source, Code.EAGER_SHARDING, Severity.CHANGES_NUMBERS
    for node in source.attributes("sharding"):
        if is_target(node) or rewrite.is_ignored(node) or source.is_in_pattern(node):
            continue
        if not _is_module(source, node) and _may_be_variable(source, node.value):
            rewrite.replace_suffix(node, node.value, rewrite.compat_name("old_sharding", node))
            rewrite.note(node, code, _READ, _READ_FIX, severity=severity, is_mended=True)
    for call in inference.calls_named(source, "getattr", "hasattr"):
        is_lookup = source.paths(call.func) & {"builtins.getattr", "builtins.hasattr"}
        name = Arguments.of(call).get(1)
        if is_lookup and isinstance(name, ast.Constant) and name.value == "sharding":
            rewrite.note(call, code, _READ, _READ_FIX, severity=severity)


def _is_module(source: Source, node: ast.Attribute) -> bool:
    """As after `import tools` or `import tools.parallel.sharding`."""
    aliases = (binding.node for binding in source.imports(node))
    names = [
        a.name
        for a in aliases
        if isinstance(a, ast.alias) and isinstance(source.parent(a), ast.Import)
    ]
    return any(isinstance(node.value, ast.Name) or ".sharding" in name for name in names)


def _may_be_variable(source: Source, node: ast.expr) -> bool:
    name = last_name(node)
    if name == "self":
        return inference.is_in_class(source, node, VARIABLE_CLASSES)
    made = inference.resolved(source, node)
    paths = source.paths(made.func if isinstance(made, ast.Call) else node)
    is_jax = any(path.partition(".")[0] == "jax" and ".tree" not in path for path in paths)
    return not is_jax and name not in _NO_VARIABLES


def _annotates(source: Source, call: ast.Call) -> bool:
    keywords, name = Arguments.of(call).named, source.nnx_name(call.func)
    if "eager_sharding" in keywords:
        return False
    return name == "with_partitioning" or (
        "sharding" in keywords
        and (name == "with_metadata" or inference.is_subclass(source, call.func, VARIABLE_CLASSES))
    )

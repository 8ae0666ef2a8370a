"""From Flax 0.12 an annotation shards its Variable at once, unless that is switched off."""

import libcst as cst

from compat._tools.api_names import VALUE_NAMES
from compat._tools.findings.codes import Code, Severity
from compat._tools.migrate.editing.arguments import append_arguments
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.migrate.written_for import WrittenFor
from compat._tools.syntax import inference
from compat._tools.syntax.sites import is_target
from compat._tools.syntax.source import Source

_NO_VARIABLES = ("args", "cfg", "config", *VALUE_NAMES)


def apply(rewrite: Rewrite) -> None:
    source = rewrite.source
    calls = source.nodes(cst.Call)
    annotated = [c for c in calls if _annotates(source, c) and not rewrite.is_ignored(c.func)]
    release = rewrite.written_for.release
    if release and release < (0, 12):
        for call in annotated:
            if source.nnx_name(call.func):
                rewrite.edits += append_arguments(source, call, ["eager_sharding=False"])
            else:  # The user's subclass may not take the keyword.
                rewrite.note(call.func, Code.EAGER_SHARDING)
        if reads_annotations(rewrite.written_for) and rewrite.neighbours.has_annotations:
            _keep_reads(rewrite)
    elif annotated and not any("jax.set_mesh" in source.paths(call.func) for call in calls):
        rewrite.note(annotated[0].func, Code.EAGER_SHARDING)  # One mesh serves them all.


def reads_annotations(written_for: WrittenFor) -> bool:
    """Whether a Variable's `.sharding` is its annotation in this code, and not its array's."""
    return written_for.release is not None and written_for.release < (0, 11, 2)


def _keep_reads(rewrite: Rewrite) -> None:
    """The source does not tell a Variable from an array, so the shim takes either."""
    source = rewrite.source
    for node in source.nodes(cst.Attribute):
        if node.attr.value != "sharding" or is_target(source, node) or rewrite.is_ignored(node):
            continue
        if not _is_module(source, node) and _may_be_variable(source, node.value):
            function = f"{rewrite.imports.spell('compat', node.attr)}.old_sharding"
            rewrite.replace_suffix(node, node.value, function)
    for call in source.nodes(cst.Call):
        is_lookup = source.paths(call.func) & {"builtins.getattr", "builtins.hasattr"}
        names = inference.positional(call.args)[1:2] if is_lookup else ()
        if any(getattr(name, "raw_value", None) == "sharding" for name in names):
            problem = "from Flax 0.11.2 a Variable's .sharding is its array's, not its annotation"
            fix = "if this is a Variable, use compat.old_sharding or nnx.get_partition_spec"
            rewrite.note(call, Code.EAGER_SHARDING, problem, fix, severity=Severity.CHANGES_NUMBERS)


def _is_module(source: Source, node: cst.Attribute) -> bool:
    """As in `import tools.sharding`, and where that is used."""
    if any(type(around) in (cst.Import, cst.ImportFrom) for around in source.ancestors(node)):
        return True
    imports = (b for b in source.bindings(node) if isinstance(getattr(b, "node", None), cst.Import))
    return any(isinstance(node.value, cst.Name) or ".sharding" in b.name for b in imports)


def _may_be_variable(source: Source, node: cst.BaseExpression) -> bool:
    name = inference.last_name(node)
    if name == "self":
        owner = source.enclosing(node, cst.ClassDef)
        return inference.is_subclass(source, owner, inference.VARIABLE_CLASSES)
    made = inference.definition(source, node) or node
    paths = source.paths(made.func if isinstance(made, cst.Call) else node)
    is_jax = any(path.partition(".")[0] == "jax" and ".tree" not in path for path in paths)
    return not is_jax and name not in _NO_VARIABLES


def _annotates(source: Source, call: cst.Call) -> bool:
    keywords = {argument.keyword.value for argument in call.args if argument.keyword}
    name = source.nnx_name(call.func)
    if "eager_sharding" in keywords:
        return False
    takes_metadata = name == "with_metadata" or inference.is_subclass(
        source, call.func, inference.VARIABLE_CLASSES
    )
    return name == "with_partitioning" or ("sharding" in keywords and takes_metadata)

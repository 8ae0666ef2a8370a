"""Report `.value` and `+=` on a module's Variables. `v[...] = x` fails on early Flax 0.10."""

import libcst as cst

from compat._tools.codes import Code
from compat._tools.migrate import inference
from compat._tools.migrate.rewrite import Rewrite


def apply(rewrite: Rewrite) -> None:
    source = rewrite.source
    attributes = list(inference.self_attributes(source))
    variables = {
        (owner, node.attr.value)
        for owner, node in attributes
        if inference.is_instance(
            source, inference.assigned_value(source, node), inference.VARIABLE_CLASSES
        )
    }
    values = []
    for owner, node in attributes:
        if (owner, node.attr.value) not in variables or rewrite.is_ignored(node):
            continue
        use, name = source.parent(node), source.text(node)
        if isinstance(use, cst.AugAssign) and use.target is node:
            problem = f"from Flax 0.12, an in-place operator on the Variable {name} raises"
            rewrite.note(node, Code.VARIABLE_ACCESS, problem, f"apply it to {name}.value")
        elif isinstance(use, cst.Attribute) and use.attr.value == "value":
            values.append(use)
    if values:  # One note a file, since it only warns.
        problem = f"a Variable's .value still works on Flax 0.12, but warns ({len(values)} here)"
        rewrite.note(values[0], Code.VARIABLE_ACCESS, problem)

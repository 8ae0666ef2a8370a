"""Report `VariableState`. No one spelling means it on both Flax 0.10 and 0.12."""

import libcst as cst

from compat._tools.codes import Code
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.sites import references


def apply(rewrite: Rewrite) -> None:
    source = rewrite.source
    for node in references(source):
        # The alias still resolves, so an annotation does no harm.
        if source.nnx_name(node) == "VariableState" and not source.enclosing(node, cst.Annotation):
            rewrite.note(node, Code.VARIABLE_STATE)

"""Report Flax's mode switches, which stop applying to a call once it has moved to `compat`."""

from compat._tools.findings.codes import Code
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.syntax.sites import imported_references


def apply(rewrite: Rewrite) -> None:
    for node in imported_references(rewrite.source):
        if rewrite.source.nnx_name(node) in ("set_graph_mode", "set_graph_updates", "prefix"):
            rewrite.note(node, Code.FLAX_MODE_API)

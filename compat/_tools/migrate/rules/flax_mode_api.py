"""Report Flax's mode switches, which stop applying to a call once it has moved to `compat`."""

from compat._tools.findings.codes import Code
from compat._tools.migrate.rewrite import Rewrite


def apply(rewrite: Rewrite) -> None:
    for node in rewrite.source.api_references:
        if rewrite.source.nnx_name(node) in ("set_graph_mode", "set_graph_updates", "prefix"):
            rewrite.note(node, Code.FLAX_MODE_API)

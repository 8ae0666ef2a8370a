"""Report sharding annotations, which need a mesh from Flax 0.12. Only the user knows which."""

import libcst as cst

from compat._tools.codes import Code
from compat._tools.migrate import inference
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.source import Source


def apply(rewrite: Rewrite) -> None:
    source = rewrite.source
    calls = source.nodes(cst.Call)
    if any("jax.set_mesh" in source.paths(call.func) for call in calls):
        return
    annotated = [c for c in calls if _annotates(source, c) and not rewrite.is_ignored(c.func)]
    if annotated:  # One mesh serves them all.
        rewrite.note(annotated[0].func, Code.EAGER_SHARDING)


def _annotates(source: Source, call: cst.Call) -> bool:
    if source.nnx_name(call.func) == "with_partitioning":
        return True
    keywords = {argument.keyword.value for argument in call.args if argument.keyword}
    return "sharding" in keywords and inference.is_instance(
        source, call, inference.VARIABLE_CLASSES
    )

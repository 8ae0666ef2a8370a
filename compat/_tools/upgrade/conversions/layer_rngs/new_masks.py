"""Each layer gets a stream of its own, as today's layers do. That changes the random numbers."""

import ast

from compat._tools.findings.codes import Code
from compat._tools.syntax.arguments import Arguments
from compat._tools.upgrade.code import statements
from compat._tools.upgrade.code.editor import Editor
from compat._tools.upgrade.code.project import Declined, Project
from compat._tools.upgrade.conversions import checkpoints
from compat._tools.upgrade.conversions.layer_rngs.layers import ATTENTION, layers, take_shim_off
from compat._tools.upgrade.conversions.proposal import Proposal

CODES = (Code.SHARED_RNGS, Code.LAYER_RNGS)


def proposal(project: Project) -> Proposal | None:
    if not (found := list(layers(project))):
        return None
    outcome = "each layer has a stream of its own, and so other masks"
    return Proposal(project.mark(found[0].shim.args[0]), Code.LAYER_RNGS, outcome, _convert)


def is_possible(proposal: Proposal, project: Project) -> bool:
    try:
        proposal.apply(project)
    except Declined:
        return False
    return True


def _convert(project: Project) -> Project:
    """Flax 0.10 forks nothing, so the source has to."""
    checkpoints.require_loadable(project, "the paths of the Rngs", moves_streams=True)
    editor = Editor(project)
    for layer in layers(project):
        stream = getattr(
            Arguments.of(layer.call).named.get("rng_collection", ast.Constant("dropout")),
            "value",
            None,
        )
        if not (isinstance(stream, str) and stream.isidentifier()):
            continue
        if statements.is_stable(layer.rngs):
            streams = ["params"] * (layer.name == ATTENTION) + [stream]
            keys = ", ".join(f"{name}={editor.text(layer.rngs)}.{name}()" for name in streams)
            editor.replace(
                layer.rngs, f"{editor.spell('flax.nnx', 'Rngs', layer.shim.args[0])}({keys})"
            )
        take_shim_off(editor, layer)
    return editor.done()

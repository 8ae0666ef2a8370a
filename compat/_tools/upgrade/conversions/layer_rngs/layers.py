"""The layers that `compat.with_old_rngs` makes, and that draw only when they are called."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from packaging.version import Version

from compat._tools.syntax import inference
from compat._tools.syntax.arguments import Arguments
from compat._tools.upgrade.code.editor import Editor
from compat._tools.upgrade.code.project import Project

DROPOUT, ATTENTION = "Dropout", "MultiHeadAttention"


class Layer(NamedTuple):
    name: str
    shim: ast.Call
    call: ast.Call
    rngs: ast.expr


def layers(project: Project) -> Iterator[Layer]:
    for reference in project.references("with_old_rngs"):
        source = project.source_of(reference)
        shim = inference.call_of(source, reference)
        call = shim and inference.call_of(source, shim)
        if shim and call and len(shim.args) == 1:
            name, rngs = source.nnx_name(shim.args[0]), Arguments.of(call).named.get("rngs")
            # Later releases take Dropout's other arguments by name only.
            if rngs and (name == ATTENTION or (name == DROPOUT and len(call.args) <= 1)):
                yield Layer(name, shim, call, rngs)


def take_shim_off(editor: Editor, layer: Layer) -> None:
    editor.unwrap(layer.shim, layer.shim.args[0])
    editor.drop(layer.shim.func)


def make_it_keep_none(editor: Editor, layer: Layer) -> None:
    keywords = {keyword.arg: keyword for keyword in layer.call.keywords}
    if layer.name == DROPOUT:
        editor.remove_items(layer.call, [keywords["rngs"]])
    elif given := keywords.get("keep_rngs"):
        editor.replace(given.value, "False")
    else:
        editor.insert_item(keywords["rngs"], "keep_rngs=False")
    # Before that release, only the shim takes `keep_rngs`.
    if layer.name == DROPOUT or Version(editor.project.audited.report.environment.flax) >= Version(
        "0.10.7"
    ):
        take_shim_off(editor, layer)

"""Find where a module uses the transforms and graph functions of `flax.nnx` or `compat`."""

import ast
import enum
from dataclasses import dataclass

from compat._tools.api_names import FUNCTIONS, OPTIMIZER, OWN_TRANSFORMS, Origin
from compat._tools.syntax import inference
from compat._tools.syntax.arguments import Arguments
from compat._tools.syntax.positions import Position, Span
from compat._tools.syntax.source import Reference, Source


class Form(enum.Enum):
    CALL = "t(f) or @t(...)"
    PARTIAL = "functools.partial(t, ...)"
    DECORATOR = "@t"
    REFERENCE = "any other use, such as alias = t"


@dataclass(frozen=True, eq=False)
class SourceSite:
    """One use of one of `api_names.FUNCTIONS` or `OWN_TRANSFORMS`, or of `Optimizer`."""

    name: str
    origin: Origin
    form: Form
    position: Position
    """Of the function's own name."""
    span: Span
    """Of the whole call or decorator."""
    node: Reference
    call: ast.Call | None
    """The call that takes the options: of the function itself, or of `partial`."""
    decorated: ast.FunctionDef | ast.ClassDef | None

    @property
    def arguments(self) -> Arguments:
        """Those that the function gets here."""
        unnamed, keywords = Arguments.of(self.call)
        return Arguments(unnamed[self.form is Form.PARTIAL :], keywords)

    def keyword(self, name: str) -> ast.expr | None:
        return self.arguments.named.get(name)


def find_sites(source: Source) -> list[SourceSite]:
    """Every site, in source order. Imports themselves and shadowed names are not sites."""
    sites = []
    for node in source.api_references:
        origin, name = source.api_name(node) or (None, "")
        is_own = origin is Origin.COMPAT and name in OWN_TRANSFORMS
        if origin and (name in FUNCTIONS or name == OPTIMIZER or is_own):
            sites.append(_describe(source, node, origin, name))
    return sites


def _describe(source: Source, node: Reference, origin: Origin, name: str) -> SourceSite:
    parent = source.parent(node)
    if call := inference.call_of(source, node):
        form = Form.CALL
    elif isinstance(parent, ast.Call) and inference.bound_by_partial(source, parent) is node:
        form, call = Form.PARTIAL, parent
    else:
        form = Form.DECORATOR if _decorated(source, node) else Form.REFERENCE
    whole = call or node
    position, span = source.name_position(node), source.span(whole)
    return SourceSite(name, origin, form, position, span, node, call, _decorated(source, whole))


def _decorated(source: Source, node: ast.expr) -> ast.FunctionDef | ast.ClassDef | None:
    parent = source.parent(node)
    if isinstance(parent, ast.FunctionDef | ast.ClassDef) and node in parent.decorator_list:
        return parent
    return None

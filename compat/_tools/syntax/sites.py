"""Find where a module uses the transforms and graph functions of `flax.nnx` or `compat`."""

import enum
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import libcst as cst

from compat._tools.api_names import FUNCTIONS, OPTIMIZER, Origin
from compat._tools.syntax.source import Source, Span

# Compared by `type`, because `isinstance` is slow on LibCST's abstract classes.
_UNPACKING = {cst.Element, cst.StarredElement, cst.Tuple, cst.List}

_references: WeakKeyDictionary[Source, list[cst.Name | cst.Attribute]] = WeakKeyDictionary()


class Form(enum.Enum):
    CALL = "t(f) or @t(...)"
    PARTIAL = "functools.partial(t, ...)"
    DECORATOR = "@t"
    REFERENCE = "any other use, such as alias = t"


@dataclass(frozen=True)
class SourceSite:
    """One use of one of `api_names.FUNCTIONS`, or of `Optimizer`."""

    name: str
    origin: Origin
    form: Form
    line: int
    column: int
    """`line` and `column` are those of `report.Location`."""
    span: Span
    """Of the whole call or decorator, for matching a running frame to its site."""
    node: cst.Name | cst.Attribute
    call: cst.Call | None
    """The call that takes the options: of the function itself, or of `partial`."""
    decorated: cst.FunctionDef | cst.ClassDef | None

    @property
    def arguments(self) -> list[cst.Arg]:
        """The arguments that the function gets here."""
        return list(self.call.args[self.form is Form.PARTIAL :]) if self.call else []

    def keyword(self, name: str) -> cst.Arg | None:
        return next((a for a in self.arguments if a.keyword and a.keyword.value == name), None)


def find_sites(source: Source) -> list[SourceSite]:
    """Every site, in source order. Imports themselves and shadowed names are not sites."""
    sites = []
    for node in imported_references(source):
        origin, name = source.api_name(node) or (None, "")
        if origin and (name in FUNCTIONS or name == OPTIMIZER):
            sites.append(_describe(source, node, origin, name))
    return sites


def references(source: Source) -> list[cst.Name | cst.Attribute]:
    """The names and dotted names that are read, not those that are assigned or deleted."""
    if source not in _references:
        _references[source] = [n for n in source.bound_names() if not is_target(source, n)]
    return _references[source].copy()


def imported_references(source: Source) -> list[cst.Name | cst.Attribute]:
    """The few `references` that have a path, for a rule that looks for a library's names."""
    return [node for node in source.imported_names if not is_target(source, node)]


def is_target(source: Source, node: cst.CSTNode) -> bool:
    while type(parent := source.parent(node)) in _UNPACKING:
        node = parent
    return type(parent) is cst.AsName or getattr(parent, "target", None) is node


def _describe(
    source: Source, node: cst.Name | cst.Attribute, origin: Origin, name: str
) -> SourceSite:
    form, call = _form(source, node)
    holder = source.parent(call or node)
    decorated = source.parent(holder) if isinstance(holder, cst.Decorator) else None
    assert decorated is None or isinstance(decorated, cst.FunctionDef | cst.ClassDef)
    line, column = source.name_position(node)
    span = source.span(call or node)
    return SourceSite(name, origin, form, line, column, span, node, call, decorated)


def _form(source: Source, node: cst.CSTNode) -> tuple[Form, cst.Call | None]:
    parent = source.parent(node)
    if isinstance(parent, cst.Call):
        return Form.CALL, parent
    if isinstance(parent, cst.Decorator):
        return Form.DECORATOR, None
    if isinstance(parent, cst.Arg) and not parent.keyword and not parent.star:
        call = source.parent(parent)
        if (
            isinstance(call, cst.Call)
            and call.args[0] is parent
            and source.paths(call.func) == {"functools.partial"}
        ):
            return Form.PARTIAL, call
    return Form.REFERENCE, None

"""A module's dataclass field that holds a container of state is declared with `compat.data`."""

import ast
import re
from collections.abc import Iterator

from compat._tools.findings.codes import Code
from compat._tools.migrate.editing.edits import insertion
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.syntax import inference
from compat._tools.syntax.inference import MODULE_CLASSES, STATEFUL_CLASSES, last_name
from compat._tools.syntax.source import Source

_CONTAINERS = {"dict", "iterable", "list", "mapping", "sequence", "tuple"}
_STATIC = {"bool", "callable", "float", "int", "none", "optional", "str", "union"}
_DECLARED = {"classvar", "data", "static"}


def declarations(source: Source) -> Iterator[tuple[ast.ClassDef, ast.AnnAssign]]:
    for field in source.nodes(ast.AnnAssign):
        owner = source.scopes.scope(field)
        if isinstance(owner, ast.ClassDef) and isinstance(field.target, ast.Name):
            yield owner, field


def proved(rewrite: Rewrite) -> Iterator[ast.AnnAssign]:
    """By the annotation. One that leaves the items open is reported, unless an audit will tell."""
    source = rewrite.source
    for owner, field in declarations(source):
        if not _is_dataclass(source, owner) or _is_declared(source, field):
            continue
        words = re.findall(r"\w+\b(?!\.)", source.text(field.annotation))
        names = {word.lower() for word in words}
        is_container = not names.isdisjoint(_CONTAINERS)
        if not (is_container or _is_filled_later(source, field)) or names & _DECLARED:
            continue
        if any(_is_state(source, part) for part in ast.walk(field.annotation)):
            yield field
        elif (
            is_container
            and rewrite.evidence is None
            and not (names & _STATIC and names <= _STATIC | _CONTAINERS)
        ):
            problem = f"the field {last_name(field.target)} may hold modules; an audit can tell"
            fix = "if it holds modules or arrays, declare it with compat.data()"
            rewrite.note(field.target, Code.PLAIN_CONTAINER, problem, fix)


def declare(rewrite: Rewrite, field: ast.AnnAssign) -> None:
    source, value = rewrite.source, field.value
    if rewrite.is_ignored(field) or _is_declared(source, field):
        return
    data = rewrite.compat_name("data", field.target)
    if value is None:
        rewrite.edits.append(insertion(source.span(field).end, f" = {data}()"))
    elif isinstance(value, ast.Call) and source.is_surely(value.func, "dataclasses.field"):
        rewrite.replace(value.func, data)
    else:
        rewrite.enclose(value, data, "default")
    rewrite.note(field.target, Code.PLAIN_CONTAINER, is_mended=True)


def _is_state(source: Source, part: ast.AST) -> bool:
    is_array = not source.paths(part).isdisjoint({"jax.Array", "jax.numpy.ndarray"})
    return is_array or inference.is_subclass(source, part, STATEFUL_CLASSES)


def _is_filled_later(source: Source, field: ast.AnnAssign) -> bool:
    """None by default, and assigned somewhere: by then Flax takes the attribute for static."""
    is_none = inference.is_constant(field.value, None)
    return is_none and bool(inference.values_of_attribute(source, last_name(field.target) or ""))


def _is_dataclass(source: Source, owner: ast.ClassDef) -> bool:
    decorators = (getattr(node, "func", node) for node in owner.decorator_list)
    is_decorated = any(source.is_surely(node, "dataclasses.dataclass") for node in decorators)
    return is_decorated and inference.is_subclass(source, owner, MODULE_CLASSES)


def _is_declared(source: Source, field: ast.AnnAssign) -> bool:
    return isinstance(field.value, ast.Call) and source.api_name(field.value.func) is not None

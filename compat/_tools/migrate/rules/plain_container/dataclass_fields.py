"""A module's dataclass field that holds a container of state is declared with `compat.data`."""

import re
from collections.abc import Iterator

import libcst as cst

from compat._tools.findings.codes import Code
from compat._tools.migrate.editing.edits import insertion
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.syntax import inference
from compat._tools.syntax.source import Source
from compat._tools.syntax.tree import children

_CONTAINERS = {"dict", "iterable", "list", "mapping", "sequence", "tuple"}
_STATIC = {"bool", "callable", "float", "int", "none", "optional", "str", "union"}
_DECLARED = {"classvar", "data", "static"}
_STATEFUL = inference.MODULE_CLASSES | inference.VARIABLE_CLASSES


def declarations(source: Source) -> Iterator[tuple[cst.ClassDef, cst.AnnAssign]]:
    for field in source.nodes(cst.AnnAssign):
        around = source.ancestors(field)
        owner = next((n for n in around if type(n) in (cst.ClassDef, cst.FunctionDef)), None)
        if isinstance(owner, cst.ClassDef) and isinstance(field.target, cst.Name):
            yield owner, field


def proved(rewrite: Rewrite) -> Iterator[cst.AnnAssign]:
    """By the annotation. One that leaves the items open is reported, unless an audit will tell."""
    source = rewrite.source
    for owner, field in declarations(source):
        if not _is_dataclass(source, owner) or _is_declared(source, field):
            continue
        annotation = field.annotation.annotation
        parts: list[cst.CSTNode] = [annotation]
        for part in parts:
            parts += children(part)
        names = {name.lower() for name in re.findall(r"\w+\b(?!\.)", source.text(annotation))}
        is_container = not names.isdisjoint(_CONTAINERS)
        if not (is_container or _is_filled_later(source, field)) or names & _DECLARED:
            continue
        if any(inference.is_subclass(source, part, _STATEFUL) for part in parts) or any(
            source.paths(part) & {"jax.Array", "jax.numpy.ndarray"} for part in parts
        ):
            yield field
        elif (
            is_container
            and rewrite.evidence is None
            and not (names & _STATIC and names <= _STATIC | _CONTAINERS)
        ):
            problem = f"the field {source.text(field.target)} may hold modules; an audit can tell"
            fix = "if it holds modules or arrays, declare it with compat.data()"
            rewrite.note(field.target, Code.PLAIN_CONTAINER, problem, fix)


def declare(rewrite: Rewrite, field: cst.AnnAssign) -> None:
    source, value = rewrite.source, field.value
    if rewrite.is_ignored(field) or _is_declared(source, field):
        return
    data = f"{rewrite.imports.spell('compat', field.target)}.data"
    if value is None:
        end = source.outer_span(field.annotation.annotation).end
        rewrite.edits.append(insertion(end, f" = {data}()"))
    elif isinstance(value, cst.Call) and source.paths(value.func) == {"dataclasses.field"}:
        rewrite.replace(value.func, data)
    else:
        rewrite.enclose(value, f"{data}(default=", ")")


def _is_filled_later(source: Source, field: cst.AnnAssign) -> bool:
    """None by default, and assigned somewhere: by then Flax takes the attribute for static."""
    alike = (node for node in source.nodes(cst.Attribute) if node.attr.deep_equals(field.target))
    is_none = inference.last_name(field.value) == "None"
    return is_none and any(inference.assigned_value(source, node) for node in alike)


def _is_dataclass(source: Source, owner: cst.ClassDef) -> bool:
    decorators = (getattr(d.decorator, "func", d.decorator) for d in owner.decorators)
    is_decorated = any(source.paths(node) == {"dataclasses.dataclass"} for node in decorators)
    return is_decorated and inference.is_subclass(source, owner, inference.MODULE_CLASSES)


def _is_declared(source: Source, field: cst.AnnAssign) -> bool:
    return isinstance(field.value, cst.Call) and source.api_name(field.value.func) is not None

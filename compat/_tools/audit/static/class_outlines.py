"""A file's classes, read with `ast`: there may be too many files for LibCST."""

import ast
from collections.abc import Iterator
from typing import NamedTuple


class ClassOutline(NamedTuple):
    path: str
    qualified: str
    node: ast.ClassDef


class FileOutline:
    def __init__(self, path: str, tree: ast.Module) -> None:
        self.classes = [ClassOutline(path, name, node) for name, node in _classes(tree, "")]
        self._imports: dict[str, str] = {}
        self.star_imports: list[str] = []
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._imports |= _bound_paths(node)
                if star := self._imports.pop("*", ""):
                    self.star_imports.append(star.removesuffix("*"))

    def dotted(self, node: ast.expr | None) -> str:
        """The name as it was imported, with one leading dot if that was relative. "" if no name."""
        if isinstance(node, ast.Subscript):
            return self.dotted(node.value)
        if isinstance(node, ast.Attribute):
            return (owner := self.dotted(node.value)) and f"{owner}.{node.attr}"
        return self._imports.get(node.id, node.id) if isinstance(node, ast.Name) else ""


def _classes(parent: ast.AST, prefix: str) -> Iterator[tuple[str, ast.ClassDef]]:
    """Each with its `__qualname__`."""
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.ClassDef):
            yield prefix + node.name, node
            yield from _classes(node, f"{prefix}{node.name}.")
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield from _classes(node, f"{prefix}{node.name}.<locals>.")
        elif not isinstance(node, ast.expr):
            yield from _classes(node, prefix)


def _bound_paths(node: ast.Import | ast.ImportFrom) -> dict[str, str]:
    """For each name its dotted path, with one leading dot if that is relative."""
    if isinstance(node, ast.ImportFrom):
        module = "." * bool(node.level) + (f"{node.module}." if node.module else "")
        return {alias.asname or alias.name: module + alias.name for alias in node.names}
    paths = [(a.asname, a.name if a.asname else a.name.partition(".")[0]) for a in node.names]
    return {name or path: path for name, path in paths}

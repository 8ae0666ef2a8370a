"""A file's classes, and the names that they use."""

import ast
from typing import NamedTuple

from compat._tools.syntax.source import Source


class ClassOutline(NamedTuple):
    path: str
    qualified: str
    node: ast.ClassDef


class FileOutline:
    def __init__(self, path: str, source: Source) -> None:
        self._source = source
        self.classes = [
            ClassOutline(path, self._qualified(c), c) for c in source.nodes(ast.ClassDef)
        ]
        stars = source.scopes.symbols("*").values()
        self.star_imports = [b.imported.removesuffix("*") for star in stars for b in star.bindings]

    def dotted(self, node: ast.expr | None) -> str:
        """The name as it was imported, with one leading dot if that was relative. "" if no name."""
        if isinstance(node, ast.Subscript):
            return self.dotted(node.value)
        if isinstance(node, ast.Attribute):
            return (owner := self.dotted(node.value)) and f"{owner}.{node.attr}"
        if not isinstance(node, ast.Name):
            return ""
        return imports[-1].imported if (imports := self._source.imports(node)) else node.id

    def _qualified(self, cls: ast.ClassDef) -> str:
        name = cls.name
        for around in self._source.ancestors(cls):
            if isinstance(around, ast.ClassDef):
                name = f"{around.name}.{name}"
            elif isinstance(around, ast.FunctionDef):
                name = f"{around.name}.<locals>.{name}"
        return name

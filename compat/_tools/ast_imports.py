"""What an import statement binds, for the readers that use `ast`."""

import ast


def bound_paths(node: ast.Import | ast.ImportFrom) -> dict[str, str]:
    """For each name its dotted path, with one leading dot if that is relative."""
    if isinstance(node, ast.ImportFrom):
        module = "." * bool(node.level) + (f"{node.module}." if node.module else "")
        return {alias.asname or alias.name: module + alias.name for alias in node.names}
    paths = [(a.asname, a.name if a.asname else a.name.partition(".")[0]) for a in node.names]
    return {name or path: path for name, path in paths}

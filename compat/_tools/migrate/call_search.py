"""Follow a function's calls through the project, to see what becomes of its containers.

Functions go by name, so this errs towards yes. It reads `ast`, since many of the files that it
looks into need no rewrite, and LibCST is slow.
"""

import ast
import builtins
import contextlib
import functools
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from compat._tools.ast_imports import bound_paths
from compat._tools.migrate.container_uses import Function, Tells, last_name, uses
from compat._tools.source import SourceError, decode, parse_ast

_DEFINITION = re.compile(rb"\b(?:def|class)[ \t]+(\w+)")
_LIBRARIES = sys.stdlib_module_names | {"chex", "compat", "einops", "flax", "jax", "numpy", "optax"}


_PLAIN_BASES = {"NamedTuple", "OrderedDict", "PyTreeNode", "dict", "list"}
_CONSTRUCTORS = ("__init__", "__post_init__")
_TRANSFORMING = ("compat", "flax", "jax")


class File:
    def __init__(self, text: str) -> None:
        self.uses = functools.cache(lambda f: uses(f, is_self_given=f in self._plain_methods))
        self.functions: dict[str, list[Function]] = defaultdict(list)
        """A class stands for its constructors."""
        self.values: dict[str, list[ast.expr]] = defaultdict(list)
        self.imports: dict[str, str] = {}
        """For each imported name, its dotted path."""
        self._plain_methods: set[ast.FunctionDef] = set()
        """Those of the classes that may be pytrees, and are no modules."""
        self._tree = parse_ast(text)
        statements: list[ast.AST] = [self._tree]
        for node in statements:
            statements += (c for c in ast.iter_child_nodes(node) if not isinstance(c, ast.expr))
            if isinstance(node, ast.FunctionDef):
                self.functions[node.name].append(node)
            elif isinstance(node, ast.ClassDef):
                methods = [item for item in node.body if isinstance(item, ast.FunctionDef)]
                self.functions[node.name] += (m for m in methods if m.name in _CONSTRUCTORS)
                if _PLAIN_BASES.issuperset(map(last_name, node.bases)):
                    self._plain_methods.update(m for m in methods if m.name not in _CONSTRUCTORS)
            elif isinstance(node, ast.Assign):
                for name in filter(None, map(last_name, node.targets)):
                    self.values[name].append(node.value)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                self.imports |= bound_paths(node)

    @functools.cached_property
    def callbacks(self) -> list[ast.expr]:
        """What is stored or handed on, and so may be called under any name."""
        found: list[ast.expr] = []
        for node in ast.walk(self._tree):
            match node:
                case ast.Call(callee, args, keywords):
                    if not self.origin(callee).startswith(_TRANSFORMING):
                        found += (*args, *(keyword.value for keyword in keywords))
                case ast.List(items) | ast.Tuple(items) | ast.Dict(values=items):
                    found += items
                case ast.arguments(defaults=items):
                    found += items
        return [node for node in found if isinstance(node, ast.Lambda | ast.Name)]

    def origin(self, node: ast.expr) -> str:
        """The dotted path of the import that a name starts with, or ""."""
        while isinstance(node, ast.Attribute):
            node = node.value
        return self.imports.get(node.id, "") if isinstance(node, ast.Name) else ""


class Definitions:
    """The functions in the files that are being migrated. A file is parsed when it is needed."""

    def __init__(self) -> None:
        self._paths: dict[str, list[Path]] = defaultdict(list)
        self._files: dict[Path, File | None] = {}

    def add(self, path: Path, text: bytes) -> None:
        for name in set(_DEFINITION.findall(text)):
            self._paths[name.decode()].append(path)

    def __contains__(self, name: str) -> bool:
        return name in self._paths

    def named(self, name: str, here: File) -> Iterator[tuple[Function, File]]:
        yield from ((function, here) for function in here.functions.get(name, ()))
        for path in self._paths.get(name, ()):
            if path not in self._files:
                self._files[path] = None
                with contextlib.suppress(OSError, SyntaxError, SourceError):  # told in its turn
                    self._files[path] = File(decode(path.read_bytes())[0])
            if file := self._files[path]:
                yield from ((function, file) for function in file.functions.get(name, ()))


def can_tell(function: ast.expr, file: File, definitions: Definitions, least: Tells) -> bool:
    """Whether the function, or one that it calls, tells at least that surely."""
    pending, seen = [(function, file)], set[object]()
    while pending:
        node, file = pending.pop()
        for found in _resolve(node, file, definitions, least, is_outermost=not seen):
            if found is None:
                if least is Tells.MAYBE:
                    return True
            elif found not in seen:
                seen.add(found)
                tells, callees = found[1].uses(found[0])
                if tells >= least:
                    return True
                pending += ((callee, found[1]) for callee in callees)
    return False


def _resolve(
    callee: ast.expr, file: File, definitions: Definitions, least: Tells, *, is_outermost: bool
) -> Iterable[tuple[Function, File] | None]:
    """The functions that `callee` may be. None stands for one that is not in sight."""
    pending, seen = [callee], set()
    while pending:
        node = pending.pop()
        name, origin = last_name(node), file.origin(node)
        if node in seen or origin.partition(".")[0] in _LIBRARIES:
            continue
        seen.add(node)
        match node:
            case ast.Lambda():
                yield node, file
            case ast.IfExp(_, first, second):
                pending += (first, second)
            case ast.Call(maker, args):
                # What a transform is given gets copies of its own.
                if not file.origin(maker).startswith(_TRANSFORMING):
                    pending += [maker, *(arg for arg in args if _is_function(arg, file))]
                    pending += args[:1] if last_name(maker) == "partial" else ()
            case ast.Name() if not origin and name in file.functions:
                yield from ((function, file) for function in file.functions[name])
            case ast.Name() if not origin and name not in file.values and name in vars(builtins):
                pass
            case _:
                if origin and isinstance(node, ast.Name):
                    name = origin.rpartition(".")[2]
                values = [] if origin else file.values.get(name, [])
                pending += (v for v in values if isinstance(v, ast.Call) or _is_function(v, file))
                is_found = False
                for found in definitions.named(name, file):
                    is_found = True
                    yield found
                if not is_found:
                    if origin or (is_outermost and not values):
                        yield None
                    yield from definitions.named("__call__", file)  # as for `model(batch)`
                    if least is Tells.MAYBE:
                        pending += (
                            value
                            for value in file.callbacks
                            if _is_function(value, file)
                            or file.origin(value).rpartition(".")[2] in definitions
                        )


def _is_function(node: ast.expr, file: File) -> bool:
    return isinstance(node, ast.Lambda) or last_name(node) in file.functions

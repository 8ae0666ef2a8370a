"""Find the module classes that the run never built, in files that it loaded or not."""

import ast
import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from compat._tools.audit.journal import ClassName, Hazard
from compat._tools.audit.static import nearby_files
from compat._tools.audit.static.class_outlines import ClassOutline, FileOutline
from compat._tools.audit.static.doubtful_attributes import Doubts
from compat._tools.findings.codes import Code
from compat._tools.findings.report import content_hash
from compat._tools.running import frames
from compat._tools.syntax.inference import MODULE_CLASSES, VARIABLE_CLASSES
from compat._tools.syntax.source import Source
from compat._tools.syntax.tree import SourceError, decode

_MAX_BYTES = 1_000_000
_IN_NNX = re.compile(r"(?:^|\.)nnx\.(?:\w+\.)*(\w+)$")
_NODE_CLASSES = MODULE_CLASSES | VARIABLE_CLASSES | {"Rngs", "List", "Dict", "data"}


class UnbuiltClasses:
    """`defined` is `Journal.module_classes`."""

    def __init__(
        self, defined: Mapping[ClassName, bool] | None, loaded: Collection[str], root: Path
    ) -> None:
        self._defined = dict(defined or {})
        self._contents: dict[str, bytes] = {}
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        self._files: dict[str, FileOutline] = {}
        self._by_name: dict[str, list[ClassOutline]] = defaultdict(list)
        self._modules: set[ClassOutline] = set()
        paths = set() if defined is None else set(loaded)
        if any(Path(path).is_relative_to(root) for path in paths):
            paths.update(filter(frames.is_users, nearby_files.python_files(root)))
        self._own_packages = {"", *(p for path in paths for p in Path(path).with_suffix("").parts)}
        for path in sorted(paths):
            with contextlib.suppress(OSError):
                content = Path(path).read_bytes() if os.path.getsize(path) <= _MAX_BYTES else b""
                if b"class" in content:
                    self._contents[path] = content
                    self._by_stem[Path(path).stem].append(path)
        self._find_modules()

    def sha256(self, path: str) -> str:
        return content_hash(self._contents[path])

    def hazards(self) -> Iterator[Hazard]:
        for cls in self._modules:
            if self._defined.get(ClassName(cls.path, cls.qualified)):
                continue
            if doubts := sorted({name for c in self._lineage(cls) for name in self._doubts(c)}):
                message = f"{cls.node.name} was never built in the audited run, "
                message += "so nothing is known of its containers"
                paths = tuple(f"self.{name}" for name in doubts)
                yield Hazard(cls.path, cls.node.lineno, Code.UNBUILT_CLASS, message, paths=paths)

    def _find_modules(self) -> None:
        """Parses only the files that name NNX, or a class that is known to be a module."""
        unparsed = {path: set(re.findall(rb"\w+", text)) for path, text in self._contents.items()}
        names = {b"nnx", *(name.qualified.rpartition(".")[2].encode() for name in self._defined)}
        while True:
            for path in [path for path, words in unparsed.items() if words & names]:
                del unparsed[path]
                self._parse(path)
            others = (c for f in self._files.values() for c in f.classes if c not in self._modules)
            found = list(filter(self._is_module, others))
            if not found:
                return
            self._modules.update(found)
            names.update(cls.node.name.encode() for cls in found)

    def _parse(self, path: str) -> None:
        with contextlib.suppress(SourceError):
            self._files[path] = FileOutline(path, Source(decode(self._contents[path])[0]))
            for cls in self._files[path].classes:
                self._by_name[cls.node.name].append(cls)

    def _is_module(self, cls: ClassOutline) -> bool:
        return ClassName(cls.path, cls.qualified) in self._defined or any(
            self._is_one_of(MODULE_CLASSES, cls.path, base) for base in cls.node.bases
        )

    def _is_one_of(self, nnx_classes: frozenset[str], path: str, node: ast.expr) -> bool:
        """Or one of the user's module classes."""
        name = self._files[path].dotted(node)
        if match := _IN_NNX.search(re.sub(r"^compat\.", "nnx.", name)):
            return match[1] in nnx_classes
        return not self._modules.isdisjoint(self._named(path, node))

    def _named(self, path: str, node: ast.expr) -> list[ClassOutline]:
        """The user's classes that `node` may be. A package may hand on any class of that name."""
        file = self._files[path]
        module, dot, name = file.dotted(node).rpartition(".")
        classes = self._by_name.get(name, [])
        if not dot and (own := [cls for cls in classes if cls.path == path]):
            return own
        modules = [module] if dot else file.star_imports
        if not any(module.partition(".")[0] in self._own_packages for module in modules):
            return []
        stems = {module.rstrip(".").rpartition(".")[2] for module in modules}
        # By the text, since a file whose class of that name is no module may be unparsed.
        definition = re.compile(rb"\bclass\s+%b\b" % name.encode())
        files = (p for stem in stems for p in self._by_stem.get(stem, ()))
        homes = {p for p in files if definition.search(self._contents[p])}
        return [cls for cls in classes if (cls.path in homes if homes else cls.path != path)]

    def _lineage(self, cls: ClassOutline) -> list[ClassOutline]:
        """A base's attributes may get other values in a subclass."""
        found = [cls]
        for child in found:
            bases = {c for base in child.node.bases for c in self._named(child.path, base)}
            found += bases.difference(found)
        return found

    def _doubts(self, cls: ClassOutline) -> list[str]:
        def is_node_class(node: ast.expr) -> bool:
            lineage = (c for named in self._named(cls.path, node) for c in self._lineage(named))
            names = [(cls.path, node), *((c.path, base) for c in lineage for base in c.node.bases)]
            return any(self._is_one_of(_NODE_CLASSES, *name) for name in names)

        return Doubts(self._files[cls.path], is_node_class).attributes(cls.node)

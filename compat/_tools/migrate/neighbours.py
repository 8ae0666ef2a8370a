"""What other files take from a module, which its own source does not show."""

import os
import re
from collections import defaultdict
from pathlib import Path

from compat._tools.api_names import FUNCTIONS
from compat._tools.syntax.inference import VARIABLE_CLASSES

_FROM_IMPORT = re.compile(
    rb"from(?<!\wfrom)[ \t]+[\w.]*?(\w+)[ \t]+import\b[ \t]*(\([^()]*\)|(?:\\\r?\n|[^\r\n#])*)"
)
_ATTRIBUTE = re.compile(rf"\.({'|'.join(['flax', 'nnx', *FUNCTIONS])})\b".encode())
_LAST_WORD = re.compile(rb"\b\w+\Z")
_LONGEST_FILE_NAME = 255
_IMPORTS_FLAX = re.compile(rb"\bimport\b[^\n#]*\bflax\b")
_IMPORTS_NNX = re.compile(rb"\bimport\b[^\n#]*\bnnx\b|\bfrom[ \t]+flax\.nnx\b")
_ANNOTATES = re.compile(rb"with_partitioning|\bsharding[ \t]*=")
_MADE = re.compile(rb"self\.(\w+)[^=\n(]*= *(?:nnx\.)?([A-Z]\w*)\(")
_SUBCLASS = re.compile(rb"class +(\w+)\((?:nnx\.)?(\w+)")
_FILLED = re.compile(rb"\.(?<!self\.)(\w+)(?:\[[^\]\n]*\] *= |\.(?:append|extend|insert|update)\()")
_WALKS = (b"iter_children", b"iter_graph", b"iter_modules")


class Neighbours:
    """This goes by the text and by a module's last name, so that no file has to be parsed.

    A wrong match only keeps an import, gives `compat` its spare name, or picks a plainer shim.
    """

    def __init__(self) -> None:
        self._taken: dict[bytes, set[bytes]] = defaultdict(set)
        self.has_annotations = False
        """Whether any file gives a Variable a sharding annotation."""
        self.walks_modules = False
        self._made: dict[str, set[str]] = defaultdict(set)
        """For each attribute, the classes of what some `__init__` assigns to it."""
        self._variable_classes = set(VARIABLE_CLASSES)
        self._filled: set[bytes] = set()
        self._has_own_compat = False
        self._assuming_nnx: set[Path] = set()

    def add(self, path: Path, text: bytes) -> None:
        if b"nnx" in text:
            self.has_annotations |= _ANNOTATES.search(text) is not None
            self._filled.update(_FILLED.findall(text))
            for name, cls in _MADE.findall(text):
                self._made[name.decode()].add(cls.decode())
            for cls, base in _SUBCLASS.findall(text):
                if base.decode() in self._variable_classes:
                    self._variable_classes.add(cls.decode())
        self.walks_modules |= any(name in text for name in _WALKS)
        self._has_own_compat |= _module_name(path) == "compat"
        if b"flax.nnx." in text and _IMPORTS_FLAX.search(text) and not _IMPORTS_NNX.search(text):
            self._assuming_nnx.add(path)
        for module, names in _FROM_IMPORT.findall(text):
            self._taken[module].update(re.findall(rb"\w+|\*", names))
        for found in _ATTRIBUTE.finditer(text):  # Searching from the dot is many times faster.
            dot = found.start()
            if module := _LAST_WORD.search(text, max(dot - _LONGEST_FILE_NAME, 0), dot):
                self._taken[module[0]].add(found[1])

    def may_be_variable(self, attribute: str) -> bool:
        return not self._variable_classes.isdisjoint(self._made.get(attribute, ()))

    def is_filled_from_outside(self, attribute: str) -> bool:
        return attribute.encode() in self._filled

    def others_need_nnx(self, path: Path) -> bool:
        """Whether another file says `flax.nnx.X` and leaves it to the rest to load `flax.nnx`."""
        return bool(self._assuming_nnx - {path})

    def imported_from(self, path: Path) -> set[str]:
        return {name.decode() for name in self._taken.get(os.fsencode(path.stem), ())}

    def exports_everything(self, path: Path) -> bool:
        return path.name == "__init__.py" or "*" in self.imported_from(path)

    def reserved_names(self, path: Path) -> set[str]:
        """A new global of this name would hide the project's own module from other files."""
        if path.name == "__init__.py" and any(
            os.path.exists(path.with_name(name)) for name in ("compat", "compat.py")
        ):
            return {"compat"}
        return {"compat"} if self._has_own_compat and self.exports_everything(path) else set()


def _module_name(path: Path) -> str:
    return path.resolve().parent.name if path.name == "__init__.py" else path.stem

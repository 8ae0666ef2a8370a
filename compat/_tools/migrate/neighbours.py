"""What other files take from a module, which its own source does not show."""

import os
import re
from collections import defaultdict
from pathlib import Path

from compat._tools.api_names import FUNCTIONS

_FROM_IMPORT = re.compile(
    rb"\bfrom[ \t]+[\w.]*?(\w+)[ \t]+import\b[ \t]*(\([^()]*\)|(?:\\\r?\n|[^\r\n#])*)"
)
_ATTRIBUTE = re.compile(rf"\b(\w+)\.(?=({'|'.join(['flax', 'nnx', *FUNCTIONS])})\b)".encode())


class Neighbours:
    """This goes by the text and by a module's last name, so that no file has to be parsed.

    A wrong match only keeps an import, or gives `compat` its spare name.
    """

    def __init__(self) -> None:
        self._taken: dict[bytes, set[bytes]] = defaultdict(set)
        self._has_own_compat = False

    def add(self, path: Path, text: bytes) -> None:
        self._has_own_compat |= _module_name(path) == "compat"
        for module, names in (*_FROM_IMPORT.findall(text), *_ATTRIBUTE.findall(text)):
            self._taken[module].update(re.findall(rb"\w+|\*", names))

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

"""A change as a unified diff, in the file's own encoding and line endings, for `patch -p0`."""

import difflib
import io
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

_TO_ESCAPE = re.compile(rb'[\x00-\x1f"\\]')


def unified_diff(path: Path, old: bytes, new: bytes) -> bytes:
    before, after = io.BytesIO(old).readlines(), io.BytesIO(new).readlines()
    name = _header_name(path)
    lines = [b"--- %b\n" % name, b"+++ %b\n" % name]
    for group in _NearbyMatcher(before, after).get_grouped_opcodes():
        (_, i, _, j, _), (_, _, i_end, _, j_end) = group[0], group[-1]
        lines.append(b"@@ -%d,%d +%d,%d @@\n" % (i + 1, i_end - i, j + 1, j_end - j))
        for tag, i, i_end, j, j_end in group:
            lines += ((b" " if tag == "equal" else b"-") + line for line in before[i:i_end])
            lines += (b"+" + line for line in after[j:j_end] if tag != "equal")
    unended = b"\n\\ No newline at end of file\n"
    return b"".join(line if line.endswith(b"\n") else line + unended for line in lines)


def _header_name(path: Path) -> bytes:
    """`patch` takes no absolute path and follows no link. It ends a bare name at a space."""
    real, here = path.resolve(), Path.cwd().resolve()
    name = os.fsencode((real.relative_to(here) if real.is_relative_to(here) else path).as_posix())
    if _TO_ESCAPE.search(name) or name != name.strip():
        return b'"%b"' % _TO_ESCAPE.sub(lambda found: b"\\%03o" % ord(found[0]), name)
    return name + b"\t" * (b" " in name)


class _NearbyMatcher(difflib.SequenceMatcher[bytes]):
    """Rewrites are small and move nothing. `difflib`'s own search takes quadratic time."""

    def __init__(self, old: list[bytes], new: list[bytes]) -> None:
        super().__init__(None, (), ())
        self._old, self._new = old, new

    def get_matching_blocks(self) -> list[difflib.Match]:
        return [*self._equal_stretches(), difflib.Match(len(self._old), len(self._new), 0)]

    def _equal_stretches(self) -> Iterator[difflib.Match]:
        old, new, (i, j) = self._old, self._new, self._next_equal(0, 0)
        while longest := min(len(old) - i, len(new) - j):
            size = next((n for n in range(longest) if old[i + n] != new[j + n]), longest)
            yield difflib.Match(i, j, size)
            i, j = self._next_equal(i + size, j + size)

    def _next_equal(self, old_start: int, new_start: int) -> tuple[int, int]:
        old, new = self._old, self._new
        passed_old: dict[bytes, int] = {}
        passed_new: dict[bytes, int] = {}
        ahead = range(old_start, len(old)), range(new_start, len(new))
        for i, j in itertools.zip_longest(*ahead):
            if i is not None:
                passed_old.setdefault(old[i], i)
            if j is not None:
                passed_new.setdefault(new[j], j)
                if new[j] in passed_old:
                    return passed_old[new[j]], j
            if i is not None and old[i] in passed_new:
                return i, passed_new[old[i]]
        return len(old), len(new)

"""Turn a notebook cell into plain Python whose other lines stay where they are."""

import re

from compat._tools.syntax.tree import NEWLINE, parse_quietly

# Cell magics that run their body as Python, in the notebook's namespace.
_PYTHON_CELL = re.compile(r"%%(capture|debug|prun|time|timeit)\b")
_MAGIC = re.compile(
    r"""(?P<indent>\s*)(
        (?P<targets>[\w(\[*][^=]*=\s*)?[%!].*             # %magic, !shell, x = !shell
        | \?.* | [\w.*]+\?\??\s*                          # help
        | (pip|conda|cd|ls|cat|mkdir|rm|cp|mv|env|load_ext|matplotlib|run)\s.*  # without their %
    )""",
    re.VERBOSE,
)
_PROMPT = re.compile(r"[ \t]*(>>>|In \[\d+\]:)( |$)")
_LATER_PROMPT = re.compile(rf"{_PROMPT.pattern}|[ \t]*\.{{3,}}:?( |$)")


def split_margins(cell: str) -> tuple[list[str], str]:
    """What IPython strips from each line of pasted code, a prompt or an indent, and the rest."""
    lines = NEWLINE.split(cell)
    first = next((line for line in lines if line.strip()), "")
    indent = first[: len(first) - len(first.lstrip(" \t"))]
    margin = _LATER_PROMPT if _PROMPT.match(first) else re.compile(indent)
    margins = [match[0] if (match := margin.match(line)) else "" for line in lines]
    return margins, "\n".join(map(str.removeprefix, lines, margins))


def mask_magics(cell: str) -> tuple[str, str]:
    """The cell as Python, and the text that was masked. Raises SyntaxError if it is neither."""
    lines = NEWLINE.split(cell)
    first = next((line.strip() for line in lines if line.strip()), "")
    if first.startswith("%%") and not _PYTHON_CELL.match(first):
        return "\n" * (len(lines) - 1), cell
    hidden: list[str] = []
    # Only a line that Python rejects is a magic: `% 2` may continue an expression or a string.
    while True:
        try:
            parse_quietly("\n".join(lines))
            return "\n".join(lines), "\n".join(hidden)
        except SyntaxError as error:
            index = min(error.lineno or 1, len(lines)) - 1
            magic = _MAGIC.fullmatch(lines[index])
            if magic is None:
                raise
        hidden.append(lines[index])
        lines[index] = f"{magic['indent']}{magic['targets'] or ''}..."
        while hidden[-1].endswith("\\") and index + 1 < len(lines):
            index += 1
            hidden.append(lines[index])
            lines[index] = ""

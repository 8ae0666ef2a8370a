"""Find where values stand in JSON text, so that one can change and the rest keep its bytes."""

import json
import re
from collections.abc import Iterator

_SEPARATORS = re.compile(r"[\s,:]*")
_DECODER = json.JSONDecoder()


def items(text: str, container: slice) -> Iterator[slice]:
    """The items of an array, or the keys and values of an object in turn. `text` is valid JSON."""
    position = container.start + 1
    while True:
        gap = _SEPARATORS.match(text, position)
        assert gap is not None
        if text[gap.end()] in "]}":
            return
        _, position = _DECODER.raw_decode(text, gap.end())
        yield slice(gap.end(), position)


def member(text: str, container: slice, key: str) -> slice:
    """The value of `key` in an object."""
    parts = list(items(text, container))
    return {json.loads(text[k]): v for k, v in zip(parts[::2], parts[1::2], strict=True)}[key]

"""Give the program other source than is on disk, under the same paths."""

import ast
import importlib.util
import linecache
import os
from collections.abc import Callable, Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from compat._tools.running import frames

Instrument = Callable[[ast.Module, str], None]


def install(
    contents: Mapping[str, bytes], loaded: list[str], instrument: Instrument | None
) -> None:
    """For good. No bytecode of the user's files is read or written."""
    get_data, path_stats, read_bytes = (
        SourceFileLoader.get_data,
        SourceFileLoader.path_stats,
        Path.read_bytes,
    )
    source_to_code = SourceFileLoader.source_to_code

    def overlaid_data(loader: SourceFileLoader, path: str) -> bytes:
        if (content := contents.get(real := os.path.realpath(path))) is None:
            return get_data(loader, path)
        loaded.append(real)
        lines = importlib.util.decode_source(content).splitlines(keepends=True)
        linecache.cache[path] = len(content), None, lines, path
        return content

    def stats(loader: SourceFileLoader, path: str) -> Mapping[str, Any]:
        if frames.is_users(path):
            raise OSError  # This tells the loader to do without a cache.
        return path_stats(loader, path)

    def to_code(
        loader: SourceFileLoader, data: Any, path: str, *args: Any, **options: Any
    ) -> CodeType:
        if instrument and frames.is_users(path):
            instrument(data := ast.parse(data, path), os.path.realpath(path))
        return source_to_code(loader, data, path, *args, **options)

    def overlaid_bytes(path: Path) -> bytes:
        content = contents.get(os.path.realpath(path))
        return read_bytes(path) if content is None else content

    for name, method in (
        ("get_data", overlaid_data),
        ("path_stats", stats),
        ("source_to_code", to_code),
    ):
        setattr(SourceFileLoader, name, method)
    Path.read_bytes = overlaid_bytes  # type: ignore[method-assign, assignment]
    # pytest would read a test's file itself, to rewrite its assertions.
    os.environ["PYTEST_ADDOPTS"] = f"{os.environ.get('PYTEST_ADDOPTS', '')} --assert=plain"

"""The oldest supported releases. Checked before they are imported, since that can fail oddly."""

import importlib
import importlib.metadata
import re

from tree_mode.errors import VersionError

FLOORS = {"jax": "0.4.35", "flax": "0.10.2"}


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]


def _installed(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None  # a source tree on the path has no metadata


def require_supported_versions() -> None:
    found = {name: _installed(name) for name in FLOORS}
    old = [
        f"{name}>={FLOORS[name]} (found {version})"
        for name, version in found.items()
        if version and _numbers(version) < _numbers(FLOORS[name])
    ]
    if old:
        raise VersionError(f"nnx-compat requires {' and '.join(old)}. Upgrade with pip.")
    try:
        importlib.import_module("flax.nnx")
    except (ImportError, AttributeError) as error:
        raise VersionError(
            f"flax {found['flax']} cannot be imported with jax {found['jax']}: {error}. "
            "Flax does not cap JAX, so pin the two together."
        ) from error

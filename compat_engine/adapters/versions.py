"""The supported releases. Checked before they are imported, since that can fail oddly."""

import importlib
import importlib.metadata

from packaging.requirements import Requirement
from packaging.version import Version

from compat_engine.errors import VersionError

FLOORS = {"jax": "0.4.35", "flax": "0.10.2"}

_FLAX_BY_JAX = {
    "0.4.35": ["0.10.2"],
    "0.4.38": ["0.10.4"],
    "0.6.2": ["0.10.3", "0.10.5", "0.10.6", "0.10.7", "0.11.0", "0.11.1", "0.11.2"],
    "0.7.2": ["0.12.0"],
    "0.8.3": ["0.12.1", "0.12.2", "0.12.3", "0.12.4", "0.12.5"],
    "0.9.2": ["0.12.6"],
    "0.10.2": ["0.12.7", "0.12.8"],
    "0.11.1": ["0.12.9"],
    "0.11.2": ["0.12.10"],
    "0.12.1": ["0.12.11", "0.12.12"],
}
TESTED_JAX = {flax: jax for jax, releases in _FLAX_BY_JAX.items() for flax in releases}
"""For each Flax release a JAX that works with it, so that an error need not ask for a new Flax."""


def _installed(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None  # a source tree on the path has no metadata


def _newest_tested_pair() -> list[str]:
    """The pins of the `tested` extra for this Python."""
    lines = importlib.metadata.requires("nnx-compat") if _installed("nnx-compat") else None
    return [
        f"{pin.name}{pin.specifier}"
        for pin in map(Requirement, lines or ())
        if pin.marker and pin.marker.evaluate({"extra": "tested"})
    ]


def _remedy(flax: str | None) -> str:
    """A pair that works. It keeps the installed Flax if it can: programs depend on that most."""
    pins = [] if flax in TESTED_JAX else _newest_tested_pair()
    if not pins:
        flax = flax if flax in TESTED_JAX else max(TESTED_JAX, key=Version)
        pins = [f"flax=={flax}", f"jax=={TESTED_JAX[flax]}"]
    return f"This pair is tested to work:\n  python -m pip install {' '.join(pins)}"


def require_supported_versions() -> None:
    found = {name: _installed(name) for name in FLOORS}
    old = [
        f"{name}>={FLOORS[name]} (found {version})"
        for name, version in found.items()
        if version and Version(version).release < Version(FLOORS[name]).release
    ]
    if old:
        raise VersionError(f"nnx-compat requires {' and '.join(old)}. {_remedy(found['flax'])}")
    try:
        # Some pairs import, and fail only when the first Variable notes its trace.
        importlib.import_module("flax.nnx").tracers.TraceState()
    except (ImportError, AttributeError, TypeError) as error:
        raise VersionError(
            f"flax {found['flax']} does not work with jax {found['jax']}: {error}. "
            f"Flax does not cap JAX, so pin the two together. {_remedy(found['flax'])}"
        ) from error

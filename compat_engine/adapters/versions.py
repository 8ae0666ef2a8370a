"""The supported releases. Checked before they are imported, since that can fail oddly."""

import contextlib
import importlib
import importlib.metadata
import sys
from collections.abc import Iterator
from types import ModuleType

from packaging.requirements import Requirement
from packaging.version import Version

from compat_engine.errors import VersionError

# An earlier Flax fails on the lazy annotations of Python 3.14.
FLOORS = {"jax": "0.4.35", "flax": "0.12.3" if sys.version_info >= (3, 14) else "0.10.2"}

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
    "0.12.1": ["0.12.12"],  # 0.12.11 is yanked
}
TESTED_JAX = {flax: jax for jax, releases in _FLAX_BY_JAX.items() for flax in releases}
"""For each Flax release a JAX that works with it, so that an error need not ask for a new Flax."""

TESTED_ORBAX = {"0.4.35": "0.11.5", "0.6.0": "0.11.39", "0.7.0": "0.12.13"}
"""From each of these JAX releases on, an Orbax that works with it."""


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
        if pin.marker and pin.marker.evaluate({"extra": "tested"}) and "extra" in str(pin.marker)
    ]


def _tested_pair(flax: str | None) -> list[str]:
    """A pair that works. It keeps the installed Flax if it can: programs depend on that most."""
    if flax not in TESTED_JAX or Version(flax) < Version(FLOORS["flax"]):
        if pins := _newest_tested_pair():
            return pins
        flax = max(TESTED_JAX, key=Version)
    return [f"flax=={flax}", f"jax=={TESTED_JAX[flax]}"]


def _remedy(flax: str | None) -> str:
    return f"This pair is tested to work:\n  python -m pip install {' '.join(_tested_pair(flax))}"


def _orbax_error(error: BaseException) -> VersionError:
    """Its remedy keeps the installed JAX, unless that is newer than any that is tested."""
    jax, orbax = _installed("jax"), _installed("orbax-checkpoint")
    if jax and Version(jax) <= max(map(Version, _FLAX_BY_JAX)):
        pins, release = [f"jax=={jax}"], Version(jax).release
        since = [first for first in TESTED_ORBAX if Version(first).release <= release]
    else:
        pins, since = _tested_pair(None), list(TESTED_ORBAX)
    return VersionError(
        f"orbax-checkpoint {orbax} does not work with jax {jax}: {error}. These work together:\n"
        f"  python -m pip install {' '.join(pins)} orbax-checkpoint=={TESTED_ORBAX[since[-1]]}"
    )


@contextlib.contextmanager
def importing_orbax() -> Iterator[None]:
    """Orbax does not cap JAX, and an old one names what a new JAX has removed."""
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        raise _orbax_error(error) from error


def require_orbax_fits_jax(failure: BaseException) -> None:
    """Raise if Orbax failed for a name that JAX lacks. Its floor for JAX is at times too low."""
    for error in filter(None, (failure, failure.__cause__)):
        module = None
        if isinstance(error, ImportError):
            module = error.name
        elif isinstance(error, AttributeError) and isinstance(error.obj, ModuleType):
            module = error.obj.__name__
        if module and module.partition(".")[0] in ("jax", "jaxlib"):
            raise _orbax_error(error) from failure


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

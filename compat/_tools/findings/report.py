"""The JSON that `compat audit --output` writes and `compat migrate --audit` reads.

Each class is a JSON object and each field a key. A field with a default may be absent. Readers
ignore keys and finding codes that they do not know, so both can be added within a version;
`version` changes only when an existing key changes its meaning.
"""

import dataclasses
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Literal

import msgspec

from compat._tools.atomic import write_atomically
from compat._tools.errors import ToolError

VERSION = 1

ModeName = Literal["tree", "shared", "legacy"]
MODES: tuple[ModeName, ...] = ("tree", "shared", "legacy")
"""From the narrowest to the widest."""


def widest(modes: Iterable[ModeName]) -> ModeName:
    return max(modes, key=MODES.index, default="tree")


@dataclass(frozen=True, kw_only=True)
class Location:
    """Where a name stands in the source: `jit` in `@nnx.jit`, `update` in `opt.update(grads)`."""

    file: str
    """A key of `Report.files`."""
    line: int
    """Counted from 1."""
    column: int | None = None
    """Of the name's first character, in characters from 1. It tells apart two uses of one name on
    a line. Without it, the record is about every such use on the line."""


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One thing that a call did, and that a narrower mode or a newer Flax treats differently."""

    code: str
    """The id of a `codes.Code`, such as `NC101`."""
    message: str = ""
    paths: list[str] = field(default_factory=list)
    """The objects concerned, from the parameter's name on: `model.encoder.kernel`."""
    fix: str = ""
    """The rewrite for this case."""


@dataclass(frozen=True, kw_only=True)
class GradFacts:
    """What a `grad` or `value_and_grad` site differentiated, over all of its calls."""

    modules: bool
    """A differentiated argument held a module, so only `wrt=` keeps the gradient's type."""
    diff_state: bool = False
    """`argnums` held a `DiffState`."""
    wrt_is_equivalent: bool = True
    """One `wrt=` (the DiffState's filter, or else `nnx.Param`) gives the gradients that every call
    got. False if the filters differ by argument, or a bare Variable does not match."""


@dataclass(frozen=True, kw_only=True)
class Site(Location):
    """A transform in the user's code whose function ran."""

    transform: str
    """One of `api_names.ALL_TRANSFORMS`, however the source spells it."""
    needs: ModeName
    """The narrowest mode that keeps the results, once `wrt=` is added where `grad` says that it is
    equivalent and the `optimizers` no longer hold their models."""
    findings: list[Finding] = field(default_factory=list)
    function: str = ""
    """The name of the function that was transformed."""
    calls: int = 1
    """The calls seen. Inside another transform, that is one per trace."""
    grad: GradFacts | None = None
    optimizers: list[Location] = field(default_factory=list)
    """The `Report.optimizers` that were among the arguments. `needs` disregards their reference to
    the model, so migrate pins the site if it cannot rewrite one of them."""


@dataclass(frozen=True, kw_only=True)
class IdleSite(Location):
    """A transform or graph function that never ran, in a file that was loaded."""

    name: str


@dataclass(frozen=True, kw_only=True)
class GraphCall(Location):
    """A call that ran, of one of `api_names.GRAPH_FUNCTIONS` or of `Optimizer`."""

    name: str
    needs_graph: bool
    """Tree mode would refuse what it was given: shared references, or an object that is no pytree.
    For an `Optimizer`, that includes the model at each `update`."""
    findings: list[Finding] = field(default_factory=list)
    calls: int = 1
    optimizers: list[Location] = field(default_factory=list)
    """As in `Site`."""


@dataclass(frozen=True, kw_only=True)
class OptimizerUse(Location):
    """A place that relies on an optimizer holding its model."""

    kind: Literal["update", "model", "carrier"]
    """`update`: a call of `update`. `model`: the user's code reads `.model`. `carrier`: a transform
    or graph function got the optimizer without its model, as in `nnx.state(optimizer)`."""
    model_names: list[str] = field(default_factory=list)
    """The expressions that were the optimizer's model (by `is`) here on every visit, best first:
    names such as `model`, or attributes of a name such as `self.model`."""


@dataclass(frozen=True, kw_only=True)
class OptimizerRecord(Location):
    """The optimizers made by one call of a Flax 0.10 `Optimizer`, and their copies in traces."""

    subclass: str | None = None
    """The name of the user's subclass, if it is one."""
    uses: list[OptimizerUse] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class ContainerRecord(Location):
    """An assignment to a module's attribute that Flax 0.12 takes for static, though it comes to
    hold modules, Variables or arrays. The location is that of the attribute's name."""

    class_name: str
    attribute: str
    kind: Literal["list", "dict", "other"]
    """`list`, or `dict` with string keys: exactly that type, with no such container inside.
    `other`: a tuple, a nested container, other keys, a None that a module replaces later, or
    state that replaces another static value."""


@dataclass(frozen=True, kw_only=True)
class LayerRecord(Location):
    """A call that made one of Flax's layers, which kept the caller's `Rngs` as up to Flax 0.10."""

    class_name: str
    """Such as `Dropout`, or `Dropout in MODULE` if a library's code made it."""


@dataclass(frozen=True, kw_only=True)
class VariableUse(Location):
    """A line that did to a Variable what Flax 0.12 refuses."""

    metadata: str
    """The metadata that it set by assignment. Empty for an in-place operator, such as `+=`."""


@dataclass(frozen=True, kw_only=True)
class Hazard(Finding, Location):
    """A line that may not survive the upgrade, as the run shows: NC206, and NC209 to NC213. For
    NC212 it is the line of the class, and `paths` has the attributes that are in doubt."""


@dataclass(frozen=True, kw_only=True)
class SourceChange(Finding, Location):
    """A line that a later Flax breaks or changes, as the source shows. Migrate does not read these:
    its rules are what found them."""


@dataclass(frozen=True, kw_only=True)
class FileRecord:
    sha256: str
    """`content_hash` of the file's bytes. Empty if the file changed while the program ran."""
    loaded: bool = True
    """False for a file that is listed only for its module classes (NC212)."""


@dataclass(frozen=True, kw_only=True)
class Environment:
    """What the program ran on."""

    python: str = ""
    flax: str = ""
    jax: str = ""
    compat: str = ""
    flax_copies_state: bool
    """This Flax's `state`, `split` and `merge` copy Variables, as up to Flax 0.10."""


@dataclass(frozen=True, kw_only=True)
class Report:
    """One audited run."""

    version: int = VERSION
    sites: list[Site]
    """The transform sites that ran, and nothing else."""
    not_exercised: list[IdleSite] = field(default_factory=list)
    graph_calls: list[GraphCall] = field(default_factory=list)
    optimizers: list[OptimizerRecord] = field(default_factory=list)
    containers: list[ContainerRecord] = field(default_factory=list)
    rng_layers: list[LayerRecord] = field(default_factory=list)
    variable_uses: list[VariableUse] = field(default_factory=list)
    hazards: list[Hazard] = field(default_factory=list)
    source_changes: list[SourceChange] = field(default_factory=list)
    stable_saves: list[Location] = field(default_factory=list)
    """The lines that saved or loaded state whose paths no later Flax changes."""
    files: dict[str, FileRecord]
    """Every file of the user's that was loaded or that a record names, by its path from `root`,
    with forward slashes."""
    root: str = "."
    """The folder in which the audit ran. In the JSON it is relative to the JSON file's folder, so
    the two can move together; in memory it is absolute or relative to the working directory."""
    environment: Environment
    command: list[str] = field(default_factory=list)
    """The script, or `-m` and the module, and then the arguments."""
    completed: bool = True
    """False if the program failed, so that the findings cover only a part of the run."""

    def locations(self) -> Iterator[Location]:
        """Every record that names a file."""
        yield from (*self.sites, *self.not_exercised, *self.graph_calls, *self.containers)
        yield from (*self.rng_layers, *self.variable_uses, *self.hazards, *self.stable_saves)
        yield from self.source_changes
        for optimizer in self.optimizers:
            yield from (optimizer, *optimizer.uses)


def content_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def to_json(report: Report) -> str:
    return json.dumps(dataclasses.asdict(report), indent=2) + "\n"


def is_report(file: BinaryIO) -> bool:
    """Of any version."""
    if file.read(1) != b"{":  # so that a large file of another kind is not read
        return False
    try:
        document = json.loads(b"{" + file.read())
    except (ValueError, RecursionError):
        return False
    return {"version", "sites", "files"}.issubset(document)


def write_report(report: Report, path: Path) -> None:
    root = Path(report.root).resolve()
    if root.drive == path.resolve().drive:
        root = Path(os.path.relpath(root, path.resolve().parent))
    try:
        write_atomically(path, to_json(dataclasses.replace(report, root=root.as_posix())).encode())
    except OSError as error:
        raise ToolError(f"{path}: cannot write the audit: {error.strerror}") from error


def read_report(path: Path) -> Report:
    """Read and check an audit. The `root` of the result is absolute."""
    try:
        report = _validate(json.loads(path.read_bytes()))
        return dataclasses.replace(
            report, root=str((path.resolve().parent / report.root).resolve())
        )
    except OSError as error:
        raise ToolError(f"{path}: cannot read the audit: {error.strerror}") from error
    except msgspec.ValidationError as error:
        raise ToolError(f"{path}: not a usable audit: {error}") from error
    except (ValueError, RecursionError) as error:
        raise ToolError(f"{path}: not the JSON of `compat audit --output`: {error}") from error


def _validate(document: object) -> Report:
    if not isinstance(document, dict) or "version" not in document:
        raise msgspec.ValidationError(
            'expected an object with a "version", from `compat audit --output`'
        )
    if document["version"] != VERSION:
        raise msgspec.ValidationError(
            f"its version is {document['version']!r} and this release reads version {VERSION}; "
            "audit and migrate with the same release of nnx-compat"
        )
    report = msgspec.convert(document, Report)
    for location in report.locations():
        if location.file not in report.files:
            raise msgspec.ValidationError(f'{location.file!r} has no hash under "files"')
        if location.line < 1 or (location.column is not None and location.column < 1):
            raise msgspec.ValidationError(f"a line or column in {location.file!r} is below 1")
    return report

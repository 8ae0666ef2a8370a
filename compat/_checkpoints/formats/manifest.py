"""Layout 2: the arrays that Orbax stores, and a manifest that describes them and holds the rest."""

import contextlib
import dataclasses
import json
from collections import defaultdict
from typing import Any

import jax
import numpy as np

from compat._checkpoints.contents import plain_values
from compat._checkpoints.contents.arrays import ArrayType, Form
from compat._checkpoints.contents.keys import VALUE, Key
from compat._checkpoints.contents.object_tree import ObjectTree, Part
from compat._checkpoints.contents.plain_values import InlineArray
from compat._checkpoints.contents.sources import InFile, Source
from compat._checkpoints.formats import checksums
from compat._checkpoints.storage import processes
from compat_engine.adapters import flax as flax_adapter, jax_adapter
from compat_engine.errors import CheckpointError
from compat_engine.objects.layout import listing

LAYOUT = 2
_LAYOUT_KEY, _STREAMS_KEY = "nnx_compat_layout", "layers_fork_rngs"
_TEXT_KEY, _CHECKSUM_KEY = "manifest", "manifest_checksum"

_Sections = dict[str, list[tuple[Key, object]]]
"""The tables of a manifest. A row is a path, and what is there."""


@dataclasses.dataclass
class Snapshot:
    """What some objects hold at this moment. Orbax copies the arrays before its `save` returns."""

    arrays: dict[Key, object]
    metadata: dict[str, object]


def _name_in_orbax(key: Key) -> Key:
    """TensorStore takes a name for a folder's, so it can neither be empty nor end in a slash."""
    return (*key[:-1], f"{key[-1]}_") if key and key[-1][-1:] in ("", "/") else key


def _for_orbax(part: Part, tree: ObjectTree, is_one_of_several: bool) -> object:
    value = part.obj
    assert part.type
    if part.type.form is Form.NUMBER:
        return value
    if part.type.form is Form.REF:
        value = value[...]
    if jax_adapter.is_abstract(value):
        raise CheckpointError(f"`{tree.name(part)}` is abstract: it has no values to save.")
    if isinstance(value, jax.Array) and value.is_deleted():
        raise CheckpointError(
            f"`{tree.name(part)}` was deleted, probably by donation, and cannot be saved."
        )
    if part.type.key_impl:
        value = jax.random.key_data(value)
    if not plain_values.is_storable_array(value):
        raise _refusal(part, tree)
    if isinstance(value, jax.Array) and not (is_one_of_several and value.is_fully_addressable):
        return value
    return np.asarray(value)  # with several processes, Orbax takes no JAX array that lies on one


def _refusal(part: Part, tree: ObjectTree) -> CheckpointError:
    dtype = f" of {part.type.dtype}" if part.type else ""
    return CheckpointError(
        f"`{tree.name(part)}` is a {type(part.obj).__name__}{dtype}, and cannot be saved. A "
        "checkpoint holds arrays of numbers, numbers, text, None and random generators. Pass what "
        "it holds in those types, or leave it out."
    )


def _outline(container: Any) -> object:
    """Its type and keys."""
    if isinstance(container, dict):
        (blank := container.copy()).update(dict.fromkeys(container))
    else:
        extra = [container.maxlen] if hasattr(container, "maxlen") else []
        blank = type(container)([None] * len(container), *extra)
    return plain_values.encode(blank)


def _describe(node: object) -> tuple[dict[Key, object], _Sections]:
    tree = ObjectTree(node, "node", is_saved=True)
    if not tree.leaves or (tree.root.snapshot is not None and not node):
        raise CheckpointError("`node` holds no arrays, so there is nothing to save.")
    is_one_of_several = jax.process_count() > 1
    stored: dict[Key, object] = {}
    names: dict[str, Part] = {}
    manifest: _Sections = {
        "arrays": [],
        "values": [],
        "containers": [],
        "links": [*tree.links()],
    }
    for part in tree.parts:
        if part.entry:
            if part.is_data and part.entry.cls in plain_values.CONTAINERS:
                with contextlib.suppress(plain_values.NotPlain):  # then a target needs its keys
                    manifest["containers"].append((part.key, _outline(part.obj)))
        elif part.type and not (type(part.obj) is int and part.obj.bit_length() > 63):
            manifest["arrays"].append((part.key, part.type.to_json()))
            if part.type.bytes:  # Orbax cannot store the others
                stored[name := _name_in_orbax(part.key)] = _for_orbax(part, tree, is_one_of_several)
                if (other := names.setdefault(".".join(name), part)) is not part:
                    raise tree.name_clash(other, part)
        else:
            try:
                encoded = (
                    plain_values.encode_leaf(part.obj) if part.snapshot is None else part.snapshot
                )
            except plain_values.NotPlain:
                raise _refusal(part, tree) from None
            manifest["values"].append((part.key, encoded))
    return stored, manifest


def _require_processes_agree(stored: dict[Key, object], manifest: _Sections) -> None:
    """Only the first process writes what is not a global array."""
    if jax.__version_info__ < (0, 5):
        raise CheckpointError("Orbax needs JAX 0.5 to save from several processes. Upgrade JAX.")
    sums = {}
    for key, *rest in (row for rows in manifest.values() for row in rows):
        data, value = json.dumps(rest).encode(), stored.get(_name_in_orbax(key))
        if value is not None and not isinstance(value, jax.Array):
            data += np.asarray(value).tobytes()
        sums["/".join(key)] = checksums.of_bytes(data)
    if len(set(processes.gather(checksums.of_bytes(json.dumps(sums).encode())))) == 1:
        return
    each = processes.gather(sums)
    names = {name for own in each for name in own if any(o.get(name) != own[name] for o in each)}
    raise CheckpointError(
        "These differ between the processes, and only one value could be kept:"
        f"{listing(sorted(names))}Make each a global array, or leave it out."
    )


def take(node: object) -> Snapshot:
    """Raises for all that cannot be saved."""
    stored, manifest = processes.together(lambda: _describe(node))
    if jax.process_count() > 1:
        _require_processes_agree(stored, manifest)
    about = {"processes": jax.process_count(), _STREAMS_KEY: flax_adapter.STATE_HOLDS_VARIABLES}
    text = json.dumps(manifest | about, separators=(",", ":"))
    checksum = checksums.of_bytes(text.encode())
    metadata = {_LAYOUT_KEY: LAYOUT, _TEXT_KEY: text, _CHECKSUM_KEY: checksum}
    if not stored:  # Orbax refuses an empty tree
        stored[("nothing",)] = 0
    return Snapshot(stored, metadata)


def _aliases(links: list[tuple[Key, Key]], homes: dict[Key, Key]) -> dict[Key, Key]:
    """The paths that take one more link. All paths could be endless, or exponentially many."""
    others: dict[Key, list[Key]] = defaultdict(list)
    for link, first in links:
        if link[: len(first)] != first:
            others[first].append(link)
    return {
        link + key[length:]: home
        for key, home in homes.items()
        for length in range(len(key) + 1)
        for link in others.get(key[:length], ())
    }


def read(metadata: object) -> tuple[Source, int | None]:
    """From Orbax's custom metadata. The number of processes that wrote it, if it has a manifest."""
    metadata = metadata if isinstance(metadata, dict) else {}
    layout = metadata.get(_LAYOUT_KEY)
    if isinstance(layout, int) and layout > LAYOUT:
        raise CheckpointError("A later nnx-compat wrote this checkpoint. Upgrade to restore it.")
    if layout != LAYOUT and _CHECKSUM_KEY not in metadata:
        return Source(layout=layout, is_from_later_flax=bool(metadata.get(_STREAMS_KEY))), None
    if checksums.of_bytes(metadata[_TEXT_KEY].encode()) != metadata[_CHECKSUM_KEY]:
        raise ValueError("its manifest differs from what was written")
    manifest = json.loads(metadata[_TEXT_KEY])
    source = Source(layout=LAYOUT, is_from_later_flax=manifest[_STREAMS_KEY])
    for key, outline in manifest["containers"]:
        source.containers[tuple(key)] = plain_values.decode(outline)
    for key, fields in manifest["arrays"]:
        key, stored = tuple(key), ArrayType.from_json(fields)
        if stored.bytes:
            source.add(InFile(stored, _name_in_orbax(key)), key)
        else:
            source.add(InlineArray(stored, np.empty(stored.shape, stored.dtype)), key)
    for key, encoded in manifest["values"]:
        source.add(plain_values.decode(encoded), tuple(key))
    links = [(tuple(link), tuple(first)) for link, first in manifest["links"]]
    own = {key: key for key in source.values}
    variables = [(link, first) for link, first in links if (*first, VALUE) in own]
    source.aliases = _aliases(links, own | _aliases(variables, own))
    return source, manifest["processes"]

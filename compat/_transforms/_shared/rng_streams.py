"""Finding the RNG streams inside any objects, and giving them temporary keys."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from compat._core.call import difference_warnings
from compat._core.call.lifting import TransformedModule
from compat._core.call.public import Omitted, user_facing
from compat._core.function import Function
from compat._core.modes.choice import Flags
from compat_engine.adapters import flax as flax_adapter, jax_adapter
from compat_engine.changes.targets import check_trace_level
from compat_engine.errors import ArgumentError
from compat_engine.objects import kinds
from compat_engine.objects.layout import Flat
from compat_engine.objects.paths import Path, state_paths
from compat_engine.objects.rebuild import rebuild_around, rebuild_below
from compat_engine.objects.walk import walk
from compat_engine.prefixes.rules import Filter

nnx = flax_adapter.nnx


class Stream(Protocol):
    """An `nnx.RngStream`, on every release of Flax."""

    key: Any
    count: Any


Splits = int | tuple[int, ...]
Derive = Callable[[jax.Array], jax.Array]
"""From a key drawn from a stream to the stream's temporary key."""
Choose = Callable[[Path, Stream], Derive | None]
NO_NODE: object = Omitted.OMITTED


def read(variable: object) -> Any:
    value = flax_adapter.raw_value(variable)
    return value[...] if jax_adapter.is_ref(value) else value


def _fits_ref(held: Any, value: Any) -> bool:
    return jax_adapter.is_ref(held) and (held.shape, held.dtype) == (value.shape, value.dtype)


def _replace(variable: object, value: object) -> None:
    """Unlike an assignment, this may change the shape. A ref gives way to another."""
    is_ref = jax_adapter.is_ref(flax_adapter.raw_value(variable))
    needs_ref = is_ref and not jax_adapter.is_ref(value)
    flax_adapter.set_raw_value(variable, jax_adapter.new_ref(value) if needs_ref else value)


def write(variable: object, value: object) -> None:
    """Into the ref if there is one that fits, since only that is seen outside a plain `jax.jit`."""
    held = flax_adapter.raw_value(variable)
    if not jax_adapter.is_ref(value) and _fits_ref(held, value):
        held[...] = value
    else:
        _replace(variable, value)


def restart(stream: Stream, key: jax.Array, put: Callable[[object, object], None] = write) -> None:
    put(stream.key, key)
    put(stream.count, jnp.zeros(key.shape, jnp.uint32))


def restore(backups: Iterable[Sequence[Any]]) -> None:
    for stream, key, *count in backups:
        write(stream.key, key)
        if count:
            write(stream.count, *count)


def check_may_write(flat: Flat, streams: Iterable[int], refs_too: bool) -> None:
    """A write into a ref is allowed from any trace."""
    entries, objects = flat.layout.entries, flat.objects
    variables = [
        slot
        for index in streams
        for slot in entries[index].slots
        if slot >= 0 and entries[slot].kind in kinds.VARIABLES
    ]
    held = ((index, flax_adapter.raw_value(objects[index])) for index in variables)
    check_trace_level(flat, [i for i, value in held if refs_too or not jax_adapter.is_ref(value)])


def checked_walk(node: object, flags: Flags) -> Flat:
    flat = walk([node], ["node"])
    flags.mode().backend.check_inputs(flat.layout)
    return flat


def streams_in(flat: Flat) -> Iterator[tuple[int, Path, Stream]]:
    for index, path in state_paths(flat.layout, flat.layout.roots[0], containers=True).items():
        if issubclass(flat.layout.entries[index].cls, nnx.RngStream):
            yield index, path, flat.objects[index]


class _Write(NamedTuple):
    variable: object
    before: object
    after: object


class _Draw(NamedTuple):
    stream: Stream
    derived: jax.Array
    writes: list[_Write]


class Backups(Sequence[tuple[Any, ...]]):
    """`(stream, key, count)` for each changed stream. As a `with` block it restores them."""

    def __init__(self, draws: Sequence[_Draw]) -> None:
        """Makes the draws, and gives the streams their temporary keys. Refs are set aside whole."""
        self._writes = [change for draw in draws for change in draw.writes]
        for change in self._writes:
            write(change.variable, change.after)
        held = flax_adapter.raw_value
        self._items = [(d.stream, held(d.stream.key), held(d.stream.count)) for d in draws]
        for draw in draws:
            restart(draw.stream, draw.derived, _replace)

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    def __len__(self) -> int:
        return len(self._items)

    def __enter__(self) -> "Backups":
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        restore(self)
        for change in self._writes if failure else ():
            write(change.variable, change.before)


def _try_draw(flat: Flat, index: int, derive: Derive) -> _Draw:
    """Calls a copy of the stream, since a subclass may draw in its own way."""
    layout, objects = flat.layout, flat.objects
    below = [i for i in layout.below(index) if layout.entries[i].kind in kinds.VARIABLES]
    before = {i: read(objects[i]) for i in below}
    leaves = {i: objects[i] for i in layout.leaves_below(index)}
    leaves |= {i: jax_adapter.new_ref(x[...]) for i, x in leaves.items() if jax_adapter.is_ref(x)}
    stream, *copies = rebuild_below(layout, [index, *below], leaves)
    derived = derive(stream())
    after = zip(below, map(read, copies), strict=True)
    writes = [_Write(objects[i], before[i], value) for i, value in after if value is not before[i]]
    return _Draw(objects[index], derived, writes)


def _draw(flat: Flat, choose: Choose, is_lasting: bool = False) -> list[_Draw]:
    """Work out every new key. Nothing is written yet, so a failure changes nothing."""
    draws = {}
    for index, path, stream in streams_in(flat):
        if derive := choose(path, stream):
            if shape := read(stream.key).shape:
                raise ArgumentError(
                    f"The stream `{flat.layout.name(index)}` is already split, to the shape "
                    f"{shape}. Leave it out with `only=`, or split it inside the `vmap`."
                )
            draws[index] = _try_draw(flat, index, derive)
    check_may_write(flat, draws, refs_too=is_lasting)
    return list(draws.values())


def _with_own_streams(flat: Flat, streams: Iterable[Stream]) -> object:
    """A copy in which only these streams have their own Variables. All others are shared."""
    own = {id(variable) for stream in streams for variable in (stream.key, stream.count)}
    shared = {
        index: obj
        for index, obj in enumerate(flat.objects)
        if isinstance(obj, flax_adapter.Variable) and id(obj) not in own
    }
    return flat.layout.value(flat.layout.roots[0], rebuild_around(flat, shared))


def apply(
    node: object, choose: Choose, flags: Flags, options: object, may_be_in_place: bool = True
) -> object:
    """`options` has all that `choose` depends on."""

    def is_in_place() -> bool:
        return may_be_in_place and flags.mode().backend.splits_rngs_in_place()

    def decorate(function: Function, hidden: int = 0) -> Callable[..., object]:
        if isinstance(function, TransformedModule):
            how = choose.__qualname__, options, flags.graph, flags.graph_updates
            return function.decorated(functools.partial(decorate, hidden=len(function.args)), *how)

        # In place in every mode: a copy of the arguments would swallow the function's writes.
        @user_facing
        @functools.wraps(function)
        def with_streams(*args: object, **kwargs: object) -> object:
            flat = walk([(args[hidden:], kwargs)], ["(args, kwargs)"])
            draws = _draw(flat, choose)
            with Backups(draws):
                result = function(*args, **kwargs)
                if is_in_place():
                    return result
                returned = walk([result], ["result"])
                held = set(map(id, returned.objects))
                streams = [draw.stream for draw in draws if id(draw.stream.key) in held]
                return _with_own_streams(returned, streams) if streams else result

        return with_streams

    if node is NO_NODE:
        return decorate
    difference_warnings.tell_of_flax_switches(choose, flags)
    draws = _draw(checked_walk(node, flags), choose, is_lasting=is_in_place())
    backups = Backups(draws)
    if is_in_place():
        return backups
    with backups:
        return _with_own_streams(walk([node], ["node"]), [draw.stream for draw in draws])


def matches(test: Filter, path: Path, stream: Stream) -> bool:
    predicate = flax_adapter.to_predicate(test)
    return bool(predicate((*path, "key"), stream.key) and predicate((*path, "count"), stream.count))


def splitter(shape: Splits | None) -> Derive:
    return lambda key: key if shape is None else jax.random.split(key, shape)


def by_filter(option: object) -> dict[Filter, Any]:
    return dict(option) if isinstance(option, Mapping) else {...: option}

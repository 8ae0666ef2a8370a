"""Splitting, forking and reseeding the RNG streams inside any objects."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from compat._core.modes import Flags
from compat._core.tracebacks import user_facing
from tree_mode import flax_adapter, jax_adapter
from tree_mode.errors import ArgumentError
from tree_mode.layout import Flat
from tree_mode.paths import Path, state_paths
from tree_mode.rebuild import rebuild_around
from tree_mode.walk import walk
from tree_mode.writeback import check_trace_level

nnx = flax_adapter.nnx
Shape = int | tuple[int, ...]
Derive = Callable[[Any], Any]
"""From a key drawn from a stream to the stream's temporary key."""
Choose = Callable[[Path, Any], Derive | None]
_NO_NODE: Any = object()


def _get(variable: Any) -> Any:
    value = flax_adapter.raw_value(variable)
    return value[...] if jax_adapter.is_ref(value) else value


def _set(variable: Any, value: Any) -> None:
    """Unlike an assignment, this may change the shape."""
    is_ref = jax_adapter.is_ref(flax_adapter.raw_value(variable))
    flax_adapter.set_raw_value(variable, jax_adapter.new_ref(value) if is_ref else value)


def _restart(stream: Any, key: Any) -> None:
    _set(stream.key, key)
    _set(stream.count, jnp.zeros(key.shape, jnp.uint32))


def _flatten(node: Any, flags: Flags) -> Flat:
    flat = walk([node], ["node"])
    flags.mode().backend.check_inputs(flat.layout)
    return flat


def _streams(flat: Flat) -> Iterator[tuple[int, Path, Any]]:
    for index, path in state_paths(flat.layout, flat.layout.roots[0], containers=True).items():
        if issubclass(flat.layout.entries[index].cls, nnx.RngStream):
            yield index, path, flat.objects[index]


class Backups(Sequence[tuple[Any, ...]]):
    """`(stream, key, count)` for each changed stream. As a `with` block it restores them."""

    def __init__(self, draws: Sequence["_Draw"]) -> None:
        self._draws = draws
        self._items = [(draw.stream, draw.key, draw.count + 1) for draw in draws]

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    def __len__(self) -> int:
        return len(self._items)

    def __enter__(self) -> "Backups":
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        unused = [(draw.stream, draw.key, draw.count) for draw in self._draws]
        restore_rngs(unused if failure else self)


class _Draw(NamedTuple):
    entry: int
    stream: Any
    key: Any
    count: Any
    derived: Any


def _draw(flat: Flat, choose: Choose) -> list[_Draw]:
    """Work out every new key. Nothing is written yet, so a failure changes nothing."""
    draws = []
    for index, path, stream in _streams(flat):
        if derive := choose(path, stream):
            key, count = _get(stream.key), _get(stream.count)
            if key.shape:
                raise ArgumentError(
                    f"The stream `{flat.layout.name(index)}` is already split, to the shape "
                    f"{key.shape}. Leave it out with `only=`, or split it inside the `vmap`."
                )
            draws.append(_Draw(index, stream, key, count, derive(jax.random.fold_in(key, count))))
    entries = flat.layout.entries
    check_trace_level(flat, [slot for d in draws for slot in entries[d.entry].slots if slot >= 0])
    return draws


def _in_place(draws: Sequence[_Draw]) -> Backups:
    backups = Backups(draws)
    for draw in draws:
        _restart(draw.stream, draw.derived)
    return backups


def _with_own_streams(flat: Flat, streams: Iterable[Any]) -> Any:
    """A copy in which only these streams have their own Variables. All others are shared."""
    own = {id(variable) for stream in streams for variable in (stream.key, stream.count)}
    shared = {
        index: obj
        for index, obj in enumerate(flat.objects)
        if isinstance(obj, flax_adapter.Variable) and id(obj) not in own
    }
    return flat.layout.value(flat.layout.roots[0], rebuild_around(flat, shared))


def _apply(node: Any, choose: Choose, flags: Flags, may_be_in_place: bool = True) -> Any:
    def is_in_place() -> bool:
        return may_be_in_place and flags.mode().backend.graph_updates

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        # In place in every mode: a copy of the arguments would swallow the function's writes.
        @user_facing
        @functools.wraps(function)
        def with_streams(*args: Any, **kwargs: Any) -> Any:
            flat = walk([(args, kwargs)], ["(args, kwargs)"])
            draws = _draw(flat, choose)
            with _in_place(draws):
                result = function(*args, **kwargs)
                if is_in_place():
                    return result
                returned = walk([result], ["result"])
                held = set(map(id, returned.objects))
                streams = [draw.stream for draw in draws if id(draw.stream.key) in held]
                return _with_own_streams(returned, streams) if streams else result

        return with_streams

    if node is _NO_NODE:
        return decorate
    draws = _draw(_flatten(node, flags), choose)
    backups = _in_place(draws)
    if is_in_place():
        return backups
    with backups:
        return _with_own_streams(walk([node], ["node"]), [draw.stream for draw in draws])


def _matches(test: Any, path: Path, stream: Any) -> bool:
    predicate = nnx.filterlib.to_predicate(test)
    return bool(predicate((*path, "key"), stream.key) and predicate((*path, "count"), stream.count))


def _splitter(shape: Shape | None) -> Derive:
    return lambda key: key if shape is None else jax.random.split(key, shape)


def _by_filter(option: Any) -> dict[Any, Any]:
    return dict(option) if isinstance(option, Mapping) else {...: option}


@user_facing
def split_rngs(
    node: Any = _NO_NODE,
    /,
    *,
    splits: Shape,
    only: Any = ...,
    squeeze: bool = False,
    graph: bool | None = None,
    graph_updates: bool | None = None,
) -> Any:
    """Give the streams that match `only` a leading axis of independent keys.

    Without `node` it is a decorator. With it, legacy mode splits in place and returns backups,
    which also work as a `with` block; the other modes return a new node.
    """
    if squeeze and splits != 1:
        raise ArgumentError("squeeze=True is only supported for splits=1.")

    def derive(key: Any) -> Any:
        keys = jax.random.split(key, splits)
        return keys[0] if squeeze else keys

    def choose(path: Path, stream: Any) -> Derive | None:
        return derive if _matches(only, path, stream) else None

    return _apply(node, choose, Flags(graph, graph_updates))


@user_facing
def fork_rngs(
    node: Any = _NO_NODE,
    /,
    *,
    split: Mapping[Any, Shape | None] | Shape | None = None,
    graph: bool | None = None,
    graph_updates: bool | None = None,
) -> Any:
    """Give each stream a fresh key, split if `split` says so. Used like `split_rngs`."""

    def choose(path: Path, stream: Any) -> Derive | None:
        shapes = [
            shape for test, shape in _by_filter(split).items() if _matches(test, path, stream)
        ]
        return _splitter(shapes[0]) if shapes else None

    return _apply(node, choose, Flags(graph, graph_updates))


@user_facing
def with_rngs(
    node: Any = _NO_NODE,
    /,
    *,
    split: Mapping[Any, Shape] | Shape | None = None,
    fork: Any = None,
    broadcast: Mapping[Any, Shape] | Shape | None = None,
    only: Any = True,
    graph: bool | None = None,
    graph_updates: bool | None = None,
) -> Any:
    """A new node whose streams are split, broadcast or forked. Without `node`, a decorator."""

    def broadcaster(shape: Shape) -> Derive:
        return lambda key: jnp.broadcast_to(key, shape)

    forks = [] if fork is None else fork if isinstance(fork, (list, tuple)) else [fork]
    rules = [
        [] if split is None else [(t, _splitter(s)) for t, s in _by_filter(split).items()],
        []
        if broadcast is None
        else [(t, broadcaster(s)) for t, s in _by_filter(broadcast).items()],
        [(test, _splitter(None)) for test in forks],
    ]

    def applies(test: Any, path: Path, stream: Any) -> bool:
        # Old streams have no tag of their own, but their keys do.
        subject = stream.key if isinstance(test, str) else stream
        return bool(nnx.filterlib.to_predicate(test)(path, subject))

    def choose(path: Path, stream: Any) -> Derive | None:
        firsts = (next((r for r in group if applies(r[0], path, stream)), None) for group in rules)
        found = [rule for rule in firsts if rule] if applies(only, path, stream) else []
        if len([test for test, _ in found if test not in (..., True)]) > 1:
            raise ArgumentError(
                f"The stream at {path} matches multiple rules: {[test for test, _ in found]}. "
                "Name it in only one of `split`, `broadcast` and `fork`."
            )
        return found[0][1] if found else None

    return _apply(node, choose, Flags(graph, graph_updates), may_be_in_place=False)


@user_facing
def restore_rngs(backups: Iterable[Sequence[Any]], /) -> None:
    """Put back what `split_rngs`, `fork_rngs` or `backup_keys` saved."""
    if isinstance(backups, flax_adapter.Node):
        raise ArgumentError(
            f"`restore_rngs` takes backups, not a {type(backups).__name__}. Outside legacy mode "
            "`split_rngs` returns a new node and leaves nothing to restore: use that node."
        )
    for stream, key, *count in backups:
        _set(stream.key, key)
        if count:
            _set(stream.count, *count)


@user_facing
def backup_keys(node: Any, /, *, graph: bool | None = None) -> list[tuple[Any, Any]]:
    """Each stream with its key, for `restore_rngs`."""
    streams = _streams(_flatten(node, Flags(graph)))
    return [(stream, _get(stream.key)) for _, _, stream in streams]


@user_facing
def reseed(
    node: Any,
    /,
    *,
    graph: bool | None = None,
    policy: str | Callable[[Path, Any, tuple[int, ...]], Any] = "scalars_only",
    **stream_keys: Any,
) -> None:
    """Restart the streams with these tags. Each gets its own key, drawn from the given seed.

    For a split stream, `policy` is "scalars_only" (refuse), "match_shape", or a function of its
    path, the drawn key and its shape.
    """
    if not callable(policy) and policy not in ("scalars_only", "match_shape"):
        raise ArgumentError(
            f'`policy` is "scalars_only", "match_shape" or a function, not {policy!r}.'
        )
    flat, seeds, keys = _flatten(node, Flags(graph)), nnx.Rngs(**stream_keys), {}
    for index, path, stream in _streams(flat):
        tag, shape = flax_adapter.metadata(stream.key)["tag"], _get(stream.key).shape
        if tag not in stream_keys:
            continue
        key = seeds[tag]()
        if callable(policy):
            key = policy(path, key, shape)
        elif shape and policy == "scalars_only":
            raise ArgumentError(
                f"Cannot reseed stream `{flat.layout.name(index)}`: it has a non-scalar key, of "
                f'shape {shape}. Pass `policy="match_shape"`.'
            )
        elif shape:
            key = jax.random.split(key, shape)
        keys[index] = key
    check_trace_level(flat, list(keys))
    for index, key in keys.items():
        _restart(flat.objects[index], key)

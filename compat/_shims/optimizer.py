"""An `Optimizer` that holds no model, and so works in tree mode on every Flax."""

from typing import Any, Generic

import jax
from typing_extensions import TypeVar

from compat._core.call import observer
from compat._core.call.public import Omitted, user_facing
from compat._core.modes.choice import Flags
from compat._graph import flax_graphs, nodes
from compat._shims.stepping import (
    as_annotated,
    nothing_to_train,
    pure,
    refs_read,
    set_first_state,
    take_step,
    updates_of,
)
from compat._transforms._shared import stored_layers
from compat_engine.adapters import flax as flax_adapter, jax_adapter
from compat_engine.errors import ArgumentError, StructureError
from compat_engine.objects.paths import Path, path_name, state_paths

Model = TypeVar("Model", default=Any)
_MISSING: Any = Omitted.OMITTED


def _optimizer_variable(leaf: Any, is_like_parameter: bool) -> object:
    """The optimizer's Variable for a leaf that Optax derived from a parameter."""
    items, value = dict(leaf.get_metadata()), nodes.plain_value(leaf)
    if "optimizer_sharding" in items:
        keys = items.keys() & set(flax_adapter.SHARDING_KEYS) | {flax_adapter.sharding_key()}
        items |= dict.fromkeys(keys, items.pop("optimizer_sharding"))
    variable = flax_adapter.OptVariable.from_metadata(value, items)
    if flax_adapter.shards_eagerly(items) and is_like_parameter:
        flax_adapter.set_raw_value(variable, as_annotated(value, variable))
    return variable


def _as_optimizer_state(initial: object, params: object) -> object:
    """An annotation does not fit state of another shape, such as Adafactor's."""
    is_leaf = flax_adapter.is_state_leaf
    weights = jax.tree_util.tree_leaves_with_path(params, is_leaf)
    shapes = {path: _shape(weight) for path, weight in weights}

    def convert(path: tuple[object, ...], leaf: object) -> object:
        if not is_leaf(leaf):
            return flax_adapter.OptArray(leaf)
        ends = (path[start:] for start in range(len(path) + 1))
        wanted = next((shapes[end] for end in ends if end in shapes), None)
        return _optimizer_variable(leaf, wanted is not None and wanted == _shape(leaf))

    return jax.tree_util.tree_map_with_path(convert, initial, is_leaf=is_leaf)


def _shape(leaf: object) -> object:
    return getattr(flax_adapter.unwrapped(leaf), "shape", None)


def _nest(pairs: list[tuple[Path, object]], own_paths: dict[Path, Path]) -> Any:
    """At each layer's own paths: a transform stored beside it must not move the optimizer's."""
    return flax_graphs.nest([(own_paths.get(path, path), value) for path, value in pairs])


def _gradients(grads: object, paths: list[Path], own_paths: dict[Path, Path]) -> object:
    """The gradient at each path, from a `State`, a module or containers of them."""
    opened: dict[Path, dict[object, object]] = {}

    def find(path: Path) -> object:
        if not path:
            return grads
        if path[:-1] not in opened:
            kind = nodes.container_kind(holder := find(path[:-1]))
            opened[path[:-1]] = nodes.children(holder, kind) if kind else {}
        return opened[path[:-1]].get(path[-1])

    pairs = [(path, find(path)) for path in paths]
    for path, gradient in pairs:
        if gradient is None:
            raise StructureError(
                f"`grads` has no gradient for `{path_name('model', path)}`. "
                "Give `compat.grad` the same `wrt=` as the optimizer."
            )
    return pure(_nest(pairs, own_paths))


class Optimizer(flax_adapter.Optimizer, Generic[Model]):  # type: ignore[misc]
    """The state of an Optax optimizer for one model. `update(model, grads)` takes a step.

    It is an `nnx.Optimizer` with the interface of Flax 0.11 and later, on every Flax. It holds no
    reference to the model, so the two can be passed to a transform side by side in tree mode too.

    Args:
        model: A module, or a container of modules and Variables.
        tx: The Optax transformation. Its `update` sees a `State` of bare arrays, so write a mask or
            labels as a `State` with plain leaves, or as a function.
        wrt: A filter for the Variables to train, usually `nnx.Param`. It is required, and must
            match some.
        graph: False for tree mode, here and in `update`. None follows `set_graph_mode`.

    Attributes:
        step: A Variable with the number of updates so far.
        opt_state: The state of `tx`, in Variables. They inherit each parameter's sharding
            annotation, or its `optimizer_sharding` metadata if it has that.

    Modes:
        The graph modes train a shared Variable once. Tree mode raises an `AliasError` for it.

    Example:
        >>> import optax
        >>> @compat.jit
        ... def train(model, optimizer, x):
        ...     grads = compat.grad(lambda model: model(x).sum(), wrt=nnx.Param)(model)
        ...     optimizer.update(model, grads)
        >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
        >>> optimizer = compat.Optimizer(model, optax.sgd(0.5), wrt=nnx.Param)
        >>> train(model, optimizer, jnp.ones(2))
        >>> int(optimizer.step[...]), model.bias[...].tolist()
        (1, [-0.5])
    """

    def __class_getitem__(cls, model_type: object) -> type:
        return cls  # an alias would leave `__orig_class__` among the attributes

    @user_facing
    def __init__(
        self, model: Any, tx: Any, *, wrt: Any = _MISSING, graph: bool | None = None
    ) -> None:
        if wrt is _MISSING:
            raise ArgumentError(
                "Missing required argument `wrt`. The usual one is `wrt=nnx.Param`."
            )
        self.graph, self.tx, self.wrt = graph, tx, wrt
        selected, own_paths = self._select(model)
        params = _nest(
            [(path, flax_adapter.state_leaf(x)) for path, x in selected.items()], own_paths
        )
        with Flags(graph).mode().backend.flax_switches():
            initial = tx.init(refs_read(params))
        set_first_state(self, params, _as_optimizer_state(initial, params))
        if observer.active:
            observer.active.optimizer_made(self, model)

    def _select(self, model: object) -> tuple[dict[Path, object], dict[Path, Path]]:
        """The Variables and paths that `compat.grad(wrt=...)` finds, and own paths that differ."""
        flat = nodes.checked_walk(model, self.graph, "model")
        layout, objects, position = flat.layout, flat.objects, nodes.first_match([self.wrt])
        own_paths = stored_layers.check_filter(flat, layout.roots[0], position)
        paths = {
            index: path
            for index, path in layout.derived(state_paths, layout.roots[0]).items()
            if (
                layout.entries[index].kind.is_node
                or isinstance(objects[index], jax_adapter.ARRAY_CLASSES)
            )
            and position(path, objects[index]) == 0
        }
        if not paths:
            raise ArgumentError(nothing_to_train(model, self.wrt))
        stored_layers.check_trained_is_saved(layout, layout.roots, paths)
        return {path: objects[index] for index, path in paths.items()}, own_paths

    @user_facing
    def update(self, model: object, grads: object = _MISSING, **kwargs: Any) -> Any:
        """Take one step: change the model's Variables and the optimizer's state in place.

        Args:
            model: The model that the optimizer was made for, or one of the same structure.
            grads: A `State` or a module, as `compat.grad` returns it. It is required, and must have
                a gradient for each Variable that `wrt` matches. Others are ignored.
            **kwargs: Passed to `tx.update`, with bare arrays in place of Variables.

        Returns:
            The updates that were added to the parameters, as a `State` of arrays.

        Modes:
            Every mode takes both forms of `grads`. Tree mode refuses a model with shared objects.

        Example:
            >>> import optax
            >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
            >>> optimizer = compat.Optimizer(model, optax.sgd(0.5), wrt=nnx.Param)
            >>> grads = compat.grad(lambda model: model(jnp.ones(2)).sum())(model)
            >>> optimizer.update(model, grads)["bias"].tolist()
            [-0.5]
        """
        if grads is _MISSING:
            raise ArgumentError("Missing required argument `grads`: call `update(model, grads)`.")
        if observer.active:
            observer.active.optimizer_updating(self, model)
        selected, own_paths = self._select(model)
        params = pure(_nest(list(selected.items()), own_paths))
        gradients = _gradients(grads, list(selected), own_paths)
        before = pure(self.opt_state)
        with Flags(self.graph).mode().backend.flax_switches():
            updates, opt_state = updates_of(self, gradients, before, params, **pure(kwargs))
        take_step(self, model, params, updates, opt_state)
        return updates

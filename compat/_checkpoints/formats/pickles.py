"""`unpickle_state`: Flax's and JAX's classes are read as stand-ins, and then made anew."""

import os
import pickle
from typing import IO, Any

import jax

from compat._core.call.public import public
from compat_engine.adapters import flax as flax_adapter
from compat_engine.errors import CheckpointError


class _StandIn:
    fields: dict[str, Any]

    def __setstate__(self, state: object) -> None:
        attributes, slots = state if isinstance(state, tuple) else (state, None)
        self.fields = {**(attributes or {}), **(slots or {})}

    def revived(self) -> object:
        raise NotImplementedError


class _VariableState(_StandIn):
    def revived(self) -> object:
        return flax_adapter.leaf_from_pickle(self.fields, _revive)


class _Key(_StandIn):
    def revived(self) -> object:
        return jax.random.wrap_key_data(self.fields["_base_array"], impl=self.fields["_impl"].name)


class _KeyImplementation:
    def __new__(cls, *fields: object) -> "_KeyImplementation":
        made = super().__new__(cls)
        made.name = fields[-2]
        return made

    name: object


_STAND_INS = {
    flax_adapter.PICKLED_LEAF: _VariableState,
    ("jax._src.prng", "PRNGKeyArray"): _Key,
    ("jax._src.prng", "PRNGImpl"): _KeyImplementation,
}


class _Unpickler(pickle.Unpickler):
    def revived(self) -> object:
        """States are mended in place, since any object may hold one."""
        self._states: list[Any] = []
        loaded = self.load()
        for state in self._states:
            state.raw_mapping.update(_revive(state.raw_mapping))
        return _revive(loaded)

    def _new_state(self, _: type) -> object:
        self._states.append(flax_adapter.State({}))
        return self._states[-1]

    def find_class(self, module: str, name: str) -> object:
        if (module, name) == flax_adapter.PICKLED_STATE:
            return type(name, (), {"__new__": self._new_state})
        if stand_in := _STAND_INS.get((module, name)):
            return stand_in
        if module == "jax._src.prng":  # an implementation's functions, which its name stands for
            return None
        found = super().find_class(module, name)
        if isinstance(found, type) and issubclass(found, flax_adapter.Node):
            return _refusal(name)
        return _refusal(name) if module == flax_adapter.PICKLED_GRAPH_MODULE else found


def _refusal(name: str) -> type:
    def refuse(*args: object) -> None:
        raise pickle.UnpicklingError(f"it holds a {name}, and only state can be carried over")

    return type(name, (), {"__new__": refuse})


def _revive(tree: object) -> object:
    if type(tree) is dict:  # JAX would sort it
        return {key: _revive(value) for key, value in tree.items()}
    if isinstance(tree, _StandIn):
        return tree.revived()
    if isinstance(tree, flax_adapter.State):
        return tree
    children, structure = jax.tree.flatten(tree, lambda child: child is not tree)
    is_leaf = len(children) == 1 and children[0] is tree
    return tree if is_leaf else jax.tree.unflatten(structure, map(_revive, children))


@public
def unpickle_state(file: str | os.PathLike[str] | IO[bytes]) -> Any:
    """Load a `State` that was pickled on Flax 0.10, which `pickle` cannot do on a later Flax.

    A pickle can run any code when it is loaded. Use this only on files that you trust.

    Args:
        file: A path, or a file that is open for reading bytes. It holds a `State`, or objects with
            states in them, but no module or `GraphDef`.

    Returns:
        What was pickled, with each `State` made for the installed Flax. It is a source for
        `restore`.

    Modes:
        Nothing differs.

    Example:
        >>> import io, pickle
        >>> file = io.BytesIO(pickle.dumps({"model": {"bias": jnp.ones(3)}, "epoch": 7}))
        >>> compat.unpickle_state(file)["epoch"]
        7
    """
    try:
        if not isinstance(file, (str, os.PathLike)):
            return _Unpickler(file).revived()
        with open(file, "rb") as stream:
            return _Unpickler(stream).revived()
    except Exception as error:  # unpickling runs code, which can raise anything
        name = getattr(file, "name", "the file") if hasattr(file, "read") else file
        raise CheckpointError(
            f"Cannot unpickle {name}: {error!r}. If it is from Flax 0.11 or later, load it on the "
            "Flax that wrote it, and write it anew with `compat.save`."
        ) from error

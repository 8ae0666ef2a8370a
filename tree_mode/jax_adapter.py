"""What differs between JAX releases. Features are detected, versions never compared."""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from tree_mode.errors import UnsupportedError
from tree_mode.versions import require_supported_versions

require_supported_versions()

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402


def _first(*names: str) -> Any:
    """The first of these dotted names that this JAX has, or None."""
    for name in names:
        module, _, attribute = name.rpartition(".")
        with contextlib.suppress(ImportError, AttributeError):
            return getattr(importlib.import_module(module), attribute)
    return None


Tracer = jax.core.Tracer
typeof: Callable[[Any], Any] = _first("jax.typeof", "jax.core.get_aval")
new_ref: Any = _first("jax.new_ref", "jax.experimental.mutable_array")
_Ref = _first("jax.Ref", "jax.experimental.MutableArray")
_set_mesh = _first("jax.set_mesh", "jax.sharding.use_mesh")
_get_mesh = _first("jax.sharding.get_mesh")
_get_abstract_mesh = _first("jax.sharding.get_abstract_mesh")
_shard_map = _first("jax.shard_map", "jax.experimental.shard_map.shard_map")
_opaque_trace_state = _first(
    "jax.extend.core.get_opaque_trace_state", "jax.core.get_opaque_trace_state"
)

ARRAY_CLASSES: tuple[type, ...] = (
    jax.Array,
    Tracer,
    np.ndarray,
    jax.ShapeDtypeStruct,
    jax.custom_derivatives.CustomVJPPrimal,
    jax.custom_derivatives.SymbolicZero,
    *([_Ref] if _Ref else []),
)


def is_ref(value: Any) -> bool:
    if isinstance(value, Tracer):
        return hasattr(value.aval, "inner_aval")
    return _Ref is not None and isinstance(value, _Ref)


def is_array_like(value: Any) -> bool:
    """Whether JAX can trace the value."""
    try:
        typeof(value)
    except TypeError:
        return isinstance(value, jax.ShapeDtypeStruct)
    return True


def is_differentiable(value: Any) -> bool:
    return is_array_like(value) and bool(jnp.issubdtype(dtype_of(value), jnp.inexact))


def dtype_of(value: Any) -> Any:
    return value.dtype if hasattr(value, "dtype") else jnp.result_type(value)


def to_abstract(value: Any) -> Any:
    if isinstance(value, jax.ShapeDtypeStruct):
        return value
    is_traced = isinstance(value, Tracer)
    sharding = None if is_traced else getattr(value, "sharding", None)
    shape = value.shape if hasattr(value, "shape") else np.shape(value)
    return jax.ShapeDtypeStruct(shape, dtype_of(value), sharding=sharding)


def describe(value: Any) -> str:
    """An array's type without its contents, such as `float32[3,4]`."""
    if not is_array_like(value):
        return type(value).__name__
    return f"{dtype_of(value)}[{','.join(map(str, np.shape(value)))}]"


def is_batched(value: Any) -> bool:
    return isinstance(value, Tracer) and getattr(value, "batch_dim", None) is not None


def trace_level() -> Any:
    """A token that compares equal within one trace."""
    return _opaque_trace_state(convention="nnx")


def _eager_level() -> Any:
    with jax.core.eval_context():
        return trace_level()


_EAGER = _eager_level()
# Before JAX's stackless tracing, each eager context is a level of its own.
_is_clean = None if _eager_level() == _EAGER else _first("jax.core.trace_state_clean")


def is_tracing() -> bool:
    return not (_is_clean() if _is_clean else trace_level() == _EAGER)


def flatten_one_level(value: Any) -> tuple[Any, Any] | None:
    """The children and the auxiliary data of a pytree node, or None for a leaf."""
    flat: tuple[Any, Any] | None = jax.tree_util.default_registry.flatten_one_level(value)
    return flat


_pytree_types: set[type] = set()


def is_pytree_node(value: Any) -> bool:
    # Only a yes is remembered, since a class can be registered at any time.
    if type(value) not in _pytree_types and not jax.tree_util.all_leaves([value]):
        _pytree_types.add(type(value))
    return type(value) in _pytree_types


@functools.cache
def _parameters(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def supported(function: Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """The options as keywords of a JAX function. One that it lacks is refused, never dropped."""
    for name in options:
        if name not in _parameters(function):
            raise UnsupportedError(
                f"`{function.__name__}` of jax {jax.__version__} has no option `{name}`. "
                "Check the spelling, remove it, or install a JAX that has it."
            )
    return dict(options)


def shard_map(
    mesh: Any, axis_names: frozenset[Any], check: bool, options: Mapping[str, Any]
) -> Callable[..., Any]:
    """JAX's `shard_map`, waiting for the function and the specs."""
    known = _parameters(_shard_map)
    keywords = {**options, "check_vma" if "check_vma" in known else "check_rep": check}
    if "axis_names" in known:
        keywords |= {"mesh": mesh, "axis_names": axis_names}
    else:
        keywords["mesh"] = mesh = mesh or context_mesh()
        if mesh is None:
            raise UnsupportedError(f"`shard_map` of jax {jax.__version__} needs `mesh=`.")
        if axis_names:
            keywords["auto"] = frozenset(mesh.axis_names) - axis_names
    return functools.partial(_shard_map, **supported(_shard_map, keywords))


def use_mesh(mesh: Any) -> AbstractContextManager[Any]:
    context: AbstractContextManager[Any] = _set_mesh(mesh) if _set_mesh else mesh
    return context


def context_mesh() -> Any:
    """The mesh in force, with its devices where JAX tells them, or None."""
    for getter in (None if is_tracing() else _get_mesh, _get_abstract_mesh, _with_block_mesh):
        if getter and getattr(mesh := getter(), "axis_names", None):
            return mesh
    return None


def _with_block_mesh() -> Any:
    if _get_mesh:  # Flax, too, ignores `with mesh:` on these releases
        return None
    return _first("jax.interpreters.pxla.thread_resources").env.physical_mesh


def jit_is_disabled() -> bool:
    return bool(jax.config.jax_disable_jit)


def hide_from_jax(folder: str) -> None:
    """Have JAX attribute operations and errors to the user's frames. Optional: it is private."""
    for module in ("traceback_util", "source_info_util"):
        if register := _first(f"jax._src.{module}.register_exclusion"):
            register(folder)


def filters_tracebacks() -> bool:
    return bool(getattr(jax.config, "jax_traceback_filtering", "auto") != "off")

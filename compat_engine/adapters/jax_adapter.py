"""What differs between JAX releases. Features are detected, versions never compared."""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from compat_engine.adapters.versions import require_supported_versions
from compat_engine.errors import UnsupportedError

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


def _reader(setting: str, owner: object, name: str) -> Callable[[], Any]:
    """Gives `owner.name`, with no Python frame if this JAX has the setting that lies behind it."""
    found = _first(setting)
    return functools.partial(getattr, *((owner, name) if found is None else (found, "value")))


Tracer = jax.core.Tracer
typeof: Callable[[Any], Any] = _first("jax.typeof", "jax.core.get_aval")
new_ref: Any = _first("jax.new_ref", "jax.experimental.mutable_array")
_Ref = _first("jax.Ref", "jax.experimental.MutableArray")
_WRITE_EFFECTS = tuple(
    filter(None, (_first(f"jax._src.state.types.{how}Effect") for how in ("Write", "Accum")))
)
_set_mesh = _first("jax.set_mesh", "jax.sharding.use_mesh")
_get_mesh = _first("jax.sharding.get_mesh")
_get_concrete_mesh = _first("jax._src.mesh.get_concrete_mesh")
_get_abstract_mesh = _first("jax.sharding.get_abstract_mesh")
_shard_map = _first("jax.shard_map", "jax.experimental.shard_map.shard_map")
_reshard = _first("jax.reshard", "jax.sharding.reshard", "jax.experimental.shard.reshard")
_opaque_trace_state = _first(
    "jax.extend.core.get_opaque_trace_state", "jax.core.get_opaque_trace_state"
)

INLINE: Any = getattr(_first("jax.Inline"), "JAX_EARLY", True)
"""The `inline=` with which a `jit` leaves no equation of its own in a jaxpr."""

ARRAY_CLASSES: tuple[type, ...] = (
    jax.Array,
    Tracer,
    np.ndarray,
    jax.ShapeDtypeStruct,
    jax.core.ShapedArray,
    jax.custom_derivatives.CustomVJPPrimal,
    jax.custom_derivatives.SymbolicZero,
    *([_Ref] if _Ref else []),
)


def is_ref(value: object) -> bool:
    if isinstance(value, Tracer):
        return hasattr(value.aval, "inner_aval")
    return _Ref is not None and issubclass(type(value), _Ref)  # its `isinstance` is slow


def refs_among(values: Sequence[object]) -> list[int]:
    """Their positions."""
    doubtful = {cls for cls in set(map(type, values)) if _Ref and issubclass(cls, (Tracer, _Ref))}
    return [at for at, value in enumerate(values) if type(value) in doubtful and is_ref(value)]


def written_refs(jaxpr: Any) -> list[int]:
    """The positions of the inputs that are refs and that the jaxpr writes to."""
    writes = (vars(effect) for effect in jaxpr.effects if isinstance(effect, _WRITE_EFFECTS))
    targets = {fields.get("input", fields.get("input_index")) for fields in writes}
    inputs = enumerate(jaxpr.invars)
    return [at for at, var in inputs if var in targets or at + len(jaxpr.constvars) in targets]


def without_arrays(traced: Any) -> Any:
    """The output of a traced stage with None for each array. `out_info` describes them all."""
    tree = traced.out_tree if hasattr(traced, "out_tree") else traced._out_tree
    return tree.unflatten([None] * tree.num_leaves)


def is_array_like(value: object) -> bool:
    """Whether JAX can trace the value."""
    try:
        typeof(value)
    except TypeError:
        return isinstance(value, jax.ShapeDtypeStruct)
    return True


def is_differentiable(value: object) -> bool:
    return is_array_like(value) and bool(jnp.issubdtype(dtype_of(value), jnp.inexact))


def dtype_of(value: object) -> Any:
    return value.dtype if hasattr(value, "dtype") else jnp.result_type(value)


def is_abstract(value: object) -> bool:
    return isinstance(value, jax.ShapeDtypeStruct)


def to_abstract(value: Any) -> object:
    if isinstance(value, jax.ShapeDtypeStruct):
        return value
    is_traced = isinstance(value, Tracer)
    sharding = explicit_sharding(value) if is_traced else getattr(value, "sharding", None)
    shape = value.shape if hasattr(value, "shape") else np.shape(value)
    if varying_axes(value):
        aval, known = typeof(value), _parameters(jax.ShapeDtypeStruct)
        manual = {name: getattr(aval, name) for name in known & {"manual_axis_type", "vma"}}
        return jax.ShapeDtypeStruct(shape, aval.dtype, sharding=aval.sharding, **manual)
    return jax.ShapeDtypeStruct(shape, dtype_of(value), sharding=sharding)


def varying_axes(value: object) -> frozenset[Hashable]:
    """Within `shard_map`, the mesh axes along which the value's type says that it may differ."""
    typed = value.aval if isinstance(value, Tracer) else value
    manual = getattr(typed, "manual_axis_type", None)
    return frozenset(manual.varying if manual else getattr(typed, "vma", None) or ())


def varying_like(value: object, like: object) -> object:
    if not (axes := tuple(varying_axes(like) - varying_axes(value))):
        return value
    lax: Any = jax.lax
    return lax.pcast(value, axes, to="varying") if hasattr(lax, "pcast") else lax.pvary(value, axes)


def to_traceable(value: object) -> object:
    """JAX traces whatever has a shape and a type, such as what `jax.typeof` gives."""
    is_description = isinstance(value, jax.core.ShapedArray) or not is_array_like(value)
    if not (is_description and hasattr(value, "shape") and hasattr(value, "dtype")):
        return value
    sharding, is_weak = getattr(value, "sharding", None), getattr(value, "weak_type", False)
    if getattr(getattr(sharding, "mesh", None), "empty", False):
        sharding = None
    return jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=sharding, weak_type=is_weak)


def describe(value: Any) -> str:
    """An array's type without its contents, such as `float32[3,4]`."""
    if not is_array_like(value):
        return type(value).__name__
    return f"{dtype_of(value)}[{','.join(map(str, np.shape(value)))}]"


def key_impl(key: object) -> object:
    """The generator of an RNG key, which may be abstract."""
    found = []
    jax.eval_shape(lambda key: found.append(jax.random.key_impl(key)), key)
    return found[0]


def key_impl_name(impl: object) -> str:
    """The name that `jax.random.key` takes. JAX 0.4 prints a shorter one."""
    return {"fry": "threefry2x32", "urbg": "unsafe_rbg"}.get(str(impl), str(impl))


def is_batched(value: object) -> bool:
    return isinstance(value, Tracer) and getattr(value, "batch_dim", None) is not None


def trace_level() -> object:
    """A token that compares equal within one trace."""
    return _opaque_trace_state(convention="nnx")


def _eager_level() -> object:
    with jax.core.eval_context():
        return trace_level()


_EAGER = _eager_level()
# Before JAX's stackless tracing, each eager context is a level of its own.
_is_clean = None if _eager_level() == _EAGER else _first("jax.core.trace_state_clean")


_trace_context = _first("jax._src.core.trace_ctx")
_current_trace = _reader("jax._src.core.trace_state_strong_ref", _trace_context, "trace")
_eager_trace = _first("jax._src.core.eval_trace")


def is_tracing() -> bool:
    if _trace_context and _current_trace() is _eager_trace:  # spares a call six frames
        return False
    return not (_is_clean() if _is_clean else trace_level() == _EAGER)


def is_staging() -> bool:
    """Whether operations go into a jaxpr, as under `jit`, and are not run, as under `grad`."""
    if _trace_context is None:
        return bool(_first("jax.core.thread_local_state").trace_state.trace_stack.dynamic.level)
    trace = _trace_context.trace
    while trace is not None and type(trace).__name__ != "DynamicJaxprTrace":
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def flatten_one_level(value: object) -> tuple[Any, Any] | None:
    """The children and the auxiliary data of a pytree node, or None for a leaf."""
    flat: tuple[object, object] | None = jax.tree_util.default_registry.flatten_one_level(value)
    return flat


_pytree_types: set[type] = set()


def is_pytree_node(value: object) -> bool:
    # Only a yes is remembered, since a class can be registered at any time.
    if type(value) not in _pytree_types and not jax.tree_util.all_leaves([value]):
        _pytree_types.add(type(value))
    return type(value) in _pytree_types


@functools.cache
def _parameters(function: Callable[..., object]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def supported(function: Callable[..., object], options: Mapping[str, object]) -> dict[str, Any]:
    """The options as keywords of a JAX function. One that it lacks is refused, never dropped."""
    for name in options:
        if name not in _parameters(function):
            raise UnsupportedError(
                f"`{function.__name__}` of jax {jax.__version__} has no option `{name}`. "
                "Check the spelling, remove it, or install a JAX that has it."
            )
    return dict(options)


def shard_map(
    mesh: Any, axis_names: frozenset[Hashable], check: bool, options: Mapping[str, object]
) -> Callable[..., object]:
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


def _has_axes(mesh: object, axis_type: str) -> bool:
    wanted = getattr(getattr(jax.sharding, "AxisType", None), axis_type, None)
    return wanted is not None and wanted in getattr(mesh, "axis_types", ())


def explicit_sharding(value: Any) -> Any:
    """The sharding that is part of the value's type, or None."""
    sharding = getattr(value if is_abstract(value) else typeof(value), "sharding", None)
    return sharding if _has_axes(getattr(sharding, "mesh", None), "Explicit") else None


def with_sharding(value: object, sharding: object) -> Any:
    if _has_axes(getattr(sharding, "mesh", None), "Explicit"):
        return _reshard(value, sharding)
    if _has_axes(context_mesh(), "Manual"):  # within `shard_map`, each device has its own part
        return value
    return jax.lax.with_sharding_constraint(value, sharding)


def buffer_addresses(array: Any) -> list[int]:
    """Two arrays may share their memory, as after a `device_put` that had nothing to move."""
    if len(array.sharding.device_set) == 1:
        return [array.unsafe_buffer_pointer()]
    return [shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards]


def relabelled(array: Any, *, committed: bool, weak_type: bool) -> object:
    """The same memory. JAX has no public way to free an array from its device, or to weaken it."""
    if (array.committed, array.weak_type) == (committed, weak_type):
        return array
    shards = [shard.data for shard in array.addressable_shards]
    aval = array.aval.update(weak_type=weak_type)
    return type(array)(aval, array.sharding, shards, committed=committed)


def output_shapes(out_info: Sequence[object], jaxpr: Any) -> list[object]:
    """What `jax.eval_shape` gives. On older releases a trace's `out_info` tells less."""
    pairs = zip(out_info, jaxpr.out_avals, strict=True)
    return [info if is_abstract(info) else to_traceable(aval) for info, aval in pairs]


def abstract_on(value: Any, sharding: object) -> object:
    """The `jax.ShapeDtypeStruct` with this sharding, or itself if that names no devices."""
    if not (_is_definite(sharding) and (found := with_devices(sharding))):
        return value
    mesh = getattr(found, "mesh", None)
    if (typed := explicit_sharding(value)) and mesh and not _has_axes(mesh, "Auto"):
        found = jax.sharding.NamedSharding(mesh, typed.spec)  # on explicit axes, the type decides
    return jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=found, weak_type=value.weak_type)


def declared_shardings(jaxpr: Any, inputs: Sequence[object] = ()) -> list[object]:
    """For each output, where a `jit`, a constraint or a `device_put` puts it, if one does."""
    known = {id(var): sharding for var, sharding in zip(jaxpr.invars, inputs, strict=False)}
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        found = [known.get(id(var)) for var in equation.invars]
        if name in ("jit", "pjit"):
            inner = declared_shardings(params["jaxpr"].jaxpr, found)
            pairs = zip(params["out_shardings"], inner, strict=True)
            found = [own if _is_definite(own) else other for own, other in pairs]
        elif name == "sharding_constraint":
            found = [params["sharding"]]
        elif name == "device_put":
            found = params["devices"]
        elif name not in ("new_ref", "mutable_array", "get"):
            continue
        elif equation.outvars[0].aval.shape != equation.invars[0].aval.shape:
            continue  # a part of a ref
        known.update(zip(map(id, equation.outvars), found, strict=False))
    return [known.get(id(var)) for var in jaxpr.outvars]


def _is_definite(sharding: object) -> bool:
    is_open = jax.sharding.PartitionSpec.UNCONSTRAINED in tuple(getattr(sharding, "spec", ()))
    return isinstance(sharding, jax.sharding.Sharding) and not is_open


def with_devices(sharding: Any) -> object:
    """An abstract mesh has no devices, so the mesh in force stands in for it. Otherwise None."""
    if not hasattr(sharding, "mesh") or isinstance(sharding.mesh, jax.sharding.Mesh):
        return sharding
    mesh = context_mesh()
    is_concrete = isinstance(mesh, jax.sharding.Mesh)
    return jax.sharding.NamedSharding(mesh, sharding.spec) if is_concrete else None


def use_mesh(mesh: Any) -> AbstractContextManager[object]:
    context: AbstractContextManager[object] = _set_mesh(mesh) if _set_mesh else mesh
    return context


def context_mesh() -> Any:
    """The mesh in force, with its devices where JAX tells them, or None."""
    concrete = None if is_tracing() else _get_mesh or _get_concrete_mesh
    for getter in (concrete, _get_abstract_mesh, _with_block_mesh):
        if getter and getattr(mesh := getter(), "axis_names", None):
            return mesh
    return None


def _with_block_mesh() -> object:
    if _get_mesh:  # Flax, too, ignores `with mesh:` on these releases
        return None
    return _first("jax.interpreters.pxla.thread_resources").env.physical_mesh


def input_layouts(compiled: Any) -> object:
    return getattr(compiled, "input_formats", None) or compiled.input_layouts


def is_for_export(lowering_options: Mapping[str, object]) -> bool:
    return bool(getattr(lowering_options.get("_private_parameters"), "for_export", False))


jit_is_disabled = _reader("jax._src.config.disable_jit", jax.config, "jax_disable_jit")


def checks_leaks() -> bool:
    return bool(jax.config.jax_check_tracer_leaks)


def hide_from_jax(folder: str) -> None:
    """Have JAX attribute operations and errors to the user's frames. Optional: it is private."""
    for module in ("traceback_util", "source_info_util"):
        if register := _first(f"jax._src.{module}.register_exclusion"):
            register(folder)


def filters_tracebacks() -> bool:
    return bool(getattr(jax.config, "jax_traceback_filtering", "auto") != "off")


def explains_cache_misses() -> bool:
    return bool(jax.config.jax_explain_cache_misses)


def show_type(aval: Any) -> str:
    """As in a jaxpr, such as `f32[8]`."""
    text: str = aval.str_short(short_dtypes=True).lstrip("~")
    return f"weak {text}" if getattr(aval, "weak_type", False) else text


@contextlib.contextmanager
def lenient_settings() -> Iterator[None]:
    """For a tool's own computations, whatever checks the program has switched on."""
    with (
        jax.transfer_guard("allow"),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


@contextlib.contextmanager
def plain_settings() -> Iterator[None]:
    """The same on one device, whatever mesh is in force."""
    has_mesh = _get_abstract_mesh and getattr(_get_abstract_mesh(), "axis_names", None)
    with _without_mesh() if has_mesh else contextlib.nullcontext(), lenient_settings():
        yield


def _without_mesh() -> AbstractContextManager[object]:
    return use_mesh(jax.sharding.Mesh(np.empty((), object), ()))

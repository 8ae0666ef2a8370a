"""What `flax.nnx` has removed or changed since 0.10.2, apart from what has a code of its own."""

import enum
import sys
from typing import NamedTuple

from compat._tools.findings.codes import Severity

FAILS, DIFFERS, WARNS = Severity.WILL_FAIL, Severity.CHANGES_NUMBERS, Severity.ADVICE


class Exact(enum.Enum):
    """A rewrite that means the same on every Flax."""

    SHIM = "the function of the same name in compat"
    KEYWORD = "the last positional argument gets the name in `fix`"
    DICT = "the call is wrapped in dict(...)"


class Change(NamedTuple):
    """The first of `keywords`, `positional` and `then` that is set says which uses count."""

    release: str
    severity: Severity
    names: str
    """Separated by spaces. `.name` is an attribute of any object, `rngs.name` one of an object of
    that name, `Class.name` one of an instance, and `Class()` its call. Others are in `flax.nnx`."""
    problem: str
    fix: str
    keywords: str = ""
    """Calls with one of these. `*` is any but `rngs`."""
    positional: range | None = None
    """Calls with this many positional arguments."""
    then: str = ""
    """Calls of whose result one of these attributes is read."""
    is_gone: bool = False
    """Every use, whichever Flax the code is written for."""
    needs_release: bool = False
    """Only if the code's Flax is known, since newer code is spelled alike."""
    exact: Exact | None = None


def _at_least(count: int) -> range:
    return range(count, sys.maxsize)


def _gone(release: str, names: str, fix: str) -> Change:
    return Change(release, FAILS, names, "is gone", fix, is_gone=True)


def _deprecated(release: str, names: str, fix: str) -> Change:
    return Change(release, WARNS, names, "is deprecated", fix)


_HOOKS = "get_value_hooks set_value_hooks create_value_hooks add_axis_hooks remove_axis_hooks"
_VARIABLES = "Variable Param BatchStat Cache Intermediate LoRAParam with_metadata"
_NORMS = "BatchNorm LayerNorm RMSNorm GroupNorm"
_BY_HAND = "use nnx.with_vars or nnx.var_defaults"

CHANGES = (
    _gone("0.10.3", ".check_valid_context", "drop the call: each write is checked anyway"),
    _gone("0.10.3", "variable_type", "use nnx.variable_type_from_name"),
    _gone("0.10.4", "register_variable_name_type_pair", "use nnx.register_variable_name"),
    _gone("0.10.6", "Jit Remat Scan Vmap Pmap", "apply compat's transform inside your own module"),
    _gone("0.11.0", "fork ForkStates", "use compat.split_rngs or compat.fork_rngs"),
    _gone("0.11.0", "field", "use compat.data or dataclasses.field"),
    _gone(
        "0.11.1",
        "freeze mutable mutable_array MutableArray is_mutable_array use_mutable_arrays "
        "using_mutable_arrays",
        _BY_HAND,
    ),
    _gone("0.11.2", "with_sharding_constraint", "use compat's")._replace(exact=Exact.SHIM),
    _gone("0.12.0", "is_data_type", "use nnx.is_data"),
    _gone(
        "0.12.1", "to_arrays to_refs array_ref ArrayRef is_array_ref use_refs using_refs", _BY_HAND
    ),
    _gone(
        "0.12.3",
        "as_ref_vars as_array_vars as_hijax_vars as_pytree_vars as_immutable_vars as_mutable_vars "
        "use_hijax using_hijax",
        _BY_HAND,
    ),
    _gone("0.12.4", "set_mode train_mode eval_mode", "use compat.view"),
    _gone("0.12.4", "set_mode_info", "use compat.view_info"),
    _gone("0.12.2", "fingerprint check_fingerprint", "compare the results of compat.graphdef"),
    _gone(
        "0.12.12",
        "is_state_leaf compose_mapping compose_mapping_reversed",
        "keep a copy of your own",
    ),
    _deprecated(
        "0.10.4",
        ".to_pure_dict .replace_by_pure_dict .from_flat_path",
        "once past Flax 0.10.3, use the function of flax.nnx",
    ),
    _deprecated("0.12.1", ".iter_modules", "use compat.iter_modules"),
    _deprecated("0.12.7", "pure", "use nnx.as_pure"),
    _deprecated("0.12.7", "abstract_with_sharding", "use nnx.as_abstract"),
    _deprecated("0.12.8", "vars_as", "use nnx.with_vars"),
    Change(
        "0.10.3",
        DIFFERS,
        _VARIABLES,
        "takes this for plain metadata, so the hook does not run",
        "pass on_get_value=, on_set_value= and so on",
        keywords=_HOOKS,
    ),
    Change(
        "0.10.3",
        FAILS,
        "LoRA LoRALinear",
        "has no such option",
        "pass a_initializer= and b_initializer=",
        keywords="kernel_init lora_kernel_init",
    ),
    Change(
        "0.10.3",
        DIFFERS,
        "LoRA LoRALinear",
        "starts from other weights: lora_a from he_uniform, and lora_b at zero",
        "pass lecun_normal() as a_initializer= and b_initializer=",
    ),
    Change(
        "0.10.3",
        FAILS,
        ".flat_state",
        "gives pairs, and no dict",
        "wrap the result in dict(...)",
        then="items keys values get",
        exact=Exact.DICT,
    ),
    Change(
        "0.10.6",
        FAILS,
        "ToLinen to_linen",
        "has no such option",
        "pass metadata_fn=",
        keywords="metadata_type",
    ),
    Change(
        "0.10.6",
        FAILS,
        "merge_context",
        "also takes `inner`",
        "call merge_context(ctxtag, inner)",
        positional=_at_least(1),
    ),
    Change(
        "0.10.7",
        DIFFERS,
        "ToNNX",
        "draws other keys, and so starts from other weights",
        "restore the weights from a checkpoint",
    ),
    Change(
        "0.11.0",
        DIFFERS,
        "BatchNorm.mean BatchNorm.var",
        "has no gradient, once it has been updated",
        "compute the statistic yourself if a loss depends on it",
        needs_release=True,
    ),
    Change(
        "0.11.0", FAILS, "RngStream", "takes (key, *, tag)", "pass those", positional=_at_least(2)
    ),
    Change(
        "0.11.0",
        FAILS,
        "RNN",
        "takes its options by keyword only",
        "pass time_major=",
        positional=_at_least(2),
        exact=Exact.KEYWORD,
    ),
    Change(
        "0.12.0",
        FAILS,
        "ToNNX",
        "keeps its streams at the state path to_nnx__rngs, so old checkpoints do not fit",
        "load them with compat.restore",
        keywords="rngs",
    ),
    Change(
        "0.12.1",
        DIFFERS,
        _NORMS,
        "casts to that type before it normalises, which matters below float32",
        "leave dtype= out, and cast the result",
        keywords="dtype",
    ),
    Change(
        "0.12.1",
        FAILS,
        "PReLU",
        "takes that by keyword only",
        "pass param_dtype=",
        positional=_at_least(2),
        exact=Exact.KEYWORD,
    ),
    Change(
        "0.12.2",
        FAILS,
        "Linear LinearGeneral Einsum Conv",
        "calls that function with out_sharding=",
        "have the function accept out_sharding=None",
        keywords="dot_general einsum_op conv_general_dilated",
    ),
    Change("0.12.2", FAILS, "jit", "has no such option", "drop it", keywords="abstracted_axes"),
    Change(
        "0.12.5",
        DIFFERS,
        "iter_children .iter_children",
        "also yields Variables and Rngs",
        "keep the children that are an nnx.Module",
    ),
    Change("0.12.6", FAILS, "pmap", "has no such option", "drop it", keywords="global_arg_shapes"),
    Change(
        "0.12.6",
        DIFFERS,
        "MultiHeadAttention",
        "takes num_kv_heads as its fifth argument, and raises for most numbers",
        "pass in_kv_features=",
        positional=_at_least(5),
        exact=Exact.KEYWORD,
    ),
    Change(
        "0.12.2",
        FAILS,
        "MultiHeadAttention",
        "calls that function with is_causal=",
        "have the function accept is_causal=False",
        keywords="attention_fn",
    ),
    Change(
        "0.10.3",
        FAILS,
        "Linear LinearGeneral Conv MultiHeadAttention " + _NORMS,
        "leaves None where it had a Param that held None, and no state path",
        "test `layer.bias is None`, and load old checkpoints with compat.restore",
        keywords="use_bias use_scale",
        needs_release=True,
    ),
    Change(
        "0.10.4",
        FAILS,
        "rngs.keys rngs.values rngs.get",
        "is no mapping method, if this is an Rngs",
        "use `name in rngs`, rngs[name] and rngs.items()",
        needs_release=True,
    ),
    Change(
        "0.10.5",
        DIFFERS,
        "dot_product_attention MultiHeadAttention",
        "does not use that for the attention weights when there is no dropout",
        "run it under jax.default_matmul_precision(...)",
        keywords="precision",
    ),
    Change(
        "0.11.2",
        FAILS,
        "rngs.bits rngs.choice rngs.normal rngs.permutation rngs.randint rngs.uniform",
        "is a sampler, and no stream",
        "give the stream another name, or call rngs[name]()",
        positional=range(1),
    ),
    Change(
        "0.12.1",
        FAILS,
        ".kernel_init .bias_init .scale_init .embedding_init "
        ".out_kernel_init .out_bias_init .recurrent_kernel_init",
        "is no attribute of Flax's layers",
        "keep the initializer yourself",
        needs_release=True,
    ),
    Change(
        "0.12.6",
        DIFFERS,
        ".update",
        "of a MultiMetric hands that to each metric as its mask",
        "give your own metric's argument another name",
        keywords="mask",
        needs_release=True,
    ),
    Change(
        "0.12.11",
        DIFFERS,
        "Sequential()",
        "passes that to every layer that takes it, and not just to the first",
        "call the first layer yourself",
        keywords="*",
    ),
)

GONE_MODULES = {
    "flax.nnx.object": ("0.11.1", "take the names from flax.nnx"),
    "flax.nnx.transforms.deprecated": ("0.10.6", "apply compat's transform inside your own module"),
}
"""For each, the release that removed it, and the fix."""

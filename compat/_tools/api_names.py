"""The names that `compat` shares with `flax.nnx`, and the dotted paths that lead to them."""

import enum
import re

DECORATOR_FACTORIES = frozenset(
    {
        "custom_vjp",
        "fork_rngs",
        "grad",
        "jit",
        "pmap",
        "remat",
        "scan",
        "shard_map",
        "split_rngs",
        "transform_metadata",
        "value_and_grad",
        "vmap",
        "with_rngs",
    }
)
"""The transforms for which `@t(option=...)` means `t(f, option=...)`."""

TRANSFORMS = DECORATOR_FACTORIES | {
    "cached_partial",
    "checkify",
    "cond",
    "eval_shape",
    "fori_loop",
    "jit_partial",
    "jvp",
    "make_jaxpr",
    "switch",
    "vjp",
    "while_loop",
}
"""Those for which `compat.X` stands in for `nnx.X`. They take `graph=` and `graph_updates=`."""

JACOBIANS = frozenset({"hessian", "jacfwd", "jacrev"})
OWN_TRANSFORMS = JACOBIANS | {"custom_jvp", "map", "to_jax"}
"""Flax lacks these, or means something else by the name. They take the same two keywords."""

ALL_TRANSFORMS = TRANSFORMS | OWN_TRANSFORMS

WRAPPING_TRANSFORMS = frozenset(
    {"checkify", "grad", "jit", "pmap", "remat", "scan", "shard_map", "value_and_grad", "vmap"}
)
"""These turn any callable, such as a layer, into another."""

GRAD_TRANSFORMS = frozenset({"grad", "value_and_grad"})
"""These also take `wrt=`."""

COPYING_FUNCTIONS = frozenset({"merge", "split", "state"})
"""The graph functions that take `copy=`."""

GRAPH_FUNCTIONS = COPYING_FUNCTIONS | {
    "backup_keys",
    "clone",
    "flatten",
    "get_abstract_model",
    "graphdef",
    "iter_children",
    "iter_graph",
    "iter_modules",
    "pop",
    "recursive_map",
    "reseed",
    "update",
    "view",
    "view_info",
}
"""These take `graph=` only."""

MODELESS_FUNCTIONS = frozenset({"restore_rngs"})
"""These take neither keyword."""

FUNCTIONS = TRANSFORMS | GRAPH_FUNCTIONS | MODELESS_FUNCTIONS
"""Every function for which `compat.X` stands in for `nnx.X`."""

OPTIMIZER = "Optimizer"
"""`compat.Optimizer` takes `graph=`, but is no drop-in for the Optimizer of Flax 0.10."""

OLD_OPTIMIZER = "OldOptimizer"
"""The drop-in, which takes no mode."""

VALUE_NAMES = ("value", "raw_value")
"""The attributes of a Variable that are no metadata."""


class Origin(enum.Enum):
    """Whose function a name refers to."""

    NNX = "flax.nnx"
    NNX_LEGACY = "flax.nnx.compat"
    COMPAT = "compat"


# Flax's submodules, which programs also import from. Classes are capitalised, so they never match.
_SUBMODULE = (
    r"(?:graph|graphlib|helpers|module|object|pytreelib|rnglib|spmd|variablelib"
    r"|nn\.[a-z_]+|(?:training\.)?optimizer"
    r"|transforms(?:\.(?:autodiff|compilation|iteration|transforms))?)"
)
_PATHS = {
    Origin.COMPAT: re.compile(r"compat\.(\w+)"),
    Origin.NNX_LEGACY: re.compile(r"flax\.nnx\.compat\.(\w+)"),
    Origin.NNX: re.compile(rf"flax\.(?:experimental\.)?nnx\.(?:{_SUBMODULE}\.)?(\w+)"),
}


def split_path(path: str) -> tuple[Origin, str] | None:
    """`flax.nnx.graph.split` gives `(Origin.NNX, "split")`, and another library's name None."""
    for origin, pattern in _PATHS.items():
        if match := pattern.fullmatch(path):
            return origin, match[1]
    return None

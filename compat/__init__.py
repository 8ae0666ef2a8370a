"""One API for Flax NNX transforms, in graph mode and in tree mode.

Names load on first use, so that the command line and the pytest plugin start without JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from compat._flax_names import (
        Carry as Carry,
        DiffState as DiffState,
        StateAxes as StateAxes,
        StateSharding as StateSharding,
    )
    from compat._graph.splitting import (
        clone as clone,
        flatten as flatten,
        get_abstract_model as get_abstract_model,
        graphdef as graphdef,
        merge as merge,
        split as split,
        state as state,
    )
    from compat._graph.views import view as view, view_info as view_info
    from compat._graph.visiting import (
        iter_children as iter_children,
        iter_graph as iter_graph,
        iter_modules as iter_modules,
        recursive_map as recursive_map,
    )
    from compat._graph.writing import pop as pop, update as update
    from compat._mode import (
        set_graph_mode as set_graph_mode,
        set_graph_updates as set_graph_updates,
    )
    from compat._prefix import prefix as prefix
    from compat._rngs import (
        backup_keys as backup_keys,
        fork_rngs as fork_rngs,
        reseed as reseed,
        restore_rngs as restore_rngs,
        split_rngs as split_rngs,
        with_rngs as with_rngs,
    )
    from compat._shims.containers import Dict as Dict, List as List, data as data
    from compat._shims.optimizer import Optimizer as Optimizer
    from compat._transforms.abstract import eval_shape as eval_shape, make_jaxpr as make_jaxpr
    from compat._transforms.branches import cond as cond, switch as switch
    from compat._transforms.checkify import checkify as checkify
    from compat._transforms.custom_vjp import custom_vjp as custom_vjp
    from compat._transforms.grad import grad as grad, value_and_grad as value_and_grad
    from compat._transforms.jit import (
        cached_partial as cached_partial,
        jit as jit,
        jit_partial as jit_partial,
    )
    from compat._transforms.linear import jvp as jvp, vjp as vjp
    from compat._transforms.loops import fori_loop as fori_loop, while_loop as while_loop
    from compat._transforms.pmap import pmap as pmap
    from compat._transforms.remat import remat as remat
    from compat._transforms.scan import scan as scan
    from compat._transforms.shard_map import shard_map as shard_map
    from compat._transforms.vmap import transform_metadata as transform_metadata, vmap as vmap
    from graph_mode.tree_state import TreeState as TreeState
    from tree_mode.errors import (
        AliasError as AliasError,
        ArgumentError as ArgumentError,
        BackwardRuleError as BackwardRuleError,
        CaptureError as CaptureError,
        CaptureWarning as CaptureWarning,
        CompatError as CompatError,
        ControlFlowError as ControlFlowError,
        PrefixError as PrefixError,
        StructureError as StructureError,
        UnsupportedError as UnsupportedError,
        VersionError as VersionError,
    )
    from tree_mode.writeback import CapturedWriteError as CapturedWriteError

_NAMES_BY_MODULE = {
    "compat._flax_names": ["Carry", "DiffState", "StateAxes", "StateSharding"],
    "compat._graph.splitting": [
        "clone",
        "flatten",
        "get_abstract_model",
        "graphdef",
        "merge",
        "split",
        "state",
    ],
    "compat._graph.views": ["view", "view_info"],
    "compat._graph.visiting": ["iter_children", "iter_graph", "iter_modules", "recursive_map"],
    "compat._graph.writing": ["pop", "update"],
    "compat._mode": ["set_graph_mode", "set_graph_updates"],
    "compat._prefix": ["prefix"],
    "compat._rngs": [
        "backup_keys",
        "fork_rngs",
        "reseed",
        "restore_rngs",
        "split_rngs",
        "with_rngs",
    ],
    "compat._shims.containers": ["Dict", "List", "data"],
    "compat._shims.optimizer": ["Optimizer"],
    "compat._transforms.abstract": ["eval_shape", "make_jaxpr"],
    "compat._transforms.branches": ["cond", "switch"],
    "compat._transforms.checkify": ["checkify"],
    "compat._transforms.custom_vjp": ["custom_vjp"],
    "compat._transforms.grad": ["grad", "value_and_grad"],
    "compat._transforms.jit": ["cached_partial", "jit", "jit_partial"],
    "compat._transforms.linear": ["jvp", "vjp"],
    "compat._transforms.loops": ["fori_loop", "while_loop"],
    "compat._transforms.pmap": ["pmap"],
    "compat._transforms.remat": ["remat"],
    "compat._transforms.scan": ["scan"],
    "compat._transforms.shard_map": ["shard_map"],
    "compat._transforms.vmap": ["transform_metadata", "vmap"],
    "graph_mode.tree_state": ["TreeState"],
    "tree_mode.errors": [
        "AliasError",
        "ArgumentError",
        "BackwardRuleError",
        "CaptureError",
        "CaptureWarning",
        "CompatError",
        "ControlFlowError",
        "PrefixError",
        "StructureError",
        "UnsupportedError",
        "VersionError",
    ],
    "tree_mode.writeback": ["CapturedWriteError"],
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

if not TYPE_CHECKING:  # so that type checkers still report a misspelt name
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'compat' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_MODULES[name]), name)
        return value

    def __dir__() -> list[str]:
        return __all__

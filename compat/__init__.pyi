# The public names. Type checkers read this file, and `__init__.py` loads from it.

from ._checkpoints.formats.pickles import unpickle_state as unpickle_state
from ._checkpoints.manager import CheckpointManager as CheckpointManager
from ._checkpoints.restoring import restore as restore
from ._checkpoints.saving import save as save
from ._core.modes.switches import (
    set_graph_mode as set_graph_mode,
    set_graph_updates as set_graph_updates,
)
from ._errors import (
    AliasError as AliasError,
    ArgumentError as ArgumentError,
    BackwardRuleError as BackwardRuleError,
    CaptureError as CaptureError,
    CaptureWarning as CaptureWarning,
    CheckpointError as CheckpointError,
    CompatError as CompatError,
    ContainerWarning as ContainerWarning,
    ControlFlowError as ControlFlowError,
    ModeWarning as ModeWarning,
    PrefixError as PrefixError,
    RetraceWarning as RetraceWarning,
    StructureError as StructureError,
    TraceLimitError as TraceLimitError,
    UnsupportedError as UnsupportedError,
    VersionError as VersionError,
)
from ._graph.rng_keys import (
    backup_keys as backup_keys,
    reseed as reseed,
    restore_rngs as restore_rngs,
)
from ._graph.splitting import (
    clone as clone,
    flatten as flatten,
    get_abstract_model as get_abstract_model,
    graphdef as graphdef,
    merge as merge,
    split as split,
    state as state,
)
from ._graph.views import view as view, view_info as view_info
from ._graph.visiting import (
    iter_children as iter_children,
    iter_graph as iter_graph,
    iter_modules as iter_modules,
    recursive_map as recursive_map,
)
from ._graph.writing import pop as pop, update as update
from ._reexports import (
    CapturedWriteError as CapturedWriteError,
    Carry as Carry,
    DiffState as DiffState,
    StateAxes as StateAxes,
    StateSharding as StateSharding,
    TreeState as TreeState,
)
from ._shims.containers import Dict as Dict, List as List
from ._shims.data import data as data
from ._shims.jax_containers import with_jax_containers as with_jax_containers
from ._shims.old_optimizer import OldOptimizer as OldOptimizer
from ._shims.old_rngs import with_old_rngs as with_old_rngs
from ._shims.optimizer import Optimizer as Optimizer
from ._shims.sharding_constraint import with_sharding_constraint as with_sharding_constraint
from ._shims.variables import (
    old_sharding as old_sharding,
    pure as pure,
    set_metadata as set_metadata,
    state_leaf as state_leaf,
    to_variable as to_variable,
)
from ._transforms.cached_partial import cached_partial as cached_partial
from ._transforms.checkify import checkify as checkify
from ._transforms.cond import cond as cond
from ._transforms.custom_jvp import custom_jvp as custom_jvp
from ._transforms.custom_vjp import custom_vjp as custom_vjp
from ._transforms.eval_shape import eval_shape as eval_shape
from ._transforms.fori_loop import fori_loop as fori_loop
from ._transforms.fork_rngs import fork_rngs as fork_rngs
from ._transforms.grad import grad as grad
from ._transforms.hessian import hessian as hessian
from ._transforms.jacfwd import jacfwd as jacfwd
from ._transforms.jacrev import jacrev as jacrev
from ._transforms.jit import jit as jit
from ._transforms.jit_partial import jit_partial as jit_partial
from ._transforms.jvp import jvp as jvp
from ._transforms.make_jaxpr import make_jaxpr as make_jaxpr
from ._transforms.map import map as map
from ._transforms.pmap import pmap as pmap
from ._transforms.prefix import prefix as prefix
from ._transforms.remat import remat as remat
from ._transforms.scan import scan as scan
from ._transforms.shard_map import shard_map as shard_map
from ._transforms.split_rngs import split_rngs as split_rngs
from ._transforms.switch import switch as switch
from ._transforms.to_jax import to_jax as to_jax
from ._transforms.transform_metadata import transform_metadata as transform_metadata
from ._transforms.value_and_grad import value_and_grad as value_and_grad
from ._transforms.vjp import vjp as vjp
from ._transforms.vmap import vmap as vmap
from ._transforms.while_loop import while_loop as while_loop
from ._transforms.with_rngs import with_rngs as with_rngs

__version__: str

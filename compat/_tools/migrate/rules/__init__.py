"""The rules, one a file. Each has `apply(rewrite)`, which adds edits and notes."""

from collections.abc import Callable
from functools import partial

from compat._tools.findings.codes import Code
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.migrate.rules import (
    _audited,
    changed_api,
    changed_results,
    dropped_write,
    eager_sharding,
    flax_mode_api,
    frozen_module,
    grad_wrt,
    layer_rngs,
    module_as_leaf,
    old_optimizer,
    pin_mode,
    plain_container,
    saved_state,
    state_copy,
    unbuilt_class,
    use_compat,
    variable_access,
    variable_state,
)

# In order: keywords go only to calls that have moved, and a pin makes up for a fix that failed.
RULES: dict[Code, Callable[[Rewrite], None]] = {
    Code.USE_COMPAT: use_compat.apply,
    Code.GRAD_WRT: grad_wrt.apply,
    Code.OLD_OPTIMIZER: old_optimizer.apply,
    Code.PLAIN_CONTAINER: plain_container.apply,
    Code.STATE_COPY: state_copy.apply,
    Code.LAYER_RNGS: layer_rngs.apply,
    Code.PIN_MODE: pin_mode.apply,
    Code.VARIABLE_STATE: variable_state.apply,
    Code.VARIABLE_ACCESS: variable_access.apply,
    Code.EAGER_SHARDING: eager_sharding.apply,
    Code.CHANGED_API: changed_api.apply,
    Code.MODULE_AS_LEAF: module_as_leaf.apply,
    Code.CAPTURED_WRITE: partial(_audited.apply, code=Code.CAPTURED_WRITE),
    Code.PICKLED_STATE: partial(_audited.apply, code=Code.PICKLED_STATE),
    Code.UNBUILT_CLASS: unbuilt_class.apply,
    Code.SAVED_STATE: saved_state.apply,
    Code.FLAX_MODE_API: flax_mode_api.apply,
    Code.DROPPED_WRITE: dropped_write.apply,
    Code.DICT_ORDER: partial(changed_results.apply, code=Code.DICT_ORDER),
    Code.FROZEN_MODULE: frozen_module.apply,
}

"""The rules, one a file. Each has `apply(rewrite)`, which adds edits and notes."""

from collections.abc import Callable
from functools import partial

from compat._tools.codes import Code
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.migrate.rules import (
    changed_results,
    eager_sharding,
    flax_mode_api,
    grad_wrt,
    layer_rngs,
    old_optimizer,
    pin_mode,
    plain_container,
    state_copy,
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
    Code.FLAX_MODE_API: flax_mode_api.apply,
    Code.DROPPED_WRITE: partial(changed_results.apply, code=Code.DROPPED_WRITE),
    Code.DICT_ORDER: partial(changed_results.apply, code=Code.DICT_ORDER),
}

"""The rules. Each is named after its finding, and has `apply(rewrite)`, which edits and notes."""

import importlib
from typing import Protocol

from compat._tools.findings.codes import Code
from compat._tools.migrate.rewrite import Rewrite


class Rule(Protocol):
    def apply(self, rewrite: Rewrite) -> None: ...


# In order: keywords go only to calls that have moved, and a pin makes up for a fix that failed.
_CODES = (
    Code.USE_COMPAT,
    Code.GRAD_WRT,
    Code.OLD_OPTIMIZER,
    Code.PLAIN_CONTAINER,
    Code.STATE_COPY,
    Code.LAYER_RNGS,
    Code.PIN_MODE,
    Code.VARIABLE_STATE,
    Code.VARIABLE_ACCESS,
    Code.EAGER_SHARDING,
    Code.CHANGED_API,
    Code.MODULE_AS_LEAF,
    Code.CAPTURED_WRITE,
    Code.PICKLED_STATE,
    Code.UNBUILT_CLASS,
    Code.SAVED_STATE,
    Code.FLAX_MODE_API,
    Code.DROPPED_WRITE,
    Code.DICT_ORDER,
    Code.FROZEN_MODULE,
)

RULES: dict[Code, Rule] = {
    code: importlib.import_module(f"{__name__}.{code.name.lower()}") for code in _CODES
}

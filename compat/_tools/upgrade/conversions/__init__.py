"""The conversions. Each has `propose(project)`, and is a local rule for the common spellings."""

import contextlib

from compat._tools.upgrade.code.project import Declined, Project
from compat._tools.upgrade.conversions import (
    backward_rule,
    layer_rngs,
    needless_copy,
    needless_old_sharding,
    optimizer,
    prefix_filter,
    returned_input,
    rng_split,
    sown_values,
    structure_before_call,
)
from compat._tools.upgrade.conversions.proposal import Proposal

# In order: an optimizer is easier to follow once it is not returned, and a prefix moves its site.
_CONVERSIONS = (
    rng_split,
    backward_rule,
    layer_rngs,
    structure_before_call,
    returned_input,
    sown_values,
    optimizer,
    prefix_filter,
    needless_copy,
    needless_old_sharding,
)


def proposals(project: Project) -> list[Proposal]:
    found: list[Proposal] = []
    for conversion in _CONVERSIONS:
        with contextlib.suppress(Declined):
            found += conversion.propose(project)
    return found

"""The conversions. Each has `propose(project)`, and is a local rule for the common spellings."""

import sys

from compat._tools.output import say
from compat._tools.upgrade.code.project import Project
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
        try:
            found += conversion.propose(project)
        except Exception as error:  # The runs so far may have taken hours.
            say(f"warning: {conversion.__name__} proposes nothing: {error!r}", sys.stderr)
    return found

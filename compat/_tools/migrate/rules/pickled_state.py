"""A pickle that the newest Flax cannot load. Only a run shows it."""

from compat._tools.findings.codes import Code
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.migrate.rules._audited import note_hazards


def apply(rewrite: Rewrite) -> None:
    note_hazards(rewrite, Code.PICKLED_STATE)

"""A dict whose keys Flax sorts, and `compat` does not. Only a run shows it."""

from compat._tools.findings.codes import Code
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.migrate.rules._audited import note_changed_results


def apply(rewrite: Rewrite) -> None:
    note_changed_results(rewrite, Code.DICT_ORDER)

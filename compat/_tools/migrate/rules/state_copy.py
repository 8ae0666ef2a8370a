"""`state`, `split` and `merge` keep copying, if they did on the audited Flax."""

from compat._tools.api_names import COPYING_FUNCTIONS
from compat._tools.codes import Code
from compat._tools.migrate.rewrite import Rewrite


def apply(rewrite: Rewrite) -> None:
    evidence = rewrite.evidence
    if evidence and not evidence.report.environment.flax_copies_state:
        return
    for site in rewrite.sites:
        if site.name not in COPYING_FUNCTIONS or site.keyword("copy"):
            continue
        if not evidence and rewrite.has_keyword(site, "graph"):
            continue  # Written for a Flax that already shares.
        if evidence and rewrite.is_compat(site) and not rewrite.keyword_obstacle(site):
            rewrite.add_keyword(site, "copy", "True")
        else:
            rewrite.note(site.node, Code.STATE_COPY)

"""`state`, `split` and `merge` keep copying, if they did on the code's own Flax."""

from compat._tools.api_names import COPYING_FUNCTIONS
from compat._tools.findings.codes import Code
from compat._tools.migrate.rewrite import Rewrite


def apply(rewrite: Rewrite) -> None:
    copies = rewrite.written_for.copies_state
    if copies is False:
        return
    for site in rewrite.sites:
        if site.name not in COPYING_FUNCTIONS or site.keyword("copy"):
            continue
        if not rewrite.evidence and rewrite.has_keyword(site, "graph"):
            continue  # Written for a Flax that already shares.
        if copies and rewrite.is_compat(site) and not rewrite.keyword_obstacle(site):
            rewrite.add_keyword(site, "copy", "True")
            rewrite.note(site.node, Code.STATE_COPY, is_mended=True)
        elif copies is None:
            fix = f"name your Flax with --from-flax VERSION, or {Code.STATE_COPY.fix}"
            rewrite.note(site.node, Code.STATE_COPY, fix=fix)
        else:
            rewrite.note(site.node, Code.STATE_COPY)

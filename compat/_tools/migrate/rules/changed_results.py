"""Report the calls for which `compat` and Flax's own function may give different results."""

from compat._tools.findings.codes import Code
from compat._tools.flax_options import PLAIN_CONTAINER
from compat._tools.migrate.rewrite import Rewrite


def apply(rewrite: Rewrite, code: Code) -> None:
    evidence = rewrite.evidence
    if evidence is None:
        return
    told = set()
    for site in filter(rewrite.is_moved, rewrite.sites):
        for run in evidence.transform_runs(site) or evidence.graph_calls(site):
            for finding in (f for f in run.findings if f.code == code.id):
                if PLAIN_CONTAINER in finding.message and site in rewrite.has_jax_containers:
                    continue
                problem = f"{finding.message or code.meaning} ({', '.join(finding.paths[:3])})"
                if code is not Code.DICT_ORDER or problem not in told:  # one dict, many calls
                    rewrite.note(site.node, code, problem, finding.fix)
                told.add(problem)

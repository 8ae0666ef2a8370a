"""`Optimizer(model, tx)` and `update(grads)` become `compat.Optimizer` and `update(model, grads)`.

All the uses of one optimizer change together, or none does. For audited optimizers,
`optimizer_survey` has decided that across files before this rule runs.
"""

import libcst as cst
from libcst import metadata

from compat._tools.api_names import OPTIMIZER, Origin
from compat._tools.codes import Code
from compat._tools.migrate import inference, optimizer_uses
from compat._tools.migrate.arguments import prepend_argument
from compat._tools.migrate.edits import Edit, insertion
from compat._tools.migrate.evidence import place
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.sites import Form, SourceSite
from compat._tools.source import Position, Span

_KEPT_ATTRIBUTES = frozenset({"step", "opt_state", "tx", "wrt"})


def apply(rewrite: Rewrite) -> None:
    notes_before, edits_before = len(rewrite.notes), len(rewrite.edits)
    handled = _apply_audited_uses(rewrite)
    sites = [s for s in rewrite.sites if (s.name, s.origin) == (OPTIMIZER, Origin.NNX)]
    annotations = [s for s in sites if rewrite.source.enclosing(s.node, cst.Annotation)]
    for site in sites:
        if site not in annotations:
            handled |= _apply_to_constructor(rewrite, site)
    for use in optimizer_uses.likely_old_uses(rewrite):
        if use not in handled:
            problem = f"{rewrite.source.text(use)} relies on the optimizer holding its model"
            rewrite.note(use, Code.OLD_OPTIMIZER, problem)
    if evidence := rewrite.evidence:
        for record in evidence.elsewhere(evidence.report.optimizers, rewrite.all_sites):
            if reason := rewrite.held_optimizers.get(place(record)):
                problem = f"left as it is, because {reason}"
                rewrite.note_at(Position(record.line, 0), Code.OLD_OPTIMIZER, problem)
    if len(rewrite.edits) > edits_before and len(rewrite.notes) == notes_before:
        for site in annotations:
            if not isinstance(rewrite.source.parent(site.node), cst.Subscript):
                rewrite.move_to_compat(site)


def _apply_audited_uses(rewrite: Rewrite) -> set[cst.Attribute]:
    handled = set()
    for node, records in optimizer_uses.audited_uses(rewrite).items():
        if not any(place(record) in rewrite.held_optimizers for record in records):
            model = optimizer_uses.model_name(rewrite, node)
            assert model is not None
            _pass_model(rewrite, node, model)
            handled.add(node)
    return handled


def _apply_to_constructor(rewrite: Rewrite, site: SourceSite) -> set[cst.Attribute]:
    """Returns the uses that it rewrote without an audit's help."""
    evidence = rewrite.evidence
    records = evidence.at(evidence.report.optimizers, site.line, site.column) if evidence else []
    reasons = [r for record in records if (r := rewrite.held_optimizers.get(place(record)))]
    if reasons:
        rewrite.note(site.node, Code.OLD_OPTIMIZER, f"left as it is, because {reasons[0]}")
    elif records:
        _construct(rewrite, site)
    elif site.form is not Form.CALL:
        rewrite.note(site.node, Code.OLD_OPTIMIZER)
    elif proof := _local_updates(rewrite, site):
        model, updates = proof
        _construct(rewrite, site)
        for update in updates:
            _pass_model(rewrite, update, model)
        return set(updates)
    elif not site.keyword("wrt"):  # Later releases require it.
        problem = "the source does not show every use of this optimizer; an audit that runs it does"
        rewrite.note(site.node, Code.OLD_OPTIMIZER, problem)
    return set()


def _construct(rewrite: Rewrite, site: SourceSite) -> None:
    rewrite.move_to_compat(site)
    if len(inference.positional(site.arguments)) == 3:
        rewrite.edits.append(insertion(rewrite.source.span(site.arguments[2]).start, "wrt="))
    elif not site.keyword("wrt"):
        rewrite.add_keyword(site, "wrt", f"{rewrite.imports.spell('flax.nnx', site.node)}.Param")


def _pass_model(rewrite: Rewrite, use: cst.Attribute, model: str) -> None:
    if call := optimizer_uses.old_update_call(rewrite.source, use):
        source, grads = rewrite.source, call.args[0]
        rewrite.edits += prepend_argument(source, call, model)
        if grads.keyword:  # It has become positional-only.
            keyword = Span(source.span(grads).start, source.outer_span(grads.value).start)
            rewrite.edits.append(Edit(keyword, ""))
    else:
        rewrite.replace(use, model)


def _local_updates(rewrite: Rewrite, site: SourceSite) -> tuple[str, list[cst.Attribute]] | None:
    """The model's name and every update, if the optimizer never leaves the scope that makes it."""
    source = rewrite.source
    if site.call is None or not optimizer_uses.is_plain_constructor(site):
        return None
    target = inference.assigned_target(source, site.call)
    keyword = site.keyword("model")
    given = [keyword.value] if keyword else inference.positional(site.arguments)
    optimizer = target and inference.sole_binding(source, target)
    model = inference.sole_binding(source, given[0]) if given else None
    if not optimizer or not model or isinstance(optimizer.scope, metadata.ClassScope):
        return None
    in_loop = any(isinstance(a, cst.For | cst.While) for a in source.ancestors(model.node))
    if in_loop or optimizer_uses.is_hidden(rewrite, optimizer.name):
        return None
    updates = []
    for access in optimizer.references:
        use = source.parent(access.node)
        if not isinstance(use, cst.Attribute) or access.scope is not optimizer.scope:
            return None
        call = optimizer_uses.old_update_call(source, use)
        if call and not rewrite.is_ignored(use, call):
            updates.append(use)
        elif use.attr.value not in _KEPT_ATTRIBUTES:
            return None
    return (model.name, updates) if updates else None

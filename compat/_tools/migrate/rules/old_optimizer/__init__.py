"""An `Optimizer` of Flax 0.10 becomes `compat.Optimizer` or `compat.OldOptimizer`.

The first needs proof that numbers and state paths stay, and then every `update(grads)` becomes
`update(model, grads)`. For audited optimizers, `optimizer_survey` has sought that proof across
files before this rule runs. The second is a drop-in, so only the name of the class changes.
"""

import libcst as cst
from libcst import metadata

from compat._tools.api_names import OLD_OPTIMIZER, OPTIMIZER, Origin
from compat._tools.findings.codes import Code
from compat._tools.migrate.editing.arguments import prepend_argument
from compat._tools.migrate.editing.edits import Edit, insertion
from compat._tools.migrate.evidence import place
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.migrate.rules.old_optimizer import transformations, uses
from compat._tools.migrate.rules.old_optimizer.age import Age, ages
from compat._tools.syntax import inference
from compat._tools.syntax.sites import Form, SourceSite, is_target
from compat._tools.syntax.source import Position, Source, Span

_KEPT_ATTRIBUTES = frozenset({"step", "opt_state", "tx", "wrt"})
_TYPE_TESTS = ({"builtins.isinstance"}, {"builtins.issubclass"})


def apply(rewrite: Rewrite) -> None:
    source = rewrite.source
    sites = [s for s in rewrite.sites if (s.name, s.origin) == (OPTIMIZER, Origin.NNX)]
    annotations = [s for s in sites if source.enclosing(s.node, cst.Annotation)]
    makers = [s for s in sites if s not in annotations and not _is_type_test(source, s)]
    classes = _apply_audited_uses(rewrite)
    if makers:
        classes |= {_apply_to_class(rewrite, s, age) for s, age in ages(rewrite, makers).items()}
    if evidence := rewrite.evidence:
        _note_indirect_calls(rewrite, makers)
        # Any of the audited optimizers may be what an annotation describes.
        held = (place(record) in rewrite.held_optimizers for record in evidence.report.optimizers)
        if classes:
            classes |= {OLD_OPTIMIZER if is_held else OPTIMIZER for is_held in held}
    for site in annotations:
        if classes == {OPTIMIZER}:
            rewrite.move_to_compat(site)
        elif classes == {OLD_OPTIMIZER}:
            _move_to_shim(rewrite, site)


def _is_type_test(source: Source, site: SourceSite) -> bool:
    """Such a site stays, because both classes of `compat` derive from Flax's."""
    call = source.enclosing(site.node, cst.Call)
    is_tested = call and source.paths(call.func) in _TYPE_TESTS
    return bool(is_tested) or isinstance(source.parent(site.node), cst.MatchClass)


def _apply_audited_uses(rewrite: Rewrite) -> set[str | None]:
    """Returns the classes that the audited uses in this file are now for."""
    classes: set[str | None] = set()
    for node, records in uses.audited_uses(rewrite).items():
        if any(place(record) in rewrite.held_optimizers for record in records):
            classes.add(OLD_OPTIMIZER)
        else:
            model = uses.model_name(rewrite, node)
            assert model is not None
            _pass_model(rewrite, node, model)
            classes.add(OPTIMIZER)
    return classes


def _apply_to_class(rewrite: Rewrite, site: SourceSite, age: Age) -> str | None:
    """Returns the class of `compat` that the site now names, if it moved."""
    evidence = rewrite.evidence
    records = evidence.at(evidence.report.optimizers, site.line, site.column) if evidence else []
    if records and not any(place(record) in rewrite.held_optimizers for record in records):
        _construct(rewrite, site)
        return OPTIMIZER
    if not records and (proof := _local_updates(rewrite, site)):
        model, updates = proof
        _construct(rewrite, site)
        for update in updates:
            _pass_model(rewrite, update, model)
        return OPTIMIZER
    if age is Age.OLD:
        _move_to_shim(rewrite, site)
        return OLD_OPTIMIZER
    if age is Age.UNKNOWN:
        problem = "this file does not show which Flax this optimizer is written for"
        fix = "if it is used as in update(grads), write compat.OldOptimizer"
        rewrite.note(site.node, Code.OLD_OPTIMIZER, problem, fix)
    return None


def _note_indirect_calls(rewrite: Rewrite, makers: list[SourceSite]) -> None:
    """A subclass or an alias is dealt with where it names Flax's class."""
    evidence = rewrite.evidence
    assert evidence is not None
    if all(site.form is Form.CALL for site in makers):
        for record in evidence.elsewhere(evidence.report.optimizers, rewrite.all_sites):
            if not record.subclass:
                problem = "an Optimizer is made here, under a name that is not imported from Flax"
                fix = "see that the name leads to compat.OldOptimizer"
                rewrite.note_at(Position(record.line, 0), Code.OLD_OPTIMIZER, problem, fix)


def _move_to_shim(rewrite: Rewrite, site: SourceSite) -> None:
    """Not `move_to_compat`, after which the site would be given a mode."""
    rewrite.imports.drop(site.node)
    rewrite.replace(site.node, f"{rewrite.imports.spell('compat', site.node)}.{OLD_OPTIMIZER}")


def _construct(rewrite: Rewrite, site: SourceSite) -> None:
    rewrite.move_to_compat(site)
    if len(inference.positional(site.arguments)) == 3:
        rewrite.edits.append(insertion(rewrite.source.span(site.arguments[2]).start, "wrt="))
    elif not site.keyword("wrt"):
        rewrite.add_keyword(site, "wrt", f"{rewrite.imports.spell('flax.nnx', site.node)}.Param")


def _pass_model(rewrite: Rewrite, use: cst.Attribute, model: str) -> None:
    if call := uses.old_update_call(rewrite.source, use):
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
    if site.call is None or not uses.is_plain_constructor(site):
        return None
    if not transformations.is_blind(source, site):
        return None
    target = inference.assigned_target(source, site.call)
    keyword = site.keyword("model")
    given = [keyword.value] if keyword else inference.positional(site.arguments)
    optimizer = target and inference.sole_binding(source, target)
    model = inference.sole_binding(source, given[0]) if given else None
    if not optimizer or not model or isinstance(optimizer.scope, metadata.ClassScope):
        return None
    in_loop = any(isinstance(a, cst.For | cst.While) for a in source.ancestors(model.node))
    if in_loop or uses.is_hidden(rewrite, optimizer.name):
        return None
    updates = []
    for access in optimizer.references:
        use = source.parent(access.node)
        if not isinstance(use, cst.Attribute) or access.scope is not optimizer.scope:
            return None
        call = uses.plain_update_call(source, use)
        if call and not rewrite.is_ignored(use, call):
            updates.append(use)
        elif use.attr.value not in _KEPT_ATTRIBUTES or is_target(source, use):
            return None
    return (model.name, updates) if updates else None

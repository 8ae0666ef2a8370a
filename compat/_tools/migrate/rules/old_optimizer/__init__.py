"""An `Optimizer` of Flax 0.10 becomes `compat.Optimizer` or `compat.OldOptimizer`.

The first needs proof that numbers and state paths stay, and then every `update(grads)` becomes
`update(model, grads)`. For audited optimizers, `survey` has sought that proof across
files before this rule runs. The second is a drop-in, so only the name of the class changes.
"""

import ast

from compat._tools.api_names import OLD_OPTIMIZER, OPTIMIZER, Origin
from compat._tools.findings.codes import Code
from compat._tools.migrate.editing.arguments import name_argument, prepend_argument
from compat._tools.migrate.editing.edits import Edit
from compat._tools.migrate.evidence import place
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.migrate.rules.old_optimizer import transformations, uses
from compat._tools.migrate.rules.old_optimizer.age import Age, ages
from compat._tools.syntax import inference
from compat._tools.syntax.inference import is_target
from compat._tools.syntax.positions import Position, Span
from compat._tools.syntax.sites import Form, SourceSite
from compat._tools.syntax.source import Source

_KEPT_ATTRIBUTES = frozenset({"step", "opt_state", "tx", "wrt"})


def apply(rewrite: Rewrite) -> None:
    source = rewrite.source
    sites = [s for s in rewrite.sites if (s.name, s.origin) == (OPTIMIZER, Origin.NNX)]
    annotations = [s for s in sites if inference.is_annotation(source, s.node)]
    makers = [
        s
        for s in sites
        if not inference.is_annotation(source, s.node) and not _is_type_test(source, s)
    ]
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
            rewrite.move(site.node, OLD_OPTIMIZER)


def _is_type_test(source: Source, site: SourceSite) -> bool:
    """Such a site stays, because both classes of `compat` derive from Flax's."""
    call = source.enclosing(site.node, ast.Call)
    is_tested = call and source.is_surely(call.func, "builtins.isinstance", "builtins.issubclass")
    return bool(is_tested) or isinstance(source.parent(site.node), ast.MatchClass)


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
    records = evidence.optimizers.at(site.position) if evidence else []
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
        rewrite.move(site.node, OLD_OPTIMIZER)  # Not `move_to_compat`: this class takes no mode.
        rewrite.note(site.node, Code.OLD_OPTIMIZER, is_mended=True)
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
        for record in evidence.optimizers.apart_from(rewrite.all_sites):
            if not record.subclass:
                problem = "an Optimizer is made here, under a name that is not imported from Flax"
                fix = "see that the name leads to compat.OldOptimizer"
                rewrite.note(Position(record.line, 0), Code.OLD_OPTIMIZER, problem, fix)


def _construct(rewrite: Rewrite, site: SourceSite) -> None:
    rewrite.move_to_compat(site)
    rewrite.note(site.node, Code.OLD_OPTIMIZER, is_mended=True)
    if len(given := site.arguments.positional) == 3:
        rewrite.edits.append(name_argument(rewrite.source, given[2], "wrt"))
    elif not site.keyword("wrt"):
        rewrite.add_keyword(site, "wrt", f"{rewrite.imports.spell('flax.nnx', site.node)}.Param")


def _pass_model(rewrite: Rewrite, use: ast.Attribute, model: str) -> None:
    source = rewrite.source
    if call := uses.old_update_call(source, use):
        rewrite.edits += prepend_argument(source, call, model)
        if not call.args:  # `grads` has become positional-only.
            grads = call.keywords[0]
            keyword = Span(source.span(grads).start, source.outer_span(grads.value).start)
            rewrite.edits.append(Edit(keyword, ""))
    else:
        rewrite.replace(use, model)


def _local_updates(rewrite: Rewrite, site: SourceSite) -> tuple[str, list[ast.Attribute]] | None:
    """The model's name and every update, if the optimizer never leaves the scope that makes it."""
    source = rewrite.source
    if site.call is None or not uses.is_plain_constructor(site):
        return None
    optimizer = inference.bound_once(source, inference.assigned_target(source, site.call))
    model = inference.bound_once(source, site.arguments.get(0, "model"))
    if not optimizer or not model or isinstance(optimizer.scope, ast.ClassDef):
        return None
    if (
        inference.is_in_loop(source, model.bindings[0].node)
        or optimizer.name in rewrite.hidden_names
    ):
        return None
    updates = []
    for read in source.scopes.reads(optimizer):
        use = source.parent(read)
        if not isinstance(use, ast.Attribute) or source.scopes.scope(read) is not optimizer.scope:
            return None
        call = uses.plain_update_call(source, use)
        if call and not rewrite.is_ignored(use, call):
            updates.append(use)
        elif use.attr not in _KEPT_ATTRIBUTES or is_target(use):
            return None
    return (model.name, updates) if updates and transformations.is_blind(source, site) else None

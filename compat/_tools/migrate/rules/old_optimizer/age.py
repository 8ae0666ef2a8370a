"""Tell whether a use of `nnx.Optimizer` was written for Flax 0.10 or for a later one."""

import enum
import re
from collections.abc import Iterator

import libcst as cst

from compat._tools.migrate.rewrite import Rewrite
from compat._tools.migrate.rules.old_optimizer import uses
from compat._tools.syntax import inference
from compat._tools.syntax.inference import last_name
from compat._tools.syntax.sites import Form, SourceSite
from compat._tools.syntax.source import Source

_USUAL_NAME = re.compile(r"(^|_)opt(im|imizer)?$")


class Age(enum.Enum):
    OLD = enum.auto()
    NEW = enum.auto()
    UNKNOWN = enum.auto()


def ages(rewrite: Rewrite, sites: list[SourceSite]) -> dict[SourceSite, Age]:
    """For the calls, base classes and aliases of one file."""
    source, evidence = rewrite.source, rewrite.evidence
    makers = {site: list(_makers(source, site)) for site in sites}
    # Later releases require the keyword.
    plainly_old = {site for site in sites if any(map(_lacks_wrt, makers[site]))}
    # A subclass may give its own `update` any signature, so calls of that say nothing.
    classes = {site: uses.subclass_at(source, site) for site in sites}
    overriding = {site for site, cls in classes.items() if cls and _defines(source, cls, "update")}
    calls = (call for site in sites if site not in overriding for call in makers[site])
    targets = (last_name(inference.assigned_target(source, call)) for call in calls)
    names = uses.aliases(targets, set(uses.renamings(source)))
    sure, likely = set[Age](), set[Age]()
    for use, age in _updates(source):
        name = last_name(use.value)
        if name in names or _is_optimizer(source, use.value):
            sure.add(age)
        elif age is Age.NEW and _USUAL_NAME.search(name or ""):
            likely.add(age)
    if any(name.value == "ModelAndOptimizer" for name in source.nodes(cst.Name)):
        sure.add(Age.NEW)
    if Age.NEW in sure | likely:  # Failing may be how the program finds out which Flax it has.
        plainly_old = {site for site in plainly_old if not source.enclosing(site.node, cst.Try)}
    if plainly_old:
        sure.add(Age.OLD)
    has_run, is_for_old_flax = bool(evidence and evidence.file), rewrite.written_for.copies_state
    if is_for_old_flax:
        signs = {Age.OLD, *sure, *(() if has_run else likely)}
    elif is_for_old_flax is not None:
        signs = {Age.NEW}
    else:
        signs = sure | likely
    others = signs.pop() if len(signs) == 1 else Age.UNKNOWN
    return {site: Age.OLD if site in plainly_old else others for site in sites}


def _makers(source: Source, site: SourceSite) -> Iterator[cst.Call]:
    """The calls in this file whose arguments reach Flax's `__init__` through the site."""
    if site.form is Form.CALL and site.call:
        yield site.call
    elif cls := uses.subclass_at(source, site):
        inherits_init = not _defines(source, cls, "__init__") and not cls.decorators
        for call in source.nodes(cst.Call):
            if last_name(call.func) == "__init__":
                # With several bases, it may be the `__init__` of another.
                if len(cls.bases) == 1 and source.enclosing(call, cst.ClassDef) is cls:
                    yield call
            elif inherits_init and inference.definition(source, call.func) is cls:
                yield call


def _defines(source: Source, cls: cst.ClassDef, name: str) -> bool:
    methods = (f for f in source.nodes(cst.FunctionDef) if f.name.value == name)
    return any(source.enclosing(method, cst.ClassDef) is cls for method in methods)


def _lacks_wrt(call: cst.Call) -> bool:
    return not any(a.star == "**" or last_name(a.keyword) == "wrt" for a in call.args)


def _updates(source: Source) -> Iterator[tuple[cst.Attribute, Age]]:
    """Each call of an `update` whose arguments fit just one of the two signatures."""
    for node in source.nodes(cst.Attribute):
        call = inference.call_of(source, node) if node.attr.value == "update" else None
        if call is None or source.nnx_name(node.value):  # `Optimizer.update(self, grads)`
            continue
        if uses.count_update_arguments(call) == 2:
            yield node, Age.NEW
        elif uses.old_update_call(source, node):
            yield node, Age.OLD


def _is_optimizer(source: Source, node: cst.CSTNode) -> bool:
    """Whether it is annotated as Flax's class, or is `super()` in a direct subclass."""
    if isinstance(node, cst.Call) and last_name(node.func) == "super":
        cls = source.enclosing(node, cst.ClassDef)
        return bool(cls and any(uses.is_flax_class(source, b.value) for b in cls.bases))
    origin = inference.definition(source, node)
    annotation = origin.annotation if isinstance(origin, cst.Param) else None
    return bool(annotation and uses.is_flax_class(source, annotation.annotation))

"""Tell whether a use of `nnx.Optimizer` was written for Flax 0.10 or for a later one."""

import ast
import enum
import re
from collections.abc import Iterator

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
    overriding = {site for site, cls in classes.items() if cls and "update" in _methods(cls)}
    calls = (call for site in sites if site not in overriding for call in makers[site])
    targets = [last_name(inference.assigned_target(source, call)) for call in calls]
    renamings = uses.Renamings()
    renamings.add(source)
    names = renamings.aliases(targets)
    sure, likely = set[Age](), set[Age]()
    for use, age in _updates(source):
        name = last_name(use.value)
        if name in names or _is_optimizer(source, use.value):
            sure.add(age)
        elif age is Age.NEW and _USUAL_NAME.search(name or ""):
            likely.add(age)
    if _mentions(source, "ModelAndOptimizer"):
        sure.add(Age.NEW)
    if Age.NEW in sure | likely:  # Failing may be how the program finds out which Flax it has.
        plainly_old = {site for site in plainly_old if not source.enclosing(site.node, ast.Try)}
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


def _mentions(source: Source, name: str) -> bool:
    is_imported = any(alias.name == name for alias in source.unordered(ast.alias))
    return is_imported or bool(source.names(name) or source.attributes(name))


def _makers(source: Source, site: SourceSite) -> Iterator[ast.Call]:
    """The calls in this file whose arguments reach Flax's `__init__` through the site."""
    if site.form is Form.CALL and site.call:
        yield site.call
    elif cls := uses.subclass_at(source, site):
        if len(cls.bases) == 1:  # With several, it may be the `__init__` of another.
            calls = (node for node in ast.walk(cls) if isinstance(node, ast.Call))
            inits = (call for call in calls if last_name(call.func) == "__init__")
            yield from (call for call in inits if source.enclosing(call, ast.ClassDef) is cls)
        if "__init__" not in _methods(cls) and not cls.decorator_list:
            named = inference.calls_named(source, cls.name)
            yield from (call for call in named if inference.definition(source, call.func) is cls)


def _methods(cls: ast.ClassDef) -> set[str]:
    return {node.name for node in ast.walk(cls) if isinstance(node, ast.FunctionDef)}


def _lacks_wrt(call: ast.Call) -> bool:
    return not any(keyword.arg in (None, "wrt") for keyword in call.keywords)


def _updates(source: Source) -> Iterator[tuple[ast.Attribute, Age]]:
    """Each call of an `update` whose arguments fit just one of the two signatures."""
    for node in source.attributes("update"):
        call = inference.call_of(source, node)
        if call is None or source.nnx_name(node.value):  # `Optimizer.update(self, grads)`
            continue
        if uses.count_update_arguments(call) == 2:
            yield node, Age.NEW
        elif uses.old_update_call(source, node):
            yield node, Age.OLD


def _is_optimizer(source: Source, node: ast.expr) -> bool:
    """Whether it is annotated as Flax's class, or is `super()` in a direct subclass."""
    if isinstance(node, ast.Call) and last_name(node.func) == "super":
        cls = source.enclosing(node, ast.ClassDef)
        return bool(cls and any(uses.is_flax_class(source, base) for base in cls.bases))
    origin = inference.definition(source, node)
    annotation = origin.annotation if isinstance(origin, ast.arg) else None
    return bool(annotation and uses.is_flax_class(source, annotation))

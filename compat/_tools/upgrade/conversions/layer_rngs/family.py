"""The classes that have layers which keep an `Rngs`, and the classes that hold those."""

import ast
import contextlib
from collections import defaultdict

from compat._tools.syntax import inference
from compat._tools.syntax.inference import is_target
from compat._tools.syntax.source import Source
from compat._tools.upgrade.code import calls
from compat._tools.upgrade.code.project import Declined, Project
from compat._tools.upgrade.conversions.layer_rngs import members
from compat._tools.upgrade.conversions.layer_rngs.layers import Layer, layers
from compat._tools.upgrade.conversions.layer_rngs.members import Member


def families(project: Project) -> list[list[ast.ClassDef]]:
    """In each, an outermost class is first."""
    found: list[list[ast.ClassDef]] = []
    for cls in dict.fromkeys(filter(None, (_owner(project, it) for it in layers(project)))):
        family = [cls]
        for known in family:
            owners = dict.fromkeys(member.owner for member in _parents(project, known))
            family += [owner for owner in owners if owner not in family]
        family.reverse()
        for other in [other for other in found if set(other) & set(family)]:
            found.remove(other)
            family += [it for it in other if it not in family]
        found.append(family)
    return found


def layers_of(project: Project, classes: list[ast.ClassDef]) -> list[Layer]:
    return [layer for layer in layers(project) if _owner(project, layer) in classes]


def _owner(project: Project, layer: Layer) -> ast.ClassDef | None:
    return project.source_of(layer.call).enclosing(layer.call, ast.ClassDef)


def _parents(project: Project, cls: ast.ClassDef) -> list[Member]:
    """Where it is made, if other modules make all of its instances."""
    with contextlib.suppress(Declined):
        made = [members.as_member(project, call) for call in calls.constructions(project, cls)]
        if all(made):
            return list(filter(None, made))
    return []


def _before_self(source: Source, cls: ast.ClassDef, node: ast.expr | None) -> ast.expr | None:
    """`rngs`, for `self.rngs` after `self.rngs = rngs`."""
    if node is None or ast.unparse(node) != "self.rngs":
        return node
    stores = [it for it in source.attributes("rngs") if is_target(it) and source.is_within(it, cls)]
    return inference.assigned_value(source, stores[0]) if len(stores) == 1 else None


class Family:
    """Unless it `climbs`, each class that has layers counts as an outermost one."""

    def __init__(self, project: Project, classes: list[ast.ClassDef], climbs: bool) -> None:
        self._project = project
        self.layers = {layer.call: layer for layer in layers_of(project, classes)}
        self.members: dict[ast.ClassDef, list[Member]] = defaultdict(list)
        self.kinds: dict[ast.Call, ast.ClassDef] = {}
        """The class of each member that is no layer."""
        for layer in self.layers.values():
            if not (member := members.as_member(project, layer.call)):
                name = project.quote(layer.shim.args[0])
                raise Declined(f"{name} is not plainly stored in its module")
            self.members[member.owner].append(member)
        for cls in classes if climbs else ():
            for member in _parents(project, cls):
                self.members[member.owner].append(member)
                self.kinds[member.maker] = cls

    def is_outermost(self, cls: ast.ClassDef) -> bool:
        return cls not in self.kinds.values()

    def given_rngs(self, cls: ast.ClassDef) -> str:
        """The one name by which `__init__` hands the same `Rngs` to all members."""
        source = self._project.source_of(cls)
        given = (_before_self(source, cls, self._rngs_of(it)) for it in self.members[cls])
        symbols = {inference.bound_once(source, it) for it in given}
        symbol = symbols.pop()
        if symbols or symbol is None or not isinstance(symbol.scope, ast.FunctionDef):
            raise Declined(f"the layers of `{cls.name}` are not plainly given one Rngs")
        return symbol.name

    def _rngs_of(self, member: Member) -> ast.expr | None:
        if layer := self.layers.get(member.maker):
            return layer.rngs
        kind = self.kinds[member.maker]
        if kind is member.owner:
            raise Declined(f"`{kind.name}` holds itself")
        initializer = members.method_of(self._project, self.members[kind][0].maker)
        assert initializer is not None
        return calls.Call(member.maker, initializer, (), 1, None).argument(self.given_rngs(kind))

    def require_alike(self, member: Member) -> None:
        """Whatever else the attribute may hold would be given `rngs` too."""
        source = self._project.source_of(member.owner)
        namesakes = (it for it in self.members[member.owner] if it.attribute == member.attribute)
        ours = {source.statement(it.maker) for it in namesakes}
        uses: list[ast.expr] = [
            it for it in source.attributes(member.attribute) if source.is_within(it, member.owner)
        ]
        if member.local:  # The attribute gets that list, so what else that gets is what counts.
            names = [
                it for it in source.names(member.local.name) if source.symbol(it) is member.local
            ]
            ours |= {
                source.statement(it) for it in names if not self._fills(it) and not is_target(it)
            }
            uses += names if member.is_item else []
        is_mixed = any(self._fills(use) and source.statement(use) not in ours for use in uses)
        if is_mixed or not all(map(self._is_member_or_none, self._alternatives(member))):
            raise Declined(f"`{member.attribute}` of `{member.owner.name}` may hold something else")

    def _fills(self, use: ast.expr) -> bool:
        """`None` and an empty list do not."""
        source = self._project.source_of(use)
        value = inference.assigned_value(source, use)
        while isinstance(value, ast.Call) and inference.last_name(value.func) in members.LISTS:
            value = value.args[0] if value.args else None
        is_empty = value is None or ast.unparse(value) in ("None", "[]")
        user = source.parent(use)
        is_added_to = getattr(user, "attr", "") in members.ADDING or isinstance(user, ast.AugAssign)
        return is_added_to or not is_empty

    def _alternatives(self, member: Member) -> list[ast.expr]:
        """The other items of its list, and the other sides of its conditions."""
        source = self._project.source_of(member.maker)
        found: list[ast.expr] = []
        for around in source.ancestors(member.maker):
            if isinstance(around, ast.IfExp):
                found += [around.body, around.orelse]
            elif isinstance(around, ast.List | ast.Tuple) and member.is_item:
                found += around.elts
        return [it for it in found if not source.is_within(member.maker, it)]

    def _is_member_or_none(self, node: ast.expr) -> bool:
        return node in self.layers or node in self.kinds or inference.is_constant(node, None)

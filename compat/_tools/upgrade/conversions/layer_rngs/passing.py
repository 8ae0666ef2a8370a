"""Pass the `Rngs` down from the outermost module of a family to its layers."""

import ast
from collections.abc import Iterator

from compat._tools.syntax import inference
from compat._tools.syntax.arguments import Arguments
from compat._tools.syntax.inference import is_target
from compat._tools.upgrade.code.editor import Editor, free_name
from compat._tools.upgrade.code.project import Declined, Project
from compat._tools.upgrade.code.statements import add_keyword_parameter
from compat._tools.upgrade.conversions import checkpoints
from compat._tools.upgrade.conversions.layer_rngs import members
from compat._tools.upgrade.conversions.layer_rngs.family import Family
from compat._tools.upgrade.conversions.layer_rngs.layers import DROPOUT, make_it_keep_none
from compat._tools.upgrade.conversions.layer_rngs.members import Member, is_self

_RNGS = "rngs"
_OWN = f"self.{_RNGS}"


class Passing:
    def __init__(self, project: Project, family: Family) -> None:
        self._project, self._family, self._editor = project, family, Editor(project)
        self._methods: dict[ast.ClassDef, set[str]] = {}
        """Those that now take `rngs`."""

    def done(self) -> Project:
        self._refuse_unseen_streams()
        for cls in self._family.members:
            self._edit(cls)
        return self._editor.done()

    def _refuse_unseen_streams(self) -> None:
        """Layers and modules lose or gain an `rngs`. No run showed what this code makes of that."""
        project, classes = self._project, self._family.members
        heirs = {it for cls in classes for it in members.subclasses(project, cls)}.difference(
            classes
        )
        for node in project.attributes(_RNGS):
            cls = project.source_of(node).enclosing(node, ast.ClassDef)
            if (cls in heirs or not is_self(node.value)) and not project.has_run(node):
                raise Declined(
                    f"{project.quote(node)} never ran, and may be an Rngs that would move"
                )

    def _edit(self, cls: ast.ClassDef) -> set[str]:
        """Once. Gives its methods that need `rngs`."""
        if cls in self._methods:
            return self._methods[cls]
        is_outermost, given = self._family.is_outermost(cls), self._family.given_rngs(cls)
        own = self._own_rngs(cls, given)
        keeper = self._keeper(cls, own) if is_outermost else None
        others = (member for member in self._family.members[cls] if member is not keeper)
        needy = dict.fromkeys(call for member in others for call in self._edit_member(member))
        rngs = _OWN if is_outermost else _RNGS
        rngs = f"self.{keeper.attribute}.{_RNGS}" if keeper else rngs
        if keeper:
            if (kept := self._family.layers[keeper.maker].rngs) in own:
                self._editor.replace(kept, given)
            statement = self._project.source_of(cls).statement(keeper.maker)
            self._editor.before(statement, "# Old checkpoints have the Rngs at this layer's path.")
        users: list[ast.expr] = [*needy]
        if rngs != _OWN:
            users += self._give_up(own, rngs, given)
        elif not own:
            self._editor.before(self._first_statement(cls), f"{rngs} = {given}")
        self._methods[cls] = set() if is_outermost else self._take_rngs(cls, users, needy)
        for call in needy:
            arguments = Arguments.of(call)
            is_unknown = arguments.hides_keywords and not self._project.has_run(call)
            if is_unknown or _RNGS in arguments.named:
                raise Declined(f"{self._project.quote(call)} may pass rngs= already")
            self._editor.append_arguments(call, f"{_RNGS}={self._at(call, rngs, given)}")
        return self._methods[cls]

    def _edit_member(self, member: Member) -> Iterator[ast.Call]:
        """Gives its calls that then need `rngs`."""
        self._family.require_alike(member)
        if kind := self._family.kinds.get(member.maker):
            return members.calls_of_member(self._project, member, self._edit(kind))
        make_it_keep_none(self._editor, self._family.layers[member.maker])
        return members.calls_of_member(self._project, member, {"__call__"})

    def _at(self, node: ast.AST, rngs: str, given: str) -> str:
        method = members.method_of(self._project, node)
        return given if method and method.name == "__init__" else rngs

    def _first_statement(self, cls: ast.ClassDef) -> ast.stmt:
        """Of `__init__`'s own that makes a member."""
        source = self._project.source_of(cls)
        maker = min((member.maker for member in self._family.members[cls]), key=source.span)
        initializer = members.method_of(self._project, maker)
        assert initializer is not None
        return next(it for it in initializer.body if source.is_within(maker, it))

    def _own_rngs(self, cls: ast.ClassDef, given: str) -> list[ast.Attribute]:
        """The uses of `self.rngs`, if the class keeps the same one there."""
        source = self._project.source_of(cls)
        of_self = (it for it in source.attributes(_RNGS) if is_self(it.value))
        found = [it for it in of_self if source.enclosing(it, ast.ClassDef) is cls]
        values = [inference.assigned_value(source, it) for it in found if is_target(it)]
        if found and [it and ast.unparse(it) for it in values] != [given]:
            raise Declined(f"`{cls.name}` has another `{_RNGS}`")
        return found

    def _keeper(self, cls: ast.ClassDef, own: list[ast.Attribute]) -> Member | None:
        """The layer that goes on keeping the `Rngs`, if the state's paths must stay.

        What is shared is saved under its first path.
        """
        project, every = self._project, self._family.members[cls]
        first = min(every, key=lambda member: member.attribute)
        if own and first.attribute > _RNGS:
            return None
        try:
            checkpoints.require_loadable(project, "the path of the Rngs", moves_streams=True)
        except Declined:
            layer = self._family.layers.get(first.maker)
            is_direct = inference.assigned_target(project.source_of(cls), first.maker)
            if layer and layer.name == DROPOUT and is_direct and (every[1:] or own):
                return first
            raise
        return None

    def _give_up(self, own: list[ast.Attribute], rngs: str, given: str) -> list[ast.Attribute]:
        """The class no longer keeps `self.rngs`. Gives the places that used it."""
        layers = self._family.layers.values()
        own = [node for node in own if node not in (it.rngs for it in layers if it.name == DROPOUT)]
        for node in own:
            if is_target(node):
                self._editor.remove(self._project.source_of(node).statement(node))
            else:
                self._editor.replace(node, self._at(node, rngs, given))
        return [node for node in own if not is_target(node)]

    def _take_rngs(
        self, cls: ast.ClassDef, users: list[ast.expr], needy: dict[ast.Call, None]
    ) -> set[str]:
        """Gives the keyword to each method that has one of the `users`, or calls such a method."""
        done = set[str]()
        for user in users:
            method = members.method_of(self._project, user)
            if method is None or method.name == "__init__" or method.name in done:
                continue
            if method.decorator_list or free_name(method, _RNGS) != _RNGS:
                raise Declined(f"`{cls.name}.{method.name}` cannot take `{_RNGS}`")
            done.add(method.name)
            is_typed = any(it.annotation for it in method.args.args)
            annotation = f": {self._editor.spell('flax.nnx', 'Rngs', method)}" if is_typed else ""
            add_keyword_parameter(self._editor, method, _RNGS + annotation)
            for call in self._own_calls(cls, method):
                needy[call] = None
                users.append(call)
        return done

    def _own_calls(self, cls: ast.ClassDef, method: ast.FunctionDef) -> Iterator[ast.Call]:
        source = self._project.source_of(cls)
        named: list[ast.expr] = [it for it in source.attributes(method.name) if is_self(it.value)]
        if method.name == "__call__":
            named += (it for it in source.names("self") if inference.call_of(source, it))
        for node in (it for it in named if source.is_within(it, cls)):
            if not (call := inference.call_of(source, node)):
                raise Declined(f"{self._project.quote(node)} is handed on")
            yield call

"""Layers that share an `Rngs` get it at call time from one module that keeps it.

They draw from the same streams in the same order, so the masks stay. The modules between that one
and the layers take `rngs` as a keyword, and pass it on.
"""

import ast
import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator

from compat._tools.findings.codes import Code
from compat._tools.migrate.editing.edits import insertion
from compat._tools.syntax import inference
from compat._tools.syntax.arguments import Arguments
from compat._tools.syntax.inference import is_target
from compat._tools.upgrade.code import calls, names
from compat._tools.upgrade.code.editor import Editor, free_name
from compat._tools.upgrade.code.project import Declined, Mark, Project
from compat._tools.upgrade.conversions import checkpoints
from compat._tools.upgrade.conversions.layer_rngs import members
from compat._tools.upgrade.conversions.layer_rngs.layers import Layer, layers, make_it_keep_none
from compat._tools.upgrade.conversions.layer_rngs.members import Member
from compat._tools.upgrade.conversions.proposal import Proposal, sites_with

_RNGS = "rngs"


def propose(project: Project) -> Iterator[Proposal]:
    for family in _families(project):
        found = [it for it in layers(project) if _owner(project, it.call) in family]
        stored = {member.attribute for it in found if (member := _member(project, it.call))}
        cures = tuple(
            mark
            for mark, _, paths in sites_with(project, Code.SHARED_RNGS)
            if any(stored & set(path.replace("[", ".").split(".")) for path in paths)
        )
        marks = [project.mark(cls.body[-1]) for cls in family]
        proposal = None
        for climbs in (
            (True, False) if len({_owner(project, it.call) for it in found}) == 1 else (True,)
        ):
            code = Code.SHARED_RNGS if cures else Code.LAYER_RNGS
            outcome = f"the layers of `{family[0].name}` get their Rngs at call time"
            apply = functools.partial(_convert, marks, climbs)
            proposal = Proposal(
                project.mark(found[0].shim.args[0]), code, outcome, apply, cures, proposal
            )
        assert proposal is not None
        yield proposal


def _member(project: Project, maker: ast.Call) -> Member | None:
    return members.as_member(project.source_of(maker), maker)


def _owner(project: Project, maker: ast.Call) -> ast.ClassDef | None:
    return project.source_of(maker).enclosing(maker, ast.ClassDef)


def _parents(project: Project, cls: ast.ClassDef) -> list[Member]:
    """Where it is made, if other modules make all of its instances."""
    with contextlib.suppress(Declined):
        made = [_member(project, call) for call in calls.constructions(project, cls)]
        if all(made):
            return list(filter(None, made))
    return []


def _families(project: Project) -> list[list[ast.ClassDef]]:
    """The classes that have layers, each with those that hold it. An outermost one is first."""
    families: list[list[ast.ClassDef]] = []
    for cls in dict.fromkeys(filter(None, (_owner(project, it.call) for it in layers(project)))):
        family = [cls]
        for known in family:
            family += dict.fromkeys(
                it.owner for it in _parents(project, known) if it.owner not in family
            )
        related = [other for other in families if set(other) & set(family)]
        families = [other for other in families if other not in related]
        families.append(
            list(dict.fromkeys([*reversed(family), *(it for other in related for it in other)]))
        )
    return families


def _convert(marks: list[Mark], climbs: bool, project: Project) -> Project:
    classes = (
        cls
        for file in project.contents
        for cls in project.source(file).nodes(ast.ClassDef)
        if any(it.file == file for it in marks)
    )
    family = [cls for cls in classes if any(project.has_within(it, marks) for it in cls.body[-1:])]
    return _Threading(project, family, climbs).done()


class _Threading:
    def __init__(self, project: Project, family: list[ast.ClassDef], climbs: bool) -> None:
        self._project, self._editor = project, Editor(project)
        self._layers = {it.call: it for it in layers(project) if _owner(project, it.call) in family}
        self._parents = {cls: _parents(project, cls) if climbs else [] for cls in family}
        self._members: dict[ast.ClassDef, list[Member]] = defaultdict(list)
        self._kinds: dict[ast.Call, ast.ClassDef] = {}
        """The class of each member that is no layer."""
        self._methods: dict[ast.ClassDef, set[str]] = {}
        """Those that now take `rngs`."""
        for layer in self._layers.values():
            if not (member := _member(project, layer.call)):
                raise Declined(
                    f"{project.quote(layer.shim.args[0])} is not plainly stored in its module"
                )
            self._members[member.owner].append(member)
        for cls, parents in self._parents.items():
            for member in parents:
                self._members[member.owner].append(member)
                self._kinds[member.maker] = cls

    def done(self) -> Project:
        for cls in self._members:
            self._thread(cls, ())
        return self._editor.done()

    def _thread(self, cls: ast.ClassDef, inside: tuple[ast.ClassDef, ...]) -> set[str]:
        """Edits the class once. Gives its methods that need `rngs`."""
        if cls in inside:
            raise Declined(f"`{cls.name}` holds itself")
        if cls in self._methods:
            return self._methods[cls]
        editor, is_outermost = self._editor, not self._parents[cls]
        given, own = self._given_rngs(cls), self._own_rngs(cls)
        keeper = self._keeper(cls, given, own) if is_outermost else None
        needy: dict[ast.Call, None] = {}
        for member in self._members[cls]:
            if member is keeper:
                continue
            kind = self._kinds.get(member.maker)
            methods = self._thread(kind, (*inside, cls)) if kind else {"__call__"}
            self._require_alike(member)
            needy |= dict.fromkeys(members.calls_of_member(self._project, member, methods))
            if not kind:
                make_it_keep_none(editor, self._layers[member.maker])
        rngs = (
            f"self.{keeper.attribute}.{_RNGS}"
            if keeper
            else f"self.{_RNGS}"
            if is_outermost
            else _RNGS
        )
        users: list[ast.expr] = [*needy]
        if rngs != f"self.{_RNGS}":
            users += self._give_up(own, rngs, given)
        elif not own:
            first = editor.source(cls).statement(self._members[cls][0].maker)
            while not isinstance(editor.source(cls).parent(first), ast.FunctionDef):
                first = editor.source(cls).statement(editor.source(cls).parent(first))
            editor.before(first, f"{rngs} = {given}")
        self._methods[cls] = set() if is_outermost else self._take_rngs(cls, users, needy)
        for call in needy:
            if (
                Arguments.of(call).hides_keywords and not self._project.has_run(call)
            ) or _RNGS in Arguments.of(call).named:
                raise Declined(f"{self._project.quote(call)} may pass rngs= already")
            editor.append_arguments(call, f"{_RNGS}={given if self._is_in_init(call) else rngs}")
        return self._methods[cls]

    def _is_in_init(self, node: ast.AST) -> bool:
        return getattr(members.method_of(self._editor.source(node), node), "name", "") == "__init__"

    def _rngs_of(self, member: Member) -> ast.expr | None:
        if layer := self._layers.get(member.maker):
            return layer.rngs
        kind = self._kinds[member.maker]
        initializer = members.method_of(self._editor.source(kind), self._members[kind][0].maker)
        assert initializer is not None
        return calls.Call(member.maker, initializer, (), 1, None).argument(self._given_rngs(kind))

    def _given_rngs(self, cls: ast.ClassDef) -> str:
        """The one name by which `__init__` hands the same `Rngs` to all members."""
        source = self._editor.source(cls)
        symbols = {inference.bound_once(source, self._rngs_of(it)) for it in self._members[cls]}
        symbol = symbols.pop()
        if symbols or symbol is None or not isinstance(symbol.scope, ast.FunctionDef):
            raise Declined(f"the layers of `{cls.name}` are not plainly given one Rngs")
        return symbol.name

    def _own_rngs(self, cls: ast.ClassDef) -> list[ast.Attribute]:
        """The uses of `self.rngs`, if the class keeps the same one there."""
        source = self._editor.source(cls)
        found = [
            it
            for it in source.attributes(_RNGS)
            if members.is_self(source, it.value) and source.enclosing(it, ast.ClassDef) is cls
        ]
        values = [inference.assigned_value(source, it) for it in found if is_target(it)]
        if found and [it and ast.unparse(it) for it in values] != [self._given_rngs(cls)]:
            raise Declined(f"`{cls.name}` has another `{_RNGS}`")
        return found

    def _keeper(self, cls: ast.ClassDef, given: str, own: list[ast.Attribute]) -> Member | None:
        """The layer that goes on keeping the `Rngs`, if the state's paths must stay.

        What is shared is saved under its first path.
        """
        is_audited = bool(self._project.audited.report.rng_layers)
        loader = checkpoints.fixed_loader(self._project, trusts_saves=is_audited)
        first = min(self._members[cls], key=lambda member: member.attribute)
        if not loader or (own and first.attribute > _RNGS):
            return None
        is_direct = inference.assigned_target(self._editor.source(cls), first.maker) is not None
        if (
            is_direct
            and first.maker in self._layers
            and self._layers[first.maker].name == "Dropout"
        ):
            if len(self._members[cls]) > 1 or own:
                return first
        raise Declined(
            f"the path of the Rngs would change, and {loader} could not load old checkpoints. "
            "Load them with compat.restore, and upgrade again"
        )

    def _require_alike(self, member: Member) -> None:
        """Whatever else the attribute may hold would be given `rngs` too."""
        source = self._editor.source(member.owner)
        node: ast.AST = member.maker
        while not isinstance(node, ast.stmt):
            user = source.parent(node)
            if isinstance(user, ast.IfExp):
                others = [user.body, user.orelse]
            else:
                others = getattr(user, "elts", []) if member.is_item else []
            for other in others:
                is_known = other is node or other in self._layers or other in self._kinds
                if not is_known and not inference.is_constant(other, None):
                    raise Declined(
                        f"`{member.attribute}` of `{member.owner.name}` may hold something else"
                    )
            node = user
        ours = {
            source.statement(it.maker)
            for it in self._members[member.owner]
            if it.attribute == member.attribute
        }
        for use in source.attributes(member.attribute):
            statement, user = source.statement(use), source.parent(use)
            value = inference.assigned_value(source, use)
            is_filled = getattr(user, "attr", "") == "append" or (
                (
                    value
                    and any(
                        (isinstance(it, ast.Call) and it is not value) or isinstance(it, ast.Lambda)
                        for it in ast.walk(value)
                    )
                )
                or (isinstance(value, ast.Call) and not member.is_item)
            )
            if is_filled and source.is_within(use, member.owner) and statement not in ours:
                raise Declined(
                    f"`{member.attribute}` of `{member.owner.name}` may hold something else"
                )

    def _give_up(self, own: list[ast.Attribute], rngs: str, given: str) -> list[ast.Attribute]:
        """The class no longer keeps `self.rngs`. Gives the places that used it."""
        if own:
            for other in self._project.attributes(_RNGS):
                if not members.is_self(
                    self._editor.source(other), other.value
                ) and not self._project.has_run(other):
                    raise Declined(
                        f"{self._project.quote(other)} never ran, and may need an attribute that would go"
                    )
        for node in own:
            if is_target(node):
                self._editor.remove(self._editor.source(node).statement(node))
            else:
                self._editor.replace(node, given if self._is_in_init(node) else rngs)
        return [node for node in own if not is_target(node)]

    def _take_rngs(
        self, cls: ast.ClassDef, users: list[ast.expr], needy: dict[ast.Call, None]
    ) -> set[str]:
        """Gives the keyword to each method that has one of the `users`, or calls such a method."""
        source, done = self._editor.source(cls), set[str]()
        for user in users:
            method = members.method_of(source, user)
            if method is None or method.name == "__init__" or method.name in done:
                continue
            if method.decorator_list or free_name(method, _RNGS) != _RNGS:
                raise Declined(f"`{cls.name}.{method.name}` cannot take `{_RNGS}`")
            done.add(method.name)
            self._add_keyword(method)
            for call in self._own_calls(cls, method):
                needy[call] = None
                users.append(call)
        return done

    def _own_calls(self, cls: ast.ClassDef, method: ast.FunctionDef) -> Iterator[ast.Call]:
        source = self._editor.source(cls)
        named: list[ast.expr] = [
            it for it in source.attributes(method.name) if members.is_self(source, it.value)
        ]
        if method.name == "__call__":
            named += (it for it in source.names("self") if inference.call_of(source, it))
        for node in (it for it in named if source.is_within(it, cls)):
            if not (call := inference.call_of(source, node)):
                raise Declined(f"{self._project.quote(node)} is handed on")
            yield call

    def _add_keyword(self, method: ast.FunctionDef) -> None:
        editor, signature = self._editor, method.args
        every = [
            *signature.posonlyargs,
            *signature.args,
            *filter(None, [signature.vararg]),
            *signature.kwonlyargs,
        ]
        is_typed = any(it.annotation for it in every)
        text = _RNGS + (f": {editor.spell('flax.nnx', 'Rngs', method)}" if is_typed else "")
        text = text if signature.vararg or signature.kwonlyargs else f"*, {text}"
        source = editor.source(method)
        defaults = [it for it in (*signature.defaults, *signature.kw_defaults) if it]
        end = max([source.span(every[-1]).end, *(source.outer_span(it).end for it in defaults)])
        indent = source.indent_before(source.span(every[-1]).start)
        gap = (
            " "
            if indent is None or (len(every) > 1 and every[-2].lineno == every[-1].lineno)
            else f"\n{indent}"
        )
        editor.add(method, [insertion(end, f",{gap}{text.replace(', ', f',{gap}')}")])

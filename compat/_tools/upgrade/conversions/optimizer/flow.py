"""Follow each optimizer through the source, and keep an expression for its model beside it.

A use that is not understood declines the whole conversion, so code that never ran stays right.
"""

import ast
from typing import NamedTuple

from compat._tools.migrate.rules.old_optimizer import uses
from compat._tools.syntax import inference
from compat._tools.syntax.arguments import Arguments, parameters
from compat._tools.syntax.inference import is_target, last_name
from compat._tools.syntax.scopes import Scope, Symbol
from compat._tools.upgrade.code import calls, names, statements
from compat._tools.upgrade.code.calls import Function
from compat._tools.upgrade.code.editor import Editor
from compat._tools.upgrade.code.project import Declined
from compat._tools.upgrade.conversions.optimizer.parameter import add_parameter, name_for_model
from compat._tools.upgrade.conversions.optimizer.steadiness import (
    require_steady,
    require_steady_attribute,
)

_KEPT_ATTRIBUTES = frozenset({"opt_state", "step", "tx", "wrt"})
_SETTINGS = ("FLAGS", "args", "cfg", "config")
"""If such an `optimizer` is one after all, a function that gets it declines the conversion."""
_TAKE_APART = {"graphdef": 0, "restore": 1, "save": 1, "split": 0, "state": 0, "update": 0}
"""Each with the position of its node."""


class _Shape(NamedTuple):
    """Of a value that has an optimizer."""

    optimizer: int | None
    """Its position in the tuple. None if it is the whole value."""
    model: int | None
    """None if the model is being added, just before the optimizer."""


class Flow:
    def __init__(self, editor: Editor) -> None:
        self._editor, self._project = editor, editor.project
        self.changes_paths = False
        self._models: dict[Symbol | str, str] = {}
        """For each variable that holds an optimizer, and each attribute by its name."""
        self._bound: set[ast.AST] = set()
        """The targets, parameters, calls and `return`s that have been given their model."""
        self._expected: dict[ast.AST, str] = {}
        """Those that must be, and what each is."""
        self._added_parameters: set[Symbol] = set()
        self._results: dict[tuple[Function, int | None], object] = {}
        self._lengthened: set[Function] = set()
        """Those whose result gains a model."""
        self._split: _Shape | None = None
        self._taken_apart: set[ast.AST] = set()

    def finish(self) -> None:
        done = 0
        while self._split and done != len(self._bound):
            done = len(self._bound)
            for site in self._project.sites("merge"):
                if site.call and site.call not in self._bound and self._gives_optimizer(site.call):
                    self._bound.add(site.call)
                    self._receive(site.call, self._split)
        for function in self._lengthened:
            statements.drop_result_annotation(self._editor, function)
        for node, what in self._expected.items():
            if node not in self._bound:
                raise Declined(f"{what} is not always such an optimizer")

    def follow(self, node: ast.expr, model: str) -> None:
        """`node` is an optimizer, and `model` is its model there."""
        source, user = self._editor.source(node), self._project.user_of(node)
        if target := inference.assigned_target(source, node):
            self._bind(target, model)
        elif isinstance(user, ast.Attribute):
            self._use_attribute(user, model)
        elif isinstance(user, ast.Tuple):
            beside = [at for at, item in enumerate(user.elts) if ast.unparse(item) == model]
            if not beside:
                self._editor.insert_item(node, model)
            self._hand_on(user, _Shape(user.elts.index(node), min(beside, default=None)))
        elif isinstance(user, ast.Return) and self._return_alone(user, model):
            pass
        elif isinstance(user, ast.Return) or self._takes_apart(node):
            self._editor.surround(
                node,
                *((f"{model}, ", "") if isinstance(user, ast.Return) else (f"({model}, ", ")")),
            )
            self._hand_on(node, _Shape(None, None))
        elif isinstance(user, ast.Call) and user.func is not node:
            self._pass(user, node, model)
        elif not (isinstance(user, ast.Compare | ast.Expr) or getattr(user, "test", None) is node):
            raise self._unknown(user)

    def _unknown(self, node: ast.AST) -> Declined:
        text = ast.unparse(node).splitlines()[0]
        return Declined(
            f"the model cannot follow the optimizer in `{text}` of {self._project.file_of(node)}"
        )

    def _use_attribute(self, node: ast.Attribute, model: str) -> None:
        editor, source = self._editor, self._editor.source(node)
        if call := uses.old_update_call(source, node):
            if not uses.plain_update_call(source, node) and not self._project.has_run(call):
                raise self._unknown(call)
            editor.prepend_argument(call, model)
            if not call.args:  # `grads` has become positional-only.
                editor.unwrap(call.keywords[0], call.keywords[0].value)
        elif node.attr == "model" and not is_target(node):
            target = inference.assigned_target(source, node)
            if target and ast.unparse(target) == model:
                editor.remove(source.statement(node))
            else:
                editor.replace(node, model)
        elif node.attr not in _KEPT_ATTRIBUTES or (node.attr == "tx" and is_target(node)):
            raise self._unknown(node)

    def _bind(self, target: ast.AST, model: str) -> None:
        self._bound.add(target)
        source = self._editor.source(target)
        if isinstance(target, ast.Attribute):
            return self._bind_attribute(target, model)
        if isinstance(target, ast.arg):
            function = source.parent(source.parent(target))
            assert isinstance(function, Function)
            symbol = source.scopes.look_up(target.arg, function)
        else:
            symbol = source.symbol(target)
        if symbol is None or isinstance(symbol.scope, ast.ClassDef):
            raise self._unknown(source.statement(target))
        if symbol.name == "_" or not self._is_new(symbol, model):
            return None
        self._expected |= {
            it.node: f"`{symbol.name}`" for it in symbol.bindings if not self._is_none(it.node)
        }
        require_steady(self._project, symbol, model)
        root = model.partition(".")[0].partition("[")[0]
        meant = source.scopes.look_up(root, symbol.scope)
        for read in names.reads(self._project, symbol):
            is_meant = read in source and meant is source.scopes.look_up(
                root, source.scopes.scope(read)
            )
            if (
                not is_meant
                and getattr(self._project.parent(read), "attr", "") not in _KEPT_ATTRIBUTES
            ):
                raise Declined(f"`{model}` means something else beside {self._project.quote(read)}")
            if not is_target(read):
                self.follow(read, model)
        return None

    def _is_none(self, target: ast.AST) -> bool:
        return inference.is_constant(
            inference.assigned_value(self._editor.source(target), target), None
        )

    def _is_new(self, holder: Symbol | str, model: str) -> bool:
        is_new = holder not in self._models
        if self._models.setdefault(holder, model) != model:
            raise Declined(
                f"`{getattr(holder, 'name', holder)}` holds the optimizers of several models"
            )
        return is_new

    def _bind_attribute(self, target: ast.Attribute, model: str) -> None:
        """The model is then the attribute beside it."""
        editor, source, owner = self._editor, self._editor.source(target), ast.unparse(target.value)
        statement = source.statement(target)
        kept = (
            ast.unparse(it.targets[0])
            for it in source.block(statement)
            if isinstance(it, ast.Assign) and ast.unparse(it.value) == model
        )
        places = [
            it.removeprefix(f"{owner}.") for it in (model, *kept) if it.startswith(f"{owner}.")
        ]
        if not places:
            places = [
                next((it for it in ("model", "net") if not names.members(self._project, it)), "")
            ]
            if not places[0]:
                raise self._unknown(statement)
            editor.before(statement, f"{owner}.{places[0]} = {model}")
            self.changes_paths = True
        if not self._is_new(target.attr, places[0]):
            return
        found = self._project.attributes(target.attr)
        require_steady_attribute(self._project, places[0], list(filter(is_target, found)))
        for node in found:
            is_old_use = getattr(self._project.parent(node), "attr", "") in ("model", "update")
            is_setting = last_name(node.value) in _SETTINGS and not is_old_use
            if self._editor.source(node).imports(node) or is_setting:
                continue
            if is_target(node):
                self._expected |= {} if self._is_none(node) else {node: self._project.quote(node)}
            elif statements.is_stable(node):
                self.follow(node, f"{ast.unparse(node.value)}.{places[0]}")
            else:
                raise self._unknown(node)

    def _pass(self, node: ast.Call, argument: ast.expr, model: str) -> None:
        project = self._project
        is_partial = calls.partially_applied(project.source_of(node), node)
        function: ast.AST | None = calls.definition(project, node if is_partial else node.func)
        if isinstance(function, ast.ClassDef):
            function = calls.initializer(function)
        if not isinstance(function, Function):
            raise self._unknown(node)
        callers = calls.calls_of(project, function)
        call = next((it for it in callers if it.node is node), None)
        given = (
            {name: call.argument(name) for name in calls.parameter_names(function)} if call else {}
        )
        every = (*parameters(function), *function.args.kwonlyargs)
        parameter = next((it for it in every if given.get(it.arg) is argument), None)
        if parameter is None:
            raise self._unknown(node)
        symbol = project.source_of(function).scopes.look_up(parameter.arg, function)
        assert symbol is not None
        inside = self._models.get(symbol) or self._among(given, model)
        if inside is None:
            inside = self._name_for_model(symbol, function)
            add_parameter(self._editor, inside, parameter, callers)
            self._added_parameters.add(symbol)
        if symbol in self._added_parameters:
            if isinstance(keyword := project.parent(argument), ast.keyword):
                self._editor.insert_item(keyword, f"{inside}={model}")
            else:
                self._editor.insert_item(argument, model)
        elif inside != self._among(given, model):
            raise self._unknown(node)
        self._bound.add(argument)
        for other in callers:
            if passed := other.argument(parameter.arg):
                self._expected[passed] = project.quote(passed)
            elif Arguments.of(other.node).has_star:
                raise self._unknown(other.node)
        self._bind(parameter, inside)

    def _among(self, given: dict[str, ast.expr | None], model: str) -> str | None:
        """The parameter that the model is passed as."""
        return next((name for name, it in given.items() if it and ast.unparse(it) == model), None)

    def _name_for_model(self, optimizer: Symbol | None, scope: Scope) -> str:
        taken = [it for holder, it in self._models.items() if getattr(holder, "scope", 0) is scope]
        return name_for_model(self._project.source_of(scope), optimizer, scope, taken)

    def _takes_apart(self, node: ast.expr) -> bool:
        source, call = self._editor.source(node), self._project.parent(node)
        if not isinstance(call, ast.Call) or node not in call.args:
            return False
        return _TAKE_APART.get(source.api_member(call.func)) == call.args.index(node)

    def _hand_on(self, node: ast.expr, shape: _Shape) -> None:
        source, user = self._editor.source(node), self._project.parent(node)
        if self._takes_apart(node):
            self._take_apart(user, shape)
        elif isinstance(user, ast.Return):
            function = source.scopes.scope(user)
            assert isinstance(function, ast.FunctionDef)
            self._return(function, user, shape)
        else:
            self._receive(node, shape)

    def _take_apart(self, call: ast.AST, shape: _Shape) -> None:
        if self._split not in (None, shape):
            raise Declined("it is split in several ways")
        self._split = shape
        self.changes_paths |= shape.model is None or shape.model > (shape.optimizer or 0)
        self._taken_apart.add(call)

    def _is_new_result(
        self, function: ast.FunctionDef, statement: ast.Return, position: int | None, model: object
    ) -> bool:
        """Every `return` must give it in the same way."""
        self._bound.add(statement)
        is_new = (function, position) not in self._results
        if self._results.setdefault((function, position), model) != model:
            raise self._unknown(statement)
        returns = statements.returns_of(self._editor.source(function), function)
        self._expected |= dict.fromkeys(returns, f"the result of `{function.name}`")
        return is_new

    def _return_alone(self, statement: ast.Return, model: str) -> bool:
        """If the callers have the model already, since they pass it."""
        source = self._editor.source(statement)
        function = source.scopes.scope(statement)
        symbol = source.scopes.look_up(model, function)
        if not (isinstance(function, ast.FunctionDef) and symbol and symbol.scope is function):
            return False
        if [type(binding.node) for binding in symbol.bindings] != [ast.arg]:
            return False
        callers = [it for it in calls.calls_of(self._project, function) if not it.is_partial]
        given = {call.node: call.argument(model) for call in callers}
        if not all(map(statements.is_stable, given.values())):
            return False
        if self._is_new_result(function, statement, None, model):
            for call, argument in given.items():
                assert argument is not None
                self.follow(call, ast.unparse(argument))
        return True

    def _return(self, function: ast.FunctionDef, statement: ast.Return, shape: _Shape) -> None:
        if not self._is_new_result(function, statement, *shape):
            return
        if shape.model is None:
            self._lengthened.add(function)
        for call in calls.calls_of(self._project, function):
            if shape.model is None and any(
                key.startswith("out_") for it in call.through for key in it.options
            ):
                raise self._unknown(call.node)
            if not call.is_partial:
                self._hand_on(call.node, shape)

    def _receive(self, node: ast.expr, shape: _Shape) -> None:
        source = self._editor.source(node)
        if isinstance(source.parent(node), ast.Expr):
            return
        if isinstance(source.parent(node), ast.Return):
            return self._hand_on(node, shape)
        whole = inference.assigned_target(source, node)
        items = getattr(whole, "elts", [])
        if (
            whole is None
            or ast.Starred in map(type, items)
            or any(at is not None and at >= len(items) for at in shape)
        ):
            raise self._unknown(source.statement(node))
        target = whole if shape.optimizer is None else items[shape.optimizer]
        if shape.model is not None:
            model = ast.unparse(items[shape.model])
        else:
            model = self._model_beside(target)
            self._editor.insert_item(target, model)
        if model == "_" and last_name(target) != "_":
            raise self._unknown(source.statement(node))
        return self._bind(target, model)

    def _model_beside(self, target: ast.expr) -> str:
        source = self._editor.source(target)
        if isinstance(target, ast.Attribute):
            return f"{ast.unparse(target.value)}.{self._models.get(target.attr, 'model')}"
        symbol = source.symbol(target)
        if symbol in self._models:
            raise Declined(f"`{ast.unparse(target)}` comes to hold another model")
        return (
            "_"
            if last_name(target) == "_"
            else self._name_for_model(symbol, source.scopes.scope(target))
        )

    def _gives_optimizer(self, merge: ast.Call) -> bool:
        """By the name of its graph, or by what is done with its result."""
        assert self._split is not None
        source = self._editor.source(merge)
        target = inference.assigned_target(source, merge)
        if self._split.optimizer is not None:
            items = getattr(target, "elts", [])
            target = items[self._split.optimizer] if len(items) > self._split.optimizer else None
        symbol = source.symbol(target)
        users = (source.parent(read) for read in (source.scopes.reads(symbol) if symbol else ()))
        attributes = [it for it in users if isinstance(it, ast.Attribute)]
        is_used_as_one = any(
            it.attr == "opt_state" or uses.old_update_call(source, it) for it in attributes
        )
        makers = self._makers_of(last_name(Arguments.of(merge).get(0)))
        is_ours = [call in self._taken_apart for call in makers]
        if is_used_as_one or (is_ours and all(is_ours)):
            return True
        if (any(is_ours) or not makers) and not self._project.has_run(merge):
            raise Declined(f"{self._project.quote(merge)} never ran, and may give an optimizer")
        return False

    def _makers_of(self, graphdef: str | None) -> list[ast.Call]:
        """The calls whose graph gets this name."""
        made = (site.call for site in self._project.sites("graphdef", "split") if site.call)
        targets = (
            (call, inference.assigned_target(self._editor.source(call), call)) for call in made
        )
        return [
            call
            for call, it in targets
            if it and last_name(getattr(it, "elts", [it])[0]) == graphdef
        ]

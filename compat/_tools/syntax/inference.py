"""What the source alone proves about a value. None and False mean "not proved"."""

import ast
import itertools
from collections import defaultdict
from collections.abc import Iterator

from compat._tools.syntax.arguments import Arguments
from compat._tools.syntax.scopes import Symbol
from compat._tools.syntax.source import Source, remembered

MODULE_CLASSES = frozenset(
    """BatchNorm Bidirectional Conv ConvTranspose Dropout Einsum Embed GRUCell GroupNorm
    InstanceNorm LSTMCell LayerNorm Linear LinearGeneral LoRA LoRALinear Module MultiHeadAttention
    OptimizedLSTMCell PReLU RMSNorm RNN Sequential SimpleCell""".split()  # noqa: SIM905
)
VARIABLE_CLASSES = frozenset(
    {"BatchStat", "Cache", "Intermediate", "LoRAParam", "Param", "Perturbation", "Variable"}
)
STATEFUL_CLASSES = MODULE_CLASSES | VARIABLE_CLASSES


def bound_once(source: Source, node: ast.AST | None) -> Symbol | None:
    symbol = source.symbol(node)
    return symbol if symbol and len(symbol.bindings) == 1 else None


def definition(source: Source, node: ast.AST) -> ast.AST | None:
    """The value, `def`, `class`, parameter or import that a name stands for."""
    symbol = bound_once(source, node)
    if symbol is None:
        return None
    binder = symbol.bindings[0].node
    return assigned_value(source, binder) if isinstance(binder, ast.Name) else binder


def resolved(source: Source, node: ast.AST) -> ast.AST:
    """Its definition, or else itself."""
    return definition(source, node) or node


def assigned_value(source: Source, target: ast.AST) -> ast.expr | None:
    """`value`, if `target` is the only target of `target = value`."""
    match source.parent(target):
        case ast.AnnAssign(only, value=value) | ast.Assign([only], value) if only is target:
            return value
    return None


def assigned_target(source: Source, value: ast.AST) -> ast.expr | None:
    """`target`, if it is the only target of `target = value`."""
    match source.parent(value):
        case ast.AnnAssign(target, value=given) | ast.Assign([target], given) if given is value:
            return target
    return None


def is_target(node: ast.AST) -> bool:
    """Whether it is assigned or deleted."""
    return isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)


def is_annotation(source: Source, node: ast.AST) -> bool:
    """Or a part of one."""
    chain = [node, *source.ancestors(node)]
    return any(
        inner is getattr(outer, "annotation", None) or inner is getattr(outer, "returns", None)
        for inner, outer in itertools.pairwise(chain)
    )


def is_handed_on(source: Source, node: ast.expr) -> bool:
    """Whether it is passed, assigned, returned or put into a container, and not used there."""
    use = source.parent(node)
    if isinstance(use, ast.Call):
        return use.func is not node
    is_index = isinstance(use, ast.Tuple) and isinstance(source.parent(use), ast.Subscript)
    holders = ast.keyword | ast.Assign | ast.IfExp | ast.arguments | ast.Return
    return isinstance(use, holders | ast.Tuple | ast.List | ast.Set) and not is_index


def is_in_loop(source: Source, node: ast.AST) -> bool:
    return any(isinstance(around, ast.For | ast.While) for around in source.ancestors(node))


def is_subclass(source: Source, node: ast.AST | None, classes: frozenset[str]) -> bool:
    """Whether `node` is one of these NNX classes, or a class of this file that derives from one."""
    named = _class_named(source, node)
    return named in classes if isinstance(named, str) else named in _derived(source, classes)


def _class_named(source: Source, node: ast.AST | None) -> ast.ClassDef | str | None:
    """A class of this file, or the name of one in NNX, through any aliases."""
    seen = set()
    while node is not None and node not in seen:
        seen.add(node)
        if isinstance(node, ast.ClassDef):
            return node
        if isinstance(node, ast.Subscript):
            node = node.value
        elif name := source.nnx_name(node):
            return name
        else:
            symbol = source.symbol(node)
            node = definition(source, node) or _redefined_class(source, symbol) if symbol else None
    return None


@remembered
def _derived(source: Source, classes: frozenset[str]) -> set[ast.ClassDef]:
    children = defaultdict(list)
    for cls in source.unordered(ast.ClassDef):
        for base in cls.bases:
            children[_class_named(source, base)].append(cls)
    found = [cls for name in classes for cls in children.pop(name, ())]
    for cls in found:
        found += children.pop(cls, ())
    return set(found)


@remembered
def _redefined_class(source: Source, symbol: Symbol) -> ast.ClassDef | None:
    """For a name that is bound only to classes with the same bases, as a notebook's cells do."""
    classes = [b.node for b in symbol.bindings if isinstance(b.node, ast.ClassDef)]
    bases = {tuple(map(ast.dump, cls.bases)) for cls in classes}
    return classes[0] if len(classes) == len(symbol.bindings) and len(bases) == 1 else None


def is_instance(source: Source, node: ast.AST | None, classes: frozenset[str]) -> bool:
    """Whether `node` constructs one of `classes`, or names such a call or annotated parameter."""
    if isinstance(node, ast.Name):
        node = definition(source, node)
    if isinstance(node, ast.arg):
        signature = source.parent(node)
        assert isinstance(signature, ast.arguments)
        is_starred = node in (signature.vararg, signature.kwarg)
        return not is_starred and is_subclass(source, node.annotation, classes)
    return isinstance(node, ast.Call) and is_subclass(source, node.func, classes)


def is_in_class(source: Source, node: ast.AST, classes: frozenset[str]) -> bool:
    return is_subclass(source, source.enclosing(node, ast.ClassDef), classes)


def is_function(source: Source, node: ast.AST) -> bool:
    """A `def` or a `lambda`. What is imported counts too, since it holds no module."""
    is_own = isinstance(resolved(source, node), ast.FunctionDef | ast.Lambda)
    return is_own or any(source.paths(node))


def bound_by_partial(source: Source, node: ast.AST) -> ast.expr | None:
    """`f`, if `node` is `functools.partial(f, ...)`."""
    if isinstance(node, ast.Call) and source.is_surely(node.func, "functools.partial"):
        return Arguments.of(node).get(0)
    return None


def tested_for_variable(source: Source, node: ast.AST) -> ast.expr | None:
    """`x`, if `node` is `isinstance(x, classes)` with none but Variable classes."""
    match node:
        case ast.Call(function, [tested, given]) if source.is_surely(
            function, "builtins.isinstance"
        ):
            classes = given.elts if isinstance(given, ast.Tuple) else [given]
            if all(is_subclass(source, cls, VARIABLE_CLASSES) for cls in classes):
                return tested
    return None


@remembered
def self_attributes(source: Source) -> dict[tuple[ast.ClassDef, str], list[ast.Attribute]]:
    """Each `self.name` in a module class, by the class and the name."""
    modules = {c for c in source.nodes(ast.ClassDef) if is_subclass(source, c, MODULE_CLASSES)}
    found: dict[tuple[ast.ClassDef, str], list[ast.Attribute]] = {}
    for name in source.names("self") if modules else ():
        if isinstance(node := source.parent(name), ast.Attribute):
            owner = source.enclosing(node, ast.ClassDef)
            if owner and owner in modules:
                found.setdefault((owner, node.attr), []).append(node)
    return found


@remembered
def values_of_attribute(source: Source, name: str) -> list[ast.expr]:
    """What the file assigns to any `x.name`."""
    return list(filter(None, (assigned_value(source, node) for node in source.attributes(name))))


@remembered
def function_names(source: Source) -> set[str]:
    return {function.name for function in source.unordered(ast.FunctionDef)}


def call_of(source: Source, function: ast.AST) -> ast.Call | None:
    """The call `function(...)`, if that is how the node is used."""
    parent = source.parent(function)
    return parent if isinstance(parent, ast.Call) and parent.func is function else None


def calls_named(source: Source, *names: str) -> Iterator[ast.Call]:
    """Each `name(...)` and `x.name(...)`."""
    for name in names:
        nodes: list[ast.AST] = [*source.names(name), *source.attributes(name)]
        yield from filter(None, (call_of(source, node) for node in nodes))


def last_name(node: ast.AST | None) -> str | None:
    """`optimizer` for `optimizer`, `self.optimizer` and `optimizer[i]`."""
    while isinstance(node, ast.Subscript):
        node = node.value
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", None)


def is_constant(node: ast.AST | None, value: bool | None) -> bool:
    return isinstance(node, ast.Constant) and node.value is value

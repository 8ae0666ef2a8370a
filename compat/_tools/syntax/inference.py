"""What the source alone proves about a value. None and False mean "not proved"."""

from collections.abc import Iterable, Iterator

import libcst as cst
from libcst import metadata

from compat._tools.syntax.source import Source

MODULE_CLASSES = frozenset(
    """BatchNorm Bidirectional Conv ConvTranspose Dropout Einsum Embed GRUCell GroupNorm
    InstanceNorm LSTMCell LayerNorm Linear LinearGeneral LoRA LoRALinear Module MultiHeadAttention
    OptimizedLSTMCell PReLU RMSNorm RNN Sequential SimpleCell""".split()  # noqa: SIM905
)
VARIABLE_CLASSES = frozenset(
    {"BatchStat", "Cache", "Intermediate", "LoRAParam", "Param", "Perturbation", "Variable"}
)


def sole_binding(source: Source, node: cst.CSTNode) -> metadata.Assignment | None:
    """The binding of a name that is bound just once in its scope."""
    if not isinstance(node, cst.Name):
        return None
    bindings = source.scope(node)[node.value]
    binding = next(iter(bindings)) if len(bindings) == 1 else None
    return binding if isinstance(binding, metadata.Assignment) else None


def is_local(binding: metadata.Assignment) -> bool:
    return isinstance(binding.scope, metadata.FunctionScope)


def definition(source: Source, node: cst.CSTNode) -> cst.CSTNode | None:
    """The value, `def`, `class` or parameter that a name stands for."""
    binding = sole_binding(source, node)
    if binding is None:
        return None
    if not isinstance(binding.node, cst.Name):
        return binding.node
    return assigned_value(source, binding.node)


def assigned_value(source: Source, target: cst.CSTNode) -> cst.BaseExpression | None:
    """`value`, if `target` is the only target of `target = value`."""
    parent = source.parent(target)
    if isinstance(parent, cst.AnnAssign) and parent.target is target:
        return parent.value
    assign = source.parent(parent) if isinstance(parent, cst.AssignTarget) else None
    return assign.value if isinstance(assign, cst.Assign) and len(assign.targets) == 1 else None


def assigned_target(source: Source, value: cst.CSTNode) -> cst.BaseExpression | None:
    """`target`, if it is the only target of `target = value`."""
    parent = source.parent(value)
    if isinstance(parent, cst.AnnAssign):
        return parent.target
    if isinstance(parent, cst.Assign) and len(parent.targets) == 1:
        return parent.targets[0].target
    return None


def is_subclass(source: Source, node: cst.CSTNode | None, classes: frozenset[str]) -> bool:
    """Whether `node` is one of these NNX classes, or a class of this file that derives from one."""
    pending, seen = [node], set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if isinstance(node, cst.ClassDef):
            pending += [base.value for base in node.bases]
        elif isinstance(node, cst.Subscript):
            pending.append(node.value)
        elif source.nnx_name(node) in classes:
            return True
        else:
            pending.append(definition(source, node) or _redefined_class(source, node))
    return False


def _redefined_class(source: Source, node: cst.CSTNode) -> cst.CSTNode | None:
    """For a name that is bound only to classes with the same bases, as a notebook's cells do."""
    bindings = source.scope(node)[node.value] if isinstance(node, cst.Name) else ()
    found = [getattr(binding, "node", None) for binding in bindings]
    classes = [cls for cls in found if isinstance(cls, cst.ClassDef)]
    bases = {tuple(source.text(base.value) for base in cls.bases) for cls in classes}
    return classes[0] if len(classes) == len(found) and len(bases) == 1 else None


def is_instance(source: Source, node: cst.CSTNode | None, classes: frozenset[str]) -> bool:
    """Whether `node` constructs one of `classes`, or names such a call or annotated parameter."""
    if isinstance(node, cst.Name):
        node = definition(source, node)
    if isinstance(node, cst.Param):
        annotation = node.annotation and node.annotation.annotation
        return not node.star and is_subclass(source, annotation, classes)
    return isinstance(node, cst.Call) and is_subclass(source, node.func, classes)


def tested_for_variable(source: Source, node: cst.CSTNode) -> cst.BaseExpression | None:
    """`x`, if `node` is `isinstance(x, classes)` with none but Variable classes."""
    if not isinstance(node, cst.Call) or source.paths(node.func) != {"builtins.isinstance"}:
        return None
    match positional(node.args):
        case [tested, cst.Tuple(elements)]:
            classes = [element.value for element in elements]
        case [tested, *classes]:
            pass
        case _:
            return None
    return tested if all(is_subclass(source, c, VARIABLE_CLASSES) for c in classes) else None


def self_attributes(source: Source) -> Iterator[tuple[cst.ClassDef, cst.Attribute]]:
    """Each `self.name` in a module class, with the class."""
    modules = {c for c in source.nodes(cst.ClassDef) if is_subclass(source, c, MODULE_CLASSES)}
    for node in source.nodes(cst.Attribute) if modules else ():
        if isinstance(node.value, cst.Name) and node.value.value == "self":
            owner = source.enclosing(node, cst.ClassDef)
            if owner and owner in modules:
                yield owner, node


def call_of(source: Source, function: cst.CSTNode) -> cst.Call | None:
    """The call `function(...)`, if that is how the node is used."""
    parent = source.parent(function)
    return parent if isinstance(parent, cst.Call) else None


def positional(arguments: Iterable[cst.Arg]) -> list[cst.BaseExpression]:
    """The leading arguments whose positions are known."""
    values = []
    for argument in arguments:
        if argument.keyword or argument.star:
            break
        values.append(argument.value)
    return values


def parameters(function: cst.CSTNode | None) -> list[cst.Param]:
    """The positional parameters of a `def` or `lambda`."""
    if not isinstance(function, cst.FunctionDef | cst.Lambda):
        return []
    return [*function.params.posonly_params, *function.params.params]


def last_name(node: cst.CSTNode | None) -> str | None:
    """`optimizer` for `optimizer`, `self.optimizer` and `optimizer[i]`."""
    while isinstance(node, cst.Subscript):
        node = node.value
    if isinstance(node, cst.Attribute):
        node = node.attr
    return node.value if isinstance(node, cst.Name) else None

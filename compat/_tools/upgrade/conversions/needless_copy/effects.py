"""What a piece of source can do with the Variables that it gets. The unknown may do anything."""

import ast

from compat._tools.syntax import inference
from compat._tools.syntax.arguments import Arguments
from compat._tools.syntax.inference import is_target, last_name
from compat._tools.upgrade.code import calls, names
from compat._tools.upgrade.code.project import Project

_READING_PACKAGES = ("builtins.", "jax.", "math.", "numpy.", "optax.", "orbax.", "os.", "pickle.")
_SHOWING = {"display", "get_named_sharding", "get_partition_spec", "len", "print"}
_STORING = {"dump", "dumps", "pure", "restore", "save", "to_bytes", "to_pure_dict"}
_SELECTING = {"dict", "filter", "flat_state", "graphdef", "items", "split", "state", "values"}


def consumes(project: Project, call: ast.Call) -> bool:
    """It keeps no Variable that it is given, and returns none."""
    source, name = project.source_of(call), last_name(call.func)
    if any(path.startswith("jax.") for path in source.paths(call.func)):
        return (
            name in ("device_get", "device_put", "leaves", "map")
            and "is_leaf" not in Arguments.of(call).named
        )
    if name == "update":  # A dict's would keep them.
        return source.api_name(call.func) is not None
    return name in _SHOWING | _STORING and names.value_of(project, call.func) is None


def writes_nothing(project: Project, node: ast.AST) -> bool:
    """Apart from what its parts do."""
    if not isinstance(node, ast.Call):
        is_write = is_target(node) and not isinstance(node, ast.Name | ast.Tuple)
        return not (is_write or isinstance(node, ast.AugAssign | ast.Yield))
    paths, name = project.source_of(node).paths(node.func), last_name(node.func)
    if paths and all(path.startswith(_READING_PACKAGES) for path in paths):
        return name not in ("next", "setattr")
    return name in _SHOWING | _STORING | _SELECTING and names.value_of(project, node.func) is None


def is_compiled_by_jax(project: Project, function: ast.AST) -> bool:
    """Then its arguments and its result are rebuilt from their arrays."""
    if not isinstance(function, calls.Function):
        return False
    if decorators := getattr(function, "decorator_list", None):
        transforms = [calls.as_decorator(project.source_of(function), decorators[-1])]
    else:
        uses = [function] if isinstance(function, ast.Lambda) else names.uses_of(project, function)
        applied = (calls.application(project.source_of(use), project.parent(use)) for use in uses)
        transforms = [it and it[0] for it in applied]
    return bool(transforms) and all(
        it and project.source_of(it.reference).is_surely(it.reference, "jax.jit", "jax.pmap")
        for it in transforms
    )


def is_fresh(project: Project, node: ast.expr) -> bool:
    """Whether it makes Variables that nothing else has."""
    if not isinstance(node, ast.Call):
        return False
    name = project.source_of(node).api_member(node.func)
    if (
        isinstance(names.value_of(project, node.func), ast.ClassDef)
        or name in inference.MODULE_CLASSES
    ):
        return all(_holds_no_variable(project, it) for it in Arguments.of(node).values)
    return name in ("Rngs", "clone", "eval_shape", "merge")


def _holds_no_variable(project: Project, node: ast.expr) -> bool:
    """Unless it is fresh."""
    is_constant = isinstance(names.value_of(project, node) or node, ast.Constant)
    return is_constant or is_fresh(project, node)

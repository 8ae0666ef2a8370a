"""Telling whether two jaxprs are the same program, and keeping one without what it was made of."""

import copy
import enum
import functools
import sys
from collections.abc import Hashable
from typing import Any

import jax
import jax.extend.core
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, Var

from compat_engine.adapters import inner_jaxprs
from compat_engine.objects import statics

_core: Any = jax.extend.core
_TEXT = (type(None), str, bytes, enum.Enum, np.dtype)
_NUMBERS = (int, float, complex, np.generic, np.ndarray)
_PLACEMENTS = (jax.sharding.Sharding, jax.sharding.Mesh, jax.sharding.AbstractMesh)
_CALLS_WITH_RULES = {
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vjp_call_jaxpr": "fun_jaxpr",
}


class Incomparable(Exception):
    """The jaxpr holds what may differ from an equal thing, or may keep a model alive."""


def _operation(equation: JaxprEqn, with_rules: bool) -> tuple[Primitive, dict[str, object]]:
    """Derivative rules are functions, which cannot be compared. Plain evaluation needs none."""
    primitive, params = equation.primitive, equation.params
    if not with_rules and (body := _CALLS_WITH_RULES.get(primitive.name)):
        return _core.primitives.closed_call_p, {"call_jaxpr": params[body]}
    if not with_rules and primitive.name in ("checkpoint", "remat2"):
        return primitive, params | {"policy": None}
    return primitive, params


def structure(closed: Any, with_rules: bool) -> Hashable:
    """Equal for jaxprs that compute the same from equal arguments and constants."""
    keys = _Keys(with_rules)
    keys.add(closed.jaxpr)
    return tuple(keys.parts)


class _Keys:
    def __init__(self, with_rules: bool) -> None:
        self.parts: list[Hashable] = []
        self._with_rules = with_rules
        self._positions: dict[int, int] = {}

    def add(self, jaxpr: Any) -> int:
        """Returns its position among the parts. One that is called many times is there once."""
        if id(jaxpr) not in self._positions:
            self.parts.append(self._of_jaxpr(jaxpr))
            self._positions[id(jaxpr)] = len(self.parts) - 1
        return self._positions[id(jaxpr)]

    def _of_jaxpr(self, jaxpr: Jaxpr) -> Hashable:
        numbers: dict[int, int] = {}

        def define(variable: Var) -> Hashable:
            return numbers.setdefault(id(variable), len(numbers)), variable.aval

        def read(atom: Any) -> Hashable:
            is_literal = isinstance(atom, _core.Literal)
            return (self._of(_number(atom)), atom.aval) if is_literal else numbers[id(atom)]

        inputs, steps = tuple(map(define, (*jaxpr.constvars, *jaxpr.invars))), []
        contexts: dict[int, Hashable] = {}
        for equation in jaxpr.eqns:
            primitive, params = _operation(equation, self._with_rules)
            if id(equation.ctx) not in contexts:
                contexts[id(equation.ctx)] = self._of(_settings(equation.ctx))
            operands, results = map(read, equation.invars), map(define, equation.outvars)
            where = contexts[id(equation.ctx)], equation.source_info.name_stack
            steps.append((primitive, self._of(params), where, tuple(operands), tuple(results)))
        return inputs, tuple(steps), tuple(map(read, jaxpr.outvars))

    def _of(self, value: object) -> Hashable:
        cls: type = type(value)
        if cls is int or cls is bool or isinstance(value, _TEXT):
            return cls, value
        if isinstance(value, _NUMBERS) and not np.ndim(value):
            return cls, (number := np.asarray(value)).dtype, number.tobytes()  # as 0.0 == -0.0
        if isinstance(value, (tuple, list)):
            return cls, *map(self._of, value)
        if isinstance(value, (set, frozenset)):
            return cls, frozenset(map(self._of, value))
        if isinstance(value, dict):
            return cls, *value, *map(self._of, value.values())
        if isinstance(value, inner_jaxprs.JAXPRS) and not getattr(value, "consts", ()):
            return cls, self.add(getattr(value, "jaxpr", value))
        if isinstance(value, jax.tree_util.PyTreeDef):
            return cls, self._of(value.node_data()), self._of(value.children())
        if isinstance(value, (*_PLACEMENTS, jax.core.AbstractValue)) or _is_fixed_code(value):
            return cls, value
        if _is_jax_setting(value):
            # JAX's own caches trust its `==`. The attributes show what that may pass over.
            return cls, value, self._of(_settings(value))
        raise Incomparable


def _number(literal: Any) -> object:
    """Some releases wrap a NumPy scalar to give it a type, which the literal's aval has too."""
    return getattr(literal.val, "val", literal.val)


def _settings(holder: object) -> dict[str, object]:
    """Without what is derived from them: cached properties, and JAX 0.4's context managers."""
    cls, cached = type(holder), functools.cached_property
    found = statics.attributes(holder).items()
    return {k: v for k, v in found if k != "_managers" and type(getattr(cls, k, 0)) is not cached}


def _is_from_jax(module: object) -> bool:
    return str(module).partition(".")[0] in ("jax", "jaxlib")


def _is_fixed_code(value: object) -> bool:
    """A class, or a function that JAX has defined once and for all."""
    if isinstance(value, type) or not callable(value):
        return isinstance(value, type)
    module, name = getattr(value, "__module__", None), getattr(value, "__name__", "")
    return _is_from_jax(module) and getattr(sys.modules.get(str(module)), name, None) is value


def _is_jax_setting(value: object) -> bool:
    if isinstance(value, (*inner_jaxprs.JAXPRS, jax.Array)) or not isinstance(value, Hashable):
        return False
    is_data = not (callable(value) and statics.is_unique(type(value)))
    return is_data and _is_from_jax(type(value).__module__)


def detached(closed: Any, with_rules: bool) -> Any:
    """A jaxpr that has a `structure`, with nothing in it but that. It is given its constants."""

    def of_atom(atom: Any) -> object:
        is_writable = isinstance(atom, _core.Literal) and isinstance(_number(atom), np.ndarray)
        return _core.Literal(copy.deepcopy(atom.val), atom.aval) if is_writable else atom

    def of_equation(equation: Any) -> object:
        primitive, params = _operation(equation, with_rules)
        params = {name: of_param(value) for name, value in params.items()}
        invars = list(map(of_atom, equation.invars))
        return equation.replace(primitive=primitive, params=params, invars=invars)

    def of_jaxpr(jaxpr: Any) -> object:
        equations, outputs = map(of_equation, jaxpr.eqns), map(of_atom, jaxpr.outvars)
        # Where a jaxpr holds its constants, naming `constvars` drops them.
        return jaxpr.replace(constvars=jaxpr.constvars, eqns=[*equations], outvars=[*outputs])

    of_param = inner_jaxprs.replacing(of_jaxpr)
    return of_jaxpr(closed.jaxpr)

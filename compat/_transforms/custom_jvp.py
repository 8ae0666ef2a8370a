"""`custom_jvp`: a hand-written forward-mode rule for a function of modules."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from compat._core.call.parameters import Names
from compat._core.call.transformed import Call, Transformed
from compat._core.function import F, Function
from compat._core.modes.choice import Flags
from compat._transforms._shared.decorators import TakesForwardRule, transform
from compat._transforms._shared.derivatives.custom_rules import RuledCall, require_positions
from compat._transforms._shared.derivatives.tangents import complete, read_tangents
from compat_engine.adapters import jax_adapter
from compat_engine.errors import BackwardRuleError
from compat_engine.objects.rebuild import rebuild_below, roots_of


def _type(value: Any) -> tuple[object, object]:
    return np.shape(value), jax_adapter.dtype_of(value)


def _kept(tangent: object, old: object, new: object) -> object:
    """The tangent of a written value, or None if the old one's cannot serve."""
    if _type(old) != _type(new) or jax_adapter.varying_axes(old) - jax_adapter.varying_axes(new):
        return None
    if jax_adapter.varying_axes(old) == jax_adapter.varying_axes(new):
        return tangent
    is_zero = isinstance(tangent, jax.custom_derivatives.SymbolicZero)
    if is_zero or not jax_adapter.is_differentiable(old):
        return None
    return jax_adapter.varying_like(tangent, new)


class _Rule(RuledCall):
    rule_name = "rule"

    def push_forward(
        self, primals: Sequence[object], tangents: Sequence[object]
    ) -> tuple[list[object], list[object]]:
        layout, pattern = self.layout, self.pattern
        given = dict(zip(layout.leaves, tangents, strict=True))
        returned = []

        def invoke(rule: Function, roots: list[object]) -> object:
            moving = tuple(roots[root] for root in pattern.positional if root not in pattern.static)
            own = roots[self.first_argument : pattern.positional.start]
            static = [roots[root] for root in sorted(pattern.static)]
            directions = tuple(rebuild_below(layout, self.slots, given))
            pair = rule(*own, *static, moving, directions)
            if not isinstance(pair, (tuple, list)) or len(pair) != 2:
                raise BackwardRuleError("The rule must return a pair (result, tangent).")
            returned.append((pair[1], directions))
            return pair[0]

        values = self.run_rule(invoke, primals)
        assert self.outcome is not None
        changes, (tangent, directions) = self.outcome.changes, returned[0]
        of_state = read_tangents(layout, self.slots, directions, add_shared=False)
        found = dict.fromkeys(changes.writes) | of_state
        for index, value in zip(changes.writes, values, strict=False):
            old = primals[layout.leaf_numbers[index]]
            if found[index] is given[index]:
                found[index] = _kept(given[index], old, value)
        found |= read_tangents(changes.after, [changes.result], [tangent], add_shared=False)
        return values, complete(changes.after, changes.outputs, found, values)


def _add_up(
    function: Function,
    rules: Sequence[Function | None],
    primals: Sequence[object],
    tangents: Sequence[object],
) -> object:
    """The rule that has one term for each argument."""
    result = function(*primals)
    pairs = zip(rules, tangents, strict=True)
    terms = [rule(tangent, result, *primals) for rule, tangent in pairs if rule]
    if not terms:
        return result, None
    return result, jax.tree.map(lambda *parts: functools.reduce(operator.add, parts), *terms)


class CustomJvp(Transformed):
    def __init__(
        self, function: Function, flags: Flags, argnums: Sequence[int], argnames: Names
    ) -> None:
        super().__init__(function, flags)
        self._static = self._parameters.select("nondiff_argnums", argnums, argnames)
        self._positions_needed = len(self._parameters.visible)
        self.jvp: Function | None = None
        self._terms: Sequence[Function | None] | None = None
        self._symbolic_zeros = False

    def defjvp(self, jvp: F, symbolic_zeros: bool = False) -> F:
        """Set the rule. It also works as a decorator.

        Args:
            jvp: Takes the `nondiff_argnums` arguments, a tuple of the other arguments and a tuple
                of their tangents, in which a module's is a module. It makes the function's writes
                and returns `(result, tangent)`. None in `tangent` means zero. Written state keeps
                its tangent, unless the rule writes another to the same place in the tangents.
            symbolic_zeros: Whether the rule gets a `jax.custom_derivatives.SymbolicZero` for a
                tangent that is known to be zero.

        Returns:
            The rule itself.

        Example:
            >>> quantize = compat.custom_jvp(lambda x: jnp.round(x))
            >>> @quantize.defjvp
            ... def let_through(primals, tangents):
            ...     return quantize(*primals), tangents[0]
            >>> float(compat.grad(quantize)(2.7))
            1.0
        """
        self.jvp, self._terms, self._symbolic_zeros = jvp, None, symbolic_zeros
        return jvp

    def defjvps(self, *jvps: Function | None) -> None:
        """Set the rule as a sum, with a term for each argument.

        Args:
            *jvps: For each argument, a function `(tangent, result, *arguments)` that gives its part
                of the result's tangent, or None for zero.

        Example:
            >>> product = compat.custom_jvp(lambda x, y: x * y)
            >>> product.defjvps(lambda dx, result, x, y: dx * y, None)
            >>> [float(g) for g in compat.grad(product, argnums=(0, 1))(2.0, 3.0)]
            [3.0, 0.0]
        """
        if any(self._static):
            raise BackwardRuleError(
                "`defjvps` cannot be used with `nondiff_argnums`. Use `defjvp`."
            )
        self.jvp, self._terms, self._symbolic_zeros = None, jvps, False

    def _rule(self, call: Call) -> Function:
        name, pattern = self._callee.name, call.pattern
        if self.jvp is not None:
            return self.jvp
        if self._terms is None:
            raise BackwardRuleError(f"`{name}` has no rule yet. Call `{name}.defjvp(rule)`.")
        if len(self._terms) != len(pattern.positional):
            raise BackwardRuleError(
                f"`{name}.defjvps` got {len(self._terms)} terms, but needs one for each of the "
                f"{len(pattern.positional)} arguments."
            )
        terms, own = self._terms, roots_of(call.flat)[: pattern.positional.start]

        def summed(*args: Any) -> object:
            return _add_up(functools.partial(self, *args[:-2]), terms, *args[-2:])

        return functools.partial(summed, *own)

    def _run(self, call: Call) -> object:
        self._admit(call)
        require_positions(call)
        ruled = _Rule(self._body(call), call, self._rule(call))
        flat = jax.custom_jvp(ruled.body.named(ruled.primal))
        flat.defjvp(ruled.push_forward, symbolic_zeros=self._symbolic_zeros)
        values = flat(*call.flat.leaves)
        assert ruled.outcome is not None
        return call.finish(ruled.outcome, values)


@transform(TakesForwardRule)
def custom_jvp(
    fun: Function,
    *,
    nondiff_argnums: Sequence[int] = (),
    nondiff_argnames: Names = (),
    graph: bool | None = None,
    graph_updates: bool | None = None,
) -> Function:
    """Give a function of modules and arrays a derivative of your own, for `jvp` and `grad` alike.

    Use it as `custom_jvp(f, ...)` or as a decorator.

    Args:
        fun: A function, a callable module, a bound method or a partial. The modules that it holds
            have no tangent.
        nondiff_argnums: The positions of arguments that are static and have no tangent. The rule
            receives them first.
        nondiff_argnames: The same, by name.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.
        graph_updates: True for legacy mode, False for shared. None follows `set_graph_updates`.

    Returns:
        A function that is called like `fun`, once its method `defjvp` or `defjvps` has set the
        rule. Under differentiation the rule runs in its place.

    Modes:
        The rule has the same form in every mode. Only legacy mode lets `fun` change a module's
        structure or return an input Variable. Tree mode refuses shared objects. See docs/modes.md,
        also for modules that the function captures.

    Example:
        Round a weight on the way forward, but let its gradient through.

        >>> @compat.custom_jvp
        ... def rounded(weight):
        ...     return jnp.round(weight[...])
        >>> @rounded.defjvp
        ... def rule(primals, tangents):
        ...     return rounded(*primals), tangents[0][...]
        >>> value, gradient = compat.value_and_grad(rounded)(nnx.Param(jnp.array(2.7)))
        >>> float(value), [float(leaf) for leaf in jax.tree.leaves(gradient)]
        (3.0, [1.0])
    """
    return CustomJvp(fun, Flags(graph, graph_updates), nondiff_argnums, nondiff_argnames).for_user()

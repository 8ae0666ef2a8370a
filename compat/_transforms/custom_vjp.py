"""`custom_vjp`: a hand-written backward rule for a function of modules."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence

import jax

from compat._core.call.boundary import Body
from compat._core.call.lifting import signature_of
from compat._core.call.parameters import Names
from compat._core.call.transformed import Call, Transformed
from compat._core.function import Function
from compat._core.modes.choice import Flags
from compat._transforms._shared.decorators import TakesRule, transform
from compat._transforms._shared.derivatives import tangents
from compat._transforms._shared.derivatives.custom_rules import RuledCall, require_positions
from compat._transforms._shared.derivatives.differentiable import argument_numbers
from compat._transforms._shared.derivatives.lost_changes import primal_of
from compat_engine.adapters import jax_adapter
from compat_engine.adapters.jax_adapter import to_abstract
from compat_engine.errors import BackwardRuleError
from compat_engine.objects import kinds
from compat_engine.objects.layout import ARGUMENT, PLAIN, Layout
from compat_engine.objects.rebuild import rebuild, rebuild_below, roots_of
from compat_engine.objects.walk import walk
from compat_engine.prefixes.rules import Differentiated
from compat_engine.prefixes.specs import Spec

_SIGNATURES = {
    True: "`bwd(res, (updates_g, out_g))` and returns a `State` for each module",
    False: "`bwd(res, out_g)` and returns a module for each module",
}


class CustomVjp(Transformed):
    def __init__(
        self, function: Function, flags: Flags, argnums: Sequence[object], argnames: Names
    ) -> None:
        super().__init__(function, flags)
        self._prefix("nondiff_argnums", argnums)
        numbers = argument_numbers("nondiff_argnums", argnums)
        self._filters = {number: state.filter for number, state in numbers.items() if state}
        plain = [number for number in numbers if number not in self._filters]
        self._static = self._parameters.select("nondiff_argnums", plain, argnames)
        self._positions_needed = len(self._parameters.visible)
        self.fwd: Function | None = None
        self.bwd: Function | None = None

    def defvjp(
        self,
        fwd: Callable[..., object],
        bwd: Callable[..., object],
        symbolic_zeros: bool = False,
        **options: object,
    ) -> None:
        """Set the forward and the backward rule.

        Args:
            fwd: Takes the function's arguments, makes the same writes, and returns `(result, res)`.
                `res` holds what `bwd` needs, and may contain modules.
            bwd: Takes the `nondiff_argnums` arguments, `res` and the cotangent. It returns a tuple
                with a gradient for each other argument. A module's gradient is a module or a
                `State`, and None means zero.
            symbolic_zeros: Whether `bwd` gets a `jax.custom_derivatives.SymbolicZero` for a
                cotangent that is known to be zero. As in JAX, the differentiable arrays then reach
                `fwd` as `CustomVJPPrimal`s.
            **options: Passed to JAX's `defvjp`.

        Modes:
            In legacy mode the cotangent is `(updates_g, out_g)`: that of the written state, and
            that of the result. In the others it is `out_g`, and `bwd` gets `updates_g` only if it
            takes that keyword.

        Example:
            >>> reverse = compat.custom_vjp(lambda x: x, graph=True, graph_updates=True)
            >>> def bwd(res, cotangent):
            ...     updates_g, out_g = cotangent
            ...     return (-out_g,)
            >>> reverse.defvjp(lambda x: (x, None), bwd)
            >>> float(compat.grad(reverse)(5.0))
            -1.0
        """
        options["symbolic_zeros"] = symbolic_zeros
        self._options = jax_adapter.supported(jax.custom_vjp.defvjp, options)
        self.fwd, self.bwd = fwd, bwd

    def _run(self, call: Call) -> object:
        self._admit(call)
        pattern, name = call.pattern, self._callee.name
        if self.fwd is None or self.bwd is None:
            raise BackwardRuleError(f"`{name}` has no rule yet. Call `{name}.defvjp(fwd, bwd)`.")
        require_positions(call)
        specs: list[Spec] = [False] * len(call.flat.layout.roots)
        for number, root in enumerate(pattern.positional):
            has_filter = number in self._filters
            specs[root] = (
                Differentiated(self._filters[number], True)
                if has_filter
                else root not in pattern.static
            )
        chosen = call.assign(specs, "nondiff_argnums").specs
        rules = _Rules(self._body(call), call, chosen, self.fwd, self.bwd)
        flat = jax.custom_vjp(rules.body.named(rules.primal))
        flat.defvjp(rules.forward, rules.backward, **self._options)
        values = flat(*call.flat.leaves)
        assert rules.outcome is not None
        return call.finish(rules.outcome, values)


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False)
class _Residuals:
    layout: Layout


_Saved = tuple[_Residuals, list[object], dict[int, object]]
"""The layout and the leaves of the residuals, and the leaves of the static arguments."""


class _Rules(RuledCall):
    rule_name = "forward rule"

    def __init__(
        self, body: Body, call: Call, chosen: list[Spec], fwd: Function, bwd: Function
    ) -> None:
        super().__init__(body, call, fwd)
        self.chosen, self.bwd, self.mode = chosen, bwd, call.mode
        self.shapes = {
            index: to_abstract(leaf)
            for index, leaf in zip(self.layout.leaves, call.flat.leaves, strict=True)
        }

    def forward(self, *given: object) -> tuple[list[object], _Saved]:
        layout, saved = self.layout, []
        leaves = [
            leaf if self.chosen[index] else primal_of(leaf)
            for index, leaf in zip(layout.leaves, given, strict=True)
        ]

        def invoke(function: Function, roots: list[object]) -> object:
            pair = function(*roots[self.first_argument : self.pattern.count])
            if not isinstance(pair, (tuple, list)) or len(pair) != 2:
                raise BackwardRuleError("The forward rule must return a pair (result, residuals).")
            saved.append(walk([pair[1]], ["residuals"], [ARGUMENT]))
            return pair[0]

        values = self.run_rule(invoke, leaves)
        static = {
            i: leaves[layout.leaf_numbers[i]] for i in layout.leaves_below(*self.static_slots)
        }
        return values, (_Residuals(saved[0].layout), list(map(primal_of, saved[0].leaves)), static)

    def backward(self, saved: _Saved, cotangents: list[object]) -> tuple[object, ...]:
        takes_states = self.mode.backend.backward_rule_takes_states()
        with self.mode.entered():
            try:
                return self._pull_back(saved, cotangents, takes_states)
            except (TypeError, ValueError, AttributeError, LookupError) as error:
                if not self._works(saved, cotangents, not takes_states):
                    raise
                raise BackwardRuleError(
                    f"The backward rule of `{self.body.callee.name}` is written for "
                    f"graph_updates={not takes_states}. In {self.mode.backend.name} mode a rule is "
                    f"called as {_SIGNATURES[takes_states]}. Rewrite it, or pass "
                    f"`graph=True, graph_updates={not takes_states}` to `custom_vjp`."
                ) from error

    def _works(self, saved: _Saved, cotangents: list[object], takes_states: bool) -> bool:
        try:
            self._pull_back(saved, cotangents, takes_states)
        except Exception:  # only a diagnosis: the first error is the one to report
            return False
        return True

    def _pull_back(
        self, saved: _Saved, cotangents: list[object], takes_states: bool
    ) -> tuple[object, ...]:
        structure, leaves, static = saved
        layout = self.layout
        residuals = roots_of(rebuild(structure.layout, leaves))[0]
        nondiff = rebuild_below(layout, self.static_slots, static)
        cotangent, keywords = self._cotangent(cotangents, takes_states)
        result = self.bwd(*nondiff, residuals, cotangent, **keywords)
        if not isinstance(result, (tuple, list)) or len(result) != len(self.slots):
            raise BackwardRuleError(
                f"The backward rule must return a tuple of {len(self.slots)}, with a gradient for "
                "each differentiable argument."
            )
        found = tangents.read_tangents(layout, self.slots, result, add_shared=True)
        return tuple(
            tangents.require_tangent(layout, index, found, shape)
            if self.chosen[index] and jax_adapter.is_differentiable(shape)
            else None
            for index, shape in self.shapes.items()
        )

    def _cotangent(
        self, cotangents: list[object], takes_states: bool
    ) -> tuple[object, dict[str, object]]:
        """The rule's last positional argument, and its keywords."""
        assert self.outcome is not None
        changes, layout = self.outcome.changes, self.layout
        given = dict(zip(changes.outputs, cotangents, strict=True))
        reached = changes.after.leaves_below(changes.result, *(self.slots if takes_states else ()))
        state = (i for i in reached if i not in given and not layout.entries[i].context & PLAIN)
        leaves = {index: tangents.zero_tangent(self.shapes[index]) for index in state} | given
        if takes_states:
            *updates, result = tangents.as_states(
                changes.after, [*self.slots, changes.result], leaves
            )
            return (tuple(updates), result), {}
        result = rebuild_below(changes.after, [changes.result], leaves)[0]
        if not _takes_updates(self.bwd):
            return result, {}
        written = set(map(layout.holder, changes.writes))
        variables = (i for i, entry in enumerate(layout.entries) if entry.kind in kinds.VARIABLES)
        masked = dict.fromkeys(index for index in variables if index not in written)
        masked |= {index: given.get(index) for index in layout.leaves}
        slots = [layout.roots[root] for root in self.pattern.positional]
        return result, {"updates_g": tuple(rebuild_below(layout, slots, masked))}


def _takes_updates(rule: Function) -> bool:
    signature = signature_of(rule)
    return signature is not None and any(
        name == "updates_g" or parameter.kind is inspect.Parameter.VAR_KEYWORD
        for name, parameter in signature.parameters.items()
    )


@transform(TakesRule)
def custom_vjp(
    fun: Function,
    *,
    nondiff_argnums: Sequence[object] = (),
    nondiff_argnames: Names = (),
    graph: bool | None = None,
    graph_updates: bool | None = None,
) -> Function:
    """Give a function of modules and arrays a backward rule of your own.

    Use it as `custom_vjp(f, ...)` or as a decorator.

    Args:
        fun: A function, a callable module, a bound method or a partial. The modules that it holds
            get no gradient.
        nondiff_argnums: The positions of arguments that are static and get no gradient. The
            backward rule receives them first. In legacy mode an entry may be a `DiffState`, which
            keeps its argument differentiable, but only in the Variables that match.
        nondiff_argnames: Arguments that are static and get no gradient, by name.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.
        graph_updates: True for legacy mode, False for shared. None follows `set_graph_updates`.

    Returns:
        A function that is called like `fun`, once its method `defvjp(fwd, bwd)` has set the rules.
        `fwd` takes the same arguments and returns `(result, res)`. `bwd` returns a tuple with a
        gradient for each differentiable argument.

    Modes:
        In shared and tree mode the backward rule is `bwd(res, out_g)`. In legacy mode it is
        `bwd(res, (updates_g, out_g))`, where `updates_g` has a `State` for each module, with the
        cotangents of what was written. Pass `graph_updates=False` to get the first form in any
        context. Only legacy mode lets `fun` change a module's structure or return an input
        Variable. Tree mode refuses shared objects. See docs/modes.md, also for modules that
        the function captures.

    Example:
        Round on the way forward, but let the gradient through.

        >>> @compat.custom_vjp(graph_updates=False)
        ... def quantize(x):
        ...     return jnp.round(x)
        >>> quantize.defvjp(lambda x: (jnp.round(x), None), lambda res, out_g: (out_g,))
        >>> value, gradient = compat.value_and_grad(quantize)(2.7)
        >>> float(value), float(gradient)
        (3.0, 1.0)
    """
    return CustomVjp(fun, Flags(graph, graph_updates), nondiff_argnums, nondiff_argnames).for_user()

"""`custom_vjp`: a hand-written backward rule for a function of modules."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, cast, overload

import jax

from compat._core.boundary import Body, Outcome, Output
from compat._core.callee import Callee
from compat._core.lifting import lift, signature_of
from compat._core.parameters import Names
from compat._core.transformed import Call, Transformed, with_decorator_form
from compat._transforms import tangents as forms
from compat._transforms.differentiable import Differentiated, argument_numbers
from tree_mode import jax_adapter, kinds
from tree_mode.assignment import Assignment
from tree_mode.errors import ArgumentError, BackwardRuleError
from tree_mode.jax_adapter import to_abstract
from tree_mode.layout import PLAIN, Layout
from tree_mode.prefixes import Spec
from tree_mode.rebuild import rebuild, rebuild_below, roots_of
from tree_mode.walk import walk

P = ParamSpec("P")
Options = ParamSpec("Options")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)

_SIGNATURES = {
    True: "`bwd(res, (updates_g, out_g))` and returns a `State` for each module",
    False: "`bwd(res, out_g)` and returns a module for each module",
}


class CustomVjp(Transformed):
    def __init__(self, function: Any, argnums: Sequence[Any], argnames: Names, *flags: Any) -> None:
        super().__init__(function, *flags)
        self._prefix("nondiff_argnums", argnums)
        numbers = argument_numbers("nondiff_argnums", argnums)
        self._filters = {number: state.filter for number, state in numbers.items() if state}
        plain = [number for number in numbers if number not in self._filters]
        self._static = self._parameters.select("nondiff_argnums", plain, argnames)
        self._positions_needed = len(self._parameters.visible)
        self.fwd: Any = None
        self.bwd: Any = None

    def defvjp(
        self,
        fwd: Callable[..., Any],
        bwd: Callable[..., Any],
        symbolic_zeros: bool = False,
        **options: Any,
    ) -> None:
        """Set the forward rule, which returns `(result, residuals)`, and the backward rule."""
        options["symbolic_zeros"] = symbolic_zeros
        self._options = jax_adapter.supported(jax.custom_vjp.defvjp, options)
        self.fwd, self.bwd = fwd, bwd

    def _run(self, call: Call) -> Any:
        self._admit(call)
        form, name = call.form, self._callee.name
        if self.fwd is None:
            raise BackwardRuleError(f"`{name}` has no rule yet. Call `{name}.defvjp(fwd, bwd)`.")
        if unresolved := [key for key in form.keywords if key not in self._parameters.hidden_names]:
            raise ArgumentError(
                f"The keyword arguments {unresolved} could not be resolved to positions, so the "
                "backward rule cannot return gradients for them. Make them positional."
            )
        specs: list[Spec] = [False] * len(call.flat.layout.roots)
        for number, root in enumerate(form.positional):
            has_filter = number in self._filters
            specs[root] = (
                Differentiated(self._filters[number], True)
                if has_filter
                else root not in form.static
            )
        chosen = Assignment.of(call.flat, specs, "nondiff_argnums").specs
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


class _Rules:
    """The three functions of one call over flat arrays. JAX may run them after the call is over."""

    def __init__(self, body: Body, call: Call, chosen: list[Any], fwd: Any, bwd: Any) -> None:
        self.body, self.form, self.chosen, self.bwd = body, call.form, chosen, bwd
        self.layout, self.mode = call.flat.layout, call.mode
        self.shapes = {
            index: to_abstract(leaf)
            for index, leaf in zip(self.layout.leaves, call.flat.leaves, strict=True)
        }
        form, roots, lifted = call.form, roots_of(call.flat), lift(fwd)
        # A method of the module that the function itself is bound to sees the traced module.
        is_sibling = bool(lifted.args) and kinds.identical(
            lifted.args, roots[: form.positional.start]
        )
        is_sibling = is_sibling and not lifted.kwargs
        self.fwd = Callee(lifted.function if is_sibling else fwd)
        self.first_argument = 0 if is_sibling else form.positional.start
        self.static_slots = [self.layout.roots[root] for root in sorted(form.static)]
        self.slots = [self.layout.roots[r] for r in form.positional if r not in form.static]
        self.outcome: Outcome | None = None

    def _conform(self, leaves: Sequence[Any], output: Output) -> list[Any]:
        """Whichever of the function and its forward rule runs first fixes the outputs."""
        outcome, values = output
        self.outcome = self.outcome or outcome
        expected, changes = self.outcome.changes, outcome.changes
        if changes is not expected and (
            not set(changes.writes) <= set(expected.writes) or changes.shape() != expected.shape()
        ):
            raise BackwardRuleError(
                f"The forward rule of `{self.body.callee.name}` must make the function's own "
                "changes and return its result first. Have it call the function."
            )
        found = dict(zip((*self.layout.leaves, *changes.outputs), (*leaves, *values), strict=True))
        return [_primal(found[index]) for index in expected.outputs]

    def primal(self, *leaves: Any) -> list[Any]:
        return self._conform(leaves, self.body(*leaves))

    def forward(self, *given: Any) -> tuple[list[Any], Any]:
        layout, saved = self.layout, []
        leaves = [
            leaf if self.chosen[index] else _primal(leaf)
            for index, leaf in zip(layout.leaves, given, strict=True)
        ]

        def invoke(function: Callable[..., Any], roots: list[Any]) -> Any:
            pair = function(*roots[self.first_argument : self.form.count])
            if not isinstance(pair, (tuple, list)) or len(pair) != 2:
                raise BackwardRuleError("The forward rule must return a pair (result, residuals).")
            saved.append(walk([pair[1]], ["residuals"]))
            return pair[0]

        body = dataclasses.replace(self.body, callee=self.fwd, invoke=invoke, overlap=())
        values = self._conform(leaves, body(*leaves))
        static = {
            i: leaves[layout.leaf_numbers[i]] for i in layout.leaves_below(*self.static_slots)
        }
        return values, (_Residuals(saved[0].layout), list(map(_primal, saved[0].leaves)), static)

    def backward(self, saved: Any, cotangents: list[Any]) -> tuple[Any, ...]:
        is_legacy = self.mode.backend.graph_updates
        with self.mode.entered():
            try:
                return self._pull_back(saved, cotangents, is_legacy)
            except (TypeError, ValueError, AttributeError, LookupError) as error:
                if not self._works(saved, cotangents, not is_legacy):
                    raise
                raise BackwardRuleError(
                    f"The backward rule of `{self.body.callee.name}` is written for "
                    f"graph_updates={not is_legacy}. In {self.mode.backend.name} mode a rule is "
                    f"called as {_SIGNATURES[is_legacy]}. Rewrite it, or pass "
                    f"`graph=True, graph_updates={not is_legacy}` to `custom_vjp`."
                ) from error

    def _works(self, saved: Any, cotangents: list[Any], is_legacy: bool) -> bool:
        try:
            self._pull_back(saved, cotangents, is_legacy)
        except Exception:  # only a diagnosis: the first error is the one to report
            return False
        return True

    def _pull_back(self, saved: Any, cotangents: list[Any], is_legacy: bool) -> tuple[Any, ...]:
        structure, leaves, static = saved
        layout = self.layout
        residuals = roots_of(rebuild(structure.layout, leaves))[0]
        nondiff = rebuild_below(layout, self.static_slots, static)
        cotangent, keywords = self._cotangent(cotangents, is_legacy)
        result = self.bwd(*nondiff, residuals, cotangent, **keywords)
        if not isinstance(result, (tuple, list)) or len(result) != len(self.slots):
            raise BackwardRuleError(
                f"The backward rule must return a tuple of {len(self.slots)}, with a gradient for "
                "each differentiable argument."
            )
        found = forms.read_tangents(layout, self.slots, result, add_shared=True)
        return tuple(
            forms.require_tangent(layout, index, found, shape)
            if self.chosen[index] and jax_adapter.is_differentiable(shape)
            else None
            for index, shape in self.shapes.items()
        )

    def _cotangent(self, cotangents: list[Any], is_legacy: bool) -> tuple[Any, dict[str, Any]]:
        """The rule's last positional argument, and its keywords."""
        assert self.outcome is not None
        changes, layout = self.outcome.changes, self.layout
        given = dict(zip(changes.outputs, cotangents, strict=True))
        reached = changes.after.leaves_below(changes.result, *(self.slots if is_legacy else ()))
        state = (i for i in reached if i not in given and not layout.entries[i].context & PLAIN)
        leaves = {index: forms.zero_tangent(self.shapes[index]) for index in state} | given
        if is_legacy:
            *updates, result = forms.as_states(changes.after, [*self.slots, changes.result], leaves)
            return (tuple(updates), result), {}
        result = rebuild_below(changes.after, [changes.result], leaves)[0]
        if not _takes_updates(self.bwd):
            return result, {}
        written = set(map(layout.holder, changes.writes))
        variables = (i for i, entry in enumerate(layout.entries) if entry.kind in kinds.VARIABLES)
        masked = dict.fromkeys(index for index in variables if index not in written)
        masked |= {index: given.get(index) for index in layout.leaves}
        slots = [layout.roots[root] for root in self.form.positional]
        return result, {"updates_g": tuple(rebuild_below(layout, slots, masked))}


def _primal(leaf: Any) -> Any:
    return leaf.value if isinstance(leaf, jax.custom_derivatives.CustomVJPPrimal) else leaf


def _takes_updates(rule: Any) -> bool:
    signature = signature_of(rule)
    return signature is not None and any(
        name == "updates_g" or parameter.kind is inspect.Parameter.VAR_KEYWORD
        for name, parameter in signature.parameters.items()
    )


class WithRule(Protocol[P, R_co]):
    """What `custom_vjp` returns, for type checkers."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    def defvjp(
        self,
        fwd: Callable[..., Any],
        bwd: Callable[..., Any],
        symbolic_zeros: bool = False,
        **options: Any,
    ) -> None: ...


class _Decorator(Protocol):
    def __call__(self, fun: Callable[P, R], /) -> WithRule[P, R]: ...


class _Transform(Protocol[Options]):
    @overload
    def __call__(
        self, fun: Callable[P, R], /, *args: Options.args, **kwargs: Options.kwargs
    ) -> WithRule[P, R]: ...
    @overload
    def __call__(self, *args: Options.args, **kwargs: Options.kwargs) -> _Decorator: ...


def _transform(make: Callable[Concatenate[Any, Options], Any]) -> _Transform[Options]:
    return cast("_Transform[Options]", with_decorator_form(make))


@_transform
def custom_vjp(
    fun: Callable[..., Any],
    *,
    nondiff_argnums: Sequence[Any] = (),
    nondiff_argnames: Names = (),
    graph: bool | None = None,
    graph_updates: bool | None = None,
) -> Any:
    """Give a function its own backward rule, with `defvjp`. The mode sets the rule's signature."""
    return CustomVjp(fun, nondiff_argnums, nondiff_argnames, graph, graph_updates)

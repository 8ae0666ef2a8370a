"""What `custom_vjp` and `custom_jvp` share: a rule that runs in place of the function."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

from compat._core.call.boundary import Body
from compat._core.call.callee import Callee
from compat._core.call.lifting import lift
from compat._core.call.outcome import Outcome, Output
from compat._core.call.transformed import Call
from compat._core.captures import watch
from compat._core.function import Function
from compat._transforms._shared.derivatives.lost_changes import (
    NamedChanges,
    lost_by_rule,
    missing,
    named_changes,
    primal_of,
)
from compat_engine.adapters import jax_adapter
from compat_engine.errors import ArgumentError, BackwardRuleError
from compat_engine.objects import kinds
from compat_engine.objects.layout import listing
from compat_engine.objects.rebuild import roots_of


def require_positions(call: Call) -> None:
    pattern = call.pattern
    keywords = enumerate(pattern.keywords, pattern.count)
    if unresolved := [key for root, key in keywords if root not in pattern.hidden]:
        raise ArgumentError(
            f"The keyword arguments {unresolved} could not be resolved to positions, so the "
            "rule cannot have derivatives for them. Make them positional."
        )


def _noting_code(ran: set[int], invoke: Function, *args: object) -> object:
    result = invoke(*args)
    ran.update(watched.reach.ran if (watched := watch.current()) else ())
    return result


class RuledCall:
    """The function and its rule over flat arrays. JAX may run them after the call is over."""

    rule_name: str

    def __init__(self, body: Body, call: Call, rule: Function) -> None:
        self.body, self.pattern, self.layout = body, call.pattern, call.flat.layout
        pattern, lifted = call.pattern, lift(rule)
        own = roots_of(call.flat)[: pattern.positional.start]
        # A method of the module that the function itself is bound to sees the traced module.
        is_sibling = bool(lifted.args) and not lifted.kwargs and kinds.identical(lifted.args, own)
        by_value = body.callee.by_value or lifted.by_value
        self._rule = Callee(lifted.function if is_sibling else rule, by_value=by_value)
        self.first_argument = 0 if is_sibling else pattern.positional.start
        self.static_slots = [self.layout.roots[root] for root in sorted(pattern.static)]
        self.slots = [self.layout.roots[r] for r in pattern.positional if r not in pattern.static]
        self.outcome: Outcome | None = None
        self._own: NamedChanges | None = None
        """The function's changes, if JAX has run it."""

    def primal(self, *leaves: object) -> list[object]:
        output = self.body(*leaves)
        self._own = named_changes(output[0].changes)
        return self._conform(leaves, output)

    def run_rule(self, invoke: Callable[..., object], leaves: Sequence[object]) -> list[object]:
        body = dataclasses.replace(self.body, callee=self._rule, invoke=invoke)
        ran: set[int] = set()
        output = dataclasses.replace(body, invoke=partial(_noting_code, ran, invoke))(*leaves)
        made = named_changes(output[0].changes)
        agrees = self._own is not None and not missing(self._own, made)
        is_checked = not self.layout.nodes or (agrees and not any(map(jax_adapter.is_ref, leaves)))
        if not is_checked and (lost := lost_by_rule(self.body, body, leaves, made, ran)):
            raise self._misfit(f"In the function, but not in the rule:{listing(lost)}")
        return self._conform(leaves, output)

    def _conform(self, leaves: Sequence[object], output: Output) -> list[object]:
        """Whichever of the function and its rule runs first fixes the outputs."""
        outcome, values = output
        self.outcome = self.outcome or outcome
        expected, changes = self.outcome.changes, outcome.changes
        if changes is not expected and (
            not set(changes.writes) <= set(expected.writes) or changes.shape() != expected.shape()
        ):
            extra = missing(named_changes(changes), named_changes(expected))
            raise self._misfit(f"In only one of the two:{listing(extra)}" if extra else "")
        found = dict(zip((*self.layout.leaves, *changes.outputs), (*leaves, *values), strict=True))
        return [primal_of(found[index]) for index in expected.outputs]

    def _misfit(self, details: str) -> BackwardRuleError:
        return BackwardRuleError(
            f"The {self.rule_name} of `{self.body.callee.name}` must make the function's own "
            f"changes and return its result first. {details}Have it call the function."
        )

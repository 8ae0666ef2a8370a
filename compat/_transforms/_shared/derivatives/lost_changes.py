"""Finding what a function changes and its rule does not, though JAX runs only the rule."""

import dataclasses
import traceback
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal
from jax.extend.core import Jaxpr

from compat._core.call.boundary import Body
from compat._core.captures.origins import is_users_code
from compat_engine.adapters import jax_adapter
from compat_engine.changes.changes import Changes
from compat_engine.changes.targets import CapturedWriteError
from compat_engine.errors import BackwardRuleError
from compat_engine.objects import kinds, statics

T = TypeVar("T")
NamedChanges = dict[str, Hashable]
"""Each change in words, with the static value that it sets, if any."""


class _Failure(NamedTuple):
    error: str
    running: set[int]
    """The `id`s of the user's code that was running."""


def primal_of(leaf: object) -> object:
    return leaf.value if isinstance(leaf, CustomVJPPrimal) else leaf


def named_changes(changes: Changes, written_refs: Iterable[int] = ()) -> NamedChanges:
    """By name, since the entries of new objects are numbered after a result that may differ."""
    before, after = changes.before, changes.after
    made: NamedChanges = {
        f"`{before.name(i)}` was written": None for i in (*changes.writes, *written_refs)
    }
    for index in changes.edits:
        entry = after.entries[index]
        metadata = entry.kind.tag(entry.aux, entry.keys) if entry.kind in kinds.VARIABLES else None
        keys = list(changes.edited_keys(index))
        values = [after.statics[~k.new] if k.new is not None and k.new < 0 else None for k in keys]
        for line, value in zip(changes.edit_descriptions(index), values or [None], strict=True):
            made[line] = metadata, statics.fingerprint(value)
    return made


def missing(wanted: NamedChanges, made: NamedChanges) -> list[str]:
    return [change for change in wanted if (change, wanted[change]) not in made.items()]


def _try(action: Callable[..., T], *args: object) -> tuple[T | None, _Failure | None]:
    """The result, or where it fails, as code that needs real values can do in any way."""
    try:
        return action(*args), None
    except CapturedWriteError:
        raise
    except Exception as error:
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        running = {id(frame.f_code) for frame in frames if is_users_code(frame.f_globals)}
        return None, _Failure(f"{type(error).__name__}: {error}".partition("\n")[0], running)


def _unchecked(body: Body) -> Body:
    return dataclasses.replace(body, is_checked=False, writes_back=False, returns_only_arrays=False)


class _Trace(NamedTuple):
    made: NamedChanges
    """With the writes to refs, and without those of the value that was there."""
    has_effects: bool
    failure: _Failure | None
    """Where the code needed a real value, if it did."""


def _trace(body: Body, leaves: Sequence[object]) -> _Trace:
    """Nothing is computed, so no callback runs and no ref is written."""
    found, failures = [], []

    def invoke(function: Callable[..., object], roots: list[object]) -> object:
        result, failure = _try(body.invoke, function, roots)
        failures.append(failure)
        return result

    def run(*tracers: object) -> list[object]:
        given = [
            CustomVJPPrimal(tracer, leaf.perturbed) if isinstance(leaf, CustomVJPPrimal) else tracer
            for tracer, leaf in zip(tracers, leaves, strict=True)
        ]
        outcome, values = _unchecked(dataclasses.replace(body, invoke=invoke))(*given)
        found.append(outcome.changes)
        return list(map(primal_of, values[: len(outcome.changes.writes)]))

    jaxpr = jax.make_jaxpr(run)(*map(primal_of, leaves)).jaxpr
    layout, pairs = body.layout, zip(found[0].writes, _sources(jaxpr), strict=True)
    writes = tuple(index for index, source in pairs if source != layout.leaf_numbers[index])
    refs = (layout.leaves[at] for at in jax_adapter.written_refs(jaxpr))
    made = named_changes(dataclasses.replace(found[0], writes=writes), refs)
    return _Trace(made, bool(jaxpr.effects), failures[0])


def _sources(jaxpr: Jaxpr) -> list[int | None]:
    """The input that each output is, if any. Flax's transforms write back what they only read."""
    known: dict[int, int | None] = {id(variable): at for at, variable in enumerate(jaxpr.invars)}
    for equation in jaxpr.eqns:
        inner = getattr(called := equation.params.get("jaxpr"), "jaxpr", called)
        if inner is not None and len(inner.invars) == len(equation.invars):
            for variable, at in zip(equation.outvars, _sources(inner), strict=False):
                known[id(variable)] = None if at is None else known.get(id(equation.invars[at]))
    return [known.get(id(variable)) for variable in jaxpr.outvars]


def lost_by_rule(
    function: Body, rule: Body, leaves: Sequence[object], made: NamedChanges, ran: set[int]
) -> list[str]:
    """The function's changes that are not among those that the rule has `made` on these leaves.

    A run on real values shows no write to a ref, and none of the very array that the Variable
    already holds. So what a trace of the rule shows counts as made too. `ran` has the `id`s of the
    code that the rule ran.
    """
    primals = list(map(primal_of, leaves))
    own = _trace(function, primals)
    if own.failure is None and not missing(own.made, made):
        return []
    ruled = _trace(rule, leaves)
    if own.failure is None and ruled.failure is None:
        return missing(own.made, ruled.made)
    # One of them needs real values. The function's effects must not happen twice.
    if not (own.has_effects or any(map(jax_adapter.is_ref, primals))):
        copies = [leaf.copy() if isinstance(leaf, np.ndarray) else leaf for leaf in primals]
        if output := _try(_unchecked(function), *copies)[0]:
            return missing(named_changes(output[0].changes), made)
    lost = missing(own.made, ruled.made | made)
    if not lost and own.failure and not own.failure.running <= ran:
        raise BackwardRuleError(
            f"`{function.callee.name}` takes a module, but cannot be traced to see if its rule "
            "makes the same changes. Write it with JAX's operations, with `jax.pure_callback` "
            "around other code, or pass it arrays in place of modules. Tracing gave "
            + own.failure.error
        )
    return lost

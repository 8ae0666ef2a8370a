"""Finding what a function changes and its rule does not, though JAX runs only the rule."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal

from compat._core.boundary import Body
from compat_engine.adapters import jax_adapter
from compat_engine.changes.changes import Changes
from compat_engine.changes.write_back import CapturedWriteError
from compat_engine.objects import kinds, statics

T = TypeVar("T")
Made = dict[str, Hashable]
"""Each change in words, with the static value that it sets, if any."""


def primal_of(leaf: Any) -> Any:
    return leaf.value if isinstance(leaf, CustomVJPPrimal) else leaf


def made_in(changes: Changes, written_refs: Iterable[int] = ()) -> Made:
    """By name, since the entries of new objects are numbered after a result that may differ."""
    before, after = changes.before, changes.after
    made: Made = {f"`{before.name(i)}` was written": None for i in (*changes.writes, *written_refs)}
    for index in changes.edits:
        entry = after.entries[index]
        metadata = entry.kind.tag(entry.aux, entry.keys) if entry.kind in kinds.VARIABLES else None
        keys = list(changes.edited_keys(index))
        values = [after.statics[~k.new] if k.new is not None and k.new < 0 else None for k in keys]
        for line, value in zip(changes.edit_descriptions(index), values or [None], strict=True):
            made[line] = metadata, statics.fingerprint(value)
    return made


def missing(wanted: Made, made: Made) -> list[str]:
    return [change for change in wanted if (change, wanted[change]) not in made.items()]


def _try(action: Callable[..., T], *args: object) -> T | None:
    """None if it fails, as code that needs real values can do in any way."""
    try:
        return action(*args)
    except CapturedWriteError:
        raise
    except Exception:
        return None


def _run(body: Body, leaves: Sequence[Any]) -> Changes:
    body = dataclasses.replace(body, is_checked=False, writes_back=False, returns_only_arrays=False)
    return body(*leaves)[0].changes


class _Trace(NamedTuple):
    changes: Changes
    made: Made
    """With the writes to refs."""
    has_effects: bool


def _trace(body: Body, leaves: Sequence[Any]) -> _Trace:
    """Nothing is computed, so no callback runs and no ref is written."""
    found = []

    def run(*tracers: Any) -> None:
        given = [
            CustomVJPPrimal(tracer, leaf.perturbed) if isinstance(leaf, CustomVJPPrimal) else tracer
            for tracer, leaf in zip(tracers, leaves, strict=True)
        ]
        found.append(_run(body, given))

    jaxpr = jax.make_jaxpr(run)(*map(primal_of, leaves)).jaxpr
    refs = (body.layout.leaves[at] for at in jax_adapter.written_refs(jaxpr))
    return _Trace(found[0], made_in(found[0], refs), bool(jaxpr.effects))


def lost_by_rule(function: Body, rule: Body, leaves: Sequence[Any], made: Made) -> list[str]:
    """The function's changes that are not among those that the rule has `made` on these leaves.

    A difference is confirmed between two runs of the same kind. A run on real values shows no write
    to a ref, and none of the very array that the Variable already holds.
    """
    primals = list(map(primal_of, leaves))
    own = _try(_trace, function, primals)
    if own and not missing(own.made, made):
        return []
    ruled = _try(_trace, rule, leaves)
    if own and ruled:
        return missing(own.made, ruled.made)
    # One of them needs real values. If the other has no effects, none can happen twice.
    traced = own or ruled
    if traced and not traced.has_effects and not any(map(jax_adapter.is_ref, primals)):
        copies = [leaf.copy() if isinstance(leaf, np.ndarray) else leaf for leaf in primals]
        if changes := _try(_run, function, copies):
            return missing(made_in(changes), made)
    return missing(made_in(own.changes), made) if own else []

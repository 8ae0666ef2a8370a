"""Word a verdict."""

import dataclasses
import json
from collections.abc import Iterator

from compat._tools.output import count
from compat._tools.verify.comparing.verdict import Difference, Verdict
from compat._tools.verify.comparing.wording import percent

_SHOWN_LEAVES = 6
_HEADLINES = {
    "same": "the same",
    "rounding": "the same, but for rounding that grew",
    "different": "different",
    "failed": "no verdict",
}
_EFFECTS = {
    "jax_threefry_partitionable": "changes all random numbers",
    "jax_default_prng_impl": "changes all random numbers",
    "jax_enable_x64": "changes the types of arrays",
    "jax_default_matmul_precision": "changes matrix products",
}


def to_json(verdict: Verdict) -> str:
    return json.dumps(dataclasses.asdict(verdict), indent=2)


def to_text(verdict: Verdict) -> str:
    return "\n".join(_lines(verdict))


def _lines(verdict: Verdict) -> Iterator[str]:
    yield f"compat verify: {_HEADLINES[verdict.outcome]}"
    if verdict.difference:
        yield from _difference(verdict.difference)
    versions = []
    for name, (then, now) in verdict.environment.items():
        if name in _EFFECTS:
            yield (
                f"{name} was {then} and is now {now}, which {_EFFECTS[name]}. "
                f"To set it back: jax.config.update({name!r}, {_literal(then)})"
            )
        else:
            versions.append(f"{name} {then} -> {now}")
    if rounding := verdict.rounding:
        yield (
            f"Rounding passed the tolerance at call {rounding.first_call}, and grew with no jump "
            f"to {percent(rounding.largest)}, in {rounding.path}."
        )
        if call := rounding.blind_from_call:
            yield f"From call {call} on, a fault of 1% or more could hide in it."
    yield from verdict.notes
    done = verdict.compared
    yield (
        f"Compared {done.calls} of {count(done.recorded_calls, 'recorded call')} and "
        f"{count(done.modules, 'module')}: {count(done.arrays, 'array')}, "
        f"{done.identical} of them bit for bit the same."
    )
    if versions:
        yield f"Since the recording: {', '.join(versions)}."


def _literal(text: str) -> str:
    return text if text in ("True", "False", "None") else repr(text)


def _difference(found: Difference) -> Iterator[str]:
    if found.call is None:
        what = f"{found.subject} number {found.number}"
    else:
        what = f"call {found.number} of {found.subject}"
        what += f" (call {found.call} of the run)" if found.call != found.number else ""
    yield f"{found.file}:{found.line}: {what}: {found.message}"
    shown = found.leaves[:_SHOWN_LEAVES]
    width = max((len(leaf.path) for leaf in shown), default=0)
    yield from (f"  {leaf.path:{width}}  {leaf.detail}" for leaf in shown)
    if len(found.leaves) > len(shown):
        yield f"  and {len(found.leaves) - len(shown)} more"

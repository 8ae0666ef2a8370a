"""Word a verdict."""

import dataclasses
import json
from collections.abc import Iterator

from compat._tools.output import count
from compat._tools.verify.comparing.verdict import (
    BLIND,
    SMALL_FAULT,
    Difference,
    Sensitivity,
    Verdict,
)
from compat._tools.verify.comparing.wording import percent

_SHOWN_LEAVES = _SHOWN_FUNCTIONS = 6
_HEADLINES = {
    "same": "the same",
    "rounding": "the same, but for rounding that grew",
    "different": "different",
    "unknown": "cannot tell",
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
        for found in (verdict.difference, *verdict.further):
            yield from _difference(found)
    versions = []
    for name, (then, now) in verdict.environment.items():
        if name in _EFFECTS:
            yield (
                f"{name} was {then} and is now {now}, which {_EFFECTS[name]}. "
                f"To set it back: jax.config.update({name!r}, {_literal(then)})"
            )
        else:
            versions.append(f"{name} {then} -> {now}")
    yield from _sensitivities([each for each in verdict.sensitivity if each.worst])
    if rounding := verdict.rounding:
        yield f"The largest difference let pass: {percent(rounding.largest)}, in {rounding.path}."
    yield from verdict.notes
    done = verdict.compared
    yield (
        f"Compared {done.calls} of {count(done.recorded_calls, 'recorded call')} and "
        f"{count(done.modules, 'module')}: {count(done.arrays, 'array')}, "
        f"{done.identical} of them bit for bit the same."
    )
    if versions:
        yield f"Since the recording: {', '.join(versions)}."


def _sensitivities(functions: list[Sensitivity]) -> Iterator[str]:
    """The least sensitive first. Where all bits were the same, any fault would have shown."""
    functions = sorted(functions, key=lambda function: -function.worst)
    for function in functions[:_SHOWN_FUNCTIONS]:
        yield f"{function.place}: {function.subject}: {_reach(function)}"
    if rest := functions[_SHOWN_FUNCTIONS:]:
        yield f"In {count(len(rest), 'more function')}, one of {percent(rest[0].worst)} would have."


def _reach(function: Sensitivity) -> str:
    if function.first > BLIND:
        return "not checked, since rounding alone changes its results too much"
    calls = f"all {function.calls} calls" if function.calls > 1 else "its one call"
    if function.sharp_calls == function.calls or function.first == function.worst:
        return f"a change of {percent(function.worst)} would have shown in {calls}"
    if function.sharp_calls:
        early = f"{SMALL_FAULT:.0%} would have shown up to call {function.sharp_calls}"
    else:
        early = f"{percent(function.first)} would have shown in call 1"
    if function.worst > BLIND:
        return f"a change of {early}; by the end, rounding could hide any"
    return f"a change of {early}, and one of {percent(function.worst)} in {calls}"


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

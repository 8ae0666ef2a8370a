"""Run the twins of each program beside it, and keep their results as shadows of its results.

No Python of the user's runs again, and nothing that a twin computes is handed to any.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax

from compat._tools.verify.recording import precision
from compat._tools.verify.recording.fingerprint import Fingerprint
from compat._tools.verify.recording.leaves import as_array
from compat._tools.verify.recording.reduction import fingerprints
from compat._tools.verify.twins import nudging, rewriting
from compat._tools.verify.twins.nudging import Setting
from compat._tools.verify.twins.shadows import FAR_NUDGE, Shadow, Shadows, Source
from compat_engine.adapters import inner_jaxprs, jax_adapter, jax_programs
from compat_engine.adapters.jax_programs import Patch, Program, Run

_NONE = Shadow(Source.FRESH)
_SEEDS = 1 << 24
"""As many as float32 holds."""


def install(patch: Patch, shadows: Shadows, recorded_device: str) -> None:
    seeds = itertools.count()
    jax_programs.intercept(patch, functools.partial(_Follower, shadows, recorded_device, seeds))


class _Follower:
    def __init__(
        self, shadows: Shadows, device: str, seeds: Iterator[int], program: Program, run: Run
    ) -> None:
        self._shadows, self._seeds, self._program, self._run = shadows, seeds, program, run
        self._twins: dict[int | None, Any] = {}
        """By strength. The one under None serves all that have none of their own."""
        self._constants: list[object] = []
        self._inner_constants: list[object] = []
        self._obstacle = program.obstacle
        self._has_floats = True
        try:
            if not self._obstacle:
                self._prepare(program.jaxpr, [device, jax.devices()[0].device_kind])
        except rewriting.NeedsHost:
            self._obstacle = "a program computes with the result of a callback"
        except Exception as error:  # Nothing of ours may stop the program.
            self._obstacle = _failure(error)

    def _prepare(self, closed: Any, device_kinds: list[str]) -> None:
        jaxprs = inner_jaxprs.with_outermost(closed)
        equations = [equation for jaxpr in jaxprs for equation in jaxpr.eqns]
        self._has_floats = any(map(precision.float_types, equations))
        self._constants = list(closed.consts)
        self._inner_constants = [c for inner in jaxprs[1:] for c in getattr(inner, "consts", ())]
        far = (FAR_NUDGE, -FAR_NUDGE) if rewriting.is_coarse(equations, device_kinds) else ()
        for strength in (None, *far):
            twin = nudging.twin_of(rewriting.for_twins(closed, device_kinds, strength))
            self._twins[strength] = self._program.compile(twin)

    def __call__(self, *args: Any) -> list[Any]:
        __tracebackhide__ = True
        shadows = self._shadows
        inputs: list[Any] = [*self._constants, *map(args.__getitem__, self._program.positions)]
        known = shadows.get_all(inputs)
        if not (self._has_floats or any(known)):
            return self._run(*args)
        found = [s or self._shadow_of(x) for s, x in zip(known, inputs, strict=True)]
        source = max((shadow.source for shadow in found), default=Source.FRESH)
        # The twins go first, since the true run may donate. Under `jax.distributed` they must run
        # in every process or in none, so no verdict has a say in that.
        results, obstacle = self._run_twins(inputs, found)
        outputs = self._run(*args)
        if self._program.is_spread:
            _awaited(outputs)
        for constant in self._inner_constants:
            if (shadow := self._shadow_of(constant)).source and (shadow.near or shadow.spread):
                source = max(source, shadow.source)
                obstacle = "a `jit` within another one has captured trained weights"
        if obstacle:
            shadows.obstacles.add(obstacle)
            source = max(source, Source.LOST)
        for output, *twins in zip(outputs, *results, strict=True):
            shadows.put(output, Shadow(source, twins[:2], twins[2:]))
        for array in inputs:
            if type(array) is jax_programs.ConcreteArray and array.is_deleted():
                shadows.drop(array)
        return outputs

    def _shadow_of(self, value: object) -> Shadow:
        if shadow := self._shadows.get(value):
            return shadow
        if not self._shadows.by_contents or (array := as_array(value, has_numbers=True)) is None:
            return _NONE
        packed = b""
        with contextlib.suppress(ValueError):  # An eager `shard_map` lets no one leave its mesh.
            packed = b"" if jax_adapter.is_ref(array) else fingerprints([array])[0]
        key = (Fingerprint.unpack(packed).digest, array.size) if packed else None
        return self._shadows.by_contents.get(key, _NONE) if key else _NONE

    def _run_twins(self, inputs: list[Any], found: list[Shadow]) -> tuple[list[list[Any]], str]:
        if self._obstacle:
            return [], self._obstacle
        seed, spreads = next(self._seeds) % _SEEDS, [shadow.spread for shadow in found]
        results = []
        try:
            with jax_adapter.lenient_settings():
                # What is near enough to an edge for rounding to tip, one of two opposites tips.
                for strength in (1, -1, FAR_NUDGE, -FAR_NUDGE):
                    starts = [s.start(x, strength) for s, x in zip(found, inputs, strict=True)]
                    own_seed = seed if abs(strength) == 1 else _SEEDS - seed
                    setting = Setting(own_seed, strength, [scale for _, scale in starts], spreads)
                    twin = self._twins.get(strength, self._twins[None])
                    results.append(_awaited(twin(setting.packed(), [x for x, _ in starts], inputs)))
        except Exception as error:  # such as a lack of memory
            return [], _failure(error)
        return results, ""


def _failure(error: Exception) -> str:
    first_line, _, _ = str(error).partition("\n")
    return f"a twin failed with {type(error).__name__}: {first_line.rstrip('.')}"


def _awaited(outputs: list[Any]) -> list[Any]:
    """Programs that share no array can overtake each other, and mix up their collectives."""
    for output in outputs:
        output.block_until_ready()
    return outputs

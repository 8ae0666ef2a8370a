"""In `scan`, RNG state that a `StateAxes` broadcasts restarts at each step: recurrent dropout."""

import enum

from compat_engine.adapters.flax import nnx
from compat_engine.objects.paths import Path
from compat_engine.prefixes.specs import Branch, Spec
from graph_mode.filters import FilterRule


class Axis(enum.Enum):
    RESTART = "None"
    """Each step starts from the state that the scan was given."""

    def __str__(self) -> str:
        return "None in a StateAxes"


class _RestartingRngs(FilterRule):
    """RNG state that a `StateAxes` broadcasts gives the same keys at each step."""

    def choose(self, path: Path, state: object) -> Spec:
        axis = super().choose(path, state)
        is_rng = isinstance(state, nnx.RngState)
        return Axis.RESTART if axis is None and is_rng else axis


def with_restarts(spec: Spec) -> Spec:
    if isinstance(spec, Branch):
        children = {key: with_restarts(child) for key, child in spec.children.items()}
        return Branch(spec.cls, children, spec.fallback)
    is_state_axes = isinstance(spec, FilterRule) and isinstance(spec.mapping, nnx.StateAxes)
    return _RestartingRngs(spec.mapping) if is_state_axes else spec

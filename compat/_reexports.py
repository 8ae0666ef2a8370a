"""Public names that are defined elsewhere. Flax's are here so that `compat.` can replace `nnx.`."""

from compat_engine.adapters import flax as flax_adapter
from compat_engine.changes.targets import CapturedWriteError as CapturedWriteError
from graph_mode.tree_state import TreeState as TreeState

Carry = flax_adapter.nnx.Carry
DiffState = flax_adapter.nnx.DiffState
StateAxes = flax_adapter.nnx.StateAxes
StateSharding = flax_adapter.nnx.StateSharding

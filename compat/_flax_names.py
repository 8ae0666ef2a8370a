"""Flax's own prefix markers, so that `compat.` can stand for `nnx.` throughout a call."""

from tree_mode import flax_adapter

Carry = flax_adapter.nnx.Carry
DiffState = flax_adapter.nnx.DiffState
StateAxes = flax_adapter.nnx.StateAxes
StateSharding = flax_adapter.nnx.StateSharding

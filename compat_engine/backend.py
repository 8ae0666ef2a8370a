"""What a mode adds to the engine. `graph_mode` and `tree_mode` implement it."""

import abc
import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import ClassVar, NoReturn, Protocol

import jax

from compat_engine.changes.changes import Changes
from compat_engine.objects.layout import Flat, Layout
from compat_engine.prefixes.assignment import Assignment, Conflict
from compat_engine.prefixes.specs import Prefix, Rule, Spec

Placement = Callable[[Flat, Changes], Flat]
"""Moves some of the caller's arrays to other devices, ahead of the write-back."""


class Backend(Hashable, Protocol):
    """Each backend states its rules. The conventions have defaults, which are JAX's."""

    name: str

    __hash__: ClassVar[Callable[[object], int]] = object.__hash__

    def __repr__(self) -> str:
        return f"<{self.name} mode>"

    # Rules

    @abc.abstractmethod
    def check_inputs(self, layout: Layout) -> None:
        """Refuse arguments that the mode does not allow."""

    @abc.abstractmethod
    def check_node(self, find_layout: Callable[[], Layout]) -> None:
        """As `check_inputs`, for an object that is walked only if the mode has a rule for it."""

    @abc.abstractmethod
    def check_changes(self, changes: Changes) -> None:
        """Refuse edits and results that the mode does not allow."""

    @abc.abstractmethod
    def check_replacements(self, changes: Changes) -> None:
        """Refuse Variables that gave way to like ones, if the mode does. Loops are not asked."""

    @abc.abstractmethod
    def check_prefix(self, prefix: Prefix) -> None:
        """Refuse an option, such as `in_axes`, that holds what the mode does not allow."""

    @abc.abstractmethod
    def refuse_conflict(self, conflict: Conflict) -> NoReturn:
        """One Variable or array was given two prefixes."""

    @abc.abstractmethod
    def build_prefix(
        self, flat: Flat, chosen: Mapping[int, Spec], rule_below: Callable[[int], Rule]
    ) -> object:
        """The result of `compat.prefix`, from the prefix chosen for each piece of state."""

    def assign(self, flat: Flat, specs: Sequence[Spec], option: str) -> Assignment:
        return Assignment.of(flat, specs, option, self.refuse_conflict)

    # Conventions

    def flax_switches(self) -> AbstractContextManager[None]:
        """The context in which the user's function, or Flax, is called."""
        return contextlib.nullcontext()

    def default_wrt(self) -> Rule | None:
        """The state that `grad` returns without `wrt=`. None: all of it, as a module."""
        return None

    def backward_rule_takes_states(self) -> bool:
        """Whether a `custom_vjp` rule is `bwd(res, (updates_g, out_g))`, with `State`s."""
        return False

    def placement(
        self, prefixes: Assignment, mesh: jax.sharding.Mesh | None = None
    ) -> Placement | None:
        """What input shardings, or specs on `mesh`, do to the caller's own arrays."""
        return None

    def keeps_closed_functions(self) -> bool:
        """Whether a branch or a loop body that reads nothing changeable is traced only once."""
        return True

    def splits_rngs_in_place(self) -> bool:
        """Whether `split_rngs(node)` changes the node. Otherwise it returns a new one."""
        return False

    def carry_may_replace_variables(self) -> bool:
        """Whether a loop step may hand on a new Variable for one that no module holds."""
        return False

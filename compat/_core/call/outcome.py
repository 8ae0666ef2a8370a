"""What comes out of a trace: an outcome, which is static, and its arrays."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from compat_engine.changes.changes import Changes
from compat_engine.objects.rebuild import rebuild_below
from compat_engine.prefixes.assignment import Assignment
from compat_engine.prefixes.specs import ANY, Spec


@dataclasses.dataclass(eq=False)
class Outcome:
    """The static half of a call's output. JAX caches it with the trace that it came from."""

    changes: Changes
    prefixes: Assignment | None = None
    notes: Sequence[Any] = ()
    """The observer's, from inside the trace."""

    def output_prefixes(self) -> list[Spec]:
        outputs = self.changes.outputs
        return [self.prefixes.specs[i] for i in outputs] if self.prefixes else [ANY] * len(outputs)

    def rebuild_result(self, inputs: Sequence[object], values: Sequence[object]) -> object:
        """The result as new objects throughout, even where the function returned an input."""
        changes = self.changes
        leaves = dict(zip(changes.before.leaves, inputs, strict=True))
        leaves.update(zip(changes.outputs, values, strict=True))
        return rebuild_below(changes.after, [changes.result], leaves)[0]

    @functools.cached_property
    def source(self) -> Iterator["Outcome"]:
        return itertools.repeat(self)


# JAX unflattens after it has donated the inputs. Ctrl-C would strike there, and lose the outputs,
# if that ran any Python code.
jax.tree_util.register_pytree_node(Outcome, lambda outcome: ((), outcome.source), next)  # type: ignore[arg-type]

Output = tuple[Outcome, list[Any]]

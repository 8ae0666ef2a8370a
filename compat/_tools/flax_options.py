"""Arguments that mean one thing to Flax's transform and another to `compat`'s."""

from collections.abc import Iterable
from typing import Any

from compat._tools.api_names import TRANSFORMS

TRANSLATED = frozenset({"jit_partial", "shard_map"})
ARGUMENT_NUMBERS = ("static_argnums", "donate_argnums")

PLAIN_CONTAINER = "a plain list or dict"
"""In the message of each finding that `with_jax_containers` settles."""

_PASS_CONTAINERS_ON = {"cached_partial", "fork_rngs", "split_rngs", "with_rngs"}
_ABSTRACT = {"eval_shape", "make_jaxpr"}
FUNCTION_PARAMETERS: dict[str, dict[int, tuple[str, ...]]] = {
    **{name: {0: ("f", "fun")} for name in TRANSFORMS - _PASS_CONTAINERS_ON - _ABSTRACT},
    "cond": {1: ("true_fun",), 2: ("false_fun",)},
    "switch": {1: ("branches",)},
    "while_loop": {0: ("cond_fun",), 1: ("body_fun",)},
    "fori_loop": {2: ("body_fun",)},
}
"""By position and by name, the functions to which Flax gives copies of plain containers."""


def renumber(numbers: Iterable[int], bound: int) -> tuple[int, ...]:
    """Flax's `jit_partial` counts all `bound` arguments as number 0. Ours counts each."""
    return tuple(
        new
        for old in numbers
        for new in (range(bound) if old == 0 else [old + bound - 1 if old > 0 else old])
    )


def translate(name: str, args: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    """The options of a call of `nnx.<name>`, as `compat.<name>` takes them."""
    options = dict(options)
    if name == "jit_partial":
        for key in ARGUMENT_NUMBERS:
            if (given := options.get(key)) is not None:
                numbers = given if isinstance(given, Iterable) else [given]
                options[key] = renumber(numbers, len(args[1:]))
    if name == "shard_map" and "auto" in options and options.get("mesh") is not None:
        options["axis_names"] = set(options["mesh"].axis_names).difference(options.pop("auto"))
    return options

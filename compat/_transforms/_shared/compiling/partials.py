"""What `jit_partial` and `cached_partial` share."""

from compat._core.call.lifting import Bound
from compat._core.function import Function
from compat._core.modes.choice import Flags
from compat_engine.objects.walk import walk


def check_bound_arguments(args: tuple[object, ...], flags: Flags) -> None:
    """With `graph=False`, an alias is refused at once."""
    if flags.graph is False:
        layout = walk(args, [f"args[{at}]" for at in range(len(args))]).layout
        flags.mode().backend.check_inputs(layout)


def bind(function: Function, args: tuple[object, ...]) -> Bound:
    if isinstance(function, Bound):
        return Bound(function.func, *function.args, *args, **function.keywords)
    return Bound(function, *args)

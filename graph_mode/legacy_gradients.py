"""In legacy mode the gradient of a module is a `State` of its parameters."""

from compat_engine.adapters import flax as flax_adapter
from compat_engine.objects.paths import Path
from compat_engine.prefixes.rules import Differentiated


def _is_param_or_bare(path: Path, state: object) -> bool:
    """A Variable that no module holds is differentiated whatever its type, as in Flax."""
    return not path or isinstance(state, flax_adapter.nnx.Param)


PARAMS = Differentiated(_is_param_or_bare, restarts=True)

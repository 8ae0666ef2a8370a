"""One API for Flax NNX transforms, in graph mode and in tree mode.

Write `compat.jit` where you wrote `nnx.jit`, and choose the mode with `compat.set_graph_mode`.

The examples in the docstrings assume these imports:

    >>> import jax
    >>> import jax.numpy as jnp
    >>> from flax import nnx
    >>> import compat
"""

import lazy_loader as _lazy_loader

from compat._core.call import observer as _observer

__version__ = "0.1.0"

# Names load on first use, so that the command line and the pytest plugin start without JAX.
_load, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'compat' has no attribute {name!r}")
    if _observer.active:
        _observer.active.loading(name)
    return globals().setdefault(name, _load(name))

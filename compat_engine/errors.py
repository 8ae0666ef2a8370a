"""The errors. Each also inherits what Flax or JAX raises in the same case."""


class CompatError(Exception):
    """The root of every error that this library raises."""

    __module__ = "compat"  # where users import it from, and so what tracebacks should show

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("compat_engine."):
            cls.__module__ = "compat"


class AliasError(CompatError, ValueError):
    """An object is reachable by several paths, and the mode or the prefixes forbid that."""


class StructureError(CompatError, ValueError):
    """The function changed more than array values, and the change cannot be kept."""


class PrefixError(CompatError, ValueError):
    """Axes, shardings or argument numbers are invalid or do not fit the objects."""


class CaptureError(CompatError, ValueError):
    """An object reached the function by closure where it has to be an argument."""


class ControlFlowError(CompatError, ValueError, TypeError):
    """Branches disagree, or a loop step does not hand on what it was given."""


class ArgumentError(CompatError, TypeError, ValueError):
    """A value cannot cross the transform."""


class BackwardRuleError(CompatError, ValueError, TypeError):
    """A `custom_vjp` or `custom_jvp` rule is missing, or does not fit its function or the mode."""


class UnsupportedError(CompatError, NotImplementedError, ValueError):
    """The installed JAX or Flax, or this library, lacks the feature."""


class CheckpointError(CompatError, ValueError):
    """A checkpoint cannot be written or read, or does not fit the objects."""


class VersionError(CompatError, ImportError):
    """The installed JAX or Flax cannot be used."""


class TraceLimitError(CompatError, RuntimeError):
    """A function would be traced more often than its `max_traces` allows."""


class RetraceWarning(UserWarning):
    """One static attribute keeps changing, and each change costs a new trace."""

    __module__ = "compat"


class CaptureWarning(UserWarning):
    """A captured module changed, so the function was traced again."""

    __module__ = "compat"


class ContainerWarning(UserWarning):
    """A function wrote to a plain dict or list among its arguments, and the caller sees that."""

    __module__ = "compat"


class ModeWarning(UserWarning):
    """The program turned off one of Flax's mode switches, which do not choose our mode."""

    __module__ = "compat"

"""The errors. Each also inherits what Flax or JAX raises in the same case."""


class CompatError(Exception):
    """The root of every error that this library raises."""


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
    """A `custom_vjp` rule is missing or does not fit its function or the mode."""


class UnsupportedError(CompatError, NotImplementedError, ValueError):
    """The installed JAX or Flax, or this library, lacks the feature."""


class VersionError(CompatError, ImportError):
    """The installed JAX or Flax cannot be used."""


class CaptureWarning(UserWarning):
    """A captured module changed, so the function was traced again."""

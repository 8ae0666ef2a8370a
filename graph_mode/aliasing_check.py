"""The aliasing check: a Variable may have several paths, but only one axis or sharding."""

from typing import NoReturn

from compat_engine.errors import AliasError
from compat_engine.objects.layout import listing
from compat_engine.prefixes.assignment import Conflict


def refuse(conflict: Conflict) -> NoReturn:
    raise AliasError(
        f"Inconsistent aliasing detected. One {conflict.what} is reached by two paths that ask for "
        f"different things:{listing(conflict.claims)}Duplicate references must agree in "
        f"`{conflict.option}`. Give both the same prefix, or pass a copy made with `compat.clone`."
    )

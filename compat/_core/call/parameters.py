"""How the arguments of a call map to the function's parameters and to the roots of a layout."""

import functools
import inspect
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from compat._core.call.lifting import signature_of
from compat._core.function import Function
from compat_engine.errors import ArgumentError, PrefixError
from compat_engine.objects.layout import ARGUMENT, HIDDEN, STATIC
from compat_engine.plan.planner import Planner

_Parameter = inspect.Parameter
Numbers = int | Iterable[int] | None
Names = str | Iterable[str] | None


class Selection(NamedTuple):
    """Some arguments, such as the static ones. Positions do not count hidden arguments."""

    positions: tuple[int, ...] = ()
    names: tuple[str, ...] = ()


class Parameters:
    """The parameters that are left once the hidden arguments are given."""

    def __init__(
        self, function: Function, hidden: int = 0, hidden_names: Iterable[str] = ()
    ) -> None:
        self._function, self.hidden, self.hidden_names = function, hidden, frozenset(hidden_names)

    @functools.cached_property
    def _all(self) -> list[_Parameter] | None:
        signature = signature_of(self._function)
        return list(signature.parameters.values()) if signature else None

    @functools.cached_property
    def _positional(self) -> list[_Parameter]:
        return [p for p in self._all or () if p.kind <= _Parameter.POSITIONAL_OR_KEYWORD]

    @property
    def visible(self) -> list[_Parameter]:
        return self._positional[self.hidden :]

    def _takes_any(self, kind: object) -> bool:
        return self._all is None or any(parameter.kind == kind for parameter in self._all)

    def labels(self, count: int) -> list[str]:
        """Names for that many positional arguments, hidden ones included."""
        names = [parameter.name for parameter in self._positional[:count]]
        return names + [f"args[{extra}]" for extra in range(count - len(names))]

    def select(self, option: str, numbers: Numbers, names: Names = None) -> Selection:
        """Read a pair of options such as `static_argnums` and `static_argnames`."""
        try:
            single = not isinstance(numbers, Iterable) and numbers is not None
            positions = tuple(map(operator.index, [numbers] if single else numbers or ()))  # type: ignore[arg-type]
        except TypeError:
            raise PrefixError(f"`{option}` takes argument numbers, not {numbers!r}.") from None
        keywords = (names,) if isinstance(names, str) else tuple(names or ())
        if not positions and not keywords:
            return Selection()
        visible = [parameter.name for parameter in self.visible]
        if not self._takes_any(_Parameter.VAR_POSITIONAL) and any(
            not -len(visible) <= position < len(visible) for position in positions
        ):
            raise PrefixError(
                f"`{option}` is {positions}, but the function has {len(visible)} positional "
                f"parameters: {', '.join(visible)}."
            )
        if not self._takes_any(_Parameter.VAR_KEYWORD):
            known = [parameter.name for parameter in self._all or ()]
            for name in keywords:
                if name not in known:
                    raise PrefixError(
                        f"`{option.replace('argnums', 'argnames')}` has {name!r}, but the "
                        f"function's parameters are: {', '.join(known)}."
                    )
        return Selection(
            positions + tuple(visible.index(name) for name in keywords if name in visible),
            keywords + tuple(visible[at] for at in positions if 0 <= at < len(visible)),
        )

    def to_positions(
        self, args: tuple[object, ...], kwargs: dict[str, object], wanted: int
    ) -> tuple[tuple[object, ...], dict[str, object]]:
        """Pass keywords and defaults by position, until `wanted` visible arguments are."""
        if len(args) >= self.hidden + wanted:
            return args, kwargs
        kwargs = dict(kwargs)
        for parameter in self._positional[len(args) : self.hidden + wanted]:
            if parameter.name in self.hidden_names:
                break
            if parameter.name in kwargs and parameter.kind == _Parameter.POSITIONAL_OR_KEYWORD:
                args += (kwargs.pop(parameter.name),)
            elif parameter.default is not _Parameter.empty:
                args += (parameter.default,)
            else:
                break
        return args, kwargs


class CallPattern:
    """One way to call a function: this many positional arguments, then these keywords."""

    def __init__(
        self,
        parameters: Parameters,
        count: int,
        keywords: tuple[str, ...],
        static: Selection,
        walks_first: int,
    ) -> None:
        self.count, self.keywords = count, keywords
        self.positional = range(parameters.hidden, count)
        """The roots of the visible positional arguments."""
        self.hidden = [*range(parameters.hidden), *self._named(parameters.hidden_names)]
        self.static = self.roots(static)
        contexts = [
            STATIC if root in self.static else HIDDEN if root in self.hidden else ARGUMENT
            for root in range(count + len(keywords))
        ]
        self.planner = Planner([*parameters.labels(count), *keywords], contexts, walks_first)

    def _named(self, names: Iterable[str]) -> list[int]:
        return [self.count + self.keywords.index(name) for name in names if name in self.keywords]

    def roots(self, selection: Selection) -> frozenset[int]:
        size = len(self.positional)
        by_position = (self.positional[at] for at in selection.positions if -size <= at < size)
        return frozenset([*by_position, *self._named(selection.names)])

    def invoke(self, function: Function, roots: Sequence[object]) -> Any:
        keywords = dict(zip(self.keywords, roots[self.count :], strict=True))
        return function(*roots[: self.count], **keywords)

    def require_hashable_statics(self, roots: Sequence[object]) -> None:
        for root in self.static:
            try:
                hash(roots[root])
            except TypeError:
                raise ArgumentError(
                    f"Non-hashable static arguments are not supported: `{self.planner.names[root]}`"
                    f" is a {type(roots[root]).__name__}. Pass a tuple or a frozen dataclass, "
                    "or do not mark it static."
                ) from None

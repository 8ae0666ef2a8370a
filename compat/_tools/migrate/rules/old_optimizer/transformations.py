"""Prove that an Optax transformation cannot tell how the arrays of its trees are wrapped.

Flax 0.10 shows it each array inside a `VariableState`, and `compat.Optimizer` shows it bare arrays.
Masks, labels and the program's own functions can see that difference.
"""

import ast

from compat._tools.syntax import inference
from compat._tools.syntax.arguments import Arguments
from compat._tools.syntax.sites import SourceSite
from compat._tools.syntax.source import Source

_PLAIN = """adabelief adadelta adafactor adagrad adam adamax adamaxw adamw amsgrad clip
    clip_by_block_rms clip_by_global_norm ema identity lamb lion nadam nadamw novograd radam rmsprop
    scale scale_by_adam scale_by_learning_rate scale_by_rms scale_by_schedule sgd trace yogi
    zero_nans""".split()  # noqa: SIM905
_SAFE_POSITIONS = dict.fromkeys(_PLAIN, 4) | {"add_decayed_weights": 1}
"""How many arguments may be positional before one could be a mask."""
_WRAPPERS = frozenset({"MultiSteps", "apply_if_finite"})


def is_blind(source: Source, constructor: SourceSite) -> bool:
    """Whether that holds for the `tx` of this call of `Optimizer`."""
    given = constructor.arguments.get(1, "tx")
    return given is not None and _is_blind(source, given, frozenset())


def _is_blind(source: Source, node: ast.expr, seen: frozenset[ast.AST]) -> bool:
    call = inference.resolved(source, node)
    if not isinstance(call, ast.Call) or call in seen or _may_look(Arguments.of(call)):
        return False
    function, given, seen = call.func, call.args, seen | {call}
    if isinstance(function, ast.Call) and _name(source, function.func) == "inject_hyperparams":
        function = next(iter(Arguments.of(function).values), function)
    name = _name(source, function)
    if name == "chain":
        return all(_is_blind(source, part, seen) for part in given)
    if name in _WRAPPERS:
        return len(given) in (1, 2) and _is_blind(source, given[0], seen)
    return name in _SAFE_POSITIONS and len(given) <= _SAFE_POSITIONS[name]


def _may_look(arguments: Arguments) -> bool:
    return arguments.has_star or any(name.endswith(("mask", "_fn")) for name in arguments.named)


def _name(source: Source, node: ast.expr) -> str:
    """`X`, if `node` surely is `optax.X`."""
    paths = source.paths(node)
    module, _, name = (min(paths) if len(paths) == 1 else "").rpartition(".")
    return name if module == "optax" else ""

"""Prove that an Optax transformation cannot tell how the arrays of its trees are wrapped.

Flax 0.10 shows it each array inside a `VariableState`, and `compat.Optimizer` shows it bare arrays.
Masks, labels and the program's own functions can see that difference.
"""

import libcst as cst

from compat._tools.syntax import inference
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
    keyword = constructor.keyword("tx")
    given = [keyword.value] if keyword else inference.positional(constructor.arguments)[1:]
    return bool(given) and _is_blind(source, given[0], frozenset())


def _is_blind(source: Source, node: cst.CSTNode, seen: frozenset[cst.CSTNode]) -> bool:
    call = inference.definition(source, node) or node
    if not isinstance(call, cst.Call) or call in seen or any(map(_may_look, call.args)):
        return False
    function, given, seen = call.func, inference.positional(call.args), seen | {call}
    if isinstance(function, cst.Call) and _name(source, function.func) == "inject_hyperparams":
        function = function.args[0].value if function.args else function
    name = _name(source, function)
    if name == "chain":
        return all(_is_blind(source, part, seen) for part in given)
    if name in _WRAPPERS:
        return len(given) in (1, 2) and _is_blind(source, given[0], seen)
    return name in _SAFE_POSITIONS and len(given) <= _SAFE_POSITIONS[name]


def _may_look(argument: cst.Arg) -> bool:
    keyword = argument.keyword.value if argument.keyword else ""
    return bool(argument.star) or keyword.endswith(("mask", "_fn"))


def _name(source: Source, node: cst.CSTNode) -> str:
    """`X`, if `node` surely is `optax.X`."""
    paths = source.paths(node)
    module, _, name = paths.pop().rpartition(".") if len(paths) == 1 else ("", "", "")
    return name if module == "optax" else ""

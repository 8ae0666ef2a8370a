"""Layers keep the caller's `Rngs`, where later Flax releases would fork it or let it go.

Forking takes a key from the stream, so it changes the masks and every weight that is drawn later.
A class is wrapped only where it makes a layer. Elsewhere the program may compare it.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator

from compat._tools.findings.codes import Code, Severity
from compat._tools.findings.report import LayerRecord
from compat._tools.migrate.editing.edits import insertion
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.syntax import inference
from compat._tools.syntax.arguments import Arguments, default_of
from compat._tools.syntax.inference import is_target, last_name
from compat._tools.syntax.positions import Position
from compat._tools.syntax.source import Source, remembered

_CELLS = {"SimpleCell", "GRUCell", "LSTMCell", "OptimizedLSTMCell"}
_LAYERS = {"Dropout", "MultiHeadAttention", *_CELLS, "RNN", "Bidirectional"}
_SHIM = "with_old_rngs"
_TYPE_CHECKS = {"isinstance", "issubclass", "OfType", "set_attributes", "view"}
_MAKE_NO_LAYERS = {"builtins", "compat", "flax", "functools", "jax", "numpy"}


def apply(rewrite: Rewrite) -> None:
    source, is_old = rewrite.source, rewrite.written_for.copies_state
    layers = {node: name for node, name in _layers(source) if not _is_wrapped(source, node)}
    makers = dict(_makers(source, layers))
    evidence = rewrite.evidence
    for record in evidence.own(evidence.report.rng_layers) if evidence else ():
        if is_old and (found := _audited_makers(source, record, makers)):
            makers |= dict.fromkeys(found, record.class_name)
        else:
            position = Position(record.line, (record.column or 1) - 1)
            rewrite.note(position, Code.LAYER_RNGS, _problem(record.class_name))
    if is_old is False:
        return
    for node, name in makers.items():
        if not is_old:
            fix = "if this is for Flax 0.10, migrate with an audit from there or --from-flax"
            rewrite.note(node, Code.LAYER_RNGS, _problem(name), fix)
        elif not _is_wrapped(source, node) and not rewrite.is_ignored(node):
            start, end = source.span(node)
            opening = f"{rewrite.compat_name(_SHIM, node)}("
            rewrite.edits += [insertion(start, opening), insertion(end, ")")]
            rewrite.note(node, Code.LAYER_RNGS, is_mended=True)
    followed = _followed(rewrite)
    for node, name in layers.items():
        if node not in makers:
            _note_other_use(rewrite, node, name, followed)
    if not is_old and not _CELLS.isdisjoint(makers.values()):
        _note_carries(rewrite)
    _note_reseeds(rewrite)


def _problem(name: str) -> str:
    return f"from Flax 0.11, {name} keeps no Rngs, which changes random numbers and state paths"


def _layers(source: Source) -> Iterator[tuple[ast.expr, str]]:
    """The shim leaves other classes alone, so an `nnx` from another file may count as Flax's."""
    for node in source.api_references:
        if (name := source.nnx_name(node)) and name in _LAYERS:
            yield node, name
    for node in source.attributes(*sorted(_LAYERS)):
        if last_name(node.value) == "nnx" and not is_target(node):
            yield node, node.attr


def _is_wrapped(source: Source, node: ast.expr) -> bool:
    call = source.parent(node)
    call = call if isinstance(call, ast.Call) and call.func is not node else node
    return isinstance(call, ast.Call) and source.is_surely(call.func, f"compat.{_SHIM}")


def _makers(source: Source, layers: dict[ast.expr, str]) -> Iterator[tuple[ast.expr, str]]:
    """The expressions through which the source makes such a layer, each with the layer's name."""
    if not layers:
        return

    def name_of(node: ast.expr) -> str | None:
        value = inference.definition(source, node)
        if isinstance(value, ast.arg):
            signature = source.parent(value)
            value = default_of(signature, value) if isinstance(signature, ast.arguments) else None
        return layers.get(node) or (layers.get(value) if isinstance(value, ast.expr) else None)

    for call in source.nodes(ast.Call):
        if (bound := inference.bound_by_partial(source, call)) and (name := name_of(bound)):
            yield bound, name
        elif (name := name_of(call.func)) and _may_keep_rngs(name, Arguments.of(call)):
            yield call.func, name
    derived = set()
    for cls in source.nodes(ast.ClassDef):
        for base in cls.bases:
            # A decorator may be `dataclass`, which needs the fields that `Dropout` no longer has.
            if (name := name_of(base)) and not (cls.decorator_list and name == "Dropout"):
                derived.add((cls, name))
                yield base, name
    for node, name in layers.items():
        is_super = (source.enclosing(node, ast.ClassDef), name) in derived
        if is_super and isinstance(source.parent(node), ast.Attribute):
            yield node, name  # `nnx.Dropout.__init__(self, ...)`


def _may_keep_rngs(name: str, arguments: Arguments) -> bool:
    if arguments.has_star:
        return True
    if name == "Dropout":
        return arguments.get(1, "rngs") is not None
    if name == "MultiHeadAttention":
        rate = arguments.named.get("dropout_rate", ast.Constant(0))
        return not (isinstance(rate, ast.Constant) and rate.value == 0)
    return True


@remembered
def _calls_by_place(source: Source) -> dict[tuple[int, int | None], list[ast.Call]]:
    """By the line and column of a record. One without a column is about a whole line."""
    found = defaultdict(list)
    for call in source.nodes(ast.Call):
        line, offset = source.name_position(call.func)
        for key in {(line, offset + 1), (line, None), (call.lineno, None)}:
            found[key].append(call)
    return found


def _audited_makers(
    source: Source, record: LayerRecord, makers: dict[ast.expr, str]
) -> list[ast.expr]:
    """What may have been called where the audit saw a layer made, as in `cells[kind](...)`.

    The audit names only the line of such a call. Wrapping another call there does no harm.
    """
    if record.class_name not in _LAYERS:  # a library made it
        return []
    known: list[ast.expr] = []
    unknown: list[ast.Call] = []
    for call in _calls_by_place(source).get((record.line, record.column), ()):
        value = inference.resolved(source, call.func)
        maker = inference.bound_by_partial(source, value) or call.func
        packages = {path.partition(".")[0] for path in source.paths(call.func)}
        if makers.get(maker) == record.class_name:
            known.append(maker)
        elif not (packages & _MAKE_NO_LAYERS or isinstance(value, ast.ClassDef | ast.FunctionDef)):
            unknown.append(call)
    return known + [c.func for c in unknown if not known or "rngs" in Arguments.of(c).named]


def _note_other_use(rewrite: Rewrite, node: ast.expr, name: str, followed: set[str]) -> None:
    source = rewrite.source
    use = source.parent(node)
    listed = (
        use if isinstance(use, ast.Tuple | ast.List | ast.Set) else node
    )  # `isinstance(x, (A, B))`
    around = source.parent(listed)
    around = source.parent(around) if isinstance(around, ast.keyword) else around
    if comparison := source.enclosing(node, ast.Compare):
        if rewrite.written_for.copies_state and _compares_a_type(source, comparison):
            problem = f"compat.{_SHIM} makes a subclass, whose type is not {name}"
            rewrite.note(node, Code.LAYER_RNGS, problem, "use isinstance")
    elif isinstance(around, ast.ClassDef):
        fix = f"derive from compat.{_SHIM}(nnx.{name}), and call its __init__ from your own"
        rewrite.note(node, Code.LAYER_RNGS, _problem(f"a subclass of {name}"), fix)
    elif isinstance(around, ast.Call) and last_name(around.func) in _TYPE_CHECKS:
        return
    elif _is_handed_on(source, node) and name not in followed:
        fix = f"where this class is called, call compat.{_SHIM}(the_class)"
        rewrite.note(node, Code.LAYER_RNGS, _problem(name), fix)


def _compares_a_type(source: Source, comparison: ast.Compare) -> bool:
    return any(
        last_name(side) == "__class__"
        or (isinstance(side, ast.Call) and source.is_surely(side.func, "builtins.type"))
        for side in (comparison.left, *comparison.comparators)
    )


def _is_handed_on(source: Source, node: ast.expr) -> bool:
    match source.parent(node):
        case ast.Attribute(attr=attribute):
            return attribute == "__init__"
        case ast.AnnAssign(value=value):
            return value is node
        case ast.Dict():
            return True
    return inference.is_handed_on(source, node)


def _followed(rewrite: Rewrite) -> set[str]:
    """The layers that the audit saw made under another name: such a record has no column."""
    records = rewrite.evidence.report.rng_layers if rewrite.evidence else []
    names = {record.class_name for record in records if record.column is None}
    return names | _CELLS if names & _CELLS else names


def _note_carries(rewrite: Rewrite) -> None:
    for call in inference.calls_named(rewrite.source, "initialize_carry"):
        if len(Arguments.of(call).values) == 1:
            problem = "from Flax 0.11 a cell keeps no Rngs, so initialize_carry raises without one"
            fix = "pass rngs=, or migrate with an audit or --from-flax"
            rewrite.note(call.func, Code.LAYER_RNGS, problem, fix, severity=Severity.WILL_FAIL)


def _note_reseeds(rewrite: Rewrite) -> None:
    for site in rewrite.sites:
        if site.name == "reseed" and rewrite.is_moved(site):
            problem = "reseed now draws a key from the seed, where Flax 0.10 took the seed itself"
            fix = "accept the new random numbers, or pass policy=lambda *_: jax.random.key(SEED)"
            rewrite.note(site.node, Code.LAYER_RNGS, problem, fix)

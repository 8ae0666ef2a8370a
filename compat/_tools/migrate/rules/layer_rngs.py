"""Layers keep the caller's `Rngs`, where later Flax releases would fork it or let it go.

Forking takes a key from the stream, so it changes the masks and every weight that is drawn later.
A class is wrapped only where it makes a layer. Elsewhere the program may compare it.
"""

from collections.abc import Iterator

import libcst as cst

from compat._tools.findings.codes import Code, Severity
from compat._tools.findings.report import LayerRecord
from compat._tools.migrate.editing.edits import insertion
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.syntax import inference
from compat._tools.syntax.sites import references
from compat._tools.syntax.source import Position, Source

_CELLS = {"SimpleCell", "GRUCell", "LSTMCell", "OptimizedLSTMCell"}
_LAYERS = {"Dropout", "MultiHeadAttention", *_CELLS, "RNN", "Bidirectional"}
_SHIM = "with_old_rngs"
_HANDING_ON = (
    cst.Arg | cst.Assign | cst.DictElement | cst.Element | cst.IfExp | cst.Param | cst.Return
)
_TYPE_CHECKS = {"isinstance", "issubclass", "OfType", "set_attributes", "view"}
_MAKE_NO_LAYERS = {"builtins", "compat", "flax", "functools", "jax", "numpy"}


def apply(rewrite: Rewrite) -> None:
    source, is_old = rewrite.source, rewrite.written_for.copies_state
    is_named = any(name.value in _LAYERS for name in source.nodes(cst.Name))
    layers: dict[cst.CSTNode, str] = {
        node: name
        for node in (references(source) if is_named else ())
        if (name := _layer_name(source, node))
    }
    makers = dict(_makers(source, layers))
    for record in _records(rewrite):
        if is_old and (found := _audited_makers(source, record, makers)):
            makers |= dict.fromkeys(found, record.class_name)
        else:
            position = Position(record.line, (record.column or 1) - 1)
            rewrite.note_at(position, Code.LAYER_RNGS, _problem(record.class_name))
    if is_old is False:
        return
    for node, name in makers.items():
        if not is_old:
            fix = "if this is for Flax 0.10, migrate with an audit from there or --from-flax"
            rewrite.note(node, Code.LAYER_RNGS, _problem(name), fix)
        elif not _is_wrapped(source, node) and not rewrite.is_ignored(node):
            start, end = source.span(node)
            opening = f"{rewrite.imports.spell('compat', node)}.{_SHIM}("
            rewrite.edits += [insertion(start, opening), insertion(end, ")")]
    for node, name in layers.items():
        if node not in makers:
            _note_other_use(rewrite, node, name)
    if not is_old and not _CELLS.isdisjoint(makers.values()):
        _note_carries(rewrite)
    _note_reseeds(rewrite)


def _problem(name: str) -> str:
    return f"from Flax 0.11, {name} keeps no Rngs, which changes random numbers and state paths"


def _records(rewrite: Rewrite) -> list[LayerRecord]:
    evidence = rewrite.evidence
    return [r for r in evidence.report.rng_layers if r.file == evidence.file] if evidence else []


def _layer_name(source: Source, node: cst.CSTNode) -> str | None:
    """The shim leaves other classes alone, so an `nnx` from another file may count as Flax's."""
    is_in_nnx = isinstance(node, cst.Attribute) and inference.last_name(node.value) == "nnx"
    name = inference.last_name(node) if is_in_nnx else source.nnx_name(node)
    return name if name in _LAYERS and not _is_wrapped(source, node) else None


def _is_shim(source: Source, node: cst.CSTNode) -> bool:
    return isinstance(node, cst.Call) and source.paths(node.func) == {f"compat.{_SHIM}"}


def _is_wrapped(source: Source, node: cst.CSTNode) -> bool:
    parent = source.parent(node)
    return _is_shim(source, source.parent(parent) if isinstance(parent, cst.Arg) else node)


def _bound_by_partial(source: Source, node: cst.CSTNode) -> cst.CSTNode | None:
    """`f`, if `node` is `functools.partial(f, ...)`."""
    if isinstance(node, cst.Call) and source.paths(node.func) == {"functools.partial"}:
        return next(iter(inference.positional(node.args)), None)
    return None


def _keywords(call: cst.Call) -> dict[str, cst.BaseExpression]:
    return {argument.keyword.value: argument.value for argument in call.args if argument.keyword}


def _makers(source: Source, layers: dict[cst.CSTNode, str]) -> Iterator[tuple[cst.CSTNode, str]]:
    """The expressions through which the source makes such a layer, each with the layer's name."""
    if not layers:
        return

    def name_of(node: cst.CSTNode) -> str | None:
        value = inference.definition(source, node)
        if isinstance(value, cst.Param):
            value = value.default
        return layers.get(node) or layers.get(value or node)

    for call in source.nodes(cst.Call):
        if (bound := _bound_by_partial(source, call)) and (name := name_of(bound)):
            yield bound, name
        elif (name := name_of(call.func)) and _may_keep_rngs(name, call):
            yield call.func, name
    for cls in source.nodes(cst.ClassDef):
        # A decorator may be `dataclass`, which needs the fields that `Dropout` no longer has.
        bases: dict[cst.CSTNode, str] = {
            base.value: name
            for base in cls.bases
            if (name := name_of(base.value)) and not (cls.decorators and name == "Dropout")
        }
        yield from bases.items()
        for node, name in layers.items() if bases else ():
            is_super = name in bases.values() and isinstance(source.parent(node), cst.Attribute)
            if is_super and source.enclosing(node, cst.ClassDef) is cls:
                yield node, name  # `nnx.Dropout.__init__(self, ...)`


def _may_keep_rngs(name: str, call: cst.Call) -> bool:
    if any(argument.star for argument in call.args):
        return True
    given = _keywords(call)
    if name == "Dropout":
        return "rngs" in given or len(inference.positional(call.args)) > 1
    if name == "MultiHeadAttention":
        rate = given.get("dropout_rate", cst.Integer("0"))
        return not isinstance(rate, cst.Integer | cst.Float) or rate.evaluated_value > 0
    return True


def _audited_makers(
    source: Source, record: LayerRecord, makers: dict[cst.CSTNode, str]
) -> list[cst.CSTNode]:
    """What may have been called where the audit saw a layer made, as in `cells[kind](...)`.

    The audit names only the line of such a call. Wrapping another call there does no harm.
    """
    if record.class_name not in _LAYERS:  # a library made it
        return []
    known: list[cst.CSTNode] = []
    unknown: list[cst.Call] = []
    for call in source.nodes(cst.Call):
        starts_here = record.column is None and source.span(call).start.line == record.line
        if not (starts_here or record.covers(record.file, *source.name_position(call.func))):
            continue
        value = inference.definition(source, call.func) or call.func
        maker = _bound_by_partial(source, value) or call.func
        packages = {path.partition(".")[0] for path in source.paths(call.func)}
        if makers.get(maker) == record.class_name:
            known.append(maker)
        elif not (packages & _MAKE_NO_LAYERS or isinstance(value, cst.ClassDef | cst.FunctionDef)):
            unknown.append(call)
    return known + [call.func for call in unknown if not known or "rngs" in _keywords(call)]


def _note_other_use(rewrite: Rewrite, node: cst.CSTNode, name: str) -> None:
    source = rewrite.source
    use = source.parent(node)
    around = source.parent(use)
    if isinstance(use, cst.Element):  # as in `isinstance(x, (A, B))`
        around = source.parent(source.parent(around))
    if comparison := source.enclosing(node, cst.Comparison):
        if rewrite.written_for.copies_state and _compares_a_type(source, comparison):
            problem = f"compat.{_SHIM} makes a subclass, whose type is not {name}"
            rewrite.note(node, Code.LAYER_RNGS, problem, "use isinstance")
    elif isinstance(around, cst.ClassDef):
        fix = f"derive from compat.{_SHIM}(nnx.{name}), and call its __init__ from your own"
        rewrite.note(node, Code.LAYER_RNGS, _problem(f"a subclass of {name}"), fix)
    elif isinstance(around, cst.Call) and inference.last_name(around.func) in _TYPE_CHECKS:
        return
    elif _is_handed_on(node, use) and not _was_followed(rewrite, name):
        fix = f"where this class is called, call compat.{_SHIM}(the_class)"
        rewrite.note(node, Code.LAYER_RNGS, _problem(name), fix)


def _compares_a_type(source: Source, comparison: cst.Comparison) -> bool:
    return any(
        inference.last_name(side) == "__class__"
        or (isinstance(side, cst.Call) and source.paths(side.func) == {"builtins.type"})
        for side in (comparison.left, *(target.comparator for target in comparison.comparisons))
    )


def _is_handed_on(node: cst.CSTNode, use: cst.CSTNode) -> bool:
    if isinstance(use, cst.Attribute):
        return use.attr.value == "__init__"
    return use.value is node if isinstance(use, cst.AnnAssign) else isinstance(use, _HANDING_ON)


def _was_followed(rewrite: Rewrite, name: str) -> bool:
    """Whether the audit saw such a layer made under another name: that record has no column."""
    records = rewrite.evidence.report.rng_layers if rewrite.evidence else []
    alike = _CELLS if name in _CELLS else {name}
    return any(record.column is None and record.class_name in alike for record in records)


def _note_carries(rewrite: Rewrite) -> None:
    for call in rewrite.source.nodes(cst.Call):
        if inference.last_name(call.func) == "initialize_carry" and len(call.args) == 1:
            problem = "from Flax 0.11 a cell keeps no Rngs, so initialize_carry raises without one"
            fix = "pass rngs=, or migrate with an audit or --from-flax"
            rewrite.note(call.func, Code.LAYER_RNGS, problem, fix, severity=Severity.WILL_FAIL)


def _note_reseeds(rewrite: Rewrite) -> None:
    for site in rewrite.sites:
        if site.name == "reseed" and rewrite.is_moved(site):
            problem = "reseed now draws a key from the seed, where Flax 0.10 took the seed itself"
            fix = "accept the new random numbers, or pass policy=lambda *_: jax.random.key(SEED)"
            rewrite.note(site.node, Code.LAYER_RNGS, problem, fix)

"""Each write has one outcome in each mode: what eager Python does, or an error and no change."""

import collections
import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safety.crossings import (
    CROSSINGS,
    GRAPH,
    LOOPS,
    NARROW,
    ONE,
    PER_DEVICE,
    across,
    agrees_with_eager,
    call,
    error_for_an_edit,
)
from support import (
    Box,
    Gain,
    Meter,
    Tally,
    Tied,
    close,
    contents,
    data,
    get,
    put,
    refused,
)

import compat

pytestmark = pytest.mark.filterwarnings("ignore:Using 'Module.sow")


def bump(variable):
    put(variable, get(variable) + 1)


def tally():
    return Tally(jnp.array(0))


@across(on_every_row=True)
def test_values_arrays_containers_and_rngs_are_kept(wrap):
    def make():
        parts = {"bare": jnp.array(1), "items": data([tally()]), "table": data({"k": tally()})}
        return Box(meter=Meter(), rngs=nnx.Rngs(0), **parts)

    def f(m, x):
        m.bare = m.bare + 1
        bump(m.items[0])
        bump(m.table["k"])
        bump(m.rngs.default.count)
        return m.meter(x)

    agrees_with_eager(wrap, f, make, calls=2)


@across()
def test_variables_in_plain_arguments_are_kept(wrap):
    def f(parts, x):
        bump(parts["items"][0])
        bump(parts["single"])
        return x

    agrees_with_eager(wrap, f, lambda: {"items": [tally()], "single": tally()})


def append(parts, x):
    parts.append(tally())
    return x


@across(without=LOOPS, modes=["legacy"])
@pytest.mark.filterwarnings("ignore::compat.ContainerWarning")
def test_legacy_mode_keeps_a_change_to_a_plain_argument(wrap):
    agrees_with_eager(wrap, append, lambda: [tally()])


@across(without=LOOPS, modes=NARROW)
def test_other_modes_refuse_a_change_to_a_plain_argument(wrap):
    parts = [tally()]
    with refused(parts, error=compat.StructureError, match=r"\[1\]` was added"):
        wrap(append)(parts, ONE)


@across("scan")
@pytest.mark.filterwarnings("ignore::compat.ContainerWarning")
def test_scan_refuses_a_change_to_a_broadcast_plain_argument(wrap, mode):
    parts = [tally()]
    with refused(parts, error=error_for_an_edit(mode), match=r"parts\[1\]` was added"):
        wrap(append)(parts, ONE)


@across("scan_carry", "fori_loop", "while_loop")
def test_loops_refuse_a_carry_that_grows(wrap):
    parts = [tally()]
    with refused(parts, error=compat.ControlFlowError, match="Carry references"):
        wrap(append)(parts, ONE)


def tag(m, x):
    compat.set_metadata(m.w, note="seen")
    return m(x)


@across(without=LOOPS)
def test_metadata_is_kept(wrap):
    agrees_with_eager(wrap, tag, Meter, calls=2)


def detach(m):
    bump(m.old)
    del m.old


def swap(m):
    m.old, m.other = m.other, m.old


EDITS = {
    "add": (lambda m: setattr(m, "new", tally()), "new"),
    "replace": (lambda m: setattr(m, "old", nnx.Cache(jnp.array(7))), "old"),
    "detach": (detach, "old"),
    "swap": (swap, "old"),
    "static": (lambda m: setattr(m, "steps", m.steps + 1), "steps"),
    "append": (lambda m: m.sizes.append(2), "sizes"),
    "eval": (lambda m: m.eval(), "deterministic"),
    "sow": (lambda m: m.sow(nnx.Intermediate, "seen", get(m.other)), "seen"),
}


def editable():
    return Box(old=tally(), other=Tally(jnp.array(5)), steps=0, sizes=[1], drop=nnx.Dropout(0.5))


def editing(name):
    def f(m, x):
        bump(m.other)
        EDITS[name][0](m)
        return x

    return f


@across(without=(*LOOPS, "switch"), modes=["legacy"])
@pytest.mark.parametrize("edit", EDITS)
def test_legacy_mode_keeps_structure_changes(wrap, edit):
    agrees_with_eager(wrap, editing(edit), editable)


@across(modes=NARROW)
def test_other_modes_refuse_structure_changes_by_name(wrap):
    for edit, (_, name) in EDITS.items():
        model = editable()
        with refused(model, error=compat.StructureError, match=name):
            wrap(editing(edit))(model, ONE)


@across(*LOOPS)
@pytest.mark.parametrize("edit", EDITS)
def test_loops_refuse_structure_changes_by_name(wrap, mode, edit):
    model = editable()
    with refused(model, error=error_for_an_edit(mode), match=EDITS[edit][1]):
        wrap(editing(edit))(model, ONE)


@across(modes=NARROW)
def test_change_that_does_not_outlast_the_call_is_allowed(wrap):
    def f(m, x):
        m.scratch = Tally(x)
        y = m(get(m.scratch))
        del m.scratch
        return y

    agrees_with_eager(wrap, f, Meter)


@across(without=LOOPS, modes=["legacy"])
def test_detached_variable_has_its_last_value(wrap):
    model = editable()
    old = model.old
    wrap(editing("detach"))(model, ONE)
    assert get(old) == 1 and "old" not in vars(model)


@across(modes=GRAPH)
def test_shared_variable_is_one_variable(wrap):
    def f(m, x):
        bump(m.a.w)
        bump(m.b.w)
        return m(x)

    agrees_with_eager(wrap, f, Tied)


@across(modes=["tree"])
def test_tree_mode_reports_every_path_of_a_shared_variable(wrap):
    model = Tied()
    with refused(model, error=compat.AliasError, match=r"(?s)\.a\.w.*\.b\.w"):
        wrap(call)(model, ONE)


class Opaque:
    value = None


LEAKS = {
    "list": lambda m, x: m.sizes.append(x),
    "object": lambda m, x: setattr(m.opaque, "value", x),
    "metadata": lambda m, x: compat.set_metadata(m.w, note=x),
    "closure": lambda m, x: setattr(m, "later", lambda: x),
}


@across("jit", "grad", "scan", "cond", *PER_DEVICE)
@pytest.mark.parametrize("leak", LEAKS)
def test_no_tracer_is_left_behind(wrap, mode, leak):
    model = Box(w=tally(), sizes=[1], opaque=Opaque())

    def f(m, x):
        LEAKS[leak](m, x)
        return x

    is_legacy_edit = leak == "list" and mode == "legacy"
    if is_legacy_edit and wrap is not CROSSINGS["scan"]:
        wrap(f)(model, ONE)
        close(model.sizes, [1, ONE])
    else:
        error = compat.ControlFlowError if is_legacy_edit else compat.StructureError
        with refused(model, error=error):
            wrap(f)(model, ONE)
        assert model.sizes == [1]
    note = model.w.get_metadata().get("note")
    found = [*model.sizes, model.opaque.value, note, vars(model).get("later", int)()]
    assert not any(isinstance(value, jax.core.Tracer) for value in found)


def test_only_legacy_mode_keeps_init_cache(mode):
    def make():
        zeros = nnx.initializers.zeros
        return nnx.MultiHeadAttention(1, 2, decode=True, kernel_init=zeros, rngs=nnx.Rngs(0))

    model, twin, start = make(), make(), compat.jit(lambda m: m.init_cache((1, 2, 2)))
    if mode == "legacy":
        start(model)
        twin.init_cache((1, 2, 2))
        for name in ("cached_key", "cached_value", "cache_index"):
            assert contents(getattr(model, name)) == contents(getattr(twin, name))
    else:
        with refused(model, error=compat.StructureError, match="cache"):
            start(model)


def test_broadcast_dropout_draws_a_new_mask_at_each_step(mode):
    model, twin = (nnx.Dropout(0.5, rngs=nnx.Rngs(0)) for _ in range(2))
    rows = np.ones((3, 16), np.float32)
    masks = compat.scan(call, in_axes=(None, 0), out_axes=0)(model, rows)
    close(masks, np.stack([twin(row) for row in rows]))
    assert contents(model) == contents(twin)


def test_write_in_a_while_predicate_is_refused(mode):
    model = Meter()
    with refused(model, error=compat.ControlFlowError, match="calls"):
        compat.while_loop(lambda c: c[0](c[1]) < 9, lambda c: (c[0], c[1] + 1), (model, ONE))


CARRIES = {
    "swap": lambda a, b: (b, a),
    "repeat": lambda a, b: (a, a),
    "fresh": lambda a, b: (Gain(get(a.w) + 1), b),
}


@pytest.mark.parametrize("name", CARRIES)
def test_reshuffled_loop_carry_is_refused(name, mode):
    def step(_, pair):
        bump(pair[0].w)
        return CARRIES[name](*pair)

    pair = Gain(1.0), Gain(5.0)
    with refused(pair, error=compat.ControlFlowError, match="Carry references"):
        compat.fori_loop(0, 3, step, pair)


@dataclasses.dataclass
class Settings:
    k: int = 0


STATIC_WRITES = {
    "set": (lambda: {0}, lambda held: held.add(len(held))),
    "deque": (collections.deque, lambda held: held.append(1)),
    "dataclass": (Settings, lambda held: setattr(held, "k", held.k + 1)),
    "namespace": (lambda: types.SimpleNamespace(k=0), lambda held: setattr(held, "k", held.k + 1)),
    "order": (lambda: {"a": 1, "b": 2}, lambda d: d.update({(k := next(iter(d))): d.pop(k)})),
}


@pytest.mark.parametrize("name", STATIC_WRITES)
def test_only_legacy_mode_keeps_a_write_inside_a_static_value(name, mode):
    make, write = STATIC_WRITES[name]
    held, twin, f = make(), make(), compat.jit(lambda m: write(m.held))
    for _ in range(3):
        if mode == "legacy":
            f(Box(held=held))
            write(twin)
        else:
            with pytest.raises(compat.StructureError, match="held"):
                f(Box(held=held))
        assert repr(held) == repr(twin)

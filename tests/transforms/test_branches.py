import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safety.crossings import error_for_an_edit
from support import Box, Gain, Meter, Tally, X, close, contents, get, put, refused

import compat


def count(m, x):
    return m(x)


def reset(m, x):
    put(m.w, get(m.w) * 0)
    return -x


def read(m, x):
    return x + get(m.w)


@pytest.mark.parametrize("flag", [True, False])
def test_only_the_taken_branch_writes(mode, flag):
    model, twin = Meter(), Meter()
    close(compat.cond(flag, count, reset, model, X), (count if flag else reset)(twin, X))
    assert contents(model) == contents(twin)


def test_switch_clamps_its_index_and_traces_each_branch_once(mode):
    traces = []
    branches = [lambda m, x, f=f: traces.append(f) or f(m, x) for f in (count, read, reset)]
    for index in range(-1, 4):
        model, twin = Meter(), Meter()
        chosen = (count, read, reset)[min(max(index, 0), 2)]
        close(compat.switch(index, branches, model, X), chosen(twin, X))
        assert contents(model) == contents(twin)
        assert [traces.pop() for _ in branches] and not traces


def test_batched_predicate(mode):
    models = compat.vmap(Meter)(X)
    compat.vmap(lambda m, flag: compat.cond(flag, count, reset, m, 1.0))(models, X > 0)
    close(get(models.calls), X > 0)
    close(get(models.w), np.where(X > 0, X, 0))


def test_each_branch_may_be_its_own_module(mode):
    first, second = Meter(2.0), Meter(3.0)
    close(compat.cond(False, first, second, X), 3 * X)
    close(compat.cond(True, first, first.__call__, X), 2 * X)
    assert (get(first.calls), get(second.calls)) == (1, 1)


def test_branches_build_modules_without_operands(mode):
    close(get(compat.cond(False, lambda: Gain(1.0), lambda: Gain(5.0)).w), 5.0)


def test_structure_change_made_by_every_branch_is_kept():
    def add(value):
        return lambda m: setattr(m, "new", Tally(jnp.asarray(value)))

    model = Box()
    compat.cond(False, add(1.0), add(2.0), model)
    close(get(model.new), 2.0)


@pytest.mark.parametrize(
    ("other", "match"),
    [
        (lambda m: setattr(m, "new", nnx.Param(X)), "new"),
        (lambda m: setattr(m, "label", "b"), "label"),
        (lambda m: put(m.w, X), r"m\.w"),
        (lambda m: put(m.calls, jnp.float32(0.5)), r"m\.calls"),
        (lambda m: (X, X), "result|return"),
    ],
    ids=["attribute", "static", "shape", "dtype", "result"],
)
def test_branches_that_disagree_are_refused(mode, other, match):
    model = Meter()
    model.label, model.calls = "a", Tally(jnp.int32(0))
    is_edit = match in ("new", "label")
    error = error_for_an_edit(mode) if is_edit else compat.ControlFlowError
    with refused(model, error=error, match=match):
        compat.cond(True, lambda m: None, other, model)


def test_branches_that_return_different_inputs_are_refused(mode):
    first, second = Gain(1.0), Gain(2.0)
    error = compat.ControlFlowError if mode == "legacy" else compat.AliasError
    with refused(first, second, error=error):
        compat.cond(False, lambda a, b: a, lambda a, b: b, first, second)


def test_gradient_flows_through_the_taken_branch(mode):
    f = compat.grad(lambda m, flag: compat.cond(flag, count, read, m, 3.0), wrt=nnx.Param)
    close([get(f(Meter(), flag)["w"]) for flag in (True, False)], [3.0, 1.0])


def test_disable_jit_runs_one_branch(mode):
    model = Meter()
    with jax.disable_jit():
        close(compat.cond(True, count, reset, model, X), 2 * X)
    assert (get(model.calls), get(model.w)) == (1, 2.0)


def test_results_that_differ_in_a_static_value_are_named(mode):
    with pytest.raises(compat.ControlFlowError, match=r"\.depth"):
        compat.cond(True, lambda: Box(depth=1), lambda: Box(depth=1.0))

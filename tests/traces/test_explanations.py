"""Each new trace has a reason in the user's names."""

import argparse
import warnings

import cloudpickle
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from safety.crossings import KEPT, ONE, across
from support import Box, Gain, X, get, put

import compat


def model():
    parts = {"a": Gain(), "b": Gain(), "dropout": nnx.Dropout(0.5), "shape": (1, 2)}
    return Box(**parts, config=argparse.Namespace(rate=0.1), act=jnp.sin, head=None)


def step(model, x):
    return x


@pytest.fixture
def reasons(caplog):
    def of(function, *args):
        caplog.clear()
        with jax.explain_cache_misses(True):
            function(*args)
        return [record.getMessage() for record in caplog.records if record.name == "compat"]

    return of


EDITS = {
    "model.dropout.deterministic False -> True": lambda m: m.dropout.eval(),
    "model.config.rate 0.1 -> 0.2": lambda m: setattr(m.config, "rate", 0.2),
    "model.shape (1, 2) -> (1, 3)": lambda m: setattr(m, "shape", (1, 3)),
    "model.act sin -> cos": lambda m: setattr(m, "act", jnp.cos),
    "model.a.w: weak f32[] -> f32[3]": lambda m: put(m.a.w, X),
    "model.extra was added": lambda m: setattr(m, "extra", 1),
    "model.b was removed": lambda m: delattr(m, "b"),
    "model.a: a Gain -> a Box": lambda m: setattr(m, "a", Box()),
    "model.a.w.note was added": lambda m: compat.set_metadata(m.a.w, note=1),
    "model.b is now the same object as model.a": lambda m: setattr(m, "b", m.a),
}


@pytest.mark.parametrize("reason", EDITS)
def test_the_log_names_what_changed(reasons, reason):
    f, m = compat.jit(step), model()
    assert reasons(f, m, X) == ["step: first trace"]
    assert reasons(f, m, X) == []
    EDITS[reason](m)
    assert reasons(f, m, X) == [f"step: {reason}"]


def test_the_reason_is_against_the_closest_trace(reasons):
    f, training, evaluating = compat.jit(step), model(), model()
    evaluating.eval()
    f(training, jnp.ones(8)), f(evaluating, jnp.ones(8))
    assert reasons(f, training, jnp.ones(16)) == ["step: x: f32[8] -> f32[16]"]
    with compat.set_graph_mode(False):
        assert reasons(f, training, jnp.ones(16)) == ["step: mode legacy -> tree"]


@pytest.mark.filterwarnings("ignore::compat.CaptureWarning")
@across(*KEPT)
def test_a_captured_change_is_named(wrap, reasons):
    teacher = Gain()
    f = wrap(lambda m, x: teacher(x))
    f(Box(), ONE)
    put(teacher.w, get(teacher.w) + 1)
    (reason,) = reasons(f, Box(), ONE)
    assert reason.endswith(": captured teacher.w changed")


def test_nothing_is_logged_without_the_flag(caplog):
    compat.jit(step)(model(), X)
    assert not caplog.records


def test_an_attribute_that_keeps_changing_warns_once():
    f, m = compat.jit(step), model()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rate in range(12):
            m.dropout.rate = rate / 100
            f(m, X)
    (warning,) = caught
    assert warning.category is compat.RetraceWarning and warning.filename == __file__
    assert "model.dropout.rate 0.04 -> 0.05" in str(warning.message)
    assert "nnx.Variable" in str(warning.message)


def test_switching_back_and_forth_and_new_shapes_do_not_warn():
    f, m = compat.jit(step), model()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for size in range(8):
            for switch in (m.train, m.eval):
                switch()
                assert f(m, jnp.ones(size)).shape == (size,)


@pytest.mark.parametrize("options", [{}, {"donate_argnums": 0}])
def test_max_traces_raises_before_the_next_trace(options):
    runs, m = [], model()
    f = compat.jit(lambda m, x: runs.append(1) or put(m.a.w, x.sum()), max_traces=2, **options)
    put(m.a.w, X.sum())
    f(m, X), f(m, X[:2]), f(m, X)
    with pytest.raises(compat.TraceLimitError, match=r"max_traces=2.*x: f32\[2\] -> f32\[1\]"):
        f(m, X[:1])
    assert (len(runs), get(m.a.w)) == (2, X.sum())
    f(m, X[:2])
    f.clear_cache()
    f(m, X[:1])
    assert get(m.a.w) == X[0]


def test_max_traces_survives_pickling_and_ignores_failed_traces():
    f = cloudpickle.loads(cloudpickle.dumps(compat.jit(lambda x: x[2:].reshape(1), max_traces=1)))
    with pytest.raises(TypeError):
        f(X[:1])
    f(X)
    with pytest.raises(compat.TraceLimitError):
        f(X.astype(int))


@pytest.mark.parametrize("limit", [0, -1, 1.5, True, "2"])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(compat.ArgumentError, match="max_traces"):
        compat.jit(step, max_traces=limit)


@across("jit", "remat", "scan", "cond", "switch")
def test_jaxs_errors_name_the_users_file(wrap):
    def branching(m, x):
        return x if x > 0 else -x

    with pytest.raises(jax.errors.ConcretizationTypeError) as caught:
        wrap(branching)(Gain(), ONE)
    assert "boundary.py" not in str(caught.value)
    named = f"function branching at {__file__}:{branching.__code__.co_firstlineno}"
    assert named in str(caught.value)


def test_a_refused_call_leaves_the_last_trace_usable():
    held = Box(k=1.0)
    f = compat.jit(lambda x: x * held.k, max_traces=1)
    f(ONE)
    held.k = 2.0
    with pytest.raises(compat.TraceLimitError, match=r"captured held\.k changed"):
        f(ONE)
    held.k = 1.0
    assert f(ONE) == ONE

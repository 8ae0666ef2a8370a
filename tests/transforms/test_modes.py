"""The two switches, the keywords, and what each mode allows."""

import asyncio
import contextvars
from concurrent.futures import ThreadPoolExecutor

import pytest
from flax import nnx
from support import MODES, Box, Gain, Meter, Tied, close, get, refused, using

import compat

SWITCHES = {"COMPAT_GRAPH_MODE": "set_graph_mode", "COMPAT_GRAPH_UPDATES": "set_graph_updates"}


@pytest.fixture(params=SWITCHES)
def variable(request, monkeypatch):
    monkeypatch.delenv(request.param, raising=False)
    return request.param


@pytest.fixture
def switch(variable):
    return getattr(compat, SWITCHES[variable])


def test_default_is_true(switch):
    assert switch.current_value() is True


def test_statement(switch):
    def run():
        switch(False)
        return switch.current_value()

    assert contextvars.copy_context().run(run) is False
    assert switch.current_value() is True


def test_blocks_nest_and_restore_after_an_exception(switch):
    with switch(False):
        with pytest.raises(KeyError), switch(True):
            assert switch.current_value() is True
            raise KeyError
        assert switch.current_value() is False
    assert switch.current_value() is True


def test_decorator_acts_only_during_the_call(switch):
    @switch(False)
    def read(depth):
        return read(depth - 1) if depth else switch.current_value()

    assert switch.current_value() is True
    assert read(2) is False
    assert switch.current_value() is True


def test_concurrent_coroutines_keep_their_own_value(switch):
    async def read():
        await asyncio.sleep(0)
        return switch.current_value()

    async def main():
        return await asyncio.gather(switch(False)(read)(), read())

    assert asyncio.run(main()) == [False, True]


def test_context_beats_environment_and_a_new_thread_starts_from_it(switch, variable, monkeypatch):
    monkeypatch.setenv(variable, "false")
    assert switch.current_value() is False
    with switch(True), ThreadPoolExecutor(1) as pool:
        assert switch.current_value() is True
        assert pool.submit(switch.current_value).result() is False


def test_bad_values_are_refused(switch, variable, monkeypatch):
    with pytest.raises(compat.ArgumentError, match="True or False"):
        switch("false")
    monkeypatch.setenv(variable, "maybe")
    with pytest.raises(compat.ArgumentError, match=variable):
        compat.jit(lambda: 0)()


def test_environment_reaches_a_function_that_has_run(monkeypatch):
    f, model = compat.jit(lambda m: m(1.0)), Tied()
    f(model)
    monkeypatch.setenv("COMPAT_GRAPH_MODE", "false")
    with refused(model, error=compat.AliasError):
        f(model)


def test_keyword_beats_context(mode):
    close(compat.jit(lambda m: m(1.0), graph=True)(Tied()), 9.0)
    for updates in (True, False):
        with pytest.raises(compat.AliasError):
            compat.jit(lambda m: m(1.0), graph=False, graph_updates=updates)(Tied())
    model = Box()
    compat.jit(lambda m: setattr(m, "k", 1), graph=True, graph_updates=True)(model)
    assert model.k == 1


@pytest.mark.parametrize("outer", [compat.jit, compat.remat])
def test_nested_transform_follows_the_context(outer):
    f = outer(lambda m: compat.grad(lambda m: m(1.0))(m))
    for name in [*MODES, *MODES]:
        with using(name):
            assert type(f(Gain())) is (nnx.State if name == "legacy" else Gain)


def test_returned_input_is_the_same_object_in_legacy_mode():
    model = Meter()
    found, inner, wrapper = compat.jit(lambda m: (m, m.w, Box(inner=m)))(model)
    assert found is model and inner is model.w and wrapper.inner is model


@pytest.mark.parametrize("pick", [lambda m: m, lambda m: m.w, lambda m: Box(inner=m.w)])
def test_returned_input_is_refused_in_the_other_modes(narrow_mode, pick):
    def f(model):
        model(1.0)
        return pick(model)

    model = Meter()
    with refused(model, error=ValueError, match=r"(?s)model.*result"):
        compat.jit(f)(model)


def test_sharing_in_a_result(mode):
    build = compat.jit(lambda: Tied())
    if mode == "tree":
        with pytest.raises(compat.AliasError, match=r"(?s)a\.w.*b\.w"):
            build()
    else:
        model = build()
        assert model.a.w is model.b.w


def test_one_module_as_two_arguments(mode):
    model, f = Meter(), compat.jit(lambda first, second: second(first(1.0)))
    if mode == "tree":
        with refused(model, error=compat.AliasError, match=r"(?s)first.*second"):
            f(model, model)
    else:
        close(f(model, model), 4.0)
        assert get(model.calls) == 2


@pytest.mark.skipif(not hasattr(nnx, "set_graph_mode"), reason="this Flax has no switches")
def test_flax_switches_are_held_on_in_graph_mode_and_never_turned_off(mode):
    def read():
        return nnx.set_graph_mode.current_value(), nnx.set_graph_updates.current_value()

    with nnx.set_graph_mode(True), nnx.set_graph_updates(True):
        assert all(compat.jit(lambda: read())())
    with nnx.set_graph_mode(False), nnx.set_graph_updates(False):
        assert list(compat.jit(lambda: read())()) == [mode != "tree"] * 2
        assert read() == (False, False)


def test_the_decorator_covers_each_step_of_a_generator_and_nothing_between():
    now, seen = compat.set_graph_mode.current_value, []

    @compat.set_graph_mode(False)
    def steps():
        try:
            seen.append((yield now()))
            with compat.set_graph_mode(True):
                yield now()
                yield now()
            yield now()
        finally:
            seen.append(now())

    running = steps()
    assert (next(running), now(), running.send("sent")) == (False, True, True)
    with compat.set_graph_mode(False):
        assert (next(running), now()) == (True, False)
    assert next(running) is False
    running.close()
    assert seen == ["sent", False] and now()


def test_the_decorator_covers_an_async_generator():
    now = compat.set_graph_mode.current_value

    @compat.set_graph_mode(False)
    async def steps():
        yield now()
        await asyncio.sleep(0)
        yield now()

    async def collect():
        return [(inside, now()) async for inside in steps()]

    assert asyncio.run(collect()) == [(False, True)] * 2


def test_the_remedy_for_sown_values_works(narrow_mode):
    def sow(m):
        m.sow(nnx.Intermediate, "seen", m(1.0))

    with refused(error=compat.StructureError, match=r"compat.pop\(model, nnx.Intermediate\)"):
        compat.jit(sow)(Gain())
    popped = compat.jit(lambda m: sow(m) or compat.pop(m, nnx.Intermediate))(Gain())
    assert get(popped["seen"]) == (2,)


def test_the_remedy_for_a_returned_state_works(narrow_mode):
    with refused(error=compat.AliasError, match="copy=True"):
        compat.jit(lambda m: nnx.State({"layer": {"w": m.w}}))(Gain())
    assert get(compat.jit(lambda m: compat.state(m, copy=True))(Gain())["w"]) == 2


def test_a_replaced_environ_decides_the_mode(monkeypatch):
    call = compat.jit(lambda model: model(1.0))
    call(Tied())
    monkeypatch.setattr("os.environ", {"COMPAT_GRAPH_MODE": "false"})
    assert not compat.set_graph_mode.current_value()
    with pytest.raises(compat.AliasError):
        call(Tied())

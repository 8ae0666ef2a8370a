"""Each call is tied to the place where the source names its transform."""

import sys

import pytest


def test_every_form_is_found_on_the_line_of_its_name(shell):
    result = shell.audit("""
        from flax.nnx import remat as checkpoint
        @nnx.jit
        @nnx.vmap(
            in_axes=(None, 0),
        )
        @checkpoint
        def step(model, x):
            return model(x)
        @functools.partial(compat.jit, static_argnums=1)
        def scale(model, x):
            return nnx.cond(
                True, lambda m: m(x), lambda m: m(0.0), model
            )
        step(Tied(), X), step(Tied(), X), scale(Gain(), 1.0)
    """)
    assert result.verdicts == [
        (3, "jit", "shared", "NC101"),
        (4, "vmap", "shared", "NC101"),
        (7, "remat", "shared", "NC101"),
        (10, "jit", "tree"),
        (12, "cond", "tree"),
    ]
    first = result.report["sites"][0]
    assert (first["file"], first["function"], first["calls"]) == ("main.py", "step", 2)
    assert result.idle == []


def test_what_never_ran_is_not_called_safe(shell):
    shell.write("\ndef unused(m): return nnx.state(m)", "library.py")
    result = shell.audit("""
        import library
        @nnx.jit
        def wrapped_but_never_called(model): pass
        def never_called(model, optimizer: nnx.Optimizer): return nnx.vmap(abs)
    """)
    assert (result.verdicts, result.idle) == ([], [(2, "state"), (3, "jit"), (5, "vmap")])
    assert set(result.report["files"]) >= {"main.py", "library.py"}
    assert "0 of 2 sites are ready for tree mode (2 not exercised)." in result.out


def test_an_alias_answers_for_its_calls(shell):
    shell.write("\nfast = functools.partial(nnx.jit, inline=True)\nunused = nnx.jit", "aliases.py")
    result = shell.audit("""
        import aliases
        @aliases.fast
        def run(model): return model(1.0)
        run(Tied())
    """)
    assert (result.verdicts, result.idle) == ([(2, "jit", "shared", "NC101")], [(3, "jit")])
    assert result.report["sites"][0]["file"] == "aliases.py"


def test_an_alias_also_answers_for_calls_that_cannot_be_traced_to_it(shell):
    result = shell.audit("""
        fast = nnx.jit
        fast(lambda m: m(1.0))(Gain())
        def apply(transform):
            transform(lambda m: m(1.0))(Tied())
        apply(fast)
    """)
    assert result.verdicts == [(2, "jit", "shared", "NC101"), (5, "jit", "shared", "NC101")]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="frames have no columns")
def test_two_sites_on_a_line_are_told_apart(shell):
    result = shell.audit("\né = nnx.jit(lambda m: 1)(Gain()), nnx.jit(lambda m: 1)(Tied())")
    assert result.verdicts == [(2, "jit", "tree"), (2, "jit", "shared", "NC101")]


def test_an_installed_library_is_not_the_users_code(shell):
    shell.write("\ndef run(m): return nnx.jit(lambda m: m(1.0))(m)", "site-packages/vendor.py")
    result = shell.audit("""
        import sys; sys.path.append(sys.path[0] + "/site-packages")
        import vendor
        nnx.eval_shape(lambda: vendor.run(Tied()))
    """)
    assert result.verdicts == [(4, "eval_shape", "tree")]


def test_a_later_call_can_widen_the_verdict(shell):
    result = shell.audit("""
        run, model = nnx.jit(lambda model: model.a(1.0)), Box(a=Gain(), b=Gain())
        for _ in range(3): run(model)
        model.b = model.a
        run(model)
    """)
    assert result.verdicts == [(2, "jit", "shared", "NC101")]
    assert result.report["sites"][0]["findings"][0]["paths"] == ["model.a", "model.b"]


def test_the_audit_keeps_no_model_alive_and_functions_still_pickle(shell):
    shell.audit("""
        import cloudpickle, gc, weakref
        run, model = nnx.jit(lambda model: model(1.0)), Meter()
        run(model), nnx.state(model)
        reference = weakref.ref(model)
        del model
        gc.collect()
        assert reference() is None
        assert cloudpickle.loads(cloudpickle.dumps(run))(Gain()) == 2
    """)

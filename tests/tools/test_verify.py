"""`compat record` and `compat verify` on one Flax: what is watched, the endings, and the file."""

import shutil
from pathlib import Path

import pytest
from flax import nnx

from compat._tools.errors import ToolError
from compat._tools.verify.recording.storage import Baseline

LOOP = """
    @compat.jit
    def step(meter, x):
        return meter(x).sum()
    meter = Meter()
    try:
        for count in range(4):
            print("step", count, step(meter, X * count))
    finally:
        print("cleaned up")
"""


def first(verdict):
    found = verdict["difference"]
    return verdict["status"], found["kind"], found["subject"], found["number"], found["line"]


def test_neither_command_changes_the_output_and_a_change_of_mode_passes(shell):
    shell.write(LOOP)
    plain = shell.compat("run", "main.py").out
    assert shell.record(LOOP).out == plain
    result = shell.compat("verify", "--against=before.rec", "--mode=tree", "main.py")
    assert result.status == 0
    assert result.out.startswith(f"{plain}compat verify: the same\nCompared 4 of 4 recorded calls")


def test_the_verdict_names_the_place_the_call_the_path_and_the_size(shell):
    shell.record(LOOP)
    shell.write("\n" + LOOP.replace("X * count", "X * count * (1.5 if count == 2 else 1)"))
    result = shell.compat("verify", "--against=before.rec", "main.py")
    expected = "main.py:9: call 3 of step: the inputs already differed (data)\n"
    assert result.status == 1 and f"{expected}  x  is 1.5 times what it was\n" in result.out


FORMS = """
    import cloudpickle as pickle
    class Net(Meter):
        @API.jit
        def method(self, x): return self(x)
    def f(net, x): return net(x).sum()
    net, K = Net(), 1
    net.method(X)
    API.jit(inline=False)(f)(net, x=X * K)
    API.value_and_grad(f)(net, X)
    API.jit(API.grad(f))(net, X)
    API.vmap(lambda x: x * 2)(X)
    API.cond(True, f, f, net, X)
    API.fori_loop(0, 2, lambda i, x: x + i, X)
    jax.jit(jnp.sin).lower(X).compile()(X)
    jax.grad(lambda x: API.jit(jnp.sum)(x))(X)
    API.eval_shape(Net)
    assert pickle.loads(pickle.dumps(jax.jit(abs)))(X).shape == X.shape
"""


def test_each_outermost_call_is_watched_in_flax_compat_and_jax(shell, flax_transforms):
    shell.record(FORMS.replace("API", "nnx"))
    verdict = shell.verify(FORMS.replace("API", "compat"))
    assert (verdict["status"], verdict["compared"]["calls"]) == (0, 9)
    verdict = shell.verify(FORMS.replace("API", "compat").replace("Net(), 1", "Net(), 2"))
    assert first(verdict) == (1, "inputs", "f", 1, 9)


@pytest.mark.filterwarnings("ignore::compat.ContainerWarning")
def test_record_leaves_flax_in_place_so_a_write_that_it_drops_shows(shell, flax_transforms):
    program = """
        parts, step = {"m": Gain(), "x": X}, API.jit(lambda parts: parts.update(x=parts["x"] / 2))
        step(parts); step(parts)
    """
    shell.record(program.replace("API", "nnx"))
    assert first(shell.verify(program.replace("API", "compat"))) == (1, "inputs", "<lambda>", 2, 3)


@pytest.mark.slow
def test_so_does_a_write_to_broadcast_state(shell, flax_transforms):
    program = """
        API.scan(lambda m, x: m(x), in_axes=(None, 0), out_axes=0)(Meter(), jnp.ones((2, 3)))
    """
    shell.record(program.replace("API", "nnx"))
    assert first(shell.verify(program.replace("API", "compat")))[:2] == (1, "outputs")


@pytest.mark.slow
def test_donated_state_and_bound_modules(shell):
    program = """
        meter = Meter()
        step = compat.jit_partial(lambda m, x: m(x), meter, donate_argnums=(0, 1))
        step(X + 0); compat.jit(meter)(X); print(step(X + 0))
    """
    shell.record(program)
    assert shell.verify(program.replace("(0, 1)", "()"))["status"] == 0
    edited = program.replace("compat.jit(meter)", "meter(X); compat.jit(meter)")
    assert first(shell.verify(edited))[:3] == (1, "inputs", "Meter.__call__")


@pytest.mark.slow
def test_a_model_that_moves_out_of_the_optimizer_is_matched(shell):
    shell.record("""
        optimizer = compat.OldOptimizer(nnx.Linear(2, 1, rngs=nnx.Rngs(0)), optax.adam(0.1))
        def step(optimizer):
            optimizer.update(compat.grad(lambda m: m(jnp.ones(2)).sum())(optimizer.model))
        compat.jit(step)(optimizer)
    """)
    verdict = shell.verify("""
        model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
        optimizer = compat.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
        def step(model, optimizer):
            optimizer.update(model, compat.grad(lambda m: m(jnp.ones(2)).sum())(model))
        compat.jit(step)(model, optimizer)
    """)
    assert (verdict["status"], verdict["compared"]["modules"]) == (0, 2)


EAGER = """
    import weakref
    def main():
        meter = Meter()
        copy = compat.clone(meter)
        meter(X), copy(X)
        return weakref.ref(meter)
    assert main()() is None
"""


@pytest.mark.parametrize(("name", "line"), [("meter", 4), ("copy", 5)])
def test_eager_modules_are_compared_as_they_were_last_and_not_kept_alive(shell, name, line):
    shell.record(EAGER)
    assert shell.verify()["status"] == 0
    verdict = shell.verify(EAGER.replace(f"{name}(X)", f"{name}({name}(X))"))
    assert first(verdict) == (1, "module", "Meter", 1, line)


def test_a_module_in_a_cycle_is_read_whole(shell):
    shell.record("""
        import gc
        meter = Meter(); meter.itself = meter
        del meter; gc.collect(); Meter()
    """)
    assert shell.verify()["compared"]["modules"] == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("range(4)", "range(3)", ("missing call", "step", 4)),
        ("range(4)", "range(5)", ("missing call", "step", 5)),
        ("@compat.jit", "", ("missing call", "step", 1)),
        ("step(meter", "other(meter", ("missing call", "step", 1)),
        (".sum()", ".sum(), x", ("missing leaf", "step", 1)),
        (".sum()", ".sum() * jnp.nan", ("outputs", "step", 1)),
        (".sum()", ".sum().astype('float16')", ("outputs", "step", 1)),
    ],
)
def test_kinds_of_difference(shell, old, new, expected):
    shell.record(LOOP)
    assert first(shell.verify(LOOP.replace(old, new)))[:4] == (1, *expected)


@pytest.mark.slow
def test_calls_stops_either_command_cleanly(shell):
    result = shell.record(LOOP, "--calls=2")
    assert result.out.count("step") == 2 and result.out.endswith("cleaned up\n")
    for options, calls in (((), 2), (("--calls=1",), 1), (("--calls=3",), 2)):
        verdict = shell.verify(None, *options)
        assert (verdict["status"], verdict["compared"]["calls"]) == (0, calls)
        assert verdict["out"].count("step ") == calls


@pytest.mark.slow
def test_nothing_compared_and_a_failing_program_are_errors(shell):
    assert "nothing was recorded" in shell.record("\nprint(1)", status=2).err
    assert not Path("before.rec").exists()
    shell.record(LOOP)
    assert shell.verify("\nprint(1)")["status"] == 1
    verdict = shell.verify(LOOP + "    1 / 0")
    assert (verdict["status"], verdict["outcome"], verdict["compared"]["calls"]) == (2, "failed", 4)
    shell.record("\ncompat.jit(lambda: None)()")
    verdict = shell.verify()
    assert verdict["status"] == 2 and "nothing was compared" in verdict["err"]


@pytest.mark.slow
def test_a_file_is_usable_up_to_any_cut_and_any_damage_is_refused(shell):
    shell.record(LOOP)
    whole, path = Path("before.rec").read_bytes(), Path("before.rec")
    counts = []
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        try:
            counts.append(Baseline(path).calls)
        except ToolError:
            counts.append(0)
        path.write_bytes(whole[:size] + bytes([whole[size] ^ 1]) + whole[size + 1 :])
        with pytest.raises(ToolError, match=r"damaged|not a recording|its version is 3"):
            Baseline(path)
    assert counts == sorted(counts) and set(counts) == {0, 1, 2, 3, 4}
    path.write_bytes(whole[: counts.index(3) + 5])
    verdict = shell.verify()
    assert (verdict["status"], verdict["compared"]["calls"]) == (0, 3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "not a recording"),
        (b"nnx-compat recording 3\n", "its version is 3"),
        (b"nnx-compat recording 1\n", "ends before its first call"),
    ],
)
def test_a_bad_file_is_refused_before_the_program_runs(shell, content, message):
    shell.write("\nprint('ran')")
    if content is not None:
        Path("before.rec").write_bytes(content)
    result = shell.compat("verify", "--against=before.rec", "main.py")
    assert (result.status, result.out) == (2, "") and message in result.err


def test_record_overwrites_nothing_but_a_recording(shell):
    shell.write(LOOP)
    text = Path("main.py").read_text()
    result = shell.compat("record", "--output=main.py", "main.py")
    assert (result.status, Path("main.py").read_text()) == (2, text)


@pytest.mark.slow
def test_the_file_does_not_grow_with_the_arrays(shell):
    sizes = []
    for width in (200, 200_000):
        shell.record(f"\ncompat.jit(lambda x: x + 1)(jnp.ones({width}))")
        sizes.append(Path("before.rec").stat().st_size)
    assert sizes[1] - sizes[0] < 10


@pytest.mark.slow
def test_a_killed_run_leaves_its_whole_calls(shell):
    shell.write(
        LOOP.replace('print("step"', 'count == 3 and os.kill(os.getpid(), 9); print("step"')
    )
    Path("main.py").write_text("import os; " + Path("main.py").read_text())
    assert shell.python("-m", "compat", "record", "--output=before.rec", "main.py").status == -9
    verdict = shell.verify(LOOP)
    assert (verdict["status"], verdict["compared"]["calls"]) == (0, 3)


@pytest.mark.slow
def test_pytest_is_stopped_without_a_failure(shell):
    test = "\ndef test_{0}():\n    compat.jit(lambda x: x * {0})(X)\n"
    shell.write("".join(map(test.format, range(3))), "test_a.py")
    result = shell.python("-m", "compat", "record", "--output=a.rec", "--calls=2", "-mpytest")
    assert result.status == 0 and "2 passed" in result.out and "failed" not in result.out
    assert Baseline(Path("a.rec")).calls == 2


@pytest.mark.slow
@pytest.mark.parametrize("result", ["jnp.arange(1000, 1020) + K", "jnp.int32(800 + K)"])
def test_integer_results_are_exact_amid_rounding(shell, result):
    program = f"\nK = 0\ncompat.jit(lambda x: {result})(X * (1 + K * 2e-7))"
    shell.record(program)
    assert first(shell.verify(program.replace("K = 0", "K = 1")))[:2] == (1, "outputs")


NAMESAKES = """
    def training():
        return jax.jit(lambda x: x * 2)
    def testing():
        return jax.jit(lambda x: x * 3)
    first, second = jax.jit(lambda x: x + 1), jax.jit(lambda x: x + 2)
    steps = [training(), testing(), first, second]
    for step in steps:
        step(X)
"""


CONVERTED = """
    @compat.jit(graph=True, graph_updates=True)
    def step(meter, x):
        put(meter.calls, jnp.array(0))
        return meter, meter(x).sum(), x
    meter = Meter()
    for count in range(3):
        pass
        step(meter, X * count)
"""


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({"step": "_step"}, 0),
        ({"step": "_step", ".sum()": ".sum() + 1"}, 1),
        ({"return meter, ": "return "}, 0),
        ({"return meter, ": "return ", ".sum()": ".sum() + 1"}, 1),
        ({"pass": "put(meter.calls, jnp.array(5))"}, 0),
        ({"pass": "put(meter.calls, jnp.array(5))", "put(meter.calls, jnp.array(0))": "0"}, 1),
    ],
)
def test_what_a_conversion_does_is_allowed_and_hides_no_fault(shell, changes, status):
    shell.record(text := CONVERTED)
    for old, new in changes.items():
        text = text.replace(old, new)
    assert shell.verify(text)["status"] == status


def test_functions_of_one_name_are_told_apart(shell):
    shell.record(NAMESAKES)
    assert shell.verify("\n" + NAMESAKES.replace("in steps", "in steps[::-1]"))["status"] == 0
    verdict = shell.verify(NAMESAKES.replace("in steps", "in steps[1:]"))
    assert first(verdict)[:2] == (1, "missing call") and not verdict["further"]


def test_an_outermost_scan_of_jax_is_watched(shell):
    program = """
        def advance(total, x): return total + x, total * 2
        jax.lax.scan(advance, 0.0, X)
        jax.jit(lambda: jax.lax.scan(advance, 1.0, xs=X))()
    """
    assert "wrote 2 calls" in shell.record(program).err
    assert first(shell.verify(program.replace("* 2", "* 3"))) == (1, "outputs", "advance", 1, 3)


def test_a_recording_of_version_1_knows_no_scan_of_jax(shell):
    formats = Path(__file__).parents[1] / "formats"
    shutil.copy(formats / "recording-1.rec", "before.rec")
    program = (formats / "recorded.py").read_text() + "jax.lax.scan(divmod, 7, jnp.arange(2))"
    shell.write(program, prelude=False)
    assert shell.verify()["status"] == 0


def test_a_tracer_that_was_left_behind_is_no_leaf(shell):
    program = """
        left = []
        jax.jit(left.append)(X)
        gain = Gain()
        gain.last = nnx.Intermediate(X)
        flax_adapter.set_raw_value(gain.last, left[0])
        compat.jit(lambda x: x)(X)
    """
    shell.record(f"\n        from compat_engine.adapters import flax as flax_adapter{program}")
    verdict = shell.verify(program.replace("gain.last = ", "# ").replace("flax_adapter", "# "))
    assert (verdict["status"], verdict["compared"]["modules"]) == (0, 1)


MOVED = """
    model = nnx.Sequential(*(nnx.Linear(3, 3, rngs=nnx.Rngs(n)) for n in (0, 1)))
    optimizer = compat.Optimizer(model, optax.adam(0.1), wrt=nnx.Param) if NEW else None
    root = (model, optimizer) if NEW else compat.OldOptimizer(model, optax.adam(0.1))
    graphdef, state = compat.split(root)
    @jax.jit
    def step(state, x):
        root = compat.merge(graphdef, state)
        model, optimizer = root if NEW else (root.model, root)
        loss, grads = compat.value_and_grad(lambda m: (m(x) ** 2).mean(), wrt=nnx.Param)(model)
        optimizer.update(model, grads) if NEW else optimizer.update(grads)
        return (loss, compat.state(root)) if NEW else (compat.state(root), loss)
    for _ in range(2):
        state = step(state, X)[NEW]
"""


@pytest.mark.slow
def test_state_that_only_moved_is_followed(shell):
    shell.record(MOVED.replace("NEW", "0"))
    assert shell.verify(MOVED.replace("NEW", "1"))["status"] == 0
    found = shell.verify(MOVED.replace("NEW", "1").replace("0.1", "0.101"))["difference"]
    assert (found["kind"], found["number"]) == ("outputs", 1)
    assert {leaf["path"][:12] for leaf in found["leaves"]} == {"result[1][0]"}


def test_a_difference_stops_only_what_depends_on_it(shell):
    program = """
        def make(x): return x * 2
        def use(x): return x.sum()
        def other(x): return x - 1
        def sound(x): return x
        for _ in range(2):
            jax.jit(use)(jax.jit(make)(X) + 1)
            jax.jit(other)(X), jax.jit(sound)(X)
    """
    shell.record(program)
    verdict = shell.verify(program.replace("* 2", "* 3").replace("- 1", "- 2"))
    assert [found["subject"] for found in (verdict["difference"], *verdict["further"])] == [
        "make",
        "other",
    ]
    assert verdict["compared"]["calls"] == 4


@pytest.mark.slow
def test_jax_takes_a_watched_function_for_its_own(shell):
    shell.record("""
        from jax import export
        compiled = jax.jit(jnp.sin).lower(X).compile()
        assert isinstance(compiled, jax.stages.Compiled)
        close(export.export(jax.jit(jnp.sin))(X).call(X), compiled(X))
    """)
    assert shell.verify()["status"] == 0


@pytest.mark.skipif(not hasattr(nnx, "tabulate"), reason="this Flax has no `tabulate`")
def test_a_watched_method_can_be_tabulated(shell):
    shell.record("""
        class Block(Gain):
            @compat.remat
            def __call__(self, x):
                return super().__call__(x)
        assert "float32[3]" in nnx.tabulate(Block(), X, console_kwargs={"force_terminal": False})
    """)

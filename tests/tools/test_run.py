from pathlib import Path

import pytest
from flax import nnx

SHOW = """
import atexit, sys
atexit.register(lambda: print(vars(sys.modules["__main__"]) is globals()))
print(__name__, sys.argv, __file__, sys.path[0], "jax" in sys.modules)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "command"),
    [
        ("", ["app/main.py", "--mode", "x", "-m", "--", "--help"]),
        ("sys.exit(3)", ["app/main.py"]),
        ("sys.exit('no data')", ["app/main.py"]),
        ("1 / 0", ["app/main.py"]),
        ("atexit._clear()", ["-m", "app.main", "-h", "--", "a"]),
    ],
)
def test_a_program_behaves_as_under_python(shell, ending, command):
    shell.write(SHOW + ending, "app/main.py", prelude=False)
    assert shell.python("-m", "compat", "run", *command) == shell.python(*command)


@pytest.mark.parametrize("command", ["run", "audit"])
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [([], "name the program"), (["a.py"], "a.py: no such file"), (["-m", "nil"], "named 'nil'")],
)
def test_a_missing_program_is_named(shell, command, arguments, cause):
    result = shell.compat(command, *arguments)
    assert result.status == 2
    assert cause in result.err


def test_help_imports_no_jax(shell):
    result = shell.python("-X", "importtime", "-m", "compat", "--help")
    assert all(command in result.out for command in ("run", "audit", "migrate"))
    assert " jax" not in result.err and "syntax.source" not in result.err


def test_every_spelling_is_replaced(shell):
    shell.write("""
        import flax.nnx as x
        from flax.nnx import jit
        from flax.nnx.transforms.compilation import jit as inner
        for transform in (nnx.jit, x.jit, jit, inner, nnx.jit(static_argnums=())):
            print(transform(abs))
    """)
    assert shell.compat("run", "main.py").out == "<compat jit of abs>\n" * 5


@pytest.mark.parametrize(("mode", "status"), [("legacy", 0), ("shared", 0), ("tree", 1)])
def test_the_mode_reaches_new_threads(shell, mode, status):
    shell.write("""
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor() as pool:
            print(pool.submit(nnx.jit(lambda model: model(1.0)), Tied()).result())
    """)
    result = shell.compat("run", "--mode", mode, "main.py")
    assert result.status == status
    assert "AliasError" in result.err if status else result.out == "9.0\n"


@pytest.mark.skipif(not hasattr(nnx, "compat"), reason="this Flax has no nnx.compat")
def test_flax_compat_stays_in_legacy_mode(shell):
    shell.write("\nprint(nnx.compat.jit(lambda model: model(1.0))(Tied()))")
    assert shell.compat("run", "--mode", "tree", "main.py").out == "9.0\n"


def test_flax_keeps_calling_its_own_transforms(shell):
    shell.write("""
        caller = {"__name__": "flax.nnx.nn.recurrent", "nnx": nnx}
        print(repr(eval("nnx.vmap(abs)", caller)).startswith("<compat"))
    """)
    assert shell.compat("run", "main.py").out == "False\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "first"), [(["run", "--mode=tree"], "flax.nnx"), (["audit"], "compat")]
)
def test_jax_can_be_configured_before_it_is_imported(shell, command, first):
    program = f"""
        import os
        os.environ["JAX_ENABLE_X64"] = "1"
        from {first} import jit
        from flax import nnx
        import jax.numpy as jnp
        rnn = nnx.RNN(nnx.SimpleCell(1, 2, rngs=nnx.Rngs(0)))
        print(jit(abs), jnp.ones(1).dtype, rnn(jnp.ones((1, 3, 1), "f4"), rngs=nnx.Rngs(1)).shape)
    """
    shell.write(program, prelude=False)
    result = shell.python("-m", "compat", *command, "main.py")
    assert result.out.startswith("<compat jit of abs> float64 (1, 3, 2)\n"), result.err


@pytest.mark.parametrize("command", ["run", "audit"])
@pytest.mark.parametrize(
    ("name", "cause"), [("compat.py", "Rename that module"), ("a.ipynb", "is a notebook")]
)
def test_what_would_not_run_as_meant_is_refused(shell, command, name, cause):
    shell.write("{}", name, prelude=False)
    result = shell.compat(command, name)
    assert (result.status, cause in result.err) == (2, True)


@pytest.mark.parametrize("program", [["-mmain"], ["-m", "main"], ["main.py"]])
def test_the_programs_arguments_are_its_own(shell, program):
    shell.write("import sys; print(*sys.argv[1:])", prelude=False)
    assert shell.compat("run", *program, "--mode", "-mx", "--", "y").out == "--mode -mx -- y\n"


@pytest.mark.skipif(not hasattr(nnx, "jit_partial"), reason="needs Flax's jit_partial")
@pytest.mark.parametrize("command", ["run", "audit"])
def test_jit_partial_keeps_flaxs_argument_numbers(shell, command):
    shell.write("""
        f = lambda a, b, x, flag: x if flag else -x
        assert nnx.jit_partial(f, Gain(), Gain(), static_argnums=2, graph=False)(1.0, False) == -1
    """)
    assert shell.compat(command, "main.py").status == 0


@pytest.mark.skipif(not hasattr(nnx, "shard_map"), reason="needs Flax's shard_map")
def test_shard_map_keeps_its_auto_axes(shell):
    shell.write("""
        mesh, P = jax.sharding.Mesh([jax.devices()[:1]], ("a", "b")), jax.sharding.PartitionSpec
        f = nnx.shard_map(abs, mesh=mesh, in_specs=P("a"), out_specs=P("a"), auto=frozenset("b"))
        assert nnx.jit(f)(-jnp.ones(2)).sum() == 2
    """)
    assert shell.compat("run", "main.py").status == 0


CONTAINERS = """
def rescale(batch):
    batch["inputs"]["x"] /= 255
def step(model, batch):
    rescale(batch)
    return {"z": model(batch["inputs"].pop("x")).sum(), "a": jnp.stack([*batch["extra"].values()])}
batch = {"inputs": {"x": jnp.array(X * 255)}, "extra": {"b": 1.0, "a": 2.0}}
for _ in range(2):
    print(nnx.jit(step)(Gain(), batch), nnx.jit(donate_argnums=())(step)(Gain(), batch=batch))
    print(nnx.cond(True, step, step, Gain(), batch), nnx.switch(0, [step], Gain(), batch))
"""
WITH_A_MODULE = CONTAINERS.replace('{"b": 1.0, "a": 2.0}}', '{"b": 1.0, "a": 2.0}, "m": Gain()}')
WITH_A_MODULE = WITH_A_MODULE.replace("  rescale(batch)", '  rescale(batch); del batch["m"]')


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "codes"),
    [(CONTAINERS, ()), (WITH_A_MODULE, ("NC170", "NC305"))],
    ids=["data", "with a module"],
)
def test_containers_are_passed_as_by_flax_and_stay_so_after_migrating(shell, program, codes):
    shell.write(program)
    expected = shell.python("main.py")
    assert expected.status == 0
    assert shell.compat("run", "main.py").out == expected.out
    audited = shell.audit(program)
    assert audited.out.startswith(expected.out)
    assert {verdict[3:] for verdict in audited.verdicts} == {codes}
    assert "NC" not in shell.compat("migrate", "--audit", "audit.json", "main.py").out
    assert ("with_jax_containers" in Path("main.py").read_text()) == bool(codes)
    audited = shell.compat("audit", "--output", "audit.json", "main.py")
    assert audited.out.startswith(expected.out)
    assert {verdict[3:] for verdict in audited.verdicts} == {()}

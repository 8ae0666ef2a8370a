"""A verdict is proved by running the program: it works in that mode, and in no narrower one."""

import pytest

from compat._tools.findings.report import MODES
from compat_engine.adapters import flax as flax_adapter

CASES = {
    "writes": ("nnx.jit(lambda m: m(1.0))(Meter())", "tree"),
    "shared arrays": ("a = [X]; nnx.jit(lambda a, b: 1)(a, a)", "tree"),
    "tied": ("nnx.jit(lambda m: m(1.0))(Tied())", "shared", "NC101"),
    "tied result": ("nnx.jit(lambda: Tied())()", "shared", "NC101"),
    "tied shapes": ("nnx.eval_shape(Tied)", "shared", "NC101"),
    "rngs": ("r = nnx.Rngs(0); nnx.jit(lambda m: 1)(Box(a=r, b=r))", "shared", "NC102"),
    "twice": ("m = Gain(); nnx.jit(lambda a, b: 1)(m, m)", "shared", "NC103"),
    "cycle": ("m = Gain(); m.me = m; nnx.jit(lambda m: 1)(m)", "shared", "NC104"),
    "returned": ("nnx.jit(lambda m: m.w)(Gain())", "legacy", "NC110"),
    "carry": ("nnx.fori_loop(0, 2, lambda i, m: m, Gain())", "tree"),
    "new carry": ("nnx.fori_loop(0, 2, lambda i, v: Tally(get(v)), Tally(X))", "legacy", "NC123"),
    "sow": ("nnx.jit(lambda m: m.sow(Tally, 'h', X))(Gain())", "legacy", "NC120"),
    "static": ("nnx.jit(lambda m: setattr(m, 'a', 2))(Box(a=1))", "legacy", "NC121"),
    "lowered": ("nnx.jit(lambda m: setattr(m, 'a', 2)).lower(Box(a=1))", "legacy", "NC121"),
    "deleted": ("nnx.remat(lambda m: delattr(m, 'w'))(Gain())", "legacy", "NC122"),
    "replaced": ("nnx.jit(lambda m: setattr(m, 'a', Gain()))(Box(a=Gain()))", "legacy", "NC123"),
    "filter": (
        "nnx.vmap(lambda m, x: m(x), in_axes=(nnx.StateAxes({...: None}), 0))(Gain(), X)",
        *("legacy", "NC130"),
    ),
    "prefix": (
        "nnx.vmap(lambda m, x: x, in_axes=(compat.prefix(Gain(), {...: None}), 0))(Gain(), X)",
        "tree",
    ),
    "array gradient": ("nnx.grad(lambda x, m: m(x))(1.0, Gain())", "tree"),
    "wrt": ("compat.grad(lambda m: m(1.0), wrt=nnx.Param)(Meter())['w']", "tree"),
    "no one wrt": (
        "nnx.grad(lambda m, v: m(get(v)), argnums=(0, 1))(Gain(), Tally(1.0))[0]['w']",
        *("legacy", "NC140"),
    ),
    "vjp": ("compat.vjp(lambda m: m(1.0), Gain())[1](1.0)[0]['w']", "legacy", "NC140"),
    "in place": ("nnx.restore_rngs(nnx.split_rngs(nnx.Rngs(0), splits=2))", "legacy", "NC150"),
    "decorator": ("nnx.split_rngs(splits=2)(lambda r: 1)(nnx.Rngs(0))", "tree"),
    "restored": (
        "assert nnx.split_rngs(splits=2)(lambda r: r)(nnx.Rngs(0)).default.key.shape == ()",
        *("legacy", "NC110"),
    ),
    "no pytree": (
        "nnx.jit(lambda m: 1)(type('Plain', (nnx.Object,), {}, **OPTIONS)())",
        *("tree", "NC160"),
    ),
    "broadcast write": (
        "nnx.scan(lambda m, x: m(x), in_axes=(None, 0), out_axes=0)(Meter(), X)",
        *("tree", "NC170"),
    ),
    "carried write": ("nnx.scan(lambda m, x: (m, m(x)))(Meter(), X)", "tree"),
    "data write": ("nnx.jit(lambda items: items.append(X))([])", "tree"),
    "data order": ("nnx.jit(lambda d: {'b': X, 'a': X})({'b': X, 'a': X})", "tree"),
    "data by a module": ("nnx.jit(lambda p: p[1].clear())([Gain(), {'b': X, 'a': X}])", "tree"),
    "list write": ("nnx.jit(lambda items: items.append(X))([Gain()])", "tree", "NC170"),
    "new data": ("nnx.jit(lambda d: d.update(a=[X]))({'a': [X], 'm': Gain()})", "tree", "NC170"),
    "given order": ("nnx.jit(lambda d: 1)({'b': Gain(), 'a': X})", "tree", "NC305"),
    "result order": ("nnx.jit(lambda: {'b': Gain(), 'a': X})()", "tree", "NC305"),
    "sliced data": ("nnx.vmap(lambda d: d.update(a=1.0))({'a': X})", "tree"),
    "sliced dict": ("nnx.vmap(lambda d: d.update(a=1.0))({'a': X, 'm': Gain(X)})", "tree", "NC170"),
    "carried dict": (
        "nnx.fori_loop(0, 2, lambda i, d: d.update(a=-X) or d, {'a': X, 'm': Gain()})",
        "tree",
    ),
    "scanned carry": (
        "nnx.scan(lambda d, x: (d.update(a=-X) or d, x))({'a': X, 'm': Gain()}, X)",
        "tree",
    ),
    "abstract write": ("nnx.eval_shape(lambda d: d.update(a=-X), {'a': X})", "tree"),
    "metadata": ("nnx.jit(lambda m: compat.set_metadata(m.w, tag='a'))(Gain())", "tree", "NC170"),
    "dict order": (
        "nnx.jit(lambda m: 1)(Box(d=compat.data({'b': Gain(), 'a': Gain()})))",
        "tree",
        "NC305",
    ),
}


@pytest.mark.filterwarnings("ignore:Using .Module.sow")
@pytest.mark.parametrize("case", CASES)
@pytest.mark.filterwarnings("ignore::compat.ContainerWarning")
def test_the_verdict_is_the_narrowest_mode_that_works(shell, case):
    line, needs, *codes = CASES[case]
    options = {"pytree": False} if flax_adapter.STATE_HOLDS_VARIABLES else {}
    (verdict,) = shell.audit(f"\nOPTIONS = {options}\n{line}").verdicts
    assert verdict[2:] == (needs, *codes)
    for mode in MODES[max(MODES.index(needs) - 1, 0) : MODES.index(needs) + 1]:
        result = shell.compat("run", "--mode", mode, "main.py")
        assert result.status == (mode != needs), result.err


@pytest.mark.parametrize(
    ("line", "verdict"),
    [
        ("nnx.jit(lambda s: s)(S)", ("legacy", "NC110")),
        ("nnx.jit(lambda s: copy(s))(S)", ("tree",)),
        ("f = nnx.jit(lambda a, b: 1); f(S, copy(S)); f(S, S)", ("shared", "NC103")),
        ("nnx.jit(lambda s: [copy(s)] * 2)(S)", ("shared", "NC101")),
        ("nnx.cond(True, lambda s: s, lambda s: s, S)", ("tree",)),
        ("nnx.scan(lambda s, x: (s, x))(S, X)", ("tree",)),
    ],
)
def test_a_state_gets_the_same_verdict_on_every_flax(shell, line, verdict):
    """On Flax 0.10 it holds no Variables, but the verdict must hold after the upgrade."""
    setup = "S, copy = nnx.state(Gain()), functools.partial(jax.tree.map, lambda x: x)"
    assert [found[2:] for found in shell.audit(f"\n{setup}\n{line}").verdicts] == [verdict]


@pytest.mark.parametrize(
    ("argnums", "facts", "needs"),
    [
        ("0", (True, False, True), "tree"),
        ("2", (False, False, True), "tree"),
        ("nnx.DiffState(1, nnx.Param)", (True, True, True), "tree"),
        ("(nnx.DiffState(0, nnx.Param), nnx.DiffState(1, Tally))", (True, True, False), "legacy"),
    ],
)
def test_what_a_gradient_is_taken_of(shell, argnums, facts, needs):
    program = f"\nnnx.grad(argnums={argnums})(lambda a, b, x: a(b(x)))(Gain(), Gain(), 1.0)"
    (site,) = shell.audit(program).report["sites"]
    assert (tuple(site["grad"].values()), site["needs"]) == (facts, needs)


def test_graph_functions_and_optimizers_need_graph_mode_for_aliases(shell):
    report = shell.audit("""
        compat.state(Gain(), copy=False)
        compat.merge(
            *compat.split(Tied(), copy=False), copy=False)
        model = Box(a=Gain(), b=Gain())
        optimizer = compat.Optimizer(model, optax.sgd(1.0), wrt=nnx.PathContains("a"))
        grads, model.b = {"a": {"w": 1.0}}, model.a
        optimizer.update(model, grads)
    """).report
    calls = [(call["name"], call["needs_graph"]) for call in report["graph_calls"]]
    assert calls == [("state", False), ("merge", True), ("split", True), ("Optimizer", True)]


def test_a_site_whose_every_call_raised_is_not_ready(shell):
    assert shell.audit("\nnnx.jit(lambda m: 1 / 0)(Gain())", status=2).verdicts == [
        (2, "jit", "legacy", "NC303")
    ]


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("jacfwd", "compat.jacfwd(lambda m, x: m(x), argnums=1)(Tied(), 1.0)"),
        ("jacrev", "compat.jacrev(lambda m: m(1.0), wrt=nnx.Param)(Tied())"),
        ("hessian", "compat.hessian(lambda m, x: m(x), argnums=1)(Tied(), 1.0)"),
        ("map", "compat.map(Tied(), jnp.ones(2))"),
        ("to_jax", "f, s = compat.to_jax(lambda m, x: m(x), Tied()); f(s, 1.0)"),
        ("custom_jvp", "f = compat.custom_jvp(lambda m: m(1.0)); f.defjvp(print); f(Tied())"),
    ],
)
def test_a_transform_that_flax_lacks_is_audited_and_pinned(shell, name, call):
    assert shell.audit(f"\n{call}").verdicts == [(2, name, "shared", "NC101")]
    assert shell.compat("run", "--mode=tree", "main.py").status == 1
    shell.compat("migrate", "main.py", "--audit=audit.json")
    assert shell.compat("run", "--mode=tree", "main.py").status == 0


def test_the_jacobian_of_a_module_needs_legacy_mode_without_wrt(shell):
    verdicts = shell.audit("\ncompat.jacrev(lambda m: m(1.0))(Gain())").verdicts
    assert verdicts == [(2, "jacrev", "legacy", "NC140")]

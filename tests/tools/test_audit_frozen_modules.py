"""NC306 is found exactly where Flax's own run prints other numbers than the audited one."""

import runpy

import pytest
from legacy import require_flax_transforms

CHANGE = "put(m.w, jnp.array(5.0))"
ROW = "X[None]"
SCAN = "functools.partial(nnx.scan, in_axes=0, out_axes=0)"
PARTIAL = "functools.partial(lambda x, m: m(x), m=m)"
TRAIN = "print(sum(jax.tree.leaves(nnx.grad(lambda b: b.f(X).sum())(b))))"

FROZEN = {
    "module": f"f = nnx.jit(m); f(X); {CHANGE}; print(f(X))",
    "options first": f"f = nnx.jit(inline=True)(m); f(X); {CHANGE}; print(f(X))",
    "partial": f"f = nnx.jit({PARTIAL}); f(X); {CHANGE}; print(f(X))",
    "closure": f"f = nnx.jit(lambda x: m(x)); f(X); {CHANGE}; print(f(X))",
    "rebound": "f = nnx.jit(lambda x: m(x)); f(X); m = Gain(5.0); print(f(X))",
    "remat": f"f = nnx.remat(lambda x: m(x)); f(X); {CHANGE}; print(f(X))",
    "pmap": f"f = nnx.pmap(lambda x: m(x)); f({ROW}); {CHANGE}; print(f({ROW}))",
    "scan": f"f = {SCAN}(lambda x: m(x)); f(X); {CHANGE}; print(f(X))",
    "stored": f"b = Box(f=nnx.remat(m)); {TRAIN}",
    "stored vmap": f"b = Box(f=nnx.vmap(m)); {TRAIN}",
    "only eager": "b = Box(f=nnx.jit(nnx.Dropout(1.0))); b.eval(); print(b.f(X))",
}
FOLLOWED = {
    "the fix": f"c = compat.clone(m); b = Box(f=nnx.remat(lambda x: c(x))); {TRAIN}",
    "argument": f"f = nnx.jit(lambda m, x: m(x)); f(m, X); {CHANGE}; print(f(m, X))",
    "unchanged": "f = nnx.jit(m); f(X); print(f(X + 1), f(X[:1]))",
    "changed before": f"f = nnx.jit(m); {CHANGE}; f(X); print(f(X))",
    "made anew": f"[(print(nnx.jit(m)(X)), {CHANGE}) for _ in range(2)]",
    "vmap": f"f = nnx.vmap(m); f(X); {CHANGE}; print(f(X))",
    "wrapped at the call": "print(*jax.tree.leaves(nnx.grad(lambda m: nnx.remat(m)(1.0))(m)))",
    "stored function": f"b = Box(f=nnx.remat(jnp.sin)); {TRAIN}",
}


@pytest.mark.parametrize("case", FROZEN | FOLLOWED)
@pytest.mark.filterwarnings("ignore::compat.CaptureWarning")
def test_reported_where_the_numbers_differ(shell, capfd, case):
    require_flax_transforms()
    audited = shell.audit(f"\nm = Gain()\n{(FROZEN | FOLLOWED)[case]}")
    runpy.run_path("main.py")
    differs = not audited.out.startswith(capfd.readouterr().out)
    is_reported = any("NC306" in verdict for verdict in audited.verdicts)
    assert differs == is_reported == (case in FROZEN)


@pytest.mark.parametrize("function", ["layer", "layer.__call__"])
def test_migrate_names_a_stored_transform_once(shell, function):
    shell.audit(
        f"""
        class Net(nnx.Module):
            def __init__(self, layer: nnx.Module):
                self.block = nnx.remat({function})
        nnx.jit(lambda net: net.block(X))(Net(Gain()))
        """
    )
    out = shell.compat("migrate", "--audit", "audit.json", "main.py").out
    assert out.count("NC306") == out.count("main.py:4: NC306 [changes numbers]") == 1

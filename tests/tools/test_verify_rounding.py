"""Rounding against faults. `LAST_BITS` stands for another release of JAX."""

import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from compat._tools.verify.recording import precision

pytestmark = pytest.mark.slow  # Each compiles its program twice.

PRELUDE = """
    import numpy as np
    LAST_BITS, FAULT = 0, 0
    def normal(*shape):
        values = np.random.default_rng(shape).normal(size=shape).astype("f4")
        return np.nextafter(values, values + LAST_BITS)
"""


@pytest.fixture
def recorded(shell):
    """Records a program, and gives what verifies it with other last bits, and perhaps a fault."""

    def record(program):
        text = textwrap.dedent(PRELUDE) + textwrap.dedent(program)
        shell.record(text)

        def verify(*options, fault=0, last_bits=1):
            return shell.verify(text.replace("= 0, 0", f"= {last_bits}, {fault}"), *options)

        return verify

    return record


def where(verdict):
    return verdict["status"], verdict["difference"]["kind"], verdict["difference"]["number"]


CHAOS = """
    @functools.partial(jax.jit, static_argnums=1)
    def advance(x, factor):
        return 3.7 * x * (1 - x) * float(factor)
    x = jax.nn.sigmoid(normal(64))
    for call in range(1, 71):
        x = advance(x, "0.99" if call == FAULT else "1")
"""


def test_rounding_that_grows_is_no_fault_and_the_verdict_says_how_far_it_could_see(recorded):
    verify = recorded(CHAOS)
    verdict = verify()
    assert (verdict["status"], verdict["outcome"]) == (0, "rounding")
    (function,) = verdict["sensitivity"]
    assert function["first"] < 1e-4 and function["worst"] > 0.5
    assert 5 < function["sharp_calls"] == verdict["rounding"]["blind_from_call"] - 1 < 60
    last = function["sharp_calls"] - 2
    assert where(verify(fault=last)) == (1, "outputs", last)
    assert where(verify(fault=65, last_bits=0)) == (1, "outputs", 65)


def test_noise_from_the_start_is_never_the_same(recorded, shell):
    verify = recorded("""
        def rollout(x):
            return jax.lax.fori_loop(0, 200, lambda _, x: (3.9 + FAULT / 100) * x * (1 - x), x)
        jax.jit(rollout)(jax.nn.sigmoid(normal(64)))
    """)
    assert verify(last_bits=0)["outcome"] == "same"
    for fault in (0, 1):
        verdict = verify(fault=fault)
        assert (verdict["status"], verdict["outcome"]) == (2, "unknown")
    result = shell.compat("verify", "--against=before.rec", "main.py")
    assert result.out.startswith("compat verify: cannot tell\n") and "changes rollout" in result.out


@pytest.mark.parametrize("last", ["jax.jit(jnp.tanh)(x)", "nnx.Sequential(nnx.Param(x))"])
def test_nor_is_noise_that_eager_code_makes(recorded, last):
    verify = recorded(f"""
        x = jax.nn.sigmoid(normal(64))
        for _ in range(80):
            x = (3.9 + FAULT / 100) * x * (1 - x)
        {last}
    """)
    assert verify(fault=1)["outcome"] == "unknown"


def test_a_first_result_that_agrees_needs_no_quiet_twins(recorded):
    """As a gradient in bfloat16, where the twins tip many more ReLUs than the true run."""
    verify = recorded("""
        jax.jit(lambda w, x: (w + (x > 0.3)) * (2 + FAULT / 10))(normal(64), np.float32(0.3))
    """)
    verdict = verify()
    assert (verdict["status"], verdict["sensitivity"][0]["first"]) == (0, 0.01)
    assert verify(fault=1)["outcome"] == "unknown"


def test_a_large_count_beside_the_noise_makes_it_no_smaller(recorded):
    verify = recorded("""
        def advance(carry, _):
            return ((3.9 + FAULT / 100) * carry[0] * (1 - carry[0]), carry[1] + 256), None
        jax.lax.scan(advance, (jax.nn.sigmoid(normal(64)), 0.0), None, length=200)
    """)
    assert verify(fault=1)["outcome"] == "unknown"


def test_an_empty_array_has_no_noise(recorded):
    verify = recorded("""
        step, w = jax.jit(lambda w: (jnp.sin(w), w[:0])), normal(9)
        step(step(w)[0])
    """)
    assert verify()["status"] == 0


def test_an_action_that_rounding_changes_leads_the_runs_apart(recorded):
    verify = recorded("""
        act, state = jax.jit(lambda value, state: (value > 0.3).astype(int)), np.ones(2, "f4")
        edge = np.nextafter(np.float32(0.3), np.float32(0.3 + LAST_BITS))
        for call in range(1, 7):
            action = act(edge if call == 3 else np.float32(0.7), state)
            state = state + int(action) + (call == FAULT)
    """)
    verdict = verify()
    assert (verdict["status"], verdict["outcome"], verdict["difference"]) == (2, "unknown", None)
    assert "pass --calls 3" in verdict["notes"][0]
    assert verify("--calls=3")["status"] == 0
    assert where(verify(fault=1)) == (1, "inputs", 2)


def test_narrower_arithmetic_is_no_rounding(recorded):
    verify = recorded("""
        dtype = "bfloat16" if FAULT else "float32"
        jax.jit(lambda x: (x.astype(dtype) @ x.astype(dtype)).astype("f4"))(normal(9, 9))
    """)
    assert "16 bits" in verify(fault=1)["difference"]["message"]
    assert verify("--rtol=0.05", fault=1)["status"] == 0


def test_the_twins_keep_no_array_alive(recorded):
    verify = recorded("""
        import gc, weakref
        def evaluate(weights):
            jax.jit(lambda x: x @ weights)(normal(30))
            return weakref.ref(weights)
        kept = evaluate(jnp.sin(normal(30, 30)))
        for _ in range(3):
            gc.collect()
        print(kept() is None, sum(array.shape == (30, 30) for array in jax.live_arrays()))
    """)
    assert verify()["out"] == verify("--rtol=0", "--atol=0")["out"]


def test_an_explicit_tolerance_takes_the_place_of_the_rounding_in_one_call(recorded):
    verify = recorded(CHAOS)
    assert verify("--rtol=0", "--atol=0", last_bits=0)["outcome"] == "same"
    assert where(verify("--rtol=0", "--atol=0")) == (1, "inputs", 1)
    assert where(verify("--rtol=1e-10", "--atol=0")) == (1, "inputs", 1)
    assert verify("--rtol=1e-4")["outcome"] == "rounding"
    assert verify("--rtol=0.05", "--calls=2", fault=2)["status"] == 0


TRAINING = """
    params = {"w": normal(8, 32) / 3, "b": jnp.zeros(32), "v": normal(32, 4) / 6}
    tx = optax.adam(1e-3 * (1 + FAULT / 100))
    state, x, y = tx.init(params), normal(64, 8), np.arange(64) % 4
    def loss_of(params, x):
        hidden = (x.astype(DTYPE) @ params["w"].astype(DTYPE)).astype("f4") + params["b"]
        hidden = nnx.relu((hidden - hidden.mean(0)) / hidden.std(0))
        logits = hidden @ params["v"]
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
        return loss, (logits.argmax(1) == y).mean()
    def update(params, state, grads):
        updates, state = tx.update(grads, state)
        return optax.apply_updates(params, updates), state
    gradients, DTYPE = jax.grad(loss_of, has_aux=True), "float32"
    def step(params, state, x):
        return update(params, state, gradients(params, x)[0])
    HOW
    for call in range(8):
        params, state = step(params, state, x)
        BETWEEN
    jax.jit(lambda x: loss_of(params, x))(x)
"""
SHARDED = """
    from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
    mesh = Mesh(np.array(jax.devices()), ("a",))
    x = jax.device_put(x, NamedSharding(mesh, P("a")))
    params["w"] = jax.device_put(params["w"], NamedSharding(mesh, P(None, "a")))
    step = jax.jit(step, donate_argnums=(0, 1))
"""
WAYS = {
    "donated": ("step = jax.jit(step, donate_argnums=(0, 1))", ""),
    "sharded": (SHARDED, ""),
    "compiled ahead": ("step = jax.jit(step).lower(params, state, x).compile()", ""),
    "eager update": ("gradients = jax.jit(gradients)", ""),
    "through the host": ("step = jax.jit(step)", "params = jax.tree.map(np.array, params)"),
    "restored": (
        "step = jax.jit(step)",
        "params = jax.tree.map(jnp.array, jax.device_get(params))",
    ),
    "averaged on the host": (
        "step, DTYPE = jax.jit(step), 'bfloat16'",
        "params = jax.tree.map(lambda w: np.asarray(w) * np.float32(0.999), params)",
    ),
    "bfloat16": ("step, DTYPE = jax.jit(step), 'bfloat16'", ""),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_bias_that_only_rounding_moves_hides_no_fault(recorded, way):
    """The last call has captured the trained weights."""
    how, between = WAYS[way]
    verify = recorded(TRAINING.replace("HOW", how).replace("BETWEEN", between))
    verdict = verify()
    assert (verdict["status"], verdict["compared"]["calls"]) == (0, 9), verdict
    assert "nothing but rounding" in verdict["notes"][0] and ".b" in verdict["notes"][0]
    verdict = verify(fault=100 if "bfloat16" in how else 1)
    assert verdict["status"] == 1 and verdict["difference"]["number"] <= 2
    assert not verdict["further"] or way == "averaged on the host"  # where the trail ends


def test_steps_too_small_to_judge_add_up(recorded):
    verify = recorded("""
        step = jax.jit(lambda w, g: w - 1e-4 * (1 + FAULT / 100) * g)
        w = normal(64)
        for _ in range(40):
            w = step(w, normal(64, 1)[:, 0])
    """)
    assert verify()["status"] == 0
    status, _, number = where(verify(fault=1))
    assert status == 1 and number > 1


TIPPING = """
    @functools.partial(jax.jit, static_argnums=(3, 4))
    def step(w, v, x, jump, factor):
        return w + (x > 0.3) + float(jump), v / 2 + jnp.sin(w) * float(factor)
    w, v = normal(64), normal(64, 1)[:, 0]
    for call in range(1, 10):
        jump, factor = str(JUMP * (call == 5)), "1.01" if call == FAULT else "1"
        w, v = step(w, v, np.float32(0.3 if call == 1 else 0.1), jump, factor)
"""
"""In the first call `x` is on an edge, so a twin's `w` jumps by 1."""


def test_a_twin_that_has_tipped_alone_hides_no_fault_in_other_leaves(recorded):
    verify = recorded(TIPPING.replace("JUMP", "0"))
    assert verify()["status"] == 0
    assert where(verify(fault=8)) == (1, "outputs", 8)


def test_the_twins_catch_up_with_a_jump_that_they_have_shown_to_be_rounding(recorded):
    """Or what is computed from it would be a fault."""
    assert recorded(TIPPING.replace("JUMP", "LAST_BITS"))()["status"] == 0


def test_a_lost_decay_shows_in_the_norm_amid_the_noise_of_bfloat16(recorded):
    verify = recorded("""
        tx, w = optax.adamw(1e-3, weight_decay=0.1 - FAULT / 10), normal(256, 256) / 16
        def loss_of(w, x):
            w, x = w.astype("bfloat16"), x.astype("bfloat16")
            return ((nnx.relu(x @ w) @ w - x).astype("f4") ** 2).mean()
        @jax.jit
        def step(w, state, x):
            updates, state = tx.update(jax.grad(loss_of)(w, x), state, w)
            return w + updates, state
        state = tx.init(w)
        for x in normal(20, 32, 256):
            w, state = step(w, state, x)
    """)
    assert (verify()["status"], verify(fault=1)["status"]) == (0, 1)


def test_an_input_that_the_host_computes_from_results_may_drift_as_they_do(recorded):
    verify = recorded("""
        act, seen = jax.jit(lambda x: 3.7 * x * (1 - x)), np.float32(1 / (1 + np.exp(normal(64))))
        for call in range(1, 31):
            seen = np.asarray(act(seen))[::-1] * np.float32(0.99 if call == FAULT else 1)
    """)
    verdict = verify()
    assert verdict["status"] == 0 and "from the host" in verdict["notes"][0]
    assert where(verify(fault=5)) == (1, "inputs", 6)


EFFECTS = """
    from jax.experimental import io_callback
    log, seen, traces = open("log.txt", "w"), [], []
    meter = Meter()
    def write(x):
        print(np.asarray(x).tobytes().hex(), file=log)
    def inner(total, row):
        io_callback(write, None, row, ordered=True)
        return total + row, None
    @compat.jit
    def step(meter, x):
        traces.append(1)
        jax.debug.print("{}", x.sum(), ordered=True)
        return meter(jax.lax.scan(inner, x[0], x)[0])
    def eager(x):
        seen.append(np.random.random())
        write(X * 2)
        return (x**2).sum()
    np.random.seed(0)
    for _ in range(3):
        jax.grad(eager)(X), write(step(meter, normal(2, 3))), jax.effects_barrier()
    print(seen, traces, jax.tree.leaves(compat.state(meter)), file=log)
    log.close()
"""


def test_no_nudged_number_outlives_the_run_and_no_python_runs_again(recorded, shell):
    verdict = recorded(EFFECTS)()
    written = Path("log.txt").read_text()
    plain = shell.compat("run", "main.py")
    assert (verdict["status"], verdict["out"]) == (0, plain.out)
    assert written == Path("log.txt").read_text() and written.count("\n") == 13
    assert verdict["sensitivity"][1]["worst"] > 0


def test_nor_does_a_callback_in_a_linear_solve(recorded, shell):
    """Its jaxprs lie in a named tuple."""
    verdict = recorded("""
        def solve(_, b):
            jax.debug.callback(lambda b: print(np.asarray(b).tobytes().hex()), b)
            return b / 3
        jax.jit(lambda b: jax.lax.custom_linear_solve(lambda x: 3 * x, b, solve))(normal(4))
        jax.effects_barrier()
    """)()
    assert (verdict["status"], verdict["out"]) == (0, shell.compat("run", "main.py").out)
    assert verdict["out"].count("\n") == 1 and not verdict["notes"]


OBSTACLES = {
    "io_callback": "jax.experimental.io_callback(lambda: np.float32(2), X[0]) * x",
    "pure_callback": "jax.pure_callback(lambda x: print('called') or x, x, x)",
    "refs": "REF[...] * x",
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_what_the_twins_cannot_run_is_never_the_same(recorded, obstacle):
    if obstacle == "refs" and not hasattr(jax, "new_ref"):
        pytest.skip("this JAX has no refs")
    verify = recorded(f"""
        import jax.experimental
        REF = {"jax.new_ref(2.0)" if obstacle == "refs" else None}
        jax.jit(lambda x: {OBSTACLES[obstacle]} * (1 + FAULT / 100))(normal(9))
    """)
    assert verify()["status"] == 0
    verdict = verify(fault=1)
    assert (verdict["status"], verdict["outcome"]) == (2, "unknown")
    assert obstacle.split("_")[-1] in verdict["notes"][0] and verdict["out"].count("called") <= 1
    assert verify("--rtol=1e-3", fault=1)["status"] == 1


def test_a_loop_ends_although_a_twin_never_meets_its_condition(recorded):
    verify = recorded("""
        def advance(state):
            jax.debug.callback(lambda: None)
            return state[0] + state[1], state[1], state[2] / 2 + 1
        def settle(x, dt):
            *_, x = jax.lax.while_loop(lambda state: state[0] != 8, advance, (0.0, dt, x))
            return x * (1 + FAULT / 100)
        jax.jit(settle)(normal(9), 0.125)
        jax.vmap(settle, (0, 0))(normal(2, 9), np.float32([0.125, 0.25]))
        jax.jit(lambda x, n: jax.lax.fori_loop(0, n, lambda _, x: x * 1.001, x))(normal(9), 3000)
    """)
    verdict = verify()
    assert verdict["status"] == 0 and all(each["worst"] < 0.01 for each in verdict["sensitivity"])
    assert verify(fault=1)["status"] == 1


def test_float32_stays_exact_beside_bfloat16(recorded):
    verify = recorded("""
        def embed(times, weights):
            waves = jnp.sin(times[:, None] * jnp.linspace(0.1, 1, 16)).astype("bfloat16")
            return waves @ weights.astype("bfloat16") * (1 + FAULT / 10)
        jax.jit(embed)(500 * normal(8), normal(16, 16))
    """)
    assert (verify()["status"], verify(fault=1)["status"]) == (0, 1)


def test_a_schedule_on_the_host_may_not_creep_away(recorded):
    verify = recorded("""
        step, w = jax.jit(lambda w, rate: (w - rate * jnp.sin(w) / 1000).sum()), normal(9)
        for call in range(30):
            step(w, 1 + FAULT * 1e-6 * 1.5**call)
    """)
    assert where(verify(fault=1))[:2] == (1, "inputs")


def test_a_tolerance_holds_for_a_call_that_no_drift_leads_to(recorded):
    verify = recorded("""
        def unrelated(x): return x * 2
        def narrow(x): return (x.astype("bfloat16") * 3).astype("f4") * (1 + FAULT / 250)
        jax.jit(unrelated)(normal(9)), jax.jit(narrow)(jnp.linspace(0, 1, 9))
    """)
    assert verify("--rtol=1e-5", fault=1)["difference"]["subject"] == "narrow"


def test_labels_and_masks_in_floats_are_not_nudged(recorded):
    verify = recorded("""
        def pick(table, labels, mask):
            return table[labels.astype(int)] * (mask == 1) * (1 + FAULT / 1000)
        jax.jit(pick)(normal(20), np.arange(20.0), np.ones(20))
    """)
    assert (verify()["status"], verify(fault=1)["status"]) == (0, 1)


@pytest.mark.parametrize("axes", ["Auto", "Explicit"])
def test_the_twins_run_on_a_mesh(recorded, axes):
    if axes == "Explicit" and not hasattr(jax, "set_mesh"):
        pytest.skip("this JAX has no explicit axes")
    types = f"axis_types=(jax.sharding.AxisType.{axes},)" if hasattr(jax, "set_mesh") else ""
    verify = recorded(f"""
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
        from compat_engine.adapters import jax_adapter
        mesh = Mesh(np.array(jax.devices()), ("a",), {types})
        def part(x):
            x = jnp.sin(300 * x) * (1 + FAULT / 10)
            return x - jax.lax.pmean(x.sum(), "a") / 16
        with jax_adapter.use_mesh(mesh):
            x = jax.device_put(normal(8, 8), NamedSharding(mesh, P("a")))
            mapped = compat.shard_map(part, mesh=mesh, in_specs=P("a"), out_specs=P("a"))
            jax.jit(lambda x: mapped(x).sum(0))(x), mapped(x) * 2
    """)
    verdict = verify()
    assert verdict["status"] == 0, verdict["notes"]
    assert verdict["sensitivity"][0]["first"] > 1e-4
    assert verify(fault=1)["status"] == 1


def test_the_twins_run_under_pmap(recorded):
    verify = recorded("""
        def part(x, y):
            return jnp.sin(300 * x) * (1 + FAULT / 10) - jax.lax.pmean(x, "a") * y + TABLE
        TABLE = normal(9)
        jax.pmap(part, "a", in_axes=(1, None))(normal(9, 4), normal(9))
    """)
    verdict = verify()
    assert verdict["status"] == 0, verdict["notes"]
    assert verdict["sensitivity"][0]["first"] > 1e-4
    assert verify(fault=1)["status"] == 1


def product(precision=None, dtype="float32"):
    return lambda x: jnp.matmul(x.astype(dtype), x.astype(dtype), precision=precision)


@pytest.mark.parametrize(
    ("function", "device", "mantissa"),
    [
        (product(), "NVIDIA H100", 10),
        (product("tensorfloat32"), "NVIDIA H100", 10),
        (product(), "TPU v4", 7),
        (product(dtype="bfloat16"), "cpu", 7),
        (product(dtype="float16"), "cpu", 10),
        (lambda x: jax.lax.reduce_precision(x, 8, 10), "cpu", 10),
    ],
)
def test_the_nudge_is_the_rounding_of_the_arithmetic(function, device, mantissa):
    equations = jax.make_jaxpr(function)(np.ones((2, 2), "f4")).eqns
    assert max(precision.of_operands(each, [device]) for each in equations) == 2.0 ** -(
        mantissa + 1
    )


@pytest.mark.parametrize(("setting", "device"), [(None, "cpu"), ("highest", "NVIDIA H100")])
def test_a_product_in_full_precision_rounds_no_operand(setting, device):
    equations = jax.make_jaxpr(product(setting))(np.ones((2, 2), "f4")).eqns
    assert not any(precision.of_operands(each, [device]) for each in equations)

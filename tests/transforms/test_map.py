import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from support import Gain, Meter, close, contents, get, needs_refs, refused

import compat
from compat_engine.adapters import jax_adapter

XS = jnp.arange(5.0)
sizes = pytest.mark.parametrize("batch_size", [None, 0, 2, 9])


@sizes
def test_each_module_of_a_stack_keeps_its_own_writes(batch_size, mode):
    stack = compat.vmap(Meter)(XS)
    ys = compat.map(lambda pair: {"y": pair[0](pair[1])}, (stack, XS), batch_size=batch_size)
    close(ys["y"], XS * XS)
    assert get(stack.calls).tolist() == [1] * 5


@sizes
def test_a_module_that_is_not_sliced_acts_as_in_a_python_loop(batch_size):
    dropout, twin = (nnx.Dropout(0.5, rngs=nnx.Rngs(0)) for _ in range(2))
    rows = jnp.ones((5, 16))
    close(compat.map(dropout, rows, batch_size=batch_size), jnp.stack([twin(x) for x in rows]))
    assert contents(dropout) == contents(twin)


def test_batches_run_side_by_side_and_the_function_is_traced_once():
    runs = []

    def f(x):
        runs.append(1)
        return jnp.sin(x)

    program = str(jax.make_jaxpr(lambda xs: compat.map(f, xs, batch_size=3))(jnp.ones(12)))
    assert "length=4" in program and len(runs) == 1


@sizes
def test_it_can_be_differentiated(batch_size):
    grads = compat.grad(lambda m: compat.map(m, XS, batch_size=batch_size).sum())(Gain())
    close(get(grads["w"]), XS.sum())


@sizes
def test_no_slices_give_an_empty_result(batch_size):
    assert compat.map(Gain(), jnp.ones((0, 2)), batch_size=batch_size).shape == (0, 2)


@sizes
@pytest.mark.parametrize(
    ("xs", "message"), [((XS, XS[1:]), "inconsistent sizes"), ((XS, 1.0), "no axis 0")]
)
def test_slices_that_do_not_fit_are_refused(batch_size, xs, message):
    with refused(error=compat.PrefixError, match=message):
        compat.map(sum, xs, batch_size=batch_size)


def test_a_bad_batch_size_is_refused():
    with refused(error=compat.ArgumentError, match="batch_size"):
        compat.map(jnp.sin, XS, batch_size=-1)


@needs_refs
def test_a_captured_ref_is_written_once_for_each_slice():
    total = jax_adapter.new_ref(jnp.array(0.0))

    def add(x):
        total[...] += x
        return total[...]

    close(compat.map(add, jnp.arange(4.0), batch_size=3), jnp.arange(4.0).cumsum())

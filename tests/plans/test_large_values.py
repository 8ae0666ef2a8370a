"""Large tables are checked cheaply, and a change to them is still seen."""

import collections

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import Box, Gain, X, close, get

import compat

pytestmark = [
    pytest.mark.usefixtures("halves"),
    pytest.mark.filterwarnings("ignore::compat.CaptureWarning"),
]
SIZE = 3_000


class Vocabulary(dict):
    pass


TABLES = {
    "set": lambda: set(range(SIZE)),
    "subclass": lambda: Vocabulary({str(n): n for n in range(SIZE)}),
    "tuple keys": lambda: {(n, n): n for n in range(SIZE)},
    "OrderedDict": lambda: collections.OrderedDict((str(n), n) for n in range(SIZE)),
}


def total(table):
    return sum(table.values() if isinstance(table, dict) else table)


@pytest.mark.parametrize("make", TABLES.values(), ids=TABLES)
def test_one_changed_entry_of_an_argument_is_seen(make):
    f, m = compat.jit(lambda m: get(m.w) * total(m.table)), Box(w=nnx.Param(1), table=make())
    for _ in range(4):
        assert f(m) == total(m.table)
    if isinstance(m.table, set):
        m.table.remove(1234)
        m.table.add(-5)
    else:
        m.table[list(m.table)[1234]] = -5
    assert f(m) == total(m.table)


def test_large_captured_array_is_sampled_under_jit_and_exact_under_cond():
    m = Box(w=nnx.Param(X), table=nnx.Variable(np.zeros(300_000, np.float32)))

    def read():
        return jnp.sum(get(m.table))

    jitted = compat.jit(read)
    for _ in range(3):
        close(jitted(), 0)
        close(compat.cond(True, read, read), 0)
    get(m.table)[1] = 1
    close(compat.cond(True, read, read), 1)
    get(m.table)[:] = 1
    close(jitted(), 300_000)


def test_large_captured_vocabulary_that_grows_is_seen():
    m = Box(w=nnx.Param(X), words={str(n): n for n in range(30_000)})
    f = compat.jit(lambda: get(m.w) * len(m.words))
    for _ in range(3):
        close(f(), X * 30_000)
    m.words["new"] = 0
    close(f(), X * 30_001)


def test_a_new_table_is_seen_even_at_the_address_of_the_old_one():
    def table(entry):
        return [0] * 7 + [entry] + [0] * 30_000

    model = Box(layer=Gain(1.0), table=table(1))
    f = compat.jit(lambda: model.layer(model.table[7]))
    for entry in range(2, 6):
        f()
        model.table = table(0)
        model.table = table(entry)
        assert f() == entry

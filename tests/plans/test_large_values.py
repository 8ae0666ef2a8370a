"""Large tables are checked cheaply, and a change to them is still seen."""

import collections
import gc
import tracemalloc
import types

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safety.crossings import CROSSINGS, ONE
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


def read_only(array):
    array.flags.writeable = False
    return array


def view_of(array):
    return read_only(array[:]), array


def itself(table):
    return table, table


LARGE = 300_000
# Each gives the module's table, and the object through which it is edited.
CAPTURED = {
    "array": lambda: itself(np.zeros(LARGE, np.float32)),
    "strided": lambda: itself(np.zeros(2 * LARGE, np.float32)[::2]),
    "read-only view": lambda: view_of(np.zeros(LARGE, np.float32)),
    "read-only buffer": lambda: (read_only(np.frombuffer(b := bytearray(LARGE), "u1")), b),
    "bytearray": lambda: itself(bytearray(LARGE)),
    "list": lambda: itself([0] * LARGE),
    "dict": lambda: itself(dict.fromkeys(range(LARGE), 0)),
    "proxy": lambda: (types.MappingProxyType(d := dict.fromkeys(range(LARGE), 0)), d),
}


@pytest.mark.parametrize("make", CAPTURED.values(), ids=CAPTURED)
def test_one_edit_in_a_large_captured_table_is_seen(make):
    (table, writable), m = make(), Box()
    vars(m)["table"] = table
    f = compat.jit(lambda: jnp.float32(m.table[123_457]), max_traces=2)
    assert f() == f() == 0
    writable[123_457] = 1
    assert f() == f() == 1


@pytest.mark.parametrize("name", ["jit", "scan", "cond", "fori_loop"])
def test_an_edit_is_seen_in_a_table_that_jax_narrows(name):
    m = Box(table=np.ones(2, np.float64))
    f = CROSSINGS[name](lambda _, x: (x * m.table).sum())
    gc.disable()  # JAX keeps its narrow copy for as long as any garbage does
    try:
        for m.table[0] in (1.0, 5.0, 7.0):
            close(f(Box(), ONE), ONE * m.table.sum())
    finally:
        gc.enable()


def test_the_sign_of_a_zero_in_a_captured_list_counts():
    m = Box(table=[0.0])
    f = compat.jit(lambda: jnp.signbit(m.table[0]))
    assert not f()
    m.table[0] = -0.0
    assert f()


def test_a_table_that_cannot_change_is_neither_copied_nor_read():
    m = Box(words=tuple((str(n), n) for n in range(LARGE // 30)))
    m.table = read_only(np.ones(10 * LARGE, np.float32))
    f = compat.jit(lambda: jnp.float32(m.table[7] + m.words[7][1]))
    tracemalloc.start()
    try:
        assert f() == f() == 8
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 4 * LARGE
    finally:
        tracemalloc.stop()
    m.table.flags.writeable = True
    m.table[7] = 2
    assert f() == 9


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
